"""Putting a plan in this machine's spool, and waiting until its process has taken it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from schedload._client.api import ChooserApi
from schedload._jobs import following
from schedload._jobs.batch.directory import open_job_log
from schedload._jobs.batch.job_log import marker_of
from schedload._jobs.job import Sync, warn
from schedload._jobs.plans.plan import Plan
from schedload._jobs.spool.entry import Farm, entry_text, read_entry
from schedload._jobs.spool.folder import KEPT_DAYS, Folder
from schedload._model.errors import RefusedError, UsageError, error_from_frame, reason_of
from schedload._model.stored import from_json
from schedload._system.files import PRIVATE, replace_file
from schedload._system.ids import new_id

# A little longer than the spool takes to answer, at the latest.
_PATIENCE_SECONDS = 25
_POLL_SECONDS, _WAKE_SECONDS = 0.001, 1


def put(api: ChooserApi, plan: Plan, events: Iterable[Mapping[str, Any]] = ()) -> None:
    """This blocks. It raises if the plan cannot be kept, or cannot start."""
    folder, farm = Folder(), Farm.of(api)
    plan = plan._replace(submitted=time.time())
    name = f"{time.time_ns():020}.{plan.id}"
    with ExitStack() as undo:
        try:
            folder.make()
            if plan.context.sync:
                plan = _keep_copies(plan, plan.context.sync, folder.waiting_path(name))
            if plan.is_batch:
                plan = _take_directory(api, plan, undo)
            text = entry_text(farm, plan, events)
            undo.callback(Path(folder.waiting_path(name)).unlink, missing_ok=True)
            replace_file(Path(folder.waiting_path(name)), text, mode=PRIVATE)
        except OSError as error:
            where = os.path.dirname(error.filename) if error.filename else folder.path
            why = f"cannot write in {where}: {reason_of(error)}; nothing has been submitted"
            raise RefusedError(why) from None
        undo.pop_all()
    try:
        _await_answer(folder, name, len(text))
    except KeyboardInterrupt:
        warn(f"{plan.id} is in the spool; `rschedule cancel {plan.id}` takes it back")
        raise


def _keep_copies(plan: Plan, sync: Sync, entry: str) -> Plan:
    from schedload._jobs.sync.outputs import keep_outputs
    from schedload._jobs.sync.snapshot import keep_for

    keep_for(sync, entry)
    if sync["fetches_here"] or not plan.is_batch:
        return plan
    folder = keep_outputs(sync, plan.id, plan.options["output_dir"])
    return plan._replace(options=plan.options | {"output_dir": folder})


def _take_directory(api: ChooserApi, plan: Plan, undo: ExitStack) -> Plan:
    with closing(open_job_log(api, plan)):
        marker = Path(marker_of(plan.options["output_dir"], plan.id))
        marker.touch()
        undo.callback(marker.unlink)
    with open(plan.log, "ab") as messages:
        return plan._replace(options=plan.options | {"log_offset": messages.tell()})


def _await_answer(folder: Folder, name: str, offset: int) -> None:
    """Until the chooser knows of it, and it has started or must wait. Raises if it cannot start."""
    plan_id, began = name.partition(".")[2], time.monotonic()
    try:
        file = open(folder.waiting_path(name), "rb")  # noqa: SIM115
    except FileNotFoundError:  # A process that was already looking has finished it.
        file = open(folder.find(plan_id) or os.devnull, "rb")  # noqa: SIM115
    with file:
        wake_at = began
        while (now := time.monotonic()) < began + _PATIENCE_SECONDS:
            for event in map(from_json, os.pread(file.fileno(), 1 << 24, offset).split(b"\n")[:-1]):
                if isinstance(event, dict) and event["event"] == "refused":
                    raise error_from_frame(event["error"])
                if isinstance(event, dict) and event["event"] == "placed":
                    return
            if now >= wake_at:
                with suppress(OSError):
                    folder.wake(name)
                wake_at = now + _WAKE_SECONDS
            time.sleep(min(0.02, max(_POLL_SECONDS, (now - began) / 10)))
    warn(f"{plan_id} is in the spool, whose process has not answered; see {folder.log}")


def rerun_here(api: ChooserApi, name: str, after: Mapping[str, Any]) -> dict[str, str]:
    if not (path := Folder().find(name)):
        raise RefusedError(
            f"your spool on {api.here} does not have {name}; it keeps a job for {KEPT_DAYS} days"
        )
    try:
        _, old, events = read_entry(Path(path).read_bytes())
    except UsageError as error:
        raise RefusedError(f"{path} cannot be used: {error}") from None
    options = {
        key: value for key, value in old.options.items() if key not in ("after", "after_any")
    }
    met = {event["id"] for event in events if event["event"] == "met"}
    if not after and (unmet := [one for one in old.dependencies if one not in met]):
        raise UsageError(
            f"{name} never got past {unmet[0]}; say what it should wait for now, with --after ID"
            " or --after-any ID"
        )
    plan = old._replace(id=new_id(), options=options | dict(after))
    if plan.is_batch:
        if any(event["event"] == "over" and not event["status"] for event in events):
            raise RefusedError(f"every job of {name} succeeded, so none is run again")
        plan.options.update(resume=True, restart=False, is_rerun=True)
    else:
        plan.options["log"] = options["log"].replace(old.id, plan.id)
    following.check_known(api, plan.dependencies)
    # The job log may have been replaced since.
    put(api, plan, [event | {"starts": 0} for event in events if event.get("result") == "ok"])
    return {"id": plan.id, "log": plan.log}
