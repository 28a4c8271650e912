"""Pick the best machine for a job.

These names are the whole public interface; every module of the package but `dask` is private.
"""

from schedload._client.client import Client, best, best_or_none
from schedload._client.hold import Hold
from schedload._client.host import Host
from schedload._client.requests import ResourceReq
from schedload._model.errors import (
    AuthError,
    Error,
    ExpressionError,
    NoHostError,
    NoMatchError,
    RefusedError,
    UnavailableError,
    UsageError,
)
from schedload._version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from schedload._client.async_client import AsyncClient, AsyncHold
else:

    def __getattr__(name):
        """An event loop's modules take longer to import than a whole `rschedule best`."""
        if name not in ("AsyncClient", "AsyncHold"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from schedload._client import async_client

        return getattr(async_client, name)

    def __dir__():
        return sorted({*globals(), *__all__})


del TYPE_CHECKING

__all__ = [
    "AsyncClient",
    "AsyncHold",
    "AuthError",
    "Client",
    "Error",
    "ExpressionError",
    "Hold",
    "Host",
    "NoHostError",
    "NoMatchError",
    "RefusedError",
    "ResourceReq",
    "UnavailableError",
    "UsageError",
    "__version__",
    "best",
    "best_or_none",
]
