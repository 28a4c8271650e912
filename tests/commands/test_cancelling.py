"""Waits that are cancelled, under trio and asyncio."""

import asyncio
import random
import signal
import threading
from collections import Counter

import anyio
import pytest

import schedload
from tests.daemons import PATIENCE, eventually

WAITS, AT_ONCE = 1000, 8
# One wait in this many is given long enough to be granted, however busy the machine is.
PATIENT_EVERY = 100


async def by_scope(seconds, work):
    with anyio.move_on_after(seconds) as scope:
        await work()
    return scope.cancelled_caught


async def by_task_cancel(seconds, work):
    task = asyncio.create_task(work())
    await asyncio.wait([task], timeout=seconds)
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled() or task.result()


@pytest.mark.parametrize(
    ("backend", "cancel", "tls"),
    [
        ("trio", by_scope, False),
        pytest.param("asyncio", by_task_cancel, False, marks=pytest.mark.slow),
        pytest.param("asyncio", by_scope, True, marks=pytest.mark.slow),
    ],
    ids=["trio", "asyncio", "asyncio-tls"],
)
def test_a_thousand_waits_cancelled_at_random_leave_no_hold_and_no_waiter(
    cluster, request, backend, cancel, tls
):
    request.getfixturevalue("secure" if tls else "farm")
    cluster.start_reporter("a", "cpus=2")
    chance, ends = random.Random(backend), Counter()
    left = iter(range(WAITS))
    farm = schedload.AsyncClient(cluster.dhost, **cluster.client_settings)

    async def owned():
        async with farm.hold(cpus=1, wait=True):
            ends["granted"] += 1
            await anyio.sleep(0.05)

    async def timed():
        """Nothing but the client would end this hold within the hour."""
        key = f"k{chance.random()}"
        await farm.best(cpus=1, wait=True, hold_key=key, hold_time="1h")
        ends["granted"] += 1
        granted.append(key)

    async def wait_and_cancel():
        for number in left:
            seconds = chance.choice([0.002, 0.02, 0.05, 0.2]) * chance.random()
            if number % PATIENT_EVERY == 0:
                seconds = PATIENCE
            was_cancelled = await cancel(seconds, chance.choice([owned, timed]))
            ends["cancelled"] += bool(was_cancelled)
            while granted:
                await farm.hold_release(granted.pop())

    async def main():
        async with farm:
            await (await farm.hold()).release()
            async with anyio.create_task_group() as group:
                for _ in range(AT_ONCE):
                    group.start_soon(wait_and_cancel)
            # With the client still open, so that its death frees nothing.
            eventually(lambda: not cluster.client().holds())

    granted = []
    anyio.run(main, backend=backend)
    assert ends["cancelled"] > 50 and ends["granted"] > 0, ends


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_waiting_takes_no_threads(farm, backend):
    farm.add_host("a", 1)
    farm.client().best(hold_time="1h")
    before = threading.active_count()

    async def wait_for_a_hold(client):
        await client.hold(wait=True)

    async def main():
        async with schedload.AsyncClient(farm.dhost) as client, anyio.create_task_group() as group:
            for _ in range(100):
                group.start_soon(wait_for_a_hold, client)
                group.start_soon(client.run, ["true"])
            with anyio.fail_after(PATIENCE):
                while len(await client.holds()) <= 200:
                    await anyio.sleep(0.02)
            # asyncio looks names up in a pool of at most 32.
            assert threading.active_count() - before <= 33
            group.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    assert len(farm.client().holds()) == 1


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_cancelled_block_releases_its_hold_before_it_ends(farm, backend):
    farm.add_host("a")

    async def main():
        async with schedload.AsyncClient(farm.dhost) as client:
            with anyio.CancelScope() as scope:
                async with client.hold():
                    scope.cancel()
                    await anyio.sleep_forever()
            assert await client.holds() == []

    anyio.run(main, backend=backend)


def test_asyncio_takes_a_hold_as_a_task(farm):
    farm.add_host("a")

    async def main():
        async with schedload.AsyncClient(farm.dhost) as client:
            holds = await asyncio.gather(asyncio.create_task(client.hold()), client.hold())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.hold(cpus=4, wait=True), 0.1)
            assert {row["key"] for row in await client.holds()} == {hold.key for hold in holds}

    asyncio.run(main())


def test_a_reservation_granted_as_its_wait_is_interrupted_is_given_back(farm):
    farm.start_reporter("a", "reservable=1", "class_sim=1")
    farm.run("reserve", "--host", "a", env={"LOGNAME": "other"})
    waiter = farm.spawn("reserve", "--class", "sim", "--wait")
    client = farm.client()
    eventually(client.holds)
    waiter.send_signal(signal.SIGSTOP)
    client.release("a")
    eventually(client.reservations)
    waiter.send_signal(signal.SIGINT)
    waiter.send_signal(signal.SIGCONT)
    assert waiter.wait() == 130
    assert client.reservations() == []
