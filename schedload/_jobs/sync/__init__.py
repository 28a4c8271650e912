"""`--sync` and `--fetch`, on the submitter's side. `wrapper/store.py` says what a machine keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from schedload._client.api import ChooserApi
from schedload._jobs.job import Context, current_context
from schedload._model.errors import UsageError


def context_for(
    api: ChooserApi, *where: Any, sync: bool = False, fetch: Sequence[str] = (), **environment: Any
) -> Context:
    """`current_context`, but with `sync` in a copy, and with only the named variables."""
    if fetch and not sync:
        raise UsageError("--fetch brings results from a job's copy, so it needs --sync")
    if not sync:
        return current_context(api, *where, **environment)
    from schedload._jobs.sync.snapshot import synced

    environment["env_all"] = bool(environment.get("env_all"))
    return synced(api, current_context(api, *where, **environment), fetch)
