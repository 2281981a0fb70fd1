"""Label a sequence of speech segments, with a penalty for each change of label."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from agerouter.types.span import Span


def decode_viterbi(costs: NDArray[np.float64], change_costs: Sequence[float]) -> list[int]:
    """Return the sequence of labels with the lowest total cost.

    Args:
        costs: The cost of each label for each segment, shaped (segments, labels).
        change_costs: The cost of changing the label before each segment but the first.
    """
    labels = np.arange(costs.shape[1])
    path_costs = costs[0]
    backpointers = []
    for segment_costs, change_cost in zip(costs[1:], change_costs, strict=True):
        cost_after_change = path_costs.min() + change_cost
        backpointers.append(np.where(path_costs <= cost_after_change, labels, path_costs.argmin()))
        path_costs = np.minimum(path_costs, cost_after_change) + segment_costs
    reversed_path = [int(path_costs.argmin())]
    for previous_labels in reversed(backpointers):
        reversed_path.append(int(previous_labels[reversed_path[-1]]))
    return reversed_path[::-1]


def group_by_label(speech_segments: Sequence[Span], labels: Sequence[int]) -> Iterator[list[Span]]:
    """Yield each run of consecutive `speech_segments` whose `labels` are equal."""
    pairs = zip(speech_segments, labels, strict=True)
    for _, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
        yield [segment for segment, _ in run]
