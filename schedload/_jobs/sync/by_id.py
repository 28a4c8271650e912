"""`rschedule fetch`: the results of a job or a batch, from the hosts that the history names."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.history import read_history
from schedload._jobs import following
from schedload._jobs.attempt import Place
from schedload._jobs.environment import local_login
from schedload._jobs.job import current_directory
from schedload._jobs.sync.fetching import (
    NAMED,
    Fetch,
    Way,
    carry_out,
    fetches_of,
    unmatched_in_words,
)
from schedload._jobs.sync.snapshot import read_patterns
from schedload._jobs.wrapper.store import KEPT_DAYS
from schedload._model.errors import AuthError, RefusedError
from schedload._model.job_ids import first_try, try_number
from schedload._model.text import some_of

if TYPE_CHECKING:
    from schedload._model.messages import JobState


def _jobs_of(api: ChooserApi, name: str) -> list[list[Place]]:
    """For each job that has ended, the copies of all its tries."""

    @cache
    def address_of(host: str) -> Any:
        found = block(api.find_host(host, with_down=True))
        return found.get("address") if found else None

    live = block(api.ask("ps", family=name))["rows"]
    rows = [row for key in ("family", "batch") for row in block(read_history(api, {key: name}))]
    if rows and rows[0]["user"] != block(api.welcome())["user"]:
        raise AuthError(f"{name} is {rows[0]['user']}'s; only they can fetch its results")
    running = {first_try(row["id"], row["batch"]) for row in live if row["state"] == "running"}
    jobs: dict[str, dict[Place, None]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: try_number(row["id"], row["batch"])):
        if (
            row["started"] is not None
            and (first := first_try(row["id"], row["batch"])) not in running
        ):
            for rank, host in enumerate(row["hostnames"]):
                jobs[first][Place(row["id"], rank, host, address_of(host))] = None
    return [list(jobs[first]) for first in sorted(jobs, key=lambda first: (len(first), first))]


def _problems(name: str, state: JobState, fetches: list[Fetch]) -> Iterator[str]:
    failed = defaultdict(list)
    for fetch in fetches:
        if fetch.error or not fetch.is_found:
            failed[fetch.error].append(fetch.id)
    gone = f"it had no --sync, or its copy was removed after {KEPT_DAYS} days"
    for why, ids in failed.items():
        yield f"cannot fetch {some_of(ids, NAMED)}: {why or gone}"
    if state["state"] != "ended":
        yield f"{name} has not ended; `rschedule wait {name}`, and then fetch it again"
    elif not fetches:
        yield f"{name} never started, so it has no results"


def fetch(api: ChooserApi, name: str, patterns: Sequence[str], ssh: Sequence[str]) -> list[str]:
    """Return the files' paths, from the current directory. This blocks.

    It raises RefusedError if any is missing, once it has fetched the others.
    """
    top, login = current_directory(), (*local_login(dict(os.environb)).items(),)
    way = Way((*ssh,), login, top, (*read_patterns(patterns, top, top),), is_by_hand=True)
    state = block(following.find(api, name))
    fetches = [one for places in _jobs_of(api, name) for one in fetches_of(way, places)]
    # A batch that was sent `--via` has its job log and outputs there.
    is_batch = "." not in name and all(one.first_id != name for one in fetches)
    spool = state.get("spool") if is_batch else None
    outputs = [Fetch(way, [Place(name, 0, spool, None)])] if spool and spool != api.here else []
    carry_out(fetches + outputs, api.here)
    every = fetches + [one for one in outputs if one.is_found or one.error]
    for one in every:
        for note in one.notes:
            api.warn(f"{one.id}: {note}")
    if unmatched := unmatched_in_words(every if patterns else fetches):
        api.warn(f"{name}: {unmatched}")
    if problems := list(_problems(name, state, every)):
        raise RefusedError("\n".join(problems))
    return sorted({path for one in every for path in one.paths})
