"""Each operation, aimed at one account's things by that account and by everybody else."""

import socket
import time

import pytest

from schedload._chooser.ops.table import OPERATIONS
from tests.accounts import OTHER, OWNER, as_account, needs_root
from tests.daemons import eventually, hello
from tests.identity.callers import ask, greet, wire_of

pytestmark = needs_root

# Who may ask: anyone; any proved user, on things of their own; only the owner of the thing; or
# only an administrator.
ANYONE, EACH_USER, ITS_OWNER, ADMIN = "anyone", "each user", "its owner", "an administrator"
LISTINGS = """explain capacity away ps history reservations hosts slots processes holds gpus
    counters shares health usage usage_samples status ping logins app_figures"""
HASH = "0" * 64


def cases(things):
    """The owner's are tried in this order, so those that end something come last."""
    job, pid, session = {"id": things["job"]}, {"host": "a", "pid": things["pid"]}, {"session": "s"}
    theirs, fields = {"key": "k", "user": OWNER}, {"host": "a", "fields": {"address": "elsewhere"}}
    later = {"from": time.time() + 9e5, "duration": 60}
    start = {"id": "j", "command": "x", "serial": 1, "copies": things["copies"]}
    return [
        *((op, ANYONE, {}) for op in LISTINGS.split()),
        ("find_job", ANYONE, job),
        ("pick", ANYONE, {}),
        ("pick", EACH_USER, {"hold_key": "k", "hold_time": 1}),
        ("pick", ADMIN, {"hold_key": "first", "priority": -1}),
        ("beat", EACH_USER, session | {"holds": [], "pending": [], "serial": 9}),
        ("attach", EACH_USER, {"key": "k", "pid": things["pid"]}),
        ("job_results", EACH_USER, {"job": things["job"]}),
        ("start_job", EACH_USER, session | {"key": "k", "serial": 1, "epoch": "e", "job": start}),
        ("start_failed", EACH_USER, {"key": "none", "rank": 0}),
        ("end_job", EACH_USER, job | session | {"endings": [{"rank": 0, "reason": "lost"}]}),
        ("plans", EACH_USER, session | {"submitter": "s", "ended": [job]}),
        ("promote", EACH_USER, {"id": "none"}),
        ("batch_round", EACH_USER, session),
        ("reserve", EACH_USER, {"host": "a", **later}),
        ("reserve_best", EACH_USER, {"id": "r", "classes": ["none"]}),
        ("log_in", EACH_USER, {"sha256": HASH, "resume": bytes(16)}),
        ("make_link", EACH_USER, {"sha256": HASH[1:] + "1"}),
        ("redeem_link", EACH_USER, {"sha256": HASH}),
        ("force_release", ADMIN, theirs),
        *((op, ADMIN, {"host": "a"}) for op in ("drain", "undrain", "forget", "health_reset")),
        *((op, ADMIN, fields) for op in ("set_stored", "set_const")),
        ("backup", ADMIN, {}),
        ("batch_round", ADMIN, session | {"picks": [{"hold_key": "first", "priority": -1}]}),
        ("fixed_load", ITS_OWNER, pid | {"load": 1}),
        ("cmnd_comment", ITS_OWNER, pid | {"comment": "mine"}),
        ("hold_renew", ITS_OWNER, theirs | {"hold_time": 1}),
        ("hold_release", ITS_OWNER, theirs),
        ("batch_round", ITS_OWNER, session | {"ends": [theirs]}),
        ("release", ITS_OWNER, {"host": "reserved"}),
        ("change_booking", ITS_OWNER, {"id": things["booking"], "duration": 7200}),
        ("cancel_booking", ITS_OWNER, {"id": things["booking"]}),
        ("cancel", ITS_OWNER, job | {"signal": "SIGTERM"}),
        ("cancel", ITS_OWNER, job),
    ]


@pytest.fixture
def things(any_farm, spawn):
    farm = any_farm
    farm.start_reporter("reserved", "reservable=1")
    farm.start_reporter(here := socket.gethostname(), fake=False)
    farm.run("hold", "--hold-key", "k", "--hold-time", "1h", "--host", "a", account=OWNER)
    farm.run("reserve", "--host", "reserved", account=OWNER)
    (booking,) = farm.json("reserve", "--host", "a", "--from", "+1d", "--for", "1h", account=OWNER)
    farm.spawn("run", "--host", here, "--", "sleep", "600", account=OWNER, cwd="/")
    (job,) = eventually(lambda: [row for row in farm.client().ps() if row["elapsed"]])
    copy = dict.fromkeys(("rank", "uid"), 0) | {"namespace": "n"}
    copy |= dict.fromkeys(("pid", "born", "session", "session_born"), 1)
    process = spawn(*as_account(OWNER), "sleep", "600")
    return {"job": job["id"], "pid": process.pid, "booking": booking["id"], "copies": [copy]}


