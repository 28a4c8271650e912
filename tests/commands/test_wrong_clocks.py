"""Real daemons and commands, some of which have a wrong clock. This machine's own is not set."""

import os
import time

import pytest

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


def test_a_farm_that_was_off_for_a_month_goes_on_by_itself(lab):
    fill(lab)
    later = lab.client.reserve("b", start="+40d", duration="1h")
    lab.chooser.stop()
    clock = WrongClock(lab.cluster.folder / "clock", 30 * DAY)
    for daemon in *lab.reporters.values(), lab.chooser:
        clock.give_to(daemon)
    eventually(lambda: lab.client.reservations() == later and not lab.client.holds())
    eventually(lambda: lab.open_hosts() == {"a", "b"})
    assert not lab.clock_problems()
    assert "since the hosts' clocks agree" in lab.chooser.log and "was over" in lab.chooser.log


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
