"""Kappen's delayed choice: path integral control of a noisy particle through either of two slits, at x = ±1.

The particle follows dx = u dt + noise of variance ν dt, with control cost u²/2. The desirability ψ is the probability
of passing with no control, and the cost-to-go is -ν ln ψ. The time left, T, enters ψ only through the variance νT.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from engine.seeding import derive_seed
from engine.world.geometry import Array


@dataclass(frozen=True)
class DoubleSlit:
    """The closed-form solution of the control problem."""

    noise: float  # ν
    half_width: float  # ε

    @property
    def bifurcation_variance(self) -> float:
        """The νT below which the cost-to-go has two minima: where ψ'' = 0 at x = 0. It is 1 for narrow slits."""
        return self.half_width / math.atanh(self.half_width)

    def compute_log_desirability(self, x: Array, time_left: float) -> Array:
        """ln ψ. It is computed in log space, because ψ underflows far from the slits."""
        std = math.sqrt(self.noise * time_left)
        slit_distances = abs(np.stack([x - 1, x + 1]))
        log_upper = log_ndtr((self.half_width - slit_distances) / std)
        log_lower = log_ndtr((-self.half_width - slit_distances) / std)
        return np.logaddexp(*(log_upper + np.log(-np.expm1(log_lower - log_upper))))

    def compute_cost_to_go(self, x: Array, time_left: float) -> Array:
        """-ν ln ψ."""
        return -self.noise * self.compute_log_desirability(x, time_left)

    def compute_optimal_control(self, x: Array, time_left: float) -> Array:
        """ν ∂ₓ ln ψ."""
        variance = self.noise * time_left
        edges = np.array([-1 - self.half_width, -1 + self.half_width, 1 - self.half_width, 1 + self.half_width])
        log_desirability = self.compute_log_desirability(x, time_left)
        densities = np.exp(-((edges - x[:, None]) ** 2) / (2 * variance) - log_desirability[:, None])
        return self.noise * densities @ [1, -1, 1, -1] / math.sqrt(2 * math.pi * variance)

    def sample_paths(self, duration: float, count: int, seed: int, steps: int = 200) -> tuple[Array, Array]:
        """The time left [steps + 1], and controlled paths [count, steps + 1] from x = 0, by Euler-Maruyama."""
        times_left = duration * np.linspace(1, 0, steps + 1) ** 3  # the control is stiff near the end
        normals = np.random.default_rng(derive_seed("slit", seed)).standard_normal((steps, count))
        positions = [np.zeros(count)]
        for time_left, dt, normal in zip(times_left[:-1], -np.diff(times_left), normals, strict=True):
            drift = self.compute_optimal_control(positions[-1], time_left) * dt
            positions.append(positions[-1] + drift + math.sqrt(self.noise * dt) * normal)
        return times_left, np.stack(positions, 1)


def find_local_minima(x: Array, cost: Array) -> Array:
    """The values of `x` at which `cost` has an interior local minimum."""
    return x[1:-1][(cost[1:-1] < cost[:-2]) & (cost[1:-1] <= cost[2:])]
