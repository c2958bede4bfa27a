import pytest

from engine.errors import InputError
from engine.settings import EvalSettings, TrainSettings


@pytest.mark.parametrize("model", ["spatial", "vector"])
def test_settings_serialize_identically_after_reading_back(model):
    settings = TrainSettings.parse({"model": model})
    assert repr(TrainSettings.model_validate_json(settings.model_dump_json()).model_dump()) == repr(
        settings.model_dump()
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"room": "zigzag", "data": "a.npz"}, "room and data are both sources"),
        ({"doors": [0.3], "env": "pendulum"}, "doors and env are both sources"),
        ({"episodes": 10}, "episodes=10 has no effect without env"),
        ({"env": "pendulum", "episode_steps": 3}, "episode_steps=3 must be at least horizon=8"),
        ({"frames_key": "pixels"}, "without data"),
        ({"env": "pendulum", "turn": True}, "turn cannot be used"),
        ({"image_size": 64}, "spatial model takes image_size=32"),
        ({"history": 2}, "not image_size=32 and history=2"),
        ({"model": "vector", "room": "zigzag", "door_input": True}, "door_input"),
        ({"model": "vector", "image_size": 512, "clips": 1024}, "image_size² must be at most"),
    ],
)
def test_inconsistent_training_settings_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        TrainSettings.parse(values)


def test_env_defaults_to_two_frames_where_model_takes_them():
    assert TrainSettings.parse({"model": "vector", "env": "pendulum"}).history == 2
    assert TrainSettings.parse({"model": "vector", "env": "pendulum", "history": 1}).history == 1
    assert TrainSettings.parse({"model": "spatial", "env": "swm-tworoom"}).history == 1


def test_eval_env_replaces_default_doors():
    assert len(EvalSettings.parse({}).doors) == 9
    assert EvalSettings.parse({"env": "pendulum"}).doors == ()
    with pytest.raises(InputError, match="cannot be combined"):
        EvalSettings.parse({"env": "pendulum", "doors": [0.5]})
