"""The entry point of `rtop`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._rtop.selection import Selection
from schedload._system import program
from schedload._views.connecting import Farm
from schedload._views.listing import Printout
from schedload._views.table import LISTINGS

PROGRAM = "rtop"


def argument_parser() -> argparse.ArgumentParser:
    parser = program.argument_parser(
        PROGRAM,
        "Watch the farm's hosts, processes, holds and waiters. Press ? for the keys.",
        f"{PROGRAM} --class sim --match 'mem_free > 8*GB'",
    )
    add = parser.add_argument
    add(
        "--class",
        dest="classes",
        action="append",
        metavar="CLASS",
        help="hosts in this class; repeat for any of several",
    )
    add("--match", metavar="EXPR", help="hosts for which the expression is true")
    add("--pool", metavar="POOL", help="hosts in this pool and those below it")
    add("--mine", action="store_true", help="only the hosts that you have reserved")
    add("--local", action="store_true", help="use no daemon, and look at this machine alone")
    add("--once", action="store_true", help="print the hosts and their busy processes, and exit")
    return parser


def _print_once(api: ChooserApi, selection: Selection) -> None:
    width = os.get_terminal_size().columns if sys.stdout.isatty() else None
    for name, more in ("hosts", {"all": True}), ("top", {}):
        values = selection.keywords() | more
        sys.stdout.write(block(Printout(LISTINGS[name], api, values, "text", width).whole()))


def _run(flags: argparse.Namespace) -> int | None:
    selection = (
        Selection()
        .changed("classes", ",".join(flags.classes or ()))
        .changed("match", flags.match or "")
        .changed("pool", flags.pool or "")
        .changed("mine", "yes" if flags.mine else "")
    )
    with Farm(PROGRAM, vars(flags)) as farm:
        api = farm.connect()
        if flags.once or not (sys.stdout.isatty() and sys.stdin.isatty()):
            _print_once(api, selection)
            return None
        api.warn = lambda text: None  # The live view shows it.
        # A wrong address, token or pool is an error now. Later errors are only shown.
        block(api.listing("holds", selection.keywords(), limit=1))
        from schedload._rtop.app import Rtop

        app = Rtop(api, selection, show_costs=flags.debug)
        app.run()
        return app.return_code or 0


def main(argv: Sequence[str] | None = None) -> int:
    flags = argument_parser().parse_args(argv)
    return program.exit_status(PROGRAM, lambda: _run(flags))
