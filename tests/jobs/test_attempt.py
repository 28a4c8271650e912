"""An attempt's states and decisions, against a fake login and a fake chooser."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from schedload._jobs.attempt import Attempt, Task
from schedload._jobs.job import ConnectionLostError, RunnerLeft, StartError
from schedload._jobs.states import State
from schedload._jobs.verdicts import MAX_FAILED_STARTS, Verdict, verdict_on
from schedload._model.endings import Ending
from schedload._model.errors import NoMatchError, RefusedError, UnavailableError
from tests.jobs.tasks import JOB, numbered

TIMEOUT = 10
UNREACHED = StartError("no route", is_hosts_fault=True)
REFUSED_KEY = StartError("denied", is_hosts_fault=False)
LOST = ConnectionLostError("lost", is_hosts_fault=True, has_gone=False)
KILLED = ConnectionLostError("killed", is_hosts_fault=False, has_gone=True)


class Fake:
    """Answers each action at once. `fates` has what becomes of the copy on each host."""

    def __init__(self, fates, confirmation="started"):
        self.fates, self.confirmation, self.calls = fates, confirmation, []

    def prepare(self, attempt):
        self.calls.append("prepare")
        for copy in attempt.copies:
            if isinstance(fate := self.fates[copy.host], StartError | RunnerLeft):
                copy.problem = fate
            else:
                copy.start = {"pid": 7}
            attempt.copy_changed()

    def confirm(self, attempt):
        self.calls.append("confirm")
        attempt.owned = object()
        attempt.confirmed({"state": self.confirmation})

    def go(self, attempt):
        self.calls.append("go")
        for copy in attempt.copies:
            fate = self.fates[copy.host]
            copy.ending = Ending(fate.encode()) if isinstance(fate, str) else fate
            attempt.copy_changed()

    def release(self, attempt):
        self.calls.append("release")
        self.end = attempt.end()
        attempt.released(is_heard=True)

    def conclude(self, attempt):
        self.calls.append("conclude")


def try_on(task, now=0, confirmation="started", **fates):
    attempt = Attempt(task, fake := Fake(fates, confirmation))
    fake.request = attempt.request(now, joins_the_queue=True)
    attempt.granted(SimpleNamespace(key="k", slots=[{"host": host} for host in fates]))
    fake.attempt, fake.verdict = attempt, verdict_on(attempt, now, TIMEOUT, has_company=False)
    fake.outcomes = {result["host"]: result["outcome"] for result in fake.end.results}
    return fake


def refuse(task, error, now=0, has_company=False):
    attempt = Attempt(task, Fake({}))
    attempt.request(now, joins_the_queue=True)
    attempt.fail(error)
    return verdict_on(attempt, now, TIMEOUT, has_company=has_company), attempt.problem


def retrying(retries=1):
    task = numbered(1, {})
    task.retries = retries
    return task


@pytest.mark.parametrize(
    ("fate", "outcome", "verdict", "next_id"),
    [
        ("0 1 itself", "ok", Verdict.DONE, "id.2"),
        ("3 1 itself", "failed", Verdict.AGAIN, "id.2"),
        ("0 1 timeout", "timeout", Verdict.AGAIN, "id.2"),
        ("0 1 cancelled", None, Verdict.DONE, "id.2"),
        ("0 1 stopped", None, Verdict.AGAIN, "id.2"),
        (LOST, "failed", Verdict.AGAIN, "id.2"),
        (KILLED, None, Verdict.AGAIN, "id.2"),
        (UNREACHED, "unstarted", Verdict.AGAIN, "id"),
        (REFUSED_KEY, None, Verdict.AGAIN, "id"),
        (RunnerLeft("idle too long"), None, Verdict.AGAIN, "id"),
    ],
)
def test_blame_and_what_follows(fate, outcome, verdict, next_id):
    fake = try_on(task := retrying(), a=fate)
    assert (fake.outcomes.get("a"), fake.verdict, task.next_id) == (outcome, verdict, next_id)
    assert bool(task.earlier) == (fate is LOST)


def test_no_copy_has_its_go_unless_all_are_ready_and_confirmed():
    fake = try_on(task := Task(JOB, {}), a="0 1 itself", b=UNREACHED, c=REFUSED_KEY)
    assert (fake.calls, task.avoid) == (["prepare", "release", "conclude"], ["b", "c"])
    fake = try_on(task, confirmation="lapsed", a="0 1 itself")
    assert "go" not in fake.calls and fake.verdict is Verdict.AGAIN
    assert fake.end.endings == {0: {"reason": "unstarted"}}


def test_a_failed_start_keeps_its_place_and_deadline_and_a_retry_does_not():
    task = numbered(1, {"wait": 8})
    task.retries = 1
    assert "waited" not in try_on(task, now=100, a=UNREACHED).request
    request = try_on(task, now=103, b="1 1 itself").request
    assert (request["waited"], request["wait"]) == (3, 5)
    request = try_on(task, now=200, c="0 1 itself").request
    assert ("waited" in request, request["wait"], request["avoid"]) == (False, 8, ["b", "a"])


def test_a_link_that_our_own_signal_cut_blames_nobody():
    task = retrying()
    task.is_called_off = True
    fake = try_on(task, a=LOST)
    assert (fake.outcomes, fake.verdict) == ({}, Verdict.DONE)


def test_with_no_host_left_one_that_failed_is_used_again_but_not_one_that_could_not_start():
    try_on(task := retrying(), a="1 1 itself")
    try_on(task, b=UNREACHED)
    assert (refuse(task, NoMatchError("none"))[0], task.avoid) == (Verdict.AGAIN, ["b"])
    verdict, problem = refuse(task, NoMatchError("none"))
    assert (verdict, problem.cause, problem.__cause__) == (Verdict.DONE, "unstarted", UNREACHED)


@pytest.mark.parametrize(("request_", "patience"), [({}, TIMEOUT), ({"wait": 60}, 60)])
def test_a_chooser_that_is_away_is_waited_for(request_, patience):
    task, error = Task(JOB, request_), UnavailableError("away")
    verdicts = [refuse(task, error, now)[0] for now in (100, 99 + patience, 100 + patience)]
    assert verdicts == [Verdict.AFTER_A_PAUSE, Verdict.AFTER_A_PAUSE, Verdict.DONE]


def test_a_full_queue_is_waited_for_only_while_our_own_jobs_are_in_it():
    full = RefusedError("full", cause="limit")
    assert refuse(retrying(), RefusedError("not your account"), has_company=True)[0] is Verdict.DONE
    assert refuse(retrying(), full, has_company=True)[0] is Verdict.AFTER_A_PAUSE
    assert refuse(retrying(), full)[0] is Verdict.DONE


def test_an_event_that_the_table_lacks_raises():
    attempt = try_on(retrying(), a="0 1 itself").attempt
    assert attempt.state is State.OVER
    with pytest.raises(KeyError):
        attempt.confirmed({"state": "started"})


FATES = ["0 1 itself", "1 1 itself", "0 1 cancelled", "0 1 stopped", LOST, UNREACHED, REFUSED_KEY]


@given(st.lists(st.sampled_from(FATES), min_size=15, max_size=15), st.integers(0, 3))
def test_a_task_ends_when_a_count_of_its_tries_says_so(fates, retries):
    task, ids, runs, unstarted = retrying(retries), [], 0, 0
    for number, fate in enumerate(fates):
        fake = try_on(task, **{f"h{number}": fate})
        has_run = not isinstance(fate, StartError)
        runs, unstarted = runs + has_run, unstarted + (not has_run)
        ids += [fake.attempt.id] if has_run else []
        is_final = fate in ("0 1 itself", "0 1 cancelled") or runs > retries
        assert (fake.verdict is Verdict.DONE) == (is_final or unstarted == MAX_FAILED_STARTS)
        assert fake.calls.count("release") == 1 and len(set(ids)) == len(ids)
        if fake.verdict is Verdict.DONE:
            return
    raise AssertionError("it was never done")
