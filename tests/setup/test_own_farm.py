"""`slsetup ssh` as its user meets it: from a wheel, with no root and no package index.

Each machine has a network namespace of its own, and a stock sshd. n1 and n2 share a home, and allow
lingering. n3 refuses that and has cron. There ann's account is `anna`, with tcsh and a banner.
n2 and n3 cannot resolve the name n1.
"""

import json
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import yaml

from tests.daemons import BUSY_MACHINE_CPUS, eventually
from tests.setup.machines import PYTHON, Machine, why_not

pytestmark = pytest.mark.slow(
    needs=f"systemd-nspawn ip unshare sshd ssh pgrep dbus-daemon pkaction cron tcsh {PYTHON}"
)
NUMBERS = {"laptop": 9, "n1": 1, "n2": 2, "n3": 3}
HOSTS = ["n1", "n2", "n3"]
# The accounts on each machine, with their options for useradd.
USUAL = {"ann": "--uid 4001", "bob": "--uid 4002"}
ACCOUNTS = dict.fromkeys(NUMBERS, USUAL) | {
    "n3": {"anna": "--uid 4003 --shell /bin/tcsh --home-dir '/home/anna b'", "bob": "--uid 4002"}
}
SERVICES = {"laptop": "", "n1": "polkit ssh", "n2": "polkit ssh", "n3": "cron ssh"}
INSTALL = (
    f"{PYTHON} -m venv --without-pip v && echo /mnt/packages > $(echo v/lib/*/*)/lent.pth"
    " && v/bin/python -m pip install --no-index --no-deps --ignore-installed /mnt/shared/*.whl"
)


class Lab:
    def __init__(self, folder, spawn):
        self._folder, self._networks, self.machines = folder, {}, {}
        for name in NUMBERS:
            script = "ip link set lo up && echo up && exec sleep 3600"
            holder = spawn("unshare", "--net", "sh", "-c", script, stdout=subprocess.PIPE)
            assert holder.stdout.readline() == b"up\n"
            self._networks[name] = holder.pid
        self._ip("laptop", "link add eth0 type bridge")
        for name in HOSTS:
            peer = f"peer name eth0 netns {self._networks[name]}"
            self._ip(
                "laptop", f"link add {name} type veth {peer}", f"link set {name} master eth0 up"
            )
        for name, number in NUMBERS.items():
            self._ip(name, f"address add 192.0.2.{number}/24 dev eth0", "link set eth0 up")
        for name in ("host", "ann", "bob"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "shared" / name]
            subprocess.run(keygen, check=True)

    def _ip(self, name, *commands):
        argv = ["nsenter", "--net", "--target", str(self._networks[name]), "ip", "-batch", "-"]
        subprocess.run(argv, input="\n".join(commands), text=True, check=True)

    def boot(self, name):
        """Only the homes, the crontabs and who lingers are left of its earlier life."""
        lasting = [
            (self._folder / f"homes-{name.replace('n2', 'n1')}", "/home"),
            (self._folder / f"linger-{name}", "/var/lib/systemd/linger"),
            (self._folder / f"cron-{name}", "/var/spool/cron/crontabs"),
        ]
        for ours, _ in lasting:
            ours.mkdir(exist_ok=True)
        network = f"/proc/{self._networks[name]}/ns/net"
        machine = self.machines[name] = Machine(name, self._folder, network, lasting)
        machine.await_boot()
        # Only the laptop knows n3 by a name, which is an alias.
        names = "127.0.0.1 localhost\\n192.0.2.2 n2\\n" + "192.0.2.1 n1\\n" * (
            name in ("laptop", "n1")
        )
        accounts = (f"useradd -m -p '*' {how} {user}" for user, how in ACCOUNTS[name].items())
        steps = [
            f"printf '{names}' > /etc/hosts && rm -f /etc/ssh/ssh_host_*",
            "cp /mnt/shared/host /etc/ssh/ssh_host_ed25519_key",
            'echo "* $(cat /mnt/shared/host.pub)" > /etc/ssh/ssh_known_hosts',
            "chgrp crontab /var/spool/cron/crontabs && chmod 1730 /var/spool/cron/crontabs",
            "chmod 755 /home /mnt/shared && chmod 644 /mnt/shared/*.whl",
            *accounts,
            "chmod 700 /home/*",
            *["systemctl mask --runtime polkit"] * (name == "n3"),
            f"systemctl start dbus systemd-user-sessions systemd-logind {SERVICES[name]}",
        ]
        machine.run(" && ".join(steps))

    def reboot(self, name):
        self.machines.pop(name).close()
        self.boot(name)

    def give_key(self, name, account, key, *, is_private=False):
        folder = f'"$(getent passwd {account} | cut -d: -f6)"/.ssh'
        source, target = (key, "id_ed25519") if is_private else (f"{key}.pub", "authorized_keys")
        self.machines[name].run(
            f"install -d -o {account} {folder}"
            f" && install -m 600 -o {account} /mnt/shared/{source} {folder}/{target}"
        )

    def run(self, account, command, status=0, on="laptop"):
        """Return all that it printed."""
        ids = f"--reuid {account} --regid {account} --init-groups --reset-env"
        script = shlex.quote(f"cd && PATH=$HOME/v/bin:$PATH && {command}")
        done = self.machines[on].run(f"setpriv {ids} sh -c {script}", status)
        return done.stdout + done.stderr

    def json(self, account, words):
        return json.loads(self.run(account, f"rschedule --json {words}"))

    def hosts_up(self):
        return self.run("ann", "rschedule hostnames", None).split()

    def processes(self, pattern):
        return [self.machines[name].run(f"pgrep -f '{pattern}'", None).stdout for name in HOSTS]

    def close(self):
        for machine in self.machines.values():
            machine.close()


