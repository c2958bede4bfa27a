import json

import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

from engine.envs.presets.layouts import (
    canonicalize_layout,
    generate_train_layouts,
    get_free_cells,
    read_layout_file,
    sample_test_cells,
)
from engine.errors import InputError

LAYOUT = ["#####", "#OOO#", "###O#", "#OOO#", "#####"]


@pytest.mark.parametrize(("size", "band"), [(6, (5, 16)), (10, (5, 8)), (10, (13, 16))])
def test_generated_mazes_are_connected_with_goals_in_band(size, band):
    rng = np.random.default_rng(0)
    for _ in range(20):
        layout, start, goal = sample_test_cells(rng, size, band, frozenset())
        cells = get_free_cells(layout)
        is_adjacent = np.abs(np.array(cells)[:, None] - np.array(cells)).sum(-1) == 1
        distances = shortest_path(is_adjacent, unweighted=True)
        assert np.isfinite(distances).all()
        assert band[0] <= distances[cells.index(start), cells.index(goal)] <= band[1]


def test_test_layouts_differ_from_training_layouts_under_symmetry():
    train_grids = set()
    for layout in generate_train_layouts(6, 300, frozenset()):
        grid = np.array([list(row) for row in layout])
        train_grids |= {np.rot90(variant, turns).tobytes() for variant in (grid, grid.T) for turns in range(4)}
    rng = np.random.default_rng(0)
    test_layouts = {sample_test_cells(rng, 6, (5, 16), frozenset())[0] for _ in range(200)}
    assert len(test_layouts) > 150
    assert not {np.array([list(row) for row in layout]).tobytes() for layout in test_layouts} & train_grids


def test_training_layouts_extend_and_honor_exclusions():
    layouts = generate_train_layouts(6, 5, frozenset())
    assert generate_train_layouts(6, 2, frozenset()) == layouts[:2]
    assert generate_train_layouts(6, 4, frozenset([canonicalize_layout(layouts[0])])) == layouts[1:]


def test_impossible_band():
    with pytest.raises(InputError, match=r"band \[30, 40\]"):
        sample_test_cells(np.random.default_rng(0), 4, (30, 40), frozenset())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ({"train_maps": [["###", "#OO", "###"]]}, r"train_maps\[0\].*border"),
        ({"train_maps": [["###", "#O##", "###"]]}, "equal lengths"),
        ({"episodes": [{"map": LAYOUT, "start": [1.8, 0.8], "goal": [0.8, 0.8]}]}, r"episodes\[0\] has no path"),
        ({"episodes": [{"map": LAYOUT, "start": [0.8], "goal": [0.8, 0.8]}]}, r"episodes\[0\].start"),
    ],
)
def test_invalid_layout_file(tmp_path, content, message):
    path = tmp_path / "layouts.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=message):
        read_layout_file(str(path))
