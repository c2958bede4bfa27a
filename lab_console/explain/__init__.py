"""The explainers. Each module declares the text, controls and frames of one, for both the CLI and the TUI."""

from importlib import import_module

from engine.errors import make_unknown_name_error
from lab_console.explain.explainer import Explainer

NAMES = ("wave", "mirror", "mppi", "slit", "spider", "eikonal", "packets")

ANALOGY = (
    "Light and a sampling planner both sum over routes. Light gives each an arrow that turns, exp(iS); the planner"
    " gives each a weight that fades, exp(-S/λ)."
)
LIMITS = (
    "Weights are never negative, so routes cannot cancel: a planner has no dark fringes and no gratings.",
    "Light favours any route whose time is stationary, even a longest one. A planner wants only the cheapest.",
    "Nature fixes the scale of light's sum. λ is ours to choose, and the choice changes the plan.",
    "The planner sums a few hundred routes that a model imagined. Where the model is wrong, so is the sum.",
    "The weighted sum is the best control only if pushes act linearly and their cost is tied to the noise, as in slit"
    " and spider. MPPI borrows it without that guarantee.",
)


def find_explainer(name: str) -> Explainer:
    """Import and return the explainer called `name`."""
    if name not in NAMES:
        raise make_unknown_name_error("explainer", name, NAMES)
    return import_module(f"{__name__}.{name}").EXPLAINER
