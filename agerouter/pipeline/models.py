"""Load a bundle's recognizers, classifiers and probes, each when it is first used."""

import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from agerouter.bundle.entries import NetworkEntry, ProbeEntry, SvmEntry
from agerouter.bundle.routes import Route, RouteRole
from agerouter.bundle.store import RESTORE_ADVICE, Bundle
from agerouter.engines.base import Engine, LocalRecognizer
from agerouter.engines.registry import load_checkpoint_recognizer, load_engine
from agerouter.errors import BundleError, DownloadError, ModelError, RouteUnavailableError
from agerouter.runtime.backend import select_backend
from agerouter.runtime.lora import Adapter
from agerouter.speakers.classifier import AgeClassifier, LogisticProbe, SvmClassifier
from agerouter.speakers.embedder import (
    SpeakerEmbedder,
    find_encoder_embedder,
    load_acoustic_embedder,
)
from agerouter.speakers.features import (
    ENCODER,
    FeatureExtractor,
    Features,
    create_encoder_extractor,
    create_opensmile_extractor,
    parallelize_extraction,
)
from agerouter.speakers.neural.classes import sum_group_probabilities
from agerouter.types.decision import BASELINE_ROUTE
from agerouter.types.hypothesis import Recognizer

RETRY_SECONDS = 60


class SpeechProbe(NamedTuple):
    """A binary classifier on encoder features: the language probe, or a speaker verifier."""

    feature_extractor: FeatureExtractor
    predict_probability: Callable[[Features], float]


class _ModelCache:
    """Loaded models, with a lock for each, so that a slow download blocks only its own users."""

    def __init__(self) -> None:
        self._models: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}
        self._load_failures: dict[str, tuple[float, str]] = {}  # retry time and cause, by source

    def get_or_load[Result](self, key: Hashable, load: Callable[[], Result]) -> Result:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._models:
                self._models[key] = load()
            return self._models[key]

    def load_optional[Result](
        self, source: str, load: Callable[[], Result], purpose: str
    ) -> Result:
        """Load a model that only some recordings need, or raise RouteUnavailableError.

        A failure is repeated without another attempt for RETRY_SECONDS, as each may time out.
        """
        with self._locks.setdefault(("optional", source), threading.Lock()):
            retry_time, cause = self._load_failures.get(source, (-math.inf, ""))
            if time.monotonic() >= retry_time:
                try:
                    return load()
                except ModelError as error:
                    cause = error.description if isinstance(error, DownloadError) else str(error)
                    self._load_failures[source] = (time.monotonic() + RETRY_SECONDS, cause)
        raise RouteUnavailableError(f"another model is needed {purpose}: {cause}")


