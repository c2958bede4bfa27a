"""The agent for one environment. It gets images and nothing else, so it works in any simulator."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from engine.card import DEFAULT_MODEL
from engine.planning.batch_agent import BatchAgent
from engine.planning.observations import to_tensor


class Agent:
    """Call `reset` with an image of the goal, then `act` with the observation before each step."""

    def __init__(self, batch_agent: BatchAgent) -> None:
        self.batch_agent = batch_agent
        self.checkpoint = batch_agent.checkpoint
        self.model = batch_agent.model
        self.settings = batch_agent.settings
        self.explanation = batch_agent.explanation  # the cost function and planner in use, and why

    @classmethod
    def load(cls, model: str | Path = DEFAULT_MODEL, *, device: str = "auto", seed: int = 0, **settings: Any) -> Self:
        """Load any MODEL. `settings` takes `measure`, `planner` and the planner's settings, all optional."""
        return cls(BatchAgent.load(model, device=device, seed=seed, **settings))

    def __repr__(self) -> str:
        return f"<Agent {self.checkpoint.name}: {self.explanation}>"

    def reset(self, goal_picture: ArrayLike | Tensor, *, seed: int | None = None) -> None:
        """Start an episode. `seed` seeds the planner's random generator; by default it follows from the agent's."""
        self.batch_agent.reset(to_tensor(goal_picture, "the goal")[None], seeds=None if seed is None else [seed])

    def act(self, picture: ArrayLike | Tensor) -> NDArray[np.float32]:
        """The next action [action_size]. With the `experience` cost function, the first `walk` actions explore."""
        return self.batch_agent.act(to_tensor(picture, "the observation")[None])[0]

    @property
    def unreachable(self) -> bool:
        """Whether the model predicts no path to the goal. The agent then goes as near to it as it can."""
        return bool(self.batch_agent.unreachable.any())

    @property
    def surprised(self) -> bool:
        """Whether the environment looks or moves unlike the one that the model learned."""
        return bool(self.batch_agent.surprised.any())

    @property
    def surprise(self) -> float:
        """The error of the last one-step prediction, in standard deviations of the latent."""
        return float(self.batch_agent.surprise.sum())
