"""`lab adapt`."""

from __future__ import annotations

import shlex
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lab_console.cli import options, selection

if TYPE_CHECKING:
    from engine.experiments.adapt import Adaptation
    from engine.experiments.diagnose.crossings import CrossingCounts

KEYPOINT_STEPS = 500

app = typer.Typer()


@app.command(epilog="Example: lab adapt vector --door 0.8")
def adapt(
    model: options.Model = None,
    door: Annotated[str | None, Option(metavar="D", help="The door's new height, or several as 0.2,0.8.")] = None,
    room: options.RoomName = None,
    env: options.Env = None,
    steps: Annotated[int | None, Option(help="Real steps of the walk. By default 1,000, or 500 for keypoint.")] = None,
    replay: Annotated[bool, Option(help="Keep the old world too. Without, no old data is used.")] = True,
    replay_size: Annotated[
        int | None, Option(metavar="N", help="Old steps in the replay buffer, at most. By default 12,288.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="DATA", help="The training dataset to replay, if it has moved.")
    ] = None,
    wander: Annotated[str, Option(help="curious tests the walls; plain is the published form.")] = "curious",
    ablate: Annotated[
        list[str] | None, Option(metavar="PART", help="Leave out a part of the curious form. May be repeated.")
    ] = None,
    seed: options.Seed = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="The new checkpoint. By default in runs/.")] = None,
    device: options.Device = "auto",
    ascii: options.Ascii = False,
    as_json: options.Json = False,
) -> None:
    """Let a model explore a changed room or environment and learn from its surprise, into a new checkpoint.

    After an interruption the same command resumes.
    """
    from engine.errors import InputError
    from engine.files import check_path_is_new, expand_user
    from engine.settings import AdaptSettings

    values = {"steps": steps, "replay": replay, "replay_size": replay_size, "wander": wander, "ablate": ablate}
    settings = AdaptSettings.parse(values | {"seed": seed})
    if replay_size is not None and not replay:
        raise InputError(f"--replay-size {replay_size} has no effect with --no-replay")
    model = selection.resolve_model(model, env)
    env = selection.select_env(env, model, {"--door": door, "--room": room})
    if env is None and door is None and room is None:
        raise InputError("say what has changed, with --door or --room, or with --env")
    target_room = selection.resolve_room(door, room)
    output_path = out and expand_user(out)
    if output_path:
        check_path_is_new(output_path)

    from engine.devices import find_device
    from engine.envs.gymnasium_env import open_env
    from engine.envs.oracle import open_model
    from engine.experiments.adapt import Adaptation
    from engine.experiments.adapt.job import get_default_output_path
    from engine.workload import UPDATE_SECONDS, select_device

    checkpoint = open_model(model, find_device(select_device(device, settings.steps * UPDATE_SECONDS)))
    if steps is None and checkpoint.metadata.design.model == "keypoint":
        settings = settings.copy_with(steps=KEYPOINT_STEPS)
    with ExitStack() as stack:
        target = target_room if env is None else stack.enter_context(open_env(env, workers=1, split="train"))
        adaptation = Adaptation(checkpoint, target, settings, data)
        output_path = output_path or get_default_output_path(adaptation)
        _run_adaptation(adaptation, output_path)
    if as_json:
        _print_json_report(adaptation, output_path, env)
    else:
        _print_text_report(adaptation, output_path, env, ascii)


def _run_adaptation(adaptation: Adaptation, output_path: Path) -> None:
    from engine.experiments.adapt.job import run_adaptation_job
    from engine.runs.jobs import treat_signals_as_interrupts
    from lab_console.cli.output import show_progress

    try:
        with (
            treat_signals_as_interrupts(),
            closing(run_adaptation_job(adaptation, output_path)) as phases,
            show_progress(adaptation.name, adaptation.settings.steps) as update,
        ):
            for progress in phases:
                score = progress.score
                update(
                    completed=progress.step, note=f"new {score.new.rate.count_text}, old {score.old.rate.count_text}"
                )
    except KeyboardInterrupt:
        print("lab: stopped; the same command goes on from here", file=sys.stderr)
        raise


def _print_json_report(adaptation: Adaptation, output_path: Path, env: str | None) -> None:
    from engine.card import read_metadata
    from engine.experiments.evaluate.provenance import build_provenance
    from lab_console.cli.output import print_json

    scores = [
        {"step": score.step, "new": _format_counts(score.new), "old": _format_counts(score.old)}
        for score in adaptation.scores
    ]
    outcome = {
        "room": adaptation.name,
        "env": env,
        "checkpoint": output_path,
        "replay_transitions": adaptation.replay_transition_count,
        "failure": read_metadata(output_path).health.failure,  # of the adapted model
        "before": scores[0],
        "after": scores[-1],
        "scores": scores,
    }
    print_json(build_provenance(adaptation.original) | adaptation.settings.model_dump() | outcome)


def _format_counts(counts: CrossingCounts) -> dict[str, object]:
    rate = counts.rate
    return {"right": rate.k, "of": rate.n, "share": rate.fraction, "interval": rate.interval} | asdict(counts)


def _print_text_report(adaptation: Adaptation, output_path: Path, env: str | None, ascii: bool) -> None:
    from engine.card import format_model_name, parse_model_name, read_metadata
    from lab_console.cli.output import print_lines
    from lab_console.formatting.tables import format_table

    original = adaptation.original
    settings = adaptation.settings
    before = adaptation.scores[0]
    after = adaptation.scores[-1]
    rows = [(f"new: {adaptation.name}", str(before.new.rate), str(after.new.rate))]
    if before.old.rate.n:
        rows.append((f"old: {adaptation.source.name}", str(before.old.rate), str(after.old.rate)))
    header = ("Sequences predicted right" if env else "Crossings predicted right", "before", "after")
    lines = [f"{original.name} took {settings.steps:,} steps. {adaptation.learner.describe_update()}", ""]
    lines += [*format_table(header, rows, "<<<"), ""]
    if not before.old.rate.n:
        lines.append("The old world has no score, since its dataset is missing or has changed: name it with --data.")
    if failure := read_metadata(output_path).health.failure:
        lines.append(f"The adapted model failed its check: {failure}")
    print_lines(lines, ascii)
    command = ["lab", "tui", format_model_name(output_path, parse_model_name(original.name)[1])]
    if env:
        command += ["--env", env]
    print(f"Saved {output_path}\nTry it: {shlex.join(command)}")
