"""A bundle on disk: `bundle.json` and the safetensors files that it names."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from agerouter.bundle.entries import SvmEntry, WeightsFile
from agerouter.bundle.local_models import remove_local_paths, resolve_references
from agerouter.bundle.merge import merge_settings
from agerouter.bundle.migration import migrate_settings
from agerouter.bundle.schema import (
    DEFAULT_BASE_MODEL,
    DEFAULT_FALLBACK_MODEL,
    FORMAT_VERSION,
    BundleSettings,
)
from agerouter.bundle.training_data import TrainingDataHashes
from agerouter.engines.registry import compute_checkpoint_digest, get_capabilities, load_engine
from agerouter.errors import BundleError, format_validation_error
from agerouter.runtime.model_files import PARAKEET_MODEL_ID, is_hub_id
from agerouter.speakers.features import ENCODER
from agerouter.storage import lock_path, resolve_if_path, write_atomically, write_json
from agerouter.types.age import AgeLimits

if TYPE_CHECKING:
    from agerouter.engines.base import Engine

SETTINGS_FILENAME = "bundle.json"
SHIPPED_BUNDLES_DIRECTORY = Path(__file__).parent.parent / "bundles"
BASE_BUNDLE_DIRECTORY = SHIPPED_BUNDLES_DIRECTORY / "base"
DEFAULT_BUNDLE = "parakeet"
RESTORE_ADVICE = "copy or train the bundle again"

# The names that the `whisper` command has for models without a shipped bundle. Each opens as a
# bundle with no routes and the classifiers of `base`, so that its segments still have a group.
STOCK_MODEL_IDS = {
    "tiny": "openai/whisper-tiny",
    "tiny.en": "openai/whisper-tiny.en",
    "base.en": "openai/whisper-base.en",
    "small": "openai/whisper-small",
    "small.en": "openai/whisper-small.en",
    "medium": "openai/whisper-medium",
    "medium.en": "openai/whisper-medium.en",
    "large": "openai/whisper-large-v3",
    "large-v1": "openai/whisper-large",
    "large-v2": "openai/whisper-large-v2",
    "large-v3": "openai/whisper-large-v3",
    "large-v3-turbo": "openai/whisper-large-v3-turbo",
    "turbo": "openai/whisper-large-v3-turbo",
}
MODEL_IDS = STOCK_MODEL_IDS | {"base": DEFAULT_BASE_MODEL, "parakeet": PARAKEET_MODEL_ID}


@dataclass
class Bundle:
    """A bundle's settings and weights.

    All of it is held in memory, so that training into its directory cannot affect a running router.

    Attributes:
        directory: The directory that it is saved in.
        settings: The contents of `bundle.json`.
        file_contents: The contents of the weights files, by file name.
        stored_settings: The settings that `directory` held when the bundle was opened or last
            saved. `save` compares with them to tell this process's changes from another's.
    """

    directory: Path
    settings: BundleSettings
    file_contents: dict[str, bytes]
    stored_settings: BundleSettings = field(
        default_factory=BundleSettings, compare=False, repr=False
    )

    @classmethod
    def open(cls, name: str | Path | None = None) -> "Bundle":
        """Read a bundle, and verify its checksums.

        Args:
            name: A directory, a shipped bundle's name, a key of `STOCK_MODEL_IDS`, or None for
                the default bundle.

        Raises:
            BundleError: The bundle is missing, damaged or in a newer format.
        """
        stock_model_id = STOCK_MODEL_IDS.get(str(name))
        if stock_model_id and not Path(str(name), SETTINGS_FILENAME).is_file():
            bundle = cls(BASE_BUNDLE_DIRECTORY, BundleSettings(base_model=stock_model_id), {})
            bundle.copy_classifiers_from(cls.open(BASE_BUNDLE_DIRECTORY))
            return bundle
        directory = _find_bundle_directory(name)
        settings = _read_settings(directory / SETTINGS_FILENAME)
        file_contents = {
            weights.file: _read_weights(directory, weights) for weights in _list_files(settings)
        }
        return cls(directory, settings, file_contents, settings.model_copy(deep=True))

    @classmethod
    def open_or_create(cls, directory: Path, age_limits: AgeLimits | None = None) -> "Bundle":
        """Open the bundle in `directory`, or return an empty one that will be saved there.

        Args:
            directory: The bundle's directory, which need not exist.
            age_limits: The limits of the age groups; None for the stored or the default ones.

        Raises:
            BundleError: `directory` is a file, or its bundle has other age limits.
        """
        if directory.is_file():
            raise BundleError(f"{directory}: this is a file; give a directory for the bundle")
        if not (directory / SETTINGS_FILENAME).exists():
            return cls(directory, BundleSettings(age_limits=age_limits or AgeLimits()), {})
        bundle = cls.open(directory)
        if age_limits and age_limits != bundle.settings.age_limits:
            raise BundleError(
                f"{directory} was trained with {bundle.settings.age_limits}; "
                "keep those, or start a new bundle"
            )
        return bundle

    def add_weights(self, name: str, content: bytes) -> WeightsFile:
        """Add `content` as a file named after `name` and its checksum, and return its record."""
        sha256 = hashlib.sha256(content).hexdigest()
        weights = WeightsFile(file=f"{name}-{sha256[:8]}.safetensors", sha256=sha256)
        self.file_contents[weights.file] = content
        return weights

    def copy(self, directory: Path | None = None) -> "Bundle":
        """Return an independent copy that will be saved in `directory`, or else in the same one."""
        settings = self.settings.model_copy(deep=True)
        for route in settings.routes:
            if route.model:
                route.model = self._resolve_relative_path(route.model)
        if directory is None:
            return Bundle(self.directory, settings, dict(self.file_contents), self.stored_settings)
        settings_path = directory / SETTINGS_FILENAME
        if settings_path.exists():
            stored_settings = _read_settings(settings_path)
        else:
            stored_settings = settings.model_copy(deep=True)
        return Bundle(directory, settings, dict(self.file_contents), stored_settings)

    def combine_with(self, *others: "Bundle") -> "Bundle":
        """Return a copy with the classifiers and routes of `others`, on the same base model."""
        bundle = self.copy()
        for other in others:
            bundle.settings.classifiers |= other.settings.classifiers
            bundle.settings.put_routes(*other.settings.routes)
            if other.settings.language_probe:
                bundle.settings.language_probe = other.settings.language_probe
            bundle.file_contents |= other.file_contents
            bundle.training_data_hashes |= other.training_data_hashes
        return bundle

    def copy_classifiers_from(self, other: "Bundle") -> None:
        """Add the classifiers and the language probe of `other`, which may have another base model.

        Those that read encoder features continue to use the model that they were trained on.
        """
        for name, other_entry in other.settings.classifiers.items():
            entry = other_entry.model_copy()
            if name == ENCODER and isinstance(entry, SvmEntry):
                entry.own_model = entry.own_model or other.settings.base_model
            self.settings.classifiers[name] = entry
            self.file_contents[entry.weights.file] = other.file_contents[entry.weights.file]
        probe = other.settings.language_probe
        if probe:
            feature_model = probe.own_model or other.settings.base_model
            self.settings.language_probe = probe.model_copy(update={"own_model": feature_model})
            self.file_contents[probe.weights.file] = other.file_contents[probe.weights.file]
        self.settings.default_classifier = other.settings.default_classifier
        self.training_data_hashes |= other.training_data_hashes

    @property
    def training_data_hashes(self) -> TrainingDataHashes:
        """The hashes of the speakers and audio that the bundle was trained and tuned on."""
        if self.settings.seen is None:
            return TrainingDataHashes()
        return TrainingDataHashes.from_bytes(self.file_contents[self.settings.seen.file])

    @training_data_hashes.setter
    def training_data_hashes(self, hashes: TrainingDataHashes) -> None:
        self.settings.seen = self.add_weights("seen", hashes.to_bytes())

    def set_fallback_model(self, name: str) -> None:
        """Select the model for the languages and tasks that the base model lacks.

        Args:
            name: A key of `MODEL_IDS`, a Hugging Face id, a directory or a .pt file.

        Raises:
            BundleError: The bundle has no fallback route, or the model does not exist.
        """
        if not self.settings.multilingual_model:
            raise BundleError(
                f"{self.directory} runs every language on {self.settings.base_model}, so it takes "
                "no fallback model; leave that out, or choose a Whisper with --bundle"
            )
        source = resolve_model_name(name)
        if not is_hub_id(source) and not Path(source).exists():
            raise BundleError(
                f"fallback model {name!r} not found; give a Whisper's name like turbo, a Hugging "
                "Face id like openai/whisper-small, a directory or a .pt file"
            )
        self.settings.fallback_model = resolve_if_path(source)

    def require_base_model(self, source: str, fingerprint: str) -> None:
        """Raise BundleError if the `fingerprint` of the model `source` is not the base model's."""
        if self.settings.base_fingerprint not in (None, fingerprint):
            raise BundleError(
                f"{source} does not have the weights that {self.directory} was trained on; "
                f"use an unchanged copy of {self.settings.base_model}, or another bundle"
            )

    def load_training_engine(self, base_model: str | None, device: str) -> "Engine":
        """Load the model to train on. It becomes the base model of a bundle that has none yet.

        Args:
            base_model: The model's id or path; None for the bundle's `base_model`.
            device: The name of the device.

        Raises:
            BundleError: The bundle was trained on other weights.
            ModelError: The model cannot be loaded.
        """
        settings = self.settings
        source = base_model or settings.base_model
        engine = load_engine(source, device)
        self.require_base_model(source, engine.fingerprint)
        if settings.base_fingerprint is None:
            settings.base_model = resolve_if_path(source)
            settings.base_fingerprint = engine.fingerprint
            needs_fallback_model = get_capabilities(source).needs_fallback_model
            settings.multilingual_model = DEFAULT_BASE_MODEL if needs_fallback_model else None
            settings.fallback_model = DEFAULT_FALLBACK_MODEL if needs_fallback_model else None
        return engine

    def locate_checkpoint(self, model: str) -> str:
        """Return the Hugging Face id or the absolute path of an attached checkpoint.

        Args:
            model: The `model` field of a route.

        Raises:
            BundleError: The checkpoint's weights have changed since it was attached.
        """
        source = self._resolve_relative_path(model)
        path = Path(source)
        for route in self.settings.routes:
            has_digest = route.model == model and route.digest and path.exists()
            if has_digest and route.digest != compute_checkpoint_digest(path):
                raise BundleError(
                    f"{path} has changed since it became the {route.name} route of "
                    f"{self.directory}; restore the earlier weights, or attach it again"
                )
        return source

    def _resolve_relative_path(self, model: str) -> str:
        """Resolve `model` against the bundle's directory, if it is an existing path."""
        path = self.directory / model
        return str(path.resolve()) if path.exists() else model

    def save(self) -> None:
        """Write the bundle, merged with what another process has saved since it was opened.

        New weights get new file names, and the settings are written last, so an interrupted save
        leaves the earlier bundle intact.

        Raises:
            BundleError: The other process's changes conflict with this one's.
        """
        settings_path = self.directory / SETTINGS_FILENAME
        with lock_path(settings_path):
            if settings_path.exists() and _read_settings(settings_path) != self.stored_settings:
                self._merge_from(Bundle.open(self.directory))
            used_filenames = {weights.file for weights in _list_files(self.settings)}
            old_filenames = {weights.file for weights in _list_files(self.stored_settings)}
            for filename in used_filenames:
                write_atomically(self.directory / filename, self.file_contents[filename])
            portable_settings = remove_local_paths(self.settings, self.directory)
            write_json(settings_path, portable_settings.model_dump(mode="json"))
            self.stored_settings = _read_settings(settings_path)
            for filename in (self.file_contents.keys() | old_filenames) - used_filenames:
                (self.directory / filename).unlink(missing_ok=True)

    def _merge_from(self, remote: "Bundle") -> None:
        hashes = self.training_data_hashes | remote.training_data_hashes
        merge_settings(self.stored_settings, self.settings, remote.settings, self.directory)
        self.file_contents |= remote.file_contents
        self.training_data_hashes = hashes


