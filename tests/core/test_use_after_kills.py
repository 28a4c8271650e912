"""Use is counted once, whenever the chooser is killed. The clock is virtual."""

import random
from contextlib import closing

import msgpack
import pytest

from schedload._chooser.storage.usage_file import UsageFile
from schedload._chooser.timekeeper import Timekeeper
from schedload._chooser.usage_log import UsageLog
from schedload._core.farm import Farm
from schedload._core.features.metering.gaps import PROGRESS
from schedload._core.features.metering.sums import Sums
from schedload._model.units import DAY
from tests.core.test_jobs import COPY, ask, join, start
from tests.core.test_metering import end
from tests.usage_rows import MIDNIGHT, by_name, read


class Chooser:
    """A farm with a store and a usage file, which it writes in the order that slchoosed does."""

    def __init__(self, core, file):
        self.core, self._file, self._store = core, file, {}
        self._log = UsageLog(file.path, print, Timekeeper(print))
        self.restart()
        self._store[PROGRESS] = core.farm.hold_meter.gaps.next_write()

    def flush(self):
        changes = self.core.farm.effects.changes
        records = self._store | msgpack.unpackb(msgpack.packb(changes))
        self._store = {key: value for key, value in records.items() if value is not None}
        changes.clear()

    def save(self, steps=3):
        """Write the file, then its progress to the store, and then drop the ended jobs."""
        core, meter = self.core, self.core.farm.hold_meter
        core.run(meter.catch_up())
        self.flush()
        progress = meter.gaps.next_write()
        self._file.write(core.sums.take_others(), core.wall, self._log.settings, ("id", progress))
        if steps > 1:
            self._store[PROGRESS] = progress
        if steps > 2:
            self._store = {key: one for key, one in self._store.items() if key[:6] != "ended/"}

    def restart(self, down_for=0):
        core = self.core
        core.now += down_for
        core.sums = Sums()
        core.farm = Farm(core.farm.policy, epoch="new", wall_offset=MIDNIGHT, sums=core.sums)
        saved = self._log.with_progress(self._store, "id")
        core.farm.restore(msgpack.unpackb(msgpack.packb(saved)), core.now)
        core.farm.queue_service.is_paused = False
        core.sample_use()
        join(core)

    def counted(self):
        self.save()
        totals = {row["kind"]: row["total"] for row in self.core.usage_rows()}
        return totals, by_name(read(self._file, MIDNIGHT, MIDNIGHT + DAY))


@pytest.fixture
def chooser(make, tmp_path):
    with closing(UsageFile(tmp_path / "usage.db")) as file:
        yield Chooser(make(owner_silence=DAY, counters={"seat": 99}), file)


@pytest.mark.parametrize("seed", range(6))
def test_every_job_is_counted_once_among_kills_at_every_step(chooser, seed):
    rng, core = random.Random(seed), chooser.core
    running, lengths = {}, []

    def end_those_due():
        for name, (hold, ends_at, length) in list(running.items()):
            core.report("a", jobs={one.job_name(0): (0.5, 0) for one, _, _ in running.values()})
            if ends_at <= core.now:
                end(core, name, elapsed=length, cpu_time=length / 2)
                core.release_key(hold.key)
                del running[name]
        chooser.flush()

    while len(lengths) < 40 or running:
        core.advance(1)
        if len(lengths) < 40 and len(running) < 10 and rng.random() < 0.6:
            lengths.append(length := rng.choice([1, 2, 5, 30]))
            hold = ask(core, f"j{len(lengths)}", cpus=2, use="seat", program="make")
            start(core, hold)
            running[hold.key] = hold, core.now + length, length
        end_those_due()
        if rng.random() < 0.15:
            core.sample_use()
        if (steps := rng.randint(-2, 3)) > 0:
            chooser.save(steps)
        if steps in (0, 1, 2) and rng.random() < 0.3:
            chooser.restart(down_for=rng.choice([0, 1, 3]))
            end_those_due()

    totals, spans = chooser.counted()
    seconds = sum(lengths)
    assert totals == pytest.approx(dict.fromkeys(("user", "account", "host"), 2 * seconds))
    for key in ("user", "user"), ("app", "make"), ("host", "a"), ("farm", ""):
        figures = [spans[key][name] for name in ("cpu_held", "licence_held", "grants")]
        assert figures == pytest.approx([2 * seconds, seconds, 40], abs=0.1), key
    assert spans["licence", "seat"]["licence_held"] == pytest.approx(seconds, abs=0.1)
    assert spans["user", "user"]["cpu_used"] == pytest.approx(seconds / 2, abs=0.1)


def claim_job(core, store, age):
    """The submitter says that job j still runs."""
    job = {"id": "j", "command": "make", "serial": 2, "age": age, "copies": [COPY | {"rank": 0}]}
    hold = {"hold_key": "j", "job_id": "j", "program": "make", "age": age, "store": store}
    assert core.claim(hold | {"slots": [{"host": "a", "load": 1}], "jobs": [job]}) == []


def test_a_job_that_its_submitter_claims_again_after_its_end_counts_once(chooser):
    core = chooser.core
    core.advance(1)
    start(core, ask(core, "j", session="s", program="make"))
    core.advance(20)
    end(core, "j", "s", elapsed=20, cpu_time=20)
    core.release_key("j")
    for age in 22, 24:  # The submitter never gets the answer.
        chooser.flush()
        chooser.restart(down_for=2)
        claim_job(core, "this store", age)
        end(core, "j", "s", elapsed=20, cpu_time=20)
        core.release_key("j")
    totals, spans = chooser.counted()
    figures = [spans["user", "user"][name] for name in ("cpu_held", "cpu_used", "grants")]
    assert [totals["user"], *figures] == pytest.approx([20, 20, 20, 1], abs=0.01)


def test_a_job_that_its_reporter_ends_before_its_submitter_claims_it_counts_once(chooser):
    core = chooser.core
    core.advance(1)
    start(core, ask(core, "j", session="s", program="make"))
    chooser.flush()
    chooser.restart(down_for=20)
    for _ in range(2):
        end(core, "j", "s", elapsed=10, cpu_time=10)
        core.release_key("j")
        claim_job(core, "this store", 20)
    counted = chooser.counted()[1]["user", "user"]
    figures = [counted["cpu_held"], counted["cpu_used"]]
    assert figures == pytest.approx([10, 10], abs=0.01)


@pytest.mark.parametrize(("store", "seconds"), [("this store", 60), ("a standby's", 10)])
def test_the_time_before_a_claim_counts_unless_another_chooser_had_the_job(chooser, store, seconds):
    core = chooser.core
    chooser.restart(down_for=100)
    core.advance(2)
    claim_job(core, store, 50)
    core.advance(10)
    end(core, "j", "s", elapsed=60, cpu_time=0)
    assert chooser.counted()[1]["user", "user"]["cpu_held"] == pytest.approx(seconds)


def test_a_job_that_is_freed_by_force_after_a_restart_is_in_the_totals(chooser):
    core = chooser.core
    start(core, ask(core, "j", use="seat", program="make"))
    core.advance(100)
    chooser.flush()
    chooser.restart()
    core.run(core.farm.force_release("user", "j", core.now))
    assert chooser.counted()[0]["user"] == pytest.approx(100)
