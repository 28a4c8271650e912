"""Explanations, claims and odd hosts, with a real chooser."""

import math
import resource

import msgpack
import pytest

import schedload
from tests.daemons import hello


def connect(farm, user):
    wire = farm.wire()
    assert (
        wire.ask({"op": "hello", "version": 1, "role": "client", "user": user})["op"] == "welcome"
    )
    return wire


def start_waiter(farm, user, key, **part):
    wire = connect(farm, user)
    wire.send({"op": "pick", "parts": [part], "hold_key": key, "wait": 600})
    assert wire.receive()["op"] == "waiting"


def explain(farm, *words):
    return farm.run("explain", *words, env={"LOGNAME": "me"}).stdout


def claim(farm, *holds):
    beat = {"op": "beat", "session": "s", "serial": 1, "holds": list(holds), "pending": []}
    return connect(farm, "owner").ask(beat)


def claimed(key, slot=None, **details):
    """An owner's record of a hold that another chooser granted."""
    return {"hold_key": key, "epoch": "old", "slots": [{"host": "a"} | (slot or {})]} | details


def test_parts_that_can_never_fit_together_fail_without_waiting(farm):
    farm.add_host("a", 4)
    with pytest.raises(schedload.NoMatchError):
        farm.client().schedule([schedload.ResourceReq(cpus=4)] * 2, wait=1)


def test_explain_with_the_key_of_a_hold_that_fills_the_host_agrees_with_best(farm):
    farm.add_host("a", 4)
    client, request = farm.client(), {"cpus": 4, "hold_key": "k", "hold_time": "1h"}
    client.best(**request)
    assert client.explain(**request)["text"].startswith("best would pick a")
    assert [hold["key"] for hold in client.holds()] == ["k"]
    assert client.best(**request) == "a"


@pytest.mark.parametrize("user", ["me", "other"])
def test_explain_with_a_waiters_key_gives_that_waiters_reason(farm, user):
    farm.add_host("a", 4, dynamic={"report_load": 1})
    start_waiter(farm, user, "first", cpus=4)
    start_waiter(farm, user, "second", cpus=4)
    told = explain(farm, "--hold-key", "second")
    assert "needs 4 free CPUs" in told and "2nd in line" in told


def test_the_callers_own_key_goes_before_another_users_waiter(farm):
    farm.add_host("a", 4, dynamic={"report_load": 2})
    start_waiter(farm, "other", "waits", cpus=4)
    start_waiter(farm, "me", "waits", cpus=3)
    assert "needs 3 free CPUs" in explain(farm, "--hold-key", "waits")
    start_waiter(farm, "other", "holds", cpus=4)
    assert connect(farm, "me").ask({"op": "pick", "hold_key": "holds"})["op"] == "ok"
    told = explain(farm, "--hold-key", "holds")
    assert "best would pick a" in told
    assert "in line" not in told and "no waiter has" not in told


def test_explain_says_when_no_waiter_has_the_key(farm):
    farm.add_host("a")
    assert "no waiter has the key typo" in explain(farm, "--hold-key", "typo")


def test_explain_for_one_host_names_no_other(farm):
    farm.add_host("wanted", dynamic={"report_load": 4})
    farm.add_host("bystander")
    told = explain(farm, "--host", "wanted", "--cpus", "2")
    assert "nearest miss: wanted" in told and "bystander" not in told


@pytest.mark.parametrize("clock", [5e-324, 0.5])
def test_a_max_clock_between_0_and_1_is_refused_in_a_hello_and_in_a_report(farm, clock):
    farm.add_host("good")
    refusal = farm.wire().ask(hello("odd", 1, max_clock=clock))
    assert refusal and "max_clock" in refusal.get("message", "")
    report = {"op": "report", "const": {"max_clock": clock}, "ping": True}
    assert "max_clock" in farm.add_host("later", 1).ask(report).get("message", "")
    assert farm.client().best() == "good"


