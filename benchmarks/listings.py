"""What each listing costs on a large farm, and what a search costs in a long history.

A command's cost is its own CPU time and the chooser's. It is set against `rschedule best`.
"""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import median

import psutil

from benchmarks.rig import MB, NEVER_FREE, Rig, chosen
from schedload._chooser.storage.history_file import HistoryFile
from schedload._model.backups import HISTORY
from schedload._views.table import LISTINGS
from tests.daemons import BIN, eventually
from tests.history_rows import ended_job
from tests.web.site import Site

HOSTS, ROUNDS = 5000, 5
SHORT, LONG, FOUND = 10_000, 1_000_000, 20
FAILING = (
    ["--match", "cpus > 4096"], ["--mem", str(NEVER_FREE)], ["--cpus", "4096"], ["--gpus", "9"],
)  # fmt: skip


def _seconds_of(pid):
    """Of all its threads, exactly. psutil's figures are whole ticks."""
    return time.clock_gettime((~pid << 3) | 2)


def _run(rig, words):
    """The CPU seconds of a command, those that the chooser spent meanwhile, and its peak memory."""
    before = _seconds_of(rig.chooser.pid)
    command = subprocess.Popen(
        [BIN / "rschedule", *words], env=rig.cluster.environment(), stdout=subprocess.DEVNULL
    )
    peak = 0
    while not (ended := os.wait4(command.pid, os.WNOHANG))[0]:
        with open(f"/proc/{command.pid}/status") as status:
            peak = next((int(line.split()[1]) for line in status if "VmHWM" in line), peak)
        time.sleep(0.002)
    command.returncode = ended[1]
    assert not command.returncode, words
    return sum(ended[2][:2]), _seconds_of(rig.chooser.pid) - before, peak * 1024


def against_a_pick(gpus=0):
    cases = [["best", "--hold-time", "0"], *(["explain", *words] for words in FAILING)]
    listings = [[name] for name, listing in LISTINGS.items() if not listing.takes_id]
    for words in [*listings, ["top", "--sort=cpu"], ["top", "--sort=mem"]]:
        cases += [words, [*words, "--json"], [*words, "--csv"]]
    with Rig(HOSTS, gpus=gpus) as rig:
        rounds = [[sum(_run(rig, words)[:2]) for words in cases] for _ in range(ROUNDS)]
    pick, *costs = map(median, zip(*rounds, strict=True))
    ratios = zip(map(" ".join, cases[1:]), (round(cost / pick, 2) for cost in costs), strict=True)
    return {"best, ms": round(1000 * pick), **dict(sorted(ratios, key=lambda pair: -pair[1]))}


def _fill(rig, count):
    """A day of jobs, of which a few have a rare word. They are not indexed, as after an upgrade."""
    rig.chooser.stop()
    path, now = rig.cluster.folder / f"state-{rig.cluster.ports[0]}" / HISTORY, time.time()
    with closing(HistoryFile(path)) as file:
        for first in range(0, count, SHORT):
            numbers = range(first, first + SHORT)
            rows = [ended_job(number, now - 80_000 * (1 - number / count)) for number in numbers]
            for number, row in zip(numbers, rows, strict=True):
                row["command"] += " --zebrafish" * (number % (count // FOUND) == 0)
            file.write(rows, [], 0, 1 << 40)
    rig.chooser.start()
    began = time.monotonic()
    assert len(rig.client.history(search="zebra")) == FOUND
    index = sum(one.stat().st_size for one in path.parent.glob("history-index.db*"))
    sizes = {"history, MB": path.stat().st_size // MB, "index, MB": index // MB}
    return sizes | {"indexing, s": round(time.monotonic() - began, 1)}


def _in_rweb(site, word, count):
    """Each search is a new one, so that none is answered from rweb's cache."""
    before = _seconds_of(site.daemon.pid)
    for number in range(50):
        found = site.json("/live/jobs", params={"q": word, "since": f"{2 + number}d"})
        assert found["data"]["ended"]["count"] == count
    spent = (_seconds_of(site.daemon.pid) - before) / 50
    return spent, psutil.Process(site.daemon.pid).memory_info().rss


def _slowest_page(site, work):
    with ThreadPoolExecutor(1) as pool:
        done, slowest = pool.submit(work), 0
        while not done.done():
            began = time.monotonic()
            site.json("/live/farm")
            slowest = max(slowest, time.monotonic() - began)
            time.sleep(0.02)
        done.result()
    return round(1000 * slowest)


def _searching(rig, site):
    found = {}
    for word, count in ("zebra", FOUND), ("aardvark", 0):
        tries = [_run(rig, ["history", "--search", word]) for _ in range(ROUNDS)]
        own, chooser, peak = map(median, zip(*tries, strict=True))
        spent, rss = _in_rweb(site, word, count)
        found[f"{count} found"] = {
            "command, ms": round(1000 * own, 1), "command, MB": peak // MB,
            "rweb, ms": round(1000 * spent, 1), "rweb, MB": rss // MB,
            "chooser, ms": round(1000 * chooser, 1),
        }  # fmt: skip
    found["slowest farm page during searches, ms"] = _slowest_page(
        site, lambda: _in_rweb(site, "zebraf", FOUND)
    )
    for form in "--json", "--csv", "--no-csv":
        own, _, peak = _run(rig, ["history", "--since=2d", form])
        found[f"all, {form}"] = {"command, s": round(own, 1), "command, MB": peak // MB}

    def download():
        with site.http.stream("GET", "/api/v1/history?since=2d&csv") as response:
            assert sum(1 for _ in response.iter_lines()) > SHORT

    found["slowest farm page during a download of all, ms"] = _slowest_page(site, download)
    return found | {"rweb after that, MB": psutil.Process(site.daemon.pid).memory_info().rss // MB}


def searching():
    found = {}
    for count in SHORT, LONG:
        with ExitStack() as stack:
            rig = stack.enter_context(Rig(10))
            sizes = _fill(rig, count)
            eventually(lambda rig=rig: len(rig.client.hostnames()) == rig.hosts)
            found[f"{count:,} jobs"] = sizes | _searching(rig, Site(rig.cluster))
    return found


CASES = {"farm": against_a_pick, "gpus": lambda: against_a_pick(4), "search": searching}


def measure(*names):
    return {name: CASES[name]() for name in chosen(names, CASES)}
