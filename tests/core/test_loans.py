"""A job's idle CPUs are open to the jobs that it starts, and to nobody else."""

import itertools
import random

import pytest

from schedload._core.hosts.membership import Report
from schedload._model.units import GB
from tests.core.driver import NEVER
from tests.core.test_jobs import RUNNER, SOCKET, ask, start

_names = (f"j{number}" for number in itertools.count())
TOPOLOGY = (tuple((cpu,) for cpu in range(4)),)


def join(core, name="a", cpus=4, **fields):
    const = {"hostname": name, "cpus": cpus, "mem_total": 8 * GB, "gpus": 1, **fields}
    core.farm.join(Report(const, job_socket=SOCKET), core.now, interval=NEVER, topology=TOPOLOGY)
    core.settle()


def run(core, parent=None, **given):
    """The hold of a job that has started, or None."""
    hold = ask(core, next(_names), parent=parent and parent.key, **{"cpus": 1} | given)
    if hold:
        assert start(core, hold, copy=RUNNER) == "started"
    return hold


def wait(core, parent, **given):
    name = next(_names)
    owned = {"session": name, "hold_time": None, "hold_key": name, "job_id": name}
    return core.queue(parent=parent and parent.key, **owned | given)


def end(core, hold):
    core.run(core.farm.force_release(hold.user, hold.key, core.now))


def uses(core, hold, load, other=0):
    core.introduce_jobs()
    core.report("a", jobs={hold.job_name(0): (load, 0)}, report_load=load + other)


@pytest.fixture
def make(make):
    def make_with_a_host(**policy):
        join(core := make(owner_silence=NEVER, **policy))
        return core

    return make_with_a_host


@pytest.fixture
def core(make):
    return make()


def test_only_its_own_jobs_get_a_jobs_idle_cpus(core):
    parent, other = run(core, cpus=3), run(core)
    assert run(core) is None and run(core, parent, user="thief") is None
    assert run(core, other, cpus=2) is None
    first, second = run(core, parent, cpus=2), run(core, parent)
    assert first and second and run(core, parent) is None
    assert core.host("a").adj_load == 4
    end(core, first)
    assert run(core) is None and run(core, parent, cpus=2)


def test_a_loan_is_passed_down_and_is_taken_before_a_free_cpu(core):
    join(core, "b", 64)
    hold = run(core, host="a")
    for _ in range(5):
        hold = run(core, hold)
    assert (hold.hostnames, core.host("a").adj_load) == (["a"], 1)


def test_a_loan_and_free_cpus_can_be_taken_together(core):
    parent = run(core, cpus=2)
    assert run(core, parent, count=5) is None
    assert run(core, parent, count=2, cpus=2) and core.host("a").adj_load == 4


def test_cpus_that_it_uses_are_lent_once_it_stops(core):
    parent = run(core, cpus=4)
    uses(core, parent, 3)
    assert run(core, parent)
    waiter = wait(core, parent, cpus=2)
    uses(core, parent, 1.2)
    core.advance(1)
    assert waiter.hold


def test_other_load_on_the_host_does_not_keep_a_job_from_its_own_cpus(core):
    parent = run(core, cpus=4)
    uses(core, parent, 0, other=9)
    assert run(core, parent, count=5) is None and run(core, parent, count=4)


def test_a_waiter_gets_the_cpu_at_once_when_the_last_borrower_ends(core):
    parent = run(core, cpus=4)
    child, stranger = run(core, parent, cpus=4), core.queue(cpus=1)
    waiter = wait(core, parent, cpus=1)
    end(core, child)
    assert waiter.hold and not stranger.hold


@pytest.mark.parametrize("asked", [{"bind": True}, {"mem": "6G"}, {"gpus": 1}])
def test_bound_cpus_memory_and_gpus_are_not_lent(core, asked):
    parent = run(core, cpus=4, **asked)
    assert run(core, parent, **{} if "bind" in asked else asked) is None


