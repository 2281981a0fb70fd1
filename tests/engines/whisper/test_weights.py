import json
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from audio_factories import SAMPLE_PATH, TINY_WHISPER, needs_safe_torch_load
from safetensors.torch import load_file, save_file

from agerouter.engines.whisper.weights import compute_fingerprint, load_whisper
from agerouter.errors import ModelError
from agerouter.runtime.model_files import fetch_model_file, pin_revision


@needs_safe_torch_load
def test_load_whisper_openai_checkpoint_has_same_fingerprint(tmp_path, tiny_engine):
    model = load_whisper(TINY_WHISPER)
    state = {name: weight.half() for name, weight in model.state_dict().items()}
    torch.save({"dims": asdict(model.dims), "model_state_dict": state}, tmp_path / "tiny.pt")
    assert compute_fingerprint(load_whisper(str(tmp_path / "tiny.pt"))) == tiny_engine.fingerprint


@needs_safe_torch_load
@pytest.mark.parametrize(
    ("filename", "save_state"),
    [("pytorch_model.bin", torch.save), ("model.safetensors", save_file)],
)
def test_load_whisper_shards_have_same_fingerprint(tmp_path, tiny_engine, filename, save_state):
    shutil.copy(fetch_model_file(TINY_WHISPER, "config.json"), tmp_path)
    state = load_file(fetch_model_file(TINY_WHISPER, "model.safetensors"))
    weight_map = {name: f"{index % 2}-{filename}" for index, name in enumerate(state)}
    for shard_name in set(weight_map.values()):
        shard = {name: weight for name, weight in state.items() if weight_map[name] == shard_name}
        save_state(shard, tmp_path / shard_name)
    (tmp_path / f"{filename}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert compute_fingerprint(load_whisper(str(tmp_path))) == tiny_engine.fingerprint


@pytest.mark.parametrize(
    ("config_change", "message"),
    [
        ({"vocab_size": 51866}, "added tokens"),  # only the size is that of large-v3
        ({"vocab_size": 51870}, "added tokens"),
        ({"decoder_start_token_id": 50257}, "added tokens"),  # an English model with one more
        ({"scale_embedding": True}, "scale_embedding is True"),
    ],
)
def test_load_whisper_unsupported_config_raises(tmp_path, config_change, message):
    config = json.loads(fetch_model_file(TINY_WHISPER, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | config_change))
    with pytest.raises(ModelError, match=message):
        load_whisper(str(tmp_path))


def test_load_whisper_old_torch_rejects_pickle(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0"))
    (tmp_path / "model.pt").touch()
    with pytest.raises(ModelError, match=r"upgrade to torch 2\.10"):
        load_whisper(str(tmp_path / "model.pt"))


def test_pin_revision_resolves_to_same_files():
    pinned_path = fetch_model_file(pin_revision(TINY_WHISPER), "config.json")
    assert pinned_path == fetch_model_file(f"{TINY_WHISPER}@main", "config.json")


@needs_safe_torch_load
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{directory}", "no config.json"),
        ("{directory}/truncated.pt", "cannot be read as a Whisper model"),
        ("{directory}/absent", "no such model"),
        ("base", "like openai/whisper-base"),
    ],
)
def test_load_whisper_invalid_source_raises(tmp_path, source, message):
    (tmp_path / "truncated.pt").write_bytes(b"PK\x03\x04")
    with pytest.raises(ModelError, match=message):
        load_whisper(source.format(directory=tmp_path))


def test_transcribe_command_failed_download_prints_one_error(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    arguments = ["transcribe", SAMPLE_PATH, SAMPLE_PATH, "--bundle", "base"]
    command = [sys.executable, "-m", "agerouter", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert "could not download openai/whisper-base" in line
    assert "--base-model" in line
