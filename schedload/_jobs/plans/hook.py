"""`--on-end`: a command that a runner on this machine starts when a plan has ended."""

from __future__ import annotations

import marshal
import os
import sys
from contextlib import closing

from schedload._jobs import connection
from schedload._jobs.connection import Connection, ConnectionBroken
from schedload._jobs.job import Job, Timing, packed, warn
from schedload._jobs.plans.plan import Plan
from schedload._jobs.streams import writer
from schedload._jobs.wrapper import frames
from schedload._model.errors import RefusedError
from schedload._model.text import printable
from schedload._model.units import FOREVER

# Its command is the first argument. One stream keeps its output in order.
_SCRIPT = b'exec >&2; bash --noprofile --norc -c "$1" || echo "rschedule: --on-end exited with $?"'


def run_hook(plan: Plan, status: int, log: str | None = None, receipt: bytes = b"") -> None:
    """This blocks, and raises RefusedError if the command cannot be started.

    With a `log` it is detached, and this returns once it has started. It is then not started
    if `receipt` exists. With none, its output goes to our stderr.
    """
    argv = [b"/bin/sh", b"-c", _SCRIPT, b"sh", os.fsencode(plan.options["on_end"])]
    job = Job(plan.id, "", argv, plan.context, Timing(), is_detached=bool(log), log=log)
    own = {"SCHEDLOAD_JOB_ID": plan.id, "SCHEDLOAD_STATUS": str(status)}
    go = job.settings(own, {"host": "", "load": 1})
    go |= {"reporter": None, "receipt": receipt, "outputs": None, "says_started": bool(log)}
    go |= {"grace": job.timing.grace, "timeout": None}
    context = marshal.loads(plan.context.frame)
    if context.pop("sync", None):  # It runs here, so it needs a PATH of this machine.
        path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
        context["variables"].setdefault(b"PATH", os.fsencode(path))
    if not os.path.isdir(context["directory"]):
        context["directory"] = context["variables"][b"PWD"] = os.path.expanduser(b"~")
    with closing(Connection((), None, connection.LOGIN, share=False)) as login:
        try:
            login.open(dict(plan.context.login))
            login.channel.send(frames.CONTEXT, packed(context), 1)
            login.channel.send(frames.GO, packed(go), 1)
            while _take_frames(login, receipt):
                login.exchange(FOREVER)
        except ConnectionBroken as broken:
            raise RefusedError(f"--on-end could not run: {broken}") from None


def _take_frames(login: Connection, receipt: bytes) -> bool:
    """Say whether more are to come."""
    for kind, body, _ in iter(login.channel.take, None):
        if kind == frames.STDERR:
            writer(2)(body)
            login.channel.send(frames.OUTPUT_TAKEN, b"%d" % len(body), 1)
        elif kind in (frames.UNFIT, frames.NO_DIRECTORY) and not os.path.exists(receipt):
            raise RefusedError(f"--on-end could not run: this machine {os.fsdecode(body)}")
        elif kind == frames.WARNING:
            warn(printable(os.fsdecode(body)))
        elif kind != frames.ALIVE:
            return False
    return True
