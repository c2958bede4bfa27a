"""The exception for invalid user input."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid input. The message is one line that names the cause; the CLI prints it and exits with status 2."""


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Build the error for a `name` that is not in `known`. It suggests the closest match, or lists all of `known`."""
    known_names = list(known)
    matches = get_close_matches(name, known_names, n=1)
    hint = f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(known_names)}"
    return InputError(f"unknown {kind} '{name}': {hint}")
