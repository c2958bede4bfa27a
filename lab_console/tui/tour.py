"""The steps of the guided tour. Each sets up a live screen, and says in two lines of 78 cells what to watch."""

from dataclasses import dataclass
from typing import Any

from engine.card import format_bundled_name
from engine.envs.presets.catalog import PRESETS, has_renderer_library
from engine.files import get_asset_path
from engine.settings import DEFAULT_EVAL_SEED
from engine.strategy import PlanSettings
from engine.world.catalog import find_room
from engine.world.episodes import EpisodeSpec, sample_episode
from engine.world.room import Room, standard_room
from lab_console.tui.messages import DoorLabView, OpenRequested

PLAIN_MODEL = "encoder-plain"
SMOOTH_MODEL = "encoder-ts10"
FINAL_ENV = "diverse-maze"
FINAL_EPISODE_INDEX = 2  # its maze has two ways to the goal
VECTOR_EPISODE = EpisodeSpec((0.2, 0.3), (0.8, 0.5))
SPATIAL_EPISODE = EpisodeSpec((0.2, 0.5), (0.8, 0.55))


@dataclass(frozen=True)
class TourStep:
    """One step: what it says, and what it opens."""

    title: str
    lines: tuple[str, str]
    request: OpenRequested


def build_tour() -> list[TourStep]:
    """Return the steps, in order. tests/tui/test_tour.py runs each set-up, and checks what its lines claim."""
    vector = format_bundled_name("vector")
    plain = format_bundled_name(PLAIN_MODEL)
    other_runs = [_get_study_model(f"{PLAIN_MODEL}-{seed}") for seed in (101, 102)]
    return [
        TourStep(
            "A baseline JEPA",
            (
                "A JEPA predicts its next latent, never pixels. Press space: the two agree.",
                "Press i for the room, raise the door to 0.8, and run: it goes to the old door.",
            ),
            _make_request([vector], standard_room(0.5), VECTOR_EPISODE, "code", has_model_view=True),
        ),
        TourStep(
            "More doors in training",
            (
                "This model trained at doors 0.3, 0.5 and 0.7. Press space: 0.6 works too.",
                "Raise the door to 0.9, beyond those three, and run again: it gets stuck.",
            ),
            _make_request([_get_study_model("vector-all-fixes-100")], standard_room(0.6), VECTOR_EPISODE, "code"),
        ),
        TourStep(
            "Learning from surprise",
            (
                "Press space: the first model explores, learns from its errors, and gets the",
                "new door right. Press b to leave out replay as well: it forgets the old room.",
            ),
            OpenRequested("adapt", vector, room=standard_room(0.8)),
        ),
        TourStep(
            "A latent that is a map",
            (
                "The left model is told where the door is. The right one's latent is a map.",
                "Hold the right arrow. Only the left prediction, ◇, stops short of the dot.",
            ),
            _make_request(
                [_get_study_model("vector-told-door-100"), plain],
                standard_room(0.9),
                EpisodeSpec((0.3, 0.9), (0.85, 0.4)),
                "code",
                "greedy",
                heatmap_name="none",
                mode="drive",
            ),
        ),
        TourStep(
            "Why latent distance fails",
            (
                "The colors are the distance to the goal's latent. On the left it is flat.",
                "Time-similarity, on the right, gives it a slope. Press space: only it arrives.",
            ),
            _make_request([plain, format_bundled_name(SMOOTH_MODEL)], standard_room(0.8), SPATIAL_EPISODE, "code"),
        ),
        TourStep(
            "The oracle test",
            (
                "Both now get the true walking distance. Press space: the left model arrives,",
                "so only its distance was at fault. The vector model mispredicts, and fails.",
            ),
            _make_request([plain, vector], standard_room(0.8), SPATIAL_EPISODE, "walking"),
        ),
        TourStep(
            "Other runs, and no labels",
            (
                "Two more trainings of that model, with a cost from a random walk, not labels.",
                "Press space: both arrive. Press c, choose code, and run: both fail again.",
            ),
            _make_request(other_runs, standard_room(0.8), SPATIAL_EPISODE, "experience"),
        ),
        TourStep(
            "Arrival time as the cost",
            (
                "Press w: a wave spreads from the goal, through the model's own predictions.",
                "Press space: the model that failed in step 5 now solves a room that is new.",
            ),
            _make_request([plain], find_room("zigzag"), None, "wavefront"),
        ),
        _build_final_step(),
    ]


def _build_final_step() -> TourStep:
    slow_motion: dict[str, Any] = {"frames_per_step": 8}  # it leaves time for a click
    if PRESETS[FINAL_ENV].find_missing_modules() or not has_renderer_library():
        return TourStep(
            "An unseen maze",
            (
                "This JEPA's latent is a position, learned in the two rooms alone. Press space.",
                "Right-click a wall, or press e and b on it, to open it: the plan changes.",
            ),
            _make_request([format_bundled_name("keypoint")], find_room("maze:3"), None, "wavefront", **slow_motion),
        )
    model = format_bundled_name("keypoint-diverse-maze")
    return TourStep(
        "An unseen maze, with momentum",
        (
            "This JEPA learned five other mazes, from pixels. Press space: the ball rolls.",
            "Click a cell on its path to close it, or press e: it takes the other way.",
        ),
        OpenRequested("door", model, FINAL_ENV, episode_index=FINAL_EPISODE_INDEX, view=DoorLabView(**slow_motion)),
    )


def _make_request(
    models: list[str], room: Room, episode: EpisodeSpec | None, measure: str, planner: str | None = None, **view: Any
) -> OpenRequested:
    """`episode` defaults to the room's first one."""
    return OpenRequested(
        "door",
        models[0],
        room=room,
        episode=episode or sample_episode(room, DEFAULT_EVAL_SEED, 0),
        settings=PlanSettings(measure=measure, planner=planner),
        seed=DEFAULT_EVAL_SEED,
        second_model=models[1] if len(models) > 1 else None,
        view=DoorLabView(**view),
    )


def _get_study_model(name: str) -> str:
    return str(get_asset_path("results", f"{name}.safetensors"))
