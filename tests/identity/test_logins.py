"""`rschedule login`, and what `slcreds` does with logins."""

import getpass
import json
import shlex
import socket
import time

import pytest
import yaml

import schedload
from schedload._client.api import configured_api
from schedload._client.blocking import block
from schedload._config import settings
from schedload._model.tokens import new_secret
from tests.accounts import OWNER, needs_root
from tests.daemons import eventually, free_port, hello
from tests.etcd import Operator, needs_etcd
from tests.identity.callers import ELSEWHERE, greet
from tests.secure import Secure
from tests.sshd import with_each_ssh

ME = getpass.getuser()
# A machine with none of the farm's files or variables.
LAPTOP = ELSEWHERE | dict.fromkeys(("SLCHOOSED_HOST", "SCHEDLOAD_TOKEN", "SCHEDLOAD_TLS_CA"), "")


def log_in(cluster, **options):
    return yaml.safe_load(cluster.run("login", "--print", **options).stdout)["token"]


def link_of(cluster, token, *words):
    link = cluster.run("login", "--web", *words, env=ELSEWHERE | {"SCHEDLOAD_TOKEN": token}).stdout
    return link.strip().partition("#link=")[2]


def redeem(cluster, link):
    api = configured_api(cluster.dhost, None, None, link, cluster.client_settings["tls_ca"])
    try:
        return block(api.redeem_link())[0]
    finally:
        api.choosers.close()


@pytest.fixture
def ssh_to_farm(secure, ssh, tmp_path):
    """An ssh to a machine that has the farm's files, and whose shell prints a greeting."""
    script = tmp_path / "ssh-to-farm"
    remote = shlex.quote(f"echo Welcome; env SCHEDLOAD_CONFIG={secure.folder}")
    script.write_text(f'#!/bin/sh\nexec {ssh} "$1" {remote} "$2"\n')
    script.chmod(0o755)
    return script


@with_each_ssh
def test_login_saves_a_file_that_needs_nothing_else(secure, ssh_to_farm, tmp_path):
    cluster, saved = secure.cluster, tmp_path / "laptop" / "schedload" / "client.yaml"
    cluster.start_reporter("a", "reservable=1")
    with open(secure.folder / "client.yaml", "a") as site:
        site.write("ssh: touch planted\ntimeout: 1m\nweb_url: https://farm.example.com/\n")
    env = LAPTOP | {"SCHEDLOAD_CONFIG": "", "XDG_CONFIG_HOME": str(tmp_path / "laptop")}
    done = cluster.run("login", "a", "--ssh", ssh_to_farm, env=env)
    assert f"Logged in as {ME} until" in done.stdout and "slt_" not in done.stdout + done.stderr
    assert saved.stat().st_mode & 0o777 == 0o600
    first = yaml.safe_load(saved.read_text())
    assert (first["timeout"], "ssh" in first) == (60, False)
    assert str(tmp_path) not in saved.read_text()
    cluster.run("reserve", "--host", "a", env=env | {"LOGNAME": "ci"})
    assert cluster.client().get_host("a").reserved_by == ME
    link = cluster.run("login", "--web", env=env).stdout
    assert link.startswith("https://farm.example.com/#link=slt_")
    cluster.run("login", "--print", env=env, status=5)

    saved.write_text(saved.read_text() + f"ssh: {ssh_to_farm}\n")
    cluster.run("login", "a", env=env)
    second = yaml.safe_load(saved.read_text())
    assert second["token"] != first["token"] and second["ssh"] == str(ssh_to_farm)
    assert list(saved.parent.iterdir()) == [saved]

    saved.write_text(other := "dhost: another-farm\ntoken_file: missing\n")
    assert ".1.bak" in cluster.run("login", "a", "--ssh", ssh_to_farm, env=env).stderr
    assert saved.with_name("client.yaml.1.bak").read_text() == other
    assert first["token"] not in cluster.chooser.log


def test_login_replaces_no_shared_file_and_keeps_nothing_of_another_farm(
    secure, ssh_to_farm, tmp_path
):
    """This machine has a reporter too."""
    cluster, saved = secure.cluster, tmp_path / "schedload" / "client.yaml"
    cluster.start_reporter("a")
    site, before = secure.folder / "client.yaml", (secure.folder / "client.yaml").read_text()
    env = {"SCHEDLOAD_CONFIG": "", "XDG_CONFIG_HOME": str(tmp_path)}

    def login(**more):
        done = cluster.run("login", "a", "--ssh", ssh_to_farm, env=env | more)
        assert "Logged in" in done.stdout and site.read_text() == before
        assert "slt_login_" in saved.read_text() and "elsewhere" not in saved.read_text()
        saved.unlink()
        return done.stderr

    assert "is left alone" in login(SCHEDLOAD_CONFIG=str(secure.folder))
    saved.symlink_to(site)
    login()
    for text in "dhost: elsewhere\nweb_url: https://elsewhere\n", "dhost: [unclosed":
        saved.write_text(text)
        assert ".bak" in login()


