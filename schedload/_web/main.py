"""The `rweb` command."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence

from schedload._config.settings import find_config
from schedload._system import daemon, program
from schedload._web import settings

PROGRAM = "rweb"


def argument_parser() -> argparse.ArgumentParser:
    parser = program.argument_parser(
        PROGRAM, "Serve the farm's pages and its HTTP API.", f"{PROGRAM} --http 127.0.0.1:1753"
    )
    add = parser.add_argument
    add("--http", metavar="HOST:PORT", help="where to listen (default 127.0.0.1:1753)")
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this certificate")
    add("--tls-key", metavar="FILE", help="and this key")
    add("--behind-proxy", action="store_true", default=None, help="a proxy in front provides TLS")
    add("--server-name", action="append", metavar="NAME", help="a name by which browsers reach it")
    add("--public", action="store_true", default=None, help="let people look without signing in")
    return parser


def _run(flags: argparse.Namespace) -> None:
    settings.check_extra()
    from schedload._web.server import serve

    names = [settings.parse_server_name(name, "--server-name") for name in flags.server_name or ()]
    chosen = settings.read_settings(
        find_config("web.yaml", flags.config),
        http=None if flags.http is None else settings.parse_http(flags.http, "--http"),
        server_names=names or None,
        tls_cert=flags.tls_cert,
        tls_key=flags.tls_key,
        behind_proxy=flags.behind_proxy,
        public=flags.public,
    )
    own = settings.own_connection(flags.config, flags.dhost, flags.port, public=chosen.public)
    # Callers are in any zone. Times in requests and messages are UTC, and a page converts them.
    os.environ["TZ"] = "UTC"
    time.tzset()
    daemon.start_logging(PROGRAM, debug=flags.debug)
    serve(chosen, own)


def main(argv: Sequence[str] | None = None) -> int:
    flags = argument_parser().parse_args(argv)
    return program.exit_status(PROGRAM, lambda: _run(flags))
