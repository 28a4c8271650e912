"""Holds, waiters and jobs, with the chooser of one release and everything else of the other."""

import json
import signal
import socket
import subprocess

import pytest

import schedload
from tests.compat.comparing import changes
from tests.compat.releases import ALL_NEW, ALL_OLD, NEW, NEW_CHOOSER, OLD, OLD_CHOOSER, Python
from tests.daemons import PATIENCE, await_clear_lead, eventually


def states(python):
    answer = python("outcome('farm.holds()')")
    return [(hold["key"], hold["state"]) for hold in answer.get("value", ())]


def connected(cluster):
    python = Python(cluster)
    python("farm = schedload.Client()")
    return python


def test_a_waiter_is_served_when_an_owner_releases_or_dies(mixed):
    mixed.start_chooser()
    mixed.start_reporter("a", "cpus=2")
    first, second = connected(mixed), connected(mixed)
    first("hold = farm.hold(cpus=2, hold_key='first')")
    second("waiter = background.submit(farm.hold, cpus=2, wait=300, hold_key='second')")
    eventually(lambda: states(first) == [("first", "held"), ("second", "waiting")])
    command = mixed.spawn("hold", "--cpus", 2, "--wait", "5m", "--hold-key", "third")
    eventually(lambda: ("third", "waiting") in states(first))
    first("hold.release()")
    assert second("waiter.result().hostname") == "a"
    second.process.kill()
    assert command.communicate(timeout=PATIENCE)[0] == "a third\n"
    mixed.run("best", "--cpus", 2, "--wait", 0.05, status=1)
    first("farm.hold_release('third')")
    first("with farm, farm.hold(cpus=2): farm.hold(hold_load=0)")
    assert mixed.json("holds") == []


@pytest.mark.parametrize(
    ("mix", "next_chooser"),
    [(OLD_CHOOSER, OLD), (NEW_CHOOSER, NEW), (ALL_OLD, NEW)],
    ids=["old_chooser", "new_chooser", "upgrade"],
)
def test_owners_get_their_holds_and_places_back_after_a_restart(cluster, mix, next_chooser):
    mix.apply(cluster).start_chooser("counters: {seat: 1}")
    cluster.start_reporter("a", "cpus=3")
    python = connected(cluster)
    python("farm.best(hold_key='timed', hold_time='1h')")
    python("owned = farm.hold(hold_key='owned', comment='mine', app='sim', priority=3)")
    python("seat = farm.hold(hold_key='seat', use='seat')")
    python("waiters = []")
    for key in ("w1", "w2"):
        python("waiters.append(background.submit(farm.hold, hold_key=key, wait=300))", key=key)
        await_clear_lead(lambda: python("farm.holds()"), key)
    before = by_key(python("farm.holds()"))
    cluster.chooser.argv[0] = next_chooser / "slchoosed"
    cluster.chooser.restart()
    eventually(lambda: len(states(python)) == len(before))
    assert changes(before, by_key(python("farm.holds()"))) == []
    assert python("[owned.lost, seat.lost]") == [False, False]
    python("seat.release()")
    assert python("[waiters[0].result().hostname, waiters[1].done()]") == ["a", False]
    python("owned.release()")
    assert python("waiters[1].result().hostname") == "a"


def by_key(holds):
    return {hold["key"]: hold for hold in holds}


@pytest.fixture
def remote(mixed, monkeypatch):
    """Two hosts, reached by --ssh, whose reporters measure this machine."""
    monkeypatch.setenv("SCHEDLOAD_SSH", "false")
    monkeypatch.chdir(mixed.folder)
    mixed.start_chooser()
    for name in ("a", "b"):
        # So many CPUs that the machine's real load leaves room.
        mixed.start_reporter(name, "cpus=999", fake=False, wait=False)
    mixed.await_hosts("a", "b")
    return mixed


