"""The lab's terms, for the TUI's help and for docs/glossary.md, which is this module's output."""

from typing import NamedTuple

INTRODUCTION = (
    "Options, JSON keys and screens keep the words of the write-ups that the lab reproduces. The code uses the field's."
)


class Term(NamedTuple):
    """One entry of the glossary."""

    name: str  # as options and output spell it
    standard_name: str  # in the field and in the code; for an abbreviation, its expansion
    meaning: str


TERMS = (
    Term("bump", "collision", "A step that a wall stops"),
    Term("carry_out", "receding horizon", "The actions that are applied before replanning"),
    Term("cell", "task", "One unit of a sweep's work"),
    Term("CEM", "cross-entropy method", "A planner that refits a Gaussian to its best samples"),
    Term("check, health", "validation", "The test of a trained model on held-out sequences"),
    Term("clip", "sequence", "Consecutive observations and actions. --clips is the batch size"),
    Term("code", "latent", "The part of an observation's encoding that actions change"),
    Term("dot", "agent", "The thing that actions move"),
    Term(
        "familiarity",
        "distribution shift",
        "How a room relates to the training: trained, between (interpolated), beyond (extrapolated), adapted or unseen",
    ),
    Term(
        "floor, ceiling",
        "trivial baseline, oracle baseline",
        'The random planner, or in adaptation the prediction "always blocked"; and the model simulator',
    ),
    Term("horizon", "planning horizon", "The number of actions in each of the planner's samples"),
    Term("imagine", "roll out", "Predict latents open loop, with no new observation"),
    Term("inverse", "inverse dynamics loss", "Predicts the action from two consecutive latents"),
    Term("JEPA", "joint-embedding predictive architecture", "A model that predicts its own latents, not pixels"),
    Term("λ, lambda", "temperature", "MPPI's scale of cost. The smaller it is, the fewer samples carry the weight"),
    Term("locator", "position probe", "Reads a position from a latent. It is fitted to actions, not to coordinates"),
    Term("measure", "cost function", "How far a predicted latent is from the goal"),
    Term("MPC", "model predictive control", "Plan, apply the first actions, observe, plan again"),
    Term(
        "MPPI",
        "model predictive path integral control",
        "A planner that averages all samples, weighted by exp(−cost / λ)",
    ),
    Term("path", "backend", "The kernels and the precision that ran"),
    Term("picture", "observation", "One image, as the model gets it"),
    Term("planes", "channels", "Of an observation"),
    Term("privileged", "oracle", "Reads the true state, which a label-free method never does"),
    Term("push", "action", "Normalized: within the unit disc if it has two components, and otherwise within [−1, 1]"),
    Term("reached", "success", "The agent came to the goal within the step limit"),
    Term("read-back", "linear probe", "A regression from latents to true positions"),
    Term("replay", "experience replay", "Keeps training on the old world during adaptation, against forgetting"),
    Term("round", "iteration", "One cycle of CEM or MPPI: sample, score, update the plan"),
    Term("route", "sample, action sequence", "One candidate of the planner"),
    Term("scene", "context", "The part of an encoding that actions do not change, such as the walls"),
    Term(
        "SIGReg",
        "sketched isotropic Gaussian regularization",
        "Prevents collapse by a test for Gaussianity on random projections",
    ),
    Term(
        "spread",
        "standard deviation; variance loss",
        "Of the latents. The loss is 0 once it reaches 1, and grows as they collapse",
    ),
    Term("surprise", "one-step prediction error", "The distance between the predicted latent and the observed one"),
    Term("time-similarity", "temporal smoothness loss", "Pulls the latents of consecutive observations together"),
    Term("trail", "trajectory", "The positions that the agent has visited"),
    Term("trip", "episode", "One start, one goal and one step limit"),
    Term(
        "VICReg",
        "variance-invariance-covariance regularization",
        "Prevents collapse by the latents' variance and covariance",
    ),
    Term("walk, wander", "exploration", "Acting without a goal, to collect transitions"),
    Term("wavefront", "arrival-time cost", "Value iteration on a graph of the model's own predictions"),
)


def format_markdown() -> str:
    """Return the text of docs/glossary.md."""
    lines = [
        f"<!-- Generated: python -m {__spec__.name} > docs/glossary.md -->",
        "# Glossary",
        "",
        INTRODUCTION,
        "In the terminal lab, press `?` and then `g`.",
        "",
        "| Term | In the field, and the code | Meaning |",
        "|---|---|---|",
        *(f"| {' | '.join(term)} |" for term in TERMS),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(format_markdown(), end="")
