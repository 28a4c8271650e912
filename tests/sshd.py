"""A real sshd on loopback, with keys and a client configuration of its own."""

import getpass
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from tests.daemons import Daemon, free_port

SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# Gives a test of the fixture `ssh` a second case in the slow tier, where that is the real one.
with_each_ssh = pytest.mark.parametrize(
    "ssh", ["stand-in", pytest.param("OpenSSH", marks=pytest.mark.slow)], indirect=True
)


def shared_connections(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_socket())


def close_shared_connections(folder):
    for path in shared_connections(folder):
        subprocess.run(["ssh", "-F", "none", "-S", path, "-O", "exit", "any"], capture_output=True)


@contextmanager
def runtime_directory():
    """Set XDG_RUNTIME_DIR to a short path, and at the end close the ssh connections there."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, XDG_RUNTIME_DIR=folder),
    ):
        try:
            yield Path(folder)
        finally:
            close_shared_connections(folder)


class Sshd:
    """`command` is an ssh for which every host name is this server, except `down-*`."""

    def __init__(self, folder, *, address="127.0.0.1", settings="", variables=""):
        self.folder = folder = Path(folder)
        self.address = address
        self.port = free_port()
        for name in ("host_key", "user_key"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(keygen, check=True)
        self.host_key = (folder / "host_key.pub").read_text()
        (folder / "known_hosts").write_text("farm " + self.host_key)
        (folder / "home").mkdir()
        (folder / "sshd_config").write_text(
            f"ListenAddress {address}:{self.port}\n"
            f"HostKey {folder}/host_key\n"
            f"AuthorizedKeysFile {folder}/user_key.pub\n"
            # An empty home keeps the user's own shell start-up files out of it.
            f"SetEnv HOME={folder}/home {variables}\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\n"
            f"{settings}LogLevel ERROR\n"
        )
        self.config = folder / "ssh_config"
        self.config.write_text(
            f"Host down-*\n  Port {free_port()}\n"
            f"Host *\n  HostName {address}\n  Port {self.port}\n  User {getpass.getuser()}\n"
            f"  IdentityFile {folder}/user_key\n  IdentitiesOnly yes\n  IdentityAgent none\n"
            f"  HostKeyAlias farm\n  UserKnownHostsFile {folder}/known_hosts\n"
            "  BatchMode yes\n  KexAlgorithms curve25519-sha256\n"
        )
        self.command = f"ssh -F {self.config}"
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        argv = [shutil.which("sshd", path=SYSTEM_PATH), "-D", "-e", "-f", folder / "sshd_config"]
        self.daemon = Daemon(argv, folder / "sshd.log", port=self.port, address=address)

    def logins(self):
        """With `LogLevel INFO` in its settings."""
        return self.daemon.log.count("Accepted publickey")

    def close(self):
        self.daemon.kill()
