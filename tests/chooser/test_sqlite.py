"""Where the SQLite store waits for its disk."""

import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from schedload._chooser.storage import sqlite
from schedload._model.errors import RefusedError


@pytest.fixture
def disk(monkeypatch):
    """A sync takes `seconds` on a virtual clock, and notes whether it held up the event loop."""
    disk = SimpleNamespace(now=0, seconds=0, in_loop=[], error=None)

    def sync(descriptor):
        if disk.error:
            raise disk.error
        disk.now += disk.seconds
        disk.in_loop.append(threading.current_thread() is loop_thread)

    loop_thread = threading.current_thread()
    monkeypatch.setattr(sqlite, "_sync_data", sync)
    monkeypatch.setattr(sqlite, "time", SimpleNamespace(perf_counter=lambda: disk.now))
    return disk


@pytest.fixture
def store(tmp_path):
    with closing(sqlite.SqliteStore(str(tmp_path))) as store:
        yield store


async def write(store, times, durable=True):
    for number in range(times):
        store.submit({"key": number}, durable=durable)
        await store.settled()


async def test_each_durable_write_is_synced_and_a_slow_disk_holds_up_the_loop_once(disk, store):
    await write(store, 5, durable=False)
    await write(store, 20)
    assert len(disk.in_loop) == 20 and not disk.in_loop[0] and disk.in_loop[-1]
    disk.seconds = 0.01
    await write(store, 20)
    assert disk.in_loop[20:] == [True] + [False] * 19


@pytest.mark.parametrize("earlier", [0, 20], ids=["in a thread", "in the loop"])
async def test_a_sync_that_fails_refuses_the_grant(disk, store, earlier):
    await write(store, earlier)
    disk.error = OSError(5, "Input/output error")
    with pytest.raises(RefusedError, match="Input/output error"):
        await write(store, 1)
    assert "Input/output error" in store.problem
    disk.error = None
    await write(store, 1)
    assert store.problem is None
