"""The `transcribe` command."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import agerouter
from agerouter.cli import options, whisper_options
from agerouter.cli.output import ErrorCollector, print_note, print_record, print_result
from agerouter.errors import AgeRouterError, AudioError
from agerouter.parallel import cluster, is_cluster_connected
from agerouter.progress import ProgressBar

if TYPE_CHECKING:
    from agerouter.corpus import InputError
    from agerouter.corpus.inputs import InputRecording
    from agerouter.corpus.transcript_writer import TranscriptWriter
    from agerouter.pipeline.batch import BatchTranscriber
    from agerouter.types.transcript import SpeakerSummary, Transcript

DEFAULT_LIVE_SAMPLE_RATE = 16000
# The `whisper` command stores these models under their full names.
WHISPER_CHECKPOINT_NAMES = {"turbo": "large-v3-turbo", "large": "large-v3"}


@whisper_options.add_decoding_options
def transcribe_audio(
    audio: options.AudioPaths,
    bundle: Annotated[
        str | None,
        Option(
            "--bundle",
            "--model",
            help="A bundle directory, parakeet, base, or another of whisper's models, like turbo.",
            show_default="parakeet",
        ),
    ] = None,
    language: options.Language = None,
    route: Annotated[
        str | None, Option(help="Skip the classifier: baseline, or a route of the bundle.")
    ] = None,
    age: options.Age = None,
    groups: options.Groups = None,
    same_speaker: options.SameSpeaker = False,
    context: options.Context = True,
    num_speakers: Annotated[
        int | None,
        Option(
            "--num-speakers",
            "--num_speakers",
            help="How many people speak. Estimated unless given.",
        ),
    ] = None,
    enroll: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=AUDIO", help="Name a speaker from a sample of their voice. Repeatable."
        ),
    ] = None,
    rttm: Annotated[Path | None, Option(help="Read the speaker turns from this RTTM file.")] = None,
    channels: Annotated[
        bool, Option("--channels", help="Route each channel separately, as the sides of a call.")
    ] = False,
    label: Annotated[
        Literal["group", "speaker", "channel", "none"] | None,
        Option(
            help="The speaker label in text and subtitles. "
            "A channel, or a speaker from --rttm or --enroll, is shown unless this is none."
        ),
    ] = None,
    live: Annotated[
        bool, Option("--live", help="Transcribe a pipe, like -, while it is spoken.")
    ] = False,
    sample_rate: Annotated[
        int, Option(help="The rate in Hz of live audio that has no header: 16-bit mono PCM.")
    ] = DEFAULT_LIVE_SAMPLE_RATE,
    classifier: options.ClassifierName = None,
    base_model: options.BaseModel = None,
    fallback_model: options.FallbackModel = None,
    device: options.Device = "auto",
    full_window: options.FullWindow = False,
    scheduler: options.SchedulerAddress = None,
    jsonl: options.Jsonl = False,
    output_directory: whisper_options.OutputDirectory = None,
    output_format: whisper_options.OutputFormat = None,
    skip_existing: whisper_options.SkipExisting = False,
    overwrite: whisper_options.Overwrite = False,
    verbose: whisper_options.Verbose = True,
    highlight_words: whisper_options.HighlightWords = False,
    max_line_width: whisper_options.MaxLineWidth = None,
    max_line_count: whisper_options.MaxLineCount = None,
    max_words_per_line: whisper_options.MaxWordsPerLine = None,
    clip_timestamps: whisper_options.ClipTimestamps = "0",
    model_directory: whisper_options.ModelDirectory = None,
    threads: whisper_options.ThreadCount = 0,
    fp16: whisper_options.Fp16 = True,
    **decoding: Any,
) -> None:
    """Transcribe each recording with the model that suits each speaker's age."""
    from agerouter.cli.live import transcribe_live
    from agerouter.corpus.inputs import InputRecording, expand_inputs
    from agerouter.corpus.transcript_writer import TranscriptWriter
    from agerouter.formats.base import SubtitleOptions
    from agerouter.formats.registry import parse_output_formats
    from agerouter.formats.rttm import read_rttm
    from agerouter.pipeline.batch import BatchTranscriber
    from agerouter.runtime.model_files import set_model_cache_directory

    subtitle_options = SubtitleOptions(
        highlight_words, max_line_width, max_line_count, max_words_per_line
    )
    format_names = parse_output_formats(output_format or "all")
    writes_files = bool(output_directory or output_format)
    label_options = _parse_label(label, has_names=bool(rttm or enroll), has_channels=channels)
    enrollment_paths = _parse_enrollments(enroll or [])
    if skip_existing and not writes_files:
        raise AgeRouterError("--skip_existing needs output files to check; give --output_dir")

    whisper_options.set_thread_count(threads)
    if not fp16:
        _disable_half_precision(device)
    if model_directory:
        set_model_cache_directory(model_directory)
        base_model = base_model or _find_whisper_checkpoint(model_directory, bundle)
    router = agerouter.load(
        bundle,
        device=device,
        classifier=classifier,
        base_model=base_model,
        groups=groups,
        short_windows=not full_window,
        fallback_model=fallback_model,
    )
    arguments: dict[str, Any] = dict(
        decoding,
        language=language,
        route=route,
        age=age,
        num_speakers=num_speakers,
        enroll=enrollment_paths,
        context=context,
        clip_timestamps=clip_timestamps,
    )
    if any(subtitle_options):
        arguments["word_timestamps"] = True

    if live:
        batch_options = (writes_files, rttm, channels, same_speaker, scheduler, *subtitle_options)
        if len(audio) > 1 or any(batch_options):
            raise AgeRouterError(
                "--live takes one input, and prints its text; omit the options for files, "
                "subtitles, --rttm, --channels, --same-speaker and --scheduler"
            )
        stream = router.stream(guesses=jsonl or sys.stderr.isatty(), **arguments)
        transcribe_live(stream, audio[0], sample_rate, jsonl, label_options)
        return
    if sample_rate != DEFAULT_LIVE_SAMPLE_RATE:
        raise AgeRouterError(
            f"--sample-rate {sample_rate} is only for --live, as a file states its rate; omit it"
        )

    entries = list(expand_inputs(audio))
    recordings = [entry for entry in entries if isinstance(entry, InputRecording)]
    stdin_audio = options.read_stdin_audio(audio)
    transcriber = BatchTranscriber(
        router,
        router.parse_options(channels=channels, **arguments),
        rttm=read_rttm(rttm) if rttm else None,
        has_single_input=len({recording.audio for recording in recordings}) == 1,
        stdin_audio=stdin_audio,
    )
    if same_speaker:
        transcriber = transcriber.pool_speaker(recordings)
    writer = None
    if writes_files:
        input_paths = [
            *audio,
            *enrollment_paths.values(),
            str(router.bundle.directory / "bundle.json"),
        ]
        if rttm:
            input_paths.append(str(rttm))
        writer = TranscriptWriter(
            output_directory or Path(),
            format_names,
            subtitle_options,
            transcriber.settings,
            recordings,
            input_paths,
            label_options,
            overwrite=overwrite,
        )
    with cluster(scheduler):
        _run_batch(
            transcriber,
            entries,
            writer,
            skip_existing=skip_existing,
            jsonl=jsonl,
            verbose=verbose,
            label_options=label_options,
        )


