"""The cache that the pages share, on a virtual clock."""

import json
import random
from collections import Counter

import pytest
import trio

from schedload._model.errors import AuthError, UnavailableError
from schedload._views import poller
from schedload._web.host_table import HostTable, Summary


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(poller, "monotonic", trio.current_time)
    monkeypatch.setattr(poller, "drive", lambda work: work)
    return poller.Poller()


@pytest.mark.parametrize(("seconds", "fetches"), [(0.01, 30), (0.6, 10)])
async def test_fifty_pages_fetch_as_often_as_one_and_a_slow_listing_less_often(
    cache, seconds, fetches, autojump_clock
):
    times = []

    async def fetch():
        times.append(trio.current_time())
        await trio.sleep(seconds)

    async def page(delay):
        await trio.sleep(delay)
        while True:
            await cache.get("key", fetch, 2)
            await trio.sleep(1)

    with trio.move_on_after(60):
        async with trio.open_nursery() as nursery:
            for number in range(50):
                nursery.start_soon(page, number / 50)
    assert fetches - 2 <= len(times) <= fetches


async def test_slow_listings_share_a_budget_and_hold_up_no_quick_one(cache, autojump_clock):
    fetches = Counter()

    async def page(key, seconds):
        async def fetch():
            fetches[seconds] += trio.current_time() > 100
            await trio.sleep(seconds)

        while True:
            await cache.get(key, fetch, 2)
            await trio.sleep(1)

    with trio.move_on_after(300):
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(page, number, 0.1)
            nursery.start_soon(page, "quick", 0.001)
    assert 0.08 <= fetches[0.1] * 0.1 / 200 <= 0.11
    assert fetches[0.001] >= 95


async def test_a_fetch_that_waited_for_a_restart_slows_no_later_one(cache, autojump_clock):
    durations, times = [0.01, 4], []

    async def fetch():
        times.append(trio.current_time())
        await trio.sleep(durations.pop(0) if durations else 0.01)

    with trio.move_on_after(10):
        while True:
            await cache.get("key", fetch, 2)
            await trio.sleep(0.5)
    assert len(times) == 4


async def test_a_lost_chooser_is_shared_and_one_callers_bad_token_is_not(cache, autojump_clock):
    outcomes = [AuthError("revoked"), "first", UnavailableError("gone"), "second", "third"]

    async def fetch():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    with pytest.raises(AuthError):
        await cache.get("key", fetch, 2)
    assert (await cache.get("key", fetch, 2)).value == "first"
    await trio.sleep(2)
    for _ in range(2):
        with pytest.raises(UnavailableError):
            await cache.get("key", fetch, 2)
    await trio.sleep(1)
    assert (await cache.get("key", fetch, 2)).value == "second"
    await trio.sleep(0.1)
    cache.expire()
    assert (await cache.get("key", fetch, 2)).value == "third"


async def test_pages_that_take_changes_at_any_pace_have_the_choosers_hosts():
    chance, loads, changed = random.Random(1), {}, set()

    class Chooser:
        async def listing(self, op, selection, since=None, **details):
            is_update = since is not None and chance.random() < 0.9
            names = changed if is_update else {*loads}
            rows = [{"hostname": name, "adj_load": loads[name]} for name in names & {*loads}]
            answer = {"rows": rows, "gone": list(names - {*loads}), "update": is_update}
            changed.clear()
            return answer | {"epoch": "e", "version": 0}

    table, pages, updates = HostTable(), [{"cursor": "", "loads": {}} for _ in range(3)], 0
    for _ in range(500):
        name = f"Host{chance.randrange(20)}"
        changed.add(name)
        loads[name] = chance.randrange(3)
        if chance.random() < 0.1:
            del loads[name]
        await table.refresh(Chooser())
        page = chance.choice(pages)
        answer = table.changes(page["cursor"])
        rows = [Summary(*row) for row in json.loads(answer["rows"])]
        kept = page["loads"] if answer["update"] else {}
        page |= {
            "cursor": answer["cursor"],
            "loads": kept | {r.name: r.load for r in rows},
        }
        assert page["loads"] == loads
        updates += answer["update"] and len(rows) < len(loads)
    assert updates > 250
