"""A small and a large input for each command, with the equivalent calls in Python."""

import shlex
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from engine.card import BUNDLED_PREFIX
from engine.comparison import compare_results
from engine.data.collection import CollectSettings, collect_episodes
from engine.data.readers import open_dataset
from engine.data.summary import summarize_dataset
from engine.experiments.adapt import adapt_checkpoint
from engine.experiments.diagnose.crossings import count_wall_crossings
from engine.experiments.diagnose.room_report import get_training_room, measure_latent_space
from engine.experiments.evaluate.evaluation import run_evaluation
from engine.experiments.train.factory import make_trainer
from engine.models.checkpoint import load_checkpoint
from engine.results import EvaluationResult
from engine.runs.directory import create_run
from engine.settings import AdaptSettings, EvalSettings, TrainSettings
from engine.world.camera import render
from engine.world.room import NINE_DOORS, standard_room
from engine.world.simulator import step
from lab_console.bench.planning_problem import DOOR, SEED, PlanningProblem

COLLECT_ENV = "point-distractor"
EPISODE_LENGTH = 50


class Workload(NamedTuple):
    """One input of one command. The command runs in an empty working directory, after `write_inputs`."""

    command_line: str  # the arguments of `lab`, in which {device} and {workers} are replaced
    size: str  # describes the input
    run_in_python: Callable[[torch.device], object] | None = None  # None if only the CLI offers it
    write_inputs: Callable[[], object] = lambda: None  # into the working directory
    required_module: str = "torch"

    @property
    def command(self) -> str:
        return self.command_line.split()[0]

    def get_arguments(self, device: torch.device, worker_count: int) -> list[str]:
        """The arguments of `lab`."""
        return shlex.split(self.command_line.format(device=device, workers=worker_count))


def _run_episode(model_name: str, device: torch.device, **settings: Any) -> None:
    PlanningProblem(model_name, device, **settings).make_runner().run()


def _compute_field(size: int, device: torch.device) -> None:
    PlanningProblem("spatial", device).make_runner().compute_field(size)


def _evaluate(model_name: str, device: torch.device, **settings: Any) -> EvaluationResult:
    checkpoint = load_checkpoint(BUNDLED_PREFIX + model_name, device)
    return run_evaluation(checkpoint, EvalSettings.parse(settings | {"seed": SEED}))


def _compare(episode_count: int, device: torch.device) -> None:
    compare_results(*(_evaluate(name, device, doors=DOOR, trips=episode_count) for name in ("keypoint", "spatial")))


def _diagnose(doors: tuple[float, ...], device: torch.device) -> None:
    checkpoint = load_checkpoint(f"{BUNDLED_PREFIX}spatial", device)
    measure_latent_space(checkpoint, get_training_room(checkpoint.metadata))
    for door in doors:
        count_wall_crossings(checkpoint, standard_room(door))


def _train(step_count: int, device: torch.device) -> None:
    trainer = make_trainer(TrainSettings.parse({"model": "vector", "steps": step_count}), device)
    list(trainer.run())
    trainer.finish()


def _adapt(step_count: int, device: torch.device) -> None:
    checkpoint = load_checkpoint(f"{BUNDLED_PREFIX}vector", device)
    adapt_checkpoint(checkpoint, standard_room(DOOR), AdaptSettings(steps=step_count))


def _collect(episode_count: int, device: torch.device) -> None:
    with TemporaryDirectory() as directory:
        settings = CollectSettings(episodes=episode_count)
        list(collect_episodes(COLLECT_ENV, Path(directory), settings, torch.get_num_threads()))


def _summarize_dataset(device: torch.device) -> None:
    summarize_dataset(open_dataset(Path("data.npz")))


def _write_dataset(episode_count: int) -> None:
    room = standard_room(DOOR)
    generator = torch.Generator().manual_seed(SEED)
    actions = torch.rand(episode_count, EPISODE_LENGTH - 1, 2, generator=generator) - 0.5
    positions = [torch.full((episode_count, 2), 0.25)]
    for step_actions in actions.unbind(1):
        positions.append(step(room, positions[-1], step_actions))
    np.savez("data.npz", frames=render(room, torch.stack(positions, 1)).numpy(), actions=actions.numpy())


