"""The adapter that `adapt` stores, given the one that training returns."""

import pytest
import torch
from audio_factories import SAMPLE_PATH

import agerouter
from agerouter.corpus import Utterance
from agerouter.runtime.lora import Adapter
from agerouter.training import adapt_routes
from agerouter.training.alignment import AlignedUtterance
from agerouter.training.pseudo_labels import LabelingResult
from agerouter.types.age import AgeGroup


def make_adapter(value):
    return Adapter({"layer.up": torch.full((2, 1), value), "layer.down": torch.ones(1, 2)})


@pytest.mark.parametrize(("initial_adapter", "expected"), [(make_adapter(1.0), 2.0), (None, 3.0)])
def test_train_route_averages_parakeet_with_initial_adapter(
    random_parakeet_bundle, monkeypatch, initial_adapter, expected
):
    monkeypatch.setattr(adapt_routes, "finetune_adapter", lambda *_, **__: [make_adapter(3.0)])
    router = agerouter.load(random_parakeet_bundle)
    bundle = router.bundle.copy()
    trainer = adapt_routes.AdaptedRouteTrainer(router, bundle, None, LabelingResult([], []), {})
    clip = Utterance("sample", SAMPLE_PATH, language="en", start=0.0, end=4.0)
    utterances = [AlignedUtterance(clip, "", None)]
    route = trainer._train_route(bundle, AgeGroup.ADULT, utterances, initial_adapter)
    weights = Adapter.from_bytes(bundle.file_contents[route.weights.file]).weights
    update = weights["layer.up"] @ weights["layer.down"]
    torch.testing.assert_close(update, torch.full((2, 2), expected), atol=0.01, rtol=0)
