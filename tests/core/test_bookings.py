"""Reservations, bookings and drains on the virtual clock."""

import math
from pathlib import Path

import pytest

from schedload._core.bookings import calendar
from schedload._core.bookings.booking import Booking, Overlap
from schedload._core.hosts.membership import GONE_SECONDS, REMEMBERED_SECONDS
from schedload._core.work import finish
from schedload._model.errors import NoMatchError, RefusedError
from schedload._model.fields import check_fields
from schedload._model.units import DAY, HOUR, MINUTE

# As a plain `best` or `run` has: work whose length is not known.
UNKNOWN = {"time_limit": 0}


@pytest.fixture
def lab(core):
    """`fast` is rated better than `slow` under any load that these tests give it."""
    core.add("fast", 64, reservable=1)
    core.add("slow", 2, reservable=1)
    return core


def to_reserve(core, user, count=1, **terms):
    part = {"count": count, "distinct": True, "hold_load": 0}
    return part | {"user": user, "hold_time": 0, "terms": core.terms(user, if_free=True, **terms)}


def test_mine_is_only_the_hosts_that_the_caller_has_reserved(lab):
    lab.add("licence", by_request=1, reservable=1, rating_mult=1000)
    lab.book("slow", "ann")
    assert lab.best(user="ann", mine=True, hold_time=0) == "slow"
    assert lab.best(user="ann", hold_time=0) == "fast"
    assert lab.best(user="bob", mine=True) is None
    assert not lab.is_impossible(user="bob", mine=True)
    assert lab.free_slots(user="ann", mine=True) == {"slow": 2}
    assert lab.capacity(user="ann", mine=True) == 2
    lab.book("licence", "bob")
    assert lab.best(user="bob", mine=True) == "licence"


def test_a_waiter_for_its_own_booking_starts_with_it(lab):
    lab.book("slow", "ann", start=HOUR, duration=HOUR)
    anns, bobs = lab.queue(user="ann", mine=True), lab.queue(user="bob", mine=True)
    lab.advance(HOUR - 1)
    assert not anns.hold
    lab.advance(1)
    assert anns.hold.hostnames == ["slow"] and not bobs.hold


def test_an_overlap_names_the_first_gap_that_is_long_enough(lab):
    first = lab.book("fast", "ann", start=1 * HOUR, duration=HOUR)
    lab.book("fast", "bob", start=2.5 * HOUR, duration=HOUR)
    assert lab.book("fast", "cy", start=1.5 * HOUR, duration=HOUR) == (first, 3.5 * HOUR)
    assert lab.book("fast", "cy", start=1.5 * HOUR, duration=0.5 * HOUR) == (first, 2 * HOUR)
    assert lab.book("fast", "cy", start=1.5 * HOUR) == (first, 2 * HOUR)
    assert isinstance(lab.book("fast", "ann", start=1.5 * HOUR, duration=60), Overlap)
    assert isinstance(lab.book("fast", "cy", start=2 * HOUR, duration=0.5 * HOUR), Booking)
    endless = lab.book("slow", "ann")
    assert lab.book("slow", "bob", start=DAY, duration=60) == (endless, math.inf)


def test_with_no_end_it_runs_through_its_users_bookings_to_anothers(lab):
    own = lab.book("fast", "ann", start=1 * HOUR, duration=HOUR)
    lab.book("fast", "bob", start=5 * HOUR, duration=HOUR)
    present = lab.book("fast", "ann")
    assert present.end == 5 * HOUR
    lab.advance(3 * HOUR, step=30 * MINUTE)
    assert lab.bookings("fast")[0] == present and own not in lab.bookings("fast")


def test_a_cap_ends_a_reservation_that_was_given_no_end(lab):
    assert lab.book("fast", "ann", longest=HOUR).end == HOUR
    assert lab.book("slow", "ann", start=DAY, longest=HOUR).end == DAY + HOUR


def test_if_free_refuses_ones_own_reservation_and_a_plain_one_replaces_it(lab):
    lab.book("fast", "ann", duration=HOUR)
    assert isinstance(lab.book("fast", "ann", if_free=True), Overlap)
    assert [lab.book("fast", "ann", duration=2 * HOUR)] == lab.bookings("fast")


