"""Ordered parallel maps, on this machine's threads or on a Dask cluster."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agerouter.errors import AgeRouterError, require_extra

MAX_ITEMS_PER_TASK = 64  # This is enough to fill the decoder's batches.
TASKS_PER_THREAD = 4
MIN_QUEUED_TASKS = 256  # This exceeds what the present workers can run, because more may join.
CONNECT_TIMEOUT_SECONDS = 15
WORKER_TIMEOUT_SECONDS = 24 * 3600  # A batch system may keep its workers queued for hours.

_dask_client: ContextVar[Any] = ContextVar("dask_client", default=None)
# On each of its worker threads, the scheduler sets the attribute `check_preemption` to a function.
worker_state = threading.local()


def check_preemption() -> None:
    """Let the scheduler run a more urgent job, or cancel this one.

    A long computation calls this regularly, while it holds no lock. It has no effect outside the
    scheduler's worker threads.

    Raises:
        concurrent.futures.CancelledError: The current job was cancelled.
    """
    if hasattr(worker_state, "check_preemption"):
        worker_state.check_preemption()


@contextmanager
def cluster(scheduler: str | None) -> Iterator[None]:
    """Process recordings on a Dask cluster for the duration of the `with` block.

    Args:
        scheduler: The address of the Dask scheduler, or None to run on this machine.

    Raises:
        AgeRouterError: Dask is not installed, or the scheduler cannot be reached.
    """
    if scheduler is None:
        yield
        return
    with require_extra("dask"):
        from distributed import Client
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise AgeRouterError(
            f"no Dask scheduler answers at {scheduler} ({error}); "
            "start one, and give its address like tcp://127.0.0.1:8786"
        ) from None
    token = _dask_client.set(client)
    try:
        yield
    finally:
        _dask_client.reset(token)
        client.close()


def is_cluster_connected() -> bool:
    """Return whether the caller is inside a `cluster` block that has a scheduler."""
    return _dask_client.get() is not None


def map_distributed[Item, Result](
    process_batch: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]
) -> Iterator[Result]:
    """Apply `process_batch` to slices of `items` on the cluster, or without one to all of them.

    Args:
        process_batch: A picklable function that yields one result for each item.
        items: The items to process.

    Returns:
        Each item's result exactly once, in the order of `items`.
    """
    client = _dask_client.get()
    if client is None:
        return iter(process_batch(items))
    client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    target_task_count = TASKS_PER_THREAD * sum(client.nthreads().values())
    batch_size = max(1, min(MAX_ITEMS_PER_TASK, math.ceil(len(items) / target_task_count)))
    batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
    batch_results = _map_in_order(
        client.get_executor(pure=False),
        lambda batch: list(process_batch(batch)),
        batches,
        max(MIN_QUEUED_TASKS, target_task_count),
    )
    return itertools.chain.from_iterable(batch_results)


def map_threaded[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    get_weight: Callable[[Item], int] = lambda _: 1,
) -> Iterator[Result]:
    """Apply `function` to each item on a thread pool, with a bounded prefetch.

    Args:
        function: The function to apply.
        items: The items, which are consumed lazily.
        thread_count: The number of threads. With 1, `function` runs on the calling thread.
        get_weight: Returns an item's weight. Items are submitted until the weights of the results
            that the caller has not consumed add up to `thread_count`.

    Yields:
        The results, in the order of `items`.
    """
    if thread_count == 1:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(thread_count)
    try:
        yield from _map_in_order(executor, function, items, thread_count, get_weight)
    finally:
        executor.shutdown(wait=False)


def _map_in_order[Item, Result](
    executor: Executor,
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_pending_weight: int,
    get_weight: Callable[[Item], int] = lambda _: 1,
) -> Iterator[Result]:
    pending_futures: deque[Future[Result]] = deque()
    pending_weights: deque[int] = deque()
    try:
        for item in items:
            pending_futures.append(executor.submit(function, item))
            pending_weights.append(get_weight(item))
            while sum(pending_weights) >= max_pending_weight:
                pending_weights.popleft()
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
    finally:
        for future in pending_futures:
            future.cancel()
