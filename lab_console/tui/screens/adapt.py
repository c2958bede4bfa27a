"""The Adapt tab in the built-in room."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from engine.card import BUNDLED_PREFIX, SIMULATOR, format_bundled_name
from engine.settings import AdaptSettings
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.room import build_room_scene
from lab_console.draw.scene import Scene
from lab_console.tui.adaptation_session import AdaptationRequest, AdaptationSnapshot
from lab_console.tui.pickers import choose_room
from lab_console.tui.room_editor import RoomEditorState
from lab_console.tui.screens.adapt_base import ADAPTATION_BINDINGS, LEARN_BINDING, AdaptationScreen
from lab_console.tui.screens.room_base import DOOR_BINDINGS

DEFAULT_DOOR = 0.8
SURPRISE_THRESHOLD = 0.6  # in action lengths: a larger prediction error is marked on the map
ERROR_MAP_HEADROOM = 1.3  # the colorbar's maximum, relative to the largest error before the adaptation


class AdaptScreen(AdaptationScreen):
    """The model's error map over the room, with the agent's latest steps."""

    HELP = """The vector model has learned one door by heart, and the door has moved. The map shows where its
    predictions are wrong: at the new door, and at the old one, which is now wall. The dot seeks surprise, marked ×,
    and the model learns from it. The curves say how many crossings it predicts right, in the new room and in the old.
    The dotted floor is the score of always predicting that the wall blocks the dot: only what lies above it is skill.

    Try: press b to run the same walk with replay and without. Without it, the old room is forgotten. Then press d to
    plan with the result. The published form, on w, wanders at random and needs many more steps. The spatial model, on
    m, has little to be surprised by."""
    BINDINGS: ClassVar[list[BindingType]] = [
        LEARN_BINDING,
        *DOOR_BINDINGS,
        *ADAPTATION_BINDINGS,
        Binding("l", "choose_room", "room", tooltip="Choose another room"),
    ]
    TRIAL_NOUN = "crossings"
    START_HINT = "The map shows the model's errors. Space sets it off."

    def __init__(self) -> None:
        model = self.lab.model
        if model.removeprefix(BUNDLED_PREFIX) in ("spatial", SIMULATOR):  # both already predict any door
            model = format_bundled_name("vector")
        room = self.lab.initial_room
        layout = (
            RoomEditorState.from_room(room, self.lab.initial_room_name) if room else RoomEditorState((DEFAULT_DOOR,))
        )
        super().__init__(AdaptationRequest(model, layout, AdaptSettings()))

    @property
    def room_state(self) -> RoomEditorState:
        """The selected room."""
        assert isinstance(self.request.target, RoomEditorState)
        return self.request.target

    def on_mount(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        """Show the map's legend."""
        point = (0.5, 0.5)
        scene = build_room_scene(self.room_state.room, agent_position=point, trajectory=[], surprise_positions=[point])
        self.target_canvas.show_legend(scene.build_legend(self.lab.capabilities))

    def get_baselines(self, snapshot: AdaptationSnapshot) -> dict[str, float]:
        counts = snapshot.scores[0].new
        return {"always blocked": counts.blocked / counts.rate.n} if counts.rate.n else {}

    def build_scene(self, snapshot: AdaptationSnapshot | None) -> Scene:
        if snapshot is None or snapshot.error_map is None:
            return build_room_scene(self.room_state.room)
        progress = snapshot.progress
        steps = zip(progress.trajectory[1:], progress.surprises, strict=True)
        return build_room_scene(
            self.room_state.room,
            Heatmap(snapshot.error_map, "model's error", "magma", (0, ERROR_MAP_HEADROOM * snapshot.initial_max_error)),
            agent_position=progress.trajectory[-1],
            trajectory=progress.trajectory,
            surprise_positions=[position for position, error in steps if error > SURPRISE_THRESHOLD],
        )

    def action_move_door(self, offset: float) -> None:
        self.update_request(target=self.room_state.move_door(offset))

    def action_choose_room(self) -> None:
        choose_room(self, lambda layout: self.update_request(target=layout), self.room_state, DEFAULT_DOOR)
