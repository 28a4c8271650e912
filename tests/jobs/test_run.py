import ast
import json
import os
import random
import signal
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

from schedload._cli.commands import COMMANDS
from schedload._core.features.track_records.records import ANY_APP
from schedload._jobs import wrapper
from schedload._model.options import flag
from tests.daemons import PATIENCE, eventually
from tests.jobs.watching import FAMILY, have_ended, pids_of, read_until, records, script
from tests.sshd import with_each_ssh

AWKWARD = ["a b", "", "$HOME", ";", "x\ny", "'\"\\", "!!", "--json", "é", os.fsdecode(b"\xff")]
SHOW_ARGUMENTS = [sys.executable, "-ISc", "import sys; print(ascii(sys.argv[1:]))"]


@with_each_ssh
def test_arguments_arrive_exactly(one):
    assert one.run("run", "--", *SHOW_ARGUMENTS, *AWKWARD).stdout == ascii(AWKWARD) + "\n"


@with_each_ssh
def test_streams_stay_apart_and_a_status_of_255_is_the_jobs(one):
    data = random.Random(0).randbytes(3_000_000)
    job = "cat; echo trouble >&2; exit 255"
    done = one.run("run", "--", "sh", "-c", job, input=data, text=False, status=255)
    assert (done.stdout == data, done.stderr) == (True, b"trouble\n")
    assert one.client().holds() == []


def test_the_job_sees_its_directory_its_slot_and_only_the_variables_passed(one, work):
    words = ["--no-env-all", "--env", "PASSED", "--env", "SET=a=b", "--cpus", 2, "--hold-key", "k"]
    show = "import os, json; print(json.dumps([os.getcwd(), dict(os.environ)]))"
    env = {"PASSED": "x y\n", "PRIVATE": "1"}
    cwd, seen = json.loads(one.run("run", *words, "--", sys.executable, "-c", show, env=env).stdout)
    assert cwd == str(work)
    assert (seen["PASSED"], seen["SET"], "PRIVATE" in seen) == ("x y\n", "a=b", False)
    wanted = {"HOST": "a", "HOLD_KEY": "k", "RANK": "0", "COUNT": "1", "CPUS": "2", "CPU_SET": ""}
    assert {name: seen["SCHEDLOAD_" + name] for name in wanted} == wanted


