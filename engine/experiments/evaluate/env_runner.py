"""Starting episodes in an outside environment, after checking that the model fits it."""

from collections.abc import Sequence

from engine.card import SIMULATOR
from engine.envs.protocol import BatchEnv
from engine.errors import InputError
from engine.experiments.evaluate.episode_runner import EpisodeRunner
from engine.experiments.evaluate.room_runner import ROOM_COST_FUNCTIONS
from engine.models.checkpoint import Checkpoint
from engine.planning.batch_agent import BatchAgent
from engine.planning.observations import ObservationEncoder
from engine.strategy import PlanSettings


def start_env_episodes(
    checkpoint: Checkpoint, env: BatchEnv, episode_indices: Sequence[int], settings: PlanSettings, seed: int
) -> EpisodeRunner:
    """A runner for the episodes `episode_indices` of `seed`."""
    if settings.measure in ROOM_COST_FUNCTIONS:
        raise InputError(f"measure '{settings.measure}' needs a built-in room, so it cannot be used in {env.name}")
    check_model_fits_env(checkpoint, env)
    agent = BatchAgent(checkpoint, settings, channels_last=True)
    start = env.reset(seed, episode_indices)
    try:
        agent.encoder.preprocess(start.observations[:1], start.observations[:1, None])
    except InputError as error:
        raise InputError(f"{checkpoint.name} does not fit {env.name}: {error}") from None
    return EpisodeRunner(env, agent, start)


def check_model_fits_env(checkpoint: Checkpoint, env: BatchEnv) -> None:
    """Refuse a model whose actions `env` cannot take."""
    if checkpoint.metadata.design.model == SIMULATOR:
        raise InputError(f"'{SIMULATOR}' is the built-in room's own dynamics, so it cannot be used in {env.name}")
    action_size = ObservationEncoder(checkpoint).env_action_size
    if action_size != env.action_space.size:
        raise InputError(
            f"{checkpoint.name} does not fit {env.name}: its actions have size {action_size}, "
            f"and the environment's have size {env.action_space.size}"
        )
