"""Finding, before a batch starts, the first line that could never run, in few requests.

A job that needs no more of anything than a possible job is possible too. So the chooser is asked
only about the largest jobs, and if one of those fails, bisection finds the first line that does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import le

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._jobs.attempt import Task
from schedload._jobs.backlog import Needs, needs_of
from schedload._model.errors import ChooserTooOld, Error, NoMatchError, UsageError, recast
from schedload._model.units import FOREVER


def _problem_of(api: ChooserApi, task: Task) -> Error | None:
    try:
        own = {"wait": None, "time_limit": task.job.timing.time_limit}
        explanation = block(api.consider("explain", task.request | own, brief=True))["explanation"]
    except ChooserTooOld:  # No line is at fault.
        raise
    except UsageError as error:
        return error
    return NoMatchError(explanation["text"]) if explanation["outcome"] == "impossible" else None


def check_possible(api: ChooserApi, tasks: Sequence[Task], filename: str = "") -> None:
    """Raise NoMatchError or UsageError for the first task that the chooser would never grant."""
    if found := first_problem(tasks, partial(_problem_of, api)):
        task, error = found
        where = f"{filename}, line {task.number}: " if filename else ""
        raise recast(error, type(error), f"{where}{error}")


def _with_time(task: Task) -> Needs:
    (kind, amounts), limit = needs_of(task.request), task.job.timing.time_limit
    return Needs(kind, (*amounts, 0 if limit is None else limit or FOREVER))


def first_problem(
    tasks: Sequence[Task], problem_of: Callable[[Task], Error | None]
) -> tuple[Task, Error] | None:
    problems: dict[Needs, Error] = {}
    possible: dict[object, list[tuple[float, ...]]] = defaultdict(list)

    all_needs = {task: _with_time(task) for task in tasks}

    def is_possible(task: Task) -> bool:
        needs = all_needs[task]
        if any(all(map(le, needs.amounts, larger)) for larger in possible[needs.kind]):
            return True
        if problem := problems.get(needs) or problem_of(task):
            problems[needs] = problem
            return False
        possible[needs.kind].append(needs.amounts)
        return True

    def are_possible(some: Sequence[Task]) -> bool:
        return all(
            map(is_possible, sorted(some, key=lambda one: all_needs[one].amounts, reverse=True))
        )

    if are_possible(tasks):
        return None
    while len(tasks) > 1:
        middle = len(tasks) // 2
        tasks = tasks[middle:] if are_possible(tasks[:middle]) else tasks[:middle]
    return None if is_possible(tasks[0]) else (tasks[0], problems[all_needs[tasks[0]]])
