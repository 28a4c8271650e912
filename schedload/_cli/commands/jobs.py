"""The commands that cancel, wait for or read a job by its id."""

from __future__ import annotations

from schedload._cli.call import Call
from schedload._jobs import following
from schedload._model.errors import RUN_FAILED
from schedload._system.program import complain


async def cancel(call: Call) -> None:
    from schedload._jobs.cancel import cancel
    from schedload._jobs.job import ssh_command

    ssh = ssh_command(call.api, call.values.get("ssh"))
    await cancel(call.api, call.argument, ssh, **call.given("grace", "signal"))


def logs(call: Call) -> None:
    from schedload._jobs.job import ssh_command
    from schedload._jobs.logs import print_logs
    from schedload._jobs.streams import writer

    ssh, follow = ssh_command(call.api, call.values.get("ssh")), bool(call.values.get("follow"))
    print_logs(
        call.api, call.argument, ssh, writer(1), writer(2), follow=follow, **call.given("tail")
    )


async def wait(call: Call) -> int:
    """Return the status of the first job that failed, or 0."""
    for name in call.argument:  # Check every id before waiting for any.
        await following.find(call.api, name)
    statuses: dict[str, int | None] = {}
    for name in call.argument:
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
