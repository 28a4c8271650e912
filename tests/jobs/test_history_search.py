"""The history's index and pages, against a plain filter of every row."""

import json
import math
import random
import re
import sqlite3
from contextlib import closing

import pytest

from schedload._chooser.storage import history_index
from schedload._chooser.storage.bounded_file import bytes_in_use
from schedload._chooser.storage.history_file import HistoryFile, HistoryQuery
from schedload._cli.main import rschedule
from schedload._model.search import parse_search
from tests.accounts import OTHER, needs_root
from tests.daemons import eventually
from tests.history_rows import ended_job

WORDS = ["alpha", "alps", "Beta", "été", "a/b.txt", "b", "--key=secret", "x_y", '"', "NOT"]
TERMS = ["al", "ALPHA", "b.t", "ÉT", "secret", "ma", "y", "not"]


def random_job(chance, number):
    return ended_job(number, 1000 + chance.randrange(300) / 4) | {
        "id": f"j{number}",
        "user": chance.choice(["ann", "an n", "bob"]),
        "command": " ".join([chance.choice(["make", "./sim"]), *chance.sample(WORDS, 2)]),
        "app": chance.choice([None, "sim", "sim 2"]),
        "batch": chance.choice([None, "k1", "k12"]),
        "hostnames": chance.sample(["n1", "N10", "n1.x"], chance.randrange(3)),
        "status": chance.choice([0, 0, 1, None]),
    }


def is_found(job, term, reader):
    """As the manual has it: the term's words in order, of which the last may be a beginning."""
    command = job["command"] if reader in (None, job["user"]) else job["command"].split()[0]
    words = re.findall(r"[^\W_]+", term)
    pattern = r"(?<![^\W_])" + r"[\W_]+".join(words)
    texts = [job["id"], job["user"], job["app"] or "", *job["hostnames"], command]
    return any(re.search(pattern, text, re.IGNORECASE) for text in texts)


def is_selected(job, query, terms):
    return (
        query.since <= job["ended"] < query.before
        and query.user in (None, job["user"])
        and query.app in (None, job["app"])
        and query.batch in (None, job["batch"])
        and not (query.failed and job["status"] == 0)
        and (not query.hosts or query.hosts[0] in map(str.lower, job["hostnames"]))
        and all(is_found(job, term, query.reader) for term in terms)
    )


def catch_up(file):
    while file.index.behind:
        file.extend_index()
        assert not file.index.problem


def read(file, query):
    rows = []
    while query:
        is_backwards = query.newest
        text, query = file.page(query)
        rows = json.loads(text) + rows if is_backwards else rows + json.loads(text)
    return rows


def ids_found(file, search):
    query = HistoryQuery(False, 0, math.inf, search=[search], is_indexed=True)
    return [job["id"] for job in read(file, query)]


