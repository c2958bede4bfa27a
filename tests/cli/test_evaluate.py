"""`lab eval`, `lab compare` and `lab diagnose`. The simulator is the model wherever the answer must be known."""

import json
import re
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
from scipy.stats import binomtest, fisher_exact

from engine.experiments.evaluate import evaluation
from engine.models.checkpoint import load_checkpoint, serialize_checkpoint

FIXTURE = Path(__file__).parents[1] / "fixtures" / "result-1.json"
ORACLE_EVAL = "eval", "simulator", "--planner", "greedy", "--seed", 1
WALKING, STRAIGHT = ((*ORACLE_EVAL, "--measure", measure) for measure in ("walking", "straight"))
SMALL = "--measure", "code", "--planner", "greedy", "--trips", 1


@pytest.fixture
def collapsed(lab):
    """A model whose latent is the same for every observation."""
    checkpoint = load_checkpoint("vector")
    for weights in checkpoint.model.parameters():
        weights.zero_()
    metadata = checkpoint.metadata.copy_with(doors=(0.3, 0.7), health={"failure": "the code has collapsed"})
    Path("[red]é x.safetensors").write_bytes(serialize_checkpoint(replace(checkpoint, metadata=metadata)))
    return "[red]é x.safetensors"


def test_json_holds_totals_and_provenance(lab):
    actual = lab.json(*WALKING, "--doors", "0.1,0.9", "--trips", 3, "--out", "a.json")
    assert (actual["reached"], actual["trips"], actual["privileged"], actual["complete"]) == (6, 6, True, True)
    assert actual["interval"] == pytest.approx(list(binomtest(6, 6).proportion_ci(method="wilson")))
    assert 0.8 < actual["path_ratio"] < 1.15
    assert {"seconds", "digest", "version", "format", "device", "path", "settings", "planner"} < actual.keys()
    assert json.loads(Path("a.json").read_text()) == actual


def test_reports_failure_flat_cost_and_distribution_shift(lab, collapsed):
    text = lab.text("eval", collapsed, *SMALL, "--doors", "0.3,0.5,0.9", "--ascii")
    assert text.isascii()
    assert re.findall(r"door \S+ +(\w+) +(?:0 of 1 +0-79%|1 of 1 +21-100%)", text) == ["trained", "between", "beyond"]
    assert "failed its check: the code has collapsed" in text
    assert "In 3 of 3 trips the cost was flat" in text
    actual = lab.json("eval", collapsed, *SMALL, "--door", 0.1, "--seed", 1)
    assert (actual["model"], actual["failure"], actual["path_ratio"]) == (collapsed, "the code has collapsed", None)
    assert lab.text("diagnose", collapsed, "--door", 0.5).startswith(f"{collapsed} · door 0.3\ncheck      FAILED")
    assert lab.json("diagnose", collapsed, "--door", 0.5)["spread"] < 0.05


def test_unreachable_goal_is_a_result(lab):
    Path("sealed.toml").write_text("walls = [[0.45, 0, 0.55, 1]]")
    text = lab.text(*ORACLE_EVAL, "--measure", "wavefront", "--room", "sealed.toml", "--trips", 1)
    assert "In 1 of 1 trips the measure found the goal unreachable" in text
    assert "privileged" in text


