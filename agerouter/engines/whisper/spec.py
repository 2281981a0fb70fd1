"""Whisper's entry in the engine registry. This imports no torch."""

from agerouter.engines.export import EXPORT_FORMATS
from agerouter.engines.spec import EngineSpec
from agerouter.engines.whisper.windows import FULL_WINDOW_SECONDS, ShortWindowPath
from agerouter.languages import LANGUAGE_NAMES
from agerouter.types.capabilities import AdaptationDefaults, EngineCapabilities
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decoding import DecodingOptions

SPEC = EngineSpec(
    class_path="agerouter.engines.whisper.engine:WhisperEngine",
    model_type_prefix="whisper",
    repository_pattern=r"openai/whisper-[\w.-]+",
    capabilities=EngineCapabilities(
        name="Whisper",
        languages=tuple(LANGUAGE_NAMES),
        training_languages=tuple(LANGUAGE_NAMES),
        tasks=("transcribe", "translate"),
        chunking=ChunkingConfig(max_seconds=FULL_WINDOW_SECONDS, max_pause_seconds=2.0),
        decoding_options=frozenset(DecodingOptions.model_fields),
        detects_languages=True,
        cost_follows_duration=False,
        fast_path=ShortWindowPath(),
        export_formats=EXPORT_FORMATS,
        adaptation=AdaptationDefaults(learning_rate=1e-3, training_minutes=120),
        shipped_bundle="base",
    ),
)
