"""Jobs in the scheduler, on a virtual clock."""

import itertools
import random
from collections import Counter

import msgpack
import pytest

from schedload._core.farm import Farm
from schedload._core.hosts.membership import Report
from schedload._core.hosts.state import JobSocket
from schedload._core.work import finish
from schedload._model.errors import JobCancelled, RefusedError
from tests.core.driver import NEVER, Driver

SOCKET = JobSocket("socket", 1, "boot.1.2")
COPY = {"namespace": "boot.1.2", "uid": 7, "pid": 2, "born": 3, "session": 4, "session_born": 5}
RUNNER = COPY | {"session": 2, "session_born": 3, "grace": 30}
_serials = itertools.count(1)


def join(core, name="a", socket=SOCKET, interval=NEVER):
    report = Report({"hostname": name, "cpus": 64, "gpus": 1}, job_socket=socket)
    core.farm.join(report, core.now, interval=interval)
    core.settle()


def ask(core, job_id, **given):
    """An owned hold for one job, whose owner has the job's name."""
    owned = {"session": job_id, "serial": next(_serials), "hold_time": None, "hold_key": job_id}
    return core.pick(**owned | {"job_id": job_id} | given)


def start(core, hold, epoch=None, copy=COPY, **more):
    job = {"id": hold.request.job_id, "command": "make", "serial": next(_serials), **more}
    job["copies"] = [copy | {"rank": rank} for rank in range(len(hold.slots))]
    origin, epoch = hold.request.origin, epoch or core.farm.epoch
    return core.run(core.farm.job_control.start("user", hold.key, origin, epoch, job, core.now))[
        "state"
    ]


def supervised(core):
    """The host and name of each copy that a reporter has been asked about since the last call."""
    requests = core.farm.effects.requests
    asked = [(key, frame["job"]) for key, frame in requests if frame["op"] == "supervise"]
    requests.clear()
    return asked


def report_end(core, key, name, status=0, **more):
    ending = {"reason": "exited", "status": status, "elapsed": 1, "cpu_time": 2, "peak_mem": 3}
    ending |= more
    core.run(core.farm.copy_ended(core.host(key), name, ending, core.now))


def endings(core):
    return [(row["id"], row["reason"], row["status"]) for row in core.farm.effects.endings]


@pytest.fixture
def core(make):
    core = make(counters={"seat": 1})
    join(core)
    return core


def test_a_job_on_a_silent_host_is_charged_for_ten_minutes(core):
    start(core, ask(core, "j", use="seat"))
    core.advance(3600, step=10)
    core.leave("a")
    core.advance(599, step=1)
    assert (len(core.holds()), endings(core)) == (1, [])
    core.advance(2, step=1)
    assert (core.holds(), endings(core)) == ([], [("j", "lost", None)])


def test_a_host_that_returns_starts_the_ten_minutes_again(core):
    start(core, ask(core, "j"))
    for _ in range(3):
        core.leave("a")
        core.advance(500, step=5)
        join(core)
    assert len(core.holds()) == 1


def test_a_submitter_that_still_runs_its_job_keeps_it_charged_on_a_silent_host(core):
    start(core, ask(core, "j"))
    core.leave("a")
    for _ in range(200):
        core.farm.heartbeat("user", "j", None, core.now)
        core.advance(10)
    assert len(core.holds()) == 1
    core.advance(32, step=1)
    assert core.holds() == []


def test_a_slow_host_that_answers_again_brings_its_lost_job_back(make):
    core = make()
    join(core, interval=1)
    start(core, ask(core, "j"))
    core.advance(700, step=5)
    assert core.farm.job_control.running() == []
    core.report("a")
    report_end(core, *supervised(core)[-1], status=3)
    assert endings(core) == [("j", "lost", None), ("j", "exited", 3)]


def test_forcing_a_hold_on_a_silent_host_gives_its_job_up_at_once(core):
    start(core, ask(core, "j"))
    core.leave("a")
    core.run(core.farm.force_release("user", "j", core.now))
    assert (core.holds(), endings(core)) == ([], [("j", "lost", None)])


