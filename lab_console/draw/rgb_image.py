"""An RGB image, such as an environment's frame, as the background of a scene."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lab_console.draw.cells import CellBuffer, pack_rgb, unpack_rgb

CHANNEL_LEVEL_COUNT = 32  # in the terminal: neighboring cells then share escape sequences, and noise causes no redraw
MIN_CONTRAST = 32  # of 255: smaller differences are not stretched to the full range of shade characters


@dataclass(frozen=True, eq=False)
class RgbImage:
    """An image of any size and aspect ratio. Draw it with `Scene.from_image`."""

    pixels: NDArray[np.uint8]  # [height, width, 3], row 0 at the top

    def __post_init__(self) -> None:
        shape, dtype = self.pixels.shape, self.pixels.dtype
        if dtype != np.uint8 or len(shape) != 3 or shape[2] != 3 or not self.pixels.size:
            raise ValueError(f"pixels must be uint8 with shape [height, width, 3], got {dtype} with shape {shape}")

    @property
    def aspect(self) -> float:
        """Width divided by height."""
        return self.pixels.shape[1] / self.pixels.shape[0]

    def resample(self, height: int, width: int) -> NDArray[np.int64]:
        """Return 0xRRGGBB colors [height, width]. The box filter averages when shrinking and repeats when enlarging."""
        return pack_rgb(np.asarray(Image.fromarray(self.pixels).resize((width, height), Image.Resampling.BOX)))

    def draw_shades(self, cells: CellBuffer) -> None:
        """Draw with shade characters, for 16 colors or fewer.

        A character's density is the cell's contrast with the median color, so that objects stand out on a bright
        background as on a dark one. Cells of the median color are left unchanged.
        """
        channels = unpack_rgb(self.resample(cells.rows, cells.columns))
        contrast = np.abs(channels - np.median(channels, (0, 1))).max(-1)
        ramp = np.array([ord(character) for character in (" -x%#" if cells.capabilities.ascii else " ░▒▓█")])
        levels = np.round((len(ramp) - 1) * contrast / max(contrast.max(), MIN_CONTRAST)).astype(int)
        is_drawn = levels > 0
        cells.glyphs[is_drawn] = ramp[levels[is_drawn]]
        # Full brightness keeps the hue in 16 colors. The offset maps near-black to white, not to an arbitrary hue.
        lifted = channels[is_drawn] + 16
        cells.foreground[is_drawn] = pack_rgb(255 * lifted / lifted.max(-1, keepdims=True))


def quantize_colors(colors: NDArray[np.int64]) -> NDArray[np.int64]:
    """Round each channel of `colors` to one of `CHANNEL_LEVEL_COUNT` levels."""
    step = 255 / (CHANNEL_LEVEL_COUNT - 1)
    return pack_rgb(np.round(unpack_rgb(colors) / step) * step)