def test_a_job_sees_only_the_gpus_that_it_holds(remote):
    remote.add_host("g", 4, gpus=2)
    show = ["--", "printenv", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"]
    with remote.client().hold(gpus=1) as taken:
        free = 1 - taken.gpus[0][0]
        assert remote.run("run", "--gpus", 1, *show).stdout == f"{free}\nPCI_BUS_ID\n"
    assert remote.run("run", *show).stdout == "\nPCI_BUS_ID\n"


def test_this_machine_needs_no_ssh_and_odd_endings_have_the_shells_statuses(here):
    assert "no-such-program" in here.run("run", "--", "no-such-program", status=127).stderr
    assert "Permission denied" in here.run("run", "--", "/dev/null", status=126).stderr
    here.run("run", "--", "sh", "-c", "kill -9 $$", status=137)


@pytest.mark.parametrize(
    "shell", ["sh", pytest.param("tcsh", marks=pytest.mark.slow(needs="tcsh"))]
)
def test_login_shells_may_chatter_and_need_not_be_posix(one, tmp_path, shell):
    ssh = script(tmp_path / "ssh", f'printf Welcome; echo news >&2; exec {shell} -c "$2"')
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    done = one.run("run", "--ssh", ssh, "--", *SHOW_ARGUMENTS, *AWKWARD, env=env)
    assert (done.stdout, done.stderr) == (ascii(AWKWARD) + "\n", "")


def test_the_wrapper_is_written_for_old_pythons_and_imports_nothing_of_ours():
    paths = Path(wrapper.__file__).parent.glob("*.py")
    trees = [ast.parse(path.read_text(), feature_version=(3, 6)) for path in paths]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {one.name for node in nodes if isinstance(node, ast.Import) for one in node.names}
    names = {name.partition(".")[0] for name in names if not name.startswith(wrapper.__name__)}
    assert "select" in names
    assert names <= sys.stdlib_module_names - {"__future__"}


@pytest.mark.parametrize(("how", "status"), [("ctrl-c", 130), ("kill -9", -9), ("cut", 125)])
@with_each_ssh
def test_the_process_group_ends_and_the_hold_is_freed(one, how, status):
    run = one.spawn("run", "--", "sh", "-c", FAMILY, start_new_session=True)
    pids = pids_of(run)
    assert len(one.client().holds()) == 1
    if how == "ctrl-c":
        os.killpg(run.pid, signal.SIGINT)
    elif how == "kill -9":
        run.kill()
    else:
        (ssh,) = psutil.Process(run.pid).children()
        ssh.kill()
    assert run.wait(PATIENCE) == status
    assert ("lost the link to a" in run.stderr.read()) == (how == "cut")
    eventually(lambda: have_ended(pids))
    client = one.client()
    eventually(lambda: not client.holds())


@with_each_ssh
def test_signals_reach_a_job_that_reads_none_of_its_input(one):
    job = "trap 'echo usr1' USR1; trap 'exit 7' TERM; echo $$; while :; do sleep 0.05; done"
    with open("/dev/zero") as endless:
        run = one.spawn("run", "--", "sh", "-c", job, stdin=endless)
    pids_of(run)
    run.send_signal(signal.SIGUSR1)
    assert run.stdout.readline() == "usr1\n"
    run.terminate()
    assert run.wait(PATIENCE) == 7


def test_a_second_ctrl_c_ends_a_job_that_survived_the_first(one):
    job = "trap 'echo no' INT; echo $$; while :; do sleep 0.05; done"
    run = one.spawn("run", "--", "sh", "-c", job)
    pids = pids_of(run)
    run.send_signal(signal.SIGINT)
    assert run.stdout.readline() == "no\n"
    run.send_signal(signal.SIGINT)
    assert run.wait(PATIENCE) == 130
    eventually(lambda: have_ended(pids))


@with_each_ssh
def test_a_closed_pipe_reaches_the_job(one):
    run = one.spawn("run", "--", "yes")
    assert run.stdout.readline() == "y\n"
    run.stdout.close()
    assert (run.wait(PATIENCE), run.stderr.read()) == (141, "")


def test_a_full_disk_is_a_failure_of_our_own(here):
    with open("/dev/full", "w") as full:
        run = here.spawn("run", "--", "echo", "hello", stdout=full)
    assert run.wait(PATIENCE) == 125
    assert "No space left" in run.stderr.read()


def test_outcomes_are_recorded_and_a_time_limit_kills_a_job_that_ignores_term(one):
    one.run("run", "--app", "sim", "--", "true")
    assert records(one)["a", "sim"]["run_time"] > 0
    job = "trap '' TERM; sleep 600"
    done = one.run(
        "run", "--app", "sim", "--timeout", 0.2, "--grace", 0.1, "--", "sh", "-c", job, status=124
    )
    assert "time limit" in done.stderr
    record = records(one)["a", "sim"]
    assert (record["ok"], record["failed"]) == (1, 1)


@with_each_ssh
def test_a_host_that_cannot_start_the_job_is_passed_over_and_marked(remote, work):
    remote.add_host("down-1", 64)
    remote.add_host("fake", 64, fake=1)
    remote.add_host("b", 2)
    done = remote.run("run", "--", "sh", "-c", "echo $SCHEDLOAD_HOST >> ran")
    assert (work / "ran").read_text() == "b\n"
    assert "cannot start a job on down-1" in done.stderr
    assert "Connection refused" in done.stderr
    assert records(remote)["down-1", ANY_APP]["failed"] == 1
    done = remote.run("run", "--host", "down-1", "--", "true", status=125)
    assert "could not start on down-1" in done.stderr
    assert remote.client().holds() == []


def test_ssh_goes_to_the_hosts_address(remote):
    remote.add_host("down-by-name", 4, address="b")
    assert remote.run("run", "--", "printenv", "SCHEDLOAD_HOST").stdout == "down-by-name\n"


def test_count_runs_a_copy_in_each_slot_with_whole_lines(remote):
    remote.add_host("a", 2)
    remote.add_host("b", 1)
    job = 'printf "$SCHEDLOAD_RANK "; sleep 0.1; echo $SCHEDLOAD_HOST $SCHEDLOAD_HOST_RANK $(cat)'
    job += "; exit $((SCHEDLOAD_RANK * 3))"
    done = remote.run("run", "--count", 3, "--", "sh", "-c", job, input="typed", status=3)
    rows = sorted(line.split() for line in done.stdout.splitlines())
    assert [(row[0], row[3:]) for row in rows] == [("0", ["typed"]), ("1", []), ("2", [])]
    assert sorted(row[1:3] for row in rows) == [["a", "0"], ["a", "1"], ["b", "0"]]


def test_copies_that_end_without_a_newline_give_a_line_each(one):
    assert one.run("run", "--count", 2, "--", "printf", 42).stdout == "42\n42\n"
    assert one.run("run", "--", "printf", 42).stdout == "42"


def test_help_puts_the_most_used_options_first_and_loses_none(farm):
    for command in ("run", "batch", "shell", "best"):
        groups = farm.run(command, "--help").stdout.split("\n\n")[3:-1]
        assert groups[0].startswith("most used:\n  --cpus") and groups[0].count("\n") < 10
        flags = [line.split()[0] for group in groups for line in group.splitlines()[1:]]
        assert sorted(flags) == sorted(map(flag, COMMANDS[command].options))


def test_no_copy_starts_unless_all_can(remote, work):
    remote.add_host("a", 1)
    remote.add_host("down-1", 1)
    remote.run("run", "--count", 2, "--", "touch", "ran", status=125)
    assert not (work / "ran").exists()


def test_run_waits_for_room_and_outlives_its_chooser(one):
    client = one.client()
    with client.hold(cpus=4):
        run = one.spawn("run", "--", "sh", "-c", "echo $$; cat", stdin=subprocess.PIPE)
        eventually(lambda: "waiting" in [hold["state"] for hold in client.holds()])
    pids_of(run)
    one.chooser.kill()
    assert run.communicate("still here", PATIENCE)[0] == "still here"
    assert run.returncode == 0


def test_a_job_whose_hold_is_taken_away_goes_on_with_a_warning(here):
    job = "until [ -e stop ]; do echo $$; sleep 0.1; done"
    run = here.spawn("run", "--hold-key", "k", "--", "sh", "-c", job)
    pids_of(run)
    here.client().hold_release("k")
    assert "the job goes on" in run.stderr.readline()
    Path("stop").touch()
    assert run.wait(PATIENCE) == 0


@with_each_ssh
def test_t_gives_a_terminal_of_our_size_and_restores_ours(one):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (31, 97))
    modes = termios.tcgetattr(theirs)
    job = 'stty size </dev/tty; read word; echo "got $word"; exec sleep 600'
    run = one.spawn("run", "-t", "--", "sh", "-c", job, stdin=theirs, stdout=theirs, stderr=theirs)
    read_until(ours, b"31 97\r\n")
    os.write(ours, b"hello\r")
    read_until(ours, b"got hello")
    os.write(ours, b"\3")
    assert run.wait(PATIENCE) == 130
    assert termios.tcgetattr(theirs) == modes
    os.close(ours)
    os.close(theirs)


