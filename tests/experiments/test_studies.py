"""The papers' recipes on a few synthetic clips, which shows only that every table is built."""

import pytest
from audio_factories import TINY_WHISPER
from table_parsing import parse_table_rows

from agerouter.experiments.recipes import run_experiment
from agerouter.experiments.studies import ku
from agerouter.speakers.neural.config import NETWORK_NAMES
from agerouter.training import network_fitting, networks
from agerouter.training.recipe import read_recipe


@pytest.fixture
def run_short_recipe(demographic_manifests, tmp_path, monkeypatch):
    """Run a recipe of the given TOML lines with one-epoch networks, and return its last report."""
    monkeypatch.setattr(network_fitting, "STANDARDIZATION_WINDOW_COUNT", 8)
    monkeypatch.setattr(network_fitting, "MIN_STEPS_PER_EPOCH", 1)

    def run_recipe_lines(*extra_lines):
        lines = [f"{name} = '{path}'" for name, path in vars(demographic_manifests).items()]
        for name in NETWORK_NAMES:
            lines.append(f"networks.{name} = {{ epochs = 1, batch_size = 6, augment = false }}")
        (tmp_path / "recipe.toml").write_text("\n".join([*lines, *extra_lines]))
        outputs = run_experiment(read_recipe(tmp_path), tmp_path / "out", [])
        return [output for output in outputs if isinstance(output, str)][-1]

    return run_recipe_lines


@pytest.mark.parametrize(
    ("study", "expected_fragments"),
    [
        ("ku", ["(88.2)", "(82.0)", "picked by pca-cnn", "by random clip", "65-69"]),
        ("zhang", ["(78.4)", "(84.5)", "30-34 female"]),
        ("ijaz", ["(98.4)", "k nearest neighbours", "No MFCCs"]),
    ],
)
@pytest.mark.slow
def test_run_study_report_includes_published_values(
    run_short_recipe, tmp_path, monkeypatch, study, expected_fragments
):
    monkeypatch.setattr(ku, "GRID_NETWORKS", ("cnn1d", "vit"))
    report = run_short_recipe(f"study = '{study}'")
    for fragment in [*expected_fragments, "How the data differ"]:
        assert fragment in report
    assert (tmp_path / "out/paper.md").read_text() == report + "\n"


def test_run_study_full_settings_uses_published_settings(run_short_recipe, monkeypatch):
    def interrupt_training(config, *_):
        raise KeyboardInterrupt(config)

    monkeypatch.setattr(networks, "fit_network", interrupt_training)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        run_short_recipe("study = 'ku'", "full_settings = true")
    [config] = interrupt.value.args
    assert config.network == "resnet50"
    assert config.features == "mel"
    assert config.learning_rate == 1e-4
    assert config.batch_size == 64
    assert config.epochs == 100


@pytest.mark.slow
def test_build_leaderboard_ranks_copied_and_trained_classifiers(
    run_short_recipe, enabled_route_bundle
):
    report = run_short_recipe(
        f"classifiers_of = '{enabled_route_bundle}'",
        f"routes_of = '{enabled_route_bundle}'",
        f"base_model = '{TINY_WHISPER}'",
        "classifiers = ['ctpf']",
        "leaderboard = true",
    )
    rows = parse_table_rows(report)
    classifier_rows = rows[2:5]
    reference_rows = rows[5:7]
    assert {row[0] for row in classifier_rows} == {"encoder", "opensmile", "ctpf"}
    assert [row[0] for row in reference_rows] == ["baseline", "oracle"]
    uars = [float(row[2]) for row in classifier_rows]
    assert uars == sorted(uars, reverse=True)
    for *_, latency_ms, kilobytes in classifier_rows:
        assert float(latency_ms) > 0
        assert float(kilobytes) > 0
