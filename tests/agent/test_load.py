"""Load, on a fake /proc, where no other program can disturb the figures."""

import os
import shutil

import pytest

from schedload_agent._collectors import procfs
from schedload_agent._collectors.load import LoadMeter
from schedload_agent._collectors.procfs import ProcessTable
from schedload_agent._collectors.trees import FixedLoad
from tests.agent.fake_linux import GB


class Bench:
    """A meter on the fake machine, sampled as slreportd samples it."""

    def __init__(self, linux):
        self.linux = linux
        self.meter = LoadMeter(linux.scope(), linux.table, linux.now)
        self.by_cpu_time = False
        self.others_seen = set()

    def run(self, seconds):
        for _ in range(round(2 * seconds)):
            self.linux.run(0.5)
            for tree in self.meter.sample(self.linux.now):
                self.meter.remove(tree, still_running=False)
            self.look()
        return self.fields

    def look(self):
        self.fields, self.jobs = self.meter.figures(
            host_cpus=self.linux.cpus, by_cpu_time=self.by_cpu_time
        )
        others = self.fields["report_load"] - sum(job["load"] for job in self.jobs.values())
        self.others_seen.add(round(others, 3))
        return self.fields

    def watch(self, job, process):
        tree = self.meter.add(self.linux.read(process), already_running=False)
        tree.jobs.append(job)
        self.look()
        return tree

    def fix(self, process, load):
        tree = self.meter.add(self.linux.read(process), already_running=True)
        tree.fixed = FixedLoad(load, "")
        return tree


@pytest.fixture
def bench(linux):
    bench = Bench(linux)
    bench.run(1)
    return bench


@pytest.mark.parametrize("threads", [1, 2, 3, 6, 8])
@pytest.mark.parametrize("hidden", [False, True])
def test_busy_threads_are_counted_within_a_second_even_if_hidden(bench, linux, threads, hidden):
    burner = linux.start(busy=threads, hidden=hidden)
    assert bench.run(1)["total_load"] == threads
    assert bench.fields["total_pctcpu"] == min(100, 50 * threads)
    linux.end(burner)
    assert bench.run(1)["total_load"] == 0


def test_total_pctcpu_is_of_the_whole_host(linux):
    linux.cpus = 64
    linux.start(busy=32)
    assert Bench(linux).run(1)["total_pctcpu"] == 50


def test_the_first_sample_of_a_busy_host_is_not_idle(linux):
    linux.start(busy=6)
    fields = Bench(linux).run(0.5)
    assert (fields["total_load"], fields["total_pctcpu"]) == (6, 100)


def test_background_noise_and_the_reporter_itself_are_no_load(bench, linux):
    linux.start(busy=1, duty=0.04)
    linux.own_busy = 0.5
    bench.run(3)
    assert bench.others_seen == {0}


def test_a_thread_that_works_part_time_is_part_of_a_load(bench, linux):
    linux.start(busy=1, duty=0.4)
    assert bench.run(2)["total_load"] == 0.4


def test_a_burst_of_one_sample_is_not_reported(bench, linux):
    burst = linux.start(busy=8)
    bench.run(0.5)
    linux.end(burst)
    bench.run(2)
    assert bench.others_seen == {0}


def test_load_pctcpu_counts_cpu_time(bench, linux):
    bench.by_cpu_time = True
    linux.start(busy=8)
    assert bench.run(1)["total_load"] == 2


@pytest.mark.parametrize("others", [0, 1, 3])
@pytest.mark.parametrize("cpus", [2, 16])
def test_other_peoples_load_stays_still_through_a_jobs_life(linux, others, cpus):
    linux.cpus = cpus
    linux.start(busy=others)
    bench = Bench(linux)
    bench.run(1)
    wrapper = linux.start()
    tree = bench.watch("job", wrapper)
    assert bench.jobs == {"job": {"load": 0, "mem": 0}}
    job = linux.start(wrapper, busy=4, memory=GB)
    assert bench.run(2)["total_load"] == others + 4
    assert bench.jobs == {"job": {"load": 4, "mem": GB}}
    linux.run(0.4)
    linux.end(job)
    linux.end(wrapper)
    bench.meter.remove(tree, still_running=False)
    assert bench.look()["total_load"] == others
    bench.run(2)
    assert bench.others_seen == {others}


