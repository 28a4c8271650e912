"""Which chooser is the primary, and what a standby leaves to it, on a virtual clock."""

import random
from contextlib import closing

import pytest

from schedload._chooser.storage.usage_file import UsageFile
from schedload._core.holds.claims import Claims
from schedload._core.policy import Primary
from schedload._core.request import Caller
from schedload._core.work import finish
from schedload._model.units import DAY
from tests.core.driver import chooser_list
from tests.core.test_jobs import ask, join, start
from tests.core.test_metering import USER, begin, end, spans

COUNTERS = {"counters": {"seat": 1}, "host_counters": {"disk": 1}}
ELSEWHERE, HERE = Primary("first"), Primary("second", is_here=True)
# What only the primary grants.
EXCLUSIVE = [
    {"gpus": 1},
    {"gpu_mem": "1G", "gpu_shared": True},
    {"use": "seat"},
    {"use": "disk"},
    {"bind": True},
    {"classes": "vcs"},
]


def equip(core):
    memory = {"gpu0_mem_total": 2**33}
    core.add("a", gpus=1, topology=(((0,), (1,)),), load_limit=3, **memory)
    core.add("licence", fake=1, by_request=1, class_vcs=1, load_limit=1)
    return core


@pytest.fixture
def standby(make):
    return equip(make(primary=ELSEWHERE, **COUNTERS))


def role(core):
    return core.farm.role.name


@pytest.mark.parametrize(
    ("primary", "dhosts", "expected"),
    [
        (None, [], "primary"),
        (None, [None], "primary"),
        (None, ["*a"], "primary"),
        (None, ["*a,b", None], "primary"),
        (None, ["a,*b"], "standby"),
        (None, ["*b", "a,*b", "*b,a", None], "standby"),
        (Primary("b", is_here=True), ["a,*b"], "primary"),
        (Primary("b", is_here=True), [None], "primary"),
        (Primary("b"), [], "standby"),
        (Primary("b"), ["a,*b"], "primary"),
        (Primary("b", 1752), ["*b:1800,b"], "standby"),
        (Primary("a"), ["*b"], "standby"),
        (Primary("nobody"), ["*a,b"], "standby"),
        # A name that fits both choosers means the first.
        (Primary("a", is_here=True), ["*a:1,a:2"], "primary"),
        (Primary("a", is_here=True), ["a:1,*a:2"], "standby"),
        (Primary("a", is_here=True), ["*a:1,localhost:2"], "primary"),
        (Primary("a", is_here=True), ["a:1,*localhost:2"], "standby"),
        (Primary("a", is_here=True), ["alias:1,*a:2"], "standby"),
        (Primary("a", is_here=True), ["localhost:1,*127.0.0.1:2"], "standby"),
        (Primary("localhost", is_here=True), ["localhost:1,*127.0.0.1:2"], "standby"),
        (Primary("a", 2, is_here=True), ["alias:1,*a:2"], "primary"),
        (Primary("a", 2, is_here=True), ["a:1,*a:2"], "primary"),
        (Primary("localhost", 1752, is_here=True), ["*a,b"], "primary"),
        (Primary("localhost", 1752, is_here=True), ["a,*b"], "standby"),
        (Primary("127.0.0.2", 1752, is_here=True), ["127.0.0.1,*127.0.0.2"], "primary"),
    ],
)
def test_who_is_the_primary(make, primary, dhosts, expected):
    core, replicated = make(primary=primary), make(primary=primary, is_replicated=True)
    for number, dhost in enumerate(dhosts):
        core.add(f"h{number}", gpus=1, dhost=dhost)
        replicated.add(f"h{number}", gpus=1, dhost=dhost)
    assert (role(core), role(replicated)) == (expected, "leader")
    if dhosts:
        assert bool(core.pick(gpus=1)) == (expected == "primary")
        assert replicated.pick(gpus=1)


