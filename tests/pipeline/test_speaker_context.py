"""Which speech is whose context, through each interface, on a Parakeet with random weights."""

import json

import numpy as np
import pytest
import soundfile
from audio_factories import SAMPLE_PATH, SAMPLE_TEXT

import agerouter
from agerouter.audio.segmentation import CHUNK_MARGIN_SECONDS
from agerouter.errors import AudioError
from agerouter.types.span import SAMPLE_RATE

ARGUMENTS = {"language": "en", "num_speakers": 1}
OPTIONS = ("--language", "en", "--num-speakers", 1, "--jsonl")


@pytest.fixture(scope="module")
def router(random_parakeet_bundle):
    return agerouter.load(random_parakeet_bundle)


@pytest.fixture
def write_manifest(tmp_path, sample_audio):
    """Return a function that writes a manifest, with a different clip for each speaker id."""

    def write_rows(speakers, name="clips"):
        lines = ["audio,speaker,age,text"]
        for index, speaker in enumerate(speakers):
            soundfile.write(tmp_path / f"{name}{index}.wav", sample_audio[index:], SAMPLE_RATE)
            lines.append(f"{name}{index}.wav,{speaker},8,{SAMPLE_TEXT}")
        path = tmp_path / f"{name}.csv"
        path.write_text("\n".join(lines))
        return path

    return write_rows


def list_pack_sizes(chunks):
    """Return the number of chunks in each pack. On random weights, every chunk is uncertain."""
    return sorted(len(chunk.packed_spans) for chunk in chunks if chunk.packed_spans)


def list_context_flags(chunks):
    """Return whether each of `chunks` was decoded after earlier speech."""
    return [bool(chunk.context and chunk.context.tensors) for chunk in chunks]


def append_silence(samples, seconds):
    return np.pad(samples, (0, seconds * SAMPLE_RATE))


