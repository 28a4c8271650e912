"""A batch's dealings with the chooser: getting holds, confirming starts, and releasing.

Starts and ends go in rounds, many to a call. Room is asked for in the queue, where each waiter has
a thread and a connection. But while like jobs end in quick succession and nobody else waits, the
round that ends a job picks for the next. If the next job's process was made ahead, on the host
that it is then given, that round confirms its start too.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.owned_hold import OwnedHold
from schedload._client.requests import has_functions
from schedload._client.rounds import Pick, Round, RoundAnswer, batch_round
from schedload._jobs.batch.attempt import Attempt, OnStep, Post, Step
from schedload._jobs.batch.backlog import MOST_WAITING, Backlog, Task
from schedload._model.endings import Ending
from schedload._model.errors import Error
from schedload._model.keywords import MAX_IN_A_ROUND

if TYPE_CHECKING:
    from schedload._model.messages import Started


# The queue is skipped for this long after a job has ended. A job that took less is short.
_QUICK_SECONDS = 0.1
# Meanwhile, room that has appeared elsewhere is looked for this often.
_PROBE_SECONDS = 0.05
# A round waits this long, to put more job ends in one call.
_GATHERING_SECONDS = 0.008
# With more jobs at once than this, a batch is kept busy without preparing any ahead.
_MOST_AHEAD = 32


class _InRound(NamedTuple):
    starts: list[Attempt]
    ends: list[Attempt]
    picks: list[Attempt]
    asked: Round


class Holds:
    """Call `keep_up` after each event. Calls to the chooser are made in other threads."""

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
        # For the first tasks of the backlog, where they stay.
        self._ahead: dict[Task, Attempt] = {}
        self._round: _InRound | None = None
        # To the thread that makes the calls, while there is one.
        self._rounds: SimpleQueue[_InRound | None] | None = None
        self._others_wait = True
        # How many more jobs a round picks for than it ends. It doubles while they all fit.
        self._extra = 0
        self._ended_at = self._probe_at = self._gather_until = 0.0
        self.paused_until = 0.0
        self.is_stopping = False

    @property
    def is_busy(self) -> bool:
        has_more = not self.is_stopping and (self._backlog or self.waiting)
        return bool(self.holding or self._round or has_more)

    @property
    def is_full(self) -> bool:
        """Whether no other job may join the queue now."""
        waiting = len(self.waiting)
        return waiting >= MOST_WAITING or waiting + len(self.holding) >= self._at_once

    def confirm(self, attempt: Attempt) -> None:
        attempt.owned = attempt.to_own()
        self._gather(attempt, self._starts)

    def release(self, attempt: Attempt) -> None:
        if attempt.ending:
            self._ended_at = monotonic()
        self._gather(attempt, self._ends)

    def _gather(self, attempt: Attempt, gathered: list[Attempt]) -> None:
        if not self._starts and not self._ends:
            self._gather_until = monotonic() + _GATHERING_SECONDS
        gathered.append(attempt)

    def stop(self) -> None:
        """Ask for nothing more. A waiter that this misses is granted, and then released."""
        self.is_stopping = True
        self._end_waits(self.waiting)

    def _end_waits(self, attempts: Iterable[Attempt]) -> None:
        with suppress(Error):
            for attempt in attempts:
                block(self._api.release_key(attempt.key, retry=False))

    def end_wait(self, attempt: Attempt) -> None:
        """If the chooser has yet to hear of it, it leaves at its next `waiting` frame."""
        if not attempt.is_called_off:
            attempt.is_called_off = True
            threading.Thread(target=self._end_waits, args=([attempt],), daemon=True).start()

    def take_back(self, task: Task) -> None:
        """Remove it from the backlog."""
        self._backlog.remove(task)
        if attempt := self._ahead.pop(task, None):
            self._on_step(attempt, Step.DROPPED)

    def close(self) -> None:
        """End the thread for rounds. The next round starts another."""
        rounds, self._rounds = self._rounds, None
        if rounds:
            rounds.put(None)

    def keep_up(self) -> float:
        """Return the seconds within which this should be called again."""
        now = monotonic()
        may_ask = not self.is_stopping and now >= self.paused_until and bool(self._backlog)
        is_quick = may_ask and now < self._ended_at + _QUICK_SECONDS and self._backlog.is_uniform
        skips_queue = is_quick and not self._others_wait and not self._has_functions()
        if not skips_queue:
            while self._ahead:
                self._on_step(self._ahead.popitem()[1], Step.DROPPED)
            if may_ask and not self._asking and not (self._round and self._round.picks):
                self._join_the_queue()
        gathered = len(self._starts) + len(self._ends)
        is_full = gathered >= min(len(self.holding), MAX_IN_A_ROUND)
        if skips_queue and gathered and not is_full and now < self._gather_until:
            return self._gather_until - now
        if not self._round:
            self._begin_round(now, skips_queue=skips_queue)
        return _PROBE_SECONDS if skips_queue else 1

    def _has_functions(self) -> bool:
        """A round cannot run a `match` or a `rating` that is a function."""
        return any(has_functions(task.request) for task in self._backlog.first(1))

    def _step(self, attempt: Attempt, step: Step) -> None:
        if attempt is self._asking:
            self._asking = None
        if step is not Step.QUEUED and attempt in self.waiting:
            self.waiting.remove(attempt)
            self._backlog.left_the_queue(attempt.task)
        if step is Step.CLOSED:
            self.holding.discard(attempt)
        elif step is not Step.QUEUED:
            self.holding.add(attempt)
            self.paused_until = 0
        self._on_step(attempt, step)

    # One at a time

    def _singly(self, attempt: Attempt, call: Callable[[], None], done: Step, failed: Step) -> None:
        def run() -> None:
            step = done
            try:
                call()
            except Exception as error:
                attempt.problem, step = attempt.problem or error, failed
            self._post(partial(self._step, attempt, step))

        threading.Thread(target=run, daemon=True).start()

    def _join_the_queue(self) -> None:
        if not self.is_full and (task := self._backlog.take()):
            attempt = self._asking = self._new_attempt(task)
            self.waiting.add(attempt)
            queued = partial(self._post, partial(self._step, attempt, Step.QUEUED))
            self._singly(
                attempt, partial(attempt.wait, self._api, queued), Step.GRANTED, Step.CLOSED
            )

    def _confirm_singly(self, attempt: Attempt) -> None:
        self._singly(attempt, partial(attempt.confirm, self._api), Step.CONFIRMED, Step.CONFIRMED)

    def _release_singly(self, attempt: Attempt) -> None:
        self._singly(attempt, partial(attempt.release, self._api), Step.CLOSED, Step.CLOSED)

    # Rounds

    def _begin_round(self, now: float, *, skips_queue: bool) -> None:
        starts, ends = self._starts[:MAX_IN_A_ROUND], self._ends[:MAX_IN_A_ROUND]
        if self._asking and len(self.waiting) <= len(ends):
            ends = []  # Our waiters join the queue first, to have their turn at this room.
        picks = []
        if skips_queue and not self.waiting:
            extra = self._extra or int(now >= self._probe_at)
            count = len(ends) + min(extra, self._at_once - len(self.holding))
            picks = list(map(self._take, self._backlog.first(min(count, MAX_IN_A_ROUND))))
        if not (starts or ends or picks):
            return
        del self._starts[: len(starts)], self._ends[: len(ends)]
        short = [one for one in ends if _was_short(one)]
        asked = Round(
            [(attempt.hold, attempt.owned) for attempt in starts if attempt.owned],
            [attempt.end() for attempt in ends],
            [_pick(attempt, {one.host for one in short}) for attempt in picks],
            unless_others_wait=skips_queue and len(self.waiting) < len(ends),
        )
        self._round = _InRound(starts, ends, picks, asked)
        if not self._rounds:
            self._rounds = SimpleQueue()
            threading.Thread(target=self._make_calls, args=(self._rounds,), daemon=True).start()
        self._rounds.put(self._round)
        if picks and len(self.holding) <= _MOST_AHEAD:
            self._prepare_ahead(short)

    def _take(self, task: Task) -> Attempt:
        self._backlog.remove(task)
        return self._ahead.pop(task, None) or self._new_attempt(task)

    def _prepare_ahead(self, ended: list[Attempt]) -> None:
        """Expect each of these slots to come free again as soon."""
        tasks = (one for one in self._backlog.first(len(self.holding)) if one not in self._ahead)
        for earlier, task in zip(ended, tasks, strict=False):
            # Its process is told of its slot now, so the slot must be sure to look the same.
            is_alike = earlier.task.needs == task.needs
            if is_alike and not earlier.hold.slots[0].keys() & {"gpus", "cpu_set"}:
                attempt = self._ahead[task] = self._new_attempt(task)
                attempt.take(copy(earlier.hold))
                attempt.hold.key = attempt.key
                self._on_step(attempt, Step.AHEAD)

    def _make_calls(self, rounds: SimpleQueue[_InRound | None]) -> None:
        """In a thread."""
        while in_round := rounds.get():
            answer = None
            try:
                answer = block(batch_round(self._api, in_round.asked))
            except Exception:  # The single calls will meet it too, and then it is dealt with.
                pass
            self._post(partial(self._end_round, in_round, answer))

    def _end_round(self, in_round: _InRound, answer: RoundAnswer | None) -> None:
        starts, ends, picks, asked = in_round
        self._round = None
        started, granted, self._others_wait = answer or ([None] * len(starts), [], True)
        for attempt, its_answer in zip(starts, started, strict=True):
            if its_answer:
                attempt.note_confirmation(its_answer)
                self._step(attempt, Step.CONFIRMED)
            else:
                self._confirm_singly(attempt)
        if not answer:
            for attempt in ends:
                self._release_singly(attempt)
        elif asked.unless_others_wait and answer.others_wait:
            self._ends[:0] = ends
        else:
            for attempt in ends:
                self._step(attempt, Step.CLOSED)
        for attempt, (hold, its_answer) in zip(picks, granted, strict=False):
            self._granted(attempt, hold, its_answer)
        for attempt, pick in list(zip(picks, asked.picks, strict=True))[len(granted) :]:
            attempt.task.starts += bool(pick.job and not answer)  # Its id may have been used.
            self._backlog.add(attempt.task)
            if attempt.host:
                self._ahead[attempt.task] = attempt
        if len(picks) > len(ends):
            self._extra = 2 * (len(picks) - len(ends)) if len(granted) == len(picks) else 0
            self._probe_at = monotonic() + _PROBE_SECONDS

    def _granted(self, attempt: Attempt, hold: OwnedHold, started: Started | None) -> None:
        if (
            not hold.jobs
            and attempt.host
            and (attempt.problem or attempt.host != hold.hostnames[0])
        ):
            self._on_step(attempt, Step.DROPPED)
            attempt = self._new_attempt(attempt.task)
        attempt.take(hold)
        if not hold.jobs:
            self._step(attempt, Step.GRANTED)
            return
        (attempt.owned,) = hold.jobs
        self.holding.add(attempt)
        if started:
            attempt.note_confirmation(started)
            self._step(attempt, Step.CONFIRMED)
        else:
            self._confirm_singly(attempt)


def _was_short(attempt: Attempt) -> bool:
    ending = attempt.ending
    return isinstance(ending, Ending) and not ending.status and ending.elapsed < _QUICK_SECONDS


def _pick(attempt: Attempt, freed: set[str]) -> Pick:
    request = attempt.request
    if attempt.host in freed and not request.keys() & {"rating", "gpu_mem", "gpu_model"}:
        request.setdefault("favor_host", attempt.host)
    is_ready = attempt.copy and not attempt.problem
    return Pick(request, attempt.host, attempt.to_own() if is_ready else None)
