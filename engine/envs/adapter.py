"""One Gymnasium environment under the lab's conventions for frames, goals, success, step limits and actions."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from engine.action_space import ActionSpace
from engine.envs.factory import make_gymnasium_env
from engine.envs.frames import estimate_value_range, to_array, to_frame
from engine.envs.gl_contexts import isolate_gymnasium_viewers
from engine.envs.presets.catalog import PRESETS, Split
from engine.envs.spec import MAX_EPISODE_STEPS, EnvSpec
from engine.errors import InputError
from engine.seeding import derive_seed

DEFAULT_MAX_STEPS = 200
MAX_UNDECLARED_STEPS = 1000
STEP_LIMIT_ATTRIBUTES = ("_max_episode_steps", "max_episode_steps", "max_steps")
DEFAULT_GOAL_KEYS = ("info.goal", "observation.goal", "observation.desired_goal")
UNBOUNDED_MAGNITUDE = 1e30  # some environments write "unbounded" as the largest float32
SEEDS_PER_SPLIT = 2**30


class EnvDescription(NamedTuple):
    """What is constant over an environment's episodes."""

    action_space: ActionSpace
    frame_shape: tuple[int, int, int]
    frame_dtype: str
    value_range: tuple[float, float]
    max_steps: int


class TimeStep(NamedTuple):
    """The result of `reset` or `step`."""

    frame: NDArray[Any]  # [height, width, channels]
    position: NDArray[np.float32] | None
    success: bool = False
    done: bool = False
    max_steps: int = 0  # only from `step`
    goal_frame: NDArray[Any] | None = None  # only from `reset`


def derive_reset_seed(seed: int, episode_index: int, split: Split) -> int:
    """The `reset(seed=...)` of an episode. It fits an int32, and the two splits use disjoint ranges."""
    offset = SEEDS_PER_SPLIT if split == "train" else 0
    return offset + (derive_seed("env reset", seed) + episode_index) % SEEDS_PER_SPLIT


def get_finite_bounds(box: Any) -> ActionSpace:
    """The flattened bounds of a Gymnasium `Box`. An unbounded dimension becomes [-1, 1], a half-bounded one 2 wide."""
    low = box.low.astype(np.float64).ravel()
    high = box.high.astype(np.float64).ravel()
    has_low = np.abs(low) < UNBOUNDED_MAGNITUDE
    has_high = np.abs(high) < UNBOUNDED_MAGNITUDE
    low = np.where(has_low, low, np.where(has_high, np.minimum(high - 2, -high), -1))
    high = np.where(has_high, high, np.maximum(low + 2, -low))
    return ActionSpace(low=tuple(low.tolist()), high=tuple(high.tolist()))


