"""`--sync`: a job runs in a copy of the directory."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import schedload
from tests.jobs.lab import SEAT, gated, let_end, started
from tests.jobs.separate import git, read, write
from tests.jobs.watching import script
from tests.sshd import with_each_ssh

ODD = {
    name: name + "!"
    for name in ("a b", "new\nline", "-rf", "#hash", ";semi", "*", "é/\udcff", "it's/$x `y`\\")
}


def seen(lab, *options):
    """The files that a job finds."""
    shutil.rmtree(top := lab.cluster.folder / "seen", ignore_errors=True)
    lab.run("run", "--sync", *options, "--", "cp", "-a", ".", top)
    return read(top)


@with_each_ssh
def test_names_links_modes_and_times_arrive_as_they_are(apart, lab, work):
    write(ODD)
    script(Path("tool"), "pwd; echo $PWD; readlink link; ls -d empty; stat -c %Y old")
    Path("link").symlink_to("/nowhere")
    Path("empty").mkdir()
    Path("old").touch()
    os.utime("old", (5000, 5000))
    os.mkfifo("pipe")
    here, named, *rest = lab.run("run", "--sync", "--", "./tool").stdout.splitlines()
    assert here == named and Path(here).is_relative_to(apart.store("a"))
    assert Path(here).name == work.name and rest == ["/nowhere", "empty", "5000"]
    assert seen(lab) == read()


def test_the_copy_is_of_the_moment_of_submission(apart, lab):
    first = lab.detach(*SEAT, "--", *gated("j"))
    started("j")
    write({"x": "then"})
    job = lab.detach("--sync", *SEAT, "--", "sh", "-c", "cat x; ls y")
    write({"x": "now!", "y": ""})
    let_end("j")
    lab.run("wait", first)
    lab.run("wait", job, status=2)
    assert Path(f"schedload-{job}.log").read_text().startswith("thenls: ")
    again = lab.run("rerun", job).stdout.strip()
    assert lab.run("logs", "-f", again).stdout.startswith("thenls: ")


def test_a_second_job_sends_only_what_has_changed(apart, lab):
    chance = random.Random(1)
    write({f"d{n % 20}/file-{n}.py": chance.randbytes(200).hex() for n in range(500)})
    Path("large").write_bytes(data := chance.randbytes(3_000_000))

    def run():
        lab.run("run", "--sync", "--", "cmp", "large", Path("large").absolute())

    assert apart.bytes_sent(run) > 3_200_000
    unchanged = apart.bytes_sent(run)
    assert apart.rsyncs() == ["a"]
    Path("large").write_bytes(b"x" + data[1:])
    assert unchanged < apart.bytes_sent(run) < unchanged + 100_000


def test_an_edit_that_keeps_size_and_time_is_not_missed(apart, lab):
    for text in "one", "two", "six":
        write({"x": text})
        os.utime("x", (5000, 5000))
        if text == "six":  # The host's tree is then of use only to rsync.
            shutil.rmtree(Path(os.environ["XDG_STATE_HOME"], "schedload/sync"))
        assert seen(lab) == {"x": text}


def test_a_directory_that_replaces_a_link_is_not_written_through_it(apart, lab, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    Path("d").symlink_to(outside)
    lab.run("run", "--sync", "--", "true")
    Path("d").unlink()
    write({"d/x": "inside"})
    assert seen(lab) == {"d/x": "inside"} and not read(outside)


def test_a_batch_sends_it_once_to_each_host_and_no_job_sees_anothers_writes(apart, lab):
    lab.add_host("b")
    line = "cat x; echo $SCHEDLOAD_JOB_ID >> x; chmod 0 y; sleep 0.3\n"
    write({"x": "given\n", "y": "", "jobs": line * 12})
    lab.run("batch", "--sync", "--cpus", "4", "jobs")
    assert [Path(f"jobs.out/{n}.1.out").read_text() for n in range(1, 13)] == ["given\n"] * 12
    assert apart.rsyncs() == sorted(
        {row["hostnames"][0] for row in lab.client.history() if row["hostnames"]}
    )
    assert (
        lab.run("run", "--sync", "--", "sh", "-c", "cat x; stat -c %a y").stdout == "given\n644\n"
    )


def test_the_environment_follows_only_where_it_is_named(apart, lab):
    show = "--", "sh", "-c", "echo $SEED-$OTHER"
    env = {"SEED": "7", "OTHER": "8"}
    assert lab.run("run", "--sync", *show, env=env).stdout == "-\n"
    assert lab.run("run", "--sync", "--env", "SEED", *show, env=env).stdout == "7-\n"
    assert lab.run("run", "--sync", "--env-all", *show, env=env).stdout == "7-8\n"


def test_cwd_is_a_part_of_the_copy_or_else_the_directory_to_copy(apart, lab, tmp_path):
    write({"top": "1", "sub/x": "2"})
    job = "--fetch", "made", "--", "sh", "-c", "cat ../top x > made"
    lab.run("run", "--sync", "--cwd", "sub", *job)
    assert Path("sub/made").read_text() == "12"
    write({"x": "3"}, other := tmp_path / "other")
    lab.client.run("cp x y", shell=True, sync=True, cwd=other, fetch="y", check=True)
    assert read(other) == {"x": "3", "y": "3"}


def test_a_shell_and_each_of_several_copies_have_their_own(apart, lab):
    write({"x": "given\n"})
    assert lab.run("shell", "--sync", input="cat x; rm x\n").stdout.endswith("given\n")
    job = "sh", "-c", "echo $SCHEDLOAD_RANK >> x"
    lab.run("run", "--sync", "--count", 2, "--fetch", "x", "--", *job)
    assert sorted(read().values()) == ["given\n0\n", "given\n1\n"]


def test_each_of_the_librarys_calls(apart, lab, each_client):
    write({"x": "given"})
    client = lab.cluster.client()
    copy = {"sync": True, "fetch": [Path("made-*")]}
    client.run(["cp", "x", "made-1"], **copy)
    client.submit(["cp", "x", "made-2"], **copy).result()
    client.submit(["cp", "x", "made-3"], detach=True, log="log", **copy).result()
    with client.hold() as hold:
        hold.run(["cp", "x", "made-4"], **copy)
    later = client.run(["cp", "x", "made-5"], sync=True)
    assert client.fetch(later.job_id) == ["made-5"]
    assert read() == {"x": "given", "log": ""} | {f"made-{n}": "given" for n in range(1, 6)}
    with pytest.raises(schedload.UsageError, match="needs --sync"):
        client.run(["true"], fetch="x")


def test_a_job_on_this_machine_has_a_copy_too(apart, here, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write({"x": "given"})
    here.run("run", "--sync", "--fetch", "y", "--", "mv", "x", "y")
    assert read() == {"x": "given", "y": "given"}


def test_a_large_directory_is_refused_before_anything_is_sent(apart, lab):
    write({"data/a": "", "notes": "x" * 2000})
    os.truncate("data/a", 3 * 2**30)
    said = lab.run("run", "--sync", "--", "true", status=125).stderr
    assert "at most 1G. Its largest parts are data/ (3G), notes (2K)" in said
    assert not (apart.folder / "commands").exists()
    write({".gitignore": "data\n", "client.yaml": "sync_limit: 1K"})
    lab.run("run", "--sync", "--", "true")
    lab.run("run", "--config", "client.yaml", "--sync", "--", "true", status=125)


@pytest.mark.parametrize(
    ("rsync", "why"),
    [
        (None, "there is no rsync"),
        ("echo 'rsync: No space left on device' >&2; exit 11", "No space"),
    ],
)
def test_a_host_that_cannot_take_the_copy_is_named_and_another_is_used(apart, lab, rsync, why):
    (tools := apart.folder / "tools").mkdir()
    (tools / "python3").symlink_to(os.path.realpath(shutil.which("python3", path=os.defpath)))
    if rsync:
        script(tools / "rsync", rsync)
    write({"before-a": f"PATH={tools}"}, apart.folder)
    write({"x": "given"})
    said = lab.run("run", "--sync", "--", "true", status=125).stderr
    assert "to a: " in said and why in said
    assert not list(apart.store("a").glob("trees/*/*.part")) + apart.copies("a")[1:]
    lab.add_host("b")
    assert lab.run("run", "--sync", "--favor-host", "a", "--", "cat", "x").stdout == "given"


def test_a_refused_login_for_rsync_gives_sshs_reason(apart, lab):
    text = (
        'case $2 in *"rsync --server"*) echo "Permission denied (publickey)." >&2; exit 255; esac\n'
    )
    ssh = script(apart.folder / "picky", f'{text}exec {apart.ssh} "$@"')
    write({"x": ""})
    said = lab.run("run", "--ssh", ssh, "--sync", "--", "true", status=125).stderr
    assert "to a: Permission denied" in said


def test_a_job_whose_directory_is_on_no_host_says_to_use_sync(one):
    write({"jobs": "true"})
    assert "--sync" in one.run("run", "--cwd", "/no/such", "--", "true", status=125).stderr
    assert "--sync" in one.run("batch", "--cwd", "/no/such", "jobs", status=2).stderr
    with pytest.raises(schedload.NoMatchError, match="--sync"):
        one.client().run(["true"], cwd="/no/such")
    with one.client().hold() as hold, pytest.raises(schedload.RefusedError, match="--sync"):
        hold.run(["true"], cwd="/no/such")


@pytest.mark.skipif("OLD_PYTHON" not in os.environ, reason="OLD_PYTHON names no Python 3.6")
def test_a_host_needs_only_python_3_6(apart, lab):
    write({"before-a": f"PATH={Path(os.environ['OLD_PYTHON']).parent}:$PATH"}, apart.folder)
    for text in "one", "two":
        write(ODD | {"x": text})
        job = "sh", "-c", "python3 -V > é/made; cat x >> é/made"
        lab.run("run", "--sync", "--fetch", "é", "--forward", "0:1", "--", *job)
        made = Path("é/made").read_text()
        assert made.startswith("Python 3.6") and made.endswith(text)


def test_what_git_ignores_stays_here(apart, lab):
    git("init")
    write({".gitignore": "*.key\nbuild/\n", "a.key": "", "build/x": "", "kept.key": "", "new": ""})
    git("add", "--force", "kept.key")
    assert set(seen(lab)) == {".gitignore", "kept.key", "new"}
    assert subprocess.run(["test", "-e", lab.cluster.folder / "seen/.git"]).returncode
