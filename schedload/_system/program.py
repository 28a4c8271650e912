"""How every program starts and ends: common flags, and errors as exit statuses."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from schedload._model.errors import Error, without_secrets
from schedload._model.text import printable_lines
from schedload._version import __version__

if TYPE_CHECKING:
    import argparse


INTERRUPTED = 130
BROKEN_PIPE = 141


def bare_parser(program: str, description: str, example: str) -> argparse.ArgumentParser:
    """A parser with only --help and --version. Declare one spelling of each other flag."""
    import argparse

    from schedload._system.spellings import Parser

    parser = Parser(
        prog=program,
        description=description,
        epilog=f"example:\n  {example}",
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"{program} {__version__}")
    return parser


def argument_parser(program: str, description: str, example: str) -> argparse.ArgumentParser:
    """Like `bare_parser`, with the flags of every program that has a chooser to find."""
    parser = bare_parser(program, description, example)
    add = parser.add_argument
    add("--dhost", action="append", metavar="HOST", help="the choosers, first choice first")
    add("--port", metavar="N", help="the chooser's port (default 1752)")
    add("--config", metavar="FILE", help="the configuration file")
    add("--debug", action="store_true", help="say more about what is going on")
    return parser


def complain(program: str, message: object) -> None:
    print(f"{program}: {printable_lines(without_secrets(str(message)))}", file=sys.stderr)


def status_of(error: Exception) -> int:
    return error._exit_status if isinstance(error, Error) else 1


def exit_status(program: str, body: Callable[[], int | None]) -> int:
    """Run a program's body, turning what it raises into a message and an exit status."""
    try:
        status = body() or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (Error, OSError) as error:
        complain(program, error)
        return status_of(error)
    return status
