"""Running tasks on a cluster. Each result is on disk before it is reported, so no finished work is lost.

Dask is not told the dependencies. It keeps results in worker memory, so it would repeat a finished training after each
worker death, and it would blame that death on every task that was queued on the worker.
"""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from pathlib import Path
from queue import Empty, SimpleQueue

from distributed import CancelledError, Future, KilledWorker

from engine.errors import InputError
from engine.runs.failures import format_error
from engine.sweeps.cluster import SCHEDULER_LOST, Cluster, connect_cluster
from engine.sweeps.cluster_settings import ClusterSettings
from engine.sweeps.fingerprints import MAX_HASHED_BYTES, get_engine_hash
from engine.sweeps.store import TaskStore
from engine.sweeps.task import FileInput, SweepTask, sort_topologically
from engine.sweeps.worker import TaskRequest, TaskResponse, execute_task

SHORT_TASK_SECONDS = 0.05  # after so short a task, workers get a queue that hides the round trip to the scheduler
SHORT_TASK_QUEUE_DEPTH = 8
POLL_INTERVAL_SECONDS = 0.1
WORKER_KILLED = "it killed its worker each time that it was tried: is there enough memory?"


@dataclass(frozen=True)
class TaskResult:
    """How a task ended."""

    task: SweepTask
    path: Path  # holds the result, unless there is an error
    error: str | None = None
    skipped: bool = False  # an earlier command finished it
    seconds: float = 0
    cpu_seconds: float = 0
    child_cpu_seconds: float = 0  # of the processes that the task started


def run_tasks(
    tasks: Iterable[SweepTask], directory: Path, settings: ClusterSettings | None = None
) -> Generator[TaskResult]:
    """Yield a result for each of `tasks` and their dependencies. Earlier tasks start first; errors are not stored."""
    settings = settings or ClusterSettings()
    store = TaskStore(directory, settings.device_type)
    with store.lock():
        pending = []
        for task in sort_topologically(tasks):
            if store.has_result(task):
                yield TaskResult(task, store.get_path(task), skipped=True)
            else:
                pending.append(task)
        for task in reversed(pending):  # dependents first, so that a kill leaves none that looks valid
            store.remove_result(task)
        if pending:
            with connect_cluster(settings, directory, len(pending)) as cluster:
                yield from _Dispatcher(pending, store, cluster).run()


class _Dispatcher:
    def __init__(self, tasks: list[SweepTask], store: TaskStore, cluster: Cluster) -> None:
        self.tasks = tasks
        self.store = store
        self.cluster = cluster
        indices = {task.key: index for index, task in enumerate(tasks)}
        self.graph = TopologicalSorter[int]()
        for index, task in enumerate(tasks):
            self.graph.add(index, *(indices[other.key] for other in task.dependencies if other.key in indices))
        self.graph.prepare()
        self.ready: list[int] = []  # a heap of indices
        self.submitted: dict[Future, tuple[int, int]] = {}  # the task's index, and the queue depth at submission
        self.completed: SimpleQueue[Future] = SimpleQueue()
        self.errors: dict[str, str] = {}  # by key
        self.queue_depth = 1  # tasks per worker
        self.has_lost_worker = False

    def run(self) -> Iterator[TaskResult]:
        while self.graph.is_active():
            yield from self._submit_ready_tasks()
            try:
                future = self.completed.get(timeout=POLL_INTERVAL_SECONDS)
            except Empty:
                continue
            yield from self._receive(future)

    def _submit_ready_tasks(self) -> Iterator[TaskResult]:
        for index in self.graph.get_ready():
            heappush(self.ready, index)
        capacity = self.queue_depth * self.cluster.count_workers()
        while self.ready and len(self.submitted) < capacity:
            index = heappop(self.ready)
            task = self.tasks[index]
            if errors := [self.errors[other.key] for other in task.dependencies if other.key in self.errors]:
                yield self._finish(index, TaskResponse(error=errors[0]))
                continue
            future = self.cluster.client.submit(execute_task, self._build_request(task), pure=False)
            future.add_done_callback(self.completed.put)
            self.submitted[future] = (index, self.queue_depth)

    def _receive(self, future: Future) -> Iterator[TaskResult]:
        index, queue_depth = self.submitted.pop(future)
        try:
            response = future.result()
        except KilledWorker:
            self.queue_depth = 1
            self.has_lost_worker = True
            if queue_depth > 1:  # it may only have been queued behind the task at fault
                heappush(self.ready, index)
                return
            response = TaskResponse(error=WORKER_KILLED)
        except CancelledError:
            raise InputError(SCHEDULER_LOST) from None
        except Exception as error:  # the worker could not import this package
            response = TaskResponse(error=format_error(error))
        finally:
            future.release()  # or dask would compute it again if its worker died
        is_short = response.seconds < SHORT_TASK_SECONDS and not self.has_lost_worker
        self.queue_depth = SHORT_TASK_QUEUE_DEPTH if is_short else 1
        yield self._finish(index, response)

    def _finish(self, index: int, response: TaskResponse) -> TaskResult:
        task = self.tasks[index]
        if response.error is None:
            self.store.save_result(task, response.result, response.reads)
        else:
            self.errors[task.key] = response.error
        self.graph.done(index)
        path = self.store.get_path(task)
        return TaskResult(
            task,
            path,
            response.error,
            seconds=response.seconds,
            cpu_seconds=response.cpu_seconds,
            child_cpu_seconds=response.child_cpu_seconds,
        )

    def _build_request(self, task: SweepTask) -> TaskRequest:
        contents: dict[str, bytes] = {}
        files: dict[str, FileInput] = {}
        for name, value in task.inputs.items():
            if isinstance(value, SweepTask):
                contents[name] = self.store.get_path(value).read_bytes()
            elif isinstance(value, bytes):
                contents[name] = value
            else:
                files[name] = value
                is_sendable = value.path.is_file() and value.path.stat().st_size <= MAX_HASHED_BYTES
                if is_sendable and not self.cluster.is_local:
                    contents[name] = value.path.read_bytes()
        return TaskRequest(
            task.function,
            task.arguments,
            contents,
            files,
            self.cluster.device,
            get_engine_hash(),
            task.library_versions,
            task.external_modules,
        )
