"""The manual's examples run, its other commands parse, and its links lead somewhere."""

import re
import shlex
import shutil
from itertools import takewhile
from pathlib import Path

import pytest
from typer.main import get_command

from lab_console.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LINK_PATTERN = r"\]\((?!http)([^)#]*)#?([^)]*)\)"


def read_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def parse_commands(block, prompt):
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line.removeprefix(prompt), comments=True) for line in lines if line.startswith(prompt)]


def list_unrun_commands(page):
    return [words for _, block in read_blocks(page) for words in parse_commands(block, "lab ")]


def find_leaf_commands(command, path=()):
    subcommands = getattr(command, "commands", None)
    if not subcommands:
        return {path: command}
    return {
        leaf_path: leaf
        for name, subcommand in subcommands.items()
        for leaf_path, leaf in find_leaf_commands(subcommand, (*path, name)).items()
    }


def parametrize_pages(has_content):
    """Only the pages that have something for the test to check."""
    return pytest.mark.parametrize("page", [page for page in PAGES if has_content(page)], ids=lambda page: page.name)


@parametrize_pages(lambda page: {"python", "console"} & {language for language, _ in read_blocks(page)})
def test_examples_run(page, lab):
    shutil.copytree(ROOT / "examples", "examples")
    namespace = {"__name__": "__main__"}
    for language, block in read_blocks(page):
        if language == "python":
            exec(compile(block, str(page), "exec"), namespace)
        elif file_name := re.match(r"# (\S+\.toml)\n", block):
            Path(file_name[1]).write_text(block)
        elif language == "console":
            for program, *arguments in parse_commands(block, "$ "):
                assert program == "lab"
                assert lab.text(*arguments).strip()


@parametrize_pages(list_unrun_commands)
def test_slow_commands_name_existing_options(page):
    root_command = get_command(app)
    for words in list_unrun_commands(page):
        command = root_command
        for word in takewhile(lambda word: not word.startswith("-"), words[:2]):
            command = command.get_command(None, word) if hasattr(command, "commands") else command
        options = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= options, words


@parametrize_pages(lambda page: re.search(LINK_PATTERN, page.read_text()))
def test_links_resolve(page):
    for target, anchor in re.findall(LINK_PATTERN, page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("path", find_leaf_commands(get_command(app)), ids=" ".join)
def test_command_is_documented_and_offers_json(path, lab):
    assert f"`lab {path[0]}" in (ROOT / "docs/commands.md").read_text()
    text = lab.text(*path, "--help")
    assert f"Example: lab {path[0]}" in text
    assert "--json" in text or path == ("tui",)


@pytest.mark.slow
def test_research_page_leads_to_a_table(lab, capsys):
    shutil.copytree(ROOT / "examples", "examples")
    for language, block in read_blocks(ROOT / "docs/research.md"):
        if language == "toml":
            Path("paper.toml").write_text(block)
        elif language == "py":
            exec(block, {})
        for arguments in parse_commands(block, "lab "):
            lab.text(*arguments)
    success_counts = dict(re.findall(r"^(\w+ & \w+) & (\d+)/150", capsys.readouterr().out, re.M))
    assert int(success_counts["wavefront & greedy"]) >= 140 > int(success_counts["code & greedy"])
    assert int(success_counts["code & random"]) < 30
