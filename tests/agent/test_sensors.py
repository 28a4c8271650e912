import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest
import trio

from schedload._core.features.counter_seats import listing_in
from schedload_agent._collectors.sensors import Sensor, parse_output, report_sensor
from schedload_agent._state import HostState, Rank, Source
from tests.agent.waiting import has_ended, until

EXAMPLES = Path(__file__).parents[2] / "agents/sensors"


def shell(script, **timing):
    return Sensor("probe", ("sh", "-c", script), **timing)


def test_output_is_typed_like_field_words():
    output = b"\xef\xbb\xbfa=1\r\n\n# note\n b = 5.10 \rclass_x=yes\nc=x=\xff"
    assert parse_output(output) == ({"a": 1, "b": "5.10", "class_x": 1, "c": "x=\ufffd"}, [])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('"41.5"', 41.5),
        ("'41.5' # quoted", 41.5),
        ("12 # free", 12),
        ("12# free", 12),
        ("-1.5e3\t#free", "-1.5e3"),
        ("41.50 # as written", "41.50"),
        ('"two # words"', "two # words"),
        ('""', ""),
        ("build #12", "build #12"),
        ("12#3", "12#3"),
        ('"a" or "b"', '"a" or "b"'),
    ],
)
def test_quotes_and_a_comment_are_not_part_of_a_value(text, value):
    assert parse_output(f"a={text}".encode()) == ({"a": value}, [])


@pytest.mark.parametrize(
    "line",
    ["hostname=b", "address=b", "reserved=0", "drained_until=1", "rating=1", "cpus=0", "words"],
)
def test_a_bad_line_is_named_and_the_rest_are_kept(line):
    fields, (fault,) = parse_output(f"a=1\n{line}\n".encode())
    assert fields == {"a": 1}
    assert "line 2" in fault
    assert line.partition("=")[0] in fault


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("exit 3", "status 3"),
        ("yes b=1", "more than 65536 bytes"),
        ("seq 2000 | sed 's/.*/f&=1/'", "the limit is 950"),
    ],
)
async def test_a_failing_sensor_loses_its_fields(tmp_path, nursery, caplog, failure, reason):
    state, broken = HostState(), tmp_path / "broken"
    script = f"echo a=1; if [ -e {broken} ]; then {failure}; fi"
    nursery.start_soon(report_sensor, shell(script, interval=0.01), state)
    await until(lambda: state.field("a"))
    broken.touch()
    await until(lambda: not state.field("a"))
    assert reason in caplog.text and reason in state.listings["faults"][0]
    broken.unlink()
    await until(lambda: state.field("a"))
    assert state.listings["faults"] == []


async def test_a_missing_program_is_named(tmp_path, nursery, caplog):
    nursery.start_soon(report_sensor, Sensor("gone", (f"{tmp_path}/gone",)), HostState())
    await until(lambda: caplog.text)
    assert "sensor gone" in caplog.text
    assert "No such file" in caplog.text


async def test_a_hung_sensor_is_killed_with_its_children(tmp_path, caplog):
    state, pids = HostState(), tmp_path / "pids"
    pids.touch()
    hung = shell(f"echo a=1; sleep 60 & echo $! >> {pids}; wait", interval=0.01, timeout=0.2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(report_sensor, hung, state)
        nursery.start_soon(report_sensor, shell("echo b=2"), state)
        await until(lambda: len(pids.read_text().split()) >= 2 and state.field("b"))
        await until(lambda: has_ended(int(pids.read_text().split()[0])))
        assert state.layers["dynamic"] == {"b": 2}
        nursery.cancel_scope.cancel()
    assert "ran past its timeout of 0.2 s" in caplog.text
    await until(lambda: all(has_ended(int(pid)) for pid in pids.read_text().split()))


async def test_a_sensor_gets_no_token_and_cannot_hide_measured_load(monkeypatch, nursery):
    monkeypatch.setenv("SCHEDLOAD_TOKEN", "secret")
    state = HostState()
    state.publish(Source("dynamic", Rank.MEASURED, "load"), {"report_load": 3})
    script = "echo report_load=0; echo token=${SCHEDLOAD_TOKEN:-none}"
    nursery.start_soon(report_sensor, shell(script), state)
    await until(lambda: state.field("token"))
    assert state.layers["dynamic"] == {"report_load": 3, "token": "none"}


def run_example(tmp_path, command, **tools):
    """Its fields, stderr and status, with each of `tools` a shell script on the PATH."""
    for tool, script in tools.items():
        (tmp_path / tool).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / tool).chmod(0o755)
    argv = [EXAMPLES / command[0], *command[1:]]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(argv, env=env, capture_output=True)
    fields, faults = parse_output(done.stdout)
    assert not faults
    return fields, done.stderr.decode(), done.returncode


def printing(output, status=0):
    return f"printf %s {shlex.quote(output)}; exit {status}"


def flexlm(tmp_path, output, *words, status=0, with_users=False):
    command = ["flexlm", "27000@localhost", *words]
    fields, *rest = run_example(tmp_path, command, lmutil=printing(output, status))
    return {name: fields[name] for name in fields if with_users or "_users" not in name}, *rest


