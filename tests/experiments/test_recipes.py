import json
import socket
import threading
from collections import Counter

import pytest
from audio_factories import REPOSITORY_ROOT, TINY_WHISPER, write_corpus

from agerouter.corpus import read_manifest
from agerouter.engines.base import LocalRecognizer
from agerouter.errors import AgeRouterError
from agerouter.evaluation import report_writer
from agerouter.evaluation.results import read_results
from agerouter.evaluation.utterances import read_scored_utterances
from agerouter.experiments.recipes import run_experiment
from agerouter.speakers.features import FeatureExtractor
from agerouter.training.corpora import prepare_splits
from agerouter.training.recipe import Recipe, read_recipe
from agerouter.training.svm import SvmFitter
from agerouter.training.trainer import Trainer

SAMPLE_MANIFEST = REPOSITORY_ROOT / "examples/sample.csv"
RECIPE_TOML = f"""
base_model = "{TINY_WHISPER}"
manifest = "all.jsonl"
classifiers = ["egemaps"]
routes.child = {{ epochs = 2, rank = 1, dev_clips = 1 }}
routes.elderly = {{ epochs = 1 }}
"""
# The function that does the work of each stage, as its owner and its attribute name.
STAGE_FUNCTIONS = {
    "features": (FeatureExtractor, "extract_features"),
    "sweep": (SvmFitter, "fit"),
    "adapter": (Trainer, "train_step"),
    "decode": (LocalRecognizer, "transcribe_chunks"),
    "report": (report_writer, "render_reports"),
}
INTERRUPTED_CALL_NUMBERS = {"features": 5, "sweep": 9, "adapter": 2, "decode": 1, "report": 1}


class StageMonitor:
    """Counts the calls of STAGE_FUNCTIONS, and interrupts each of `pending_interrupts` once."""

    def __init__(self, monkeypatch):
        self.call_counts = Counter()
        self.pending_interrupts = {}  # the number of the call to interrupt, by stage
        self._lock = threading.Lock()
        for stage, (owner, name) in STAGE_FUNCTIONS.items():
            monkeypatch.setattr(owner, name, self._wrap_function(stage, getattr(owner, name)))

    def _wrap_function(self, stage, function):
        def record_call(*arguments):
            is_empty_batch = stage in ("features", "decode") and not arguments[1]
            with self._lock:
                if not is_empty_batch:
                    self.call_counts[stage] += 1
                if self.call_counts[stage] == self.pending_interrupts.get(stage):
                    del self.pending_interrupts[stage]
                    raise KeyboardInterrupt
            return function(*arguments)

        return record_call


def write_empty_corpus(directory, header, rows):
    """Write a CSV manifest of `rows`, and an empty audio file named by each row's first value."""
    lines = [header]
    for row in rows:
        (directory / row[0]).touch()
        lines.append(",".join(map(str, row)))
    manifest_path = directory / "manifest.csv"
    manifest_path.write_text("\n".join(lines) + "\n")
    return manifest_path


@pytest.mark.slow
def test_run_experiment_resumes_interrupted_stages_and_repeats_only_changed_ones(
    tmp_path, monkeypatch
):
    manifest_path = write_corpus(tmp_path, "all.jsonl", range(5), ["child", "adult"])
    (tmp_path / "recipe.toml").write_text(RECIPE_TOML)
    monitor = StageMonitor(monkeypatch)

    def run_in_directory(name):
        monkeypatch.setenv("AGEROUTER_CACHE", str(tmp_path / f"{name}-cache"))
        reports = list(map(str, run_experiment(read_recipe(tmp_path), tmp_path / name, [])))
        return reports, (tmp_path / name / "test/results.json").read_text()

    expected_output = run_in_directory("uninterrupted")
    expected_call_counts = monitor.call_counts.copy()
    reports, results_json = expected_output
    assert "elderly adapter was not trained" in "".join(reports)
    assert str(tmp_path) not in results_json
    assert socket.gethostname() + '"' not in results_json

    monitor.call_counts.clear()
    monitor.pending_interrupts.update(INTERRUPTED_CALL_NUMBERS)
    for _ in INTERRUPTED_CALL_NUMBERS:
        with pytest.raises(KeyboardInterrupt):
            run_in_directory("interrupted")
    assert run_in_directory("interrupted") == expected_output
    # Only the work in progress is repeated: one step, or the batches of the running threads.
    repeated_call_counts = monitor.call_counts - expected_call_counts
    assert repeated_call_counts.pop("adapter") == 1
    assert repeated_call_counts.pop("report") == 1
    assert repeated_call_counts <= expected_call_counts

    # A changed test transcript is only scored again.
    monitor.call_counts.clear()
    monitor.pending_interrupts.clear()
    first_test_line = (tmp_path / "interrupted/test.jsonl").read_text().splitlines()[0]
    test_speaker = json.loads(first_test_line)["speaker"]
    lines = manifest_path.read_text().splitlines(keepends=True)
    lines = [line.replace("dog", "cat") if test_speaker in line else line for line in lines]
    manifest_path.write_text("".join(lines))
    assert run_in_directory("interrupted") != expected_output
    assert monitor.call_counts == {"report": 1}

    # A changed epoch count retrains only the adapter.
    (tmp_path / "recipe.toml").write_text(RECIPE_TOML.replace("epochs = 2", "epochs = 1"))
    run_in_directory("interrupted")
    assert monitor.call_counts["adapter"] == 1
    assert monitor.call_counts["sweep"] == 0


