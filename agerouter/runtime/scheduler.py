"""One queue for each device, which batches the tasks of all files and requests.

A calling thread only plans and waits. Each core has a worker, because the layers of a short clip
are too small to parallelize well. A batch that finds all workers idle runs on all cores.
"""

import atexit
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from agerouter import parallel
from agerouter.runtime.backend import get_backend

CPU = torch.device("cpu")
MAX_WORKER_COUNT = 8  # more would wait for the GIL, so further cores are divided among these
DEADLINE_PER_AUDIO_SECOND = 0.05  # seconds that a task may wait for each second of its job's audio
MIN_PREEMPTIBLE_SECONDS = 30.0  # of audio, above which a much shorter job preempts a job
MAX_PREEMPTING_RATIO = 0.25  # of the audio of the preempting job to that of the preempted one
TIME_SLICE_SECONDS = 0.03  # for which a preempted batch runs before it is preempted again
MMAP_THRESHOLD_BYTES = 31 << 20  # allocated once, and never written to
SHUTDOWN_TIMEOUT_SECONDS = 10
JOBLIB_ENVIRONMENT_VARIABLE = "KMP_INIT_AT_FORK"  # set by importing joblib, for its subprocesses


@dataclass
class Job:
    """One request or file that tasks are queued for. Shorter jobs have priority.

    Attributes:
        audio_seconds: The duration of the job's audio, as far as it is known.
        is_cancelled: Set it to drop the job's queued tasks and to stop its running ones.
        on_text: Called by the pipeline with the text of each chunk, once it is decoded.
        on_progress: Called by the pipeline with the fraction of the chunks that is decoded.
    """

    audio_seconds: float = 0.0
    is_cancelled: bool = False
    on_text: Callable[[str], object] | None = None
    on_progress: Callable[[float], object] | None = None


_current_job: ContextVar[Job | None] = ContextVar("job", default=None)


@contextmanager
def bind_job(job: Job) -> Iterator[None]:
    """Assign the tasks that this thread queues in the block to `job`; cancel it on an exception."""
    token = _current_job.set(job)
    try:
        yield
    except BaseException:
        job.is_cancelled = True
        raise
    finally:
        _current_job.reset(token)


class BatchConfig(NamedTuple):
    """How a task is run. Tasks with equal configurations may share a batch.

    Attributes:
        function: Called as `function(items, *arguments)`; returns one result for each item.
        arguments: The further arguments of `function`.
        max_cost: The limit of the total cost of a batch's items. 0 disables batching.
        batch_timeout_seconds: Added to a task's deadline, so that other tasks can join its batch.
    """

    function: Callable[..., list[Any]]
    arguments: tuple[Hashable, ...]
    max_cost: float
    batch_timeout_seconds: float = 1.0


@dataclass(eq=False)
class _QueuedTask:
    config: BatchConfig
    item: Any
    cost: float
    job: Job
    deadline: float
    future: Future[Any] = field(default_factory=Future)


