"""Latents as Gaussian wave packets: the distance between two of them grows only while they overlap."""

import math

import numpy as np

from engine.world.geometry import Array, get_cell_centers
from engine.world.room import Point

GRID_SIZE = 64  # the closed forms hold for a packet whose std is at least one cell


def make_packet(center: Point, std: float, size: int = GRID_SIZE) -> Array:
    """A Gaussian [size, size] of unit Euclidean norm."""
    values = np.exp(-((get_cell_centers(size) - center) ** 2).sum(-1) / (2 * std**2))
    return values / np.linalg.norm(values)


def compute_overlap(separation: Array, std: float) -> Array:
    """The inner product of two packets, in closed form."""
    return np.exp(-(separation**2) / (4 * std**2))


def compute_distance(separation: Array, std: float) -> Array:
    """The Euclidean distance between two packets. Its supremum is √2."""
    return np.sqrt(2 - 2 * compute_overlap(separation, std))


def compute_radius(std: float) -> float:
    """The radius that contains 90% of a packet's squared norm."""
    return std * math.sqrt(math.log(10))


def compute_saturation_separation(std: float) -> float:
    """The separation at which the distance reaches 95% of its supremum."""
    return 2 * std * math.sqrt(-math.log(1 - 0.95**2))
