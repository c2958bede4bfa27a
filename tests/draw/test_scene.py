import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.text import Text

from engine.world.arrival import arrival_time
from engine.world.room import standard_room
from lab_console.draw.capabilities import TerminalCapabilities, to_ascii
from lab_console.draw.cells import BRAILLE_BASE, CellBuffer, draw_side_by_side, rasterize_paths, unpack_rgb
from lab_console.draw.chart import Chart
from lab_console.draw.colors import BACKGROUND, LIGHT_THEME, PALETTES, SERIES_COLORS, THEMES, WALL
from lab_console.draw.gauges import format_bar, format_sparkline
from lab_console.draw.heatmap import LEVEL_COUNT, Heatmap
from lab_console.draw.room import build_room_scene
from lab_console.draw.scene import Lines, Mark, Scene

ALL_CAPABILITIES = [TerminalCapabilities(colors, ascii) for colors in (2**24, 256, 16, 0) for ascii in (False, True)]
NAN, INF = float("nan"), float("inf")


def build_example_scene():
    room = standard_room(0.75)
    heatmap = Heatmap(arrival_time(room, (0.9, 0.1), 64), "arrival time")
    candidates = [[(0.1, 0.3), (0.3, 0.1)], [(0.1, 0.3), (0.4, 0.3)]]
    plan = [(0.1, 0.3), (0.5, 0.75), (0.9, 0.1)]
    trajectory = [(0.1, 0.9), (0.1, 0.3)]
    return build_room_scene(
        room,
        heatmap,
        agent_position=(0.1, 0.3),
        goal=(0.9, 0.1),
        candidates=candidates,
        plan=plan,
        trajectory=trajectory,
    )


def compute_lightness(colors):
    """CIE L*."""
    srgb = unpack_rgb(colors) / 255
    linear = np.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    luminance = linear @ (0.2126, 0.7152, 0.0722)
    return np.where(luminance > 0.008856, 116 * np.cbrt(luminance) - 16, 903.3 * luminance)


def test_ascii_room_has_y_up():
    scene = build_room_scene(
        standard_room(0.8125), agent_position=(0.1, 0.1), goal=(0.9, 0.95), trajectory=[(0.1, 0.45), (0.1, 0.1)]
    )
    assert str(scene.draw(32, 16, TerminalCapabilities(0, True))).splitlines() == [
        "               ##           O   ",
        "               ##               ",
        *["                                "] * 2,
        *["               ##               "] * 4,
        *["   o           ##               "] * 6,
        "   @           ##               ",
        "               ##               ",
    ]


@pytest.mark.parametrize("capabilities", ALL_CAPABILITIES, ids=str)
def test_layers_differ_by_shape(capabilities):
    scene = build_example_scene()
    text = str(scene.draw(60, 31, capabilities))
    assert text.isascii() == capabilities.ascii
    assert [text.count(symbol) for symbol in ("@O" if capabilities.ascii else "●◎")] == [1, 1]
    assert "arrival time" in text
    samples = [entry.plain.split()[0] for entry in scene.build_legend(capabilities)]
    assert len(set(samples)) == len(samples) == 5
    if capabilities.color_count <= 16 or capabilities.ascii:
        assert set(text.splitlines()[20][28:32]) == {"#" if capabilities.ascii else "█"}


@pytest.mark.parametrize("size", [(80, 20), (30, 40), (200, 51), (7, 3)])
def test_plot_area_is_largest_square(size):
    _, _, width, height = Scene().get_plot_area(*size)
    assert width == 2 * height == min(size[0] // 2 * 2, 2 * size[1])


def test_thin_wall_is_visible():
    cells = Scene(walls=[(0.5, 0, 0.5001, 1)]).draw(20, 10, TerminalCapabilities())
    assert ((cells.background == WALL).sum(1) == 1).all()


def test_braille_matches_unicode_numbering():
    def draw_glyph(*points):
        return str(Scene(lines=[Lines([[point] for point in points])], aspect=None).draw(1, 1, TerminalCapabilities()))

    assert [
        draw_glyph((0.2, 0.9)),
        draw_glyph((0.7, 0.9)),
        draw_glyph((0.2, 0.1)),
        draw_glyph((0.7, 0.1), (0.7, 0.4)),
    ] == list("⠁⠈⡀⢠")


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(0.001, 0.999), min_size=4, max_size=4))
def test_rasterized_line_is_contiguous_and_accurate(ends):
    rows, columns = rasterize_paths(np.reshape(ends, (1, 2, 2)), 1, 40, 60).nonzero()
    (x0, y0), (x1, y1) = (np.reshape(ends, (2, 2)) * (60, -40)) + (0, 40)
    assert set(columns) == set(range(int(min(x0, x1)), int(max(x0, x1)) + 1))
    assert set(rows) == set(range(int(min(y0, y1)), int(max(y0, y1)) + 1))
    scaled_distances = np.abs((columns + 0.5 - x0) * (y1 - y0) - (rows + 0.5 - y0) * (x1 - x0))
    assert (scaled_distances <= 0.71 * np.hypot(x1 - x0, y1 - y0)).all()


def test_candidate_brightness_follows_weight():
    candidates = [[(0.1, 0.25), (0.4, 0.25)], [(0.1, 0.75), (0.4, 0.75)]]
    cells = build_room_scene(standard_room(0.5), candidates=candidates, weights=[0.99, 0.01]).draw(
        20, 10, TerminalCapabilities()
    )
    assert cells.glyphs[7, 4] > BRAILLE_BASE and cells.glyphs[2, 4] > BRAILLE_BASE
    assert compute_lightness(cells.foreground[7, 4]) > compute_lightness(cells.foreground[2, 4]) + 20


