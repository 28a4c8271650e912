"""What a type checker and an editor make of a program that uses the library."""

import ast
import inspect
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from schedload._client import keyword_types
from schedload._library.jobs import calls
from schedload._library.jobs.command import Command
from schedload._model import keywords

ROOT = Path(__file__).parents[1]
COMMAND = Command.__init__.__kwdefaults__
PRELUDE = """\
import os, subprocess, schedload
from pathlib import Path
from schedload import ResourceReq
farm = schedload.Client()
hold = farm.hold()
later = schedload.AsyncClient()
"""
GOOD = """
name: str = schedload.best(classes=["sim"], match="mem_free > 1*GB", dhost=["a", "b"], port=1)
maybe: str | None = schedload.best_or_none(classes="sim", dhost="a", favor_host=None)
schedload.Client("a", config=Path("client.yaml"), tls_ca=b"ca.crt", timeout="5s")
farm.best(match=lambda host: host.cpus > 4, rating=lambda host: -host["mem_free"], hold_time=0)
farm.best_or_none(classes={"a", "b"}, max_jobs=-0.5, jobs_running=3, keep_idle_cpus=2)
farm.hold(cpus=2, mem="1G", gpus=1, bind=True, count=2, distinct=True, wait="10m")
farm.hold(mem=2**30, wait=True, priority=3, hold_key="k", hold_time="1h", comment="c")
farm.hold(mem=1.5e9, wait=float("inf"), account="a", app="vcs", size=0.5, hold_load=-1)
farm.hold(use={"vcs": 1}, group="g", platform="fine", rating="pack", allow_none=True)
farm.capacity(use="vcs=1,sim", pool="p", host="h", allow_reserved=True)
text: str = farm.explain(use=["vcs=1", "sim"], classes=("a", "b"))["text"]
farm.schedule([ResourceReq(classes=["sim"], cpus=2), ResourceReq()], wait="1h", hold_load=2)
names: list[str] = farm.hostnames(classes=["sim"], match=lambda host: host.exists("x"))
hold.run(["make", Path("all"), b"-j8"], cwd=Path("."), env={"A": Path("a"), "B": "b", "C": b""})
hold.run(Path("job"), cwd=b"/", env=os.environb, ssh=Path("ssh"), rank=0, timeout="1m")
hold.run("ls | wc", shell=True, env=os.environ, stdin=subprocess.DEVNULL, stdout=open("x", "w"))
words: list[str] = ["ls"]
text = hold.run(words, input="", capture_output=True, text=True, check=True, ssh="ssh -q").stdout
name = farm.run(["make"], cpus=8, wait="1h", capture_output=True, timeout=5).hostname
status: int = farm.submit(["make"], mem="1G", check=True).result().returncode
status = hold.popen(["make"], stdout=subprocess.PIPE, bufsize=1, rank=0).wait()
farm.set_stored("a", x=1)
async def first() -> str: return await later.best(classes=["sim"]) + (await later.run("ls")).job_id
async def second() -> schedload.AsyncHold: return await later.hold(cpus=1)
async def third() -> int: return await (await (await second()).popen("ls")).wait()
async def fourth() -> str:
    async with later.hold() as one: return (await one.run("ls")).hostname
"""
BAD = """
schedload.best(clases=["sim"])
schedload.best_or_none(port="many")
farm.best(dhost="a")
farm.best(cpus="many")
farm.best(avoid=["a"])
farm.best_or_none(classes=3)
farm.hold(memory="1G")
farm.hold(mem=["1G"])
farm.hold(platform="similar")
farm.hold(match=lambda host, other: True)
farm.explain(wait=[1])
farm.capacity(cpu=1)
farm.schedule([], cpus=1)
ResourceReq(wait=1)
ResourceReq(gpus=0.5)
farm.hosts(cpus=1)
farm.hostnames(pol="p")
farm.idle_host_names(pol="p")
farm.jobs(pol="p")
farm.cpus(pol="p")
farm.classes(pol="p")
farm.holds(host=1)
hold.run(["ls"], captur_output=True)
hold.run(["ls"], env={"A": 1})
hold.run(["ls", 1])
status = farm.best()
farm.set_stored(1, x=2)
name = later.best()
farm.run(["ls"], rank=0)
farm.submit(["ls"], cpu=1)
hold.popen(["ls"], check=True)
async def fifth() -> str: return await later.best(clases=["sim"])
"""


def lines_that_mypy_rejects(folder, text):
    script = PRELUDE + text
    (folder / "script.py").write_text(script)
    # As for an installed package, mypy reports on the script alone.
    options = ["--strict", "--follow-imports=silent", "--config-file="]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "script.py"],
        cwd=folder,
        env={"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert "source file" in done.stdout, done
    numbers = re.findall(r"^script\.py:(\d+): error", done.stdout, re.MULTILINE)
    return {script.splitlines()[int(number) - 1] for number in numbers}


@pytest.mark.slow
def test_mypy_accepts_every_documented_form_and_rejects_each_mistake(tmp_path):
    every_none = ", ".join(f"{name}=None" for name in keywords.PUBLIC)
    rejected = lines_that_mypy_rejects(tmp_path, f"{GOOD}farm.best({every_none}){BAD}")
    assert rejected == set(BAD.strip().splitlines())


@pytest.mark.parametrize(
    ("declared", "accepted"),
    [
        (keyword_types.SelectionKeywords, keywords.SELECTION),
        (keyword_types.PartKeywords, keywords.PART),
        (keyword_types.HoldKeywords, {*keywords.HOLD, "hold_load"}),
        (keyword_types.RequestKeywords, keywords.PUBLIC),
        (keyword_types.RunKeywords, {*COMMAND, "rank"}),
        (keyword_types.JobKeywords, {*COMMAND, *keywords.PUBLIC, "name", "fail_fast"}),
        (keyword_types.SubmitKeywords, {*calls._JOB_KEYWORDS, "detach", *calls._ONLY_DETACHED}),
    ],
    ids=["selection", "part", "hold", "request", "run", "job", "submit"],
)
def test_the_declared_keywords_are_those_that_are_accepted(declared, accepted):
    assert declared.__optional_keys__ == set(accepted)
    assert not declared.__required_keys__


def test_every_keyword_has_a_meaning_for_editors_to_show():
    tree = ast.parse(inspect.getsource(keyword_types))
    has_meaning = {
        field.target.id: isinstance(following, ast.Expr)
        for declaration in tree.body
        if isinstance(declaration, ast.ClassDef)
        for field, following in pairwise([*declaration.body, None])
        if isinstance(field, ast.AnnAssign)
    }
    assert has_meaning.keys() >= keywords.PUBLIC.keys()
    assert [name for name, has in has_meaning.items() if not has] == []
