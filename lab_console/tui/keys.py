"""A screen's active keys, derived from its `BINDINGS`, for the key bar, the help and the command palette."""

from dataclasses import dataclass

from textual.keys import key_to_character
from textual.screen import Screen

KEY_LABELS = {"up": "↑", "down": "↓", "left": "←", "right": "→", "escape": "esc"}


@dataclass(frozen=True)
class ActiveKey:
    """A key binding that is enabled at the moment."""

    key: str  # Textual's name for it
    label: str
    group_label: str  # in the key bar, such as ↑↓ for a pair of keys
    description: str  # the word in the key bar
    tooltip: str  # the sentence in the help and the palette
    is_in_key_bar: bool


def get_active_keys(screen: Screen) -> list[ActiveKey]:
    """Return the screen's enabled keys. Keys with the same description share one entry of the key bar."""
    keys: list[ActiveKey] = []
    for node, binding, is_enabled, _ in screen.active_bindings.values():
        is_documented = binding.description and (binding.show or binding.tooltip)
        if node is screen.app or not is_enabled or binding.system or not is_documented:
            continue
        label = _format_key(binding.key)
        is_first_of_group = all(key.description != binding.description for key in keys)
        keys.append(
            ActiveKey(
                key=binding.key,
                label=label,
                group_label=binding.key_display or label,
                description=binding.description,
                tooltip=binding.tooltip or binding.description,
                is_in_key_bar=binding.show and is_first_of_group,
            )
        )
    return keys


def _format_key(key: str) -> str:
    character = key_to_character(key)
    return character if character and character.isprintable() and character != " " else KEY_LABELS.get(key, key)
