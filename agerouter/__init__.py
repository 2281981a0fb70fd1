"""Speech recognition that selects a model by the speaker's age: child, adult or elderly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agerouter.engines.endpoint import Endpoint
    from agerouter.errors import AgeRouterError
    from agerouter.evaluation.harness import evaluate
    from agerouter.integrations.child_model import child_model
    from agerouter.integrations.wrapper import wrap
    from agerouter.parallel import cluster
    from agerouter.pipeline.router import Router, load
    from agerouter.pipeline.speaker_scores import Speaker
    from agerouter.pipeline.stream import Stream
    from agerouter.types.decision import Decision
    from agerouter.types.hypothesis import Word
    from agerouter.types.transcript import Segment, SpeakerSummary, Transcript, Turn

__all__ = [
    "AgeRouterError", "Decision", "Endpoint", "Router", "Segment", "Speaker", "SpeakerSummary",
    "Stream", "Transcript", "Turn", "Word", "child_model", "cluster", "evaluate", "load", "wrap",
]  # fmt: skip

_MODULES_BY_NAME = {
    "AgeRouterError": "errors",
    "Decision": "types.decision",
    "Endpoint": "engines.endpoint",
    "Router": "pipeline.router",
    "Segment": "types.transcript",
    "Speaker": "pipeline.speaker_scores",
    "SpeakerSummary": "types.transcript",
    "Stream": "pipeline.stream",
    "Transcript": "types.transcript",
    "Turn": "types.transcript",
    "Word": "types.hypothesis",
    "child_model": "integrations.child_model",
    "cluster": "parallel",
    "evaluate": "evaluation.harness",
    "load": "pipeline.router",
    "wrap": "integrations.wrapper",
}


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, so that `agerouter --help` starts quickly."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'agerouter' has no attribute {name!r}")
    module = importlib.import_module(f"agerouter.{_MODULES_BY_NAME[name]}")
    return getattr(module, name)
