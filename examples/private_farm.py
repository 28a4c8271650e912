"""Daemons that keep to a temporary folder and a free port, for the demos."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

BIN = Path(sys.executable).parent
LOOPBACK = "127.0.0.1"
START_SECONDS = 60


def free_port(preferred=0):
    try:
        with socket.create_server((LOOPBACK, preferred)) as probe:
            return probe.getsockname()[1]
    except OSError:
        if not preferred:
            raise
        return free_port()


class PrivateFarm:
    def __init__(self, stack):
        self._stack = stack
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="schedload-demo-"))
        self.folder, self.port = Path(folder), free_port()
        self._log = stack.enter_context((self.folder / "log").open("a"))
        self._daemons = []
        # Keep clear of any real farm that this user is set up for.
        for name in [name for name in os.environ if name.startswith(("SCHEDLOAD_", "SLCHOOSED_"))]:
            del os.environ[name]
        os.environ.update(
            SCHEDLOAD_CONFIG=folder, STATE_DIRECTORY=folder, SLCHOOSED_PORT=str(self.port)
        )

    def start(self, program, *words, **options):
        daemon = subprocess.Popen([BIN / program, *words], stderr=self._log, **options)
        self._stack.enter_context(daemon)
        self._stack.callback(daemon.terminate)
        self._daemons.append(daemon)

    def has_lost_a_daemon(self):
        return any(daemon.poll() is not None for daemon in self._daemons)

    def last_logged(self):
        return "\n".join((self.folder / "log").read_text().splitlines()[-30:])


@contextmanager
def private_farm():
    """Leaving this stops the farm's daemons and removes its folder."""
    with ExitStack() as stack:
        yield PrivateFarm(stack)
    print("\nThe daemons are stopped, and their files removed.")
