"""Distributed work, on real Dask processes on 127.0.0.1."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from distributed import Client

import agerouter
from agerouter.parallel import map_distributed


@pytest.fixture(scope="module")
def scheduler_address(tmp_path_factory):
    """The address of a cluster with two single-threaded workers."""
    directory = tmp_path_factory.mktemp("dask")
    scheduler_file = directory / "scheduler.json"
    dask_command = [sys.executable, "-m", "dask"]
    common_options = [
        "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0",
        "--scheduler-file", scheduler_file,
    ]  # fmt: skip
    scheduler_command = [*dask_command, "scheduler", *common_options, "--port", "0"]
    worker_command = [*dask_command, "worker", *common_options, "--nthreads", "1", "--no-nanny"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "AGEROUTER_CACHE": str(directory)}
    processes = [
        subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.DEVNULL)
        for command in (scheduler_command, worker_command, worker_command)
    ]
    try:
        with Client(scheduler_file=scheduler_file, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            yield client.scheduler.address
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_commands_on_cluster_equal_local_results(
    cli, scheduler_address, enabled_route_bundle, manifests, tmp_path, monkeypatch
):
    monkeypatch.chdir(manifests.test.parent)  # The workers have another working directory.

    def run_commands(output_directory, *cluster_options):
        options = ["--bundle", enabled_route_bundle, *cluster_options]
        result = cli("transcribe", "test.jsonl", "child-10.wav", "missing.wav", "--jsonl", *options)
        cli("evaluate", "test.jsonl", "-o", output_directory, "--classifier", "encoder", *options)
        cli(
            "train", "classifier", "dev.jsonl", "--dev", manifests.train,
            "--classifier", "egemaps", "-o", output_directory / "bundle", *cluster_options,
        )  # fmt: skip
        bundle_settings = json.loads((output_directory / "bundle/bundle.json").read_text())
        return {
            "texts": [(record["audio"], record.get("text")) for record in result.records],
            "results": json.loads((output_directory / "results.json").read_text()),
            "hypotheses": sorted((output_directory / "hypotheses.jsonl").read_text().splitlines()),
            "classifiers": bundle_settings["classifiers"],
        }

    local_outputs = run_commands(tmp_path / "local")
    cluster_outputs = run_commands(tmp_path / "cluster", "--scheduler", scheduler_address)
    assert cluster_outputs == local_outputs
    *texts, missing_file_text = (text for _, text in local_outputs["texts"])
    assert len(texts) == 3
    assert all(texts)
    assert not missing_file_text


@pytest.mark.slow
def test_map_distributed_killed_worker_returns_each_result_once(scheduler_address, tmp_path):
    marker_path = tmp_path / "killed"

    def process_batch(numbers):
        for number in numbers:
            if number == 20 and not marker_path.exists():
                marker_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.01)
            yield number

    with agerouter.cluster(scheduler_address):
        assert list(map_distributed(process_batch, range(50))) == list(range(50))
    assert marker_path.exists()
