"""The chooser's own loops, on a virtual clock."""

import itertools
from unittest import mock

import pytest
import trio
import trio.testing

from schedload._chooser import service as service_module
from schedload._chooser.auth.identity import Identity
from schedload._chooser.config import Settings
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._core.request import Caller
from schedload._system.link import Link, LinkClosed


@pytest.fixture
def service(nursery, monkeypatch):
    """Every step ends a slice."""
    monkeypatch.setattr(service_module, "SLICE_SECONDS", -1)
    return Service(Settings(), nursery)


def taking(seconds, clock, done):
    for _ in range(seconds):
        clock.jump(1)
        done.append(1)
        yield
    return "the answer"


def connect(service):
    ours, theirs = trio.testing.memory_stream_pair()
    return Link(ours), Session(
        service, Link(theirs), Identity(Caller("user"), "user", "kernel"), trio.CancelScope()
    )


async def test_another_task_waits_for_one_slice_however_much_long_work_there_is(service):
    turns = []

    def long_work():
        for _ in range(20):
            yield
            turns.append("slice")

    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(service.run, long_work())
        while turns.count("slice") < 200:
            await trio.lowlevel.checkpoint()
            turns.append("other")
    later = [len(list(run)) for kind, run in itertools.groupby(turns[20:]) if kind == "slice"]
    assert max(later) == 1


async def test_a_client_is_told_to_wait_during_long_work(service, mock_clock):
    client, session = connect(service)
    assert await session.run_read_only(taking(7, mock_clock, [])) == "the answer"
    for _ in range(2):
        assert await client.receive() == {"op": "waiting", "next": 2, "busy": True}


async def test_work_stops_when_its_client_has_gone_unless_it_changes_the_farm(service, mock_clock):
    client, session = connect(service)
    await client.stream.aclose()
    looked, changed = [], []
    with pytest.raises(LinkClosed):
        await session.run_read_only(taking(9, mock_clock, looked))
    with trio.CancelScope() as scope:
        scope.cancel()
        await service.run(taking(9, mock_clock, changed), session.keep_alive_if_possible)
    assert (len(looked), len(changed)) == (3, 9)


async def test_ticks_go_on_after_one_fails(service, nursery, autojump_clock, caplog):
    with mock.patch.object(
        service.farm, "tick", side_effect=[ZeroDivisionError, *[()] * 99]
    ) as tick:
        nursery.start_soon(service.keep_time)
        await trio.sleep(1)
    assert tick.call_count > 10
    assert "a tick met an internal error" in caplog.text


async def test_a_flood_of_one_kind_of_event_pushes_out_no_other(service):
    others = [("reload", "it is reloaded"), ("slow", "a is slow"), ("slow", "b is slow")]
    events = others + [("join", f"h{number} joined") for number in range(300)]
    for code, text in events:
        service.note(text, code=code)
    assert [event[1:] for event in service.events] == others + events[-97:]