def test_maintenance_cuts_across_a_reservation_but_is_not_booked_over(lab):
    lab.book("fast", "ann", start=HOUR, duration=3 * HOUR)
    drain = lab.book("fast", "ops", "drained", start=3 * HOUR, duration=3 * HOUR)
    assert lab.book("fast", "bob", start=5 * HOUR, duration=2 * HOUR) == (drain, 6 * HOUR)
    assert isinstance(lab.book("fast", "ops", "drained", start=5 * HOUR, duration=60), Overlap)
    assert isinstance(lab.book("fast", "ops", "drained", duration=9 * HOUR), Booking)
    lab.book("slow", "ops", "drained")
    assert isinstance(lab.book("slow", "bob", start=DAY, duration=HOUR), Booking)


def test_the_end_of_a_booked_drain_does_not_open_a_host_that_is_drained_for_longer(lab):
    lab.book("fast", "ops", "drained", start=HOUR, duration=HOUR)
    lab.book("fast", "ops", "drained")
    lab.advance(3 * HOUR, step=30 * MINUTE)
    assert lab.best(**UNKNOWN) == "slow"


@pytest.mark.parametrize("by_reporter", [False, True])
def test_no_waiter_gets_a_host_between_two_bookings_that_adjoin(lab, by_reporter):
    first = lab.book("fast", "ann", duration=HOUR)
    lab.book("fast", "bob", start=HOUR, duration=HOUR)
    waiter = lab.queue(host="fast", **UNKNOWN)
    if by_reporter:  # Its clock is a second ahead.
        lab.report("fast", stored=first.fields())
        lab.farm.set_pending("reserved", "fast", None, lab.now)
        lab.advance(HOUR - 1)
        lab.farm.calendar.start_adjoining("fast", first.end, lab.now)
        lab.report("fast", stored={"reserved": 0, "reserved_by": None, "reserved_until": None})
    lab.advance(2 * HOUR - 1 - lab.now, step=1 if by_reporter else HOUR)
    assert not waiter.hold
    lab.advance(1)
    assert waiter.hold


@pytest.mark.parametrize(
    ("request_", "host"),
    [
        ({"hold_time": 30 * MINUTE}, "fast"),
        ({"hold_time": 30 * MINUTE + 1}, "slow"),
        ({"time_limit": 10 * MINUTE, "hold_time": DAY}, "fast"),
        ({"time_limit": DAY, "hold_time": 10}, "slow"),
        ({"hold_time": DAY, "user": "ann"}, "fast"),
        ({"hold_time": DAY, "allow_reserved": True}, "fast"),
        ({"hold_time": DAY, "host": "fast"}, None),
        (UNKNOWN, "slow"),
        ({"hold_time": None}, "slow"),
        (UNKNOWN | {"favor_host": "fast"}, "slow"),
        (UNKNOWN | {"user": "ann"}, "fast"),
        (UNKNOWN | {"cpus": 4}, "fast"),
        (UNKNOWN | {"cpus": 1, "count": 3}, "slow slow fast"),
    ],
)
def test_work_keeps_off_or_avoids_a_booking(lab, request_, host):
    lab.book("fast", "ann", start=30 * MINUTE, duration=HOUR)
    assert lab.best(**request_) == host


def test_a_booking_that_is_far_off_is_not_avoided(lab):
    lab.book("fast", "ann", start=2 * HOUR, duration=HOUR)
    assert lab.best(hold_time=0) == "fast"
    lab.advance(HOUR + 1)
    assert lab.best(hold_time=0) == "slow"


def test_a_booked_drain_is_in_everyones_way(lab):
    lab.book("fast", "ops", "drained", start=30 * MINUTE, duration=HOUR)
    assert lab.best(user="ops", allow_reserved=True, hold_time=HOUR) == "slow"
    assert not lab.is_impossible(host="fast", hold_time=HOUR)


