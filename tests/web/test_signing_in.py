"""Links, logins and the shared token, on a farm with credentials."""

from contextlib import closing

import pytest

from tests.accounts import OTHER, needs_root
from tests.daemons import Cluster, eventually
from tests.secure import Secure
from tests.web.site import Site, link_for, visit


def sign_in(site, token, status=200, **more):
    return site.ask("POST", "/live/sign-in", {"token": token, **more}, status=status)


def viewer(site):
    return site.json("/live/farm")["viewer"]


def test_the_shared_token_may_look_and_is_told_how_to_sign_in(secure):
    # This reporter would vouch for the account that runs rweb.
    secure.cluster.start_reporter("a")
    site, shared = Site(secure.cluster), secure.tokens["client"]
    command = f"`rschedule login --web {site.url}`"
    assert command in site.ask("GET", "hosts", status=401).json()["message"]
    assert site.json("hostnames", token=shared) == ["a"]
    site.ask("POST", "best", {}, token=shared, status=200)
    for user in (None, "root", "ci"):
        refusal = site.ask("POST", "holds", {"hold_key": "k"}, token=shared, user=user, status=403)
        assert refusal.json()["cause"] == "not_proved" and command in refusal.json()["message"]
    sign_in(site, shared)
    assert viewer(site)["user"] is None and command in viewer(site)["advice"]


def test_a_farm_that_trusts_stated_names_takes_the_shared_token_with_one(cluster):
    secure = Secure(cluster, settings={"trust_stated_names": True})
    cluster.start_reporter("a")
    site, shared = Site(cluster), secure.tokens["client"]
    for user in ("ci", None):
        site.ask("POST", "holds", {}, token=shared, user=user, status=201)
    assert [hold["user"] for hold in site.json("holds", token=shared)] == ["ci", "nobody"]
    assert sign_in(site, shared, 400).json()["field"] == "user"
    sign_in(site, shared, user="qa")
    assert viewer(site)["user"] == "qa"


@pytest.mark.parametrize("part", ["http", "#link=", "slt_"])
def test_a_link_signs_in_once_and_the_session_ends_with_what_it_came_from(secure, part):
    site = Site(secure.cluster, "--debug")
    link = link_for(site, secure.cluster, secure.slcreds("add", "ci"))
    secret = link.partition("#link=")[2]
    site.ask("GET", "hosts", token=secret, status=401)
    answer = sign_in(site, f" {link[link.index(part) :]}\n")
    assert viewer(site)["user"] == "ci" and "slt_" not in answer.text + str(answer.headers)
    assert "rschedule login --web" in sign_in(site, link, 401).json()["message"]
    assert viewer(site)["user"] == "ci"
    secure.slcreds("revoke", "ci")
    eventually(lambda: site.ask("GET", "hosts").status_code == 401)
    assert "slt_" not in site.daemon.log + secure.cluster.chooser.log


def test_an_altered_or_foreign_link_is_refused_and_spends_nothing(secure, tmp_path):
    site, token = Site(secure.cluster), secure.slcreds("add", "ci")
    link = link_for(site, secure.cluster, token)
    (tmp_path / "other").mkdir()
    with closing(Cluster(tmp_path / "other")) as other:
        foreign = link_for(site, other, Secure(other).tokens["admin"])
    for bad in (link[:-1], link + "é", foreign, f"{site.url}/#link=", f"{site.url}/#link={token}"):
        refusal = sign_in(site, bad, 401).json()
        assert f"rschedule login --web {site.url}" in refusal["message"]
        assert refusal["field"] == "token" and "slt_" not in refusal["message"]
    assert not site.http.cookies
    sign_in(site, link)


@pytest.mark.slow
def test_a_link_and_a_session_expire(cluster):
    secure = Secure(cluster, settings={"login_time": "5s"})
    site, token = Site(cluster), secure.tokens["admin"]
    late = link_for(site, cluster, token)
    sign_in(site, link_for(site, cluster, token))
    refusal = eventually(lambda: site.ask("GET", "hosts").json() or None)
    assert "has expired" in refusal["message"] and refusal["cause"] == "not_signed_in"
    assert "has expired" in sign_in(site, late, 401).text


@needs_root
def test_a_cookie_is_of_no_use_to_another_account_on_the_machine(secure):
    site = Site(secure.cluster)
    cookie = {"Cookie": sign_in(site, secure.tokens["admin"]).headers["Set-Cookie"].split(";")[0]}
    looking, signing_out = (
        ("GET", "/live/farm", None, cookie),
        ("POST", "/live/sign-out", None, cookie),
    )
    assert visit(site, OTHER, looking, signing_out)[0][0] == 401
    assert viewer(site)["admin"]
