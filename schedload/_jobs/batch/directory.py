"""Taking a batch's output directory, unless another batch has it."""

from __future__ import annotations

from pathlib import Path

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._jobs import following
from schedload._jobs.batch.job_log import JobLog, batches_marked_in
from schedload._jobs.job import warn
from schedload._jobs.plans.plan import Plan
from schedload._model.errors import RefusedError


def open_job_log(api: ChooserApi, plan: Plan) -> JobLog:
    """A detached batch keeps its directory even while its spool has no process to lock it."""
    folder, get = plan.options["output_dir"], plan.options.get
    for name in batches_marked_in(folder):
        if block(following.state_of(api, name))["state"] not in ("ended", "unknown"):
            raise RefusedError(f"another batch is using {folder}: {name}, which is detached")
    log = JobLog(Path(folder), resume=get("resume", False), restart=get("restart", False))
    if log.set_aside:
        warn(f"the earlier run is now in {log.set_aside}")
    return log
