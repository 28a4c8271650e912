"""The entry points of `rschedule`, `rhosts` and `rloads`."""

from __future__ import annotations

import os
import sys
from collections.abc import Coroutine, Sequence
from importlib import import_module
from time import monotonic

from schedload._cli.call import Call
from schedload._cli.commands import COMMANDS, every_command
from schedload._cli.parse import CommandLine
from schedload._client.blocking import block
from schedload._model.addresses import format_address
from schedload._model.errors import RUN_FAILED, Error
from schedload._system.program import complain, exit_status
from schedload._version import __version__
from schedload._views.connecting import Farm

# Each of these starts the user's spool again, if its process has died.
_ABOUT_JOBS = {
    "run", "shell", "batch", "ps", "show", "history", "logs", "wait", "cancel", "promote", "rerun",
    "spool", "fetch", "forward",
}  # fmt: skip


def _run_chain(program: str, line: CommandLine) -> int:
    if not _ABOUT_JOBS.isdisjoint(name for name, _ in line.chain):
        from schedload._jobs.spool.folder import revive

        revive()
    with Farm("rschedule", line.values) as farm:
        for name, argument in line.chain:
            command = COMMANDS.get(name) or every_command()[name]
            module, _, function = command.runner.partition(":")
            runner = getattr(import_module(f"schedload._cli.commands.{module}"), function)
            began = monotonic()
            result = runner(Call(farm.connect, name, line.values, argument, line.typed_options))
            status: int | None = block(result) if isinstance(result, Coroutine) else result
            sys.stdout.flush()
            if line.values.get("debug") and farm.api and (where := farm.api.choosers.current):
                took = f"{1000 * (monotonic() - began):.1f} ms"
                complain(program, f"{name} took {took}, at the chooser {format_address(where)}")
            if status:
                return status
    return 0


def _main(program: str, words: list[str], line: CommandLine) -> int:
    try:
        line.read(words)
        if line.values.get("version"):
            print(program, __version__)
        elif line.values.get("help"):
            from schedload._cli.help import print_help

            print_help([name for name, _ in line.chain])
        else:
            return _run_chain(program, line)
    except Error as error:
        is_run = "--" in words and "run" in words[: words.index("--")]
        if not is_run and ("shell", None) not in line.chain:
            raise
        complain(program, error)
        return RUN_FAILED
    return 0


def _entry(program: str, implied: list[str], argv: Sequence[str] | None) -> int:
    words = [*implied, *(sys.argv[1:] if argv is None else argv)]
    status = exit_status(program, lambda: _main(program, words, CommandLine()))
    # Shutting Python down takes a fifth of `rschedule best`. All output has been flushed, so skip
    # that, unless a caller gave `argv` or some module may have registered an exit handler.
    if argv is None and not status and "atexit" not in sys.modules:
        os._exit(0)
    return status


def rschedule(argv: Sequence[str] | None = None) -> int:
    return _entry("rschedule", [], argv)


def rhosts(argv: Sequence[str] | None = None) -> int:
    return _entry("rhosts", ["hosts"], argv)


def rloads(argv: Sequence[str] | None = None) -> int:
    return _entry("rloads", ["loads"], argv)