def _write_sweep(run_count: int) -> None:
    train_table = f'[train]\nmodel = "vector"\nsteps = 10\nseed = {list(range(run_count))}\n'
    Path("sweep.toml").write_text(f'{train_table}[eval]\ndoors = [{DOOR}]\ntrips = 1\nplanner = "greedy"\n')


def _write_runs(run_count: int) -> None:
    for _ in range(run_count):
        _, lock = create_run(TrainSettings.parse({}), "cpu")
        lock.close()


_EPISODE_OPTIONS = f"--door {DOOR} --seed {SEED} --device {{device}}"
_CLUSTER_OPTIONS = "--workers {workers} --threads 1 --device {device}"

# For each command, the small input comes first.
WORKLOADS = (
    Workload(f"plan keypoint {_EPISODE_OPTIONS}", "the wavefront", partial(_run_episode, "keypoint")),
    Workload(
        f"plan spatial-ts10 --measure code {_EPISODE_OPTIONS}",
        "the reduced CEM",
        partial(_run_episode, "spatial-ts10", measure="code"),
    ),
    *(
        Workload(f"field --size {size} {_EPISODE_OPTIONS}", f"{size}×{size} cells", partial(_compute_field, size))
        for size in (32, 128)
    ),
    Workload(
        f"eval keypoint --trips 1 {_EPISODE_OPTIONS}", "1 episode", partial(_evaluate, "keypoint", doors=DOOR, trips=1)
    ),
    Workload(f"eval keypoint --seed {SEED} --device {{device}}", "216 episodes", partial(_evaluate, "keypoint")),
    *(
        Workload(f"compare keypoint spatial --trips {count} {_EPISODE_OPTIONS}", size, partial(_compare, count))
        for count, size in ((1, "1 pair of episodes"), (24, "24 pairs of episodes"))
    ),
    Workload(f"diagnose --doors {DOOR} --device {{device}}", "1 door", partial(_diagnose, (DOOR,))),
    Workload("diagnose --device {device}", "9 doors", partial(_diagnose, NINE_DOORS)),
    *(
        Workload(f"train vector --steps {count} --device {{device}}", f"{count} steps", partial(_train, count))
        for count in (10, 300)
    ),
    *(
        Workload(f"adapt vector --steps {count} {_EPISODE_OPTIONS}", f"{count} steps", partial(_adapt, count))
        for count in (10, 100)
    ),
    *(
        Workload(
            f"collect --env {COLLECT_ENV} --episodes {count} --workers {{workers}} --out data",
            f"{count} episodes",
            partial(_collect, count),
            required_module="gymnasium",
        )
        for count in (2, 50)
    ),
    *(
        Workload(
            "data data.npz", f"{count * EPISODE_LENGTH:,} frames", _summarize_dataset, partial(_write_dataset, count)
        )
        for count in (2, 200)
    ),
    *(
        Workload(
            f"sweep sweep.toml {_CLUSTER_OPTIONS}", f"{2 * count} cells", None, partial(_write_sweep, count), "dask"
        )
        for count in (1, 4)
    ),
    Workload(f"reproduce --estimate {_CLUSTER_OPTIONS}", "the estimate", required_module="dask"),
    Workload(f"reproduce crossings --quick {_CLUSTER_OPTIONS}", "1 quick study", required_module="dask"),
    Workload("report oracle", "1 study"),
    Workload("report", "every study"),
    Workload("explain mirror", "mirror"),
    Workload("explain mppi", "mppi", required_module="skfmm"),
    Workload("runs", "1 run", write_inputs=partial(_write_runs, 1)),
    Workload("runs", "100 runs", write_inputs=partial(_write_runs, 100)),
    Workload("envs", "every preset"),
    Workload("doctor --device {device}", "this machine", required_module="textual"),
)


def list_installed_workloads() -> list[Workload]:
    """The workloads whose required module is installed."""
    return [workload for workload in WORKLOADS if find_spec(workload.required_module)]
