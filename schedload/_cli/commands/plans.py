"""What `run` and `batch` share: making a plan, and detaching it. Also `rerun` and the spool."""

from __future__ import annotations

import os
import time
from typing import Any

from schedload._cli.call import Call
from schedload._client import starting
from schedload._client.blocking import block
from schedload._jobs import following
from schedload._jobs.job import Context, ssh_command, warn
from schedload._jobs.plans.plan import Plan, options_among
from schedload._model.errors import UsageError
from schedload._model.options import flag
from schedload._model.text import counted
from schedload._system.ids import new_id


def new_plan(call: Call, context: Context, **what: Any) -> Plan:
    """`what` is its command, or its file and lines."""
    get = call.values.get
    if get("detach") and get("local"):
        raise UsageError("--detach needs a chooser that stays, so it cannot go with --local")
    if "via" in call.values and not get("detach"):
        raise UsageError("--via says where detached work is kept, so it needs --detach")
    options = options_among(call.values, flag)
    return Plan(new_id(), time.time(), context, call.request(), options, **what)


def check_with_chooser(call: Call, plan: Plan) -> Plan:
    """Return it as it is to be run."""
    api = call.api
    block(starting.await_chooser(api, call.values.get("wait", api.choosers.timeout)))
    following.check_known(api, plan.dependencies)
    if not call.values.get("detach"):
        return plan
    from schedload._jobs.spool.handing import detached

    return detached(api, plan, call.values.get("via"))


def _print_id(call: Call, name: str, log: str) -> None:
    if not call.print_json({"id": name, "log": log}):
        print(name)


def detach(call: Call, plan: Plan) -> int:
    from schedload._jobs.spool.handing import hand_over
    from schedload._jobs.wrapper.logout import outlive_logout

    log, is_here = plan.log, plan.spool == call.api.here
    if is_here and (why := outlive_logout([os.getpid()])):
        warn(f"this machine {why}. Until then, jobs that have not started wait while you are out")
    hand_over(call.api, plan)
    if is_here and (os.path.isdir(log) or not os.access(os.path.dirname(log), os.W_OK)):
        warn(f"the log {log} cannot be written here; if not on its host, it will not start")
    if not is_here and "fetch" in call.values:
        warn(f"it goes via {plan.spool}, so its results wait for `rschedule fetch {plan.id}`")
    _print_id(call, plan.id, log)
    return 0


def rerun(call: Call) -> None:
    from schedload._jobs.spool import handing

    after = options_among(call.given("after", "after_any"), flag)
    ssh = ssh_command(call.api, call.values.get("ssh"))
    new = handing.rerun(call.api, call.argument, ssh, after)
    _print_id(call, new["id"], new["log"])


def spool(call: Call) -> None:
    """Like every command about jobs, it has started the spool's process if that was needed."""
    from schedload._jobs.spool.folder import Folder

    folder = Folder()
    ids = [name.partition(".")[2] for name in folder.names()]
    if not call.print_json({"path": folder.path, "ids": ids}):
        print(f"{folder.path} has {counted(len(ids), 'submission')} to finish")


def spool_take(call: Call) -> None:
    from schedload._jobs.spool.via import take

    take()
