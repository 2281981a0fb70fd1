import pytest
import torch
from audio_factories import SAMPLE_PATH, SAMPLE_TEXT, TINY_WHISPER, read_json_output, start_python

from agerouter.errors import ModelError
from agerouter.runtime import backend
from agerouter.runtime.backend import get_backend, select_backend
from agerouter.runtime.int8 import get_int8_weight_limit


@pytest.fixture
def unsupported_gpu(monkeypatch):
    def raise_missing_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "ones", raise_missing_kernel)
    backend._is_default_gpu_usable.cache_clear()
    yield
    backend._is_default_gpu_usable.cache_clear()


@pytest.mark.usefixtures("unsupported_gpu")
def test_select_backend_auto_with_unsupported_gpu_uses_cpu_and_warns_once(caplog):
    assert [select_backend().name for _ in range(2)] == ["cpu", "cpu"]
    [message] = caplog.messages
    assert "no kernel image is available), so the CPU is used" in message


@pytest.mark.usefixtures("unsupported_gpu")
def test_select_backend_cuda_with_unsupported_gpu_raises():
    with pytest.raises(ModelError, match=r"cannot run on GPU 0.*--device cpu"):
        select_backend("cuda")


@pytest.mark.parametrize(
    ("device_name", "expected"), [("cpu", list("abcde")), ("cuda", list("abcdeaaa"))]
)
def test_pad_batch_repeats_first_row_only_with_static_shapes(device_name, expected):
    assert get_backend(torch.device(device_name)).pad_batch(list("abcde")) == expected


@pytest.mark.skipif(not get_int8_weight_limit(), reason="needs a processor with AVX2")
def test_load_engine_limited_to_avx2_uses_supported_dtypes(random_parakeet):
    code = f"""
import json
from agerouter.audio import load_audio
from agerouter.engines.base import LocalRecognizer
from agerouter.engines.registry import load_engine
from agerouter.types.hypothesis import AudioChunk

chunks = [AudioChunk(load_audio({str(SAMPLE_PATH)!r}), "en")]
whisper = load_engine({TINY_WHISPER!r}, "cpu")
parakeet = load_engine({random_parakeet!r}, "cpu")
print(json.dumps(dict(
    whisper_text=next(LocalRecognizer(whisper).transcribe_chunks(chunks)).text,
    parakeet_text=next(LocalRecognizer(parakeet).transcribe_chunks(chunks)).text,
    precision=parakeet.settings["precision"],
    training_dtype=str(parakeet.get_trainable_weights().dtype),
)))
"""
    output = read_json_output(start_python(code, ONEDNN_MAX_CPU_ISA="AVX2"))
    assert output["whisper_text"] == SAMPLE_TEXT
    assert output["parakeet_text"] != ""
    assert output["precision"] == "int8 with 7-bit weights"
    assert output["training_dtype"] == "torch.float32"