def test_jobs_run_and_their_outcomes_are_recorded(remote, sshd):
    def run(*words, status=0):
        words = ["run", "--ssh", sshd.command, *words]
        return remote.run(*words, status=status, stdin=subprocess.DEVNULL).stdout

    script = "echo $SCHEDLOAD_HOST $SCHEDLOAD_RANK $WORD"
    options = ["--count", 2, "--distinct", "--env", "WORD=hi", "--app", "pair"]
    printed = run(*options, "--", "sh", "-c", script).splitlines()
    assert sorted(printed) in (["a 0 hi", "b 1 hi"], ["a 1 hi", "b 0 hi"])
    script = "echo same > $SCHEDLOAD_OUTPUT_DIR/result"
    options = ["--quorum", 2, "--max-replicas", 2, "--compare", "result", "--app", "vote"]
    run(*options, "--", "sh", "-c", script)
    assert (remote.folder / "result").read_text() == "same\n"

    (remote.folder / "jobs").write_text("echo one\n--cpus 2 -- exit 7\n")
    options = ["--retries", 1, "--max-failures", 5, "--output-dir", "out", "--app", "batch"]
    summary = remote.json("batch", "jobs", "--ssh", sshd.command, *options, status=1)
    assert (summary["ok"], summary["failed"]) == (1, 1)
    assert (remote.folder / "out" / "1.1.out").read_text() == "one\n"

    def totals():
        records = remote.json("health")["records"]
        return {
            app: [
                sum(one[kind] for one in records if one["app"] == app) for kind in ("ok", "failed")
            ]
            for app in ("pair", "vote", "batch")
        }

    assert totals() == {"pair": [2, 0], "vote": [2, 0], "batch": [1, 2]}
    words = ["--ssh", sshd.command, "--hosts", "ALL,-b", "--noprefix", "echo", "@HOST"]
    assert remote.run(*words, program="slrsh", stdin=subprocess.DEVNULL).stdout == "a\n"
    python = connected(remote)
    source = "farm.hold().run(['echo', 'hi'], ssh=ssh, capture_output=True, text=True).stdout"
    assert python(source, ssh=sshd.command) == "hi\n"


# Arguments of Hold.run that between them use each keyword.
RUN_CALLS = [
    "['cat'], input='é', encoding='utf-8', errors='strict', capture_output=True",
    "['cat'], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, rank=0, ssh='false'",
    "'echo $A $PWD >&2', shell=True, env={'A': '1'}, cwd='/', stdout=-1, stderr=-2, text=True",
    "argv=['true'], check=True, timeout=300",
]


def job_answers(cluster):
    """What jobs on this machine give, by the cluster's commands and library."""
    python = connected(cluster)
    python("import subprocess")
    python("hold = farm.hold()")
    found = {call: python(f"repr(hold.run({call}))") for call in RUN_CALLS}
    for words in (
        "-- false",
        "-- /",
        "-- no-such-program",
        "--timeout 0.05 -- sleep 300",
        "-t -- test -t 1",
    ):
        done = cluster.run("run", *words.split(), status=None, stdin=subprocess.DEVNULL)
        found[words] = done.returncode
    jobs = cluster.folder / f"jobs-{python.process.pid}"
    jobs.write_text("true\n")
    found["batch"] = cluster.json("batch", jobs)
    log = cluster.folder / found["batch"]["log"]
    found["batch"]["log"] = log.name
    found["log"] = [json.loads(line) for line in log.read_text().splitlines()]
    return found


def test_jobs_give_the_old_releases_statuses_results_and_log(old_chooser):
    old_chooser.add_host(socket.gethostname())
    keywords = Python(ALL_OLD.apply(old_chooser))("old_names()['run']")
    assert [name for name in keywords if f" {name}=" not in "".join(RUN_CALLS)] == []
    before = job_answers(old_chooser)
    assert {1, 124, 126, 127} < {value for value in before.values() if isinstance(value, int)}
    assert changes(before, job_answers(ALL_NEW.apply(old_chooser))) == []


def test_a_keyword_that_an_old_chooser_would_ignore_is_refused(old_chooser):
    old_chooser.add_host("a", rack=1)
    for command in (["best"], ["explain"], ["capacity", "--cpus", 1]):
        refused = old_chooser.run(*command, "--count", 2, "--same", "rack", status=2)
        assert "needs upgrading" in refused.stderr and "keyword same" in refused.stderr
    client = old_chooser.client()
    with pytest.raises(schedload.UsageError, match="needs upgrading"):
        client.schedule([schedload.ResourceReq(), schedload.ResourceReq(count=2, same="rack")])
    assert not client.holds()
    assert client.best(same=None) == "a"


