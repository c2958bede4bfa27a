"""What a study declares, and how stored results become its report."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from engine.envs.presets.catalog import RENDERER_INSTALL_COMMAND, has_renderer_library
from engine.studies.criteria import Criterion, CriterionResult
from engine.studies.quantities import EnvSuccessRate, Quantity, SuccessRate, get_numeric_value, get_unit
from engine.studies.report import INCOMPLETE, NOT_RUN, REPRODUCED, Published, StudyReport, StudyRow
from engine.studies.store import ResultStore
from engine.studies.tasks import (
    FULL,
    ORACLE_BASELINE,
    RANDOM_BASELINE,
    Baseline,
    EnvTask,
    LearnedModel,
    StudySize,
    StudyTask,
    TrainedModel,
    expand_dependencies,
)

type Table = dict[Quantity, Published]


def get_reproduction_verdict(*results: CriterionResult) -> str:
    """The verdict on a published finding."""
    return REPRODUCED if all(result.met for result in results) else f"not {REPRODUCED}"


def get_target_verdict(*results: CriterionResult) -> str:
    """The verdict of a study whose criteria are our own targets."""
    return "targets met" if all(result.met for result in results) else "targets missed"


@dataclass(frozen=True)
class Curves:
    """A study's line chart."""

    x_label: str
    y_label: str
    lines: Mapping[str, Mapping[float, Quantity]]


