"""Attaching third-party models as routes, and exporting routes for other libraries."""

import json
import resource
import shutil

import pytest
import torch
from audio_factories import (
    REPOSITORY_ROOT,
    SAMPLE_TEXT,
    TINY_WHISPER,
    make_speech,
    needs_safe_torch_load,
)
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import WhisperForConditionalGeneration

import agerouter
from agerouter.bundle.store import Bundle
from agerouter.engines.whisper.weights import load_whisper
from agerouter.errors import BundleError
from agerouter.runtime.model_files import fetch_model_file


@pytest.fixture(scope="module")
def peft_directory(tmp_path_factory):
    """Return a directory with a PEFT `adapter`, and the `merged` model that PEFT makes of it."""
    directory = tmp_path_factory.mktemp("lora")
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "fc1"], use_rslora=True)
    model = get_peft_model(WhisperForConditionalGeneration.from_pretrained(TINY_WHISPER), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.005)
    model.save_pretrained(directory / "adapter")
    model.merge_and_unload().save_pretrained(directory / "merged")
    return directory


def merge_child_adapter(router):
    """Return the weights of whisper-tiny with the child adapter of `router` merged in."""
    weights = load_whisper(TINY_WHISPER).state_dict()
    router.models.get_recognizer("child").adapter.merge_into(weights)
    return weights


def test_attach_peft_adapter_matches_peft_merge(cli, peft_directory, trained_bundle, tmp_path):
    options = "--route", "child", "--bundle", trained_bundle, "-o", tmp_path
    result = cli("attach", peft_directory / "adapter", *options)
    assert result.status == 0
    assert "Switched on for en" in result.out
    router = agerouter.load(tmp_path)
    expected_weights = load_whisper(str(peft_directory / "merged")).state_dict()
    torch.testing.assert_close(merge_child_adapter(router), expected_weights, atol=1e-4, rtol=0)
    assert router.transcribe(make_speech("child"), language="en").decision.route == "child"


@pytest.mark.parametrize(
    ("bundle_name", "config_update", "expected_message"),
    [
        (
            "base",
            {},
            f"adapter for {TINY_WHISPER}, but the bundle's Whisper is openai/whisper-base",
        ),
        (None, {"base_model_name_or_path": f"{TINY_WHISPER}.en"}, f"adapter for {TINY_WHISPER}.en"),
        (None, {"peft_type": "ADALORA"}, "merge_and_unload"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is pissa_niter_4"),
        (None, {"init_lora_weights": "olora"}, "init_lora_weights is olora"),
        (None, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
    ],
)
def test_attach_incompatible_adapter_fails(
    cli, peft_directory, trained_bundle, tmp_path, bundle_name, config_update, expected_message
):
    adapter_directory = shutil.copytree(peft_directory / "adapter", tmp_path / "adapter")
    config_path = adapter_directory / "adapter_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_update))
    options = "--route", "child", "--bundle", bundle_name or trained_bundle, "-o", tmp_path / "new"
    result = cli("attach", adapter_directory, *options)
    assert result.status == 1
    assert expected_message in result.err
    assert not (tmp_path / "new").exists()


def test_attach_unsupported_language_fails(cli, peft_directory, trained_bundle, tmp_path):
    options = "--route", "child", "--bundle", trained_bundle, "-o", tmp_path / "new"
    result = cli("attach", peft_directory / "adapter", "--language", "zu", *options)
    assert result.status == 1
    assert "no language 'zu'" in result.err


@needs_safe_torch_load
@pytest.mark.slow
def test_attach_full_checkpoints_are_routed_and_evaluated(
    cli, peft_directory, export_tiny_route, trained_bundle, manifests, tmp_path
):
    options = "--bundle", trained_bundle, "-o", tmp_path / "new"
    cli("attach", export_tiny_route("child", "openai"), "--route", "child", *options)
    validated = cli(
        "attach", peft_directory / "merged", "--route", "adult", "--dev", manifests.test, *options
    )
    assert "Switched off" in validated.out
    router = agerouter.load(tmp_path / "new")
    results = agerouter.evaluate(router, manifests.test, tmp_path / "out")
    assert results.groups["child"].automatic["opensmile"].routes == {"child": 1}
    assert results.groups["adult"].others["forced-adult"].wer == 0
    assert router.transcribe(make_speech("adult"), route="child").text == SAMPLE_TEXT


def test_attach_cached_model_offline_pins_commit(cli, tmp_path, monkeypatch):
    # The cache is as transformers leaves it, with no record of the files that the model lacks.
    commit = "0123abcd" * 5
    model_cache = tmp_path / "hub" / "models--owner--tuned"
    snapshot = model_cache / "snapshots" / commit
    snapshot.mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (snapshot / name).symlink_to(fetch_model_file(TINY_WHISPER, name))
    (model_cache / "refs").mkdir()
    (model_cache / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(model_cache.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    options = "--route", "child", "--base-model", snapshot, "-o", tmp_path / "new"
    assert cli("attach", "owner/tuned", *options).status == 0
    route = Bundle.open(tmp_path / "new").settings.routes_by_name["child"]
    assert route.model == f"owner/tuned@{commit}"


def test_transcribe_checkpoint_changed_after_attach_raises(cli, peft_directory, tmp_path):
    checkpoint = shutil.copytree(peft_directory / "merged", tmp_path / "checkpoint")
    options = "--route", "child", "--base-model", TINY_WHISPER, "-o", tmp_path / "new"
    cli("attach", checkpoint, *options)
    (checkpoint / "README.md").write_text("This changes no weight.")
    assert Bundle.open(tmp_path / "new").locate_checkpoint(str(checkpoint)) == str(checkpoint)
    stock_weights = fetch_model_file(TINY_WHISPER, "model.safetensors")
    shutil.copyfile(stock_weights, checkpoint / "model.safetensors")
    router = agerouter.load(tmp_path / "new")
    with pytest.raises(BundleError, match="attach it again"):
        router.transcribe(make_speech("child"), route="child", language="en")


@needs_safe_torch_load
def test_export_route_writes_merged_weights(export_tiny_route, router):
    merged_weights = merge_child_adapter(router)
    expected_weights = {name: weight.half().float() for name, weight in merged_weights.items()}
    for export_format in ("openai", "transformers"):
        actual_weights = load_whisper(export_tiny_route("child", export_format)).state_dict()
        torch.testing.assert_close(actual_weights, expected_weights, atol=0, rtol=0)


@pytest.mark.parametrize("export_format", ["ctranslate2", "transformers", "openai"])
def test_export_full_disk_reports_error_and_leaves_no_files(cli, tmp_path, export_format):
    bundle_directory = REPOSITORY_ROOT / "tests/released/format-3/bundle"
    options = "--bundle", bundle_directory, "--format", export_format, "-o", tmp_path / "model"
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, hard_limit))
    try:
        result = cli("export", *options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert result.status == 1
    assert "free space" in result.err
    assert list(tmp_path.iterdir()) == []
