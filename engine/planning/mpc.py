"""Model predictive control (MPC) in latent space: plan, apply the first actions, observe, and replan."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.actions import clip_actions
from engine.cuda_graphs import CudaGraphFunction
from engine.models.base import View, WorldModel
from engine.models.dispatch import advance_state, initialize_state
from engine.planning.greedy import GreedyPlanner
from engine.planning.measures import CostFactory, Measure, Transition
from engine.planning.sampling import Planner, Round

# Elements of predicted latents held at once: what stays in a CPU's cache, and what keeps a GPU busy.
MAX_CHUNK_ELEMENTS = {"cpu": 2**21, "cuda": 2**28}


class MPCController:
    """Controls a batch of environments, each with its own layout, goal, random generator and replanning counter.

    `env_indices` [n] selects the environments that a call concerns.
    """

    @torch.no_grad()
    def __init__(
        self, model: WorldModel, make_cost: CostFactory, planner: Planner, view: View, goal: View, seeds: Sequence[int]
    ) -> None:
        self.model = model
        self.make_cost = make_cost
        self.planner = planner
        self.device = view.code.device
        self.goal = goal
        view = initialize_state(model, view, goal)
        self.view = View(view.code.clone(), view.scene.clone())  # its context is the one that the cost function saw
        self.context_latents = view.code.clone()  # the latents that were observed together with that context
        self.generators = [torch.Generator(self.device).manual_seed(seed) for seed in seeds]
        self.plan = torch.zeros(len(seeds), planner.horizon, model.action_size, device=self.device)
        self.steps_until_replan = [0] * len(seeds)
        self.predicted_latents = view.code.clone()  # the last one-step prediction of `view.code`
        self.prediction_errors = torch.zeros(len(seeds), device=self.device)
        self.had_flat_cost = torch.zeros(len(seeds), dtype=torch.bool, device=self.device)
        self._max_chunk_latents = MAX_CHUNK_ELEMENTS[self.device.type] // view.code.shape[1:].numel()
        self.rebuild_cost_function()

    @torch.no_grad()
    def rebuild_cost_function(self) -> None:
        """Build the cost function anew, and show it the present state of every environment."""
        self.cost_fn = self.make_cost(self.goal)
        self.cost_fn.observe(Transition(torch.arange(len(self.plan), device=self.device), self.view, None))
        self._discard_cuda_graphs()

    @torch.no_grad()
    def reset_episodes(self, env_indices: Tensor, view: View, goal: View, seeds: Sequence[int]) -> None:
        """Start new episodes in some environments. The others keep their plans."""
        view = initialize_state(self.model, view, goal)
        self.goal = View(*(old.index_put((env_indices,), new) for old, new in zip(self.goal, goal, strict=True)))
        self.view.code[env_indices] = view.code
        self.predicted_latents[env_indices] = view.code
        self._set_context(env_indices, view)
        self.plan[env_indices] = 0
        self.prediction_errors[env_indices] = 0
        self.had_flat_cost[env_indices] = False
        for env_index, seed in zip(env_indices.tolist(), seeds, strict=True):
            self.generators[env_index].manual_seed(seed)
        cost_fn = self.cost_fn.reset_goals(env_indices, goal)
        if cost_fn is None:
            self.rebuild_cost_function()
        else:
            self.cost_fn = cost_fn
            self.cost_fn.observe(Transition(env_indices, view, None))
            self._discard_cuda_graphs()

    def compute_costs(self, env_indices: Tensor, actions: Tensor) -> Tensor:
        """The cost [n, samples, steps] along `actions` [n, samples, steps, action_size], in bounded memory."""
        actions = self._sanitize_actions(actions)
        env_count, sample_count, horizon, _ = actions.shape
        samples_per_chunk = max(1, self._max_chunk_latents // horizon)
        if env_count * sample_count <= samples_per_chunk:
            return self._rollout_cost(*self.view.index_select(env_indices), env_indices, actions)[0]
        envs_per_chunk = max(1, samples_per_chunk // sample_count)
        costs = []
        for indices, candidates in zip(env_indices.split(envs_per_chunk), actions.split(envs_per_chunk), strict=True):
            view = self.view.index_select(indices)
            chunks = candidates.split(samples_per_chunk, 1)
            costs.append(torch.cat([self._rollout_cost(*view, indices, chunk)[0] for chunk in chunks], 1))
        return torch.cat(costs)

    @torch.no_grad()
    def run_planner(self, env_indices: Tensor) -> Iterator[Round]:
        """Replan in those of `env_indices` whose plan has run out, yielding each iteration of the planner."""
        yield from self._run_planner(env_indices)

    @torch.no_grad()
    def select_actions(self, env_indices: Tensor) -> Tensor:
        """The next actions [n, action_size]. The rest of each plan warm-starts the next one."""
        for _ in self._run_planner(env_indices):
            pass
        plan = self.plan.index_select(0, env_indices)
        self.plan.index_copy_(0, env_indices, pad(plan, (0, 0, -1, 1)))
        for index in env_indices.tolist():
            self.steps_until_replan[index] -= 1
        return plan[:, 0]

    def request_replan(self, env_indices: Tensor) -> None:
        """Replan before the next action."""
        for index in env_indices.tolist():
            self.steps_until_replan[index] = 0

    @torch.no_grad()
    def observe(self, env_indices: Tensor, actions: Tensor, observations: Tensor) -> None:
        """Take in the preprocessed `observations` that `actions` [n, action_size] led to."""
        previous = self.view.index_select(env_indices)
        context_latents = self.context_latents.index_select(0, env_indices)
        view, predicted, errors, changed = advance_state(self.model, previous, context_latents, actions, observations)
        self.predicted_latents.index_copy_(0, env_indices, predicted)
        self.prediction_errors.index_copy_(0, env_indices, errors)
        self._set_state(env_indices, view, predicted, changed)

    @torch.no_grad()
    def revise_state(self, env_indices: Tensor, encoded: View) -> None:
        """Take in `encoded` observations that follow the last ones with no step between them, and replan."""
        previous = self.view.select(env_indices)
        actions = self.plan.new_zeros(len(env_indices), self.model.action_size)
        view = self.model.update_state(previous, actions, previous.code, encoded)
        changed = self.model.detect_context_change(View(self.context_latents[env_indices], previous.scene), view)
        self._set_state(env_indices, view, previous.code, changed)
        self.request_replan(env_indices)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rollout_cost": None}  # a CUDA graph cannot be copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._discard_cuda_graphs()

    def _run_planner(self, env_indices: Tensor) -> Iterator[Round]:
        """`run_planner` for a caller that has disabled gradients, which then is not repeated at each `yield`."""
        due_indices = [index for index in env_indices.tolist() if self.steps_until_replan[index] <= 0]
        if not due_indices:
            return
        if len(due_indices) < env_indices.numel():
            env_indices = env_indices.new_tensor(due_indices)
        generators = [self.generators[index] for index in due_indices]
        cost = partial(self.compute_costs, env_indices)
        for iteration in self.planner.search(cost, self.plan.index_select(0, env_indices), generators):
            self.plan[env_indices] = self._sanitize_actions(iteration.plan)
            for index in due_indices:
                self.steps_until_replan[index] = self.planner.carry_out
            if iteration.costs.shape[1] > 1:
                had_flat_cost = self.had_flat_cost.index_select(0, env_indices) | iteration.is_flat
                self.had_flat_cost.index_copy_(0, env_indices, had_flat_cost)
            yield iteration

    def _sanitize_actions(self, actions: Tensor) -> Tensor:
        """Whatever a planner proposes, the model sees legal actions. The greedy planner's are legal as they are."""
        return actions if type(self.planner) is GreedyPlanner else clip_actions(actions.nan_to_num(0, 0, 0))

    def _set_state(self, env_indices: Tensor, view: View, predicted: Tensor, changed: Tensor) -> None:
        self.view.code.index_copy_(0, env_indices, view.code)
        if any(changed.tolist()):
            self._set_context(env_indices[changed], view.select(changed))
            transitions = [
                Transition(env_indices[changed], view.select(changed), None, predicted[changed]),
                Transition(env_indices[~changed], view.select(~changed), predicted[~changed]),
            ]
        else:
            transitions = [Transition(env_indices, view, predicted)]
        for transition in transitions:
            if transition.env_indices.numel() and self.cost_fn.observe(transition):
                self._discard_cuda_graphs()

    def _set_context(self, env_indices: Tensor, view: View) -> None:
        self.view.scene[env_indices] = view.scene
        self.context_latents[env_indices] = view.code
        self.request_replan(env_indices)

    def _discard_cuda_graphs(self) -> None:
        self._rollout_cost = CudaGraphFunction(partial(_compute_rollout_cost, self.cost_fn), self.model)


def _compute_rollout_cost(
    cost_fn: Measure, latents: Tensor, context: Tensor, env_indices: Tensor, actions: Tensor
) -> tuple[Tensor]:
    return (cost_fn.rollout_cost(View(latents, context), actions, env_indices),)
