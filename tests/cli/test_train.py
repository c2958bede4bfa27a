import json
from pathlib import Path

import pytest
from typer.main import get_command

from engine.card import ValidationMetrics
from engine.models.checkpoint import load_checkpoint
from engine.runs.directory import open_run
from engine.settings import TrainSettings
from lab_console.cli.train import app
from lab_console.formatting.validation import describe_collisions, describe_validation

TINY_OPTIONS = ("--steps", 20, "--clips", 4, "--width", 8)
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_every_setting_has_an_option():
    assert set(TrainSettings.model_fields) <= {parameter.name for parameter in get_command(app).params}


@pytest.mark.usefixtures("short_validation")
def test_run_stores_settings_metrics_model_and_verdict(lab):
    Path("my é.toml").write_bytes(b"\xef\xbb\xbfts_weight = 3\r\nseed = 7\r\ndoors = [0.3, 0.7]\r\n")
    record = lab.json("train", "spatial", *TINY_OPTIONS, "--config", "my é.toml", "--seed", 8)
    metadata = load_checkpoint("runs/spatial-1").metadata
    assert (metadata.training["ts_weight"], metadata.training["seed"], metadata.doors) == (3, 8, (0.3, 0.7))
    assert [row["step"] for row in open_run("spatial-1").read_metrics()] == [10, 20]
    assert (record["state"], record["cause"]) == ("failed", metadata.health.failure)
    assert record["health"]["verdict"] == "undertrained"
    assert record["planning"] == metadata.get_default_planning()._asdict()
    assert 0 < record["health"]["clips_crossing"] < record["health"]["clips_bumping"] < 1
    assert lab.json("runs", "list") == [record] == [lab.json("runs", "watch", "spatial-1")]
    text = " ".join(lab.text("runs", "show", "runs/spatial-1").split())
    assert f"failed: {metadata.health.failure}" in text
    assert "measure {measure}, planner {planner}: {reason}".format(**record["planning"]) in text
    assert "nothing to resume" in lab.refusal("runs", "resume", "spatial-1")


@pytest.mark.usefixtures("short_validation")
def test_room_option_overrides_doors_in_config(lab):
    Path("config.toml").write_text("doors = [0.3]")
    Path("mine.toml").write_text("walls = [[0.0, 0.45, 0.7, 0.55]]")
    record = lab.json("train", *TINY_OPTIONS, "--config", "config.toml", "--room", "mine.toml", "--out", "run")
    metadata = load_checkpoint("run").metadata
    assert (metadata.doors, metadata.rooms[0].walls) == ((), ((0.0, 0.45, 0.7, 0.55),))
    assert record["health"]["clips_crossing"] is None


@pytest.mark.usefixtures("short_validation")
def test_lewm_trains_at_224_pixels_with_history(lab):
    options = ("--steps", 2, "--clips", 4, "--width", 32, "--out", "run")
    record = lab.json("train", "--config", EXAMPLES / "lewm.toml", *options)
    design = load_checkpoint(f"run@{EXAMPLES}/lewm.py:LeWM").metadata.design
    assert (design.image_size, design.history, design.planes) == (224, 3, 6)
    assert open_run("run").read_metrics()[-1]["sigreg"] > 0
    assert record["health"]["verdict"] == "undertrained"


@pytest.mark.usefixtures("short_validation")
def test_env_is_collected_into_run_directory(lab):
    pytest.importorskip("pygame")
    options = ("--env", "pendulum", "--episodes", 30, "--episode-steps", 15)
    assert "size 2, and pendulum has size 1" in lab.refusal("train", "spatial", *options)
    assert not any(Path().iterdir())
    lab.text("train", "vector", *TINY_OPTIONS, *options, "--out", "run")
    metadata = load_checkpoint("run").metadata
    assert (metadata.env, metadata.design.action_size, metadata.design.history) == ("pendulum", 1, 2)
    assert metadata.get_default_planning().measure == "closest"
    assert any(open_run("run").data_directory.iterdir())


@pytest.mark.slow
def test_vector_model_beats_random_actions_on_pendulum(lab):
    pytest.importorskip("pygame")
    assert lab.json("train", "vector", "--env", "pendulum", "--out", "run")["state"] == "done"
    options = ("--trips", 50, "--seed", 1)
    planned = lab.json("eval", "run", *options)
    random = lab.json("eval", "run", *options, "--planner", "random")
    assert planned["settings"]["planner"] == "cem-reduced"
    assert planned["interval"][0] > random["interval"][1]


def test_nan_loss_fails_and_leaves_no_model(lab):
    Path("bad.py").write_text("def nan(rollout):\n    return rollout.codes.sum() * float('nan')")
    process = lab("train", *TINY_OPTIONS, "--loss", "bad.py:nan", "--json")
    record = json.loads(process.stdout)
    assert (process.returncode, record["state"], record["checkpoint"]) == (1, "failed", None)
    assert "not a number" in record["cause"]


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "1e30"])
@pytest.mark.parametrize(
    "option", ["steps", "seed", "width", "clips", "horizon", "rate", "ts-weight", "doors", "image-size", "history"]
)
def test_out_of_range_number_is_refused(lab, option, value):
    message = lab.refusal("train", f"--{option}", value)
    assert option.replace("-", "_").removesuffix("s") in message.replace("-", "_")
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["spatil"], "did you mean 'spatial'"),
        (["--steps", "0"], "steps"),
        (["--config", "typo.toml"], "typo.toml: unknown key 'ts_wieght': did you mean 'ts_weight'"),
        (["--config", "absent.toml"], "cannot read absent.toml"),
        (["--device", "cuda:99", "--detach"], "absent"),
        (["absent.py:Model", "--detach"], "cannot read"),
        (["--data", "typo.toml", "--detach"], "typo.toml"),
        (["--room", "zigzog", "--detach"], "did you mean 'zigzag'"),
        (["--env", "pendulun", "--detach"], "pendulum"),
        (["--doors", "0.5", "--room", "zigzag"], "--doors cannot be given with --room"),
        (["--history", "2"], "the spatial model takes"),
        (["keypoint", "--sigreg", "1"], "does not apply to the keypoint model"),
        (["--out", "typo.toml"], "Not a directory"),
        (["--out", "typo.toml/run", "--detach"], "Not a directory"),
    ],
)
def test_bad_input_leaves_nothing_behind(lab, arguments, message):
    Path("typo.toml").write_text("ts_wieght = 1")
    assert message in lab.refusal("train", *arguments)
    assert list(Path().iterdir()) == [Path("typo.toml")]


def test_training_data_without_crossings_is_pointed_out():
    assert "none cross" in describe_collisions(0.4, 0)
    assert "none" not in describe_collisions(0.4, 0.1) + describe_collisions(0.4, None)


def test_collision_recall_of_failed_locator_is_not_shown():
    health = ValidationMetrics(spread=1, prediction_error=0.5, locator_error=0.97, bumps_foreseen=0.9)
    assert "wall" not in describe_validation(health)
    assert "90%" in describe_validation(health.copy_with(locator_error=0.05))["wall"]
