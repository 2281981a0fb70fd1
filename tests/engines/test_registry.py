import json

import pytest
import torch
from audio_factories import SAMPLE_PATH, read_json_output, start_python

import agerouter
from agerouter.bundle.store import Bundle
from agerouter.engines import registry
from agerouter.engines.base import Engine
from agerouter.engines.spec import EngineSpec
from agerouter.errors import BundleError, LanguageError, ModelError, NoDataError
from agerouter.runtime.model_files import PARAKEET_MODEL_ID
from agerouter.runtime.scheduler import BatchConfig
from agerouter.runtime.weights import WeightStore
from agerouter.types.capabilities import EngineCapabilities
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import Hypothesis, HypothesisSegment

TOY_TEXT = "This is the toy engine."
SPEC = EngineSpec(
    class_path=f"{__name__}:ToyEngine",
    model_type_prefix="toy",
    capabilities=EngineCapabilities(
        name="Toy", languages=("en",), chunking=ChunkingConfig(max_seconds=20, max_pause_seconds=2)
    ),
)


class ToyEngine(Engine):
    """Transcribes every chunk as TOY_TEXT."""

    capabilities = SPEC.capabilities
    feature_layers = (1, 1)
    fingerprint = "toy"

    def __init__(self, source, device):
        super().__init__(source, device)
        self.weights = self.load_weights(self.dtype)

    def load_weights(self, dtype):
        return WeightStore({}, {}, self.backend, dtype)

    def plan_decoding(self, chunk, adapter, options):
        return BatchConfig(self._decode_chunks, (), max_cost=8), 1

    def compute_layer_states(self, clips, layer_count):
        return [torch.zeros(1, layer_count, 1) for _ in clips]

    def transcribe_stock(self, samples, language):
        return TOY_TEXT

    def _decode_chunks(self, chunks):
        return [Hypothesis(TOY_TEXT, [HypothesisSegment(0.0, 1.0, TOY_TEXT)]) for _ in chunks]


@pytest.fixture
def toy_source(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "SPEC_MODULES", [*registry.SPEC_MODULES, __name__])
    model_directory = tmp_path / "toy"
    model_directory.mkdir()
    (model_directory / "config.json").write_text(json.dumps({"model_type": "toy"}))
    return str(model_directory)


@pytest.fixture
def toy_router(toy_source, tmp_path):
    bundle = Bundle.open_or_create(tmp_path / "bundle")
    bundle.load_training_engine(toy_source, "cpu")
    bundle.save()
    return agerouter.load(tmp_path / "bundle", device="cpu")


def test_load_registered_engine_transcribes(toy_router):
    transcript = toy_router.transcribe(SAMPLE_PATH, route="baseline", language="en")
    assert transcript.text == TOY_TEXT


def test_decide_language_outside_registered_capabilities_selects_fallback(toy_router):
    decision = toy_router.decide(SAMPLE_PATH, age=30, language="de")
    assert decision.route == "whisper"
    assert "Toy lacks the language de" in decision.reason


def test_engine_without_optional_features_raises_specific_errors(toy_source, sample_audio):
    engine = registry.load_engine(toy_source, "cpu")
    with pytest.raises(LanguageError, match="cannot detect languages"):
        engine.detect_languages(sample_audio)
    with pytest.raises(ModelError, match="cannot be fine-tuned"):
        engine.create_loss()
    with pytest.raises(NoDataError, match="only Whisper needs a general route"):
        engine.create_distiller()
    with pytest.raises(BundleError, match="PEFT adapters attach only to Whisper"):
        engine.import_adapter("adapter", toy_source)
    with pytest.raises(BundleError, match="cannot be exported"):
        registry.prepare_export(toy_source, None, "transformers")


def test_get_capabilities_known_models_needs_no_torch_and_no_files(tmp_path):
    code = f"""
import json, sys
from agerouter.engines.registry import get_capabilities

sources = [{PARAKEET_MODEL_ID!r}, "openai/whisper-small@main"]
names = [get_capabilities(source).name for source in sources]
print(json.dumps(dict(names=names, has_torch="torch" in sys.modules)))
"""
    process = start_python(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    output = read_json_output(process)
    assert output["names"] == ["Parakeet", "Whisper"]
    assert not output["has_torch"]


@pytest.mark.parametrize(
    ("source", "expected"), [(PARAKEET_MODEL_ID, ["beam_size"]), ("openai/whisper-base", [])]
)
def test_get_ignored_options_lists_changed_options_without_effect(source, expected):
    options = DecodingOptions(beam_size=3, hotwords="Anna")
    assert registry.get_capabilities(source).get_ignored_options(options) == expected
