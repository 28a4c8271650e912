"""`rschedule backup` and `slchoosed --restore`."""

import itertools
import json
import os
import random
import resource
import shutil
import socket
import sqlite3
import stat
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import pytest

from schedload._chooser import restore as restoring
from schedload._chooser.config import EtcdSettings, Settings
from schedload._chooser.state_dir import used_by_chooser
from schedload._chooser.storage.etcd_store import EtcdStore
from schedload._chooser.storage.history_file import HistoryFile
from schedload._chooser.storage.sqlite import SqliteStore, StoreCopy
from schedload._model.errors import UsageError, first_in
from schedload._system.files import ids_of
from tests.accounts import OTHER, needs_root
from tests.agent.waiting import has_ended
from tests.daemons import PATIENCE, eventually
from tests.etcd import Operator, needs_etcd
from tests.history_rows import ended_job
from tests.jobs.lab import gated, let_end, started
from tests.restoring import restore, state_of
from tests.stored.samples import DATA, execute, make_database

SAMPLE = DATA / "2.0.0/farm.backup"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hold(cluster, key):
    cluster.client().best(hold_key=key, hold_time="1h")


def keys(cluster):
    return eventually(lambda: sorted(one["key"] for one in cluster.client().holds()))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def old_state():
    for name in "chooser", "history", "usage":
        make_database(Path("state", f"{name}.db"), f"1.1.0/{name}.sql")
    return Settings(state_dir="state")


def test_a_backup_is_private_and_comes_back_only_when_asked_to_replace(farm):
    farm.add_host("a")
    hold(farm, "before")
    assert farm.json("backup", "saved")["size"] == Path("saved").stat().st_size
    assert stat.S_IMODE(Path("saved").stat().st_mode) == 0o600
    hold(farm, "after")
    assert "stop it first" in restore(farm, farm.chooser, "saved", "--replace", status=1).stderr
    farm.chooser.kill()
    state = state_of(farm.chooser)
    before = contents(state)
    assert "add --replace" in restore(farm, farm.chooser, "saved", status=1).stderr
    assert contents(state) == before

    said = restore(farm, farm.chooser, "saved", "--replace").stdout
    (kept,) = state.glob("replaced-*")
    assert str(kept) in said
    assert len(execute(kept / "chooser.db", "SELECT 1 FROM records WHERE key LIKE 'hold/%'")) == 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in state.glob("*.db")} == {0o600}
    farm.chooser.start()
    assert keys(farm) == ["before"]
    assert farm.json("history", "--events")[0]["event"] == "join"


def test_only_an_earlier_backup_or_an_empty_file_is_overwritten(farm):
    Path("notes").write_text("mine")
    with zipfile.ZipFile("other.zip", "w") as other:
        other.writestr("notes", "mine")
    for name in "notes", "other.zip", ".", os.devnull:
        assert "is not a backup" in farm.run("backup", name, status=2).stderr
    assert Path("notes").read_text() == "mine"
    assert "cannot write absent/x: No such" in farm.run("backup", "absent/x", status=1).stderr
    for name in "absent/", "absent/.":
        assert "names a folder" in farm.run("backup", name, status=2).stderr
    assert not Path("absent").exists()
    Path("saved").touch()
    Path("link").symlink_to("saved")
    assert farm.json("backup", "saved")["time"] < farm.json("backup", "link")["time"]
    assert Path("link").is_symlink()