def _parse_label(label: str | None, *, has_names: bool, has_channels: bool) -> list[str]:
    """Return the label options for `--label`, or raise AgeRouterError if it lacks its source."""
    if label == "channel" and not has_channels:
        raise AgeRouterError("--label channel needs --channels, to know each segment's channel")
    labels = [label] if label else []
    return [*labels, "speaker"] if has_names else labels


def _parse_enrollments(values: Sequence[str]) -> dict[str, str]:
    """Return the audio path by name for each NAME=AUDIO in `values`, or raise AgeRouterError."""
    paths_by_name: dict[str, str] = {}
    for value in values:
        name, _, path = map(str.strip, value.partition("="))
        if not (name and path):
            raise AgeRouterError(
                f"cannot read --enroll {value!r}; write NAME=AUDIO, like Ann=ann.wav"
            )
        if name in paths_by_name:
            raise AgeRouterError(f"--enroll has the name {name!r} twice; give one sample for each")
        paths_by_name[name] = os.path.expanduser(path)  # a shell leaves the ~ after NAME= as it is
    return paths_by_name


def _disable_half_precision(device: str) -> None:
    """Apply `--fp16 False`, which has no effect on a CPU, as in the `whisper` command."""
    from agerouter.runtime.backend import select_backend

    if select_backend(device).is_accelerator:
        os.environ["AGEROUTER_FLOAT32"] = "1"


