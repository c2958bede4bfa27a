"""Latents as wave packets, beside the latent distance curves of two bundled models."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from engine.physics import packets
from engine.world.room import STEP_SIZE, standard_room
from lab_console.draw.chart import Chart
from lab_console.draw.colors import CYAN, WHITE
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.scene import Lines, Mark, Scene
from lab_console.explain.controls import NumberControl, make_range
from lab_console.explain.explainer import Explainer, ExplainerFrame

# Trained without and with the temporal smoothness loss.
MODEL_LABELS = {"spatial-plain": "plain", "spatial-ts10": "ts10"}
MAX_SEPARATION = 0.4

type ModelMetrics = dict[str, Any]


def measure_models() -> Iterator[dict[str, dict[str, ModelMetrics]]]:
    """Measure the bundled models one at a time, and yield the `models` argument of `iter_frames` after each."""
    from engine.card import BUNDLED_PREFIX
    from engine.experiments.diagnose.metrics import (
        compute_distance_curve,
        compute_distance_range,
        compute_latent_radius,
    )
    from engine.models.checkpoint import load_checkpoint

    room = standard_room(0.5)
    models: dict[str, ModelMetrics] = {}
    for name in MODEL_LABELS:
        checkpoint = load_checkpoint(BUNDLED_PREFIX + name)
        curve = compute_distance_curve(checkpoint, room)
        models[name] = {
            "radius": compute_latent_radius(checkpoint, room),
            "flat_from": compute_distance_range(curve),
            "separations": list(curve),
            "distances": list(curve.values()),
        }
        yield {"models": dict(models)}


def iter_frames(width: float, apart: float, models: Mapping[str, ModelMetrics] = {}) -> Iterator[ExplainerFrame]:
    """Yield the single frame: two packets of std `width`, beside the distance curves."""
    centers = np.array([(0.5 - apart / 2, 0.5), (0.5 + apart / 2, 0.5)])
    left_packet, right_packet = (packets.make_packet(center, width) for center in centers)
    overlap = float((left_packet * right_packet).sum())
    distance = float(np.linalg.norm(left_packet - right_packet))
    packet_metrics = {
        "radius": packets.compute_radius(width),
        "flat_from": packets.compute_saturation_separation(width),
    }

    # The scene shows the middle half of the room.
    crop = slice(packets.GRID_SIZE // 4, -packets.GRID_SIZE // 4)
    angles = np.linspace(0, 2 * np.pi, 60)
    circles = centers[:, None] + packet_metrics["radius"] * np.stack([np.cos(angles), np.sin(angles)], -1)
    scene = Scene(
        Heatmap((left_packet + right_packet)[crop, crop] / left_packet.max(), "both codes", "magma", (0, 2)),
        lines=[Lines(2 * circles - 0.5, CYAN, "radius: 90% of a code", ascii_fallback="o")],
        marks=[Mark(2 * center - 0.5, "●", WHITE, "dot") for center in centers],
    )

    separations = np.linspace(0, MAX_SEPARATION, 81)
    curves = {"blobs": (separations, packets.compute_distance(separations, width) / np.sqrt(2))}
    for name, model_metrics in models.items():
        curves[MODEL_LABELS[name]] = (np.r_[0, model_metrics["separations"]], np.r_[0, model_metrics["distances"]])
    chart = Chart(curves, "apart", "Code distance", y_limits=(0, 1), vertical_lines=[apart])

    fields = {"overlap": f"{overlap:.2f}", "distance": f"{distance:.2f}, at most 1.41", "": "radius  flat at"}
    fields["blobs"] = _format_extent(packet_metrics)
    for name, label in MODEL_LABELS.items():
        fields[label] = _format_extent(models[name]) if name in models else "measuring…"
    metrics = packet_metrics | {"overlap": overlap, "distance": distance, "models": dict(models)}
    yield ExplainerFrame(scene, chart, fields, metrics)


def _format_extent(metrics: ModelMetrics) -> str:
    return f"{metrics['radius']:.3f}   {metrics['flat_from']:.2f}"


EXPLAINER = Explainer(
    summary="Time-similarity widens a code, and so gives the planner a slope",
    equation="distance² = 2 − 2 × overlap   overlap = exp(−apart² / (4 width²))",
    description="Time-similarity asks that pictures one push apart get nearby codes. A map of the dot obeys by"
    " widening its blob. Blobs that do not overlap are all equally far.",
    suggestion="Move the blobs apart until the curve is flat, then widen them. Match the width to the real models:"
    " plain has no time-similarity, and ts10 has.",
    method="Gaussian blobs of unit length on 64 × 64 cells, whose squared distance is 2 - 2 × overlap. The real curves"
    " are measured as lab diagnose does, on spatial-plain and spatial-ts10, each as a share of its largest distance."
    " Real codes are not Gaussians, so the blobs show only the trend. Nothing is fitted.",
    controls=(
        NumberControl("width", "Each blob's standard deviation.", 0.04, make_range(0.02, 0.12, 0.01)),
        NumberControl(
            "apart",
            f"The distance between the two dots. A push is {STEP_SIZE}.",
            STEP_SIZE,
            make_range(0, MAX_SEPARATION, 0.025),
        ),
    ),
    iter_frames=iter_frames,
    load_resources=measure_models,
)
