"""The states of one try at a job, and every way from one to another."""

from __future__ import annotations

from enum import Enum, auto


class State(Enum):
    """Each value names the method of `attempt.Actions` that is called on entering the state."""

    WAITING = ""
    PREPARING = "prepare"
    CONFIRMING = "confirm"
    RUNNING = "go"
    RELEASING = "release"
    FINDING = "find"
    OVER = "conclude"


class Event(Enum):
    GRANTED = auto()
    # It is to run after another job, under that one's hold and on its runner.
    FOLLOWS = auto()
    READY = auto()
    CONFIRMED = auto()
    FAILED = auto()
    ENDED = auto()
    RELEASED = auto()
    # It is detached, and its end was not heard.
    UNHEARD = auto()
    FOUND = auto()


TRANSITIONS = {
    (State.WAITING, Event.GRANTED): State.PREPARING,
    (State.WAITING, Event.FOLLOWS): State.CONFIRMING,
    (State.WAITING, Event.FAILED): State.OVER,
    (State.PREPARING, Event.READY): State.CONFIRMING,
    (State.PREPARING, Event.FAILED): State.RELEASING,
    (State.CONFIRMING, Event.CONFIRMED): State.RUNNING,
    (State.CONFIRMING, Event.FAILED): State.RELEASING,
    (State.RUNNING, Event.FAILED): State.RELEASING,
    (State.RUNNING, Event.ENDED): State.RELEASING,
    (State.RELEASING, Event.RELEASED): State.OVER,
    (State.RELEASING, Event.UNHEARD): State.FINDING,
    (State.WAITING, Event.UNHEARD): State.FINDING,
    (State.FINDING, Event.FOUND): State.OVER,
}
