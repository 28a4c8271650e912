"""What may be booked, who may end it and what the caller is told, on the virtual clock."""

import time

import pytest

from schedload._core.bookings.rows import booking_row, booking_rows
from schedload._core.bookings.terms import read_terms
from schedload._core.placement.rule import Refusal
from schedload._core.request import Caller
from schedload._core.work import finish
from schedload._model.errors import AuthError, NoMatchError, RefusedError, UsageError
from schedload._model.units import DAY, HOUR

ANN, BOB, ROOT = Caller("ann"), Caller("bob"), Caller("root", admin=True)
# 15 January 2027, 08:00 UTC.
T = 1_800_000_000


def in_tokyo(moment):
    return time.gmtime(moment + 9 * HOUR)


@pytest.fixture
def lab(make):
    core = make(max_reservation=2 * DAY)
    core.step_clock(T)
    core.add("A", 64, reservable=1)
    core.add("b", 2, reservable=1)
    return core


def terms(lab, caller=ANN, kind="reserved", start=None, **given):
    return read_terms(lab.farm, kind, caller, given | {"from": start}, lab.now, in_tokyo)


def book(lab, caller=ANN, kind="reserved", key="a", **given):
    """The booking, and the code and the times of each notice."""
    desk, asked = lab.farm.desk, terms(lab, caller, kind, **given)
    booking = desk.fit(asked, key, lab.now)
    lab.farm.book(booking, lab.now)
    return booking, [(one["code"], *times(one)) for one in desk.notices(booking, asked, lab.now)]


def times(notice):
    return [part for part in notice["parts"] if not isinstance(part, str)]


def request(lab, start=None, **given):
    asked = terms(lab, start=start, **given)
    return finish(lab.farm.desk.request(ANN, asked, given, lab.now))


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"until": T + 9, "duration": 9}, UsageError, "only one of"),
        ({"start": T + 11 * 365 * DAY}, UsageError, "10 years"),
        ({"until": T + 11 * 365 * DAY}, UsageError, "10 years"),
        ({"start": T - 61}, UsageError, "07:58:59Z is in the past"),
        ({"start": T + 9, "until": T + 9}, UsageError, "is not after"),
        ({"start": T - 30, "duration": 30}, UsageError, "is not after"),
        ({"duration": 2 * DAY + 1}, RefusedError, "max_reservation"),
        ({"start": T + DAY, "until": T + 3 * DAY + 1}, RefusedError, "max_reservation"),
    ],
)
def test_a_bad_period_is_refused(lab, given, error, words):
    with pytest.raises(error, match=words):
        terms(lab, **given)


def test_a_start_that_has_just_passed_is_now(lab):
    booking, _ = book(lab, start=T - 60, duration=HOUR)
    assert not lab.farm.desk.is_for_later(booking, lab.now)
    assert lab.best(user="ann", mine=True) == "A"


def test_max_reservation_ends_a_users_reservation_and_not_an_administrators(lab):
    assert book(lab, start=T + DAY, until=T + 3 * DAY, key="b")[1] == []
    assert book(lab)[1] == [("ends_early", T + 2 * DAY)]
    booking, notices = book(lab, ROOT, start=T + 9 * DAY)
    assert (booking.until, notices) == (None, [])


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({}, "ann at 15-Jan 17:00"),
        ({"start": T + DAY, "comment": "demo"}, "ann at 16-Jan 17:00 demo"),
        ({"comment": "- only this"}, "only this"),
        ({"comment": "-"}, "ann at 15-Jan 17:00"),
    ],
)
def test_the_label_has_the_start_in_the_choosers_zone(lab, given, text):
    assert terms(lab, **given).text == text


def test_notices_tell_of_an_early_end_and_of_overlaps(lab):
    book(lab, BOB, start=T + HOUR, duration=HOUR)
    assert book(lab)[1] == [("ends_early", T + HOUR, T + HOUR, T + 2 * HOUR)]
    assert book(lab, ROOT, "drained", duration=60)[1] == [("overlaps", T, T + HOUR)]