def test_a_chooser_that_a_reporter_lists_twice_takes_the_earlier_place(core):
    core.add("a", dhost="name,*alias")
    core.farm.role.set_second_place("a", chooser_list("*name,alias"))
    core.farm.role.set_second_place("a", chooser_list("name,*alias"))
    assert role(core) == "primary"


@pytest.mark.parametrize("seed", range(20))
def test_a_later_place_counts_until_its_host_gives_another_or_is_forgotten(make, seed):
    chance, core, latest, up = random.Random(seed), make(), {}, set()
    for _ in range(40):
        name, event = chance.choice("abc"), chance.choice(["join", "leave", "forget", "restart"])
        if event == "join":
            latest[name] = chance.choice([None, "*x", "*x,y", "y,*x", "z,y,*x,w"])
            core.add(name, dhost=latest[name])
            up.add(name)
        elif event == "leave" and name in up:
            core.leave(name)
            up.remove(name)
        elif event == "forget" and name in latest.keys() - up:
            core.forget(name)
            del latest[name]
        elif event == "restart":
            old, core, up = core, make(), set()
            core.restore_from(old)
            core.advance(31, step=1)
        is_later = any(dhost and dhost[0] != "*" for dhost in latest.values())
        assert role(core) == ("standby" if is_later else "primary")


@pytest.mark.parametrize("asked", EXCLUSIVE, ids=str)
def test_a_standby_says_not_now_and_serves_the_waiter_once_promoted(standby, asked):
    assert standby.refusal(**asked).code == "standby"
    found = finish(standby.farm.listings.capacity(standby.request(**asked), standby.now))
    assert (found["jobs"], found["limited_by"]) == (0, "the standby chooser")
    explanation = standby.explain(**asked)
    assert explanation["outcome"] == "not_now"
    assert "a standby, since chooser.yaml names first as the primary" in explanation["text"]
    waiter = standby.queue(**asked)
    standby.advance(1000, step=5)
    assert standby.waiters() == [waiter]
    standby.set_policy(primary=HERE, **COUNTERS)
    assert waiter.hold.needs_primary


def test_a_waiter_is_served_when_the_last_later_place_goes(core):
    core.add("a", gpus=1, dhost="*x,y")
    core.add("b", dhost="y,*x")
    waiter = core.queue(gpus=1)
    assert "the reporter of b lists y:1752 before it" in core.explain(gpus=1)["text"]
    core.add("b", dhost="*x,y")
    assert waiter.hold


def test_a_standby_refuses_a_request_of_which_one_part_is_exclusive(standby):
    assert not standby.pick({"cpus": 1}, {"gpus": 1})
    assert not standby.pick({"cpus": 1}, {"classes": "vcs"})
    assert not standby.holds()


def test_a_standby_books_no_selection(standby):
    standby.add("desk", reservable=1)
    assert standby.refusal(hold_time=0, terms=standby.terms("user", duration=60)).code == "standby"


def test_a_standby_serves_other_picks_and_judges_a_real_load_limit_by_reports(standby):
    standby.add("fake", fake=1, by_request=1, class_open=1)
    assert standby.best(classes="open") == "fake"
    assert standby.best(classes="vcs", hold_time=0) == "licence"
    standby.report("a", report_load=2)
    assert not standby.pick(cpus=1).needs_primary
    assert not standby.pick(cpus=1)


def test_a_standby_that_hears_of_no_gpu_calls_only_plain_requests_impossible(make):
    core = make(primary=ELSEWHERE)
    core.add("a")
    assert not core.is_impossible(gpus=1) and not core.is_impossible(use="unheard_of")
    assert core.is_impossible(cpus=99)


@pytest.mark.parametrize(
    ("hosts", "asked"), [([], {"use": "a_hosts_own"}), (["a"], {"classes": "vcs"})]
)
def test_a_waiter_that_fails_over_waits_for_what_only_the_primary_hears_of(core, hosts, asked):
    for name in hosts:
        core.add(name, dhost="first,*second")
    waiter = core.queue(waited=5, **asked)
    core.advance(100, step=5)
    assert core.waiters() == [waiter]


