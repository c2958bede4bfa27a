"""The format that `lab collect` writes: a manifest and shards of losslessly compressed episodes.

A shard is a safetensors file. Each frame is compressed alone, so any frame can be read without its predecessors. All
but an episode's first frame are stored as the XOR with that frame, which is mostly zeros under a static camera.
"""

import zlib
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from engine.action_space import ActionSpace
from engine.data.episodes import MAX_SIDE, EpisodeDataset
from engine.data.readers.keys import DatasetKeys
from engine.data.readers.stored import StoredDataset, check_row_count
from engine.errors import InputError
from engine.schema import IntField, Schema, Seed, parse_stored_json

MANIFEST_NAME = "collection.json"
COMPRESSION_LEVEL = 1
INDEX_KEYS = ("episode_lengths", "actions", "frame_offsets", "frames_checksum")
PositiveInt = Annotated[IntField, Field(ge=1)]
Side = Annotated[IntField, Field(ge=1, le=MAX_SIDE)]


class CollectionSource(Schema):
    """Everything that determines the bytes of episode N."""

    env_identity: str
    seed: Seed
    steps: PositiveInt
    action_repeat: PositiveInt
    policy: str  # "random", or a plug-in's name and content hash


class Manifest(Schema):
    """The contents of `collection.json`."""

    format: IntField = 1
    source: CollectionSource
    preset: str | None = None
    action_space: ActionSpace
    frame_shape: tuple[Side, Side, Side]
    frame_dtype: Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))$")]
    episodes_per_shard: PositiveInt
    episode_count: Annotated[IntField, Field(ge=0)]  # 0 until the first collection completes


def split_into_shards(episode_count: int, episodes_per_shard: int) -> list[range]:
    """The episode indices of each shard."""
    starts = range(0, episode_count, episodes_per_shard)
    return [range(start, min(start + episodes_per_shard, episode_count)) for start in starts]


class ShardBuilder:
    """Compresses frames as they arrive, and serializes them with their actions."""

    def __init__(self, action_size: int) -> None:
        self._final_action = np.full(action_size, np.nan, np.float32)
        self.episode_lengths: list[int] = []
        self._actions: list[NDArray[np.float32]] = []
        self._chunks: list[bytes] = []

    def start_episode(self, frame: NDArray[Any]) -> None:
        """Add the first frame of an episode."""
        self._key_frame = frame.reshape(-1).view(np.uint8).copy()
        self.episode_lengths.append(0)
        self._append_frame(self._key_frame)

    def add_step(self, action: NDArray[Any], frame: NDArray[Any]) -> None:
        """Add an action and the frame that it led to."""
        self._actions[-1] = action.astype(np.float32).ravel()
        self._append_frame(frame.reshape(-1).view(np.uint8) ^ self._key_frame)

    def _append_frame(self, frame_bytes: NDArray[np.uint8]) -> None:
        self._chunks.append(zlib.compress(frame_bytes.data, COMPRESSION_LEVEL))
        self._actions.append(self._final_action)
        self.episode_lengths[-1] += 1

    def serialize(self) -> bytes:
        """The bytes of the shard file."""
        frames = b"".join(self._chunks)
        arrays: dict[str, NDArray[Any]] = {
            "episode_lengths": np.array(self.episode_lengths, np.int64),
            "actions": np.stack(self._actions),
            "frame_offsets": np.cumsum([0, *map(len, self._chunks)], dtype=np.int64),
            "frames_checksum": np.frombuffer(sha256(frames).digest(), np.uint8),
            "frames": np.frombuffer(frames, np.uint8),
        }
        return save(arrays | {"index_checksum": np.frombuffer(_compute_index_checksum(arrays), np.uint8)})


def _compute_index_checksum(arrays: dict[str, NDArray[Any]]) -> bytes:
    return sha256(b"".join(arrays[key].tobytes() for key in INDEX_KEYS)).digest()


def get_shard_path(directory: Path, shard_index: int) -> Path:
    """The file of shard `shard_index`."""
    return directory / f"shard-{shard_index:06d}.safetensors"


def read_manifest(directory: Path) -> Manifest:
    """Read and check the manifest of a collected dataset."""
    path = directory / MANIFEST_NAME
    return parse_stored_json(Manifest, path.read_bytes(), path, "the manifest of a collected dataset")


def read_verified_lengths(path: Path) -> list[int]:
    """The episode lengths of a shard after checking all its bytes; empty if it is missing or damaged."""
    try:
        arrays = load(path.read_bytes())
        is_intact = (
            _compute_index_checksum(arrays) == arrays["index_checksum"].tobytes()
            and sha256(arrays["frames"].data).digest() == arrays["frames_checksum"].tobytes()
        )
    except (FileNotFoundError, SafetensorError, KeyError):
        return []
    return arrays["episode_lengths"].tolist() if is_intact else []


