"""`max_reservation` over adjoining bookings, and reserved hosts under a user's limit."""

import pytest

from schedload._core.policy import Account
from schedload._model.errors import RefusedError
from schedload._model.units import DAY, HOUR, MINUTE
from tests.core.test_bookings import UNKNOWN, to_reserve

GB = 2**30


def reserve(core, key, user="ann", **terms):
    """The booking, or the words of its refusal by a limit."""
    try:
        booking = core.farm.desk.fit(core.terms(user, **terms), key, core.now)
    except RefusedError as error:
        assert error.cause == "limit"
        return str(error)
    core.farm.book(booking, core.now)
    core.settle()
    return booking


def is_refused(found):
    return isinstance(found, str)


def with_hosts(core, **gpus):
    for name, count in (gpus or dict.fromkeys("abcde", 1)).items():
        core.add(name, 8, gpus=count, mem_total=16 * GB, reservable=1)
    return core


@pytest.mark.parametrize(
    ("made", "asked", "is_allowed"),
    [
        ([(100, 60)], (160, 60), False),
        ([(100, 60)], (40, 60), False),
        ([(100, 30)], (130, 30), True),
        ([(100, 30)], (131, 30), False),
        ([(100, 60)], (174, 1), False),
        ([(100, 60)], (175, 60), True),
        ([(100, 25), (145, 25)], (125, 20), False),
        ([(100, 20), (120, 20), (140, 20)], (160, 1), False),
        ([(0, 40)], (40, 40), False),
        ([(0, 30)], (30, 30), True),
        ([(40, 40)], (0, 40), False),
        ([(40, 40)], (0, None), False),
        ([(100, 30)], (130, None), False),
        ([(0, 60)], (0, 60), True),
    ],
)
def test_adjoining_reservations_count_together(core, made, asked, is_allowed):
    """Each is a start and a length in minutes. A start of 0 is now."""
    with_hosts(core).advance(0.5)

    def book(start, length, key="a", user="ann"):
        period = {"start": start * MINUTE or None, "duration": length and length * MINUTE}
        return reserve(core, key, user, longest=HOUR, **period)

    assert not any(is_refused(book(*one)) for one in made)
    found = book(*asked)
    assert not is_refused(found) if is_allowed else "max_reservation" in found
    assert not is_refused(book(*asked, key="b"))
    assert is_allowed or not is_refused(book(*asked, user="bob"))


def test_a_selection_passes_over_a_host_where_it_would_adjoin(core):
    with_hosts(core, a=1, b=1)
    for number, host in enumerate(["a", "b", "a", "b"], 1):
        assert core.best(**to_reserve(core, "ann", start=number * HOUR, longest=HOUR)) == host
    assert core.best(**to_reserve(core, "ann", 2, start=5 * HOUR, longest=HOUR)) is None


@pytest.mark.parametrize("limit", [{"gpus": 4}, {"cpus": 39}, {"mem": 64 * GB}])
@pytest.mark.parametrize("whose", ["user ann", "account lab"])
def test_a_reserved_host_counts_for_each_resource(make, limit, whose):
    is_user = whose == "user ann"
    account = Account(members=frozenset(["ann", "cy"]), limit=limit)
    core = with_hosts(make(user_limit=limit) if is_user else make(accounts={"lab": account}))
    made = [reserve(core, key, "ann" if is_user or key < "c" else "cy") for key in "abcd"]
    assert reserve(core, "e").startswith(f"{whose} is limited to {next(iter(limit))} = ")
    assert not is_refused(reserve(core, "a", duration=HOUR)), "it replaces one that is counted"
    core.cancel_booking(made[1])
    assert not is_refused(reserve(core, "e"))
    assert not is_refused(reserve(core, "b", "bob"))


def test_only_bookings_that_overlap_in_time_count_together(make):
    core = with_hosts(make(user_limit={"gpus": 2}))
    for key, start in ("a", 1), ("b", 2), ("c", 3):
        assert not is_refused(reserve(core, key, start=start * DAY, duration=2 * DAY))
    assert "in 2d00h will have 2 " in reserve(core, "d")
    assert is_refused(reserve(core, "d", start=3 * DAY, duration=1))
    assert not is_refused(reserve(core, "d", duration=2 * DAY))
    assert not is_refused(reserve(core, "e", start=4 * DAY))


