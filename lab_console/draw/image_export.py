"""Renders terminal cells to pixels, and saves them as PNG or GIF files."""

from collections.abc import Iterable, Sequence
from functools import cache
from io import BytesIO
from itertools import chain
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from rich.cells import cell_len
from rich.color import Color
from rich.segment import Segment
from rich.style import Style

from engine.errors import InputError
from engine.files import check_path_is_new, write_new
from lab_console.draw.cells import BRAILLE_BASE, BRAILLE_BITS, SPACE, CellBuffer, RasterRegion, unpack_rgb
from lab_console.draw.colors import BACKGROUND, FOREGROUND, to_css
from lab_console.draw.scene import UPPER_HALF_BLOCK

CELL_WIDTH, CELL_HEIGHT = 9, 18  # pixels
SUPERSAMPLING = 4
LAST_FRAME_SECONDS = 1.5
PALETTE_SAMPLE_COUNT = 6  # frames from which a GIF's palette is computed
# The part of a cell that each block character fills, in eighths: left, top, right, bottom. A font would leave gaps.
BLOCK_EXTENTS = {"▀": (0, 0, 8, 4), "▐": (4, 0, 8, 8), "▔": (0, 0, 8, 1), "▕": (7, 0, 8, 8)}
BLOCK_EXTENTS |= {block: (0, 7 - index, 8, 8) for index, block in enumerate("▁▂▃▄▅▆▇█")}
BLOCK_EXTENTS |= {block: (0, 0, index + 1, 8) for index, block in enumerate("▏▎▍▌▋▊▉")}

type SegmentLines = Sequence[Iterable[Segment]]


def render_frame(frame: CellBuffer | SegmentLines, footer: SegmentLines = ()) -> Image.Image:
    """Render `frame` above `footer` as a terminal would. A buffer's RGB images get the full pixel resolution."""
    if not isinstance(frame, CellBuffer):
        return _render_lines([*frame, *footer])
    image = _render_lines([*frame.to_segments(), *footer])
    for region in frame.raster_regions:
        image.paste(_render_region(frame, region), (CELL_WIDTH * region.column, CELL_HEIGHT * region.row))
    return image


def check_image_path(path: Path) -> None:
    """Raise InputError, before any work is done, if `save_image` could not or must not write `path`."""
    if path.suffix.lower() not in (".png", ".gif"):
        raise InputError(f"cannot save {path}: the name must end in .png or .gif")
    if not path.parent.is_dir():
        raise InputError(f"cannot save {path}: the directory {path.parent} does not exist")
    check_path_is_new(path)


