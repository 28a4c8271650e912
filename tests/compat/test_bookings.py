"""Bookings and lists of hosts, among programs of the last release."""

import time

from tests.compat.releases import NEW, NEW_CHOOSER, OLD, OLD_CHOOSER
from tests.daemons import eventually

ANN, BOB = {"LOGNAME": "ann"}, {"LOGNAME": "bob"}


def test_an_old_reporter_keeps_a_booking_and_an_old_client_sees_the_host_as_reserved(cluster):
    NEW_CHOOSER.apply(cluster).start_chooser()
    cluster.start_reporter("a", "reservable=1")
    cluster.command_bin = NEW
    (booking,) = cluster.json("reserve", "--host=a", "--from=+2s", "--for=1h", env=ANN)
    cluster.run("reserve", "--host=a", "--from=+2h", "--for=1h", env=ANN)
    cluster.command_bin = OLD
    eventually(lambda: booking["id"] in (cluster.folder / "stored-a.json").read_text())
    (host,) = cluster.json("hosts")
    assert (host["reserved_by"], host["reserved_until"]) == ("ann", booking["until"])
    assert "Reserved: ann at" in cluster.run("hosts").stdout
    cluster.run("best", status=1)
    assert "already reserved" in cluster.run("reserve", "--host=a", env=BOB, status=1).stderr
    cluster.run("release", "--host=a", env=ANN)
    cluster.run("reserve", "--host=a", "--for=3h", env=BOB, status=1)
    cluster.run("reserve", "--host=a", env=BOB)
    assert cluster.json("hosts")[0]["reserved_until"] < time.time() + 7200


def test_an_old_chooser_is_sent_nothing_that_it_would_ignore(cluster):
    OLD_CHOOSER.apply(cluster).start_chooser()
    cluster.start_reporter("a", "reservable=1")
    for words in (
        "best --mine", "hosts --mine", "hosts --all", "hosts --host a,a", "reservations",
        "reserve --host a --if-free", "reserve --host a --from +1h", "reserve --host a --until +1h",
        "reserve --count 1", "reserve --host a --wait 1", "reserve --host a,a", "release --id x",
        "drain --host a --from +1h", "drain --host a --wait", "forget --host a",
    ):  # fmt: skip
        assert "needs upgrading" in cluster.run(*words.split(), status=2).stderr, words
    (host,) = cluster.json("hosts")
    assert not host["reserved"] and not host["drained"]
    assert "\na " in cluster.run("--once", program="rtop").stdout
