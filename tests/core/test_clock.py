"""When the farm's time follows the system's clock, and when it keeps its own count."""

import itertools
import random

import pytest

from schedload._core.clock import PATIENCE, TOLERANCE, Clock, Jump, Reading, Witnesses
from schedload._core.store_format import CLOCK
from schedload._model.units import DAY, HOUR

T = 1_800_000_000
YEARS = 730 * DAY
MONTH = 30 * DAY


class Machine:
    """`wrong` is the error of its system's clock, and `hosts` has that of each host's."""

    def __init__(self, *hosts, wrong=0):
        self.true, self.wrong, self.hosts, self.absent, self.notes = T, wrong, hosts, 0, []
        self._start(None)

    def _start(self, record):
        self._booted = self.true
        self.clock = Clock(self.reading, self.notes.append)
        self.clock.resume(record, self.reading)

    @property
    def reading(self):
        return Reading(self.true - self._booted, self.true + self.wrong)

    @property
    def error(self):
        return self.clock.wall(self.reading.uptime) - self.true

    @property
    def ageing_error(self):
        return self.clock.aged(self.reading.uptime) - self.true

    def restart(self, *, off_for=0, wrong=0):
        record, self.wrong = self.clock.record(), wrong
        self.true += off_for
        self._start(record)

    def witnesses(self):
        return Witnesses([self.true + one for one in self.hosts], self.absent)

    def run(self, seconds, step=1):
        """It returns the seconds for which the chooser found that it had been off."""
        missed = 0
        for _ in range(seconds // step):
            self.true += step
            jump = self.clock.check(self.reading, self.witnesses)
            missed += jump.seconds if jump and jump.was_off else 0
        return missed


@pytest.mark.parametrize("hosts", [(), (0,), (0, 0, 0)])
@pytest.mark.parametrize(
    ("jump", "at_start"),
    [(3 * HOUR, False), *itertools.product([YEARS, -3 * HOUR, -YEARS], [False, True])],
)
def test_a_clock_that_is_wrong_for_a_while_is_not_followed(jump, hosts, at_start):
    it = Machine(*hosts)
    it.restart(wrong=jump) if at_start else setattr(it, "wrong", jump)
    it.run(35)
    assert (it.error, it.ageing_error) == (0, 0)
    assert ("ahead" if jump > 0 else "behind") in it.clock.problem
    it.wrong = 0
    it.run(1)
    assert (it.error, it.clock.problem) == (0, None)
    assert "agrees with the farm's time again" in it.notes[-1]


def test_a_small_correction_is_followed_with_no_word():
    it = Machine()
    it.wrong = TOLERANCE
    it.run(1)
    assert (it.error, it.ageing_error, it.notes) == (TOLERANCE, TOLERANCE, [])


@pytest.mark.parametrize("wrong", [YEARS, -YEARS])
@pytest.mark.parametrize(("hosts", "wait"), [((0,), 1), ((0, 0, 9 * HOUR), 1), ((), PATIENCE + 1)])
def test_a_clock_that_is_put_right_is_believed(wrong, hosts, wait):
    it = Machine(*hosts, wrong=wrong)
    it.wrong = 0
    it.run(wait - 1)
    assert it.error == wrong
    it.run(1)
    assert (it.error, it.clock.problem) == (0, None)
    assert "has moved 730d" in it.notes[-1]


@pytest.mark.parametrize(("hosts", "error"), [((0, 0), 0), ((0,), YEARS), ((0, DAY), YEARS)])
def test_only_several_hosts_that_agree_outvote_a_steady_clock(hosts, error):
    it = Machine(*hosts)
    it.wrong = YEARS
    it.run(DAY, step=60)
    assert it.error == error


def test_a_clock_that_keeps_jumping_is_never_believed():
    it = Machine()
    for jump in range(1, 9):
        it.wrong = jump * DAY
        it.run(PATIENCE - 1)
    assert it.error == 0


@pytest.mark.parametrize("off_for", [1, 180, 12 * HOUR, MONTH])
@pytest.mark.parametrize(
    ("hosts", "absent"), [((), 0), ((), 2), ((0,), 1), ((0, 0), 0), ((-3 * HOUR,), 0), ((DAY,), 0)]
)
def test_an_ordinary_stop_is_believed_at_once_and_with_no_word(off_for, hosts, absent):
    it = Machine(*hosts)
    it.restart(off_for=off_for)
    it.absent = absent
    for _ in range(PATIENCE // 5):
        assert (it.error, it.clock.possible_jump, it.notes) == (0, 0, [])
        it.run(10, step=10)


def test_a_long_absence_is_believed_once_most_hosts_are_back():
    it = Machine(0)
    it.restart(off_for=YEARS)
    it.absent = 2
    assert (it.run(5), it.error, it.clock.possible_jump) == (0, -YEARS, YEARS)
    it.hosts, it.absent = (0, 0), 1
    assert (it.run(1), it.error, it.clock.possible_jump) == (YEARS, 0, 0)


def test_a_lone_machine_believes_any_absence_in_the_end():
    it = Machine()
    it.restart(off_for=YEARS)
    assert (it.run(PATIENCE), it.error) == (YEARS, 0)


@pytest.mark.parametrize("wrong", [3 * HOUR, MONTH, YEARS])
def test_a_clock_that_is_put_back_soon_after_a_start_is_believed_at_once(wrong):
    it = Machine()
    it.restart(off_for=DAY, wrong=wrong)
    it.run(35)
    it.wrong = 0
    it.run(1)
    assert (it.error, it.clock.problem) == (0, None)


def test_one_host_gives_the_time_to_a_chooser_that_starts_in_doubt_but_does_not_make_it_sure():
    it = Machine(0)
    it.restart(off_for=DAY, wrong=YEARS)
    assert (it.run(1), it.error, it.clock.possible_jump) == (DAY, 0, YEARS)


def test_a_chooser_that_stopped_in_doubt_starts_in_doubt():
    it = Machine()
    it.wrong = 3 * HOUR
    it.run(1)
    it.restart(wrong=3 * HOUR)
    assert (it.error, it.clock.possible_jump) == (0, 3 * HOUR)


def test_a_clock_that_was_outvoted_stays_so_when_a_host_goes_down():
    it = Machine(0, 0)
    it.wrong = DAY
    it.run(1)
    it.hosts = (0,)
    it.run(HOUR, step=60)
    assert (it.error, it.clock.possible_jump) == (0, 0)


@pytest.mark.parametrize("wrong", [3 * HOUR, YEARS, -YEARS])
def test_a_chooser_that_was_off_and_has_a_wrong_clock_takes_the_hosts_time(wrong):
    it = Machine(0, 0)
    it.restart(off_for=DAY, wrong=wrong)
    it.run(HOUR, step=60)
    assert (it.error, it.clock.possible_jump) == (0, 0)
    assert it.clock.problem


@pytest.mark.parametrize("hosts", [(YEARS,), (YEARS,) * 3, (-YEARS,) * 3])
def test_hosts_whose_time_is_unsafe_or_impossible_do_not_lead_a_chooser_that_was_off(hosts):
    it = Machine(*hosts)
    it.restart(off_for=3 * MONTH)
    it.run(PATIENCE - 1)
    assert it.error == -3 * MONTH
    it.run(1)
    assert it.error == 0


def test_old_records_age_slowly_even_if_a_jump_is_believed():
    it = Machine(YEARS)
    it.wrong = YEARS
    it.run(HOUR)
    it.restart(wrong=YEARS)
    assert it.error == YEARS and 0 < it.ageing_error < DAY
    it.wrong, it.hosts = 0, (0,)
    it.run(1)
    assert (it.error, it.ageing_error) == (0, 0)
    it.restart(off_for=MONTH)
    it.run(2 * DAY, step=60)
    assert it.ageing_error == 0
    it.restart(off_for=YEARS)
    it.run(8 * DAY, step=HOUR)
    assert it.ageing_error == 0


def test_a_chooser_that_has_read_no_store_ages_nothing_until_the_hosts_agree():
    it = Machine(0, 0, wrong=YEARS)
    it.clock = Clock(it.reading, it.notes.append)
    it.run(HOUR, step=60)
    assert it.clock.aged(it.reading.uptime) == 0
    it.wrong = 0
    it.run(1)
    assert it.ageing_error == 0


@pytest.mark.parametrize("seed", range(40))
def test_while_most_hosts_are_right_the_time_is_not_ahead_once_they_are_heard(seed):
    chance, errors = random.Random(seed), [0, 0, HOUR, -HOUR, MONTH, YEARS, -YEARS]
    it = Machine(0, 0, 0)
    for _ in range(30):
        it.hosts, it.wrong = (0, 0, chance.choice(errors)), chance.choice(errors)
        if chance.random() < 0.4:
            it.restart(off_for=chance.choice([0, 5 * HOUR, 3 * MONTH]), wrong=it.wrong)
        it.run(chance.choice([10, 2 * PATIENCE]), step=10)
        assert it.ageing_error <= it.error <= 0
        assert it.wrong or not it.error


def jump(core, seconds, *, was_off=False):
    offset = core.farm.effects.wall_offset + seconds
    core.run(core.farm.set_wall_offset(offset, core.now, Jump(seconds, was_off)))


def start_later(make, old, seconds):
    old.farm.effects.changes[CLOCK] = {"time": old.wall, "lag": 0, "lag_ends": 0}
    new = make()
    new.restore_from(old, down_for=seconds)
    return new


def test_time_off_counts_against_the_holds_that_were_restored_and_not_renewed(make):
    old, new = make(), make()
    old.add("a")
    for key, seconds in ("over", HOUR), ("left", 3 * HOUR), ("renewed", HOUR):
        old.pick(hold_key=key, hold_time=seconds)
    new.restore_from(old)
    new.add("a")
    new.advance(2)
    new.renew(new.farm.ledger.find("user", "renewed"))
    new.pick(hold_key="new", hold_time=HOUR)
    jump(new, 2 * HOUR, was_off=True)
    new.advance(HOUR - 3)
    assert {hold.key for hold in new.holds()} == {"left", "renewed", "new"}
    new.advance(1)
    assert {hold.key for hold in new.holds()} == {"renewed", "new"}


def test_time_off_counts_against_a_drain_only_if_it_was_made_before(make):
    old, new = make(), make()
    old.step_clock(T)
    old.add("a")
    old.add("b")
    old.book("a", "ops", "drained", duration=HOUR)
    new.restore_from(old)
    new.book("b", "ops", "drained", duration=HOUR)
    jump(new, MONTH, was_off=True)
    new.advance(1)
    assert [one.end for key in "ab" for one in new.bookings(key)] == [T + MONTH + HOUR]


def test_a_host_that_is_down_ages_like_the_history(core):
    core.add("a")
    core.leave("a")
    core.farm.ageing_lag = YEARS
    core.step_clock(YEARS)
    assert core.farm.membership.last_known("a")
    core.farm.ageing_lag = 0
    core.advance(1)
    assert not core.farm.membership.last_known("a")


def test_a_booking_that_was_missed_is_named(core):
    core.add("a", reservable=1)
    booking = core.book("a", "ann", start=HOUR, duration=HOUR)
    core.step_clock(MONTH)
    assert [text for text in core.notes() if booking.id in text and "was over" in text]


def test_what_an_earlier_chooser_made_by_a_clock_that_was_ahead_keeps_its_length(make):
    old = make()
    old.step_clock(T)
    old.add("a", reservable=1)
    older = old.book("a", "ops", "drained", duration=2 * YEARS)
    old.step_clock(YEARS)
    old.book("a", "ann", duration=HOUR)
    new = start_later(make, old, 0)
    jump(new, -YEARS)
    assert {one.end for one in new.bookings("a")} == {older.end, T + HOUR}


def test_through_any_jumps_a_length_keeps_its_length_and_a_date_its_date(core):
    core.step_clock(T)
    core.add("a", reservable=1)
    core.book("a", "ann", duration=HOUR)
    drain = core.book("a", "ops", "drained", until=T + MONTH)
    for seconds in 3 * HOUR, DAY, -HOUR:
        jump(core, seconds)
        assert {one.end for one in core.bookings("a")} == {core.wall + HOUR, drain.end}


@pytest.mark.parametrize("seed", range(30))
def test_a_time_that_comes_back_leaves_every_booking_as_it_was(make, seed):
    chance, core, names = random.Random(seed), make(), "abc"
    core.step_clock(T)
    for name in names:
        core.add(name, reservable=1)
    for _ in range(12):
        start, length = chance.randrange(8) * HOUR, chance.randrange(1, 5) * HOUR
        kind = chance.choice(["reserved", "drained"])
        core.book(chance.choice(names), "ann", kind, start=start or None, until=T + start + length)
    made, error = [core.bookings(name) for name in names], chance.choice([2.5, 6, 999]) * HOUR
    if chance.random() < 0.5:
        core = start_later(make, core, error)
    else:
        jump(core, error)
    if chance.random() < 0.5:
        core = start_later(make, core, 0)
    jump(core, -error)
    assert [core.bookings(name) for name in names] == made
    assert [start_later(make, core, 0).bookings(name) for name in names] == made


def test_the_store_keeps_only_the_bookings_that_the_last_stop_ended(make):
    core = make()
    core.add("a", reservable=1)
    core.book("a", "ann", start=HOUR, duration=HOUR)
    for seconds, kept in (DAY, 1), (DAY, 1), (0, 0):  # Each holds the store that it started from.
        core = start_later(make, core, seconds)
        assert sum(key.startswith("booking/") for key in core._saved) == kept


def test_a_booking_that_was_cancelled_does_not_come_back_with_the_time(core):
    core.step_clock(T)
    core.add("a", reservable=1)
    booking = core.book("a", "ann", start=HOUR, duration=DAY)
    jump(core, 2 * HOUR)
    core.cancel_booking(booking)
    jump(core, -2 * HOUR)
    assert not core.bookings("a")


def test_in_doubt_work_keeps_off_a_host_that_is_booked_by_either_time(core):
    core.step_clock(T)
    for name, start in ("now", None), ("over", DAY), ("then", YEARS), ("soon", YEARS + HOUR):
        core.add(name, reservable=1)
        core.book(name, "ann", start=start, duration=HOUR)
    core.farm.calendar.possible_jump = YEARS

    def open_hosts(**given):
        return {one for one in ("now", "over", "then", "soon") if core.capacity(host=one, **given)}

    assert open_hosts(hold_time=60) == {"over", "soon"}
    assert open_hosts(hold_time=2 * HOUR) == {"over"}
    core.farm.calendar.possible_jump = 0
    assert open_hosts(hold_time=60) == {"over", "then", "soon"}
