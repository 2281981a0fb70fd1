"""The cache of results that can be computed again.

A cache that is read-only, full or cannot be created never stops a job: entries that cannot be
written stay in memory until the process ends. Corrupt entries count as missing.
"""

import functools
import json
import logging
import os
import shutil
import sqlite3
import threading
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import platformdirs

from agerouter.errors import AgeRouterError
from agerouter.storage import (
    JsonRecord,
    compute_digest,
    compute_file_digest,
    lock_path,
    write_atomically,
)

log = logging.getLogger(__name__)

CHECKSUM_BYTES = 4  # A CRC-32 is fast enough to verify on every read in a training loop.
CHECKSUM_FILENAME = ".checksum"
DATABASE_LOCK_TIMEOUT_SECONDS = 30.0

# Changes that could not be written, by path. None marks a deleted entry.
_unsaved_entries: dict[Path, bytes | None] = {}


def get_cache_directory(name: str = "") -> Path:
    """Return the path `name` in the cache, whose root AGEROUTER_CACHE sets. It may not exist."""
    root = os.environ.get("AGEROUTER_CACHE") or platformdirs.user_cache_dir("agerouter")
    return Path(root, name)


def report_cache_error(error: Exception) -> None:
    """Warn that the cache cannot be written, once for each cache directory."""
    log.debug("cache write failed: %s", error)
    _warn_once(get_cache_directory())


@functools.cache
def _warn_once(cache_directory: Path) -> None:
    log.warning(
        "cannot write to the cache %s, so later runs repeat this work; "
        "set AGEROUTER_CACHE to a writable directory with free space",
        cache_directory,
    )


class ResultCache:
    """A `RecordStore` in an SQLite database in the cache, which threads and processes may share.

    Storage errors are never raised. A corrupt database is replaced at the next write. After any
    other write error there is one warning, and new records stay in this object's memory.

    A pickled instance reopens `name` in the cache of the process that restores it.

    Args:
        name: The database's relative path in the cache, without a suffix, such as "training/dev".
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._path = get_cache_directory(f"{name}.sqlite3").absolute()
        # A stored record remains available to this run, whatever happens to the database.
        self._stored_records: dict[str, JsonRecord] = {}
        self._is_readable = True
        self._is_writable = True
        # Without this lock, threads would wait for each other in SQLite's slower polling loop.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ResultCache, (self._name,)

    def get_record(self, key: str) -> JsonRecord | None:
        """Return the record under `key`, or None if it is missing or corrupt."""
        with self._lock:
            if key in self._stored_records:
                return self._stored_records[key]
            if not self._is_readable:
                return None
            try:
                content = self._select_content(key)
            except (sqlite3.Error, UnicodeDecodeError) as error:
                if _get_sqlite_error_code(error) == sqlite3.SQLITE_BUSY:
                    self._is_readable = False  # Every further read would wait for the timeout.
                return None
        return None if content is None else json.loads(content)

    def put_record(self, key: str, record: JsonRecord) -> None:
        """Store the JSON-serializable `record` under `key`, replacing any previous record."""
        content = json.dumps(record).encode()
        with self._lock:
            self._stored_records[key] = record
            if not self._is_writable:
                return
            try:
                self._write_content(key, content)
            except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
                self._is_writable = False
                report_cache_error(error)

    def _open_connection(self, mode: str) -> closing[sqlite3.Connection]:
        """Connect for one operation, so that no connection outlives a fork or a deleted file."""
        uri = f"{self._path.as_uri()}?mode={mode}"
        return closing(
            sqlite3.connect(uri, timeout=DATABASE_LOCK_TIMEOUT_SECONDS, uri=True, autocommit=True)
        )

    def _select_content(self, key: str) -> bytes | None:
        # The mode "rw" creates no file, rolls back a killed write, and reads a read-only file.
        with self._open_connection("rw") as connection:
            row = connection.execute("SELECT content FROM records WHERE key = ?", [key]).fetchone()
        if row is None or not isinstance(row[0], bytes):
            return None
        return _verify_checksum(key, row[0])

    def _write_content(self, key: str, content: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._insert_content(key, content)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if not _is_database_corrupt(error):
                raise
            self._path.unlink(missing_ok=True)
            self._insert_content(key, content)

    def _insert_content(self, key: str, content: bytes) -> None:
        # The default rollback journal is used because WAL fails on network and read-only storage.
        with self._open_connection("rwc") as connection:
            # A commit still survives a killed process. A power failure costs only recomputation.
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, content)")
            # SQLite does not detect corruption within a value, so each value has a checksum.
            row = (key, _append_checksum(key, content))
            connection.execute("INSERT OR REPLACE INTO records (key, content) VALUES (?, ?)", row)


def _get_sqlite_error_code(error: Exception) -> int:
    """Return the primary result code of `error`, or 0 if it has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_database_corrupt(error: Exception) -> bool:
    # A corrupt schema gives SQLITE_ERROR, or an error message that is not valid UTF-8.
    if isinstance(error, UnicodeDecodeError):
        return True
    corruption_codes = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return _get_sqlite_error_code(error) in corruption_codes