class EnvAdapter:
    """Runs episodes of one environment instance."""

    def __init__(self, spec: EnvSpec, split: Split) -> None:
        from gymnasium.spaces import Box

        self.spec = spec
        self.split = split
        _seed_global_generators(0)
        self.env = make_gymnasium_env(spec, split)
        if not isinstance(self.env.action_space, Box):
            raise InputError(f"action_space is {self.env.action_space}: only continuous Box actions are supported")
        self.action_space = get_finite_bounds(self.env.action_space)
        self._low = np.array(self.action_space.low)
        self._high = np.array(self.action_space.high)
        self.action_repeat = spec.action_repeat or (PRESETS[spec.preset].action_repeat if spec.preset else 1)
        self._declared_max_steps = self._find_declared_max_steps()
        self.max_steps = self._declared_max_steps or DEFAULT_MAX_STEPS
        self._observation_key = spec.keys.observation
        self._first_frame: NDArray[Any] | None = None
        self._reset_seed = 0
        self._step_count = 0

    def describe(self) -> EnvDescription:
        """Reset once, which also checks the frame and the goal."""
        frame = self.reset(0, 0).frame
        height, width, channels = frame.shape
        return EnvDescription(
            self.action_space, (height, width, channels), frame.dtype.name, estimate_value_range(frame), self.max_steps
        )

    def reset(self, seed: int, episode_index: int) -> TimeStep:
        """Start episode `episode_index` of `seed`."""
        self._reset_seed = derive_reset_seed(seed, episode_index, self.split)
        self._step_count = 0
        _seed_global_generators(self._reset_seed)
        isolate_gymnasium_viewers()
        options = {"episode_index": episode_index} if self.spec.preset else self.spec.reset_options
        arguments = {"options": dict(options)} if options else {}
        result = self.env.reset(seed=self._reset_seed, **arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise InputError(f"reset() must return (observation, info), got {_describe_value(result)}")
        sources = {"observation": result[0], "info": result[1]}
        frame = self._read_frame(sources)
        goal_frame = self._read_goal(sources, frame) if self.split == "test" else None
        return TimeStep(frame, self._read_position(sources), goal_frame=goal_frame)

    def step(self, action: ArrayLike) -> TimeStep:
        """Apply `action` [action_size] `action_repeat` times, or until the episode ends."""
        box_action = self.convert_action(action)
        self._step_count += 1
        _seed_global_generators(derive_seed(self._reset_seed, self._step_count) % 2**32)
        isolate_gymnasium_viewers()
        success_ends_episode = self.split == "test" or not self.spec.continue_after_success
        for _ in range(self.action_repeat):
            result = self.env.step(box_action.copy())
            if len(result) != 5:
                raise InputError(f"step() must return 5 values as in Gymnasium, got {len(result)}")
            observation, _, terminated, truncated, info = result
            sources = {"observation": observation, "info": info}
            success = self._read_success(sources, bool(terminated))
            done = bool(truncated) or (success_ends_episode if success else bool(terminated))
            if done:
                break
        return TimeStep(
            frame=self._read_frame(sources),
            position=self._read_position(sources),
            success=success and self.split == "test",
            done=done or self._step_count >= self.max_steps,
            max_steps=self.max_steps,
        )

    @property
    def is_at_default_limit(self) -> bool:
        """Whether the next step reaches `DEFAULT_MAX_STEPS` in an environment that declares no limit."""
        return self._declared_max_steps is None and self._step_count + 1 == DEFAULT_MAX_STEPS

    def measure_max_steps(self, before_step: Callable[[], None]) -> int:
        """The step at which an episode of zero actions is truncated, if that is after the default limit."""
        self.reset(0, 0)
        action = self.convert_action(np.zeros(self.action_space.size))
        for step_count in range(1, MAX_UNDECLARED_STEPS + 1):
            before_step()
            _, _, terminated, truncated, _ = self.env.step(action.copy())
            if truncated:
                return max(ceil(step_count / self.action_repeat), DEFAULT_MAX_STEPS)
            if terminated:
                break
        return DEFAULT_MAX_STEPS

    def convert_action(self, action: ArrayLike) -> NDArray[Any]:
        """The nearest action inside the `Box`, in its shape and dtype. NaN becomes the center of the range."""
        box = self.env.action_space
        values = to_array(action).astype(np.float64).ravel()
        if values.size != self.action_space.size:
            raise InputError(f"an action must have {self.action_space.size} values, got {values.size}")
        values = np.clip(np.where(np.isnan(values), (self._low + self._high) / 2, values), self._low, self._high)
        if box.dtype.kind != "f":
            values = np.rint(values)
        return values.reshape(box.shape).astype(box.dtype)

    def _find_declared_max_steps(self) -> int | None:
        if self.split == "train":
            return MAX_EPISODE_STEPS
        if self.spec.max_steps is not None:
            return self.spec.max_steps
        if self.spec.preset is not None:
            preset = PRESETS[self.spec.preset]
            return ceil(preset.max_steps * preset.action_repeat / self.action_repeat)
        limits = [self.env.get_wrapper_attr(name) for name in STEP_LIMIT_ATTRIBUTES if self.env.has_wrapper_attr(name)]
        for limit in limits:
            if isinstance(limit, int | np.integer) and limit > 0:
                return min(ceil(limit / self.action_repeat), MAX_EPISODE_STEPS)
        return None

    def _read_frame(self, sources: dict[str, Any]) -> NDArray[Any]:
        if self._observation_key is None:
            self._observation_key = self._choose_observation_key(sources["observation"])
        if self._observation_key == "render":
            frame = self._render(sources["observation"])
        else:
            value = _get_required(sources, "observation", self._observation_key)
            frame = _require_frame(value, self._observation_key)
        if self._first_frame is None:
            self._first_frame = frame
        if frame.shape != self._first_frame.shape:
            raise InputError(f"the frame shape changed from {self._first_frame.shape} to {frame.shape}")
        if frame.dtype.kind == "f" and not np.isfinite(frame).all():
            raise InputError("the frame contains NaN or infinite values")
        return _cast_like(frame, self._first_frame, "a later frame")

    def _choose_observation_key(self, observation: Any) -> str:
        goal_key = self.spec.keys.goal
        goal_keys = (*DEFAULT_GOAL_KEYS, goal_key, f"observation.{goal_key}")
        keys = [key for key in _find_image_keys(observation, "observation") if key not in goal_keys]
        if len(keys) > 1:
            raise InputError(
                f"the observation has several images ({', '.join(keys)}): "
                "choose one with keys.observation in a TOML file"
            )
        return keys[0] if keys else "render"

    def _render(self, observation: Any) -> NDArray[Any]:
        try:
            image = self.env.render()
        except NotImplementedError:
            image = None
        if image is None:
            raise InputError(
                f"the observation ({_describe_value(observation)}) is not an image and render() returns none: "
                'give the environment render_mode="rgb_array"'
            )
        return _require_frame(image, "the result of render()")

    def _read_goal(self, sources: dict[str, Any], frame: NDArray[Any]) -> NDArray[Any]:
        key = self.spec.keys.goal or next(
            (key for key in DEFAULT_GOAL_KEYS if _look_up(sources, key) is not None), None
        )
        if key is None:
            info_keys = ", ".join(map(str, sources["info"])) or "none"
            raise InputError(
                f'no goal: reset() returns no info["goal"] (info keys: {info_keys}); '
                "return a goal image there, or name its key with keys.goal in a TOML file"
            )
        goal_frame = _require_frame(_get_required(sources, "goal", key), f"the goal {key}")
        if goal_frame.shape != frame.shape:
            raise InputError(f"the goal {key} has shape {goal_frame.shape}, but the observation has {frame.shape}")
        return _cast_like(goal_frame, frame, f"the goal {key}")

    def _read_success(self, sources: dict[str, Any], terminated: bool) -> bool:
        key = self.spec.keys.success
        if key == "terminated":
            return terminated
        if key is not None:
            return bool(_get_required(sources, "success", key))
        return bool(sources["info"].get("success", terminated))

    def _read_position(self, sources: dict[str, Any]) -> NDArray[np.float32] | None:
        key = self.spec.keys.position
        value = sources["info"].get("position") if key is None else _get_required(sources, "position", key)
        return None if value is None else to_array(value).astype(np.float32).ravel()


def _seed_global_generators(seed: int) -> None:
    """Make an environment that draws from a global generator independent of the others in its process."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _look_up(sources: dict[str, Any], key: str) -> Any:
    """The value at a dotted `key`, or `None`. A key without a source is searched in both."""
    for candidate in (key, f"observation.{key}", f"info.{key}"):
        value: Any = sources
        for part in candidate.split("."):
            value = _get_children(value).get(part)
        if value is not None and not isinstance(value, Mapping):
            return value
    return None


def _get_children(value: Any) -> Mapping[str, Any]:
    if isinstance(value, tuple):
        return {str(index): child for index, child in enumerate(value)}
    return value if isinstance(value, Mapping) else {}


def _get_required(sources: dict[str, Any], role: str, key: str) -> Any:
    value = _look_up(sources, key)
    if value is None:
        available = [f"{source}.{name}" for source, values in sources.items() for name in _get_children(values)]
        raise InputError(f"keys.{role} = '{key}' is not among the returned keys: {', '.join(available) or 'none'}")
    return value


def _find_image_keys(value: Any, key: str) -> Iterator[str]:
    if children := _get_children(value):
        for name, child in children.items():
            yield from _find_image_keys(child, f"{key}.{name}")
    elif to_frame(value) is not None:
        yield key


def _require_frame(value: Any, label: str) -> NDArray[Any]:
    frame = to_frame(value)
    if frame is None:
        raise InputError(f"{label} must be an image, got {_describe_value(value)}")
    return frame


def _cast_like(frame: NDArray[Any], reference: NDArray[Any], label: str) -> NDArray[Any]:
    """Cast to the dtype of `reference`. Mixing float and integer images is an error, since their scales differ."""
    if (frame.dtype.kind == "f") != (reference.dtype.kind == "f"):
        raise InputError(f"{label} has dtype {frame.dtype}, but the first observation has {reference.dtype}")
    return frame.astype(reference.dtype, copy=False)


def _describe_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {', '.join(map(str, value))}"
    return f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
