"""Dependencies, arrays, retries, hooks, names and promotion: attached, and detached."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from schedload._jobs.batch.order import Order
from schedload._model.job_options import parse_array
from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import SEAT, gated, let_end, started
from tests.jobs.watching import read_until, script

HOOK = ["--on-end", 'echo "$SCHEDLOAD_JOB_ID $SCHEDLOAD_STATUS" >> hook']


def lines(path):
    return Path(path).read_text().split()


@pytest.fixture(params=["attached", "detached"])
def finish(request, lab):
    """Run a command to the end of its work, and return what it or `wait` did."""

    def finish(command, *words, status=0, **options):
        if request.param == "attached":
            return lab.run(command, *words, status=status, **options)
        name = lab.run(command, "--detach", *words).stdout.strip()
        return lab.run("wait", name, status=status)

    return finish


def test_a_dependant_holds_nothing_and_is_listed_with_its_reason(lab):
    attached = lab.spawn("run", "--", *gated("j", "trap 'echo first >> ran' EXIT; "))
    first = started("j")[0]
    second = lab.detach(*SEAT, "--after", first, "--", "sh", "-c", "echo second >> ran")
    third = lab.spawn("run", "--after", second, "--", "sh", "-c", "echo third >> ran")
    rows = eventually(lambda: len(rows := lab.client.ps()) == 3 and rows)
    reasons = [f"waiting for {one} to succeed" for one in (first, second)]
    assert [row["reason"] for row in rows[1:]] == reasons and rows[1]["use"] == {"vcs": 1}
    assert len(lab.client.holds()) == 1 and lab.client.show(second)["summary"] == reasons[0]
    lab.chooser.restart()
    let_end("j")
    assert (attached.wait(PATIENCE), third.wait(PATIENCE)) == (0, 0)
    assert lines("ran") == ["first", "second", "third"]


def test_what_can_never_start_is_cancelled_with_its_own_dependants(lab):
    first = lab.detach("--retries", 1, "--", *gated("j", "trap 'exit 3' EXIT; "))
    Path("jobs").write_text("touch ran\n")
    second = lab.run("batch", "jobs", "--detach", "--after", first, *HOOK).stdout.strip()
    third = lab.detach("--after", second, "--", "touch", "ran")
    last = lab.detach("--after-any", f"{first},{third}", "--", "touch", "cleaned")
    assert "1 job: 1 waiting" in lab.run("ps").stdout
    let_end("j")
    lab.run("wait", last)
    assert (
        f"after {first}, which failed with status 3" in lab.run("wait", second, status=125).stderr
    )
    assert f"after {second}, which was cancelled" in lab.client.show(third)["summary"]
    assert lab.row(third)["reason"] == "cancelled" and not Path("ran").exists()
    assert eventually(lambda: Path("hook").exists() and lines("hook")) == [second, "125"]
    assert "failed with" in lab.run("run", "--after", first, "--", "true", status=125).stderr


def test_lines_wait_for_each_other_by_name(lab, finish):
    Path("jobs").write_text(
        "--name sum --after a,b -- echo sum >> ran\n"
        "--name a -- sleep 0.2; echo a >> ran\n"
        "--name b --after a -- echo b >> ran\n"
        "--name bad --after sum -- false\n"
        "--name never --after bad -- echo never >> ran\n"
        "--after never -- echo never >> ran\n"
        "--after-any bad --after-any never --after b -- echo last >> ran\n"
    )
    finish("batch", "jobs", status=1)
    assert lines("ran") == ["a", "b", "sum", "last"]
    messages = [row["message"] for row in lab.client.history() if row["reason"] == "cancelled"]
    assert messages == [
        f"it was to start after {x}, which did not succeed" for x in ("bad", "never")
    ]
    Path("jobs").write_text(Path("jobs").read_text().replace("false", "true"))
    finish("batch", "jobs", "--resume")
    assert lines("ran")[4:] == ["never", "never"]


def test_a_line_that_waits_for_another_is_listed_and_can_be_cancelled(lab):
    Path("jobs").write_text(f"--name a -- {gated('j')[2]}\n--name b --after a -- touch ran\n")
    name = lab.run("batch", "jobs", "--detach").stdout.strip()
    row = eventually(lambda: (rows := lab.client.ps())[0]["progress"]["running"] and rows[1])
    assert (row["id"], row["reason"]) == (f"{name}.2", "waiting for a to succeed")
    assert row["progress"] == {"jobs": 2, "ok": 0, "failed": 0, "running": 1, "waiting": 1}
    lab.run("cancel", "--name", "b")
    let_end("j")
    lab.run("wait", name, status=1)
    assert not Path("ran").exists() and lab.client.ps() == []


@given(st.data())
def test_an_order_starts_what_may_start_and_cancels_the_rest(data):
    count = data.draw(st.integers(1, 8))
    needs = [
        data.draw(st.dictionaries(st.sampled_from(range(at)), st.booleans())) if at else {}
        for at in range(count)
    ]
    works = data.draw(st.lists(st.booleans(), min_size=count, max_size=count))
    may_start = []
    for its in needs:
        may_start.append(all(may_start[x] and works[x] for x, must in its.items() if must))
    order, ended, fates = Order(), set(), {}
    for at, its in enumerate(needs):
        if its:
            order.hold_back(at, {f"n{one}": must for one, must in its.items()})
        else:
            fates[at] = True
    while left := sorted(fates.keys() - ended):
        ended.add(at := data.draw(st.sampled_from(left)))
        for one, starts in order.ended(f"n{at}", is_ok=fates[at] and works[at]):
            assert one not in fates and (not starts or needs[one].keys() <= ended)
            fates[one] = starts
    assert fates == dict(enumerate(may_start))


def test_a_long_chain_is_cancelled_whole(lab):
    chain = "".join(f"--name n{at + 1} --after n{at} -- true\n" for at in range(1500))
    Path("jobs").write_text(f"--name n0 -- false\n{chain}")
    assert lab.json("batch", "jobs", status=1)["unfinished"] == 1500


def test_an_array_is_a_batch_whose_jobs_have_their_index(lab, finish):
    job = "sh", "-c", 'echo "$SCHEDLOAD_INDEX $0"; [ $SCHEDLOAD_INDEX != 5 ]', "a b"
    finish(
        "run", "--array", "0,2-8:3", "--output-dir", "out", "--max-jobs", 2, "--", *job, status=1
    )
    outputs = {path.name: path.read_text() for path in Path("out").glob("*.out")}
    assert outputs == {f"{index}.1.out": f"{index} a b\n" for index in (0, 2, 5, 8)}
    (failure,) = lab.client.history(failed=True)
    assert failure["id"] == failure["batch"] + ".5"


@pytest.mark.parametrize(
    ("text", "indexes"),
    [("1-3", [1, 2, 3]), ("2-8:3", [2, 5, 8]), ("7", [7]), ("9, 01-2", [9, 1, 2])],
)
def test_the_forms_of_an_array(text, indexes):
    assert parse_array(text, "--array") == indexes


@pytest.mark.parametrize(
    ("retry_on", "tries", "status"), [([], 3, 0), (["--retry-on", "75,76"], 2, 1)]
)
def test_each_try_knows_its_number_and_a_real_failure_is_not_retried(
    lab, finish, retry_on, tries, status
):
    job = "echo $SCHEDLOAD_TRY >> ran; case $SCHEDLOAD_TRY in 1) exit 75;; 2) exit 1;; esac"
    finish("run", "--retries", 5, *retry_on, *HOOK, "--", "sh", "-c", job, status=status)
    assert lines("ran") == ["1", "2", "3"][:tries]
    name, said = eventually(lambda: Path("hook").exists() and lines("hook"))
    assert (lab.client.wait(name), int(said)) == (status, status)
    Path("ran").unlink()
    Path("jobs").write_text(job)
    for again in [], ["--resume"]:
        finish("batch", "jobs", "--retries", 5, *retry_on, *again, status=status)
    assert lines("ran") == ["1", "2", "3"][:tries]


def test_each_try_of_an_attached_job_gets_all_its_input(lab):
    job = "sh", "-c", "cat; [ $SCHEDLOAD_TRY = 2 ]"
    assert lab.run("run", "--retries", 1, "--", *job, input="in\n").stdout == "in\nin\n"


@pytest.mark.parametrize("command", ["run", "batch"])
@pytest.mark.parametrize("stage", ["running", "waiting"])
def test_the_hook_runs_after_an_interruption_too(lab, command, stage):
    Path("jobs").write_text(gated("j")[2])
    after = ["--after", lab.detach("--", *gated("other"))] if stage == "waiting" else []
    what = ["jobs"] if command == "batch" else ["--", *gated("j")]
    process = lab.spawn(command, "--on-end", "echo $SCHEDLOAD_STATUS; exit 9", *after, *what)
    eventually(lambda: len(lab.client.ps()) == 2 if after else Path("j").exists())
    process.send_signal(signal.SIGTERM)
    assert process.wait(PATIENCE) == 143
    assert "143\nrschedule: --on-end exited with 9" in process.stderr.read()


def test_a_promoted_job_goes_before_its_users_others_and_not_before_another_users(lab):
    def job(name, *words, **options):
        return lab.detach(*SEAT, *words, "--", "sh", "-c", f"echo {name} >> ran", **options)

    with lab.client.hold(use="vcs"):
        other = job("other", env={"LOGNAME": "ci"})
        array = job("$SCHEDLOAD_INDEX", "--array", "1-40")
        last = job("last", "--priority", 5)
        eventually(lambda: len(lab.client.ps()) == 34)
        for name in last, f"{array}.40", f"{array}.7":
            lab.run("promote", name)
            eventually(lambda: lab.client.ps()[1]["id"] == name)  # noqa: B023
    lab.run("wait", "--all")
    assert lines("ran")[:5] == ["other", "7", "40", "last", "1"]
    assert "not waiting" in lab.run("promote", other, status=1).stderr


def test_cancel_and_wait_take_all_and_a_name(lab):
    theirs = lab.detach("--name", "x", "--", *gated("theirs"), env={"LOGNAME": "ci"})
    one = lab.detach("--name", "x", "--", *gated("one"))
    two = lab.detach("--name", "x", "--after", one, "--array", "1-2", "--", "true")
    three = lab.detach("--name", "y", "--", *gated("three"))
    assert f"x: {gated('one')[0]}" in lab.run("ps").stdout
    lab.run("cancel", "--name", "x")
    assert {row["id"] for row in lab.client.ps()} == {theirs, three}
    assert lab.client.show(two)["summary"].startswith("cancelled")
    waiting = lab.spawn("wait", "--all")
    let_end("three")
    assert waiting.wait(PATIENCE) == 0
    assert lab.json("wait", "--name", "y") == [{"id": three, "status": 0}]
    assert "no job or batch named z" in lab.run("wait", "--name", "z", status=1).stderr
    lab.run("cancel", "--all")
    assert lab.states() == ["running"]
    lab.run("cancel", "--user", "ci")
    assert lab.states() == []


def test_ps_and_show_give_a_batchs_whole_progress(lab):
    Path("jobs").write_text(f"true\nfalse\n{gated('j')[2]}\n" + "true\n" * 97)
    lab.spawn("batch", "jobs", "--max-jobs", 1, "--name", "sweep")
    progress = {"jobs": 100, "ok": 1, "failed": 1, "running": 1, "waiting": 97}
    (row,) = eventually(lambda: [x for x in lab.client.ps() if x.get("progress") == progress])
    ours, theirs = os.openpty()
    lab.spawn("ps", stdout=theirs).wait()
    read_until(ours, b"batch sweep: 100 jobs: 1 ok, 1 failed, 1 running, 97 waiting")
    assert "100: 1 ok, 1 failed, 1 running, 97 not yet" in lab.run("show", row["batch"]).stdout
    lab.run("cancel", "--name", "sweep")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--after nosuchid", "no job or batch nosuchid"),
        ("--after=", "--after takes 1 to"),
        ("--array 1-999999999", "the limit is 100,000"),
        ("--array 5-1", "must count upwards"),
        ("--array 1-3,3", "an index twice"),
        ("--array 1-9%2", "--max-jobs limits"),
        ("--array 1-2 --count 2", "--count means nothing to --array"),
        ("--retry-on 3", "needs --retries"),
        ("--retries 1 --retry-on 0", "--retry-on must be"),
        ("--fail-fast", "needs --count"),
        ("--name 12", "a line's number"),
        ("--via a --no-detach", "needs --detach"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_queued(farm, work, words, cause):
    detach = [] if "via" in words else ["--detach"]
    done = farm.run("run", *detach, *words.split(), "--", "true", status=125)
    assert cause in done.stderr and not os.path.exists(os.environ["XDG_STATE_HOME"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("--name prep -- a\n--after perp -- b", "line 2: it is to start after 'perp'.*mean prep"),
        ("--name a --after a -- a", "line 1: a would wait for itself"),
        ("--name a --after b -- a\n--name b --after-any a -- b", "[ab], [ab] would wait for each"),
    ],
)
def test_an_unknown_name_or_a_cycle_is_refused(cluster, work, text, cause):
    Path("jobs").write_text(text)
    assert re.search(cause, cluster.run("batch", "jobs", "--detach", status=2).stderr)


def test_the_manuals_hooks_send_mail_and_call_a_webhook(lab, tmp_path):
    text = (Path(__file__).parents[2] / "docs/walking-away.md").read_text()
    commands = re.search(r"## Being told.*?```sh\n(.*?)```", text, re.DOTALL)[1]
    script(Path("train"), "exit 3")
    for name in "mail", "curl":
        script(tmp_path / name, f'(echo "$@"; cat) > {name}.new; mv {name}.new {name}')
    env = lab.cluster.environment(WEBHOOK="URL")
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    first, second = subprocess.check_output(["sh", "-c", commands], env=env, text=True).split()
    eventually(lambda: Path("mail").exists() and Path("curl").exists())
    assert re.match(f"-s status 3 .*{first}.*failed, with status 3", Path("mail").read_text(), re.S)
    assert Path("curl").read_text() == f"-fsS --data job {second}: 3 URL\n"


def test_a_job_of_an_array_can_be_named_before_it_is_in_line(lab):
    with lab.client.hold(use="vcs"):
        job = "sh", "-c", "echo $SCHEDLOAD_INDEX >> ran"
        name = lab.detach(*SEAT, "--array", "1-9", "--max-jobs", 1, "--", *job)
        after = lab.detach("--after", f"{name}.9", "--", "cp", "ran", "copy")
        lab.run("cancel", f"{name}.5")
        for command in "cancel", "promote", "wait":
            lab.run(command, f"{name}.10", status=1)
    lab.run("wait", after)
    assert lines("copy") == list("12346789")


def test_a_dependant_outlasts_a_stop_of_the_command_that_it_waits_for(lab):
    first = lab.detach("--", *gated("j"))
    attached = lab.spawn("run", "--after", first, "--", "true")
    second = eventually(lambda: lab.client.ps()[1:])[0]["id"]
    third = lab.detach("--after", second, "--", "true")
    attached.send_signal(signal.SIGSTOP)
    eventually(lambda: len(lab.client.ps()) == 2)
    assert lab.client.wait(third, timeout=1.5) is None
    attached.send_signal(signal.SIGCONT)
    let_end("j")
    lab.run("wait", third)
