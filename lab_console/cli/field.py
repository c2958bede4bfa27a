"""`lab field`: a cost function over the room or the frame."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lab_console.cli import options
from lab_console.cli.scenes import check_save_path, print_scenes, save_scenes
from lab_console.cli.selection import resolve_episode, resolve_model, resolve_room, resolve_seed, select_env

if TYPE_CHECKING:
    from engine.experiments.interactive.frame_episode import FrameEpisode
    from engine.experiments.interactive.room_episode import InteractiveEpisode
    from lab_console.draw.scene import Scene

app = typer.Typer()


@dataclass(frozen=True)
class FieldReport:
    frames: list[list["Scene"]]  # the field, revealed from the goal outwards
    caption: str
    lines: list[str]
    record: dict[str, Any]  # for --json


@app.command(epilog="Example: lab field --room zigzag --goal 0.9,0.5 --save wavefront.gif")
def field(
    model: options.Model = None,
    door: options.Door = None,
    room: options.RoomName = None,
    env: options.Env = None,
    goal: options.Goal = None,
    trip: options.EpisodeIndex = 0,
    measure: options.Measure = None,
    size: Annotated[int, typer.Option("--size", min=4, max=320, help="Cells a side.")] = 32,
    save: Annotated[Path | None, typer.Option("--save", help="Write a .png, or a .gif of the spreading.")] = None,
    seed: options.EvalSeed = None,
    device: options.Device = "auto",
    ascii: options.Ascii = False,
    as_json: options.Json = False,
) -> None:
    """Draw a measure of progress: beside the true arrival time in a room, or over an environment's frame."""
    from engine.strategy import PlanSettings
    from lab_console.cli.output import print_json

    settings = PlanSettings.parse({"measure": measure})
    seed = resolve_seed(seed)
    model = resolve_model(model, env)
    env = select_env(env, model, {"--door": door, "--room": room, "--goal": goal})
    if env is None:
        layout = resolve_room(door, room)
        spec = resolve_episode(layout, seed, trip, None, goal)
    check_save_path(save)

    from engine.devices import find_device
    from engine.envs.oracle import open_model
    from engine.workload import estimate_planning_seconds, select_device

    device = select_device(device, estimate_planning_seconds(model, settings))
    checkpoint = open_model(model, find_device(device))
    if env is None:
        from engine.experiments.interactive.room_episode import InteractiveEpisode

        report = _report_room(InteractiveEpisode(checkpoint, layout, spec, settings, seed), size)
    else:
        from engine.envs.gymnasium_env import open_env
        from engine.experiments.interactive.frame_episode import FrameEpisode

        with open_env(env) as environment:
            report = _report_frame(FrameEpisode(checkpoint, environment, trip, settings, seed), size)

    if failure := checkpoint.metadata.health.failure:
        report.lines.append(f"This model failed its check: {failure}")
    if save:
        save_scenes(save, [(scenes, report.caption) for scenes in report.frames], 0.06)
        report.lines.append(f"Saved {save}")
    if as_json:
        print_json(report.record | {"saved": save})
    else:
        print_scenes(report.frames[-1], report.lines, ascii)


def _report_room(episode: "InteractiveEpisode", size: int) -> FieldReport:
    from engine.experiments.diagnose.heatmaps import EpisodeHeatmaps
    from lab_console.draw.episode import REVEAL_FRACTIONS
    from lab_console.draw.heatmap import Heatmap
    from lab_console.draw.room import build_room_scene

    runner = episode.runner
    fields = EpisodeHeatmaps(runner, size)
    cost = fields.get_field("measure")
    arrival_time = fields.get_field("true")
    correlation = fields.compute_rank_correlation()
    missed_count, invented_count = fields.count_reachability_errors()

    titles = (f"{runner.settings.measure}, by {runner.checkpoint.name}", "true arrival time")
    heatmaps = [Heatmap(cost, "distance"), Heatmap(arrival_time, "distance")]
    maxima = [heatmap.get_limits()[1] for heatmap in heatmaps]
    if fields.is_in_room_widths:
        maxima = [max(maxima)] * len(maxima)
    heatmaps = [replace(heatmap, limits=(0, maximum)) for heatmap, maximum in zip(heatmaps, maxima, strict=True)]
    frames = [
        [
            build_room_scene(runner.room, heatmap.mask_above(fraction), goal=episode.spec.goal, title=title)
            for heatmap, title in zip(heatmaps, titles, strict=True)
        ]
        for fraction in REVEAL_FRACTIONS
    ]

    caption = "Rank correlation: " + ("undefined, since a map is flat" if correlation is None else f"{correlation:.3f}")
    privilege = "privileged: it sees the true room" if runner.is_privileged else "label-free"
    lines = [f"{runner.room.name} · {privilege}", caption]
    if missed_count:
        lines.append(f"The measure knows no way from {missed_count} cells that have one.")
    if invented_count:
        lines.append(f"The measure gives a distance for {invented_count} cells that are walled off from the goal.")
    record = episode.describe() | {
        "rank_correlation": correlation,
        "missed_cells": missed_count,
        "invented_cells": invented_count,
        "field": cost.round(4).tolist(),
        "true": arrival_time.round(4).tolist(),
    }
    return FieldReport(frames, caption, lines, record)


def _report_frame(episode: "FrameEpisode", size: int) -> FieldReport:
    from engine.experiments.diagnose.frame_field import compute_frame_field, sample_frame_field
    from engine.tensors import to_array
    from lab_console.draw.episode import REVEAL_FRACTIONS
    from lab_console.draw.frames import build_frame_scene, build_goal_scene

    runner = episode.runner
    snapshot = episode.get_snapshot("none")
    cost = compute_frame_field(runner.agent.controller, size)
    caption = "The arrival time that the model predicts."
    if cost is None:
        cost = sample_frame_field(runner.agent, episode.env, episode.episode_index, episode.seed, size)
        caption = "The cost of the frames that random actions lead to, drawn where they differ from the background."
    scene = build_frame_scene(
        replace(snapshot, heatmap=to_array(cost)), f"{runner.settings.measure}, by {snapshot.model}"
    )
    assert scene.heatmap
    heatmap = replace(scene.heatmap, limits=scene.heatmap.get_limits())
    goal_scene = build_goal_scene(snapshot, "goal")
    frames = [[replace(scene, heatmap=heatmap.mask_above(fraction)), goal_scene] for fraction in REVEAL_FRACTIONS]
    unknown = dict.fromkeys(("rank_correlation", "missed_cells", "invented_cells", "true"))
    record = episode.describe() | unknown | {"field": to_array(cost).round(4).tolist()}
    return FieldReport(frames, caption, [f"{snapshot.env_name} · label-free", caption], record)
