"""Flags and keywords still have their effect, through the commands and through the library."""

import json
import os
import socket

import pytest

import schedload
from tests.daemons import eventually, hello
from tests.promise.listed import listed
from tests.promise.programs import call

SETTINGS = {"counters": {"seat": 2}, "pools": {"lab": {}}, "accounts": {"nightly": {}}}
# A pick with no keywords takes a. The host r is rated better, but is reserved.
HOSTS = {
    "a": {"cpus": 4, "mem_total": 2**33, "rating_mult": 0.5},
    "b": {"cpus": 8, "mem_total": 2**36, "gpus": 2, "class_sim": 1, "pool": "lab"},
    "r": {"cpus": 16, "mem_total": 2**33, "rating_mult": 0.1, "reservable": 1},
}
ON_A, ON_B = {"hostnames": ["a"]}, {"hostnames": ["b"]}
# A request, and a part of its hold's row. None means that no host is free.
REQUESTS = [
    ({}, ON_A),
    ({"classes": "sim"}, ON_B),
    ({"match": "cpus == 8"}, ON_B),
    ({"allow_reserved": True}, {"hostnames": ["r"]}),
    ({"pool": "lab"}, ON_B),
    ({"host": "b"}, ON_B),
    ({"hold_load": 2.5}, {"load": 2.5}),
    ({"cpus": 6}, ON_B | {"load": 6}),
    ({"mem": "16G"}, ON_B),
    ({"gpus": 1}, {"slots": [{"host": "b", "load": 1, "gpus": [0]}]}),
    ({"use": "seat=2"}, {"slots": [{"host": "a", "load": 1, "use": {"seat": 2}}]}),
    ({"bind": True}, {"slots": [{"host": "a", "load": 1, "cpu_set": [0]}]}),
    ({"rating": "0 - cpus"}, ON_B),
    ({"favor_host": "b"}, ON_B),
    ({"allow_none": True, "max_jobs": 2, "jobs_running": 1}, ON_A),
    ({"allow_none": True, "max_jobs": 2, "jobs_running": 2}, None),
    ({"allow_none": True, "keep_idle_cpus": 20}, None),
    ({"count": 3}, {"load": 3}),
    ({"count": 2, "distinct": True, "favor_host": "a"}, {"hostnames": ["a", "b"]}),
    ({"priority": 7}, {"priority": 7}),
    ({"comment": "note"}, {"comment": "note"}),
    ({"account": "nightly"}, {"account": "nightly"}),
    ({"app": "sim", "size": 2}, {"app": "sim"}),
    ({"group": "g", "platform": "fine", "wait": 5}, ON_A),
]
SELECTIONS = [
    ({}, ["a", "b", "r"]),
    ({"classes": "sim"}, ["b"]),
    ({"match": "cpus > 4"}, ["b", "r"]),
    ({"pool": "lab"}, ["b"]),
    ({"host": "a"}, ["a"]),
    ({"allow_reserved": False}, ["a", "b"]),
]


def flags_for(keywords):
    flags = {"classes": "class", "hold_load": "load"}
    return [
        f"--{flags.get(name, name).replace('_', '-')}={value}" for name, value in keywords.items()
    ]


@pytest.fixture
def client(cluster, monkeypatch):
    monkeypatch.setenv("SLCHOOSED_HOST", cluster.dhost)
    cluster.start_chooser(SETTINGS)
    for name, fields in HOSTS.items():
        greeting = hello(name, dynamic={"mem_free": fields["mem_total"]}, **fields)
        greeting["topology"] = [[[cpu] for cpu in range(fields["cpus"])]]
        greeting["stored"] = {"reserved": "taken"} if name == "r" else {}
        assert cluster.wire().ask(greeting)["op"] == "welcome"
    return cluster.client()


def test_each_request_keyword_acts_in_each_kind_of_pick(client):
    of_a_part = listed("library")["ResourceReq()"]

    def schedule(**request):
        part = {name: request.pop(name) for name in of_a_part & request.keys()}
        client.schedule([schedload.ResourceReq(**part)], **request)

    def command(name):
        def pick(**request):
            done = call("rschedule", name, *flags_for(request))
            assert done.status in (0, 1), done

        return pick

    picks = [schedload.best, schedload.best_or_none, client.best, client.best_or_none, client.hold]
    picks += [schedule, *map(command, ("best", "best_or_none", "hold"))]
    for request, expected in REQUESTS:
        for pick in picks:
            try:
                pick(**request, hold_key="k", hold_time="1h")
            except schedload.NoHostError:
                assert expected is None, (request, pick)
            held = [{key: row[key] for key in expected or ()} for row in client.holds()]
            assert held == ([expected] if expected else []), (request, pick)
            client.hold_release("k")


def test_each_selection_keyword_acts_in_each_listing(client):
    for name in HOSTS:
        client.hold(host=name, allow_reserved=True)
    for selection, names in SELECTIONS:
        selection = {"allow_reserved": True} | selection
        flags = flags_for(selection)
        for listing, hosts_in in {
            "hostnames": list,
            "idle_host_names": lambda rows: sorted(set(rows)),
            "holds": lambda rows: sorted(row["hostnames"][0] for row in rows),
        }.items():
            printed = json.loads(call("rschedule", "--json", listing, *flags).stdout)
            assert hosts_in(printed) == hosts_in(getattr(client, listing)(**selection)) == names
        assert [host.hostname for host in client.hosts(**selection)] == names
        cpus = sum(HOSTS[name]["cpus"] for name in names)
        assert client.cpus(**selection) == cpus
        assert client.jobs(**selection) == cpus - len(names)
        assert call("rschedule", "jobs", *flags).stdout == f"{cpus - len(names)}\n"


def test_the_library_marks_a_real_process(farm):
    here, client = socket.gethostname(), farm.client()
    farm.start_reporter(here, fake=False)
    client.fixed_load(load=3)
    client.cmnd_comment(comment="testing")

    def marks():
        rows = client.get_host(here).top_processes
        return [(row["pid"], row.get("fixed_load"), row.get("comment")) for row in rows]

    eventually(lambda: (os.getpid(), 3, "testing") in marks())


def test_a_jobs_output_is_decoded_as_errors_says(farm):
    farm.add_host(socket.gethostname())
    options = {"capture_output": True, "encoding": "utf-8", "errors": "replace"}
    assert farm.client().hold().run(["printf", r"a\377"], **options).stdout == "a\ufffd"


def test_max_replicas_limits_the_runs_that_disagree(farm, monkeypatch):
    monkeypatch.chdir(farm.folder)
    for name in "abcd":
        farm.add_host(name, osname="linux", archname="one")
    (ssh := farm.folder / "ssh").write_text('#!/bin/sh\nexec /bin/sh -c "$2"')
    ssh.chmod(0o755)
    words = ["--ssh", ssh, "--quorum", 2, "--max-replicas", 3]
    job = ["sh", "-c", "echo $SCHEDLOAD_HOST | tee -a ran"]
    farm.run("run", *words, "--", *job, status=125, input="", env={"TMPDIR": str(farm.folder)})
    assert len((farm.folder / "ran").read_text().split()) == 3
