"""What could cut a job's output or its saving short, or leave it running."""

import gc
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import psutil
import pytest

import schedload
from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import SEAT, gated, let_end, started
from tests.jobs.test_batch import logged, words_in, write_jobs
from tests.jobs.watching import FAMILY, have_ended, pids_of, script

# It notes each signal, and saves after the first once the test lets it.
SAVER = """
import os, signal, sys, time
def note(number, _):
    print(signal.Signals(number).name, file=open("signals", "a"), flush=True)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, note)
open("ready", "w")
while not os.path.exists("all.open"):
    time.sleep(0.02)
print("saved")
"""
UNTIL = "until [ -e all.open ]; do sleep 0.05; done"


def saver_in(line):
    Path("saver.py").write_text(SAVER)
    return ["sh", "-c", line.format(f"{sys.executable} saver.py")]


@pytest.mark.slow
def test_a_slow_reader_costs_no_output_that_a_helper_is_still_writing(one):
    run = one.spawn("run", "--", "bash", "-c", "seq 600000 > >(sort -n); touch sent")
    eventually(Path("sent").exists)
    time.sleep(3)
    assert (len(run.communicate(timeout=PATIENCE)[0].split()), run.returncode) == (600000, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_program_whose_launcher_dies_of_a_signal_gets_no_second_one(lab, number):
    run = lab.spawn("run", "--", *saver_in("echo $$ > pid; echo x | {{ exec xargs {}; }}"))
    eventually(Path("ready").exists)
    run.send_signal(number)
    eventually(lambda: words_in("signals") and have_ended(map(int, words_in("pid"))))
    time.sleep(0.2)
    let_end("all")
    assert (run.communicate(timeout=PATIENCE)[0], words_in("signals")) == ("saved\n", [number.name])


def test_background_work_that_ignores_ctrl_c_gets_term(one):
    run = one.spawn("run", "--grace", "1h", "--", "sh", "-c", FAMILY)
    pids = pids_of(run)
    run.send_signal(signal.SIGINT)
    assert run.wait(PATIENCE) == 130 and have_ended(pids)


def test_term_to_run_becomes_kill(lab):
    run = lab.spawn("run", "--grace", 0.1, "--", *gated("j", "trap '' TERM; "))
    started("j")
    run.terminate()
    assert run.wait(PATIENCE) == 137


def test_a_warning_spares_the_shell_and_tee_around_the_program_that_handles_it(lab):
    job_id = lab.detach("--log", "out", "--", *saver_in("{} | tee copy; echo after"))
    eventually(Path("ready").exists)
    lab.run("cancel", job_id, "--signal", "USR1")
    eventually(lambda: words_in("signals"))
    let_end("all")
    lab.run("wait", job_id)
    assert words_in("out") == ["saved", "after"]


def test_bash_in_a_job_reads_no_bashrc(one, ssh, tmp_path):
    (tmp_path / ".bashrc").write_text("SEED=theirs\n")
    ssh = script(tmp_path / "hop", f'exec {ssh} "$1" "export SSH_CLIENT=x SHLVL=0; $2"')
    words = ["--ssh", ssh, "--env", f"HOME={tmp_path}", "--env", "SEED=7"]
    assert one.run("run", *words, "--", "bash", "-c", "echo $SEED").stdout == "7\n"


def test_a_cancelled_shell_does_not_wait_out_its_grace(lab):
    shell = lab.cluster.spawn("shell", "--grace", "1h", stdin=subprocess.PIPE)
    shell.stdin.write("trap '' TERM; echo $SCHEDLOAD_JOB_ID\n")
    shell.stdin.flush()
    lab.run("cancel", shell.stdout.readline().strip())
    assert shell.wait(PATIENCE) == 128 + signal.SIGHUP


def test_a_job_that_another_detaches_on_its_own_machine_outlives_it(lab):
    lab.add_host(here := socket.gethostname())
    inner = ["rschedule", "run", "--host", here, "--detach", "--", *gated("j")]
    done = lab.run("run", *SEAT, "--", *inner)
    assert (done.stderr, have_ended([started("j")[1]])) == ("", False)
    let_end("j")
    lab.run("wait", done.stdout.strip())


def test_a_log_that_was_deleted_while_its_job_ran_has_gone_whatever_takes_its_inode(lab):
    job_id = lab.detach("--log", "out", "--", *gated("j"))
    started("j")
    os.link("out", "kept")
    os.unlink("out")
    let_end("j")
    lab.run("wait", job_id)
    Path("kept").write_text("another's\n")
    os.rename("kept", "out")
    assert "has gone" in lab.run("logs", job_id, status=1).stderr


def test_a_killed_runner_takes_no_earlier_jobs_daemon_with_it(lab):
    daemon = f"until [ -e fork ]; do sleep 0.05; done; ({gated('daemon')[2]}) &"
    lab.client.run(["setsid", "--fork", "sh", "-c", f"exec >/dev/null 2>&1; {daemon}"])
    lab.client.run(["true"])
    Path("fork").touch()
    eventually(Path("daemon").exists)
    with pytest.raises(schedload.RefusedError, match="runner was killed"):
        lab.client.run("kill -9 $PPID", shell=True)
    users = [one for one in psutil.process_iter(["cmdline"]) if "daemon.open" in str(one.info)]
    assert [one for one in users if one.cwd() == str(Path.cwd())]


def test_a_restart_that_is_interrupted_still_remembers_the_try_that_may_run(lab):
    write_jobs(f"flock -n lock sh -c 'trap \"\" TERM; touch began; {UNTIL}' || touch overlap")
    batch = lab.spawn("batch", "jobs", "--grace", "1h")
    eventually(Path("began").exists)
    batch.kill()
    batch.wait()
    restart = lab.spawn("batch", "jobs", "--restart")
    assert "earlier.1" in restart.stderr.readline()
    restart.kill()
    restart.wait()
    assert logged("end", "outcome") == [("interrupted",)]
    resumed = lab.spawn("batch", "jobs", "--resume")
    time.sleep(1)
    let_end("all")
    assert (resumed.wait(PATIENCE), Path("overlap").exists()) == (0, False)


def test_a_short_job_that_leaves_a_daemon_costs_the_next_no_try(remote):
    remote.add_host("a", 1)
    daemon = "setsid --fork sleep 0.2 >/dev/null 2>&1; "
    write_jobs(*(f"{'' if n % 20 else daemon}echo {n}" for n in range(1, 101)))
    remote.run("batch", "jobs")
    assert logged("end", "outcome") == [("ok",)] * 100


def test_a_submit_that_is_refused_holds_up_no_other(lab):
    lab.chooser.reload("accounts: {theirs: {users: [nobody]}}")
    lab.client.submit(gated("j"))
    started("j")
    assert lab.client.submit(["true"], account="theirs").exception(PATIENCE)
    assert lab.client.submit(["true"]).result(PATIENCE).returncode == 0


def test_a_finished_job_with_a_long_wait_is_not_kept_in_memory(one):
    client = one.client()
    future = client.submit(["true"], wait="1h")
    future.result(PATIENCE)
    reference = weakref.ref(future)
    del future
    eventually(lambda: gc.collect() >= 0 and reference() is None)


def test_a_client_that_has_run_a_job_still_gives_up_on_a_chooser_that_is_away(one):
    client = one.client(timeout=0.2)
    client.submit(["true"]).result(PATIENCE)
    one.chooser.kill()
    assert isinstance(client.submit(["true"]).exception(PATIENCE), schedload.UnavailableError)