@dataclass(frozen=True, eq=False)
class Study:
    """A question, the quantities that answer it with their published values, and the criteria of its verdict."""

    question: str
    table: Mapping[Quantity, Published]
    criteria: Sequence[Criterion]  # each has a control
    asides: Sequence[Criterion] = ()  # tested and shown, with no effect on the verdict
    curves: Curves = field(default_factory=lambda: Curves("", "", {}))
    get_verdict: Callable[..., str] = get_reproduction_verdict  # takes the result of each criterion
    note: str = ""  # the method
    miss_reason: str = ""  # shown where a criterion is not met

    def list_row_quantities(self) -> list[Quantity]:
        """The table's rows, model by model, then the two baselines for each set of episodes among them."""
        rates = [quantity for quantity in self.table if isinstance(quantity, SuccessRate)]
        baselines = [rate.random_baseline for rate in rates] + [rate.oracle_baseline for rate in rates]
        quantities = list(dict.fromkeys([*self.table, *baselines]))
        baseline_models = [RANDOM_BASELINE, ORACLE_BASELINE]
        models = [quantity.model for quantity in quantities if quantity.model not in baseline_models] + baseline_models
        return sorted(quantities, key=lambda quantity: models.index(quantity.model))

    def list_tasks(self) -> list[StudyTask]:
        """Each task of the study once, after its dependencies."""
        quantities = self._list_plotted_quantities()
        quantities += [quantity for test in (*self.criteria, *self.asides) for quantity in test.list_quantities()]
        return _list_required_tasks(quantities)

    def list_pending_tasks(self, store: ResultStore) -> list[StudyTask]:
        """The tasks that `store` lacks, and the models that it holds with outdated settings."""
        return [task for task in self.list_tasks() if not store.has_results([task]) or store.is_outdated(task)]

    def list_reported_tasks(self, store: ResultStore) -> list[StudyTask]:
        """The tasks in `store` that the report shows: all if it is complete, or else those of rows and curves."""
        if not self.list_pending_tasks(store):
            return self.list_tasks()
        quantities = [quantity for quantity in self._list_plotted_quantities() if _is_stored(quantity, store)]
        return _list_required_tasks(quantities)

    def _list_plotted_quantities(self) -> list[Quantity]:
        return [*self.list_row_quantities(), *(y for line in self.curves.lines.values() for y in line.values())]

    def has_models(self, size: StudySize) -> bool:
        """Whether `size` trains the study's models, or else all of them are shipped."""
        models = (task for task in self.list_tasks() if isinstance(task, TrainedModel))
        return size.trains_models or all(model.shipped_path.exists() for model in models)

    def list_install_commands(self) -> list[str]:
        """The commands that install what the study's environments need and this machine lacks."""
        presets = [env.preset for env in {task.env: None for task in self.list_tasks() if isinstance(task, EnvTask)}]
        commands = [preset.install_command for preset in presets if preset.find_missing_modules()]
        if any(preset.needs_renderer for preset in presets) and not has_renderer_library():
            commands.append(RENDERER_INSTALL_COMMAND)
        return list(dict.fromkeys(commands))

    def build_report(self, name: str, store: ResultStore, size: StudySize) -> StudyReport:
        """The figures that `store` has. There is a verdict if it has all that the criteria and their controls read."""
        is_finding = self.get_verdict is get_reproduction_verdict
        quantities = [quantity for quantity in self.list_row_quantities() if _is_stored(quantity, store)]
        if all(isinstance(quantity.model, Baseline) for quantity in quantities):
            return StudyReport(name, self.question, NOT_RUN, size.name, store, is_finding=is_finding)
        pending_tasks = self.list_pending_tasks(store)

        def is_measured(criterion: Criterion) -> bool:
            return set(pending_tasks).isdisjoint(_list_required_tasks(criterion.list_quantities()))

        has_verdict = all(map(is_measured, self.criteria))
        results = [criterion.evaluate(store) for criterion in self.criteria] if has_verdict else []
        met_count = sum(result.met for result in results)
        if not has_verdict:
            verdict = INCOMPLETE
        elif size == FULL:
            verdict = self.get_verdict(*results)
        else:
            verdict = f"{size.name}: {met_count} of {len(results)} criteria met"
        stored_tasks = [task for task in self.list_tasks() if store.has_results([task])]
        notes = [*_iter_model_notes(stored_tasks, store), self.note]
        if met_count < len(results) and size == FULL:
            notes.append(self.miss_reason)
        if pending_tasks:
            notes.append(_format_pending_note(name, pending_tasks, has_verdict))
        curves = {
            label: {x: get_numeric_value(y.read_value(store)) for x, y in line.items() if _is_stored(y, store)}
            for label, line in self.curves.lines.items()
        }
        return StudyReport(
            name=name,
            question=self.question,
            verdict=verdict,
            size=size.name,
            store=store,
            cpu_seconds=store.sum_cpu_seconds(stored_tasks),
            rows=[self._build_row(quantity, store) for quantity in quantities],
            criteria=results,
            asides=[aside.evaluate(store) for aside in self.asides if is_measured(aside)],
            curves={label: points for label, points in curves.items() if points},
            axes=(self.curves.x_label, self.curves.y_label),
            notes=[note for note in notes if note],
            is_finding=is_finding,
        )

    def _build_row(self, quantity: Quantity, store: ResultStore) -> StudyRow:
        return StudyRow(
            model=quantity.model.title,
            label=quantity.format_label(store),
            published=self.table.get(quantity),
            measured=quantity.read_value(store),
            failed_episodes=quantity.list_failed_episodes(store)
            if isinstance(quantity, SuccessRate | EnvSuccessRate)
            else [],
            unit=get_unit(quantity),
        )


def _list_required_tasks(quantities: Iterable[Quantity]) -> list[StudyTask]:
    tasks = (task for quantity in quantities for task in quantity.list_tasks())
    return list(dict.fromkeys(required for task in tasks for required in expand_dependencies(task)))


def _is_stored(quantity: Quantity, store: ResultStore) -> bool:
    return store.has_results(_list_required_tasks([quantity]))


def _iter_model_notes(tasks: Iterable[StudyTask], store: ResultStore) -> Iterator[str]:
    for task in tasks:
        if isinstance(task, LearnedModel) and (failure := store[task].about["health"].get("failure")):
            yield f"{task.title} failed its closing check: {failure}."
        if isinstance(task, TrainedModel) and store.is_outdated(task):
            yield f"{task.title} was trained with other settings than this version's recipe."


def _format_pending_note(name: str, pending_tasks: Sequence[StudyTask], has_verdict: bool) -> str:
    models = dict.fromkeys(task.name.partition(": ")[0] for task in pending_tasks)
    heading = "Some rows are missing. They need" if has_verdict else "There is no verdict. The study needs"
    return f"{heading} new results of {', '.join(models)}. To make them, run lab reproduce {name}"
