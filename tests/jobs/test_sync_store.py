"""What `--sync` takes of a directory, and how long a machine keeps it. No daemon is needed."""

import gc
import os
import random
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from schedload._jobs.sync import context_for, listing
from schedload._jobs.sync.delivery import Delivery
from schedload._jobs.sync.sending import send_tree
from schedload._jobs.sync.snapshot import keep_for
from schedload._jobs.wrapper import copies, frames, store, trees
from schedload._model.errors import RefusedError, UsageError
from tests.daemons import eventually
from tests.jobs.separate import git, read, write

pytestmark = pytest.mark.skipif(
    not (shutil.which("git") and shutil.which("rsync")), reason="needs git and rsync"
)
DAY = 86400


@pytest.fixture(autouse=True)
def no_sweep_by_itself(monkeypatch):
    monkeypatch.setattr(store, "is_time_to_sweep", lambda: False)


def snapshot(*patterns, ssh=("ssh",)):
    api = SimpleNamespace(config={})
    return context_for(api, ssh, os.getcwd(), env_all=None, sync=True, fetch=patterns)


def files_of(sync):
    return Path(os.fsdecode(trees.files_of(sync["tree"])))


def listed(top="."):
    return {os.fsdecode(path) for path in listing.list_files(os.path.realpath(top).encode(), 1e9)}


def pass_time(seconds):
    for lock in Path(os.fsdecode(store.entry_path())).glob("*/*/lock"):
        os.utime(lock, (then := lock.stat().st_mtime - seconds, then))
    store.sweep()


@pytest.mark.parametrize("seed", range(8))
def test_the_files_are_those_that_git_would_add(work, seed):
    chance = random.Random(seed)
    folders = ["", "a/", "a/b/", "b/", "b/a/", "c d/"]
    names = [folder + name for folder in folders for name in ("x.log", "y.py", "z\n", "-k")]
    write(dict.fromkeys(chance.sample(names, 14), ""))
    rules = ["*.log", "!a/x.log", "b/", "/y.py", "a/*", "!y.py", "**/-k", "c d"]
    for folder in chance.sample(folders, 3):
        write({folder + ".gitignore": "\r\n".join(chance.sample(rules, 2))})
    git("init")
    git("add", "--force", "--", chance.choice(sorted(read())))
    git("add", "--all")
    added = subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0")[:-1]
    if seed % 2:
        git("rm", "--cached", "-r", "--force", ".")
        git("add", "--all", "--intent-to-add")
        added = subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0")[:-1]
        git("rm", "--cached", "-r", "--force", ".")
    assert set(filter(os.path.isfile, listed())) == set(added)


def test_git_is_asked_in_a_subdirectory_a_nested_repository_and_with_none(work):
    write({".gitignore": "*.log\nbuild\n", "sub/a.log": "", "sub/b": "", "logs/c.log": ""})
    assert listed() == {".gitignore", "sub", "sub/b", "logs"}
    git("init")
    assert listed("sub") == {"b"}
    write({"sub/.gitignore": "b"})
    git("init", cwd="sub")
    assert listed() == {".gitignore", "sub", "sub/a.log", "sub/.gitignore", "logs"}
    write({"build/deep/x": ""})
    assert listed("build") == {"deep", "deep/x"} and listed("build/deep") == {"x"}


def test_if_git_cannot_tell_nothing_is_sent(work):
    write({".git": "damaged", "secret": ""})
    with pytest.raises(UsageError, match="git cannot tell"):
        listed()


def test_the_state_directory_with_its_tokens_is_left_out(work, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(work))
    write({"schedload/spool/entry": "", "x": ""})
    assert read(files_of(snapshot().sync)) == {"x": ""}


def test_new_files_are_on_disk_before_their_tree_is_used(work, monkeypatch):
    write({"old": "", "new": "1"})
    snapshot()
    write({"new": "2"})
    synced = []
    monkeypatch.setattr(os, "fsync", lambda one: synced.append(os.readlink(f"/proc/self/fd/{one}")))
    snapshot()
    assert [path.partition(".part/")[2] for path in synced] == ["new"]


def test_too_many_files_are_refused(work, monkeypatch):
    monkeypatch.setattr(listing, "MOST_FILES", 10)
    write({f"venv/{n}": "" for n in range(12)} | {"x": ""})
    with pytest.raises(UsageError, match=r"over 10 files.*venv/ \(12 files\)"):
        listed()


@pytest.mark.parametrize("seed", range(2))
def test_after_any_edits_each_tree_on_each_host_is_the_directory_as_it_was(apart, work, seed):
    def picture(top):
        return {
            path.relative_to(top): os.readlink(path) if path.is_symlink()
            else path.is_dir() or (path.read_text(), path.stat().st_mode)
            for path in Path(top).rglob("*")
        }  # fmt: skip

    chance, sent = random.Random(seed), []
    for _ in range(8):
        for _ in range(3):
            paths = [path for path in sorted(work.rglob("*")) if not path.is_symlink()]
            path = chance.choice([work, *filter(Path.is_dir, paths)]) / chance.choice("abc")
            kind = chance.choice(["file", "file", "mode", "directory", "link", "nothing"])
            if kind == "mode" and path in paths and path.is_file():
                path.chmod(0o700)
                continue
            subprocess.run(["rm", "-rf", path], check=True)
            if kind == "file":
                path.write_text(chance.choice("xyz"))
                os.utime(path, (5000, 5000))
            elif kind == "directory":
                path.mkdir()
            elif kind == "link":
                path.symlink_to(chance.choice(["a", "../b"]))
        context, host = snapshot(ssh=[apart.ssh]), chance.choice("ab")
        send_tree(context, host, None, "here")
        sent.append((apart.store(host) / "trees" / context.sync["tree"] / "files", picture(work)))
    assert [picture(tree) for tree, _ in sent] == [then for _, then in sent]


