import resource
import shutil
import socket
import sqlite3
import sys
import time
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import schedload
from schedload._chooser.storage.history_file import HistoryFile, HistoryQuery
from schedload._client.times import parse_past
from tests.daemons import eventually
from tests.etcd import needs_etcd, start_etcd
from tests.history_rows import ended_job
from tests.jobs.lab import SEAT, gated, let_end, started

DATA = Path(__file__).parents[1] / "data"


def state_dir(cluster):
    return cluster.folder / f"state-{cluster.ports[0]}"


def test_a_row_has_what_a_job_asked_for_and_used_and_no_value_of_env(lab):
    burn = (
        "import time; ballast = b'x' * (100 << 20)\nwhile time.process_time() < 0.3: pass\nexit(3)"
    )
    options = ["--gpus", 1, *SEAT, "--cpus", 2, "--mem", "1G", "--app", "sim"]
    with lab.client.hold(use="vcs"):
        job_id = lab.detach(*options, "--env", "KEY=hunter2", "--", sys.executable, "-c", burn)
        time.sleep(0.2)
    lab.run("wait", job_id, status=3)
    (row,) = lab.json("history")
    wanted = {"id": job_id, "hostnames": ["a"], "gpus": [[0]], "use": {"vcs": 1}, "app": "sim"}
    wanted |= {"cpus": 2, "mem": 1 << 30, "status": 3, "reason": "exited", "cancelled_by": None}
    assert wanted.items() <= row.items() and "ballast" in row["command"]
    assert row["waited"] >= 0.2 and row["elapsed"] >= row["cpu_time"] - 0.05 >= 0.25
    assert row["peak_mem"] > 100 << 20 and row["log"] == str(Path.cwd() / f"schedload-{job_id}.log")
    assert "M/1G  gpu:0,vcs=1" in lab.run("history").stdout
    files = [*state_dir(lab.cluster).iterdir(), *lab.cluster.folder.glob("stored-*")]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_the_cpu_time_of_a_job_that_is_killed_counts_its_children(lab):
    burn = "import time\nwhile time.process_time() < 0.3: pass\nopen('hot', 'w'); time.sleep(600)"
    job_id = lab.detach("--", "sh", "-c", '"$@"; :', "sh", sys.executable, "-c", burn)
    eventually(Path("hot").exists)
    lab.client.cancel(job_id)
    assert lab.row(job_id)["cpu_time"] >= 0.25


def test_filters(here):
    def commands(*words):
        return [row["command"] for row in here.json("history", *words)]

    here.run("run", "--app", "one", "--", "true", env={"LOGNAME": "ci"})
    between = time.time()
    here.run("run", "--", "echo", "\x1b[2J")
    first, second = commands()
    assert "\x1b" not in here.run("history").stdout
    assert commands("--user", "ci") == commands("--app", "one") == [first]
    assert (commands("--until", between), commands("--since", between)) == ([first], [second])
    assert commands("--host", socket.gethostname().upper(), "--since", "1h") == [first, second]
    assert commands("--host", "other") == commands("--until", "2020-01-01") == []
    assert len(here.client().history(since=datetime.now() - timedelta(hours=1), user="ci")) == 1
    assert "later than" in here.run("history", "--since", "1h", "--until", "2h", status=2).stderr


def parse_moment(text, what):
    return parse_past(text, None, (what, "until"))[0]


def test_times_as_people_write_them():
    now = datetime.now()
    assert parse_moment("2026-12-24 18:00", "t") == datetime(2026, 12, 24, 18).timestamp()
    assert parse_moment("2026-12-24T18:00Z", "t") == parse_moment(1798135200, "t") == 1798135200
    assert parse_moment("2h", "t") == pytest.approx(time.time() - 7200, abs=60)
    start, end = parse_past("2h", "2h")
    assert 0 <= end - start < 60
    for text in ("yesterday", "0:00", "23:59"):
        assert (
            now - timedelta(2.1) < datetime.fromtimestamp(parse_moment(text, "t")) <= datetime.now()
        )
    for text in ("last night", "25:00", "20261224", "-5"):
        with pytest.raises(schedload.UsageError, match=text):
            parse_moment(text, "t")


def test_events(farm):
    reporter, client = farm.start_reporter("a", "reservable=1"), farm.client()
    client.reserve("a", comment="-mine")
    client.release("a")
    client.drain("a", duration=2)
    eventually(lambda: not client.get_host("a").drained)
    farm.chooser.stop()
    farm.chooser.start()
    farm.await_hosts("a")
    reporter.kill()
    eventually(lambda: not client.hostnames())
    events = farm.json("history", "--events", "--host", "a")
    wanted = ["join", "reserve", "release", "drain", "undrain", "leave"]
    assert [row["event"] for row in events] == wanted and events[1]["text"] == "mine"
    assert len(client.history(events=True, user=events[1]["user"])) == 3
    assert "its time was up" in farm.run("history", "--events").stdout


def all_rows(file, **filters):
    query, count = HistoryQuery(False, 0, 1e12, **filters), 0
    while query:
        page, query = file.page(query)
        count += page.count('"id"')
    return count


