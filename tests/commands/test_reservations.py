"""Reserving and booking hosts, with real daemons."""

import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import schedload
from tests.daemons import PATIENCE, eventually
from tests.secure import Secure

ANN, BOB = ({"LOGNAME": name, "TZ": "Asia/Tokyo"} for name in ("ann", "bob"))


def start_hosts(cluster, *names):
    reporters = [
        cluster.start_reporter(name, "reservable=1", "class_gpu=1", f"cpus={cpus}", wait=False)
        for cpus, name in enumerate(names, 2)
    ]
    cluster.await_hosts(*names)
    return reporters


@pytest.fixture
def lab(farm):
    """The best host is b."""
    start_hosts(farm, "a", "b")
    return farm


def listed(cluster, *words, **options):
    rows = cluster.json("reservations", *words, **options)
    return [(row["hostname"], row["user"]) for row in rows]


def test_mine_selects_the_callers_hosts_in_every_pick_and_listing(lab, monkeypatch):
    lab.run("reserve", "--host", "a", env=ANN)
    chain = "--mine hostnames jobs idle_host_names capacity --cpus 1 best --hold-time 0"
    assert lab.run(*chain.split(), env=ANN).stdout == "a\n2\na a\n2\na\n"
    assert "reserved by bob" in lab.run("best", "--mine", env=BOB, status=1).stderr
    assert lab.run("best", "--hold-time", 0, env=ANN).stdout == "b\n"
    lines = lab.run("--mine", program="rtop", env=ANN).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["HOST", "a", "HOST"]
    monkeypatch.setenv("LOGNAME", "ann")
    client = lab.client()
    assert client.best(mine=True, match=lambda host: True, hold_time=0) == "a"
    with client.schedule([schedload.ResourceReq(mine=True), schedload.ResourceReq()]) as hold:
        assert hold.hostnames == ["a", "b"]
    assert client.hostnames(mine=False) == ["a", "b"]
    client.reserve("b", start="+1d")
    assert len(client.reservations(mine=True, match=lambda host: True)) == 2


def test_a_booking_is_echoed_in_the_callers_zone_listed_and_cancelled(lab):
    later = datetime.now(ZoneInfo("Asia/Tokyo")) + timedelta(days=2)
    start = later.replace(hour=9, minute=30, second=0, microsecond=0)
    day = f"{start:%a %Y-%m-%d}"
    words = "--host", "a", "--from", f"{start:%a} 9:30", "--until", "18:00", "--comment", "timing"
    done = lab.run("reserve", *words, env=ANN)
    assert done.stdout == "" and f"from {day} 09:30 JST until {day} 18:00 JST" in done.stderr
    (row,) = lab.json("reservations")
    assert row["id"] in done.stderr
    assert [row[key] for key in ("hostname", "user", "from", "until", "comment")] == [
        "a", "ann", start.timestamp(), start.timestamp() + 8.5 * 3600, "timing",
    ]  # fmt: skip
    assert f"{start:%Y-%m-%d} 18:00:00  timing" in lab.run("reservations", env=BOB).stdout

    words = "--host", "a", "--from", start.isoformat(), "--for", "1h"
    refusal = lab.run("reserve", *words, env=BOB, status=1).stderr
    assert f"ann's reservation {row['id']}" in refusal
    assert f"next free at {day} 18:00 JST" in refusal
    assert f"ends at {day} 09:30 JST" in lab.run("reserve", "--host", "a", env=BOB).stderr
    assert f"(until {start:%Y-%m-%d} 09:30:00)" in lab.run(program="rhosts", env=BOB).stdout
    assert f"(until {start:%Y-%m-%d} 09:30:00)" in lab.run("status", env=BOB).stdout
    assert listed(lab) == [("a", "bob"), ("a", "ann")]
    assert listed(lab, "--mine", env=ANN) == [("a", "ann")] and not listed(lab, "--host", "b")

    lab.run("release", "--id", lab.json("reservations")[0]["id"], env=BOB)
    assert f"release --id {row['id']}" in lab.run("release", "--host", "a", env=ANN).stderr
    lab.run("release", "--id", row["id"], env=ANN)
    assert "no reservation has the id" in lab.run("release", "--id", row["id"], status=1).stderr
    assert listed(lab) == []
    eventually(lambda: len(lab.client().history(events=True, host="a")) == 5)
    events = [row["event"] for row in lab.client().history(events=True, host="a")]
    assert events == ["join", "book", "reserve", "release", "unbook"]


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("reserve --from 2020-01-01T10:00 --for 1h", "--from is in the past"),
        ("reserve --from +2h --until now", "is not after the start"),
        ("drain --from 3/4", "--from '3/4' is ambiguous"),
        ("reserve --until +1h --for 1h", "only one of --until and --for"),
        ("release --id x --host a", "only one of --id and --host"),
        ("best --wait", "--wait needs a value"),
        ("drain --host n[1-999][1-999]", "the limit is 100,000"),
        ("forget", "forget needs --host"),
        ("reserve --from tomorrow 9:30", "put a time of several words in quotes"),
    ],
)
def test_bad_input_is_refused_before_any_chooser_is_asked(cluster, words, why):
    assert why in cluster.run(*words.split(), status=2).stderr


