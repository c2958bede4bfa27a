"""`lab compare`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from engine.errors import InputError
from lab_console.cli import options
from lab_console.cli.evaluate import evaluate_model, select_eval_device
from lab_console.cli.selection import build_eval_settings, collect_eval_options, resolve_model

if TYPE_CHECKING:
    from engine.comparison import Comparison
    from engine.results import EvaluationResult
    from engine.settings import EvalSettings
    from engine.world.room import Room

app = typer.Typer()

ModelOrResult = Annotated[str, typer.Argument(help="A MODEL, or a .json file that lab eval saved.")]


@app.command(epilog="Example: lab compare spatial-plain spatial-ts10 --doors 0.5 --measure code")
def compare(
    context: typer.Context,
    a: ModelOrResult,
    b: ModelOrResult,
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
    workers: options.EnvWorkers = None,
    device: options.Device = "auto",
    ascii: options.Ascii = False,
    as_json: options.Json = False,
) -> None:
    """Compare two models or saved results, paired on the same trips.

    Against a saved result, a model makes that result's trips.
    """
    from engine.comparison import compare_results
    from engine.files import expand_user
    from engine.results import read_result
    from lab_console.cli.output import print_json, print_lines
    from lab_console.formatting.results import format_comparison

    given = collect_eval_options(context.params)
    results = {name: read_result(expand_user(name)) for name in (a, b) if name.lower().endswith(".json")}
    models = [resolve_model(name) for name in dict.fromkeys((a, b)) if name not in results]
    if given and not models:
        raise InputError("both are saved results, so no option can change their trips or their planning")
    if models:
        stored_rooms = None
        if results:
            settings, stored_rooms = _repeat_episodes(next(iter(results.items())), given, models)
        else:
            settings = build_eval_settings(given, models)
        device = select_eval_device(device, models, settings, len(stored_rooms or ()))
        for model in models:
            results[model], error = evaluate_model(model, settings, device, workers, stored_rooms)
            if error:
                raise error
    comparison = compare_results(results[a], results[b])
    if as_json:
        print_json(_build_record(comparison, results[a], results[b]))
    else:
        print_lines(format_comparison(comparison, results[a], results[b]), ascii)


def _repeat_episodes(
    saved: tuple[str, "EvaluationResult"], given: dict[str, Any], models: list[str]
) -> tuple["EvalSettings", tuple["Room", ...] | None]:
    """The settings that repeat a saved result's episodes, and its stored rooms unless the options name others."""
    from engine.envs.spec import is_preset_name
    from engine.settings import EvalSettings

    path, result = saved
    given = result.settings.model_dump(include={"trips", "seed"}) | given
    if given.keys() & {"doors", "rooms", "env"}:
        return build_eval_settings(given, models), None
    env = result.settings.env
    if env is None:  # the stored walls are used, since a room file may have changed or gone
        settings = EvalSettings.parse(result.settings.model_dump(include={"doors", "rooms"}) | given)
        settings.resolve_defaults()
        return settings, result.rooms
    if not is_preset_name(env):
        raise InputError(f"{path} was made in '{env}', which can run code: if you trust that, name it with --env")
    return build_eval_settings(given | {"env": env}, models), None


def _build_record(comparison: "Comparison", first: "EvaluationResult", second: "EvaluationResult") -> dict[str, Any]:
    sides = zip("ab", (first, second), comparison.rates, comparison.unpaired_counts, strict=True)
    record: dict[str, Any] = {
        label: result.model_dump(exclude={"rooms", "outcomes"})
        | {"reached": rate.k, "trips": rate.n, "interval": rate.interval, "left_out": unpaired_count}
        for label, result, rate, unpaired_count in sides
    }
    by_room = [
        {"room": layout.name, "familiarity": [result.get_distribution_shift(layout) for result in (first, second)]}
        | vars(counts)
        for layout, counts in comparison.rooms
    ]
    return record | {
        "test": comparison.test_name,
        "p": comparison.p,
        "significant": comparison.is_significant,
        "paired": comparison.paired,
        "differences": comparison.differences,
        "by_room": by_room,
    }
