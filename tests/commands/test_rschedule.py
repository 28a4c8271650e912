import json
import os
import pty
import select
import socket
import subprocess
import sys
from collections import Counter

import pytest

from schedload._cli.commands import every_command
from schedload._cli.parse import CommandLine
from schedload._model.errors import UsageError
from tests.daemons import BIN, PATIENCE, eventually

HOSTILE = "a\nb\x1b[31m[bold]"


def parsed(text):
    line = CommandLine()
    line.read(text.split())
    return line.chain, line.values


@pytest.mark.parametrize(
    ("text", "chain", "values"),
    [
        ("--host a release reserve", [("release", None), ("reserve", None)], {"host": "a"}),
        (
            "allow-class gpu deny_class class_sim",
            [("allow_class", {"class_gpu": 1}), ("deny_class", {"class_sim": 0})],
            {},
        ),
        ("allow_class hosts", [("allow_class", {"class_hosts": 1})], {}),
        ("best --hold_key=k --load -1", [("best", None)], {"hold_key": "k", "hold_load": -1}),
        ("reserve --comment -quiet", [("reserve", None)], {"comment": "-quiet"}),
        ("hosts --no-allow-reserved", [("hosts", None)], {"allow_reserved": False}),
        ("hosts -noallow-reserved", [("hosts", None)], {"allow_reserved": False}),
        ("--kill loads", [("loads", None)], {"kill": ""}),
        ("--kill 9 loads", [("loads", None)], {"kill": "9"}),
        ("loads --kill TERM", [("loads", None)], {"kill": "TERM"}),
        (
            "set_stored a=1 b=1.10 hosts",
            [("set_stored", {"a": 1, "b": "1.10"}), ("hosts", None)],
            {},
        ),
        ("run -- ls --help", [("run", ["ls", "--help"])], {}),
    ],
)
def test_command_lines(text, chain, values):
    assert parsed(text) == (chain, values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "name a command"),
        ("bets", "did you mean best"),
        ("best --cla sim", "unknown option --cla"),
        ("--host a release --host b reserve", "--host is given twice"),
        ("best --mem", "--mem needs a value"),
        ("best --mem -4G", "--mem must be a size"),
        ("best --cpus lots", "--cpus must be a number"),
        ("best --count 0", "--count must be at least 1"),
        ("best --use vcs=-1", "vcs must be at least 0"),
        ("reserve best --match cpus>", "bad expression"),
        ("reserve set_stored load_limit=lots", "load_limit must be a number"),
        ("set_stored reserved=1", "changed by reserve"),
        ("drain --class sim", "--class means nothing to drain"),
        ("fixed_load", "needs PID"),
        ("cmnd_comment 5", "needs --comment"),
        ("run make", "put `--` before"),
        ("restart_chooser", "systemctl restart slchoosed"),
    ],
)
def test_bad_command_lines(text, message):
    with pytest.raises(UsageError, match=message):
        parsed(text)


def test_every_command_has_help_with_an_example(capsys):
    from schedload._cli.main import rschedule

    for name in every_command():
        assert rschedule([name, "--help"]) == 0
        example = capsys.readouterr().out.split("example:\n")[1].splitlines()[0]
        assert "rschedule" in example and name in example.replace("-", "_")


@pytest.mark.parametrize(
    "program",
    [
        "rschedule",
        "rhosts",
        "rloads",
        "rtop",
        "slchoosed",
        "slreportd",
        "slcreds",
        "slrsh",
        "slpolice",
    ],
)
def test_every_program_takes_the_common_flags(cluster, program):
    assert cluster.run("--version", program=program).stdout.startswith(program + " ")
    shown = cluster.run("--help", program=program).stdout
    assert all(flag in shown for flag in ("--dhost", "--port", "--config", "--debug"))