def resolve_model_name(name: str) -> str:
    """Return the Hugging Face id for a short `name` like `turbo`. Any other name is unchanged."""
    return name if Path(name).exists() else MODEL_IDS.get(name, name)


def get_shipped_bundle_directory(base_model: str | Path | None) -> Path:
    """Return the shipped bundle for the family of `base_model`, or `base` if that is None."""
    if not base_model:
        return BASE_BUNDLE_DIRECTORY
    return SHIPPED_BUNDLES_DIRECTORY / get_capabilities(str(base_model)).shipped_bundle


def _list_files(settings: BundleSettings) -> list[WeightsFile]:
    files = settings.weights_files
    if settings.seen:
        files.append(settings.seen)
    return files


def _find_bundle_directory(name: str | Path | None) -> Path:
    if name is None:
        return SHIPPED_BUNDLES_DIRECTORY / DEFAULT_BUNDLE
    if Path(name, SETTINGS_FILENAME).is_file():
        return Path(name)
    settings_paths = SHIPPED_BUNDLES_DIRECTORY.glob(f"*/{SETTINGS_FILENAME}")
    shipped_names = sorted(path.parent.name for path in settings_paths)
    if str(name) in shipped_names:
        return SHIPPED_BUNDLES_DIRECTORY / name
    raise BundleError(
        f"{name}: no bundle here; give a directory that holds {SETTINGS_FILENAME}, "
        f"or a shipped bundle: {', '.join(shipped_names)}"
    )


def _read_settings(path: Path) -> BundleSettings:
    try:
        raw_settings = json.loads(path.read_bytes())
        format_version = raw_settings["format_version"]
        if format_version > FORMAT_VERSION:
            raise BundleError(
                f"{path}: format {format_version} is newer than the {FORMAT_VERSION} that this "
                "release reads; upgrade agerouter"
            )
        settings = BundleSettings.model_validate(migrate_settings(raw_settings))
    except ValidationError as error:
        description = format_validation_error(error)
        raise BundleError(f"{path}: {description}; correct it, or {RESTORE_ADVICE}") from None
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise BundleError(f"{path}: damaged ({error!r}); {RESTORE_ADVICE}") from None
    for route in settings.routes:
        if bool(route.weights) == bool(route.model):
            raise BundleError(f"{path}: the {route.name} route needs either 'weights' or 'model'")
    return resolve_references(settings, path.parent)


def _read_weights(directory: Path, weights: WeightsFile) -> bytes:
    path = directory / weights.file
    if not path.is_file():
        raise BundleError(f"{path}: missing; {RESTORE_ADVICE}")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != weights.sha256:
        raise BundleError(f"{path}: damaged (its checksum differs); {RESTORE_ADVICE}")
    return content