def owners_things(client):
    held = [(row["key"], (row["expires_in"] or 1e9) > 3000, *row["jobs"], row["user"])
            for row in client.holds()]  # fmt: skip
    jobs = [(row["id"], row["state"], row["user"]) for row in client.ps()]
    booked = [(row["id"], row["until"], row["user"]) for row in client.reservations()]
    hosts = [(one.get("address"), one.get("drained"), OWNER) for one in client.hosts()]
    return [row for row in (*held, *jobs, *booked, *hosts) if row[-1] == OWNER]


def test_each_operation_as_its_owner_another_user_the_shared_token_and_a_reporter(any_farm, things):
    farm, has_tokens = any_farm, bool(any_farm.client_settings)
    assert {op for op, _, _ in cases(things)} == set(OPERATIONS)
    client = farm.client()
    before = owners_things(client)
    assert len(before) == 8

    def refusal(op, arguments, account=None, **hello):
        answer = ask(farm, {"op": op, **arguments}, account, user=OWNER, **hello)
        assert answer.get("code") not in ("usage", "protocol"), (op, answer)
        is_no_link = op == "redeem_link" and answer.get("cause") == "login_unknown"
        return answer["cause"] if answer.get("code") == "auth" and not is_no_link else None

    for op, who, arguments in cases(things):
        # With no credentials, a relay that names no visitor proves nobody.
        unproved = refusal(op, arguments, **({} if has_tokens else {"relay": True}))
        assert (unproved is None) == (who == ANYONE), (op, unproved)
        other = refusal(op, arguments, OTHER)
        assert other == (None if who in (ANYONE, EACH_USER) else "not_admin"), (op, other)
        for role in ("reporter", "voucher") if has_tokens else ():
            assert refusal(op, arguments, token=farm.secure.tokens[role]) == "token_role", op
        reporter = wire_of(farm)
        token = farm.reporter_settings.get("token")
        assert reporter.ask(hello(f"r-{op}-{who}".replace(" ", "-")) | {"token": token})["version"]
        assert reporter.ask({"op": op, **arguments})["code"] == "protocol"
        eventually(lambda: owners_things(client) == before)

    for op, who, arguments in cases(things):
        assert refusal(op, arguments, OWNER) == ("not_admin" if who == ADMIN else None), op
    for op, _, arguments in cases(things):
        assert refusal(op, arguments, token=has_tokens and farm.secure.tokens["admin"]) is None, op
    eventually(lambda: not set(owners_things(client)) & set(before[:5]))


@pytest.mark.parametrize(
    ("request_", "is_plain"),
    [
        ({}, True),
        ({"sticky": 28800, "hold_time": 60, "wait": 5, "comment": "mine", "app": "vcs"}, True),
        ({"parts": [{"match": "cpus > 1", "rating": "pack", "hold_load": 0}]}, True),
        *(({key: value}, False) for key, value in {"hold_key": "k", "hold_time": 61}.items()),
        ({"session": "s", "serial": 1}, False),
        ({"account": "default"}, False),
        ({"parts": [{}, {}]}, False),
        *(
            ({"parts": [part]}, False)
            for part in (
                *({key: 2} for key in ("cpus", "mem", "gpus", "count", "hold_load")),
                {"hold_load": -1},
                {"gpu_mem": "8G"},
                {"gpu_model": "T4"},
                {"bind": True},
                {"use": "seat=1"},
            )
        ),
    ],
)
def test_the_shared_token_alone_makes_only_a_plain_pick(secure, request_, is_plain):
    cluster = secure.cluster
    host = secure.wire()
    host.ask(hello("a", 8) | {"token": secure.tokens["reporter"]})
    wire, welcome = greet(cluster, user=OWNER)
    assert (welcome["user"], welcome["proved"]) == (OWNER, False)
    answer = wire.ask({"op": "pick", **request_})
    assert answer.get("cause") == (None if is_plain else "not_proved"), answer
    assert [row["user"] for row in cluster.client().holds()] == [OWNER + "?"] * is_plain