def test_interrupt_keeps_finished_episodes(lab, monkeypatch):
    run = evaluation.Evaluation.run

    def run_until_interrupted(self):
        yield from islice(run(self), 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(evaluation.Evaluation, "run", run_until_interrupted)
    process = lab(*WALKING, "--trips", 2, "--out", "part.json")
    assert (process.returncode, process.stderr) == (130, "lab: stopped after 3 of 18 trips\n")
    assert "15 trips were not made" in process.stdout
    assert lab.json("compare", "part.json", "part.json")["paired"]["both"] == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "spatail"], "did you mean 'spatial'"),
        (["eval", "--doors", "0.01"], "does not fit"),
        (["eval", "--doors", "nan"], "finite"),
        (["eval", "--doors", "0.5", "--room", "trap"], "not both"),
        (["eval", "--room", "zigzg"], "did you mean 'zigzag'"),
        (["eval", "--trips", "0"], "trips"),
        (["eval", "--trips", "999999"], "limit of 1,000,000"),
        (["eval", "--seed", "-1"], "seed"),
        (["eval", "--planner", "cem", "--elites", "600"], "cannot keep 600"),
        (["eval", "--planner", "mppi", "--lambda", "inf"], "finite"),
        (["eval", "--grid", "100000"], "grid"),
        (["eval", "--out", "a.csv"], "end in .json"),
        (["eval", "--out", "nowhere/a.json"], "does not exist"),
        (["eval", "--out", FIXTURE], "exists already"),
        (["compare", "spatial", "absent.json"], "cannot read absent.json"),
        (["compare", FIXTURE, FIXTURE, "--trips", "3"], "both are saved"),
        (["diagnose", "--measure", "code"], "--trip"),
        (["diagnose", "--trip", "0", "--doors", "0.2,0.8"], "one door"),
        (["diagnose", "--trip", "-1"], "--trip"),
    ],
)
def test_invalid_input_names_the_cause(lab, arguments, cause):
    assert cause in lab.refusal(*arguments)


def test_saved_results_pair_where_they_overlap(lab):
    a = lab.json(*WALKING, "--doors", "0.1,0.5", "--trips", 12, "--out", "a.json")
    b = lab.json(*STRAIGHT, "--doors", "0.9,0.1", "--trips", 10, "--out", "b.json")
    failure_count = sum(not episode["reached"] for episode in b["outcomes"] if episode["door"] == 0.1)
    actual = lab.json("compare", "a.json", "b.json")
    assert a["reached"] == 24
    assert actual["paired"] == {"both": 10 - failure_count, "only_first": failure_count, "only_second": 0, "neither": 0}
    assert actual["p"] == pytest.approx(binomtest(0, failure_count).pvalue)
    assert (actual["a"]["left_out"], actual["b"]["left_out"]) == (14, 10)
    assert actual["differences"].keys() == {"measure", "doors", "trips"}
    assert "A reaches significantly more goals (exact McNemar" in lab.text("compare", "a.json", "b.json")


def test_other_seeds_and_walls_are_not_paired(lab):
    for name, seed, top in (("a", 1, 0.5), ("b", 2, 0.5), ("c", 1, 0.8)):
        Path("room.toml").write_text(f"walls = [[0.45, 0, 0.55, {top}]]")
        lab.text(*STRAIGHT, "--room", "room.toml", "--trips", 6, "--seed", seed, "--out", f"{name}.json")
    for other in ("b.json", "c.json"):
        actual = lab.json("compare", "a.json", other)
        table = [[actual[side]["reached"], 6 - actual[side]["reached"]] for side in "ab"]
        assert (actual["paired"], actual["p"]) == (None, pytest.approx(fisher_exact(table).pvalue))
    assert "nothing is paired" in lab.text("compare", "a.json", "c.json")


def test_model_is_not_significantly_better_than_itself_in_an_easier_room(lab):
    for name, top in (("open", 0.1), ("sealed", 1)):
        Path("room.toml").write_text(f"walls = [[0.45, 0, 0.5, {top}]]")
        lab.text(*WALKING, "--room", "room.toml", "--trips", 8, "--out", f"{name}.json")
    assert not lab.json("compare", "open.json", "sealed.json")["significant"]
    assert "different layouts" in lab.text("compare", "open.json", "sealed.json")


@pytest.mark.parametrize("new_content", ["walls = [[0.45, 0, 0.5, 1]]", None], ids=["edited", "deleted"])
def test_comparison_uses_the_stored_walls(lab, new_content):
    Path("room.toml").write_text("walls = [[0.45, 0, 0.5, 0.1]]")
    lab.text(*WALKING, "--room", "room.toml", "--trips", 8, "--out", "result.json")
    Path("room.toml").unlink()
    if new_content:
        Path("room.toml").write_text(new_content)
    actual = lab.json("compare", "result.json", "simulator", "--measure", "walking", "--planner", "greedy")
    assert actual["paired"] == {"both": 8, "only_first": 0, "only_second": 0, "neither": 0}
    assert actual["p"] == 1


