"""The table of request keywords, and what follows from one more row in it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import schedload
from schedload._model import keywords
from tests.daemons import eventually

RELEASED = """
    classes match allow_reserved pool host hold_load cpus mem gpus use bind rating favor_host
    max_jobs jobs_running keep_idle_cpus count distinct here among ranked avoid real
    allow_none hold_key hold_time priority comment wait account app size group platform
    job session serial waited fixed_pid
"""
NEW_ROWS = """
    Keyword("new_part", "part", one_of(("near", "far")), "WHERE", "a part's new keyword",
            capacity=True, job_file=True, shapes="kind", added=True),
    Keyword("new_selection", "selection", parse_switch, None, "a new selection", added=True),
    Keyword("new_option", "hold", parse_name, "NAME", "a hold's new keyword", added=True),
"""
REFUSED_CALLS = """
import pytest, schedload
client = schedload.Client()
for name, call in [
    ("new_part", lambda: client.best(new_part="near")),
    ("new_part", lambda: client.best_or_none(new_part="near")),
    ("new_part", lambda: client.capacity(new_part="near")),
    ("new_part", lambda: client.schedule([schedload.ResourceReq(new_part="near")])),
    ("new_option", lambda: client.hold(new_option="x")),
    ("new_option", lambda: client.explain(new_option="x")),
    ("new_selection", lambda: client.hostnames(new_selection=False)),
]:
    with pytest.raises(schedload.UsageError, match=f"needs upgrading.* {name},"):
        call()
assert client.holds() == []
print(client.best(new_part=None, new_option=None), flush=True)
input()
print(client.best(new_part="near", new_option="x", new_selection=True))
"""


def test_a_keyword_is_marked_as_added_unless_the_first_release_knew_it():
    assert sorted(row.name for row in keywords.TABLE if not row.added) == sorted(RELEASED.split())


def test_no_two_rows_share_a_name_or_a_flag():
    words = [word for row in keywords.TABLE for word in {row.name, row.flag}]
    assert len(words) == len(set(words))


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    """The environment for a copy of the package whose only change is three rows in the table."""
    folder = tmp_path_factory.mktemp("newer")
    shutil.copytree(Path(schedload.__file__).parent, folder / "schedload")
    table = folder / "schedload" / "_model" / "keywords.py"
    table.write_text(table.read_text().replace("\nTABLE = (", "\nTABLE = (" + NEW_ROWS))
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}


def test_a_row_gives_a_flag_its_help_and_completion(cluster, newer):
    for command in ("best", "run", "batch", "capacity"):
        shown = cluster.run(command, "--help", env=newer).stdout
        assert "--new-part WHERE" in shown and "a part's new keyword" in shown
    listing = cluster.run("hosts", "--help", env=newer).stdout
    assert "--new-selection" in listing and "--new-part" not in listing
    script = cluster.run("completion", "bash", env=newer).stdout
    assert "--new-part) expected='choice:near far'" in script
    refusal = cluster.run("best", "--new-part", "up", env=newer, status=2).stderr
    assert "--new-part must be one of near, far" in refusal


def test_a_job_file_takes_a_new_keyword(farm, newer, tmp_path):
    farm.add_host("a")
    (tmp_path / "jobs").write_text("true\n--new-part near -- true\n")
    refusal = farm.run("batch", tmp_path / "jobs", env=newer, status=2).stderr
    assert "line 2: the chooser" in refusal and "needs upgrading" in refusal


def test_an_older_chooser_is_sent_no_new_keyword_until_it_is_upgraded(farm, newer, spawn):
    farm.add_host("a")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    program = spawn(sys.executable, "-c", REFUSED_CALLS, env=farm.environment(**newer), **pipes)
    assert program.stdout.readline() == "a\n"
    farm.chooser.options["env"] = farm.environment(**newer)
    farm.chooser.restart()
    farm.add_host("a")
    print(file=program.stdin, flush=True)
    assert program.stdout.readline() == "a\n"


def test_a_waiter_does_not_fail_over_to_an_older_chooser(cluster, newer):
    cluster.add_standby_ports(1)
    first = cluster.start_chooser(env=cluster.environment(**newer))
    cluster.start_chooser()
    waiter = cluster.spawn("best_or_none", "--new-part", "far", "--wait", "forever", env=newer)
    client = cluster.client()
    eventually(client.holds)
    first.kill()
    assert waiter.wait(60) == 2
    assert waiter.stderr.read() == (
        f"rschedule: the chooser at 127.0.0.1:{cluster.ports[1]} needs upgrading:"
        " it does not know the keyword new_part, and would ignore it\n"
    )
    assert client.holds() == []