def test_a_hold_time_frees_nothing_that_is_in_use(core):
    start(core, ask(core, "j", use="seat", hold_time=5))
    core.advance(100, step=1)
    assert core.pick(use="seat") is None
    report_end(core, *supervised(core)[0])
    assert core.pick(use="seat")


def test_a_job_with_several_copies_is_charged_until_the_last_has_ended(core):
    join(core, "b")
    start(core, ask(core, "j", count=2, distinct=True), detached=True)
    first, second = supervised(core)
    report_end(core, *second, status=4)
    assert len(core.holds()) == 1
    report_end(core, *first)
    (row,) = core.farm.effects.endings
    assert (core.holds(), row["status"], row["cpu_time"], row["peak_mem"]) == ([], 4, 4, 6)


def test_a_job_that_no_reporter_follows_is_charged_as_long_as_its_submitter_lives(make):
    core = make()
    join(core, socket=None)
    assert start(core, ask(core, "d"), detached=True) == "unsupervised"
    start(core, ask(core, "j"))
    core.release_key("j")
    core.advance(29, step=1)
    assert "j" in [hold.key for hold in core.holds()]
    core.advance(2, step=1)
    assert (core.holds(), endings(core)) == ([], [("j", "lost", None)])


def test_only_a_hold_that_is_in_force_starts_a_job(core):
    hold = ask(core, "j")
    core.advance(31, step=1)
    assert (start(core, hold), start(core, hold, epoch="earlier")) == ("lapsed", "later")
    ask(core, "k", hold_key="j")
    with pytest.raises(RefusedError, match="a newer request took the key"):
        start(core, hold)


class World:
    """Submitters, processes and reporters that know what really runs, around a real scheduler."""

    SEATS = 2

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.core = Driver(counters={"seat": self.SEATS})
        self.store, self.history = {}, {}
        self.granted, self.running, self.statuses = [], {}, {}
        self.asked, self.is_up = set(), {"a": True, "b": True}
        self.numbers = itertools.count()
        for name in self.is_up:
            join(self.core, name)

    def submit(self):
        wanted = self.chance.choice([{"use": "seat"}, {"gpus": 1}, {"use": "seat", "gpus": 1}])
        job_id = f"j{next(self.numbers)}"
        try:
            hold = ask(self.core, job_id, hold_key=self.chance.choice([job_id, "shared"]), **wanted)
        except RefusedError:
            return
        self.granted += [(hold, self.core.farm.epoch)] if hold else []

    def go(self):
        if self.granted:
            hold, epoch = self.granted.pop(self.chance.randrange(len(self.granted)))
            try:
                if start(self.core, hold, epoch, detached=self.chance.random() < 0.3) == "started":
                    self.running[hold.request.job_id] = hold
            except (RefusedError, JobCancelled):
                pass

    def end(self):
        if self.running:
            job_id = self.chance.choice(list(self.running))
            del self.running[job_id]
            self.statuses[job_id] = self.chance.randrange(3)

    def release(self):
        if holds := self.core.holds():
            hold = self.chance.choice(holds)
            self.core.release_key(hold.key, self.chance.choice([None, hold.request.session]))

    def cancel(self):
        farm, name = self.core.farm, f"j{self.chance.randrange(next(self.numbers) + 1)}"
        self.core.run(
            farm.job_control.cancel(name, "ops", farm.job_control.unended(name), self.core.now)
        )

    def wait(self):
        self.core.advance(self.chance.choice([0.5, 2, 35]), step=0.5)

    def toggle_reporter(self):
        name = self.chance.choice("ab")
        join(self.core, name) if not self.is_up[name] else self.core.leave(name)
        self.is_up[name] = not self.is_up[name]

    def restart(self):
        core, epoch = self.core, str(next(self.numbers))
        core.farm = Farm(core.farm.policy, epoch=epoch)
        saved = {key: value for key, value in self.store.items() if value is not None}
        core.farm.restore(msgpack.unpackb(msgpack.packb(saved)), core.now)
        self.asked.clear()
        for name in filter(self.is_up.get, self.is_up):
            join(core, name)

    def exchange(self):
        """Reporters answer, and the chooser's effects are carried out."""
        self.asked.update(supervised(self.core))
        for key, name in sorted(self.asked):
            if self.is_up[key] and (job_id := name.split("/")[1]) in self.statuses:
                self.asked.remove((key, name))
                report_end(self.core, key, name, self.statuses[job_id])
        effects = self.core.farm.effects
        self.store |= msgpack.unpackb(msgpack.packb(effects.changes))
        effects.changes.clear()
        while effects.endings:
            row = effects.endings.popleft()
            self.store["ended/" + row["id"]] = None
            assert row["id"] not in self.history
            self.history[row["id"]] = row

    def check(self):
        slots = [hold.slots[0] for hold in self.running.values()]
        assert sum(bool(slot.farm_use) for slot in slots) <= self.SEATS
        assert max(Counter(slot.host.name for slot in slots if slot.gpus).values(), default=0) <= 1
        self.core.check_invariants()


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 60))]
)
def test_no_unit_is_used_twice_and_every_job_ends_in_the_history(seed):
    world = World(seed)
    steps = [world.submit, world.go] * 4 + [world.end, world.release, world.wait] * 2
    steps += [world.cancel, world.toggle_reporter, world.restart]
    # Too few for a host to be silent for ten minutes, past which its jobs are given up.
    while world.core.now < 550:
        world.chance.choice(steps)()
        world.exchange()
        world.check()
    while world.running:
        world.end()
    for name in [name for name, is_up in world.is_up.items() if not is_up]:
        world.is_up[name] = True
        join(world.core, name)
    world.exchange()
    world.core.advance(40, step=1)
    world.exchange()
    assert world.core.holds() == [] and len(world.statuses) > 3
    ran = {name: row["status"] for name, row in world.history.items() if row["started"] is not None}
    assert ran == world.statuses
    assert not [key for key, value in world.store.items() if value and key.startswith("job/")]
    assert finish(world.core.farm.job_control.starting()) == []


