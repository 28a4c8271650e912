from contextlib import closing

import pytest

from tests.daemons import eventually
from tests.etcd import needs_etcd
from tests.faults import SEATS, Trial, is_sound, most_at_once
from tests.jobs.scripts import all_have_gone
from tests.workload import JOB


def test_the_judge_counts_overlapping_holds():
    lines = ["held a 1", "held b 2", "held c 3", "held a 4", "held b 5", "lost b 9", "held d 6"]
    assert most_at_once(lines) == (3, 4)


def test_a_job_notices_a_unit_that_is_in_use(tmp_path, spawn):
    log = tmp_path / "uses.log"
    log.touch()
    for number, gpu in enumerate(["0", "", "0"], 1):
        env = {"SCHEDLOAD_JOB_ID": f"j{number}", "SCHEDLOAD_HOST": "a", "CUDA_VISIBLE_DEVICES": gpu}
        spawn("/bin/sh", "-c", JOB, "job", "seat", "600", "plain", cwd=tmp_path, env=env)
        eventually(lambda number=number: log.read_text().count("start") == number)
    clashes = [line for line in log.read_text().splitlines() if line.startswith("clash")]
    assert clashes == ["clash j3 seat", "clash j3 gpu"]


@pytest.mark.parametrize("style", ["daemon", "stubborn-daemon", "forking"])
def test_what_a_job_leaves_behind_keeps_its_unit_in_use(tmp_path, spawn, style):
    env = {"SCHEDLOAD_JOB_ID": "j", "SCHEDLOAD_HOST": "a", "CUDA_VISIBLE_DEVICES": "0"}
    try:
        for each in (style, "plain"):
            spawn("/bin/sh", "-c", JOB, "job", "no", "0", each, cwd=tmp_path, env=env).wait()
        assert not all_have_gone(tmp_path)
    finally:
        (tmp_path / "stop").touch()
    assert (tmp_path / "uses.log").read_text().count("clash j gpu") == 1
    eventually(lambda: all_have_gone(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "choosers", ["one", pytest.param("etcd", marks=needs_etcd), "standby", "split"]
)
def test_faults_oversell_nothing_and_lose_no_job_or_reservation(cluster, ssh, choosers):
    with closing(Trial(cluster, ssh, choosers=choosers, seed=5)) as trial:
        result = trial.run(faults=len(trial.faults))
    assert len(result["faults"]) == len(set(trial.faults))
    assert result["most_at_once"] == SEATS
    assert result["jobs"] >= 3
    assert is_sound(result), result