def test_if_free_is_a_lock(lab):
    racers = [lab.spawn("reserve", "--host", "a", "--if-free") for _ in range(6)]
    assert sorted(racer.wait(PATIENCE) for racer in racers) == [0, 1, 1, 1, 1, 1]
    lab.run("reserve", "--host", "a")
    lab.run("reserve", "--host", "a,b", "--if-free", status=1)
    (row,) = lab.json("reserve", "--host", "b", "--if-free")
    lab.run("release", "--id", row["id"])
    assert lab.run("reserve", "--host", "b,B", "--wait", "1m").stdout == ""


def test_a_reservation_that_its_reporter_is_too_slow_to_store_is_undone(farm):
    (reporter,) = start_hosts(farm, "a")
    farm.run("reserve", "--host", "a", "--for", "1h", env=ANN)
    (before,), client = farm.json("reservations"), farm.client()
    reporter.freeze()
    shortening = farm.spawn("reserve", "--host", "a", "--for", "1m", "--comment=-new", env=ANN)
    eventually(lambda: client.get_host("a").reserved == "new")
    farm.run("reserve", "--host", "a", "--from", "+10m", "--for", "1m", env=BOB, status=1)
    assert shortening.wait(PATIENCE) == 1
    reporter.thaw()
    client.set_stored("a", after=1)
    assert farm.json("reservations") == [before]


def test_a_request_for_several_that_a_crash_cut_short_is_made_whole_when_sent_again(lab):
    wire, period = lab.wire(), {"from": time.time() + 3600, "duration": 60}
    wire.ask({"op": "hello", "version": 1, "role": "client", "user": "ann"})
    wire.ask({"op": "reserve", "host": "b", "id": "once.1", **period})
    wire.ask({"op": "reserve_best", "count": 2, "id": "once", **period})
    assert listed(lab) == [("a", "ann"), ("b", "ann")]


def test_a_booking_by_class_looks_at_its_own_time(lab):
    lab.run("drain", "--host", "a", "--for", "10m")
    lab.run("drain", "--host", "b")
    words = "reserve", "--class", "gpu", "--for", "1h", "--from"
    assert lab.run(*words, "+1d", env=ANN).stdout == "a\n"
    refusal = lab.run(*words, "+1d", env=BOB, status=1).stderr
    assert "no host is free then" in refusal and " JST; it is next free at " in refusal
    shown_end = " ".join(lab.run("reservations", env=BOB).stdout.splitlines()[-1].split()[6:8])
    lab.run(*words, shown_end, env=BOB)


@pytest.mark.parametrize(
    "frame",
    [
        {"op": "reserve", "host": "a", "if_free": True},
        {"op": "reserve", "hosts": ["a", "b"], "from": time.time() + 86400, "duration": 60},
        {"op": "reserve_best", "classes": ["gpu"]},
    ],
)
def test_a_request_that_is_sent_again_reserves_nothing_more(lab, frame):
    made = []
    for _ in range(2):
        wire = lab.wire()
        wire.ask({"op": "hello", "version": 1, "role": "client", "user": "ann"})
        assert wire.ask(frame | {"id": "once"})["op"] == "ok"
        made.append(lab.json("reservations"))
        lab.chooser.restart()
        lab.await_hosts("a", "b")
    assert made[0] and made[0] == made[1]


def test_twenty_users_at_once_get_ten_different_hosts(farm):
    names = [f"gpu{number}" for number in range(10)]
    start_hosts(farm, *names)
    users = [f"user{number}" for number in range(20)]
    farm.chooser.freeze()  # So that they all arrive together.
    commands = [
        farm.spawn("reserve", "--class", "gpu", "--for", "4h", env={"LOGNAME": user})
        for user in users
    ]
    time.sleep(1.5)
    farm.chooser.thaw()
    outputs = [command.communicate(timeout=PATIENCE)[0].strip() for command in commands]
    assert sorted(command.returncode for command in commands) == [0] * 10 + [1] * 10
    winners = {name: user for name, user in zip(outputs, users, strict=True) if name}
    assert sorted(winners) == names
    assert {host.hostname: host.stored["reserved_by"] for host in farm.client().hosts()} == winners


