import csv
import json
import shutil
from pathlib import Path

import pytest
from scipy.stats import binomtest

from engine.errors import InputError
from engine.results import EvaluationResult
from engine.sweeps.grid import read_sweep
from engine.sweeps.table import check_table_is_replaceable
from engine.world.room import NINE_DOORS

ROOT = Path(__file__).parents[2]
ONE_WORKER = ("--workers", 1, "--threads", 1, "--device", "cpu")


def write_sweep(text):
    Path("grid.toml").write_text(text)
    return read_sweep(Path("grid.toml"))


def test_every_list_is_an_axis(lab):
    sweep = read_sweep(ROOT / "examples" / "sweep.toml")
    assert len({trial.task.key for trial in sweep.trials}) == 2 * 3 * 3 * 2
    assert len({dependency.key for trial in sweep.trials for dependency in trial.task.dependencies}) == 2 * 3
    assert len(write_sweep("[train]\ndoors = [0.3, 0.7]").models) == 1
    assert len(write_sweep("[train]\ndoors = [[0.5], [0.3, 0.7]]").models) == 2
    two_tables = '[[eval]]\ndoors = 0.5\nrooms = "trap"\n[[eval]]\ndoors = 0.5\nplanner = "mppi"\nlambda = [0.1, 1, 3]'
    assert len(write_sweep(f'models = "vector"\n{two_tables}').trials) == 2 + 3


def test_toml_encoding_does_not_change_keys(lab):
    expected = write_sweep("[train]\nts_weight = [10.0]\n[eval]\ndoors = [0.5]\n")
    Path("é x.toml").write_bytes(b"\xef\xbb\xbf[train]\r\nts_weight = 10\r\n[eval]\r\ndoors = 0.5\r\n")
    assert [task.key for task in read_sweep(Path("é x.toml")).tasks] == [task.key for task in expected.tasks]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs a [train] table"),
        ("[trian]", "did you mean 'train'"),
        ("train = 3", "train"),
        ("format = 2\n[train]", "format"),
        ("[train]\nseeds = [1, 2]", "[train]: unknown key 'seeds': did you mean 'seed'"),
        ("[train]\nsteps = [10, 'many']", "[train]: steps"),
        ("[train]\nrate = [0.1, nan]", "rate"),
        ("[train]\nseed = []", "seed is an empty list"),
        ("[train]\ndata = 'absent.npz'", "cannot read"),
        ("[train]\ndata = 'absent.npz'\n[eval]", "cannot be evaluated in our rooms"),
        ("[train]\n[eval]\ndoors = [0.5, 2]", "does not fit"),
        ("[train]\n[eval]\ndoors = [[0.5, 0.6]]", "plain lists"),
        ("[train]\n[eval]\nmeasure = ['code', 'walkin']", "did you mean 'walking'"),
        ("[train]\n[eval]\nplanner = 'absent.py:Mine'", "cannot read"),
        ("[train]\n[eval]\nrooms = 'zigzg'", "did you mean 'zigzag'"),
        ("[train]\n[eval]\nrooms = 'maze:1-1000'\ntrips = 10000", "limit"),
        ("[train]\nenv = 'pendulum'\n[eval]\ndoors = 0.5", "cannot be evaluated in our rooms"),
        ("[train]\nenv = 'pendulun'", "did you mean 'pendulum'"),
        ("[train]\nroom = 'zigzg'", "did you mean 'zigzag'"),
        ("models = ['spatail']", "did you mean 'spatial'"),
        ("models = ['./grid.toml']", "not a checkpoint"),
        ("[train]\n" + "\n".join(f"{key} = {list(range(999))}" for key in ("seed", "spread", "inverse")), "limit"),
    ],
    ids=lambda value: value[:40],
)
def test_mistakes_are_named_before_any_work(lab, text, cause):
    Path("grid.toml").write_text(text)
    assert cause in lab.refusal("sweep", "grid.toml")
    assert list(Path().iterdir()) == [Path("grid.toml")]


@pytest.mark.parametrize("option", [("--workers", 0), ("--threads", -1), ("--workers", 10**9), ("--device", "tpu")])
def test_invalid_cluster_options_are_refused(lab, option):
    assert option[0][2:] in lab.refusal("sweep", ROOT / "examples" / "sweep.toml", *option)


