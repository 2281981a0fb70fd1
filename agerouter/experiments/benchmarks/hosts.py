"""Measure the child route inside other libraries: as an exported model, and through `wrap`."""

import statistics
from collections.abc import Mapping
from typing import Any

from agerouter.bundle.schema import BundleSettings
from agerouter.bundle.store import Bundle
from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.benchmarks.peers import (
    PEER_PACKAGES,
    can_run_in_faster_whisper,
    export_model,
)
from agerouter.experiments.benchmarks.processes import create_peer_job
from agerouter.experiments.benchmarks.tables import render_benchmark_table
from agerouter.experiments.benchmarks.whisper_peers import load_faster_whisper_model
from agerouter.experiments.benchmarks.workloads import count_total_errors, list_audio_paths
from agerouter.experiments.clips import (
    TYPICAL_CLIP_SECONDS,
    get_corpus_name,
    load_up_to_duration,
    partition_clips,
)
from agerouter.experiments.measurement import CallTiming, time_call
from agerouter.integrations.results import extract_text
from agerouter.integrations.wrapper import wrap
from agerouter.pipeline.router import load
from agerouter.types.age import AgeGroup
from agerouter.types.decision import BASELINE_ROUTE, Decision
from agerouter.types.span import Samples

# By the name of a table's row: the system, and the export format that it loads.
WHISPER_EXPORT_TARGETS = {
    "faster-whisper int8": ("faster-whisper", "ctranslate2"),
    "transformers": ("transformers-whisper", "transformers"),
}
PARAKEET_EXPORT_TARGETS = {"transformers": ("transformers-parakeet", "transformers")}
GREEDY_OPTIONS = {"beam_size": 1}  # for faster-whisper


def benchmark_exports(context: BenchmarkContext) -> str:
    """Report children's WER with the exported baseline and child route, in each library."""
    clips = list(context.load_short_clips(context.clip_count, [AgeGroup.CHILD]))
    bundle = Bundle.open(context.bundle)
    is_whisper_format = can_run_in_faster_whisper(bundle)
    targets = WHISPER_EXPORT_TARGETS if is_whisper_format else PARAKEET_EXPORT_TARGETS
    rows = []
    for name, (system, export_format) in targets.items():
        errors = []
        for route in (BASELINE_ROUTE, AgeGroup.CHILD):
            model_path = export_model(context, bundle, route, export_format)
            job = create_peer_job(context, system, model_path)
            texts = job.load_system()(list_audio_paths(clips))
            errors.append(count_total_errors(clips, texts))
        baseline_errors, child_errors = errors
        rows.append([name, baseline_errors.words, baseline_errors.wer, child_errors.wer])
    title = f"Children's WER (%) in other engines, greedy, on {len(clips)} clips"
    header = ["Engine", "Words", "Stock", "Exported child model"]
    return render_benchmark_table(context, title, header, rows, PEER_PACKAGES)


def benchmark_wrapping(context: BenchmarkContext) -> str:
    """Report the time that `wrap` adds to the adults' clips that it leaves to the host."""
    import whisper

    whisper_bundle = _open_whisper_bundle(context)
    checkpoint_path = export_model(context, whisper_bundle, BASELINE_ROUTE, "openai")
    faster_whisper_model = _load_in_faster_whisper(context, whisper_bundle)
    openai_model = whisper.load_model(str(checkpoint_path), context.device)
    hosts: dict[str, tuple[Any, Mapping[str, Any]]] = {
        "faster-whisper int8": (faster_whisper_model, GREEDY_OPTIONS),
        "openai-whisper": (openai_model, {"fp16": False}),
    }
    router = load(context.bundle, device=context.device)
    clips = list(context.load_short_clips(context.clip_count, [AgeGroup.ADULT]).values())
    rows = []
    for name, (host, options) in hosts.items():
        call_pairs = _time_baseline_calls(host, wrap(host, child=router), clips, options)
        if not call_pairs:
            continue
        host_ms = 1000 * statistics.fmean(host_call.seconds for host_call, _ in call_pairs)
        wrapped_ms = 1000 * statistics.fmean(wrapped_call.seconds for _, wrapped_call in call_pairs)
        matches = [
            host_call.result == wrapped_call.result for host_call, wrapped_call in call_pairs
        ]
        overhead = 100 * wrapped_ms / host_ms - 100
        row = [name, len(matches), matches.count(True), round(host_ms), round(wrapped_ms), overhead]
        rows.append(row)
    title = "`wrap` with child=load(), on adults' clips, greedy, with English given"
    header = ["Host", "Clips", "The same text", "Plain (ms)", "Wrapped (ms)", "Added (%)"]
    return render_benchmark_table(context, title, header, rows, PEER_PACKAGES)