@pytest.fixture
def lab(tmp_path, wheel, spawn):
    if reason := why_not():
        pytest.skip(reason)
    (tmp_path / "shared").mkdir()
    shutil.copy(wheel, tmp_path / "shared")
    with closing(Lab(tmp_path, spawn)) as lab:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lab.boot, ["laptop", "n1", "n3"]))
        lab.boot("n2")
        for user, on_n3 in (("ann", "anna"), ("bob", "bob")):
            lab.give_key("laptop", user, user, is_private=True)
            lab.give_key("n1", user, user)
            lab.give_key("n3", on_n3, user)
            lab.run(user, INSTALL)
        lab.run("ann", r"printf 'Host third\nHostName 192.0.2.3\nUser anna\n' > .ssh/config")
        lab.run("anna", "echo echo Welcome > .cshrc && echo '@daily true' | crontab -", on="n3")
        yield lab


def detach(lab, account, host, command):
    words = f"--detach --host {host} --cwd /tmp -- sh -c {shlex.quote(command)}"
    return lab.json(account, f"run {words}")["id"]


def test_from_pip_install_to_a_farm_and_back(lab):
    said = lab.run("ann", "slsetup ssh 'n[1-2]' third --web")
    assert said.count("installing") == 2 and "package index" not in said
    assert "n1: started slchoosed, slreportd, rweb; systemd restarts" in said
    assert "third: started slreportd; a keeper restarts it after a crash, and cron" in said
    as_admin = said.partition("You administer it with:")[2].partition("...")[0]
    lab.run("ann", f"{as_admin} --host n1,n2,n3 set_stored cpus={BUSY_MACHINE_CPUS}")
    for host in HOSTS:
        assert lab.run("ann", f"rschedule run --host {host} --cwd /tmp -- hostname") == f"{host}\n"
    assert "distrusts" not in lab.run("ann", "rschedule doctor")
    assert lab.processes("bin/[s]lchoosed")[1:] == ["", ""]
    assert lab.run("anna", ".local/bin/rschedule run --host n3 -- hostname", on="n3") == "n3\n"

    lab.run("ann", "rschedule ssh-config any --host n3 >> .ssh/config")
    assert lab.run("ann", "ssh any id -un").endswith("anna\n")

    # Once n1 has a key, detached work goes by it.
    assert "`via` is not set" in said and "ssh-copy-id" in said
    lab.give_key("n1", "ann", "ann", is_private=True)
    lab.run("ann", r"printf 'Host 192.0.2.3\nUser anna\n' > .ssh/config", on="n1")
    said = lab.run("ann", "slsetup ssh n1")
    assert said.count("already running") == 1 and "detached jobs go via n1" in said
    assert lab.run("ann", ".local/bin/rschedule hostnames", on="n2") == "n1 n2 n3\n"

    # A sweep from a directory that no host has, while the laptop is off.
    lab.run("ann", "mkdir project && echo then > project/seed")
    line = "until [ -e /tmp/off ]; do sleep 0.1; done; cp seed out-$SCHEDLOAD_INDEX; hostname"
    words = f"--detach --sync --fetch 'out-*' --array 1-9 --cpus 4 -- sh -c {shlex.quote(line)}"
    sweep = lab.run("ann", f"cd project && rschedule run {words} 2>/dev/null").strip()
    lab.run("ann", "echo later > project/seed")
    lab.machines.pop("laptop").close()
    for host in HOSTS:
        lab.machines[host].run("touch /tmp/off")
    lab.run("ann", f".local/bin/rschedule wait {sweep}", on="n1")
    lab.boot("laptop")
    lab.run("ann", f"cd project && rschedule fetch {sweep}")
    assert lab.run("ann", "cat project/out-*") == "then\n" * 9
    assert set(lab.run("ann", "cat project/*.out/*.out").split()) == set(HOSTS)

    # A crash, and then a reboot of each kind of host. Only n1's spool can start the second job.
    crashed = lab.processes("bin/[s]lreportd")
    for name, pid in zip(HOSTS, crashed, strict=True):
        lab.machines[name].run(f"kill -9 {pid}")
    eventually(lambda: all(lab.processes("bin/[s]lreportd")) and lab.hosts_up() == HOSTS)
    first = detach(lab, "ann", "n2", "until [ -e go ]; do sleep 0.1; done")
    lab.run("ann", f"rschedule run --detach --after {first} --host n2 --cwd /tmp -- touch second")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lab.reboot, ["n1", "n3"]))
    eventually(lambda: lab.hosts_up() == HOSTS, 60)
    lab.machines["n2"].run("touch /tmp/go")
    eventually(lambda: not lab.machines["n2"].run("test -e /tmp/second", None).returncode, 60)

    # A colleague joins, with the printed command.
    command = said.partition("A colleague joins with:")[2].splitlines()[0]
    assert "Logged in as bob" in lab.run("bob", command)
    settings = yaml.safe_load(lab.run("bob", "cat .config/schedload/client.yaml"))
    assert settings.keys() == {"token", "dhost", "tls_ca", "web_url"}
    assert lab.run("bob", "rschedule run --host n3 --cwd /tmp -- id -un") == "bob\n"
    waiting = "echo begun; until [ -e upgraded ]; do sleep 0.1; done; echo ended"
    anns, bobs = detach(lab, "ann", "n1", waiting), detach(lab, "bob", "n3", "sleep 600")
    users = {row["id"]: row["user"] for row in lab.json("bob", "ps")}
    assert (users[anns], users[bobs]) == ("ann", "bob")
    lab.run("bob", f"rschedule cancel {anns}", 5)

    # An upgrade ends neither job, nor the spool, whose release stays until it has gone.
    before, spool = lab.processes("bin/[s]lreportd"), lab.processes("[_]jobs.spool")[0]
    lab.run("ann", """echo '__version__ += ".1"' >> $(echo v/lib/*/*/schedload/_version.py)""")
    said = lab.run("ann", "slsetup ssh n2")
    assert said.count(": started") == 3
    assert not set(before) & set(lab.processes("bin/[s]lreportd"))
    status = lab.json("ann", "status")
    assert all(row["version"].endswith(".1") for row in [status["chooser"], *status["hosts"]])
    assert spool and lab.processes("[_]jobs.spool")[0] == spool
    releases = "ls .local/share/schedload/releases | wc -l"
    assert (lab.run("ann", releases, on="n1"), lab.run("anna", releases, on="n3")) == ("2\n", "1\n")
    assert bobs in lab.run("ann", "slsetup ssh --remove", 1)
    lab.machines["n1"].run("touch /tmp/upgraded")
    lab.run("ann", f"rschedule wait {anns}")
    assert lab.run("ann", f"rschedule logs {anns}") == "begun\nended\n"
    lab.run("bob", f"rschedule cancel {bobs}; rschedule wait {bobs}", 143)
    eventually(lambda: lab.processes("[_]jobs.spool") == [""] * 3)

    lab.run("ann", "slsetup ssh --remove")
    assert lab.processes("[s]hare/schedload") == [""] * 3
    # systemd ends a user's manager 10 s after the last logout.
    of_ann = "pgrep -a -U 4001,4003"
    eventually(lambda: all(one.run(of_ann, None).returncode for one in lab.machines.values()))
    assert lab.run("anna", "crontab -l", on="n3") == "@daily true\n"
    assert lab.run("ann", "find .local/bin .config ! -type d", on="n1") == ""
    assert lab.machines["n1"].run("ls /var/lib/systemd/linger").stdout == ""
    assert lab.run("ann", "ls .config/schedload") == ""
