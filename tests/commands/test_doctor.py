"""`rschedule doctor`, on real farms that are broken in one way each."""

import json
import os
import re

import pytest

from schedload import __version__
from schedload._chooser.auth.certificates import make_certificate
from schedload._cli.doctor.choosers import check_store
from schedload._cli.main import rschedule
from schedload._config import settings
from tests.daemons import eventually, free_port, hello
from tests.etcd import Operator, needs_etcd
from tests.identity.callers import ELSEWHERE
from tests.secure import FILES, Secure, site_certificate

NEVER_SLOW = ("--interval", "60")


class Patient:
    """A healthy farm with TLS, tokens, a pool and the host `a`."""

    def __init__(self, cluster):
        self.cluster, self.folder = cluster, cluster.folder
        self.secure = Secure(cluster, settings={"pools": {"sim": {}}})
        self.reporter = cluster.start_reporter("a", "pool=sim", *NEVER_SLOW)
        self.words, self.env = [], {}

    def file(self, name, text):
        (self.folder / name).write_text(text)
        return str(self.folder / name)

    def newcomer(self, *words, **settings):
        self.cluster.start_reporter("b", *words, settings=settings, wait=False)

    def clock_ahead(self):
        """An environment in which Python's clock is wrong."""
        self.file(
            "sitecustomize.py", "import time\nreal = time.time\ntime.time = lambda: real() + 7230"
        )
        return str(self.folder)


def doctor(cluster, *words, **options):
    """Its findings, once it is sure that the status, `ok` and the advice agree with them."""
    done = cluster.run("doctor", "--json", *words, status=None, **options)
    shown = json.loads(done.stdout)
    levels = {finding["level"] for finding in shown["findings"]}
    assert done.returncode == ("broken" in levels) == (not shown["ok"])
    assert all(bool(one["advice"]) == (one["level"] != "ok") for one in shown["findings"])
    assert "slt_" not in done.stdout.replace("slt_...", "") + done.stderr
    return shown["findings"]


def troubles(cluster, *words, **options):
    return [
        "{level} {check} {0}: {message} -> {advice}".format(" ".join(one["hosts"]), **one)
        for one in doctor(cluster, *words, **options)
        # This machine's own disk may really be full.
        if one["level"] != "ok" and "its disk" not in one["message"]
    ]


BREAKAGES = []
# Each breaks the farm, and returns a pattern for what must be found.
breakage = BREAKAGES.append


@breakage
def a_mistyped_key(it):
    it.words = ["--config", it.file("c.yaml", "dhots: a")]
    return "broken config .*c.yaml:1: unknown key dhots"


@breakage
def a_token_in_place_of_a_file(it):
    it.words = ["--config", it.secure.tokens["client"]]
    return r"broken config : cannot read slt_\.\.\.: No such file or directory -> correct the path"


@breakage
def a_missing_authority(it):
    it.env = {"SCHEDLOAD_TLS_CA": "/no/ca.crt"}
    return "broken config .*/no/ca.crt: No such file"


@breakage
def a_stopped_chooser(it):
    it.cluster.chooser.stop()
    return "broken chooser .*Connection refused -> .*systemctl status slchoosed"


@breakage
def a_frozen_chooser(it):
    it.cluster.chooser.freeze()
    it.words = ["--config", it.file("c.yaml", "timeout: 0.5")]
    return "broken chooser .*did not answer in time -> .*firewall"


@breakage
def another_farms_authority(it):
    it.env = {"SCHEDLOAD_TLS_CA": it.file("other.crt", make_certificate([])[0].decode())}
    return "broken certificate .*not trusted.* -> point tls_ca"


@breakage
def a_client_without_tls(it):
    it.env = {"SCHEDLOAD_TLS_CA": ""}
    return "broken certificate .*needs TLS.* -> .*slsetup client"


@breakage
def a_revoked_token(it):
    it.secure.slcreds("revoke", "users")
    return "broken token .*unknown or revoked.* -> .*slcreds add"


