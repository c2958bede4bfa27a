"""The published finding about adaptation to a moved door, and our own form beside it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

from engine.entry_points import PROBE_TASK
from engine.settings import DEFAULT_EVAL_SEED, AdaptPart, AdaptSettings
from engine.statistics import Rate
from engine.studies.claims.common import MOVED_DOOR, TRAINED_DOOR, VECTOR
from engine.studies.criteria import Control, require_at_least, require_each, require_pairs
from engine.studies.quantities import CrossingAccuracy, Quantity, SuccessRate
from engine.studies.store import ResultStore
from engine.studies.study import Curves, Study, Table
from engine.studies.tasks import RANDOM_BASELINE, ProbeTask, StudySize, StudyTask
from engine.sweeps.model_tasks import make_model_task
from engine.sweeps.task import SweepTask

EPISODE_COUNT = 24  # after each walk
MIN_CROSSINGS = 0.85
MIN_GOALS = 20 / 24
MAX_OLD_DOOR_DROP = 0.05
ABLATION_WALKS = 2
CURVE_STEPS = range(0, 1001, 100)

type Figures = Mapping[str, float | None]
type Figure = Literal["new", "open", "old", "goals", "walks"]

FIGURE_LABELS: dict[Figure, str] = {
    "new": f"door {MOVED_DOOR[0]}: crossings",
    "open": f"door {MOVED_DOOR[0]}: open heights",
    "old": f"door {TRAINED_DOOR[0]}: crossings",
    "goals": f"door {MOVED_DOOR[0]}: wavefront, greedy",
    "walks": "walks that learn the door",
}


@dataclass(frozen=True)
class Walks:
    """`count` independent adaptations of the baseline model to the moved door."""

    count: int
    steps: int
    wander: str = "curious"
    replay: bool = True
    ablate: tuple[AdaptPart, ...] = ()

    @property
    def method(self) -> str:
        """What sets these walks apart, apart from their count. It is part of the names of stored results."""
        method = f"{'as published' if self.wander == 'plain' else 'ours'}, {self.steps} steps"
        if self.ablate:
            method += f", no {' or '.join(self.ablate)}"
        return method if self.replay else f"{method}, no replay"

    @property
    def title(self) -> str:
        return f"{self.method} ({self.count} {'walk' if self.count == 1 else 'walks'})"

    def list_tasks(self) -> list[StudyTask]:
        values = {"steps": self.steps, "wander": self.wander, "replay": self.replay, "ablate": self.ablate}
        return [
            WalkTask(
                VECTOR,
                "adaptation",
                MOVED_DOOR[0],
                EPISODE_COUNT,
                method=self.method,
                settings=AdaptSettings.parse(values | {"seed": DEFAULT_EVAL_SEED + index}),
            )
            for index in range(self.count)
        ]


@dataclass(frozen=True, kw_only=True)
class WalkTask(ProbeTask):
    """One adaptation, with the crossings and the episodes of its result. The adapted model is not kept."""

    method: str
    settings: AdaptSettings

    @property
    def name(self) -> str:
        return f"{super().name}, {self.method}, walk {self.settings.seed}"

    def resolve(self, size: StudySize) -> SweepTask:
        return make_model_task(
            PROBE_TASK,
            self.model.resolve(size),
            ".json",
            probe=self.probe,
            door=self.door,
            trips=size.scale_count(self.episode_count),
            seed=DEFAULT_EVAL_SEED,
            settings=self.settings.model_dump(mode="json"),
        )


def read_rate(figures: Figures, figure: Figure, step: int | None = None) -> Rate:
    """One walk's `figure`, from the metrics of `measure_adaptation`: at its end, or after `step` steps."""
    if figure == "walks":
        new, open_heights, goals = (read_rate(figures, part).fraction for part in ("new", "open", "goals"))
        return Rate.of([new >= MIN_CROSSINGS and open_heights > 0.5 and goals >= MIN_GOALS])
    key = figure if step is None else f"{figure} at {step}"
    return Rate(int(figures[key] or 0), int(figures[f"{figure} total"] or 0))


