import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from audio_factories import SAMPLE_PATH
from table_parsing import parse_table_rows

from agerouter.errors import AgeRouterError
from agerouter.experiments.benchmarks import (
    live,
    processes,
    random_models,
    router_systems,
    statistics,
    timing_job,
)
from agerouter.experiments.benchmarks.onnx_export import export_parakeet_to_onnx
from agerouter.experiments.measurement import ProcessMeasurement, measure_process


@pytest.fixture
def run_benchmark(cli, enabled_route_bundle, router, manifests, monkeypatch):
    """Run a benchmark, and return its `report` and its table's `rows` without the header.

    Jobs and commands run in this process, because each new process takes seconds to start.
    """

    def run_in_process(arguments, environment):
        _, module_name, *module_arguments = arguments
        if module_name == timing_job.__name__:
            output = timing_job.run_job_file(Path(*module_arguments))
        else:
            output = cli(*module_arguments).out.strip()
        return ProcessMeasurement(output, seconds=1.0, peak_megabytes=1)

    def run_named_benchmark(name):
        options = ["--bundle", enabled_route_bundle, "--clips", 1, "--minutes", 0.1, "--threads", 1]
        result = cli("benchmark", manifests.test, name, *options)
        assert result.status == 0, result.err
        assert "torch 2." in result.out
        return SimpleNamespace(report=result.out, rows=parse_table_rows(result.out)[2:])

    monkeypatch.setattr(processes, "measure_process", run_in_process)
    monkeypatch.setattr(router_systems, "_load_router", lambda _: router)
    return run_named_benchmark


@pytest.fixture
def small_model_shapes(monkeypatch):
    if not hasattr(pytest.importorskip("transformers"), "ParakeetForTDT"):
        pytest.skip("needs a transformers that has Parakeet")
    parakeet_config = random_models.PARAKEET_ENCODER_CONFIG | {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "subsampling_conv_channels": 8,
    }
    whisper_config = random_models.WHISPER_CONFIG | {
        "d_model": 64,
        "encoder_ffn_dim": 256,
        "decoder_ffn_dim": 256,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    monkeypatch.setattr(random_models, "PARAKEET_ENCODER_CONFIG", parakeet_config)
    monkeypatch.setattr(random_models, "WHISPER_CONFIG", whisper_config)


@pytest.mark.slow
def test_benchmark_short_clips_times_and_scores_every_system(run_benchmark, monkeypatch):
    pytest.importorskip("faster_whisper")
    monkeypatch.setenv("CT2_FORCE_CPU_ISA", "AVX2")
    result = run_benchmark("speed")
    names = [row[0] for row in result.rows]
    peer_speedups = [float(row[2]) for row in result.rows[:3]]
    wers = [float(row[-1]) for row in result.rows]
    assert "AVX2" in result.report
    assert names[2:] == ["openai-whisper", "agerouter", "agerouter, float32"]
    assert max(peer_speedups) == 1
    assert max(wers) < 30


@pytest.mark.slow
def test_benchmark_long_recording_scores_against_joined_texts(run_benchmark):
    pytest.importorskip("faster_whisper")
    result = run_benchmark("long")
    assert "0.1 minutes" in result.report
    assert max(float(row[-1]) for row in result.rows) < 60


@pytest.mark.slow
def test_benchmark_interfaces_all_have_equal_wer(run_benchmark):
    *interface_rows, startup_row = run_benchmark("interfaces").rows
    assert len(interface_rows) == 5
    assert len({row[-1] for row in interface_rows}) == 1
    assert "second start" in startup_row[0]


@pytest.mark.slow
def test_benchmark_server_latency_measures_each_load_condition(run_benchmark):
    rows = run_benchmark("server").rows
    assert [row[0].split()[0] for row in rows] == ["Alone", "Beside", "After"]
    assert min(int(row[2]) for row in rows) > 0


@pytest.mark.slow
def test_benchmark_scaling_more_files_take_longer(run_benchmark):
    small_job_row, large_job_row, all_routes_row = run_benchmark("scaling").rows
    assert float(large_job_row[1]) > float(small_job_row[1])
    assert "baseline, child" in all_routes_row[0]


@pytest.mark.slow
def test_benchmark_exports_scores_each_library(run_benchmark):
    pytest.importorskip("faster_whisper")
    rows = run_benchmark("exports").rows
    assert [row[1] for row in rows] == ["12", "12"]
    assert max(float(row[2]) for row in rows) < 30


@pytest.mark.slow
def test_benchmark_wrapping_adult_clip_keeps_host_text(run_benchmark):
    pytest.importorskip("faster_whisper")
    rows = run_benchmark("wrapping").rows
    assert [row[1:3] for row in rows] == [["1", "1"], ["1", "1"]]


@pytest.mark.slow
def test_benchmark_stream_delay_scores_stream_and_file(run_benchmark, router, monkeypatch):
    monkeypatch.setattr(live, "_load_router", lambda _: router)
    monkeypatch.setattr(live, "CHUNK_DURATIONS", [7.0])
    file_row, stream_row = run_benchmark("live").rows
    assert float(file_row[1]) < 20
    assert float(stream_row[1]) < 20
    assert float(stream_row[2]) > 0


@pytest.mark.slow
def test_benchmark_stream_memory_reports_resident_megabytes(run_benchmark, router, monkeypatch):
    monkeypatch.setattr(live, "_load_router", lambda _: router)
    _, megabytes = run_benchmark("endurance").rows[-1]
    assert int(megabytes) > 100


@pytest.mark.slow
def test_benchmark_statistics_measures_separate_processes(run_benchmark, monkeypatch):
    monkeypatch.setattr(statistics, "TRIAL_COUNT", 2)
    monkeypatch.setattr(statistics, "HYPOTHESIS_COUNT", 100)
    monkeypatch.setattr(statistics, "CLIP_COUNT", 240)
    *_, scoring_row, training_row = run_benchmark("statistics").rows
    assert int(scoring_row[2]) > 30
    assert int(training_row[2]) > 30


@pytest.mark.usefixtures("small_model_shapes")
@pytest.mark.slow
def test_benchmark_random_models_all_systems_emit_equal_token_counts(cli):
    result = cli("benchmark", "cuda", "--device", "cpu", "--clips", 2)
    for model_name in ("Parakeet", "whisper-base"):
        token_rates = re.findall(rf"^\| {model_name} .* (\S+) \|$", result.out, re.M)
        assert len(token_rates) > 2
        assert len(set(token_rates)) == 1
        assert 2 < float(token_rates[0]) < 6


@pytest.mark.usefixtures("small_model_shapes")
@pytest.mark.slow
def test_export_parakeet_to_onnx_matches_transformers_word_count(tmp_path):
    pytest.importorskip("onnx_asr")

    def count_words(system, model_directory):
        job = timing_job.TimingJob(system, str(model_directory), thread_count=1, device="cpu")
        [text] = job.load_system()([str(SAMPLE_PATH)])
        return len(text.split())

    random_models.write_random_parakeet(tmp_path)
    onnx_directory = export_parakeet_to_onnx(tmp_path, fingerprint="")
    expected_word_count = count_words("transformers-parakeet", tmp_path)
    assert expected_word_count > 10
    assert count_words("onnx-parakeet", onnx_directory) == expected_word_count


def test_measure_process_reports_peak_memory_of_child_only():
    assert 100 < measure_process(["-c", "buffer = b'x' * 100_000_000"]).peak_megabytes < 150


def test_measure_process_failure_raises_last_error_line():
    with pytest.raises(AgeRouterError, match="ZeroDivisionError"):
        measure_process(["-c", "1 / 0"])