def benchmark_wrapped_turbo(context: BenchmarkContext) -> str:
    """Report children's WER and time in faster-whisper's turbo, with and without `wrap`.

    About the same duration of audio is drawn from each corpus.
    """
    host = _load_in_faster_whisper(context, Bundle.open("turbo"))
    router = load(context.bundle, device=context.device)
    decisions: list[Decision] = []
    wrapped_host = wrap(host, child=router, on_decision=decisions.append)
    child_clips = [clip for clip in context.english_clips if clip.group == AgeGroup.CHILD]
    rows = []
    for corpus, corpus_clips in partition_clips(child_clips, get_corpus_name).items():
        clips = load_up_to_duration(corpus_clips, context.clip_count * TYPICAL_CLIP_SECONDS)
        warm_up_samples = next(iter(clips.values()))
        router.transcribe(warm_up_samples, route="child")
        _time_host_call(wrapped_host, warm_up_samples, GREEDY_OPTIONS)
        decisions.clear()
        errors = []
        durations = []
        for model in (host, wrapped_host):
            calls = [_time_host_call(model, samples, GREEDY_OPTIONS) for samples in clips.values()]
            errors.append(count_total_errors(list(clips), [call.result for call in calls]))
            durations.append(sum(call.seconds for call in calls))
        host_errors, wrapped_errors = errors
        routed_count = sum(1 for decision in decisions if decision.route != BASELINE_ROUTE)
        row = [corpus, len(clips), routed_count, host_errors.words]
        rows.append([*row, host_errors.wer, wrapped_errors.wer, *durations])
    title = (
        "Children through faster-whisper's turbo, alone and with child=load(), greedy, in English"
    )
    header = ["Corpus", "Clips", "Routed", "Words", "WER alone (%)", "WER wrapped (%)"]
    header += ["Seconds alone", "Seconds wrapped"]
    return render_benchmark_table(context, title, header, rows, ("faster-whisper", "ctranslate2"))


def _open_whisper_bundle(context: BenchmarkContext) -> Bundle:
    """Return the context's bundle, or an empty one on the Whisper that detects its languages."""
    bundle = Bundle.open(context.bundle)
    language_model = bundle.settings.multilingual_model
    if language_model:
        return Bundle(bundle.directory, BundleSettings(base_model=language_model), {})
    return bundle


def _load_in_faster_whisper(context: BenchmarkContext, bundle: Bundle) -> Any:
    model_path = export_model(context, bundle, BASELINE_ROUTE, "ctranslate2")
    return load_faster_whisper_model(str(model_path), context.device, context.thread_count)


def _time_baseline_calls(
    host: Any, wrapped_host: Any, clips: list[Samples], options: Mapping[str, Any]
) -> list[tuple[CallTiming[str], CallTiming[str]]]:
    """Call both models alternately, and return their calls on clips routed to the baseline."""
    call_pairs = []
    for samples in [clips[0], *clips]:
        host_call = _time_host_call(host, samples, options)
        wrapped_call = _time_host_call(wrapped_host, samples, options)
        if wrapped_host.last_decision.route == BASELINE_ROUTE:
            call_pairs.append((host_call, wrapped_call))
    return call_pairs[1:]  # the first call loads the classifier


def _time_host_call(model: Any, samples: Samples, options: Mapping[str, Any]) -> CallTiming[str]:
    def transcribe_samples(audio: Samples) -> str:
        return extract_text(model.transcribe(audio, language="en", temperature=0, **options))

    return time_call(transcribe_samples, samples)
