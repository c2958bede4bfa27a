"""The navigation benchmarks of the keypoint model: what each trains on and measures, and its targets.

Published figures are their authors', under protocols that differ from ours as each note says.
"""

from collections.abc import Callable
from dataclasses import replace

from engine.studies.benchmark import BASELINE_EPISODE_COUNT, Benchmark, BenchmarkCase, make_benchmark
from engine.studies.criteria import Control, require_at_most
from engine.studies.quantities import EnvSuccessRate, PathRatio, Quantity, SuccessRate
from engine.studies.study import Curves
from engine.studies.tasks import EnvAdaptedModel, EnvModel, StudyEnv, StudySize, TrainedModel
from engine.world.room import NINE_DOORS

FRAME_COUNT = 10_000
SMALL_FRAME_COUNTS = (500, 1000, 2000, 4000)
FIRST_MAZE_SEED = 2000  # no model or default was tuned on these, and no other study uses them
ADAPTATION_STEPS = 500
ONE_LAYOUT = StudyEnv("diverse-maze", "one-maze", (("train_layouts", 1),))
ONE_LAYOUT_TEXT = "one 6×6 layout"
TWOROOM_HARD = StudyEnv("swm-tworoom-hard")
TWOROOM_TEXT = "15 other doors"
BASELINE_NOTE = f"The floor and the control run the first {BASELINE_EPISODE_COUNT} episodes."
MAZE_NOTE = (
    "The papers use D4RL's maze2d, of which PointMaze is the maintained port. The layouts come from our generator, "
    "episodes start at rest, and the agent gets frames only."
)


def _list_models(env: StudyEnv, size: StudySize, frame_count: int = FRAME_COUNT) -> list[EnvModel]:
    recipe = f"keypoint-{env.label}-{frame_count}"
    return [EnvModel(recipe, seed, env=env, frame_count=frame_count) for seed in size.training_seeds]


def _make_case(
    models: list[EnvModel],
    layouts: str,
    env_name: str,
    episode_count: int,
    target: float,
    published: str | None = None,
) -> BenchmarkCase:
    rates = [EnvSuccessRate(model, StudyEnv(env_name), episode_count) for model in models]
    return BenchmarkCase(env_name, f"{layouts}, {models[0].frame_count:,} frames", rates, target, published)


def _declare_rooms(size: StudySize) -> Benchmark:
    models = [TrainedModel("keypoint", seed) for seed in size.training_seeds]
    doors = [SuccessRate(model, NINE_DOORS, "wavefront", "greedy") for model in models]
    maze_range = f"maze:{FIRST_MAZE_SEED}-{FIRST_MAZE_SEED + size.scale_count(100) - 1}"
    mazes = [replace(rate, locations=(maze_range,), episode_count=4) for rate in doors]
    ratios = [PathRatio(rate) for rate in doors]
    return make_benchmark(
        "Does a keypoint model of one door solve other doors and fresh mazes?",
        [
            BenchmarkCase("nine doors", "door 0.5", doors, 215 / 216, "193 of 216"),
            BenchmarkCase("fresh mazes", "door 0.5", mazes, 0.995),
        ],
        size,
        "The published count is the best of the Two Rooms write-ups with no labels. The mazes have no published "
        "figure. The floor and the control run the same episodes as the models.",
        other_rows=ratios,
        other_criteria=[
            require_at_most(
                "nine doors: a path ratio of at most 1.08",
                1.08,
                *ratios,
                control=Control("random pushes", [PathRatio(doors[0].random_baseline)]),
            )
        ],
    )


def _declare_diverse_maze(size: StudySize) -> Benchmark:
    return make_benchmark(
        "Does a model of one maze solve unseen mazes, with momentum?",
        [_make_case(_list_models(ONE_LAYOUT, size), ONE_LAYOUT_TEXT, "diverse-maze", 100, 79 / 80)],
        size,
        f"PLDM trains on 5 layouts and 1,000,000 steps, and is given the velocity; we found no published rate. "
        f"{MAZE_NOTE} {BASELINE_NOTE}",
    )


def _declare_large_maze(size: StudySize) -> Benchmark:
    models = _list_models(ONE_LAYOUT, size)
    cases = [
        _make_case(models, ONE_LAYOUT_TEXT, f"diverse-maze-large:{band}", 34, 0.97, "83%")
        for band in ("5-8", "9-12", "13-16")
    ]
    baseline_count = 12  # a failure takes 500 steps
    return make_benchmark(
        "Does a model of one small maze solve large unseen mazes?",
        [replace(case, baseline_episode_count=baseline_count) for case in cases],
        size,
        "The published figure is HWM's, from 25 layouts; its band was not confirmed. Flat PLDM reaches 44%. "
        f"{MAZE_NOTE} The floor and the control run the first {baseline_count} episodes of each band.",
    )


def _declare_pointmaze(size: StudySize) -> Benchmark:
    models = _list_models(ONE_LAYOUT, size)
    return make_benchmark(
        "Does the same model solve Gymnasium-Robotics' three mazes, unseen?",
        [
            _make_case(models, ONE_LAYOUT_TEXT, f"pointmaze-{maze}", 50, 0.98, published)
            for maze, published in (("umaze", "100%"), ("medium", "99%"), ("large", None))
        ],
        size,
        "The published figures are those of temporal straightening, with near goals; DINO-WM reaches 98% and 77%. "
        f"Our model trains on none of these mazes, and its goal is any other cell. {BASELINE_NOTE}",
    )


