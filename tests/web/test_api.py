"""/api/v1/, against real daemons."""

import csv
import io
import json
import shlex
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openapi_spec_validator
import pytest

from schedload._cli.main import rschedule
from schedload._views.table import LISTINGS
from schedload._web.api import ENDPOINTS
from tests.daemons import eventually
from tests.jobs.lab import SEAT, gated, started
from tests.web.site import Site

# These change from one moment to the next.
MOVING = {"age", "waited", "expires_in", "elapsed", "silence", "recent", "clients", "room"}
MOVING |= {"used_cpus", "used_mem"}


@pytest.fixture
def site(farm):
    return Site(farm)


def steady(value):
    if isinstance(value, dict):
        return {key: None if key in MOVING else steady(its) for key, its in value.items()}
    return list(map(steady, value)) if isinstance(value, list) else value


def check_described(description, method, path, response):
    answers = description["paths"][f"/api/v1/{path}"][method.lower()]["responses"]
    answer = answers[str(response.status_code)]
    if "$ref" in answer:
        answer = description["components"]["responses"][answer["$ref"].rpartition("/")[2]]
    schema = answer["content"]["application/json"]["schema"]
    jsonschema.validate(response.json(), schema | {"components": description["components"]})


def test_each_listing_is_what_its_command_prints_and_what_openapi_says(idle_shop, capsys, tmp_path):
    shop = idle_shop.start(credentials=False)
    site = Site(shop.cluster)
    shop.run("run", "--app", "make", "--", "true")
    shop.submit("ci", *SEAT, "--", *gated("first"))
    started("first")
    shop.run("reserve", "--host", "gpu1", "--from", "+1d", "--comment", "=1+1 é")
    description = site.json("openapi.json")
    openapi_spec_validator.validate(description)
    paths = {one.path for one in ENDPOINTS if one.method == "GET"}
    assert paths == {*LISTINGS, "show/{id}"} - {"show"}
    for job in shop.client.ps() + shop.client.history():
        response = site.ask("GET", f"show/{job['id']}", status=200)
        check_described(description, "GET", "show/{id}", response)
        assert response.json()["summary"] == shop.json("show", job["id"])["summary"]

    def printed(name, query, form):
        words = [f"--{flag}={value}" for flag, value in query.items()]
        assert rschedule([name, form, "--dhost", shop.cluster.dhost, *words]) == 0
        return capsys.readouterr().out

    # The load of this machine moves, so its figures are left out by a selection.
    moving = ("hosts", "idle_host_names", "jobs", "capacity", "top", "loads")
    cases = [(name, {"class": "gpu"} if name in moving else {}) for name in LISTINGS]
    cases += [
        ("hosts", {"fields": "cpus,gpus", "sort": "-cpus", "all": "true"}),
        ("capacity", {"gpu_mem": "20G"}),
        ("capacity", {"gpus": "1", "verbose": "true"}),
        ("jobs", {"host": "gpu1", "max": "3"}),
        ("ps", {"user": "nobody"}),
        ("history", {"search": "tru", "limit": "5"}),
        ("history", {"events": "true", "since": "1h"}),
    ]
    for name, query in (case for case in cases if case[0] != "show"):
        response = site.ask("GET", name, params=query, status=200)
        check_described(description, "GET", name, response)
        eventually(
            lambda name=name, query=query: (
                steady(site.json(name, params=query))
                == steady(json.loads(printed(name, query, "--json")))
            )
        )
        as_csv = site.ask("GET", name, params=query | {"csv": ""}, status=200)
        heading = as_csv.content.decode("utf-8-sig").partition("\n")[0]
        assert heading == printed(name, query, "--csv").partition("\n")[0]

    spans = site.ask("GET", "usage?since=1h&by=user", status=200)
    check_described(description, "GET", "usage", spans)
    assert "ci" in {row["name"] for row in spans.json()}
    text = site.ask("GET", "reservations?csv=1").content.decode("utf-8-sig")
    assert [row["comment"] for row in csv.DictReader(io.StringIO(text))] == ["'=1+1 é"]
    check_the_command_to_copy_does_what_was_typed(shop, site, tmp_path)


