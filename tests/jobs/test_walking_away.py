"""Detached work outlives its submitter, the spool's process, the link and the daemons."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import schedload
from schedload._jobs.spool.folder import Folder
from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import SEAT, gated, let_end, started
from tests.jobs.watching import have_ended, script
from tests.spools import kill, own_spool, process_of
from tests.sshd import with_each_ssh

# A command run with this is on another machine, as far as spools go.
ELSEWHERE = {"XDG_STATE_HOME": os.devnull}


def spool():
    return process_of(own_spool())


def switch_off():
    """The spool's process, and its ssh with it."""
    process = spool()
    for one in [process, *process.children()]:
        kill(one)


def lines(path):
    return Path(path).read_text().split()


def kept_files():
    homes = Path(os.environ["SCHEDLOAD_SSH"].split()[-1])
    return sorted(path.name for path in homes.glob(".local/state/schedload/kept/[!.]*"))


def detach_batch(lab, text, *words):
    Path("jobs").write_text(text)
    return lab.run("batch", "jobs", "--detach", *words).stdout.strip()


@with_each_ssh
def test_running_jobs_outlive_the_machine_and_the_rest_run_when_it_is_back(lab):
    first = gated("j", "echo 1 >> ran; trap 'echo late' EXIT; ")[2]
    name = detach_batch(lab, f"{first}\necho 2 >> ran\n", *SEAT, "--on-end", "echo $$ >> hook")
    job_id, pid, _ = started("j")
    switch_off()
    row = eventually(lambda: next((row for row in lab.client.ps() if "away" in row), None))
    assert row["id"] == job_id and abs(row["away"]["since"] - time.time()) < PATIENCE
    assert not have_ended([pid]) and not lab.seat_is_free()
    away = r"its spool on \S+ has been away since \w+ \d"
    for words in ["ps"], ["show", name]:
        assert re.search(away, lab.run(*words, env=ELSEWHERE).stdout)
    waiting = lab.spawn("wait", name, env=ELSEWHERE)
    assert re.search(away, waiting.stderr.readline())
    assert "another batch" in lab.run("batch", "jobs", "--resume", env=ELSEWHERE, status=1).stderr
    let_end("j")
    lab.run("wait", job_id, env=ELSEWHERE)
    assert Path("jobs.out/1.1.out").read_text() == "late\n" and lines("ran") == ["1"]
    lab.run("spool")
    assert waiting.wait(PATIENCE) == 0 and lines("ran") == ["1", "2"]
    eventually(lambda: not spool())
    assert len(lines("hook")) == 1 and not list(Path("jobs.out").glob(".*"))


def test_a_job_outlives_its_link_and_its_retry_waits_for_its_end(lab):
    job = gated("j", 'echo $SCHEDLOAD_TRY >> ran; trap "exit $((2 - SCHEDLOAD_TRY))" EXIT; ')
    job_id = lab.detach("--retries", 1, "--", *job)
    _, pid, _ = started("j")
    (ssh,) = spool().children()
    kill(ssh)
    eventually(lambda: lab.client.holds()[0]["state"] != "held" or not spool().children())
    assert lab.client.wait(job_id, timeout=1.5) is None and not have_ended([pid])
    assert lines("ran") == ["1"]
    let_end("j")
    assert lab.client.wait(job_id) == 0 and lines("ran") == ["1", "2"]
    report = lab.client.show(job_id)
    assert [one["status"] for one in report["tries"]] == [1, 0] and report["summary"] == "succeeded"
    eventually(lambda: not kept_files())


