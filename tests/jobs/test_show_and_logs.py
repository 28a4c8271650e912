"""`show`, the words for how a job ended, and `logs` of any job."""

import random
import re
import shutil
import sys
from pathlib import Path

import pytest

import schedload
from schedload._jobs.wrapper import log_files
from tests.daemons import eventually
from tests.jobs.lab import SEAT, gated, let_end, started


def shown(farm, name):
    lines = farm.run("show", name).stdout.partition("\n\n")[0].splitlines()
    return {line[:11].strip(): line[11:] for line in lines}


def run_batch(farm, text, *words, status=0):
    Path("jobs").write_text(text)
    farm.run("batch", "jobs", *words, status=status)
    return farm.json("history", "--limit", 1)[0]["batch"]


def test_a_job_as_it_waits_runs_and_ends(lab):
    with lab.client.hold(gpus=1):
        asked = "--gpus", 1, *SEAT, "--cpus", 2, "--mem", "1G", "--timeout", "1h"
        name = lab.detach(*asked, "--comment", "\x1b[2J", "--", *gated("j"))
        waiting = shown(lab, name)
    assert waiting["state"] == "first in line, waiting for a GPU"
    assert waiting["asked for"] == "2 CPUs, 1G of memory, 1 vcs, 1 GPU, for at most 1h00m"
    assert waiting["comment"] == r"\x1b[2J"
    started("j")
    running = shown(lab, name)
    assert (running["state"], running["host"]) == ("running", "a (GPU 0)")
    assert running["output"] == f"{Path.cwd()}/schedload-{name}.log on a"
    assert running["to print"] == f"rschedule logs -f {name}"
    let_end("j")
    lab.run("wait", name)
    ended = shown(lab, name)
    assert (ended["state"], ended["asked for"]) == ("succeeded", waiting["asked for"])
    assert "of CPU time" in ended["used"] and ended["to print"] == f"rschedule logs {name}"
    assert lab.client.show(name) == lab.json("show", name)


@pytest.mark.parametrize(("number", "name"), [(9, "SIGKILL"), (11, "SIGSEGV")])
def test_a_signal_is_named_with_the_memory_if_that_was_over(lab, number, name):
    die = f"import os; ballast = b'x' * (60 << 20); os.kill(os.getpid(), {number})"
    for mem in "20M", "1G":
        lab.run("run", "--mem", mem, "--", sys.executable, "-c", die, status=128 + number)
    over, within = lab.json("history")
    assert over["signal"] == within["signal"] == name
    first, second = lab.run("history").stdout.splitlines()[1:]
    assert re.search(rf"{name}; it used \d+\S*M and asked for 20M", first)
    assert name in second and "asked for" not in second and "exited" not in first + second
    assert re.fullmatch(f"ended by the signal {name}.*for 20M", shown(lab, over["id"])["state"])
    assert "not kept" in shown(lab, within["id"])["output"]


def test_an_unknown_id(here):
    for command in "show", "logs":
        assert "no job or batch nope" in here.run(command, "nope", status=1).stderr
    with pytest.raises(schedload.RefusedError, match="no job or batch"):
        here.client().show("nope")


def test_a_batch_its_failures_and_a_jobs_tries(here):
    flaky = "--name flaky -- echo try; test -e seen || { touch seen; exit 2; }"
    text = f"echo one\n{flaky}\necho out; echo err >&2; exit 3\n"
    batch = run_batch(here, text, "--retries", 1, status=1)
    assert shown(here, batch)["jobs"] == "3: 2 ok, 1 failed"
    report = here.json("show", batch)
    assert [job["id"] for job in report["failures"]] == [f"{batch}.3.2"]
    assert f"{batch}.3.2" in here.run("show", batch).stdout
    for name in f"{batch}.2", f"{batch}.2.2":
        assert [job["status"] for job in here.json("show", name)["tries"]] == [2, 0]
    assert shown(here, f"{batch}.2.2")["output"].startswith(f"{Path.cwd()}/jobs.out/flaky.2.out")
    done = here.run("logs", f"{batch}.3")
    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    assert here.client().logs(f"{batch}.3") == "out\nerr\n"
    failed = here.json("history", "--batch", batch, "--failed")
    assert sorted(job["id"] for job in failed) == [f"{batch}.{end}" for end in ("2", "3", "3.2")]
    assert len(here.json("history", "--batch", batch)) == 5


def test_a_running_batch_counts_the_jobs_that_are_not_yet_in_line(lab):
    Path("jobs").write_text("".join(f"{gated(f'j{n}')[2]}\n" for n in range(40)))
    batch = lab.run("batch", "jobs", "--detach", *SEAT).stdout.strip()
    wanted = "40: 1 running, 32 waiting, 7 not yet in line"
    eventually(lambda: shown(lab, batch).get("jobs") == wanted)
    lab.client.cancel(batch)