def test_a_backup_that_fails_leaves_the_earlier_one(farm):
    Path("out").mkdir()
    farm.run("backup", "out/saved")
    before, state = contents("out"), state_of(farm.chooser)

    limit = resource.prlimit(farm.chooser.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(farm.chooser.pid, resource.RLIMIT_FSIZE, (4096, limit[1]))
    assert "cannot make a backup" in farm.run("backup", "out/saved", status=1).stderr
    resource.prlimit(farm.chooser.pid, resource.RLIMIT_FSIZE, limit)
    assert not (state / "backup.tmp").exists()

    farm.chooser.stop()
    farm.run("backup", "out/saved", status=4)
    with closing(HistoryFile(state / "history.db")) as file:
        file.write([ended_job(number, 4e9) for number in range(200)], [], 0, 1 << 30)
    with open(state / "history.db", "r+b") as file:
        file.seek(-4 * 4096, os.SEEK_END)
        file.write(b"junk" * 1024)
    farm.chooser.start()
    assert "history.db" in farm.run("backup", "out/saved", status=1).stderr
    assert contents("out") == before


def test_a_start_removes_what_a_killed_backup_or_restore_left(farm):
    farm.chooser.kill()
    folders = [state_of(farm.chooser) / name for name in ("backup.tmp", "restore.new")]
    for folder in folders:
        folder.mkdir()
        (folder / "chooser.db").touch()
    farm.chooser.start()
    eventually(lambda: not any(folder.exists() for folder in folders))


@pytest.mark.slow
@pytest.mark.parametrize("has_etcd", [False, pytest.param(True, marks=needs_etcd)])
def test_a_restore_counts_a_later_job_and_names_the_holds_that_nobody_will_claim(cluster, has_etcd):
    settings = {"counters": {"seat": 1, "other": 9}}
    if has_etcd:
        settings["etcd"] = {"endpoints": [Operator(cluster).url], "lease": 3}
    chooser, client = cluster.start_chooser(settings), cluster.client()
    cluster.start_reporter(socket.gethostname(), fake=False)
    client.best(use="seat", hold_key="stale", hold_time="1h")
    client.best(use="other", hold_key="saved", hold_time="1h")
    cluster.run("backup", "saved")
    client.hold_release("stale")
    hold(cluster, "plain")
    client.best(use="other", hold_key="later", hold_time="1h")
    try:
        cluster.run("run", "--detach", "--use", "other", "--", *gated("detached"))
        attached = cluster.spawn("run", "--use", "seat", "--", *gated("attached"))
        (detached, _, runner), attached_id = started("detached"), started("attached")[0]
        chooser.kill()
        said = restore(cluster, chooser, "saved", "--replace").stdout.splitlines()
        named = [line for line in said if line.startswith("  ")]
        assert len(named) == 2 and all(": other=1" in line for line in named)
        assert "hold later" in str(named) and f"job {detached}" in str(named)
        chooser.start()
        eventually(lambda: attached_id in cluster.run("ps", status=None).stdout)
        client.hold_release("stale")
        words = "best", "--use", "seat", "--hold-key", "z", "--hold-time", "1h"
        assert "seat has 0 of 1" in cluster.run(*words, status=1).stderr
    finally:
        let_end("all")
    assert "has ended" not in attached.communicate(timeout=PATIENCE)[1]
    # It would otherwise wait a day for its reporter.
    eventually(lambda: has_ended(runner))


def test_a_damaged_store_can_be_replaced():
    settings = old_state()
    Path("state/chooser.db").write_bytes(b"junk" * 999)
    restoring.restore(settings, str(SAMPLE), may_replace=True)
    assert execute("state/chooser.db", "SELECT 1 FROM records")


def test_a_standby_is_backed_up_only_when_it_is_named_alone(cluster):
    cluster.add_standby_ports(1)
    primary, standby = cluster.start_chooser(), cluster.start_chooser()
    cluster.start_reporter("a")
    eventually(lambda: "is a standby" in standby.log)
    backwards = f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
    assert cluster.json("backup", "x", "--dhost", backwards)["chooser"].endswith(f":{primary.port}")
    primary.kill()
    assert "the standby" in cluster.run("backup", "x", status=4).stderr
    cluster.run("backup", "x", "--dhost", f"127.0.0.1:{standby.port}")


async def test_the_pages_of_a_store_that_changes_meanwhile_leave_out_no_other_record(tmp_path):
    with closing(SqliteStore("state")) as store, closing(StoreCopy(tmp_path / "copy")) as copy:
        store.submit({f"r{number:04}": number for number in range(2000)}, durable=False)
        rng, changed = random.Random(1), set()
        async for page in store.pages():
            await copy.add(page)
            changes = {f"r{rng.randrange(3000):04}": rng.choice([None, -1]) for _ in range(300)}
            changed |= changes.keys()
            store.submit(changes, durable=False)
        assert store.problem is None
    copied = {key for (key,) in execute(copy.path, "SELECT key FROM records")}
    assert copied - changed == {f"r{number:04}" for number in range(2000)} - changed


def repacked(**members):
    """The sample, with other contents for these members. None leaves one out."""
    with zipfile.ZipFile(SAMPLE) as sample, zipfile.ZipFile("repacked", "w") as archive:
        for name in sample.namelist():
            data = members.get(name.partition(".")[0].removeprefix("schedload-"), sample.read(name))
            if data is not None:
                archive.writestr(name, data)
    return Path("repacked").read_bytes()


def newer(name, statement):
    with zipfile.ZipFile(SAMPLE) as sample:
        execute(path := sample.extract(f"{name}.db", "unpacked"), statement)
    return repacked(**{name: Path(path).read_bytes()})


def test_a_damaged_cut_or_foreign_backup_changes_nothing():
    settings, whole = old_state(), SAMPLE.read_bytes()
    before = contents("state")
    for data, words in [
        *((whole[:size], "cut short") for size in (0, 30, len(whole) // 2, len(whole) - 1)),
        (whole[:500] + bytes([whole[500] ^ 1]) + whole[501:], "not a whole backup"),
        (before[Path("state/history.db")], "another kind of file"),
        (repacked(backup=None), "no schedload-backup.json"),
        (repacked(backup=json.dumps({"version": 2})), "format 2"),
        (repacked(backup="[]"), "not a whole backup"),
        (repacked(usage=None), "no usage.db"),
        (repacked(history=b"junk" * 999), "not a database"),
        (repacked(chooser=b""), "store is empty"),
        (newer("history", "PRAGMA user_version = 2"), "format 2"),
        (newer("chooser", "UPDATE records SET value = x'81a776657273696f6e02'"), "format 2"),
    ]:
        Path("bad").write_bytes(data)
        with pytest.raises(UsageError, match=words):
            restoring.restore(settings, "bad", may_replace=True)
        assert contents("state") == before


def test_no_changed_byte_of_the_zip_files_own_headers_gives_other_contents():
    whole = SAMPLE.read_bytes()
    with zipfile.ZipFile(SAMPLE) as sample:
        wanted = {name: sample.read(name) for name in sample.namelist()}
    for place in [*range(80), *range(len(whole) - 400, len(whole))]:
        Path("bad").write_bytes(whole[:place] + bytes([whole[place] ^ 255]) + whole[place + 1 :])
        with suppress(UsageError), restoring._opened("bad") as archive:
            assert {name: archive.read(name) for name in wanted} == wanted


class Killed(BaseException):
    pass


def kill_at(monkeypatch, step, *places):
    """Raise Killed before call number `step` of any of these methods."""
    calls = itertools.count()
    for owner, name in places:

        def call(*arguments, _real=getattr(owner, name), **options):  # noqa: B008
            if next(calls) == step:
                raise Killed
            return _real(*arguments, **options)

        monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize("has_etcd", [False, pytest.param(True, marks=needs_etcd)])
def test_a_restore_that_is_cut_off_at_any_step_keeps_choosers_away_and_can_be_run_again(
    cluster, has_etcd
):
    operator = has_etcd and Operator(cluster)
    for step in itertools.count():
        shutil.rmtree("state", ignore_errors=True)
        settings, before = old_state(), contents("state")
        if operator:
            etcd = EtcdSettings([operator.url], prefix=f"/farm{step}", lease=60)
            settings = Settings(state_dir="state", etcd=etcd)
        with pytest.MonkeyPatch.context() as patch:
            kill_at(patch, step, (Path, "rename"), (EtcdStore, "_commit"))
            try:
                restoring.restore(settings, str(SAMPLE), may_replace=True)
                break
            except (Killed, BaseExceptionGroup) as error:
                assert isinstance(first_in(error), Killed)
        now = {path: data for path, data in contents("state").items() if path in before}
        is_marked = operator and operator.value(f"/farm{step}/incoming")
        if now != before and not is_marked:
            with pytest.raises(UsageError, match="cut short"), used_by_chooser(Path("state")):
                pass
        restoring.restore(settings, str(SAMPLE), may_replace=now == before)
        kept = [data for path, data in contents("state").items() if "replaced-" in str(path)]
        assert all(data in kept for data in before.values())
        with used_by_chooser(Path("state")), zipfile.ZipFile(SAMPLE) as sample:
            ids = "SELECT id FROM jobs"
            assert execute("state/history.db", ids) == execute(sample.extract("history.db"), ids)
        if operator:
            assert operator.value(f"/farm{step}/records/store")
            assert not operator.value(f"/farm{step}/incoming")
    assert step > 6


def test_a_chooser_of_an_earlier_release_has_only_sqlites_lock_and_that_is_heeded(cluster):
    old_state()
    with closing(sqlite3.connect("state/chooser.db")) as db:
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL")
        db.execute("SELECT 1 FROM records").fetchall()
        words = "--state-dir", "state", "--restore", SAMPLE, "--replace"
        assert "stop it first" in cluster.run(*words, program="slchoosed", status=1).stderr


@needs_root
def test_root_restores_files_that_the_directorys_owner_can_use():
    os.chown(old_state().state_dir, *ids_of(OTHER))
    restoring.restore(Settings(state_dir="state"), str(SAMPLE), may_replace=True)
    assert {path.stat().st_uid for path in Path("state").iterdir()} == {ids_of(OTHER)[0]}


@needs_etcd
def test_a_backup_goes_from_sqlite_to_etcd_and_back_and_a_follower_gives_one_too(cluster):
    cluster.add_standby_ports(1)
    first, etcd = cluster.start_chooser(), f"etcd: {{endpoints: {Operator(cluster).url}, lease: 2}}"
    cluster.start_reporter("a")
    hold(cluster, "one")
    cluster.run("backup", "from-sqlite")
    first.kill()
    shutil.rmtree(state_of(first))
    first.config.write_text(etcd)
    restore(cluster, first, "from-sqlite")
    first.start()
    assert keys(cluster) == ["one"]

    second = cluster.start_chooser(etcd)
    cluster.await_hosts("a")
    hold(cluster, "two")
    assert cluster.json("backup", "x")["chooser"].endswith(f":{first.port}")
    cluster.run("backup", "from-etcd", "--dhost", f"127.0.0.1:{second.port}")
    assert "stop it first" in restore(cluster, second, "x", "--replace", status=1).stderr
    second.kill()
    assert "stop every chooser" in restore(cluster, second, "x", "--replace", status=1).stderr
    first.kill()
    assert "the store in etcd" in restore(cluster, second, "from-sqlite", status=1).stderr
    restore(cluster, second, "from-sqlite", "--replace")
    (kept,) = state_of(second).glob("replaced-*/etcd.db")
    assert len(execute(kept, "SELECT 1 FROM records WHERE key LIKE 'hold/%'")) == 2
    second.start()
    assert keys(cluster) == ["one"]

    second.kill()
    first.config.write_text("")
    assert "uses-etcd" in cluster.run(*first.argv[1:], program="slchoosed", status=2).stderr
    restore(cluster, first, "from-etcd", "--replace")
    first.start()
    assert keys(cluster) == ["one", "two"]
