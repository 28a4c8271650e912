"""Real daemons and commands, some of which have a wrong clock. This machine's own is not set."""

import os
import time

import pytest

from schedload import NoHostError
from schedload._model.units import DAY, HOUR
from tests.daemons import eventually

pytestmark = pytest.mark.slow

YEARS = 730 * DAY
_SITE = """
import pathlib, time
real, error = time.time, pathlib.Path(__file__).with_name("error")
time.time = lambda: real() + float(error.read_text())
"""


class WrongClock:
    """A Python program that has `env` sees the time of day with this error, which can change."""

    def __init__(self, folder, error=0):
        self._folder, self.env = folder, {"PYTHONPATH": str(folder)}
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_SITE)
        self.set(error)

    def set(self, error):
        (self._folder / "new").write_text(str(error))
        (self._folder / "new").replace(self._folder / "error")

    def give_to(self, daemon):
        daemon.options["env"] = os.environ | self.env
        daemon.restart()


class Lab:
    def __init__(self, cluster):
        self.cluster, self.chooser = cluster, cluster.start_chooser()
        self.reporters = {name: cluster.start_reporter(name, "reservable=1") for name in "ab"}
        self.client = cluster.client()

    def clock(self, *daemons, error=0):
        clock = WrongClock(self.cluster.folder / f"clock-{time.monotonic_ns()}", error)
        for daemon in daemons:
            clock.give_to(daemon)
        self.await_hosts()
        return clock

    def be_off(self, seconds, *names):
        """Stop everything for so long. The chooser and these hosts come back, with right clocks."""
        for daemon in self.chooser, *self.reporters.values():
            daemon.stop()
        clock = WrongClock(self.cluster.folder / "later", seconds)
        for daemon in self.chooser, *map(self.reporters.get, names):
            clock.give_to(daemon)
        self.cluster.await_hosts(*names)
        return clock

    def await_hosts(self):
        eventually(lambda: self.states().get("a") == self.states().get("b") == "up")

    def status(self):
        return self.cluster.json("status")

    def states(self):
        return {row["hostname"]: row["state"] for row in self.status()["hosts"]}

    def clock_problems(self):
        chooser = self.status()["chooser"]
        pairs = zip(chooser["problem_codes"], chooser["problems"], strict=True)
        return [text for code, text in pairs if code == "clock"]

    def open_hosts(self):
        return {name for name in "ab" if self.client.best_or_none(host=name, hold_time=0)}


@pytest.fixture
def lab(cluster):
    return Lab(cluster)


def fill(lab):
    """Store one of each thing that ends by the time of day, and return a way to list them."""
    client, cluster = lab.client, lab.cluster
    cluster.start_reporter("gone").stop()
    eventually(lambda: lab.states()["gone"] == "gone")
    client.reserve("a", duration="1h")
    client.reserve("b", start="+1h", duration="1h")
    client.drain("gone", duration="2h")
    cluster.run("best", "--host", "b", "--hold-key", "k", "--hold-time", "1h")
    since = time.time() - HOUR

    def kept():
        events = client.history(since=since, until=since + DAY, events=True)
        return (
            [(row["id"], row["from"], row["until"]) for row in client.reservations()],
            [row["key"] for row in client.holds()],
            sorted(lab.states()),
            [row["event"] for row in events if row["event"] not in ("join", "leave")],
            cluster.json("hosts", "--host", "a")[0]["reserved"],
            sum(row["grants"] for row in cluster.json("usage", "--by", "user", "--since", "1h")),
        )

    eventually(lambda: all(kept()) and len(kept()[3]) == 3)
    return kept


@pytest.mark.parametrize("error", [YEARS, 3 * HOUR, -YEARS])
def test_a_choosers_wrong_clock_loses_nothing_while_it_runs_or_when_it_starts(lab, error):
    clock, kept = lab.clock(lab.chooser), fill(lab)
    before = kept()
    clock.set(error)
    (problem,) = eventually(lab.clock_problems)
    assert ("ahead" if error > 0 else "behind") in problem and problem in lab.chooser.log
    assert problem in lab.cluster.run("status").stdout
    assert kept() == before
    for stop in lab.chooser.stop, lab.chooser.kill:
        stop()
        lab.chooser.start()
        lab.await_hosts()
        assert kept() == before and lab.clock_problems()
    clock.set(0)
    eventually(lambda: not lab.clock_problems())
    assert kept() == before and "agrees with the farm's time again" in lab.chooser.log


@pytest.mark.parametrize("days", [30, 90])
def test_a_farm_that_was_off_for_long_goes_on_by_itself(lab, days):
    fill(lab)
    later = lab.client.reserve("b", start="+100d", duration="1h")
    lab.be_off(days * DAY, "a", "b")
    eventually(lambda: lab.client.reservations() == later and not lab.client.holds())
    eventually(lambda: lab.open_hosts() == {"a", "b"})
    assert not lab.clock_problems()
    assert "was over" in lab.chooser.log


