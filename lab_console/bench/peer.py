"""The planning time for a solved episode of `swm-tworoom`, against LeWorldModel under stable-worldmodel's CEM solver.

The peer's time is that of one replanning, with random weights. That is a lower bound for an episode: a plan covers
25 of the 50 steps, so an episode takes one replanning or two.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stdout
from functools import partial
from types import SimpleNamespace

import torch
from gymnasium.spaces import Box
from stable_worldmodel import PlanConfig
from stable_worldmodel.solver import CEMSolver
from stable_worldmodel.wm.lewm import LeWM
from stable_worldmodel.wm.lewm.module import MLP, Embedder, Predictor
from torch import Tensor, nn
from torchvision.models import VisionTransformer

from engine.envs.gymnasium_env import open_env
from engine.files import get_asset_path
from engine.planning.agent import Agent
from engine.planning.batch_agent import BatchAgent
from lab_console.bench.measurement import Measurement, compare_to_baseline
from lab_console.bench.replay import record_episodes
from lab_console.bench.timing import measure_median_time

ENV = "swm-tworoom"
CHECKPOINT_FILE = "keypoint-swm-tworoom-hard-10000-100.safetensors"  # the model of the `swm-tworoom` study
MIN_SPEEDUP = {"cpu": 1000, "cuda": 50}

# From the configuration files of LeWorldModel (github.com/lucas-maes/le-wm) and stable-worldmodel.
IMAGE_SIZE = 224
EMBEDDING_DIM = 192
ACTION_SIZE = 2
PLAN_CONFIG = PlanConfig(horizon=5, receding_horizon=5, action_block=5)
SAMPLE_COUNT = 300
ELITE_COUNT = 30
ITERATION_COUNTS = (10, 30)  # the paper's for TwoRoom, and the configuration file's


class VitTinyEncoder(nn.Module):
    """torchvision's ViT at the sizes of LeWorldModel's encoder, with the interface of the transformers library's."""

    def __init__(self) -> None:
        super().__init__()
        self.vit = VisionTransformer(
            IMAGE_SIZE, patch_size=14, num_layers=12, num_heads=3, hidden_dim=EMBEDDING_DIM, mlp_dim=4 * EMBEDDING_DIM
        )
        self.vit.heads = nn.Identity()

    def forward(self, pixels: Tensor, interpolate_pos_encoding: bool) -> SimpleNamespace:
        """The class token [n, 1, EMBEDDING_DIM] of `pixels` [n, 3, IMAGE_SIZE, IMAGE_SIZE]."""
        return SimpleNamespace(last_hidden_state=self.vit(pixels)[:, None])


def run_benchmarks(
    device: torch.device, episode_count: int = 50, iteration_counts: tuple[int, ...] = ITERATION_COUNTS
) -> Iterator[Measurement]:
    """Neither side's time includes the environment. The time of our failed episodes is charged to the solved ones."""
    batch_agent = BatchAgent.load(get_asset_path("results", CHECKPOINT_FILE), device=str(device))
    with closing(open_env(ENV, workers=1)) as env:
        episodes = record_episodes(batch_agent, env, episode_count)
    separate_seconds = measure_median_time(partial(episodes.replay_separately, Agent(batch_agent)), device)
    batch_seconds = measure_median_time(partial(episodes.replay_as_batch, batch_agent), device)
    note = f"{episodes.success_count} of {episode_count} solved, in {episodes.action_count:,} actions"

    model = build_lewm().to(device)
    for iteration_count in iteration_counts:
        replan = make_replan_function(model, device, iteration_count)
        peer_seconds = measure_median_time(replan, device, warm_up=make_replan_function(model, device, 1))
        for label, seconds in ("alone", separate_seconds), (f"in a batch of {episode_count}", batch_seconds):
            name = f"a solved episode {label} against LeWM with {iteration_count} CEM iterations"
            episode_seconds = seconds / episodes.success_count
            yield compare_to_baseline(name, peer_seconds, episode_seconds, MIN_SPEEDUP[device.type], note)


def build_lewm() -> nn.Module:
    """LeWorldModel at its published size, with random weights."""
    make_projector = partial(MLP, EMBEDDING_DIM, hidden_dim=2048, norm_fn=nn.BatchNorm1d)
    predictor = Predictor(
        num_frames=3, depth=6, heads=16, dim_head=64, mlp_dim=2048, input_dim=EMBEDDING_DIM, hidden_dim=EMBEDDING_DIM
    )
    action_encoder = Embedder(input_dim=ACTION_SIZE * PLAN_CONFIG.action_block, emb_dim=EMBEDDING_DIM)
    return LeWM(VitTinyEncoder(), predictor, action_encoder, make_projector(), make_projector()).eval()


def make_replan_function(model: nn.Module, device: torch.device, iteration_count: int) -> Callable[[], Tensor]:
    """A function that returns the solver's plan [1, horizon, action_block × ACTION_SIZE] for one environment."""
    solver = CEMSolver(model, num_samples=SAMPLE_COUNT, n_steps=iteration_count, topk=ELITE_COUNT, device=device)
    solver.configure(action_space=Box(-1, 1, (1, ACTION_SIZE)), n_envs=1, config=PLAN_CONFIG)
    pixels, goal = torch.rand(2, 1, 1, 3, IMAGE_SIZE, IMAGE_SIZE)

    def replan() -> Tensor:
        with redirect_stdout(io.StringIO()):  # the solver prints its time
            return solver.solve({"pixels": pixels, "goal": goal, "action": torch.zeros(1, 1, ACTION_SIZE)})["actions"]

    return replan
