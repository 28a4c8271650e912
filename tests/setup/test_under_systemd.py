"""`slsetup` as an administrator runs it: as root, from a wheel, under a real systemd."""

import json
import shutil
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.accounts import OTHER
from tests.daemons import eventually
from tests.setup.machines import PYTHON, Machine, why_not

pytestmark = pytest.mark.slow(needs=f"systemd-nspawn ip unshare {PYTHON}")
FARM = "/mnt/shared/farm"
STATE = (
    "find /etc/schedload /etc/systemd/system /etc/passwd -printf '%p %m %u %T@\\n' | sort;"
    " systemctl show --property MainPID slchoosed slreportd"
)
FETCH = f"""
import ssl, urllib.request
context = ssl.create_default_context(cafile="{FARM}/web.crt")
print(urllib.request.urlopen("https://chooser1:1753/", context=context).read())
"""
VIEWER = """
import json, urllib.request
print(json.dumps(json.load(urllib.request.urlopen("http://127.0.0.1:1753/live/farm"))["viewer"]))
"""
PORT_HOLDER = """
import os, socket, time
port = socket.create_server(("", 1752))
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", os.environ["NOTIFY_SOCKET"])
time.sleep(600)
"""


def install(machine, prefix="/opt/schedload", options=""):
    machine.run(
        f"{PYTHON} -m venv --without-pip {prefix}"
        f" && echo /mnt/packages > $(echo {prefix}/lib/*/site-packages)/lent.pth"
        f" && {prefix}/bin/python -m pip install --no-index --no-deps --ignore-installed"
        f" --no-compile {options} /mnt/shared/*.whl"
    )


def run_as(machine, account, command, status=0):
    """With LOGNAME saying root."""
    ids = f"--reuid {account} --regid $(id -g {account}) --clear-groups"
    return machine.run(f"LOGNAME=root USER=root setpriv {ids} {command}", status)


def override(machine, unit, line):
    folder = f"/etc/systemd/system/{unit}.service.d"
    machine.run(f"mkdir {folder} && printf '[Service]\\n{line}\\n' > {folder}/test.conf")
    machine.run("systemctl daemon-reload")


def holder(machine, account, key):
    """Whose the chooser says a hold is that this account makes."""
    run_as(machine, account, f"rschedule hold --hold-key {key}")
    holds = json.loads(run_as(machine, account, "rschedule --json holds").stdout)
    return next(hold["user"] for hold in holds if hold["key"] == key)


@pytest.fixture
def machines(tmp_path, wheel, spawn):
    if reason := why_not():
        pytest.skip(reason)
    (tmp_path / "shared").mkdir()
    shutil.copy(wheel, tmp_path / "shared")
    script = "ip link set lo up && echo up && exec sleep 3600"
    network = spawn("unshare", "--net", "sh", "-c", script, stdout=subprocess.PIPE)
    assert network.stdout.readline() == b"up\n"
    with ExitStack() as stack:
        started = [
            stack.enter_context(closing(Machine(name, tmp_path, f"/proc/{network.pid}/ns/net")))
            for name in ("chooser1", "node1", "laptop")
        ]
        for machine in started:
            machine.await_boot()
            machine.run("(echo 127.0.0.1 localhost; echo 127.0.0.9 chooser1) > /etc/hosts")
            install(machine)
        yield started