def test_jobs_shorter_than_a_sample_are_not_other_peoples_load(bench, linux):
    for number in range(8):
        job = linux.start(busy=2)
        tree = bench.watch(f"job{number}", job)
        linux.run(0.45)
        linux.end(job)
        bench.meter.remove(tree, still_running=False)
        linux.run(0.05)
        bench.meter.sample(linux.now)
        bench.look()
    assert bench.others_seen == {0}


def test_other_people_are_still_noticed_amid_short_jobs(bench, linux):
    linux.start(busy=3)
    for number in range(2):
        job = linux.start()
        bench.watch(f"job{number}", job)
        linux.end(job)
        bench.run(0.5)
    assert bench.fields["total_load"] == 3


def test_children_too_short_to_be_seen_count_for_their_job(bench, linux):
    make = linux.start()
    bench.watch("job", make)
    for _ in range(3):
        compiler = linux.start(make, busy=1)
        linux.run(0.5)
        linux.end(compiler)
        bench.meter.sample(linux.now)
        bench.look()
    assert bench.jobs["job"]["load"] == 1
    assert bench.others_seen == {0}


def test_watching_a_process_that_is_already_busy_never_counts_it_twice(bench, linux):
    burner = linux.start(busy=4)
    bench.run(2)
    bench.watch("job", burner)
    assert [bench.run(0.5)["total_load"] for _ in range(4)] == [4] * 4
    assert bench.jobs["job"]["load"] == 4


def test_an_orphan_stays_in_its_job(bench, linux):
    wrapper = linux.start()
    shell = linux.start(wrapper)
    linux.start(shell, busy=3)
    bench.watch("job", wrapper)
    linux.end(shell)
    bench.run(2)
    assert bench.jobs["job"]["load"] == 3


@pytest.mark.parametrize(
    ("child", "total"),
    [
        ({"forked": True, "memory": 2 * GB}, 2),
        ({"forked": True, "memory": 3 * GB}, 5),
        ({"forked": False, "memory": 2 * GB}, 8),
        ({"forked": True, "memory": 3 * GB, "name": b"adopted"}, 3),
    ],
    ids=["idle", "grown", "after exec", "forked by another program"],
)
def test_memory_that_children_may_share_counts_once(bench, linux, child, total):
    parent = linux.start(memory=2 * GB)
    for _ in range(3):
        linux.start(parent, **child)
    bench.watch("job", parent)
    assert bench.jobs["job"]["mem"] == total * GB


def test_what_parent_and_children_add_after_a_fork_is_counted(bench, linux):
    parent = linux.start(memory=GB)
    family = [parent, *(linux.start(parent, forked=True, memory=GB) for _ in range(3))]
    bench.watch("job", parent)
    for process in family:
        process.memory += GB
    bench.run(0.5)
    assert bench.jobs["job"]["mem"] == 5 * GB


@pytest.mark.parametrize("parent_ends", [False, True])
def test_shared_memory_counts_once_when_the_parent_has_let_it_go(bench, linux, parent_ends):
    wrapper = linux.start(name=b"sh")
    parent = linux.start(wrapper, peak_memory=GB)
    for _ in range(3):
        linux.start(parent, forked=True, memory=GB)
    bench.watch("job", wrapper)
    if parent_ends:
        linux.end(parent)
    bench.run(0.5)
    assert bench.jobs["job"]["mem"] == GB


