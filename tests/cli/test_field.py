import numpy as np
import pytest
from PIL import Image
from scipy.stats import spearmanr

from engine.world.geometry import get_cell_centers, walking_distance
from engine.world.room import standard_room


def test_predicted_field_ranks_like_the_walking_distance(lab):
    actual = lab.json("field", "--door", 0.8, "--goal", "0.8,0.2")
    predicted, true = np.array(actual["field"], float), np.array(actual["true"], float)
    is_finite = np.isfinite(predicted)
    exact = walking_distance(standard_room(0.8), get_cell_centers(32)[is_finite], (0.8, 0.2))
    assert np.abs(true[is_finite] - exact).max() < 0.02
    assert actual["rank_correlation"] == pytest.approx(spearmanr(predicted[is_finite], exact).statistic, abs=0.02)
    assert actual["rank_correlation"] > 0.95


def test_straight_line_correlates_less_and_is_privileged(lab):
    arguments = "field", "simulator", "--room", "zigzag", "--measure", "straight"
    actual, text = lab.json(*arguments), lab.text(*arguments)
    assert actual["rank_correlation"] < 0.98
    assert f"{actual['rank_correlation']:.3f}" in text and "privileged" in text and "true arrival time" in text


def test_gif_ends_on_the_png(lab, tmp_path):
    for name in "a.gif", "a.png":
        lab.text("field", "simulator", "--save", name)
    with Image.open(tmp_path / "a.gif") as animation, Image.open(tmp_path / "a.png") as image:
        first = np.asarray(animation.convert("RGB"), float)
        animation.seek(animation.n_frames - 1)
        last = np.asarray(animation.convert("RGB"), float)
        assert np.abs(last - np.asarray(image)).mean() < 2 < np.abs(last - first).mean() / 10


@pytest.mark.parametrize("arguments", ["--size 0", "--size 100000", "--size nan", "--goal 0.5,0.1", "--measure wav"])
def test_invalid_input_is_refused(lab, arguments):
    assert arguments.split()[0][2:] in lab.refusal("field", *arguments.split())