@breakage
def a_user_with_a_personal_token(it):
    it.secure.slcreds("add", "builder")
    it.env = ELSEWHERE | {"LOGNAME": "builder"}
    return "broken token .*builder has a personal token.* -> .*--output"


@breakage
def a_wrong_clock_here(it):
    it.env = {"PYTHONPATH": it.clock_ahead()}
    return "warning clock .*2h00m behind this machine's -> .*NTP"


@breakage
def a_wrong_clock_on_a_host(it):
    it.reporter.options["env"] = os.environ | {"PYTHONPATH": it.clock_ahead()}
    it.reporter.restart()
    return "warning clock a: clock is 2h00m ahead -> .*NTP"


@breakage
def an_older_reporter(it):
    greeting = hello("b") | {"software": "0.9", "token": it.secure.tokens["reporter"]}
    it.secure.wire().ask(greeting)
    return "warning version b: the reporter is 0.9"


@breakage
def a_frozen_reporter(it):
    it.cluster.start_reporter("b").freeze()
    return "broken hosts b: slow"


@breakage
def a_stopped_reporter(it):
    it.cluster.start_reporter("b").stop()
    return "warning hosts b: gone.* -> .*journalctl"


@breakage
def a_reporter_with_a_wrong_token(it):
    it.newcomer(token="slt_" + "x" * 43)
    return "broken hosts b: refused by .*unknown or revoked.* -> .*slsetup host"


@breakage
def a_reporter_with_another_farms_authority(it):
    it.newcomer(tls_ca=it.file("other.crt", make_certificate([])[0].decode()))
    return "warning certificate 127.0.0.1: .*distrusts the certificate"


@breakage
def two_hosts_of_one_name(it):
    it.secure.wire().ask(hello("a") | {"token": it.secure.tokens["reporter"]})
    return "broken hosts a: refused by .*another reporter is live.* -> give each host its own name"


@breakage
def an_unknown_pool(it):
    it.newcomer("pool=smi")
    return "broken pool b: unknown pool smi -> correct its pool"


@breakage
def a_failing_sensor(it):
    it.newcomer(sensors={"temp": {"command": ["sh", "-c", "exit 3"]}})
    return "broken sensor b: sensor temp fails: it ended with status 3 -> run the sensor"


@breakage
def a_sensor_with_a_bad_line(it):
    it.newcomer(sensors={"temp": {"command": ["echo", "private words"]}})
    return "warning sensor b: sensor temp prints lines that are ignored -> .*journalctl"


@breakage
def a_missing_file_system(it):
    it.cluster.start_reporter("b", fake=False, settings={"filesystems": ["/no/such/mount"]})
    return "broken sensor b: file system /no/such/mount fails: No such file"


@breakage
def a_damaged_history(it):
    it.cluster.chooser.stop()
    next(it.folder.glob("state-*")).joinpath("history.db").write_text("nonsense" * 999)
    it.cluster.chooser.start()
    return "broken store .*history.db"


@pytest.mark.parametrize("break_it", BREAKAGES)
def test_each_cause_is_named_and_nothing_else(cluster, break_it):
    it = Patient(cluster)
    assert troubles(cluster) == []
    pattern = break_it(it)

    def is_named():
        found = troubles(cluster, *it.words, env=it.env)
        return len(found) == 1 and re.match(pattern, found[0])

    eventually(is_named)


def test_a_healthy_farm_in_words(cluster):
    folder = Patient(cluster).secure.folder
    cluster.client_settings = {}
    lines = cluster.run("doctor", "--config", folder).stdout.splitlines()
    assert lines[0].split(maxsplit=2)[2] == f"read {folder}/client.yaml; SLCHOOSED_HOST is set"
    checks = ["config", "chooser", "certificate", "token", "identity", "store", "hosts"]
    assert [line.split()[1] for line in lines if line[:1].islower()] == checks
    assert lines[-1].startswith("Nothing broken, ")