def test_a_standby_sets_no_host_aside_for_what_it_cannot_grant(standby):
    standby.pick(cpus=2)
    standby.queue(gpus=1, cpus=3)
    standby.advance(400, step=1)
    assert standby.best(cpus=1) == "a"


def test_a_standby_takes_a_claim_though_it_still_counts_an_earlier_one(make):
    core = make(primary=ELSEWHERE, **COUNTERS)
    core.add("a")
    slots = [{"host": "a", "use": {"seat": 1}}]
    assert core.claim(*({"hold_key": key, "epoch": "old", "slots": slots} for key in "jk")) == []


def test_a_standby_starts_no_job_that_the_primary_would_have_to_know_of(make):
    core = make(**COUNTERS)
    join(core)
    seat, plain = ask(core, "seat", use="seat"), ask(core, "plain")
    core.set_policy(primary=ELSEWHERE, **COUNTERS)
    assert (start(core, seat), start(core, plain)) == ("later", "started")


def leave_for_another_chooser(core, session):
    core.run(core.farm.reconciler.owner_left("user", session, core.now))


def test_the_primary_keeps_the_units_of_a_job_whose_owner_is_at_a_standby(make):
    core = make(**COUNTERS)
    join(core)
    start(core, ask(core, "j", use="seat"))
    attached = ask(core, "k", gpus=1)
    core.report("a", jobs={attached.job_name(0): (1, 0)})  # The standby had it watched.
    for session in "jk":
        leave_for_another_chooser(core, session)
    core.advance(DAY, step=600)
    assert not core.pick(use="seat") and not core.pick(gpus=1)
    core.report("a", jobs={})
    core.advance(1)
    assert core.pick(gpus=1)


def move(hold, source, target):
    """Its owner claims it at another chooser."""
    session = hold.request.session
    claim = {"hold_key": hold.key, "epoch": "other", "slots": [hold.slots[0].record()]}
    owner = target.farm.heartbeat("user", session, target, target.now)
    claims = Claims(Caller("user"), session, [claim], [], 0)
    finish(target.farm.reconciler.reconcile(owner, claims, "its store", target.now))
    leave_for_another_chooser(source, session)


def seconds_held(core, path):
    with closing(UsageFile(path)) as file:
        return spans(core, file).get(USER, {"cpu_held": 0})["cpu_held"]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("granter", [0, 1])
def test_each_second_of_a_hold_is_counted_at_one_chooser(make, tmp_path, seed, granter):
    chance, seconds = random.Random(seed), 0
    both = [begin(make(owner_silence=DAY, primary=one)) for one in (None, ELSEWHERE)]
    for core in both:
        join(core)
    at = granter
    hold = ask(both[at], "j", cpus=1)
    for _ in range(8):
        seconds += (step := chance.randint(1, 500))
        for core in both:
            core.advance(step)
            if chance.random() < 0.5:
                core.sample_use()
        if chance.random() < 0.6:
            move(hold, both[at], both[1 - at])
            at = 1 - at
    for core in both:
        core.release_key("j")
    counted = [seconds_held(core, tmp_path / f"{role(core)}.db") for core in both]
    assert sum(counted) == pytest.approx(seconds)


@pytest.mark.parametrize(("primary", "seconds"), [(None, 300), (ELSEWHERE, 100)])
def test_only_the_primary_counts_a_job_whose_owner_is_silent(make, tmp_path, primary, seconds):
    core = begin(make(primary=primary))
    join(core)
    start(core, ask(core, "j", cpus=1))
    core.advance(100)
    core.farm.heartbeat("user", "j", core, core.now)
    core.sample_use()
    core.advance(200)
    core.sample_use()
    end(core, "j", elapsed=300, cpu_time=0)
    assert seconds_held(core, tmp_path / "usage.db") == pytest.approx(seconds)
