"""Load agerouter's Python interfaces as systems that a TimingJob can time."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import agerouter
from agerouter.corpus import Manifest, read_manifest
from agerouter.experiments.benchmarks.timing_job import TimingJob, TranscribeFiles


def load_router_system(
    job: TimingJob, routes: Sequence[str | None] = (None,), batched: bool = True
) -> TranscribeFiles:
    """Load the bundle `job.model`.

    Args:
        job: Names the bundle and the device.
        routes: If `batched`, every file is transcribed on each of these. None routes automatically.
        batched: Whether to call `transcribe_all`, or else `transcribe` for each file.

    Returns:
        A function from audio file paths to texts.
    """
    router = _load_router(job)

    def transcribe_files(paths: Sequence[str]) -> list[str]:
        if not batched:
            return [router.transcribe(path).text for path in paths]
        texts = []
        for route in routes:
            for transcript in router.transcribe_all(paths, route=route):
                texts.append(getattr(transcript, "text", ""))  # an AudioError has no text
        return texts

    return transcribe_files


def load_evaluation_system(job: TimingJob, manifest_path: str) -> TranscribeFiles:
    """Load `evaluate` for files of the manifest at `manifest_path`.

    The system returns the texts of automatic routing, but also decodes the baseline and the oracle.
    """
    from unittest.mock import patch

    from agerouter.evaluation.utterances import read_scored_utterances

    router = _load_router(job)
    clips = read_manifest(Path(manifest_path)).utterances
    clips_by_path = {str(clip.audio.resolve()): clip for clip in clips}

    def transcribe_files(paths: Sequence[str]) -> list[str]:
        selected_clips = [clips_by_path[path] for path in paths]
        # An empty cache prevents the reuse of a previous call's features.
        with (
            tempfile.TemporaryDirectory() as directory,
            patch.dict(os.environ, AGEROUTER_CACHE=directory),
        ):
            agerouter.evaluate(
                router,
                Manifest(list(selected_clips)),
                directory,
                language="auto",
                every_classifier=False,
                matrix=False,
                allow_seen=True,
            )
            utterances = read_scored_utterances(Path(directory, "utterances.jsonl"))
            outputs_by_id = {utterance.id: utterance.systems for utterance in utterances}
        return [outputs_by_id[clip.id][str(router.classifier)].text for clip in selected_clips]

    return transcribe_files


def _load_router(job: TimingJob) -> "agerouter.Router":
    """Load the router and all its routes, because the warm-up clips may not use every route."""
    router = agerouter.load(job.model, device=job.device)
    router.preload()
    return router
