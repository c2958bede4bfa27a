"""Messages by which a screen asks the app to open something on another tab."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from textual.message import Message

if TYPE_CHECKING:
    from engine.strategy import PlanSettings
    from engine.world.episodes import EpisodeSpec
    from engine.world.room import Room


@dataclass(frozen=True)
class DoorLabView:
    """What the first tab shows of an episode."""

    heatmap_name: str = "measure"
    has_model_view: bool = False
    mode: str | None = None  # "drive" or "edit"
    frames_per_step: int = 3


@dataclass
class OpenRequested(Message):
    """Open `model` on `tab`, in the outside environment `env` or else in the built-in room.

    The other fields are for the first tab. Those that are None keep their value in the Door lab, apart from `settings`
    and `second_model`.
    """

    tab: str
    model: str
    env: str | None = None
    room: Room | None = None
    episode: EpisodeSpec | None = None
    settings: PlanSettings | None = None
    seed: int | None = None
    second_model: str | None = None
    episode_index: int = 0  # in `env`
    view: DoorLabView | None = None