def test_best_imports_nothing_slow(farm):
    farm.add_host("a")
    script = "import sys, schedload._cli.main as m; m.rschedule(['best']); print(*sys.modules)"
    # Without `site`, since an editable install imports some of the slow modules itself.
    env = farm.environment(PYTHONPATH=os.pathsep.join(sys.path))
    printed = subprocess.check_output([sys.executable, "-Sc", script], env=env, text=True).split()
    slow = """trio psutil yaml ssl rich json logging dataclasses ast pathlib subprocess anyio
        asyncio schedload._library schedload._jobs schedload._expr"""
    assert "a" in printed and not set(printed) & set(slow.split())


def test_run_does_not_load_the_types_of_messages():
    script = "import sys, schedload._cli.commands.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "schedload._jobs.dispatch" in loaded and "schedload._model.messages" not in loaded


def test_with_a_file_and_tls_best_imports_only_what_those_need(secure):
    secure.cluster.start_reporter("a")

    def modules(script):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        argv = [sys.executable, "-Sc", f"{script}; import sys; print(*sys.modules)"]
        return set(subprocess.check_output(argv, env=env, text=True).split())

    words = ["best", "--config", str(secure.folder)]
    ours = modules(f"import schedload._cli.main as m; m.rschedule({words})")
    needed = "socket, msgpack, ssl, yaml, typing, getpass, pwd, importlib"
    more = ours - modules(f"import {needed}")
    assert {name for name in more if not name.startswith("schedload")} == {"a", "__future__"}


def test_twenty_parallel_picks_on_four_equal_hosts_give_five_each(farm):
    for name in "abcd":
        farm.add_host(name)
    picks = [farm.spawn("best", "--hold-time", "1h") for _ in range(20)]
    assert Counter(pick.communicate()[0] for pick in picks) == {f"{name}\n": 5 for name in "abcd"}


def test_exit_statuses(farm):
    farm.add_host("a", 1, class_sim=1, dynamic={"report_load": 1})
    assert farm.run("best", "--class", "sim").stdout == "a\n"
    for words, status, message in [
        (["best_or_none"], 1, "nearest miss: a"),
        (["best", "--wait", "0.1"], 1, "no host came free"),
        (["best", "--match", "sub { 1 }"], 2, "Perl"),
        (["best", "--use", "vcs", "--hold-key", "k", "--hold-time", "5"], 2, "unknown counter vcs"),
        (["best", "--class", "gpu", "--wait", "1h"], 3, "1 is not in class gpu"),
        (["hold", "--host", "nowhere"], 3, "unknown host nowhere"),
        (["reserve", "--host", "nowhere"], 1, "unknown host nowhere"),
        (["set_stored", "x=1", "--host", "a"], 1, "cannot be administered"),
        (["hold_renew", "nothing"], 1, "no hold nothing"),
    ]:
        done = farm.run(*words, status=status)
        assert (done.stdout, message in done.stderr) == ("", True), done
    farm.chooser.kill()
    assert "no chooser answered" in farm.run("best", status=4).stderr


def test_a_refusal_gives_its_reason_once(cluster):
    cluster.start_chooser("user_limit: {cpus: 2}")
    cluster.add_host("a", 8)
    assert cluster.run("hold", "--cpus", "4", status=3).stderr.count("is limited to cpus") == 1


def test_this_machine_is_favoured_and_is_what_similar_means(farm):
    farm.add_host("big", 64, archname="other", osvers="1")
    farm.add_host(socket.gethostname(), 2, archname="mine", osvers="1")
    picks = ([], ["--no-favor"], ["--rating", "-cpus"], ["--no-favor", "--similar"])
    chosen = [farm.run("best", "--hold-time", "0", *words).stdout.strip() for words in picks]
    assert chosen == [socket.gethostname(), "big", "big", socket.gethostname()]


