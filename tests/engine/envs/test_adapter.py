import numpy as np
import pytest

from engine.envs.adapter import EnvAdapter, derive_reset_seed
from engine.envs.frames import convert_to_rgb
from engine.envs.spec import resolve_env
from engine.errors import InputError
from tests.engine.envs.helpers import write_config
from tests.engine.envs.toy_envs import DotEnv, draw_frame


@pytest.fixture
def make_adapter(tmp_path):
    return lambda env, split="test", **values: EnvAdapter(resolve_env(write_config(tmp_path, env, **values)), split)


def move_to_goal(adapter, step_count):
    """The time steps of moving straight toward the goal, up to the episode's end."""
    time_steps = [adapter.reset(0, 0)]
    while len(time_steps) <= step_count and not time_steps[-1].done:
        time_steps.append(adapter.step(adapter.env.goal - adapter.env.position))
    return time_steps[1:]


@pytest.mark.parametrize(
    ("image_format", "dtype"),
    [
        ("channels_last", "uint8"),
        ("channels_first", "uint8"),
        ("gray", "uint8"),
        ("stacked", "uint8"),
        ("float", "float32"),
        ("uint16", "uint16"),
    ],
)
def test_image_formats(make_adapter, image_format, dtype):
    adapter = make_adapter("DotEnv", arguments={"image_format": image_format})
    description = adapter.describe()
    time_step = adapter.reset(3, 5)
    frame, info = DotEnv().reset(seed=derive_reset_seed(3, 5, "test"))
    channels = [0, 0, 0] if image_format == "gray" else [0, 1, 2]
    assert description.frame_dtype == dtype
    assert np.array_equal(convert_to_rgb(time_step.frame, description.value_range), frame[..., channels])
    assert np.array_equal(convert_to_rgb(time_step.goal_frame, description.value_range), info["goal"][..., channels])


@pytest.mark.parametrize("env", ["StateEnv", "DictEnv"])
def test_default_observation_and_goal(make_adapter, env):
    adapter = make_adapter(env)
    time_step = adapter.reset(0, 0)
    assert np.array_equal(time_step.frame, draw_frame(adapter.env.position))
    assert np.array_equal(time_step.goal_frame, draw_frame(adapter.env.goal))


def test_key_mapping_and_reset_options(make_adapter):
    adapter = make_adapter(
        "DictEnv",
        arguments={"cameras": ["top", "side"]},
        keys={"observation": "cameras.side", "goal": "observation.desired_goal", "position": "xy"},
        reset_options={"goal": [7, 3]},
    )
    time_step = adapter.reset(0, 0)
    assert np.array_equal(time_step.frame, draw_frame(adapter.env.position) // 2)
    assert np.array_equal(time_step.goal_frame, draw_frame([7, 3]))
    assert np.allclose(time_step.position, adapter.env.position)


def test_termination_is_success(make_adapter):
    time_steps = move_to_goal(make_adapter("DotEnv"), 30)
    assert [step.success for step in time_steps] == [False] * (len(time_steps) - 1) + [True]
    assert time_steps[-1].done


@pytest.mark.parametrize("split", ["train", "test"])
def test_termination_without_success_ends_episode(make_adapter, split):
    (time_step,) = move_to_goal(make_adapter("TrapEnv", split), 30)
    assert time_step.done and not time_step.success


def test_train_split_needs_no_goal_and_continues_after_success(make_adapter):
    time_steps = move_to_goal(make_adapter("NoGoalEnv", "train"), 250)
    assert len(time_steps) == 250
    assert not any(step.success or step.done for step in time_steps)
    assert len(move_to_goal(make_adapter("NoGoalEnv", "train", continue_after_success=False), 250)) < 20


@pytest.mark.parametrize(
    ("env", "values", "expected"),
    [
        ("DotEnv", {}, 200),
        ("DotEnv", {"max_steps": 7}, 7),
        ("make_time_limited", {}, 300),
        ("make_time_limited", {"action_repeat": 7}, 43),
    ],
)
def test_step_limit(make_adapter, env, values, expected):
    adapter = make_adapter(env, **values)
    adapter.reset(0, 0)
    assert adapter.max_steps == expected
    assert [adapter.step([0, 0]).done for _ in range(expected)] == [False] * (expected - 1) + [True]


def test_action_repeat(make_adapter):
    adapter = make_adapter("DotEnv", action_repeat=3)
    start = adapter.reset(0, 0).position
    assert np.allclose(adapter.step([0.5, 0]).position - start, [1.5, 0])


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        ([0.1, -3.3], [0.7, -0.3], "float32"),
        ([[0, 1], [2, 3]], [[1, 2], [3, 3]], "float64"),
        (["-inf", 5, "-inf", -3.4e38], ["inf", "inf", -5, 3.4e38], "float32"),
        ([-0.1], [0.3], "float16"),
        ([-2], [3], "int64"),
    ],
)
def test_actions_lie_inside_box(make_adapter, low, high, dtype):
    adapter = make_adapter("BoxEnv", arguments={"low": low, "high": high, "dtype": dtype})
    adapter.reset(0, 0)
    rng = np.random.default_rng(0)
    for value in [np.nan, np.inf, -np.inf, 1e300, *rng.normal(0, 3, 20)]:
        adapter.step(np.full(adapter.action_space.size, value))
        assert adapter.env.action_space.contains(adapter.env.last_action)
        assert np.abs(adapter.env.last_action).max() < 10


def test_splits_use_disjoint_int32_seeds():
    seeds = {
        split: {derive_reset_seed(seed, index, split) for seed in range(20) for index in range(100)}
        for split in ("train", "test")
    }
    assert len(seeds["train"]) == len(seeds["test"]) == 2000
    assert 0 <= min(seeds["test"]) <= max(seeds["test"]) < min(seeds["train"]) <= max(seeds["train"]) < 2**31


@pytest.mark.parametrize(
    ("env", "values", "message"),
    [
        ("DiscreteEnv", {}, r"Discrete\(4\): only continuous Box"),
        ("CartPole-v1", {}, r"Discrete\(2\)"),
        ("NoGoalEnv", {}, r"no goal.*info keys: level.*keys.goal"),
        ("NoImageEnv", {}, r"shape \(2,\)\) is not an image and render\(\)"),
        ("DictEnv", {"arguments": {"cameras": ["top", "side"]}}, r"cameras.top, .*cameras.side.*keys.observation"),
        ("DictEnv", {"keys": {"goal": "xy"}}, "the goal xy must be an image"),
        ("DotEnv", {"keys": {"goal": "target"}}, "keys.goal = 'target' .* info.goal, info.position"),
        ("make_nothing", {}, "must return a gymnasium.Env, got NoneType"),
        ("Unregistered-v0", {}, "write package:Unregistered-v0"),
    ],
)
def test_unsupported_environment(make_adapter, env, values, message):
    with pytest.raises(InputError, match=message):
        make_adapter(env, **values).describe()
