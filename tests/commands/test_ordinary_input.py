"""What people type without reading the manual."""

import os
import warnings
from contextlib import closing
from unittest import mock

import pytest

from schedload import UsageError
from schedload._cli.parse import CommandLine
from schedload._model.units import GB, KB
from schedload._rtop.app import Rtop
from schedload._rtop.selection import Selection
from tests.daemons import BIN
from tests.tools.terminal import Terminal


def test_hosts_sorts_text_that_spells_a_number_as_one(farm):
    temps = {"a": "100.00", "b": "n/a", "c": 50, "d": "9.50"}
    for (name, temp), osvers in zip(temps.items(), ["6.1", "5.15.0", "6.2", "4.9.1"], strict=True):
        farm.add_host(name, temp=temp, osvers=osvers)
    rows = farm.run("hosts", "--fields", "temp", "--sort", "temp").stdout.split()
    assert rows[2:] == ["d", "9.50", "c", "50", "a", "100.00", "b", "n/a"]
    assert [row["hostname"] for row in farm.json("hosts", "--sort", "osvers")] == [*"dbac"]


def test_ordering_versions_as_text_works_as_before_with_one_warning(farm):
    farm.add_host("old", osvers="5.4.0")
    farm.add_host("new", osvers="5.15.0-91-generic")
    for chain in ("best", "explain", "capacity", "hosts", "jobs", "hostnames best"):
        done = farm.run(*chain.split(), "--match", 'osvers >= "5.10"')
        assert done.stderr.count('write version(osvers) >= version("5.10")') == 1
    assert done.stdout.startswith("new old\n")
    done = farm.run("hostnames", "--match", 'version(osvers) >= version("5.10")')
    assert (done.stdout, done.stderr) == ("new\n", "")
    with pytest.warns(RuntimeWarning, match=r"version\(osvers\)"):
        farm.client().best(rating='0 if osvers > "5.10" else 1')


def test_rtop_shows_that_warning_once(farm):
    farm.add_host("a", osvers="5.4.0")
    app = Rtop((client := farm.client())._api, Selection())
    with mock.patch.object(app, "notify") as notify:
        for _ in range(2):
            client.hostnames(match='osvers >= "5.10"')
    (call,) = notify.call_args_list
    assert "version(osvers)" in call.args[0]


def test_a_little_memory_is_still_bytes_with_one_warning(farm):
    farm.add_host("a", 64, mem_total=8 * GB)
    for chain in ("best", "capacity", "explain hold"):
        done = farm.run(*chain.split(), "--mem", "64000")
        assert done.stderr.count("mem is only 64000 bytes") == 1
    assert farm.run("run", "--class", "no", "--mem", "9", "--", "true", status=125).stderr.count(
        "only 9 bytes"
    )
    assert [farm.run("best", "--mem", size).stderr for size in ("0", "1M")] == ["", ""]
    client = farm.client()
    with pytest.warns(RuntimeWarning, match="only 4096 bytes"):
        client.hold(mem="4096")
    with warnings.catch_warnings(action="error"):
        client.best(mem=None)


def test_a_job_file_with_little_memory_gets_one_warning_with_its_line(farm, tmp_path):
    farm.add_host("a", mem_total=8 * GB)
    (tmp_path / "jobs").write_text("--mem 1G -- x\n--mem 2000 -- x\n--mem 4000 --cpus 9 -- x\n")
    stderr = farm.run("batch", tmp_path / "jobs", status=3).stderr
    assert "jobs, line 2: mem is only 2000 bytes" in stderr and stderr.count("is only") == 1


def test_the_library_takes_durations_and_loads_in_every_form(farm):
    farm.start_reporter("a", "reservable=1", fake=False)
    client = farm.client()

    def seconds_left():
        return sorted(hold["expires_in"] for hold in client.holds())

    client.best(hold_key="k", hold_time="1h30m", wait="0:01:00", hold_load=1)
    assert seconds_left() == pytest.approx([5400], abs=30)
    client.hold_renew("k", "2-12")
    client.hold(hold_time="2 min", hold_load=-2)
    assert seconds_left() == pytest.approx([120, 216000], abs=30)
    assert sorted(hold["load"] for hold in client.holds()) == [1, 999]
    with pytest.raises(UsageError, match="needs a hold_time above 0"):
        client.hold(hold_time="0s")
    (row,) = client.reserve("a", duration="1w")
    assert row["until"] - row["from"] == pytest.approx(604800, abs=2)
    client.fixed_load(os.getpid(), load=-3, host="a")
    assert client.get_host("a").fixed_load == 999


def test_sizes_have_units_on_a_terminal_only(farm):
    fields = {"gpu1_mem_used": 40 * GB, "disk_rd_bytes": 64 * KB, "seats_free": 2048}
    farm.add_host("a", dynamic=fields)
    words = ["hosts", "--fields", ",".join(fields)]
    with closing(Terminal([BIN / "rschedule", *words], farm.environment())) as terminal:
        assert terminal.expect(r"\na (.*)\n").split() == ["40G", "64K", "2048"]
    assert farm.run(*words).stdout.split()[-3:] == list(map(str, fields.values()))


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        ("mpich", "a:2\n10.0.0.2:2\nc:2\n"),
        ("distcc", "a/2 10.0.0.2/2 [fd00::3]/2\n"),
        ("parallel", "2/a\n2/10.0.0.2\n2/fd00::3\n"),
    ],
)
def test_each_tool_gets_addresses_as_it_reads_them(farm, tool, expected):
    farm.add_host("a", 2)
    farm.add_host("b", 2, address="10.0.0.2")
    farm.add_host("c", 2, address="fd00::3")
    assert farm.run("hostnames", "--format", tool).stdout == expected


def test_names_and_loads_that_schedule_load_took(farm):
    farm.start_reporter("a", "64bit=1", "reservable=1", "cpus=6")
    farm.add_host("b")
    farm.run("allow_class", "c++", "--host", "a")
    for name in ("c++", "64bit", "reservable"):
        assert farm.run("hostnames", "--class", name).stdout == "a\n"
    farm.run("hold", "--class", "c++", "--load", "-2")
    assert [hold["load"] for hold in farm.json("holds")] == [6]


@pytest.mark.parametrize("name", ["a..b", "a" * 70])
def test_a_chooser_s_name_that_no_resolver_takes_is_unknown(cluster, name):
    assert "no chooser answered" in cluster.run("best", "--dhost", name, status=4).stderr
    (_, finding) = cluster.json("doctor", "--dhost", name, status=1)["findings"]
    assert finding["code"] == "chooser_unknown_name"


@pytest.mark.parametrize(
    ("words", "meant"),
    [("hlods", "holds"), ("rum", "run"), ("best --hsot a", "--host"), ("run --enw A", "--env")],
)
def test_swapped_letters_or_one_wrong_in_three_get_the_right_suggestion(words, meant):
    with pytest.raises(UsageError, match=f"did you mean {meant}[?]"):
        CommandLine().read(words.split())


def test_a_fixed_load_on_a_fake_host_takes_a_relative_tls_ca_that_is_not_text(secure, spawn):
    cluster, name = secure.cluster, os.fsdecode(b"ca\xff")
    cluster.start_reporter("a")
    os.symlink(secure.ca, cluster.folder / name)
    pid = spawn("sleep", "60").pid
    env = {"SCHEDLOAD_TLS_CA": name}
    cluster.run("fixed_load", pid, "--host=a", "--load=3", env=env, cwd=cluster.folder)
    assert [hold["load"] for hold in cluster.client().holds()] == [3]
