"""`slsetup --root`, which needs neither root nor systemd."""

import os
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from schedload._chooser.auth.tokens import read_tokens, write_tokens
from schedload._client.blocking import block
from schedload._model.errors import UnavailableError, UsageError
from schedload._setup.check import _check_chooser, _fetch_front_page
from schedload._setup.roles import unit_file
from schedload._setup.slsetup import main
from schedload._web.settings import Settings, read_settings
from tests.daemons import BIN, eventually

CLIENT = {"ca.crt": 0o644, "client.yaml": 0o644, ".slsetup.json": 0o644}
CHOOSER = {"chooser.yaml": 0o644, "chooser.crt": 0o644, "chooser.key": 0o600, "tokens.json": 0o600}
ROLES = {
    "client": CLIENT,
    "host": CLIENT | {"reporter.yaml": 0o600},
    "chooser": CLIENT | CHOOSER,
    "web": CLIENT,
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "an image"


@pytest.fixture
def slsetup(cluster, farm_dir, root):
    def run(role, *words, farm=farm_dir, **options):
        return cluster.run(role, farm, "--root", root, *words, program="slsetup", **options)

    return run


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def snapshot(folder):
    return {path: (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in folder.rglob("*")}


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize("role", ROLES)
def test_a_role_gets_just_its_files_and_a_second_run_changes_nothing(slsetup, root, role):
    planned = slsetup(role, "--dry-run").stdout
    assert not root.exists()
    done = slsetup(role, umask=0o077).stdout
    assert done.splitlines()[:-1] == planned.splitlines()[:-1] and "slt_" not in done
    assert (
        modes(root / "etc/schedload") == ROLES[role] and modes(root / "etc")["schedload"] == 0o755
    )
    before = snapshot(root)
    assert slsetup(role).stdout == "Nothing has changed.\n"
    assert snapshot(root) == before


def test_the_files_give_a_working_farm_and_status_works_on_the_chooser(cluster, slsetup, root):
    etc = root / "etc/schedload"
    slsetup("chooser")
    argv = [BIN / "slchoosed", "--config", etc, "--listen", "127.0.0.1"]
    cluster.start_daemon(argv, port=cluster.ports[0])
    cluster.run("status", "--config", etc, env={"SLCHOOSED_HOST": ""})
    slsetup("host")
    cluster.start_daemon([BIN / "slreportd", "--config", etc, "--fake", "hostname=a"])
    eventually(lambda: cluster.run("hostnames", "--config", etc).stdout == "a\n")


@pytest.mark.slow(needs="systemd-sysusers")
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_systemd_gives_an_image_its_users_and_owners_and_finds_the_unit_enabled(
    slsetup, root, farm_dir
):
    for suffix in ("crt", "key"):
        shutil.copy(farm_dir / f"chooser.{suffix}", farm_dir / f"web.{suffix}")
    (farm_dir / "web.token").write_text("x")
    (farm_dir / "web.yaml").write_text(
        "{tls_cert: web.crt, tls_key: web.key, token_file: web.token}"
    )
    slsetup("chooser")
    slsetup("web")
    for argv in (["systemd-sysusers"], ["systemd-tmpfiles", "--create"]):
        subprocess.run([*argv, "--root", root], check=True, capture_output=True)
    users = [line.split(":") for line in (root / "etc/passwd").read_text().splitlines()]
    owned = {
        name: {path.name for path in root.rglob("*") if path.lstat().st_uid == int(uid)}
        for name, _, uid, *_ in users
    }
    assert owned == {
        "schedload": {"chooser.key", "tokens.json"},
        "schedload-web": {"web.yaml", "web.key", "web.token"},
    }
    subprocess.run(["systemctl", "--root", root, "--quiet", "is-enabled", "slchoosed"], check=True)
    unit = (root / "etc/systemd/system/slchoosed.service").read_text()
    assert f"\nExecStart={BIN.resolve()}/slchoosed\n" in unit


@pytest.mark.slow(needs="systemd-analyze")
def test_systemd_finds_a_program_at_an_awkward_path(tmp_path):
    program = tmp_path / "100% é %h" / "slreportd"
    program.parent.mkdir()
    program.symlink_to(BIN / "slreportd")
    (unit := tmp_path / "slreportd.service").write_bytes(unit_file(program).data)
    assert subprocess.run(["systemd-analyze", "verify", unit]).returncode == 0
    with pytest.raises(UsageError, match="plainer path"):
        unit_file(Path('/opt/"x"\n/slreportd'))


def test_an_edited_file_is_kept_until_it_is_replaced_with_a_copy(slsetup, root, farm_dir):
    installed = root / "etc/schedload/reporter.yaml"
    slsetup("host")
    append(installed, "fields: {rack: r1}\n")
    edited, before = installed.read_text(), snapshot(root)
    for change in ("", "interval: 5\n"):
        append(farm_dir / "reporter.yaml", change)
        said = slsetup("host").stdout
        assert f"keep {installed}, which was changed here" in said
        assert ("the new one is NOT installed" in said) == bool(change)
        assert snapshot(root) == before
    assert f"keeping a copy as {installed}.1.bak" in slsetup("host", "--replace").stdout
    assert Path(f"{installed}.1.bak").read_text() == edited
    # No longer edited, it follows the farm's, and the first copy stays.
    append(farm_dir / "reporter.yaml", "fake: true\n")
    slsetup("host")
    assert installed.read_text() == (farm_dir / "reporter.yaml").read_text()
    assert Path(f"{installed}.1.bak").read_text() == edited
    assert {mode for name, mode in modes(installed.parent).items() if "reporter" in name} == {0o600}


def test_a_file_that_was_installed_by_hand_is_kept(slsetup, root):
    (etc := root / "etc/schedload").mkdir(parents=True)
    (etc / "client.yaml").write_text("dhost: old")
    slsetup("client")
    assert (etc / "client.yaml").read_text() == "dhost: old"


def test_a_vouching_client_gets_only_its_own_token_and_can_become_a_host(slsetup, root, farm_dir):
    etc, hosts_file = root / "etc/schedload", (farm_dir / "reporter.yaml").read_text()
    slsetup("client", "--vouch")
    assert modes(etc) == ROLES["host"]
    assert (etc / "reporter.yaml").read_text() == (farm_dir / "voucher.yaml").read_text()
    assert (root / "etc/systemd/system/multi-user.target.wants/slreportd.service").is_symlink()
    assert slsetup("client", "--vouch").stdout == "Nothing has changed.\n"
    slsetup("host")
    assert (etc / "reporter.yaml").read_text() == hosts_file

    # A host is left alone, even one whose reporter has only flags.
    for _ in range(2):
        before = snapshot(root)
        assert "keep this host's reporter" in slsetup("client", "--vouch", "--replace").stdout
        assert snapshot(root) == before
        (etc / "reporter.yaml").unlink(missing_ok=True)


def test_vouching_never_installs_the_hosts_token(slsetup, root, farm_dir):
    hosts_file = (farm_dir / "reporter.yaml").read_text()
    (farm_dir / "token").write_text(yaml.safe_load(hosts_file)["token"] + "\n")
    by_file = "{dhost: a, vouch_only: true, token_file: token}"
    for text in hosts_file, hosts_file + "vouch_only: true", by_file:
        (farm_dir / "voucher.yaml").write_text(text)
        assert "not the hosts'" in slsetup("client", "--vouch", status=2).stderr
    assert "--vouch is for a client" in slsetup("host", "--vouch", status=2).stderr
    assert not root.exists()


def test_the_advice_for_a_farm_with_no_voucher_works(cluster, slsetup, root, farm_dir):
    (farm_dir / "voucher.yaml").unlink()
    tokens = read_tokens(str(farm_dir / "tokens.json"))
    write_tokens(str(farm_dir / "tokens.json"), [one for one in tokens if one.role != "voucher"])
    slsetup("chooser")
    advice = slsetup("client", "--vouch", status=2).stderr
    program, *words = shlex.split(advice.splitlines()[1])
    cluster.run(*words, program=program)
    assert "slsetup chooser" in advice and "add vouchers" in slsetup("chooser").stdout
    slsetup("client", "--vouch")
    etc = root / "etc/schedload"
    argv = [BIN / "slchoosed", "--config", etc, "--listen", "127.0.0.1"]
    cluster.start_daemon(argv, port=cluster.ports[0])
    cluster.start_daemon([BIN / "slreportd", "--config", etc])

    def is_vouched():
        with cluster.client(config=str(etc)) as client:
            return block(client._api.ask("ping"))["welcome"].get("vouched")

    eventually(is_vouched)
    assert cluster.client(config=str(etc)).hostnames() == []


def test_wrong_modes_are_mended_but_a_token_kept_to_a_group_stays_so(slsetup, root):
    slsetup("chooser")
    etc = root / "etc/schedload"
    for name, mode in {"chooser.key": 0o644, "ca.crt": 0o600, "client.yaml": 0o640}.items():
        (etc / name).chmod(mode)
    slsetup("chooser")
    assert modes(etc) == ROLES["chooser"] | {"client.yaml": 0o640}


def test_what_a_link_leads_to_keeps_its_rights(slsetup, root):
    slsetup("chooser")
    key = (root / "etc/schedload/chooser.key").rename(root / "site.key")
    key.chmod(0o640)
    (root / "etc/schedload/chooser.key").symlink_to(key)
    assert slsetup("chooser").stdout == "Nothing has changed.\n"
    assert modes(root)["site.key"] == 0o640


def test_the_files_that_a_configuration_names_come_along(slsetup, root, farm_dir):
    (farm_dir / "sensors").mkdir()
    for name in ("sensors/temp", "reporter.token", "etcd.password"):
        (farm_dir / name).write_text("x")
    sensors = {"temp": {"command": "sensors/temp"}, "other": {"command": ["/bin/date", "-u"]}}
    settings = {"dhost": "a", "token_file": "reporter.token", "sensors": sensors}
    (farm_dir / "reporter.yaml").write_text(yaml.safe_dump(settings))
    etcd = "etcd: {endpoints: 'http://localhost:1', user: u, password_file: etcd.password}\n"
    append(farm_dir / "chooser.yaml", etcd)
    slsetup("host")
    slsetup("chooser")
    found = modes(root / "etc/schedload")
    assert (found["reporter.token"], found["etcd.password"]) == (0o600, 0o600)
    assert modes(root / "etc/schedload/sensors") == {"temp": 0o755}


@pytest.mark.parametrize(
    ("role", "name", "text", "message"),
    [
        ("client", "client.yaml", None, "not a farm's directory: it has no client.yaml"),
        ("host", "reporter.yaml", None, "not a farm's directory: it has no reporter.yaml"),
        ("chooser", "chooser.yaml", None, "not a farm's directory: it has no chooser.yaml"),
        ("client", "client.yaml", "", "names no chooser"),
        ("client", "ca.crt", None, "ca.crt: No such file"),
        ("host", "reporter.yaml", "dhost: a\nfeilds: {}", "reporter.yaml:2: unknown key feilds"),
        ("host", "reporter.yaml", "dhost: a\ntoken_file: t", "/t: No such file"),
        ("chooser", "chooser.key", "nonsense", "cannot use tls_cert"),
        ("chooser", "tokens.json", "{", "tokens.json is damaged"),
        ("web", "web.yaml", "http: 0.0.0.0:1753", "would send tokens in the clear"),
        ("web", "web.yaml", "{tls_cert: ca.crt, tls_key: chooser.key}", "a file of rweb's own"),
    ],
)
def test_a_directory_that_is_not_a_farms_changes_nothing(
    slsetup, root, farm_dir, role, name, text, message
):
    (farm_dir / name).unlink(missing_ok=True)
    if text is not None:
        (farm_dir / name).write_text(text)
    assert message in slsetup(role, status=2).stderr
    assert not root.exists()


def test_the_web_role_needs_its_extra(farm_dir, root, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "hypercorn", None)
    assert main(["web", str(farm_dir), "--root", str(root)]) == 2
    assert "[web]" in capsys.readouterr().err and not root.exists()


def test_the_sample_web_yaml_has_the_defaults():
    assert read_settings(str(Path(__file__).parents[2] / "conf/web.yaml")) == read_settings(None)


def test_a_web_server_that_is_down_does_not_pass(cluster):
    with pytest.raises(UnavailableError, match=f":{cluster.ports[0]} does not answer"):
        _fetch_front_page(Settings("127.0.0.1", cluster.ports[0]))


def test_a_missing_directory_is_named(slsetup):
    assert "nowhere is not a farm's directory" in slsetup("host", farm="nowhere", status=2).stderr


def test_nothing_is_written_unless_all_can_be_and_nothing_outside_the_root(slsetup, root, tmp_path):
    (root / "etc").mkdir(parents=True)
    (root / "etc/systemd").symlink_to(tmp_path)
    assert "by a symbolic link" in slsetup("host", status=1).stderr
    (root / "etc/systemd").unlink()
    (root / "etc/systemd").touch()
    assert "systemd is not a directory" in slsetup("host", status=1).stderr
    assert not (root / "etc/schedload").exists()


def test_a_record_of_version_1_opens_and_a_newer_one_is_left_alone(slsetup, root):
    (etc := root / "etc/schedload").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "data/slsetup-v1.json", etc / ".slsetup.json")
    (etc / "client.yaml").write_text("dhost: chooser1\n")
    assert f"replace {etc}/client.yaml, keeping" in slsetup("client").stdout
    (etc / ".slsetup.json").write_text('{"version": 2}')
    assert "its format is 2" in slsetup("client", status=2).stderr


def test_a_chooser_that_is_down_does_not_pass_because_another_answers(cluster):
    cluster.add_standby_ports(1)
    cluster.start_chooser()
    with pytest.raises(UnavailableError, match=f":{cluster.ports[1]} does not answer"):
        _check_chooser(cluster.client()._api)
    cluster.start_chooser()
    _check_chooser(cluster.client()._api)
