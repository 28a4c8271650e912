"""The blocking client, and the functions that use one of their own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Unpack

from schedload._client.blocking import block, blocking
from schedload._client.requests import ResourceReq, enclosing_job, public, split_resources
from schedload._library.calls import Calls
from schedload._library.driven import driven
from schedload._library.hold import Hold

if TYPE_CHECKING:
    from schedload._client.keyword_types import HoldKeywords, RequestKeywords, StandaloneKeywords


@driven(blocking)
class Client(Calls):
    """A connection to a farm. It is blocking, safe to share between threads, and reconnects.

    Arguments that are left out come from the environment, then the configuration file. Nothing
    connects until the first call. A call that no chooser answers within `timeout` raises
    UnavailableError. A `with` block ends by waiting for the jobs of `submit`, unless it has
    raised, and then closes the client.
    """

    def __enter__(self) -> Client:
        return self

    def __exit__(self, raised: object = None, *details: object) -> None:
        try:
            if not raised:
                block(self._finish_submitted())
        finally:
            self.close()

    def close(self) -> None:
        """End its jobs and owned holds, and hang up. Calls in other threads then raise."""
        block(self._close())

    def hold(self, **request: Unpack[RequestKeywords]) -> Hold:
        """Take an owned hold. It ends when it is released, or soon after this process does."""
        return Hold(
            self._api, self._jobs, block(self._api.hold({**enclosing_job(), **public(request)}))
        )

    def schedule(
        self, resources: Iterable[ResourceReq], **hold_options: Unpack[HoldKeywords]
    ) -> Hold:
        """Take one owned hold on a host for each request, all or nothing."""
        parts, options = split_resources(resources, hold_options)
        return Hold(self._api, self._jobs, block(self._api.schedule(parts, options)))


def best(**request: Unpack[StandaloneKeywords]) -> str:
    """`Client.best` on a connection of its own. It also takes `dhost` and `port`."""
    with Client(request.pop("dhost", None), request.pop("port", None)) as client:
        return client.best(**request)  # type: ignore[misc]


def best_or_none(**request: Unpack[StandaloneKeywords]) -> str | None:
    """`Client.best_or_none` on a connection of its own. It also takes `dhost` and `port`."""
    with Client(request.pop("dhost", None), request.pop("port", None)) as client:
        return client.best_or_none(**request)  # type: ignore[misc]
