"""The same cases through `run`, `batch`, `Client.run` and `submit`."""

import fnmatch
import os
import platform
import shlex
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from tests.daemons import PATIENCE, eventually
from tests.jobs.interfaces import BEFORE_THE_DEFAULT_GRACE, INTERFACES
from tests.jobs.lab import let_end, started
from tests.jobs.scripts import (
    IGNORE_TERM,
    PYTHON,
    TRACKED,
    all_have_gone,
    gate,
    in_another_session,
    special_ssh,
    supervisor,
    until_exists,
)
from tests.jobs.watching import have_ended, records

SEAT = {"use": "vcs=1"}
HERE = socket.gethostname()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(params=INTERFACES)
def submit(request, cluster, work):
    yield partial(INTERFACES[request.param], cluster)
    let_end(work / "all")


def cancel(lab, job_id, *options):
    return lab.run("cancel", *options, job_id, timeout=BEFORE_THE_DEFAULT_GRACE)


def time_limit_for(ending):
    return {"timeout": 1} if ending == "timeout" else {}


# Status and output


@pytest.mark.parametrize(
    ("last", "status"), [("true", 0), ("exit 255", 255), slow("kill -9 $$", 137)]
)
def test_status_and_output(one, submit, work, last, status):
    result = submit(f"pwd; cat; printf 'no newline' >&2; {last}").result()
    assert (result.status, result.succeeded) == (status, status == 0)
    assert result.stdout == f"{work}\n" and result.stderr.startswith("no newline")


@pytest.mark.parametrize(
    ("ending", "exits", "status"),
    [("cancel", 0, 143), slow("cancel", 3, 3), slow("timeout", 0, 124)],
)
def test_a_job_that_did_not_run_to_its_end_is_no_success(lab, submit, ending, exits, status):
    job = submit(gate("j", f"trap 'exit {exits}' TERM; "), **time_limit_for(ending))
    job_id = started("j")[0]
    if ending == "cancel":
        cancel(lab, job_id)
    result = job.result()
    assert (result.succeeded, result.status) == (False, status)
    reason, words = ("cancelled", "cancelled") if ending == "cancel" else ("timeout", "time")
    assert (lab.row(job_id)["reason"], lab.row(job_id)["status"]) == (reason, status)
    assert words in lab.run("wait", job_id, status=status).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, slow(signal.SIGINT), slow(signal.SIGHUP)])
def test_a_signal_to_the_submitters_group_is_no_success_and_blames_no_host(lab, submit, number):
    job = submit(gate("j", "trap 'exit 0' TERM INT HUP; "), app="sim")
    job_id = started("j")[0]
    os.killpg(job.process.pid, number)
    assert job.process.wait(PATIENCE) != 0
    row = lab.row(job_id)
    assert row["reason"] == "interrupted" and row["status"] in (143, 128 + number)
    eventually(lambda: not lab.client.holds())
    assert [key for key, record in records(lab.cluster).items() if record["failed"]] == []


# A job is all of its processes


def launcher_and_worker():
    """The launcher ends at once on TERM. Its worker takes a moment."""
    worker = gate("worker", "trap 'trap \"\" TERM; sleep 0.2; touch saved; exit' TERM; ")
    return TRACKED + in_another_session("worker", worker) + gate("j")


def test_a_worker_in_another_session_has_gone_when_cancel_returns(lab, submit):
    job = submit(launcher_and_worker(), gpus=1)
    cancel(lab, started("j")[0])
    assert all_have_gone() and Path("saved").exists()
    assert job.result().status == 143


@pytest.mark.parametrize(
    "ending", ["submitter", slow("cancel"), slow("timeout"), slow("runner"), slow("login")]
)
def test_a_worker_in_another_session_has_gone_when_the_seat_is_free(lab, submit, ending):
    job = submit(launcher_and_worker(), **SEAT, **time_limit_for(ending))
    job_id, _, runner = started("j")
    if ending == "cancel":
        lab.spawn("cancel", job_id)
    elif ending == "submitter":
        job.process.kill()
    elif ending != "timeout":
        supervisor(ending, runner).kill()
    with lab.client.hold(**SEAT, wait=BEFORE_THE_DEFAULT_GRACE):
        assert all_have_gone() and Path("saved").exists()
    assert not job.result().succeeded
    reasons = {"cancel": "cancelled", "timeout": "timeout", "runner": "lost"}
    assert lab.row(job_id)["reason"] == reasons.get(ending, "interrupted")