def test_a_retry_that_a_full_disk_refuses_leaves_the_old_hold(farm):
    farm.add_host("a")
    client = farm.client()
    client.best(hold_key="k", hold_time="1h", cpus=2)

    def held():
        return [(hold["key"], hold["load"]) for hold in client.holds()]

    resource.prlimit(farm.chooser.pid, resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
    with pytest.raises(schedload.RefusedError, match="cannot write its store"):
        client.best(hold_key="k", hold_time="1h", cpus=3)
    assert held() == [("k", 2)]
    assert client.capacity() == 2
    resource.prlimit(farm.chooser.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    client.best(hold_key="later", hold_time="1h")
    farm.chooser.restart()
    assert sorted(held()) == [("k", 2), ("later", 1)]


def test_a_claim_may_say_when_its_process_began_in_any_plain_form(farm):
    farm.add_host("a")
    forms = [None, 12, 1.5, "boot-7", ["boot-7", 12]]
    holds = [claimed(f"k{n}", {"pid": 1, "born": born}) for n, born in enumerate(forms)]
    assert claim(farm, *holds)["lost"] == []
    rows = sorted(farm.json("holds"), key=lambda row: row["key"])
    assert [row["slots"][0]["born"] for row in rows] == forms


BAD_BORN = [b"x", [b"x"], {"a": 1}, [[1]], math.nan, math.inf, msgpack.ExtType(1, b"x")]
BAD_CLAIMS = {
    "born": [{"slot": {"pid": 1, "born": born}} for born in BAD_BORN],
    "long born": [{"slot": {"pid": 1, "born": born}} for born in ("x" * 5000, [1] * 5000)],
    "slot": [
        {"slot": {"load": -1}},
        {"slot": {"load": math.nan}},
        {"slot": {"mem": b"x"}},
        {"slot": {"gpus": "x"}},
        {"slot": {"cpu_set": [-1]}},
        {"slot": {"use": 5}},
        {"slot": {"host": "-oProxyCommand"}},
        {"slot": {"host": None}},
        {"slots": []},
        {"slots": [{"host": "a"}, 5]},
    ],
    "option": [{"hold_time": "soon"}, {"age": math.nan}, {"comment": b"x"}, {"priority": [1]}],
}


@pytest.mark.parametrize("kind", BAD_CLAIMS)
def test_an_invalid_claim_is_lost_and_affects_nothing_else(farm, kind):
    farm.add_host("a")
    bad = [claimed(f"bad{n}", **details) for n, details in enumerate(BAD_CLAIMS[kind])]
    answer = claim(farm, claimed("before"), *bad, claimed("after"))
    assert sorted(answer.get("lost", ())) == sorted(hold["hold_key"] for hold in bad), answer
    assert sorted(row["key"] for row in farm.json("holds")) == ["after", "before"]
    assert farm.client().capacity() == 2


def test_a_claim_on_an_invented_host_changes_nobody_elses_answers(farm):
    farm.add_host("a", 4)
    assert claim(farm, claimed("k", {"host": "invented"}))["op"] == "ok"
    farm.run("best", "--cpus", "5", status=3)
    assert "unknown host invented" in farm.run("best", "--host", "invented", status=3).stderr
    assert [row["hostname"] for row in farm.json("status")["hosts"]] == ["a"]
    assert "invented" not in farm.run("status").stdout


def test_only_an_exclusive_grant_is_logged(farm):
    farm.add_host("a", gpus=1)
    client = farm.client()
    client.best(hold_key="plain", hold_time=60)
    client.best(hold_key="device", hold_time=60, gpus=1)
    assert " holds a as device\n" in farm.chooser.log and "as plain" not in farm.chooser.log


def test_every_command_with_a_match_refuses_a_slip(farm):
    farm.add_host("a", rack="b2", reservable=1)
    for command in "best", "explain", "capacity", "hosts", "ps", "jobs", "reserve":
        done = farm.run(command, "--match", "rack != b2", status=2)
        assert 'put it in quotes: "b2"' in done.stderr
    for command, status in ("best", 3), ("capacity", 2), ("hosts", 2):
        done = farm.run(command, "--match", 'hostnme == "a"', status=status)
        assert "did you mean hostname?" in done.stderr


def test_a_waiter_and_those_who_ask_about_it_hear_one_reason(farm):
    farm.add_host("a", 4, dynamic={"report_load": 1})
    wire = connect(farm, "me")
    wire.send(
        {"op": "pick", "parts": [{"cpus": 4}], "hold_key": "k", "wait": 600, "progress": True}
    )
    assert wire.receive()["reason"] == "waiting for 4 free CPUs"
    assert "in line, waiting for 4 free CPUs" in explain(farm, "--hold-key", "k")