def test_picks_holds_and_reservations(farm, site):
    farm.add_host(socket.gethostname(), 4)
    farm.start_reporter("big", "cpus=64", "gpus=1", "reservable=1")
    description, client = site.json("openapi.json"), farm.client()

    def ask(method, pattern, body=None, *, status, name="", **options):
        path = pattern.format(key=name, id=name)
        response = site.ask(method, path, body, status=status, user="ci", **options)
        check_described(description, method, pattern, response)
        return response.json()

    # The machine that rweb runs on is not favoured.
    picked = ask("POST", "best", {"hold_time": 0}, status=200)
    assert (
        picked["hostname"] == "big" and picked.keys() == farm.json("best", "--hold-time=0").keys()
    )
    request = {"match": "cpus > 512"}
    assert ask("POST", "explain", request, status=200) == client.explain(**request)
    assert "nearest miss" in ask("POST", "best", request, status=422)["explanation"]

    request = {"gpus": 1, "hold_key": "a/b c", "hold_time": "1m"}
    assert ask("POST", "holds", request, status=201)["gpus"] == [[0]]
    assert ask("POST", "holds", request | {"hold_key": "b"}, status=409)["code"] == "no_host"
    ask("PATCH", "holds/{key}", {"hold_time": "1h"}, name="a%2Fb%20c", status=200)
    (hold,) = client.holds()
    assert (hold["user"], hold["key"]) == ("ci", "a/b c") and hold["expires_in"] > 60

    # A caller who hangs up leaves the queue.
    body = json.dumps(request | {"hold_key": "w", "wait": "1h"})
    with socket.create_connection(("127.0.0.1", site.port)) as caller:
        head = f"POST /api/v1/holds HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        caller.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: len(client.holds()) == 2)
    eventually(lambda: len(client.holds()) == 1)
    assert ask("POST", "holds", json.loads(body) | {"wait": 0.1}, status=409)["code"] == "no_host"
    assert ask("DELETE", "holds/{key}", name="a%2Fb%20c", status=200)["released"]
    assert not ask("DELETE", "holds/{key}", name="a%2Fb%20c", status=200)["released"]
    ask("PATCH", "holds/{key}", {}, name="gone", status=404)

    booking = {"host": "big", "from": "2035-01-02T03:00", "duration": "1h"}
    (made,) = ask("POST", "reservations", booking, status=201)
    assert (made["user"], made["from"], made["until"]) == ("ci", 2051319600, 2051323200)
    refused = site.ask("POST", "reservations", booking, user="qa", status=409).json()
    assert "2035-01-02 03:00 UTC" in refused["message"]
    # A script must learn of what a failed request did make.
    some = booking | {"host": ["big", socket.gethostname()], "from": "2035-02-01"}
    message = ask("POST", "reservations", some, status=409)["message"]
    partial = client.reservations()[-1]
    assert f"big ({partial['id']})" in message
    (drain,) = ask("POST", "drains", {"host": ["big"], "comment": "disk"}, status=201)
    assert client.get_host("big").get("drained")
    for row in (made, partial, drain):
        ask("DELETE", "reservations/{id}", name=row["id"], status=200)
    assert client.reservations() == []
    ask("DELETE", "reservations/{id}", name=made["id"], status=404)
    ask("POST", "jobs/{id}/cancel", name="nosuchjob", status=404)
    warned = site.ask("POST", "best", {"mem": 512}).headers["Schedload-Warnings"]
    assert "only 512 bytes" in json.loads(warned)[0]


def check_the_command_to_copy_does_what_was_typed(shop, site, folder):
    def command(typed):
        query = {"class": "sim", "match": "-cpus < 0", "command": typed}
        return shlex.split(site.json("/live/where", params=query)["data"]["command"])

    assert command("make -j8 'a b' CC=cc")[-5:] == ["--", "make", "-j8", "a b", "CC=cc"]
    for typed in ("A=1 env", "ls *.c", "ls ~", "echo $SCHEDLOAD_RANK", "a | b", "source x"):
        assert command(typed)[-4:] == ["--", "bash", "-c", typed]
    shop.run(*command("echo 'a  b' > made && echo $((1 + 1)) >> made")[1:])
    assert (folder / "made").read_text() == "a  b\n2\n"


def test_an_error_has_its_cause_and_its_times_as_values(farm, site):
    farm.start_reporter("a", "reservable=1")
    error = site.ask("GET", "hosts?host=nowhere", status=404).json()
    assert (error["cause"], error["fields"]["host"]) == ("unknown_host", "nowhere")
    start = int(time.time()) + 86400
    booking = {"host": "a", "from": start, "until": start + 60}
    site.ask("POST", "reservations", booking, user="ann", status=201)
    error = site.ask("POST", "reservations", booking, user="bob", status=409).json()
    assert [part for part in error["parts"] if not isinstance(part, str)][:2] == [start, start + 60]

    # The booking cuts this reservation short. A page gets the warning in parts.
    made = site.ask("POST", "reservations", {"host": "a"}, status=201)
    assert time.strftime("%F %H:%M", time.gmtime(start)) in made.headers["Schedload-Warnings"]
    page = {"Schedload-Page": "1"}
    made = site.ask("POST", "reservations", {"host": "a"}, headers=page, status=201)
    assert start in json.loads(made.headers["Schedload-Warnings"])[0]