@pytest.mark.parametrize(
    ("used", "limit", "level"), [(7, 10, "ok"), (9, 10, "warning"), (900, 1000, "ok")]
)
def test_a_disk_is_full_when_little_of_it_is_left(used, limit, level):
    chooser = {"store": "sqlite", "room": {"used": used * 2**30, "limit": limit * 2**30}}
    chooser |= {"problems": [], "problem_codes": []}
    assert [finding.level for finding in check_store("c", chooser)] == [level]


def test_a_finding_has_a_code_and_the_values_in_its_message(farm):
    farm.add_host("a").close()
    reporter = farm.add_host("d")
    reporter.send({"op": "report", "faults": ["x", "y"], "fault_codes": ["file_system", "new"]})

    def codes():
        found = {one["code"]: one for one in doctor(farm)}
        return found if {"host_gone", "fault_other"} <= found.keys() else None

    found = eventually(codes)
    assert found["chooser_answers"]["fields"] == {"chooser": farm.dhost, "release": __version__}
    assert found["host_gone"]["hosts"] == ["a"]
    faults = [found[code] for code in ("fault_file_system", "fault_other")]
    assert [(one["check"], one["fields"]) for one in faults] == [
        ("sensor", {"why": "x"}),
        ("hosts", {"why": "y"}),
    ]


def test_like_hosts_share_a_finding_and_their_text_stays_text(farm):
    assert "hears from no host" in troubles(farm)[0]
    farm.chooser.reload("pools: {sim: {}}")
    for number in range(10):
        farm.add_host(f"n{number}", pool="\x1b[2J")
    shown = farm.run("doctor", status=1).stdout
    assert "n6 n7 and 2 more: unknown pool \\x1b[2J\n" in shown and "1 broken" in shown
    assert len(doctor(farm)[-1]["hosts"]) == 10


def test_a_mended_host_and_a_drained_one_are_no_trouble(cluster):
    it = Patient(cluster)
    wrong = cluster.start_reporter("b", settings={"token": "wrong"}, wait=False)
    eventually(lambda: troubles(cluster))
    wrong.stop()
    right = cluster.start_reporter("b", *NEVER_SLOW)
    assert troubles(cluster) == []
    right.stop()
    eventually(lambda: troubles(cluster))
    cluster.client(token=it.secure.tokens["admin"]).drain("b")
    assert troubles(cluster) == []


@pytest.mark.parametrize(
    ("site", "pattern"),
    [
        ({"days": 9}, "warning certificate .*is trusted until.* -> renew it"),
        ({"days": -1}, "broken certificate .*has expired.* -> check this machine's clock"),
        ({"name": "127.0.0.2"}, "broken certificate .*mismatch.* -> name it in dhost"),
    ],
)
def test_a_sites_certificate(cluster, site, pattern):
    Secure(cluster, *site_certificate(cluster.folder, **site))
    assert re.match(pattern, troubles(cluster)[0])


def test_a_standby_that_is_down_or_unheard(cluster):
    cluster.add_standby_ports(1)
    secure = Secure(cluster)
    secure.wire().ask(hello("a") | cluster.reporter_settings)
    cluster.client_settings["token"] = secure.slcreds("add", "ci")
    standby = f"127.0.0.1:{cluster.ports[1]}"
    (found,) = troubles(cluster)
    assert found.startswith(f"broken chooser : {standby} does not answer")
    cluster.start_chooser(FILES)
    (found,) = troubles(cluster)
    assert found.startswith(f"warning hosts a: not reporting to {standby}")


