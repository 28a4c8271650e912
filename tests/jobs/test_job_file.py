import json
import os
import subprocess

import pytest

from schedload._jobs.backlog import IN_ORDER, MOST_WAITING, Backlog
from schedload._jobs.batch.job_file import Line, read_job_file
from schedload._jobs.batch.job_log import JobLog
from schedload._model.errors import UsageError
from tests.jobs.tasks import numbered

CLEAN = "# tests\necho é -- b\n\n--cpus 2 --mem=1G --priority 3 -- ls -- x\necho é -- b\n"


def read(tmp_path, data):
    (tmp_path / "jobs").write_bytes(data)
    return read_job_file(str(tmp_path / "jobs"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", " \n\t"),
    ],
)
def test_an_untidy_file_reads_like_a_clean_one(tmp_path, text):
    assert read(tmp_path, text.encode()) == [
        Line(2, "echo é -- b", 1, {}),
        Line(4, "ls -- x", 1, {"cpus": 2, "mem": 2**30, "priority": 3}),
        Line(5, "echo é -- b", 2, {}),
    ]


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("--gpu-shared --gpu-mem 2G", {"gpu_shared": True, "gpu_mem": 2**31}),
        ("--gpu_mem=2G --no-gpu-shared", {"gpu_shared": False, "gpu_mem": 2**31}),
        ("--gpu-model *A10 --cpus 2", {"gpu_model": "*A10", "cpus": 2}),
        ("--gpu-model 'RTX 4090' --cpus 2", {"gpu_model": "RTX 4090", "cpus": 2}),
        ('--gpu-model="RTX 4090"', {"gpu_model": "RTX 4090"}),
    ],
)
def test_a_line_may_have_a_switch_or_a_quoted_value(tmp_path, words, options):
    assert read(tmp_path, f"{words} -- echo 'a b'".encode()) == [Line(1, "echo 'a b'", 1, options)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--cpus -1 -- x", "--cpus must be at least 1"),
        ("--mem lots -- x", "--mem must be a size"),
        ("--cpu 2 -- x", "did you mean --cpus"),
        ("--cpus -- x", "--cpus needs a value"),
        ("--cpus 1 --cpus 2 -- x", "twice"),
        ("--gpu-model RTX 4090 -- x", "4090"),
        ("--gpu-shared --no-gpu-shared -- x", "twice"),
        ("--cpus 2 make", "followed by ` -- `"),
        ("--cpus 2 --", "followed by ` -- `"),
        ("make \\", "backslash"),
        ("a\0b", "UTF-8"),
        pytest.param("x" * 200_000, "128 KiB", id="long"),
        *(
            (f"{word} -n 4", "another scheduler")
            for word in ("#SBATCH", "#SWARM", "#PBS", "#BSUB", "#$", "  #OAR")
        ),
        ("#DISBATCH BARRIER", "#DISBATCH .*another scheduler"),
        *(
            (line, "shell of its own")
            for line in (
                "cd /data",
                "cd",
                "cd 'a; b' # go; now",
                'cd "$(dirname "$0")" || exit 1',
                "export PATH=$(pwd)/bin:$PATH",
                "export A=1; export B=2;",
                "A=1",
                "A='x y' B+=2",
                "A=(1 2)",
                "source env.sh",
                ". ./env.sh > /dev/null 2>&1",
                "module load gcc/12",
                "ml gcc",
                "conda activate x",
                "set -euo pipefail",
                "ulimit -s unlimited",
                "umask 002",
                "unset A",
                "cd a && module purge",
                "--cpus 2 -- cd a",
            )
        ),
        ("# old\rrm -r x", "carriage return"),
        ("echo a\recho b", "carriage return"),
        ("echo a >\u00a0out", r"U\+00A0 \(no-break space\)"),
        ("echo 'a' > out\u200b", "zero width space"),
        ("\ufeffecho a", r"U\+FEFF"),
        ("echo a\x1b[0m", r"U\+001B"),
        pytest.param(f"--{'x' * 2_000_000} -- true", "options.*limit is 4,096", id="option"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(UsageError, match=f"line 2: .*{cause}") as refusal:
        read(tmp_path, f"true\n{line}\n".encode())
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize(
    "line",
    [
        "cd a && make", "cd a; make", "A=1 make", "export A=1; ./run", "(cd a; make)", "cdrecord x",
        "source job.sh > out", "module avail", "ulimit -n", "umask", "set", "exit 3", "./x=1",
        "conda run x", "export A='1'&&b", "cat 'a\u00a0b' \"\u200b\" \\\u00a0x",
        "ls # a\u00a0b", "a\tb",
        pytest.param("cd " + "a " * 50_000 + "| b", id="long"),
        pytest.param("cd a;" * 20_000 + "b", id="many"),
        pytest.param("cd " + '"$(a)"' * 10_000 + "|b", id="nested"),
    ],
)  # fmt: skip
def test_a_line_that_does_some_work_is_a_job(tmp_path, line):
    comments = "#!/bin/bash\n##SBATCH -n 4\n# SBATCH\n#PBSish\n#$HOME\n# a\u00a0b\n"
    assert read(tmp_path, (comments + line).encode()) == [Line(7, line, 1, {})]


@pytest.mark.parametrize("data", [b"", b"# nothing\n\n"])
def test_a_file_with_no_jobs_is_refused(tmp_path, data):
    with pytest.raises(UsageError, match="jobs has no jobs"):
        read(tmp_path, data)


def test_a_pipe_with_no_jobs_gives_a_warning(farm, tmp_path):
    done = farm.run("batch", "-", input="", cwd=tmp_path)
    assert "stdin has no jobs" in done.stderr


def test_endless_input_is_refused(spawn):
    with pytest.raises(UsageError, match="/dev/zero, line 1: not plain text"):
        read_job_file("/dev/zero")
    for word, limit in ("y", "5,000,000 lines"), ("y" * 1000, "256M"):
        endless = spawn("yes", word, stdout=subprocess.PIPE)
        with pytest.raises(UsageError, match=f"too large.*{limit}"):
            read_job_file(f"/dev/fd/{endless.stdout.fileno()}")


def test_a_job_logs_damaged_lines_are_named_briefly(tmp_path, capsys):
    lines = ['{"format": "schedload-joblog", "version": 1}']
    lines += ("[" * depth + "]" * depth for depth in range(500, 1100))
    start = {"event": "start", "command": "a", "copy": 1, "output": "1.1"}
    lines.append(json.dumps(start | {"x" * 100_000: 1} | dict.fromkeys(map(str, range(1000)))))
    (tmp_path / "joblog.jsonl").write_text("\n".join(lines) + "\n")
    JobLog(tmp_path, resume=True).close()
    said = capsys.readouterr().err.splitlines()
    assert len(said) == 601 and max(map(len, said)) < 500


def test_a_job_log_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "joblog.jsonl")
    with pytest.raises(UsageError, match="is not a regular file"):
        JobLog(tmp_path)


def lined_up(requests):
    backlog = Backlog()
    for number, request in enumerate(requests):
        backlog.add(numbered(number, request))
    return backlog


def test_few_wait_but_a_small_job_far_down_the_file_is_among_them():
    backlog = lined_up([{"cpus": 8}] * 500 + [{"cpus": 1}] * 2 + [{"cpus": 8, "priority": -1}])
    waiting = list(iter(lambda: backlog.take(IN_ORDER), None))
    assert [task.number for task in waiting] == [502, *range(IN_ORDER - 1), 500]
    backlog.left_the_queue(waiting[-1])
    assert [task.number for task in iter(lambda: backlog.take(IN_ORDER), None)] == [501]


def test_waiters_are_bounded_when_every_job_differs():
    backlog = lined_up([{"mem": size} for size in range(500)])
    assert len(list(iter(lambda: backlog.take(IN_ORDER), None))) == MOST_WAITING
