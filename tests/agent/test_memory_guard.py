"""Which job the reporter ends for its memory, on a made-up host and a virtual clock."""

import random
from dataclasses import dataclass, field

import pytest
import trio

from schedload._model.errors import UsageError
from schedload._model.units import GB, MB
from schedload_agent._collectors.trees import Census, Footprint
from schedload_agent._memory_guard import DEFAULT_RESERVE, Copy, MemoryGuard, parse_reserve


@dataclass
class Job:
    name: str
    used: float
    allowed: float
    # As many processes have all of it in common.
    forks: int = 1
    ignores_term: bool = False
    is_silent: bool = False
    heard: list = field(default_factory=list)
    adjustment: int = 0

    def hears(self, verb):
        return [rest for its, rest in self.heard if its == verb]


class Host:
    """64 CPUs and 64G."""

    mem_total = 64 * GB

    def __init__(self):
        self.guard, self.jobs, self.ended = MemoryGuard(self), {}, []
        self.outsiders, self.has_a_held_process, self.censuses = [0], False, 0

    def start(self, name, used, mem=0, cpus=1, parent="", **traits):
        """Sizes are in G. Names with the same start before a slash are copies of one job."""
        job = Job(name, used * GB, mem * GB or cpus * GB, **traits)
        runner = 1 + len(self.jobs) + len(self.ended)
        self.jobs[runner] = job

        def tell(verb, rest):
            job.heard.append((verb, rest))
            if verb == "allow":
                job.adjustment = int(rest.split()[0])
            elif verb == "measure" and not job.is_silent:
                self.guard.measured(name, int(job.used))
            elif verb == "kill" or (verb == "memory" and not job.ignores_term):
                self.ended.append(self.jobs.pop(runner).name)
                self.guard.remove(name)

        self.guard.add(
            name, Copy(name.partition("/")[0], runner, tell, cpus, int(mem * GB), parent)
        )
        return job

    def mem_available(self):
        return self.mem_total - sum(job.used for job in self.jobs.values()) - sum(self.outsiders)

    def mem_of_one_cpu(self):
        return GB

    def footprints(self):
        return {pid: Footprint(j.used, j.used * j.forks, j.used) for pid, j in self.jobs.items()}

    def has_other_work(self, runners):
        return self.has_a_held_process

    async def census(self, runners):
        self.censuses += 1
        await trio.sleep(0.02)
        resident = {pid: its.resident for pid, its in self.footprints().items()}
        return Census(resident, max(self.outsiders))

    def kernels_choice(self):
        def score(job):
            return job.used + job.adjustment * self.mem_total / 1000

        return max(self.jobs.values(), key=score).name


@pytest.fixture
async def host(nursery):
    nursery.start_soon((host := Host()).guard.run)
    return host


async def test_a_job_may_be_over_until_the_host_runs_short(host, autojump_clock):
    host.start("honest", 40, mem=48)
    leak = host.start("leak", 22.9, mem=0.1)
    await trio.sleep(3600)
    assert not host.ended and len(leak.hears("measure")) == 1 and not host.censuses
    leak.used = 23.5 * GB
    await trio.sleep(0.2)
    assert host.ended == ["leak"]
    assert leak.hears("memory") == [
        "it used 23.5G, which is more than the 102.4M that it asked for, and its host had only"
        " 512M left"
    ]


async def test_only_the_job_that_is_furthest_over_is_ended(host, autojump_clock):
    host.start("large", 40, mem=38), host.start("many times over", 3.5, mem=0.1)
    job = host.start("no request", 20, cpus=16)
    await trio.sleep(60)
    assert host.ended == ["no request"]
    assert "the 16G that goes with 16 CPUs" in job.hears("memory")[0]


@pytest.mark.parametrize(
    ("jobs", "outsiders"),
    [
        ([("a", 32, 32), ("b", 31.9, 32)], [0]),
        ([("alone", 63.9, 1)], [0]),
        ([("copies/0", 31, 1), ("copies/1", 32.9, 1)], [0]),
        ([("copies/0", 30, 20), ("copies/1", 1, 20), ("b", 32.9, 40)], [0]),
        ([("over", 31, 2), ("b", 2.9, 4)], [30]),
    ],
    ids=["within", "alone", "alone in copies", "within in all", "a larger outsider"],
)
async def test_who_is_never_ended(host, autojump_clock, jobs, outsiders):
    host.outsiders = [size * GB for size in outsiders]
    for name, used, mem in jobs:
        host.start(name, used, mem, forks=16)
    await trio.sleep(60)
    assert host.mem_available() < GB and not host.ended
    assert host.censuses < 200


