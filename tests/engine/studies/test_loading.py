"""Which store a report is made from, with the results that the release stored."""

import gzip
from pathlib import Path

import pytest

from engine.statistics import Rate
from engine.studies.loading import OTHER_RESULTS, load_reports
from engine.studies.store import RESULTS_FILE, ResultEntry, ResultStore
from engine.studies.tasks import FULL, SHIPPED

RELEASED_RESULTS = Path(__file__).parents[2] / "fixtures" / "released" / "measured.jsonl.gz"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = Path("runs/studies/full")
    directory.mkdir(parents=True)
    (directory / RESULTS_FILE).write_bytes(gzip.decompress(RELEASED_RESULTS.read_bytes()))
    return ResultStore.read(directory)


def test_study_that_needs_other_models_shows_the_stored_figures(store):
    (report,) = load_reports(["oracle"], FULL)
    assert (report.verdict, report.criteria, report.store.directory) == ("incomplete", [], store.directory)
    assert Rate(116, 216) in [row.measured for row in report.rows]
    assert "needs new results of encoder-plain-100, encoder-ts10-100." in report.notes[-1]


def test_model_of_another_recipe_gives_no_verdict(store):
    store.entries["spatial-plain-100"].about["training"]["ts_weight"] = 3
    store.write()
    (report,) = load_reports(["checks"], FULL)
    assert (report.verdict, len(report.rows)) == ("incomplete", 5)
    assert report.notes[0] == "spatial-plain, run 100 was trained with other settings than this version's recipe."


def test_shipped_report_points_to_a_small_stored_part(store):
    names = [name for name in store.entries if name.startswith("spatial-plain-100")]
    ResultStore(store.directory, {name: store.entries[name] for name in names}).write()
    (report,) = load_reports(["crossings"], FULL)
    assert report.store.directory == SHIPPED
    assert report.notes[-1].endswith("lab report crossings --from runs/studies")


def test_part_of_a_pooled_row_is_reported(store):
    del store.entries["spatial-plain-100: 24 trips at 0.1 by straight/32, cem-reduced"]
    store.write()
    (report,) = load_reports([OTHER_RESULTS], FULL)
    assert "24 trips at 0.9 by straight/32, cem-reduced" in [row.label for row in report.rows]


def test_results_that_no_study_names_are_reported(store):
    entries = [
        ResultEntry(name="old-100: trips", key="a", cpu_seconds=1, trips={"0.5": [(9, 1.1), (100, None)]}),
        ResultEntry(name="old-100: probe", key="b", cpu_seconds=1, figures={"radius": 0.25}),
    ]
    ResultStore(store.directory, {entry.name: entry for entry in entries}).write()
    (report,) = load_reports([OTHER_RESULTS], FULL)
    assert [(row.label, row.measured) for row in report.rows] == [("probe: radius", 0.25), ("trips", Rate(1, 2))]
    assert load_reports((), FULL)[-1].rows == report.rows