class ShardIndex(NamedTuple):
    """A shard without its frames."""

    path: Path
    episode_lengths: NDArray[np.int64]
    actions: NDArray[np.float32]
    frame_offsets: NDArray[np.int64]  # [frames + 1], into the shard's "frames" bytes
    checksum: bytes


def _make_damage_error(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged: run the same `lab collect` command again to restore it")


def _read_shard_index(path: Path, episode_count: int) -> ShardIndex:
    """The index of the first `episode_count` episodes. An interrupted extension can leave more in the last shard."""
    try:
        with safe_open(path, "numpy") as file:
            arrays = {key: file.get_tensor(key) for key in (*INDEX_KEYS, "index_checksum")}
    except (FileNotFoundError, SafetensorError):
        raise _make_damage_error(path) from None
    checksum = _compute_index_checksum(arrays)
    if checksum != arrays["index_checksum"].tobytes() or len(arrays["episode_lengths"]) < episode_count:
        raise _make_damage_error(path)
    lengths = arrays["episode_lengths"][:episode_count]
    return ShardIndex(path, lengths, arrays["actions"][: lengths.sum()], arrays["frame_offsets"], checksum)


class FrameReader:
    """Random access to the frames of all shards. It holds no open file."""

    def __init__(self, manifest: Manifest, shards: list[ShardIndex]) -> None:
        self._manifest = manifest
        self._shards = shards
        self.episode_lengths = np.concatenate([shard.episode_lengths for shard in shards])
        self._episode_starts = self.episode_lengths.cumsum() - self.episode_lengths

    def read_rows(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """The frames [n, height, width, channels] at the sorted `rows` [n]."""
        frames = np.empty((len(rows), *self._manifest.frame_shape), self._manifest.frame_dtype)
        episode_indices = np.searchsorted(self._episode_starts, rows, side="right") - 1
        unique_episodes, starts, counts = np.unique(episode_indices, return_index=True, return_counts=True)
        for episode_index, start, count in zip(unique_episodes, starts, counts, strict=True):
            steps = rows[start : start + count] - self._episode_starts[episode_index]
            self._decode_episode(
                int(episode_index), steps, frames[start : start + count].reshape(count, -1).view(np.uint8)
            )
        return frames

    def _decode_episode(self, episode_index: int, steps: NDArray[np.int64], output: NDArray[np.uint8]) -> None:
        """Write the bytes of the frames at `steps` [n] into `output` [n, frame_bytes]."""
        shard_index, local_index = divmod(episode_index, self._manifest.episodes_per_shard)
        shard = self._shards[shard_index]
        offsets = shard.frame_offsets[shard.episode_lengths[:local_index].sum() :]

        def decompress(chunks: Any, step: int) -> NDArray[np.uint8]:
            chunk = chunks[int(offsets[step]) : int(offsets[step + 1])]
            return np.frombuffer(zlib.decompressobj().decompress(chunk, output.shape[1] + 1), np.uint8)

        try:
            with safe_open(shard.path, "numpy") as file:
                chunks = file.get_slice("frames")
                key_frame = decompress(chunks, 0)
                for row, step in enumerate(steps):
                    output[row] = decompress(chunks, step) ^ key_frame if step else key_frame
        except (FileNotFoundError, SafetensorError, zlib.error, ValueError):
            raise _make_damage_error(shard.path) from None


def is_collected(path: Path) -> bool:
    """Whether `path` is a directory that `lab collect` wrote."""
    return (path / MANIFEST_NAME).is_file()


def open_collected(path: Path, keys: DatasetKeys) -> EpisodeDataset:
    """Open a collected dataset. It has one array of frames and one of actions, so `keys` selects nothing."""
    manifest = read_manifest(path)
    if manifest.episode_count == 0:
        raise InputError(f"{path} is incomplete: run the same `lab collect` command again to finish it")
    check_row_count(path, manifest.episode_count)
    shards = [
        _read_shard_index(get_shard_path(path, shard_index), len(episodes))
        for shard_index, episodes in enumerate(split_into_shards(manifest.episode_count, manifest.episodes_per_shard))
    ]
    reader = FrameReader(manifest, shards)
    content = manifest.model_dump_json().encode() + b"".join(shard.checksum for shard in shards)
    return StoredDataset(
        path=path,
        format_name="lab collect",
        fingerprint=sha256(content).hexdigest(),
        episode_lengths=reader.episode_lengths,
        actions=np.concatenate([shard.actions for shard in shards]),
        read_rows=reader.read_rows,
        action_space=manifest.action_space,
        env_name=manifest.preset,
    )