FORKS_AND_EXITS = """
import os, sys
open("forking", "w").close()
while os.path.exists("forking") and not os.path.exists("all.open"):
    if os.fork():
        os._exit(0)
    if sys.argv[1] == "setsid":
        os.setsid()
"""


@pytest.mark.parametrize(
    ("ending", "how"),
    [
        ("cancel", "setsid"),
        slow("cancel", "fork"),
        slow("timeout", "setsid"),
        slow("timeout", "fork"),
    ],
)
def test_a_job_that_ignores_term_and_keeps_forking_and_exiting_is_ended(lab, submit, ending, how):
    Path("forks.py").write_text(FORKS_AND_EXITS)
    script = f"{IGNORE_TERM}{TRACKED}{PYTHON} forks.py {how} & {gate('j')}"
    job = submit(script, grace=0.1, **time_limit_for(ending))
    if ending == "cancel":
        eventually(Path("forking").exists)
        cancel(lab, started("j")[0])
        assert all_have_gone()
    assert job.result().status == (137 if ending == "cancel" else 124)
    assert all_have_gone()


BURNS = """
import multiprocessing, os, sys, time

def burn():
    began = time.process_time()
    while time.process_time() < began + 0.5:
        pass

def is_running(pid):
    try:
        return open(f"/proc/{pid}/stat").read().split()[2] != "Z"
    except OSError:
        return False

if __name__ == "__main__" and sys.argv[1] == "forkserver":
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        pool.apply(burn)
elif __name__ == "__main__":
    ours, theirs = os.pipe()
    if not os.fork():
        os.setsid()
        if not os.fork():
            os.write(theirs, b"%d" % os.getpid())
            burn()
        os._exit(0)
    os.wait()
    orphan = int(os.read(ours, 20))
    while is_running(orphan):
        time.sleep(0.02)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["double-fork", "forkserver"])
def test_cpu_time_covers_processes_that_the_command_never_waited_for(lab, submit, how):
    Path("burns.py").write_text(BURNS)
    result = submit(f"echo $SCHEDLOAD_JOB_ID; {PYTHON} burns.py {how} | cat").result()
    assert result.succeeded, result
    assert lab.row(result.stdout.strip())["cpu_time"] >= 0.49


@pytest.mark.slow
def test_an_orphan_in_another_session_counts_in_the_jobs_load_and_memory(lab, submit):
    Path("busy.py").write_text(
        "import os\nballast = b'x' * (100 << 20)\nwhile not os.path.exists('all.open'): pass"
    )
    submit(f"(setsid env -i {PYTHON} busy.py &); {gate('j')}")
    started("j")

    def is_counted():
        return any(
            (row["used_mem"] or 0) > 100 << 20 and row["used_cpus"] > 0.05
            for row in lab.client.ps()
            if row.get("used_cpus")
        )

    eventually(is_counted)


# Daemons


def leaves_a_daemon(before=""):
    return TRACKED + in_another_session("lingerer", gate("lingerer", before) + "; touch survived")


@pytest.mark.parametrize("streams", ["", slow("exec >/dev/null 2>&1; ")])
def test_a_daemon_survives_its_job_and_holds_up_nobody(lab, submit, streams):
    result = submit(leaves_a_daemon(streams) + "echo done").result()
    assert (result.succeeded, result.stdout) == (True, "done\n")
    assert "lingerer" not in result.said
    eventually(lambda: not lab.client.holds() and not lab.client.ps())
    let_end("lingerer")
    eventually(all_have_gone)
    assert Path("survived").exists()


@pytest.mark.parametrize("held", [SEAT, slow({"gpus": 1}), slow({"bind": True})], ids=" ".join)
def test_a_daemon_is_ended_with_a_warning_if_its_job_holds_a_unit(lab, submit, held):
    result = submit(leaves_a_daemon(), **held).result()
    assert all_have_gone() and not Path("survived").exists()
    assert result.succeeded and "lingerer" in result.said


# Time to save


def saves_on_term():
    """It finishes its checkpoint once the test lets it."""
    save = f'trap "" TERM; echo half > checkpoint; {until_exists("save.open")}'
    return gate("j", f"trap '{save}echo whole > checkpoint; exit 7' TERM; ")


def let_save_after(seconds):
    eventually(Path("checkpoint").exists)
    time.sleep(seconds)
    let_end("save")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cancel", "timeout", "submitter"])
def test_by_default_a_job_has_more_than_two_seconds_to_save(lab, submit, ending):
    job = submit(saves_on_term(), **time_limit_for(ending))
    job_id = started("j")[0]
    if ending == "cancel":
        lab.spawn("cancel", job_id)
    elif ending == "submitter":
        job.process.kill()
    let_save_after(2.5)
    assert lab.row(job_id)["status"] == (124 if ending == "timeout" else 7)
    assert Path("checkpoint").read_text() == "whole\n"


@pytest.mark.parametrize(
    ("own", "options"), [slow(0.1, []), ("1h", ["--grace", 0.1])], ids=["its own", "cancel's"]
)
def test_a_job_is_killed_once_its_grace_is_over(lab, submit, own, options):
    job = submit(gate("j", IGNORE_TERM + TRACKED), grace=own)
    cancel(lab, started("j")[0], *options)
    assert all_have_gone()
    assert job.result().status == 137


@pytest.mark.slow
def test_cancel_can_give_more_time_than_the_jobs_own_grace(lab, submit):
    job = submit(saves_on_term(), grace=0.1)
    canceller = lab.spawn("cancel", "--grace", "1h", started("j")[0])
    let_save_after(1)
    assert (canceller.wait(PATIENCE), job.result().status) == (0, 7)


def notes_usr1():
    """A launcher and its worker, each of which makes a file when it gets USR1."""
    worker = in_another_session("worker", gate("worker", "trap 'touch worker.told' USR1; "))
    return "trap 'echo >> j.told' USR1; " + worker + gate("j") + "; wait"


def check_that_all_were_told_once_and_go_on(lab, job):
    eventually(lambda: Path("j.told").exists() and Path("worker.told").exists())
    assert lab.states() == ["running"]
    let_end("all")
    assert job.result().succeeded
    assert (lab.row(started("j")[0])["reason"], Path("j.told").read_text()) == ("exited", "\n")


@pytest.mark.slow
def test_a_signal_warns_every_process_before_the_time_limit(lab, submit):
    job = submit(notes_usr1(), timeout=3602, signal="USR1@1h")
    check_that_all_were_told_once_and_go_on(lab, job)


def test_cancel_with_a_signal_only_sends_it_to_every_process(lab, submit):
    job = submit(notes_usr1())
    cancel(lab, started("j")[0], "--signal", "USR1")
    check_that_all_were_told_once_and_go_on(lab, job)


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        slow({"signal": "USR9@1m", "timeout": 3600}, "USR9"),
        ({"signal": "USR1@2m", "timeout": 60}, "time"),
        slow({"signal": "USR1@soon", "timeout": 60}, "soon"),
        slow({"signal": "USR1@2m"}, "time"),
        slow({"grace": "soon"}, "soon"),
    ],
)
def test_a_bad_signal_or_grace_is_a_usage_error(one, submit, keywords, named):
    job = submit("touch ran", **keywords)
    assert named in job.result().said
    assert (job.process.returncode, Path("ran").exists()) == (job.usage_status, False)


# One environment

# What belongs to a machine, a login or one job, of the variables that these tests may meet.
NOT_ALIKE = """
    HOSTNAME HOST HOSTTYPE MACHTYPE OSTYPE TMPDIR HOME USER LOGNAME SHELL MAIL PWD OLDPWD SHLVL _
    DISPLAY XAUTHORITY WAYLAND_DISPLAY SESSION_MANAGER TMUX TMUX_PANE STY XDG_* DBUS_* SSH_* GPG_*
    KRB5CCNAME *_VISIBLE_DEVICES CUDA_DEVICE_ORDER
    SCHEDLOAD_JOB_ID SCHEDLOAD_HOST SCHEDLOAD_HOLD_KEY SCHEDLOAD_HOSTS SCHEDLOAD_LEADER
