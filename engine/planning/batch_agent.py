"""The agent for a batch of environments: observation → preprocessing → encoder → MPC → action.

`Agent`, `lab eval`, `lab plan` and the TUI all act through this class.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from engine.card import DEFAULT_MODEL
from engine.devices import find_device
from engine.errors import InputError
from engine.models.base import View
from engine.models.checkpoint import Checkpoint, load_checkpoint, use_float32_default
from engine.planning.experience import ExperienceCost, Explorer
from engine.planning.measures import CostFactory
from engine.planning.mpc import MPCController
from engine.planning.observations import ObservationEncoder, to_tensor
from engine.planning.registry import make_cost_function, make_planner
from engine.planning.sampling import Round
from engine.seeding import derive_seed
from engine.strategy import PRIVILEGED_COST_FUNCTIONS, PlanSettings

type Indices = NDArray[np.int64]


@contextmanager
def _use_inference_defaults() -> Iterator[None]:
    """Shield the agent from its caller's default dtype, autocast, inference mode and gradient mode."""
    with use_float32_default(), torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


class BatchAgent:
    """Call `reset` with an image of each environment's goal, then `act` with its observation before each step.

    The agent assumes that each action it returns is applied. `make_cost` replaces the cost function that `settings`
    names, and is how evaluation supplies those that need the true room.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: PlanSettings,
        seed: int = 0,
        *,
        make_cost: CostFactory | None = None,
        channels_last: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.model = checkpoint.model
        self.seed = seed
        self.settings = settings.resolve_defaults(checkpoint.metadata)
        self.explanation = settings.explain(checkpoint.metadata)
        if make_cost is None and self.settings.measure in PRIVILEGED_COST_FUNCTIONS:
            raise InputError(f"measure '{self.settings.measure}' needs the true room, which an agent never sees")
        self.encoder = ObservationEncoder(checkpoint, channels_last)
        self.planner = make_planner(self.settings, self.model)
        self.action_repeat = checkpoint.metadata.design.action_repeat
        self._make_cost = make_cost
        self._allocate(0)

    @classmethod
    @_use_inference_defaults()
    def load(cls, model: str | Path = DEFAULT_MODEL, *, device: str = "auto", seed: int = 0, **settings: Any) -> Self:
        """Load any MODEL. `settings` takes `measure`, `planner` and the planner's settings, all optional."""
        checkpoint = load_checkpoint(model, find_device(str(device)))
        agent = cls(checkpoint, PlanSettings.parse(settings), seed)
        if failure := checkpoint.metadata.health.failure:
            warnings.warn(f"{checkpoint.name} failed validation: {failure}. It uses {agent.explanation}", stacklevel=3)
        return agent

    def __repr__(self) -> str:
        return f"<BatchAgent {self.checkpoint.name}: {self.explanation}>"

    @_use_inference_defaults()
    def reset(
        self,
        goal_observations: ArrayLike | Tensor,
        env_indices: ArrayLike | Tensor | None = None,
        *,
        seeds: Sequence[int] | None = None,
    ) -> None:
        """Start an episode for each of `goal_observations` [n, ...].

        Without `env_indices`, n becomes the batch size. With them, only those environments start again. `seeds` are
        those of the planner's random generators, and by default follow from the agent's seed and the index.
        """
        goals = to_tensor(goal_observations, "goal_observations")
        if goals.dim() < 2 or not len(goals):
            raise InputError(f"goal_observations must have shape [n, ...] with n >= 1, not {list(goals.shape)}")
        if seeds is not None and len(seeds) != len(goals):
            raise InputError(f"got {len(seeds)} seeds for {len(goals)} goal_observations")
        frames = self.encoder.preprocess(goals, goals[:, None])  # checks the goals before any state changes
        if env_indices is None:
            self._allocate(len(goals))
            self._reference = torch.stack([goals, goals], 1)
        rows = self._resolve_rows(env_indices, goals, "goal_observations")
        if env_indices is not None:
            self._store_reference(rows, goals, slice(None))
        self._is_starting[rows] = True
        self._repeats_left[rows] = 0
        for index, row in enumerate(rows.tolist()):
            self._seeds[row] = self._derive_planner_seed(row) if seeds is None else int(seeds[index])
            if self._explorers:
                goal = self.encoder.encode(self.encoder.start_history(frames[index : index + 1]))
                self._explorers[row].restart_unless_known(self.model, goal)

    @_use_inference_defaults()
    def act(
        self, observations: ArrayLike | Tensor, env_indices: ArrayLike | Tensor | None = None
    ) -> NDArray[np.float32]:
        """The next actions [n, action_size] for `observations` [n, ...], of all environments or of `env_indices`."""
        observations = to_tensor(observations, "observations")
        rows = self._resolve_rows(env_indices, observations, "observations")
        self.observe(observations, rows)
        return self.select_actions(rows).cpu().numpy()

    @property
    def unreachable(self) -> NDArray[np.bool_]:
        """Whether [batch] the model predicts no path to the goal. The agent then goes as near to it as it can."""
        return self._read_status(lambda controller: controller.cost_fn.get_unreachable()).astype(bool)

    @property
    def surprised(self) -> NDArray[np.bool_]:
        """Whether [batch] the environment looks or moves unlike the one that the model learned."""
        return self._read_status(lambda controller: controller.cost_fn.get_surprised()).astype(bool)

    @property
    def surprise(self) -> NDArray[np.float32]:
        """The error [batch] of the last one-step prediction, in standard deviations of the latent."""
        return self._read_status(lambda controller: controller.prediction_errors).astype(np.float32)

    @property
    def controller(self) -> MPCController:
        """It exists from the first observation on."""
        assert self._controller is not None
        return self._controller

    def observe(self, observations: Tensor, rows: Indices) -> None:
        """The first half of `act`. Observations in the middle of a repeated action are skipped."""
        is_due = self._repeats_left[rows] == 0
        is_starting = self._is_starting[rows]
        if (is_running := is_due & ~is_starting).all():
            self._continue_episodes(observations, rows)
            return
        if (is_new := is_due & is_starting).all():
            self._start_episodes(observations, rows)
            return
        if is_running.any():
            self._continue_episodes(observations[torch.from_numpy(is_running)], rows[is_running])
        if is_new.any():
            self._start_episodes(observations[torch.from_numpy(is_new)], rows[is_new])

    def revise_observations(self, observations: Tensor, rows: Indices) -> None:
        """Replace the last observations of running episodes, whose layout has changed while no time has passed."""
        env_indices = self._to_device(rows)
        history = self._preprocess(observations, rows)
        if self.encoder.design.history > 1:
            history = torch.cat([self._history[env_indices, : -history.shape[1]], history], 1)
            self._history[env_indices] = history
        self._repeats_left[rows] = 0
        self.controller.revise_state(env_indices, self.encoder.encode(history))

    def run_planner(self, rows: Indices) -> Iterator[Round]:
        """Replan where that is due, yielding each iteration. `select_actions` does this by itself."""
        return self.controller.run_planner(self._to_device(self._select_deciding(rows)))

    def select_actions(self, rows: Indices) -> Tensor:
        """The second half of `act`: the next actions [n, action_size], in the environment's units."""
        deciding = self._select_deciding(rows)
        env_indices = self._to_device(deciding)
        if len(deciding):
            self._actions.index_copy_(0, env_indices, self.controller.select_actions(env_indices))
        if self.action_repeat > 1:
            self._repeats_left[rows] = (self._repeats_left[rows] - 1) % self.action_repeat
        if len(deciding) < len(rows):
            env_indices = self._to_device(rows)
        return self.encoder.to_env_actions(self._actions.index_select(0, env_indices))

    def override_actions(self, actions: Tensor, rows: Indices) -> None:
        """Record that `actions` [n, action_size], in the environment's units, are applied in place of the plan's."""
        self._actions[self._to_device(rows)] = self.encoder.to_model_actions(actions)
        self._repeats_left[rows] = 0
        self.controller.request_replan(self._to_device(rows))

    def _allocate(self, batch_size: int) -> None:
        self._controller: MPCController | None = None
        self._reference = torch.zeros(0)  # [batch, 2, ...]: each episode's goal observation and first observation
        self._history = torch.zeros(0)  # [batch, history × channels, height, width]
        self._actions = torch.zeros(batch_size, self.model.action_size, device=self.model.device)
        self._is_starting = np.ones(batch_size, bool)
        self._repeats_left = np.zeros(batch_size, np.int64)
        self._seeds = [0] * batch_size
        if self.settings.measure != "experience" or self._make_cost is not None:
            self._explorers: list[Explorer] = []
        elif len(getattr(self, "_explorers", ())) != batch_size:  # a finished graph serves while its layout lasts
            self._explorers = [Explorer(self.settings.walk, self.seed + row) for row in range(batch_size)]

    def _start_episodes(self, observations: Tensor, rows: Indices) -> None:
        if self.encoder.needs_reference:
            self._store_reference(rows, observations, slice(1, 2))
        reference = self._get_reference(rows)
        history = self.encoder.start_history(self.encoder.preprocess(observations, reference))
        view = self.encoder.encode(history)
        if self._explorers:
            has_graph = self._explore(view, rows)
            if not has_graph.any():
                return
            rows = rows[has_graph]
            kept = torch.from_numpy(has_graph)
            reference = reference[kept]
            history = history[kept]
            view = view.select(kept)
        goal = self.encoder.encode_at_rest(reference[:, 0], reference)
        seeds = [self._seeds[row] for row in rows]
        if self._controller is None:
            # Environments that have no observation yet hold a copy of another's state until they start.
            sources = np.zeros(len(self._seeds), np.int64)
            sources[rows] = np.arange(len(rows))
            indices = self._to_device(sources)
            self._history = history.index_select(0, indices) if self.encoder.design.history > 1 else history[:0]
            self._controller = MPCController(
                self.model,
                self._get_cost_factory(),
                self.planner,
                view.select(indices),
                goal.select(indices),
                self._seeds,
            )
        else:
            if self.encoder.design.history > 1:
                self._history[self._to_device(rows)] = history
            self._controller.reset_episodes(self._to_device(rows), view, goal, seeds)
        self._is_starting[rows] = False

    def _continue_episodes(self, observations: Tensor, rows: Indices) -> None:
        env_indices = self._to_device(rows)
        history = self._preprocess(observations, rows)
        if self.encoder.design.history > 1:
            history = self.encoder.extend_history(self._history[env_indices], history)
            self._history[env_indices] = history
        self.controller.observe(env_indices, self._actions.index_select(0, env_indices), history)

    def _preprocess(self, observations: Tensor, rows: Indices) -> Tensor:
        reference = self._get_reference(rows) if self.encoder.needs_reference else observations
        return self.encoder.preprocess(observations, reference)

    def _explore(self, view: View, rows: Indices) -> NDArray[np.bool_]:
        """Choose a random action wherever no landmark graph exists yet. Returns where [n] one does."""
        has_graph = np.array([self._explorers[row].graph is not None for row in rows])
        for index in np.flatnonzero(~has_graph).tolist():
            explorer = self._explorers[rows[index]]
            self._actions[rows[index]] = explorer.explore(view.select(slice(index, index + 1)), self.model.action_size)
        return has_graph

    def _get_cost_factory(self) -> CostFactory:
        if self._explorers:
            return partial(ExperienceCost, self.model, self._explorers)
        return self._make_cost or partial(make_cost_function, str(self.settings.measure), self.model)

    def _get_reference(self, rows: Indices) -> Tensor:
        return self._reference.index_select(0, torch.from_numpy(rows).to(self._reference.device))

    def _store_reference(self, rows: Indices, observations: Tensor, slots: slice) -> None:
        self._reference = self._reference.to(torch.promote_types(self._reference.dtype, observations.dtype))
        self._reference[rows.tolist(), slots] = observations[:, None].to(self._reference)

    def _resolve_rows(self, env_indices: ArrayLike | Tensor | None, observations: Tensor, name: str) -> Indices:
        """Users' `env_indices` as rows of the batch, checked against the `observations` that came with them."""
        batch_size = len(self._seeds)
        if not batch_size:
            raise InputError("call reset with the goal observations of the whole batch first")
        given = env_indices.cpu() if isinstance(env_indices, Tensor) else env_indices
        rows = np.arange(batch_size) if given is None else np.asarray(given)
        if rows.dtype == bool and rows.shape == (batch_size,):
            rows = np.flatnonzero(rows)
        is_integer_list = rows.ndim == 1 and rows.dtype.kind in "iu" and len(rows) > 0
        if not is_integer_list or len(set(rows.tolist()) & set(range(batch_size))) != len(rows):
            raise InputError(f"env_indices must be distinct integers in 0..{batch_size - 1}, not {rows.tolist()}")
        expected_shape = [len(rows), *self._reference.shape[2:]]
        if list(observations.shape) != expected_shape:
            raise InputError(
                f"{name} must have shape {expected_shape}, like the goals of {len(rows)} environments, "
                f"not {list(observations.shape)}"
            )
        return rows.astype(np.int64)

    def _select_deciding(self, rows: Indices) -> Indices:
        return rows[(self._repeats_left[rows] == 0) & ~self._is_starting[rows]]

    def _derive_planner_seed(self, row: int) -> int:
        return derive_seed("search", self.seed + row)

    def _read_status(self, read: Callable[[MPCController], Tensor]) -> NDArray[Any]:
        """The values [batch] that `read` gives, and 0 where an episode has not had its first observation."""
        if self._controller is None:
            return np.zeros(len(self._seeds))
        return np.where(self._is_starting, 0, read(self._controller).cpu().numpy())

    def _to_device(self, rows: Indices) -> Tensor:
        return torch.from_numpy(rows).to(self._actions.device)
