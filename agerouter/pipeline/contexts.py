"""The decoding contexts of a router's streams and `Speaker` objects, under one memory limit."""

import itertools
import threading
import weakref
from typing import NamedTuple

from agerouter.types.context import EMPTY_CONTEXT, DecodingContext

MAX_CONTEXT_BYTES = 1_000_000_000  # Parakeet needs up to 30 MB for each context


class ContextKey(NamedTuple):
    """What all the chunks that share a context have in common."""

    speaker: str
    route: str
    language: str


class _CacheEntry(NamedTuple):
    context: DecodingContext
    sequence_number: int  # of its insertion
    byte_count: int


class ContextCache:
    """Stores contexts while their owner exists. Above `max_bytes`, the oldest are evicted.

    Threads may share it.
    """

    def __init__(self, max_bytes: int = MAX_CONTEXT_BYTES) -> None:
        self.max_bytes = max_bytes
        self._entries_by_owner = weakref.WeakKeyDictionary[object, dict[ContextKey, _CacheEntry]]()
        self._sequence_numbers = itertools.count()
        self._lock = threading.RLock()

    @property
    def byte_count(self) -> int:
        """The memory that all stored contexts occupy."""
        return sum(entry.byte_count for _, _, entry in self._list_entries())

    def get_context(self, owner: object, key: ContextKey) -> DecodingContext:
        """Return the context that `owner` stored under `key`, or else an empty one."""
        with self._lock:
            entry = self._entries_by_owner.get(owner, {}).get(key)
        return entry.context if entry else EMPTY_CONTEXT

    def put_context(self, owner: object, key: ContextKey, context: DecodingContext) -> None:
        """Store the `context` of `owner` under `key`."""
        with self._lock:
            entry = _CacheEntry(context, next(self._sequence_numbers), context.byte_count)
            self._entries_by_owner.setdefault(owner, {})[key] = entry
            while self.byte_count > self.max_bytes:
                self._evict_oldest()

    def remove_owner(self, owner: object) -> None:
        """Free all the contexts of `owner`."""
        with self._lock:
            self._entries_by_owner.pop(owner, None)

    def _list_entries(self) -> list[tuple[object, ContextKey, _CacheEntry]]:
        with self._lock:
            return [
                (owner, key, entry)
                for owner, entries in self._entries_by_owner.items()
                for key, entry in entries.items()
            ]

    def _evict_oldest(self) -> None:
        owner, key, _ = min(self._list_entries(), key=lambda item: item[2].sequence_number)
        del self._entries_by_owner[owner][key]
        if not self._entries_by_owner[owner]:
            self.remove_owner(owner)


class ContextScope(NamedTuple):
    """The contexts of one `owner` in `cache`, which are all that one call may use.

    With `is_read_only`, the call's speech is not added to them.
    """

    cache: ContextCache
    owner: object
    is_read_only: bool = False

    def get_context(self, key: ContextKey) -> DecodingContext:
        """Return the owner's context for `key`."""
        return self.cache.get_context(self.owner, key)

    def put_context(self, key: ContextKey, context: DecodingContext) -> None:
        """Replace the owner's context for `key`, unless the scope is read-only."""
        if not self.is_read_only:
            self.cache.put_context(self.owner, key, context)
