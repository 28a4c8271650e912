"""Trying what a job needs on a host: ssh, python3 and the directory."""

from __future__ import annotations

import os
from contextlib import closing

from schedload._cli.doctor.findings import BROKEN, OK, Finding, first_match
from schedload._jobs.ssh_options import is_ssh
from schedload._jobs.ssh_transport import Errands
from schedload._jobs.wrapper import frames
from schedload._model.errors import RefusedError

# Many logins at once cannot share a terminal to ask for passwords.
_UNATTENDED = ("-oBatchMode=yes", "-oConnectTimeout=10")
_TO_LOG_IN = {
    "Host key verification": "ssh there once by hand, or correct its key in known_hosts",
    "Permission denied": "put your key in authorized_keys there, and load it with ssh-add",
    "Could not resolve": "give the host an `address` field, or a name that resolves here",
    "connect to host": "check that its sshd runs, and that this machine can reach it",
    "not found": "install ssh, or correct the `ssh` setting",
}
_OF_PYTHON = ("python3", "Error:")


def check_login(
    ssh: list[str], here: str, directory: str, host: str, address: str | None
) -> Finding:
    words = [*ssh, *_UNATTENDED] if is_ssh(ssh[0]) else ssh
    try:
        with closing(Errands(words, host, address, here)) as errands:
            errands.ask(frames.ENTER, os.fsencode(directory))
    except RefusedError as error:
        cause = str(error).partition(": ")[2]
        if cause.startswith("cannot enter "):
            check, advice = "directory", "mount it there, or give jobs another with --cwd"
        elif any(phrase in cause for phrase in _OF_PYTHON):
            check, advice = "python3", "put python3, 3.6 or newer, on the PATH of an ssh command"
        else:
            check, advice = "ssh", first_match(cause, _TO_LOG_IN, "try `ssh -v HOST true`")
        return Finding(BROKEN, check, cause, advice, (host,))
    return Finding(OK, "ssh", f"ssh, python3 and {directory} work", None, (host,))