def test_listings(farm):
    farm.start_reporter(
        "r", "cpus=8", "physical_cpus=4", "reservable=1", "load_limit=12", "class_sim=1"
    )
    farm.add_host(
        "a", 4, load_limit=3, address="a.example", dynamic={"report_load": 1, "mem_free": 5}
    )
    farm.add_host("licence", 9, by_request=1, class_vcs=1, fake=1)
    farm.run("reserve", "--host", "R", "--comment", "-timing runs")
    heading, *lines = farm.run(program="rhosts").stdout.splitlines()
    assert heading.split() == ["HOST", "CPUs", "FREQ", "TotCPU%", "LOAD", "RATE", "RL", "ARCH/OS"]
    assert lines[2].split()[:7] == ["r", "4/8", "-", "0.0%", "0.00", "inf", "R*"]
    assert lines[2].endswith("Reserved: timing runs")
    chain = farm.run("hostnames", "idle_host_names", "jobs").stdout
    assert chain == "a licence r\na a\n2\n"
    assert farm.run("jobs", "--allow-reserved", "--max", "7").stdout == "7\n"
    assert farm.run("jobs", "--class", "sim", "--min", "1").stdout == "1\n"
    assert farm.json("hosts")[0]["mem_free"] == 5
    by_size = farm.run("hosts", "--fields", "cpus,mem_free", "--sort", "-cpus").stdout.split()
    assert " ".join(by_size) == "HOST cpus mem_free licence 9 - r 8 - a 4 5"
    assert "did you mean mem_free" in farm.run("hosts", "--fields", "mem_fre", status=2).stderr
    assert " ".join(farm.run("classes").stdout.split()) == "HOST sim vcs a - - licence - X r X -"
    formats = [
        farm.run("hostnames", "--format", tool).stdout for tool in ("parallel", "distcc", "mpi")
    ]
    assert formats == ["2/a.example\n", "a.example/2\n", "a.example slots=2\n"]


def test_holds_by_key(farm):
    farm.add_host("a", 1)
    host, key = farm.run("hold", "--comment", "nightly").stdout.split()
    waiter = farm.spawn("hold", "--wait", "5m", "--hold-key", "next")
    eventually(lambda: len(farm.json("holds")) == 2)
    held, waiting = farm.json("holds")
    assert (held["key"], held["state"], held["hostnames"]) == (key, "held", [host])
    assert (waiting["key"], waiting["state"]) == ("next", "waiting")
    assert [line.split()[5] for line in farm.run("holds").stdout.splitlines()] == ["S", "A", "P"]
    farm.run("hold_renew", key, "--hold-time", "1h")
    assert farm.json("holds")[0]["expires_in"] > 3000
    refused = farm.run("hold_release", key, "--outcome", "ok", env={"LOGNAME": "other"}, status=1)
    assert "someone else's" in refused.stderr
    farm.run("hold_release", key, "hold_release", key)
    assert waiter.communicate()[0] == "a next\n"


def test_a_terminal_shows_what_is_waited_for_and_a_killed_waiter_leaves_the_line(farm):
    farm.add_host("a", 2, dynamic={"report_load": 1})
    terminal, follower = pty.openpty()
    waiter, shown = farm.spawn("best", "--cpus", "2", "--wait", "5m", stderr=follower), b""
    while b"2 free CPUs" not in shown:
        assert select.select([terminal], [], [], PATIENCE)[0]
        shown += os.read(terminal, 1000)
    assert b"first in line, waiting for" in shown
    waiter.kill()
    eventually(lambda: farm.json("holds") == [])
    os.close(terminal), os.close(follower)


def test_changes_to_a_host_are_seen_at_once_and_stored_ones_outlast_its_reporter(farm):
    reporter = farm.start_reporter("Sim7.lab.example", "class_sim=1")
    changes = (
        "deny_class sim allow_class gpu set_stored a=1 b=5.10 unset_stored a set_const c=2 drain"
    )
    printed = farm.run("--json", "--host", "sim7", *changes.split(), "hosts").stdout
    (drain,), (host,) = map(json.loads, printed.splitlines())
    assert (drain["kind"], drain["hostname"]) == ("drain", "Sim7.lab.example")
    assert (host["class_sim"], host["class_gpu"], host["b"], host["c"]) == (0, 1, "5.10", 2)
    assert "a" not in host and host["drained"]
    assert "not reservable" in farm.run("reserve", "--host", "sim7", status=1).stderr
    assert "was not reserved" in farm.run("release", "--host", "sim7").stderr
    reporter.kill()
    eventually(lambda: farm.json("status")["hosts"][0]["state"] == "gone")
    farm.run("undrain", "--host", "sim7")
    reporter.start()
    (host,) = eventually(lambda: farm.json("hosts"))
    assert (host["class_gpu"], host["drained"], "c" in host) == (1, 0, False)
    farm.add_host("sim7.hq.example")
    both = farm.run("drain", "--host", "sim7", status=2).stderr
    assert "sim7.hq.example and Sim7.lab.example" in both


