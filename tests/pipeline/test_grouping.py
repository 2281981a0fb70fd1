"""The grouping of a speaker's recordings and chunks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.pipeline.grouping import group_indices, restore_order

ITEMS = st.lists(st.tuples(st.sampled_from([None, "a", "b"]), st.floats(0, 50)), max_size=40)


def group_items(items):
    return group_indices([key for key, _ in items], lambda index: items[index][1], 30, 30)


@given(ITEMS)
def test_group_indices_never_mixes_keys_and_bounds_duration(items):
    for indices in group_items(items):
        keys = {items[index][0] for index in indices}
        durations = [items[index][1] for index in indices]
        assert len(keys) == 1
        assert len(indices) == 1 or (None not in keys and max(durations) <= 30)
        assert sum(durations) <= 60.001


@given(ITEMS)
def test_restore_order_yields_each_index_in_order(items):
    groups = group_items(items)
    assert list(restore_order(groups, groups)) == list(range(len(items)))


def test_group_indices_leaves_no_short_remainder():
    assert list(map(len, group_items([("a", 3.0)] * 12))) == [6, 6]


def test_group_indices_reads_no_duration_of_single_items():
    groups = group_indices([None, "a", None], lambda _: pytest.fail("read a duration"), 30, 30)
    assert groups == [[0], [1], [2]]


def test_restore_order_does_not_wait_for_subsequent_groups():
    def generate_results():
        yield ["first", "third"]
        pytest.fail("the second group was requested")

    assert next(restore_order([[0, 2], [1]], generate_results())) == "first"