def server(name, daemon="UP v11.19.1"):
    return (
        f"License server status: 27000@{name}\n"
        f"    License file(s) on {name}: /opt/licences/site.dat:\n\n"
        f"  {name}: license server UP (MASTER) v11.19.1\n"
        '  spare: Cannot connect to license server system. (-15,570:115 "Operation now")\n\n'
        f"Vendor daemon status (on {name}):\n\n   snpslmd: {daemon}\nFeature usage info:\n\n"
    )


def usage(feature, issued, used):
    issued, used = (f"Total of {n} license{'s' * (n != 1)}" for n in (issued, used))
    return f"Users of {feature}:  ({issued} issued;  {used} in use)\n\n"


def seats(**features):
    return {
        f"seats_{feature}_{name}": count
        for feature, counts in features.items()
        for name, count in zip(("total", "free"), counts, strict=True)
    }


DAEMON_DOWN = "The desired vendor daemon is down. (-97,121)"
LMSTAT = (
    server("one")
    + usage("vcs", 10, 3)
    + '  "vcs" v2026.03, vendor: snpslmd, expiry: 01-jan-2099\n  floating license\n\n'
    + "    alice desk /dev/pts/1 (v2026.03) (one/27000 101), start Mon 1/5 9:30, 3 licenses\n\n"
    + usage("DC-Ultra", 1, 1)
    + usage("overdrawn", 2, 3)
    + "Users of viewer:  (Uncounted, node-locked)\n\n"
    + "Users of expired:  (Error: 5 licenses, unsupported by licensed server)\n\n"
)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_flexlm_gives_every_counted_feature(tmp_path, newline):
    expected = seats(vcs=(10, 7), DC_Ultra=(1, 0), overdrawn=(2, 0))
    assert flexlm(tmp_path, LMSTAT.replace("\n", newline)) == (expected, "", 0)


@pytest.mark.parametrize("name", ["DC-Ultra", "DC_Ultra"])
def test_flexlm_gives_only_the_listed_features(tmp_path, name):
    assert flexlm(tmp_path, LMSTAT, name, "vcs") == (seats(vcs=(10, 7), DC_Ultra=(1, 0)), "", 0)


@pytest.mark.parametrize(
    ("feature", "reason"),
    [("vc", "does not show it"), ("viewer", "Uncounted"), ("expired", "unsupported")],
)
def test_flexlm_names_a_listed_feature_that_has_no_count(tmp_path, feature, reason):
    fields, said, status = flexlm(tmp_path, LMSTAT.replace("\n", "\r\n"), feature, "vcs")
    assert (fields, status) == (seats(vcs=(10, 7)), 0)
    assert f"no count for {feature}: " in said and reason in said and "\r" not in said


def test_flexlm_says_what_to_do_with_too_many_features(tmp_path):
    output = server("one") + "".join(usage(f"f{n}", 5, 1) for n in range(481))
    fields, said, status = flexlm(tmp_path, output)
    assert (len(fields), status) == (962, 0)
    assert "481 features" in said and "flexlm 27000@localhost FEATURE..." in said
    assert flexlm(tmp_path, output, "f480") == (seats(f480=(5, 4)), "", 0)


@pytest.mark.parametrize(
    ("again", "counts"),
    [
        (usage("vcs", 10, 3), (10, 7)),
        (usage("vcs", 10, 0), (10, 7)),
        (server("one") + usage("vcs", 10, 4), (10, 6)),
        (server("two") + usage("vcs", 5, 1), (15, 11)),
        (server("two", DAEMON_DOWN) + usage("vcs", 5, 0), (10, 7)),
    ],
    ids=["repeated", "another count", "same server", "second server", "second server down"],
)
def test_flexlm_counts_no_seat_twice(tmp_path, again, counts):
    assert flexlm(tmp_path, LMSTAT + again, "vcs")[0] == seats(vcs=counts)


@pytest.mark.parametrize("status", [0, 241])
@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("Error getting status: Cannot connect to license server system. (-15,570:111)", "connect"),
        ("lmgrd is not running: License server machine is down or not responding.", "is down"),
        (server("one", DAEMON_DOWN) + usage("vcs", 10, 0), DAEMON_DOWN),
    ],
    ids=["refused", "server down", "daemon down"],
)
def test_flexlm_fails_when_the_server_is_down(tmp_path, output, reason, status):
    fields, said, status = flexlm(tmp_path, output, status=status)
    assert (fields, status) == ({}, 1)
    assert reason in said


def test_flexlm_gives_no_counts_from_a_run_that_failed(tmp_path):
    said = "flexlm: no counts from 27000@localhost: lmutil ended with status 3\n"
    assert flexlm(tmp_path, usage("vcs", 10, 3), status=3) == ({}, said, 1)


def test_flexlm_reads_one_vendor_daemon_while_another_is_down(tmp_path):
    output = server("one", f"UP v11.19.1\n    cdslmd: {DAEMON_DOWN}") + usage("vcs", 10, 3)
    fields, said, status = flexlm(tmp_path, output, "vcs", "spectre")
    assert (fields, status) == (seats(vcs=(10, 7)), 0)
    assert "spectre" in said and DAEMON_DOWN in said