def test_explain_names_the_booking(lab):
    booking = lab.book("fast", "ann", start=30 * MINUTE, duration=HOUR)
    reason = f"on fast, ann has booked a reservation ({booking.id}) that starts in 30m00s, "
    refused = lab.explain(host="fast", hold_time=HOUR, hold_key=None)
    assert refused["outcome"] == "not_now"
    assert refused["notes"] == [reason + "and this work may take 1h00m"]
    assert "needs no booking before the work would end, but ann has booked" in refused["text"]
    avoided = lab.explain(**UNKNOWN, hold_key=None)
    assert avoided["notes"] == [reason + "so that host ranks last for work of unknown length"]
    assert lab.explain(hold_time=60, hold_key=None)["notes"] == []


def test_a_long_waiter_holds_up_no_short_one_and_goes_when_the_booking_is_cancelled(core):
    core.add("a", 2)
    booking = core.book("a", "ann", start=HOUR, duration=HOUR)
    full = core.pick(cpus=2, hold_time=60)
    long, short = (core.queue(cpus=1, hold_time=seconds) for seconds in (DAY, 60))
    core.release(full)
    assert short.hold and not long.hold
    core.cancel_booking(booking)
    assert long.hold


def test_a_waiter_may_have_a_host_that_its_user_booked_while_it_waited(core):
    core.add("a", 1)
    core.add("b", 1)
    core.book("b", "bob", start=2 * HOUR, duration=HOUR)
    full = core.pick(host="a", cpus=1)
    waiter = core.queue(user="ann", cpus=1)
    core.book("a", "ann", start=HOUR, duration=HOUR)
    core.release(full)
    assert waiter.hold.hostnames == ["a"]


def test_a_hold_is_renewed_for_as_long_again_but_not_made_longer_across_a_booking(lab):
    hold = lab.pick(hold_time=20 * MINUTE)
    lab.book("fast", "ann", start=30 * MINUTE, duration=HOUR)
    with pytest.raises(RefusedError, match="cannot last 1h00m: on fast, ann has booked"):
        lab.renew(hold, HOUR)
    assert hold.expires == 20 * MINUTE
    lab.advance(15 * MINUTE)
    lab.renew(hold, 20 * MINUTE)
    assert hold.expires == 35 * MINUTE


def test_the_best_free_hosts_are_reserved_all_or_none(make):
    core = make(user_limit={"jobs": 1})
    for name, cpus in ("a", 8), ("b", 16), ("c", 32), ("d", 64):
        core.add(name, cpus, reservable=1)
    core.add("private", 128)
    core.book("d", "bob", start=HOUR, duration=HOUR)
    assert core.best(**to_reserve(core, "ann", 2, duration=2 * HOUR)) == "c b"
    assert core.best(**to_reserve(core, "cy", 2, duration=2 * HOUR)) is None
    assert core.bookings("a") == [] and core.holds() == []
    assert core.is_impossible(**to_reserve(core, "cy", 5))


def test_waiters_to_reserve_each_get_their_own_host_in_turn(lab):
    taken = [lab.book(name, "ann") for name in ("fast", "slow")]
    waiters = [lab.queue(**to_reserve(lab, user, duration=HOUR)) for user in ("bob", "cy", "di")]
    for booking in taken:
        lab.cancel_booking(booking)
    assert [one.hold and one.hold.hostnames for one in waiters] == [["fast"], ["slow"], None]
    lab.advance(HOUR + 1)
    assert [one.user for one in lab.bookings("fast")] == ["di"]


def test_two_requests_whose_steps_interleave_reserve_different_hosts(core):
    for number in range(40):
        core.add(f"h{number}", reservable=1)
    requests = [core.request(**to_reserve(core, user, 20)) for user in ("ann", "bob")]
    works, found = [core.farm.pick(one, core.now) for one in requests], []
    while works:
        try:
            next(works[0])
            works.append(works.pop(0))
        except StopIteration as finished:
            found += finished.value.hostnames
            works.pop(0)
    assert len(set(found)) == 40
    users = sorted(core.bookings(name)[0].user for name in found)
    assert users == ["ann"] * 20 + ["bob"] * 20