async def test_a_process_under_a_hold_is_company(host, autojump_clock):
    host.has_a_held_process, host.outsiders = True, [3 * GB]
    host.start("leak", 60.5, mem=1)
    await trio.sleep(2)
    assert host.ended == ["leak"]


async def test_a_job_has_its_time_to_save_unless_it_goes_on_growing(host, autojump_clock):
    saving = host.start("saving", 40, mem=1, ignores_term=True)
    host.start("over too", 23.2, mem=1)
    await trio.sleep(25)
    assert len(saving.hears("memory")) == 1 and not host.ended
    saving.used += 300 * MB
    await trio.sleep(10)
    assert host.ended == ["saving"]


async def test_a_lesser_offender_does_not_pay_for_one_whose_runner_is_silent(host, autojump_clock):
    host.start("silent", 50, mem=1, is_silent=True), host.start("lesser", 13.5, mem=1)
    await trio.sleep(60)
    assert not host.ended


async def test_a_reserve_of_0_turns_it_all_off(host, autojump_clock):
    host.guard.reserve = parse_reserve("0", "memory_reserve")
    jobs = host.start("leak", 60, mem=1), host.start("honest", 4, mem=8)
    await trio.sleep(60)
    assert [job.heard for job in jobs] == [[], []]


async def test_the_kernel_prefers_a_leak_that_we_have_not_seen_yet(host, autojump_clock):
    host.start("honest", 50, mem=56), host.start("small", 1, mem=2)
    await trio.sleep(2)
    leak = host.start("leak", 0, mem=1)
    assert host.kernels_choice() == "honest"  # As it would be with no adjustment.
    leak.used = 2 * GB
    assert host.kernels_choice() == "leak"


@pytest.mark.parametrize("seed", range(30))
async def test_jobs_are_ended_as_the_manual_says(host, autojump_clock, seed):
    dice = random.Random(seed)
    host.guard.reserve = parse_reserve(f"{dice.randint(10, 60)}G", "memory_reserve")
    host.outsiders = [dice.uniform(0, 4) * GB]
    for number in range(dice.randint(1, 6)):
        mem, forks = dice.choice([0, 1, 4, 8]), dice.choice([1, 16])
        host.start(str(number), dice.uniform(0, 10), mem, dice.randint(1, 6), forks=forks)
    left, available, expected = list(host.jobs.values()), host.mem_available(), []
    while len(left) > 1 and available < host.guard.reserve.size:
        worst = max(left, key=lambda job: job.used - job.allowed)
        if worst.used - worst.allowed <= host.outsiders[0]:
            break
        left.remove(worst)
        available += worst.used
        expected.append(worst.name)
    await trio.sleep(30)
    assert host.ended == expected


@pytest.mark.parametrize(
    ("text", "of_16g", "of_1t"),
    [("2G", 2, 2), ("25%", 4, 256), ("25 %", 4, 256), ("512 MB", 0.5, 0.5), ("0%", 0, 0)],
)
def test_a_reserve_is_a_size_or_a_percentage(text, of_16g, of_1t):
    reserve = parse_reserve(text, "memory_reserve")
    assert (reserve.of(16 * GB), reserve.of(1024 * GB)) == (of_16g * GB, of_1t * GB)
    assert (DEFAULT_RESERVE.of(10 * GB), DEFAULT_RESERVE.of(1024 * GB)) == (0.2 * GB, GB)


@pytest.mark.parametrize("text", ["lots", "-1G", "101%", "-2%", "%", "2", "0.02", "1,5G", "nan%"])
def test_a_reserve_that_cannot_be_read_is_refused(text):
    with pytest.raises(UsageError, match="such as 1G, a percentage such as 2%, or 0"):
        parse_reserve(text, "memory_reserve")


@pytest.mark.parametrize("over", ["top", "middle", "bottom"])
async def test_a_jobs_ancestors_and_descendants_are_no_company(host, autojump_clock, over):
    for name, parent in ("top", ""), ("middle", "top"), ("bottom", "middle"):
        host.start(name, 63.5 if name == over else 0.1, mem=1, parent=parent)
    await trio.sleep(60)
    assert not host.ended
    host.start("sibling", 0.1, mem=1, parent="top")
    await trio.sleep(60)
    assert host.ended == ([] if over == "top" else [over])
