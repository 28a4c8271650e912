"""Reaching the farm that a command's flags name, or one of its own with `--local`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from schedload._client.api import ChooserApi, configured_api
from schedload._client.blocking import block
from schedload._system.program import complain


class Farm(ExitStack):
    """Connects when it is first needed, and once. Leaving its `with` closes it."""

    def __init__(self, program: str, values: Mapping[str, Any]) -> None:
        super().__init__()
        self._program, self._values = program, values
        self.api: ChooserApi | None = None

    def connect(self) -> ChooserApi:
        get = self._values.get
        if self.api:
            return self.api
        if get("local"):
            from schedload._local import local_farm

            api = self.api = self.enter_context(local_farm())
        else:
            api = self.api = configured_api(get("dhost"), get("port"), get("config"))
        self.callback(lambda: block(api.close()))
        api.warn = cache(partial(complain, self._program))  # The cache shows each one once.
        return api