def test_a_reservation_is_its_holders_and_can_expire(farm):
    farm.start_reporter("a", "reservable=1")
    farm.run("reserve", "--host", "a", "--comment", "timing", env={"LOGNAME": "ci"})
    assert farm.json("hosts")[0]["reserved"].startswith("ci at ")
    assert "already reserved" in farm.run("reserve", "--host", "a", status=1).stderr
    farm.run("best", status=1)
    farm.run("best", "--allow-reserved", "--hold-time", "0")
    farm.run("--host", "a", "release", "reserve", "--for", "0.5s")
    assert farm.run("best", "--wait", "1m").stdout == "a\n"


def test_a_change_fails_if_its_reporter_dies_before_answering(farm):
    wire = farm.wire()
    const = {"hostname": "a", "cpus": 1, "reservable": 1}
    wire.ask(
        {"op": "hello", "version": 1, "role": "reporter", "const": const, "capabilities": ["admin"]}
    )
    command = farm.spawn("reserve", "--host", "a")
    assert wire.receive()["op"] == "set_stored"
    wire.close()
    assert "went away before it answered" in command.communicate()[1]
    assert command.returncode == 1


def test_a_fixed_load_and_a_comment_end_with_their_process(farm, spawn):
    farm.start_reporter("a", fake=False)
    process = spawn("sleep", "600")
    farm.run(
        "--host",
        "a",
        "fixed_load",
        process.pid,
        "--load",
        "50",
        "cmnd_comment",
        process.pid,
        "--comment",
        HOSTILE,
    )
    assert farm.json("hosts")[0]["adj_load"] >= 50
    start = f"ssh a kill -9 {process.pid} "
    lines = farm.run("loads", "--kill", "9").stdout.splitlines()
    (line,) = [line for line in lines if line.startswith(start)]
    assert line.endswith("a\\nb\\x1b[31m[bold] (fixed load 50)")
    process.kill()
    process.wait()
    eventually(lambda: farm.json("hosts")[0]["fixed_load"] == 0)
    assert str(process.pid) in farm.run("--host", "a", "fixed_load", process.pid, status=1).stderr


def test_a_fixed_load_on_a_fake_host_follows_the_callers_process(farm, spawn):
    farm.start_reporter("licence", "cpus=4")
    process = spawn("sleep", "600")
    for load in (3, 0, 2):
        farm.run("--host", "licence", "fixed_load", process.pid, "--load", load)
        assert farm.json("hosts")[0]["adj_load"] == load
    farm.chooser.restart()
    assert eventually(lambda: farm.json("loads"))[0]["pid"] == process.pid
    process.kill()
    eventually(lambda: farm.json("hosts")[0]["adj_load"] == 0)
    process.wait()
    assert "no process" in farm.run("--host", "licence", "fixed_load", process.pid, status=1).stderr


