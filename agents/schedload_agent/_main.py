"""The `slreportd` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import closing

import trio

from schedload._system import background, daemon, program
from schedload_agent._reporter import Reporter
from schedload_agent._settings import read_settings
from schedload_agent._stored import StoredFile

PROGRAM = "slreportd"


def argument_parser() -> argparse.ArgumentParser:
    parser = program.argument_parser(
        PROGRAM,
        "Report this host's load and fields to the choosers. SIGHUP reloads the configuration.",
        f"{PROGRAM} --dhost chooser1,chooser2 class_sim=1 reservable=1",
    )
    add = parser.add_argument
    add(
        "--fake",
        action="store_true",
        default=None,
        help="report a resource with no machine behind it",
    )
    add(
        "--stored_filename",
        "--stored-filename",
        metavar="FILE",
        help="where stored fields and reservations are kept",
    )
    add("--interval", metavar="TIME", help="the longest gap between reports, 1 to 60 s (default 1)")
    daemon.add_fork_flags(parser)
    add("fields", nargs="*", metavar="field=value", help="const fields; these beat the file's")
    return parser


def _serve(flags: argparse.Namespace) -> None:
    daemon.start_logging(PROGRAM, debug=flags.debug)
    settings = read_settings(flags)
    started = background.detach() if flags.fork else None
    with closing(StoredFile(settings.stored_filename)) as stored_file:
        reporter = Reporter(settings, stored_file)
        trio.run(reporter.run, lambda: read_settings(flags), started)


def main(argv: Sequence[str] | None = None) -> int:
    flags = argument_parser().parse_intermixed_args(argv)
    return program.exit_status(PROGRAM, lambda: _serve(flags))
