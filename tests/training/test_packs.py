"""Packs of one speaker's clips: their order, their augmentation and Parakeet's loss on them."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from audio_factories import SAMPLE_PATH
from hypothesis import given
from hypothesis import strategies as st
from random_models import load_float32_engine

from agerouter.audio.samples import get_duration
from agerouter.corpus import Utterance
from agerouter.engines.parakeet import loss as parakeet_loss
from agerouter.training.examples import TrainingClip, TrainingPack
from agerouter.training.perturbation import Perturbation
from agerouter.training.reference_formatting import TimedWord
from agerouter.training.sampling import batch_packs, sample_packs
from agerouter.training.word_editing import LONG_PAUSE_SECONDS, insert_pause
from agerouter.types.age import AgeGroup
from agerouter.types.span import Span

PACK_SIZES = (1, 1, 3, 5)
WORDS = [
    TimedWord(text, Span(0.5 + index / 2, 1 + index / 2))
    for index, text in enumerate(["Our", "little", "dog", "ran."])
]


def make_clips(corpus, speaker_count, clips_per_speaker):
    clips = []
    for speaker, index in itertools.product(range(speaker_count), range(clips_per_speaker)):
        utterance = Utterance(
            "clip", SAMPLE_PATH, speaker=str(speaker), corpus=corpus, language="en"
        )
        clips.append(TrainingClip(utterance, f"{corpus} {speaker} {index}", WORDS, Span(0.5, 2.5)))
    return clips


@given(st.integers(0, 9999))
def test_sample_packs_uses_each_clip_once_in_packs_of_one_speaker(seed):
    clips = make_clips("own", 4, 9)
    packs = sample_packs(clips, [], 0, PACK_SIZES, seed)
    sampled_digests = []
    while len(sampled_digests) < len(clips):
        pack = next(packs)
        assert len({clip.utterance.speaker for clip in pack.examples}) == 1
        sampled_digests += [clip.audio_digest for clip in pack.examples]
    assert sorted(sampled_digests) == sorted(clip.audio_digest for clip in clips)


def test_sample_packs_clips_without_speaker_stay_alone():
    clips = [
        replace(clip, utterance=replace(clip.utterance, speaker=None, start=index + 1.0))
        for index, clip in enumerate(make_clips("own", 1, 6))
    ]
    packs = itertools.islice(sample_packs(clips, [], 0, PACK_SIZES, 0), 12)
    assert {len(pack.examples) for pack in packs} == {1}


@given(st.integers(0, 9999))
def test_batch_packs_keeps_clip_count_and_replay_fraction(seed):
    pools = [make_clips("singles", 9, 1), make_clips("packs", 2, 10)]
    packs = sample_packs(make_clips("own", 4, 9), pools, 0.4, PACK_SIZES, seed)
    batches = itertools.islice(batch_packs(packs, 8), 25)
    corpus_counts = Counter(
        clip.utterance.corpus for batch in batches for pack in batch for clip in pack.examples
    )
    assert corpus_counts == pytest.approx({"own": 120, "singles": 40, "packs": 40}, abs=6)


@pytest.mark.parametrize("group", [None, AgeGroup.CHILD, AgeGroup.ELDERLY])
@pytest.mark.parametrize("seed", range(3))
def test_augment_pack_keeps_each_text_with_its_audio(group, seed):
    [long_clip] = make_clips("own", 1, 1)
    long_clip = replace(long_clip, perturbation=Perturbation(group, degraded_fraction=0.5))
    short_clip = replace(long_clip, words=WORDS[:1], speech_span=WORDS[0].span)
    pack = TrainingPack([long_clip, short_clip])
    long_example, short_example = pack.augment(np.random.default_rng(seed), 6, 0.2)
    assert long_example.text.endswith("ran.")
    assert short_example.text == "Our"
    assert 0.6 < get_duration(short_example.samples) < 1.3 < get_duration(long_example.samples)
    assert 0.4 < short_example.speech.duration < 0.7


def test_insert_pause_lengthens_only_clip_with_timed_inner_word(sample_audio):
    rng = np.random.default_rng(0)
    pause_seconds = get_duration(insert_pause(sample_audio, WORDS, rng)) - get_duration(
        sample_audio
    )
    assert min(LONG_PAUSE_SECONDS) <= pause_seconds <= max(LONG_PAUSE_SECONDS)
    assert insert_pause(sample_audio, WORDS[:2], rng) is sample_audio


def test_compute_transducer_loss_clip_attends_only_to_its_pack(random_parakeet, sample_audio):
    engine = load_float32_engine(random_parakeet)
    network = engine.get_network()
    first, second = map(network.compute_mel, [sample_audio[:32000], sample_audio[32000:]])
    targets = list(map(engine.vocabulary.encode_text, ["Our little dog", "a yellow flower."]))
    alone = parakeet_loss.compute_transducer_loss(network, [[first]], targets[:1])
    unpacked = parakeet_loss.compute_transducer_loss(network, [[first], [second]], targets)
    packed = parakeet_loss.compute_transducer_loss(network, [[first, second]], targets)
    torch.testing.assert_close(unpacked[:1], alone)
    assert packed[0] != unpacked[0]
    torch.testing.assert_close(packed, unpacked, atol=0, rtol=0.2)


def test_compute_losses_long_pack_is_cut_into_microbatches(random_parakeet, monkeypatch):
    monkeypatch.setattr(parakeet_loss, "MICROBATCH_SECONDS", 4.0)
    engine = load_float32_engine(random_parakeet)
    packs = [TrainingPack(make_clips("own", 1, 3))]
    losses = list(
        engine.create_loss().compute_losses(engine.weights, packs, np.random.default_rng(0))
    )
    assert len(losses) == 3
    assert all(loss.isfinite() for loss in losses)


def test_get_adapter_shapes_leaves_first_quarter_of_layers(random_parakeet):
    loss = load_float32_engine(random_parakeet).create_loss()
    names = [f"encoder.layers.{index}.self_attn.q_proj" for index in range(24)]
    full_loss = replace(
        loss, dims=replace(loss.dims, layer_count=24), layer_shapes=dict.fromkeys(names, (8, 8))
    )
    assert list(full_loss.get_adapter_shapes()) == names[6:]