def _find_whisper_checkpoint(model_directory: Path, model_name: str | None) -> str | None:
    """Return the .pt file that the `whisper` command downloaded for `model_name`, if any."""
    if model_name is None:
        return None
    path = model_directory / f"{WHISPER_CHECKPOINT_NAMES.get(model_name, model_name)}.pt"
    return str(path) if path.is_file() else None


def _run_batch(
    transcriber: BatchTranscriber,
    entries: Sequence[InputRecording | InputError],
    writer: TranscriptWriter | None,
    *,
    skip_existing: bool,
    jsonl: bool,
    verbose: bool,
    label_options: Sequence[str],
) -> None:
    """Transcribe, write and print `entries` in order, then exit with status 1 if any failed."""
    from agerouter.corpus.inputs import InputRecording

    recordings = [entry for entry in entries if isinstance(entry, InputRecording)]
    skipped_recordings = set()
    if skip_existing and writer:
        skipped_recordings = set(filter(writer.is_up_to_date, recordings))
    pending_recordings = [entry for entry in recordings if entry not in skipped_recordings]
    errors = ErrorCollector(jsonl)

    def report_result(recording: InputRecording, transcript: Transcript | None) -> None:
        if writer and transcript:
            for path in writer.write_transcript(recording, transcript):
                print_note(
                    f"{path}: kept, as agerouter did not write it or it has been edited; "
                    "pass --overwrite to replace it"
                )
                if not skip_existing:
                    errors.mark_failed()
        if jsonl:
            print_record(_build_record(recording, transcript))
        elif verbose:
            _print_transcript(recording, transcript, label_options)

    with ProgressBar("transcribing", len(entries)) as progress_bar:
        if not is_cluster_connected():
            transcriber = replace(transcriber, on_progress=progress_bar.show_fraction)
        results = transcriber.transcribe_recordings(pending_recordings)
        for entry in entries:
            result = None
            if isinstance(entry, InputRecording) and entry not in skipped_recordings:
                result = next(results)
            with progress_bar.track_step():
                if not isinstance(entry, InputRecording):
                    errors.report_error({"audio": entry.audio}, entry.error)
                elif isinstance(result, AudioError):
                    errors.report_error(entry.identifying_fields, result)
                else:
                    report_result(entry, result)
    errors.exit_if_failed()


def _build_record(recording: InputRecording, transcript: Transcript | None) -> dict[str, Any]:
    """Return the JSON Lines record. `transcript` is None if the recording was skipped."""
    if transcript is None:
        return {**recording.identifying_fields, "skipped": True}
    transcript_fields = asdict(transcript)
    decision_fields = transcript_fields.pop("decision")
    return {**recording.identifying_fields, **decision_fields, **transcript_fields}


def _print_transcript(
    recording: InputRecording, transcript: Transcript | None, label_options: Sequence[str]
) -> None:
    """Print the decision, the text and any speakers. `transcript` is None if it was skipped."""
    if transcript is None:
        print_note(f"{recording.display_name}: already done")
        return
    print_note(f"{recording.display_name}: {transcript.decision}")
    print_result(_format_speaker_lines(transcript, label_options) or transcript.text)
    if len(transcript.speakers) > 1:
        for name, summary in transcript.speakers.items():
            print_note(_format_speaker_summary(name, summary))


def _format_speaker_summary(name: str, summary: SpeakerSummary) -> str:
    return (
        f"{name}: {summary.group or 'age unknown'}, {summary.route} route, "
        f"{summary.seconds:.1f} s, segments: {summary.segments}, words: {summary.words} "
        f"({summary.distinct_words} distinct, {summary.words_per_minute:.0f} per minute, "
        f"{summary.words_per_segment:.1f} per segment)"
    )


def _format_speaker_lines(transcript: Transcript, label_options: Sequence[str]) -> str:
    """Return a line for each run of segments with one label; empty if no segment has a label."""
    from agerouter.formats.whisper_result import format_speaker_label

    lines = []
    for label, segments in itertools.groupby(
        transcript.segments, lambda segment: format_speaker_label(segment, label_options)
    ):
        if label:
            text = " ".join(segment.text for segment in segments)
            lines.append(f"{label}: {text}")
    return "\n".join(lines)
