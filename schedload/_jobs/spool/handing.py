"""Handing a plan to a spool: this machine's, or that of a `via` machine."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from typing import Any

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._jobs import following
from schedload._jobs.attempt import Task
from schedload._jobs.batch.directory import open_job_log
from schedload._jobs.batch.precheck import check_possible
from schedload._jobs.job import with_sync
from schedload._jobs.plans.plan import Plan
from schedload._jobs.spool.folder import Folder
from schedload._jobs.spool.putting import put, rerun_here
from schedload._jobs.wrapper.log_files import JOB_LOG
from schedload._model.errors import RefusedError, UsageError
from schedload._model.keywords import parse_job_id
from schedload._system.ssh.options import route_to


def _anywhere(words: tuple[str, ...]) -> tuple[str, ...]:
    """The ssh command, for a process with another directory and PATH."""
    program = os.path.abspath(shutil.which(words[0]) or words[0])
    rest = (os.path.abspath(word) if os.path.isfile(word) else word for word in words[1:])
    return program if os.path.exists(program) else words[0], *rest


def detached(api: ChooserApi, plan: Plan, via: str | None) -> Plan:
    """The plan as a spool needs it. `via` is what the user gave, if anything."""
    options, via = dict(plan.options), via or api.config.get("via")
    if not plan.is_batch:
        name = options.get("log", "schedload-%j.log")
        name = re.sub("%[j%]", lambda found: plan.id if found[0] == "%j" else "%", name)
        options["log"] = os.path.join(plan.context.cwd, name)
        if plan.context.sync:
            from schedload._jobs.sync.snapshot import resolved_log

            options["log"] = resolved_log(plan.context.sync, options["log"])
    context = plan.context._replace(ssh=_anywhere(plan.context.ssh))
    is_here = not via or via == "localhost" or not route_to(via, None, api.here)
    return plan._replace(options=options, context=context, spool=api.here if is_here else via)


def hand_over(api: ChooserApi, plan: Plan) -> None:
    """Return once it is on the spool's disk. This blocks. The caller has checked a batch's jobs."""
    if not plan.is_batch:
        check_possible(api, [Task(*plan.job())])
    if plan.spool == api.here:
        return put(api, plan)
    from schedload._jobs.spool.via import send

    via, context = plan.spool or "", plan.context
    if context.sync:
        from schedload._jobs.sync.sending import send_tree

        if plan.is_batch:
            _check_outputs(api, plan)
        send_tree(context, via, None, api.here)
        context = with_sync(context, context.sync | {"fetches_here": False}, context.cwd)
    send(api, via, context.ssh, {"plan": plan._replace(context=context)})


def _check_outputs(api: ChooserApi, plan: Plan) -> None:
    """They will be fetched into this directory, and must not be mixed with an earlier run's."""
    if plan.options.get("resume"):
        raise UsageError("with --sync and --via, use `rschedule rerun ID` in place of --resume")
    if os.path.exists(path := os.path.join(plan.options["output_dir"], JOB_LOG)):
        open_job_log(api, plan).close()
        os.unlink(path)  # It has no job, or --restart has set those aside.


def rerun(api: ChooserApi, name: str, ssh: list[str], after: Mapping[str, Any]) -> dict[str, str]:
    """Return the new `id` and `log`. `after` replaces what it waits for. This blocks."""
    state = block(following.find(api, parse_job_id(name, "an id")))
    if state["state"] != "ended":
        raise RefusedError(f"{name} has not ended; cancel it first, or wait for it")
    if "spool" not in state:
        raise RefusedError(f"{name} was not detached, so nothing has kept its command")
    first = name.partition(".")[0]
    if first != name:
        raise UsageError(f"rerun takes a whole job or batch, such as {first}")
    if Folder().find(name) or not route_to(state["spool"], None, api.here):
        return rerun_here(api, name, after)
    from schedload._jobs.spool.via import send

    return send(api, state["spool"], ssh, {"rerun": name, "after": dict(after)})