def test_a_retry_on_a_host_that_has_gone_waits_for_an_administrator(lab, tmp_path):
    lab.chooser.reload("job_lost_after: 1s")
    gate = script(
        tmp_path / "gate",
        f'[ -e {tmp_path}/$1.off ] && exit 255; exec {os.environ["SCHEDLOAD_SSH"]} "$@"',
    )
    job = gated("j", "echo $SCHEDLOAD_HOST >> ran; ")
    job_id = lab.detach("--ssh", gate, "--retries", 1, "--", *job)
    _, pid, runner = started("j")
    lab.add_host("b")
    lab.reporter.kill()
    (tmp_path / "a.off").touch()
    for one in psutil.Process(runner).parent(), psutil.Process(runner), psutil.Process(pid):
        kill(one)
    assert lab.row(job_id)["reason"] == "lost"
    let_end("j")
    assert lab.client.wait(job_id, timeout=1.5) is None and lines("ran") == ["a"]
    lab.run("forget", "--host", "a")
    assert lab.client.wait(job_id) == 0 and lines("ran") == ["a", "b"]


def test_a_suspended_spool_is_granted_nothing(idle_lab):
    lab = idle_lab.start(owner_silence=60)
    with lab.client.hold(gpus=1):
        name = detach_batch(lab, "echo $SCHEDLOAD_JOB_ID >> ran\n" * 3, "--gpus", 1)
        eventually(lambda: len(lab.client.ps()) == 3)
        spool().suspend()
    lab.client.hold(gpus=1, wait=PATIENCE / 2).release()
    assert lab.client.holds() == []
    spool().resume()
    lab.run("wait", name)
    assert sorted(lines("ran")) == [f"{name}.{number}" for number in (1, 2, 3)]


def test_a_waiting_job_runs_though_its_process_was_killed_and_the_chooser_restarted(lab):
    with lab.client.hold(use="vcs"):
        job_id = lab.detach(*SEAT, "--", "sh", "-c", "echo $SEED >> ran", env={"SEED": "7"})
        switch_off()
        lab.chooser.restart()
        assert [row["id"] for row in lab.client.ps()] == [job_id]
    lab.run("wait", job_id)
    assert lines("ran") == ["7"]


def test_a_job_that_is_cancelled_while_its_spool_is_away_never_runs(lab):
    with lab.client.hold(use="vcs"):
        first = lab.detach(*SEAT, "--", "touch", "ran")
        second = lab.detach("--after-any", first, "--on-end", "touch hook", "--", "touch", "ran")
        switch_off()
        lab.run("cancel", second, first, env=ELSEWHERE)
        assert "cancelled by" in lab.run("wait", second, env=ELSEWHERE, status=125).stderr
        assert lab.client.ps() == []
    lab.chooser.restart()
    lab.run("spool")
    eventually(lambda: not Folder().has_work())
    assert eventually(Path("hook").exists) and not Path("ran").exists()


def test_a_chooser_that_has_lost_its_store_does_not_cause_a_second_run(lab):
    job_id = lab.detach("--", *gated("j", "echo x >> ran; trap 'exit 4' EXIT; "))
    _, _, runner = started("j")
    switch_off()
    let_end("j")
    eventually(lambda: have_ended([runner]))
    lab.chooser.kill()
    for path in lab.cluster.folder.glob("state-*/*.db*"):
        path.unlink()
    lab.chooser.start()
    lab.run("spool")
    eventually(lambda: not Folder().has_work())
    assert lab.client.wait(job_id) == 4 and lines("ran") == ["x"]


@pytest.mark.parametrize("spool_is", ["there", "killed"])
def test_output_stays_on_a_host_that_does_not_share_the_directory(lab, spool_is):
    job = gated("j", "head -c 3000000 /dev/zero; echo early >&2; trap 'echo late >&2' EXIT; ")[2]
    with lab.client.hold(use="vcs"):
        lab.detach("--", *gated("first"), umask=0)
        Path("jobs").write_text(job)
        name = lab.run("batch", "jobs", "--detach", *SEAT, umask=0o077).stdout.strip()
        Path(f"jobs.out/.detached-{name}").unlink()  # Its host cannot see this.
    job_id, _, _ = started("j")
    follower = lab.spawn("logs", "-f", job_id, stdout=subprocess.DEVNULL, env=ELSEWHERE)
    assert follower.stderr.readline() == "early\n" and not Path("jobs.out/1.1.out").exists()
    if spool_is == "killed":
        switch_off()
    let_end("all")
    lab.run("wait", name, umask=0)
    assert Path("jobs.out/1.1.out").stat().st_mode & 0o777 == 0o600
    assert Path("jobs.out/1.1.out").read_bytes() == bytes(3_000_000)
    assert Path("jobs.out/1.1.err").read_text() == "early\nlate\n"
    assert (follower.wait(PATIENCE), follower.stderr.read()) == (0, "late\n")
    eventually(lambda: not kept_files())