def save_image(
    path: Path,
    frames: Sequence[CellBuffer | SegmentLines],
    frame_seconds: float | Sequence[float] = 0.08,
    footer: SegmentLines = (),
) -> None:
    """Save all `frames` as a GIF that pauses on the last one, or only the last one as a PNG. `path` must be new."""
    buffer = BytesIO()
    last_image = render_frame(frames[-1], footer)
    if path.suffix.lower() == ".gif":
        # One palette for all frames prevents flicker, and lets the file store only the pixels that change.
        stride = max(len(frames) // PALETTE_SAMPLE_COUNT, 1)
        palette = _compute_palette([*(render_frame(frame, footer) for frame in frames[::stride]), last_image])
        images = chain((render_frame(frame, footer) for frame in frames[:-1]), [last_image])
        indexed_images = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
        seconds = list(frame_seconds) if isinstance(frame_seconds, Sequence) else [frame_seconds] * len(frames)
        durations_ms = [round(1000 * duration) for duration in (*seconds[:-1], LAST_FRAME_SECONDS)]
        first_image = next(indexed_images)
        first_image.save(buffer, "GIF", save_all=True, append_images=indexed_images, duration=durations_ms, loop=0)
    else:
        last_image.save(buffer, "PNG")
    write_new(path, buffer.getvalue())


def _compute_palette(images: Sequence[Image.Image]) -> Image.Image:
    width, height = images[-1].size
    mosaic = Image.new("RGB", (width, height * len(images)))
    for index, image in enumerate(images):
        mosaic.paste(image, (0, index * height))
    return mosaic.quantize(255, Image.Quantize.MAXCOVERAGE)


def _render_lines(lines: SegmentLines) -> Image.Image:
    column_count = max(sum(segment.cell_length for segment in line) for line in lines)
    image = Image.new("RGB", (CELL_WIDTH * column_count, CELL_HEIGHT * len(lines)), to_css(BACKGROUND))
    for row, line in enumerate(lines):
        x, y = 0, CELL_HEIGHT * row
        for segment in line:
            style = segment.style or Style()
            foreground = _resolve_color(style.color, FOREGROUND)
            background = _resolve_color(style.bgcolor, BACKGROUND)
            if style.reverse:
                foreground, background = background, foreground
            image.paste(background, (x, y, x + CELL_WIDTH * segment.cell_length, y + CELL_HEIGHT))
            for character in segment.text:
                if character != " ":
                    image.paste(foreground, (x, y), _render_glyph(character, bool(style.bold)))
                x += CELL_WIDTH * cell_len(character)
    return image


def _render_region(cells: CellBuffer, region: RasterRegion) -> Image.Image:
    """Render the region's background in pixels, then its lines and marks with a dark outline."""
    colors = region.render(CELL_HEIGHT * region.rows, CELL_WIDTH * region.columns)
    image = Image.fromarray(unpack_rgb(colors).astype(np.uint8))
    window = np.s_[region.row : region.row + region.rows, region.column : region.column + region.columns]
    glyphs, foreground = cells.glyphs[window], cells.foreground[window]
    for row, column in np.argwhere((glyphs != SPACE) & (glyphs != UPPER_HALF_BLOCK)).tolist():
        corner = CELL_WIDTH * column, CELL_HEIGHT * row
        character = chr(glyphs[row, column])
        image.paste(to_css(BACKGROUND), corner, _render_outline(character))
        image.paste(to_css(int(foreground[row, column])), corner, _render_glyph(character, False))
    return image


def _resolve_color(color: Color | None, default: int) -> str:
    return to_css(default) if color is None or color.is_default else color.get_truecolor().hex


@cache
def _render_outline(character: str) -> Image.Image:
    return _render_glyph(character, False).filter(ImageFilter.MaxFilter(3)).point(lambda alpha: alpha // 2)


@cache
def _render_glyph(character: str, bold: bool) -> Image.Image:
    """Return the alpha mask of `character` in one cell."""
    width, height = SUPERSAMPLING * CELL_WIDTH, SUPERSAMPLING * CELL_HEIGHT
    mask = Image.new("L", (width, height))
    draw = ImageDraw.Draw(mask)
    braille_bits = ord(character) - BRAILLE_BASE
    if character in BLOCK_EXTENTS:
        left, top, right, bottom = BLOCK_EXTENTS[character]
        mask.paste(255, (left * width // 8, top * height // 8, right * width // 8, bottom * height // 8))
    elif 0 <= braille_bits < 256:
        for row, column in np.argwhere(BRAILLE_BITS & braille_bits):
            draw.circle(((column + 0.5) * width / 2, (row + 0.5) * height / 4), 0.18 * width, 255)
    else:
        font_size = 16 if "─" <= character <= "╿" else 15  # box-drawing characters must reach the cell's edges
        draw.text((width / 2, height / 2), character, 255, _load_font(bold, font_size), anchor="mm")
    return mask.reduce(SUPERSAMPLING)


@cache
def _load_font(bold: bool, size: int) -> ImageFont.FreeTypeFont:
    name = "DejaVuSansMono-Bold.ttf" if bold else "DejaVuSansMono.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", name), SUPERSAMPLING * size)
