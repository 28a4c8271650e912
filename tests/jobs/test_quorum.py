import os
import re
from pathlib import Path

import pytest

from tests.jobs.watching import records, script


@pytest.fixture(autouse=True)
def own_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def add_hosts(farm, *names):
    """Each is a little less attractive than the one before."""
    for order, name in enumerate(names):
        farm.add_host(name, 4, rating_adder=order, osname="linux", archname="x86_64")


def quorum(farm, job, *words, **options):
    job = "echo $SCHEDLOAD_HOST >> ran; " + job
    return farm.run("run", "--quorum", 2, "--app", "sim", *words, "--", "sh", "-c", job, **options)


def ran():
    return sorted(Path("ran").read_text().split())


def marked(farm):
    return [host for (host, _), record in records(farm).items() if record["wrong"]]


def test_with_real_reporters_the_odd_host_is_outvoted_and_marked(remote):
    for order, name in enumerate("abc"):
        remote.start_reporter(name, f"rating_adder={9 * order}", fake=False, wait=False)
    remote.await_hosts(*"abc")
    job = "cat; echo note >&2; [ $SCHEDLOAD_HOST = a ] && echo 41 || echo 42"
    done = quorum(remote, job, input="answer: ")
    assert done.stdout == "answer: 42\n"
    assert done.stderr.count("note") == 1
    assert "a gave a different answer" in done.stderr
    assert (ran(), marked(remote)) == (["a", "b", "c"], ["a"])


def test_agreement_needs_no_tie_breaker_even_on_a_failure(remote):
    add_hosts(remote, *"abc")
    assert quorum(remote, "echo same; exit 3", status=3).stdout == "same\n"
    assert (ran(), marked(remote)) == (["a", "b"], [])


def test_four_answers_fail_mark_none_and_are_kept(remote):
    add_hosts(remote, *"abcde")
    done = quorum(remote, "echo $SCHEDLOAD_HOST", status=125)
    assert (done.stdout, ran(), marked(remote)) == ("", list("abcd"), [])
    kept = Path(re.search(r"kept in (.*)", done.stderr)[1])
    assert (kept / "d" / "stdout").read_text() == "d\n"


def test_a_tie_breaker_is_of_the_same_platform_and_its_absence_is_explained(remote):
    add_hosts(remote, "a", "b", "down-1")
    remote.add_host("arm", 4, rating_adder=9, osname="linux", archname="aarch64")
    done = quorum(remote, "[ $SCHEDLOAD_HOST = a ]", status=125)
    assert "no host of their platform for a tie-breaker" in done.stderr
    assert ran() == ["a", "b"]


def test_named_files_are_compared_and_the_agreed_ones_delivered(remote, work):
    add_hosts(remote, *"abc")
    job = """echo $SCHEDLOAD_OUTPUT_DIR >> folders; cd $SCHEDLOAD_OUTPUT_DIR; mkdir bin
    echo $SCHEDLOAD_HOST | tee log; [ $SCHEDLOAD_HOST = b ] && echo bad > bin/x || seq 99999 > bin/x
    chmod 755 bin/x"""
    assert quorum(remote, job, "--compare", "bin/x").stdout == "a\n"
    assert (work / "bin/x").read_text().split() == [str(n) for n in range(1, 100000)]
    assert os.access(work / "bin/x", os.X_OK)
    assert ((work / "log").exists(), marked(remote)) == (False, ["b"])
    folders = set((work / "folders").read_text().split())
    assert len(folders) == 3
    assert not any(map(os.path.exists, folders))


def test_agreeing_on_a_file_that_nobody_wrote_is_no_success(remote):
    add_hosts(remote, *"ab")
    done = quorum(remote, "true", "--compare", "x", status=125)
    assert "did not write $SCHEDLOAD_OUTPUT_DIR/x" in done.stderr


def test_a_job_that_times_out_everywhere_gets_no_tie_breaker(remote):
    add_hosts(remote, *"abc")
    done = quorum(remote, "sleep 600", "--timeout", 0.2, status=124)
    assert (done.stderr.count("time limit"), marked(remote)) == (2, [])


WITHIN_ONE = 'echo chatter; d=$(($(cat "$1/n") - $(cat "$2/../stdout"))); [ ${d#-} -le 1 ]'


def answering(**answers):
    cases = " ".join(f"{host}) n={answer};;" for host, answer in answers.items())
    return f'case $SCHEDLOAD_HOST in {cases} esac; echo $n | tee "$SCHEDLOAD_OUTPUT_DIR/n"'


def test_the_users_own_program_says_who_agrees(remote, work):
    add_hosts(remote, *"abc")
    words = ["--compare-with", script(work / "near", WITHIN_ONE)]
    Path("near").write_text(WITHIN_ONE)  # Like a job, it needs no #! line.
    done = quorum(remote, answering(a=900, b=100, c=101), *words)
    assert (done.stdout, Path("n").read_text(), marked(remote)) == ("100\n", "100\n", ["a"])


def test_each_of_a_quorum_agrees_with_all_the_others(remote, work):
    add_hosts(remote, *"abcd")
    script(work / "near", WITHIN_ONE)
    words = ["--quorum", 3, "--app", "sim", "--compare-with", "sh ./near"]
    remote.run("run", *words, "--", "sh", "-c", answering(a=101, b=100, c=102, d=102))
    assert marked(remote) == ["b"]


def test_a_comparison_that_crashes_marks_no_host(remote, work):
    add_hosts(remote, *"abc")
    words = ["--compare-with", script(work / "near", "kill -9 $$")]
    assert "signal 9" in quorum(remote, "true", *words, status=125).stderr
    assert marked(remote) == []