def test_equal_layouts_count_once(lab):
    for name in ("a.toml", "b.toml"):
        Path(name).write_text("walls = [[0.45, 0, 0.5, 0.1]]")
    rooms = [word for name in ("a.toml", "b.toml", "maze:1-2", "maze:2") for word in ("--room", name)]
    actual = lab.json(*WALKING, *rooms, "--trips", 2)
    assert [row["room"] for row in actual["by_room"]] == ["a", "maze:1", "maze:2"]
    assert actual["trips"] == 6


def test_output_file_that_appears_during_the_evaluation_is_kept(lab, monkeypatch):
    build_result = evaluation.Evaluation.build_result

    def build_result_after_another_writer(self):
        Path("same.json").write_text("another command's result")
        return build_result(self)

    monkeypatch.setattr(evaluation.Evaluation, "build_result", build_result_after_another_writer)
    process = lab(*WALKING, "--door", 0.5, "--trips", 1, "--out", "same.json", "--json")
    assert Path("same.json").read_text() == "another command's result"
    assert (process.returncode, json.loads(process.stdout)["reached"]) == (2, 1)


def test_name_of_two_models_is_refused(lab):
    Path("spatial").mkdir()
    Path("spatial/model.safetensors").write_bytes(serialize_checkpoint(load_checkpoint("vector")))
    assert "./spatial" in lab.refusal("eval", "spatial")
    options = ("--door", 0.5, "--trips", 1)
    assert lab.json("eval", "./spatial", *options)["digest"] == load_checkpoint("vector").digest
    assert lab.json("eval", *options)["digest"] == load_checkpoint("bundled:spatial").digest


def test_model_repeats_the_episodes_of_a_format_1_result(lab):
    actual = lab.json("compare", "simulator", FIXTURE, "--measure", "walking", "--planner", "greedy")
    assert (actual["a"]["reached"], actual["b"]["trips"], actual["b"]["format"], actual["b"]["left_out"]) == (
        4,
        4,
        1,
        0,
    )


def test_edited_result_loads_and_damaged_result_is_refused(lab):
    values, path = json.loads(FIXTURE.read_text()), Path(shutil.copy(FIXTURE, "my é.json"))
    clean = lab.json("compare", path, FIXTURE)
    path.write_text(json.dumps(values, indent=2), "utf-8-sig", newline="\r\n")
    assert lab.json("compare", path, FIXTURE) == clean
    for text, cause in (
        (json.dumps(values)[:200], "cut off"),
        ("[1]", "is not a result"),
        (json.dumps(values | {"format": 99}), "upgrade the lab"),
        (json.dumps(values | {"rooms": []}), "does not fit its rooms"),
        (json.dumps({"format": 1}), "is missing"),
    ):
        path.write_text(text)
        assert cause in lab.refusal("compare", path, FIXTURE)


def test_oracle_model_has_exact_diagnostics(lab):
    actual = lab.json("diagnose", "simulator", "--doors", "0.1,0.5")
    assert actual["read_back"] == pytest.approx({"x": 1, "y": 1})
    assert [(row["all"]["right"], row["all"]["heights"]) for row in actual["crossings"]] == [(37, 37)] * 2
    assert actual["distance_curve"]["0.2"] == pytest.approx(0.5, abs=1e-3)


def test_diagnose_explains_a_failed_episode(lab):
    outcomes = lab.json(*STRAIGHT, "--door", 0.1, "--trips", 4)["outcomes"]
    failed_index = next(episode["number"] for episode in outcomes if not episode["reached"])
    arguments = "diagnose", *STRAIGHT[1:], "--door", 0.1, "--trip", failed_index
    assert lab.json(*arguments)["cause"] == "measure"
    assert "Likely cause: measure" in lab.text(*arguments)


@pytest.mark.parametrize("env", ["pendulum:x.toml", "pendulum:Swing-v0", "diverse-maze:1-2/../x.toml"])
def test_stored_env_that_only_starts_like_a_preset_is_not_opened(lab, env):
    result = lab.json("eval", "--door", 0.5, "--trips", 1)
    result["settings"] |= {"doors": [], "env": env}
    Path("stored.json").write_text(json.dumps(result | {"rooms": [], "env_identity": "pendulum"}))
    assert "can run code" in lab.refusal("compare", "stored.json", "spatial")