class ModelLoader:
    """The models of one router. Threads may share it.

    Args:
        bundle: The bundle that describes the models.
        base_model: The id or path from which the bundle's base model is loaded.
        device: The name of the device.
        external_recognizers: Recognizers by route name, which replace the bundle's.
        classifier_name: The router's age classifier, whose encoder the speaker embedder shares.
    """

    def __init__(
        self,
        bundle: Bundle,
        base_model: str,
        device: str,
        external_recognizers: Mapping[str, Recognizer],
        classifier_name: str | None,
    ) -> None:
        self._classifier_name = classifier_name
        self._bundle = bundle
        self._base_model = base_model
        self._device = device
        self._external_recognizers = external_recognizers
        self._recognizer_cache = _ModelCache()
        self._cache = _ModelCache()  # engines, classifiers and probes, which no route changes
        self._load_base_engine = self._load_and_verify_base_engine

    @property
    def engine(self) -> Engine:
        """The engine of the base model."""
        return self._cache.get_or_load(("engine", None), self._load_base_engine)

    @property
    def language_engine(self) -> Engine:
        """The engine that detects languages."""
        purpose = "to detect its language (which --language makes unnecessary)"
        return self._get_multilingual_engine(self._bundle.settings.multilingual_model, purpose)

    @property
    def language_probe(self) -> SpeechProbe | None:
        """The probe that gives the probability of English, if the bundle has one."""
        entry = self._bundle.settings.language_probe
        return self.get_probe(entry) if entry else None

    @property
    def classifier_reads_base_model(self) -> bool:
        """Whether the age classifier reads the encoder of the model that the baseline runs."""
        settings = self._bundle.settings
        entry = settings.classifiers.get(ENCODER)
        if self._classifier_name != ENCODER or not isinstance(entry, SvmEntry):
            return False
        is_base_model = entry.own_model in (None, settings.base_model)
        return is_base_model and BASELINE_ROUTE not in self._external_recognizers

    @property
    def speaker_embedder(self) -> SpeakerEmbedder:
        """The embedder of voices. It runs an encoder only if the age classifier does."""

        def load_embedder() -> SpeakerEmbedder:
            name = self._classifier_name
            entry = self._bundle.settings.classifiers.get(str(name))
            if entry is None:
                return load_acoustic_embedder(None)
            classifier = self.get_classifier(name)
            embedder = None
            if name == ENCODER and isinstance(entry, SvmEntry) and entry.layers:
                engine = self._get_engine(entry.own_model)
                embedder = find_encoder_embedder(classifier, engine, entry.layers)
            return embedder or load_acoustic_embedder(classifier)

        return self._cache.get_or_load(("embedder", self._classifier_name), load_embedder)

    def use_engine(self, engine: Engine) -> None:
        """Use a loaded `engine` as that of the base model."""
        self._load_base_engine = lambda: engine

    def share_engine_of(self, other: "ModelLoader") -> None:
        """Use the base engine of `other`, which has the same base model, instead of loading one."""
        self._load_base_engine = lambda: other.engine

    def share_models_of(self, other: "ModelLoader") -> None:
        """Use the engines, classifiers and probes of `other`, whose bundle has other routes."""
        self._cache = other._cache
        self._load_base_engine = other._load_base_engine

    def get_recognizer(self, route_name: str) -> Recognizer:
        """Return the recognizer of a route.

        Raises:
            RouteUnavailableError: The route's own checkpoint cannot be loaded.
            ModelError: The base model cannot be loaded.
        """
        if route_name in self._external_recognizers:
            return self._external_recognizers[route_name]
        return self._recognizer_cache.get_or_load(
            route_name, lambda: self._load_recognizer(self._bundle.settings.all_routes[route_name])
        )

    def get_classifier(self, name: str | None) -> AgeClassifier:
        """Return the age classifier called `name`, or raise BundleError if that is None."""
        return self._cache.get_or_load(("classifier", name), lambda: self._load_classifier(name))

    def get_probe(self, entry: ProbeEntry) -> SpeechProbe:
        """Return the probe that `entry` describes."""

        def load_probe() -> SpeechProbe:
            probe = LogisticProbe.from_bytes(self._bundle.file_contents[entry.weights.file])
            return SpeechProbe(self.get_encoder_extractor(entry.own_model, entry.layers), probe)

        return self._cache.get_or_load(("probe", entry.weights.file), load_probe)

    def get_encoder_extractor(
        self, source: str | None, layers: tuple[int, int]
    ) -> FeatureExtractor:
        """Return the extractor of encoder features.

        Args:
            source: The id or path of the encoder's model; None for the base model.
            layers: The first and last layer to read, from 1.
        """
        return create_encoder_extractor(self._get_engine(source), layers)

    def _load_and_verify_base_engine(self) -> Engine:
        engine = load_engine(self._base_model, self._device)
        self._bundle.require_base_model(self._base_model, engine.fingerprint)
        return engine

    def _get_engine(self, source: str | None) -> Engine:
        if source is None or source == self._bundle.settings.base_model:
            return self.engine
        load = functools.partial(load_engine, source, self._device)
        return self._cache.get_or_load(("engine", source), load)

    def _get_multilingual_engine(self, source: str | None, purpose: str) -> Engine:
        if source is None:
            engine = self.engine
        else:
            engine = self._cache.load_optional(source, lambda: self._get_engine(source), purpose)
        if not engine.capabilities.detects_languages:
            raise BundleError(
                f"{engine.source} cannot detect languages; a model like Whisper is needed {purpose}"
            )
        return engine

    def _load_recognizer(self, route: Route) -> LocalRecognizer:
        if route.role is RouteRole.FALLBACK:  # a stock model, which may also detect the languages
            purpose = "to transcribe or translate its language (--fallback-model chooses it)"
            return self._get_multilingual_engine(route.model, purpose).create_recognizer()
        if route.model:
            source = self._bundle.locate_checkpoint(route.model)
            load = functools.partial(load_checkpoint_recognizer, source, self._device)
            return self._cache.load_optional(source, load, f"for the {route.name} route")
        if route.weights is None:
            return self.engine.create_recognizer()
        adapter = Adapter.from_bytes(self._bundle.file_contents[route.weights.file])
        if route.role is RouteRole.SHORT_CLIP:
            return self.engine.create_distilled_recognizer(adapter)
        return self.engine.create_recognizer(adapter, route.tuning, route.short_windows)

    def _load_classifier(self, name: str | None) -> AgeClassifier:
        if name is None:
            raise BundleError(
                f"{self._bundle.directory}: the bundle has no classifier; "
                "add one with `agerouter train classifier`, or give the age or the route"
            )
        entry = self._bundle.settings.classifiers[name]
        content = self._bundle.file_contents[entry.weights.file]
        if isinstance(entry, NetworkEntry):
            predict_groups = functools.partial(sum_group_probabilities, entry.classes)
            return AgeClassifier(self._load_network(name, entry, content), predict_groups)
        if name == ENCODER and entry.layers:
            extractor = self.get_encoder_extractor(entry.own_model, entry.layers)
        else:
            extractor = create_opensmile_extractor(name)
        svm = SvmClassifier.from_bytes(content, entry.classes)
        return AgeClassifier(extractor, svm.predict_probabilities)

    def _load_network(self, name: str, entry: NetworkEntry, content: bytes) -> FeatureExtractor:
        from agerouter.speakers.neural.classifier import NeuralClassifier

        device = select_backend(self._device).device
        try:
            network = NeuralClassifier.from_bytes(content, entry.training, entry.classes, device)
        except (KeyError, RuntimeError) as error:
            raise BundleError(
                f"{self._bundle.directory}: the settings of {name} do not fit its weights; "
                f"{RESTORE_ADVICE}"
            ) from error
        extract = parallelize_extraction(lambda clip: network.predict_probabilities([clip])[0])
        return FeatureExtractor(entry.weights.sha256, extract, math.inf)
