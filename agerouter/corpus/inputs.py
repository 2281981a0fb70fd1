"""Batches of recordings: expansion of command-line arguments, and parallel processing."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from joblib import cpu_count

from agerouter.corpus.layouts import is_manifest, list_recordings
from agerouter.corpus.manifest import InputError, read_manifest
from agerouter.corpus.utterance import Utterance, format_slice_suffix
from agerouter.errors import AudioError, ManifestError
from agerouter.parallel import map_distributed, map_threaded
from agerouter.progress import track_progress
from agerouter.types.span import Samples


class InputRecording(NamedTuple):
    """A recording that a command-line argument names."""

    audio: str  # the path as the user would write it, or "-" for standard input
    utterance: Utterance
    output_name: PurePath  # without a suffix; used unless another input has the same
    manifest: str | None = None  # the path of the manifest that lists it

    @property
    def speaker_key(self) -> tuple[str | None, str] | None:
        """Identifies the speaker, if named. Two manifests may use one id for different people."""
        return (self.manifest, self.utterance.speaker_key) if self.utterance.speaker else None

    @property
    def display_name(self) -> str:
        """The name of the input in messages."""
        return self.utterance.id if self.manifest else self.audio

    @property
    def identifying_fields(self) -> dict[str, str]:
        """The fields that identify the input in JSON Lines output."""
        fields = {"audio": self.audio}
        if self.manifest:
            fields["id"] = self.utterance.id
        return fields


def expand_inputs(arguments: Iterable[str]) -> Iterator[InputRecording | InputError]:
    """Yield the recordings that `arguments` name, and an error for each unusable manifest or row.

    Args:
        arguments: Audio files, directories, manifests, or "-" for standard input.
    """
    for argument in arguments:
        path = Path(argument)
        if os.path.exists(path) and is_manifest(path):
            yield from _expand_manifest(argument)
        elif argument and os.path.isdir(path):
            yield from _expand_directory(argument)
        else:
            output_name = "stdin" if argument == "-" else path.stem
            yield _create_file_input(argument, PurePath(output_name))


def _expand_manifest(argument: str) -> Iterator[InputRecording | InputError]:
    try:
        manifest = read_manifest(argument, with_transcripts=False)
    except ManifestError as error:
        yield InputError(argument, str(error))
        return
    for entry in manifest.entries:
        if isinstance(entry, InputError):
            yield entry
            continue
        output_name = PurePath(entry.audio.stem + format_slice_suffix(entry.start, entry.channel))
        yield InputRecording(str(entry.audio), entry, output_name, manifest=argument)


def _expand_directory(argument: str) -> Iterator[InputRecording | InputError]:
    directory = Path(argument)
    relative_paths = list_recordings(directory)
    if not relative_paths:
        yield InputError(
            argument, f"{argument}: no audio file or manifest in this directory; name the files"
        )
    for relative_path in relative_paths:
        yield _create_file_input(str(directory / relative_path), relative_path.with_suffix(""))


def _create_file_input(audio: str, output_name: PurePath) -> InputRecording:
    return InputRecording(audio, Utterance(audio, Path(audio)), output_name)


def map_recordings[Result](
    process_recording: Callable[[Utterance, Samples], Result],
    utterances: Sequence[Utterance],
    progress_label: str,
    input_errors: list[InputError],
    thread_count: int | None = None,
) -> Iterator[tuple[Utterance, Result]]:
    """Load and process utterances in parallel, on the Dask cluster if one is connected.

    Args:
        process_recording: Computes a result from an utterance and its samples.
        utterances: The utterances to process.
        progress_label: The label of the progress bar.
        input_errors: Receives an error for each utterance that raises `AudioError`.
        thread_count: The number of threads in each process. By default, two for each core.

    Yields:
        Each utterance that succeeded, with its result, in the order of `utterances`.
    """

    def process_utterance(utterance: Utterance) -> Result | InputError:
        try:
            return process_recording(utterance, utterance.load_audio())
        except AudioError as error:
            return InputError(str(utterance.audio), str(error))

    def process_batch(batch: Sequence[Utterance]) -> Iterator[Result | InputError]:
        return map_threaded(process_utterance, batch, thread_count or 2 * cpu_count())

    results = map_distributed(process_batch, utterances)
    tracked_results = track_progress(results, progress_label, len(utterances))
    for result, utterance in zip(tracked_results, utterances, strict=True):
        if isinstance(result, InputError):
            input_errors.append(result)
        else:
            yield utterance, result
