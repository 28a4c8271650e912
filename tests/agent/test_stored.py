import errno
import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import trio
import trio.testing

from schedload._model.errors import RefusedError, UsageError
from schedload_agent._state import HostState
from schedload_agent._stored import StoredFields, StoredFile
from tests.agent.waiting import until

SAMPLE = Path(__file__).parents[1] / "data/stored-v1.json"
OPEN = {"reserved": 0, "drained": 0}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "stored.json"


@pytest.fixture
def state():
    return HostState()


@pytest.fixture
def stored(path, state):
    with closing(StoredFile(path)) as file:
        yield StoredFields(file, state)


def on_disk(path):
    return json.loads(path.read_text())["fields"]


def fill_the_disk(monkeypatch):
    def no_space(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)


def test_version_1_is_read_and_written_back_unchanged(path):
    shutil.copy(SAMPLE, path)
    with closing(StoredFile(path)) as file:
        assert file.reporter_id == "5f1d0c6e8a7b4c2d9e3f6a1b0c8d7e42"
        assert file.fields_at_start["tool_version"] == "1.10"
        file.write(file.fields_at_start)
    assert path.read_text() == SAMPLE.read_text()


def test_a_missing_directory_is_created_and_the_id_lasts(tmp_path):
    with closing(StoredFile(tmp_path / "a/b/stored.json")) as first:
        assert first.fields_at_start == OPEN
    with closing(StoredFile(first.path)) as second:
        assert second.reporter_id == first.reporter_id


def test_a_place_that_cannot_hold_the_file_is_named(path):
    path.touch()
    with pytest.raises(UsageError, match=r"stored\.json/x.*--stored_filename"):
        StoredFile(path / "x")


def test_a_second_reporter_is_locked_out(path, stored):
    with pytest.raises(RefusedError, match="another slreportd is using"):
        StoredFile(path)


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b'{"version": 1, "id": "a", "fie',
        b"\xff\x00\xfe",
        b"[]",
        b"[" * 100_000,
        b'{"version": 2, "id": "a", "fields": {}}',
        b'{"version": 1, "fields": {}}',
    ],
    ids=lambda contents: repr(contents[:50]),
)
def test_a_damaged_file_is_named_and_kept(path, contents):
    path.write_bytes(contents)
    with pytest.raises(UsageError, match=f"{path} is damaged"):
        StoredFile(path)
    assert path.read_bytes() == contents


def test_a_write_cut_short_by_a_kill_leaves_the_old_contents(path):
    shutil.copy(SAMPLE, path)
    Path(f"{path}.new").write_text('{"version": 1, "id"')
    with closing(StoredFile(path)) as file:
        assert file.fields_at_start["class_sim"] == 1
        file.write({"a": 1})
    assert on_disk(path) == {"a": 1}


async def test_a_full_disk_refuses_the_change_and_loses_nothing(path, state, stored, monkeypatch):
    await stored.change({"a": 1}, {})
    fill_the_disk(monkeypatch)
    with pytest.raises(RefusedError, match="No space left on device"):
        await stored.change({"a": 2}, {})
    assert on_disk(path) == state.layers["stored"] == OPEN | {"a": 1}


async def test_of_two_changes_that_expect_the_same_one_wins(path, stored):
    winners = []

    async def reserve(user):
        try:
            await stored.change({"reserved": user}, {"reserved": 0, "reserved_by": None})
            winners.append(user)
        except RefusedError as error:
            assert "reserved has changed" in str(error)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(reserve, "first")
        nursery.start_soon(reserve, "second")
    assert winners == [on_disk(path)["reserved"]]


@pytest.mark.parametrize(
    "fields", [{f"f{n}": 1 for n in range(990)}, {f"f{n}": "x" * 1000 for n in range(70)}]
)
async def test_more_than_a_hello_can_carry_is_refused(path, stored, fields):
    with pytest.raises(RefusedError, match="the limit is"):
        await stored.change(fields, {})
    assert on_disk(path) == OPEN


def closure(kind, until):
    return {kind: "why", f"{kind}_by": "root", f"{kind}_at": 1, f"{kind}_until": until}


@pytest.mark.parametrize("disk_is_full", [False, True])
async def test_reservations_and_drains_expire_each_in_its_time(
    path, state, stored, nursery, mock_clock, monkeypatch, disk_is_full
):
    state.farm_time.choosers = ["only"]
    state.farm_time.hear("only", 0)
    mock_clock.rate = 1
    nursery.start_soon(stored.expire_when_due)
    await stored.change(closure("reserved", 3600) | closure("drained", 7200), {})
    if disk_is_full:
        fill_the_disk(monkeypatch)
    mock_clock.jump(3600)
    await until(lambda: not state.field("reserved"))
    assert state.layers["stored"] == {"reserved": 0} | closure("drained", 7200)
    mock_clock.jump(3600)
    await until(lambda: state.layers["stored"] == OPEN)
    assert (on_disk(path) == OPEN) != disk_is_full


async def test_only_the_first_chooser_that_tells_the_time_ends_anything(
    path, state, nursery, mock_clock
):
    async def reported(standby, primary):
        state.farm_time.hear("standby", standby)
        state.farm_time.hear("primary", primary)
        await trio.testing.wait_all_tasks_blocked()
        await stored.change({}, {})  # This waits for an expiry that is being written.
        return state.layers["stored"]

    both = closure("reserved", 1000) | closure("drained", 2000)
    with closing(StoredFile(path)) as file:
        file.write(both)
    with closing(StoredFile(path)) as file:
        stored, state.farm_time.choosers = StoredFields(file, state), ["primary", "standby"]
        nursery.start_soon(stored.expire_when_due)
        assert await reported(standby=None, primary=None) == both
        assert await reported(standby=5000, primary=999) == both
        assert await reported(standby=1000, primary=None) == {"reserved": 0} | closure(
            "drained", 2000
        )
        assert await reported(standby=1000, primary=2000) == OPEN