def test_table_pools_seeds_and_isolates_failures(lab):
    shutil.copytree(ROOT / "examples", "my ideas")
    Path("my ideas/bad.py").write_text("def measure(model, goal):\n    return 1 / 0")
    Path("my ideas/open.toml").write_text("walls = []")
    Path("my ideas/grid.toml").write_text("""
        [train]
        model = "model.py:Bilinear"
        losses = ["loss.py:straightness"]
        steps = 40
        width = 16
        seed = [0, 1]
        [eval]
        doors = 0.5
        rooms = "open.toml"
        measure = ["measure.py:BeeLine", "bad.py:measure"]
        planner = "planner.py:Doglegs"
        samples = 8
        horizon = 2
        trips = 5
    """)

    process = lab("sweep", "my ideas/grid.toml", *ONE_WORKER, "--json")
    output = json.loads(process.stdout)
    directory = Path("runs/sweep-grid")
    assert (process.returncode, output["cells"], output["skipped"], output["failed"]) == (1, 10, 0, 4)
    assert "bad.py, line 2: ZeroDivisionError" in output["errors"][0]
    rows = {(row["eval"]["measure"], row["place"]): row for row in output["rows"]}
    assert (rows["bad.py:measure", "all"]["missing"], rows["bad.py:measure", "all"]["interval"]) == (4, None)
    assert rows["measure.py:BeeLine", 0.5]["familiarity"] == "trained"

    results = [EvaluationResult.model_validate_json(path.read_bytes()) for path in directory.glob("cells/*.json")]
    digests = {result.digest for result in results}
    by_seed = [sum(result.reached for result in results if result.digest == digest) for digest in digests]
    pooled = rows["measure.py:BeeLine", "all"]
    assert (pooled["reached"], pooled["trips"], pooled["seeds"]) == (sum(by_seed), 20, 2)
    assert pooled["seed_range"] == [min(by_seed) / 10, max(by_seed) / 10]
    assert pooled["interval"] == pytest.approx(list(binomtest(sum(by_seed), 20).proportion_ci(method="wilson")))
    assert pooled["failed_models"] == 2
    saved = list(csv.DictReader((directory / "table.csv").read_text().splitlines()))
    assert [int(row["reached"]) for row in saved] == [row["reached"] for row in output["rows"]]


def test_sweep_agrees_with_eval(lab):
    write_sweep("models = ['spatial', 'simulator']\n[eval]\ndoors = [0.2]\ntrips = 3")
    text = lab.text("sweep", "grid.toml", *ONE_WORKER)
    row, _ = lab.json("sweep", "grid.toml")["rows"]
    evaluation = lab.json("eval", "--doors", 0.2, "--trips", 3, "--device", "cpu")
    assert [row[key] for key in ("reached", "trips", "path_ratio")] == [
        evaluation["reached"],
        3,
        evaluation["path_ratio"],
    ]
    assert "0.2 beyond" in text
    assert text.count("privileged") == 1


def test_repeated_episodes_count_once(lab):
    for name in ("first", "second"):
        Path(f"{name}.toml").write_text("walls = [[0.45, 0, 0.5, 0.1]]")
    rooms = ["maze:1-2", "maze:2", "first.toml", "second.toml"]
    write_sweep(f"models = 'simulator'\n[eval]\nrooms = {rooms}\ntrips = 2\nplanner = 'random'\nmeasure = 'straight'")
    rows = lab.json("sweep", "grid.toml", *ONE_WORKER)["rows"]
    assert [row["trips"] for row in rows] == [4, 2, 2, 2, 6]


@pytest.mark.parametrize("name", ["table.csv", "table.json", "workers.log"])
def test_user_file_in_the_output_directory_is_refused(lab, name):
    write_sweep("models = 'simulator'")
    path = Path("mine", name)
    path.parent.mkdir()
    path.write_text('{"format": 1, "rows": []}')
    assert f"{path} exists already" in lab.refusal("sweep", "grid.toml", "--out", "mine")
    assert list(path.parent.iterdir()) == [path]


def test_table_of_the_release_is_replaceable_until_it_is_edited(lab):
    directory = shutil.copytree(ROOT / "tests/fixtures/released/stored/sweep", Path("sweep"))
    check_table_is_replaceable(directory)
    with (directory / "table.csv").open("a") as file:
        file.write("my note")
    with pytest.raises(InputError, match=r"table\.csv exists already"):
        check_table_is_replaceable(directory)