@pytest.mark.parametrize("limit", [{"cpus": 2}, {"jobs": 1}])
def test_lent_cpus_count_once_towards_a_limit(make, limit):
    core = make(user_limit=limit)
    join(core, "b", 64)
    parent = run(core, cpus=2, host="a")
    assert run(core, parent, host="b") is None
    children = [run(core, parent) for _ in range(3)]
    assert [hold and hold.hostnames for hold in children] == [["a"], ["a"], None]
    end(core, parent)
    end(core, children[0])
    assert run(core, cpus=2) is None and core.host("a").adj_load == 1


def test_a_host_that_is_set_aside_still_runs_what_its_jobs_wait_for(make):
    core = make(starvation_age=10)
    parent = run(core)
    core.queue(user="large", cpus=4)
    core.advance(20, step=1)
    assert run(core) is None and run(core, parent)


def test_a_parent_does_not_use_up_a_failing_hosts_allowance(core):
    core.release(core.pick(app="sh"), "failed")
    app = core.farm.records.apps["sh"]
    app.records["a"].allowance, app.limited = 1, {"a"}
    parent = run(core, app="sh")
    assert run(core, app="sh") is None
    assert run(core, parent, app="sh")


def test_loans_outlast_a_restart(make, core):
    parent = run(core, cpus=2)
    run(core, parent, cpus=2)
    core.introduce_jobs()
    new = make()
    new.restore_from(core)
    join(new)
    assert new.host("a").adj_load == 2


@pytest.mark.parametrize("policy", [{}, {"user_limit": {"cpus": 3}}, {"starvation_age": 0}])
@pytest.mark.parametrize("seed", range(8))
def test_any_tree_of_jobs_finishes_and_never_has_more_at_work_than_cpus(make, seed, policy):
    dice, core = random.Random(seed), make(**policy)
    join(core, "b", 2)
    core.queue(user="large", cpus=3, hold_time=1)
    # By each waiter or job: its depth, its parent's entry, and how many children it waits for.
    waiting = {wait(core, None, cpus=1): [0, None, 0] for _ in range(10)}
    running, finished = {}, 0
    for _ in range(2000):
        for waiter in [one for one in waiting if one.hold]:
            entry = running[waiter.hold] = waiting.pop(waiter)
            start(core, waiter.hold, copy=RUNNER)
            entry[2] = dice.randint(0, 3) if entry[0] < 3 else 0
            for _ in range(entry[2]):
                waiting[wait(core, waiter.hold, cpus=1)] = [entry[0] + 1, entry, 0]
        working = [hold for hold, entry in running.items() if not entry[2]]
        for host, cpus in ("a", 4), ("b", 2):
            assert sum(hold.hostnames == [host] for hold in working) <= cpus
        assert len(working) <= policy.get("user_limit", {}).get("cpus", 6)
        if working:
            hold = dice.choice(working)
            if parent := running.pop(hold)[1]:
                parent[2] -= 1
            end(core, hold)
            finished += 1
        core.advance(0.1)
        core.check_invariants()
        if not (waiting or running):
            break
    assert not (waiting or running) and finished > 10


def test_a_loan_passes_up_when_the_job_in_the_middle_ends(core):
    top = run(core, cpus=4)
    middle = run(core, top, cpus=4)
    bottom = run(core, middle, cpus=3)
    end(core, middle)
    assert run(core, top) and not run(core, top) and core.host("a").adj_load == 4
    waiter = wait(core, top, cpus=3)
    end(core, bottom)
    assert waiter.hold


def test_a_drained_host_still_lends_so_that_its_jobs_can_finish(core):
    join(core, "b")
    parent = run(core, cpus=2, host="a")
    core.set_drain("a", drained="x"), core.set_drain("b", drained="x")
    assert not run(core) and not run(core, parent, cpus=3) and not run(core, parent, count=3)
    first, second = run(core, parent), run(core, parent)
    waiter = wait(core, parent)
    assert first.hostnames == second.hostnames == ["a"] and not waiter.hold
    end(core, first)
    assert waiter.hold
