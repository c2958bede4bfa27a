import subprocess
import sys

import pytest
import torch
from PIL import Image

from engine.models.checkpoint import load_checkpoint
from engine.world.camera import render
from engine.world.room import standard_room
from lab_console.explain import NAMES

FAST_OPTIONS = {"mppi": ["--rounds", 2], "spider": ["--noise", 0.03]}


def test_without_name_lists_explainers_and_limits(lab):
    text = lab.text("explain")
    assert all(f"\n{name} " in text for name in NAMES)
    assert "Where the analogy stops" in text
    assert [item["name"] for item in lab.json("explain")["explainers"]] == list(NAMES)
    assert lab.text("explain", "--ascii").isascii()


@pytest.mark.parametrize("name", NAMES)
def test_help_example_runs_in_80_ascii_columns(lab, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    example = lab.text("explain", name, "--help").split("Example: lab ")[1].split()
    text = lab.text(*example, *FAST_OPTIONS.get(name, []), "--ascii")
    assert text.isascii() and "?" not in text
    assert max(map(len, text.splitlines())) <= 80
    assert "fitted" in text


def test_mirror_totals_match_published_values(lab):
    totals = [lab.json("explain", "mirror", "--strips", item)["total"] for item in ("whole", "edge", "etched")]
    assert totals == pytest.approx([100, 12, 63], abs=1)
    toggled = lab.json("explain", "mirror", "--toggle", "50-199")
    assert (toggled["total"], toggled["strips_kept"]) == (totals[1], 50)
    assert lab.json("explain", "mirror", "--strips", "etched", "--weights", "planner")["total"] < 10.9


def test_wave_fringes_follow_options(lab):
    result = lab.json("explain", "wave", "--wavelength", 0.1, "--apart", 0.5)
    assert result["settings"] == {"doors": 2, "apart": 0.5, "wavelength": 0.1}
    assert result["fringes"][:4] == pytest.approx(result["expected_fringes"][:4], abs=0.012)
    assert lab.json("explain", "wave", "--doors", 1)["fringes"] == []


def test_mppi_counts_30_trials_per_iteration(lab):
    result = lab.json("explain", "mppi", "--lambda", 0.1, "--doors", 2, "--rounds", 6)
    counts = result["tally"]
    assert (result["round"], counts["draws"], len(counts["cross_by_round"])) == (6, 30, 6)
    assert counts["cross_by_round"][0] < 5 < 25 < counts["cross"] == counts["cross_by_round"][-1]
    assert min(counts["upper"], counts["lower"]) > 5


def test_slit_minimum_bifurcates(lab):
    assert lab.json("explain", "slit", "--noise", 2, "--time-left", 0.55)["valleys"] == [0]
    assert len(lab.json("explain", "slit", "--noise", 2, "--time-left", 0.45)["valleys"]) == 2


def test_spider_takes_detour_above_critical_noise(lab):
    result = lab.json("explain", "spider", "--noise", 0.08)
    assert result["flips_at"] == pytest.approx(0.056, abs=5e-4)
    assert result["spiders"]["bridge"] + result["spiders"]["long_way"] == 20
    assert result["spiders"]["long_way"] > 17


def test_eikonal_reaches_goal_only_by_walking_distance(lab):
    result = lab.json("explain", "eikonal")
    assert (result["straight"], result["walking"]) == pytest.approx((0.7, 0.835683), abs=1e-5)
    assert (result["front"], result["route"]) == pytest.approx((0.8357, 0.8357), abs=0.015)
    assert result["arrives"] is True
    assert lab.json("explain", "eikonal", "--measure", "straight")["arrives"] is False


@torch.no_grad()
def measure_distance_curve(model_name, separations):
    """The normalized latent distance at each of `separations` along one vertical line, away from the walls."""
    model = load_checkpoint(model_name).model
    view = model.encode(render(standard_room(0.5), torch.tensor([(0.25, 0.3 + dy) for dy in (0, *separations)])))
    latents = model.get_smoothing_fn(view.scene[:1])(view.code[None])[0].flatten(1)
    distances = (latents[1:] - latents[0]).norm(dim=1)
    return (distances / distances.max()).tolist()


def test_packets_measures_bundled_models(lab):
    result = lab.json("explain", "packets", "--width", 0.05, "--apart", 0.1)
    assert (result["overlap"], result["distance"]) == pytest.approx((0.3679, 1.1244), abs=1e-4)
    assert list(result["models"]) == ["spatial-plain", "spatial-ts10"]
    plain, smooth = result["models"].values()
    assert smooth["radius"] > plain["radius"]
    assert smooth["flat_from"] > plain["flat_from"]
    for name, curve in result["models"].items():
        assert curve["distances"] == pytest.approx(measure_distance_curve(name, curve["separations"]), abs=0.05)


def test_json_option_may_precede_name(lab):
    assert lab.text("explain", "--json", "mirror") == lab.text("explain", "mirror", "--json")


def test_save_writes_png_and_gif(lab, tmp_path):
    lab.json("explain", "mirror", "--save", "é [1].png")
    lab.json("explain", "eikonal", "--grid", 32, "--save", "front.gif")
    with Image.open(tmp_path / "é [1].png") as image, Image.open(tmp_path / "front.gif") as animation:
        assert (image.format, animation.size) == ("PNG", image.size)
        assert animation.n_frames > 20
    assert "exists already" in lab.refusal("explain", "wave", "--save", "front.gif")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("miror", "did you mean 'mirror'"),
        ("mirror --doors 2", "No such option"),
        ("wave --wavelength 0", "wavelength must be a number from 0.05 to 0.2, not '0'"),
        ("wave --doors 3", "doors must be 1 or 2"),
        ("mppi --lambda nan", "lambda must be a number from 0.001 to 100"),
        ("eikonal --goal 0.5,0.2", "the goal (0.5, 0.2) is in a wall"),
        ("slit --save slit.jpg", ".png or .gif"),
    ],
)
def test_invalid_input_gives_one_line_error(lab, arguments, cause):
    assert cause in lab.refusal("explain", *arguments.split())


def test_importing_explainers_loads_no_heavy_library():
    script = (
        "import sys, lab_console.cli.explain; assert 'numpy' not in sys.modules;"
        "from lab_console.explain import NAMES, find_explainer; list(map(find_explainer, NAMES));"
        "assert not {'torch', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
