"""Run on a host, by a release that is about to start a daemon: it fails if that could not.

Its arguments are the daemon's name and arguments.
"""

from __future__ import annotations

import sys

from schedload._system import program


def _check(daemon: str, *words: str) -> None:
    if daemon == "slchoosed":
        from schedload._chooser import config, main

        config.read_settings(main.argument_parser().parse_args(words))
    elif daemon == "slreportd":
        from schedload_agent import _main, _settings

        _settings.read_settings(_main.argument_parser().parse_intermixed_args(words))


if __name__ == "__main__":
    sys.exit(program.exit_status(sys.argv[1], lambda: _check(*sys.argv[1:])))
