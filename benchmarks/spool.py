"""What waiting jobs cost a spool: as one array, and as jobs that were each submitted."""

import os
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.jobs import REMOTE, farm_with_sshd
from schedload._jobs.spool.entry import entry_text, read_entry
from schedload._system.ids import new_id
from tests.daemons import eventually
from tests.spools import end_spools, kill, own_spool, process_of

IDLE_SECONDS = 20
# Of the separate jobs, this many are really submitted. The rest are copies of their entries.
SUBMITTED = 1000


@contextmanager
def _full_farm():
    with farm_with_sshd() as (cluster, env), mock.patch.dict(os.environ, env):
        cluster.start_reporter(REMOTE, fake=False)
        cluster.chooser.reload("counters: {seat: 1}")
        client = cluster.client()
        client.hold(use="seat")
        try:
            yield cluster, client
        finally:
            end_spools(cluster.folder)


def _idle_cost():
    process = process_of(own_spool())
    time.sleep(2)
    before = sum(process.cpu_times()[:2])
    time.sleep(IDLE_SECONDS)
    return {
        "processes": 1 + len(process.children(recursive=True)),
        "megabytes": round(process.memory_info().rss / 1e6),
        "percent_of_a_core": round(100 * (sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS, 2),
    }


def _array(count):
    with _full_farm() as (cluster, _):
        began = time.perf_counter()
        words = "--detach", "--array", f"1-{count}", "--use", "seat", "--", "true"
        cluster.run("run", *words, cwd=cluster.folder)
        return {"seconds_to_submit": round(time.perf_counter() - began, 2)} | _idle_cost()


def _separate(count):
    with _full_farm() as (cluster, client):
        began = time.perf_counter()
        for _ in range(SUBMITTED):
            client.submit(["true"], use="seat", detach=True, cwd=cluster.folder)
        found = {"ms_to_submit_one": round(1000 * (time.perf_counter() - began) / SUBMITTED, 1)}
        waiting = own_spool() / "waiting"
        waiting.rename(aside := Path(f"{waiting}.aside"))  # So that nothing starts it again yet.
        kill(process_of(own_spool()))
        farm, plan, _ = read_entry(next(aside.iterdir()).read_bytes())
        for _ in range(count - SUBMITTED):
            copy = plan._replace(id=new_id())
            (aside / f"{time.time_ns():020}.{copy.id}").write_bytes(entry_text(farm, copy))
        began = time.perf_counter()
        aside.rename(waiting)
        cluster.run("spool")
        eventually(lambda: cluster.run("show", copy.id, status=None).stdout, 600)
        found["seconds_to_load_and_list"] = round(time.perf_counter() - began, 1)
        assert len(client.ps()) == count
        return found | _idle_cost()


def measure():
    cases = {"array": _array, "separate": _separate}
    return {name: {n: case(n) for n in (10_000, 100_000)} for name, case in cases.items()}
