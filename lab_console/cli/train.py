"""`lab train`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from lab_console.cli.options import Device, Doors, Json, Seed
from lab_console.formatting.numbers import parse_numbers

SOURCE_KEYS = ("doors", "room", "data", "env")

app = typer.Typer()


@app.command(epilog="Example: lab train spatial --ts-weight 10")
def train(
    context: typer.Context,
    model: Annotated[str | None, Argument(help="spatial (the default), vector, keypoint or file.py:Name.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings. Options override it.")] = None,
    out: Annotated[Path | None, Option(help="The run directory. By default the next free runs/MODEL-N.")] = None,
    detach: Annotated[bool, Option("--detach", help="Train in a process that outlives this login.")] = False,
    doors: Doors = None,
    room: Annotated[str | None, Option(help="Train in a room file, a bundled room or maze:SEED.")] = None,
    data: Annotated[str | None, Option(metavar="PATH", help="Train on a dataset. See lab data.")] = None,
    frames_key: Annotated[str | None, Option(help="The dataset's key for frames, if it is ambiguous.")] = None,
    actions_key: Annotated[str | None, Option(help="The dataset's key for actions, if it is ambiguous.")] = None,
    ignore_checks: Annotated[
        list[str] | None, Option("--ignore-check", metavar="NAME", help="Train although this data check fails.")
    ] = None,
    env: Annotated[str | None, Option(help="Collect from an environment, and train on that. See lab envs.")] = None,
    episodes: Annotated[int | None, Option(help="Episodes to collect with --env.")] = None,
    episode_steps: Annotated[int | None, Option(help="Steps in each collected episode.")] = None,
    image_size: Annotated[int | None, Option(help="The side of the model's input, in pixels.")] = None,
    history: Annotated[int | None, Option(help="Frames in an observation. Momentum needs 2 or more.")] = None,
    action_repeat: Annotated[int | None, Option(help="Environment steps for each of the model's steps.")] = None,
    steps: Annotated[int | None, Option(help="Updates of the weights.")] = None,
    seed: Seed = None,
    width: Annotated[int | None, Option(help="The width of the predictor's hidden layers.")] = None,
    clips: Annotated[int | None, Option(help="The batch size, in clips.")] = None,
    horizon: Annotated[int | None, Option(help="Actions in a clip.")] = None,
    rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    turn: Annotated[bool | None, Option(help="Augment with rotated and mirrored frames.")] = None,
    tilt: Annotated[bool | None, Option(help="With --turn, also tilt half of the frames by up to 12°.")] = None,
    door_starts: Annotated[bool | None, Option(help="Start 40% of the clips near a door.")] = None,
    jitter: Annotated[float | None, Option(help="Noise on each clip's first latent.")] = None,
    door_input: Annotated[bool | None, Option(help="Tell the vector model the door's height.")] = None,
    blur: Annotated[float | None, Option(help="Fix the spatial model's diffusion at this conductance.")] = None,
    border_weights: Annotated[bool | None, Option(help="Weight the outer cells before that diffusion.")] = None,
    ts_weight: Annotated[
        float | None,
        Option(help="Weight of time-similarity (temporal smoothness).", show_default="spatial 1, others 0"),
    ] = None,
    ts_target: Annotated[
        str | None,
        Option(
            metavar="smoothing|encoder",
            help="What time-similarity trains: a smoothing of the latent (ours), or the latent itself (as published).",
            show_default="smoothing",
        ),
    ] = None,
    spread: Annotated[float | None, Option(help="Weight of VICReg's variance loss over the batch.")] = None,
    clip_spread: Annotated[float | None, Option(help="Weight of the variance loss within each clip.")] = None,
    covariance: Annotated[float | None, Option(help="Weight of VICReg's covariance loss.")] = None,
    sigreg: Annotated[float | None, Option(help="Weight of SIGReg, which makes the latents Gaussian.")] = None,
    centring: Annotated[float | None, Option(help="Weight of keeping static content out of the latent.")] = None,
    inverse: Annotated[float | None, Option(help="Weight of the inverse dynamics loss.")] = None,
    losses: Annotated[list[str] | None, Option("--loss", metavar="FILE.py:NAME", help="Add a loss of yours.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Train a world model into a run directory, and validate it on held-out data."""
    from engine.errors import InputError
    from engine.files import expand_user, read_toml
    from engine.runs.directory import check_directory_is_empty, create_run
    from engine.runs.preflight import check_files, resolve_paths
    from engine.settings import TrainSettings
    from engine.workload import estimate_training_seconds, select_device
    from lab_console.cli.jobs import check_device, train_detached, train_in_foreground

    options = {key: value for key, value in context.params.items() if key in TrainSettings.model_fields}
    options["doors"] = parse_numbers(doors, "--doors")
    options = {key: value for key, value in options.items() if value not in (None, (), [])}
    config_values = resolve_paths(read_toml(config), config.parent) if config else {}
    sources = [key for key in SOURCE_KEYS if key in options]
    if len(sources) > 1:
        raise InputError(f"--{sources[0]} cannot be given with --{sources[1]}: each is a source of training data")
    if sources:  # an option overrides the file's source, whichever kind that is
        config_values = {key: value for key, value in config_values.items() if key not in SOURCE_KEYS}
    origin = f"{config} with the options" if config and options.keys() - {"model"} else config or ""
    settings = TrainSettings.parse(config_values | resolve_paths(options, Path()), origin)
    if out:
        out = expand_user(out)
        check_directory_is_empty(out)
    check_files(settings)
    check_device(device)
    device = select_device(device, estimate_training_seconds(settings))

    trainer = None
    if settings.env:
        from engine.experiments.train.preflight import check_environment

        check_environment(settings)
    elif not detach:
        from engine.devices import find_device
        from engine.experiments.train.factory import make_trainer

        trainer = make_trainer(settings, find_device(device))  # first, so that a refusal leaves no directory behind
    if detach:
        train_detached(*create_run(settings, device, out), device, as_json)
    else:
        train_in_foreground(*create_run(settings, device, out), device, as_json, trainer)
