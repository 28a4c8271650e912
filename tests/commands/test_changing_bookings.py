"""`reserve --id`."""

import random
import re
import time
from datetime import datetime, timedelta

import pytest

import schedload
from schedload._core.bookings import changing
from schedload._core.bookings.terms import changed_terms
from schedload._core.request import Caller
from tests.accounts import OTHER, OWNER, needs_root
from tests.core.driver import Driver
from tests.daemons import eventually

DAY = (datetime.now() + timedelta(3)).replace(hour=0, minute=0, second=0, microsecond=0)


def at(hour):
    return DAY.replace(hour=hour).timestamp()


def periods(client):
    return [(row["hostname"], row["from"], row["until"]) for row in client.reservations()]


@pytest.fixture
def client(farm):
    for name in "a", "b":
        farm.start_reporter(name, "reservable=1")
    return farm.client()


def test_each_part_changes_alone_and_a_time_of_day_is_on_the_bookings_day(farm, client):
    (made,) = client.reserve("a", "timing", start=at(9), until=at(12))
    for words, start, end in [
        (["--until", "14:00"], 9, 14),
        (["--from", "8am"], 8, 14),
        (["--for", "2h"], 8, 10),
        (["--from", "15:00", "--until", "5 p.m."], 15, 17),
    ]:
        said = farm.run("reserve", "--id", made["id"], *words).stderr
        assert periods(client) == [("a", at(start), at(end))] and f"{end}:00" in said
        assert client.reservations()[0]["comment"] == "timing"
    (row,) = client.reserve(id=made["id"], comment="other")
    assert (row["id"], row["comment"], row["until"]) == (made["id"], "other", at(17))
    farm.chooser.restart()
    assert eventually(client.reservations) == [row]


def test_a_change_that_one_host_refuses_changes_none(farm, client):
    name = client.reserve("a,b", start=at(9), until=at(12))[0]["id"].partition(".")[0]
    client.reserve("b", start=at(13), until=at(15))
    before = client.reservations()
    for words, status, why in [
        (["--until", "14:00"], 1, "b is booked then.*nothing is changed"),
        (["--from", "13:00"], 2, "is not after"),
        (["--host", "a", "--for", "1h"], 2, "only one of"),
        (["--class", "x", "--for", "1h"], 2, "means nothing"),
        ([], 2, "say what to change"),
    ]:
        said = farm.run("reserve", "--id", name, *words, status=status).stderr
        assert re.search(why, said) and client.reservations() == before
    assert "no reservation has the id" in farm.run("reserve", "--id=x", "--for=1h", status=1).stderr
    assert [row["until"] for row in client.reserve(id=name, until=at(13))] == [at(13)] * 2


def test_a_present_reservation_is_extended_with_no_gap(farm, client):
    (made,) = client.reserve("a", duration="1h")
    waiter = farm.spawn("best", "--host", "a", "--wait", "1h", env={"LOGNAME": "other"})
    eventually(client.holds)
    (row,) = client.reserve(id=made["id"], duration="3h")
    assert (row["id"], row["from"], row["until"]) == (
        made["id"],
        made["from"],
        made["from"] + 10800,
    )
    assert client.get_host("a").stored["reserved_until"] == row["until"]
    with pytest.raises(schedload.RefusedError, match="only its end can move"):
        client.reserve(id=made["id"], start="+1h")
    assert client.reserve(id=made["id"], duration="unlimited")[0]["until"] is None
    assert waiter.poll() is None and client.holds()[0]["state"] == "waiting"
    events = [row["event"] for row in client.history(events=True, host="a")]
    assert events == ["join", "reserve", "rebook", "rebook"]


@needs_root
def test_limits_and_owners(cluster):
    cluster.start_chooser({"max_reservation": "4h"})
    cluster.start_reporter("a", "reservable=1")
    (made,) = cluster.json("reserve", "--host", "a", "--for", "1h", account=OWNER)
    change = "reserve", "--id", made["id"], "--for"
    assert "max_reservation" in cluster.run(*change, "5h", account=OWNER, status=1).stderr
    cluster.run(*change, "2h", account=OTHER, status=5)
    assert cluster.json(*change, "9h")[0]["user"] == OWNER
    cluster.run(*change, "8h", account=OWNER)


def test_the_end_of_a_booking_is_always_shown(farm, client):
    assert " until " in farm.run("reserve", "--host", "a", "--for", "4").stderr


@pytest.mark.parametrize("seed", range(5))
def test_a_change_is_made_just_when_its_period_is_free(seed):
    chance, core, periods = random.Random(seed), Driver(), {}
    core.add("a", reservable=1)
    base, farm = core.wall + 3600, core.farm
    for number in range(6):
        start = base + 400 * number
        booking = core.book("a", f"user{number % 2}", start=start, until=start + 200)
        periods[booking.id] = start, start + 200
    for _ in range(150):
        old = chance.choice(core.bookings("a"))
        start = base + 100 * chance.randrange(24)
        given = {"from": start, "until": start + 100 * chance.randint(1, 3)}
        others = (its for name, its in periods.items() if name != old.id)
        is_free = all(end <= start or begins >= given["until"] for begins, end in others)
        terms = changed_terms(farm, old, Caller(old.user), given, core.now, time.gmtime)
        try:
            changing.change(farm.calendar, farm.desk, [(old, terms)], core.now)
            periods[old.id] = start, given["until"]
            assert is_free
        except schedload.RefusedError:
            assert not is_free
        assert {one.id: (one.start, one.end) for one in core.bookings("a")} == periods
