"""Who may do what through rweb, and from where."""

import pytest

from schedload._views.table import LISTINGS
from schedload._web import settings
from schedload._web.api import ENDPOINTS
from schedload._web.main import main
from tests.daemons import eventually, free_port
from tests.jobs.lab import gated, started
from tests.secure import site_certificate
from tests.web.site import Site

PAGE = {"Schedload-Page": "1"}


def test_each_change_is_refused_with_no_token_a_revoked_one_and_another_users(idle_shop, tmp_path):
    shop = idle_shop.start(credentials=True)
    secure, ci, qa = shop.secure, shop.tokens["ci"], shop.tokens["qa"]
    # The most that rweb could lend: an administrator's token, and a login as the job's user.
    site = Site(shop.cluster, "--public", env={"SCHEDLOAD_TOKEN": shop.tokens["admin"]})
    job = shop.submit("ci", "--", *gated("job"))
    started("job")
    waiting = shop.submit("ci", "--after", job, "--", "true")
    site.ask("POST", "holds", {"hold_key": "k", "hold_time": "1h"}, token=ci, status=201)
    later = {"host": "gpu1", "from": "+1d", "duration": "1h"}
    (booking,) = site.ask("POST", "reservations", later, token=ci, status=201).json()
    revoked = secure.slcreds("add", "leaver", "--role", "admin")
    site.ask("GET", "hosts", token=revoked, status=200)
    site.ask("POST", "/live/sign-in", {"token": revoked}, status=200)
    secure.slcreds("revoke", "leaver")
    eventually(lambda: site.ask("GET", "hosts", token=revoked).status_code == 401)
    revoked_cookie = {"Cookie": "=".join(*site.http.cookies.items())} | PAGE
    site.http.cookies.clear()

    # Each as ci would ask it. What makes something new is asked in ci's name.
    changes = {
        ("POST", "best"): ("best", {"hold_key": "k"}, "ci"),
        ("POST", "holds"): ("holds", {"hold_key": "k"}, "ci"),
        ("PATCH", "holds/{key:path}"): ("holds/k", {"hold_time": 600, "user": "ci"}, None),
        ("DELETE", "holds/{key:path}"): ("holds/k", None, None),
        ("POST", "reservations"): ("reservations", {"host": "gpu1", "duration": "1h"}, "ci"),
        ("POST", "drains"): ("drains", {"host": "gpu1"}, None),
        ("PATCH", "reservations/{id:path}"): (
            f"reservations/{booking['id']}",
            {"duration": 60},
            None,
        ),
        ("DELETE", "reservations/{id:path}"): (f"reservations/{booking['id']}", None, None),
        ("POST", "jobs/{id}/promote"): (f"jobs/{waiting}/promote", None, None),
        ("POST", "jobs/{id}/cancel"): (f"jobs/{job}/cancel", None, None),
    }
    assert {*changes} == {(one.method, one.path) for one in ENDPOINTS if one.changes}
    assert {one.path for one in ENDPOINTS if one.method != "GET" and not one.changes} == {"explain"}

    def state():
        holds = [
            (one["user"], one["key"], (one["expires_in"] or 0) > 700) for one in shop.client.holds()
        ]
        return holds, shop.client.reservations(), shop.states()

    before = state()
    for (method, _), (path, body, name) in changes.items():
        for token, user, status in [
            (None, None, 401),
            (None, "ci", 401),
            (revoked, None, 401),
            (secure.tokens["reporter"], None, 401),
            (secure.tokens["client"], "ci", 401),
            (secure.tokens["client"], None, 403),
            (qa, name, 403),
        ]:
            answer = site.ask(method, path, body, token=token, user=user, status=status)
            assert answer.json()["code"] == "auth"
        as_page = site.ask(method, path, body, headers=dict(revoked_cookie))
        assert as_page.json()["error"]["status"] == 401
    site.ask("DELETE", "holds/k?user=ci", token=qa, status=403)
    site.ask("DELETE", "holds/k?force", token=ci, status=403)
    assert state() == before
    assert site.json("hostnames") == shop.client.hostnames()

    for (method, _), (path, body, _) in changes.items():
        token = shop.tokens["admin"] if path == "drains" else ci
        assert site.ask(method, path, body, token=token).is_success, path

    # A stated name cannot end a running job, though a reporter vouches for rweb's account.
    site.ask(
        "DELETE", f"reservations/{site.json('reservations')[0]['id']}", token=shop.tokens["admin"]
    )
    vouched = shop.detach("--", *gated("vouched"))
    started("vouched")
    for user in (None, site.json("ps")[0]["user"]):
        path = f"jobs/{vouched}/cancel"
        site.ask("POST", path, token=secure.tokens["client"], user=user, status=403)
    assert shop.states() == ["running"]
    assert not [token for token in (ci, qa, revoked) if token in site.daemon.log]