@pytest.mark.parametrize("seed", range(4))
def test_any_query_gives_what_a_filter_of_every_row_does(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(history_index, "ROWS_A_STEP", 70)
    chance, kept, answered = random.Random(seed), {}, 0
    with closing(HistoryFile(tmp_path / "history.db")) as file:
        for turn in range(12):
            jobs = [random_job(chance, 40 * turn + number) for number in range(40)]
            # A row with no status may be corrected.
            lost = [job for job in kept.values() if job["status"] is None][-3:]
            jobs += [job | {"status": 0, "ended": job["ended"] + 9} for job in lost]
            oldest = 1000 + 2 * turn
            while file.write(jobs, [], oldest, 1 << 30):
                pass
            kept = {job["id"]: job for job in [*kept.values(), *jobs]}
            kept = {name: job for name, job in kept.items() if job["ended"] > oldest}
            if chance.random() < 0.3:
                file.close()
                continue
            catch_up(file)
            for _ in range(40):
                terms = chance.sample(TERMS, chance.randrange(3))
                choices = {
                    "user": ["ann", "an n"], "app": ["sim"], "batch": ["k1"], "failed": [True],
                    "hosts": [("n1",)], "reader": ["ann", "bob"], "newest": [True],
                    "before": [1030.25, 1060], "limit": [1, 7],
                }  # fmt: skip
                query = HistoryQuery(
                    False,
                    chance.choice([0, 1020.5]),
                    math.inf,
                    search=parse_search(" ".join(terms), "search") if terms else (),
                    is_indexed=bool(terms) or chance.random() < 0.7,
                    **{
                        key: chance.choice(its)
                        for key, its in choices.items()
                        if chance.random() < 0.3
                    },
                )
                found = read(file, query)
                wanted = [job["id"] for job in kept.values() if is_selected(job, query, terms)]
                assert sorted(job["id"] for job in found) == sorted(wanted), query
                assert [job["ended"] for job in found] == sorted(job["ended"] for job in found)
                answered += bool(wanted)
    assert answered > 100


def test_indexing_a_full_history_evicts_nothing_and_what_is_evicted_leaves_the_index(tmp_path):
    path, size = tmp_path / "history.db", 1 << 20

    def count():
        with closing(sqlite3.connect(path)) as db:
            return db.execute("SELECT count(*) FROM jobs").fetchone()[0], bytes_in_use(db)

    def add(file, numbers):
        for first in numbers[::100]:
            file.write([ended_job(n, n) for n in range(first, first + 100)], [], 0, size)

    with closing(HistoryFile(path)) as file:
        add(file, range(1, 3000))
        full = count()
        assert full[0] < 3000
        catch_up(file)
        file.write([], [], 0, size)
        assert count() == full and len(ids_found(file, "nightly")) == full[0]
        add(file, range(3001, 4000))
        catch_up(file)
        entries = file.index.matches("nightly", 0, math.inf, 10**6, newest=False)[0]
        assert len(entries) == count()[0]


@pytest.mark.parametrize("mishap", ["deleted", "junk", "another history", "an older copy"])
def test_the_index_is_made_again(mishap, tmp_path):
    path, index = tmp_path / "history.db", tmp_path / "history-index.db"
    jobs = [ended_job(number, number) for number in range(1, 9)]
    with closing(HistoryFile(path)) as file:
        file.write(jobs, [], 0, 1 << 30)
        copy = path.read_bytes()
        catch_up(file)
        file.write([], [], 3 if mishap == "an older copy" else 0, 1 << 30)
    if mishap == "junk":
        index.write_bytes(b"junk" * 2000)
    elif mishap == "an older copy":
        path.write_bytes(copy)
    else:
        (index if mishap == "deleted" else path).unlink()
        jobs = jobs if mishap == "deleted" else [ended_job(n, n) for n in range(21, 31)]
    with closing(HistoryFile(path)) as file:
        file.write(jobs if mishap == "another history" else [], [], 0, 1 << 30)
        catch_up(file)
        assert ids_found(file, "nightly") == [job["id"] for job in jobs]


def fill(cluster, port, jobs):
    with closing(HistoryFile(cluster.folder / f"state-{port}" / "history.db")) as file:
        file.write(jobs, [], 0, 1 << 30)


def test_many_pages_from_two_choosers_in_each_form(cluster):
    cluster.add_standby_ports(1)
    jobs = [ended_job(n, 1.7e9 + n // 3) | {"status": int(n % 100 == 0)} for n in range(2400)]
    # Both have some. Of those, the second has only guessed at the ends, and much later.
    guesses = [job | {"status": None, "ended": job["ended"] + 500} for job in jobs[:300:2]]
    fill(cluster, cluster.ports[0], jobs[::2])
    fill(cluster, cluster.ports[1], jobs[1::2] + guesses + jobs[-200::2])
    for _ in cluster.ports:
        cluster.start_chooser("history: {max_age: 36500d}")
    ids, since = sorted(job["id"] for job in jobs), ("--since", "2020-01-01")
    rows = cluster.json("history", *since)
    assert sorted(row["id"] for row in rows) == ids
    assert [row["ended"] for row in rows] == [job["ended"] for job in jobs]
    for form in (), ("--csv",):
        lines = cluster.run("history", *since, *form).stdout.splitlines()[1:]
        assert sorted(line[:10] for line in lines) == ids
    latest = cluster.json("history", "--limit", 900)
    assert [row["ended"] for row in latest] == [row["ended"] for row in rows[-900:]]
    assert {row["id"] for row in latest} == {row["id"] for row in rows[-900:]}
    failed = [job["id"] for job in jobs[::100]]
    assert [row["id"] for row in cluster.json("history", "--failed", *since)] == failed
    found = cluster.client().history(search="SEED 2399")
    assert [row["id"] for row in found] == [jobs[-1]["id"]]


@needs_root
def test_a_search_finds_only_what_its_caller_may_see(here):
    here.run("run", "--comment", "nightly", "--", "true", "--key=hunter2", "--env", "A=swordfish")
    eventually(lambda: here.json("history"))

    def finds(search, account=None):
        return bool(here.json("history", "--search", search, account=account, cwd="/"))

    assert finds("hunt") and finds("tru night", OTHER)
    assert not (finds("hunt", OTHER) or finds("sword") or finds("unter2"))


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--search", "..."], "needs a letter or a digit"),
        (["--search", "x" * 2_000_000], "the limit is 200"),
        (["--search", "two", "words"], "in quotes"),
        (["--limit", "0"], "at least 1"),
        (["--events", "--failed"], "--failed means nothing with --events"),
        (["--" + "x" * 2_000_000], "unknown option"),
    ],
    ids=range(6),
)
def test_bad_options_are_refused_briefly(words, why, capsys):
    assert rschedule(["history", *words]) == 2
    assert why in (said := capsys.readouterr().err) and len(said) < 200