def test_a_file_of_ones_own_that_hides_the_sites(farm, monkeypatch, capsys):
    for folder, text in (("site", f"dhost: {farm.dhost}"), ("schedload", "token: t")):
        (farm.folder / folder).mkdir()
        (farm.folder / folder / "client.yaml").write_text(text)
    monkeypatch.setattr(settings, "SYSTEM_CONFIG_DIR", str(farm.folder / "site"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(farm.folder))
    monkeypatch.setenv("SLCHOOSED_PORT", str(free_port()))
    monkeypatch.delenv("SCHEDLOAD_CONFIG")
    both = f"read {farm.folder}/schedload/client.yaml, which hides {farm.folder}/site/client.yaml"
    assert rschedule(["best"]) == 4 and both in capsys.readouterr().err
    assert rschedule(["doctor"]) == 1
    shown = capsys.readouterr().out
    assert both in shown and "your own client.yaml names no chooser" in shown


@needs_etcd
def test_etcd_as_it_fills_and_once_nobody_can_lead(cluster):
    etcd = Operator(cluster, "--quota-backend-bytes", "4000000")
    cluster.add_standby_ports(1)
    for _ in range(2):
        cluster.start_chooser({"etcd": [etcd.url]})
    cluster.start_reporter("a")
    eventually(lambda: troubles(cluster) == [])
    assert sum("stands by" in finding["message"] for finding in doctor(cluster)) == 1

    def is_found(pattern):
        return any(re.match(pattern, one) for one in troubles(cluster))

    while int(etcd.call("maintenance/status")["dbSize"]) < 3_300_000:
        assert etcd.waste(20_000)
        etcd.call("maintenance/hash")  # This commits, so that dbSize is not behind.
    eventually(lambda: is_found(r"warning store .*etcd is [89]\d% full.* -> compact"))
    etcd.fill()
    cluster.run("best", "--hold-key", "k", status=None)
    eventually(lambda: is_found("broken store .*says: .*database space exceeded"))
    for chooser in cluster.choosers:
        chooser.restart()
    eventually(lambda: is_found("broken store .*cannot lead: .*database space exceeded"))


@pytest.fixture
def logins(farm, sshd):
    farm.add_host("a", class_sim=1)
    farm.add_host("licence", class_sim=1, fake=1)
    return lambda *words, ssh=sshd.command: doctor(farm, "--ssh", ssh, *words)[-1]


def test_logins_are_tried_only_with_a_selection_and_only_on_real_hosts(farm, logins):
    assert logins()["check"] == "hosts"
    found = logins("--class", "sim")
    assert (found["level"], found["check"], found["hosts"]) == ("ok", "ssh", ["a"])
    assert "no real host" in logins("--host", "licence")["message"]
    assert "unknown host licnece; did you mean" in logins("--host", "licnece")["message"]
    farm.add_host("down-1")
    assert "its sshd runs" in logins("--host", "down-1")["advice"]


def test_what_keeps_a_job_from_starting(farm, sshd, logins, tmp_path, monkeypatch):
    def trouble(ssh):
        found = logins("--host", "a", ssh=ssh)
        assert found["level"] == "broken"
        return f"{found['check']}: {found['message']} -> {found['advice']}"

    def before_the_command(script):
        (tmp_path / "login").write_text(f'#!/bin/sh\n{sshd.command} "$1" "{script}; $2"\n')
        (tmp_path / "login").chmod(0o755)
        return tmp_path / "login"

    assert re.match("ssh: .*Host key.*known_hosts", trouble(f"{sshd.command} -oHostKeyAlias=x"))
    no_key = f"{sshd.command} -oPubkeyAuthentication=no"
    assert re.match("ssh: .*Permission denied.*authorized_keys", trouble(no_key))
    assert re.match("ssh: .*no-such-ssh.* -> install ssh", trouble("no-such-ssh"))
    assert re.match("python3: .*not found.*3.6", trouble(before_the_command("PATH=/none")))
    (work := tmp_path / "only here").mkdir()
    monkeypatch.chdir(work)
    gone = trouble(before_the_command(f"rmdir '{work}'"))
    assert gone.startswith(f"directory: cannot enter {work}: No such file")
