"""`child_model`: a bundle's child route, as a model of the user's own library."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agerouter.bundle.export import export_route
from agerouter.bundle.store import SHIPPED_BUNDLES_DIRECTORY, Bundle
from agerouter.cache import ensure_directory, get_cache_directory, report_cache_error
from agerouter.engines.export import EXPORT_CACHE_VERSION, get_export_path
from agerouter.errors import BundleError, ModelError
from agerouter.integrations import registry
from agerouter.integrations.base import HostBackend
from agerouter.integrations.models import ROUTE_ATTRIBUTE
from agerouter.storage import compute_digest
from agerouter.types.age import AgeGroup

WHISPER_SIZES_BY_WIDTH = {384: "tiny", 512: "base", 768: "small", 1024: "medium", 1280: "large"}


def child_model(
    model: Any, bundle: str | Path | None = None, *, base_model: str | None = None, **options: Any
) -> Any:
    """Load a child model in the library, on the device and in the precision of `model`.

    The model is exported once, into the cache directory.

    Args:
        model: A Whisper of openai-whisper, faster-whisper or a transformers pipeline.
        bundle: The bundle whose child route is loaded, of any size. By default it is the shipped
            bundle for the size of `model`.
        base_model: A local copy of the bundle's base model.
        **options: Arguments for the library's own loader.

    Returns:
        A model that is called like `model`, for the `child` argument of `wrap`.

    Raises:
        ModelError: If `model` is no such Whisper, or no bundle is shipped for its size.
        BundleError: If the bundle has no enabled child adapter.
    """
    backend = _create_export_backend(model)
    export_format = str(backend.export_format)
    if bundle is None:
        bundle = _find_shipped_bundle(backend)
    source_bundle = Bundle.open(bundle)
    directory = _get_export_directory(source_bundle, export_format)
    with ExitStack() as stack:

        def write_export() -> None:
            export_route(source_bundle, AgeGroup.CHILD, export_format, directory, base_model)

        try:
            ensure_directory(directory, write_export)
        except OSError as error:
            report_cache_error(error)
            directory = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
            write_export()
        child = backend.load_export(get_export_path(directory, export_format), options)
    [route] = source_bundle.settings.describe_group_routes(AgeGroup.CHILD, keep_verifiers=False)
    setattr(child, ROUTE_ATTRIBUTE, route)
    return child


def _create_export_backend(model: Any) -> HostBackend:
    for backend_class in registry.HOST_BACKENDS:
        if backend_class.can_load_export(model):
            return backend_class(model)
    raise ModelError(
        f"cannot load a child model like a {type(model).__name__}; give a Whisper of "
        "openai-whisper, faster-whisper or a transformers pipeline as `model`, "
        "or give `wrap` child=agerouter.load()"
    )


def _find_shipped_bundle(backend: HostBackend) -> Path:
    size = WHISPER_SIZES_BY_WIDTH.get(backend.get_encoder_width(), "of an unknown size")
    directory = SHIPPED_BUNDLES_DIRECTORY / size
    if not directory.is_dir():
        raise ModelError(
            f"your Whisper is {size}, and the shipped child model is for base; give `wrap` "
            "child=agerouter.load(), which works with a host of any size"
        )
    return directory


def _get_export_directory(bundle: Bundle, export_format: str) -> Path:
    """Return the cache directory for the export of the bundle's child adapter."""
    route = bundle.settings.group_routes.get(AgeGroup.CHILD)
    if route is None or not route.enabled or not route.weights:
        raise BundleError(
            f"{bundle.directory}: no child adapter is enabled; "
            "train one with `agerouter train adapter`, or give another `bundle`"
        )
    digest = compute_digest(
        EXPORT_CACHE_VERSION,
        bundle.settings.base_fingerprint,
        route.weights.sha256,
        str(route.tuning),
    )
    return get_cache_directory("exports") / f"{export_format}-{digest[:16]}"