def test_a_batch_that_only_waits_says_what_for(lab):
    Path("jobs").write_text("true\n")
    with lab.client.hold(gpus=1):
        batch = lab.run("batch", "jobs", "--detach", "--gpus", 1).stdout.strip()
        assert shown(lab, batch)["state"] == "first in line, waiting for a GPU"
    lab.run("wait", batch)


def test_following_a_job_that_is_not_yet_in_line(lab):
    Path("jobs").write_text(f"{gated('j')[2]}\necho second\n")
    batch = lab.run("batch", "jobs", "--detach", "--max-jobs", 1).stdout.strip()
    second, third = (lab.spawn("logs", "-f", f"{batch}.{line}") for line in (2, 3))
    assert lab.client.show(f"{batch}.2")["summary"] == "waiting to join the queue"
    started("j")
    let_end("j")
    assert second.stdout.read() == "second\n" and (second.wait(), third.wait()) == (0, 1)


def test_a_resumed_batch_does_not_count_the_jobs_that_had_succeeded(here):
    text = "true\ntest -e seen || { touch seen; exit 2; }\n"
    run_batch(here, text, status=1)
    assert shown(here, run_batch(here, text, "--resume", "--retries", 1))["jobs"] == "1: 1 ok"


def test_a_batchs_output_after_tidying_up(here):
    name = run_batch(here, "echo first") + ".1"
    Path("jobs.out/1.1.err").unlink()
    assert here.run("logs", name).stdout == "first\n"
    Path("jobs.out/joblog.jsonl").unlink()
    assert "joblog.jsonl has gone" in here.run("logs", name, status=1).stderr


def test_logs_never_prints_the_output_of_a_later_run(here):
    first = run_batch(here, "echo first")
    second = run_batch(here, "echo second", "--restart")
    assert [here.run("logs", f"{one}.1").stdout for one in (first, second)] == [
        "first\n",
        "second\n",
    ]
    assert "earlier.N" in shown(here, f"{first}.1")["output"]
    shutil.rmtree("jobs.out")
    run_batch(here, "echo third")
    assert "has gone" in here.run("logs", f"{second}.1", status=1).stderr


@pytest.mark.parametrize("is_in_a_batch", [False, True])
def test_following_from_the_last_lines(lab, is_in_a_batch):
    script = gated("j", "seq 100000; ")[2] + "; echo last"
    if is_in_a_batch:
        Path("jobs").write_text(script)
        name = lab.run("batch", "jobs", "--detach").stdout.strip() + ".1"
    else:
        name = lab.detach("--", "sh", "-c", script)
    started("j")
    eventually(lambda: lab.client.logs(name, tail=1) == "100000\n")
    follower = lab.spawn("logs", "-f", "--tail", 2, name)
    assert [follower.stdout.readline() for _ in range(2)] == ["99999\n", "100000\n"]
    let_end("j")
    assert follower.stdout.read() == "last\n" and follower.wait() == 0


def test_the_last_lines_of_any_part_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "CHUNK", 4)
    chance, path = random.Random(1), tmp_path / "log"
    for _ in range(500):
        path.write_bytes(data := bytes(chance.choices(b"ab\n", k=chance.randrange(30))))
        start, end = sorted(chance.randint(0, len(data)) for _ in range(2))
        place = {"path": bytes(path), "inode": str(path.stat().st_ino), "offset": start, "end": end}
        lines, count = data[start:end].splitlines(keepends=True), chance.randrange(6)
        wanted = b"".join(lines[max(0, len(lines) - count) :])
        assert data[log_files.tail_offset(place, count) : end] == wanted


def test_ps_mine_says_what_it_means(lab):
    lab.detach("--", *gated("j"))
    started("j")
    assert re.search("reserved.*ps --user", lab.run("ps", "--mine").stderr)
    assert not lab.run("ps").stderr


def test_each_programs_typical_and_largest_figures(here):
    for size in 30, 90, 60:
        script = f"import time; ballast = b'x' * ({size} << 20); time.sleep({size} / 300)"
        here.run("run", "--app", "sim", "--", sys.executable, "-c", script)
    here.run("run", "--", "true")
    rows = {row["name"]: row for row in here.client().usage(by="app")}
    jobs = here.json("history", "--app", "sim")
    for key, name in ("peak_mem", "mem"), ("elapsed", "elapsed"):
        _, middle, largest = sorted(job[key] for job in jobs)
        assert rows["sim"][f"typical_{name}"] == pytest.approx(middle, rel=0.01)
        assert rows["sim"][f"largest_{name}"] == pytest.approx(largest)
    assert 0 < rows["true"]["largest_mem"] < rows["sim"]["typical_mem"]
    assert "TYPICAL_MEM  LARGEST_MEM  TYPICAL_RUN" in here.run("usage", "--by", "app").stdout
