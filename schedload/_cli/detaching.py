"""`--detach`: the command goes on in the background once its job is in line or has started."""

from __future__ import annotations

import os
import sys

from schedload._cli.call import Call
from schedload._model.errors import UsageError
from schedload._system.background import detach


class Background:
    """Creating one forks, and only the child returns. Do it before starting any thread."""

    def __init__(self, call: Call, name: str) -> None:
        if call.values.get("local"):
            raise UsageError("--detach needs a chooser that stays, so it cannot go with --local")
        self._call = call
        self._name = name
        self._let_go = detach()
        self.has_left = False

    def leave(self, log: str, messages: int | None = None) -> None:
        """Print the id and let the caller go on. `messages` then takes the place of stderr."""
        if not self.has_left:
            self.has_left = True
            if not self._call.print_json({"id": self._name, "log": log}):
                print(self._name)
            sys.stdout.flush()
            self._let_go()
            if messages is not None:
                os.dup2(messages, 2)
