from collections import deque

import numpy as np

from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.cells import unpack_rgb
from lab_console.explain.wave import EXPLAINER, iter_frames


def test_fringes_are_resolved_in_80x24():
    (frame,) = deque(iter_frames(**EXPLAINER.get_defaults()), maxlen=1)
    dark_heights = frame.metrics["fringes"][::2]
    for is_ascii, half_span in (False, 0.5), (True, 0.25):
        cells = frame.scene.draw(28, 15, TerminalCapabilities(ascii=is_ascii))
        colors = cells.background[:14, 26]
        if not is_ascii:
            upper_colors = np.where(cells.glyphs[:14, 26] == ord("▀"), cells.foreground[:14, 26], colors)
            colors = np.stack([upper_colors, colors], 1).ravel()
        brightness = unpack_rgb(colors).sum(1)
        minimum_count = (np.diff(np.sign(np.diff(brightness))[np.diff(brightness) != 0]) > 0).sum()
        assert minimum_count == 2 * sum(height < 0.5 + half_span for height in dark_heights)
