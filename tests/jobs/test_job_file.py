import pytest

from schedload._jobs.backlog import IN_ORDER, MOST_WAITING, Backlog
from schedload._jobs.batch.job_file import Line, read_job_file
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
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(UsageError, match=f"line 2: .*{cause}"):
        read(tmp_path, f"true\n{line}\n".encode())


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
