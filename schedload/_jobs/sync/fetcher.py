"""The engine's last step for a task with `--sync`: fetching its results, while other jobs go on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from schedload._client.loop import Loop
from schedload._jobs.attempt import Task
from schedload._jobs.job import warn
from schedload._jobs.sync.fetching import Fetch, Way, carry_out, fetches_of, unmatched_in_words
from schedload._model.endings import Ending
from schedload._model.errors import RefusedError

# Tasks that end during these many fetches go together in the next.
_AT_ONCE = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 300


class Fetcher:
    """Nobody sees a detached job's fetch fail, so that is tried until it works or is called off."""

    def __init__(self, loop: Loop, here: str, is_new: Callable[[Task, str], bool]) -> None:
        """`is_new` says whether a warning has yet to be given for any task of that one's plan."""
        self._loop, self._here, self._is_new = loop, here, is_new
        # With what is to be called when each has been fetched.
        self.tasks: dict[Task, Callable[[], object]] = {}
        self._due: list[Task] = []
        self._paused: set[Task] = set()
        self._pauses: dict[Task, float] = {}
        self._under_way = 0

    def add(self, task: Task, then: Callable[[], object]) -> None:
        self.tasks[task] = then
        self._due.append(task)
        self._loop.later(0, self._begin)

    def end_pause(self, task: Task) -> None:
        if task in self._paused:
            self._paused.remove(task)
            self.add(task, self.tasks[task])

    def close(self) -> None:
        for name in {task.job.id.partition(".")[0] for task in self.tasks}:
            warn(f"results of {name} are still on hosts; `rschedule fetch {name}` gets them")

    def _begin(self) -> None:
        if not self._due or self._under_way >= _AT_ONCE:
            return
        fetches, self._due = {task: _fetches_of(task) for task in self._due}, []
        self._under_way += 1
        work = partial(carry_out, [one for its in fetches.values() for one in its], self._here)
        self._loop.in_thread(work, partial(self._end, fetches))

    def _end(self, fetches: dict[Task, list[Fetch]], _: object, error: Exception | None) -> None:
        self._under_way -= 1
        for task, its in fetches.items():
            self._settle(task, its, str(error) if error else None)
        self._begin()

    def _settle(self, task: Task, fetches: list[Fetch], why: str | None) -> None:
        why = why or next((one.error for one in fetches if one.error), None)
        notes = [note for one in fetches for note in one.notes]
        if (unmatched := unmatched_in_words(fetches)) and self._is_new(task, unmatched):
            notes.append(unmatched)
        if why and task.job.is_detached and not task.is_called_off:
            self._pause(task, why)
            return task.fetched(notes)
        last = task.last
        has_ended = last and last.has_begun and isinstance(last.decisive.ending, Ending)
        if why or (has_ended and not any(one.is_found for one in fetches)):
            advice = f"; `rschedule fetch {task.job.id}` tries again" if why else ""
            why = f"its results were not fetched: {why or 'its copy has been removed'}{advice}"
            task.fetch_error = RefusedError(why)
            notes.append(why)
        task.fetched(notes)
        self._pauses.pop(task, None)
        self.tasks.pop(task)()

    def _pause(self, task: Task, why: str) -> None:
        pause = self._pauses.get(task, _FIRST_PAUSE_SECONDS)
        if task not in self._pauses:
            task.warn(f"{task.label}it has ended, and its results cannot be fetched yet: {why}")
        self._pauses[task] = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self._paused.add(task)
        self._loop.later(pause, partial(self.end_pause, task))


def _fetches_of(task: Task) -> list[Fetch]:
    context = task.job.context
    assert context.sync
    return fetches_of(Way(context.ssh, context.login, context.sync["top"]), task.ran)
