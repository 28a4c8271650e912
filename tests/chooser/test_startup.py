"""Starting while a port or the store is still in use."""

import errno
import os
import socket
from contextlib import closing

import pytest

from schedload._chooser.startup import NotYetError, is_systemd_service, listening_error
from schedload._chooser.storage.sqlite import SqliteStore
from tests.daemons import BIN, eventually, free_port


def test_a_service_waits_for_its_port_its_metrics_port_and_its_store(cluster):
    port, metrics, state = cluster.ports[0], free_port(), cluster.folder / "state"
    (cluster.folder / "chooser.yaml").write_text(f"metrics: {{port: {metrics}}}")
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
        socket.create_server(("127.0.0.1", port)) as on_port,
        socket.create_server(("127.0.0.1", metrics)) as on_metrics,
    ):
        systemd.bind(f"\0schedload-{port}")
        systemd.settimeout(30)
        with closing(SqliteStore(str(state))):
            chooser = cluster.start_daemon(
                [BIN / "slchoosed", "--port", port, "--state-dir", state],
                env=os.environ | {"NOTIFY_SOCKET": f"@schedload-{port}"},
            )
            eventually(lambda: "cannot listen" in chooser.log)
            on_port.close()
            eventually(lambda: "cannot serve metrics" in chooser.log)
            on_metrics.close()
            eventually(lambda: "another slchoosed" in chooser.log)
        assert systemd.recv(100) == b"READY=1"
    assert cluster.json("holds") == [] and chooser.log.count("trying again") == 3


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"INVOCATION_ID": "a"}, False),
        ({"NOTIFY_SOCKET": "@a"}, True),
        ({"NOTIFY_SOCKET": "@a", "SYSTEMD_EXEC_PID": "0"}, False),
        ({"NOTIFY_SOCKET": "@a", "WATCHDOG_PID": "0"}, False),
        ({"SYSTEMD_EXEC_PID": "{pid}"}, True),
    ],
)
def test_a_terminal_that_inherits_systemds_variables_is_no_service(
    monkeypatch, variables, expected
):
    pid = os.getpid()
    monkeypatch.setattr(os, "environ", {key: one.format(pid=pid) for key, one in variables.items()})
    assert is_systemd_service() == expected


@pytest.mark.parametrize(
    ("error", "may_pass"),
    [
        (OSError(errno.EADDRNOTAVAIL, "not up"), True),
        (socket.gaierror(socket.EAI_AGAIN, "no name server yet"), True),
        (OSError(errno.EACCES, "a privileged port"), False),
    ],
)
def test_only_what_may_pass_is_waited_for(error, may_pass):
    assert isinstance(listening_error("listen", error), NotYetError) == may_pass
