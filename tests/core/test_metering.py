"""The meter on a virtual clock, read back through the usage file."""

import itertools
from contextlib import closing

import pytest

from schedload._chooser.storage.usage_file import UsageFile
from schedload._core.features.metering import sums
from schedload._core.policy import CounterSensor
from schedload._model.units import DAY, GB, HOUR
from schedload._model.usage import AMOUNTS
from tests.core import usage_day
from tests.core.test_jobs import COPY, ask, join, start
from tests.usage_rows import MIDNIGHT, by_name, read, write

USER, FARM = ("user", "user"), ("farm", "")


@pytest.fixture
def file(tmp_path):
    with closing(UsageFile(tmp_path / "usage.db")) as file:
        yield file


@pytest.fixture
def core(make):
    return begin(make(owner_silence=DAY))


def begin(core):
    core.step_clock(MIDNIGHT)
    core.sample_use()
    return core


def spans(core, file, since=-DAY, until=DAY):
    core.sample_use()
    write(file, core.sums, core.wall)
    return by_name(read(file, MIDNIGHT + since, MIDNIGHT + until))


def figures(span, *names):
    return pytest.approx([span[name] for name in names], abs=0.01)


def end(core, job_id, session=None, **ending):
    ending = {0: {"reason": "exited", "status": 0, **ending}}
    core.run(core.farm.job_control.end(job_id, ("user", session or job_id), ending, core.now))


def test_a_scripted_day_matches_the_known_answer_within_one_percent(make, file):
    core, tasks = begin(make(**usage_day.POLICY)), usage_day.script(1)
    usage_day.Player(core, tasks).play(lambda: write(file, core.sums, core.wall))

    def check(since, until, names=(*AMOUNTS, "grants", "wait_total", "wait_max")):
        found = by_name(read(file, MIDNIGHT + since, MIDNIGHT + until))
        known = usage_day.known_use(tasks, since, until)
        assert found.keys() == known.keys()
        for key, span in found.items():
            wanted = pytest.approx({name: known[key][name] for name in names}, rel=0.01, abs=0.01)
            assert {name: span[name] or 0 for name in names} == wanted, (key, since, until)
            assert sum(span["licences"].values()) == pytest.approx(span["licence_held"])

    whole_hours = (0, DAY), (3 * HOUR, 15 * HOUR)
    for window in whole_hours:
        check(*window)
    # A grant in a period that is cut may be put on the wrong side.
    for window in (3777, 80_123), (30_100, 44_444):
        check(*window, AMOUNTS)
    write(file, core.sums, core.wall + 3 * DAY)
    for window in whole_hours:
        check(*window)
    write(file, core.sums, core.wall + 60 * DAY)
    check(0, DAY)


def test_what_is_not_measured_is_null_and_not_unused(core, file):
    core.add("a", gpus=1)
    core.pick(cpus=2, gpus=1)
    core.advance(100)
    span = spans(core, file)[USER]
    assert figures(span, "cpu_held", "gpu_held") == [200, 100]
    assert {span[name] for name in AMOUNTS if not name.endswith("_held")} == {None}


def test_an_attached_process_counts_from_its_attachment(core, file):
    core.add("a", mem_total=8 * GB, mem_free=8 * GB)
    hold = core.pick(cpus=2, mem=GB, session="s")
    core.advance(60)
    core.report("a", jobs={core.attach(hold, 9): (0.5, 2 * GB)})
    core.advance(40)
    core.release(hold)
    span = spans(core, file)[USER]
    assert figures(span, "cpu_held", "cpu_used", "cpu_unused") == [200, 20, 60]
    assert (span["mem_used"] / GB, span["mem_unused"]) == (pytest.approx(80), 0)


def test_a_jobs_cpu_time_corrects_its_samples_over_its_whole_run(core, file):
    join(core)
    hold = ask(core, "j", cpus=4)
    start(core, hold)
    core.introduce_jobs()
    core.report("a", jobs={hold.job_name(0): (4, 0)})
    for _ in range(40):
        core.advance(HOUR / 10)
        core.sample_use()
    end(core, "j", elapsed=4 * HOUR, cpu_time=4 * HOUR)
    for hour in range(4):
        span = spans(core, file, hour * HOUR, (hour + 1) * HOUR)[USER]
        assert figures(span, "cpu_used", "cpu_unused") == [HOUR, 3 * HOUR]


def test_copies_that_are_said_to_end_twice_at_once_count_once(core, file):
    join(core)
    start(core, ask(core, "j", cpus=1, count=40))
    core.advance(10)
    ending = {"reason": "exited", "status": 0, "elapsed": 10, "cpu_time": 3}
    endings = dict.fromkeys(range(40), ending)
    works = [core.farm.job_control.end("j", ("user", "j"), endings, core.now) for _ in range(2)]
    assert len(list(itertools.zip_longest(*works))) > 3
    assert figures(spans(core, file)[USER], "cpu_used", "cpu_unused") == [120, 280]


def test_holds_that_count_for_nothing_or_have_no_cpus(core, file):
    core.add("a")
    core.add("seats", by_request=1)
    core.pick(hold_key=None, hold_time=5, user="spacer")
    unheard = core.pick(user="unheard")
    core.run(core.farm.revoke(unheard, core.now))
    brief, sampled = (core.pick(host="seats") for _ in range(2))
    core.advance(10)
    core.release(brief)
    found = spans(core, file)
    assert [name for kind, name in found if kind == "user"] == [sampled.user]
    assert (found[USER]["cpu_held"], found[USER]["grants"]) == (0, 2)
    assert found["host", "seats"]["cpu_total"] is None
    assert found[FARM]["cpu_total"] == pytest.approx(40)


