"""Being a daemon: logging, and keeping systemd informed."""

from __future__ import annotations

import argparse
import logging
import os
import resource
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from schedload._model.errors import without_secrets
from schedload._model.text import printable


def add_fork_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fork", action="store_true", help="detach once started")
    parser.add_argument(
        "--nofork", dest="fork", action="store_false", help="stay in the foreground (the default)"
    )
    # Schedule::Load's init scripts may give this. The log goes to stderr either way.
    parser.add_argument("--quiet", action="store_true", help=argparse.SUPPRESS)


class _OneLineFormatter(logging.Formatter):
    """Messages quote users' text, which must not forge a line of the log or put a token in it."""

    def format(self, record: logging.LogRecord) -> str:
        return without_secrets(super().format(record))

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def start_logging(program: str, *, debug: bool) -> None:
    # The format has no thread or process, and not collecting them makes each line cheaper.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    stamp = "" if "JOURNAL_STREAM" in os.environ else f"%(asctime)s {program} "
    handler.setFormatter(_OneLineFormatter(stamp + "%(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("schedload", "schedload_agent"):
        logging.getLogger(package).setLevel(logging.DEBUG if debug else logging.INFO)


def notify_systemd(state: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, suppress(OSError):
        channel.sendto(state.encode(), socket.MSG_DONTWAIT, address)


async def feed_watchdog(sleep: Callable[[float], Awaitable[None]] = trio.sleep) -> None:
    microseconds = int(os.environ.get("WATCHDOG_USEC") or 0)
    while microseconds:
        notify_systemd("WATCHDOG=1")
        await sleep(microseconds / 1e6 / 3)


async def run_until_stopped(reload: Callable[[], None], started: Callable[[], None] | None) -> None:
    """Announce readiness, call `reload` on each SIGHUP, and return on SIGTERM or SIGINT."""
    with trio.open_signal_receiver(signal.SIGHUP, signal.SIGTERM, signal.SIGINT) as signals:
        notify_systemd("READY=1")
        if started:
            started()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(feed_watchdog)
            async for number in signals:
                if number != signal.SIGHUP:
                    break
                reload()
            nursery.cancel_scope.cancel()
    notify_systemd("STOPPING=1")


def raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(hard, 1 << 20) if hard > 0 else 65536, hard)
        )
