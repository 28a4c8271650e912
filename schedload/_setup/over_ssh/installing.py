"""Getting this release into each home, once."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from schedload._jobs.connection import READY_SECONDS
from schedload._jobs.wrapper import setup_host, setup_releases
from schedload._model.units import format_size
from schedload._setup.over_ssh import bundle
from schedload._setup.over_ssh.hosts import Host

# Each one that is being sent takes memory here.
_SENDING_AT_ONCE = 32


class Installer:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.bundle = bundle.Bundle()
        self._sending = threading.Semaphore(_SENDING_AT_ONCE)
        self._locks: dict[tuple[str, str], threading.Lock] = {}

    @contextmanager
    def turn(self, host: Host, work: str) -> Iterator[None]:
        """Hosts that share a home take turns at that work, but do not wait long for one another."""
        home = host.call(setup_host.make_folder)
        lock = self._locks.setdefault((home, work), threading.Lock())
        has_lock = lock.acquire(timeout=READY_SECONDS)
        try:
            yield
        finally:
            if has_lock:
                lock.release()

    def _send(self, host: Host, release: str, python: dict[str, str], *, is_whole: bool) -> bool:
        archives = self.bundle.archives(with_dependencies=is_whole)
        size = format_size(sum(map(len, archives.values())))
        rest = "" if is_whole else ", and the rest from its package index"
        common = release, python["path"], archives, bundle.CHECK
        with self._sending:
            host.say(f"installing for Python {python['version']}: {size} from here{rest}")
            if is_whole:
                return host.call(setup_releases.install, *common)
            host.call(setup_releases.install_from_index, *common, self.bundle.requirements)
            return True

    def install(self, host: Host, python: dict[str, str]) -> str:
        """With what `choose_python` gave. Return the name of the release there."""
        release = f"{self.bundle.release}-{python['mark']}"
        is_alike = python["abi"] == bundle.ABI and self.bundle.has_dependencies
        with self.turn(host, release):
            if host.call(setup_releases.claim, release):
                host.say("its home has this release already")
            elif not (is_alike and self._send(host, release, python, is_whole=True)):
                self._send(host, release, python, is_whole=False)
        return release