def test_on_a_farms_machine_vouching_takes_over_from_a_login(secure, monkeypatch):
    cluster = secure.cluster
    monkeypatch.setattr(settings, "SYSTEM_CONFIG_DIR", str(secure.folder))
    client = cluster.client(token=new_secret("login"))
    with pytest.raises(schedload.AuthError, match="long expired"):
        client.ping()
    cluster.start_reporter("a")
    client.best(hold_key="k")
    assert [row["user"] for row in client.holds()] == [ME]
    (secure.folder / "client.yaml").write_text(f"dhost: other\ntoken: {secure.tokens['client']}")
    with pytest.raises(schedload.AuthError, match="long expired"):
        cluster.client(token=new_secret("login")).ping()


def test_the_limit_on_logins_counts_no_revoked_one(secure):
    cluster = secure.cluster
    cluster.start_reporter("a")
    wire, _ = greet(cluster, token=log_in(cluster))
    for number in range(200):
        answer = wire.ask({"op": "make_link", "sha256": f"{number:010}" + "0" * 54})
    assert answer["cause"] == "login_limit" and f"slcreds revoke {ME}" in answer["message"]
    secure.slcreds("add", "nobody")  # slcreds must not pass for that user when it asks.
    (secure.folder / "admin.yaml").unlink()
    assert "200 logins" in secure.slcreds("revoke", ME)
    log_in(cluster)


def test_a_pasted_token_is_trimmed_and_is_no_name(secure):
    token = secure.slcreds("add", "ci")
    secure.cluster.run("hold_release", "k", env={"SCHEDLOAD_TOKEN": f" {token}\r\n"})
    secure.slcreds("add", token, status=2)
    assert token not in (secure.folder / "tokens.json").read_text()


def test_a_login_that_fails_says_why_and_saves_nothing(secure, ssh_to_farm, tmp_path):
    def refused(*words, status):
        return secure.cluster.run("login", *words, env=LAPTOP, status=status).stderr

    assert "ssh -v down-a" in refused("down-a", "--ssh", ssh_to_farm, status=1)
    assert "must run a reporter" in refused("a", "--ssh", ssh_to_farm, status=5)
    assert "name your ssh" in refused("a", "--ssh", "no-such-ssh", status=2)
    assert "one of the farm's machines" in refused(status=2)
    assert "must be like https://" in refused("--web", "sim7", status=2)
    assert not (tmp_path / "client.yaml").exists()


def test_with_no_credentials_nobody_needs_to_log_in(farm):
    assert "nobody needs to log in" in farm.run("login", "--web", status=1).stderr


def test_expiry_ends_no_running_or_waiting_work(cluster, tmp_path):
    Secure(cluster, settings={"login_time": "5s", "counters": {"seat": 1}})
    cluster.start_reporter(socket.gethostname(), fake=False)
    env = ELSEWHERE | {"SCHEDLOAD_TOKEN": (token := log_in(cluster))}
    script = "until [ -e go ]; do sleep 0.1; done"
    run = ("run", "--use", "seat=1", "--", "sh", "-c", script)
    jobs = [cluster.spawn(*run, env=env, cwd=tmp_path) for _ in range(2)]
    client = cluster.client()
    eventually(lambda: sorted(row["state"] for row in client.ps()) == ["running", "waiting"])
    relay, _ = greet(cluster, token=token, relay=True)
    eventually(lambda: greet(cluster, token=token)[1].get("cause") == "login_expired")
    assert "rschedule login HOST" in cluster.run("hosts", env=env, status=5).stderr
    assert greet(cluster, token=token, resume=bytes(16))[1]["cause"] == "login_expired"
    assert relay.ask({"op": "ping"})["cause"] == "login_expired"

    cluster.chooser.restart()
    (tmp_path / "go").touch()
    assert [job.wait(60) for job in jobs] == [0, 0]
    eventually(lambda: [row["status"] for row in client.history()] == [0, 0])


@needs_root
def test_slcreds_lists_and_revokes_logins(secure):
    cluster = secure.cluster
    cluster.start_reporter("a")
    mine, first, second = log_in(cluster), *(log_in(cluster, account=OWNER) for _ in range(2))
    browser = redeem(cluster, link_of(cluster, first))

    def logins():
        return [row for row in json.loads(secure.slcreds("list", "--json")) if row["expires"]]

    def causes():
        return [greet(cluster, token=one)[1].get("cause") for one in (mine, first, browser, second)]

    assert [row["user"] for row in logins()] == [OWNER] * 3 + [ME]
    assert logins()[0]["expires"] == pytest.approx(time.time() + 30 * 86400, abs=600)
    assert logins()[0]["name"] in secure.slcreds("list")
    connected, _ = greet(cluster, token=browser)
    secure.slcreds("revoke", logins()[0]["name"])
    assert connected.receive() is None
    assert causes() == [None, "login_revoked", "login_revoked", None]
    assert "may log in again" in secure.slcreds("revoke", OWNER)
    assert causes() == [None, *["login_revoked"] * 3] and len(logins()) == 1
    log_in(cluster, account=OWNER)
    secure.slcreds("revoke", "users")
    assert causes()[0] == "login_revoked" and not logins()


