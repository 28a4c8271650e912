"""What a command is given to work with."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._model import keywords
from schedload._model.places import in_line
from schedload._model.text import printable

if TYPE_CHECKING:
    from schedload._jobs.job import Context
    from schedload._model.messages import Waiting


class Call:
    def __init__(
        self,
        connect: Callable[[], ChooserApi],
        name: str,
        values: dict[str, Any],
        argument: Any,
        typed_options: Sequence[tuple[str, ...]],
    ) -> None:
        self._connect = connect
        self.name = name
        self.values = values
        self.argument = argument
        self.typed_options = typed_options

    @property
    def api(self) -> ChooserApi:
        return self._connect()

    def given(self, *names: str) -> dict[str, Any]:
        """The values of those of these options that were given."""
        return {name: self.values[name] for name in names if name in self.values}

    def selection(self, names: Collection[str] = keywords.SELECTION) -> dict[str, Any]:
        """These keywords, in the form that the library takes."""
        chosen = self.given(*names)
        if self.values.get("similar") and "match" in names:
            similar = self._similar()
            chosen["match"] = f"({chosen['match']}) and {similar}" if "match" in chosen else similar
        return chosen

    def _similar(self) -> str:
        """Prefer this machine's reported fields to uname, since a site may have changed them."""
        import platform

        here = block(self.api.get_host(self.api.here))
        archname = here.get("archname") if here else platform.machine()
        osvers = here.get("osvers") if here else platform.release()
        return f"archname == {archname!r} and osvers == {osvers!r}"

    def request(self) -> dict[str, Any]:
        request = self.selection(keywords.PUBLIC)
        if self.values.get("no_favor"):
            request["favor_host"] = None
        return request

    def job_context(self, *first: str) -> Context:
        """`first` are as if given to `--env`."""
        from schedload._jobs.job import directory_to_enter, ssh_command
        from schedload._jobs.sync import context_for

        get = self.values.get
        ssh = [*ssh_command(self.api, get("ssh")), *(["-X"] if get("X") else [])]
        cwd, words = directory_to_enter(get("cwd")), [*first, *get("env", [])]
        env_all = False if "job" in self.values else get("env_all")
        copying = self.given("sync", "fetch")
        return context_for(self.api, ssh, cwd, env_all=env_all, words=words, **copying)

    def print_json(self, value: object) -> bool:
        """With --json, print the value. Say whether that was done."""
        if self.values.get("json"):
            import json

            print(json.dumps(value))
        return bool(self.values.get("json"))

    def print_rows(self, rows: Sequence[Any], keys: Sequence[str], whole: object) -> bool:
        """With --csv print the rows, and with --json `whole`. Say whether either was."""
        if not self.values.get("csv"):
            return self.print_json(whole)
        from schedload._views.columns import Table
        from schedload._views.csv_rows import CsvWriter

        sys.stdout.write(CsvWriter(Table(rows, (), keys)).text(rows))
        return True


class WaitLine:
    """On a terminal, a line on stderr that says what a command waits for, until it is done."""

    def __init__(self) -> None:
        self._is_shown = False

    def __enter__(self) -> Callable[[Waiting | None], None] | None:
        return self._show if sys.stderr.isatty() else None

    def _show(self, progress: Waiting | None) -> None:
        if progress is None:
            self.clear()
        elif progress.get("place"):
            self.write(in_line(progress["place"], progress["reason"]))
        elif "reason" in progress and "place" not in progress:
            self.write(f"waiting for {progress['reason']}")

    def write(self, text: str) -> None:
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        print("\r\x1b[K" + printable(text)[: width - 1], end="", file=sys.stderr, flush=True)
        self._is_shown = bool(text)

    def clear(self) -> None:
        if self._is_shown:
            self.write("")

    def __exit__(self, *exception: object) -> None:
        self.clear()
