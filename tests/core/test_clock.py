"""When the farm's time follows the system's clock, and when it keeps its own count."""

import random

import pytest

from schedload._core.clock import PATIENCE, TOLERANCE, Clock, Reading, Witnesses
from schedload._core.work import finish
from schedload._model.units import DAY, HOUR

T = 1_800_000_000
YEARS = 730 * DAY
MONTH = 30 * DAY


class Machine:
    """`wrong` is the error of its system's clock, and `hosts` has that of each host's."""

    def __init__(self, *hosts, wrong=0):
        self.true, self.wrong, self.hosts, self.absent, self.notes = T, wrong, hosts, 0, []
        self._start(None, is_alone=True)

    def _start(self, record, is_alone):
        self._booted = self.true
        self.clock = Clock(self.reading, self.notes.append)
        self.clock.resume(record, self.reading, is_alone=is_alone)

    @property
    def reading(self):
        return Reading(self.true - self._booted, self.true + self.wrong)

    @property
    def error(self):
        return self.clock.wall(self.reading.uptime) - self.true

    @property
    def ageing_error(self):
        return self.clock.aged(self.reading.uptime) - self.true

    def restart(self, *, off_for=0, wrong=0, is_alone=False):
        record, self.wrong = self.clock.record(), wrong
        self.true += off_for
        self._start(record, is_alone)

    def witnesses(self):
        return Witnesses([self.true + one for one in self.hosts], self.absent)

    def run(self, seconds, step=1):
        """It returns the seconds for which the chooser found that it had been off."""
        missed = 0
        for _ in range(seconds // step):
            self.true += step
            missed += self.clock.check(self.reading, self.witnesses)
        return missed


@pytest.mark.parametrize("jump", [YEARS, 3 * HOUR, -3 * HOUR, -YEARS])
@pytest.mark.parametrize("hosts", [(), (0,), (0, 0, 0)])
@pytest.mark.parametrize("at_start", [False, True])
def test_a_clock_that_is_wrong_for_a_while_is_not_followed(jump, hosts, at_start):
    it = Machine(*hosts)
    it.restart(wrong=jump) if at_start else setattr(it, "wrong", jump)
    it.run(35)
    assert (it.error, it.ageing_error) == (0, 0)
    assert ("ahead" if jump > 0 else "behind") in it.clock.problem
    it.wrong = 0
    it.run(1)
    assert (it.error, it.clock.problem, len(it.notes)) == (0, None, 2)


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


def test_a_month_off_is_believed_once_most_hosts_are_back():
    it = Machine(0)
    it.restart(off_for=MONTH)
    it.absent = 2
    assert (it.run(5), it.error) == (0, -MONTH)
    it.hosts, it.absent = (0, 0), 1
    assert (it.run(1), it.error) == (MONTH, 0)


@pytest.mark.parametrize(("off_for", "error"), [(MONTH, 0), (YEARS, -YEARS)])
def test_a_lone_machine_believes_a_likely_absence_at_once_and_any_in_the_end(off_for, error):
    it = Machine()
    it.restart(off_for=off_for, is_alone=True)
    assert it.error == error
    it.run(PATIENCE)
    assert it.error == 0


@pytest.mark.parametrize("wrong", [YEARS, -YEARS])
def test_a_chooser_that_was_off_and_has_a_wrong_clock_takes_the_hosts_time(wrong):
    it = Machine(0, 0)
    it.restart(off_for=DAY, wrong=wrong)
    assert (it.run(HOUR, step=60), it.error) == (DAY, 0)
    assert it.clock.problem


@pytest.mark.parametrize("count", [1, 3])
def test_hosts_that_are_ahead_do_not_lead_a_chooser_that_was_off(count):
    it = Machine(*[YEARS] * count)
    it.restart(off_for=DAY)
    it.run(PATIENCE - 1)
    assert it.error == -DAY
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
def test_while_most_hosts_are_right_the_time_is_never_ahead_and_comes_right(seed):
    chance, errors = random.Random(seed), [0, 0, HOUR, -HOUR, MONTH, YEARS, -YEARS]
    it = Machine(0, 0, 0)
    for _ in range(30):
        it.hosts, it.wrong = (0, 0, chance.choice(errors)), chance.choice(errors)
        if chance.random() < 0.4:
            it.restart(off_for=chance.choice([0, 5 * HOUR, 3 * MONTH]), wrong=it.wrong)
        assert it.error <= 0
        it.run(chance.choice([10, 2 * PATIENCE]), step=10)
        assert it.ageing_error <= it.error <= 0
        assert it.wrong or not it.error


def learn_of_absence(core, seconds):
    offset = core.farm.effects.wall_offset + seconds
    finish(core.farm.set_wall_offset(offset, core.now, missed=seconds))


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
    learn_of_absence(new, 2 * HOUR)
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
    learn_of_absence(new, MONTH)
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


def test_what_was_made_by_a_clock_that_was_ahead_keeps_its_length(core):
    core.step_clock(T)
    core.add("a", reservable=1)
    older = core.book("a", "ops", "drained", duration=2 * YEARS)
    core.step_clock(YEARS)
    core.book("a", "ann", duration=HOUR)
    core.step_clock(-YEARS)
    assert {one.end for one in core.bookings("a")} == {older.end, T + HOUR}