def test_other_peoples_text_is_harmless_in_every_table_and_log(cluster):
    cluster.start_chooser("resource_log: {path: resources.csv}")
    wire = cluster.add_host("a", note=HOSTILE, osname=HOSTILE, pool=HOSTILE)
    process = {"pid": 5, "user": HOSTILE, "command": HOSTILE, "pctcpu": 99}
    wire.ask({"op": "report", "processes": [process], "ping": True})
    user = {"LOGNAME": "=" + HOSTILE}
    cluster.run("hold", "--comment", HOSTILE, "--hold-key", "k", "--app", HOSTILE, env=user)
    shown = cluster.run("holds").stdout
    cluster.run(
        "hold_release",
        "k",
        "--outcome",
        "ok",
        "drain",
        "--host",
        "a",
        "--comment",
        HOSTILE,
        env=user,
    )
    shown += cluster.run("hosts", "top", "loads", "status", "health", "usage", "explain").stdout
    shown += cluster.run("hosts", "--fields", "note").stdout + cluster.run("loads", "--kill").stdout
    shown += cluster.run("best", "--match", "note == 1", status=3).stderr
    log = cluster.folder / "resources.csv"
    eventually(lambda: "release" in log.read_text())
    shown += cluster.chooser.log + log.read_text()
    assert shown.count("a\\nb\\x1b[31m[bold]") > 15
    assert "\x1b" not in shown and "\nb" not in shown.replace("\nbest", "")
    assert ",'=a" in log.read_text()


def test_a_listing_piped_to_head_says_nothing_on_stderr(farm):
    for number in range(200):
        farm.add_host(f"h{number}", osname="x" * 1000)
    done = subprocess.run(
        f"{BIN}/rhosts | head -1", shell=True, env=farm.environment(), capture_output=True
    )
    assert (done.stdout[:4], done.stderr) == (b"HOST", b"")


def test_capacity_shares_health_and_usage(cluster):
    cluster.start_chooser("pools: {sim: {}}\naccounts: {ci: {weight: 50, limit: {mem: 1T}}}")
    for number in range(4):
        cluster.add_host(f"h{number}", 8, mem_total="50G", pool="sim" if number else "typo")
    assert cluster.run("capacity", "--mem", "24G", "--pool", "sim").stdout == "6\n"
    why = cluster.run("capacity", "--mem", "64G", "--verbose").stdout
    assert "200G is free in all" in why and "largest piece is 50G" in why
    assert {"cpus": 1, "mem": 2**34, "jobs": 12} in cluster.json("capacity")
    assert "unknown pool typo" in cluster.run("status").stdout
    cluster.run("hold", "--account", "ci", "--cpus", "3", "--hold-key", "k", "--app", "vcs")
    assert cluster.run("shares").stdout.splitlines()[1].split() == [
        "ci",
        "50",
        "3",
        "3",
        "0",
        "mem=1T",
        "9.4%",
    ]
    cluster.run("hold_release", "k", "--outcome", "ok", "--elapsed", "2m")
    assert [(row["app"], row["run_time"]) for row in cluster.json("health")["records"]] == [
        ("vcs", 120)
    ]
    assert "estimated run time 2m00s" in cluster.run("explain", "--app", "vcs").stdout
    assert {"ci", "h0"} < {row["name"] for row in cluster.json("usage") if row["total"] > 0}
    cluster.run("health", "--reset", "--host", "h0")
    assert cluster.json("health")["records"] == []


def test_local_needs_no_daemon(cluster):
    assert cluster.run("--local", "best").stdout == socket.gethostname() + "\n"


def test_a_flag_beats_the_environment_which_beats_the_file(farm, tmp_path):
    good, bad = farm.dhost, "127.0.0.1:1"
    file = tmp_path / "client.yaml"
    file.write_bytes(f"\ufeff\r\ndhost: {good}\r\n\r\ntimeout: 5s".encode())
    farm.run("hosts", env={"SLCHOOSED_HOST": ""})
    farm.run("hosts", env={"SLCHOOSED_HOST": bad}, status=4)
    farm.run("hosts", "--dhost", good, env={"SLCHOOSED_HOST": bad})
    farm.run("hosts", env={"SLCHOOSED_HOST": "localhost", "SLCHOOSED_PORT": str(farm.ports[0])})
    file.write_text("port: 1\ndhots: a\n")
    assert f"{file}:2: unknown key dhots; did you mean dhost?" in farm.run("hosts", status=2).stderr
