"""Measurements of one model for the studies. Each returns its figures under the names that a report shows."""

from dataclasses import asdict
from typing import Any

import torch

from engine.experiments.adapt import Adaptation
from engine.experiments.diagnose.crossings import count_wall_crossings
from engine.experiments.diagnose.metrics import compute_wall_parallel_distances, find_flat_separation
from engine.experiments.diagnose.room_report import measure_latent_space
from engine.experiments.evaluate.evaluation import run_evaluation
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import rollout_latents
from engine.settings import AdaptSettings, EvalSettings
from engine.statistics import Rate
from engine.strategy import PlanSettings
from engine.world.episodes import sample_episode
from engine.world.room import standard_room
from engine.world.rules import has_crossed_wall
from engine.world.simulator import roll


def measure_crossings(checkpoint: Checkpoint, door: float) -> dict[str, int]:
    """The counts of `count_wall_crossings`."""
    return asdict(count_wall_crossings(checkpoint, standard_room(door)))


def measure_latents(checkpoint: Checkpoint, door: float) -> dict[str, float | None]:
    """The linear probe, the radii and the distance curve."""
    space = measure_latent_space(checkpoint, standard_room(door))
    return {
        "read-back R² of x": space.probe_scores[0],
        "read-back R² of y": space.probe_scores[1],
        "code radius": space.latent_radius,
        "radius in the picture": space.observation_radius,
        "range of the distance": space.distance_range,
    } | {f"distance at {separation}": round(fraction, 4) for separation, fraction in space.distance_curve.items()}


def measure_range(checkpoint: Checkpoint, door: float) -> dict[str, float]:
    """The separation, up to 0.8, at which the slope of the latent distance has fallen to a quarter."""
    separations = [index / 40 for index in range(1, 33)]
    distances = compute_wall_parallel_distances(checkpoint, standard_room(door), separations)
    return {"range of the slope": find_flat_separation(separations, distances)}


@torch.no_grad()
def measure_cem_iterations(checkpoint: Checkpoint, door: float, trips: int, seed: int) -> dict[str, int]:
    """Counts over the first plan of each of `trips` episodes, by the full CEM and the latent distance."""
    room = standard_room(door)
    settings = PlanSettings(measure="code", planner="cem")
    runner = RoomRunner(checkpoint, room, [sample_episode(room, seed, index) for index in range(trips)], settings, seed)
    view = runner.agent.controller.view
    starts = runner.env.positions[:, None]
    counts = {"trips": trips, "routes": trips * settings.get_planner_settings().samples}
    for iteration in runner.run_planner():
        final_latents = [
            rollout_latents(checkpoint.model, view.select(slice(index, index + 1)), actions[None])[0, :, -1].clone()
            for index, actions in enumerate(iteration.pushes)
        ]
        predicted = has_crossed_wall(starts[..., 0], runner.decoder.decode(torch.stack(final_latents)))
        actual = has_crossed_wall(starts[..., :1], roll(room, starts, iteration.pushes)).any(-1)
        counts[f"round {iteration.iteration}: routes ending in the goal room"] = int(predicted.sum())
        for label, crosses in {"imagined": predicted, "really": actual}.items():  # each [episodes, samples]
            all_elites_cross = (crosses | (iteration.weights == 0)).all(1)
            counts[f"round {iteration.iteration}: all kept routes pass, {label}"] = int(all_elites_cross.sum())
    return counts


def measure_adaptation(
    checkpoint: Checkpoint, door: float, trips: int, seed: int, settings: dict[str, Any]
) -> dict[str, int]:
    """The crossings along one adaptation to `door`, and the goals that its result reaches in `trips` episodes."""
    adaptation = Adaptation(checkpoint, standard_room(door), AdaptSettings.parse(settings))
    for _ in adaptation.run():
        pass
    values = {"doors": door, "trips": trips, "seed": seed, "measure": "wavefront", "planner": "greedy"}
    outcomes = run_evaluation(adaptation.checkpoint(), EvalSettings.parse(values)).outcomes
    final = adaptation.scores[-1]
    rates = {
        "new": final.new.rate,
        "open": final.new.rates["open"],
        "old": final.old.rate,
        "goals": Rate.of(outcome.reached for outcome in outcomes),
    }
    counts = {"replayed steps": adaptation.replay_transition_count}
    for name, rate in rates.items():
        counts |= {name: rate.k, f"{name} total": rate.n}
    for score in adaptation.scores:
        counts |= {f"new at {score.step}": score.new.right, f"old at {score.step}": score.old.right}
    return counts