def test_a_fixed_load_on_a_forked_child_adds_no_memory_to_its_job(bench, linux):
    parent = linux.start(memory=GB)
    child = linux.start(parent, forked=True, memory=GB)
    bench.watch("job", parent)
    bench.fix(child, 1)
    bench.look()
    assert bench.jobs["job"]["mem"] == GB
    bench.run(0.5)
    assert bench.jobs["job"]["mem"] == GB


def test_descendants_are_found_on_a_kernel_that_lists_no_children(linux):
    shutil.rmtree(linux.root / f"proc/{os.getpid()}")
    linux.table = ProcessTable(f"{linux.root}/proc")
    bench = Bench(linux)
    wrapper = linux.start()
    bench.watch("job", wrapper)
    linux.start(linux.start(wrapper), busy=3)
    bench.run(1)
    assert bench.jobs["job"]["load"] == 3


@pytest.mark.parametrize(("fixed", "counted"), [(1, 1), (0.5, 0.5), (10, 10), (-1, 2)])
def test_a_fixed_load_replaces_its_trees_load_at_once(bench, linux, fixed, counted):
    linux.start(busy=1)
    shell = linux.start()
    linux.start(shell, busy=6)
    bench.run(2)
    tree = bench.fix(shell, fixed)
    expected = {"total_load": 7, "report_load": 1 + counted, "fixed_load": counted}
    assert bench.look().items() >= expected.items()
    assert bench.run(2).items() >= expected.items()
    bench.meter.remove(tree, still_running=True)
    assert bench.look().items() >= {"report_load": 7, "fixed_load": 0}.items()


def test_a_fixed_load_inside_a_job_is_charged_to_the_job_once(bench, linux):
    wrapper = linux.start(busy=1)
    simulator = linux.start(wrapper, busy=4)
    bench.watch("job", wrapper)
    bench.run(1)
    bench.fix(simulator, 2)
    bench.run(2)
    assert bench.jobs["job"]["load"] == bench.fields["report_load"] == 3
    assert bench.fields["total_load"] == 5


def test_nested_jobs_share_no_load(bench, linux):
    outer = linux.start(busy=1)
    bench.watch("outer", outer)
    bench.watch("inner", linux.start(outer, busy=3))
    assert bench.run(2)["total_load"] == 4
    assert {job: use["load"] for job, use in bench.jobs.items()} == {"outer": 1, "inner": 3}


def test_a_fixed_load_ends_with_its_process_though_the_pid_is_reused(bench, linux):
    first = linux.start()
    bench.fix(first, 5)
    assert bench.run(1)["fixed_load"] == 5
    linux.end(first)
    linux.start(pid=first.pid)
    assert bench.run(0.5)["fixed_load"] == 0


def test_a_job_ends_when_its_root_is_a_zombie(bench, linux):
    wrapper = linux.start()
    bench.watch("job", wrapper)
    wrapper.zombie = True
    bench.run(0.5)
    assert bench.jobs == {}


def test_a_cpu_counter_that_steps_back_gives_no_negative_load(bench, linux):
    linux.start(busy=1)
    bench.run(2)
    linux.write("proc/stat", "cpu  0 0 0 0 0 0 0 0 0 0\n")
    linux.now += 0.5
    bench.meter.sample(linux.now)
    bench.run(2)
    assert min(bench.others_seen) == 0
    assert bench.fields["total_load"] == 1


def test_a_sample_reads_one_file_of_a_process_until_something_starts_or_grows(
    bench, linux, monkeypatch
):
    root = linux.start(memory=GB)
    child = linux.start(root, memory=GB)
    bench.watch("job", root)
    bench.run(1)
    read, real = [], procfs.read_file
    monkeypatch.setattr(procfs, "read_file", lambda path: read.append(path) or real(path))
    bench.run(0.5)
    assert [os.path.basename(path) for path in read if str(child.pid) in path] == ["stat"]
    child.memory = 2 * GB
    linux.start(child, memory=GB)
    bench.run(0.5)
    assert bench.jobs["job"]["mem"] == 4 * GB
