"""The texts are those of OpenSSH 9.2 and 10, unless they name a wrapper or Python."""

import socket
import subprocess
from contextlib import ExitStack, closing

import pytest

from schedload._system.ssh.failures import judge
from schedload._system.ssh.options import ssh_argv
from tests.daemons import eventually
from tests.sshd import Sshd

CLOSED = "Connection closed by 192.0.2.1 port 22\n"
DROPPED = "kex_exchange_identification: Connection closed by remote host\n"
PROXY_ENDED = DROPPED + "Connection closed by UNKNOWN port 65535\n"
LOGGED_IN = 'Authenticated to a ([192.0.2.1]:22) using "publickey".\r\n'
FULL = "mux_client_request_session: session request failed: Session open refused by peer\n"
REFUSED = "ssh: connect to host a port 22: Connection refused\n"


@pytest.mark.parametrize(
    ("said", "status", "reason", "tries"),
    [
        (CLOSED, 255, "PAM's account check", 3),
        (CLOSED + PROXY_ENDED, 255, "192.0.2.1 port 22 (sshd hung up", 3),
        (FULL + CLOSED, 255, "PAM's account check", 3),
        ("Down for work\n\n" + CLOSED, 255, "Down for work", 3),
        (LOGGED_IN + "Down for work\n", 254, "Down for work", 1),
        (LOGGED_IN, 254, "/etc/nologin", 1),
        (LOGGED_IN, 1, "your shell", 1),
        (LOGGED_IN + "This account is currently not available.\n", 1, "not available", 1),
        ("Your account has expired; please contact your system\n" + CLOSED, 255, "expired", 1),
        ("Password change required but no TTY available.\n", 1, "Password change", 1),
        ("ci@a: Permission denied (publickey).\n", 255, "Permission denied", 1),
        (REFUSED + PROXY_ENDED, 255, "Connection refused", 1),
    ],
)
def test_a_refusal_of_the_user_blames_no_host(said, status, reason, tries):
    failure = judge(said, status)
    assert reason in failure.reason and (failure.is_hosts_fault, failure.tries) == (False, tries)


@pytest.mark.parametrize(
    ("said", "status", "reason", "tries"),
    [
        (DROPPED + CLOSED, 255, DROPPED.strip(), 20),
        (FULL + DROPPED + CLOSED, 255, DROPPED.strip(), 20),
        (LOGGED_IN + PROXY_ENDED, 255, DROPPED.strip(), 20),
        (REFUSED, 255, REFUSED.strip(), 1),
        (FULL + REFUSED, 255, REFUSED.strip(), 1),
        (LOGGED_IN + "stdio forwarding failed\n" + PROXY_ENDED, 255, "stdio forwarding failed", 1),
        (FULL + LOGGED_IN + "sh: python3: not found\n", 127, "sh: python3: not found", 1),
        ("mux_client_request_session: send fds failed\n", 255, "send fds failed", 3),
        ("", 255, "it ended with status 255", 3),
        ("a wrapper's \x1b[2J\n", 1, r"a wrapper's \x1b[2J", 1),
    ],
)
def test_other_failures_are_the_hosts(said, status, reason, tries):
    failure = judge(said, status)
    assert failure.reason.endswith(reason) and "Authenticated" not in failure.reason
    assert (failure.is_hosts_fault, failure.tries) == (True, tries)


def log_in(server):
    argv = [*ssh_argv(server.command.split(), "a", share=True), "true"]
    done = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return judge(done.stderr + done.stdout, done.returncode)[1:]


@pytest.mark.slow(needs="sshd ssh")
def test_an_sshd_at_max_startups_is_tried_many_times(tmp_path):
    with closing(Sshd(tmp_path, settings="MaxStartups 1\n")) as server, ExitStack() as stack:

        def takes_the_only_place():
            other = stack.enter_context(socket.create_connection((server.address, server.port)))
            return other.recv(4) == b"SSH-"

        eventually(takes_the_only_place)
        assert log_in(server) == (True, 20)


@pytest.mark.slow(needs="sshd ssh")
@pytest.mark.parametrize("settings", ["AllowUsers nobody\n", "ForceCommand false\n"])
def test_an_sshd_that_refuses_the_account_is_tried_once(tmp_path, settings):
    with closing(Sshd(tmp_path, settings=settings)) as server:
        assert log_in(server) == (False, 1)
