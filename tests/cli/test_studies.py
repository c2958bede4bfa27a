"""`lab reproduce` and `lab report`."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from engine.envs.presets.catalog import Preset
from engine.studies import tasks
from engine.studies.claims import STUDIES
from engine.studies.loading import load_reports
from engine.studies.recipes import RECIPES
from engine.studies.store import RESULTS_FILE, ResultStore
from engine.studies.tasks import FULL, SHIPPED
from lab_console.report.documents import format_benchmark_table, render_markdown

ROOT = Path(__file__).parents[2]
FORMAT_1_STUDIES = ROOT / "tests" / "fixtures" / "studies-1"


def test_shipped_results_need_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from lab_console.cli.main import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", code, "report", "--json"], capture_output=True, cwd=tmp_path, check=True
    )
    studies = json.loads(process.stdout)["studies"]
    assert [study["name"] for study in studies] == list(STUDIES)
    assert all(study["criteria"] and study["verdict"] not in ("not run", "incomplete") for study in studies)


def test_manual_shows_the_shipped_results(lab):
    assert (ROOT / "docs" / "results.md").read_text() == render_markdown(load_reports((), FULL))
    table = "\n".join(format_benchmark_table(load_reports((), FULL)))
    assert f"\n{table}\n" in (ROOT / "docs" / "benchmarks.md").read_text()


def test_shipped_models_match_their_results_and_recipes():
    from engine.models.checkpoint import load_checkpoint

    store = ResultStore.read(SHIPPED)
    digests = {}
    all_tasks = dict.fromkeys(task for declare in STUDIES.values() for task in declare(FULL).list_tasks())
    for task in (task for task in all_tasks if store.has_results([task])):  # a benchmark may lack its later runs
        if isinstance(task, tasks.EnvAdaptedModel) or (isinstance(task, tasks.EnvModel) and task.seed != 100):
            continue  # neither quick size nor the TUI reads these
        if isinstance(task, tasks.LearnedModel):
            checkpoint = load_checkpoint(store.get_model_name(task))
            digests[task] = checkpoint.digest
            if isinstance(task, tasks.TrainedModel):
                assert task.resolve(FULL).arguments["settings"] == json.loads(
                    task.settings.parse(checkpoint.metadata.training).model_dump_json()
                )
        elif isinstance(task, tasks.EvaluationTask | tasks.EnvEvaluationTask) and task.model in digests:
            assert store[task].about["digest"] == digests[task.model]


def test_saved_files_agree_and_replace_nothing(lab):
    directory = Path("my [é] report")
    row = lab.json("report", "checks", "distance", "--out", directory)["studies"][0]["rows"][0]
    first = next(csv.DictReader((directory / "results.csv").open(encoding="utf-8")))
    assert (first["study"], int(first["k"]), int(first["n"]), first["published"]) == (
        "checks",
        row["k"],
        72,
        "68 of 72",
    )
    assert f"| 68 of 72 | {row['k']} of 72 (" in (directory / "results.md").read_text()
    tex = (directory / "results.tex").read_text()
    assert tex.isascii()
    assert f"68 of 72 & {row['k']} of 72 (" in tex
    assert not re.search(r"(?<!\\)%", tex.split("\n", 1)[1])
    assert all(Image.open(directory / f"figures/{name}.png").width > 800 for name in ("checks", "distance"))
    assert "is not empty" in lab.refusal("report", "--out", directory)


def test_report_fits_80_columns_in_ascii(lab, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = lab.text("report", "--ascii") + lab.text("report", *STUDIES, "--ascii")
    assert text.isascii()
    assert max(map(len, text.splitlines())) <= 80


def test_report_has_detail_only_for_named_studies(lab):
    summary, detail = lab.text("report").splitlines(), lab.text("report", "checks").splitlines()
    assert [line.split()[0] for line in summary[: len(STUDIES) + 1]] == ["study", *STUDIES]
    assert len(summary) < len(STUDIES) + 8
    verdicts = [study["verdict"] for study in lab.json("report")["studies"]]
    assert any(f"reproduced: {verdicts.count('reproduced')} of 10." in line for line in summary)
    assert detail[1].split() == ["checks", "reproduced", "2", "of", "2", "shipped"]
    assert "    Control (the finer grid) fails:" in detail


def test_stored_results_replace_the_shipped_ones(lab):
    shutil.copytree(FORMAT_1_STUDIES, "runs/studies")
    own, shipped = lab.json("report", "checks", "oracle")["studies"]
    assert (own["record"], own["verdict"], shipped["record"]) == ("runs/studies/full", "reproduced", str(SHIPPED))
    assert lab.json("report", "oracle", "--from", FORMAT_1_STUDIES)["studies"][0]["verdict"] == "not run"


@pytest.mark.parametrize(("old", "new", "cause"), [('"format":1', '"format":2', "upgrade"), ("}\n", "", "cut off")])
def test_newer_or_damaged_results_are_refused(lab, old, new, cause):
    path = Path(shutil.copytree(FORMAT_1_STUDIES, "mine")) / "full" / RESULTS_FILE
    path.write_text(path.read_text().replace(old, new))
    assert cause in lab.refusal("report", "--from", "mine")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["reproduce", "oracel"], "did you mean 'oracle'"),
        (["reproduce", "--workers", "0"], "workers"),
        (["report", "--quick"], "holds no quick studies"),
        (["report", "--from", "nowhere"], "holds no full studies"),
    ],
)
def test_bad_input_leaves_nothing_behind(lab, arguments, cause):
    assert cause in lab.refusal(*arguments)
    assert not Path("runs").exists()


def test_help_names_every_study(lab):
    assert set(STUDIES) <= set(re.findall(r"[\w-]+", re.sub(r"-\n\s+", "-", lab.text("reproduce", "--help"))))


def test_quick_study_resumes_and_matches_the_shipped_figures(lab):
    command = "reproduce", "crossings", "--quick", "--workers", 1, "--device", "cpu"
    task_count = lab.json(*command, "--estimate")["to_do"]
    first = lab.json(*command)
    assert (first["cells"], first["skipped"], first["failed"]) == (task_count, 0, 0)
    assert first["studies"][0]["verdict"].startswith("quick: ")
    shipped = lab.json("report", "crossings")["studies"][0]["rows"][0]
    assert first["studies"][0]["rows"][0]["k"] == pytest.approx(shipped["k"], abs=4)  # CPUs round differently

    next(Path("runs/studies/cells").iterdir()).unlink()
    assert lab.json(*command, "--estimate")["to_do"] == 1
    Path("runs/studies/quick", RESULTS_FILE).unlink()
    second = lab.json(*command)
    assert (second["skipped"], second["studies"][0]["rows"]) == (task_count - 1, first["studies"][0]["rows"])
    assert lab.json("report", "crossings", "--quick")["studies"] == second["studies"]


def test_quick_study_with_no_shipped_models_is_skipped(lab, monkeypatch):
    monkeypatch.setattr(tasks, "SHIPPED", Path("empty"))
    assert "its models are not shipped" in lab.refusal("reproduce", "checks", "--quick")


def test_study_with_a_missing_package_is_skipped(lab, monkeypatch):
    monkeypatch.setattr(Preset, "find_missing_modules", lambda preset: list(preset.modules))
    process = lab("reproduce", "swm-tworoom", "oracle", "--estimate", "--json")
    assert "the study swm-tworoom needs: pip install stable-worldmodel" in process.stderr
    assert json.loads(process.stdout) == lab.json("reproduce", "oracle", "--estimate")
    assert "--no-deps ogbench" in lab.refusal("reproduce", "ogbench")


@pytest.mark.slow
def test_quick_benchmark_repeats_the_shipped_episodes(lab):
    pytest.importorskip("gymnasium")
    (study,) = lab.json("reproduce", "nuisances", "--quick", "--workers", 1, "--device", "cpu")["studies"]
    shipped = ResultStore.read(SHIPPED)
    for case, declared in zip(study["cases"], STUDIES["nuisances"](FULL).cases, strict=True):
        (task,) = declared.rates[0].list_tasks()
        expected = sum(success for _, success in shipped[task].episodes[:17])
        assert case["runs"] == [{"k": pytest.approx(expected, abs=1), "n": 17}]  # CPUs round differently


@pytest.mark.slow
def test_results_of_other_code_are_archived_and_still_reported(lab):
    shutil.copytree(FORMAT_1_STUDIES / "full", "runs/studies/quick")
    model_path = Path("runs/studies/quick/spatial-plain-100.safetensors")
    model_path.write_text("a model of the release")
    (expected,) = lab.json("report", "checks", "--quick")["studies"]
    lab.json("reproduce", "crossings", "--quick", "--workers", 1, "--device", "cpu")
    old, new = lab.json("report", "checks", "crossings", "--quick")["studies"]
    assert old == expected | {"record": "runs/studies/earlier-1/quick"}
    assert new["record"] == "runs/studies/quick"
    assert Path(old["record"], model_path.name).read_text() == "a model of the release"
    assert ResultStore.read(Path(old["record"])).entries == ResultStore.read(FORMAT_1_STUDIES / "full").entries


def test_user_file_at_a_model_path_is_not_replaced(lab):
    path = Path("mine/quick/vector-100.safetensors")
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    process = lab("reproduce", "crossings", "--quick", "--out", "mine")
    assert (process.returncode, path.read_text()) == (2, "mine")
    assert f"{path} exists already" in process.stderr


@pytest.mark.slow
def test_full_size_trains_and_reports_failed_models(lab, monkeypatch):
    monkeypatch.setitem(RECIPES, "vector", {"model": "vector", "steps": 1})
    (study,) = lab.json("reproduce", "baseline")["studies"]
    assert study["verdict"] == "not reproduced"
    assert "failed its closing check" in study["notes"][0]


@pytest.mark.slow
def test_every_study_runs_at_quick_size(lab):
    result = lab.json("reproduce", "--quick")
    studies = [study for study in result["studies"] if study["name"] not in result["skipped_studies"]]
    assert all(study["verdict"].startswith("quick: ") for study in studies)
