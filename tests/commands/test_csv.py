"""`--csv` on every listing."""

import csv
import io
import random
import re

import pytest

from schedload._views.columns import Table
from schedload._views.csv_rows import CsvWriter
from schedload._views.table import LISTINGS
from tests.gpu_fields import A100, gpu_fields

FORMULA = '=HYPERLINK("http://localhost","a,b")'


def as_csv(rows, keys):
    return CsvWriter(Table(rows, (), keys)).text(rows)


def read(farm, *words):
    return list(csv.DictReader(io.StringIO(farm.run("--csv", *words).stdout)))


def test_each_listing_has_a_heading_and_the_values_of_its_json(cluster):
    cluster.start_chooser({"counters": {"vcs": 2}})
    names = ["doctor", *(name for name, listing in LISTINGS.items() if not listing.takes_id)]
    headings = {name: cluster.run(name, "--csv", status=None).stdout for name in names}
    assert all(re.match(r"[a-z_]+(,\w+)*\n", text) for text in headings.values()), headings

    cluster.add_host("a", 8, class_sim=1, class_gpu=1, note="-1+1", **gpu_fields(A100))
    cluster.client().best(
        hold_key="k", hold_time="1h", comment=FORMULA + "\nsecond", use="vcs", gpus=1
    )
    cluster.run("drain", "--host", "a", "--from", "2035-01-02T03:04Z", "--comment", "@disks é")

    (hold,), (as_json,) = read(cluster, "holds"), cluster.json("holds")
    assert hold.keys() == as_json.keys()
    assert (hold["comment"], hold["hostnames"]) == (f"'{FORMULA}\\nsecond", "a")
    (drain,) = read(cluster, "reservations")
    assert [drain[key] for key in ("from", "until", "comment")] == [
        "2035-01-02T03:04:00Z", "", "'@disks é",
    ]  # fmt: skip
    events = read(cluster, "history", "--events")
    assert events[0].keys() == cluster.json("history", "--events")[0].keys()
    assert read(cluster, "counters")[0]["held"] == f"{hold['user']}=1"
    assert read(cluster, "gpus")[0]["mem_total"] == str(A100[1])
    assert read(cluster, "classes") == [{"hostname": "a", "classes": "gpu sim"}]
    assert read(cluster, "hosts")[0].keys() == cluster.json("hosts")[0].keys()
    assert cluster.run("hosts", "--csv", "--fields", "note,cpus").stdout == (
        "hostname,note,cpus,slow\na,'-1+1,8,False\n"
    )
    assert read(cluster, "jobs") == read(cluster, "capacity", "--cpus", "1") == [{"jobs": "7"}]


@pytest.mark.parametrize(
    ("columns", "key", "cell"),
    [
        ("EndedJob", "started", "2027-01-15T08:00:00Z"),
        ("ReporterRow", "down_since", "2027-01-15T08:00:00Z"),
        ("EndedJob", "peak_mem", "1800000000"),
        (["hostname"], "reserved_at", "2027-01-15T08:00:00Z"),
        (["hostname"], "started", "1800000000"),  # A site's own field.
    ],
)
def test_only_a_column_that_is_declared_as_a_time_is_written_as_one(columns, key, cell):
    (row,) = csv.DictReader(io.StringIO(as_csv([{key: 1_800_000_000}], columns)))
    assert row[key] == cell


def test_csv_is_refused_beside_json_and_for_a_pick(cluster):
    assert "only one of" in cluster.run("hosts", "--csv", "--json", status=2).stderr
    assert "means nothing to best" in cluster.run("best", "--csv", status=2).stderr


def test_no_part_of_a_cell_is_a_formula_where_a_semicolon_separates_cells():
    text = as_csv([{"command": 'cd a; make;=1+1; "@x";', "use": {"b;-2": 1}}], ["command"])
    assert text.splitlines()[1] == '"cd a; make;\'=1+1;\' ""@x"";",b;\'-2=1'


def test_any_rows_are_read_back_as_they_were():
    chance = random.Random(1)
    values = [None, "", "a b", "a,b", 'a"b', "a;b", "%s", 0, 1.5, True]
    for _ in range(300):
        keys, some = "xyz"[: chance.randint(1, 3)], chance.sample(values, 3)
        rows = [{key: chance.choice(some) for key in keys} for _ in range(chance.randrange(4))]
        wanted = [["" if value is None else str(value) for value in row.values()] for row in rows]
        assert list(csv.reader(io.StringIO(as_csv(rows, list(keys))))) == [list(keys), *wanted]