@pytest.mark.parametrize("socket", [None, SOCKET._replace(namespace="boot.9.9")])
def test_a_reporter_that_returns_unable_to_see_a_job_is_like_a_silent_one(core, socket):
    start(core, ask(core, "j", use="seat"), detached=True)
    core.release_key("j", "j")
    core.leave("a")
    join(core, socket=socket)
    core.advance(590, step=5)
    assert (len(core.holds()), endings(core)) == (1, [])
    core.advance(20, step=1)
    assert core.holds() == []
    join(core)
    assert [job.id for job in core.farm.job_control.running()] == ["j"]


def lose(core):
    core.leave("a")
    core.advance(700, step=5)
    assert core.holds() == []


def test_a_lost_job_that_is_seen_again_is_charged_again(core):
    start(core, ask(core, "j", gpus=1, use="seat"))
    lose(core)
    join(core)
    assert (core.pick(gpus=1), core.pick(use="seat")) == (None, None)
    report_end(core, *supervised(core)[-1])
    assert core.pick(gpus=1, use="seat")


def test_a_cancel_reaches_a_lost_job_when_its_host_returns(core):
    start(core, ask(core, "j"))
    lose(core)
    farm = core.farm
    assert core.run(farm.job_control.cancel("j", "ops", farm.job_control.unended("j"), core.now))
    join(core)
    assert farm.effects.requests[-1][1]["cancel"] is True


def test_a_submitter_that_has_lost_its_link_no_longer_vouches_for_the_job(core):
    start(core, ask(core, "j"))
    core.run(core.farm.job_control.end("j", ("user", "j"), {}, core.now))
    core.leave("a")
    for _ in range(62):
        core.farm.heartbeat("user", "j", None, core.now)
        core.advance(10)
    assert endings(core) == [("j", "lost", None)]


