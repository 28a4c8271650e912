"""A submitter's dealings with the chooser: getting holds, confirming starts, and releasing.

Room is asked for in the chooser's queue. Starts and ends go in rounds, many to a call. The round
that ends a job also picks for the next of the backlog, and if that lands on the same host, starts
it on the runner that has just come free. So a short job costs a part of one call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from schedload._client import starting
from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedJob
from schedload._client.requests import has_functions
from schedload._client.rounds import Granted, Round, RoundAnswer, batch_round
from schedload._jobs.attempt import Attempt, State, Task
from schedload._jobs.backlog import IN_ORDER, MOST_WAITING, Backlog
from schedload._jobs.job import HoldLapsed
from schedload._jobs.login import Logins, Runner
from schedload._jobs.loop import Call, Loop
from schedload._model.endings import Ending
from schedload._model.errors import JobCancelled
from schedload._model.keywords import MAX_IN_A_ROUND
from schedload._model.units import FOREVER

if TYPE_CHECKING:
    from schedload._model.messages import CopyStart, Waiting

# Like jobs stay out of the queue for this long after one has ended. A job that took less is short.
_QUICK_SECONDS = 0.1
# Meanwhile, room that has appeared elsewhere is looked for this often.
_PROBE_SECONDS = 0.05
# Until no job has been given a host for this long, only one of each kind waits in the queue.
_LULL_SECONDS = 0.5


class Holds:
    """Call `keep_up` after each turn of the loop. `attempts` has every one that is not over."""

    def __init__(
        self,
        api: ChooserApi,
        loop: Loop,
        logins: Logins,
        backlog: Backlog,
        attempts: dict[Task, Attempt],
        new_attempt: Callable[[Task], Attempt],
        new_job: Callable[[Attempt], OwnedJob],
        at_once: int,
    ) -> None:
        self._api, self._loop, self._logins, self._backlog = api, loop, logins, backlog
        self._attempts, self._new_attempt, self._new_job = attempts, new_attempt, new_job
        self._at_once = at_once
        self._waiters: dict[Attempt, Call] = {}
        # The backlog's requests go one at a time, so that the chooser sees them in order.
        self._asking: Attempt | None = None
        self._starts: list[Attempt] = []
        self._ends: list[Attempt] = []
        self._is_in_a_round = self._is_picking = False
        # How many more jobs a round picks for than it ends. It doubles while they all fit.
        self._extra = 0
        self._ended_at = self._placed_at = self._probe_at = self.paused_until = -FOREVER

    @property
    def is_full(self) -> bool:
        """Whether no other job of the backlog may join the queue now."""
        return len(self._waiters) >= MOST_WAITING or len(self._attempts) >= self._at_once

    def keep_up(self) -> float:
        """Return the time by which this should be called again."""
        now, backlog = monotonic(), self._backlog
        may_ask = bool(backlog) and now >= self.paused_until
        # A round cannot run a `match` or a `rating` that is a function.
        may_pick = may_ask and backlog.is_uniform and not has_functions(backlog.first(1)[0].request)
        is_quick = may_pick and now < self._ended_at + _QUICK_SECONDS
        if may_ask and not (is_quick or self._asking or self._is_picking or self.is_full):
            self._join_the_queue(now)
        if not self._is_in_a_round:
            self._begin_round(now, may_pick=may_pick, is_quick=is_quick)
        times = self.paused_until, self._placed_at + _LULL_SECONDS
        due = min((time for time in times if time > now), default=FOREVER)
        return now + _PROBE_SECONDS if is_quick else due

    # The queue

    def _join_the_queue(self, now: float) -> None:
        is_lull = now >= self._placed_at + _LULL_SECONDS and not any(
            attempt.state is State.PREPARING for attempt in self._attempts.values()
        )
        if task := self._backlog.take(IN_ORDER if is_lull else 1):
            self._asking = self._new_attempt(task)
            self.ask(self._asking)

    def ask(self, attempt: Attempt) -> None:
        def on_waiting(progress: Waiting) -> None:
            attempt.task.was_in_line = True
            self._asking = None if self._asking is attempt else self._asking
            attempt.task.waits(progress)

        work = self._api.hold(attempt.request(monotonic(), joins_the_queue=True), on_waiting)
        self._waiters[attempt] = Call(self._loop, work, partial(self._answered, attempt))

    def _answered(self, attempt: Attempt, hold: Any, error: Exception | None) -> None:
        del self._waiters[attempt]
        self._backlog.left_the_queue(attempt.task)
        attempt.task.waits(None)
        self._asking = None if self._asking is attempt else self._asking
        if error:
            attempt.fail(error)
        else:
            self._placed_at, self.paused_until = monotonic(), -FOREVER
            attempt.granted(hold)

    def withdraw(self, attempt: Attempt) -> None:
        """One that is being picked for in a round is left to get its answer."""
        if call := self._waiters.get(attempt):
            call.throw(JobCancelled(f"job {attempt.id} was called off"))

    # Starts and ends

    def confirm(self, attempt: Attempt) -> None:
        attempt.owned = attempt.owned or self._new_job(attempt)
        attempt.owned.start["copies"] = [copy.start for copy in attempt.copies if copy.start]
        self._starts.append(attempt) if _suits_a_round(attempt) else self._confirm_singly(attempt)

    def release(self, attempt: Attempt) -> None:
        if attempt.has_begun:
            self._ended_at = monotonic()
        self._ends.append(attempt) if _suits_a_round(attempt) else self._release_singly(attempt)

    def _confirm_singly(self, attempt: Attempt) -> None:
        def then(started: Any, error: Exception | None) -> None:
            attempt.fail(error) if error else attempt.confirmed(started)

        assert attempt.owned
        Call(self._loop, starting.start_job(self._api, attempt.hold, attempt.owned), then)

    def _release_singly(self, attempt: Attempt) -> None:
        given = attempt.task.given_hold
        work = starting.end_job(self._api, attempt.end(), given[1] if given else None)
        Call(self._loop, work, lambda *_: attempt.released())

    # Rounds

    def _begin_round(self, now: float, *, may_pick: bool, is_quick: bool) -> None:
        starts = self._starts[:MAX_IN_A_ROUND]
        # A request of ours that is on its way to the queue must have its turn at this room.
        ends = [] if self._asking else self._ends[:MAX_IN_A_ROUND]
        count = len(ends) - len(self._waiters)
        if is_quick and not self._waiters:
            extra = self._extra or int(now >= self._probe_at)
            count += min(extra, self._at_once - len(self._attempts))
        tasks = self._backlog.first(min(count, MAX_IN_A_ROUND)) if may_pick and count > 0 else []
        if not (starts or ends or tasks):
            return
        del self._starts[: len(starts)], self._ends[: len(ends)]
        picks = []
        for task in tasks:
            self._backlog.remove(task)
            picks.append(self._new_attempt(task))
        runners = self._runners_for(picks, ends)
        asked = Round(
            [(attempt.hold, attempt.owned) for attempt in starts if attempt.owned],
            [attempt.end() for attempt in ends],
            [(one.request(now, joins_the_queue=False), one.owned) for one in picks],
            {host: [_start_on(one, picks) for one in its] for host, its in runners.items()},
        )
        self._is_in_a_round, self._is_picking = True, bool(picks)
        then = partial(self._end_round, starts, ends, picks, runners)
        Call(self._loop, batch_round(self._api, asked), then)

    def _runners_for(self, picks: list[Attempt], ends: list[Attempt]) -> dict[str, list[Runner]]:
        """Idle runners on the hosts where short jobs have just succeeded, which picks then favour.

        Only the picks that could use the first one's runners are given a job to start.
        """
        runners: dict[str, list[Runner]] = {}
        for ended in filter(_was_short, ends if picks else ()):
            if runner := self._logins.lend(ended, picks[0].job.context):
                runners.setdefault(ended.copies[0].host, []).append(runner)
        for attempt in picks if runners else ():
            if _runner_kind(attempt) == _runner_kind(picks[0]):
                attempt.owned = self._new_job(attempt)
        return runners

    def _end_round(
        self,
        starts: list[Attempt],
        ends: list[Attempt],
        picks: list[Attempt],
        runners: dict[str, list[Runner]],
        answer: RoundAnswer | None,
        error: Exception | None,
    ) -> None:
        """After an `error`, the single calls will meet it too, and then it is dealt with."""
        self._is_in_a_round = self._is_picking = False
        started, granted = answer or ([None] * len(starts), [None] * len(picks))
        for attempt, its_answer in zip(starts, started, strict=True):
            attempt.confirmed(its_answer) if its_answer else self._confirm_singly(attempt)
        used = {(one.hold.hostnames[0], one.runner) for one in granted if one}
        for host, its in runners.items():
            for runner in (one for index, one in enumerate(its) if (host, index) not in used):
                # With no answer, the chooser may have a job on it that will never begin.
                runner.rest() if answer else runner.dismiss()
        for attempt, grant in zip(picks, granted, strict=True):
            self._take_grant(attempt, grant, runners, is_answered=bool(answer))
        self._logins.flush()
        for attempt in ends:
            attempt.released() if answer else self._release_singly(attempt)
        if error:
            self._ended_at = -FOREVER
        if len(picks) > len(ends):
            self._extra = 2 * (len(picks) - len(ends)) if all(granted) else 0
            self._probe_at = monotonic() + _PROBE_SECONDS

    def _take_grant(
        self,
        attempt: Attempt,
        grant: Granted | None,
        runners: dict[str, list[Runner]],
        *,
        is_answered: bool,
    ) -> None:
        if is_answered and (not grant or grant.runner is None):
            attempt.owned = None  # Its id is still unused.
        if not grant:
            attempt.fail(HoldLapsed("there was no room"))
            return
        self._placed_at = monotonic()
        if grant.runner is None:
            attempt.granted(grant.hold)
            return
        self._logins.assign(attempt, runners[grant.hold.hostnames[0]][grant.runner])
        if grant.started:
            attempt.started(grant.hold, grant.started)
        else:
            attempt.granted(grant.hold, HoldLapsed("its confirmation is too old"))


def _suits_a_round(attempt: Attempt) -> bool:
    return not attempt.task.given_hold and len(attempt.hold.slots) == 1


def _was_short(attempt: Attempt) -> bool:
    ending = attempt.copies[0].ending
    return isinstance(ending, Ending) and not ending.status and ending.elapsed < _QUICK_SECONDS


def _runner_kind(attempt: Attempt) -> tuple[object, ...]:
    job = attempt.job
    return job.context.ssh, job.context.login, job.timing.grace


def _start_on(runner: Runner, picks: list[Attempt]) -> CopyStart:
    assert runner.identity
    return {**runner.identity, "grace": picks[0].job.timing.grace}
