"""The default exploration policy for outside environments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.action_space import ActionSpace

CORRELATION_RANGE = (0.6, 0.95)
ACTION_STD = 0.75  # relative to half the range, so that 18% of the values lie on a bound


class CorrelatedRandomPolicy:
    """Clipped Ornstein-Uhlenbeck noise over the action space, for one episode. It ignores the observations.

    Each episode draws its own step-to-step correlation, so a dataset has both sharp turns and long straight runs.
    """

    def __init__(self, action_space: ActionSpace, rng: np.random.Generator) -> None:
        self._low = np.array(action_space.low)
        self._high = np.array(action_space.high)
        self._rng = rng
        self._correlation = rng.uniform(*CORRELATION_RANGE)
        self._noise = rng.standard_normal(action_space.size)

    def act(self, frame: NDArray[Any]) -> NDArray[np.float64]:
        """The next action [action_size]."""
        innovation = self._rng.standard_normal(len(self._noise))
        self._noise = self._correlation * self._noise + np.sqrt(1 - self._correlation**2) * innovation
        fraction = (ACTION_STD * self._noise + 1) / 2
        return np.clip(self._low + fraction * (self._high - self._low), self._low, self._high)