def test_a_bound_job_has_the_cpus_granted(remote):
    remote.start_reporter("a", fake=False)
    job = [sys.executable, "-c", "import os; print(sorted(os.sched_getaffinity(0)))"]
    with remote.client().hold(cpus=1, bind=True) as hold:
        assert json.loads(hold.run(job, capture_output=True).stdout) == hold.cpu_sets[0]
    assert len(json.loads(remote.run("run", "--bind", "--", *job).stdout)) == 1


def test_the_hold_is_attached_to_the_jobs_runner(remote):
    remote.add_host("a", 4)
    hold = remote.client().hold()
    first = int(hold.run("echo $PPID", shell=True, capture_output=True).stdout)
    assert hold._owned.slots[0]["pid"] == first


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--cpus", "99"], "no host can ever"),
        (["--timeout", "0"], "--timeout must be above 0"),
        (["--env", "NEVER_SET"], "NEVER_SET"),
        (["--ssh", "no-such-ssh"], "no program no-such-ssh"),
        (["-t", "--count", "2"], "-t gives a terminal to one job"),
        (["--compare", "x"], "--compare needs --quorum"),
        (["--quorum", "2", "--compare", "../x"], "in the output directory"),
        (["--compare-with", "cmp"], "--compare-with needs --quorum"),
        (["--quorum", "2", "--compare-with", "no-such-cmp"], "no such program"),
        (["--quorum", "2"], "needs 2 different hosts"),
    ],
)
def test_failures_of_our_own_exit_125_and_name_the_cause(one, words, cause):
    assert cause in one.run("run", *words, "--", "true", status=125).stderr


def test_make_keeps_the_order_while_run_finds_the_room(remote, work):
    remote.add_host("a", 1)
    remote.add_host("b", 1)
    (work / "Makefile").write_text(
        "SHELL := rschedule\n.SHELLFLAGS := run -- /bin/sh -c\n"
        "all: 1.part 2.part 3.part\n\tcat $^ > $@\n"
        "%.part:\n\techo $* $$SCHEDLOAD_HOST > $@\n"
    )
    subprocess.run(["make", "-sj3"], env=remote.environment(), check=True, timeout=120)
    parts = [line.split() for line in (work / "all").read_text().splitlines()]
    assert [number for number, _ in parts] == ["1", "2", "3"]
    assert {host for _, host in parts} <= {"a", "b"}
