"""The memory limit and the isolation of decoding contexts."""

import numpy as np

from agerouter import Speaker
from agerouter.pipeline.contexts import ContextCache, ContextKey, ContextScope
from agerouter.types.context import EMPTY_CONTEXT, DecodingContext

KEY = ContextKey("SPEAKER_00", "child", "en")


def make_context(byte_count):
    return DecodingContext({"layer": np.zeros(byte_count, np.uint8)})


def test_get_context_differs_by_owner_and_key():
    cache = ContextCache()
    owner = Speaker()
    context = make_context(10)
    cache.put_context(owner, KEY, context)
    assert cache.get_context(owner, KEY) is context
    assert cache.get_context(Speaker(), KEY) is EMPTY_CONTEXT
    assert cache.get_context(owner, KEY._replace(route="baseline")) is EMPTY_CONTEXT


def test_put_context_above_limit_evicts_least_recently_stored():
    cache = ContextCache(max_bytes=25)
    first, second, third = Speaker(), Speaker(), Speaker()
    for owner in (first, second, first, third):
        cache.put_context(owner, KEY, make_context(10))
    byte_counts = [cache.get_context(owner, KEY).byte_count for owner in (first, second, third)]
    assert byte_counts == [10, 0, 10]


def test_context_is_freed_with_its_owner():
    cache = ContextCache()
    owner = Speaker()
    cache.put_context(owner, KEY, make_context(10))
    assert cache.byte_count == 10
    del owner
    assert cache.byte_count == 0


def test_put_context_in_read_only_scope_stores_nothing():
    scope = ContextScope(ContextCache(), Speaker(), is_read_only=True)
    scope.put_context(KEY, make_context(10))
    assert scope.get_context(KEY) is EMPTY_CONTEXT
