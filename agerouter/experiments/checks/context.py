"""The output of `agerouter run` as the checks use it: its router, its samples and their tables."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from agerouter.corpus import Utterance, read_manifest
from agerouter.corpus.splits import UNDECODED_TEXT_COLUMN, sample_evenly
from agerouter.errors import NoDataError
from agerouter.evaluation.reports.blocks import Notes, Table, describe_change, render_markdown
from agerouter.experiments.clips import (
    TYPICAL_CLIP_SECONDS,
    ClipKey,
    LoadedClips,
    has_verbatim_text,
    load_up_to_duration,
    partition_clips,
)
from agerouter.experiments.measurement import describe_machine
from agerouter.languages import find_language_code
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.router import Router, load
from agerouter.scoring import count_utterance_errors
from agerouter.training.validation import PairedErrorCounts, compute_dev_results
from agerouter.types.age import AgeGroup
from agerouter.types.span import Samples
from agerouter.types.transcript import Turn


class CheckContext:
    """The bundle and splits of a finished recipe.

    Args:
        run_directory: The output directory of `agerouter run`.
        clip_count: The size to which each sample is proportional.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Attributes:
        omissions: Descriptions of what the current check leaves out. The next table lists them.
    """

    def __init__(self, run_directory: Path, clip_count: int, device: str) -> None:
        self.run_directory = run_directory
        self.bundle_directory = run_directory / "bundle"
        self.clip_count = clip_count
        self.device = device
        self.router = load(self.bundle_directory, device=device)
        self.train_set = read_manifest(run_directory / "train.jsonl").utterances
        self.dev_set = read_manifest(run_directory / "dev.jsonl").utterances
        self.test_set = read_manifest(run_directory / "test.jsonl").utterances
        self.omissions: list[str] = []

    @functools.cached_property
    def full_test_set(self) -> list[Utterance]:
        """The test set, with the texts that the recipe's `decoded_words` removed."""
        return [
            replace(clip, text=clip.text or clip.extra.get(UNDECODED_TEXT_COLUMN))
            for clip in self.test_set
        ]

    @functools.cached_property
    def language(self) -> str:
        """The most frequent language of the test texts, in which words are scored."""
        counts = Counter(find_language_code(clip.language) for clip in self.test_set if clip.text)
        return max(filter(None, counts), key=counts.__getitem__, default="en")

    def unload_models(self) -> None:
        """Free the memory of the router's models, until they are next used."""
        self.router = load(self.bundle_directory, device=self.device)

    def is_in_main_language(self, clip: Utterance) -> bool:
        """Return whether `clip` is in `self.language`, or declares no language."""
        return find_language_code(clip.language or self.language) == self.language

    def select_test_clips(self, *groups: AgeGroup) -> list[Utterance]:
        """Return the test clips of `groups` that have a text in `self.language`.

        A group without such a clip is added to `omissions`.

        Raises:
            NoDataError: If no group has such a clip.
        """
        clips = [
            clip
            for clip in self.test_set
            if clip.text and clip.group in groups and self.is_in_main_language(clip)
        ]
        present_groups = {clip.group for clip in clips}
        missing_groups = [group for group in groups if group not in present_groups]
        message = f"the test set has no {' or '.join(missing_groups)} clip with a text"
        if not clips:
            raise NoDataError(message)
        if missing_groups:
            self.omissions.append(message)
        return clips

    def list_verbatim_clips(self) -> list[Utterance]:
        """Return the clips of `full_test_set` that have a verbatim text in `self.language`."""
        return [
            clip
            for clip in self.full_test_set
            if clip.text and has_verbatim_text(clip) and self.is_in_main_language(clip)
        ]

    def list_calls(self) -> list[list[Utterance]]:
        """Return the rows, in order, of up to `clip_count` files whose rows each name a channel.

        Raises:
            NoDataError: If the test set has no such file.
        """
        rows = [clip for clip in self.full_test_set if clip.channel is not None and clip.text]
        calls = list(partition_clips(rows, lambda row: str(row.audio)).values())[: self.clip_count]
        if not calls:
            raise NoDataError("the test set has no recording with a speaker on each channel")
        return [sorted(call_rows, key=lambda row: row.start or 0) for call_rows in calls]

    def load_sample(self, clips: Sequence[Utterance], size_factor: float = 1.0) -> LoadedClips:
        """Load `size_factor` times `clip_count` of `clips`, from each speaker in turn.

        The sample has fewer clips if they are longer than TYPICAL_CLIP_SECONDS.
        """
        sample_size = max(1, round(size_factor * self.clip_count))
        selected_clips = sample_evenly(clips, sample_size)
        return load_up_to_duration(selected_clips, sample_size * TYPICAL_CLIP_SECONDS)

    def load_stratified_sample(
        self, clips: Sequence[Utterance], get_key: ClipKey, size_factor: float
    ) -> LoadedClips:
        """Load a sample of `clips` for each value of `get_key`, as `load_sample` does."""
        sample: LoadedClips = {}
        for stratum in partition_clips(clips, get_key).values():
            sample |= self.load_sample(stratum, size_factor)
        return sample

    def route_recordings(
        self, recordings: Iterable[Samples], language: str | None = None
    ) -> list[list[Turn]]:
        """Return the turns that `transcribe` finds in each of `recordings`, given `language`.

        A recording that the router rejects has no turns.
        """
        router = self.router
        options = router.parse_options(language=language)

        def find_turns(samples: Samples, _: object) -> list[Turn]:
            routed_turns = router.route_recording(
                AnalyzedRecording(samples), options, always_detect_language=True
            )
            return [routed_turn.turn for routed_turn in routed_turns]

        results = router.map_recordings(find_turns, recordings, lambda samples: samples)
        return [result if isinstance(result, list) else [] for result in results]

    def count_paired_errors(
        self, clips: Iterable[Utterance], first_texts: Iterable[str], second_texts: Iterable[str]
    ) -> list[PairedErrorCounts]:
        """Score two systems' texts of each of `clips`, in `self.language`."""
        paired_errors = []
        for clip, first_text, second_text in zip(clips, first_texts, second_texts, strict=True):
            first_errors = count_utterance_errors(clip, first_text, self.language)
            second_errors = count_utterance_errors(clip, second_text, self.language)
            paired_errors.append(PairedErrorCounts(clip, first_errors, second_errors))
        return paired_errors

    def render_comparison(
        self,
        title: str,
        system_names: Sequence[str],
        paired_errors: Sequence[PairedErrorCounts],
        *row_keys: ClipKey,
    ) -> str:
        """Render the WERs of two systems, and their difference with an interval over speakers.

        Args:
            title: The description of the measurement.
            system_names: The column headings of the two systems.
            paired_errors: The errors of both systems on each clip.
            *row_keys: Each value of each of these functions gets a row.

        Returns:
            The Markdown table.
        """
        rows = []
        for get_key in row_keys:
            for name, result in compute_dev_results(paired_errors, get_key).items():
                change = describe_change(result.wer_change, result.change_interval)
                rows.append(
                    [name, result.speakers, result.words, result.baseline_wer, result.wer, change]
                )
        header = ["Speech", "Speakers", "Words", *system_names, "Change"]
        return self.render_table(title, header, rows)

    def render_table(
        self,
        title: str,
        header: Sequence[str],
        rows: Sequence[Sequence[object]],
        label_column_count: int = 1,
    ) -> str:
        """Render a check's table, followed by `omissions`, which is then cleared.

        Args:
            title: The description of the measurement, to which the setup is appended.
            header: The column headings.
            rows: The values.
            label_column_count: The number of leading columns that hold text, and not numbers.

        Returns:
            The Markdown.

        Raises:
            NoDataError: If `rows` is empty.
        """
        if not rows:
            raise NoDataError("no clip that it needs could be used")
        table = Table(f"{title}. {self.describe_setup()}", header, rows, label_column_count)
        notes = [Notes("Left out:", list(dict.fromkeys(self.omissions)))] if self.omissions else []
        self.omissions.clear()
        return render_markdown([table, *notes])

    def describe_setup(self) -> str:
        """Return the sentences that name the model, precision, sample size and machine."""
        engine = self.router.models.engine
        machine = describe_machine(torch.get_num_threads(), engine.backend.name)
        return (
            f"The bundle on {Path(engine.source).name}, in {engine.settings['precision']}, with "
            f"--clips {self.clip_count}. {machine}"
        )


def transcribe_texts(router: Router, recordings: Iterable[Samples], **options: Any) -> list[str]:
    """Return the text of each of `recordings`, or "" if `router` rejects it.

    `options` are those of `Router.transcribe_all`.
    """
    results = router.transcribe_all(recordings, **options)
    return [getattr(result, "text", "") for result in results]


def compute_percentage(conditions: Iterable[bool]) -> float | None:
    """Return the percentage of `conditions` that are true, or None if there are none at all."""
    counts = Counter(conditions)
    return 100 * counts[True] / counts.total() if counts else None