def write_cached(path: Path, content: bytes, *, required: bool = True) -> None:
    """Store a file entry, with a checksum.

    Args:
        path: The entry's path, from `get_cache_directory`.
        content: The bytes to store.
        required: Whether this run reads the entry later. If writing fails, a required entry stays
            in memory and any other is dropped.
    """
    try:
        write_atomically(path, _append_checksum(path.name, content))
    except OSError as error:
        report_cache_error(error)
        if required:
            _unsaved_entries[path] = content
    else:
        _unsaved_entries.pop(path, None)


def read_cached(path: Path) -> bytes | None:
    """Return what `write_cached` stored at `path`, or None if it is missing or corrupt."""
    if path in _unsaved_entries:
        return _unsaved_entries[path]
    try:
        stored_bytes = path.read_bytes()
    except OSError:
        return None
    return _verify_checksum(path.name, stored_bytes)


def require_cached(path: Path) -> bytes:
    """Return the entry that this run stored at `path`.

    Raises:
        AgeRouterError: The entry is missing or corrupt.
    """
    content = read_cached(path)
    if content is None:
        raise AgeRouterError(
            f"{path}: the cache entry was deleted or damaged during the run; run again to resume"
        )
    return content


def get_cached_size(path: Path) -> int:
    """Return the size in bytes of the content stored at `path`, without reading it."""
    content = _unsaved_entries.get(path)
    if content is not None:
        return len(content)
    return path.stat().st_size - CHECKSUM_BYTES


def delete_cached(path: Path) -> None:
    """Delete the entry at `path`. In a read-only cache, hide it from this process instead."""
    _unsaved_entries.pop(path, None)
    try:
        path.unlink(missing_ok=True)
    except OSError:
        _unsaved_entries[path] = None


def ensure_directory(directory: Path, write_files: Callable[[], object]) -> bool:
    """Create the files of a cached directory, unless they are present and intact.

    An intact directory needs no write access.

    Args:
        directory: The directory, from `get_cache_directory`.
        write_files: Writes the files. If it raises, the directory is removed.

    Returns:
        Whether the files were already intact.

    Raises:
        OSError: The files are not intact, and the cache cannot be written.
    """
    if _is_directory_intact(directory):
        return True
    with lock_path(directory):
        if _is_directory_intact(directory):
            return True
        shutil.rmtree(directory, ignore_errors=True)
        try:
            write_files()
            write_cached(directory / CHECKSUM_FILENAME, _hash_directory(directory))
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
    return False


def _is_directory_intact(directory: Path) -> bool:
    checksum = read_cached(directory / CHECKSUM_FILENAME)
    with suppress(OSError):  # Another process may be replacing the files.
        return checksum is not None and checksum == _hash_directory(directory)
    return False


def _hash_directory(directory: Path) -> bytes:
    file_digests = {
        str(path.relative_to(directory)): compute_file_digest(path)
        for path in directory.rglob("[!.]*")
        if path.is_file()
    }
    return compute_digest(file_digests).encode()


def _append_checksum(name: str, content: bytes) -> bytes:
    return content + _compute_checksum(name, content)


def _verify_checksum(name: str, stored_bytes: bytes) -> bytes | None:
    """Invert `_append_checksum`, or return None if the checksum does not match."""
    content = stored_bytes[:-CHECKSUM_BYTES]
    if stored_bytes[-CHECKSUM_BYTES:] != _compute_checksum(name, content):
        return None
    return content


def _compute_checksum(name: str, content: bytes) -> bytes:
    """Include `name`, so that content which is stored under another name is rejected."""
    return zlib.crc32(content, zlib.crc32(os.fsencode(name))).to_bytes(CHECKSUM_BYTES)
