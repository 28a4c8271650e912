import os
import subprocess
from pathlib import Path

import pytest

import schedload
from schedload._jobs import connection
from tests.daemons import eventually
from tests.jobs.watching import have_ended, script

pytestmark = pytest.mark.usefixtures("each_client")


@pytest.fixture
def hold(remote):
    remote.add_host("a", 4)
    return remote.client().hold()


def test_it_behaves_like_subprocess_run(hold, work, capfd):
    job = ["sh", "-c", "cat; echo $WORD >&2; exit 3"]
    done = hold.run(job, input="é\n", env={"WORD": "w"}, capture_output=True, encoding="utf-8")
    assert (done.args, done.returncode, done.stdout, done.stderr) == (job, 3, "é\n", "w\n")
    with pytest.raises(subprocess.CalledProcessError) as caught:
        hold.run("echo inherited; kill $$", shell=True, check=True)
    assert caught.value.returncode == -15
    assert capfd.readouterr().out == "inherited\n"
    (work / "below").mkdir()
    (work / "in").write_text("from a file\n")
    with open("in") as stdin, open("out", "w") as stdout:
        options = {"stdin": stdin, "stdout": stdout, "stderr": subprocess.STDOUT}
        hold.run("cat; pwd >&2", shell=True, cwd="below", **options)
    assert set((work / "out").read_text().splitlines()) == {"from a file", f"{work}/below"}


@pytest.mark.parametrize("form", [Path, os.fsencode])
def test_paths_are_taken_wherever_subprocess_takes_them(hold, work, form):
    job = script(work / "job", 'echo "$PWD" "$WORD" "$@"')
    options = {"cwd": form("/"), "env": {"WORD": form("w")}, "capture_output": True}
    assert hold.run([form(job), form("a b")], **options).stdout == b"/ w a b\n"
    assert hold.run(form(job), **options).stdout == b"/ w\n"


def test_ssh_as_a_path_is_one_program_and_as_bytes_is_a_command(hold, work):
    ssh = script(work / "my ssh", 'VIA=path exec /bin/sh -c "$2"')
    for form in (ssh, b"'./my ssh'"):
        done = hold.run(["printenv", "VIA"], ssh=form, env_all=False, capture_output=True)
        assert done.stdout == b"path\n"


def test_a_time_limit_raises_and_leaves_the_hold(hold, remote):
    with pytest.raises(subprocess.TimeoutExpired):
        hold.run(["sleep", "600"], timeout=0.1)
    assert len(remote.client().holds()) == 1


def test_what_a_job_leaves_in_its_process_group_is_ended(hold):
    done = hold.run("sleep 600 >/dev/null 2>&1 & echo $!", shell=True, capture_output=True)
    assert eventually(lambda: have_ended([int(done.stdout)]))


def test_it_runs_on_the_real_host_and_never_on_a_fake_one(remote):
    remote.add_host("a", 4)
    remote.add_host("licence", 2, fake=1, by_request=1, class_vcs=1)
    client = remote.client()
    both = client.schedule([schedload.ResourceReq(classes=["vcs"]), schedload.ResourceReq()])
    assert both.run(["printenv", "SCHEDLOAD_HOST"], capture_output=True).stdout == b"a\n"
    with pytest.raises(schedload.RefusedError, match=r"fake host \(licence\)"):
        client.hold(classes=["vcs"]).run(["true"])


def test_what_cannot_start_says_why(hold, tmp_path):
    with pytest.raises(schedload.RefusedError, match="a cannot enter /no/such: No such file"):
        hold.run(["true"], cwd="/no/such")
    no_python = script(tmp_path / "ssh", 'PATH=/nowhere exec /bin/sh -c "$2"')
    with pytest.raises(schedload.RefusedError, match=r"python3.*not found"):
        hold.run(["true"], ssh=str(no_python))
    with pytest.raises(ValueError, match="NUL"):
        hold.run(["echo", "a\0b"])
    hold.release()
    with pytest.raises(schedload.RefusedError, match="has ended"):
        hold.run(["true"])


def test_a_host_that_never_answers_is_given_up(hold, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "READY_SECONDS", 1)
    with pytest.raises(schedload.RefusedError, match="does not answer"):
        hold.run(["true"], ssh=str(script(tmp_path / "ssh", "exec sleep 600")))