def test_a_refusal_says_when_the_host_is_next_free(lab):
    book(lab, BOB, duration=HOUR)
    with pytest.raises(RefusedError, match="A is already reserved: bob's") as raised:
        book(lab, duration=HOUR)
    assert raised.value.args[0].parts[-2:] == ["; it is next free at ", T + HOUR]


def test_which_hosts_can_be_reserved_booked_and_drained(lab):
    lab.add("closed")
    with pytest.raises(RefusedError, match="not reservable"):
        book(lab, key="closed")
    lab.leave("a")
    with pytest.raises(RefusedError, match="A is not connected"):
        book(lab)
    with pytest.raises(RefusedError, match="A is not connected"):
        lab.farm.desk.to_release(ANN, "a", lab.now)
    book(lab, start=T + HOUR)
    book(lab, ROOT, "drained")
    book(lab, ROOT, "drained", "closed")
    assert [len(lab.bookings(key)) for key in ("a", "closed")] == [2, 1]


def test_a_repeat_finds_its_booking_and_another_user_cannot_take_the_id(lab):
    desk, (booking, _) = lab.farm.desk, book(lab, id="x", start=T + HOUR)
    assert desk.made_before(terms(lab, id="x"), "a", lab.now) == booking
    assert desk.made_before(terms(lab, id="y"), "a", lab.now) is None
    with pytest.raises(RefusedError, match="in use"):
        desk.made_before(terms(lab, BOB, id="x"), "a", lab.now)
    assert finish(desk.made_for(terms(lab, id="x"), lab.now)) == [booking]
    assert finish(desk.made_for(terms(lab, BOB, id="x"), lab.now)) == []


def test_a_host_is_kept_for_the_longer_reservation_while_its_reporter_is_asked(lab):
    desk = lab.farm.desk
    book(lab, duration=2 * HOUR)
    for hours, kept in (1, 2), (3, 3):
        new = desk.fit(terms(lab, duration=hours * HOUR), "a", lab.now)
        assert desk.while_asking(new, lab.now).end == T + kept * HOUR


def test_only_its_user_or_an_administrator_ends_a_reservation_and_no_user_a_drain(lab):
    desk, (booking, _) = lab.farm.desk, book(lab, id="r")
    drain, _ = book(lab, Caller("ann", admin=True), "drained", id="d")
    assert desk.to_release(ANN, "b", lab.now) is None
    for caller in ANN, ROOT:
        assert desk.to_release(caller, "a", lab.now) == booking
        assert finish(desk.to_cancel(caller, "r", lab.now)) == [booking]
    assert finish(desk.to_cancel(ROOT, "d", lab.now)) == [drain]
    with pytest.raises(AuthError, match="A is reserved by ann"):
        desk.to_release(BOB, "a", lab.now)
    for caller, name in (BOB, "r"), (ANN, "d"):
        with pytest.raises(AuthError, match="ask them or an administrator"):
            finish(desk.to_cancel(caller, name, lab.now))


def test_a_booking_is_ended_in_the_way_that_fits_how_far_it_has_got(lab):
    desk, (booked, _) = lab.farm.desk, book(lab, start=T + HOUR, duration=HOUR)

    def state():
        (one,) = desk.as_it_stands(booked, lab.now)
        return (
            desk.making_event(one).event,
            desk.ending_event(one).event,
            desk.is_kept_by_reporter(one),
        )

    assert state() == ("book", "unbook", False)
    lab.advance(HOUR)
    assert state() == ("reserve", "release", False)
    lab.report("a", stored=booked.fields())
    lab.farm.set_pending("reserved", "a", None, lab.now)
    assert state() == ("reserve", "release", True)
    lab.advance(HOUR)
    assert desk.as_it_stands(booked, lab.now) == []


