"""Divide a speaker's recordings or chunks into groups of similar duration."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

type IndexGroup = list[int]


def group_indices(
    keys: Sequence[Hashable | None],
    get_seconds: Callable[[int], float],
    max_item_seconds: float,
    max_mean_seconds: float,
) -> list[IndexGroup]:
    """Group the indices of equal `keys`, in order.

    Args:
        keys: The key of each item. An item whose key is None is a group of one.
        get_seconds: Returns the duration of the item at an index. It is called only if needed.
        max_item_seconds: A longer item is a group of one.
        max_mean_seconds: The limit of the mean duration of one key's groups.

    Returns:
        Each index once. The groups are sorted by their first index.
    """
    indices_by_key: dict[Hashable, IndexGroup] = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    groups = []
    for key, indices in indices_by_key.items():
        durations = {}
        if key is not None and len(indices) > 1:
            durations = {index: get_seconds(index) for index in indices}
        short_durations = {
            index: seconds for index, seconds in durations.items() if seconds <= max_item_seconds
        }
        groups += [[index] for index in indices if index not in short_durations]
        groups += _split_evenly(short_durations, max_mean_seconds)
    return sorted(groups)


def _split_evenly(durations: dict[int, float], max_mean_seconds: float) -> list[IndexGroup]:
    """Divide the indices in `durations` into runs of about equal duration, by their midpoints."""
    total_seconds = math.fsum(durations.values())
    group_count = math.ceil(total_seconds / max_mean_seconds)
    groups: dict[int, IndexGroup] = defaultdict(list)
    start = 0.0
    for index, seconds in durations.items():
        fraction = (start + seconds / 2) / (total_seconds or 1)
        groups[min(int(fraction * group_count), group_count - 1)].append(index)
        start += seconds
    return list(groups.values())


def restore_order[Result](
    groups: Sequence[IndexGroup], group_results: Iterable[Sequence[Result]]
) -> Iterator[Result]:
    """Yield the result for each index of `groups` in ascending order, as soon as it is known."""
    pending_results: dict[int, Result] = {}
    next_index = 0
    for indices, results in zip(groups, group_results, strict=True):
        pending_results.update(zip(indices, results, strict=True))
        while next_index in pending_results:
            yield pending_results.pop(next_index)
            next_index += 1
