"""Test the confidence intervals, and time scoring and SVM training, on large simulated data."""

import json
from pathlib import Path

import numpy as np

from agerouter.corpus import Utterance
from agerouter.evaluation.reports.blocks import Table, render_markdown
from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.measurement import describe_machine, measure_process
from agerouter.scoring.intervals import SpeakerBootstrap
from agerouter.training.classifier_augmentation import UNAUGMENTED
from agerouter.training.classifier_dataset import FeatureDataset, select_training_clips
from agerouter.training.svm import SvmFitter
from agerouter.types.age import CLASSES

TRIAL_COUNT = 1000
SPEAKER_COUNTS = (5, 10, 20, 50, 200)
# The population values of the simulation, in per cent and in points.
TRUE_WER = 25
TRUE_WER_CHANGE = -7.5
HYPOTHESIS_COUNT = 100_000
CLIP_COUNT = 75_000  # ten times the public corpora
FEATURE_COUNT = 6373  # the size of ComParE
ROWS_PER_CLIP = 4  # more augmented copies than any real corpus gets


def benchmark_statistics(context: BenchmarkContext) -> str:
    """Report the coverage of the 95% intervals, and the cost of scoring and of SVM training."""
    coverage_rows = [
        [speaker_count, *simulate_interval_coverage(speaker_count, TRIAL_COUNT)]
        for speaker_count in SPEAKER_COUNTS
    ]
    coverage_table = Table(
        f"The 95% intervals, in {TRIAL_COUNT} simulated experiments",
        ["Simulated speakers", "Intervals that hold the true WER (%)", "The true change (%)"],
        coverage_rows,
    )
    return render_markdown([coverage_table, _build_cost_table(context)])


def simulate_interval_coverage(speaker_count: int, trial_count: int) -> tuple[float, float]:
    """Measure how often the bootstrap intervals contain the true values.

    The simulated speakers differ in their clip count, their WER (mean 25%) and their relative
    improvement (mean 30%).

    Args:
        speaker_count: The number of speakers in each experiment. It also seeds the simulation.
        trial_count: The number of experiments.

    Returns:
        The percentage of intervals that contain TRUE_WER, and that contain TRUE_WER_CHANGE.
    """
    rng = np.random.default_rng(speaker_count)
    wer_hit_count = 0
    change_hit_count = 0
    for _ in range(trial_count):
        clip_speakers = np.repeat(np.arange(speaker_count), rng.integers(5, 25, speaker_count))
        word_counts = rng.integers(3, 15, len(clip_speakers))
        error_rates = rng.beta(2, 6, speaker_count)[clip_speakers]
        baseline_errors = rng.binomial(word_counts, error_rates)
        remaining_fractions = rng.beta(7, 3, speaker_count)[clip_speakers]
        improved_errors = rng.binomial(baseline_errors, remaining_fractions)
        error_counts = np.column_stack([baseline_errors, improved_errors])
        bootstrap = SpeakerBootstrap(list(map(str, clip_speakers)), word_counts, error_counts)
        if _contains_value(bootstrap.compute_interval(0), TRUE_WER):
            wer_hit_count += 1
        if _contains_value(bootstrap.compute_interval(1, 0), TRUE_WER_CHANGE):
            change_hit_count += 1
    return 100 * wer_hit_count / trial_count, 100 * change_hit_count / trial_count


def train_on_simulated_features(clip_count: int) -> None:
    """Fit the SVM for one value of C, on random features of `clip_count` clips."""
    clips = [
        Utterance(
            str(index),
            Path(str(index)),
            speaker=str(index // 10),
            group=CLASSES[index // 10 % 3],
            corpus=str(index // 30 % 4),
        )
        for index in range(clip_count)
    ]
    row_clips = []
    for clip in select_training_clips(clips):
        row_clips += [clip] * ROWS_PER_CLIP
    row_count = len(row_clips)
    features = np.random.default_rng(0).standard_normal((row_count, FEATURE_COUNT), np.float32)
    features[:, :100] += np.array([CLASSES.index(clip.group) for clip in row_clips])[:, None]
    dataset = FeatureDataset(row_clips, [UNAUGMENTED] * row_count, features)
    SvmFitter(dataset).fit(1 / FEATURE_COUNT, dataset.select_rows(np.arange(row_count) % 2 == 0))


def _contains_value(interval: tuple[float, float] | None, value: float) -> bool:
    return interval is not None and interval[0] <= value <= interval[1]


def _build_cost_table(context: BenchmarkContext) -> Table:
    """Measure the time and memory of scoring and of SVM training, each in a new process."""
    manifest_path, hypotheses_path = _write_simulated_hypotheses(context)
    scoring_arguments = ["-m", "agerouter", "score", manifest_path, hypotheses_path]
    scoring_arguments += ["-o", context.temporary_directory / "scored"]
    training_code = f"import {__name__} as module; module.train_on_simulated_features({CLIP_COUNT})"
    jobs: dict[str, list[object]] = {
        f"Scoring {HYPOTHESIS_COUNT:,} hypotheses of one system": scoring_arguments,
        f"One C of the classifier, on {CLIP_COUNT:,} simulated clips": ["-c", training_code],
    }
    rows = []
    for name, arguments in jobs.items():
        process = measure_process(arguments, {"OMP_NUM_THREADS": str(context.thread_count)})
        rows.append([name, process.seconds, process.peak_megabytes])
    machine = describe_machine(context.thread_count, "cpu", "scikit-learn")
    title = f"At the sizes that experiments reach. {machine}"
    return Table(title, ["Job", "Seconds", "Peak memory (MB)"], rows)


def _write_simulated_hypotheses(context: BenchmarkContext) -> tuple[Path, Path]:
    """Write a manifest and a hypothesis file, and return their paths.

    Each sentence is drawn anew from the words of the context's manifest, so that none repeats.
    """
    rng = np.random.default_rng(0)
    vocabulary = np.array(" ".join(str(clip.text) for clip in context.english_clips).split())
    manifest_path = context.temporary_directory / "simulated.jsonl"
    hypotheses_path = context.temporary_directory / "hypotheses.txt"
    with (
        manifest_path.open("w", encoding="utf-8") as manifest_file,
        hypotheses_path.open("w", encoding="utf-8") as hypotheses_file,
    ):
        for index in range(HYPOTHESIS_COUNT):
            reference_words, substitutes = rng.choice(vocabulary, (2, rng.integers(4, 17)))
            speaker_index = index // 50
            record = {
                "id": index,
                "text": " ".join(reference_words),
                "language": "en",
                "speaker": speaker_index,
                "age": 5 + speaker_index % 80,
                "sex": "fm"[speaker_index % 2],
            }
            print(json.dumps(record), file=manifest_file)
            is_substituted = rng.random(len(reference_words)) < 0.2
            hypothesis_words = np.where(is_substituted, substitutes, reference_words)
            print(index, *hypothesis_words, file=hypotheses_file)
    return manifest_path, hypotheses_path