def test_prepare_splits_one_manifest_is_stratified_by_group_and_sex(tmp_path):
    rows = []
    for index in range(120):
        speaker = index // 2
        rows.append((f"{index}.wav", speaker, (7, 30, 70)[speaker % 3], "fm"[speaker % 2]))
    manifest_path = write_empty_corpus(tmp_path, "audio,speaker,age,sex", rows)
    splits = prepare_splits(Recipe(manifest=manifest_path, seed=0), [])
    reseeded_splits = prepare_splits(Recipe(manifest=manifest_path, seed=1), [])
    for split_name, expected_count in (("train", 12), ("dev", 4), ("test", 4)):
        clip_counts = Counter((clip.group, clip.sex) for clip in splits[split_name])
        assert list(clip_counts.values()) == [expected_count] * 6
    assert splits["test"] != reseeded_splits["test"]
    assert sum(map(len, splits.values())) == len(read_manifest(manifest_path).utterances)


def test_prepare_splits_small_corpus_keeps_five_dev_speakers_in_every_fold(tmp_path):
    rows = [(f"{index}.wav", index, 7) for index in range(15)]
    recipe = Recipe(manifest=write_empty_corpus(tmp_path, "audio,speaker,age", rows), folds=5)
    folds = [prepare_splits(recipe, [], fold_index) for fold_index in range(5)]
    assert {tuple(map(len, fold.values())) for fold in folds} == {(7, 5, 3)}
    assert len({clip.speaker for fold in folds for clip in fold["test"]}) == 15


def test_prepare_splits_too_few_speakers_names_manifest():
    recipe = read_recipe(REPOSITORY_ROOT / "recipes/template", manifest=SAMPLE_MANIFEST)
    with pytest.raises(AgeRouterError, match=r"sample\.csv: no speaker is left"):
        prepare_splits(recipe, [])


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("classifiers = ['encoder']", "name the data once"),
        ("splits = '.'", "--corpora"),
        ("manifest = 'm.csv'", "no classifier"),
        ("routes.chlid.epochs = 1", "chlid"),
        ("networks.vit.epoks = 1", "epoks"),
        ("manifest = 'm.csv'\nclassifiers = ['vit']\nnetworks.vit.target = 'sex'", "of age"),
        ("seed = ", "not TOML"),
    ],
)
def test_read_recipe_invalid_setting_is_named(tmp_path, content, expected_message):
    (tmp_path / "recipe.toml").write_text(content)
    with pytest.raises(AgeRouterError, match=expected_message):
        read_recipe(tmp_path)


def test_run_template_works_outside_repository(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "--manifest corpus.csv" in cli("run", "-o", "out").err
    assert "mine: no such recipe" in cli("run", "mine", "-o", "out").err
    assert "no speaker is left" in cli("run", "--manifest", SAMPLE_MANIFEST, "-o", "out").err
    assert read_recipe(tmp_path / "out").classifiers == ("encoder",)


@pytest.mark.slow
def test_run_folds_and_seeds_test_each_speaker_once_and_are_summarized(tmp_path, cli):
    manifest_path = write_corpus(tmp_path, "all.jsonl", range(4), ["child", "adult"])
    clip_ids = [clip.id for clip in read_manifest(manifest_path).utterances]
    (tmp_path / "other.txt").write_text("".join(f"{clip_id} our dog\n" for clip_id in clip_ids[1:]))
    (tmp_path / "recipe.toml").write_text(
        'manifest = "all.jsonl"\nclassifiers = ["egemaps"]\nfolds = 2\nseeds = [3, 4]\n'
        'beside = { other = "other.txt" }'
    )
    output_directory = tmp_path / "out"
    result = cli("run", tmp_path, "--base-model", "tiny", "-o", output_directory)
    assert result.status == 1
    assert "no hypothesis for 1 row" in result.err
    assert "Base model: openai/whisper-tiny" in result.out[-2000:]
    utterances = read_scored_utterances(output_directory / "test/utterances.jsonl")
    assert sorted(utterance.id for utterance in utterances) == sorted(clip_ids)
    results = read_results(output_directory / "test/results.json")
    assert list(results.repeats) == ["3", "4"]
    assert results.groups["all"].missing == {"other": 1}
    assert "Cross-validated in 2 folds" in cli("report", output_directory).out
    assert "mean and standard deviation" in (output_directory / "test/results.md").read_text()


def test_run_manifest_named_like_split_is_not_overwritten(tmp_path, cli):
    content = '{"audio": "a.wav"}\n'
    (tmp_path / "train.jsonl").write_text(content)
    result = cli("run", "--manifest", tmp_path / "train.jsonl", "-o", tmp_path)
    assert "would overwrite this input" in result.err
    assert (tmp_path / "train.jsonl").read_text() == content
