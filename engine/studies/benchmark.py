"""What a benchmark declares: a study whose rows are cases, each with a target, a random floor and a control."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from engine.statistics import Rate
from engine.studies.criteria import Control, Criterion, require_at_least, require_each
from engine.studies.quantities import EnvSuccessRate, Quantity, SuccessRate, TrainingTime
from engine.studies.report import Published, StudyReport, StudyRow
from engine.studies.store import ResultStore
from engine.studies.study import Curves, Study, get_target_verdict
from engine.studies.tasks import FULL, RANDOM_BASELINE, STRAIGHT_LINE, EnvAdaptedModel, StudySize, TrainedModel

CONTROL_TITLE = "straight-line control"
MAX_TRAINING_SECONDS = 60
BASELINE_EPISODE_COUNT = 25  # in an outside environment, where most of them run to the step limit

type CaseRate = SuccessRate | EnvSuccessRate


@dataclass(frozen=True)
class BenchmarkCase:
    """One set of episodes, with its success rate in each training run."""

    label: str
    training_data: str
    rates: Sequence[CaseRate]
    target: float
    published: str | None = None
    baseline_episode_count: int = BASELINE_EPISODE_COUNT
    target_control: Control[Quantity] | None = None  # of the target's criterion, if that is not the straight line

    @property
    def floor(self) -> CaseRate:
        """Random actions."""
        rate = self.rates[0]
        if isinstance(rate, SuccessRate):
            return rate.random_baseline
        return replace(rate, measure="code", planner="random", episode_count=self.baseline_episode_count)

    @property
    def control(self) -> CaseRate:
        """The first run's model and planner, with the straight-line distance as the cost."""
        rate = replace(self.rates[0], measure=STRAIGHT_LINE)
        return rate if isinstance(rate, SuccessRate) else replace(rate, episode_count=self.baseline_episode_count)

    @property
    def straight_line_control(self) -> Control[Quantity]:
        return Control("the straight line", [self.control])


@dataclass(frozen=True)
class CaseResult:
    """A case's measured rates. The field names are keys of `--json`."""

    label: str
    training_data: str
    runs: Sequence[Rate]
    floor: Rate
    control: Rate
    published: str | None
    target: float
    met: bool


@dataclass(frozen=True)
class BenchmarkReport(StudyReport):
    """A benchmark's report, with a summary of each case."""

    cases: Sequence[CaseResult] = ()


@dataclass(frozen=True, eq=False)
class Benchmark(Study):
    """A study of the keypoint model. It has no oracle ceiling, since outside environments have no oracle."""

    cases: Sequence[BenchmarkCase] = field(default=(), kw_only=True)

    def list_row_quantities(self) -> list[Quantity]:
        """The table's rows, model by model, then the controls and the floors."""
        models = [quantity.model for quantity in self.table]
        rows = sorted(self.table, key=lambda quantity: models.index(quantity.model))
        return [*rows, *(case.control for case in self.cases), *(case.floor for case in self.cases)]

    def build_report(self, name: str, store: ResultStore, size: StudySize) -> StudyReport:
        """The study's report. Its verdict counts the training runs if they are fewer than those of `size`."""
        report = super().build_report(name, store, size)
        if self.list_pending_tasks(store):
            return report
        run_count = len(self.cases[0].rates)
        if run_count < len(size.training_seeds):
            report = replace(report, verdict=f"{report.verdict} ({run_count} of {len(size.training_seeds)} runs made)")
        cases = [_read_case(case, result.met, store) for case, result in zip(self.cases, report.criteria, strict=False)]
        easy_case_notes = [note for case in self.cases if size == FULL for note in _iter_easy_case_notes(case, store)]
        return BenchmarkReport(**vars(replace(report, notes=[*report.notes, *easy_case_notes])), cases=cases)

    def _build_row(self, quantity: Quantity, store: ResultStore) -> StudyRow:
        row = super()._build_row(quantity, store)
        for case in self.cases:
            if quantity in (case.floor, case.control):
                title = RANDOM_BASELINE.title if quantity == case.floor else CONTROL_TITLE
                return replace(row, model=title, label=case.label)
        return row


def make_benchmark(
    question: str,
    cases: Sequence[BenchmarkCase],
    size: StudySize,
    note: str,
    other_rows: Sequence[Quantity] = (),
    other_criteria: Sequence[Criterion] = (),
    curves: Curves | None = None,
) -> Benchmark:
    """The benchmark whose first criteria are the cases' targets. Training time is an aside: it depends on the CPU."""
    table: dict[Quantity, Published] = {rate: case.published for case in cases for rate in case.rates}
    criteria = [
        require_at_least(
            f"{case.label}: at least {format_target(case.target)} in every run",
            case.target,
            *case.rates,
            control=case.target_control or case.straight_line_control,
        )
        for case in cases
    ]
    asides = []
    times = []
    if size.trains_models:
        models = dict.fromkeys(quantity.model for quantity in table)
        times = [TrainingTime(model) for model in models if isinstance(model, TrainedModel | EnvAdaptedModel)]
        claim = f"Learning takes under {MAX_TRAINING_SECONDS} CPU seconds, rendering aside"
        asides.append(require_each(claim, lambda seconds: seconds < MAX_TRAINING_SECONDS, *times))
    study = Benchmark(
        question,
        table | dict.fromkeys([*other_rows, *times]),
        [*criteria, *other_criteria],
        asides,
        get_verdict=get_target_verdict,
        note=note,
        cases=cases,
    )
    return replace(study, curves=curves) if curves else study


def format_target(target: float) -> str:
    """A fraction as a percentage with at most two decimals."""
    return f"{round(100 * target, 2):g}%"


def _iter_easy_case_notes(case: BenchmarkCase, store: ResultStore) -> Iterator[str]:
    """A note for each control whose confidence interval reaches the target."""
    for control in filter(None, (case.straight_line_control, case.target_control)):
        rate = control.operands[0].read_value(store)
        if isinstance(rate, Rate) and rate.interval[1] >= case.target:
            yield (
                f"In {case.label}, the control ({control.label}) reaches {rate}, which is not significantly below the "
                f"target of {format_target(case.target)}. That case is weak evidence."
            )


def _read_case(case: BenchmarkCase, is_met: bool, store: ResultStore) -> CaseResult:
    return CaseResult(
        label=case.label,
        training_data=case.training_data,
        runs=[rate.read_value(store) for rate in case.rates],
        floor=case.floor.read_value(store),
        control=case.control.read_value(store),
        published=case.published,
        target=case.target,
        met=is_met,
    )
