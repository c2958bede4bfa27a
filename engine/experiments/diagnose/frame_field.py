"""The cost function laid over an outside environment's frame. Row 0 is the frame's top row."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.actions import get_unit_directions
from engine.envs.gymnasium_env import GymnasiumEnv
from engine.envs.random_policy import CorrelatedRandomPolicy
from engine.models.dispatch import rollout_latents
from engine.planning.batch_agent import BatchAgent
from engine.planning.mpc import MPCController
from engine.planning.wavefront import UNREACHABLE_COST, WavefrontCost
from engine.seeding import derive_seed
from engine.world.geometry import get_cell_centers

MAX_NODE_DISTANCE = 0.04  # as a fraction of the frame: cells further from every node of the graph stay empty
MAX_SAMPLED_FRAMES = 2000
MAX_SAMPLED_COPIES = 16  # of the episode, run at once


@torch.no_grad()
def compute_frame_field(controller: MPCController, size: int = 32) -> Tensor | None:
    """The arrival time [rows, columns] of the first environment, if its cost function holds a map of the frame.

    It is NaN where the model predicts that the agent cannot be, and infinite where it predicts no path.
    """
    cost_fn = controller.cost_fn
    to_image = _fit_image_transform(controller)
    if to_image is None or not isinstance(cost_fn, WavefrontCost):
        return cost_fn.get_image_field(0)
    has_node = cost_fn.graph.has_node[0]
    nodes = to_image(cost_fn.projection.to_probe_positions(cost_fn.graph.positions[0, has_node]))
    distances, nearest = torch.cdist(torch.from_numpy(get_cell_centers(size)).to(nodes), nodes).min(-1)
    times = cost_fn.arrival_times[0, has_node][nearest]
    times = times.masked_fill(times >= UNREACHABLE_COST, torch.inf) * cost_fn.projection.edge_length
    return times.masked_fill(distances > MAX_NODE_DISTANCE, torch.nan)


@torch.no_grad()
def get_frame_path(controller: MPCController) -> Tensor | None:
    """The first environment's path [points, 2] to the goal, as fractions of the frame, if the cost function has one."""
    to_image = _fit_image_transform(controller)
    if to_image is None or not isinstance(controller.cost_fn, WavefrontCost):
        return controller.cost_fn.get_image_path(0)
    return to_image(controller.cost_fn.get_path(0))


def _fit_image_transform(controller: MPCController) -> Callable[[Tensor], Tensor] | None:
    """The affine map from a wavefront's locator positions to fractions of the frame, if the model gives both."""
    model = controller.model
    if not isinstance(controller.cost_fn, WavefrontCost):
        return None
    actions = get_unit_directions(8, model.device)[None, :, None].expand(-1, -1, 3, -1)
    latents = rollout_latents(model, controller.view.select(slice(1)), actions).flatten(0, 2)
    image_positions = model.get_image_positions(latents)
    if image_positions is None:
        return None
    located = pad(model.locator(latents), (0, 1), value=1)
    matrix = (torch.linalg.pinv(located.double()) @ image_positions.double()).float()
    return lambda positions: positions @ matrix[:2] + matrix[2]


@torch.no_grad()
def sample_frame_field(agent: BatchAgent, env: GymnasiumEnv, episode_index: int, seed: int, size: int = 32) -> Tensor:
    """The mean cost [size, size] of the frames that random actions lead to in the episode. NaN where none does.

    This serves any model and cost function. A frame is placed at the centroid of what moves in it. It resets `env`.
    """
    observations = _explore_episode(env, episode_index, seed)
    reference = observations[None, [0, -1]]
    views = (
        agent.encoder.encode_at_rest(chunk, reference.expand(len(chunk), *reference.shape[1:]))
        for chunk in observations.split(64)
    )
    costs = torch.cat([agent.controller.cost_fn.compute_field(view.code, 0) for view in views]).float().cpu()
    background = observations[:: max(1, len(observations) // 100)].float().median(0).values
    centroids = torch.cat([_find_motion_centroids(chunk, background) for chunk in observations.split(64)])
    is_located = centroids.isfinite().all(1)
    column, row = (centroids[is_located] * size).long().clamp(0, size - 1).unbind(1)
    field = torch.full((size * size,), torch.nan)
    return field.scatter_reduce(0, row * size + column, costs[is_located], "mean", include_self=False).view(size, size)


def _explore_episode(env: GymnasiumEnv, episode_index: int, seed: int) -> Tensor:
    """Observations [n, height, width, channels] from copies of one episode under random actions."""
    copy_count = min(env.batch_size, MAX_SAMPLED_COPIES)
    rng = np.random.default_rng(derive_seed("frame field", seed, episode_index))
    policies = [CorrelatedRandomPolicy(env.action_space, rng) for _ in range(copy_count)]
    batches: list[Tensor] = []
    active = torch.arange(0)
    while sum(len(batch) for batch in batches) < MAX_SAMPLED_FRAMES:
        if not len(active):
            observations = env.reset(seed, [episode_index] * copy_count).observations
            active = torch.arange(copy_count)
        actions = [policies[index].act(frame) for index, frame in zip(active, observations.numpy(), strict=True)]
        observations, _, done = env.step(torch.from_numpy(np.stack(actions)), active)
        batches.append(observations)
        observations = observations[~done]
        active = active[~done]
    return torch.cat(batches)


def _find_motion_centroids(observations: Tensor, background: Tensor) -> Tensor:
    """x and y [n, 2], as fractions, of where `observations` [n, height, width, channels] differ from `background`."""
    mass = (observations.float() - background).square().sum(-1)
    mass = mass * (mass > 0.25 * mass.amax((1, 2), keepdim=True))
    marginals = (mass.sum(1), mass.sum(2))
    centers = [(torch.arange(marginal.shape[1]) + 0.5) / marginal.shape[1] for marginal in marginals]
    return torch.stack([m @ c / m.sum(1) for m, c in zip(marginals, centers, strict=True)], 1)
