"""The training settings of the studies' spatial models."""

from typing import Any

SPATIAL_RECIPES: dict[str, dict[str, Any]] = {
    "spatial": {},
    "spatial-plain": {"ts_weight": 0},
    "spatial-ts1": {"ts_weight": 1},
    "spatial-ts10": {"ts_weight": 10},
    "spatial-blur": {"ts_weight": 0, "blur": 45},  # chosen on seed 0 to match the latent radius of spatial-ts10
    "spatial-no-turn": {"turn": False},
    "spatial-no-tilt": {"tilt": False},
    "spatial-no-door-starts": {"door_starts": False},
    "spatial-ts10-no-rim": {"ts_weight": 10, "border_weights": False},
    "encoder-plain": {"ts_target": "encoder", "ts_weight": 0},
    "encoder-ts1": {"ts_target": "encoder", "ts_weight": 1},
    "encoder-ts10": {"ts_target": "encoder", "ts_weight": 10},
    # Chosen on seed 0 to match the radius of encoder-ts10. The covariance loss would narrow the latent again.
    "encoder-blur": {"ts_target": "encoder", "ts_weight": 0, "blur": 48, "covariance": 0},
}