def test_a_link_is_exchanged_once_for_its_makers_rights(secure):
    cluster = secure.cluster
    cluster.start_reporter("a")
    admin = secure.tokens["admin"]
    admins_login = log_in(cluster, env={"SCHEDLOAD_TOKEN": admin})
    for token, user, is_admin in (admin, "admin", True), (admins_login, "admin", False):
        link = link_of(cluster, token)
        assert greet(cluster, token=link)[0].ask({"op": "hosts"})["code"] == "auth"
        wire, welcome = greet(cluster, token=redeem(cluster, link))
        assert (welcome["user"], welcome["admin"]) == (user, is_admin)
        assert wire.ask({"op": "make_link", "sha256": "0" * 64})["code"] == "auth"
        for used_or_altered in link, link_of(cluster, token)[:-1]:
            with pytest.raises(schedload.AuthError, match="login --web"):
                redeem(cluster, used_or_altered)
    cluster.run("login", "--web", env=ELSEWHERE, status=5)


def test_a_link_expires(cluster):
    secure = Secure(cluster, settings={"login_time": "1s"})
    link = link_of(cluster, secure.tokens["admin"])
    eventually(lambda: greet(cluster, token=link)[1].get("cause") == "login_expired")
    with pytest.raises(schedload.AuthError, match=r"has expired.*login --web"):
        redeem(cluster, link)


def test_a_standby_knows_a_login(cluster):
    cluster.add_standby_ports(1)
    Secure(cluster)
    cluster.start_chooser(cluster.chooser.config.read_text())
    cluster.start_reporter("a")
    eventually(lambda: "a joined" in cluster.choosers[1].log)
    env = ELSEWHERE | {"SCHEDLOAD_TOKEN": log_in(cluster)}
    cluster.chooser.kill()
    cluster.run("hold", "--hold-key", "k", env=env)
    assert [row["user"] for row in cluster.client().holds()] == [ME]


def test_a_file_from_slcreds_add_is_complete_in_itself(secure, tmp_path):
    secure.slcreds("add", "ci", "--output", ready := tmp_path / "ci.yaml")
    (secure.folder / "ca.crt").rename(tmp_path / "gone")
    secure.cluster.run("hold_release", "k", "--config", ready, env=LAPTOP)
    ready.write_text(ready.read_text().replace("MII", "???"))
    said = secure.cluster.run("hosts", "--config", ready, env=LAPTOP, status=2).stderr
    assert "the certificate in tls_ca" in said


@needs_etcd
def test_replicated_choosers_share_logins_and_bound_names(cluster):
    cluster.add_standby_ports(1)
    secure = Secure(cluster, settings={"etcd": {"endpoints": [Operator(cluster).url], "lease": 2}})
    eventually(lambda: "is the leader" in cluster.chooser.log)
    cluster.start_reporter("gone").kill()
    cluster.start_reporter(socket.gethostname(), fake=False)
    env = ELSEWHERE | {"SCHEDLOAD_TOKEN": log_in(cluster)}
    cluster.run("run", "--", "echo", "argument", env=env)
    eventually(cluster.client(dhost=f"127.0.0.1:{cluster.ports[0]}").history)

    # The first chooser comes back as a follower, and only it has that job's history.
    cluster.start_chooser(cluster.chooser.config.read_text())
    cluster.chooser.stop()
    eventually(lambda: "is the leader" in cluster.choosers[1].log)
    cluster.chooser.start()
    claim = hello("gone") | {"token": secure.tokens["reporter"], "secret": "another"}
    assert secure.wire().ask(claim)["cause"] == "name_bound"
    follower = {"SLCHOOSED_HOST": f"127.0.0.1:{cluster.ports[0]},127.0.0.1:{free_port()}"}
    for proof in env, {}:
        assert "echo argument" in cluster.run("history", env=proof | follower).stdout
    assert "argument" not in cluster.run("history", env=ELSEWHERE | follower).stdout
    cluster.run("hold_release", "k", env=env)


@pytest.mark.parametrize("command", ["run", "batch", "library"])
def test_a_job_that_is_running_when_its_token_is_revoked_keeps_its_status(
    secure, tmp_path, command
):
    cluster, script = secure.cluster, "touch began; until [ -e go ]; do sleep 0.1; done"
    cluster.start_reporter(socket.gethostname(), fake=False)
    (tmp_path / "jobs").write_text(script)
    call = f"import schedload; schedload.Client().run({script!r}, shell=True, check=True)"
    words = {"run": ("run", "--", "sh", "-c", script), "batch": ("batch", "jobs")}
    how = {"env": {"SCHEDLOAD_TOKEN": secure.slcreds("add", "ci")}, "cwd": tmp_path}
    program = "rschedule" if command in words else "python3"
    job = cluster.spawn(*words.get(command, ("-c", call)), program=program, **how)
    eventually((tmp_path / "began").exists)
    assert "1 job: rschedule cancel " in secure.slcreds("revoke", "ci")
    time.sleep(1.5)  # So that its next beat is refused.
    (tmp_path / "go").touch()
    assert job.wait(60) == 0, job.stderr.read()
    eventually(lambda: not cluster.client().holds())