def test_a_tree_stays_while_a_job_or_a_spool_needs_it(work, tmp_path):
    def tree_of(text):
        write({"x": text})
        return snapshot()

    attached, detached, done = tree_of("1"), tree_of("2").sync, tree_of("3").sync
    (entry := tmp_path / "entry").touch()
    keep_for(detached, str(entry))
    recent = [tree_of(text).sync for text in "4567"][2:]
    gc.collect()
    pass_time(1800)
    assert files_of(done).exists()
    pass_time(3600)
    assert not files_of(done).exists() and all(files_of(one).exists() for one in recent)
    with pytest.raises(RefusedError, match="has been removed"):
        keep_for(done, str(entry))
    pass_time(30 * DAY)
    entry.unlink()
    for days in 0, 6:
        pass_time(days * DAY)
        assert read(files_of(attached.sync)) == {"x": "1"} and read(files_of(detached)) == {
            "x": "2"
        }
    del attached
    pass_time(2 * DAY)
    assert not os.listdir(store.entry_path(store.TREES))


def job_copy(name, *patterns):
    copy = copies.JobCopy(sync := snapshot(*patterns).sync, name, 0)
    copy.fill()
    copy.begin(sync["patterns"], None)
    write({"out/model": "", "cache/big": ""}, top := Path(os.fsdecode(copy.top)))
    (top / "cache").chmod(0o500)
    return copy, top


def test_a_copy_goes_after_a_week_but_not_while_it_runs_or_has_unfetched_results(work):
    write({"x": ""})
    (plain, its), (asked, results) = job_copy(b"a"), job_copy(b"b", "out")
    running = job_copy(b"c")
    for copy in plain, asked:
        copy.end()
        copy.keep_only_results()
    pass_time(6.9 * DAY)
    assert set(read(its)) == set(read(results)) == {"out/model", "cache/big"}
    for days in 0.2, 400:
        pass_time(days * DAY)
        assert not its.exists() and set(read(results)) == {"out/model"}
    assert not copies.send_results(lambda *_: None, b"b", 0, ["other"], True)["is_all"]
    copies.note_fetched(b"b", 0)
    pass_time(6.9 * DAY)
    assert results.exists()
    pass_time(0.2 * DAY)
    assert not results.exists() and len(read(running[1])) == 3
    running[0].end()


def test_a_sweep_needs_no_room(work, monkeypatch):
    copy, its = job_copy(b"a")
    copy.end()
    monkeypatch.setattr(os, "mkdir", Mock(side_effect=FileExistsError))
    pass_time(8 * DAY)
    assert not its.exists()


def test_any_job_on_a_host_has_old_copies_removed(apart, lab):
    lab.run("run", "--sync", "--", "touch", "x")
    (copy,) = apart.copies("a")
    os.utime(copy / "lock", (then := time.time() - 8 * DAY, then))
    shutil.rmtree(apart.store("a") / "swept", ignore_errors=True)
    lab.run("run", "--", "true")
    eventually(lambda: not copy.exists())


@pytest.mark.parametrize(
    "path", [b"../x", b"/x", b"a/../../x", b"link/x", b"hooks/x", b".git/hooks/x", b""]
)
def test_no_path_that_a_host_sends_leads_outside(work, path):
    Path("link").symlink_to("..")
    Path(".git").mkdir()
    Path("hooks").symlink_to(".git")
    before = sorted(work.parent.rglob("*"))
    delivery = Delivery(str(work), "job")
    for frame in (
        (frames.FILE, b"100644 0 " + path),
        (frames.FILE_DATA, b"x"),
        (frames.FILE_END, b""),
    ):
        delivery.take(*frame)
    assert delivery.problems and sorted(work.parent.rglob("*")) == before


def test_a_file_that_is_cut_short_leaves_nothing(work):
    delivery = Delivery(str(work), "job")
    delivery.take(frames.FILE, b"100644 0 x")
    delivery.take(frames.FILE_DATA, b"half")
    delivery.close()
    assert not read()


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [("*.csv", "a.csv"), ("**/*.csv", "a.csv d/b.csv d/e/c.csv"), ("d", "d/b.csv d/e/c.csv"),
     ("d/*.csv", "d/b.csv"), ("x[1]", "x[1] x1")],
)  # fmt: skip
def test_patterns(pattern, matched):
    paths = ["a.csv", "d/b.csv", "d/e/c.csv", "x[1]", "x1", "dd"]
    assert [path for path in paths if store.matches(path.encode(), pattern)] == matched.split()
