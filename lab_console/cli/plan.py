"""`lab plan`: one episode, drawn."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from engine.errors import InputError, make_unknown_name_error
from lab_console.cli import options
from lab_console.cli.scenes import check_save_path, print_scenes, save_scenes
from lab_console.cli.selection import resolve_episode, resolve_model, resolve_room, resolve_seed, select_env

if TYPE_CHECKING:
    from engine.experiments.interactive.frame_episode import FrameEpisode, FrameSnapshot
    from engine.experiments.interactive.room_episode import EpisodeSnapshot, InteractiveEpisode
    from engine.world.geometry import Array
    from lab_console.draw.scene import Scene

app = typer.Typer()

type Episode = InteractiveEpisode | FrameEpisode
type Snapshot = EpisodeSnapshot | FrameSnapshot

MAX_SAVED_FRAMES = 240  # a longer animation is thinned evenly
ENV_HEATMAPS = ("measure", "none")  # the others need the true room


@dataclass(frozen=True)
class PlanReport:
    frames: list[tuple[list["Scene"], str]]  # each some scenes and their caption
    lines: list[str]
    record: dict[str, Any]  # for --json


@app.command(epilog="Example: lab plan --door 0.8 --start 0.2,0.2 --goal 0.8,0.2 --save trip.gif")
def plan(
    model: options.Model = None,
    door: options.Door = None,
    room: options.RoomName = None,
    env: options.Env = None,
    start: options.Start = None,
    goal: options.Goal = None,
    trip: options.EpisodeIndex = 0,
    measure: options.Measure = None,
    planner: options.Planner = None,
    samples: options.Samples = None,
    horizon: options.Horizon = None,
    rounds: options.Rounds = None,
    elites: options.Elites = None,
    temperature: options.Lambda = None,
    heat: Annotated[str, typer.Option("--heat", help="measure, true, difference, error, code or none.")] = "measure",
    versus: Annotated[str | None, typer.Option("--versus", metavar="MODEL", help="A second model, beside it.")] = None,
    search: Annotated[
        bool, typer.Option("--search", help="Show the first search round by round, not the trip.")
    ] = False,
    save: Annotated[Path | None, typer.Option("--save", help="Write a .gif of it, or a .png of its end.")] = None,
    seed: options.EvalSeed = None,
    device: options.Device = "auto",
    ascii: options.Ascii = False,
    as_json: options.Json = False,
) -> None:
    """Plan one trip, and draw the predicted trajectories and the real one."""
    from engine.strategy import PlanSettings
    from lab_console.cli.output import print_json
    from lab_console.draw.capabilities import TerminalCapabilities
    from lab_console.draw.episode import HEATMAP_STYLES

    sizes = {"samples": samples, "horizon": horizon, "rounds": rounds, "elites": elites, "temperature": temperature}
    settings = PlanSettings.parse({"measure": measure, "planner": planner} | sizes)
    seed = resolve_seed(seed)
    if heat not in HEATMAP_STYLES:
        raise make_unknown_name_error("heatmap", heat, HEATMAP_STYLES)
    if search and versus:
        raise InputError("--search shows one model: leave out --versus")
    models = [resolve_model(model, env)] if versus is None else [resolve_model(model, env), resolve_model(versus)]
    env = select_env(env, models[0], {"--door": door, "--room": room, "--start": start, "--goal": goal})
    if env is None:
        layout = resolve_room(door, room)
        spec = resolve_episode(layout, seed, trip, start, goal)
    elif heat not in ENV_HEATMAPS:
        raise InputError(f"--heat {heat} needs the built-in room: in {env}, choose from {', '.join(ENV_HEATMAPS)}")
    check_save_path(save)

    from engine.devices import find_device
    from engine.envs.oracle import open_model
    from engine.workload import estimate_planning_seconds, select_device

    device = select_device(device, sum(estimate_planning_seconds(name, settings) for name in models))
    checkpoints = [open_model(name, find_device(device)) for name in models]
    with ExitStack() as stack:
        episodes: list[Episode]
        if env is None:
            from engine.experiments.interactive.room_episode import InteractiveEpisode

            episodes = [InteractiveEpisode(checkpoint, layout, spec, settings, seed) for checkpoint in checkpoints]
        else:
            from engine.envs.gymnasium_env import open_env
            from engine.experiments.interactive.frame_episode import FrameEpisode

            episodes = [
                FrameEpisode(checkpoint, stack.enter_context(open_env(env, workers=1)), trip, settings, seed)
                for checkpoint in checkpoints
            ]
        report = _report_search(episodes[0], heat) if search else _report_episodes(episodes, heat)

    last_scenes = report.frames[-1][0]
    if save:
        frames = [*report.frames[: -1 : len(report.frames) // MAX_SAVED_FRAMES + 1], report.frames[-1]]
        save_scenes(save, frames, 0.4 if search else 0.1, last_scenes[0].build_legend(TerminalCapabilities()))
        report.lines.append(f"Saved {save}")
    if as_json:
        print_json(report.record | {"saved": save})
    else:
        print_scenes(last_scenes, report.lines, ascii)


def _report_episodes(episodes: list[Any], heatmap_name: str) -> PlanReport:
    from engine.experiments.interactive.episode import iter_episode_snapshots
    from lab_console.cli.output import show_progress

    timeline: list[list[Snapshot]] = []
    with show_progress("Steps", episodes[0].runner.env.max_steps) as update:
        for snapshots in iter_episode_snapshots(episodes, heatmap_name):
            update(completed=_count_steps(snapshots))
            if timeline and 0 < _count_steps(snapshots) == _count_steps(timeline[-1]):
                timeline.pop()  # only the first search is shown iteration by iteration
            timeline.append(snapshots)
    # The last frame sets the first plan beside the real trajectory.
    first_plans = [snapshot.plan for snapshot in [row for row in timeline if not _count_steps(row)][-1]]
    timeline.append([replace(end, plan=first) for end, first in zip(timeline[-1], first_plans, strict=True)])
    frames = [(_build_scenes(snapshots), f"step {_count_steps(snapshots)}") for snapshots in timeline]

    lines = []
    records = []
    for episode, end in zip(episodes, timeline[-1], strict=True):
        path_ratio = episode.runner.compute_path_ratio(0)
        had_flat_cost = bool(episode.runner.agent.controller.had_flat_cost[0])
        lines += _format_heading(end)
        lines.append(_describe_outcome(end) + (f" Path ratio {path_ratio:.2f}." if path_ratio else ""))
        if had_flat_cost:
            lines.append("The cost was flat in some searches: the measure could not tell routes apart.")
        outcome = {
            "reached": end.success,
            "steps": end.steps,
            "path_ratio": path_ratio,
            "unreachable": end.unreachable,
            "flat": had_flat_cost,
            "trail": None if end.trajectory is None else end.trajectory.round(4).tolist(),
        }
        records.append(_build_record(episode) | outcome)
    return PlanReport(frames, lines, records[0] | {"versus": records[1] if len(records) > 1 else None})


def _report_search(episode: "Episode", heatmap_name: str) -> PlanReport:
    from lab_console.cli.output import show_progress
    from lab_console.draw.episode import describe_plan
    from lab_console.formatting.tables import format_table

    frames = []
    all_metrics = []
    with show_progress("Rounds", episode.runner.settings.get_planner_settings().rounds) as update:
        for iteration in episode.run_planner():
            metrics, true_trajectory = episode.evaluate_iteration(iteration)
            all_metrics.append(metrics)
            scenes = _build_scenes([episode.get_snapshot(heatmap_name)], true_trajectory)
            frames.append((scenes, f"round {metrics.round}"))
            update(completed=metrics.round)

    columns = {"round": [str(metrics.round) for metrics in all_metrics]}
    if all_metrics[0].crossing is not None:
        columns["routes that cross"] = [f"{metrics.crossing:.1%}" for metrics in all_metrics]
    columns["carry the weight"] = [f"{metrics.carrying:.1f}" for metrics in all_metrics]
    alignments = ">" * len(columns)
    if all_metrics[0].plan_reaches is not None:
        columns["the average plan"] = [describe_plan(metrics) for metrics in all_metrics]
        alignments += "<"
    snapshot = episode.get_snapshot()
    lines = [*_format_heading(snapshot), *format_table(list(columns), zip(*columns.values(), strict=True), alignments)]
    if outcome := _describe_outcome(snapshot):
        lines.append(outcome)
    return PlanReport(frames, lines, _build_record(episode) | {"rounds": all_metrics})


def _count_steps(snapshots: list["Snapshot"]) -> int:
    return max(snapshot.steps for snapshot in snapshots)


def _build_scenes(snapshots: list[Any], true_trajectory: "Array | None" = None) -> list["Scene"]:
    from lab_console.draw.episode import build_episode_scenes
    from lab_console.draw.frames import build_frame_scene, build_goal_scene
    from lab_console.draw.model_view import build_vector_scene

    if _is_in_room(snapshots[0]):
        scenes = build_episode_scenes(snapshots, [snapshot.model for snapshot in snapshots], true_trajectory)
        return scenes + [  # a latent that is no map is drawn beside the room
            build_vector_scene(snapshot.model_view.actual.values, title=f"the code of {snapshot.model}")
            for snapshot in snapshots
            if snapshot.heatmap_name == "code" and snapshot.heatmap is None
        ]
    return [
        *(build_frame_scene(snapshot, snapshot.model) for snapshot in snapshots),
        build_goal_scene(snapshots[0], "goal"),
    ]


def _describe_outcome(snapshot: Any) -> str:
    from lab_console.draw.episode import describe_outcome
    from lab_console.draw.frames import describe_frame_outcome

    return describe_outcome(snapshot) if _is_in_room(snapshot) else describe_frame_outcome(snapshot)


def _format_heading(snapshot: Any) -> list[str]:
    from lab_console.draw.episode import describe_cost_function, describe_room

    if _is_in_room(snapshot):
        parts = [describe_room(snapshot), describe_cost_function(snapshot)]
    else:
        parts = [snapshot.env_name, f"{snapshot.settings.measure} (label-free)"]
    lines = [" · ".join([snapshot.model, *parts, snapshot.settings.planner])]
    if snapshot.failure:
        lines.append(f"This model failed its check: {snapshot.failure}")
    return lines


def _is_in_room(snapshot: "Snapshot") -> bool:
    from engine.experiments.interactive.room_episode import EpisodeSnapshot

    return isinstance(snapshot, EpisodeSnapshot)


def _build_record(episode: "Episode") -> dict[str, Any]:
    return episode.describe() | {"planner": episode.runner.settings.get_planner_settings()}
