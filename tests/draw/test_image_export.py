import numpy as np
import pytest
from PIL import Image

from engine.errors import InputError
from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.cells import unpack_rgb
from lab_console.draw.colors import AMBER, WALL
from lab_console.draw.image_export import check_image_path, save_image
from lab_console.draw.scene import Lines, Scene


def draw_frame(height):
    scene = Scene(walls=[(0, 0, 0.25, 0.45)], lines=[Lines([(0.5, height), (1, height)], AMBER)])
    return scene.draw(20, 10, TerminalCapabilities()).to_segments()


def find_bounding_box(image, color):
    """Return the box around the pixels of that color, as fractions of the image with y up."""
    rows, columns = (np.abs(np.asarray(image.convert("RGB")) - unpack_rgb(color)).max(-1) < 24).nonzero()
    return np.array([columns.min(), -rows.max() - 1, columns.max() + 1, -rows.min()]) / image.width + (0, 1, 0, 1)


def test_png_shows_last_frame_to_scale(tmp_path):
    save_image(tmp_path / "a.png", [draw_frame(0.2), draw_frame(0.8)])
    with Image.open(tmp_path / "a.png") as image:
        assert image.width == image.height
        assert find_bounding_box(image, WALL) == pytest.approx((0, 0, 0.25, 0.45), abs=1e-6)
        assert find_bounding_box(image, AMBER) == pytest.approx((0.5, 0.8, 1, 0.8), abs=0.03)


def test_gif_has_all_frames_and_pauses_on_last(tmp_path):
    save_image(tmp_path / "a.GIF", [draw_frame(height) for height in (0.2, 0.5, 0.8)], 0.1)
    with Image.open(tmp_path / "a.GIF") as image:
        assert image.n_frames == 3
        for index, (height, duration) in enumerate([(0.2, 100), (0.5, 100), (0.8, 1500)]):
            image.seek(index)
            assert find_bounding_box(image, AMBER)[1] == pytest.approx(height, abs=0.03)
            assert image.info["duration"] == duration


@pytest.mark.parametrize(
    ("name", "cause"), [("a.jpg", "must end in"), ("no/a.png", "directory"), ("old.png", "exists")]
)
def test_invalid_paths_are_rejected(tmp_path, name, cause):
    (tmp_path / "old.png").touch()
    with pytest.raises(InputError, match=cause):
        check_image_path(tmp_path / name)


def test_save_image_replaces_no_file(tmp_path):
    (tmp_path / "a.png").write_text("notes")
    with pytest.raises(InputError, match="exists already"):
        save_image(tmp_path / "a.png", [draw_frame(0.2)])
    assert (tmp_path / "a.png").read_text() == "notes"
