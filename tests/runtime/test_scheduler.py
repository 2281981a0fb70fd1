"""Events force the order of execution, so no test depends on timing."""

import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager

import pytest
import torch

from agerouter.parallel import check_preemption
from agerouter.runtime import scheduler as scheduler_module
from agerouter.runtime.scheduler import CPU, BatchConfig, Job, Scheduler, bind_job, get_scheduler

TIMEOUT_SECONDS = 30  # after which a test that would hang fails
POLL_SECONDS = 0.01


@pytest.fixture(scope="module")
def scheduler():
    return Scheduler(1, 1, CPU)


@pytest.fixture
def executed_batches():
    return []


@pytest.fixture
def submit_items(scheduler, executed_batches):
    def echo_items(items, _batch_key):
        executed_batches.append(items)
        if "invalid" in items:
            raise ValueError("an invalid item")
        return items

    def submit_items(job, *items, batch_key=None, function=echo_items):
        config = BatchConfig(function, (batch_key,), max_cost=3)
        with bind_job(job):
            return scheduler.submit((config, item, 1) for item in items)

    return submit_items


@contextmanager
def occupy_worker(submit_items, job):
    """Run a preemptible task of `job` until the block ends, and yield its results."""
    task_started = threading.Event()
    block_ended = threading.Event()

    def wait_for_block(items, _batch_key):
        task_started.set()
        for _ in range(int(TIMEOUT_SECONDS / POLL_SECONDS)):
            check_preemption()
            if block_ended.wait(POLL_SECONDS):
                return items
        raise TimeoutError

    results = submit_items(job, "running", function=wait_for_block)
    assert task_started.wait(TIMEOUT_SECONDS)
    try:
        yield results
    finally:
        block_ended.set()


def test_submit_equal_configs_of_different_jobs_share_batches(submit_items, executed_batches):
    with occupy_worker(submit_items, Job()):
        job_results = [submit_items(Job(4), item, batch_key=item > 4) for item in range(1, 7)]
    assert [list(results) for results in job_results] == [[item] for item in range(1, 7)]
    assert executed_batches == [[1, 2, 3], [4], [5, 6]]


def test_submit_short_job_runs_first_in_separate_batch(submit_items, executed_batches):
    with occupy_worker(submit_items, Job()):
        long_results = submit_items(Job(3600), "long", "longer")
        short_results = submit_items(Job(4), "short")
    assert list(long_results) == ["long", "longer"]
    assert list(short_results) == ["short"]
    assert executed_batches == [["short"], ["long", "longer"]]


def test_submit_short_job_preempts_running_long_job(submit_items):
    with occupy_worker(submit_items, Job(3600)) as long_results:
        assert list(submit_items(Job(4), "short")) == ["short"]
    assert list(long_results) == ["running"]


def test_submit_cancelled_job_drops_queued_tasks(submit_items, executed_batches):
    cancelled_job = Job()
    with occupy_worker(submit_items, Job()):
        cancelled_results = submit_items(cancelled_job, "cancelled")
        active_results = submit_items(Job(), "active")
        cancelled_job.is_cancelled = True
    assert list(active_results) == ["active"]
    with pytest.raises(CancelledError):
        next(cancelled_results)
    assert executed_batches == [["active"]]


def test_check_preemption_cancelled_job_stops_running_task(submit_items):
    job = Job()
    with occupy_worker(submit_items, job) as results:
        job.is_cancelled = True
        with pytest.raises(CancelledError):
            next(results)


def test_bind_job_exception_cancels_job():
    job = Job()
    with pytest.raises(KeyboardInterrupt), bind_job(job):
        raise KeyboardInterrupt
    assert job.is_cancelled


def test_submit_exception_affects_only_its_batch(submit_items):
    with occupy_worker(submit_items, Job()):
        invalid_results = submit_items(Job(), "invalid", batch_key=1)
        valid_results = submit_items(Job(), "valid", batch_key=2)
    with pytest.raises(ValueError, match="an invalid item"):
        next(invalid_results)
    assert list(valid_results) == ["valid"]


def test_map_on_worker_thread_does_not_deadlock(scheduler):
    assert scheduler.run(lambda: scheduler.map(str, [1, 2])) == ["1", "2"]


@pytest.mark.parametrize(
    ("thread_count", "core_quota", "expected"), [(8, 2, 2), (1, 8, 1), (16, 64, 16)]
)
def test_get_scheduler_limits_cores_to_torch_threads_and_quota(
    monkeypatch, thread_count, core_quota, expected
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr(scheduler_module, "_count_available_cores", lambda: core_quota)
    monkeypatch.setattr(scheduler_module, "_start_scheduler", lambda _, core_count, __: core_count)
    assert get_scheduler() == expected


def test_scheduler_divides_cores_among_workers_and_keeps_caller_thread_count():
    caller_thread_count = torch.get_num_threads()
    both_workers = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def get_thread_count(_):
        both_workers.wait()
        return torch.get_num_threads()

    assert Scheduler(2, 6, CPU).map(get_thread_count, "ab") == [3, 3]
    assert torch.get_num_threads() == caller_thread_count