@dataclass(frozen=True)
class WalkRate:
    """One figure, pooled over the walks of `model`."""

    model: Walks
    figure: Figure
    step: int | None = None

    @property
    def unit(self) -> str:
        return {"goals": "trips", "walks": "walks"}.get(self.figure, "heights")

    def list_tasks(self) -> list[StudyTask]:
        return self.model.list_tasks()

    def format_label(self, store: ResultStore) -> str:
        return FIGURE_LABELS[self.figure]

    def read_value(self, store: ResultStore) -> Rate:
        rates = [read_rate(store[task].figures, self.figure, self.step) for task in self.list_tasks()]
        return Rate(sum(rate.k for rate in rates), sum(rate.n for rate in rates))


def _declare_adapt(size: StudySize) -> Study:
    published = Walks(len(size.training_seeds), 1000, "plain")
    forgetful = replace(published, replay=False)
    ours = Walks(size.scale_count(10), 300)
    ours_short = replace(ours, steps=100)
    reference = replace(ours_short, count=size.scale_count(ABLATION_WALKS))  # the walks that each ablation repeats
    ablations = [replace(reference, ablate=(part,)) for part in get_args(AdaptPart)]

    new_before = CrossingAccuracy(VECTOR, MOVED_DOOR)
    open_before = replace(new_before, heights="open")
    old_before = CrossingAccuracy(VECTOR, TRAINED_DOOR)
    rows: list[Quantity] = [new_before, open_before, old_before, SuccessRate(VECTOR, MOVED_DOOR, "wavefront", "greedy")]
    rows += [WalkRate(walks, figure) for walks in (published, forgetful, ours, ours_short) for figure in FIGURE_LABELS]
    for walks in (reference, *ablations):
        rows += [WalkRate(walks, figure) for figure in FIGURE_LABELS if figure != "open"]
    table: Table = dict.fromkeys([*rows, CrossingAccuracy(RANDOM_BASELINE, MOVED_DOOR)])
    table |= {WalkRate(published, "new"): "learnt", WalkRate(forgetful, "old"): "forgotten"}
    with_replay = (WalkRate(published, "old"), old_before)
    without_replay = (WalkRate(forgetful, "old"), old_before)
    return Study(
        "Is a moved door learnt from a short walk, and is the old one then forgotten?",
        table,
        [
            require_at_least(
                "After 1,000 steps of plain fine-tuning, crossings at the new door are ≥ 85% right",
                MIN_CROSSINGS,
                WalkRate(published, "new"),
                control=Control("before adapting", [new_before]),
            ),
            require_each(
                "Most of its open heights are right",
                lambda fraction: fraction > 0.5,
                WalkRate(published, "open"),
                control=Control("before adapting", [open_before]),
            ),
            require_pairs(
                "With replay the old door drops by 5 points at most",
                lambda after, before: before - after <= MAX_OLD_DOOR_DROP,
                with_replay,
                control=Control("without replay", [without_replay]),
            ),
            require_pairs(
                "Without replay it drops by more",
                lambda after, before: before - after > MAX_OLD_DOOR_DROP,
                without_replay,
                control=Control("with replay", [with_replay]),
            ),
        ],
        [
            require_at_least("Ours learns the door in 9 walks of 10 within 300 steps", 0.9, WalkRate(ours, "walks")),
            require_at_least("Ours does so within 100 steps", 0.9, WalkRate(ours_short, "walks")),
        ],
        Curves(
            "real steps, as published",
            "crossings right",
            {
                f"{figure} door, {label}": {step: WalkRate(walks, figure, step) for step in CURVE_STEPS}
                for label, walks in (("replay", published), ("no replay", forgetful))
                for figure in ("new", "old")
            },
        ),
        note=(
            "The published form gives the verdict: a random walk, and fine-tuning of the whole model on its training "
            f"loss. Both forms replay a buffer of {AdaptSettings().replay_size:,} old steps. Each row pools its walks, "
            "which have seeds from 100 up and no resets. A walk learns the door if 85% of its crossings and most of "
            "its open heights are right, and 20 of 24 trips reach their goal. Each ablation repeats the first walks of "
            "100 steps, which are too few to show a small effect."
        ),
        miss_reason=(
            "Plain fine-tuning opens the new door, but it also lets the dot through much of the wall, and the old room "
            "suffers even with replay. Our form is in the rows beside it."
        ),
    )


ADAPT_STUDIES: dict[str, Callable[[StudySize], Study]] = {
    "adapt": _declare_adapt,
}
