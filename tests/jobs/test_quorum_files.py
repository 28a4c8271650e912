"""Which files a quorum delivers."""

import os
from pathlib import Path

import pytest

from tests.jobs.scripts import fill_the_disk


@pytest.fixture
def quorum(remote, tmp_path, monkeypatch):
    """Run a script in each replica's output directory, on two hosts."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in "ab":
        remote.add_host(name, 4, osname="linux", archname="x86_64")

    def run(script, *words, **options):
        job = ["sh", "-c", f'cd "$SCHEDLOAD_OUTPUT_DIR"; {script}']
        return remote.run("run", "--quorum", 2, *words, "--", *job, **options)

    return run


@pytest.mark.parametrize(
    "script", ["echo $SCHEDLOAD_HOST > out.bin", "[ $SCHEDLOAD_HOST = b ] || touch out.bin"]
)
def test_replicas_with_different_files_and_the_same_stdout_do_not_agree(quorum, script):
    quorum(script, status=125)
    assert os.listdir() == []


def test_files_that_are_identical_are_delivered(quorum):
    quorum("mkdir deep; echo same > deep/out.bin")
    assert Path("deep/out.bin").read_text() == "same\n"


def test_with_compare_another_file_is_delivered_if_identical_and_otherwise_named(quorum):
    Path("differs.log").write_text("mine\n")
    script = "echo 42 | tee answer > alike.log; echo $SCHEDLOAD_HOST > differs.log"
    done = quorum(script + "; touch only-on-$SCHEDLOAD_HOST", "--compare", "answer")
    delivered = {name: Path(name).read_text() for name in os.listdir()}
    assert delivered == {"answer": "42\n", "alike.log": "42\n", "differs.log": "mine\n"}
    assert "differs.log" in done.stderr and "only-on-" in done.stderr
    assert "alike.log" not in done.stderr


@pytest.mark.parametrize("words", [[], ["--compare", "out.bin"]])
def test_replicas_that_fail_alike_install_nothing(quorum, words):
    Path("out.bin").write_text("good")
    quorum(": > out.bin; touch other; exit 3", *words, status=3)
    assert (os.listdir(), Path("out.bin").read_text()) == (["out.bin"], "good")


def test_an_empty_directory_is_delivered_and_a_link_to_a_directory_is_named(quorum):
    done = quorum("mkdir -p empty nested/empty run7; echo 42 > run7/n; ln -s run7 latest")
    assert os.listdir("empty") == os.listdir("nested/empty") == []
    assert Path("run7/n").read_text() == "42\n" and "latest" in done.stderr


def test_input_that_does_not_fit_in_tmpdir_is_one_clear_error(quorum, tmp_path):
    numbers = "".join(f"{number}\n" for number in range(1_000_000))
    done = quorum("wc -l", input=numbers, preexec_fn=fill_the_disk, status=125, timeout=30)
    (message,) = done.stderr.splitlines()
    assert done.stdout == "" and ("TMPDIR" in message or str(tmp_path) in message)