def test_the_where_form_is_told_which_input_is_at_fault(farm, site):
    farm.add_host("a")
    # The other input's value is a word of the message too.
    for field, value in ("host", "nowhere"), ("pool", "none"), ("use", "vcs"), ("match", "cpus >"):
        error = site.ask("GET", "/live/where", params={"class": "host", field: value}, status=None)
        assert error.json()["field"] == field, error.json()


BAD = [
    ("GET", "hosts?clas=sim", b"", 400, "clas", "did you mean class"),
    ("GET", "hosts?match=cpus+>", b"", 400, "match", "cpus"),
    ("GET", "hosts?pool=a&pool=b", b"", 400, "pool", "twice"),
    ("GET", "hosts?similar", b"", 400, "similar", "unknown"),
    ("GET", "health?reset&host=a", b"", 400, "reset", "unknown"),
    ("GET", "hosts?host=nowhere", b"", 404, None, "unknown host nowhere"),
    ("GET", "top?sort=name", b"", 400, None, "mem or cpu"),
    ("GET", "jobs?min=3&max=1", b"", 400, None, "above"),
    ("GET", "history?since=12-20", b"", 400, "since", "could be"),
    ("GET", "nothing", b"", 404, None, "openapi.json"),
    ("GET", "best", b"", 405, None, "not allowed"),
    ("POST", "best?cpus=2", b"", 400, "cpus", "in the body"),
    ("POST", "best", b'{"cpus": "many"}', 400, "cpus", "must be a number"),
    ("POST", "best", b'{"cpu": 1}', 400, "cpu", "did you mean cpus"),
    ("POST", "best", b'{"session": "s"}', 400, "session", "unknown"),
    ("POST", "best", b'{"cpus": 1, "cpus": 2}', 400, None, "twice"),
    ("POST", "best", b'{"cpus": NaN}', 400, "cpus", "must be a number"),
    ("POST", "best", b'{"bind": 1%s}' % (b"0" * 30), 400, None, "JSON"),
    ("POST", "best", b'{"comment": "\\ud800"}', 400, None, "JSON"),
    ("POST", "best", b"[" * 60_000, 400, None, "JSON"),
    ("POST", "best", b"cpus=1", 400, None, "JSON"),
    ("POST", "best", b"\xff\xff\xff", 400, None, "JSON"),
    ("POST", "best", b"[]", 400, None, "object"),
    ("POST", "best", b" " * 70_000, 413, None, "64K"),
    ("POST", "best", [b" " * 10_000] * 7, 413, None, "64K"),
    ("POST", "reservations", b"{}", 400, "host", "name a host"),
    ("POST", "reservations", b'{"host": "a", "from": "3/4"}', 400, "from", "ambiguous"),
    ("POST", "reservations", b'{"host": "a", "until": 1e9}', 400, "until", "past"),
    ("POST", "drains", b'{"host": "a[1-"}', 400, "host", "a[1-"),
]


def test_bad_input_is_named_and_a_lost_chooser_is_503(farm, site):
    farm.add_host("a")
    for method, path, content, status, field, words in BAD:
        error = site.ask(method, path, content=content, status=status).json()
        assert error.get("field") == field and words in error["message"], (path, error)
        assert error["code"] in ("usage", "expression", "refused")
    assert site.ask("POST", "best", content=b'\xef\xbb\xbf{"cpus": null}\r\n', status=200)

    # Refused on its stated length, before any of it is sent.
    with socket.create_connection(("127.0.0.1", site.port), 30) as caller:
        caller.sendall(b"POST /api/v1/best HTTP/1.1\r\nHost: localhost\r\n")
        caller.sendall(b"Content-Length: 999999999\r\n\r\n")
        answer = caller.recv(4096)
        assert answer.startswith(b"HTTP/1.1 413") and b"connection: close" in answer.lower()
    assert "connection" not in site.ask("POST", "best", {"cpus": "many"}, status=400).headers

    farm.chooser.kill()
    error = site.ask("GET", "hosts", user=f"new{time.time()}", status=503).json()
    assert error["code"] == "unavailable"
    assert site.daemon.stop() == 0


def test_a_caller_who_waits_is_told_when_rweb_stops(farm, site):
    client = farm.client()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(site.ask, "POST", "holds", {"wait": "1h"}, status=503)
        eventually(client.holds)
        assert site.daemon.stop() == 0
        assert waiting.result().json()["message"] == "rweb is stopping"
    eventually(lambda: not client.holds())
