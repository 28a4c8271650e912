"""rweb with no credentials, and visitors who are real Unix accounts."""

from types import SimpleNamespace

import pytest

from schedload._web import visitors
from schedload._web.settings import Settings
from tests.accounts import OTHER, OWNER, needs_root
from tests.daemons import eventually
from tests.web.site import Site, visit


def hold(key, headers=None):
    return "POST", "/api/v1/holds", {"hold_key": key, "hold_time": "1h"}, headers or {}


def holders(site):
    return {row["key"]: row["user"] for row in site.json("holds")}


def drain(headers=None):
    return "POST", "/api/v1/drains", {"host": "a"}, headers or {}


@needs_root
def test_another_account_is_itself_whatever_it_states(farm):
    farm.add_host("a", reservable=1)
    site = Site(farm)
    farm.run("drain", "--host", "a", "--for", "1h")
    waiter = farm.spawn("run", "--", "true", account=OWNER, cwd="/")
    (job,) = eventually(lambda: site.json("ps"))
    (closed,) = site.json("reservations")
    site.ask("POST", "/live/sign-in", {"user": OWNER}, status=200)
    cookie = {"Cookie": "=".join(*site.http.cookies.items())}
    site.http.cookies.clear()

    for headers in (
        {},
        {"Schedload-User": OWNER},
        {"Schedload-User": "root", "Authorization": "Bearer any"},
        cookie | {"Schedload-Page": "1"},
    ):
        for status, answer in visit(
            site,
            OTHER,
            ("POST", f"/api/v1/jobs/{job['id']}/cancel", None, headers),
            ("DELETE", f"/api/v1/reservations/{closed['id']}", None, headers),
            drain(headers),
        ):
            assert answer.get("error", {"status": status})["status"] == 403, (headers, answer)
    naming, looking = visit(
        site,
        OTHER,
        ("POST", "/live/sign-in", {"user": OWNER}, {}),
        ("GET", "/live/farm", None, cookie),
    )
    assert naming[0] == 403
    assert (looking[1]["viewer"]["user"], looking[1]["viewer"]["admin"]) == (OTHER, False)
    assert [row["state"] for row in site.json("ps")] == ["waiting"] and waiter.poll() is None
    assert site.json("reservations") == [closed]

    assert visit(site, OWNER, ("POST", f"/api/v1/jobs/{job['id']}/cancel", None, {})) == [
        [200, {"cancelled": True}]
    ]
    site.ask("DELETE", f"reservations/{closed['id']}", status=200)
    visit(site, OTHER, hold("first"), hold("second"))
    visit(site, None, hold("root's"), hold("stated", {"Schedload-User": "ci"}))
    assert holders(site) == {"first": OTHER, "second": OTHER, "root's": "root", "stated": "ci"}


@needs_root
def test_nobody_acts_as_an_rweb_that_runs_as_an_ordinary_account(farm):
    farm.add_host("a")
    site = Site(farm, account=OWNER)
    for account in (OTHER, None):
        for headers in ({}, {"Schedload-User": OWNER}):
            (status, answer), listing = visit(
                site, account, hold("k", headers), ("GET", "/api/v1/hostnames", None, headers)
            )
            assert (status, answer["cause"]) == (403, "not_proved")
            assert "the chooser's account" in answer["message"] and listing == [200, ["a"]]
    assert [status for status, _ in visit(site, OWNER, hold("k"), drain())] == [201, 403]
    assert holders(site) == {"k": OWNER}


def test_a_visitor_through_a_proxy_may_only_look(farm):
    farm.add_host("a")
    direct, proxied = Site(farm), Site(farm, "--behind-proxy", "--server-name", "farm.example")
    forwarded = {"X-Forwarded-For": "127.0.0.1"}
    for site, headers in (proxied, {}), (direct, forwarded), (direct, {"Via": "1.1 proxy"}):
        # On one connection, and after a request that was proved.
        direct.ask("POST", "holds", {"hold_key": "k"}, status=201)
        for path, body in ("holds", {"hold_key": "k"}), ("drains", {"host": "a"}):
            site.ask("POST", path, body, user="root", headers=dict(headers), status=403)
        viewer = site.json("/live/farm", headers=dict(headers))["viewer"]
        assert (viewer["user"], viewer["admin"]) == (None, False) and "proxy" in viewer["advice"]


def test_only_a_visitor_on_loopback_has_an_account(monkeypatch):
    # A container's forwarder, run by root, connects from another of this machine's addresses.
    monkeypatch.setattr(visitors, "uid_of_peer", lambda peer, own: 0)
    for address, uid in ("127.0.0.1", 0), ("::1", 0), ("192.0.2.1", None):
        request = SimpleNamespace(
            headers={}, scope={"client": (address, 1), "server": (address, 2)}
        )
        assert visitors.visitor_uid(request, Settings(address, 2)) == uid


def test_an_insecure_chooser_believes_a_visitor_from_anywhere(cluster):
    cluster.start_chooser()
    cluster.chooser.argv += ["--insecure"]
    cluster.chooser.restart()
    cluster.add_host("a")
    site = Site(cluster, "--behind-proxy", "--server-name", "farm.example")
    site.ask("POST", "holds", {"hold_key": "stated"}, user="ci", status=201)
    site.ask("POST", "holds", {"hold_key": "unnamed"}, status=201)
    assert holders(site) == {"stated": "ci", "unnamed": "nobody"}
    site.ask("POST", "drains", {"host": "a"}, status=201)


@pytest.mark.parametrize(
    ("settings", "host", "url"),
    [
        ({}, "localhost:8000", "http://localhost:8000"),
        ({"tls_cert": "c"}, "[::1]:1753", "'https://[::1]:1753'"),
        ({"behind_proxy": True, "server_names": ("a", "b")}, "b:8443", "https://b:8443"),
        ({"behind_proxy": True, "server_names": ("a", "b")}, "127.0.0.1:1753", "https://a"),
    ],
)
def test_the_advice_has_the_address_that_the_visitor_uses(settings, host, url):
    request = SimpleNamespace(headers={"host": host})
    command = visitors.login_command(request, Settings("127.0.0.1", 1753, **settings))
    assert command == f"rschedule login --web {url}"