@pytest.mark.parametrize("off_for", [180, DAY, 90 * DAY])
def test_a_booking_that_came_due_in_a_stop_closes_its_host_though_another_is_down(lab, off_for):
    lab.client.reserve("a", start=time.time() + off_for - 60, duration="1h")
    lab.be_off(off_for, "a")
    assert not lab.client.best_or_none(host="a", hold_time=0)


def test_bookings_are_dated_rightly_after_a_stop_before_any_host_is_back(lab):
    env, began = lab.be_off(DAY).env, time.time() + DAY
    (drain,) = lab.cluster.json("drain", "--host", "a", "--until", "+1h", env=env)
    (later,) = lab.cluster.json("reserve", "--host", "b", "--from", "+2h", "--for", "1h", env=env)
    for moment, hours in (drain["until"], 1), (later["from"], 2):
        assert began - 1 <= moment - hours * HOUR <= time.time() + DAY
    assert not lab.clock_problems()


def test_in_doubt_a_length_is_kept_and_a_date_is_refused(lab):
    clock = lab.be_off(90 * DAY)
    with pytest.raises(NoHostError, match=r"^not now") as refusal:
        lab.client.drain("a", until="+1h")
    assert refusal.value.cause == "clock_in_doubt"
    lab.client.drain("a", duration="2h")
    for reporter in lab.reporters.values():
        clock.give_to(reporter)
    eventually(lambda: not lab.clock_problems())
    (drain,) = lab.client.reservations()
    assert HOUR < drain["until"] - 90 * DAY - time.time() <= 2 * HOUR


def test_a_lone_hosts_wrong_clock_does_not_date_bookings_after_a_stop(cluster):
    chooser, reporter = cluster.start_chooser(), cluster.start_reporter("a", "reservable=1")
    chooser.stop()
    WrongClock(cluster.folder / "host", DAY - 3 * HOUR).give_to(reporter)
    WrongClock(cluster.folder / "chooser", DAY).give_to(chooser)
    cluster.await_hosts("a")
    client, began = cluster.client(), time.time()
    for made in client.reserve("a", duration="1h") + client.drain("a", duration="1h"):
        assert began - 1 <= made["until"] - DAY - HOUR <= time.time()


@pytest.mark.parametrize("error", [3 * HOUR, 30 * DAY])
def test_a_start_with_a_wrong_clock_that_seems_likely_loses_no_booking(lab, error):
    client = lab.client
    client.reserve("a", duration="1h")
    client.drain("a", start="+1h", duration="1h")
    client.reserve("b", start="+1h", duration="9h")
    made = client.reservations()
    clock = lab.be_off(error)
    assert client.reservations() != made
    for reporter in lab.reporters.values():
        reporter.start()
    eventually(lambda: client.reservations() == made)
    assert lab.open_hosts() == {"b"}
    clock.set(0)
    eventually(lambda: not lab.clock_problems())
    assert client.reservations() == made


def test_a_new_chooser_with_a_wrong_clock_ends_no_reservation_and_is_put_right(lab):
    made = lab.client.reserve("a", duration="1h")
    lab.chooser.stop()
    for path in lab.cluster.folder.glob("state-*/chooser.db*"):
        path.unlink()
    clock = lab.clock(lab.chooser, error=YEARS)
    lab.client.set_stored("a", colour="red")  # The reporter has had its welcome.
    clock.set(0)
    eventually(lambda: lab.client.reservations() == made)


@pytest.mark.parametrize("error", [3 * HOUR, -3 * HOUR])
def test_a_hosts_wrong_clock_changes_no_reservation_or_drain(lab, error):
    clock = lab.clock(*lab.reporters.values(), error=error)
    made = lab.client.reserve("a", duration="1h") + lab.client.drain("b", duration="2h")

    def closed():
        return [(bool(row["reserved"]), bool(row["drained"])) for row in lab.cluster.json("hosts")]

    for step in error, YEARS, -YEARS:
        clock.set(step)
        # A short one of the other kind ends in its time, which shows that each host has looked.
        lab.client.drain("a", duration=1)
        lab.client.reserve("b", duration=1)
        eventually(lambda: closed() == [(True, False), (False, True)])
        for name, reporter in lab.reporters.items():
            reporter.stop()
            eventually(lambda name=name: lab.states()[name] == "gone")
            reporter.start()
        lab.await_hosts()
    assert lab.client.reservations() == made
    assert "clock is 730d" in lab.cluster.run("status").stdout


@pytest.mark.parametrize("error", [3 * HOUR, -3 * DAY])
def test_a_clients_wrong_clock_changes_no_booking(lab, error):
    env, began = lab.clock(error=error).env, time.time()
    (first,) = lab.cluster.json("reserve", "--host", "a", "--until", "+1h", env=env)
    (second,) = lab.cluster.json("drain", "--host", "a", "--from", "+2h", "--for", "1h", env=env)
    lab.cluster.run("drain", "--host", "b", "--for", "1h", "--wait", "20", env=env)
    for moment, hours in (first["until"], 1), (second["from"], 2), (second["until"], 3):
        assert began - 1 <= moment - hours * HOUR <= time.time()