@pytest.mark.parametrize("count", [1, 300])
def test_a_booking_that_is_made_between_the_steps_of_a_pick_is_obeyed(core, count):
    names = [f"h{number:04}" for number in range(1500)]
    for name in names:
        core.add(name, 1, rack=name)
    request = core.request(count=count, hold_time=2 * HOUR, rating="cpus", match='rack > "h"')
    work = core.farm.pick(request, core.now)
    next(work)
    core.book(names[0], "bob", start=10 * MINUTE, duration=HOUR)
    assert finish(work).hostnames == names[1 : count + 1]


def test_a_wait_to_reserve_until_a_time_is_served_though_a_booking_begins_then(core):
    core.add("a", reservable=1)
    core.book("a", "ann", duration=10 * MINUTE)
    core.book("a", "bob", start=HOUR, duration=HOUR)
    waiter = core.queue(**to_reserve(core, "cy", until=HOUR))
    core.advance(11 * MINUTE)
    assert waiter.hold.bookings[0].end == HOUR


def test_a_host_is_not_chosen_for_a_reservation_that_would_run_into_a_drain(lab):
    lab.book("fast", "ops", "drained", start=2 * HOUR, duration=HOUR)
    assert lab.best(**to_reserve(lab, "ann", duration=3 * HOUR)) == "slow"


def test_a_release_of_a_host_that_was_down_spares_a_reservation_made_elsewhere_since(core):
    anns = core.book("a", "ann")
    core.farm.set_pending("reserved", "a", None, core.now)
    core.add("a", stored=anns.fields())
    core.leave("a")
    core.cancel_booking(anns)
    assert not core.add("a", stored=anns.fields()).fields["reserved"]
    core.leave("a")
    bobs = anns._replace(user="bob")
    assert core.add("a", stored=bobs.fields()).fields["reserved_by"] == "bob"


def test_the_history_says_when_a_booking_displaces_another_or_becomes_part_of_one(lab):
    anns = lab.book("fast", "ann", start=HOUR, duration=HOUR)
    lab.report("fast", stored={"reserved": "through a standby", "reserved_by": "bob"})
    lab.book("slow", "ops", "drained", start=HOUR + 1, duration=HOUR)
    endless = lab.book("slow", "ops", "drained")
    lab.advance(HOUR + 1)
    assert [event[:3] for event in lab.farm.effects.host_events][2:] == [
        ("release", "fast", f"bob's reservation gave way to the booking {anns.id}"),
        ("reserve", "fast", "ann's"),
        ("unbook", "slow", f"id1 became part of {endless.id}"),
    ]


def test_users_bookings_cannot_crowd_out_a_drain(lab, monkeypatch):
    monkeypatch.setattr(calendar, "MAX_ON_A_HOST", 1)
    lab.book("fast", "ann", start=HOUR, duration=HOUR)
    with pytest.raises(RefusedError, match="a host may have"):
        lab.book("fast", "ann", start=DAY, duration=HOUR)
    assert lab.book("fast", "ops", "drained", start=DAY) in lab.bookings("fast")


def test_an_end_too_far_off_for_a_reporter_to_store_is_brought_forward(lab):
    check_fields(lab.book("fast", "ann", start=DAY, duration=2**62).fields())


def test_explain_points_an_owner_to_mine(lab):
    lab.book("fast", "ann")
    notes = lab.explain(user="ann", host="fast", hold_key=None)["notes"]
    assert notes == ["you have reserved fast; to use it, add --mine"]


def test_a_refusal_at_the_limit_leaves_no_booking_behind(lab, monkeypatch):
    monkeypatch.setattr(calendar, "MAX_BOOKINGS", 1)
    with pytest.raises(RefusedError, match="may have 1 bookings"):
        lab.pick(**to_reserve(lab, "ann", 2, start=HOUR))
    assert lab.bookings("fast") == lab.bookings("slow") == []


def test_bookings_are_synced_and_one_that_began_while_the_chooser_was_down_starts(make):
    old, new = make(), make()
    old.add("a", reservable=1)
    old.is_durable()
    old.book("a", "ann", start=60, duration=60)
    assert old.is_durable()
    running = old.book("a", "bob", start=120, duration=600)
    endless = old.book("a", "cy", start=DAY)
    new.restore_from(old, down_for=200)
    assert new.bookings("a") == [running, endless]
    assert new.add("a").fields["reserved_by"] == "bob"


