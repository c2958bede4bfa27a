"""Record episodes from an environment into a dataset directory, in parallel and resumably. This loads no torch."""

import fcntl
import os
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from engine.data.readers.collected import (
    MANIFEST_NAME,
    CollectionSource,
    Manifest,
    ShardBuilder,
    get_shard_path,
    is_collected,
    read_manifest,
    read_verified_lengths,
    split_into_shards,
)
from engine.data.readers.stored import MAX_FRAMES
from engine.envs.presets.catalog import PRESETS
from engine.envs.random_policy import CorrelatedRandomPolicy
from engine.envs.spec import MAX_EPISODE_STEPS, EnvSpec, hash_code, is_preset_name, resolve_env
from engine.envs.worker import Worker
from engine.envs.worker_pool import WorkerPool, resolve_worker_count
from engine.errors import InputError
from engine.files import write_atomic
from engine.plugins import is_plugin, load_plugin, split_plugin
from engine.schema import IntField, Schema, Seed
from engine.seeding import derive_seed

# For an environment that is not a preset. Its starts may be clustered, so episodes are longer than a preset's.
DEFAULT_EPISODES = 100
DEFAULT_STEPS = 99
FRAMES_PER_SHARD = 500
PARTIAL_FILE_PATTERNS = (f".{MANIFEST_NAME}.*.part", ".shard-*.part")  # left by a kill during `write_atomic`


class CollectSettings(Schema):
    """What to collect. `episodes` and `steps` default to 10,000 frames, or to the preset's sizes."""

    episodes: Annotated[IntField, Field(ge=1)] | None = None
    steps: Annotated[IntField, Field(ge=1, le=MAX_EPISODE_STEPS)] | None = None  # an episode has one more frame
    seed: Seed = 0
    action_repeat: Annotated[IntField, Field(ge=1, le=1000)] = 1  # recorded steps for which each action is held
    policy: str | None = None  # `file.py:Name`

    def resolve_sizes(self, spec: EnvSpec) -> tuple[int, int]:
        """The episode count and the steps per episode."""
        preset = PRESETS[spec.preset] if spec.preset else None
        episode_count = self.episodes or (preset.collect_episodes if preset else DEFAULT_EPISODES)
        step_count = self.steps or (preset.collect_steps if preset else DEFAULT_STEPS)
        if episode_count * (step_count + 1) > MAX_FRAMES:
            raise InputError(
                f"{episode_count:,} episodes of {step_count:,} steps exceed the limit of {MAX_FRAMES:,} frames"
            )
        return episode_count, step_count


class CollectionProgress(NamedTuple):
    """The episodes and frames that are on disk."""

    episodes_done: int
    episode_count: int
    frames_done: int

    def add_episodes(self, lengths: list[int]) -> "CollectionProgress":
        """The progress after more episodes, of `lengths` frames."""
        return CollectionProgress(
            self.episodes_done + len(lengths), self.episode_count, self.frames_done + sum(lengths)
        )


