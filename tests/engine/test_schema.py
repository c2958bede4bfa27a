import math

import pytest
from pydantic import Field, ValidationError

from engine.errors import InputError
from engine.schema import FloatField, IntField, Schema, Seed


class Inner(Schema):
    rate: FloatField = Field(0.5, gt=0)


class Outer(Schema):
    steps: IntField
    seed: Seed = 0
    inner: Inner | None = None
    layers: tuple[Inner, ...] = ()


def test_parse_coerces_numbers_and_drops_none():
    assert Outer.parse({"steps": 1e3, "seed": None, "inner": {"rate": 2}}) == Outer(steps=1000, inner=Inner(rate=2.0))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "steps is missing"),
        ({"stpes": 1}, "unknown key 'stpes': did you mean 'steps'?"),
        ({"steps": 1, "inner": {"rat": 1}}, "unknown key 'rat': did you mean 'rate'?"),
        ({"steps": 1, "layers": [{"rat": 1}]}, "unknown key 'rat': did you mean 'rate'?"),
        ({"steps": True}, "steps: must be a number, not true"),
        ({"steps": 1.5}, "steps: input should be a valid integer"),
        ({"steps": "x\n" * 1000}, "steps: input should be a valid integer"),
        ({"steps": 1, "seed": 2**63}, "seed: input should be less than"),
        ({"steps": 1, "inner": {"rate": math.nan}}, "inner.rate: input should be a finite number (got nan)"),
        ({"steps": 1, "layers": [{}, {"rate": 0}]}, "layers[1].rate: input should be greater than 0 (got 0)"),
    ],
)
def test_error_is_one_line_with_file_key_and_cause(values, cause):
    with pytest.raises(InputError) as error_info:
        Outer.parse(values, "my.toml")
    (line,) = str(error_info.value).splitlines()
    assert line.startswith(f"my.toml: {cause}")
    assert len(line) < 200


def test_settings_are_frozen_and_copies_are_validated():
    settings = Outer(steps=1, seed=5)
    assert settings.copy_with(steps=2, seed=None) == Outer(steps=2, seed=5)
    with pytest.raises(InputError, match="seed"):
        settings.copy_with(seed=-1)
    with pytest.raises(ValidationError, match="frozen"):
        settings.steps = 2
