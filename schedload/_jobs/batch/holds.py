"""A batch's dealings with the chooser: getting holds, confirming starts, and releasing.

Starts and ends go in rounds, many to a call. Room is asked for in the queue, where each waiter has
a thread and a connection. But while like jobs end in quick succession and nobody else waits, the
round that ends a job picks for the next, which costs far less and gives the same result.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedJob
from schedload._client.rounds import End, Round, RoundAnswer
from schedload._jobs.batch.attempt import Attempt, OnStep, Post, Step
from schedload._jobs.batch.backlog import Backlog, Task
from schedload._jobs.job import HoldLapsed, StartError
from schedload._jobs.launch import result_of
from schedload._model.endings import UNSTARTED, Ending
from schedload._model.errors import Error
from schedload._model.keywords import MAX_IN_A_ROUND

if TYPE_CHECKING:
    from schedload._model.messages import CopyEnding, JobResult, Started

# The queue is skipped for this long after a job has ended.
_QUICK_SECONDS = 0.1
# Meanwhile, room that has appeared elsewhere is looked for this often.
_PROBE_SECONDS = 0.05


def _in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


def _end_of(attempt: Attempt) -> End:
    ending, problem = attempt.ending, attempt.problem
    endings: dict[int, CopyEnding] = {}
    result: JobResult | None = None
    if isinstance(ending, Ending):
        endings[0] = ending.record()
    elif not attempt.start_entry:
        endings[0] = {"reason": UNSTARTED}
    if ending and not (isinstance(ending, Ending) and ending.was_stopped):
        result = result_of(attempt.host, ending)
    elif isinstance(problem, StartError) and problem.is_hosts_fault:
        result = {"host": attempt.host, "outcome": "unstarted"}
    return End(attempt.hold, attempt.owned, endings, result)


class Holds:
    """Call `keep_up` after each event. Only the methods that say so run in other threads."""

    def __init__(
        self,
        api: ChooserApi,
        backlog: Backlog,
        new_attempt: Callable[[Task], Attempt],
        at_once: int,
        post: Post,
        on_step: OnStep,
    ) -> None:
        self._api, self._backlog, self._new_attempt = api, backlog, new_attempt
        self._at_once, self._post, self._on_step = at_once, post, on_step
        self.waiting: set[Attempt] = set()
        self.holding: set[Attempt] = set()
        # Requests go one at a time, so that the chooser sees them in order.
        self._asking: Attempt | None = None
        self._starts: list[Attempt] = []
        self._ends: list[Attempt] = []
        self._round: Round | None = None
        self._others_wait = True
        # How many more jobs a round picks for than it ends. It doubles while they all fit.
        self._extra = 0
        self._ended_at = self._probe_at = 0.0
        self.paused_until = 0.0
        self.is_stopping = False

    @property
    def is_busy(self) -> bool:
        has_more = not self.is_stopping and (self._backlog or self.waiting)
        return bool(self.holding or self._round or has_more)

    def confirm(self, attempt: Attempt) -> None:
        assert attempt.copy
        # Closing the logins is what ends a batch's jobs.
        attempt.owned = OwnedJob(attempt.job.start([attempt.copy]), lambda: None)
        self._send(attempt, self._starts, self._confirm_singly)

    def release(self, attempt: Attempt) -> None:
        if attempt.ending:
            self._ended_at = monotonic()
        self._send(attempt, self._ends, self._release_singly)

    def _send(
        self, attempt: Attempt, gathered: list[Attempt], singly: Callable[[Attempt], None]
    ) -> None:
        if "batch_round" in attempt.hold.confirmed_by.get("operations", ()):
            gathered.append(attempt)
        else:
            _in_a_thread(partial(singly, attempt))

    def stop(self) -> None:
        """Ask for nothing more. A waiter that this misses is granted, and then released."""
        self.is_stopping = True
        with suppress(Error):
            for attempt in self.waiting:
                self._api.release_key(attempt.key, retry=False)

    def keep_up(self) -> float:
        """Return the seconds within which this should be called again."""
        now, quick_until = monotonic(), self._ended_at + _QUICK_SECONDS
        may_ask = not self.is_stopping and now >= self.paused_until and bool(self._backlog)
        is_quick = may_ask and now < quick_until and self._backlog.is_uniform
        skips_queue = is_quick and not self._others_wait
        if (
            may_ask
            and not skips_queue
            and not (self._asking or (self._round and self._round.picks))
        ):
            self._join_the_queue()
        if not self._round:
            self._begin_round(now, skips_queue=skips_queue)
        return _PROBE_SECONDS if skips_queue else 1

    def _step(self, attempt: Attempt, step: Step) -> None:
        if attempt is self._asking:
            self._asking = None
        if step is not Step.QUEUED and attempt in self.waiting:
            self.waiting.remove(attempt)
            self._backlog.left_the_queue(attempt.task)
        if step is Step.GRANTED:
            self.holding.add(attempt)
            self.paused_until = 0
        elif step is Step.CLOSED:
            self.holding.discard(attempt)
        self._on_step(attempt, step)

    def _notify(self, attempt: Attempt, step: Step) -> None:
        self._post(partial(self._step, attempt, step))

    # One at a time

    def _join_the_queue(self) -> None:
        if len(self.waiting) + len(self.holding) < self._at_once and (task := self._backlog.take()):
            self._asking = self._new_attempt(task)
            self.waiting.add(self._asking)
            _in_a_thread(partial(self._wait_for_room, self._asking))

    def _wait_for_room(self, attempt: Attempt) -> None:
        """In a thread."""
        try:
            attempt.take(
                self._api.hold(attempt.request, lambda _: self._notify(attempt, Step.QUEUED))
            )
        except Exception as error:
            attempt.problem = error
        self._notify(attempt, Step.CLOSED if attempt.problem else Step.GRANTED)

    def _confirm_singly(self, attempt: Attempt) -> None:
        """In a thread."""
        assert attempt.owned
        try:
            _note_answer(attempt, self._api.start_job(attempt.hold, attempt.owned))
        except Exception as error:
            attempt.problem = error
        self._notify(attempt, Step.CONFIRMED)

    def _release_singly(self, attempt: Attempt) -> None:
        """In a thread."""
        hold, job, endings, result = _end_of(attempt)
        try:
            if job:
                self._api.end_job(hold, job, endings)
            self._api.release(hold, *(result["outcome"], result.get("elapsed")) if result else ())
        except Exception as error:
            attempt.problem = attempt.problem or error
        self._notify(attempt, Step.CLOSED)

    # Rounds

    def _begin_round(self, now: float, *, skips_queue: bool) -> None:
        starts, ends = self._starts[:MAX_IN_A_ROUND], self._ends[:MAX_IN_A_ROUND]
        if self._asking and len(self.waiting) <= len(ends):
            ends = []  # Our waiters join the queue first, to have their turn at this room.
        tasks: list[Task] = []
        if skips_queue and not self.waiting:
            extra = self._extra or int(now >= self._probe_at)
            count = len(ends) + min(extra, self._at_once - len(self.holding))
            taken = (self._backlog.take() for _ in range(min(count, MAX_IN_A_ROUND)))
            tasks = list(filter(None, taken))
        if not (starts or ends or tasks):
            return
        del self._starts[: len(starts)], self._ends[: len(ends)]
        picks = list(map(self._new_attempt, tasks))
        self._round = Round(
            [(attempt.hold, attempt.owned) for attempt in starts if attempt.owned],
            list(map(_end_of, ends)),
            [attempt.request for attempt in picks],
            unless_others_wait=skips_queue and len(self.waiting) < len(ends),
        )
        _in_a_thread(partial(self._ask, self._round, starts, ends, picks))

    def _ask(self, asked: Round, *attempts: list[Attempt]) -> None:
        """In a thread."""
        answer = None
        try:
            with suppress(Error):
                answer = self._api.batch_round(asked)
        finally:
            self._post(partial(self._end_round, asked, answer, *attempts))

    def _end_round(
        self,
        asked: Round,
        answer: RoundAnswer | None,
        starts: list[Attempt],
        ends: list[Attempt],
        picks: list[Attempt],
    ) -> None:
        self._round = None
        started, holds, self._others_wait = answer or ([None] * len(starts), [], True)
        for attempt, its_answer in zip(starts, started, strict=True):
            if its_answer:
                _note_answer(attempt, its_answer)
                self._step(attempt, Step.CONFIRMED)
            else:
                _in_a_thread(partial(self._confirm_singly, attempt))
        if not answer:
            for attempt in ends:
                _in_a_thread(partial(self._release_singly, attempt))
        elif asked.unless_others_wait and answer.others_wait:
            self._ends[:0] = ends
        else:
            for attempt in ends:
                self._step(attempt, Step.CLOSED)
        for attempt in picks:
            self._backlog.left_the_queue(attempt.task)
        for attempt, hold in zip(picks, holds, strict=False):
            attempt.take(hold)
            self._step(attempt, Step.GRANTED)
        for attempt in picks[len(holds) :]:
            self._backlog.add(attempt.task)
        if len(picks) > len(ends):
            self._extra = 2 * (len(picks) - len(ends)) if len(holds) == len(picks) else 0
            self._probe_at = monotonic() + _PROBE_SECONDS


def _note_answer(attempt: Attempt, started: Started) -> None:
    if started["state"] == "started":
        attempt.reporter = started["reporters"][0]
    else:
        attempt.problem = attempt.problem or HoldLapsed(f"the hold {attempt.key} has ended")