def test_pages_miss_and_repeat_no_row_when_many_end_together(tmp_path):
    with closing(HistoryFile(tmp_path / "history.db")) as file:
        rows = [ended_job(number, 1000 + number // 700) for number in range(3000)]
        file.write(rows + rows[:10], [], 0, 1 << 30)
        assert (all_rows(file), all_rows(file, user="user1")) == (3000, 60)


def test_the_file_is_bounded_by_age_and_size_and_the_oldest_go(tmp_path):
    with closing(HistoryFile(tmp_path / "history.db")) as file:
        file.write([ended_job(number, number) for number in range(300)], [], 199.5, 1 << 20)
        assert all_rows(file) == 100
        for first in range(300, 10_000, 100):
            file.write([ended_job(n, n) for n in range(first, first + 100)], [], 0, 1 << 20)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.1 * (1 << 20)
        kept = all_rows(file)
        assert kept > 1000
        found = [bool(file.find(ended_job(9999 - back, 0)["id"])[0]) for back in (kept - 1, kept)]
        assert found == [True, False]


def newer_file(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript("CREATE TABLE jobs (id); PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda path: path.write_bytes(b"junk" * 999), "not a database"), (newer_file, "format 2")],
)
def test_a_file_that_cannot_be_used_is_reported_and_loses_no_job(cluster, work, spoil, cause):
    path = state_dir(cluster) / "history.db"
    path.parent.mkdir()
    spoil(path)
    before = path.read_bytes()
    cluster.start_chooser()
    cluster.add_host(socket.gethostname())
    job_id = cluster.run("run", "--", "printenv", "SCHEDLOAD_JOB_ID").stdout.strip()
    assert cause in cluster.run("history", status=1).stderr
    assert cause in cluster.run("status").stdout and cause in cluster.chooser.log
    cluster.chooser.restart()
    cluster.run("wait", job_id)
    assert path.read_bytes() == before
    path.rename(path.with_name("aside"))
    assert [row["id"] for row in cluster.json("history")] == [job_id]


def test_a_full_disk_is_reported_and_stops_no_pick(here):
    here.run("run", "--", "true")
    assert len(here.json("history")) == 1
    limit = resource.prlimit(here.chooser.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(here.chooser.pid, resource.RLIMIT_FSIZE, (4096, limit[1]))
    here.run("run", "--", "true")
    assert "cannot write the history" in here.run("history", status=None).stderr
    here.run("best")
    resource.prlimit(here.chooser.pid, resource.RLIMIT_FSIZE, limit)
    assert len(here.json("history")) == 2


def test_a_version_1_file_opens_whole(cluster):
    state_dir(cluster).mkdir()
    with closing(sqlite3.connect(state_dir(cluster) / "history.db")) as db:
        db.executescript((DATA / "history-v1.sql").read_text())
    cluster.start_chooser("history: {max_age: 36500d}")
    rows = cluster.json("history", "--since", "2026-01-01")
    assert [(row["status"], row["reason"]) for row in rows] == [(3, "exited"), (143, "cancelled")]
    cluster.run("wait", rows[0]["id"], status=3)
    assert cluster.json("history", "--events", "--since", "2026-01-01")[0]["event"] == "join"


def test_jobs_in_a_version_1_store_are_settled_by_a_version_1_endings_file(cluster):
    state_dir(cluster).mkdir()
    with closing(sqlite3.connect(state_dir(cluster) / "chooser.db")) as db:
        db.executescript((DATA / "store-v1-jobs.sql").read_text())
    cluster.start_chooser("counters: {vcs: 1}")
    (row,) = cluster.json("ps")
    assert (row["state"], row["use"], len(cluster.json("holds"))) == ("running", {"vcs": 1}, 1)
    shutil.copy(DATA / "endings-v1.jsonl", cluster.folder / "stored-a.json.endings")
    cluster.start_reporter("a", fake=False)
    cluster.run("wait", row["id"], status=5)
    assert cluster.json("holds") == []


def test_a_damaged_endings_file_is_left_alone_and_jobs_still_run(idle_lab):
    path = idle_lab.cluster.folder / "stored-a.json.endings"
    path.write_text("junk\n")
    lab = idle_lab.start()
    lab.run("wait", lab.detach("--", "true"))
    assert path.read_text() == "junk\n" and "endings is not used" in lab.reporter.log


@pytest.mark.parametrize("replicated", [False, pytest.param(True, marks=needs_etcd)])
def test_with_several_choosers_each_job_is_listed_once(idle_lab, replicated):
    lab, cluster, settings = idle_lab, idle_lab.cluster, {}
    if replicated:
        settings["etcd"] = {"endpoints": [f"http://127.0.0.1:{start_etcd(cluster)}"], "lease": 2}
    cluster.add_standby_ports(1)
    lab.start(**settings)
    second = cluster.start_chooser({"counters": {"vcs": 1}} | settings)
    eventually(lambda: "a joined" in second.log)
    ids = [lab.detach("--", "false"), lab.detach("--", *gated("j"))]
    assert lab.client.wait(ids[0]) == 1 and started("j") and lab.client.history()
    lab.chooser.kill()
    ids.append(lab.detach("--", "true"))
    assert lab.client.wait(ids[2]) == 0
    assert "part of the history is missing" in lab.run("history").stderr
    if replicated:
        assert (lab.client.wait(ids[0]), lab.states()) == (1, ["running"])
    lab.chooser.start()
    let_end("j")
    assert [cluster.client().wait(one) for one in ids] == [1, 0, 0]
    assert sorted(row["id"] for row in lab.client.history()) == sorted(ids)
