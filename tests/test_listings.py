"""The table of listings: a new row appears in every interface."""

import json
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import schedload
from schedload._cli.parse import CommandLine
from schedload._jobs.batch.job_file import read_job_file
from schedload._model.places import in_line
from schedload._views.options import REQUEST
from schedload._web.inputs import read_query
from tests.daemons import Cluster
from tests.web.site import Site

ROOT = Path(__file__).parents[1]

# Each program imports this first. It adds the manual's example to the two tables.
ADD_THE_EXAMPLE = """
import schedload._chooser.ops.listings as handlers
import schedload._chooser.ops.table as operations
import schedload._views.columns as columns
import schedload._views.table as table

exec({handler!r}, vars(handlers))
operations.OPERATIONS |= eval("{{" + {operation!r} + "}}", vars(operations))
(row,) = eval("[" + {row!r} + "]", vars(table) | vars(columns))
table.LISTINGS[row.name] = row
"""
IN_RTOP = """
import asyncio, schedload
from tests.tools.test_rtop import rtop

async def look():
    async with rtop(schedload.Client()) as viewer:
        await viewer.enter("l", "pools")
        await viewer.sees("POOL +HOSTS", "lab +1 +4")

asyncio.run(look())
"""


@pytest.fixture
def with_the_example(tmp_path, monkeypatch):
    section = (ROOT / "docs/architecture.md").read_text().partition("## Adding a listing")[2]
    blocks = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:3]
    handler, operation, row = map(dedent, blocks)
    code = ADD_THE_EXAMPLE.format(handler=handler, operation=operation, row=row)
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


def test_the_example_of_the_manual_appears_in_every_interface(with_the_example):
    farm = with_the_example
    farm.start_chooser({"pools": {"lab": {}}})
    farm.add_host("a", 4, pool="lab")

    def python(code):
        return subprocess.check_output([sys.executable, "-c", code], env=farm.environment())

    (row,) = farm.json("pools")
    assert (row["pool"], row["cpus"]) == ("lab", 4)
    assert farm.run("pools").stdout.split()[:2] == ["POOL", "HOSTS"]
    assert farm.run("pools", "--csv").stdout.startswith("pool,parent,hosts,")
    assert "pools" in farm.run("--help").stdout and "pools" in farm.run("completion", "bash").stdout
    call = "import json, schedload; print(json.dumps(schedload.Client().pools()))"
    assert json.loads(python(call)) == [row]
    site = Site(farm)
    assert site.json("pools") == [row]
    assert "PoolRow" in json.dumps(site.json("openapi.json")["paths"]["/api/v1/pools"])
    assert site.json("/live/listing?name=pools")["data"]["list"]["rows"] == [["lab", "1", "4", "4"]]
    python(IN_RTOP)


def test_the_description_has_the_units_of_the_columns(farm):
    schemas = Site(farm).json("openapi.json")["components"]["schemas"]
    assert schemas["ProcessRow"]["properties"]["mem"]["description"] == "in bytes"


def test_the_pages_and_the_chooser_take_the_same_names(farm):
    for name in "Sim7.lab.example", "twin.east", "twin.west", "b":
        farm.add_host(name)
    site, client = Site(farm), farm.client()
    for typed in "sim7", "SIM7.lab.example", "b.example.com", "twin", "sim7.other", "sim":
        try:
            wanted = client.hostnames(host=typed)[0]
        except schedload.Error as error:
            wanted = str(error)
        answer = site.ask("GET", "/live/host", params={"name": typed}).json()
        assert (answer.get("message") or answer["data"]["summary"]["name"]) == wanted


@pytest.mark.parametrize("typed", ["--gpu-shared", "--GPU_Shared", "-gpushared"])
def test_a_line_a_job_file_and_a_query_take_the_same_spellings(typed, tmp_path):
    for word, value in (typed, True), (f"--no-{typed.lstrip('-')}", False), (f"{typed}=off", False):
        (line := CommandLine()).read(["best", word])
        (tmp_path / "jobs").write_text(f"{word} -- true")
        query = read_query([word.lstrip("-").partition("=")[::2]], REQUEST)
        in_a_file = read_job_file(str(tmp_path / "jobs"))[0].options
        assert line.values == in_a_file == query == {"gpu_shared": value}


def test_a_place_in_line():
    places = [in_line(place, "x").split()[0] for place in (1, 2, 3, 4, 11, 21, 112, 1002)]
    assert places == ["first", "2nd", "3rd", "4th", "11th", "21st", "112th", "1,002nd"]