def test_a_selection_takes_hosts_that_fit_the_limit_together(make):
    core = with_hosts(make(user_limit={"gpus": 4}), a=8, b=4, c=3, d=1, e=2)
    assert core.is_impossible(**to_reserve(core, "ann"), host="a")
    assert "asks for 6 more" in core.refusal(**to_reserve(core, "ann", 3)).reason
    assert core.best(**to_reserve(core, "ann", 2), match="gpus != 2") == "d c"
    waiter = core.queue(**to_reserve(core, "ann"))
    assert core.best(**to_reserve(core, "bob")) == "b"
    core.cancel_booking(core.bookings("d")[0])
    assert waiter.hold.hostnames == ["d"]


def test_holds_and_reserved_hosts_share_the_limit_and_nothing_counts_twice(make):
    core = with_hosts(make(user_limit={"gpus": 4}), a=2, b=2, c=2)
    core.pick(user="ann", host="a", gpus=2)
    elsewhere = core.pick(user="ann", host="c", gpus=1)
    assert not is_refused(reserve(core, "a"))
    assert is_refused(reserve(core, "b"))
    core.release(elsewhere)
    assert not is_refused(reserve(core, "b"))
    assert "has 4 in reserved hosts and holds" in core.refusal(user="ann", gpus=1).reason
    assert core.capacity(user="ann", gpus=1) == 0
    assert core.best(user="ann") == "c", "it takes no GPU"
    assert core.best(user="ann", gpus=1, allow_reserved=True) == "b"
    assert core.best(user="ann", gpus=1, mine=True) == "b"
    assert core.best(user="ann", gpus=1, allow_reserved=True) is None


def test_work_counts_with_a_booking_only_if_it_is_known_to_last_until_then(make):
    core = with_hosts(make(user_limit={"gpus": 1}))
    hold = core.pick(user="ann", host="b", gpus=1, hold_time=2 * HOUR)
    assert is_refused(reserve(core, "a", start=HOUR, duration=HOUR))
    assert not is_refused(reserve(core, "a", start=2 * HOUR, duration=HOUR))
    core.release(hold)
    core.pick(user="bob", host="a", gpus=1, hold_time=HOUR)
    long = core.queue(user="ann", gpus=1, hold_time=3 * HOUR)
    for given in {"hold_time": 2 * HOUR - 1}, UNKNOWN:
        core.release(core.queue(user="ann", gpus=1, **given).hold)
    assert not long.hold
    core.advance(HOUR)
    assert long.hold.hostnames == ["a"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_host_that_is_down_counts_until_its_reservation_ends(make, restarts):
    core = with_hosts(make(user_limit={"gpus": 1}), a=1, b=1)
    core.report("a", stored=reserve(core, "a", duration=DAY).fields())
    core.farm.set_pending("reserved", "a", None, core.now)
    core.leave("a")
    core.advance(HOUR)
    if restarts:
        old, core = core, make(user_limit={"gpus": 1})
        core.restore_from(old)
        with_hosts(core, b=1).advance(60)
    waiter = core.queue(user="ann", gpus=1)
    core.advance(DAY - HOUR - 90)
    assert not waiter.hold
    core.advance(90)
    assert waiter.hold


@pytest.mark.parametrize("steps", range(12))
def test_two_requests_in_step_do_not_pass_the_limit_together(make, steps):
    core = with_hosts(make(user_limit={"gpus": 12}), **{f"h{n}": 1 for n in range(40)})
    work = core.farm.pick(core.request(**to_reserve(core, "ann", 12)), core.now)
    for _ in range(steps):
        next(work, None)
    reserve(core, "h9", if_free=False)
    try:
        core.run(work)
    except RefusedError as error:
        assert error.cause == "limit"
    assert len(core.farm.calendar.reserved_by("ann", DAY, core.now)) in (1, 12)