def test_init_and_one_slsetup_for_each_role_give_a_working_farm(machines):
    chooser, host, client = machines
    chooser.run(f"slcreds init {FARM} --dhost chooser1 && chmod -R a+rX {FARM}")

    # What is refused changes nothing.
    before = chooser.run(STATE).stdout
    as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups"
    assert "needs root" in chooser.run(f"{as_nobody} slsetup chooser {FARM}", 1).stderr
    assert "run this as root" in chooser.run(f"{as_nobody} slsetup client {FARM}", 1).stderr
    assert "start slchoosed" in chooser.run(f"{as_nobody} slsetup chooser {FARM} --dry-run").stdout
    install(chooser, "/home/private")
    chooser.run("chmod 700 /home/private")
    assert "hides /home" in chooser.run(f"/home/private/bin/slsetup chooser {FARM}", 1).stderr
    assert "could not run" in chooser.run(f"/home/private/bin/slsetup host {FARM}", 1).stderr
    assert chooser.run(STATE).stdout == before

    assert "no chooser answered" in client.run(f"slsetup client {FARM}", 1).stderr
    roles = [(chooser, "chooser"), (host, "host"), (client, "client")]
    for machine, role in roles:
        machine.run(f"umask 077 && slsetup {role} {FARM}")
    for machine, role in roles:
        shown = json.loads(machine.run(f"{as_nobody} rschedule --json status").stdout)
        assert [(row["hostname"], row["state"]) for row in shown["hosts"]] == [("node1", "up")]
        before = machine.run(STATE).stdout
        assert "Nothing has changed" in machine.run(f"slsetup {role} {FARM}").stdout
        assert machine.run(STATE).stdout == before
    assert "/etc/schedload/chooser.key 600 schedload" in chooser.run(STATE).stdout
    assert "/etc/schedload/reporter.yaml 600 schedload" in host.run(STATE).stdout
    assert host.run("systemctl is-enabled slreportd").stdout == "enabled\n"
    client.run("rschedule doctor")

    # rweb runs beside the chooser, as a user that cannot read the chooser's secrets.
    chooser.run(
        f"slcreds init /root/web --dhost chooser1 && cd {FARM}"
        " && cp /root/web/chooser.crt web.crt && cp /root/web/chooser.key web.key"
        " && echo '{http: 0.0.0.0:1753, tls_cert: web.crt, tls_key: web.key}' > web.yaml"
        f" && slsetup web {FARM}"
    )
    assert "<html" in client.run(f"{PYTHON} -c '{FETCH}'").stdout
    assert chooser.run("systemctl show --value --property User rweb").stdout == "schedload-web\n"
    state = chooser.run(STATE).stdout
    assert "/web.key 600 schedload-web " in state and "/chooser.key 600 schedload " in state
    # It restarts for a new client.yaml, even if another role has installed that.
    chooser.run(f"echo 'timeout: 9s' >> {FARM}/client.yaml && slsetup client {FARM}")
    assert "restart rweb" in chooser.run(f"slsetup web {FARM}").stdout

    # A masked unit is refused, and a second host of one name does not pass for the first.
    client.run("systemctl mask slreportd")
    assert "systemctl unmask" in client.run(f"slsetup host {FARM} --replace", 1).stderr
    client.run("systemctl unmask slreportd && hostname node1")
    assert "has not heard from this node1" in client.run(f"slsetup host {FARM}", 1).stderr
    client.run("systemctl stop slreportd")

    # A token that is added on the chooser outlasts the next run, and works elsewhere.
    # Once it is revoked, nothing brings it back. The checks need no token for root.
    chooser.run("slcreds add root --output /mnt/shared/mine.yaml")
    assert "keep /etc/schedload/tokens.json" in chooser.run(f"slsetup chooser {FARM}").stdout
    host.run("rschedule status", 5)
    host.run(f"slsetup host {FARM}")
    client.run("rschedule status --config /mnt/shared/mine.yaml")
    chooser.run(f"slcreds revoke root && slsetup chooser {FARM} --replace")
    eventually(
        lambda: client.run("rschedule status --config /mnt/shared/mine.yaml", None).returncode == 5
    )

    looking = f"{as_nobody} rschedule"

    # A change in the farm's directory, or a new installation, restarts the daemon.
    host.run(f"echo 'fields: {{class_sim: true}}' >> {FARM}/reporter.yaml")
    assert "restart slreportd" in host.run(f"slsetup host {FARM}").stdout
    eventually(lambda: client.run(f"{looking} hostnames --class sim", None).stdout == "node1\n")
    install(host, options="--compile")
    assert "restart slreportd" in host.run(f"slsetup host {FARM}").stdout

    # A port that is in use for a while only delays the chooser.
    chooser.run("systemctl stop slchoosed")
    chooser.run(f"systemd-run --unit other -p Type=notify {PYTHON} -c '{PORT_HOLDER}'")
    chooser.run("systemctl start --no-block slchoosed")
    eventually(lambda: "in use; trying again" in chooser.run("journalctl -u slchoosed").stdout)
    chooser.run("systemctl stop other")
    eventually(lambda: not client.run(f"{looking} status", None).returncode)

    # A daemon that does not start is explained by its log.
    chooser.run("systemctl stop slchoosed && echo 'colour: red' >> /etc/schedload/chooser.yaml")
    assert "unknown key colour" in chooser.run(f"slsetup chooser {FARM}", 1).stderr
    assert "chooser.yaml.1.bak" in chooser.run(f"slsetup chooser {FARM} --replace").stdout


def test_an_ordinary_account_is_proved_through_the_sandboxes(machines):
    chooser, host, client = machines
    chooser.run(f"slcreds init {FARM} --dhost chooser1 && slsetup chooser {FARM}")
    host.run(f"slsetup host {FARM}")
    assert holder(host, OTHER, "plain") == OTHER
    # The unit has a /proc of its own.
    host.run("mount -o remount,hidepid=invisible /proc")
    override(host, "slreportd", "ProtectProc=invisible")
    host.run(f"systemctl restart slreportd && slsetup host {FARM}")
    run_as(host, OTHER, "test -e /proc/1", 1)
    assert holder(host, OTHER, "hidden") == OTHER
    assert "keep this host's reporter" in host.run(f"slsetup client {FARM} --vouch").stdout

    client.run(f"slsetup client {FARM}")
    assert "rschedule login" in run_as(client, OTHER, "rschedule hold --hold-key k", 5).stderr
    # The check fails until the chooser has the token, and does not mind that root has its own.
    chooser.run(
        f"slcreds add root && rm {FARM}/voucher.yaml"
        f" && slcreds --config {FARM} add more --role voucher --output {FARM}/voucher.yaml"
    )
    assert "does not vouch" in client.run(f"slsetup client {FARM} --vouch", 1).stderr
    chooser.run(f"slsetup chooser {FARM}")
    client.run(f"systemctl restart slreportd && slsetup client {FARM} --vouch")
    assert holder(client, OTHER, "vouched") == OTHER
    assert run_as(client, OTHER, "rschedule hostnames").stdout == "node1\n"

    client.run(f"slsetup host {FARM}")
    assert run_as(client, OTHER, "rschedule hostnames").stdout == "laptop node1\n"
    assert holder(client, OTHER, "promoted") == OTHER

    # With no credentials, the chooser and rweb ask the kernel.
    for machine in (host, client):
        machine.run("systemctl stop slreportd")
    chooser.run(
        f"slsetup web {FARM} && slsetup host {FARM} && systemctl stop slchoosed slreportd rweb"
        " && rm -r /etc/schedload /var/lib/schedload"
    )
    override(chooser, "rweb", "User=schedload")
    chooser.run("systemctl start slchoosed slreportd rweb")
    eventually(lambda: chooser.run("rschedule hostnames").stdout == "chooser1\n")
    assert holder(chooser, OTHER, "kernel") == OTHER
    for account in (OTHER, "root"):
        viewer = json.loads(run_as(chooser, account, f"{PYTHON} -c '{VIEWER}'").stdout)
        assert (viewer["user"], viewer["admin"]) == (account, account == "root")
