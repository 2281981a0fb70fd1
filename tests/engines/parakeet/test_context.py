"""Parakeet's encoder on packs, and after a cache of keys and values."""

import itertools

import numpy as np
import pytest
import torch
from random_models import load_float32_engine

from agerouter.audio.packing import pack_chunks
from agerouter.engines.base import LocalRecognizer
from agerouter.engines.parakeet import decoder
from agerouter.engines.parakeet.network import FRAME_SECONDS, MAX_CONTEXT_FRAMES
from agerouter.engines.parakeet.packing import LEAD_FRAMES, encode_packs
from agerouter.engines.parakeet.recovery import find_context_errors
from agerouter.engines.parakeet.search import search_greedily
from agerouter.types.context import EMPTY_CONTEXT
from agerouter.types.hypothesis import AudioChunk, TokenizedWord


@pytest.fixture(scope="module")
def engine(random_parakeet):
    return load_float32_engine(random_parakeet)


@pytest.fixture(scope="module")
def clips(sample_audio):
    return [sample_audio[:33333], sample_audio[45000:]]


def test_encode_packs_gives_each_clip_its_frames_after_its_lead(engine, clips):
    network = engine.get_network()
    first, second = encode_packs(network, [clips], [None])
    first_alone, second_alone = network.encode_clips(clips)
    assert (first.lead_seconds, second.lead_seconds) == (0, LEAD_FRAMES * FRAME_SECONDS)
    assert len(second.frames) == LEAD_FRAMES + len(second_alone)
    assert not torch.allclose(first.frames, first_alone, atol=1e-4)


def test_encode_packs_with_empty_cache_equals_clip_alone(engine, clips):
    network = engine.get_network()
    encoded = encode_packs(network, [[clip] for clip in clips], [{}, None])
    torch.testing.assert_close([clip.frames for clip in encoded], network.encode_clips(clips))


@pytest.mark.parametrize("cached_frame_count", [1, 7, 60])
def test_attend_after_cached_keys_equals_last_rows_of_full_attention(engine, cached_frame_count):
    network = engine.get_network()
    layer = engine.dims.encoder_layer_names[0]
    head_count, head_width = engine.weights.tensors[f"{layer}.self_attn.bias_u"].shape
    shape = (3, 1, head_count, cached_frame_count + 9, head_width)
    heads = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = network._attend(layer, heads[0], heads[1:])[:, :, cached_frame_count:]
    actual = network._attend(layer, heads[0, :, :, cached_frame_count:], heads[1:])
    torch.testing.assert_close(actual, expected)


def test_transcribe_chunks_context_is_bounded_and_never_modified(engine, sample_audio):
    contexts = [EMPTY_CONTEXT]
    for _ in range(3):
        chunk = AudioChunk(np.tile(sample_audio, 3), "en", context=contexts[-1])
        [hypothesis] = LocalRecognizer(engine).transcribe_chunks([chunk])
        contexts.append(hypothesis.context)
    frame_counts = [{keys.shape[2] for keys in context.tensors.values()} for context in contexts]
    assert frame_counts == [set(), {168}, {MAX_CONTEXT_FRAMES}, {MAX_CONTEXT_FRAMES}]


def test_transcribe_chunks_decodes_skipped_utterance_alone(engine, clips, monkeypatch):
    recognizer = LocalRecognizer(engine)
    chunks = [AudioChunk(clip, "en") for clip in clips]
    expected = " ".join(hypothesis.text for hypothesis in recognizer.transcribe_chunks(chunks))

    search_counter = itertools.count()

    def search_without_first_result(*arguments):
        results = search_greedily(*arguments)
        is_first = next(search_counter) == 0
        return [result._replace(tokens=[]) if is_first else result for result in results]

    monkeypatch.setattr(decoder, "search_greedily", search_without_first_result)
    [hypothesis] = recognizer.transcribe_chunks([pack_chunks(chunks)])
    assert hypothesis.text == expected != " "


@pytest.mark.parametrize(
    ("texts", "expected_indices"),
    [
        (["Knit one.", "Make two."], []),
        (["Make one, knit.", "Knit two."], [0]),
        (["Thank you.", "Good day. H.", "Hello."], [1]),
        (["", "Yes.", ""], [0, 2]),
    ],
)
def test_find_context_errors_yields_skipped_and_anticipating_chunks(texts, expected_indices):
    chunk_words = [[TokenizedWord(f" {word}", 0, 0) for word in text.split()] for text in texts]
    assert list(find_context_errors(chunk_words)) == expected_indices


def test_transcribe_chunks_continues_from_draft_without_encoding(engine, clips, monkeypatch):
    recognizer = LocalRecognizer(engine)
    drafted_chunk, other_chunk = (AudioChunk(clip, "en") for clip in clips)
    expected = list(recognizer.transcribe_chunks([drafted_chunk, other_chunk]))
    drafted_chunk = drafted_chunk._replace(draft_searches={})
    list(recognizer.transcribe_chunks([drafted_chunk._replace(is_draft=True)]))
    encoded_lengths = []

    def record_packs(network, packs, caches):
        encoded_lengths.extend(len(clip) for pack in packs for clip in pack)
        return encode_packs(network, packs, caches)

    monkeypatch.setattr(decoder, "encode_packs", record_packs)
    actual = recognizer.transcribe_chunks([drafted_chunk, other_chunk])
    assert [item.text for item in actual] == [item.text for item in expected]
    assert encoded_lengths == [len(other_chunk.samples)]
