"""Ending the requests that are open when rweb is told to stop."""

from __future__ import annotations

import anyio
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from schedload._model.errors import UnavailableError
from schedload._web.replies import error_response

_GRACE_SECONDS = 0.5


class Stoppable:
    """Ends open requests when rweb stops. Hypercorn would wait for those in the queue."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._open = app, set[anyio.CancelScope]()

    def stop(self) -> None:
        for request in self._open:
            request.deadline = anyio.current_time() + _GRACE_SECONDS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_answered = False

        async def note_and_send(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        with anyio.CancelScope() as request:
            self._open.add(request)
            try:
                await self._app(scope, receive, note_and_send)
            finally:
                self._open.remove(request)
        if not has_answered:
            error = UnavailableError("rweb is stopping")
            await error_response(HTTPConnection(scope), error)(scope, receive, send)
