"""What the screens of the built-in room share: the keys that move its doors."""

from textual.binding import Binding

from lab_console.draw.episode import COST_FUNCTION_DESCRIPTIONS
from lab_console.tui.episode_session import EpisodeConfig
from lab_console.tui.screens.episode_base import EpisodeScreen

DOOR_BINDINGS = [
    Binding("up", "move_door(0.05)", "door", key_display="↑↓", tooltip="Move the door up"),
    Binding("down", "move_door(-0.05)", "door", tooltip="Move the door down"),
    Binding("shift+up", "move_door(0.01)", "nudge", show=False, tooltip="Move the door up a little"),
    Binding("shift+down", "move_door(-0.01)", "nudge", show=False, tooltip="Move the door down a little"),
]
SECOND_DOOR_BINDINGS = [
    Binding("o", "toggle_second_door", "2nd door", tooltip="Open a second door, or close it"),
    Binding("O", "select_other_door", "other door", show=False, tooltip="Take hold of the other door"),
]


class RoomScreen(EpisodeScreen[EpisodeConfig]):
    """An `EpisodeScreen` in the built-in room."""

    COST_FUNCTIONS = COST_FUNCTION_DESCRIPTIONS
    OFFERS_SIMULATOR = True

    def check_config(self, config: EpisodeConfig) -> None:
        config.layout.room.check_point(config.episode.start, "start")
        config.layout.room.check_point(config.episode.goal, "goal")

    def action_move_door(self, offset: float) -> None:
        self.update_config(layout=self.config.layout.move_door(offset))

    def action_toggle_second_door(self) -> None:
        self.update_config(layout=self.config.layout.toggle_second_door())

    def action_select_other_door(self) -> None:
        self.update_config(layout=self.config.layout.select_other_door())
