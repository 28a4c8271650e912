"""What a set-up does on the owner's own machine: its files, its `via`, and the last words."""

from __future__ import annotations

import os
import shlex
import shutil
import socket

from schedload._cli.main import rschedule
from schedload._client.blocking import block
from schedload._jobs.wrapper import setup_host
from schedload._jobs.wrapper.setup_services import OVERRIDING
from schedload._model.errors import Error, UnavailableError
from schedload._model.text import printable
from schedload._setup.over_ssh.client_file import ClientFile
from schedload._setup.over_ssh.farm import LOOPBACK, Farm, this_machine
from schedload._setup.over_ssh.hosts import Console, Host, Hosts
from schedload._system.ssh.options import BY_ITSELF
from schedload._system.ssh.own_farm import is_set_up_here

# Each failed login may count against its host, so only a few are tried as `via`.
_MOST_VIAS = 6


def admin_path() -> str:
    return os.path.join(this_machine().config, "admin.yaml")


def _tunnel(farm: Farm, port: int) -> str:
    return f"ssh -N -L {port}:{LOOPBACK}:{port} {shlex.quote(farm.chooser.destination)}"


def write_files(farm: Farm, console: Console, ssh: str | None) -> None:
    """Connect the farm, and write client.yaml and admin.yaml. `ssh` is the flag's value."""
    try:
        name = farm.connect()
    except UnavailableError as error:
        name = farm.record["names"][0]
        console.fail(
            f"this machine: {error}; have that port opened, or keep"
            f" `{_tunnel(farm, farm.record['port'])}` running, and run this again. Until then,"
            " use the farm from its hosts"
        )
    file = ClientFile(this_machine(), farm.certificate)
    if copy := file.join(farm.settings("owner", name)):
        console.say(f"the earlier client.yaml is kept as {copy}")
    if ssh:
        file.change(ssh=ssh)
    admin = ClientFile(this_machine(), farm.certificate, "admin.yaml")
    if copy := admin.join(farm.settings("admin", name)):
        console.say(f"the earlier admin.yaml is kept as {copy}")
    for variable in filter(os.environ.get, ("SCHEDLOAD_CONFIG", *OVERRIDING)):
        console.say(f"{variable} is set, and beats what {file.path} says")


def _first_failure(host: Host, ssh: list[str], routes: dict[str, str]) -> str:
    for name, route in routes.items():
        if name != host.name and (why := host.call(setup_host.try_login, ssh, BY_ITSELF, route)):
            return f"{host.destination} cannot log in to {route} by itself ({why})"
    return ""


def set_via(farm: Farm, fit: list[Host], hosts: Hosts) -> None:
    """To a host that logs in to the others. One that the user has set stays."""
    if not farm.api or is_set_up_here(socket.gethostname()):
        return
    file = ClientFile(this_machine(), farm.certificate)
    via = file.values.get("via")
    candidates = [host for host in fit if via in (None, host.destination)][:_MOST_VIAS]
    rows = block(farm.api.host_fields({}, ["address", "fake"]))
    routes = {
        row["hostname"]: row.get("address") or row["hostname"]
        for row in rows
        if not row.get("fake")
    }
    ssh, failures = [shutil.which(hosts.ssh[0]) or hosts.ssh[0], *hosts.ssh[1:]], []
    for host in candidates:
        try:
            failures.append(_first_failure(host, ssh, routes))
        except Error as error:
            failures.append(str(error))
        if not failures[-1]:
            file.change(via=host.destination)
            hosts.console.say(f"detached jobs go via {host.destination}, so this machine may sleep")
            return
    if candidates:
        unset = "So `via` is not set, and detached jobs start only while this machine is on"
        effect = "Detached jobs cannot start there" if via else unset
        hosts.console.say(
            f"{failures[0]}. {effect}.\nTo allow it, log in to {candidates[0].destination}, run"
            " `ssh-keygen -t ed25519 -N ''` if you have no key there, and `ssh-copy-id HOST` for"
            " each other host. Where your account has another name, give it a `User` in"
            " ~/.ssh/config there. Then run `slsetup ssh` again."
        )


def show(farm: Farm, done: list[Host]) -> None:
    lines = [""]
    if farm.api:
        print(flush=True)
        rschedule(["hosts", "--config", ClientFile(this_machine(), farm.certificate).path])
    for host in [one for one in done if farm.record["hosts"][one.name]["reports"]][:1]:
        route = farm.record["hosts"][host.name]["address"] or host.name
        command = shlex.join(["rschedule", "login", route, "--owner", host.facts["user"]])
        lines.append(f"A colleague joins with:  {command}")
    lines.append(f"You administer it with:  rschedule --config {shlex.quote(admin_path())} ...")
    if port := farm.record["web_port"]:
        lines.append(f"For the pages, run:      {_tunnel(farm, port)}")
        lines.append("and open the link of:    rschedule login --web")
    print(*map(printable, lines), sep="\n", flush=True)