RESERVED = (
    "\t4 RESERVATIONs for HOST_GROUP farm (one/27000)\n\t1 RESERVATION for GROUP rf (one/27000)\n"
)


def checkout(user, host, handle, more=""):
    return f"    {user} {host} /dev/tty (v1) (one/27000 {handle}), start Mon 1/5 9:30{more}\n"


@pytest.mark.parametrize(
    ("words", "in_use", "free"),
    [
        ("", 6, 0),
        ("--group farm", 6, 4),
        ("vcs --group=farm --group rf", 6, 5),
        ("--group farm,other vcs", 6, 4),
        ("--group farm", 1, 5),  # This server does not count its reservations as in use.
    ],
)
def test_flexlm_counts_the_seats_reserved_for_our_groups_as_free(tmp_path, words, in_use, free):
    output = server("one") + usage("vcs", 6, in_use) + checkout("ann", "a", 1) + RESERVED
    assert flexlm(tmp_path, output, *words.split()) == (seats(vcs=(6, free)), "", 0)


def test_flexlm_refuses_an_unknown_option(tmp_path):
    fields, said, status = flexlm(tmp_path, LMSTAT, "--groups", "farm")
    assert (fields, status) == ({}, 2) and "unknown option --groups" in said


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_flexlm_lists_whose_seats_they_are_where_the_server_says(tmp_path, newline):
    queued = "    bo b /dev/tty (v1) (one/27000 9) queued for 1 license\n"
    output = LMSTAT + usage("idle", 2, 0) + usage("two", 2, 2) + checkout("bo", "b.example", 7)
    output += checkout('c"y', "b", 8, " (linger: 60)") + queued
    fields = flexlm(tmp_path, output.replace("\n", newline), with_users=True)[0]
    assert {name: its for name, its in fields.items() if "_users" in name} == {
        "seats_vcs_users": "alice@desk/101*3",
        "seats_idle_users": "",
        "seats_two_users": "bo@b.example/7 c_y@b/8",
    }


def test_flexlm_lists_more_seats_than_one_field_holds(tmp_path):
    output = server("one") + usage("vcs", 400, 300)
    output += "".join(checkout("ann", f"node{number}", number) for number in range(300))
    listing = listing_in(flexlm(tmp_path, output, with_users=True)[0], "seats_vcs_free")
    assert listing.split() == [f"ann@node{number}/{number}" for number in range(300)]


def terminal(tmp_path, idle_minutes):
    """A stand-in for one, named as from /dev."""
    path = tmp_path / "terminal"
    path.touch()
    os.utime(path, (time.time() - 60 * idle_minutes,) * 2)
    return f"..{path}"


def logins(tmp_path, who, loginctl="exit 1"):
    fields, _, status = run_example(tmp_path, ["logins"], who=printing(who), loginctl=loginctl)
    assert status == 0
    return fields["logins"], fields["class_unattended"]


@pytest.mark.parametrize(("idle_minutes", "unattended"), [(1, 0), (20, 1)])
@pytest.mark.parametrize("service", ["", "sshd"])
@pytest.mark.parametrize("date", ["2026-01-05 09:30", "Jan  5 09:30"])
def test_logins_looks_at_each_terminal(tmp_path, idle_minutes, unattended, service, date):
    who = f"alice    {service} {terminal(tmp_path, idle_minutes)}   {date} (192.0.2.1)\n"
    assert logins(tmp_path, 2 * who) == (1, unattended)


@pytest.mark.parametrize(
    ("who", "expected"),
    [
        ("", (0, 1)),
        ("alice    sshd         Jan  5 09:30 (192.0.2.1)\n", (0, 1)),
        ("alice    :0           Jan  5 09:30 (:0)\n", (1, 0)),
        ("alice    tty7         Jan  5 09:30 (:0)\n", (1, 0)),
        ("alice    seat0        Jan  5 09:30\n", (1, 0)),
    ],
    ids=["nobody", "ssh with no terminal", "X", "X on a console", "a seat, without logind"],
)
def test_logins_that_have_no_terminal_to_look_at(tmp_path, who, expected):
    assert logins(tmp_path, who) == expected


@pytest.mark.parametrize(
    ("session_class", "session_type", "expected"),
    [("user", "tty", (1, 1)), ("user", "wayland", (1, 0)), ("greeter", "x11", (0, 1))],
)
def test_logins_asks_logind_what_is_at_a_seat(tmp_path, session_class, session_type, expected):
    who = f"alice  seat0  Jan  5 09:30\nalice  {terminal(tmp_path, 20)}  Jan  5 09:30\n"
    loginctl = f"""case "$*" in
        show-seat*Sessions*seat0) echo 3;;
        show-session*Class*3) echo {session_class};;
        show-session*Type*3) echo {session_type};;
        show-session*Name*3) echo alice;;
    esac"""
    assert logins(tmp_path, who, loginctl) == expected
