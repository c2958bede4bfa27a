"""Episodes in one built-in room, where the true state lets us decode latents and change the walls."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.actions import clip_actions
from engine.envs.decoder import LatentDecoder, get_camera
from engine.envs.privileged_costs import UNREACHABLE_COST, explore_room, make_privileged_cost
from engine.envs.two_rooms import TwoRoomsEnv
from engine.experiments.evaluate.episode_runner import EpisodeRunner
from engine.models.base import View
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import rollout_latents
from engine.planning.batch_agent import BatchAgent
from engine.planning.dense_wavefront import DenseWavefront
from engine.planning.measures import LatentDistanceCost, Measure
from engine.planning.wavefront import WavefrontCost
from engine.strategy import PRIVILEGED_COST_FUNCTIONS, PlanSettings
from engine.world.episodes import EpisodeSpec
from engine.world.geometry import get_cell_centers
from engine.world.room import STEP_SIZE, Room
from engine.world.simulator import is_free

ROOM_COST_FUNCTIONS = (*PRIVILEGED_COST_FUNCTIONS, "experience")  # these are built from the room itself
MAX_DECODED_LATENTS = 4096  # at once


class RoomRunner(EpisodeRunner):
    """The control loop on a `TwoRoomsEnv`."""

    env: TwoRoomsEnv

    def __init__(
        self, checkpoint: Checkpoint, room: Room, episodes: Sequence[EpisodeSpec], settings: PlanSettings, seed: int
    ) -> None:
        self.episodes = episodes
        self.seed = seed
        self.decoder = LatentDecoder(checkpoint, room, settings.grid)
        settings = settings.resolve_defaults(checkpoint.metadata)
        make_cost = self._make_room_cost if settings.measure in (*ROOM_COST_FUNCTIONS, "code") else None
        agent = BatchAgent(checkpoint, settings, make_cost=make_cost)
        env = TwoRoomsEnv([room], checkpoint.model.device, get_camera(checkpoint))
        super().__init__(env, agent, env.start(seed, episodes))

    @property
    def room(self) -> Room:
        return self.decoder.room

    def set_room(self, room: Room) -> None:
        """Change the room in mid-episode. A label-free cost function learns of it from the next observation alone."""
        self.env.set_room(room)
        self.decoder = LatentDecoder(self.checkpoint, room, self.settings.grid)
        if self.done:
            return
        rows = self.active.cpu().numpy()
        self.agent.override_actions(torch.zeros(len(rows), 2), rows)
        self.agent.observe(self.env.observe(self.active), rows)
        if self.settings.measure in ROOM_COST_FUNCTIONS:
            self.agent.controller.rebuild_cost_function()

    @torch.no_grad()
    def predict_trajectories(self, actions: Tensor, env_index: int = 0) -> Tensor:
        """The positions [samples, steps, 2] to which the model predicts that `actions` [samples, steps, 2] lead."""
        view = self.agent.controller.view.select(slice(env_index, env_index + 1))
        chunks = clip_actions(actions.to(view.code)).split(max(1, MAX_DECODED_LATENTS // actions.shape[1]))
        rollouts = (rollout_latents(self.agent.model, view, chunk[None])[0] for chunk in chunks)
        return torch.cat([self.decoder.decode_smooth(latents) for latents in rollouts])

    def get_path(self, env_index: int = 0) -> Tensor | None:
        """The whole path [points, 2] from the agent to the goal, if the cost function holds one."""
        cost_fn = self.agent.controller.cost_fn
        if isinstance(cost_fn, WavefrontCost):
            return self.decoder.to_room_positions(cost_fn.get_path(env_index))
        return cost_fn.get_image_path(env_index)  # the camera's rows run along y, so fractions are room coordinates

    @torch.no_grad()
    def compute_field(self, size: int = 32, env_index: int = 0) -> Tensor:
        """The cost [size, size] over the room, row 0 at y = 0. NaN in walls, and infinite where no path exists.

        All but `code` and users' own cost functions are in room widths.
        """
        centers = torch.from_numpy(get_cell_centers(size)).to(self.env.positions)
        free = is_free(self.room, centers)
        cost_fn = self.agent.controller.cost_fn
        if isinstance(cost_fn, DenseWavefront):
            costs = cost_fn.sample_image_field(centers[free], env_index)
        else:
            views = map(self.decoder.encode_positions, centers[free].split(2048))
            costs = torch.cat([cost_fn.compute_field(view.code, env_index) for view in views])
        if self.settings.measure in ("wavefront", "experience"):
            costs = costs * STEP_SIZE
        elif self.settings.measure == "walking":
            costs = costs.masked_fill(costs >= UNREACHABLE_COST, torch.inf)
        return torch.full((size, size), torch.nan, device=costs.device).masked_scatter(free, costs)

    def _make_room_cost(self, goal: View) -> Measure:
        if self.settings.measure == "code":
            return LatentDistanceCost(self.agent.model, goal, is_layout_shared=True)
        if self.settings.measure == "experience":
            return explore_room(self.decoder, self.settings.walk, self.seed).make_cost_function(self.agent.model, goal)
        goal_positions = [episode.goal for episode in self.episodes]
        return make_privileged_cost(str(self.settings.measure), self.decoder, goal, goal_positions)
