"""`lab eval`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from engine.errors import InputError
from lab_console.cli import options
from lab_console.cli.selection import build_eval_settings, collect_eval_options, resolve_model
from lab_console.cli.wrapping import print_text

if TYPE_CHECKING:
    from engine.results import EvaluationResult
    from engine.settings import EvalSettings
    from engine.world.room import Room

app = typer.Typer()


@app.command("eval", epilog="Example: lab eval spatial-ts10 --doors 0.1,0.9 --measure code --out a.json")
def evaluate(
    context: typer.Context,
    model: options.Model = None,
    doors: options.EvalDoors = None,
    rooms: options.EvalRooms = None,
    env: options.Env = None,
    trips: options.EpisodeCount = None,
    measure: options.Measure = None,
    planner: options.Planner = None,
    samples: options.Samples = None,
    horizon: options.Horizon = None,
    rounds: options.Rounds = None,
    elites: options.Elites = None,
    temperature: options.Lambda = None,
    grid: options.Grid = None,
    walk: options.Walk = None,
    seed: options.EvalSeed = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Save the result, for lab compare.")] = None,
    workers: options.EnvWorkers = None,
    device: options.Device = "auto",
    ascii: options.Ascii = False,
    as_json: options.Json = False,
) -> None:
    """Make many trips, and count those that reach their goal."""
    from pydantic_core import to_json

    from engine.files import expand_user, write_new
    from lab_console.cli.output import print_json, print_lines
    from lab_console.formatting.results import format_result

    model = resolve_model(model, env)
    settings = build_eval_settings(collect_eval_options(context.params), [model])
    if out:
        out = expand_user(out)
        _check_output_path(out)
    result, error = evaluate_model(model, settings, select_eval_device(device, [model], settings), workers)
    try:
        if result.outcomes and out:
            write_new(out, to_json(result.to_summary()))
    finally:  # a full disk must not cost the result
        if result.outcomes and as_json:
            print_json(result.to_summary())
        elif result.outcomes:
            print_lines(format_result(result), ascii)
    if error:
        raise error


def select_eval_device(device: str, models: Sequence[str], settings: "EvalSettings", room_count: int = 0) -> str:
    """One device for evaluating all of `models`. `room_count` replaces the number of rooms that `settings` names."""
    from engine.results import resolve_rooms
    from engine.workload import estimate_planning_seconds, select_device

    episode_count = settings.trips * max(room_count or len(resolve_rooms(settings)), 1)
    return select_device(device, sum(estimate_planning_seconds(model, settings, episode_count) for model in models))


def evaluate_model(
    model: str, settings: "EvalSettings", device: str, workers: int | None, rooms: Sequence["Room"] | None = None
) -> tuple["EvaluationResult", Exception | None]:
    """The episodes that finished, and the error to end with if Ctrl-C or the environment cut the evaluation short."""
    from engine.devices import find_device
    from engine.envs.oracle import open_model
    from engine.experiments.evaluate.evaluation import Evaluation
    from engine.runs.jobs import treat_signals_as_interrupts
    from lab_console.cli.output import EXIT_INTERRUPTED, show_progress

    checkpoint = open_model(model, find_device(device))
    evaluation = Evaluation(checkpoint, settings, rooms, workers)
    try:
        with (
            treat_signals_as_interrupts(),
            show_progress(checkpoint.name, evaluation.episode_count) as update,
            closing(evaluation.run()) as episodes,
        ):
            for episode in episodes:
                update(completed=len(evaluation.episodes), note=episode.room)
    except KeyboardInterrupt:
        print_text(
            f"lab: stopped after {len(evaluation.episodes):,} of {evaluation.episode_count:,} trips", stderr=True
        )
        return evaluation.build_result(), typer.Exit(EXIT_INTERRUPTED)
    except InputError as error:
        if not settings.env:
            raise
        return evaluation.build_result(), error
    return evaluation.build_result(), None


def _check_output_path(path: Path) -> None:
    from engine.files import check_path_is_new

    if path.suffix.lower() != ".json":
        raise InputError(f"cannot save {path}: the name must end in .json")
    if not path.parent.is_dir():
        raise InputError(f"cannot save {path}: the directory {path.parent} does not exist")
    check_path_is_new(path)
