"""The padded batches and replayed steps that CUDA uses, emulated on the CPU."""

import numpy as np
import pytest
import torch
from random_models import load_float32_engine, write_whisper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agerouter.engines.base import LocalRecognizer
from agerouter.engines.parakeet.packing import encode_packs
from agerouter.engines.whisper.search import SearchConfig, search_windows
from agerouter.engines.whisper.tokens import build_prompt
from agerouter.runtime.backend import CpuBackend, CudaBackend
from agerouter.runtime.scheduler import CPU, get_scheduler
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk


class OperatorGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators on the same memory and runs none of the Python."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        assert not isinstance(result, bool | int | float), f"{operator} reads a tensor on the host"
        self._calls.append((operator, args, kwargs or {}, result))
        return result

    def replay_calls(self):
        for operator, args, kwargs, captured_result in self._calls:
            outputs = tree_leaves(operator(*args, **kwargs))
            for captured, output in zip(tree_leaves(captured_result), outputs, strict=True):
                if isinstance(output, torch.Tensor) and captured.data_ptr() != output.data_ptr():
                    captured.copy_(output)


class StaticShapeBackend(CpuBackend):
    uses_static_shapes = True
    steps_per_sync = CudaBackend.steps_per_sync

    def capture_graph(self, step):
        graph = None

        def run_step():
            nonlocal graph
            if graph:
                graph.replay_calls()
                return
            graph = OperatorGraph()
            with graph:
                step()

        return run_step


def load_engine_pair(source):
    """Return the model with static shapes, and with the CPU's dynamic ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agerouter.engines.base.select_backend", lambda _: StaticShapeBackend(CPU))
        static_engine = load_float32_engine(source)
    return static_engine, load_float32_engine(source)


@pytest.fixture(scope="module")
def clips(sample_audio):
    return [sample_audio[:30000], sample_audio[20000:41234], sample_audio[::-1][:25000].copy()]


def test_transcribe_chunks_parakeet_static_shapes_equal_dynamic(random_parakeet, clips):
    chunks = [AudioChunk(clip, "en") for clip in clips]

    def list_timed_words(engine):
        options = DecodingOptions(hotwords="garden flower")
        hypotheses = LocalRecognizer(engine).transcribe_chunks(chunks, options)
        segments = [segment for hypothesis in hypotheses for segment in hypothesis.segments]
        return [(word.word, word.start, word.end) for segment in segments for word in segment.words]

    actual, expected = map(list_timed_words, load_engine_pair(random_parakeet))
    assert expected != []
    assert actual == expected


def test_search_windows_static_shapes_equal_dynamic(tmp_path, clips):
    def search_with_beams(engine):
        network = engine.get_network()
        prompts = [build_prompt(engine.dims, "en", use_timestamps=True)] * len(clips)
        encoded = network.encode_clips(clips, [2] * len(clips))
        config = SearchConfig(use_timestamps=True, width=2)
        return search_windows(network, encoded, prompts, [11, 5, 9], config)

    engines = load_engine_pair(write_whisper(tmp_path))
    actual, expected = get_scheduler().map(search_with_beams, engines)
    assert [result.tokens for result in actual] == [result.tokens for result in expected]
    np.testing.assert_allclose(
        [result.avg_logprob for result in actual],
        [result.avg_logprob for result in expected],
        atol=2e-3,
    )


def test_encode_packs_with_caches_static_shapes_equal_dynamic(random_parakeet, clips):
    def encode_twice(engine):
        network = engine.get_network()
        packs = [clips[:1], clips[1:2], clips[2:], clips[1:]]
        caches = [{}, None, {}, {}]
        encode_packs(network, packs, caches)
        return encode_packs(network, packs, caches)

    actual, expected = get_scheduler().map(encode_twice, load_engine_pair(random_parakeet))
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)