@pytest.mark.slow(needs="unshare")
def test_a_host_with_another_directory_of_that_name_sends_its_output(lab, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    (tmp_path / "out").mkdir()
    login = f'exec unshare --mount sh -c "mount -t tmpfs none {tmp_path}/out; $2"'
    words = "--ssh", script(tmp_path / "ssh", login), "--output-dir", tmp_path / "out"
    lab.run("wait", detach_batch(lab, "ls ../out; echo $SCHEDLOAD_JOB_ID\n" * 50, *words))
    outputs = [(tmp_path / f"out/{line}.1.out").read_text() for line in range(1, 51)]
    assert [int(text.partition(".")[2]) for text in outputs] == list(range(1, 51))


@pytest.fixture
def small_disk(work):
    """A directory on a file system of its own, and a function that fills that."""
    folder = work / "small"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", folder]).returncode:
        pytest.skip("needs the right to mount")

    def fill():
        with pytest.raises(OSError, match="No space"), open(folder / "filler", "ab", 0) as file:
            while True:
                file.write(bytes(4096))

    yield folder, fill
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_batch_whose_disk_fills_gives_that_as_the_cause(lab, small_disk, is_shared):
    folder, fill = small_disk
    with lab.client.hold(use="vcs"):
        name = detach_batch(lab, "echo result\ntouch second\n", *SEAT, "--output-dir", folder)
        if not is_shared:
            (folder / f".detached-{name}").unlink()
        fill()
    assert "No space left" in lab.run("wait", name, status=1).stderr
    assert "No space left" in lab.run("logs", name).stderr
    assert is_shared or eventually(lambda: f"{name}.1-0.output" in kept_files())


def test_a_full_spool_refuses_a_submission_and_loses_no_earlier_one(lab, small_disk, monkeypatch):
    folder, fill = small_disk
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    with lab.client.hold(use="vcs"):
        first = lab.detach(*SEAT, "--", "true")
        fill()
        done = lab.run("run", "--detach", "--", "touch", "ran", status=125)
        assert not done.stdout and "No space left on device; nothing has been" in done.stderr
        assert lab.json("spool")["ids"] == [first]
    (folder / "filler").unlink()
    lab.run("wait", first)
    assert not Path("ran").exists()


@pytest.mark.parametrize("damaged", [b'"format"', b'"addresses"', b'"words"', b'"vcs'])
def test_a_damaged_entry_is_named_and_the_others_run(lab, damaged):
    with lab.client.hold(use="vcs"):
        ids = [lab.detach(*SEAT, "--", "touch", name) for name in "ab"]
        switch_off()
    first, second = sorted((own_spool() / "waiting").iterdir())
    first.write_bytes(first.read_bytes().replace(damaged, damaged[:2] + b"!" + damaged[3:]))
    second.write_bytes(second.read_bytes() + b'{"event":"sta')  # As a crash leaves it.
    assert f"{first} cannot be used" in lab.run("wait", *ids, status=125).stderr
    assert (Path("a").exists(), Path("b").exists()) == (False, True)


def test_a_job_that_its_spool_no_longer_has_is_not_awaited_for_ever(lab):
    with lab.client.hold(use="vcs"):
        gone = lab.detach(*SEAT, "--", "true")
        lab.detach(*SEAT, "--", "true")
        switch_off()
        min((own_spool() / "waiting").iterdir()).unlink()
        assert "no longer has it" in lab.run("wait", gone, status=125).stderr


def test_only_its_user_can_read_the_spool_which_forgets_after_a_week(lab):
    job_id = lab.detach("--", "true", env={"SECRET": "hunter2"}, umask=0)
    eventually(lambda: not spool())
    (entry,) = own_spool().glob("ended/*/*")
    assert b"hunter2" in entry.read_bytes()
    assert [path.stat().st_mode & 0o077 for path in (own_spool(), entry)] == [0, 0]
    week_ago = time.strftime("%Y-%m-%d", time.gmtime(time.time() - 7 * 86400))
    entry.parent.rename(entry.parent.with_name(week_ago))
    assert "for 7 days" in lab.run("rerun", job_id, status=1).stderr
    assert not list(own_spool().glob("ended/*"))


def test_one_process_serves_every_submission_and_outlives_the_job_that_started_it(lab):
    inner = "rschedule run --detach --use vcs=1 -- touch ran > id; " * 2
    with lab.client.hold(use="vcs"):
        lab.run("run", "--gpus", 1, "--", "sh", "-c", inner)
        mine = [
            one
            for one in psutil.process_iter(["cmdline"])
            if str(own_spool()) in (one.info["cmdline"] or ())
        ]
        assert mine == [spool()]
    assert lab.client.wait(lines("id")[0]) == 0


def test_a_login_that_fails_later_is_waited_out(lab, tmp_path):
    gate = script(
        tmp_path / "gate",
        f"[ -e {tmp_path}/off ] && {{ echo Permission denied >&2; exit 255; }}\n"
        f'exec {os.environ["SCHEDLOAD_SSH"]} "$@"',
    )
    (tmp_path / "off").touch()
    assert "denied" in lab.run("run", "--detach", "--ssh", gate, "--", "true", status=125).stderr
    with lab.client.hold(use="vcs"):
        job_id = lab.detach(*SEAT, "--ssh", gate, "--", "true")
    eventually(lambda: "denied" in lab.client.show(job_id)["summary"])
    (tmp_path / "off").unlink()
    assert lab.client.wait(job_id) == 0


def test_a_host_that_ends_processes_at_logout_is_passed_over_with_the_reason(lab, tmp_path):
    """Its runner is sent another `outlive_logout`. test_logout.py tests the real one."""
    patch = 's/^def outlive_logout(pids: .*$/def outlive_logout(*_): return "kills"\\ndef _(x):  #/'
    source = Path(schedload.__file__).parent
    subprocess.run(["cp", "-r", source, tmp_path], check=True)
    subprocess.run(["sed", "-i", patch, tmp_path / "schedload/_jobs/wrapper/logout.py"], check=True)
    done = lab.run(
        "run", "--detach", "--", "touch", "ran", env={"PYTHONPATH": str(tmp_path)}, status=125
    )
    assert "a kills" in done.stderr and not Path("ran").exists()
    lab.run("run", "--", "true", env={"PYTHONPATH": str(tmp_path)})


def test_each_copys_state_and_status_is_shown(lab):
    job = gated("j", "[ $SCHEDLOAD_RANK = 1 ] && exit 3; ")
    job_id = lab.detach("--count", 2, "--", *job)
    failed = {"state": "exited", "status": 3}
    eventually(
        lambda: lab.client.ps()[0]["copies"] == [{"state": "running", "status": None}, failed]
    )
    assert "rank 1 exited with 3" in lab.run("ps").stdout
    lab.run("cancel", job_id)
    assert lab.row(job_id)["copies"] == [{"state": "cancelled", "status": 143}, failed]
    for words in ["history"], ["show", job_id]:
        assert "rank 1 exited with 3" in lab.run(*words).stdout


@pytest.mark.parametrize("how", ["attached", "library", "detached", "spool away"])
def test_fail_fast_ends_every_copy_with_the_status_of_the_one_that_failed(lab, how):
    lab.add_host("b", "address=b.example")
    wait = "until [ -e go ]; do sleep 0.05; done; [ $SCHEDLOAD_RANK = 1 ] && exit 3; exec sleep 600"
    job = [
        "sh",
        "-c",
        f'echo "$SCHEDLOAD_HOST $SCHEDLOAD_HOSTS $SCHEDLOAD_LEADER" > $SCHEDLOAD_RANK; {wait}',
    ]
    words = "--count", 2, "--distinct", "--fail-fast", "--", *job
    if how in ("detached", "spool away"):
        job_id = lab.detach(*words)
        eventually(lambda: Path("0").exists() and Path("1").exists())
        if how == "spool away":
            switch_off()
    Path("go").touch()
    if how == "attached":
        assert "rank 1 failed" in lab.run("run", *words, status=3).stderr
    elif how == "library":
        assert (
            lab.client.run(job, count=2, distinct=True, fail_fast=True, input=b"").returncode == 3
        )
    else:
        lab.run("wait", job_id, env=ELSEWHERE, status=3)
    (row,) = eventually(lab.client.history)
    first, second = row["hostnames"]
    assert (row["status"], row["reason"]) == (3, "exited")
    assert lines("1") == [second, first, second, {"a": "a", "b": "b.example"}[first]]


def test_the_library_detaches_and_its_future_follows_the_job(lab):
    with lab.cluster.client() as farm:
        first = farm.submit(gated("j"), detach=True, name="first")
        second = farm.submit(
            "echo $SCHEDLOAD_TRY; exit 3",
            shell=True,
            detach=True,
            after=first.job_id,
            retries=1,
            log="out",
            check=True,
        )
        third = farm.submit(["true"], detach=True, after=[second], after_any=[])
        fourth = farm.submit(["touch", "ran"], detach=True, after_any=third.job_id)
    assert fourth.cancel() and fourth.cancelled() and not first.done()
    let_end("j")
    assert (first.result(PATIENCE).returncode, first.result().hostname) == (0, "a")
    assert second.exception(PATIENCE).returncode == 3 and lines("out") == ["1", "2"]
    assert "failed with status 3" in str(third.exception(PATIENCE)) and not Path("ran").exists()
    assert lab.client.wait(lab.client.rerun(first.job_id)) == 0
    for keywords, cause in [
        ({"retries": 1}, "needs detach=True"),
        ({"detach": True, "capture_output": True}, "goes to its log"),
        ({"detach": True, "match": lambda host: True}, "not functions"),
        ({"detach": True, "after": "nosuchid"}, "no job or batch nosuchid"),
    ]:
        with pytest.raises(schedload.UsageError, match=cause):
            lab.client.submit(["true"], **keywords)


def test_rerun_runs_a_job_again_and_of_a_batch_only_the_failures(lab):
    name = detach_batch(
        lab,
        "echo a >> ran\n--name b -- echo b >> ran; [ -e mended ]\n--after b -- echo c >> ran\n",
        "--max-jobs",
        1,
    )
    lab.run("wait", name, status=1)
    Path("mended").touch()
    Path("jobs").write_text("true\n")
    lab.run("batch", "jobs", "--restart")
    again = lab.json("rerun", name)["id"]
    lab.run("wait", again)
    assert lines("ran") == ["a", "b", "b", "c"]
    assert "succeeded" in lab.run("rerun", again, status=1).stderr
    assert "whole" in lab.run("rerun", f"{name}.2", status=2).stderr

    job_id = lab.detach("--", *gated("j", "echo $SEED; "), env={"SEED": "7"})
    assert "has not ended" in lab.run("rerun", job_id, status=1).stderr
    dependant = lab.detach("--after", job_id, "--", "true")
    started("j")
    lab.run("cancel", job_id)
    lab.run("wait", dependant, status=125)
    let_end("j")
    again = lab.run("rerun", job_id).stdout.strip()
    assert "--after ID" in lab.run("rerun", dependant, status=2).stderr
    lab.run("wait", lab.run("rerun", dependant, "--after", again).stdout.strip())
    assert lines(f"schedload-{again}.log") == ["7"]
    attached = lab.run("run", "--", "printenv", "SCHEDLOAD_JOB_ID").stdout.strip()
    assert "not detached" in lab.run("rerun", attached, status=1).stderr


def test_two_spellings_of_one_chooser_lose_no_job(lab):
    other = "--dhost", lab.cluster.dhost.replace("127.0.0.1", "localhost")
    with lab.client.hold(use="vcs"):
        first = lab.detach(*SEAT, "--", "true")
        second = lab.detach(*other, "--after", first, "--", "true")
        assert lab.client.wait(second, timeout=2.5) is None and lab.client.history() == []
    lab.run("wait", second)


def test_another_account_with_the_same_home_leaves_the_spool_alone(lab):
    if os.geteuid():
        pytest.skip("needs root")
    with lab.client.hold(use="vcs"):
        job_id = lab.detach(*SEAT, "--", "true")
        switch_off()
    os.chown(own_spool(), 2, 2)
    assert "another user's" in lab.run("run", "--detach", "--", "true", status=125).stderr
    assert lab.client.wait(job_id, timeout=1) is None and not spool()


def test_a_batch_waits_for_a_directory_that_is_not_there_when_its_spool_starts(lab):
    name = detach_batch(lab, f"{gated('j')[2]}\ntouch second\n", *SEAT, "--output-dir", "nfs/out")
    started("j")
    switch_off()
    Path("nfs").rename("aside")
    Path("nfs").touch()
    let_end("j")
    eventually(lambda: "Not a directory" in lab.run("ps").stdout)
    Path("nfs").unlink()
    Path("aside").rename("nfs")
    lab.run("wait", name)
    assert Path("second").exists()


def test_more_jobs_than_descriptors_all_run(lab):
    submit = """if 1:
        import resource, schedload
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        farm = schedload.Client()
        for _ in range(120):
            farm.submit(["true"], use="vcs", wait="1d", detach=True, log="log")
    """
    with lab.client.hold(use="vcs"):
        subprocess.run([sys.executable, "-c", submit], env=lab.cluster.environment(), check=True)
    assert [row["status"] for row in lab.json("wait", "--all")].count(125) == 0
    eventually(lambda: [row["status"] for row in lab.client.history()] == [0] * 120)


@pytest.fixture
def with_standby(idle_lab):
    idle_lab.cluster.add_standby_ports(1)
    idle_lab.start().cluster.start_chooser({"counters": {"vcs": 1}})
    return idle_lab


def test_a_job_that_ran_through_a_standby_has_succeeded_at_the_primary_too(with_standby):
    lab = with_standby
    first = lab.detach("--", *gated("j"))
    second = lab.detach("--after", first, "--", "true")
    lab.chooser.kill()
    let_end("j")
    eventually(lambda: not Folder().has_work())
    lab.chooser.start()
    eventually(lambda: not spool())
    assert lab.json("ps") == []
    lab.run("wait", lab.detach("--after", second, "--", "true"))


def test_a_cancel_reaches_a_spool_that_comes_back_to_a_standby(with_standby):
    lab = with_standby
    first = lab.detach("--", *gated("j"))
    second = lab.detach("--after-any", first, "--", "touch", "ran")
    switch_off()
    eventually(lambda: "away" in lab.client.ps()[1])
    lab.run("cancel", second, env=ELSEWHERE)
    let_end("j")
    lab.client.wait(first)
    lab.chooser.kill()
    lab.run("spool")
    eventually(lambda: not Folder().has_work())
    assert not Path("ran").exists()
