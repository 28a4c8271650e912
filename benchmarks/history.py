"""What a long history costs: a listing of its last hour, and the picks that go on meanwhile."""

import multiprocessing
import os
import time
from contextlib import closing, contextmanager

import schedload
from benchmarks.picks import LARGEST, by_request
from benchmarks.rig import LONGEST_SECONDS, Rig, against, interleaved
from benchmarks.stalls import Bystander
from schedload._chooser.storage.history_file import HistoryFile
from schedload._model.backups import HISTORY
from tests.daemons import eventually
from tests.history_rows import ended_job

SHORT, LONG = 10_000, 1_000_000
IN_THE_LAST_HOUR = 1000
DAYS = 60


def _fill(rig, count):
    """The same last hour, which stays so for half an hour, after a longer or shorter past."""
    rig.chooser.stop()
    now, older = time.time(), count - IN_THE_LAST_HOUR
    path = rig.cluster.folder / f"state-{rig.cluster.ports[0]}" / HISTORY

    def ended(number):
        if number < older:
            return now - 7200 - DAYS * 86400 * (1 - number / older)
        return now - 1800 * (count - number) / IN_THE_LAST_HOUR

    with closing(HistoryFile(path)) as file:
        for first in range(0, count, SHORT):
            rows = [ended_job(number, ended(number)) for number in range(first, first + SHORT)]
            file.write(rows, [], 0, 1 << 40)
    os.sync()
    rig.chooser.start()
    eventually(lambda: rig.client.status()["chooser"]["hosts"] == rig.hosts, 120)
    rig.client.history(search="none")  # It waits for the index.
    assert len(rig.client.history(since="1h")) == IN_THE_LAST_HOUR
    return path.stat().st_size


def _list_each_second(dhost):
    with schedload.Client(dhost) as client:
        for _ in range(LONGEST_SECONDS):
            client.history(since="1h")
            time.sleep(1)


@contextmanager
def _listing(rig):
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_list_each_second, args=[rig.cluster.dhost])
    process.start()
    try:
        yield
        assert process.is_alive()
    finally:
        process.kill()
        process.join()


def _longest_call(rig, **query):
    def list_and_discard():
        with closing(rig.wire()) as wire:
            more = {}
            while more is not None:
                more = wire.ask({"op": "history", **query, **more})["more"]

    with closing(Bystander(rig.cluster.dhost)) as bystander:
        tries = [bystander.during(list_and_discard) for _ in range(3)]
    picks = sorted(round(one["longest"] / one["median"]) for one in tries)[1]
    return {"longest call, in picks": picks, "seconds": round(tries[-1]["own"], 2)}


def measure():
    with Rig(10) as short, Rig(LARGEST) as long:
        _fill(short, SHORT)
        found = {"megabytes": round(_fill(long, LONG) / 2**20)}
        listings = {
            f"{count:,} jobs": lambda rig=rig: rig.client.history(since="1h")
            for count, rig in ((SHORT, short), (LONG, long))
        }
        found["the last hour"] = against(f"{SHORT:,} jobs", interleaved(listings, repeats=5))
        found["cycles, with no listing"] = by_request(long)
        with _listing(long):
            found["cycles, with a listing each second"] = by_request(long)
        found["listing all of it"] = _longest_call(long)
        found["searching all of it"] = _longest_call(long, user="nobody")
    return found
