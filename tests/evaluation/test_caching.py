import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from audio_factories import REPOSITORY_ROOT

from agerouter.cache import ResultCache
from agerouter.evaluation.caching import CachingRecognizer
from agerouter.storage import JsonlRecordStore
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import (
    AudioChunk,
    Hypothesis,
    HypothesisSegment,
    TokenizedWord,
    Word,
)

CHUNK = AudioChunk(np.zeros(1600, np.float32), "en")
HYPOTHESIS = Hypothesis(
    "One. Two.",
    [
        HypothesisSegment(
            0.0,
            0.5,
            "One.",
            words=(Word(" One.", 0.1, 0.5),),
            tokens=(7, 13),
            temperature=0.6,
            avg_logprob=-1 / 3,
            compression_ratio=1.2,
            no_speech_prob=0.01,
        ),
        HypothesisSegment(
            0.5, 1.0, "Two.", words=(TokenizedWord(" Two.", 0.5, 1.0, 0.9, (8, 13), " Two"),)
        ),
    ],
    language="de",
    used_fast_path=True,
    is_sampled=True,
)
RELEASED_PATHS = sorted(REPOSITORY_ROOT.glob("tests/released/*/results/hypotheses.jsonl"))


@pytest.fixture
def recognizer():
    """Return a recogniser that gives HYPOTHESIS, and lists the chunks that it decodes."""
    chunks = []

    def transcribe_chunks(new_chunks, _):
        chunks.extend(new_chunks)
        return iter([HYPOTHESIS] * len(new_chunks))

    return SimpleNamespace(
        transcribe_chunks=transcribe_chunks, get_cache_key=lambda _: "model", chunks=chunks
    )


@pytest.mark.parametrize("store_type", [ResultCache, JsonlRecordStore])
def test_transcribe_chunks_reopened_store_returns_equal_hypothesis(
    recognizer, store_type, tmp_path, monkeypatch
):
    monkeypatch.setenv("AGEROUTER_CACHE", str(tmp_path))
    location = "hypotheses" if store_type is ResultCache else tmp_path / "hypotheses.jsonl"
    for _ in range(2):
        caching_recognizer = CachingRecognizer(recognizer, store_type(location))
        assert list(caching_recognizer.transcribe_chunks([CHUNK, CHUNK])) == [HYPOTHESIS] * 2
    assert len(recognizer.chunks) == 1


def test_transcribe_chunks_other_chunk_or_options_decodes_again(recognizer, tmp_path):
    store = JsonlRecordStore(tmp_path / "hypotheses.jsonl")
    caching_recognizer = CachingRecognizer(recognizer, store)
    chunks = [
        CHUNK,
        CHUNK._replace(samples=CHUNK.samples + 1),
        CHUNK._replace(language="de"),
        CHUNK._replace(previous_text="Zero."),
    ]
    list(caching_recognizer.transcribe_chunks(chunks))
    list(caching_recognizer.transcribe_chunks([CHUNK], DecodingOptions(word_timestamps=True)))
    assert len(recognizer.chunks) == 5


@pytest.mark.parametrize("released_path", RELEASED_PATHS, ids=lambda path: path.parent.parent.name)
def test_transcribe_chunks_released_file_opens_and_keeps_its_records(
    recognizer, released_path, tmp_path
):
    path = shutil.copyfile(released_path, tmp_path / "hypotheses.jsonl")
    caching_recognizer = CachingRecognizer(recognizer, JsonlRecordStore(path))
    assert list(caching_recognizer.transcribe_chunks([CHUNK])) == [HYPOTHESIS]
    assert path.read_bytes().startswith(released_path.read_bytes())