def test_a_hold_with_many_slots_is_one_grant(core, file):
    core.add("a", 2, counter_seat=2)
    core.add("b", 2, counter_seat=3)
    core.pick(count=4, cpus=1, use="seat", program="make")
    core.advance(10)
    found = spans(core, file)
    assert figures(found["app", "make"], "cpu_held", "licence_held", "grants") == [40, 40, 1]
    assert figures(found["host", "b"], "licence_held", "licence_total", "grants") == [20, 30, 1]
    assert figures(found["licence", "seat"], "licence_held", "licence_total", "covered") == [
        40,
        50,
        10,
    ]


def test_hosts_and_sensors_count_only_while_they_answer(make, file):
    core = begin(make(counters={"vcs": 5}, counter_sensors={"vcs": CounterSensor("free")}))
    core.advance(50)
    core.sample_use()
    core.advance(50)
    core.add("a", dynamic={"free": 2, "total_pctcpu": 50})
    core.advance(50)
    core.sample_use()
    core.leave("a")
    core.advance(50)
    found = spans(core, file)
    assert figures(found["host", "a"], "covered", "cpu_total", "cpu_used") == [50, 200, 100]
    # A reading stands for all the time since the sample before it.
    assert figures(found["licence", "vcs"], "covered", "licence_used") == [200, 300]


def test_a_restart_counts_nothing_twice_and_not_the_time_between(make, file):
    old = begin(make(owner_silence=DAY))
    join(old)
    hold = ask(old, "j", cpus=2, gpus=1, waited=7)
    start(old, hold)
    old.report("a", jobs={hold.job_name(0): (1, 0)})
    old.advance(100)
    spans(old, file)
    new = make(owner_silence=DAY)
    new.restore_from(old, down_for=1000)
    new.sample_use()
    join(new)
    new.report("a", jobs={hold.job_name(0): (1, 0)})
    new.advance(50)
    end(new, "j", elapsed=1150, cpu_time=1150)
    found = spans(new, file)
    assert figures(found[USER], "cpu_held", "cpu_used", "grants", "wait_total") == [300, 150, 1, 7]
    assert found[FARM]["covered"] == pytest.approx(150)


def test_a_hold_that_its_owner_claims_counts_from_then(core, file):
    core.add("a")
    core.claim({"hold_key": "k", "age": 500, "slots": [{"host": "a", "load": 2}]})
    core.advance(10)
    core.release_key("k")
    assert figures(spans(core, file)[USER], "cpu_held", "grants") == [20, 0]


@pytest.mark.parametrize("seconds", [-HOUR, HOUR])
def test_a_step_of_the_wall_clock_changes_no_total(core, file, seconds):
    core.add("a")
    core.pick()
    core.advance(100)
    core.sample_use()
    core.step_clock(seconds)
    core.advance(50)
    assert figures(spans(core, file)[FARM], "cpu_held", "cpu_total") == [150, 600]
    assert spans(core, file, 0, 300)[FARM]["cpu_held"] == pytest.approx(100)


def test_too_many_names_share_one_row_and_keep_the_sum(core, file, monkeypatch):
    monkeypatch.setattr(sums, "MOST_OTHER_ROWS", 20)
    core.add("a")
    for number in range(200):
        hold = core.pick(app=f"app{number}")
        core.advance(1)
        core.release(hold)
    core.sample_use()
    assert len(core.sums.others) < 30
    apps = {
        name: span["cpu_held"] for (kind, name), span in spans(core, file).items() if kind == "app"
    }
    assert sum(apps.values()) == pytest.approx(200) and apps["(other)"] > 170


def test_sampling_is_done_in_steps_and_a_hold_may_end_between_them(core, file):
    for number in range(300):
        core.add(f"h{number}")
    holds = [core.pick() for _ in range(300)]
    core.advance(10)
    steps = 0
    for steps, _ in enumerate(core.farm.meter.sample(core.now), 1):
        core.release(holds[steps * 7 % 300])
    assert steps > 30
    assert figures(spans(core, file)[USER], "cpu_held", "grants") == [3000, 300]


@pytest.mark.parametrize("pids", [(2, 3, 4), (2, 2, 2)], ids=["new runners", "a reused runner"])
def test_jobs_that_share_a_slot_count_their_use_and_its_spare_time_once(core, file, pids):
    join(core)
    hold = core.pick(cpus=4, session="s", serial=1, hold_time=None)

    def begin_job(job_id, pid):
        job = {"id": job_id, "command": "make", "serial": 1000 + pid}
        job["copies"] = [COPY | {"rank": 0, "session": pid}]
        origin, epoch = hold.request.origin, core.farm.epoch
        core.run(core.farm.job_control.start("user", hold.key, origin, epoch, job, core.now))
        core.report("a", jobs={hold.job_name(0): (1, 10)})

    def wait():
        core.advance(20)
        core.sample_use()

    begin_job("long", 1)
    for job_id, pid in ("first", pids[0]), ("second", pids[1]):
        wait()
        begin_job(job_id, pid)
        wait()
        end(core, job_id, "s", elapsed=20, cpu_time=20)
    wait()
    end(core, "long", "s", elapsed=100, cpu_time=100)
    wait()
    begin_job("alone", pids[2])
    wait()
    end(core, "alone", "s", elapsed=20, cpu_time=20)
    span = spans(core, file)[USER]
    assert figures(span, "cpu_held", "cpu_used", "cpu_unused", "mem_used") == [560, 160, 320, 800]
