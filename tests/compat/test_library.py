"""The library's newer calls, with a chooser of the last release."""

import pytest

import schedload
from tests.compat.releases import OLD_CHOOSER
from tests.daemons import PATIENCE, eventually


def test_jobs_and_functions_work_and_sticky_is_refused(cluster, each_client, sshd, monkeypatch):
    monkeypatch.setenv("SCHEDLOAD_SSH", sshd.command)
    OLD_CHOOSER.apply(cluster).start_chooser()
    cluster.add_host("a", 2)
    client = cluster.client()
    assert client.run(["true"], match=lambda host: True).hostname == "a"
    jobs = [client.submit(f"exit {number}", shell=True) for number in range(10)]
    assert [job.result(PATIENCE).returncode for job in jobs] == list(range(10))
    with pytest.raises(schedload.NoHostError, match="function"):
        client.hold(match=lambda host: False, wait=0.1)
    with pytest.raises(schedload.UsageError, match="needs upgrading"):
        client.best(sticky="1h")
    eventually(lambda: not client.holds())
