"""The scalar wave equation in the room, by the finite-difference time-domain method."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from engine.world.geometry import Array, rasterize_walls
from engine.world.room import WALL_RIGHT, Room

SOURCE = (0.15, 0.5)
SCREEN_X = 0.9  # where the fringes are measured
GRID_SIZE = 128
BORDER_WIDTH = 0.25  # of the absorbing layer, in room widths
COURANT_NUMBER = 0.5  # cells that the wave travels in one step
STEADY_STATE_TIME = 2.0  # by this time the fringes no longer change


@dataclass(frozen=True)
class WaveState:
    """The wave at one time step."""

    time: float  # the wave crosses the room in 1
    previous: np.ndarray  # the field [rows, columns] one step earlier
    current: np.ndarray
    following: np.ndarray  # one step later
    phase_step: float  # radians per step

    @property
    def intensity(self) -> Array:
        """The mean square of the field over a period. For a steady sinusoid, three consecutive values determine it."""
        return np.maximum(self.current**2 - self.previous * self.following, 0) / (2 * math.sin(self.phase_step) ** 2)

    @property
    def screen_intensity(self) -> Array:
        """The intensity [rows] at `SCREEN_X`."""
        return self.intensity[:, int(SCREEN_X * len(self.current))]


def simulate_wave(
    room: Room, wavelength: float, size: int = GRID_SIZE, border: float = BORDER_WIDTH
) -> Iterator[WaveState]:
    """Yield the wave at every step, without end. An absorbing layer of width `border` surrounds the room."""
    padding = round(border * size)
    padded_size = size + 2 * padding
    dt = COURANT_NUMBER / size
    border_depth = np.maximum(abs(np.arange(padded_size) + 0.5 - padded_size / 2) - size / 2, 0) / padding
    damping = 40 * dt * (border_depth[:, None] ** 2 + border_depth**2)
    # The field is 0 in the wall, which extends through the absorbing layer, and in the outermost cells.
    is_free = np.pad(np.pad(rasterize_walls(room, size) < 0.5, padding - 1, mode="edge"), 1)
    stencil_coefficients = (COURANT_NUMBER**2 * is_free / (1 + damping)).astype(np.float32).ravel()
    previous_coefficients = (is_free * (1 - damping) / (1 + damping)).astype(np.float32).ravel()
    source_rows = padding + int(SOURCE[1] * size) + np.array([-1, 0])
    source_cells = source_rows * padded_size + padding + int(SOURCE[0] * size)

    def crop_to_room(field: np.ndarray) -> np.ndarray:
        return field.reshape(padded_size, padded_size)[padding:-padding, padding:-padding]

    # In flat arrays each neighbor is one contiguous slice. The tiny initial value keeps the leading edge of the wave
    # out of the subnormal range, in which CPU multiplication is very slow.
    previous = current = np.full(padded_size**2, 1e-20, np.float32)
    phase_step = 2 * math.pi * dt / wavelength
    for step in count():
        following = (2 / COURANT_NUMBER**2 - 4) * current
        following[padded_size:-padded_size] += current[: -2 * padded_size] + current[2 * padded_size :]
        following[1:-1] += current[:-2] + current[2:]
        following *= stencil_coefficients
        following -= previous_coefficients * previous
        ramp = min(step * dt / (3 * wavelength), 1)
        following[source_cells] += math.sin(math.pi / 2 * ramp) ** 2 * math.sin(phase_step * step)
        yield WaveState(step * dt, crop_to_room(previous), crop_to_room(current), crop_to_room(following), phase_step)
        previous, current = current, following


def compute_steady_state(
    room: Room, wavelength: float, size: int = GRID_SIZE, border: float = BORDER_WIDTH
) -> WaveState:
    """The wave at `STEADY_STATE_TIME`."""
    return next(state for state in simulate_wave(room, wavelength, size, border) if state.time >= STEADY_STATE_TIME)


def find_fringes(screen_intensity: Array) -> Array:
    """The y of each local minimum and maximum of `screen_intensity` [rows], from the middle of the room upward."""
    row_count = len(screen_intensity)
    slopes = np.diff(screen_intensity.astype(float))
    extrema = np.flatnonzero(slopes[:-1] * slopes[1:] < 0)
    y = (extrema + 1 + slopes[extrema] / (slopes[extrema] - slopes[extrema + 1])) / row_count
    return y[y > 0.5 + 1 / row_count]


def predict_fringes(doors: Sequence[float], wavelength: float) -> Array:
    """The fringes of point sources at two `doors`: where the path lengths differ by 1, 2, 3, … half wavelengths."""
    # Each fringe lies on a hyperbola whose foci are the doors.
    focal_distance = abs(doors[0] - doors[1]) / 2
    semi_axes = np.arange(wavelength / 4, focal_distance - 1e-9, wavelength / 4)
    y = sum(doors) / 2 + semi_axes * np.sqrt(1 + (SCREEN_X - WALL_RIGHT) ** 2 / (focal_distance**2 - semi_axes**2))
    return y[y < 1]
