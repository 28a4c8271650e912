"""Bringing jobs' results from their hosts. Of a job's earlier tries, only the logs count."""

from __future__ import annotations

import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

from schedload._jobs.attempt import Place
from schedload._jobs.connection import SYNC_ERRANDS, Errands
from schedload._jobs.sync.delivery import Delivery
from schedload._jobs.wrapper import frames
from schedload._model.errors import Error, RefusedError
from schedload._model.text import printable, some_of
from schedload._model.units import brief
from schedload._system.threads import in_thread

_HOSTS_AT_ONCE = 8
NAMED = 5
# How long a host may take to look through a large copy.
_LOOKING_SECONDS = 600


class Way(NamedTuple):
    """How results are fetched, and to where."""

    ssh: tuple[str, ...]
    login: tuple[tuple[bytes, bytes], ...]
    top: str
    # With these two, `rschedule fetch` takes other results than those that were asked for.
    patterns: tuple[str, ...] = ()
    is_by_hand: bool = False


class Fetch:
    """Of one rank of one job. `places` are its tries, oldest first."""

    def __init__(self, way: Way, places: Sequence[Place]) -> None:
        self.way, self.id, self.first_id = way, places[-1].id, places[0].id
        # Each with whether its results are the job's. Of the others only the log is wanted.
        self.visits = deque((place, place is places[-1]) for place in places)
        self._earlier = [*places[:-1]]
        self.is_found = self._is_second_visit = False
        self.paths: list[str] = []
        self.unmatched: list[str] = []
        # What its user should know; and why it is not whole, if it is not.
        self.notes: list[str] = []
        self.error: str | None = None

    def visit(self, errands: Errands) -> None:
        """Make the first of `visits`. Raises RefusedError."""
        (place, is_last), way = self.visits[0], self.way
        name, is_by_hand = (place.id.encode(), place.rank), way.is_by_hand or self._is_second_visit
        suffix = f"{place.id}-{place.rank}" if place.rank else place.id
        with closing(Delivery(way.top, suffix, may_repeat=is_by_hand)) as delivery:
            try:
                asked = *name, ([*way.patterns] or None) if is_last else [], is_by_hand
                answer = errands.call(
                    frames.FETCH, *asked, seconds=_LOOKING_SECONDS, take=delivery.take
                )
            finally:
                self._note(delivery)
        if answer["state"] == "running":
            raise RefusedError(f"it still runs on {place.host}")
        if problems := answer.get("problems", []) + delivery.problems:
            named = some_of([f"{os.fsdecode(path)}: {why}" for path, why in problems], NAMED)
            raise RefusedError(printable(f"{named}. It stays on {place.host}"))
        if answer["state"] == "sent" and (answer["is_all"] or not is_last):
            errands.call(frames.FETCHED, *name)
        self.visits.popleft()
        if is_last:
            self.is_found, self.unmatched = (
                answer["state"] != "missing",
                answer.get("unmatched", []),
            )
        if is_last and not self.is_found and self._earlier:  # That try never began.
            self.visits.append((self._earlier.pop(), True))
            self._is_second_visit = True

    def _note(self, delivery: Delivery) -> None:
        self.paths += delivery.paths
        if delivery.replaced:
            self.notes.append(printable(f"replaced {some_of(delivery.replaced, NAMED)}"))
        if delivery.set_beside:
            self.notes.append(
                printable(
                    f"saved {some_of(delivery.set_beside, NAMED)}, beside what has changed here"
                    " or is another job's"
                )
            )

    def fail(self, error: Error) -> None:
        """An earlier try's host may well be down, and the job does not depend on it."""
        place, is_last = self.visits.popleft()
        if is_last:
            self.error = str(error)
        elif self.way.is_by_hand:
            self.notes.append(f"any log of the earlier try {place.id} is missing: {error}")


def fetches_of(way: Way, places: Iterable[Place]) -> list[Fetch]:
    """`places` are those of one job."""
    by_rank = defaultdict(list)
    for place in places:
        by_rank[place.rank].append(place)
    return [Fetch(way, its) for its in by_rank.values()]


def unmatched_in_words(fetches: Iterable[Fetch]) -> str:
    """Of the patterns that none of them has a result for. It is empty if there are none."""
    each = [{*one.unmatched} for one in fetches if one.is_found]
    named = " or ".join(map(brief, sorted(set.intersection(*each)))) if each else ""
    return named and f"no file that the job made or changed matches {named}"


def _visit_host(fetches: list[Fetch], here: str, turn: threading.Semaphore) -> None:
    way, place = fetches[0].way, fetches[0].visits[0][0]
    login = Errands(
        way.ssh, place.host, place.address, here, environment=dict(way.login), program=SYNC_ERRANDS
    )
    cut_off = None
    with turn, closing(login):
        for fetch in fetches:
            try:
                if cut_off:
                    fetch.fail(cut_off)
                else:
                    fetch.visit(login)
            except RefusedError as error:
                fetch.fail(error)
                cut_off = error if error.cause in ("login_failed", "ssh_missing") else None


def carry_out(fetches: Sequence[Fetch], here: str) -> None:
    """This blocks. Each host gets one login for all the jobs whose first try it had, and so on."""
    turn = threading.Semaphore(_HOSTS_AT_ONCE)
    while fetches := [one for one in fetches if one.visits]:
        by_login = defaultdict(list)
        for fetch in fetches:
            place = fetch.visits[0][0]
            by_login[place.host, place.address, *fetch.way[:2]].append(fetch)
        for done in [in_thread(_visit_host, some, here, turn) for some in by_login.values()]:
            done.result()