def test_a_job_that_an_older_chooser_let_start_is_taken_in(core):
    hold = ask(core, "j", use="seat", session="s")
    job = {"id": "j", "command": "make", "serial": 1, "copies": [COPY | {"rank": 0}]}
    core.claim({"hold_key": hold.key, "epoch": "older", "store": "this store", "jobs": [job]})
    core.release_key("j")
    assert core.pick(use="seat") is None


@pytest.mark.parametrize("is_lost", [False, True])
def test_an_id_stays_its_users(core, is_lost):
    start(core, ask(core, "j"))
    if is_lost:
        lose(core)
    with pytest.raises(RefusedError, match="another user's"):
        ask(core, "j", user="other")
    control = core.farm.job_control
    other, _ = control.plans.hear("other", "s", "s", None, "", core.now)
    with pytest.raises(RefusedError, match="in use"):
        control.end_plan({"id": "j", "reason": "exited", "status": 0}, other, core.now)


@pytest.mark.parametrize("beats", [True, False])
def test_a_submitter_that_misses_three_beats_keeps_only_what_its_jobs_run_under(core, beats):
    core.farm.heartbeat("user", "s", None, core.now)
    start(core, ask(core, "running", session="s"))
    ask(core, "granted", session="s", use="seat")
    core.queue(use="seat", session="s", serial=next(_serials), hold_key="w", job_id="w")
    for _ in range(4):
        core.advance(1)
        if beats:
            core.farm.heartbeat("user", "s", None, core.now)
    held = {hold.key for hold in core.farm.ledger}
    wanted = ({"running", "granted"}, 1) if beats else ({"running"}, 0)
    assert (held, core.farm.queue.length) == wanted


def test_a_host_that_falls_silent_has_left_and_one_that_outlasts_a_restart_has_not(make):
    old, new = make(), make()
    join(old, interval=1)
    join(old, "b")
    old.advance(10)
    old.report("a")
    new.restore_from(old)
    join(new)
    new.advance(31)
    events = [event[:2] for core in (old, new) for event in core.farm.effects.host_events]
    assert events == [("join", "a"), ("join", "b"), ("leave", "a"), ("join", "a"), ("leave", "b")]


@pytest.mark.parametrize(
    ("reason", "given", "recorded"),
    [
        ("cancelled", 0, 143),
        ("interrupted", 0, 143),
        ("timeout", 0, 124),
        ("lost", 0, None),
        ("cancelled", 3, 3),
        ("exited", 0, 0),
    ],
)
def test_a_job_that_did_not_run_to_its_end_is_no_success(core, reason, given, recorded):
    start(core, ask(core, "j"), detached=True)
    report_end(core, *supervised(core)[0], status=given, reason=reason)
    assert endings(core) == [("j", reason, recorded)]


def restarted(core, make):
    new = make(counters={"seat": 1})
    new.restore_from(core)
    join(new)
    assert not new.notes()
    return new


def test_an_endings_message_and_checksum_reach_its_row_and_the_store(core, make):
    log = {"path": b"/log", "inode": "1", "offset": 0}
    start(core, ask(core, "j"), copy=RUNNER | {"log": log}, detached=True)
    report_end(core, *supervised(core)[0], log_end=9, log_sum=77, message="left a daemon")
    (row,) = restarted(core, make).farm.effects.endings
    assert row["message"] == "left a daemon"
    assert row["logs"] == [log | {"host": "a", "address": None, "end": 9, "sum": 77}]


def cancel(core, grace):
    control = core.farm.job_control
    return core.run(control.cancel("j", "ops", control.unended("j"), core.now, grace))


def test_a_later_cancel_can_only_shorten_the_grace_which_survives_a_restart(core, make):
    start(core, ask(core, "j"), copy=RUNNER, detached=True)
    news = [cancel(core, grace) for grace in (None, 60, 10, None, 20, 0)]
    assert news == [True, False, True, False, False, True]
    graces = [frame.get("grace") for _, frame in core.farm.effects.requests if frame["cancel"]]
    assert graces == [None, 10, 0]
    ((_, frame),) = restarted(core, make).farm.effects.requests
    assert (frame["cancel"], frame["grace"]) == (True, 0)


