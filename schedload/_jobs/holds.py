"""A submitter's dealings with the chooser: getting holds, confirming starts, and releasing.

Room is asked for in the chooser's queue. Starts and ends go in rounds, many to a call, and the
round that ends a job also picks for the next. While jobs are very short, a few like ones are
confirmed together under one hold, and its runner takes them in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from time import monotonic
from typing import TYPE_CHECKING, Any

from schedload._client import starting
from schedload._client.api import ChooserApi
from schedload._client.loop import Call, Loop
from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._client.requests import has_functions
from schedload._client.rounds import batch_round
from schedload._jobs.attempt import Attempt, Task
from schedload._jobs.backlog import IN_ORDER, MOST_WAITING, Backlog, may_follow
from schedload._jobs.job import HoldLapsed
from schedload._jobs.login import Logins
from schedload._model.errors import JobCancelled
from schedload._model.keywords import MAX_IN_A_ROUND
from schedload._model.units import FOREVER

if TYPE_CHECKING:
    from schedload._model.messages import Started, Waiting

# Like jobs stay out of the queue for this long after one has ended.
_QUICK_SECONDS = 0.1
# Meanwhile, room that has appeared elsewhere is looked for this often.
_PROBE_SECONDS = 0.05
# Until no job has been given a host for this long, only one of each kind waits in the queue.
_LULL_SECONDS = 0.5
# So many jobs may follow one under its hold. Those that have not begun in this time go back.
_MOST_FOLLOWERS, _FOLLOWING_SECONDS = 15, 0.08
# A request with one of these has its own preference among hosts.
_CHOOSY = {"rating", "favor_host", "gpu_mem", "gpu_model"}


class Holds:
    """Call `keep_up` after each turn of the loop."""

    def __init__(
        self,
        api: ChooserApi,
        loop: Loop,
        logins: Logins,
        backlog: Backlog,
        new_attempt: Callable[[Task], Attempt],
        new_job: Callable[[Attempt], OwnedJob],
        at_once: int,
    ) -> None:
        self._api, self._loop, self._logins, self._backlog = api, loop, logins, backlog
        self._new_attempt, self._new_job, self._at_once = new_attempt, new_job, at_once
        self._waiters: dict[Attempt, Call] = {}
        # The backlog's requests go one at a time, so that the chooser sees them in order.
        self._asking: Attempt | None = None
        self._starts: list[Attempt] = []
        self._ends: list[Attempt] = []
        # By each hold that jobs share: until when they may begin, and those that have yet to.
        self._followers: dict[OwnedHold, tuple[float, list[tuple[Attempt, Started]]]] = {}
        # Followers that may yet go back to the backlog. No later job joins the queue before them.
        self._may_return: set[Attempt] = set()
        # Of the backlog's attempts: one for each hold that is asked for or held; those preparing.
        self._counted: set[Attempt] = set()
        self._preparing: set[Attempt] = set()
        self._last_seconds = FOREVER
        self._is_in_a_round = self._is_picking = False
        # How many more jobs a round picks for than it ends. It doubles while they all fit.
        self._extra = 0
        self._ended_at = self._placed_at = self._probe_at = self.paused_until = -FOREVER

    @property
    def is_full(self) -> bool:
        """Whether no other job of the backlog may join the queue now."""
        return self._backlog.waiting >= MOST_WAITING or len(self._counted) >= self._at_once

    def count(self, attempt: Attempt) -> None:
        """It may be running, under a hold of an earlier process."""
        self._counted.add(attempt)

    def forget(self, attempt: Attempt) -> None:
        """It is over."""
        self._counted.discard(attempt)
        self._may_return.discard(attempt)

    def keep_up(self) -> float:
        """Return the time by which this should be called again."""
        now, backlog = monotonic(), self._backlog
        for hold in [one for one, (until, _) in self._followers.items() if until <= now]:
            self._send_back(hold)
        may_ask = bool(backlog) and now >= self.paused_until
        # A round cannot run a `match` or a `rating` that is a function.
        first = backlog.first(1)[0] if may_ask and backlog.is_uniform else None
        may_pick = bool(first and first.suits_rounds and not has_functions(first.request))
        is_quick = may_pick and now < self._ended_at + _QUICK_SECONDS
        is_busy = self._asking or self._is_picking or self._may_return
        if may_ask and not (is_quick or is_busy or self.is_full):
            self._join_the_queue(now)
        if not self._is_in_a_round:
            self._begin_round(now, may_pick=may_pick, is_quick=is_quick)
        times = [self.paused_until, self._placed_at + _LULL_SECONDS]
        times += (until for until, _ in self._followers.values())
        due = min((time for time in times if time > now), default=FOREVER)
        return min(due, now + _PROBE_SECONDS) if is_quick else due

    # The queue

    def _join_the_queue(self, now: float) -> None:
        is_lull = now >= self._placed_at + _LULL_SECONDS and not self._preparing
        if task := self._backlog.take(IN_ORDER if is_lull else 1):
            self._asking = self._new_attempt(task)
            self._counted.add(self._asking)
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
            self._granted(attempt, hold)

    def _granted(self, attempt: Attempt, hold: OwnedHold) -> None:
        self._placed_at, self.paused_until = monotonic(), -FOREVER
        self._preparing.add(attempt)
        attempt.granted(hold)

    def withdraw(self, attempt: Attempt) -> None:
        """One that is being picked for in a round is left to get its answer."""
        if call := self._waiters.get(attempt):
            call.throw(JobCancelled(f"job {attempt.id} was called off"))

    # Starts and ends

    def confirm(self, attempt: Attempt) -> None:
        self._preparing.discard(attempt)
        attempt.owned = self._new_job(attempt)
        if _suits_a_round(attempt):
            self._starts.append(attempt)
        else:
            self._confirm_singly(attempt)

    def release(self, attempt: Attempt) -> None:
        self._preparing.discard(attempt)
        if attempt.has_begun:
            self._ended_at, self._last_seconds = monotonic(), attempt.seconds_to_succeed
        if not _suits_a_round(attempt):
            return self._release_singly(attempt)
        until, followers = self._followers.get(attempt.hold, (0, []))
        is_in_time = attempt.seconds_to_succeed < FOREVER and self._ended_at < until
        if followers and is_in_time and self._logins.pass_on(attempt, followers[0][0]):
            heir, started = followers.pop(0)
            attempt.keeps_hold, heir.keeps_hold = True, False
            self._counted ^= {attempt, heir}
            self._may_return.remove(heir)
            self._ends.append(attempt)
            return heir.confirmed(started)
        if not attempt.keeps_hold:
            self._send_back(attempt.hold)
        self._ends.append(attempt)

    def _send_back(self, hold: OwnedHold) -> None:
        for follower, _ in self._followers.pop(hold, (0, []))[1]:
            follower.fail(HoldLapsed("its turn did not come"))

    def _confirm_singly(self, attempt: Attempt) -> None:
        def then(started: Any, error: Exception | None) -> None:
            if error:
                attempt.fail(error)
            else:
                attempt.confirmed(started)

        assert attempt.owned
        Call(self._loop, starting.start_job(self._api, attempt.hold, attempt.owned), then)

    def _release_singly(self, attempt: Attempt) -> None:
        work = starting.end_job(self._api, attempt.end())
        Call(self._loop, work, lambda *_: attempt.released(is_heard=False))

    # Rounds

    def _take(self, tasks: list[Task]) -> list[Attempt]:
        for task in tasks:
            self._backlog.remove(task)
        return list(map(self._new_attempt, tasks))

    def _add_followers(self, leader: Attempt) -> None:
        """As many as are likely to begin in time, while that leaves the other slots their share."""
        share = len(self._backlog) // (2 * len(self._counted))
        count = min(_MOST_FOLLOWERS, share, int(_FOLLOWING_SECONDS / 2 / self._last_seconds))
        count = min(count, MAX_IN_A_ROUND - len(self._starts))
        if count > 0 and not leader.hold.is_exclusive:
            is_alike = partial(may_follow, leader.task)
            for follower in self._take(list(takewhile(is_alike, self._backlog.first(count)))):
                self._may_return.add(follower)
                follower.follow(leader)

    def _begin_round(self, now: float, *, may_pick: bool, is_quick: bool) -> None:
        skips_queue = is_quick and not self._backlog.waiting
        for leader in [one for one in self._starts if skips_queue and one in self._counted]:
            self._add_followers(leader)
        starts = self._starts[:MAX_IN_A_ROUND]
        # A request of ours that is on its way to the queue must have its turn at this room.
        ends = [] if self._asking else self._ends[:MAX_IN_A_ROUND]
        if any(one.keeps_hold and not one.has_begun for one in ends):
            # Followers that are sent back must be in the backlog again before the next pick.
            ends, may_pick = [one for one in ends if one.keeps_hold], False
        freed = [one for one in ends if one in self._counted and not one.is_unsure]
        count = len(freed) - self._backlog.waiting
        if skips_queue:
            count += min(
                self._extra or int(now >= self._probe_at), self._at_once - len(self._counted)
            )
        tasks = self._backlog.first(min(count, MAX_IN_A_ROUND)) if may_pick and count > 0 else []
        if not (starts or tasks) and all(map(self._can_wait, ends)):
            return
        del self._starts[: len(starts)]
        self._ends[:MAX_IN_A_ROUND] = [
            one for one in self._ends[:MAX_IN_A_ROUND] if one not in ends
        ]
        picks = self._take(tasks)
        self._counted.update(picks)
        requests = [one.request(now, joins_the_queue=False) for one in picks]
        for request, ended in zip(requests, freed, strict=False):
            if ended.seconds_to_succeed < _QUICK_SECONDS and not request.keys() & _CHOOSY:
                request["favor_host"] = ended.copies[0].host  # It has a login and a runner.
        jobs = [(attempt.hold, attempt.owned) for attempt in starts if attempt.owned]
        work = batch_round(self._api, jobs, [attempt.end() for attempt in ends], requests)
        self._is_in_a_round, self._is_picking = True, bool(picks)
        Call(
            self._loop, work, partial(self._end_round, starts, ends, picks, len(picks) - len(freed))
        )

    def _can_wait(self, ended: Attempt) -> bool:
        """The end of a job that another has followed goes with the next round that is needed."""
        return ended.has_begun and ended.hold in self._followers

    def _end_round(
        self,
        starts: list[Attempt],
        ends: list[Attempt],
        picks: list[Attempt],
        extra: int,
        answer: tuple[list[Started | None], list[OwnedHold | None]] | None,
        error: Exception | None,
    ) -> None:
        """After an `error`, the single calls will meet it too, and then it is dealt with."""
        self._is_in_a_round = self._is_picking = False
        now = monotonic()
        started, holds = answer or ([None] * len(starts), [None] * len(picks))
        if error:
            self._ended_at = -FOREVER
            self._logins.spend_runners()
        # Followers go first, so that their leader finds them however soon it fails.
        for attempt, its in sorted(
            zip(starts, started, strict=True), key=lambda pair: not pair[0].keeps_hold
        ):
            if not attempt.keeps_hold:
                if its:
                    attempt.confirmed(its)
                else:
                    self._confirm_singly(attempt)
            elif its and its["state"] == "started":
                line = self._followers.setdefault(attempt.hold, (now + _FOLLOWING_SECONDS, []))
                line[1].append((attempt, its))
            else:
                attempt.fail(HoldLapsed("it was not confirmed"))
        for attempt, hold in zip(picks, holds, strict=True):
            if hold:
                self._granted(attempt, hold)
            else:
                attempt.fail(HoldLapsed("there was no room"))
        self._logins.flush()
        for attempt in ends:
            if answer:
                attempt.released(is_heard=True)
            else:
                self._release_singly(attempt)
        if extra > 0:
            self._extra, self._probe_at = 2 * extra if all(holds) else 0, now + _PROBE_SECONDS


def _suits_a_round(attempt: Attempt) -> bool:
    return not attempt.task.given_hold and len(attempt.hold.slots) == 1
