"""Digests, and file access that tolerates a killed process: atomic writes, locks and records."""

import functools
import hashlib
import json
import os
import threading
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import filelock

type JsonRecord = dict[str, Any]


def compute_digest(*values: Any) -> str:
    """Return a hexadecimal SHA-256 digest of JSON-serializable `values`, in any key order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file, which is read again only if it changes."""
    status = path.stat()
    return _hash_file(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=100_000)
def _hash_file(path: Path, *_file_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def resolve_if_path(source: str) -> str:
    """Make `source` absolute if it is an existing path; a Hugging Face id is returned unchanged."""
    path = Path(source)
    return str(path.resolve()) if path.exists() else source


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step, so that a reader gets either the old content or `content`."""
    with _stage_file(path, content) as staged_path:
        staged_path.replace(path)


def replace_files(contents: Mapping[Path, bytes | str | None]) -> None:
    """Write or delete several files together.

    All new content is on disk before the first file is replaced.

    Args:
        contents: The new content of each path, or None to delete the path.

    Raises:
        OSError: A file cannot be written. Every path then has its old content.
    """
    with ExitStack() as stack:
        staged_paths = {
            path: stack.enter_context(_stage_file(path, content))
            for path, content in contents.items()
            if content is not None
        }
        backup_paths = []
        with ExitStack() as rollback:
            for path in contents:
                if path.is_file():
                    backup_path = _make_temporary_path(path)
                    path.replace(backup_path)
                    rollback.callback(backup_path.replace, path)
                    backup_paths.append(backup_path)
            for path, staged_path in staged_paths.items():
                staged_path.replace(path)
                rollback.callback(path.unlink)
            rollback.pop_all()
        for backup_path in backup_paths:
            backup_path.unlink()


@contextmanager
def _stage_file(path: Path, content: bytes | str) -> Iterator[Path]:
    """Yield a temporary file with `content` in the directory of `path`; delete it if it remains."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged_path = _make_temporary_path(path)
    try:
        with staged_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        yield staged_path
    finally:
        staged_path.unlink(missing_ok=True)


def _make_temporary_path(path: Path) -> Path:
    # The name does not extend that of `path`, which may already have the maximum length.
    return path.with_name(f".{uuid.uuid4().hex}.tmp")


def format_json(value: Any) -> str:
    """Return `value` as indented JSON with a final newline. NaN raises ValueError."""
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_atomically(path, format_json(value))


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Lock `path` against other threads and processes. A killed process releases its lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file_path = path.with_name(f".{path.name.lstrip('.')}.lock")
    with filelock.FileLock(lock_file_path):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                lock_file_path.unlink()


class RecordStore(Protocol):
    """A persistent, thread-safe mapping from keys to JSON objects."""

    def get_record(self, key: str) -> JsonRecord | None:
        """Return the record under `key`, or None if it is missing or corrupt."""

    def put_record(self, key: str, record: JsonRecord) -> None:
        """Store `record` under `key`, replacing any previous record."""


class JsonlRecordStore:
    """A `RecordStore` in an append-only JSON Lines file, for files that users keep.

    Each line holds a record's fields, its `key` and a `crc32` checksum, and is written as soon as
    the record is stored. Corrupt lines are skipped. Iteration yields the records, oldest first.

    A pickled store is restored as a read-only one, so that a cluster's workers never write the
    file. They return their records through `drain_pending_records`.

    Args:
        path: The file, which need not exist.
        read_only: Never modify the file, and treat it as empty if it is unreadable. New records
            stay in memory.

    Raises:
        OSError: The store is writable, and `path` cannot be read or its directory created.
    """

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self._path = path.absolute()
        self._is_read_only = read_only
        self._instance_id = uuid.uuid4().hex
        self._records: dict[str, JsonRecord] = {}
        self._pending_records: dict[str, JsonRecord] = {}
        self._read_offset = 0  # bytes
        self._lock = threading.Lock()
        if not read_only:
            path.parent.mkdir(parents=True, exist_ok=True)
        self.read_new_records()

    def __iter__(self) -> Iterator[JsonRecord]:
        return iter(self._records.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_worker_store, (self._path, self._instance_id)

    def get_record(self, key: str) -> JsonRecord | None:
        """Return the record under `key`, or None if it is missing or corrupt."""
        with self._lock:
            return self._records.get(key)

    def put_record(self, key: str, record: JsonRecord) -> None:
        """Store `record` under `key`, replacing any previous record.

        Raises:
            OSError: The file cannot be written.
        """
        with self._lock:
            if self._is_read_only:
                self._pending_records[key] = record
            elif self._records.get(key) != record:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(_format_line(key, record))
            self._index_record(key, record)

    def read_new_records(self) -> list[JsonRecord]:
        """Load and return the records that any process has appended since the previous read.

        A writable store also removes an incomplete last line. So processes that share the file
        must hold `lock_path` while they open, read or write it.
        """
        new_records = []
        with self._lock:
            for line in self._read_complete_lines():
                entry = _parse_line(line)
                if entry is not None:
                    key, record = entry
                    self._index_record(key, record)
                    new_records.append(record)
        return new_records

    def drain_pending_records(self) -> dict[str, JsonRecord]:
        """Return, by key, the records that a read-only store got since the previous call."""
        with self._lock:
            pending_records = self._pending_records
            self._pending_records = {}
        return pending_records

    def _read_complete_lines(self) -> list[bytes]:
        content = b""
        ignored_error = OSError if self._is_read_only else FileNotFoundError
        with suppress(ignored_error), self._path.open("rb") as file:
            file.seek(self._read_offset)
            content = file.read()
        complete_length = content.rfind(b"\n") + 1
        self._read_offset += complete_length
        # A killed process can leave a partial line, which would corrupt the next appended record.
        if complete_length < len(content) and not self._is_read_only:
            os.truncate(self._path, self._read_offset)
        return content[:complete_length].splitlines()

    def _index_record(self, key: str, record: JsonRecord) -> None:
        self._records.pop(key, None)  # A replaced record moves to the end of the iteration order.
        self._records[key] = record


def _format_line(key: str, record: JsonRecord) -> str:
    fields = {"key": key, **record}
    return json.dumps(fields | {"crc32": _compute_crc32(fields)}) + "\n"


def _parse_line(line: bytes) -> tuple[str, JsonRecord] | None:
    """Return the key and the record of `line`, or None if it is corrupt."""
    try:
        fields = json.loads(line)
    except ValueError:
        return None
    if not isinstance(fields, dict) or not isinstance(fields.get("key"), str):
        return None
    # The checksum is optional: users keep files from the releases of formats 1 to 3, without any.
    checksum = fields.pop("crc32", None)
    if checksum is not None and checksum != _compute_crc32(fields):
        return None
    key = fields.pop("key")
    return key, fields


def _compute_crc32(fields: JsonRecord) -> int:
    return zlib.crc32(json.dumps(fields).encode())


@functools.lru_cache(maxsize=1)
def _open_worker_store(path: Path, _instance_id: str) -> JsonlRecordStore:
    """Open `path` once for all the tasks that a worker receives from one store."""
    return JsonlRecordStore(path, read_only=True)
