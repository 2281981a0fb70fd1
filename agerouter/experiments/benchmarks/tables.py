"""Format a benchmark's table, with the bundle and the machine in its title."""

from collections.abc import Sequence

import torch

from agerouter.bundle.store import Bundle
from agerouter.evaluation.reports.blocks import Table, render_markdown
from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.measurement import describe_machine
from agerouter.runtime.backend import select_backend

MEMORY_HEADING = "Peak memory (MB)"


def render_benchmark_table(
    context: BenchmarkContext,
    title: str,
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    packages: Sequence[str] = (),
) -> str:
    """Render a table as Markdown.

    Args:
        context: Its bundle, precision and machine are appended to `title`.
        title: The description of the measurement, without a final full stop.
        header: The column headings.
        rows: The values.
        packages: Further packages whose versions the title states.

    Returns:
        The title and the table.
    """
    bundle_name = Bundle.open(context.bundle).directory.name
    precision = format_dtype(select_backend(context.device).inference_dtype)
    machine = describe_machine(context.thread_count, context.device, *packages)
    full_title = f"{title}. Bundle {bundle_name}, in {precision}. {machine}"
    return render_markdown([Table(full_title, header, rows)])


def format_dtype(dtype: torch.dtype) -> str:
    """Return the name of `dtype`, such as "float32"."""
    return str(dtype).removeprefix("torch.")
