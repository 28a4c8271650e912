"""What a new reservation or drain may replace, and the limits on them, with real daemons."""

import pytest

from tests.commands.test_reservations import start_hosts
from tests.daemons import eventually
from tests.secure import Secure


def comments(cluster):
    return [(row["comment"], row["until"] is not None) for row in cluster.json("reservations")]


@pytest.mark.parametrize("is_down", [False, True])
def test_the_longer_drain_stands_with_its_comment(farm, is_down):
    (reporter,), client = start_hosts(farm, "a"), farm.client()
    farm.run("drain", "--host", "a", "--for", "1h", "--comment", "slow")
    done = farm.run("drain", "--host", "a", "--comment", "bad disk")
    assert "this replaces" in done.stderr and "(slow)" in done.stderr
    if is_down:
        reporter.stop()
        eventually(lambda: not client.hostnames())
    for words in ["--for", "1m", "--comment", "reboot"], []:
        done = farm.run("drain", "--host", "a", *words)
        assert "with no end (bad disk) stands" in done.stderr
    with pytest.warns(RuntimeWarning, match="stands"):
        assert client.drain("a", duration=60) == client.reservations()
    assert comments(farm) == [("bad disk", False)]
    farm.run("drain", "--host", "a", "--comment", "disk ordered")
    assert comments(farm) == [("disk ordered", False)]


def test_a_reservation_says_what_it_replaces(farm):
    start_hosts(farm, "a")
    said = farm.run("reserve", "--host", "a", "--for", "5d", "--comment", "week").stderr
    assert "replaces" not in said
    said = farm.run("reserve", "--host", "a", "--for", "2h", "--comment", "evening").stderr
    assert "on a this replaces" in said and "(week), and ends sooner" in said
    assert "(evening)" in farm.run("reserve", "--host", "a", "--for", "3h").stderr
    with pytest.warns(RuntimeWarning, match="replaces .* ends sooner"):
        farm.client().reserve("a", duration="1h")


def test_limits_bind_a_list_a_selection_and_adjoining_bookings(cluster):
    secure = Secure(cluster, settings={"max_reservation": "1h", "user_limit": {"gpus": 4}})
    env = {"SCHEDLOAD_TOKEN": secure.slcreds("add", "ann")}
    names = [f"g{number}" for number in range(1, 6)]
    for name in names:
        cluster.start_reporter(name, "reservable=1", "class_gpu=1", "gpus=1", wait=False)
    cluster.await_hosts(*names)

    gpu = "best", "--gpus", 1, "--hold-key", "k", "--hold-time", 60

    def refusal(*words):
        return cluster.run(*words, env=env, status=1).stderr

    assert "limited to gpus = 4" in refusal("reserve", "--class", "gpu", "--count", 5)
    assert comments(cluster) == []
    assert "1 of 5 hosts failed" in refusal("reserve", "--host", "g[1-5]")
    assert len(comments(cluster)) == 4
    assert "limited to gpus = 4" in refusal("reserve", "--class", "gpu")
    assert "limited to gpus = 4" in refusal(*gpu)
    cluster.run(*gpu, "--mine", env=env)
    (first,) = cluster.json("reserve", "--host", "g1", "--from", "+1d", "--for", "1h", env=env)
    said = refusal("reserve", "--host", "g1", "--from", first["until"], "--for", "1h")
    assert "max_reservation" in said and first["id"] in said


def test_forget_goes_to_every_chooser_and_warns_of_one_that_is_away(cluster):
    cluster.add_standby_ports(2)
    choosers = [cluster.start_chooser() for _ in range(3)]
    clients = [cluster.client(dhost=f"127.0.0.1:{one.port}") for one in choosers]
    (reporter,) = start_hosts(cluster, "a")
    eventually(lambda: all(client.hostnames() for client in clients))
    reporter.stop()
    eventually(lambda: not any(client.hostnames() for client in clients))
    clients[0].forget("a")
    choosers[2].stop()
    (warning,) = cluster.run("forget", "--host", "a").stderr.splitlines()
    assert f"127.0.0.1:{choosers[2].port} may need this" in warning
    assert clients[1].hosts(all=True) == []
    assert "unknown host" in cluster.run("forget", "--host", "a", status=1).stderr
