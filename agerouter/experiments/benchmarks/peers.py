"""Choose the other libraries that can run a bundle's base model, and export it for them."""

from importlib.util import find_spec
from pathlib import Path

from agerouter.bundle.export import export_route
from agerouter.bundle.store import Bundle
from agerouter.engines.export import get_export_path
from agerouter.engines.parakeet.weights import REVISION, ParakeetCheckpoint
from agerouter.engines.registry import get_capabilities
from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.benchmarks.onnx_export import export_parakeet_to_onnx
from agerouter.experiments.benchmarks.parakeet_peers import TRANSFORMERS_BATCH_SIZE
from agerouter.experiments.benchmarks.processes import create_peer_job
from agerouter.experiments.benchmarks.tables import format_dtype
from agerouter.experiments.benchmarks.timing_job import TimingJob
from agerouter.runtime.backend import select_backend
from agerouter.runtime.model_files import CONFIG_FILENAME, PARAKEET_MODEL_ID, fetch_model_file
from agerouter.types.decision import BASELINE_ROUTE

PEER_PACKAGES = ("faster-whisper", "ctranslate2", "openai-whisper", "transformers", "onnx-asr")
# Which is faster on short clips depends on the core count. One chunk of 30 s uses all cores.
ONNX_BATCH_SIZES = (1, 4)


def create_peer_jobs(context: BenchmarkContext, *, is_long: bool) -> dict[str, TimingJob]:
    """Create a job for each library that can run the base model of the context's bundle.

    Args:
        context: Names the bundle and the device.
        is_long: Whether the jobs are for one long recording, and not for short clips.

    Returns:
        The jobs, by the name of their row in a table.
    """
    bundle = Bundle.open(context.bundle)
    if can_run_in_faster_whisper(bundle):
        return _create_whisper_jobs(context, bundle, is_long)
    return _create_parakeet_jobs(context, bundle.settings.base_model, is_long)


def can_run_in_faster_whisper(bundle: Bundle) -> bool:
    """Return whether the base model of `bundle` can be exported in faster-whisper's format."""
    return "ctranslate2" in get_capabilities(bundle.settings.base_model).export_formats


def export_model(context: BenchmarkContext, bundle: Bundle, route: str, export_format: str) -> Path:
    """Export a route to the context's temporary directory, unless it is already there.

    Args:
        context: Gives the directory.
        bundle: Holds the route.
        route: The name of the route.
        export_format: "ctranslate2", "openai" or "transformers".

    Returns:
        The path that the format's library loads.
    """
    model_name = Path(bundle.settings.base_model).name
    directory = context.temporary_directory / f"{model_name}-{route}-{export_format}"
    if not directory.exists():
        export_route(bundle, route, export_format, directory)
    return get_export_path(directory, export_format)


def _create_whisper_jobs(
    context: BenchmarkContext, bundle: Bundle, is_long: bool
) -> dict[str, TimingJob]:
    model_path = export_model(context, bundle, BASELINE_ROUTE, "ctranslate2")
    batched_job = create_peer_job(context, "faster-whisper", model_path, batched=True)
    jobs = {"faster-whisper int8, batched": batched_job}
    if not is_long:
        checkpoint_path = export_model(context, bundle, BASELINE_ROUTE, "openai")
        jobs["faster-whisper int8"] = create_peer_job(context, "faster-whisper", model_path)
        jobs["openai-whisper"] = create_peer_job(context, "openai-whisper", checkpoint_path)
    return jobs


def _create_parakeet_jobs(
    context: BenchmarkContext, source: str, is_long: bool
) -> dict[str, TimingJob]:
    fingerprint = ParakeetCheckpoint(source).fingerprint
    pinned_source = f"{source}@{REVISION}" if source == PARAKEET_MODEL_ID else source
    model_directory = fetch_model_file(pinned_source, CONFIG_FILENAME).parent
    chunking_label = ", 30 s pieces" if is_long else ""
    precision = format_dtype(select_backend(context.device).float_dtype)
    name = f"transformers {precision}{chunking_label}, batches of {TRANSFORMERS_BATCH_SIZE}"
    jobs = {name: create_peer_job(context, "transformers-parakeet", model_directory)}
    if context.device == "cpu" and find_spec("onnx_asr"):
        onnx_directory = export_parakeet_to_onnx(model_directory, fingerprint)
        batch_sizes = (1,) if is_long else ONNX_BATCH_SIZES
        for batch_size in batch_sizes:
            name = f"onnx-asr int8{chunking_label}, batches of {batch_size}"
            jobs[name] = create_peer_job(
                context, "onnx-parakeet", onnx_directory, batch_size=batch_size
            )
    return jobs