def test_a_job_stays_charged_after_its_submitter_has_let_it_go(core):
    start(core, ask(core, "j"), copy=RUNNER)
    core.run(core.farm.job_control.end("j", ("user", "j"), {}, core.now))
    core.release_key("j", "j")
    core.advance(3600, step=10)
    assert (len(core.holds()), len(core.farm.job_control.running())) == (1, 1)
    report_end(core, *supervised(core)[0])
    assert (core.holds(), endings(core)) == ([], [("j", "exited", 0)])


@pytest.mark.parametrize("how", ["force", "forget", "report"])
def test_a_job_that_is_lost_on_a_silent_host_may_run_until_that_is_settled(core, make, how):
    start(core, ask(core, "j"), detached=True)
    assert core.farm.job_control.may_run("j")
    lose(core)
    assert core.farm.job_control.may_run("j")
    if how == "force":
        core.run(core.farm.force_release("user", "j", core.now))
    elif how == "forget":
        core.forget("a")
    else:
        join(core)
        core.run(
            core.farm.copy_ended(
                core.host("a"), supervised(core)[0][1], {"reason": "lost"}, core.now
            )
        )
    new = make()
    new.restore_from(core)
    assert not core.farm.job_control.may_run("j") and not new.farm.job_control.may_run("j")


def test_a_job_that_is_lost_unsupervised_may_run_until_its_submitter_knows_better(make):
    core = make()
    join(core, socket=None)
    start(core, ask(core, "j"))
    for known, may_run in ({}, True), ({0: {"reason": "interrupted", "status": 143}}, False):
        core.run(core.farm.job_control.end("j", ("user", "j"), known, core.now))
        assert core.farm.job_control.may_run("j") is may_run


def test_each_of_thousands_of_jobs_on_a_silent_host_gets_its_status(core):
    for number in range(2049):
        start(core, ask(core, f"j{number}", hold_load=0), detached=True)
    names = supervised(core)
    core.leave("a")
    core.advance(700, step=350)
    join(core)
    assert supervised(core) == names


@pytest.fixture
def in_turn(core):
    """Three jobs under one hold, for one runner."""
    hold = ask(core, "j", app="sim", job="sim")
    for name in ("j", "k", "l"):
        start(core, hold, copy=RUNNER, id=name)
    return hold


def end(core, job_id, **ending):
    core.run(core.farm.job_control.end(job_id, ("user", "j"), {0: ending}, core.now))


def test_only_the_job_whose_turn_it_is_is_listed_and_measured(core, in_turn):
    end(core, "j", reason="exited", status=0)
    core.advance(1, step=0.1)
    assert [job.id for job in core.farm.job_control.running()] == ["k"]
    assert [name.split("/")[1] for _, name in supervised(core)] == ["k"]
    end(core, "l", reason="unstarted")
    assert (in_turn.slots[0].pid, endings(core)) == (RUNNER["pid"], [("j", "exited", 0)])


def test_each_job_of_a_hold_counts_in_the_track_record(core, in_turn):
    for name in ("j", "k", "l"):
        end(core, name, reason="exited", status=0)
    core.release(in_turn, "ok")
    assert [row["ok"] for row in core.health_rows() if row["app"] == "sim"] == [3]


def test_a_job_that_is_cancelled_before_its_turn_cannot_be_asked_for_again(core, in_turn):
    control = core.farm.job_control
    core.run(control.cancel("l", "user", control.unended("l"), core.now))
    end(core, "l", reason="unstarted")
    with pytest.raises(JobCancelled):
        ask(core, "l")


def test_once_their_submitter_has_died_the_reporter_is_asked_about_them_all(core, in_turn):
    core.release_key("j")
    core.advance(1, step=0.1)
    assert len(supervised(core)) == 3
