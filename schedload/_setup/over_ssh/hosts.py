"""Logins to many hosts at once, each running `_jobs/wrapper/setup_host.py`."""

from __future__ import annotations

import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, ParamSpec, TypeVar

from schedload._jobs.connection import READY_SECONDS, Connection, ConnectionBroken
from schedload._jobs.wrapper import calls, setup_host, setup_releases
from schedload._jobs.wrapper.frames import ErrandFailed
from schedload._model.errors import Error, RefusedError, without_secrets
from schedload._model.fields import parse_hostname
from schedload._model.text import printable_lines
from schedload._setup.over_ssh.record import Record, read_record
from schedload._system.ssh.options import has_terminal, is_ssh
from schedload._system.ssh.own_farm import RECORD_NAME, destination_of
from schedload._system.threads import in_thread

P = ParamSpec("P")
T = TypeVar("T")

_OWN_MODULES = ("setup_home", "setup_releases", "setup_services", "setup_host")
_PROGRAM = ("frames", "processes", "logout", "answering", "calls", *_OWN_MODULES)
# A host is given up after READY_SECONDS of silence, except in these.
_LONGER = dict.fromkeys(("install", "check", "start", "remove"), 3 * READY_SECONDS)
_LONGER["install_from_index"] = setup_releases.PIP_SECONDS + 3 * READY_SECONDS
# A host that takes longer than this to log in loses its place as a new farm's chooser.
_PLACE_SECONDS = 10


class Console:
    """Lines from any thread. They wait while ssh may be asking the user something."""

    def __init__(self) -> None:
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._unsaid: list[tuple[str, bool]] = []
        self.is_prompting = False
        self.has_failures = False

    def _flush(self) -> None:
        with self._lock:
            while self._unsaid and not self.is_prompting:
                text, is_failure = self._unsaid.pop(0)
                text = printable_lines(without_secrets(text)).replace("\n", "\n  ")
                print(text, file=sys.stderr if is_failure else sys.stdout, flush=True)

    def say(self, text: str) -> None:
        self._unsaid.append((text, False))
        self._flush()

    def fail(self, text: str) -> None:
        self.has_failures = True
        self._unsaid.append((f"slsetup: {text}", True))
        self._flush()

    @contextmanager
    def prompting(self) -> Iterator[None]:
        with self._turn:
            self.is_prompting = True
            try:
                yield
            finally:
                self.is_prompting = False
                self._flush()


class Machine:
    """This machine. `call` runs a function of the hosts' program on it."""

    def __init__(self, config: str) -> None:
        # The folder of the user's client.yaml.
        self.config = config

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        return function(*arguments, **keywords)


class Host(Machine):
    """It starts to log in when it is made. Use it, from any thread, once `login` has a result."""

    facts: dict[str, Any]
    # The machine's own name, and its copy of its farm's record.
    name: str
    record: Record | None

    def __init__(self, destination: str, ssh: Sequence[str], console: Console) -> None:
        self.destination, self._ssh, self._console = destination, ssh, console
        self._lock, self._broken = threading.Lock(), ""
        # Many logins at once cannot share a terminal, so the first try may ask nothing.
        quiet = [*ssh, "-oBatchMode=yes"] if is_ssh(ssh[0]) else ssh
        self._route = None if destination == socket.gethostname() else destination
        self._connection = Connection(quiet, self._route, _PROGRAM, share=False)
        self.login = in_thread(self._log_in)

    @property
    def has_answered(self) -> bool:
        return self.login.done() and not self.login.exception()

    def say(self, text: str) -> None:
        self._console.say(f"{self.destination}: {text}")

    def _open(self) -> None:
        try:
            self._connection.open()
        except ConnectionBroken as broken:
            if broken.failure.is_hosts_fault or not (is_ssh(self._ssh[0]) and has_terminal()):
                raise
            self._connection = Connection(self._ssh, self._route, _PROGRAM, share=False)
            with self._console.prompting():
                self._connection.open()

    def _log_in(self) -> None:
        try:
            self._open()
        except ConnectionBroken as broken:
            raise RefusedError(
                f"cannot log in and run python3: {broken}; get `ssh {self.destination} python3 -V`"
                " to work, and run this again"
            ) from None
        self.facts = self.call(setup_host.describe)
        self.name = parse_hostname(self.facts["hostname"], "its host name")
        self.config = self.facts["config"]
        data = self.call(setup_host.read_file, RECORD_NAME)
        self.record = read_record(data, f"{self.facts['folder']}/{RECORD_NAME}") if data else None

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        seconds = _LONGER.get(function.__name__, READY_SECONDS)
        with self._lock:
            try:
                if not self._broken:
                    result: T = calls.call(self._connection, seconds, function.__name__, *arguments)
                    return result
            except ErrandFailed as error:
                raise RefusedError(str(error)) from None
            except ConnectionBroken as broken:
                self._broken = f"the login to {self.destination} broke: {broken}; run this again"
        raise RefusedError(self._broken)

    def close(self) -> None:
        if self.login.done() and self._lock.acquire(blocking=False):
            self._broken = "it was interrupted"
            self._connection.close()
            self._lock.release()
        else:
            self._connection.call_off()


class Hosts:
    """Close it."""

    def __init__(self, ssh: Sequence[str]) -> None:
        self.ssh, self.console = ssh, Console()
        self._by_destination: dict[str, Host] = {}
        self._by_name: dict[str, Host] = {}
        self._late_at = time.monotonic() + _PLACE_SECONDS

    def __getitem__(self, destination: str) -> Host:
        destination = destination_of(
            socket.gethostname() if destination == "localhost" else destination
        )
        if destination not in self._by_destination:
            self._by_destination[destination] = Host(destination, self.ssh, self.console)
        return self._by_destination[destination]

    def original(self, host: Host) -> Host:
        """Wait for its login. Of several names for one machine, the first to get here stands."""
        host.login.result()
        first = self._by_name.setdefault(host.name.lower(), host)
        if first.facts["identity"] != host.facts["identity"]:
            raise name_taken(host, first.destination)
        return first

    def answering(self, hosts: list[Host], *, with_late: bool = True) -> Iterator[Host]:
        """Those that let us in, in order, but with the slow ones last."""
        late = []
        for host in hosts:
            while not host.login.done() and time.monotonic() < self._late_at:
                wait([host.login], 0.1)
                if self.console.is_prompting:
                    self._late_at = time.monotonic() + _PLACE_SECONDS
            if not host.login.done():
                late.append(host)
            elif not host.login.exception():
                yield host
        for login in as_completed(by_login := {host.login: host for host in late if with_late}):
            if not login.exception():
                yield by_login[login]

    def each(self, hosts: list[Host], work: Callable[[Host], object]) -> list[Future[bool]]:
        """Side by side. A failure is named at once, and makes that host's result False."""

        def attempt(host: Host) -> bool:
            try:
                work(host)
            except Error as error:
                self.console.fail(f"{host.destination}: {error}")
                return False
            return True

        return [in_thread(partial(attempt, host)) for host in hosts]

    def close(self) -> None:
        wait([in_thread(host.close) for host in self._by_destination.values()])


def name_taken(host: Host, other: str) -> RefusedError:
    return RefusedError(
        f"it calls itself {host.name}, as {other} does; give one of them another host name, or"
        f" take that one out with `slsetup ssh --remove {other}`"
    )