"""


@pytest.fixture
def environment_on(remote, submit, ssh, tmp_path, monkeypatch):
    """What a job sees on this machine, or on `far`, whose logins set OF_THE_LOGIN."""
    monkeypatch.setenv("SCHEDLOAD_SSH", special_ssh(tmp_path, ssh, there="OF_THE_LOGIN=1"))
    remote.add_host(HERE)
    remote.add_host("far")

    def look(host, variables, **keywords):
        result = submit("exec /usr/bin/env -0", variables, host=host, **keywords).result()
        assert result.succeeded, result
        return dict(entry.split("=", 1) for entry in result.stdout.split("\0")[:-1])

    return look


def test_a_job_sees_the_same_here_as_on_another_host(environment_on):
    ours = {"SEED": "7", "ODD": "a 'b'\n$c=é", "EMPTY": "", "PATH": f"/ours:{os.defpath}"}
    here, far = (environment_on(host, ours | {"DISPLAY": ":9"}) for host in (HERE, "far"))
    assert ours.items() <= far.items() and "DISPLAY" not in far and "HOME" in far
    different = {name for name, _ in here.items() ^ far.items()}
    for pattern in NOT_ALIKE.split():
        different.difference_update(fnmatch.filter(different, pattern))
    assert different == set()


@pytest.mark.parametrize("host", [HERE, slow("far")], ids=["here", "far"])
def test_the_token_and_an_enclosing_jobs_variables_follow_only_when_named(
    environment_on, tmp_path, host
):
    private = {"SCHEDLOAD_TOKEN": "not-for-jobs", "SCHEDLOAD_OUTPUT_DIR": "/enclosing"}
    enclosing = {"SCHEDLOAD_JOB_ID": "enclosing", "SCHEDLOAD_CPU_SET": "7", "SCHEDLOAD_RANK": "3"}
    enclosing |= {"CUDA_VISIBLE_DEVICES": "5", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    seen = environment_on(host, private | enclosing)
    assert seen.items() & (private | enclosing).items() == set()
    (tmp_path / "client.yaml").write_text("env: [SCHEDLOAD_TOKEN]")
    assert environment_on(host, private)["SCHEDLOAD_TOKEN"] == "not-for-jobs"


@pytest.mark.parametrize(
    ("host", "way"),
    [("far", "option"), slow(HERE, "file"), slow("far", "file"), slow(HERE, "option")],
    ids=lambda value: "here" if value == HERE else value,
)
def test_without_env_all_a_job_has_a_logins_variables_and_those_named(
    environment_on, tmp_path, host, way
):
    in_file, keywords = ("env_all: false\n", {}) if way == "file" else ("", {"env_all": False})
    (tmp_path / "client.yaml").write_text(in_file + "env: [NAMED]")
    ours = {"SEED": "7", "NAMED": "1", "PATH": f"/ours:{os.defpath}"}
    seen = environment_on(host, ours, env={"GIVEN": "2"}, **keywords)
    assert (seen.get("SEED"), seen["NAMED"], seen["GIVEN"]) == (None, "1", "2")
    assert "/ours" not in seen["PATH"] and ("OF_THE_LOGIN" in seen) == (host == "far")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="setarch i686 needs x86_64")
@pytest.mark.slow
def test_search_paths_follow_to_another_platform_only_when_named(environment_on, ssh, tmp_path):
    paths = dict.fromkeys(("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"), f"/ours:{os.defpath}")
    other = special_ssh(tmp_path, ssh, there="setarch i686")
    seen = environment_on("far", paths | {"SEED": "7"}, ssh=other)
    assert (seen["SEED"], seen.items() & paths.items()) == ("7", set())
    assert "/bin" in seen["PATH"]
    named = {"LD_LIBRARY_PATH": paths["LD_LIBRARY_PATH"]}
    assert environment_on("far", paths, ssh=other, env=named).items() >= named.items()


# Starting


def test_another_host_is_tried_after_a_failed_start(remote, submit):
    remote.add_host("down-1", 4)
    remote.add_host("a", 4, rating_adder=9)
    result = submit("echo $SCHEDLOAD_HOST >> ran").result()
    assert (result.succeeded, Path("ran").read_text()) == (True, "a\n")
    assert records(remote)["down-1", "*"]["failed"] == 1


@pytest.fixture
def fails_when_let(remote, ssh, work, monkeypatch):
    """`down-1` refuses a login only once the test lets it. Gives the hold that fills `a`."""
    wait = f"cd {shlex.quote(str(work))}; touch dialled; {until_exists('dialled.open')}"
    command = special_ssh(work.parent, ssh, here=f"if [ $0 = down-1 ]; then {wait}fi")
    monkeypatch.setenv("SCHEDLOAD_SSH", command)
    remote.add_host("down-1", 1)
    remote.add_host("a", 1)
    return remote.client().hold(host="a", cpus=1)


def count_waiters(client):
    return [hold["state"] for hold in client.holds()].count("waiting")


@pytest.mark.slow
def test_a_failed_start_keeps_its_place_in_line(remote, submit, fails_when_let):
    client, first = remote.client(), submit("echo first >> ran", cpus=1)
    eventually(Path("dialled").exists)
    time.sleep(2)  # A request that is sent again loses its time in transit.
    second = submit("echo second >> ran", cpus=1, host="a")
    eventually(lambda: count_waiters(client) == 1)
    let_end("dialled")
    eventually(lambda: count_waiters(client) == 2)
    fails_when_let.release()
    assert first.result().succeeded and second.result().succeeded
    assert Path("ran").read_text().split() == ["first", "second"]


@pytest.mark.slow
def test_a_failed_start_keeps_its_deadline(remote, submit, fails_when_let):
    client, job = remote.client(), submit("touch ran", cpus=1, wait=3)
    eventually(Path("dialled").exists)
    time.sleep(3)
    let_end("dialled")
    # Its time is up. A job that began to wait anew would be there to take the host.
    eventually(lambda: job.process.poll() is not None or count_waiters(client))
    job.give_time_to_fail(2)
    fails_when_let.release()
    assert (job.result().succeeded, Path("ran").exists()) == (False, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "timeout"), [({"wait": "1m"}, 0.2), ({}, 60)], ids=["wait", "timeout"]
)
def test_a_chooser_that_is_restarting_is_waited_for(lab, submit, tmp_path, keywords, timeout):
    (tmp_path / "client.yaml").write_text(f"timeout: {timeout}")
    lab.chooser.kill()
    job = submit("echo ran", **keywords)
    job.give_time_to_fail(1.5)
    lab.chooser.start()
    result = job.result()
    assert (result.succeeded, result.stdout) == (True, "ran\n"), result


@pytest.mark.slow
def test_a_chooser_that_stays_away_is_given_up_after_the_clients_timeout(cluster, submit, tmp_path):
    (tmp_path / "client.yaml").write_text("timeout: 0.2")
    result = submit("true").result()
    assert (result.succeeded, result.status) == (False, None) and cluster.dhost in result.said


@pytest.mark.slow
@pytest.mark.skipif("OLD_PYTHON" not in os.environ, reason="OLD_PYTHON names no Python 3.6")
def test_a_host_needs_only_python_3_6(lab, submit, ssh, tmp_path, monkeypatch):
    old = Path(os.environ["OLD_PYTHON"]).resolve()
    assert old != Path(sys.executable).resolve()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python3").symlink_to(old)
    there = f"PATH={shlex.quote(str(tmp_path))}/bin:$PATH"
    monkeypatch.setenv("SCHEDLOAD_SSH", special_ssh(tmp_path, ssh, there=there))
    result = submit('readlink /proc/$PPID/exe; echo "$WORD" >&2', env={"WORD": "é"}).result()
    assert (result.status, result.stdout, result.stderr) == (0, f"{old}\n", "é\n")
    assert submit("exec sleep 600", timeout=0.1).result().status == 124
    job = submit(launcher_and_worker(), **SEAT)
    cancel(lab, started("j")[0])
    assert all_have_gone() and job.result().status == 143
    job_id = lab.detach("--", "sh", "-c", "echo detached; " + gate("k"))
    pid = started("k")[1]
    cancel(lab, job_id)
    assert have_ended([pid]) and lab.run("logs", job_id).stdout.startswith("detached\n")