def collect_episodes(
    env: str | Path | EnvSpec,
    output_directory: Path,
    settings: CollectSettings | None = None,
    workers: int | None = None,
) -> Generator[CollectionProgress, None, None]:
    """Collect from the training split, yielding the progress at the start and after each shard.

    Intact shards in `output_directory` are kept, so a second call resumes, repairs or extends the dataset, and never
    shrinks it. The bytes depend neither on `workers` nor on interruptions.
    """
    spec = resolve_env(env)
    settings = settings or CollectSettings()
    episode_count, step_count = settings.resolve_sizes(spec)
    source = CollectionSource(
        env_identity=spec.identity,
        seed=settings.seed,
        steps=step_count,
        action_repeat=settings.action_repeat,
        policy=_identify_policy(settings.policy),
    )
    with _lock_directory(output_directory):
        manifest = _read_matching_manifest(output_directory, source)
        for path in _find_partial_files(output_directory):
            path.unlink()
        episode_count = max(episode_count, manifest.episode_count if manifest else 0)
        episodes_per_shard = manifest.episodes_per_shard if manifest else max(1, FRAMES_PER_SHARD // (step_count + 1))
        progress = CollectionProgress(0, episode_count, 0)
        pending_shards: dict[int, range] = {}
        for shard_index, episodes in enumerate(split_into_shards(episode_count, episodes_per_shard)):
            lengths = read_verified_lengths(get_shard_path(output_directory, shard_index))[: len(episodes)]
            if len(lengths) == len(episodes):
                progress = progress.add_episodes(lengths)
            else:
                pending_shards[shard_index] = episodes
        yield progress

        if pending_shards:
            worker_count = min(resolve_worker_count(workers), len(pending_shards))
            with closing(WorkerPool(spec, "train", worker_count)) as pool:
                for shard_index, content, lengths in _record_shards(pool, pending_shards, source, settings.policy):
                    # Written only now, so that an environment or a policy that fails at once leaves nothing.
                    if manifest is None:
                        manifest = _create_manifest(pool, source, episodes_per_shard)
                        _write_manifest(output_directory, manifest)
                    write_atomic(get_shard_path(output_directory, shard_index), content)
                    progress = progress.add_episodes(lengths)
                    yield progress
        if manifest is not None and manifest.episode_count != episode_count:
            _write_manifest(output_directory, manifest.copy_with(episode_count=episode_count))


def _record_shards(
    pool: WorkerPool, shards: dict[int, range], source: CollectionSource, policy: str | None
) -> Iterator[tuple[int, bytes, list[int]]]:
    """Keep every worker busy with a shard, and yield each shard's index, bytes and episode lengths as it completes."""
    queue = deque(shards)
    shard_by_worker: dict[int, int] = {}

    def submit_next(worker_index: int) -> None:
        if queue:
            shard_by_worker[worker_index] = queue.popleft()
            pool.submit(worker_index, record_shard, worker_index, shards[shard_by_worker[worker_index]], source, policy)

    for worker_index in range(pool.worker_count):
        submit_next(worker_index)
    while pool.has_pending_requests:
        worker_index, (content, lengths) = pool.receive()
        shard_index = shard_by_worker[worker_index]
        submit_next(worker_index)
        yield shard_index, content, lengths


def record_shard(
    worker: Worker, env_index: int, episodes: range, source: CollectionSource, policy_name: str | None
) -> tuple[bytes, list[int]]:
    """Run `episodes` in a worker process, and return the shard's bytes and the episode lengths."""
    adapter = worker.get_adapter(env_index)
    policy_class = CorrelatedRandomPolicy if policy_name is None else load_plugin(policy_name)
    builder = ShardBuilder(adapter.action_space.size)
    for episode_index in episodes:
        (time_step,) = worker.reset(source.seed, [env_index], [episode_index])
        builder.start_episode(time_step.frame)
        rng = np.random.default_rng(derive_seed("collection policy", source.seed, episode_index))
        policy = policy_class(adapter.action_space, rng)
        for step in range(source.steps):
            if step % source.action_repeat == 0:
                action = adapter.convert_action(policy.act(time_step.frame))
            (time_step,) = worker.step([env_index], action[None])
            builder.add_step(action, time_step.frame)
            if time_step.done:
                break
    return builder.serialize(), builder.episode_lengths


def _identify_policy(policy: str | None) -> str:
    if policy is None:
        return "random"
    if not is_plugin(policy):
        raise InputError(f"policy must be file.py:Name, got '{policy}'")
    return f"{split_plugin(policy)[1]}@{hash_code(policy)}"


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and exclude other collections from it. A new directory that stays empty is removed."""
    is_new = not directory.exists()
    if not is_new and not directory.is_dir():
        raise InputError(f"{directory} exists and is not a collected dataset: choose another output directory")
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise InputError(f"another process is collecting into {directory}") from None
    try:
        yield
    finally:
        if is_new and not any(directory.iterdir()):
            directory.rmdir()
        os.close(descriptor)


def _read_matching_manifest(directory: Path, source: CollectionSource) -> Manifest | None:
    """The manifest of an earlier collection of `source`, or `None` for an empty directory. Else an `InputError`."""
    if not is_collected(directory):
        if set(directory.iterdir()) - _find_partial_files(directory):
            raise InputError(
                f"{directory} is not empty and is not a collected dataset: choose another output directory"
            )
        return None
    manifest = read_manifest(directory)
    stored_values = manifest.source.model_dump()
    differences = [f"{key} {stored_values[key]}, not {value}" for key, value in source if stored_values[key] != value]
    if differences:
        raise InputError(f"{directory} was collected with {'; '.join(differences)}: choose another output directory")
    return manifest


def _find_partial_files(directory: Path) -> set[Path]:
    return {path for pattern in PARTIAL_FILE_PATTERNS for path in directory.glob(pattern)}


def _create_manifest(pool: WorkerPool, source: CollectionSource, episodes_per_shard: int) -> Manifest:
    spec = pool.spec
    # A model is evaluated in its dataset's preset by default, which must not stand in for a modified one.
    is_unmodified = is_preset_name(spec.name) or spec.identity == spec.preset
    return Manifest(
        source=source,
        preset=spec.preset if is_unmodified else None,
        action_space=pool.description.action_space,
        frame_shape=pool.description.frame_shape,
        frame_dtype=pool.description.frame_dtype,
        episodes_per_shard=episodes_per_shard,
        episode_count=0,
    )


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    write_atomic(directory / MANIFEST_NAME, f"{manifest.model_dump_json(indent=2)}\n".encode())
