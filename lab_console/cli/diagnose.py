"""`lab diagnose`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from engine.errors import InputError
from lab_console.cli import options
from lab_console.cli.scenes import print_scenes
from lab_console.cli.selection import resolve_model, resolve_room, select_env
from lab_console.formatting.numbers import parse_numbers

if TYPE_CHECKING:
    from engine.experiments.diagnose.open_loop import OpenLoopReport
    from engine.models.checkpoint import Checkpoint
    from engine.settings import EvalSettings
    from engine.world.room import Room
    from lab_console.draw.chart import Chart

app = typer.Typer()

MAX_FLAT_SEPARATION = 0.35  # a curve that nears its top only beyond this has not flattened within the range measured


@app.command(epilog="Example: lab diagnose vector --door 0.9 --trip 3 --measure walking")
def diagnose(
    model: options.Model = None,
    doors: options.EvalDoors = None,
    env: options.Env = None,
    data: Annotated[Path | None, typer.Option("--data", help="Measure on this dataset, with no environment.")] = None,
    frames_key: Annotated[str | None, typer.Option(help="The array of --data that holds the frames.")] = None,
    actions_key: Annotated[str | None, typer.Option(help="The array of --data that holds the actions.")] = None,
    trip: Annotated[
        int | None, typer.Option(min=0, max=10**9, help="Say instead why this trip of lab eval misses.")
    ] = None,
    room: options.RoomName = None,
    measure: options.Measure = None,
    planner: options.Planner = None,
    grid: options.Grid = None,
    seed: options.EvalSeed = None,
    device: options.Device = "auto",
    ascii: options.Ascii = False,
    as_json: options.Json = False,
) -> None:
    """Look into a model: collapse, linear probe, latent radius, distance curve and crossings; or into one trip.

    --room, --measure, --planner, --grid and --seed describe that trip. With --env or --data there is no ground truth,
    and it gives the prediction error by horizon and checks for collapse.
    """
    from engine.settings import EvalSettings

    episode_options = {"rooms": room, "measure": measure, "planner": planner, "grid": grid}
    settings = EvalSettings.parse({"doors": parse_numbers(doors, "--doors"), "seed": seed} | episode_options)
    model = resolve_model(model, env)
    room_options = {"--doors": doors, "--trip": trip, "--room": room, "--measure": measure, "--planner": planner}
    if data is None and (frames_key or actions_key):
        raise InputError("--frames-key and --actions-key select arrays of a dataset: name it with --data")
    if data is None:
        env = select_env(env, model, room_options)
    elif flags := [flag for flag, value in (room_options | {"--env": env}).items() if value is not None]:
        raise InputError(f"--data measures on the dataset alone, so it cannot be given with {flags[0]}")
    if trip is None and not (env or data) and any(value is not None for value in (*episode_options.values(), seed)):
        raise InputError("--room, --measure, --planner, --grid and --seed describe a trip: name it with --trip")
    if trip is not None and doors and len(settings.doors) > 1:
        raise InputError(f"a trip has one door, not {doors}: give it as --door D")

    from engine.devices import find_device
    from engine.envs.oracle import open_model
    from engine.workload import estimate_planning_seconds, select_device

    device = select_device(device, estimate_planning_seconds(model, settings))  # its probes cost about one episode
    checkpoint = open_model(model, find_device(device))
    if data is not None:
        from engine.data.readers import open_dataset
        from engine.experiments.diagnose.open_loop import diagnose_on_dataset

        dataset = open_dataset(data, frames_key, actions_key)
        report = diagnose_on_dataset(checkpoint, dataset, settings.seed, str(data))
        _show_open_loop(checkpoint, report, str(data), ascii, as_json)
    elif env is not None:
        from engine.experiments.diagnose.open_loop import diagnose_in_env

        _show_open_loop(checkpoint, diagnose_in_env(checkpoint, env, settings.seed), env, ascii, as_json)
    elif trip is None:
        _show_model(checkpoint, settings.doors, ascii, as_json)
    else:
        _show_episode(checkpoint, resolve_room(doors, room), trip, settings, ascii, as_json)


def _show_model(checkpoint: "Checkpoint", doors: Sequence[float], ascii: bool, as_json: bool) -> None:
    from engine.experiments.diagnose.crossings import count_wall_crossings
    from engine.experiments.diagnose.room_report import get_training_room, measure_latent_space
    from engine.world.room import standard_room
    from lab_console.cli.output import print_json, print_lines
    from lab_console.draw.chart import Chart
    from lab_console.formatting.tables import format_table
    from lab_console.formatting.validation import describe_collisions

    metadata = checkpoint.metadata
    validation = metadata.health
    room = get_training_room(metadata)
    space = measure_latent_space(checkpoint, room)
    x_score, y_score = space.probe_scores
    crossings = {door: count_wall_crossings(checkpoint, standard_room(door)).rates for door in doors}
    shifts = {door: metadata.get_distribution_shift(door, standard_room(door).walls) for door in doors}
    if as_json:
        rows = [
            {"door": door, "familiarity": shifts[door]}
            | {part: {"right": rate.k, "heights": rate.n, "interval": rate.interval} for part, rate in rates.items()}
            for door, rates in crossings.items()
        ]
        figures = {
            "spread": space.latent_std,
            "read_back": {"x": x_score, "y": y_score},
            "code_radius": space.latent_radius,
            "picture_radius": space.observation_radius,
            "distance_curve": space.distance_curve,
            "flat_from": space.distance_range,
            "crossings": rows,
        }
        print_json(_build_record(checkpoint) | figures)
        return

    fields = _describe_checks(checkpoint, space.latent_std)
    fields["read-back"] = f"R² {x_score:.4f} for x, and {y_score:.4f} for y"
    if space.latent_radius:
        fields["radius"] = (
            f"{space.latent_radius:.3f} holds 90% of the dot's code ({space.observation_radius:.3f} in the picture)"
        )
    is_flat = space.distance_range < MAX_FLAT_SEPARATION
    fields["distance"] = f"flat from a separation of {space.distance_range:.2f}" if is_flat else "still rising at 0.4"
    if validation.locator_error:
        fields["locator"] = f"off by {validation.locator_error:.2f} of a push"
    if validation.clips_bumping is not None:
        fields["clips"] = describe_collisions(validation.clips_bumping, validation.clips_crossing)
    table = format_table(
        ("door", "", "crossings right", "open heights", "blocked heights"),
        [(f"{door:g}", shifts[door], *map(str, rates.values())) for door, rates in crossings.items()],
        "<<>>>",
    )
    print_lines([f"{checkpoint.name} · {room.name}", *_format_fields(fields), "", *table, ""], ascii)
    curve = space.distance_curve
    _print_chart(
        Chart({"code distance": (list(curve), list(curve.values()))}, "true separation", y_limits=(0, 1)), ascii
    )


def _show_open_loop(
    checkpoint: "Checkpoint", report: "OpenLoopReport", source: str, ascii: bool, as_json: bool
) -> None:
    from lab_console.cli.output import print_json, print_lines
    from lab_console.draw.chart import Chart
    from lab_console.formatting.tables import format_table

    if as_json:
        print_json(_build_record(checkpoint) | {"source": source} | vars(report))
        return
    fields = _describe_checks(checkpoint, report.spread)
    fields["rank"] = f"{report.effective_rank:.1f} of {report.latent_size:,} dimensions hold the latent's variance"
    fields["collapse"] = "COLLAPSED: the latent is nearly the same for every frame" if report.collapsed else "none"
    curves = {
        "model": [row.error for row in report.horizons],
        "no change": [row.no_change_error for row in report.horizons],
        "shuffled actions": [row.shuffled_action_error for row in report.horizons],
    }
    horizons = [row.horizon for row in report.horizons]
    rows = [
        (str(horizon), *(f"{errors[index]:.3g}" for errors in curves.values()))
        for index, horizon in enumerate(horizons)
        if horizon.bit_count() == 1 or horizon == horizons[-1]
    ]
    lines = [f"{checkpoint.name} · {source}", *_format_fields(fields), ""]
    lines.append(f"Open-loop squared error over {report.sequences} sequences, in units of the latent's variance")
    print_lines([*lines, *format_table(("horizon", *curves), rows, ">>>>"), ""], ascii)
    _print_chart(Chart({label: (horizons, errors) for label, errors in curves.items()}, "horizon"), ascii)


def _show_episode(
    checkpoint: "Checkpoint", room: "Room", index: int, settings: "EvalSettings", ascii: bool, as_json: bool
) -> None:
    from engine.experiments.diagnose.failure_analysis import analyze_episode
    from engine.experiments.interactive.room_episode import InteractiveEpisode
    from engine.world.episodes import sample_episode
    from lab_console.cli.output import print_json
    from lab_console.draw.failure_analysis import build_plan_scene, describe_failure

    episode = InteractiveEpisode(checkpoint, room, sample_episode(room, settings.seed, index), settings, settings.seed)
    runner = episode.runner
    *_, analysis = analyze_episode(runner)
    if as_json:
        plans = [
            {"step": plan.step, "to_go": plan.distance_to_goal, "gap": plan.max_deviation, "fault": plan.fault}
            for plan in analysis.plans
        ]
        outcome = {"reached": analysis.cause is None, "steps": len(analysis.trajectory) - 1, "cause": analysis.cause}
        print_json(episode.describe() | outcome | {"searches": plans})
        return
    plan = analysis.plans[analysis.representative_index]
    measure = f"{runner.settings.measure} (privileged)" if runner.is_privileged else runner.settings.measure
    lines = [
        f"{checkpoint.name} · {room.name} · trip {index} · {measure} · {runner.settings.planner}",
        describe_failure(analysis),
        f"The plan at step {plan.step} is drawn. Imagined and real part by {plan.max_deviation:.2f} at most.",
    ]
    print_scenes([build_plan_scene(analysis, plan)], lines, ascii)


def _build_record(checkpoint: "Checkpoint") -> dict[str, Any]:
    from engine.experiments.evaluate.provenance import build_provenance

    return build_provenance(checkpoint) | {"health": checkpoint.metadata.health}


def _describe_checks(checkpoint: "Checkpoint", latent_std: float) -> dict[str, str]:
    failure = checkpoint.metadata.health.failure
    return {
        "check": f"FAILED: {failure}" if failure else "passed",
        "spread": f"{latent_std:.2f} (training aims at 1, and 0 is collapse)",
    }


def _format_fields(fields: dict[str, str]) -> list[str]:
    return [f"{label:<11}{value}" for label, value in fields.items()]


def _print_chart(chart: "Chart", ascii: bool) -> None:
    from lab_console.cli.output import get_console
    from lab_console.draw.capabilities import TerminalCapabilities

    console = get_console()
    console.print(chart.draw(min(console.width, 72), 11, TerminalCapabilities.from_console(console, ascii)))
