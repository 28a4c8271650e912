"""What follows a try that is over. It does no I/O and reads no clock."""

from __future__ import annotations

import errno
from enum import Enum, auto

from schedload._jobs.attempt import Attempt
from schedload._jobs.job import USE_SYNC, ConnectionLostError, HoldLapsed, RunnerLeft, StartError
from schedload._model.errors import AuthError, NoMatchError, RefusedError, UnavailableError
from schedload._model.units import FOREVER

# If a job fails to start this often, the cause is probably not the hosts.
MAX_FAILED_STARTS = 10
_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM


class Verdict(Enum):
    DONE = auto()
    AGAIN = auto()
    AFTER_A_PAUSE = auto()
    # Only this task waits, and for longer.
    LATER = auto()


def verdict_on(attempt: Attempt, now: float, timeout: float, *, has_company: bool) -> Verdict:
    """What follows, once it is over. `timeout` is the client's, for a chooser that is away.

    `has_company` says whether other jobs of the submitter wait or run.
    """
    task, problem = attempt.task, attempt.problem
    if task.is_called_off or (attempt.has_begun and not attempt.is_to_be_retried):
        return Verdict.DONE
    if attempt.has_begun:
        _note_if_it_may_run(attempt)
        task.asked_at = task.deadline = None
        return Verdict.AGAIN
    if isinstance(problem, RunnerLeft):
        return Verdict.AGAIN
    if task.given_hold:
        if (
            isinstance(problem, StartError)
            and problem.cause == "no_directory"
            and not task.job.beside
        ):
            problem.args = (f"{problem}. {USE_SYNC}",)
        return Verdict.DONE
    cause = getattr(problem, "cause", "")
    if isinstance(problem, HoldLapsed) or cause == "stalled":
        return Verdict.AGAIN
    if cause == "id_used" and attempt.job.is_detached:  # Its start was lost in a power cut.
        task.starts += 1
        return Verdict.AGAIN
    if isinstance(problem, StartError):
        return _try_elsewhere(attempt, now)
    if isinstance(problem, NoMatchError):
        return _use_up_hosts(attempt, now)
    if isinstance(problem, UnavailableError):
        is_patient = "wait" in task.request or task.was_in_line or attempt.job.is_detached
        until = task.deadline if is_patient else (task.asked_at or now) + timeout
        return Verdict.AFTER_A_PAUSE if until is None or now < until else Verdict.DONE
    # A bounded queue has room again once one of our own has left it, and a store may be mended.
    is_refused = isinstance(problem, RefusedError) and cause in ("limit", "no_store")
    if task.is_patient and (is_refused or isinstance(problem, AuthError)):
        return Verdict.AFTER_A_PAUSE if now < (task.deadline or FOREVER) else Verdict.DONE
    if task.is_patient and isinstance(problem, OSError) and problem.errno in _SHORTAGES:
        return Verdict.LATER
    is_in_time = task.number is not None and now < (task.deadline or FOREVER)
    return Verdict.AFTER_A_PAUSE if is_refused and has_company and is_in_time else Verdict.DONE


def _note_if_it_may_run(attempt: Attempt) -> None:
    copy = attempt.decisive
    if isinstance(copy.ending, ConnectionLostError) and not copy.ending.has_gone:
        place = {"id": attempt.id, "host": copy.host, "address": copy.address}
        attempt.task.earlier = place | dict(copy.start or {})


def _try_elsewhere(attempt: Attempt, now: float) -> Verdict:
    task = attempt.task
    task.failed_starts += 1
    for copy in attempt.copies:
        if isinstance(copy.problem, StartError):
            task.unstarted_on[copy.host] = copy.problem
    if task.failed_starts < MAX_FAILED_STARTS:
        return Verdict.AGAIN
    why = f"gave up after {task.failed_starts} tries; the job has not started"
    return _give_up(attempt, RefusedError(why, cause="unstarted"), now)


def _use_up_hosts(attempt: Attempt, now: float) -> Verdict:
    """No host is left that it has not tried."""
    task = attempt.task
    if task.failed_on:
        del task.failed_on[0]
        return Verdict.AGAIN
    if not task.unstarted_on:
        return Verdict.DONE
    why = f"the job could not start on {', '.join(task.unstarted_on)}, and no other will do"
    return _give_up(attempt, NoMatchError(why, cause="unstarted"), now)


def _give_up(attempt: Attempt, error: Exception, now: float) -> Verdict:
    task = attempt.task
    may_mend = any(one.cause == "login_failed" for one in task.unstarted_on.values())
    if task.is_patient and may_mend and now < (task.deadline or FOREVER):
        task.unstarted_on, task.failed_starts = {}, 0
        return Verdict.LATER
    if all(one.cause == "no_directory" for one in task.unstarted_on.values()):
        error.args = (f"{error.args[0]}. {USE_SYNC}",)
    error.__cause__ = next(reversed(task.unstarted_on.values()))
    attempt.own_problem = error
    return Verdict.DONE
