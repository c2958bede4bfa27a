"""Run episodes in several processes, each with its own agent and its own environment workers.

Environment workers alone leave the planner serial, and a decision usually costs more than a frame.
"""

import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any

import torch

from engine.envs.gymnasium_env import GymnasiumEnv
from engine.envs.spec import EnvSpec
from engine.envs.worker import Failure, Worker
from engine.envs.worker_pool import WorkerProcess, resolve_worker_count
from engine.errors import InputError

MIN_EPISODES_PER_PROCESS = 32  # fewer do not repay importing torch in another process
QUEUED_BATCH_COUNT = 4  # how far another process may run ahead of the caller

type BatchFunction[Result] = Callable[[GymnasiumEnv, range], Iterator[Result]]


def run_episodes[Result](
    spec: EnvSpec,
    run_batch: BatchFunction[Result],
    episode_count: int,
    max_batch_size: int,
    workers: int | None,
    *,
    use_processes: bool,
) -> Generator[Result, None, None]:
    """Yield what `run_batch(env, episode_indices)` yields for consecutive batches, in order.

    With `use_processes`, `run_batch` must be picklable, and the batches are dealt in turn to the caller and to other
    processes. There are at most `workers` environment workers in all.
    """
    worker_count = min(resolve_worker_count(workers), episode_count)
    process_count = max(1, min(worker_count, episode_count // MIN_EPISODES_PER_PROCESS)) if use_processes else 1
    workers_per_process = worker_count // process_count
    batches = split_range(range(episode_count), min(max_batch_size, workers_per_process * spec.envs_per_worker))
    with ExitStack() as stack:
        processes = []
        if process_count > 1:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            payload = pickle.dumps(run_batch)  # `Connection.send` would share tensors through a socket
            processes = [stack.enter_context(closing(AgentProcess(spec))) for _ in range(1, process_count)]
            for index, process in enumerate(processes, start=1):
                process.start(payload, workers_per_process, batches[index::process_count])
        env = stack.enter_context(GymnasiumEnv(spec, workers_per_process))
        for batch_index, episode_indices in enumerate(batches):
            if process_index := batch_index % process_count:
                yield from processes[process_index - 1].receive_batch()
            else:
                yield from _run_within_memory(run_batch, env, episode_indices)


def split_range(indices: range, size: int) -> list[range]:
    """Split `indices` into consecutive ranges of at most `size`."""
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _run_within_memory[Result](run_batch: BatchFunction[Result], env: GymnasiumEnv, indices: range) -> Iterator[Result]:
    for episode_indices in split_range(indices, env.batch_size):
        yield from run_batch(env, episode_indices)


class AgentProcess:
    """A process that runs a list of batches ahead of the caller. Its own environment workers enforce the timeouts."""

    def __init__(self, spec: EnvSpec) -> None:
        self._name = spec.name
        self._process = WorkerProcess(spec, "test", gl_backend=None)
        self._unsent_batches: deque[range] = deque()

    def start(self, payload: bytes, worker_count: int, batches: list[range]) -> None:
        """Send the pickled batch function and the first batches."""
        self._worker_count = worker_count
        self._unsent_batches.extend(batches)
        self._send_next_batch(payload)
        for _ in range(1, QUEUED_BATCH_COUNT):
            self._send_next_batch()

    def receive_batch(self) -> Iterator[Any]:
        """Yield the results of the next batch. After a failure, those that came before it are yielded first."""
        try:
            reply = self._process.replies.recv()
        except (EOFError, OSError):
            raise InputError(f"an agent in environment {self._name}: {self._process.describe_exit()}") from None
        if isinstance(reply, Failure):
            raise InputError(f"an agent in environment {self._name}: {reply.message}")
        self._send_next_batch()
        results, error_message = reply
        yield from results
        if error_message is not None:
            raise InputError(error_message)

    def close(self) -> None:
        """Stop the process, and with it its environment workers."""
        self._process.requests.close()
        self._process.wait_for_exit()
        self._process.release()

    def _send_next_batch(self, payload: bytes | None = None) -> None:
        if self._unsent_batches:
            self._process.send((_run_requested_batch, (payload, self._worker_count, self._unsent_batches.popleft())))


def _run_requested_batch(
    worker: Worker, payload: bytes | None, worker_count: int, episode_indices: range
) -> tuple[list[Any], str | None]:
    """Run in an `AgentProcess`; return the results and any error message. Only the first request has a `payload`."""
    results: list[Any] = []
    try:
        if payload is not None:
            env = worker.resources.enter_context(GymnasiumEnv(worker.spec, worker_count))
            worker.state = (pickle.loads(payload), env)
        run_batch, env = worker.state
        results.extend(_run_within_memory(run_batch, env, episode_indices))
    except InputError as error:
        return results, str(error)
    return results, None
