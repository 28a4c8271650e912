"""User names, which may come from a directory server that is slow or down."""

from __future__ import annotations

from schedload._model.errors import RefusedError
from schedload._system.peers import account_name
from schedload_agent._collectors.worker_thread import WorkerThread

LOOK_UP_SECONDS = 3


class UserNames:
    """Remembers names, so that each of many short jobs does not need a look-up."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._worker = WorkerThread()

    async def look_up(self, uid: int) -> str:
        if uid in self._names:
            return self._names[uid]
        try:
            name = await self._worker.call(lambda: account_name(uid), LOOK_UP_SECONDS)
        except TimeoutError as error:
            raise RefusedError(f"cannot look up user {uid}: {error}") from None
        if name != str(uid):
            self._names[uid] = name
        return name
