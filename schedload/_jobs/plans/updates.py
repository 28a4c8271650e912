"""Telling the chooser of a submitter's plans, and hearing of cancels and of other jobs' ends."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from schedload._client.api import ChooserApi
from schedload._client.loop import Call, Loop
from schedload._model.units import FOREVER
from schedload._wire import MAX_FRAME, encode

if TYPE_CHECKING:
    from schedload._model.messages import JobState, PlanEnding, PlansAnswer, PlanUpdate

# A call is made this often; sooner, but not at once, if only a batch's counts have changed.
_IDLE_SECONDS, _CHANGED_SECONDS = 1, 0.25
_MOST_IN_A_CALL, _MOST_ASKED = 200, 2000

Hear = Callable[[str, "JobState"], object]


class Listed(Protocol):
    """A plan, or a line of a batch that waits for other lines."""

    @property
    def id(self) -> str: ...
    def update(self) -> PlanUpdate: ...
    def cancelled(self, by: str) -> None: ...
    def promoted(self, name: str, turn: int) -> None: ...


class Updates:
    """Call `keep_up` after each turn of the loop. `spool` is that machine, if this is a spool."""

    def __init__(self, api: ChooserApi, loop: Loop, name: str, spool: str | None = None) -> None:
        self.api, self.loop = api, loop
        self._about = {"submitter": name, "session": os.urandom(8).hex(), "spool": spool}
        self.listed: dict[str, Listed] = {}
        # Those that the chooser has yet to hear of, and those of which it should hear again.
        self.unknown: dict[str, None] = {}
        self._changed: dict[str, None] = {}
        self._ended: list[tuple[PlanEnding, Callable[[], object]]] = []
        # Those that only a standby has heard. The primary would go on listing their plans.
        self.owes_primary: list[PlanEnding] = []
        # By what is asked and then by id, who is to hear the answer.
        self._asked: dict[str, dict[str, list[Hear]]] = {"awaited": {}, "tries": {}}
        # Whether every plan is `listed`; and whether the chooser has yet to be told that.
        self.is_whole = self._owes_whole = False
        self._promoted: list[str] = []
        self._turns = count(-1, -1)
        self._is_calling, self._called_at, self._due = False, -FOREVER, -FOREVER
        # Why the last call failed, if it did.
        self.error: Exception | None = None

    @property
    def has_endings(self) -> bool:
        return bool(self._ended)

    @property
    def is_needed(self) -> bool:
        return bool(self.listed or self._ended or self.owes_primary or any(self._asked.values()))

    def forget_failure(self) -> None:
        """So that the next call does not wait for the last one's sake."""
        self.error = None

    def _call_within(self, seconds: float) -> None:
        if not self.error:
            self._due = min(self._due, self._called_at + seconds)

    def add(self, one: Listed) -> None:
        self.listed[one.id], self.unknown[one.id], self._changed[one.id] = one, None, None
        self._call_within(0)

    def changed(self, one: Listed) -> None:
        if one.id in self.listed:
            self._changed[one.id] = None
            self._call_within(_CHANGED_SECONDS)

    def end(self, ending: PlanEnding, then: Callable[[], object] = lambda: None) -> None:
        """`then` is called once the chooser has heard. Until then, it may need the plan's facts."""
        if ending["id"] not in self._changed:
            self.listed.pop(ending["id"], None)
        self._ended.append((ending, then))
        self._call_within(0)

    def await_end(self, name: str, hear: Hear, *, of_one_try: bool = False) -> None:
        """`hear` is called once, when that neither waits nor runs."""
        asked = self._asked["tries" if of_one_try else "awaited"]
        if name not in asked:
            self._call_within(_CHANGED_SECONDS)
        asked.setdefault(name, []).append(hear)

    def stop_awaiting(self, name: str, hear: Hear) -> None:
        awaited = self._asked["awaited"]
        if hear in awaited.get(name, ()):
            awaited[name].remove(hear)
            if not awaited[name]:
                del awaited[name]

    def tell(self, name: str, state: JobState) -> None:
        """One of our own has ended, so those that await it need not ask the chooser."""
        for hear in self._asked["awaited"].pop(name, ()):
            self.loop.post(partial(hear, name, state))

    def keep_up(self) -> float:
        """Return the time by which this should be called again."""
        if self._is_calling or not self.is_needed:
            return FOREVER
        if monotonic() < self._due:
            return self._due
        self._call()
        return FOREVER

    def _take_changed(self) -> list[PlanUpdate]:
        updates, room = [], MAX_FRAME // 4
        for name in list(islice(self._changed, _MOST_IN_A_CALL)):
            del self._changed[name]
            updates.append(self.listed[name].update())
            if (room := room - len(encode(updates[-1]))) < 0:
                break
        return updates

    def _take_asked(self, key: str) -> list[str]:
        """If there are many, each call takes the next few."""
        asked = self._asked[key]
        names = list(
            islice((one for one in asked if one not in self.listed or key == "tries"), _MOST_ASKED)
        )
        for name in names:
            asked[name] = asked.pop(name)
        return names

    def _call(self) -> None:
        self._is_calling, self._called_at = True, monotonic()
        self._due = self._called_at + _IDLE_SECONDS
        plans = self._take_changed()
        ended = [] if self._changed else self._ended[:_MOST_IN_A_CALL]
        frame: dict[str, Any] = {"op": "plans", **self._about, "plans": plans}
        frame |= {key: self._take_asked(key) for key in self._asked}
        frame["ended"] = [ending for ending, _ in ended]
        is_all_said = not self._changed and len(ended) == len(self._ended)
        frame["whole"] = self.is_whole and self._owes_whole and is_all_said
        Call(self.loop, self.api.choosers.call(frame, retry=False), partial(self._hear, frame))

    def _hear(self, frame: dict[str, Any], answer: PlansAnswer, error: Exception | None) -> None:
        self._is_calling, self.error = False, error
        sent = {update["id"]: None for update in frame["plans"] if update["id"] in self.listed}
        if error:
            self._changed = sent | self._changed
            self._due = monotonic() + _IDLE_SECONDS
            return
        for update in frame["plans"]:
            self.unknown.pop(update["id"], None)
        count = len(frame["ended"])
        ended, self._ended = self._ended[:count], self._ended[count:]
        for ending, then in ended:
            self.listed.pop(ending["id"], None)
            self._changed.pop(ending["id"], None)
            then()
        if answer["welcome"]["standby"]:
            self.owes_primary += frame["ended"] if self._about["spool"] else ()
        while self.owes_primary and not answer["welcome"]["standby"]:
            self.end(self.owes_primary.pop())
        self._owes_whole = answer["afresh"] or (self._owes_whole and not frame["whole"])
        if answer["afresh"]:
            self._changed |= {name: None for name in self.listed if name not in sent}
        is_behind = len(frame["plans"]) > 1 or answer["afresh"]
        if self._ended or self.unknown or (is_behind and (self._changed or self.is_whole)):
            self._call_within(0)
        self._take_news(answer)

    def _take_news(self, answer: PlansAnswer) -> None:
        for name, by in answer["cancelled"].items():
            if one := self.listed.get(name):
                one.cancelled(by)
            elif all(ending["id"] != name for ending, _ in self._ended) and self.is_whole:
                self.end({"id": name})
        promoted = answer["promoted"]
        for name in promoted if promoted != self._promoted else ():
            if one := self.listed.get(name.partition(".")[0]):
                one.promoted(name, next(self._turns))
        self._promoted = promoted if self.is_whole or not self._about["spool"] else []
        for key, states in ("awaited", answer["awaited"]), ("tries", answer["tries"]):
            for name, state in states.items():
                for hear in self._asked[key].pop(name, ()):
                    hear(name, state)