def test_looking_needs_a_token_by_default_and_a_cookie_stands_for_one(secure):
    site, token = Site(secure.cluster), secure.slcreds("add", "ci")
    secure.cluster.start_reporter("a")
    views = ("farm", "host?name=a", "gpus", "jobs", "where", "reservations", "usage")
    paths = [f"/live/{view}" for view in views] + ["/live/listing", "/live/csv/usage"]
    paths += [name for name, listing in LISTINGS.items() if not listing.takes_id]

    def statuses():
        return {site.ask("GET", path).status_code for path in paths}

    # What another has just looked at is in the cache.
    assert {site.ask("GET", path, token=token).status_code for path in paths} == {200}
    assert statuses() == {401}
    assert site.ask("POST", "explain", {}, status=401).headers["WWW-Authenticate"] == "Bearer"
    assert site.ask("POST", "/live/sign-in", {"token": "x"}, status=401).json()["field"] == "token"

    cookie = site.ask("POST", "/live/sign-in", {"token": f' "{token}"\n'}).headers["Set-Cookie"]
    assert token not in cookie and "HttpOnly" in cookie and "SameSite=strict" in cookie
    assert statuses() == {200}
    site.ask("POST", "holds", {}, status=401)  # A form on another page could send this one.
    site.ask("POST", "holds", {}, headers=dict(PAGE), status=201)
    assert [hold["user"] for hold in site.json("holds")] == ["ci"]
    site.ask("POST", "/live/sign-out")
    site.ask("GET", "hosts", headers={"Cookie": cookie.partition(";")[0]}, status=401)


def test_other_origins_and_foreign_hosts_are_refused(farm):
    farm.add_host("a")
    site = Site(farm, "--server-name", "Farm.example")
    for status, headers in [
        (200, {"Origin": site.url, "Sec-Fetch-Site": "same-origin"}),
        (200, {"Host": "localhost:8000", "Origin": "http://localhost:8000"}),
        (200, {"Host": "farm.example"}),
        (421, {"Host": "other.example"}),
        (421, {"Host": "localhost.other.example", "Origin": "http://localhost.other.example"}),
        (421, {"Host": "other.example@localhost"}),
        (421, {"Host": "192.0.2.1"}),
        (421, {"Host": "["}),
        (403, {"Origin": "http://other.example"}),
        (403, {"Origin": f"http://127.0.0.1:{site.port + 1}"}),
        (403, {"Origin": "null"}),
        (403, {"Sec-Fetch-Site": "same-site"}),
        (403, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}),
    ]:
        for method, path in ("POST", "holds"), ("GET", "hosts"), ("GET", "/"):
            expected = 201 if (status, method) == (200, "POST") else status
            site.ask(method, path, headers=dict(headers), status=expected)
    assert len(site.json("holds")) == 3
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    page = site.ask("GET", "/jobs", headers=dict(link), status=200)
    assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    site.ask("GET", "hosts", headers=link, status=403)
    site.ask("GET", "/static/%2e%2e/main.py", status=404)


def test_tls_of_its_own_or_of_a_proxy(farm, tmp_path):
    _, ca, _, certificate, _, key = site_certificate(tmp_path)
    direct = Site(farm, "--tls-cert", certificate, "--tls-key", key, ca=ca)
    proxied = Site(farm, "--behind-proxy", "--server-name", "farm.example")
    for site, origin in (direct, direct.url), (proxied, "https://farm.example"):
        signed_in = site.ask("POST", "/live/sign-in", {"user": "ci"}, headers={"Origin": origin})
        assert "Secure" in signed_in.headers["Set-Cookie"]
        site.ask("POST", "explain", headers={"Origin": origin.replace("s:", ":")}, status=403)


@pytest.mark.parametrize(
    ("words", "file", "message"),
    [
        ("--http 0.0.0.0:PORT", "", "--behind-proxy"),
        ("--http 0.0.0.0:PORT --no-behind-proxy", "behind_proxy: true", "--tls-cert"),
        ("--http 0.0.0.0:PORT --behind-proxy", "", "--server-name"),
        ("--http http://localhost:PORT", "", "HOST:PORT"),
        ("--http localhost", "", "HOST:PORT"),
        ("--http PORT --tls-cert a", "", "go together"),
        ("--http PORT --tls-cert a --tls-key b", "", "cannot use tls_cert a"),
        ("--http PORT --server-name https://farm.example", "", "no scheme"),
        ("--http PORT", "pubic: true", "web.yaml:1: unknown key pubic"),
        ("--http PORT --public", "tls_ca: system", "needs a token"),
    ],
)
def test_bad_settings_are_refused(words, file, message, tmp_path, capsys):
    (tmp_path / "web.yaml").write_text(file)
    assert main(words.replace("PORT", str(free_port())).split()) == 2
    assert message in capsys.readouterr().err


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr(settings, "find_spec", lambda name: None)
    assert main([]) == 2
    assert "pip install '.[web]'" in capsys.readouterr().err
