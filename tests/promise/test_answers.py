"""The promised keys of every JSON answer, and the promised routes of the HTTP API."""

import json
import socket

import pytest

import schedload
from tests.daemons import eventually, hello
from tests.promise.listed import check
from tests.promise.programs import call
from tests.web.site import Site

HERE = socket.gethostname()
SETTINGS = {
    "counters": {"seat": 1},
    "pools": {"lab": {}},
    "accounts": {"nightly": {"limit": {"cpus": 500}}},
}
PROCESS = {
    "pid": 7, "user": "ann", "nice": 0, "mem": 2**30, "state": "run", "cpu_time": 9, "pctcpu": 99,
    "command": "sim", "comment": "note", "fixed_load": 1, "req_host": "desk",
}  # fmt: skip
# The keys of these are names that the site chooses, or are those of the history's rows.
MAPS = ("use", "held", "licences", "limit", "terms", "fields", "job")

# For each listing: the command's flags, the query of its route, and the library's keywords.
# None means that the listing is not offered in that way.
LISTINGS = {
    "hosts": ("--host a", "host=a", None),
    "hostnames": ("", "", {}),
    "idle_host_names": ("--host a", "host=a", {"host": "a"}),
    "jobs": ("", "", {}),
    "capacity": ("", "", None),
    "capacity --cpus": ("--cpus 1", "cpus=1", {"cpus": 1}),
    "capacity --verbose": ("--cpus 1 --verbose", "cpus=1&verbose", None),
    "classes": ("", "", None),
    "top": ("--host a", "host=a", {"host": "a"}),
    "loads": ("--host a", "host=a", {"host": "a"}),
    "holds": ("", "", {}),
    "reservations": ("", "", {}),
    "gpus": ("--host a", "host=a", {"host": "a"}),
    "counters": ("", "", {}),
    "ps": ("", "", {}),
    "history": ("", "", {}),
    "history --events": ("--events", "events", {"events": True}),
    "status": ("", "", {}),
    "shares": ("", "", {}),
    "health": ("", "", {}),
    "usage": ("", "", {}),
    "usage --since": ("--since 1h", "since=1h", {"since": "1h"}),
    "usage --by": ("--by app", "by=app", {"by": "app"}),
    "doctor": ("", None, None),
}


def keys_in(value, path=""):
    """The path of each key in a JSON value. The entries of an array share their paths."""
    if isinstance(value, list):
        return set().union(*(keys_in(entry, path) for entry in value))
    found = set()
    for key, inner in value.items() if isinstance(value, dict) else ():
        found.add(path + key)
        if key not in MAPS and not (key == "failures" and "totals" in value):
            found |= keys_in(inner, f"{path}{key}.")
    return found


def shape(value):
    """The kind of a JSON value, such as `array`, and its keys."""
    kinds = {list: "ARRAY", dict: "OBJECT", str: "TEXT", int: "NUMBER", float: "NUMBER"}
    return {kinds[type(value)], *keys_in(value)}


def printed(*words):
    done = call("rschedule", "--json", *words)
    assert done.stdout, (words, done)
    return json.loads(done.stdout)


@pytest.fixture
def site(cluster, monkeypatch):
    """rweb, in front of this machine, a host with a GPU and a process, and a host that is down."""
    monkeypatch.setenv("SLCHOOSED_HOST", cluster.dhost)
    monkeypatch.setenv("LOGNAME", "ci")
    monkeypatch.chdir(cluster.folder)
    cluster.start_chooser(SETTINGS)
    cluster.start_reporter(HERE, "reservable=1", fake=False, wait=False)
    greeting = hello("a", gpus=1, gpu_mem_total=2**33, pool="lab", class_sim=1, mem_total=2**33)
    on_gpu = {"gpu": 0, "pid": 7, "user": "ann", "command": "sim", "mem": 2**30}
    greeting |= {"dynamic": {"mem_free": 2**33}, "processes": [PROCESS], "gpu_processes": [on_gpu]}
    assert cluster.wire().ask(greeting)["op"] == "welcome"
    assert cluster.wire().ask(hello("refused", cpus=0))["op"] == "error"
    cluster.add_host("down").close()
    site = Site(cluster)
    cluster.await_hosts(HERE)
    return site


