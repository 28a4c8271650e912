"""What jobs use of their GPUs, and the ending of one that is over its share."""

import pytest

from schedload._core.hosts.gpus import DeviceProcess
from schedload._core.hosts.membership import Report
from schedload._model.gpu_shares import framework_limit
from schedload._model.units import GB, MB
from tests.core.driver import NEVER
from tests.core.test_jobs import RUNNER, SOCKET, ask, report_end, start, supervised
from tests.gpu_fields import H100, gpu_fields


def join(core):
    report = Report({"hostname": "a", "cpus": 64, **gpu_fields(H100)}, job_socket=SOCKET)
    core.farm.join(report, core.now, interval=NEVER)


@pytest.fixture
def core(make):
    join(core := make(owner_silence=NEVER))
    return core


def run(core, name, share=None):
    hold = ask(core, name, **{"gpu_mem": share, "gpu_shared": True} if share else {"gpus": 1})
    start(core, hold, copy=RUNNER)
    return hold


def process(hold, mem, util=None):
    return DeviceProcess(0, 1, mem, "user", jobs=(hold.job_name(0),) if hold else (), util=util)


def report(core, *processes, util=0, after=0):
    """Return the reasons for which jobs are now to be ended, by their ids."""
    core.advance(after)
    core.farm.effects.requests.clear()
    used = sum(one.mem for one in processes)
    core.report("a", gpu_processes=processes, gpu0_mem_used=used, gpu0_util=util)
    orders = (frame for _, frame in core.farm.effects.requests if "overuse" in frame)
    return {frame["job"].split("/")[1]: frame["overuse"] for frame in orders}


def figures(core):
    control = core.farm.job_control
    rows = [control.running_row(job, core.now) for job in control.running()]
    return [(row.get("gpu_util"), row.get("peak_gpu_mem")) for row in rows]


def test_a_job_over_its_share_is_ended_only_once_a_neighbours_no_longer_fits(core):
    greedy = run(core, "greedy", "8G")
    assert not report(core, process(greedy, 79 * GB))
    report(core, process(greedy, 8 * GB))
    honest = run(core, "honest", "40G")
    assert not report(core, process(greedy, 40 * GB), process(honest, GB))
    assert report(core, process(greedy, 60 * GB), process(honest, GB)) == {
        "greedy": "it used 60G of GPU 0 with a share of 8G, and another share no longer fitted"
    }


def test_of_two_that_are_over_only_the_furthest_is_ended(core):
    some, more, _ = (run(core, name, "20G") for name in ("some", "more", "idle"))
    assert list(report(core, process(some, 30 * GB), process(more, 35 * GB))) == ["more"]


@pytest.mark.parametrize("share", [256 * MB, GB, 8 * GB, 40 * GB])
@pytest.mark.parametrize("count", [1, 4])
def test_a_job_that_obeys_its_settings_is_never_ended_however_large_its_contexts(
    core, share, count
):
    obedient, _ = run(core, "obedient", share), run(core, "other", 80 * GB - share)
    processes = [process(obedient, framework_limit(share) // count + 1200 * MB)] * count
    assert sum(one.mem for one in processes) > share
    assert not report(core, *processes)


def test_a_job_is_not_ended_for_what_an_outsider_takes(core):
    over, other = run(core, "over", "20G"), run(core, "other", "40G")
    assert not report(core, process(over, 25 * GB), process(other, GB), process(None, 30 * GB))


def test_ps_has_the_use_now_and_the_history_its_average_through_a_restart(make, core):
    hold = run(core, "j")
    assert figures(core) == [(None, None)]
    report(core, process(hold, 30 * GB), util=100)
    report(core, process(hold, 10 * GB), util=20, after=30)
    assert figures(core) == [(20, 30 * GB)]
    new = make()
    new.restore_from(core)
    join(new)
    ((key, name),) = supervised(new)
    report(new, process(hold, GB), util=20)
    report(new, after=10)
    report_end(new, key, name)
    (row,) = new.farm.effects.endings
    assert (row["gpu_util"], row["peak_gpu_mem"]) == (80, 30 * GB)


def test_a_whole_devices_memory_is_its_jobs_even_if_a_container_hides_the_process(core):
    run(core, "j")
    report(core, process(None, 7 * GB), util=50)
    assert figures(core) == [(50, 7 * GB)]


def test_a_share_is_given_only_its_own_use(core):
    first, second = run(core, "first", "8G"), run(core, "second", "8G")
    report(core, process(first, GB), util=60)
    assert figures(core) == [(60, GB), (None, None)]
    report(core, process(first, GB), process(second, 2 * GB), util=90)
    assert figures(core) == [(None, GB), (None, 2 * GB)]
    report(core, process(first, GB, 10), process(second, 2 * GB, 80), util=90)
    assert figures(core) == [(10, GB), (80, 2 * GB)]


def test_no_second_job_is_ended_while_the_first_is_on_its_way_out(core):
    first, second, _ = (run(core, name, "20G") for name in ("first", "second", "idle"))
    assert list(report(core, process(first, 40 * GB), process(second, 25 * GB))) == ["first"]
    assert list(report(core, process(first, 30 * GB), process(second, 32 * GB))) == ["first"]


def test_a_jobs_other_copy_is_no_neighbour(core):
    start(core, hold := ask(core, "j", gpu_mem="38G", gpu_shared=True, count=2), copy=RUNNER)
    assert not report(core, process(hold, 45 * GB))
