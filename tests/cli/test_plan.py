import math

import numpy as np
import pytest
from PIL import Image

from engine.world.room import STEP_SIZE, SUCCESS_RADIUS

ENDPOINTS = "--start", "0.2,0.2", "--goal", "0.8,0.2"


def test_trajectory_passes_the_door_and_reaches_the_goal(lab):
    episode = lab.json("plan", "--door", 0.8, *ENDPOINTS)
    trajectory = np.array(episode["trail"])
    assert (episode["reached"], episode["privileged"], episode["familiarity"]) == (True, False, "beyond")
    assert len(trajectory) == episode["steps"] + 1 and math.dist(trajectory[-1], (0.8, 0.2)) <= SUCCESS_RADIUS + 1e-4
    assert trajectory[:, 1].max() >= 0.8 - 0.09375
    shortest = 2 * math.hypot(0.46875 - 0.2, 0.8 - 0.09375 - 0.2) + 0.0625
    assert episode["path_ratio"] == pytest.approx(episode["steps"] * STEP_SIZE / shortest, rel=1e-4)


def test_draws_the_room_and_marks_a_privileged_cost(lab):
    text = lab.text("plan", "--door", 0.8, *ENDPOINTS, "--measure", "walking", "--planner", "greedy", "--ascii")
    assert text.isascii()
    assert all(part in text for part in ("##", "@", "real trail", "walking (privileged)", "never trained"))


def test_unreachable_goal_is_a_result(lab, tmp_path):
    (tmp_path / "[b]shut.toml").write_text("walls = [[0.45, 0, 0.55, 1]]")
    episode = lab.json("plan", "simulator", "--room", "[b]shut.toml")
    assert (episode["reached"], episode["unreachable"], episode["path_ratio"]) == (False, True, None)
    text = lab.text("plan", "simulator", "--room", "[b]shut.toml")
    assert "[b]shut" in text and "no way to the goal; there is none" in text


def test_reports_a_flat_cost(lab, tmp_path):
    (tmp_path / "flat.py").write_text(
        "from engine.planning.measures import Measure\n"
        "class Flat(Measure):\n"
        "    def cost(self, codes, trips):\n"
        "        return codes.new_ones(codes.shape[:3])\n"
    )
    flat = "simulator", "--measure", "flat.py:Flat"
    assert "cost was flat" in lab.text("plan", *flat, "--planner", "greedy")
    assert lab.json("field", *flat)["rank_correlation"] is None


def test_saves_two_models_side_by_side(lab, tmp_path):
    episode = lab.json("plan", "--versus", "simulator", "--start", "0.3,0.5", "--goal", "0.7,0.5", "--save", "a b.gif")
    assert (episode["model"], episode["versus"]["model"]) == ("spatial", "simulator")
    with Image.open(tmp_path / "a b.gif") as animation:
        assert (
            animation.n_frames > max(episode["steps"], episode["versus"]["steps"])
            and animation.width > 1.6 * animation.height
        )
    assert "exists already" in lab.refusal("plan", "--save", "a b.gif")


def test_search_reports_each_iteration(lab):
    rounds = lab.json("plan", "simulator", "--measure", "walking", "--planner", "cem-reduced", "--search")["rounds"]
    assert [metrics["round"] for metrics in rounds] == [1, 2, 3, 4, 5, 6]
    assert [metrics["carrying"] for metrics in rounds] == pytest.approx([12] * 6)
    assert rounds[0]["crossing"] < rounds[-1]["crossing"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--door 0.01", "does not fit"),
        ("--door nan", "does not fit"),
        ("--door 0.5 --room trap", "not both"),
        ("--start 0.5,0.1", "in a wall"),
        ("--goal 2,0.5", "outside the room"),
        ("--goal inf,nan", "outside the room"),
        ("--start 0.5", "takes X,Y"),
        ("--start 0.2,0.2 --goal 0.2,0.21", "already within"),
        ("spatal", "did you mean 'spatial'"),
        ("--versus nobody", "unknown model"),
        ("--versus vector --search", "one model"),
        ("--planner cem --samples 4", "elites"),
        ("--lambda 0", "greater than 0"),
        ("--horizon 1000000000", "horizon"),
        ("--heat eror", "did you mean 'error'"),
        ("--seed -1", "seed"),
        ("--trip -1", "--trip"),
        ("--save trip.mp4", ".png or .gif"),
        ("--device cuda:99", "absent"),
    ],
)
def test_invalid_input_names_the_cause(lab, arguments, cause):
    assert cause in lab.refusal("plan", *arguments.split())


@pytest.mark.parametrize(
    "arguments",
    ["--room near-wall --start 0.1,0.5 --goal 0.45,0.5", "--room maze:1", "--start 0.1,0.2 --goal 0.3,0.8"],
    ids=["wall elsewhere", "maze", "goal on the same side"],
)
def test_crossing_is_absent_where_no_center_wall_separates_start_and_goal(lab, arguments):
    command = ["plan", "simulator", "--measure", "walking", "--planner", "cem-reduced", "--search", *arguments.split()]
    assert {(row["crossing"], row["plan_crosses"]) for row in lab.json(*command)["rounds"]} == {(None, None)}
    assert "cross" not in lab.text(*command)
