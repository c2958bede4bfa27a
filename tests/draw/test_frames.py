from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from lab_console.draw.capabilities import TRUE_COLOR, TerminalCapabilities
from lab_console.draw.cells import BRAILLE_BASE, draw_side_by_side, unpack_rgb
from lab_console.draw.frames import build_frame_scene
from lab_console.draw.image_export import CELL_HEIGHT, CELL_WIDTH, save_image
from lab_console.draw.scene import Scene

ALL_CAPABILITIES = [TerminalCapabilities(count, ascii) for count in (TRUE_COLOR, 256, 16, 0) for ascii in (False, True)]


def make_frame(background=255):
    """Return a 40 × 80 frame with a red square at the top left."""
    frame = np.full((40, 80, 3), background, np.uint8)
    frame[:20, :20] = 255, 0, 0
    return frame


def make_snapshot(**fields):
    model_view = SimpleNamespace(observation=make_frame())
    return SimpleNamespace(**{"model_view": model_view, "trajectory": None, "plan": None, "heatmap": None} | fields)


@pytest.mark.parametrize("ascii", [False, True])
@pytest.mark.parametrize("color_count", [TRUE_COLOR, 256])
def test_image_keeps_colors_and_orientation(color_count, ascii):
    lines = Scene.from_image(make_frame()).draw(16, 4, TerminalCapabilities(color_count, ascii)).to_segments()
    runs = [[(len(run.text), run.style.bgcolor.get_truecolor().hex) for run in line] for line in lines]
    assert runs == [[(4, "#ff0000"), (12, "#ffffff")]] * 2 + [[(16, "#ffffff")]] * 2


@pytest.mark.parametrize("background", [0, 255])
@pytest.mark.parametrize(("color_count", "ascii", "glyph"), [(16, False, "█"), (0, True, "#")])
def test_shades_show_objects_on_any_background(background, color_count, ascii, glyph):
    cells = Scene.from_image(make_frame(background)).draw(16, 4, TerminalCapabilities(color_count, ascii))
    assert str(cells).split("\n") == [glyph * 4 + " " * 12] * 2 + [" " * 16] * 2


@pytest.mark.parametrize("capabilities", ALL_CAPABILITIES, ids=str)
def test_any_image_shape_draws_at_any_size(capabilities):
    rng = np.random.default_rng(0)
    for height, width in (1, 1), (1, 500), (500, 1), (224, 224), (48, 64):
        scene = Scene.from_image(rng.integers(0, 256, (height, width, 3), np.uint8))
        for columns, rows in (0, 0), (1, 1), (31, 9):
            lines = scene.draw(columns, rows, capabilities).to_segments()
            assert [sum(segment.cell_length for segment in line) for line in lines] == [columns] * rows
        assert min(scene.get_plot_area(31, 9)[2:]) >= 1


def test_non_rgb_pixels_are_rejected():
    with pytest.raises(ValueError, match=r"float64 with shape \(4, 4\)"):
        Scene.from_image(np.zeros((4, 4)))


def test_overlays_use_pixel_coordinates():
    heatmap = np.full((40, 80), np.nan)
    heatmap[:20, 60:] = 1
    snapshot = make_snapshot(trajectory=np.array([[12.0, 35.0], [52.0, 35.0]]), heatmap=heatmap)
    cells = build_frame_scene(snapshot).draw(16, 5, TerminalCapabilities())
    assert chr(cells.glyphs[3, 10]) == "●"
    assert (cells.glyphs[3, 2:10] > BRAILLE_BASE).all()
    assert cells.background[0, 0] == 0xFF0000
    assert cells.background[3, 15] == 0xFFFFFF
    assert unpack_rgb(cells.background[0, 15]).max() < 220


@pytest.mark.parametrize("name", ["frame.png", "frame.gif"])
def test_saved_image_has_full_resolution(tmp_path, name):
    size = 20 * CELL_WIDTH
    checkerboard = (255 * (np.indices((size, size, 1)).sum(0) % 2)).repeat(3, 2).astype(np.uint8)
    cells = draw_side_by_side([Scene(), Scene.from_image(checkerboard, title="frame")], 42, 11, TerminalCapabilities())
    save_image(tmp_path / name, [cells])
    with Image.open(tmp_path / name) as image:
        actual = np.asarray(image.convert("RGB"), int)[CELL_HEIGHT:, 22 * CELL_WIDTH :]
    assert np.abs(actual - checkerboard).max() <= 4
