"""The SQLite cache: concurrent writers, corrupt databases and storage that cannot be written."""

import pickle
import resource
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from audio_factories import read_json_output, start_python

from agerouter import cache
from agerouter.cache import ResultCache

CACHE_NAME = "training/results"
RECORD = {"text": "één 二", "words": [["one", 0.1, 0.30000000000000004]]}
WRITER_SCRIPT = f"""
import os
from agerouter.cache import ResultCache
store = ResultCache({CACHE_NAME!r})
for index in range(100):
    store.put_record(f"{{os.getpid()}}-{{index}}", {{"index": index}})
print(os.getpid())
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    directory = tmp_path / "cache #1?"  # These characters are special in SQLite's URIs.
    monkeypatch.setenv("AGEROUTER_CACHE", str(directory))
    return directory


@pytest.fixture
def database_path(cache_directory):
    """The path of a database that holds RECORD under the key "a"."""
    ResultCache(CACHE_NAME).put_record("a", RECORD)
    return cache_directory / f"{CACHE_NAME}.sqlite3"


def test_get_record_empty_cache_returns_none_and_creates_nothing(cache_directory):
    assert ResultCache(CACHE_NAME).get_record("a") is None
    assert not cache_directory.exists()


@pytest.mark.usefixtures("database_path")
def test_put_record_existing_key_replaces_record():
    assert ResultCache(CACHE_NAME).get_record("a") == RECORD
    ResultCache(CACHE_NAME).put_record("a", {"text": "new"})
    assert ResultCache(CACHE_NAME).get_record("a") == {"text": "new"}


@pytest.mark.usefixtures("database_path")
def test_get_record_after_pickling_returns_record():
    assert pickle.loads(pickle.dumps(ResultCache(CACHE_NAME))).get_record("a") == RECORD


def test_put_record_concurrent_threads_lose_nothing():
    stores = [ResultCache(CACHE_NAME), ResultCache(CACHE_NAME)]

    def put_index(index):
        stores[index % 2].put_record(str(index), {"index": index})

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(put_index, range(200)))
    store = ResultCache(CACHE_NAME)
    for index in range(200):
        assert store.get_record(str(index)) == {"index": index}


def test_put_record_concurrent_processes_lose_nothing():
    processes = [start_python(WRITER_SCRIPT) for _ in range(3)]
    store = ResultCache(CACHE_NAME)
    for process_id in map(read_json_output, processes):
        for index in range(100):
            assert store.get_record(f"{process_id}-{index}") == {"index": index}


def test_get_record_corrupt_value_returns_none(database_path):
    database_path.write_bytes(database_path.read_bytes().replace(b'"one"', b'"ore"'))
    assert ResultCache(CACHE_NAME).get_record("a") is None


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"not a database" * 100,
        lambda content: content[:5000],
        lambda content: content[:4096] + bytes(len(content) - 4096),
        lambda content: content.replace(b"content", b"contest"),
        lambda content: content.replace(b"CREATE TABLE", b"CREATE \xffABLE"),
    ],
    ids=["replaced", "truncated", "zeroed", "renamed_column", "invalid_schema"],
)
def test_put_record_corrupt_database_replaces_it(database_path, caplog, corrupt):
    database_path.write_bytes(corrupt(database_path.read_bytes()))
    store = ResultCache(CACHE_NAME)
    assert store.get_record("a") is None
    store.put_record("a", RECORD)
    assert ResultCache(CACHE_NAME).get_record("a") == RECORD
    assert caplog.messages == []


def test_put_record_cache_deleted_during_run_recreates_it(cache_directory):
    store = ResultCache(CACHE_NAME)
    store.put_record("a", RECORD)
    shutil.rmtree(cache_directory)
    store.put_record("b", RECORD)
    assert store.get_record("a") == RECORD
    assert ResultCache(CACHE_NAME).get_record("b") == RECORD


def test_put_record_uncreatable_cache_keeps_records_and_warns_once(cache_directory, caplog):
    cache_directory.touch()
    store = ResultCache(CACHE_NAME)
    store.put_record("a", RECORD)
    store.put_record("b", RECORD)
    assert store.get_record("a") == RECORD
    assert store.get_record("b") == RECORD
    [warning] = caplog.messages
    assert "cannot write to the cache" in warning


def test_put_record_full_disk_keeps_old_and_new_records(database_path):
    large_record = {"text": "x" * 100_000}
    store = ResultCache(CACHE_NAME)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * database_path.stat().st_size, hard_limit))
    try:
        store.put_record("b", large_record)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert store.get_record("a") == RECORD
    assert store.get_record("b") == large_record
    assert ResultCache(CACHE_NAME).get_record("b") is None


def test_put_record_locked_database_keeps_record_and_database(database_path, monkeypatch):
    monkeypatch.setattr(cache, "DATABASE_LOCK_TIMEOUT_SECONDS", 0.01)
    store = ResultCache(CACHE_NAME)
    with closing(sqlite3.connect(database_path)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        assert store.get_record("a") is None
        store.put_record("b", RECORD)
    assert store.get_record("b") == RECORD
    assert ResultCache(CACHE_NAME).get_record("a") == RECORD