@pytest.mark.parametrize(("context", "expected_sizes"), [(True, [2]), (False, [])])
def test_transcribe_packs_distant_chunks_and_keeps_their_times(
    router, sample_audio, decoded_chunks, context, expected_sizes
):
    samples = np.tile(append_silence(sample_audio, 20), 2)
    transcript = router.transcribe(samples, context=context, **ARGUMENTS)
    assert list_pack_sizes(decoded_chunks) == expected_sizes
    starts = np.array([word.start for segment in transcript.segments for word in segment.words])
    starts += CHUNK_MARGIN_SECONDS
    period = len(samples) / SAMPLE_RATE / 2
    assert set(starts // period) == {0, 1}
    assert max(starts % period) < len(sample_audio) / SAMPLE_RATE + 2 * CHUNK_MARGIN_SECONDS


def test_transcribe_packs_given_turns_by_speaker(router, sample_audio, decoded_chunks):
    turns = [(0, 4.5, "Ann"), (5.4, 10, "Bob"), (10.9, 15.4, "Ann")]
    samples = np.tile(append_silence(sample_audio, 1), 3)
    router.transcribe(samples, turns=turns, language="en", route="child")
    assert list_pack_sizes(decoded_chunks) == [2]


def test_transcribe_context_belongs_to_one_speaker_object(router, sample_audio, decoded_chunks):
    first, second = agerouter.Speaker(), agerouter.Speaker()
    for speaker in (first, second, None, first):
        router.transcribe(sample_audio, speaker=speaker, **ARGUMENTS)
    router.transcribe(sample_audio, speaker=first, context=False, **ARGUMENTS)
    # Without a context, an uncertain chunk is decoded a second time.
    expected_flags = [False, False, False, False, True, False, False]
    assert list_context_flags(decoded_chunks) == expected_flags


def test_transcribe_all_packs_list_of_one_speaker(router, decoded_chunks):
    recordings = [SAMPLE_PATH, "missing.wav", SAMPLE_PATH]
    results = list(router.transcribe_all(recordings, speaker=agerouter.Speaker(), **ARGUMENTS))
    assert [isinstance(result, AudioError) for result in results] == [False, True, False]
    assert list_pack_sizes(decoded_chunks) == [2]


def test_transcribe_all_does_not_read_ahead_in_iterator_of_one_speaker(router):
    recordings = iter([SAMPLE_PATH, SAMPLE_PATH])
    next(router.transcribe_all(recordings, speaker=agerouter.Speaker(), **ARGUMENTS))
    assert list(recordings) == [SAMPLE_PATH]


@pytest.mark.parametrize("context", [True, False])
def test_stream_has_own_context_until_closed(router, sample_audio, decoded_chunks, context):
    initial_byte_count = router.context_cache.byte_count
    streams = [router.stream(guesses=False, context=context, **ARGUMENTS) for _ in range(2)]
    for stream in streams:
        decoded_chunks.clear()
        for _ in range(2):
            stream.feed(append_silence(sample_audio, 2))
        assert list_context_flags(decoded_chunks) == ([False, True] if context else [False] * 4)
    for stream in streams:
        stream.close()
    assert router.context_cache.byte_count <= initial_byte_count


def test_stream_partial_results_add_no_context(router, sample_audio, decoded_chunks):
    stream = router.stream(**ARGUMENTS)
    for block in np.array_split(sample_audio, 5):
        stream.feed(block)
    stream.close()
    assert len(decoded_chunks) > 2
    assert not any(list_context_flags(decoded_chunks))


@pytest.mark.parametrize(
    ("flags", "expected_sizes"),
    [((), [2]), (["--same-speaker"], [5]), (["--no-context"], [])],
)
def test_transcribe_command_packs_manifest_by_speaker_in_order(
    cli, random_parakeet_bundle, write_manifest, decoded_chunks, flags, expected_sizes
):
    manifest = write_manifest(["Ann", "Bob", "", "Ann", ""])
    result = cli("transcribe", manifest, "--bundle", random_parakeet_bundle, *OPTIONS, *flags)
    assert [record["id"] for record in result.records] == [f"clips{i}.wav" for i in range(5)]
    assert list_pack_sizes(decoded_chunks) == expected_sizes


def test_transcribe_command_does_not_pack_across_manifests(
    cli, random_parakeet_bundle, write_manifest, decoded_chunks
):
    manifests = [write_manifest(["1"], name) for name in ("first", "second")]
    cli("transcribe", *manifests, "--bundle", random_parakeet_bundle, *OPTIONS)
    assert list_pack_sizes(decoded_chunks) == []


def test_transcribe_command_does_not_pack_recordings_with_two_speakers(
    cli, random_parakeet_bundle, write_manifest, decoded_chunks
):
    options = "--bundle", random_parakeet_bundle, "--language", "en", "--num-speakers", 2
    cli("transcribe", write_manifest(["Ann", "Ann"]), *options)
    assert list_pack_sizes(decoded_chunks) == []


@pytest.mark.parametrize(("context", "phrase"), [(True, "context on"), (False, "context off")])
def test_evaluate_names_setting_and_shows_both(
    router, write_manifest, decoded_chunks, tmp_path, context, phrase
):
    manifest = write_manifest(["Ann", "Ann", "Bob"])
    manifest.write_text(f"{manifest.read_text()}\nmissing.wav,Ann,8,{SAMPLE_TEXT}")
    output_directory = tmp_path / "results"
    arguments = {"language": "en", "context": context, "matrix": False, "stock": False}
    results = agerouter.evaluate(router, manifest, output_directory, **arguments)
    assert len(results.problems) == 1
    assert phrase in (output_directory / "results.md").read_text()
    first_row = json.loads((output_directory / "utterances.jsonl").read_text().splitlines()[0])
    assert ("no-context" in json.dumps(first_row)) == context
    decoded_chunks.clear()
    agerouter.evaluate(router, manifest, output_directory, **arguments)
    assert decoded_chunks == []