def _declare_ogbench(size: StudySize) -> Benchmark:
    models = _list_models(StudyEnv("ogbench-pointmaze-medium"), size)
    return make_benchmark(
        "Does a model of OGBench's medium maze solve all three, from pixels?",
        [
            _make_case(models, "the medium maze", f"ogbench-pointmaze-{maze}", 50, target, "96–98%")
            for maze, target in (("medium", 0.98), ("large", 0.98), ("giant", 0.95))
        ],
        size,
        "The published range is ALPS's, second-hand, from true coordinates with a decision at each of 1,000 steps. "
        "Ours gets frames from above and holds each action for 5 steps. The medium maze is its training layout; the "
        f"other two are unseen. {BASELINE_NOTE}",
    )


def _declare_tworoom(size: StudySize) -> Benchmark:
    models = _list_models(TWOROOM_HARD, size)
    return make_benchmark(
        "Does it solve stable-worldmodel's TwoRoom, at unseen doors?",
        [
            _make_case(models, TWOROOM_TEXT, "swm-tworoom", 100, 0.99, "100%"),
            _make_case(models, TWOROOM_TEXT, "swm-tworoom-hard", 100, 0.97, "58%"),
        ],
        size,
        "The published figures are DINO-WM's (PLDM reaches 97% and LeWM 87%), and LeWM's under CLEAR-LeWM's strict "
        "protocol, which our hard one resembles. Expert episodes are generated and not read from the dataset, and a "
        f"start that is already a success is redrawn. {BASELINE_NOTE}",
    )


def _make_recolored_env(name: str, color_seed: int) -> StudyEnv:
    colors = (("agent_color", "random"), ("floor_color", "random"), ("wall_color", "random"))
    return StudyEnv(name, f"{name}-colors{color_seed}", (*colors, ("color_seed", color_seed)))


def _declare_colors(size: StudySize) -> Benchmark:
    models = [
        EnvAdaptedModel(model, _make_recolored_env(TWOROOM_HARD.name, model.seed), ADAPTATION_STEPS)
        for model in _list_models(TWOROOM_HARD, size)
    ]
    first = models[0]
    unadapted_rates = {
        name: EnvSuccessRate(first.model, _make_recolored_env(name, first.model.seed), BASELINE_EPISODE_COUNT)
        for name in ("swm-tworoom", TWOROOM_HARD.name)
    }
    cases = [
        BenchmarkCase(
            f"{name}, recolored",
            f"{TWOROOM_TEXT}, {FRAME_COUNT:,} frames; then {ADAPTATION_STEPS} steps",
            [EnvSuccessRate(model, _make_recolored_env(name, model.model.seed), 50) for model in models],
            0.95,
            target_control=Control("before adapting", [unadapted_rate]),
        )
        for name, unadapted_rate in unadapted_rates.items()
    ]
    return make_benchmark(
        f"Do {ADAPTATION_STEPS} real steps adapt it to random agent, floor and wall colors?",
        cases,
        size,
        "Each run has its own colors, and adapts once, in the hard preset's training split. The first run is also "
        f"measured before adapting, and in the original colors afterward. Nothing is published. {BASELINE_NOTE}",
        other_rows=[*unadapted_rates.values(), EnvSuccessRate(first, TWOROOM_HARD, BASELINE_EPISODE_COUNT)],
    )


def _declare_nuisances(size: StudySize) -> Benchmark:
    return make_benchmark(
        "Does it learn through JPEG, noise and a goal marker, or a second moving object?",
        [
            _make_case(_list_models(StudyEnv(name), size), "5 other doors", name, 100, target)
            for name, target in (("point-jpeg", 0.97), ("point-distractor", 0.9))
        ],
        size,
        f"These two environments are ours, so nothing is published. {BASELINE_NOTE}",
    )


def _declare_frames(size: StudySize) -> Benchmark:
    (largest,) = _declare_diverse_maze(size).cases
    rates = {
        frame_count: [
            EnvSuccessRate(model, StudyEnv("diverse-maze"), 50) for model in _list_models(ONE_LAYOUT, size, frame_count)
        ]
        for frame_count in SMALL_FRAME_COUNTS
    }
    curve_rates = {**rates, FRAME_COUNT: largest.rates}
    lines: dict[str, dict[float, Quantity]] = {
        f"run {seed}": {frame_count: runs[index] for frame_count, runs in curve_rates.items()}
        for index, seed in enumerate(size.training_seeds)
    }
    return make_benchmark(
        "How few frames of one maze are enough for unseen mazes?",
        [largest],
        size,
        "A smaller dataset is a prefix of its run's larger ones, and the counts include the validation frames. The "
        f"target, the floor and the control are those of diverse-maze. {BASELINE_NOTE}",
        other_rows=[rate for runs in reversed(rates.values()) for rate in runs],
        curves=Curves("training frames", "goals reached", lines),
    )


BENCHMARKS: dict[str, Callable[[StudySize], Benchmark]] = {
    "keypoint-rooms": _declare_rooms,
    "diverse-maze": _declare_diverse_maze,
    "diverse-maze-large": _declare_large_maze,
    "pointmaze": _declare_pointmaze,
    "ogbench": _declare_ogbench,
    "swm-tworoom": _declare_tworoom,
    "swm-colors": _declare_colors,
    "nuisances": _declare_nuisances,
    "training-frames": _declare_frames,
}
