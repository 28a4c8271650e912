"""The errands of `--sync`: taking a tree, and sending results."""

import marshal
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from schedload._jobs.wrapper import copies, frames, store
from schedload._jobs.wrapper.answering import Answering
from schedload._jobs.wrapper.frames import ErrandFailed
from schedload._jobs.wrapper.trees import Arrival


def main() -> None:
    answering, arrival = Answering(), Arrival()
    errands: dict[int, Callable[..., Any]] = {
        frames.OFFER_TREE: arrival.offer,
        frames.BEGIN_TREE: arrival.begin,
        frames.FINISH_TREE: arrival.finish,
        frames.FETCH: partial(copies.send_results, answering.send),
        frames.FETCHED: copies.note_fetched,
    }

    def answer(kind: int, asked: Any) -> bytes:
        try:
            return marshal.dumps(errands[kind](*asked), frames.MARSHAL_VERSION)
        except OSError as error:
            raise ErrandFailed(error.strerror) from None
        except store.DAMAGE as error:
            raise ErrandFailed(f"the record of its copy cannot be used: {error}") from None

    if store.is_time_to_sweep():
        store.sweep_in_background()
    with closing(arrival):
        answering.serve(answer)