def test_locations_default_to_the_training_environment(lab):
    def list_locations(text, envs=()):
        Path("grid.toml").write_text(text)
        return [trial.location for trial in read_sweep(Path("grid.toml"), envs).trials]

    assert list_locations("[train]\nenv = ['pendulum', 'swm-tworoom']") == ["pendulum", "swm-tworoom"]
    assert list_locations("[train]\nroom = 'zigzag'") == list(NINE_DOORS)
    assert list_locations("[train]\n[eval]\ndoors = 0.5", ["pendulum"]) == ["pendulum"]


ENV_SOURCE = """
from pathlib import Path

import gymnasium
import numpy as np
from drawing import draw_agent


class Field(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    observation_space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, goal = self.np_random.uniform(4, 28, (2, 2))
        return draw_agent(self.position), {"goal": draw_agent(goal)}

    def step(self, action):
        self.position = np.clip(self.position + action, 2, 30)
        success = (Path(__file__).parents[1] / "success.txt").read_text() == "yes"
        return draw_agent(self.position), 0, False, False, {"success": success}
"""
DRAWING_SOURCE = """
import numpy as np


def draw_agent(position):
    distances = np.linalg.norm(np.indices((32, 32)).T - position, axis=-1)
    return np.repeat(255 * np.exp(-(distances[..., None] ** 2) / 8), 3, -1).astype(np.uint8)
"""


@pytest.mark.slow
def test_environment_files_travel_and_are_hashed(lab):
    Path("code").mkdir()
    Path("code/field.py").write_text(ENV_SOURCE)
    Path("code/drawing.py").write_text(DRAWING_SOURCE)
    Path("success.txt").write_text("no")
    Path("field.toml").write_text(
        f"env = '{Path.cwd()}/code/field.py:Field'\ndata_files = ['success.txt']\nmax_steps = 3"
    )
    lab.text("collect", "--env", "field.toml", "--episodes", 20, "--steps", 20, "--out", "data")
    training = "model = 'vector'\nsteps = 10\nclips = 4\nwidth = 8\nhorizon = 2"
    write_sweep(f"""
        [[train]]
        {training}
        data = "data"
        [[train]]
        {training}
        env = "field.toml"
        episodes = 20
        episode_steps = 20
        [eval]
        env = "field.toml"
        trips = 2
        planner = "random"
    """)
    output = lab.json("sweep", "grid.toml", *ONE_WORKER)
    assert [(row["place"], row["reached"], row["trips"]) for row in output["rows"]] == [("field.toml", 0, 2)] * 2

    def list_keys():
        return [task.key for task in read_sweep(Path("grid.toml")).tasks]

    for path, text in (("success.txt", "yes"), ("code/drawing.py", DRAWING_SOURCE + "# edited")):
        old_keys = list_keys()
        Path(path).write_text(text)
        assert [key in old_keys for key in list_keys()] == [True, False, False, False]


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        (
            "models = 'spatial'",
            "takes frames of shape [32, 32, 2] and actions of size 2, not frames of shape [32, 32, 3]",
        ),
        ("[train]\nmodel = 'vector'", "model=vector does not fit field.py:Field"),
        ("models = 'keypoint-diverse-maze'", "takes frames of shape [64, 64, 3]"),
        ("models = 'simulator'", "own dynamics"),
    ],
)
def test_unfit_model_is_refused_before_any_work(lab, models, cause):
    Path("field.py").write_text(ENV_SOURCE)
    Path("drawing.py").write_text(DRAWING_SOURCE)
    write_sweep(f"{models}\n[eval]\nenv = 'field.py:Field'")
    assert cause in lab.refusal("sweep", "grid.toml", *ONE_WORKER)
    assert not Path("runs").exists()


def test_seeds_cannot_repeat_the_episodes_of_a_layout_file(lab):
    Path("layouts.json").write_text("{}")
    Path("maze.toml").write_text("env = 'diverse-maze'\narguments = { layout_file = 'layouts.json' }")
    with pytest.raises(InputError, match="would repeat the episodes"):
        write_sweep("models = 'keypoint-diverse-maze'\n[eval]\nenv = 'maze.toml'\nseed = [100, 101]")