def test_a_booking_follows_a_step_of_the_clock(lab):
    lab.book("fast", "ann", start=HOUR, duration=HOUR)
    lab.step_clock(HOUR)
    assert lab.best(user="ann", mine=True) == "fast"


@pytest.mark.parametrize("was_known", [False, True])
def test_a_short_drain_does_not_cut_one_that_another_chooser_made_meanwhile(lab, was_known):
    endless = {"drained": "bad disk", "drained_by": "ops", "drained_at": 1}
    if was_known:
        lab.report("fast", stored=endless)
    lab.leave("fast")
    lab.set_drain("fast", drained=0)
    lab.book("fast", "ann", "drained", duration=MINUTE)
    drained = lab.add("fast", stored=endless).fields["drained"]
    assert drained == ("ann's" if was_known else "bad disk")


def drain_and_shut_down(core, **terms):
    core.add("other")
    core.add("a", class_sim=1, dynamic={"mem_free": 2**30})
    core.report("a", stored=core.book("a", "ops", "drained", **terms).fields())
    core.farm.set_pending("drained", "a", None, core.now)


@pytest.mark.parametrize("restart", [None, "after it left", "before it left"])
def test_a_request_waits_out_the_drain_of_a_host_that_is_down(make, restart):
    core = make()
    drain_and_shut_down(core, duration=2 * HOUR)
    if restart != "before it left":
        core.leave("a")
    if restart:
        core, old = make(), core
        core.restore_from(old)
        core.add("other")
    waiter = core.queue(classes="sim", match="mem_free > 0")
    core.advance(2 * HOUR + GONE_SECONDS - 20, step=10)
    assert not waiter.error
    core.advance(40, step=10)
    assert isinstance(waiter.error, NoMatchError)


def test_a_host_that_is_drained_long_after_it_went_down_is_waited_for_until_it_is_undrained(core):
    core.add("other")
    core.add("a", class_sim=1)
    core.leave("a")
    core.advance(DAY, step=HOUR)
    assert core.is_impossible(classes="sim")
    drain = core.book("a", "ops", "drained")
    core.advance(DAY, step=HOUR)
    assert not core.is_impossible(classes="sim")
    core.cancel_booking(drain)
    assert not core.is_impossible(classes="sim")
    core.advance(GONE_SECONDS)
    assert core.is_impossible(classes="sim")


@pytest.mark.parametrize("by_itself", [False, True])
def test_a_forgotten_host_leaves_nothing_in_the_store_but_its_holds(core, by_itself):
    drain_and_shut_down(core)
    core.farm.set_pending("drained", "a", {"drained": 0}, core.now)
    hold = core.pick(host="a")
    core.book("a", "ops", "drained")
    core.book("a", "ann", start=100 * DAY)
    core.leave("a")
    core.advance(REMEMBERED_SECONDS + 1) if by_itself else core.forget("a")
    assert core.is_impossible(classes="sim") and list(core.farm.table.names) == ["other"]
    kept = [key for key, value in core.farm.effects.changes.items() if value is not None]
    assert [key for key in kept if "a" in Path(key).parts] == []
    assert core.add("a").fields["adj_load"] == 1 and core.bookings("a") == []
    core.release(hold)


@pytest.mark.parametrize("request_", [UNKNOWN, {"hold_time": HOUR}])
@pytest.mark.parametrize("unbooked", [0, 3])
def test_a_pick_scans_no_hosts_however_many_are_booked_soon(core, request_, unbooked):
    for number in range(2000):
        core.add(f"h{number}", 4 if number < unbooked else 64)
        if number >= unbooked:
            core.book(f"h{number}", "ann", start=10 * MINUTE + number / 10, duration=HOUR)

    def steps():
        return len(list(core.farm.pick(core.request(**request_ | {"hold_load": 0}), core.now)))

    assert steps() > 10
    for _ in range(10):
        steps()
    finish(core.farm.tick(core.now))
    assert steps() <= 1
