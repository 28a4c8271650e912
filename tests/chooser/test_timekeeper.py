"""A chooser's clock is put right while frames to and from its reporters are on their way.

The clock is virtual. The hosts are models that end bookings by the last time that they were told.
"""

import random
from collections import deque
from types import SimpleNamespace

import pytest
import trio

from schedload._chooser import host_clock, reporters, timekeeper
from schedload._chooser import service as service_module
from schedload._chooser.config import Settings
from schedload._chooser.ops.persist import set_reservation
from schedload._chooser.reporter import Reporter
from schedload._chooser.service import Service
from schedload._chooser.storage.sqlite import NoStore
from schedload._core.bookings.booking import Booking
from schedload._core.hosts.membership import Report
from schedload._model.fields import without_expired, without_nil
from schedload._model.units import DAY, HOUR

T = 1_800_000_000


class KeptStore(NoStore):
    def __init__(self):
        self.saved = {}

    def submit(self, changes, *, durable):
        self.saved = without_nil(self.saved | changes)


class Machine:
    """`error` is that of its system's clock. Every step of its chooser ends a slice."""

    def __init__(self, folder, monkeypatch):
        self.error, self._folder, self._store = 0, folder, KeptStore()
        monkeypatch.setattr(service_module, "SLICE_SECONDS", -1)
        monkeypatch.setattr(host_clock, "uptime", trio.current_time)
        monkeypatch.setattr(timekeeper, "uptime", trio.current_time)
        clock = SimpleNamespace(time=lambda: T + trio.current_time() + self.error)
        monkeypatch.setattr(timekeeper, "time", clock)

    def start_chooser(self, nursery):
        service = Service(Settings(state_dir=str(self._folder)), nursery)
        service.take_charge(self._store, self._store.saved)
        nursery.start_soon(service.keep_time)
        return service


class Host:
    """Its own clock is right. Frames keep their order, and its own take up to `delay` seconds."""

    def __init__(self, name, chance, delay):
        self.name, self.stored = name, {"reserved": 0, "drained": 0}
        self._chance, self._delay, self._told, self._sent = chance, delay, 0, deque()

    def join(self, service):
        reporter = Reporter(service.nursery, self, None, trio.CancelScope(), can_administer=True)
        reporter.take_extras({"time": T + trio.current_time()})
        report = Report({"hostname": self.name, "cpus": 1}, self.stored)
        reporter.host = service.farm.join(report, service.now(), interval=60)
        service.reporters[self.name] = reporter
        reporter.post({"op": "welcome", "time": service.clock.time_for(reporter)})
        service.flush()
        service.bring_up_to_date(reporter)
        service.nursery.start_soon(self._deliver, service, reporter)

    async def send(self, frame):
        self._told, old = frame.get("time", self._told), self.stored
        self.stored = without_expired(without_nil(old | frame.get("fields", {})), self._told)
        if self.stored != old:
            self._sent.append({"op": "report", "stored": dict.fromkeys(old) | self.stored})
        if "id" in frame:
            self._sent.append({"op": "done", "id": frame["id"]})

    async def _deliver(self, service, reporter):
        while True:
            await trio.sleep(self._chance.uniform(0.01, self._delay))
            if self._sent:
                await reporters._handle(service, reporter, self._sent.popleft())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def book(service, host, kind, start, hours):
    begins, name = T + start * HOUR, f"{host.name}-{kind}"
    booking = Booking(begins, begins + hours * HOUR, kind, host.name, "ann", "ann's", name)
    service.farm.book(booking, service.now())
    service.flush()
    service.hand_over(service.reporters[host.name])


def bookings(service, hosts):
    return [service.farm.calendar.on_host(host.name, service.now()) for host in hosts]


async def start_again(machine, hosts):
    """Give the bookings after a start with a wrong clock, once the hosts have put it right."""
    async with trio.open_nursery() as nursery:
        service = machine.start_chooser(nursery)
        for host in hosts:
            host.join(service)
        await trio.sleep(4)
        nursery.cancel_scope.cancel()
    assert service.clock.wall() == pytest.approx(T + trio.current_time(), abs=1)
    return bookings(service, hosts)


@pytest.mark.parametrize("delay", [0.011, 0.4])
@pytest.mark.parametrize("seed", range(10))
async def test_no_booking_is_lost_however_the_frames_cross(machine, autojump_clock, seed, delay):
    chance = random.Random(seed)
    hosts = [Host(f"h{number}", chance, delay) for number in range(8)]
    async with trio.open_nursery() as nursery:
        service = machine.start_chooser(nursery)
        for host in hosts:
            host.join(service)
            for kind in "reserved", "drained":
                book(service, host, kind, chance.choice([0, 0, 1]), chance.choice([1, 9]))
        await trio.sleep(4)
        made, stored = bookings(service, hosts), [host.stored for host in hosts]
        nursery.cancel_scope.cancel()
    assert all(len(its) == 2 for its in made)
    machine.error = chance.choice([3 * HOUR, 30 * DAY])
    assert await start_again(machine, hosts) == made
    assert [host.stored for host in hosts] == stored


async def test_a_store_has_the_time_before_it_has_any_booking(machine, autojump_clock):
    hosts = [Host(name, random.Random(0), 0.011) for name in "ab"]
    async with trio.open_nursery() as nursery:
        service = machine.start_chooser(nursery)
        for host in hosts:
            host.join(service)
            book(service, host, "reserved", 1, 1)
        made = bookings(service, hosts)
        nursery.cancel_scope.cancel()  # Before the first tick.
    assert all(made)
    machine.error = 3 * HOUR
    assert await start_again(machine, hosts) == made


async def test_a_reservation_is_kept_by_a_host_that_has_yet_to_hear_of_the_new_time(
    machine, autojump_clock, nursery
):
    host, service = Host("a", random.Random(0), 0.011), machine.start_chooser(nursery)
    host.join(service)
    await trio.sleep(1)
    await host.send({"op": "pong", "time": T + DAY})
    fields = Booking(T, T + HOUR, "reserved", "a", "ann", "ann's", "id").fields()
    await set_reservation(service, service.reporters["a"], fields)
    assert host.stored.items() >= fields.items()