def test_a_release_tells_of_the_callers_next_booking_and_an_undrain_of_anyones(lab):
    for caller, kind, hours in (ANN, "reserved", 1), (ANN, "reserved", 3), (ROOT, "drained", 5):
        book(lab, caller, kind, start=T + hours * HOUR, duration=HOUR)

    def starts(kind, user):
        return [times(one)[0] for one in lab.farm.desk.still_booked(kind, "a", user)]

    assert starts("reserved", "ann") == [T + HOUR]
    assert starts("reserved", "bob") == []
    assert starts("drained", "bob") == [T + 5 * HOUR]


def test_a_reporters_release_is_a_time_out_only_near_the_end(lab):
    lab.report("a", stored={"reserved": "ann's", "reserved_until": T + 10})

    def events(stored, slack):
        return list(lab.farm.desk.timed_out(lab.host("a"), stored, slack, lab.now))

    assert events({"reserved": 0}, 10) == [("release", T + 10)]
    assert events({"reserved": 0}, 9) == events({"colour": 0}, 10) == []


def test_what_runs_into_a_booking(lab):
    for user, hours in ("ann", 9), ("bob", 1), ("cy", 3):
        lab.pick(user=user, host="a", hold_time=hours * HOUR)
    lab.pick(user="di", host="a", time_limit=HOUR)
    booking, _ = book(lab, start=T + 2 * HOUR, duration=HOUR)
    processes = [{"user": user, "pid": 7, "command": "make"} for user in ("ann", "cy", "ed")]

    def running():
        row = booking_row(lab.farm, booking, lambda key: processes, lab.now)
        return [(one["user"], one["pid"]) for one in row["running"]]

    assert running() == [("cy", None)]
    lab.advance(2 * HOUR)
    assert running() == [("cy", None), ("di", None), ("ed", 7)]


def test_mine_lists_the_callers_bookings_before_they_start(lab):
    book(lab, start=T + HOUR, duration=HOUR, id="anns")
    book(lab, BOB, key="b", id="bobs")

    def listed(**given):
        selection = lab.request(user="ann", allow_reserved=True, **given).parts[0].query.selection
        rows = booking_rows(lab.farm, selection, lambda key: [], lab.now)
        return [row["id"] for row in rows if row]

    assert (listed(), listed(mine=True), listed(host="b")) == (["anns", "bobs"], ["anns"], ["bobs"])


def test_a_request_books_the_best_free_host_and_else_says_which_is_free_first(lab):
    lab.pick(host="a", cpus=1)
    for key, hours in ("a", 2), ("b", 1):
        hold = lab.run(lab.farm.pick(request(lab, id=key, duration=hours * HOUR), lab.now))
        assert [(one.key, one.end) for one in hold.bookings] == [(key, T + hours * HOUR)]
    refused = request(lab, id="c", duration=HOUR)
    assert isinstance(lab.run(lab.farm.pick(refused, lab.now)), Refusal)
    assert finish(lab.farm.desk.soonest_free(refused, lab.now)).startswith("b is already reserved")


def test_a_request_for_later_may_take_each_host_though_it_is_closed_now(lab):
    book(lab, BOB, duration=HOUR)
    book(lab, ROOT, "drained", "b", duration=HOUR)
    later = request(lab, start=T + HOUR, id="x", hosts=["a", "b"], each=True)
    hold = lab.run(lab.farm.pick(later, lab.now))
    assert sorted(one.id for one in hold.bookings) == ["x.1", "x.2"]


def test_a_request_waits_only_until_its_end_and_never_for_later(lab):
    assert request(lab, wait=HOUR).wait == HOUR
    assert request(lab, wait=HOUR, until=T + 60).wait == 59
    with pytest.raises(UsageError, match="cannot wait"):
        request(lab, start=T + HOUR, wait=1)
    with pytest.raises(NoMatchError, match="unknown host"):
        request(lab, host="c")
