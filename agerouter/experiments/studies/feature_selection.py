"""Correlation-based feature selection with best-first search, as in Hämäläinen et al."""

import functools
import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from agerouter.speakers.features import Features

MAX_STALE_EXPANSIONS = 5  # the search ends after this many expansions without a better subset
MIN_MERIT_GAIN = 1e-5

type Codes = NDArray[np.intp]  # the indices of bins or of classes


def select_features(features: Features, labels: np.ndarray) -> list[int]:
    """Search for features that correlate with the class, and little with each other.

    Args:
        features: A matrix of shape (clips, features).
        labels: The class of each clip.

    Returns:
        The column indices of the best subset that the search finds.
    """
    class_codes = np.unique(labels, return_inverse=True)[1]
    codes = np.array([discretize_feature(column, class_codes) for column in features.T])
    # A feature with one bin carries no information. If all have one bin, the first is selected.
    candidate_columns = np.flatnonzero(codes.any(axis=1)) if codes.any() else np.array([0])
    best_subset = _search_best_subset(codes[candidate_columns], class_codes)
    return candidate_columns[list(best_subset)].tolist()


def discretize_feature(values: Features, class_codes: Codes) -> Codes:
    """Return the bin of each of `values`, using the cut points that best separate `class_codes`."""
    order = np.argsort(values, kind="stable")
    one_hot_classes = np.eye(class_codes.max() + 1)[class_codes[order]]
    cut_points = sorted(_find_cut_points(values[order], one_hot_classes))
    return np.searchsorted(cut_points, values)


def compute_symmetric_uncertainty(codes: Codes, other_codes: Codes) -> NDArray[np.float64]:
    """Compute the normalized mutual information of each row of `codes` with `other_codes`.

    Args:
        codes: A matrix of shape (features, clips).
        other_codes: A vector with one code for each clip.

    Returns:
        For each row, a value from 0, if the two are independent, to 1, if they are equivalent.
    """
    row_count = len(codes)
    bin_count = codes.max() + 1
    other_bin_count = other_codes.max() + 1
    row_offsets = np.arange(row_count)[:, None] * bin_count
    flat_indices = (row_offsets + codes) * other_bin_count + other_codes
    counts = np.bincount(flat_indices.ravel(), minlength=row_count * bin_count * other_bin_count)
    joint_counts = counts.reshape(row_count, bin_count, other_bin_count)
    row_entropies = _compute_entropy(joint_counts.sum(axis=2))
    entropy_sums = row_entropies + _compute_entropy(joint_counts.sum(axis=1))
    joint_entropies = _compute_entropy(joint_counts.reshape(row_count, -1))
    return 2 * (entropy_sums - joint_entropies) / np.maximum(entropy_sums, 1e-12)


def _search_best_subset(codes: Codes, class_codes: Codes) -> tuple[int, ...]:
    """Return the row indices of `codes` that form the subset with the highest merit."""
    relevance = compute_symmetric_uncertainty(codes, class_codes)

    @functools.cache
    def compute_redundancy(feature_index: int) -> NDArray[np.float64]:
        return compute_symmetric_uncertainty(codes, codes[feature_index])

    frontier: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]  # a min-heap of negated merits
    best_merit = 0.0
    best_subset: tuple[int, ...] = (0,)
    visited_subsets = set()
    stale_expansion_count = 0
    while frontier and stale_expansion_count < MAX_STALE_EXPANSIONS:
        _, subset = heapq.heappop(frontier)
        members = list(subset)
        redundancy = sum(map(compute_redundancy, members), np.zeros(len(codes)))
        variances = redundancy[members].sum() + 1 + 2 * redundancy
        merits = (relevance[members].sum() + relevance) / np.sqrt(variances)
        merits[members] = -np.inf
        stale_expansion_count += 1
        # The search ends before it could expand more extensions of one subset than this.
        extension_count = min(2 * MAX_STALE_EXPANSIONS, len(codes) - len(subset))
        for feature_index in np.argsort(-merits, kind="stable")[:extension_count]:
            extended_subset = tuple(sorted((*subset, int(feature_index))))
            if extended_subset in visited_subsets:
                continue
            visited_subsets.add(extended_subset)
            merit = merits[feature_index]
            heapq.heappush(frontier, (-merit, extended_subset))
            if merit > best_merit + MIN_MERIT_GAIN:
                best_merit = merit
                best_subset = extended_subset
                stale_expansion_count = 0
    return best_subset


def _find_cut_points(sorted_values: Features, one_hot_classes: np.ndarray) -> Iterator[float]:
    """Yield, recursively, each cut point that saves more bits than its description needs."""
    cut_indices = np.flatnonzero(np.diff(sorted_values)) + 1
    if not len(cut_indices):
        return
    value_count = len(sorted_values)
    class_counts = one_hot_classes.sum(axis=0)
    lower_counts = one_hot_classes.cumsum(axis=0)[cut_indices - 1]
    upper_counts = class_counts - lower_counts
    lower_bits = cut_indices * _compute_entropy(lower_counts)
    upper_bits = (value_count - cut_indices) * _compute_entropy(upper_counts)
    split_entropies = (lower_bits + upper_bits) / value_count
    best_index = int(np.argmin(split_entropies))
    total_cost, *side_costs = [
        np.count_nonzero(counts) * _compute_entropy(counts)
        for counts in (class_counts, lower_counts[best_index], upper_counts[best_index])
    ]
    partition_count = 3.0 ** np.count_nonzero(class_counts) - 2
    description_bits = np.log2((value_count - 1) * partition_count) - total_cost + sum(side_costs)
    information_gain = _compute_entropy(class_counts) - split_entropies[best_index]
    if information_gain > description_bits / value_count:
        cut_index = cut_indices[best_index]
        yield sorted_values[cut_index - 1]
        yield from _find_cut_points(sorted_values[:cut_index], one_hot_classes[:cut_index])
        yield from _find_cut_points(sorted_values[cut_index:], one_hot_classes[cut_index:])


def _compute_entropy(counts: np.ndarray) -> np.ndarray:
    """Return the entropy in bits of the histograms along the last axis of `counts`."""
    probabilities = counts / counts.sum(axis=-1, keepdims=True)
    return -xlogy(probabilities, probabilities).sum(axis=-1) / np.log(2)
