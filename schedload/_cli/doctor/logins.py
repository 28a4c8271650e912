"""Trying what a job needs on a host: ssh, python3 and the directory."""

from __future__ import annotations

import os
from contextlib import closing

from schedload._cli.doctor.findings import Finding, finding
from schedload._jobs.connection import Errands
from schedload._jobs.wrapper import frames
from schedload._model.errors import RefusedError
from schedload._system.ssh.options import is_ssh

# Many logins at once cannot share a terminal to ask for passwords.
_UNATTENDED = ("-oBatchMode=yes", "-oConnectTimeout=10")
# By a phrase that ssh, the shell or Python prints. The first that fits counts.
_CODES = {
    "python3": "no_python",
    "Error:": "no_python",
    "Host key verification": "ssh_host_key",
    "Permission denied": "ssh_denied",
    "Could not resolve": "ssh_unknown_name",
    "connect to host": "ssh_unreachable",
}
_BY_CAUSE = {"errand_failed": "no_directory", "ssh_missing": "ssh_missing"}


def check_login(
    ssh: list[str], here: str, directory: str, host: str, address: str | None
) -> Finding:
    words = [*ssh, *_UNATTENDED] if is_ssh(ssh[0]) else ssh
    try:
        with closing(Errands(words, host, address, here, share=False)) as errands:
            errands.ask(frames.ENTER, os.fsencode(directory))
    except RefusedError as error:
        why = error.fields["why"]
        by_phrase = (code for phrase, code in _CODES.items() if phrase in why)
        code = _BY_CAUSE.get(error.cause) or next(by_phrase, "ssh_fails")
        return finding(code, [host], why=why)
    return finding("login_works", [host], directory=directory)