def answers_to_requests(cluster, site):
    """These also leave the farm with holds, jobs, a history and bookings, for the listings."""
    found = {}

    def send(route, path=None, body=None):
        method, template = route.split()
        response = site.ask(method, path or template, body, user="ci")
        found[f"{route} -> {response.status_code}"] = response.json()
        return response.json()

    for name in ("best", "best_or_none", "hold"):
        found[f"rschedule {name}"] = printed(name, "--host", HERE)
    for subject, request in {"": {}, " --match": {"match": "cpus > 5000"}}.items():
        flags = [f"--{name}={value}" for name, value in request.items()]
        found[f"rschedule explain{subject}"] = printed("explain", *flags)
        found[f"Client.explain{subject}"] = cluster.client().explain(**request)
    send("POST explain", body={})
    send("POST best", body={"host": HERE})
    send("POST best", body={"cpu": 1})
    send("POST best", body={"match": "cpus > 5000"})
    send("POST holds", body={"host": HERE, "hold_key": "k"})
    send("PATCH holds/{key}", "holds/k", {"hold_time": "1h"})
    send("DELETE holds/{key}", "holds/k")

    (cluster.folder / "jobs").write_text("true\n--name bad -- false\n")
    found["rschedule batch"] = cluster.json("batch", "jobs", "--host", HERE, "--app=sim", status=1)
    log = (cluster.folder / "jobs.out" / "joblog.jsonl").read_text()
    found["joblog.jsonl"] = [json.loads(line) for line in log.splitlines()]
    found["rschedule run --detach"] = job = cluster.json(
        "run", "--detach", "--host", HERE, "--", "sleep", "60"
    )
    send("POST jobs/{id}/cancel", f"jobs/{job['id']}/cancel", {})
    found["rschedule wait"] = printed("wait", job["id"])

    (booking,) = send("POST reservations", body={"host": HERE, "from": "+1h", "duration": "1h"})
    send("PATCH reservations/{id}", f"reservations/{booking['id']}", {"duration": "2h"})
    send("DELETE reservations/{id}", f"reservations/{booking['id']}")
    send("POST drains", body={"host": "down", "duration": "1h"})
    found["rschedule ssh_config"] = printed("ssh_config", "best")
    call("slcreds", "init", "farm")
    found["slcreds list"] = json.loads(call("slcreds", "list", "--json", "--config=farm").stdout)
    return found


def listings(client, site):
    found = {}
    for subject, (flags, query, keywords) in LISTINGS.items():
        name = subject.split()[0]
        found[f"rschedule {subject}"] = printed(name, *flags.split())
        if query is not None:
            found[f"GET {subject}"] = site.json(f"{name}?{query}")
        if keywords is not None:
            found[f"Client.{subject}"] = getattr(client, name)(**keywords)
    batch = client.history()[0]["batch"]
    found |= {"rschedule show": printed("show", batch), "GET show": site.json(f"show/{batch}")}
    found["Client.show"], host = client.show(batch), client.get_host("a")
    return found | {"Host.holds": host.holds, "Host.top_processes": host.top_processes}


def test_json_keys_and_http_routes(cluster, site, monkeypatch):
    check("routes", routes_in(site.json("openapi.json")))
    found = answers_to_requests(cluster, site)
    with schedload.Client() as client:
        client.hold(host="a", gpus=1, use="seat", mem="1G", account="nightly")
        running = client.submit(["sleep", "60"], host=HERE)
        client.submit(["true"], host=HERE, use="seat")
        eventually(lambda: running.running() and len(client.ps()) == 2)
        # Another user's reservation lists the holds that run into it.
        monkeypatch.setenv("LOGNAME", "bob")
        found["rschedule reserve"] = printed("reserve", "--host", HERE, "--until", "+1h")
        found["rschedule drain"] = printed("drain", "--host", "down", "--from", "+2h", "--for=1h")
        found |= listings(client, site)
        client.close()
    check("json", {subject: shape(value) for subject, value in found.items()})


def routes_in(description):
    """Each route, with its query parameters and the keys of its body."""
    found = {}
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            found[f"{method.upper()} {path.removeprefix('/api/v1/')}"] = {
                *(one["name"] for one in operation.get("parameters", ()) if "name" in one),
                *body.get("schema", {}).get("properties", ()),
            }
    return found
