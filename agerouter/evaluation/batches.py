"""Load and process the utterances of an evaluation in parallel, locally or on a Dask cluster."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from agerouter.corpus import InputError, Utterance
from agerouter.errors import AudioError
from agerouter.parallel import map_distributed
from agerouter.pipeline.concurrency import capture_error
from agerouter.pipeline.grouping import IndexGroup, restore_order
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.router import Router
from agerouter.progress import track_progress
from agerouter.runtime.scheduler import Job, get_scheduler
from agerouter.storage import JsonlRecordStore, JsonRecord


class LoadedClip(NamedTuple):
    """An utterance with its audio."""

    clip: Utterance
    recording: AnalyzedRecording


def analyze_utterance(utterance: Utterance, job: Job) -> AnalyzedRecording:
    """Load `utterance` and detect its speech on the scheduler, and give `job` its duration.

    The recording's features are cached on disk.
    """

    def load_recording() -> AnalyzedRecording:
        return AnalyzedRecording(utterance.load_audio(), cache_features=True)

    recording = get_scheduler().run(load_recording)
    job.audio_seconds = recording.span.end
    return recording


def map_utterances[Result](
    router: Router,
    process: Callable[[Sequence[LoadedClip]], Sequence[Result | AudioError]],
    clips: Sequence[Utterance],
    problems: list[InputError],
    store: JsonlRecordStore | None = None,
    index_groups: Sequence[IndexGroup] = (),
) -> Iterator[tuple[Utterance, Result]]:
    """Yield each usable clip with its result, in order.

    Args:
        router: Determines the concurrency.
        process: Returns a result or an error for each of one group's readable clips.
        clips: The utterances.
        problems: Receives an error for each unusable clip.
        store: A worker's copy of it is read-only, so its new records are added here.
        index_groups: The indices of the clips to process together. By default, each is alone.
    """
    index_groups = index_groups or [[index] for index in range(len(clips))]
    groups = [[clips[index] for index in indices] for indices in index_groups]

    def process_group(group: Sequence[Utterance], job: Job) -> list[Result | AudioError]:
        recordings = [
            capture_error(clip.audio_source, functools.partial(analyze_utterance, clip, job))
            for clip in group
        ]
        loaded_clips = [
            LoadedClip(clip, recording)
            for clip, recording in zip(group, recordings, strict=True)
            if not isinstance(recording, AudioError)
        ]
        results = iter(process(loaded_clips) if loaded_clips else ())
        return [item if isinstance(item, AudioError) else next(results) for item in recordings]

    def process_batch(
        batch: Sequence[Sequence[Utterance]],
    ) -> Iterator[tuple[list[Result | AudioError], dict[str, JsonRecord]]]:
        for results in router.map_groups(process_group, batch, lambda clip: clip.audio_source):
            yield results, {} if store is None else store.drain_pending_records()

    def collect_results() -> Iterator[list[Result | AudioError]]:
        for results, new_records in map_distributed(process_batch, groups):
            if store is not None:
                for key, record in new_records.items():
                    store.put_record(key, record)
            yield results

    results = restore_order(index_groups, collect_results())
    for result, clip in zip(track_progress(results, "evaluating", len(clips)), clips, strict=True):
        if isinstance(result, AudioError):
            problems.append(InputError(str(clip.audio), str(result), (clip.corpus, clip.group)))
        else:
            yield clip, result
