"""The `slchoosed` command."""

from __future__ import annotations

import argparse
import gc
import logging
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import trio

from schedload._chooser import metering
from schedload._chooser.auth.tokens import Tokens
from schedload._chooser.config import Settings, read_settings
from schedload._chooser.primary import with_role
from schedload._chooser.resource_log import ResourceLog
from schedload._chooser.server import Server, open_listeners
from schedload._chooser.service import Service
from schedload._chooser.startup import is_systemd_service, keep_trying
from schedload._chooser.state_dir import check_needs_no_etcd, remove_leftovers, used_by_chooser
from schedload._chooser.storage.sqlite import SqliteStore
from schedload._model.errors import Error, UsageError, first_in
from schedload._system import background, daemon, program, tls
from schedload._version import __version__

log = logging.getLogger(__name__)

PROGRAM = "slchoosed"
_NEED_A_RESTART = ("listen", "port", "state_dir", "etcd", "metrics")
_STORE_RETRY_SECONDS = 1


def argument_parser() -> argparse.ArgumentParser:
    parser = program.argument_parser(
        PROGRAM,
        "Choose hosts for a farm. SIGHUP reloads the configuration.",
        f"{PROGRAM} --config /etc/schedload/chooser.yaml",
    )
    add = parser.add_argument
    add("--listen", action="append", metavar="ADDR", help="where to listen (default: loopback)")
    add("--state-dir", "--state_dir", metavar="DIR", help="where the store is kept")
    add("--insecure", action="store_true", help="listen beyond loopback without credentials")
    add("--restore", metavar="FILE", help="put back what `rschedule backup` saved, and exit")
    add("--replace", action="store_true", help="let --restore move aside what is there")
    daemon.add_fork_flags(parser)
    return parser


def _configure(service: Service, server: Server, settings: Settings) -> None:
    """Open everything that the settings name, and only then put any of it in force."""
    settings, context, tokens = with_role(settings), None, None
    if settings.tls_cert and settings.tls_key:
        context = tls.server_context(settings.tls_cert, settings.tls_key)
    if settings.tokens_file:
        tokens = Tokens(
            settings.tokens_file, partial(service.note, level=logging.ERROR, code="tokens")
        )
    service.set_resource_log(ResourceLog(settings.resource_log) if settings.resource_log else None)
    service.settings, service.tokens, server.tls = settings, tokens, context
    service.history.settings = settings.history
    service.usage.settings = settings.usage
    service.drop_revoked()
    service.known_parts.clear()
    service.farm.set_policy(settings.policy, trio.current_time())
    service.flush()


def _reload(service: Service, server: Server, flags: argparse.Namespace) -> None:
    try:
        settings = read_settings(flags)
        for name in _NEED_A_RESTART:
            if getattr(settings, name) != getattr(service.settings, name):
                raise UsageError(f"changing {name} needs a restart")
        _configure(service, server, settings)
    except Error as error:
        service.note(f"the old configuration stays in force: {error}", logging.ERROR, code="reload")
    else:
        service.note("the configuration is reloaded", code="reload")


async def _retry_writes(store: SqliteStore) -> None:
    while True:
        await trio.sleep(_STORE_RETRY_SECONDS)
        store.retry()


def _start_store(service: Service, cleanups: ExitStack) -> None:
    settings = service.settings
    if settings.etcd:
        from schedload._chooser.storage.leadership import Candidate

        address = f"{socket.gethostname()}:{settings.port}"
        service.nursery.start_soon(Candidate(service, settings.etcd, address).run)
    else:
        check_needs_no_etcd(Path(settings.state_dir))
        store = cleanups.enter_context(closing(SqliteStore(settings.state_dir)))
        service.take_charge(store, store.saved)
        store.saved, service.read_pages = {}, store.pages
        service.nursery.start_soon(_retry_writes, store)


async def _serve(
    settings: Settings, flags: argparse.Namespace, started: Callable[[], None] | None
) -> None:
    listeners = await open_listeners(settings.listen, settings.port)
    with ExitStack() as cleanups:
        for listener in listeners:
            cleanups.callback(listener.socket.close)
        cleanups.enter_context(used_by_chooser(Path(settings.state_dir)))
        async with trio.open_nursery() as nursery:
            service = Service(settings, nursery)
            server = Server(service)
            _configure(service, server, settings)
            if settings.metrics:
                from schedload._chooser.metrics import Metrics

                service.metrics = cleanups.enter_context(
                    closing(Metrics(service, settings.metrics))
                )
            _start_store(service, cleanups)
            remove_leftovers(Path(settings.state_dir))
            nursery.start_soon(service.keep_time)
            nursery.start_soon(service.history.keep_writing)
            nursery.start_soon(metering.keep_metering, service)
            for listener in listeners:
                nursery.start_soon(server.accept_forever, listener)
            where = " ".join(listener.socket.getsockname()[0] for listener in listeners)
            service.note(
                f"slchoosed {__version__} is listening on {where}, port {settings.port}",
                code="start",
            )
            await daemon.run_until_stopped(partial(_reload, service, server, flags), started)
            await metering.bring_up_to_date(service, is_last=True)
            service.save_everything()
            with trio.move_on_after(1), suppress(Error):  # The store has logged why.
                await service.store.settled()
            nursery.cancel_scope.cancel()


def _run_loop(
    settings: Settings, flags: argparse.Namespace, started: Callable[[], None] | None
) -> None:
    try:
        trio.run(_serve, settings, flags, started)
    except ExceptionGroup as group:
        if group.split(Error)[1]:
            raise
        raise first_in(group) from None


def _run(flags: argparse.Namespace) -> None:
    settings = read_settings(flags)
    if flags.restore is not None:
        from schedload._chooser.restore import restore

        return restore(settings, flags.restore, may_replace=flags.replace)
    if flags.replace:
        raise UsageError("--replace goes with --restore")
    daemon.start_logging(PROGRAM, debug=flags.debug)
    is_service = is_systemd_service()  # Forking changes the process id.
    started = background.detach() if flags.fork else None
    daemon.raise_descriptor_limit()
    # Hosts and connections live long, and walking 10,000 of them would stall every pick.
    gc.freeze()
    gc.set_threshold(5_000, 3, 700)
    # The thread that formats metrics would otherwise keep the event loop waiting 5 ms at a time.
    sys.setswitchinterval(0.0005)
    serve = partial(_run_loop, settings, flags, started)
    if is_service:
        keep_trying(serve)
    else:
        serve()


def main(argv: Sequence[str] | None = None) -> int:
    flags = argument_parser().parse_args(argv)
    return program.exit_status(PROGRAM, lambda: _run(flags))
