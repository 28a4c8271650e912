"""Durations, sizes, limits and counts, as people write and read them."""

import subprocess
from datetime import timedelta

import pytest

from schedload import UsageError
from schedload._jobs.batch.job_file import read_job_file
from schedload._model import keywords
from schedload._model.text import counted
from schedload._model.units import FOREVER, GB, parse_duration, parse_size, parse_wait
from tests.daemons import eventually
from tests.jobs.conftest import here, work  # noqa: F401


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1h30", 5400), ("1 h 05", 3900), ("2m30", 150), ("1d12", 129600), ("1d2h30", 95400),
        ("1H30M", 5400), ("5M30S", 330), ("10MIN", 600), (timedelta(minutes=1.5), 90),
    ],
)  # fmt: skip
def test_durations(text, seconds):
    assert parse_duration(text, "it") == seconds


@pytest.mark.parametrize("value", ["1h90", "1d30", "1w2", "5s3", "1.5h30", timedelta(-1)])
def test_a_doubtful_duration_is_refused(value):
    with pytest.raises(UsageError, match="must be a duration"):
        parse_duration(value, "it")


@pytest.mark.parametrize("text", ["1M", " 6 M ", "1.5M", "1M15"])
def test_a_capital_m_could_be_months(text):
    with pytest.raises(UsageError, match=r"is ambiguous.*minutes.*months"):
        parse_duration(text, "it")


@pytest.mark.parametrize("text", ["8Gi", "8 gi", "8192Mi"])
def test_sizes(text):
    assert parse_size(text, "mem") == 8 * GB


@pytest.mark.parametrize("word", ["unlimited", "UNLIMITED", "Forever", "infinity", "infinite"])
def test_an_endless_wait(word):
    assert parse_wait(word, "wait") == FOREVER


@pytest.mark.parametrize("name", ["max_jobs", "keep_idle_cpus"])
def test_a_percentage_is_a_share_of_the_cpus(name):
    parse = keywords.PART[name]
    assert [parse(text, name) for text in ("50%", "200 %", "-0.5", "3")] == [-0.5, -2, -0.5, 3]
    with pytest.raises(UsageError, match=f"{name} must be at least 0"):
        parse("-50%", name)


def test_max_jobs_as_a_percentage_or_unlimited(farm):
    farm.add_host("a", 8)
    ask = ["best_or_none", "--hold-time", 0, "--jobs-running"]
    assert farm.run(*ask, 3, "--max-jobs", "50%").stdout == "a\n"
    assert not farm.run(*ask, 4, "--max-jobs", "50%", status=None).stdout.strip()
    assert farm.run(*ask, 99, "--max-jobs", "unlimited").stdout == "a\n"


def test_a_job_and_a_reservation_may_be_unlimited(here):  # noqa: F811
    here.start_reporter("a", "reservable=1")
    here.run("run", "--timeout", "unlimited", "--", "true")
    here.run("batch", "-", "--timeout", "unlimited", input="true")
    here.run("explain", "--timeout", "unlimited")
    here.run("reserve", "--host", "a", "--for", "unlimited")
    here.client().drain("a", duration="unlimited")
    assert [row["until"] for row in here.client().reservations()] == [None, None]


def test_a_line_of_a_job_file_may_have_no_time_limit(tmp_path):
    (tmp_path / "jobs").write_text("--timeout unlimited -- true")
    assert read_job_file(str(tmp_path / "jobs"))[0].options == {"timeout": float("inf")}


def test_the_choosers_limits_may_be_unlimited(cluster, work):  # noqa: F811
    limits = "max_reservation queue_limit daily_quota max_holds_per_user max_waiters_per_user"
    limits += " max_connections starvation_age job_lost_after gpu_idle_after"
    settings = dict.fromkeys(limits.split(), "unlimited")
    settings |= {key: {"max_age": "unlimited", "max_size": "inf"} for key in ("history", "usage")}
    settings |= {"user_limit": {"cpus": "unlimited", "mem": "unlimited", "jobs": 2}}
    cluster.start_chooser(settings | {"user_limits": {"boss": "unlimited"}})
    cluster.add_host("a", 8, reservable=1)
    client = cluster.client()
    assert client.capacity() == 2
    with client.hold(cpus=8):
        assert client.best_or_none(cpus=8, wait=0.05) is None
    assert cluster.json("status")["chooser"]["problems"] == []


def test_the_library_takes_a_timedelta_for_every_duration(farm, each_client):
    farm.start_reporter("a", "cpus=4", "reservable=1")
    hour = timedelta(hours=1)
    client = farm.client(timeout=hour)
    assert client.best(hold_time=hour, hold_key="k", wait=hour, sticky=hour) == "a"
    assert 3000 < client.holds()[0]["expires_in"] <= 3600
    client.hold_renew("k", 2 * hour)
    assert client.holds()[0]["expires_in"] > 3600
    client.hold_release("k", outcome="ok", elapsed=hour)
    client.hold(hold_time=hour).release(outcome="ok", elapsed=hour)
    for close in (client.reserve, client.drain):
        (row,) = close("a", duration=hour, wait=hour)
        assert row["until"] - row["from"] == pytest.approx(3600, abs=1)
    eventually(lambda: client.history(since=hour, events=True))


def test_a_jobs_times_may_be_timedeltas_or_unlimited(here):  # noqa: F811
    client, moment = here.client(), timedelta(milliseconds=50)
    assert client.run(["true"], timeout="unlimited", wait="unlimited").returncode == 0
    with pytest.raises(subprocess.TimeoutExpired):
        client.run(["sleep", "60"], timeout=moment, grace=moment)
    with client.hold() as hold, hold.popen(["sleep", "60"]) as job:
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(moment)
        job.kill()


@pytest.mark.parametrize(
    ("size", "advice"), [("512k", "512M or 512G"), ("4096", "4M or 4G"), ("4000", "4000M")]
)
def test_a_little_memory_gets_the_unit_that_was_meant(farm, size, advice):
    farm.add_host("a", mem_total=GB)
    assert farm.run("best", "--mem", size).stderr.endswith(f"as in {advice}\n")


def test_a_count_is_written_out():
    shown = [counted(number, "job") for number in (1, 1.0, 0.1 + 0.2, 1234567, 1e12)]
    assert shown == ["1 job", "1 job", "0.3 jobs", "1,234,567 jobs", "1,000,000,000,000 jobs"]
