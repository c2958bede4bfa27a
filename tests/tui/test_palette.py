from textual.app import SystemCommand

from lab_console.tui.widgets.palette import find_commands


def test_exact_value_ranks_first():
    texts = {
        "Choose MPPI or CEM": "",
        "Move": "a placement",
        "Planner: cem-reduced": "",
        "Planner: cem": "",
        "Quit": "",
    }
    commands = [SystemCommand(title, help, print, ": " not in title) for title, help in texts.items()]

    def search(query):
        return [command.title for command in find_commands(commands, query)]

    assert search("CEM") == ["Planner: cem", "Choose MPPI or CEM", "Planner: cem-reduced", "Move"]
    assert search("red plan") == ["Planner: cem-reduced"]
    assert search("[(") == []
    assert search(" ") == ["Choose MPPI or CEM", "Move", "Quit"]
