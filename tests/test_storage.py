"""Atomic writes, locks, and the JSON Lines files that users keep."""

import json
import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from audio_factories import REPOSITORY_ROOT

from agerouter.storage import JsonlRecordStore, lock_path, write_atomically

RELEASED_HYPOTHESES_PATHS = sorted(REPOSITORY_ROOT.glob("tests/released/*/*/hypotheses.jsonl"))


def test_write_atomically_interrupted_leaves_only_old_file(tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    write_atomically(path, "old")

    def raise_interrupt(_descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, "new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_jsonl_store_truncated_at_any_byte_keeps_complete_records(tmp_path):
    path = tmp_path / "records.jsonl"
    store = JsonlRecordStore(path)
    store.put_record("a", {"text": "één\u2028regel"})
    first_line_length = path.stat().st_size
    store.put_record("b", {"text": "二"})
    content = path.read_bytes()
    for length in range(first_line_length, len(content)):
        path.write_bytes(content[:length])
        JsonlRecordStore(path).put_record("c", {"text": "three"})
        reopened_store = JsonlRecordStore(path)
        assert reopened_store.get_record("a") == {"text": "één\u2028regel"}
        assert reopened_store.get_record("b") is None
        assert reopened_store.get_record("c") == {"text": "three"}


def test_jsonl_store_corrupt_record_is_skipped(tmp_path):
    path = tmp_path / "records.jsonl"
    JsonlRecordStore(path).put_record("a", {"text": "one"})
    path.write_text(path.read_text().replace("one", "ore"))
    assert JsonlRecordStore(path).get_record("a") is None


@pytest.mark.parametrize("released_path", RELEASED_HYPOTHESES_PATHS, ids=lambda p: p.parts[-3])
def test_jsonl_store_released_file_loads_every_record(released_path, tmp_path):
    path = tmp_path / "hypotheses.jsonl"
    shutil.copy(released_path, path)
    store = JsonlRecordStore(path)
    for line in released_path.read_text().splitlines():
        expected_record = json.loads(line)
        key = expected_record.pop("key")
        expected_record.pop("crc32", None)
        assert store.get_record(key) == expected_record
    assert path.read_bytes() == released_path.read_bytes()


def test_jsonl_store_writes_released_line_format(tmp_path):
    released_line = RELEASED_HYPOTHESES_PATHS[3].read_text().splitlines()[0]
    record = json.loads(released_line)
    key = record.pop("key")
    del record["crc32"]
    JsonlRecordStore(tmp_path / "records.jsonl").put_record(key, record)
    assert (tmp_path / "records.jsonl").read_text() == f"{released_line}\n"


def test_jsonl_store_read_new_records_returns_other_writers_records(tmp_path):
    path = tmp_path / "records.jsonl"
    store = JsonlRecordStore(path)
    JsonlRecordStore(path).put_record("a", {"text": "one"})
    assert store.read_new_records() == [{"text": "one"}]
    assert store.read_new_records() == []


def test_jsonl_store_unpickled_keeps_new_records_pending(tmp_path):
    path = tmp_path / "records.jsonl"
    store = JsonlRecordStore(path)
    store.put_record("a", {"text": "one"})
    worker_store = pickle.loads(pickle.dumps(store))
    worker_store.put_record("b", {"text": "two"})
    assert list(worker_store) == [{"text": "one"}, {"text": "two"}]
    assert worker_store.drain_pending_records() == {"b": {"text": "two"}}
    assert worker_store.drain_pending_records() == {}
    assert JsonlRecordStore(path).get_record("b") is None


def test_lock_path_excludes_other_threads_and_leaves_no_file(tmp_path):
    path = tmp_path / "counter"
    path.write_text("0")

    def increment_counter(_index):
        with lock_path(path):
            value = int(path.read_text())
            time.sleep(0.001)
            path.write_text(str(value + 1))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(100)))
    assert path.read_text() == "100"
    assert list(tmp_path.iterdir()) == [path]
