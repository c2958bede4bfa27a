"""Choosing the stored results that each study's report is made from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote

from engine.errors import InputError
from engine.statistics import Rate
from engine.studies.benchmarks import BENCHMARKS
from engine.studies.claims import STUDIES, find_studies
from engine.studies.report import StudyReport, StudyRow
from engine.studies.store import STUDIES_DIRECTORY, ResultEntry, ResultStore, list_archives
from engine.studies.study import Study
from engine.studies.tasks import FULL, SHIPPED, StudySize

OTHER_RESULTS = "other-results"  # the report of the stored results that no study shows


def load_reports(
    names: Sequence[str], size: StudySize, directory: Path | None = None, use_archives: bool = True
) -> list[StudyReport]:
    """The report of each study in `names`, or of all. Each is made from one store in `directory`.

    With no `directory` that is runs/studies, and the shipped results stand in for a study that it lacks.
    """
    studies = find_studies([name for name in names if name != OTHER_RESULTS], size)
    root = directory or STUDIES_DIRECTORY
    roots = [root, *reversed(list_archives(root))] if use_archives else [root]
    stores = [ResultStore.read(path / size.name) for path in roots]
    shipped = [ResultStore.read(SHIPPED)] if directory is None and size == FULL else []
    if use_archives and not shipped and not any(store.entries for store in stores):
        raise InputError(f"{root} holds no {size.name} studies: make them with lab reproduce")
    reports = [
        _build_other_report(size, stores)
        if name == OTHER_RESULTS
        else _choose_report(name, studies[name], size, stores, shipped)
        for name in dict.fromkeys(names or studies)
    ]
    if not names and (other_report := _build_other_report(size, stores)).rows:
        reports.append(other_report)
    return reports


def _choose_report(
    name: str, study: Study, size: StudySize, stores: Sequence[ResultStore], shipped: Sequence[ResultStore]
) -> StudyReport:
    """The user's `stores` come first, newest first, unless they hold too little of the study."""
    for store in stores:
        if not study.list_pending_tasks(store):
            return study.build_report(name, store, size)
    reports = [study.build_report(name, store, size) for store in stores]
    fullest = max(reports, key=lambda report: (bool(report.criteria), len(report.rows)))
    if name not in BENCHMARKS and (fullest.criteria or 2 * len(fullest.rows) >= len(study.list_row_quantities())):
        return fullest
    report = _build_complete_report(name, size, [*stores, *shipped])
    if report is None:
        return study.build_report(name, shipped[0], size) if shipped and not fullest.rows else fullest
    if fullest.rows and fullest.store is not report.store:
        command = f"lab report {name} --from {quote(str(fullest.store.directory.parent))}"
        return replace(report, notes=[*report.notes, f"You have measured a part of this study: see it with {command}"])
    return report


def _build_complete_report(name: str, size: StudySize, stores: Sequence[ResultStore]) -> StudyReport | None:
    """From the first store with every task. Failing that, a benchmark takes the first training runs that one has."""
    seeds = size.training_seeds
    for run_count in range(len(seeds), 0, -1) if name in BENCHMARKS else [len(seeds)]:
        study = STUDIES[name](replace(size, training_seeds=seeds[:run_count]))
        for store in stores:
            if not study.list_pending_tasks(store):
                return study.build_report(name, store, size)
    return None


def _build_other_report(size: StudySize, stores: Sequence[ResultStore]) -> StudyReport:
    """The results that no study's report shows, from the newest of `stores` that has any."""
    question = "Which stored results does no study of this version show?"
    studies = find_studies((), size).values()
    for store in stores:
        shown_names = {task.name for study in studies for task in study.list_reported_tasks(store)}
        entries = [entry for name, entry in store.entries.items() if name not in shown_names]
        if rows := [row for entry in entries for row in _iter_entry_rows(entry)]:
            cpu_seconds = sum(entry.cpu_seconds for entry in entries)
            return StudyReport(OTHER_RESULTS, question, "no criteria", size.name, store, cpu_seconds, rows)
    return StudyReport(OTHER_RESULTS, question, "none stored", size.name, stores[0])


def _iter_entry_rows(entry: ResultEntry) -> Iterator[StudyRow]:
    model, _, label = entry.name.partition(": ")
    successes = [success for _, success in entry.episodes]
    successes += [ratio is not None for episodes in entry.trips.values() for _, ratio in episodes]
    if successes:
        yield StudyRow(model, label, None, Rate.of(successes), unit="trips")
    for key, value in entry.figures.items():
        if value is not None:
            yield StudyRow(model, f"{label}: {key}", None, value)
