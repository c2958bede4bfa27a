"""The TUI's concurrent work on a CUDA device, and GPU memory over a long session."""

import asyncio
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from engine.experiments.adapt import Adaptation
from engine.experiments.evaluate.evaluation import evaluate_episodes
from engine.experiments.interactive.episode import iter_episode_snapshots
from engine.experiments.interactive.room_episode import InteractiveEpisode
from engine.models.checkpoint import load_checkpoint
from engine.settings import AdaptSettings, EvalSettings
from engine.strategy import PlanSettings
from engine.world.episodes import sample_episode
from engine.world.room import NINE_DOORS, standard_room
from lab_console.tui.workers import iter_on_device, stream_results

pytestmark = pytest.mark.gpu
ROOM = standard_room(0.5)
CEM_SETTINGS = {"measure": "code", "planner": "cem", "samples": 64, "horizon": 10, "rounds": 5}


def start_episode(checkpoint, settings, index=0):
    return InteractiveEpisode(checkpoint, ROOM, sample_episode(ROOM, 0, index), PlanSettings(**settings), 0)


def iter_trajectories(model_name, settings, device):
    episode = start_episode(load_checkpoint(f"bundled:{model_name}", device), settings)
    for (snapshot,) in iter_episode_snapshots([episode], "measure"):
        yield snapshot.trajectory.tolist()
        if snapshot.steps == 12:
            return


def iter_outcomes(device):
    settings = EvalSettings.parse({"doors": (0.2, 0.8), "trips": 3, "seed": 0})
    for outcome in evaluate_episodes(load_checkpoint("bundled:spatial", device), settings):
        yield outcome.reached


def iter_adaptation_steps(device):
    adaptation = Adaptation(load_checkpoint("bundled:vector", device), standard_room(0.8), AdaptSettings(steps=20))
    for progress in adaptation.run():
        yield progress.step


def test_concurrent_jobs_match_serial_jobs(device):
    jobs = [
        partial(iter_trajectories, "keypoint", {}, device),
        partial(iter_trajectories, "spatial-ts10", CEM_SETTINGS, device),
        partial(iter_outcomes, device),
        partial(iter_adaptation_steps, device),
    ]

    async def stream_job(job):
        results = []
        with ThreadPoolExecutor(1) as executor:
            await stream_results(executor, partial(iter_on_device, job, str(device)), results.append, 0, lambda: False)
        return results

    async def stream_jobs():
        return await asyncio.gather(*map(stream_job, jobs))

    *trajectories, outcomes, adaptation_steps = asyncio.run(stream_jobs())
    assert (outcomes, adaptation_steps) == ([True] * 6, [10, 20])
    for job, actual in zip(jobs, trajectories, strict=False):
        torch.testing.assert_close(actual[-1], list(job())[-1], rtol=0, atol=1e-3)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="the TUI's screens need Python 3.14")
def test_tui_plans_while_it_evaluates(device, tmp_path):
    pytest.importorskip("pyte")
    from lab_console.bench.session import READY, UP, PtySession

    with PtySession("tui", "--device", device, cwd=tmp_path) as session:
        session.wait_for_text(READY)
        session.send(f"t {UP}")
        session.wait_for_text(" the goal ")
        session.wait_for_text(" of 72 ")


def count_live_bytes(device):
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor)


@pytest.mark.parametrize(
    ("model_name", "settings"), [("keypoint", {}), ("spatial", {}), ("spatial-ts10", CEM_SETTINGS)]
)
def test_memory_is_stable_over_a_long_session(device, model_name, settings):
    checkpoint = load_checkpoint(f"bundled:{model_name}", device)
    episode_count = 90 if device.type == "cuda" else 4
    live_bytes = []
    for index in range(episode_count):
        episode = start_episode(checkpoint, settings, index)
        for door in NINE_DOORS[:3]:
            episode.set_room(standard_room(door))
            episode.step()
            episode.get_snapshot()
        del episode
        if index + 1 in (episode_count // 2, episode_count):  # caches fill during the first half
            live_bytes.append(count_live_bytes(device))
    assert live_bytes[1] - live_bytes[0] < 2**20