def test_an_old_chooser_is_not_asked_about_devices_or_for_their_tables(old_chooser):
    old_chooser.add_host(socket.gethostname(), gpus=1)
    for words in ("--gpu-mem 1G", "--gpu-model A100", "--gpu-mem 1G --gpu-shared"):
        (jobs := old_chooser.folder / "jobs").write_text(f"--gpus 1 {words} -- touch ran\n")
        for command in (["explain", *words.split()], ["batch", jobs]):
            assert "needs upgrading" in old_chooser.run(*command, status=2).stderr
    for command in ("gpus", "counters"):
        assert "needs upgrading" in old_chooser.run(command, status=2).stderr
    assert not (old_chooser.folder / "ran").exists()


def test_what_an_old_chooser_cannot_do_with_jobs_is_refused(old_chooser):
    old_chooser.add_host(socket.gethostname())
    (jobs := old_chooser.folder / "jobs").write_text("touch ran\n")
    for words in (
        ["ps"],
        ["history"],
        ["usage", "--since", "1h"],
        ["top", "--sort", "mem"],
        ["hold_release", "k", "--force"],
        ["batch", jobs, "--detach"],
        *([command, "id"] for command in ("cancel", "wait", "logs")),
    ):
        assert "needs upgrading" in old_chooser.run(*words, status=2).stderr
    refused = old_chooser.run("run", "--detach", "--", "touch", "ran", status=125)
    assert "needs upgrading" in refused.stderr
    assert not (old_chooser.folder / "ran").exists()
    assert old_chooser.run("run", "--", "printenv", "SCHEDLOAD_JOB_ID").stdout.strip()


def test_a_lapsed_run_queues_again_at_an_old_chooser(cluster):
    OLD_CHOOSER.apply(cluster).start_chooser("counters: {seat: 1}\nowner_silence: 3")
    cluster.add_host(socket.gethostname())
    client, ran = cluster.client(), cluster.folder / "ran"
    with client.hold(use="seat"):
        run = cluster.spawn("run", "--use", "seat", "--", "touch", ran)
        eventually(lambda: len(client.holds()) == 2)
        run.send_signal(signal.SIGSTOP)
    with client.hold(use="seat", wait=PATIENCE):
        run.send_signal(signal.SIGCONT)
        eventually(lambda: len(client.holds()) == 2 or ran.exists())
        assert not ran.exists()
    assert run.wait(PATIENCE) == 0


def test_thousands_of_holds_return_to_an_old_chooser(old_chooser):
    old_chooser.start_reporter("a")
    client = old_chooser.client()
    for _ in range(6000):
        client.hold(hold_load=0, comment="c" * 200)
    old_chooser.chooser.restart()
    eventually(lambda: old_chooser.json("status")["chooser"]["holds"] == 6000)


def test_with_an_old_reporter_run_works_and_detach_says_why_not(cluster, sshd, monkeypatch):
    monkeypatch.setenv("SCHEDLOAD_SSH", sshd.command)
    monkeypatch.chdir(cluster.folder)
    cluster.start_chooser()
    cluster.reporter_bin = OLD
    cluster.start_reporter("old", "cpus=999", fake=False)
    cluster.run("run", "--", "false", status=1)
    assert "needs upgrading" in cluster.run("run", "--detach", "--", "true", status=125).stderr
    cluster.reporter_bin = NEW
    cluster.start_reporter("new", "cpus=99", fake=False)
    cluster.run("wait", cluster.run("run", "--detach", "--", "true").stdout.strip())
    rows = cluster.json("history")
    assert [(row["hostnames"], row["status"]) for row in rows] == [(["old"], 1), (["new"], 0)]


def test_a_new_reporter_keeps_from_an_old_chooser_the_names_that_it_would_refuse(cluster):
    cluster.chooser_bin = OLD
    cluster.start_chooser()
    sensors = {"load": {"command": ["printf", r"5min_load=3\nplain=1"]}}
    reporter = cluster.start_reporter("a", "class_c++=1", settings={"sensors": sensors})
    eventually(lambda: cluster.client().hostnames(match="plain") == ["a"])
    eventually(lambda: "5min_load" in reporter.log and "class_c++" in reporter.log)
    assert cluster.chooser.log.count("a joined") == 1
