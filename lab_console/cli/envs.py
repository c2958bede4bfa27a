"""`lab envs`: list the environment presets."""

from typer import Typer

from lab_console.cli import options

app = Typer()


@app.command("envs", epilog="Example: lab envs --json")
def list_envs(as_json: options.Json = False) -> None:
    """List the presets of --env, and what each needs installed."""
    from engine.envs.presets.catalog import PRESETS, RENDERER_INSTALL_COMMAND, has_renderer_library
    from lab_console.cli.output import print_json, print_lines
    from lab_console.formatting.tables import format_table

    has_renderer = has_renderer_library()
    entries = []
    rows = []
    names_by_command: dict[str, list[str]] = {}
    for name, preset in PRESETS.items():
        missing = preset.find_missing_modules()
        commands = [preset.install_command] if missing else []
        if preset.needs_renderer and not has_renderer:
            missing.append("EGL or OSMesa")
            commands.append(RENDERER_INSTALL_COMMAND)
        for command in commands:
            names_by_command.setdefault(command, []).append(name)
        rows.append([name, preset.modules[0], "no" if missing else "yes", str(preset.max_steps), preset.description])
        entries.append(
            {
                "name": name,
                "description": preset.description,
                "max_steps": preset.max_steps,
                "action_repeat": preset.action_repeat,
                "requires": preset.modules,
                "needs_renderer": preset.needs_renderer,
                "install": preset.install_command,
                "missing": missing,
                "ready": not missing,
            }
        )
    if as_json:
        print_json(entries)
        return
    lines = format_table(["preset", "needs", "ready", "steps", "task"], rows, "<<<><")
    for command, names in names_by_command.items():
        lines += ["", f"For {', '.join(names)}:", f"  {command}"]
    print_lines([*lines, "", "--env also takes a Gymnasium id, file.py:make_env or a TOML file."], False)
