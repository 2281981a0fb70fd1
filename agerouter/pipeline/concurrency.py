"""Process many recordings on threads, so that they share the scheduler's batches."""

import math
from collections.abc import Callable, Iterable, Iterator

from agerouter.audio import AudioSource, get_audio_name
from agerouter.errors import AudioError, RouteUnavailableError
from agerouter.parallel import map_threaded
from agerouter.runtime.scheduler import Job, bind_job

MAX_CONCURRENT_RECORDINGS = 64  # short ones, which is enough to fill the scheduler's batches
SECONDS_PER_SLOT = 15  # a longer recording counts as several, so that memory is bounded


def map_jobs[Item, Result](
    process: Callable[[Item, Job], Result],
    items: Iterable[Item],
    estimate_seconds: Callable[[Item], float],
    max_concurrency: int,
) -> Iterator[Result]:
    """Call `process` with each of `items` and a job of its own.

    Args:
        process: Returns an item's result.
        items: The items, which are consumed lazily.
        estimate_seconds: Returns the duration of an item's audio.
        max_concurrency: The number of short items in progress at once.

    Yields:
        The results, in order. Closing the iterator cancels the rest.
    """
    running_jobs: dict[int, Job] = {}

    def process_item(item: Item) -> Result:
        job = Job(estimate_seconds(item))
        running_jobs[id(job)] = job
        try:
            with bind_job(job):
                return process(item, job)
        finally:
            del running_jobs[id(job)]

    def count_slots(item: Item) -> int:
        return max(1, math.ceil(estimate_seconds(item) / SECONDS_PER_SLOT))

    try:
        yield from map_threaded(process_item, items, max_concurrency, count_slots)
    finally:
        for job in list(running_jobs.values()):
            job.is_cancelled = True


def capture_error[Result](audio: AudioSource, compute: Callable[[], Result]) -> Result | AudioError:
    """Return the result of `compute`, or an error that concerns only the recording `audio`."""
    try:
        return compute()
    except AudioError as error:
        return AudioError(str(error))  # without the traceback, whose frames hold the audio
    except RouteUnavailableError as error:
        return AudioError(f"{get_audio_name(audio)}: {error}")
