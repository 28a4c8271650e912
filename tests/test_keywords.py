"""The table of request keywords, and what follows from one more row in it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import schedload
from schedload._model import keywords
from tests.daemons import eventually

NEW_ROWS = """
    Keyword("new_part", "part", Choice(("near", "far")), "WHERE", "a part's new keyword",
            capacity=True, job_file=True, shapes="kind"),
    Keyword("new_selection", "selection", parse_switch, None, "a new selection"),
    Keyword("new_option", "hold", parse_name, "NAME", "a hold's new keyword"),
"""
CALLS = """
import pytest, schedload
client = schedload.Client()
calls = [
    lambda: client.best(new_part="near", new_option="x", new_selection=True),
    lambda: client.best_or_none(new_part="near"),
    lambda: client.capacity(new_part="near"),
    lambda: client.schedule([schedload.ResourceReq(new_part="near")]),
    lambda: client.hold(new_option="x"),
    lambda: client.explain(new_option="x"),
    lambda: client.hostnames(new_selection=False),
]
for call in calls:
    with pytest.raises(schedload.UsageError, match="too old for this release, 99.0"):
        call()
print("refused", flush=True)
input()
print([call() for call in calls][0])
"""


def test_no_two_rows_share_a_name_or_a_flag():
    words = [word for row in keywords.TABLE for word in {row.name, row.flag}]
    assert len(words) == len(set(words))


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    """The environment for a later release: three more keywords, and so a higher revision."""
    folder = tmp_path_factory.mktemp("newer")
    shutil.copytree(Path(schedload.__file__).parent, folder / "schedload")
    table = folder / "schedload" / "_model" / "keywords.py"
    table.write_text(table.read_text().replace("\nTABLE = (", "\nTABLE = (" + NEW_ROWS))
    (folder / "schedload" / "_version.py").write_text('__version__ = "99.0"')
    with open(folder / "schedload" / "_wire.py", "a") as wire:
        wire.write("REVISION += 1")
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


def refusal(port):
    return (
        f"rschedule: the chooser at 127.0.0.1:{port} is release {schedload.__version__}, which is"
        " too old for this release, 99.0; upgrade the choosers first\n"
    )


def test_a_job_file_takes_a_new_keyword(cluster, newer, tmp_path):
    (tmp_path / "jobs").write_text("true\n--new-part up -- true\n")
    said = cluster.run("batch", tmp_path / "jobs", env=newer, status=2).stderr
    assert "line 2: --new-part must be one of near, far" in said


def test_an_older_chooser_is_refused_until_it_is_upgraded_and_then_serves_both(farm, newer, spawn):
    farm.add_host("a")
    assert farm.run("best", env=newer, status=2).stderr == refusal(farm.ports[0])
    assert farm.run("batch", "-", input="true", env=newer, status=2).stderr == refusal(
        farm.ports[0]
    )
    assert "too old" in farm.run("doctor", env=newer, status=1).stdout
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    program = spawn(sys.executable, "-c", CALLS, env=farm.environment(**newer), **pipes)
    assert program.stdout.readline() == "refused\n"
    assert farm.client().holds() == []
    farm.chooser.options["env"] = farm.environment(**newer)
    farm.chooser.restart()
    farm.add_host("a", 16)
    print(file=program.stdin, flush=True)
    assert program.stdout.readline() == "a\n"
    assert farm.run("best").stdout == "a\n"


def test_a_waiter_does_not_fail_over_to_an_older_chooser(cluster, newer):
    cluster.add_standby_ports(1)
    first = cluster.start_chooser(env=cluster.environment(**newer))
    cluster.start_chooser()
    waiter = cluster.spawn("best_or_none", "--new-part", "far", "--wait", "forever", env=newer)
    client = cluster.client()
    eventually(client.holds)
    first.kill()
    assert waiter.wait(60) == 2
    assert waiter.stderr.read() == refusal(cluster.ports[1])
    assert client.holds() == []
