"""Requests of many different sizes, against as many of one size."""

import time
from statistics import median

from benchmarks.fleet import GB, POOLS
from benchmarks.rig import LONGEST_SECONDS, MB, NEVER_FREE, Rig, against, chosen
from tests.daemons import eventually

TARGET = 3
MEMS = [{"mem": GB + number * 256 * MB} for number in range(200)]
PAIRS = [{"cpus": cpus, "mem": mem * 2 * GB} for cpus in range(1, 11) for mem in range(1, 21)]
# The sizes, and the keywords that all the picks share.
PICKS = {
    "plain": (MEMS, {}),
    "pool": (MEMS, {"pool": "all"}),
    "pack": (MEMS, {"rating": "pack"}),
    "pool-pack": (MEMS, {"pool": "all", "rating": "pack"}),
    "pairs": (PAIRS, {}),
}
BATCH_LINES = 500


def _compare(timer, sizes, rounds):
    """Time all the sizes and then the middle one as often, in turn. The first round warms up."""
    lists = {"one size": [sizes[len(sizes) // 2]] * len(sizes), "many": sizes}
    taken = [{name: timer(one) for name, one in lists.items()} for _ in range(rounds + 1)]
    times = {name: median(one[name] for one in taken[1:]) * 1e6 for name in lists}
    return {"one size, us": round(times["one size"], 1)} | against("one size", times)["many"]


def _picks(rig, sizes, shared):
    def mean_pick(sizes):
        """Each hold is released before the next pick, and the release is not timed."""
        total = 0
        for size in sizes:
            start = time.perf_counter()
            with rig.client.hold(**size, **shared):
                total += time.perf_counter() - start
        return total / len(sizes)

    return _compare(mean_pick, sizes, rounds=7)


def _batch(rig):
    """From the command's start to its first waiter. No line fits, so no job ever starts."""

    def until_it_asks(sizes):
        job_file = rig.cluster.folder / f"jobs-{time.monotonic_ns()}"
        job_file.write_text("".join(f"--mem {size // MB}M -- true\n" for size in sizes))
        start = time.perf_counter()
        batch = rig.cluster.spawn("batch", "--ssh", "false", job_file)
        eventually(lambda: rig.count_waiters() or batch.poll() is not None, LONGEST_SECONDS)
        seconds = time.perf_counter() - start
        assert batch.poll() is None, batch.communicate()
        batch.kill()
        rig.await_empty_queue()
        return seconds

    return _compare(until_it_asks, [NEVER_FREE + n * MB for n in range(BATCH_LINES)], rounds=3)


def measure(*names, hosts=None):
    names, found = chosen(names, [*PICKS, "batch"]), {"target ratio of picks": TARGET}
    if picks := [name for name in names if name in PICKS]:
        with Rig(hosts or 3000, settings={"pools": POOLS}) as rig:
            assert len(rig.client.hostnames(pool="all")) == rig.hosts
            found |= {name: _picks(rig, *PICKS[name]) for name in picks}
    if "batch" in names:
        with Rig(hosts or 1000) as rig:
            found["batch"] = _batch(rig)
    return found