def test_a_selection_takes_the_best_waits_its_turn_and_can_be_booked(lab):
    assert lab.run("reserve", "--class", "gpu", "--for", "1h", env=ANN).stdout == "b\n"
    lab.run("reserve", "--count", 2, env=BOB, status=1)
    lab.run("reserve", "--count", 3, env=BOB, status=3)
    client = lab.client()
    leaver = lab.spawn("reserve", "--host", "b", "--wait")
    eventually(client.holds)
    leaver.kill()
    eventually(lambda: not client.holds())
    waiter = lab.spawn("reserve", "--count", 2, "--for", "1h", "--wait", "5m", env=BOB)
    eventually(client.holds)
    lab.run("release", "--host", "b", env=ANN)
    assert waiter.communicate(timeout=PATIENCE)[0] == "b\na\n"

    first, second = client.reserve(classes="gpu", count=2, start="+2h", duration="1h")
    assert (first["hostname"], second["hostname"]) == ("b", "a")
    with pytest.raises(schedload.NoHostError, match="no other booking at that time"):
        client.reserve(classes="gpu", start="+150m", duration="1h")
    assert client.release(id=first["id"].partition(".")[0])
    assert listed(lab) == [("a", "bob"), ("b", "bob")]


def test_reserve_and_drain_always_give_their_rows(farm, each_client):
    start_hosts(farm, "a", "b")
    client = farm.client()
    made = [*client.reserve("a"), *client.drain("a")]
    made += [*farm.json("reserve", "--host", "b"), *farm.json("drain", "--host", "b")]
    kinds = [(row["hostname"], row["kind"]) for row in made]
    assert kinds == [("a", "reservation"), ("a", "drain"), ("b", "reservation"), ("b", "drain")]
    assert sorted(made, key=str) == sorted(client.reservations(), key=str)
    assert farm.run("reserve", "drain", "--host", "a").stdout == ""


def test_a_selection_that_may_not_be_meant_for_reserve_is_refused(farm):
    start_hosts(farm, "a")
    for words in ["best", "--class", "gpu"], ["hosts", "--match", "cpus"], ["best", "--count", 1]:
        assert "could be meant for reserve or not" in farm.run("reserve", *words, status=2).stderr
    assert farm.json("reservations") == []
    for new in ["reservations"], ["hosts", "--until", "+1h"], ["hosts", "--count", 1]:
        assert farm.run("reserve", "--class", "gpu", *new).stdout.startswith("a\n")
        farm.run("release", "--host", "a")
    assert farm.run("reserve", "--class", "gpu", "best", "--mine").stdout == "a\na\n"


def test_the_owner_is_shown_what_still_runs_and_long_work_is_kept_off(lab):
    lab.run("hold", "--host", "b", "--hold-key", "sim", "--hold-time", "1h", env=BOB)
    lab.run("hold", "--host", "b", "--hold-key", "brief", "--hold-time", "5m", env=BOB)
    told = lab.run("reserve", "--host", "b", "--from", "+30m", "--for", "1h", env=ANN).stderr
    assert "still running on b: bob's hold sim\n" in told
    assert [one["key"] for one in lab.json("reservations")[0]["running"]] == ["sim"]
    told = lab.run("explain", "--host", "b", "--hold-time", "1h", env=BOB).stdout
    assert "on b, ann has booked a reservation" in told
    assert lab.run("explain", "--host", "b", "--timeout", "1h", env=BOB).stdout[:20] == told[:20]
    lab.run("hold_renew", "brief", "--hold-time", "1h", env=BOB, status=1)


def test_max_reservation_caps_all_but_administrators(cluster):
    secure = Secure(cluster, settings={"max_reservation": "2h"})
    start_hosts(cluster, "a")
    for words in ["--for", "3h"], ["--from", "+1d", "--until", "+121m"], ["--count=1", "--for=3h"]:
        assert "may last 2h00m" in cluster.run("reserve", "--host=a", *words, status=1).stderr
    cluster.run("reserve", "--host", "a", "--from", "+1d", "--for", "2h")
    with pytest.warns(RuntimeWarning, match="by max_reservation"):
        assert cluster.client().reserve("a")[0]["until"]
    admin = cluster.client(token=secure.tokens["admin"])
    admin.reserve("a", start="+2d", duration="1w")
    lengths = [row["until"] - row["from"] for row in admin.reservations()]
    assert lengths == pytest.approx([7200, 7200, 7 * 86400], abs=1.1)


def test_a_host_that_is_down_can_be_booked_and_released(farm):
    (reporter,), client = start_hosts(farm, "a"), farm.client()
    farm.run("reserve", "--host", "a")
    reporter.kill()
    eventually(lambda: not client.hostnames())
    farm.run("release", "--host", "a")
    assert "not connected" in farm.run("reserve", "--host", "a", status=1).stderr
    farm.run("reserve", "--host", "a", "--from", "+1d", env=ANN)
    reporter.start()
    eventually(lambda: '"reserved": 0' in (farm.folder / "stored-a.json").read_text())
    assert listed(farm) == [("a", "ann")]