@pytest.mark.parametrize("palette", sorted(set(PALETTES) - {"signed"}))
def test_palettes_change_lightness_evenly(palette):
    steps = np.diff(
        compute_lightness(
            Heatmap(np.zeros((1, 1)), palette=palette).to_colors(np.linspace(0, 1, LEVEL_COUNT), TerminalCapabilities())
        )
    )
    assert (steps / steps.mean()).min() > 0.45 and (steps / steps.mean()).max() < 1.45


@pytest.mark.parametrize("theme", THEMES.values(), ids=THEMES)
@pytest.mark.parametrize("palette", sorted(set(PALETTES) - {"signed"}))
def test_palettes_are_monotonic_in_256_colors(palette, theme):
    line = (
        Scene(Heatmap(np.arange(40.0)[None], palette=palette), aspect=None)
        .draw(40, 1, TerminalCapabilities(256, theme=theme))
        .to_segments()[0]
    )
    colors = [int(segment.style.bgcolor.get_truecolor().hex[1:], 16) for segment in line]
    assert len(colors) >= 7
    assert len(set(np.sign(np.diff(compute_lightness(colors))))) == 1


def test_heatmap_skips_nonfinite_values_and_labels_limits():
    cells = Scene(Heatmap(np.array([[2, INF], [NAN, 7.5]]), "time", smooth=False)).draw(40, 21, TerminalCapabilities())
    assert cells.background[0, 0] == cells.background[19, 39] == BACKGROUND
    assert (cells.background[19, 0], cells.background[0, 39]) == (PALETTES["distance"][0], PALETTES["distance"][-1])
    assert str(cells).splitlines()[-1].split() == ["time", "2", "7.5"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(0, 30),
    st.integers(0, 12),
    st.sampled_from(ALL_CAPABILITIES),
    st.lists(st.floats(width=32), min_size=4, max_size=4),
)
def test_any_values_draw_at_any_size(columns, rows, capabilities, numbers):
    square = np.reshape(numbers, (2, 2))
    scene = Scene(Heatmap(square, "a label"), [(0, 0, 1, 0.1)], [Lines(square)], [Mark(square[0], "words")], "title")
    for drawable in scene, Chart({"curve": (square[0], square[1])}, log_y=rows % 2):
        lines = drawable.draw(columns, rows, capabilities).to_segments()
        assert [sum(segment.cell_length for segment in line) for line in lines] == [columns] * rows


def test_chart_layout():
    chart = Chart({"loss": ([0, 30], [1000, 10])}, "step", log_y=True)
    assert str(chart.draw(18, 6, TerminalCapabilities(0, True))).splitlines() == [
        "* loss            ",
        "1,000+****        ",
        "     |    ****    ",
        "   10+        ****",
        "     +------------",
        "      0    step 30",
    ]


@pytest.mark.parametrize("curve_count", [2, 3, 4])
@pytest.mark.parametrize("ys", [[1, 1], [0, 1]])
def test_equal_curves_are_all_visible(curve_count, ys):
    chart = Chart({" " * index: ([0, 1], ys) for index in range(curve_count)}, has_curve_legend=False)
    foreground = chart.draw(40, 10, TerminalCapabilities()).foreground
    assert min((foreground == color).sum() for color in SERIES_COLORS[:curve_count]) >= 35 // curve_count
    assert set(str(chart.draw(40, 10, TerminalCapabilities(0, True)))) >= set("*o+x"[:curve_count])


def test_light_theme_draws_dark_on_light():
    assert not set(LIGHT_THEME.replacements.values()) & set(LIGHT_THEME.replacements)
    assert LIGHT_THEME.palettes.keys() == LIGHT_THEME.palettes_256.keys() == PALETTES.keys()
    for drawable in build_example_scene(), Chart({"a": ([0, 1], [0, 1])}):
        cells = drawable.draw(60, 31, TerminalCapabilities(theme=LIGHT_THEME))
        is_line = cells.glyphs > BRAILLE_BASE
        assert np.median(compute_lightness(cells.background)) > 70
        assert np.median(compute_lightness(cells.foreground[is_line])) < 50


def test_ascii_spells_out_keys_and_symbols():
    text = Text.assemble(("↑↓", "bold"), " door ", ("←→ λ", "red"))
    spelled = TerminalCapabilities(ascii=True).spell_styled_symbols(text)
    assert spelled.plain == "up/down door left/right lambda"
    styled_words = [(spelled.plain[span.start : span.end], span.style) for span in spelled.spans if span.style]
    assert styled_words == [("up/down", "bold"), ("left/right", "red"), (" ", "red"), ("lambda", "red")]
    assert TerminalCapabilities().spell_styled_symbols(text) == text


def test_side_by_side_layout():
    scenes = [Scene(marks=[Mark((0.5, 0.5), name)], aspect=None) for name in "ab"]
    assert str(draw_side_by_side(scenes, 8, 1, TerminalCapabilities(), "[c]")).splitlines() == [" a    b ", "   [c]  "]


def test_text_keeps_width_and_drops_control_codes():
    assert to_ascii("café 部屋 λ→") == "cafe ???? L>"
    cells = CellBuffer(6, 1, TerminalCapabilities())
    cells.write(0, 0, "a\x1b[m部é")
    assert str(cells) == "a?[m?é"


def test_gauges():
    assert format_sparkline([0, 0.5, 1, NAN]) == "▁▅█▁"
    assert [format_bar(share, 4) for share in (0.5, 2, NAN)] == ["■■··", "■■■■", "····"]
