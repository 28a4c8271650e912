import shutil
import stat
from pathlib import Path

import psutil
import pytest

import schedload
from schedload._chooser.auth.certificates import make_certificate
from tests.daemons import eventually, hello
from tests.identity.callers import ELSEWHERE
from tests.secure import Secure


def test_a_hello_needs_a_token_that_is_in_force_and_of_its_role(secure):
    revoked = secure.slcreds("add", "leaver", "--role", "admin")
    secure.slcreds("revoke", "leaver")
    tokens = secure.tokens | {"none": None, "revoked": revoked}
    tokens["personal"] = secure.slcreds("add", "builder")
    # What refuses each as a client, and as a reporter.
    causes = {
        "none": ("token_missing", "token_missing"),
        "revoked": ("token_unknown", "token_unknown"),
        "reporter": ("token_role", None),
        "voucher": ("token_role", "token_role"),
        "client": (None, "token_role"),
        "personal": (None, "token_role"),
        "admin": (None, None),
    }
    for name, token in tokens.items():
        first = hello(name) | {"token": token}
        answers = [secure.wire().ask(first | {"role": role}) for role in ("client", "reporter")]
        assert tuple(answer.get("cause") for answer in answers) == causes[name], name
        assert answers[0].get("admin", False) == (name == "admin")


def test_a_reporters_token_can_be_bound_to_a_host_and_may_only_report(secure):
    token = secure.slcreds("add", "sim7", "--role", "reporter", "--host", "sim7")
    assert secure.wire().ask(hello("sim8") | {"token": token})["cause"] == "token_host"
    wire = secure.wire()
    assert wire.ask(hello("SIM7") | {"token": token})["op"] == "welcome"
    assert "may only report" in wire.ask({"op": "pick"})["message"]


def test_a_personal_token_names_its_user_and_revoking_it_ends_its_connections(secure):
    cluster, token = secure.cluster, secure.slcreds("add", "builder")
    cluster.start_reporter("a", "reservable=1")
    personal = cluster.client(token=token)
    personal.reserve("a")
    assert personal.get_host("a").reserved_by == "builder"
    assert "builder@" in cluster.chooser.log and "(token builder) reserved a" in cluster.chooser.log
    assert (
        "personal token"
        in cluster.run(
            "release", "--host", "a", env=ELSEWHERE | {"LOGNAME": "builder"}, status=5
        ).stderr
    )
    secure.slcreds("revoke", "builder")
    secure.slcreds("revoke", "reporters")
    assert "builder" not in secure.slcreds("list")
    eventually(lambda: cluster.client().hostnames() == [])
    with pytest.raises(schedload.AuthError, match="revoked"):
        personal.ping()


def test_the_files_of_init_work_as_they_are_and_no_token_leaks(secure, spawn):
    cluster = secure.cluster
    cluster.client_settings = {}
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in secure.folder.iterdir()}
    private = {"chooser.key", "tokens.json", "reporter.yaml", "voucher.yaml", "admin.yaml"}
    assert modes == {name: 0o600 if name in private else 0o644 for name in modes}
    environment = {"SCHEDLOAD_CONFIG": str(secure.folder), "SLCHOOSED_HOST": ""}
    reporter = cluster.start_daemon(
        ["slreportd", "--fake", "--debug", "hostname=a"], env=cluster.environment(**environment)
    )
    eventually(lambda: cluster.run("hostnames", env=environment).stdout == "a\n")
    cluster.run("drain", "--host", "a", env=environment, status=5)
    cluster.run("drain", "--host", "a", "--config", secure.folder / "admin.yaml", env=environment)
    cluster.run("fixed_load", spawn("sleep", "600").pid, "--host", "a", env=environment)
    seen = cluster.run("--debug", "--json", "hosts", "holds", "status", env=environment)
    seen = seen.stdout + seen.stderr + secure.slcreds("list") + cluster.chooser.log + reporter.log
    seen += (secure.folder / "tokens.json").read_text()
    seen += str([process.info for process in psutil.process_iter(["cmdline"])])
    assert not any(token in seen for token in secure.tokens.values())
    assert "not empty" in cluster.run("init", secure.folder, program="slcreds", status=1).stderr


def test_a_wrong_certificate_or_no_tls_is_refused(secure, tmp_path):
    (tmp_path / "other.crt").write_bytes(make_certificate(["localhost"])[0])
    run = secure.cluster.run
    assert (
        "not trusted"
        in run("hosts", env={"SCHEDLOAD_TLS_CA": str(tmp_path / "other.crt")}, status=5).stderr
    )
    assert "needs TLS" in run("hosts", env={"SCHEDLOAD_TLS_CA": ""}, status=5).stderr
    assert secure.cluster.wire().ask(hello("a"))["cause"] == "tls_needed"
    with pytest.raises(schedload.UsageError, match="in the clear"):
        schedload.Client("chooser.invalid", token="secret")


def test_a_client_that_wants_tls_does_not_fall_back(farm, tmp_path):
    (tmp_path / "ca.crt").write_bytes(make_certificate([])[0])
    with pytest.raises(schedload.AuthError, match="does not speak TLS"):
        farm.client(tls_ca=tmp_path / "ca.crt").ping()


def test_a_sites_own_certificate_works(cluster, tmp_path):
    certificate, key = tmp_path / "site.crt", tmp_path / "site.key"
    for path, data in zip((certificate, key), make_certificate([]), strict=True):
        path.write_bytes(data)
    Secure(cluster, "--cert", certificate, "--key", key, "--ca", certificate)
    assert cluster.client(tls_ca=certificate).ping()


def test_a_tokens_file_of_version_1_opens_and_a_damaged_one_changes_nothing(cluster):
    tokens = cluster.folder / "tokens.json"
    shutil.copy(Path(__file__).parents[1] / "data" / "tokens-v1.json", tokens)
    cluster.start_chooser("tokens_file: tokens.json")
    assert cluster.client(token="sample-admin").ping()
    assert cluster.wire().ask(hello("b") | {"token": "sample-reporter"})["code"] == "auth"
    tokens.write_text("{")
    assert cluster.client(token="sample-shared").ping()
    assert "old tokens stay in force" in cluster.chooser.log
