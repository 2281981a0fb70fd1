"""Compare the bundle, with no options, against Whisper turbo in faster-whisper on children."""

import functools
import tempfile
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from agerouter.audio.samples import compute_audio_digest, get_duration
from agerouter.bundle.export import export_route
from agerouter.bundle.store import Bundle
from agerouter.cache import ResultCache
from agerouter.corpus.splits import sample_evenly
from agerouter.errors import NoDataError
from agerouter.experiments.benchmarks.whisper_peers import (
    FASTER_WHISPER_OPTIONS,
    load_faster_whisper_model,
)
from agerouter.experiments.checks.context import CheckContext, transcribe_texts
from agerouter.experiments.clips import (
    LoadedClips,
    get_corpus_name,
    join_clips,
    load_readable_clips,
    partition_clips,
)
from agerouter.pipeline.grouping import group_indices
from agerouter.storage import compute_digest
from agerouter.types.age import AgeGroup
from agerouter.types.decision import BASELINE_ROUTE
from agerouter.types.span import Samples

RIVAL_MODEL = "turbo"
# A passage then fits Whisper's window of 30 s, which takes it as long as one short clip does.
MAX_MEAN_PASSAGE_SECONDS = 25.0


def check_children_against_turbo(context: CheckContext) -> str:
    """Compare on passages of joined clips, of the corpus with the most children's clips."""
    child_clips = [clip for clip in context.list_verbatim_clips() if clip.group == AgeGroup.CHILD]
    clips = max(partition_clips(child_clips, get_corpus_name).values(), key=len, default=[])
    if not clips:
        raise NoDataError("the test set has no child's clip with a text")
    passages = _join_passages(dict(load_readable_clips(sample_evenly(clips, context.clip_count))))
    rival_texts = _transcribe_with_rival(passages.values(), context.device)
    bundle_texts = transcribe_texts(context.router, passages.values())
    paired_errors = context.count_paired_errors(passages, rival_texts, bundle_texts)
    title = (
        f"WER (%) of children on {len(passages)} passages, each joined from one speaker's clips. "
        f"Whisper {RIVAL_MODEL} runs in faster-whisper {version('faster-whisper')}, in int8, "
        "greedy and with English given. The bundle is given nothing"
    )
    system_names = (f"Whisper {RIVAL_MODEL}", "The bundle")
    return context.render_comparison(title, system_names, paired_errors, get_corpus_name)


def _join_passages(clips: LoadedClips) -> LoadedClips:
    items = list(clips.items())
    speaker_keys = [clip.speaker_key for clip in clips]
    durations = list(map(get_duration, clips.values()))
    groups = group_indices(
        speaker_keys, durations.__getitem__, MAX_MEAN_PASSAGE_SECONDS, MAX_MEAN_PASSAGE_SECONDS
    )
    return dict(join_clips(dict(items[index] for index in group)) for group in groups)


def _transcribe_with_rival(recordings: Iterable[Samples], device: str) -> list[str]:
    """Return the text of each of `recordings`, which is cached because turbo is slow on a CPU."""
    cache = ResultCache("checks/rival")
    texts = []
    with tempfile.TemporaryDirectory() as directory:

        @functools.cache
        def load_model() -> Any:
            export_route(Bundle.open(RIVAL_MODEL), BASELINE_ROUTE, "ctranslate2", Path(directory))
            return load_faster_whisper_model(directory, device, torch.get_num_threads())

        for samples in recordings:
            settings = (RIVAL_MODEL, version("faster-whisper"), FASTER_WHISPER_OPTIONS, device)
            key = compute_digest(*settings, compute_audio_digest(samples))
            record = cache.get_record(key)
            if record is None:
                segments, _ = load_model().transcribe(samples, **FASTER_WHISPER_OPTIONS)
                record = {"text": "".join(segment.text for segment in segments)}
                cache.put_record(key, record)
            texts.append(record["text"])
    return texts
