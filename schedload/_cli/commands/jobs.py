"""The commands that cancel, promote, wait for, read or reach jobs."""

from __future__ import annotations

import sys

from schedload._cli.call import Call
from schedload._cli.options import parse_ports
from schedload._jobs import following
from schedload._model.errors import RUN_FAILED, UsageError
from schedload._model.text import counted
from schedload._system.program import complain


async def _ids(call: Call, command: str) -> list[str]:
    """Those that were typed, or that the options stand for. Running ones come first."""
    get = call.values.get
    user = get("user") if command == "cancel" else None
    if not (get("all") or user or "name" in call.values):
        if not call.argument:
            raise UsageError(
                f"{command} needs ID..., --all or --name: rschedule {command} k7d2m9xq4a"
            )
        return list(call.argument)
    if call.argument or (get("all") and "name" in call.values):
        raise UsageError(f"give {command} only one of ids, --all and --name")
    return await following.ids_of(call.api, user, get("name"))


async def promote(call: Call) -> None:
    await call.api.promote(call.argument)


async def cancel(call: Call) -> None:
    from schedload._jobs.cancel import cancel
    from schedload._jobs.job import ssh_command

    ssh = ssh_command(call.api, call.values.get("ssh"))
    names = await _ids(call, "cancel")
    # The last first, or it would get the room of another, or its cancel would be put down to that.
    await cancel(
        call.api, names if call.argument else reversed(names), ssh, **call.given("grace", "signal")
    )


def logs(call: Call) -> None:
    from schedload._jobs.job import ssh_command
    from schedload._jobs.logs import print_logs
    from schedload._jobs.streams import writer

    ssh, follow = ssh_command(call.api, call.values.get("ssh")), bool(call.values.get("follow"))
    print_logs(
        call.api, call.argument, ssh, writer(1), writer(2), follow=follow, **call.given("tail")
    )


def fetch(call: Call) -> None:
    from schedload._jobs.job import ssh_command
    from schedload._jobs.sync.by_id import fetch

    name, *patterns = call.argument
    paths = fetch(call.api, name, patterns, ssh_command(call.api, call.values.get("ssh")))
    if not call.print_json(paths):
        print(f"fetched {counted(len(paths), 'file')}")


def forward(call: Call) -> None:
    from schedload._jobs.beside import forward
    from schedload._jobs.job import ssh_command

    def say(address: str, port: int, host: str) -> None:
        if not call.print_json({"address": address, "port": port, "hostname": host}):
            print(f"{address} leads to port {port} on {host}")
        sys.stdout.flush()

    name, *words = call.argument
    if not words:
        raise UsageError(f"forward needs a port too: rschedule forward {name} 8888")
    ports = [parse_ports(word, "a port to forward") for word in words]
    forward(call.api, name, ports, ssh_command(call.api, call.values.get("ssh")), say)


async def wait(call: Call) -> int:
    """Return the status of the first job that failed, or 0."""
    names = await _ids(call, "wait")
    for name in call.argument or ():  # Check every id before waiting for any.
        await following.find(call.api, name)
    statuses: dict[str, int | None] = {}
    for name in names:
        try:
            state = await following.final_state(call.api, name)
            assert state
            statuses[name] = state["status"]
            if why := following.why_cut_short(name, state):
                complain("rschedule", why)
        except following.NoStatus as error:
            complain("rschedule", error)
            statuses[name] = None
    call.print_json([{"id": name, "status": status} for name, status in statuses.items()])
    return next((RUN_FAILED if one is None else one for one in statuses.values() if one != 0), 0)
