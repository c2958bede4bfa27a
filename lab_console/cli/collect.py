"""`lab collect`: record a dataset from an environment."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from lab_console.cli import options
from lab_console.cli.wrapping import print_text

app = Typer()


@app.command("collect", epilog="Example: lab collect --env diverse-maze --out data/mazes")
def collect_dataset(
    env: Annotated[str, Option("--env", help="A preset, a Gymnasium id, file.py:make_env or a TOML file.")],
    output_directory: Annotated[Path, Option("--out", help="A new directory, or a dataset to resume or extend.")],
    episodes: Annotated[int | None, Option("--episodes", help="Episodes in the whole dataset.")] = None,
    steps: Annotated[int | None, Option("--steps", help="The most steps in an episode.")] = None,
    policy: Annotated[str | None, Option("--policy", help="file.py:Name. The default is correlated noise.")] = None,
    action_repeat: Annotated[int | None, Option("--action-repeat", help="Steps for which an action is held.")] = None,
    seed: options.Seed = None,
    workers: Annotated[int | None, Option("--workers", help="Worker processes. The default is one a core.")] = None,
    as_json: options.Json = False,
) -> None:
    """Record episodes from an environment, in parallel and resumably."""
    from contextlib import closing

    from engine.data.collection import CollectSettings, collect_episodes
    from engine.files import expand_user
    from lab_console.cli.output import print_json, show_progress

    settings = CollectSettings.parse(
        {"episodes": episodes, "steps": steps, "policy": policy, "action_repeat": action_repeat, "seed": seed}
    )
    output_directory = expand_user(output_directory)
    with closing(collect_episodes(env, output_directory, settings, workers)) as collection:
        initial = progress = next(collection)
        with show_progress("collecting", initial.episode_count, initial.episodes_done) as update_progress:
            for progress in collection:
                update_progress(completed=progress.episodes_done, note=f"{progress.frames_done:,} frames")
    new_episodes = progress.episodes_done - initial.episodes_done
    byte_count = sum(path.stat().st_size for path in output_directory.iterdir())
    if as_json:
        print_json(
            {
                "path": output_directory,
                "env": env,
                "episodes": progress.episodes_done,
                "new_episodes": new_episodes,
                "frames": progress.frames_done,
                "bytes": byte_count,
            }
        )
    else:
        print_text(
            f"{output_directory}: {progress.episodes_done:,} episodes ({new_episodes:,} new), "
            f"{progress.frames_done:,} frames, {byte_count / 1e6:.1f} MB"
        )
