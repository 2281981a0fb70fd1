"""Plots as SVG text, which is identical for identical results."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from agerouter.errors import escape_unprintable
from agerouter.evaluation.reports.main_table import Subset, list_subsets
from agerouter.evaluation.reports.summary import format_setup
from agerouter.evaluation.results import ALL, FORCED_PREFIX, Results, WerScore

PLOT_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "text.parse_math": False,  # labels come from users' manifests
    "font.size": 9,
}
# The Okabe-Ito palette, which is safe for colour-blind readers.
COLORS = ("#999999", "#56b4e9", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#d55e00")
MAX_SUBSET_COUNT = 24
MAX_LABEL_LENGTH = 24
BAR_GROUP_HEIGHT = 0.8  # as a fraction of the distance between two subsets
NO_INTERVAL_HATCH = "////"

type UarCurve = Sequence[tuple[float, float]]  # each C of an SVM, with its UAR


@matplotlib.rc_context(PLOT_STYLE)
def plot_wer_bars(results: Results) -> str:
    """Plot each system's WER and interval, by corpus and group or, for too many, by group."""
    subsets = _select_subsets(results)
    subset_scores = [subset.scores.get_system_scores(results.baseline) for subset in subsets]
    secondary_classifiers = list(results.classifiers)[1:]
    systems = [
        system
        for system in (subset_scores[0] if subsets else ())
        if not system.startswith(FORCED_PREFIX) and system not in secondary_classifiers
    ]
    height_inches = 1.9 + len(subsets) * max(0.42, 0.13 * len(systems))
    figure = Figure(figsize=(5.2, height_inches), layout="constrained")
    axes = figure.subplots()

    legend_handles = []
    lacks_interval = False
    for index, system in enumerate(systems):
        scores = [scores_by_system[system] for scores_by_system in subset_scores]
        offset = BAR_GROUP_HEIGHT * ((index + 0.5) / len(systems) - 0.5)
        color = COLORS[index % len(COLORS)]
        _draw_bars(axes, scores, offset, BAR_GROUP_HEIGHT / len(systems), color)
        label = "automatic" if system in results.classifiers else _truncate_label(system)
        legend_handles.append(Patch(color=color, label=label))
        if any(score.interval is None for score in scores):
            lacks_interval = True
    if lacks_interval:
        label = "too few speakers for an interval"
        legend_handles.append(
            Patch(facecolor="white", edgecolor="grey", hatch=NO_INTERVAL_HATCH, label=label)
        )

    tick_labels = [_format_tick_label(results, subset) for subset in subsets]
    axes.set_yticks(range(len(subsets)), tick_labels)
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.set_xlabel("WER (%), with 95% intervals")
    axes.spines[["top", "right"]].set_visible(False)
    column_count = 3 if len(legend_handles) < 4 else 2
    figure.legend(
        handles=legend_handles, loc="outside upper center", ncols=column_count, frameon=False
    )
    footer = textwrap.fill(escape_unprintable(format_setup(results)), 100, max_lines=4)
    figure.supxlabel(footer, fontsize=6.5, x=0.01, ha="left")
    return _render_svg(figure)


@matplotlib.rc_context(PLOT_STYLE)
def plot_c_curves(curves: Mapping[str, UarCurve], y_label: str = "Dev UAR (%)") -> str:
    """Plot the UAR against the SVM's C, with a line for each classifier in `curves`."""
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, curve), color in zip(curves.items(), COLORS[1:], strict=False):
        c_values = [c for c, _ in curve]
        uars = [uar for _, uar in curve]
        axes.semilogx(c_values, uars, marker=".", label=escape_unprintable(name), color=color)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="C", ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return _render_svg(figure)


def _select_subsets(results: Results) -> list[Subset]:
    subsets = [subset for subset in list_subsets(results) if subset.group != ALL]
    corpus_subsets = [subset for subset in subsets if subset.partition != ALL]
    if 0 < len(corpus_subsets) <= MAX_SUBSET_COUNT:
        return corpus_subsets
    return [subset for subset in subsets if subset.partition == ALL]


def _draw_bars(
    axes: Axes, scores: Sequence[WerScore], offset: float, bar_height: float, color: str
) -> None:
    """Draw one system's bar in each subset, with its interval, or hatched if it has none."""
    positions = np.arange(len(scores)) + offset
    bars = axes.barh(positions, [score.wer for score in scores], bar_height, color=color)
    for bar, score in zip(bars, scores, strict=True):
        if score.interval is None:
            bar.set(facecolor="white", edgecolor=color, hatch=NO_INTERVAL_HATCH)
    intervals = np.array([score.interval or (np.nan, np.nan) for score in scores])
    axes.hlines(positions, intervals[:, 0], intervals[:, 1], color="black", linewidth=0.8)


def _format_tick_label(results: Results, subset: Subset) -> str:
    label = subset.group_label
    if results.routes.get(subset.group_label) is False:
        label += " (route off)"
    if subset.partition != ALL:
        label += f"\n{_truncate_label(subset.partition)}"
    return label


def _truncate_label(label: str) -> str:
    return escape_unprintable(label)[:MAX_LABEL_LENGTH]


def _render_svg(figure: Figure) -> str:
    """Return the `svg` element of `figure`, without the XML prolog or any metadata."""
    buffer = io.StringIO()
    empty_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    # matplotlib warns about glyphs that its fonts lack, but the browser's fonts draw the text.
    with warnings.catch_warnings(action="ignore"):
        figure.savefig(buffer, format="svg", metadata=empty_metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]
