"""The `classify` command."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import agerouter
from agerouter.cli import options
from agerouter.cli.output import ErrorCollector, print_record, print_result
from agerouter.errors import AudioError

if TYPE_CHECKING:
    from agerouter.types.decision import Decision


def classify_audio(
    audio: options.AudioPaths,
    bundle: options.BundleName = None,
    language: options.Language = None,
    age: options.Age = None,
    groups: options.Groups = None,
    same_speaker: options.SameSpeaker = False,
    classifier: options.ClassifierName = None,
    base_model: options.BaseModel = None,
    device: options.Device = "auto",
    jsonl: options.Jsonl = False,
) -> None:
    """Print the route that each recording would take, without transcribing it."""
    from agerouter.corpus.inputs import InputRecording, expand_inputs
    from agerouter.pipeline.batch import BatchTranscriber
    from agerouter.types.decision import SEX_ONLY_DECISION

    router = agerouter.load(
        bundle, device=device, classifier=classifier, base_model=base_model, groups=groups
    )
    is_fine_grained = router.classifier in router.bundle.settings.fine_grained_classifiers
    predicts_age = router.bundle.settings.predicts_age(router.classifier)
    entries = list(expand_inputs(audio))
    recordings = [entry for entry in entries if isinstance(entry, InputRecording)]
    routing_options = router.parse_options(language=language, age=age)
    transcriber = BatchTranscriber(
        router, routing_options, stdin_audio=options.read_stdin_audio(audio)
    )
    decisions: Iterator[Decision | AudioError] = itertools.repeat(SEX_ONLY_DECISION)
    if predicts_age:
        if same_speaker:
            transcriber = transcriber.pool_speaker(recordings)
        decisions = transcriber.decide_routes(recordings)

    errors = ErrorCollector(jsonl)
    for entry in entries:
        if not isinstance(entry, InputRecording):
            errors.report_error({"audio": entry.audio}, entry.error)
            continue
        decision = next(decisions)
        if isinstance(decision, AudioError):
            errors.report_error(entry.identifying_fields, decision)
            continue
        try:
            classes = router.describe(transcriber.get_audio(entry)) if is_fine_grained else {}
        except AudioError as error:
            errors.report_error(entry.identifying_fields, error)
            continue
        if jsonl:
            record: dict[str, Any] = entry.identifying_fields | asdict(decision)
            if is_fine_grained:
                record["classes"] = classes
            print_record(record)
        else:
            summary = _format_summary(classes, decision if predicts_age else None)
            print_result(f"{entry.display_name}: {summary}")
    errors.exit_if_failed()


def _format_summary(class_probabilities: Mapping[str, float], decision: Decision | None) -> str:
    """Join the most probable class and the decision. Without either, there was no speech."""
    from agerouter.types.decision import NO_SPEECH_DECISION

    parts = []
    if class_probabilities:
        top_class = max(class_probabilities, key=class_probabilities.__getitem__)
        parts.append(f"{top_class} ({class_probabilities[top_class]:.0%})")
    if decision:
        parts.append(str(decision))
    return "; ".join(parts) or NO_SPEECH_DECISION.reason
