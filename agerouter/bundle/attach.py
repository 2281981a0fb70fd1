"""Attach a third-party adapter or checkpoint to a bundle as a route."""

from collections.abc import Callable, Sequence
from pathlib import Path

from agerouter.bundle.routes import Route
from agerouter.bundle.store import BASE_BUNDLE_DIRECTORY, SETTINGS_FILENAME, Bundle
from agerouter.engines.base import LocalRecognizer
from agerouter.engines.registry import is_peft_adapter, load_checkpoint_recognizer
from agerouter.errors import BundleError
from agerouter.languages import require_language_code
from agerouter.runtime.lora import Adapter
from agerouter.runtime.model_files import is_hub_id
from agerouter.storage import resolve_if_path
from agerouter.types.age import CLASSES, AgeGroup

# Takes the bundle, its baseline, the new recognizer, its group and its language codes. Returns the
# route, with its dev results and without a model.
type ValidateRoute = Callable[
    [Bundle, LocalRecognizer, LocalRecognizer, AgeGroup, list[str]], Route
]


def open_for_attaching(
    directory: Path, template_name: str | None, base_model: str | None
) -> Bundle:
    """Open the bundle in `directory`, or create one from a template.

    Args:
        directory: The directory that the bundle is saved in.
        template_name: The bundle to start from if `directory` has none; None for `base`.
        base_model: The model to attach to. If it is not the template's base model, only the
            template's classifiers are copied.
    """
    bundle = Bundle.open_or_create(directory)
    if (directory / SETTINGS_FILENAME).exists():
        return bundle
    template = Bundle.open(template_name or BASE_BUNDLE_DIRECTORY)
    if base_model in (None, template.settings.base_model):
        return template.copy(directory)
    bundle.settings.age_limits = template.settings.age_limits
    bundle.copy_classifiers_from(template)
    return bundle


def attach_model(
    bundle: Bundle,
    route_name: str,
    source: str,
    languages: Sequence[str],
    *,
    validate_route: ValidateRoute | None = None,
    base_model: str | None = None,
    device: str = "auto",
) -> Route:
    """Make a model the route of an age group, and save the bundle.

    Args:
        bundle: The bundle to change.
        route_name: The name of the age group.
        source: The Hugging Face id or the path of a PEFT adapter or a full checkpoint.
        languages: The languages that the model takes; empty for any.
        validate_route: Measures the model on a dev set, and decides whether it is enabled, as for
            a trained adapter. Without it, the route is enabled untested.
        base_model: The id or path of the base model; None for the bundle's.
        device: The name of the device.

    Returns:
        The new route.

    Raises:
        BundleError: `route_name` is no age group, or the adapter does not fit the base model.
        LanguageError: The model lacks one of `languages`.
        ModelError: A model cannot be loaded.
    """
    if route_name.lower() not in CLASSES:
        raise BundleError(f"cannot attach a route {route_name!r}; choose from {', '.join(CLASSES)}")
    group = AgeGroup(route_name.lower())
    language_codes = [code for code in map(require_language_code, languages) if code]
    engine = bundle.load_training_engine(base_model, device)
    model_fields: dict[str, object]
    if is_peft_adapter(source):
        content = engine.import_adapter(source, bundle.settings.base_model).to_bytes()
        recognizer = engine.create_recognizer(Adapter.from_bytes(content))
        model_fields = {"weights": bundle.add_weights(group, content)}
    else:
        recognizer = load_checkpoint_recognizer(source, device)
        if is_hub_id(source):
            model_fields = {"model": recognizer.checkpoint}
        else:
            model_fields = {"model": resolve_if_path(source), "digest": recognizer.checkpoint}
    for code in language_codes:
        recognizer.engine.require_language(code)
    if validate_route:
        baseline = engine.create_recognizer()
        route = validate_route(bundle, baseline, recognizer, group, language_codes)
    else:
        route = Route.create(group, languages=language_codes)
    route = route.model_copy(update=model_fields)
    bundle.settings.put_routes(route)
    bundle.save()
    return route
