"""Export a route as a standalone model for another inference library."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from agerouter.bundle.routes import Route, RouteRole
from agerouter.bundle.store import Bundle
from agerouter.engines.export import EXPORT_FORMATS
from agerouter.engines.registry import prepare_export
from agerouter.errors import BundleError, WriteError
from agerouter.runtime.lora import Adapter
from agerouter.runtime.model_files import summarize_error

# A short-clip route needs the engine's fast path, which other libraries lack. The fallback route
# is a stock model.
EXPORTABLE_ROLES = (RouteRole.BASELINE, RouteRole.GROUP, RouteRole.CONTROL)


def export_route(
    bundle: Bundle,
    route_name: str,
    export_format: str,
    output_directory: Path,
    base_model: str | None = None,
) -> None:
    """Write a route's model, with its adapter merged in. A failure leaves no partial output.

    Args:
        bundle: The bundle that has the route.
        route_name: The name of the route.
        export_format: One of `EXPORT_FORMATS`.
        output_directory: A new or empty directory.
        base_model: A local copy of the base model; None for the bundle's `base_model`.

    Raises:
        BundleError: The route or the format is unknown, or `output_directory` is not empty.
        WriteError: The model cannot be written.
    """
    route = _find_exportable_route(bundle, route_name.lower())
    export_format = export_format.lower()
    if export_format not in EXPORT_FORMATS:
        raise BundleError(
            f"unknown format {export_format!r}; choose from {', '.join(EXPORT_FORMATS)}"
        )
    has_files = output_directory.is_dir() and any(output_directory.iterdir())
    if has_files or output_directory.is_file():
        raise BundleError(
            f"{output_directory}: already holds something; give a new or empty directory"
        )
    if route.model:
        model_export = prepare_export(bundle.locate_checkpoint(route.model), None, export_format)
    else:
        source = base_model or bundle.settings.base_model
        model_export = prepare_export(source, _load_adapter(bundle, route), export_format)
        bundle.require_base_model(source, model_export.fingerprint)
    _write_directory(output_directory.resolve(), model_export.write)


def _find_exportable_route(bundle: Bundle, route_name: str) -> Route:
    routes = {
        name: route
        for name, route in bundle.settings.all_routes.items()
        if route.role in EXPORTABLE_ROLES
    }
    if route_name not in routes:
        raise BundleError(f"cannot export a route {route_name!r}; choose from {', '.join(routes)}")
    return routes[route_name]


def _load_adapter(bundle: Bundle, route: Route) -> Adapter | None:
    if route.weights is None:
        return None
    adapter = Adapter.from_bytes(bundle.file_contents[route.weights.file])
    if route.tuning is None:
        return adapter
    # Another library gives the model recordings of any length.
    return adapter.scale_weights(route.tuning.long_strength)


def _write_directory(output_directory: Path, write_model: Callable[[Path], None]) -> None:
    """Call `write_model` on a temporary directory, and move the result to `output_directory`."""
    parent = output_directory.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".export-") as temporary_directory:
        staging_directory = Path(temporary_directory, "model")
        staging_directory.mkdir()
        try:
            write_model(staging_directory)
        except (OSError, RuntimeError, SafetensorError) as error:  # the type depends on the format
            raise WriteError(
                f"{output_directory}: could not write the model ({summarize_error(error)}); "
                "check the free space"
            ) from error
        if output_directory.is_dir():  # it may be a mount point, or a process's working directory
            for path in staging_directory.iterdir():
                path.replace(output_directory / path.name)
        else:
            staging_directory.replace(output_directory)
