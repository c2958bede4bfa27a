from itertools import islice
from random import Random

import pytest

from engine.errors import InputError
from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.explain import NAMES, find_explainer
from lab_console.explain.controls import NumberControl

CONTROLS = {f"{name} {control.name}": control for name in NAMES for control in find_explainer(name).controls}


def sample_stepped_value(control, rng):
    value = control.default
    direction = rng.choice((-1, 1))
    for _ in range(rng.choice((0, 1, 3, 100))):
        value = control.step_value(value, direction)
    return value


@pytest.mark.parametrize("name", CONTROLS)
def test_stepped_values_round_trip_through_text(name):
    control = CONTROLS[name]
    rng = Random(0)
    values = {sample_stepped_value(control, rng) for _ in range(30)}
    assert len(values) > 1
    assert all(control.parse(control.format_value(value)) == value for value in values)


@pytest.mark.parametrize("name", CONTROLS)
def test_invalid_text_error_lists_allowed_values(name):
    control = CONTROLS[name]
    for text in (
        "",
        "-1",
        "nan",
        "inf",
        "1e300",
        "9" * 5000,
        "x",
        "nan,0.5",
        "0.5,0.5,0.5",
        "9-3",
        "1-2-3",
        "0-99999999999",
    ):
        with pytest.raises(InputError) as error_info:
            control.parse(text)
        assert str(error_info.value).startswith(f"{control.name} must be {control.allowed_values}, not ")
        assert len(str(error_info.value)) < 140


def test_number_may_lie_between_ticks():
    control = NumberControl("rate", "", 1, (0.1, 1, 10))
    assert control.parse(" 0.25 ") == 0.25
    assert [control.step_value(*arguments) for arguments in [(0.25, 1), (0.25, -1), (10, 1), (0.1, -1)]] == [
        1,
        0.1,
        10,
        0.1,
    ]


def test_integer_control_rejects_fractions():
    assert repr(CONTROLS["mppi rounds"].parse("20.0")) == "20"
    with pytest.raises(InputError, match="a whole number from 1 to 60"):
        CONTROLS["mppi rounds"].parse("2.5")


def test_strip_sets_are_formatted_as_ranges():
    control = CONTROLS["mirror toggle"]
    assert control.format_value(control.parse("7, 0-2,3,199")) == "0-3,7,199"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
def test_random_values_compute_and_draw(name):
    explainer = find_explainer(name)
    rng = Random(1)
    for _ in range(12):
        values = {control.key: sample_stepped_value(control, rng) for control in explainer.controls}
        *_, frame = islice(explainer.iter_frames(**values), 2)
        assert not any("nan" in field or "inf" in field for field in frame.fields.values()), values
        for drawable in (frame.scene, frame.chart):
            text = str(drawable.draw(40, 16, TerminalCapabilities(0, ascii=True)))
            assert text.isascii() and text.strip() and "?" not in text, values