class Scheduler:
    """A task queue with worker threads, for one device."""

    def __init__(self, worker_count: int, core_count: int, device: torch.device) -> None:
        """Start `worker_count` workers for `device`, which divide `core_count` cores equally."""
        self._backend = get_backend(device)
        self._worker_count = worker_count
        self._idle_count = 0
        self._is_stopped = False
        self._queue: list[_QueuedTask] = []
        self._running_batches: list[list[_QueuedTask]] = []
        self._state_changed = threading.Condition()
        self._thread_state = threading.local()
        caller_thread_count = torch.get_num_threads()
        workers_started = threading.Barrier(worker_count + 1)

        def run_worker() -> None:
            self._initialize_thread(core_count // worker_count)
            workers_started.wait()
            while not self._is_stopped:
                self._run_next_batch()

        # Until glibc has seen a large block freed, it returns each layer's states to the system.
        torch.empty(MMAP_THRESHOLD_BYTES, dtype=torch.uint8)
        self._all_core_executor = ThreadPoolExecutor(1)
        self._all_core_executor.submit(self._initialize_thread, core_count).result()
        self._threads = [
            threading.Thread(target=run_worker, daemon=True) for _ in range(worker_count)
        ]
        for thread in self._threads:
            thread.start()
        workers_started.wait()
        torch.set_num_threads(caller_thread_count)  # the last call sets the default of new threads
        atexit.register(self._stop_workers)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Call `function` on each of `items` on the workers, unbatched, and return the results."""
        config = BatchConfig(_map_items, (function,), max_cost=0, batch_timeout_seconds=0)
        return list(self.submit((config, item, 1) for item in items))

    def run[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on a worker, and return its result."""
        return self.map(lambda _: function(), [None])[0]

    def submit(self, tasks: Iterable[tuple[BatchConfig, Any, float]]) -> Iterator[Any]:
        """Queue all `tasks` immediately, for the job that is bound to this thread.

        Args:
            tasks: The batch configuration, the item and the cost of each task.

        Returns:
            An iterator that waits for each result in order. It raises the exception of the task's
            batch, or CancelledError if the job is cancelled.
        """
        is_worker_thread = hasattr(self._thread_state, "batch_stack")
        if is_worker_thread or self._is_stopped:  # waiting for a worker could deadlock
            results = [config.function([item], *config.arguments)[0] for config, item, _ in tasks]
            return iter(results)
        job = _current_job.get() or Job()
        job_deadline = time.monotonic() + DEADLINE_PER_AUDIO_SECOND * job.audio_seconds
        queued_tasks = [
            _QueuedTask(config, item, cost, job, job_deadline + config.batch_timeout_seconds)
            for config, item, cost in tasks
        ]
        with self._state_changed:
            self._queue += queued_tasks
            self._state_changed.notify_all()
        futures = [task.future for task in queued_tasks]  # the iterator must not retain the items
        return (future.result() for future in futures)

    def _initialize_thread(self, torch_thread_count: int) -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(torch_thread_count)
        self._backend.bind_thread()
        if not self._backend.is_accelerator:
            parallel.worker_state.scheduler = self
        self._thread_state.batch_stack = []
        parallel.worker_state.check_preemption = self._check_preemption

    def _run_next_batch(self) -> None:
        with self._state_changed:
            self._idle_count += 1
            batch = self._dequeue_batch()
            while not batch:
                if self._is_stopped:
                    return
                self._state_changed.wait()
                batch = self._dequeue_batch()
            is_only_batch = self._idle_count == self._worker_count and not self._queue
            self._idle_count -= 1
        may_use_all_cores = is_only_batch and self._worker_count > 1 and batch[0].config.max_cost
        if may_use_all_cores and threading.main_thread().is_alive():
            self._all_core_executor.submit(self._run_batch, batch).result()
        else:
            self._run_batch(batch)

    def _dequeue_batch(self, max_job_seconds: float | None = None) -> list[_QueuedTask]:
        """Dequeue the task with the earliest deadline, with others that fit its batch.

        Only jobs with at most `max_job_seconds` of audio are considered.
        """
        for task in self._queue:
            if task.job.is_cancelled:
                task.future.cancel()
        self._queue = [task for task in self._queue if not task.future.cancelled()]
        candidates = self._queue
        if max_job_seconds is not None:
            candidates = [task for task in candidates if task.job.audio_seconds <= max_job_seconds]
        if not candidates:
            return []
        first_task = min(candidates, key=lambda task: task.deadline)
        batch = [first_task]
        if first_task.config.max_cost:
            batch = self._fill_batch(first_task, candidates)
        self._queue = [task for task in self._queue if task not in batch]
        self._running_batches.append(batch)
        return batch

    def _fill_batch(
        self, first_task: _QueuedTask, candidates: list[_QueuedTask]
    ) -> list[_QueuedTask]:
        """Add compatible `candidates` to `first_task`, and leave other workers an equal load."""
        # A short job must not wait for the chunks of a long one to be decoded in its batch.
        max_job_seconds = max(
            MIN_PREEMPTIBLE_SECONDS, first_task.job.audio_seconds / MAX_PREEMPTING_RATIO
        )
        compatible_tasks = [
            task
            for task in candidates
            if task is not first_task
            and task.config == first_task.config
            and task.job.audio_seconds <= max_job_seconds
        ]
        total_cost = first_task.cost + sum(task.cost for task in compatible_tasks)
        max_cost = first_task.config.max_cost
        batch_count = self._worker_count if total_cost > max_cost else max(1, self._idle_count)
        target_cost = min(max_cost, total_cost / batch_count)
        batch = [first_task]
        for task in sorted(compatible_tasks, key=lambda task: task.deadline):
            batch_cost = sum(member.cost for member in batch)
            if batch_cost + task.cost / 2 <= target_cost:
                batch.append(task)
        return batch

    def _run_batch(self, batch: list[_QueuedTask]) -> None:
        config = batch[0].config
        self._thread_state.batch_stack.append(batch)
        self._thread_state.resume_time = time.monotonic()
        try:
            with torch.inference_mode():
                results = config.function([task.item for task in batch], *config.arguments)
            for task, result in zip(batch, results, strict=True):
                task.future.set_result(result)
        except BaseException as error:  # no caller may be left waiting
            for task in batch:
                if not task.future.done():
                    task.future.set_exception(error)
        finally:
            self._thread_state.batch_stack.pop()
            self._thread_state.resume_time = time.monotonic()
            with self._state_changed:
                self._running_batches.remove(batch)
                self._state_changed.notify_all()

    def _check_preemption(self) -> None:
        """Run a batch of a much shorter job on this thread, if one is waiting for a worker.

        Raises:
            CancelledError: All jobs of this thread's current batch are cancelled.
        """
        jobs = [task.job for task in self._thread_state.batch_stack[-1]]
        if all(job.is_cancelled for job in jobs):
            raise CancelledError
        job_seconds = min(job.audio_seconds for job in jobs)
        if job_seconds <= MIN_PREEMPTIBLE_SECONDS or self._idle_count:
            return
        if time.monotonic() <= self._thread_state.resume_time + TIME_SLICE_SECONDS:
            return
        with self._state_changed:
            batch = self._dequeue_batch(MAX_PREEMPTING_RATIO * job_seconds)
        if batch:
            self._run_batch(batch)

    def _stop_workers(self) -> None:
        """Cancel all jobs and join the workers: Python aborts if it exits while one is in torch."""
        with self._state_changed:
            for batch in (self._queue, *self._running_batches):
                for task in batch:
                    task.job.is_cancelled = True
            self._is_stopped = True
            self._state_changed.notify_all()
        for thread in self._threads:
            thread.join(timeout=SHUTDOWN_TIMEOUT_SECONDS)


_creation_lock = threading.Lock()


def get_scheduler(device: torch.device = CPU) -> Scheduler:
    """Return this process's scheduler for `device`, and start it if necessary.

    A GPU has one worker. The CPU's workers use as many cores as torch would, within any quota.
    """
    with _creation_lock:
        if device == CPU and hasattr(parallel.worker_state, "scheduler"):
            return parallel.worker_state.scheduler
        core_count = 1
        if not get_backend(device).is_accelerator:
            core_count = min(torch.get_num_threads(), _count_available_cores())
        return _start_scheduler(os.getpid(), core_count, device)


def _map_items[Item, Result](items: list[Item], function: Callable[[Item], Result]) -> list[Result]:
    return list(map(function, items))


@functools.cache
def _count_available_cores() -> int:
    was_variable_set = JOBLIB_ENVIRONMENT_VARIABLE in os.environ
    from joblib import cpu_count

    if not was_variable_set:
        os.environ.pop(JOBLIB_ENVIRONMENT_VARIABLE, None)
    return cpu_count()


@functools.cache
def _start_scheduler(_process_id: int, core_count: int, device: torch.device) -> Scheduler:
    """Start a scheduler once for each process, as a forked process inherits no threads."""
    return Scheduler(min(core_count, MAX_WORKER_COUNT), core_count, device)
