"""What a job asked for and was given, as `ps` and the history both show it."""

from __future__ import annotations

from collections import Counter

from schedload._core.holds.hold import Hold, Slot
from schedload._core.request import Request
from schedload._model.command_lines import command_and_comment
from schedload._model.messages import HistoryRow, JobFacts


def asked_facts(request: Request, now: float) -> JobFacts:
    use: Counter[str] = Counter()
    for part in request.parts:
        for name, amount in part.query.needs.host_use + part.query.needs.farm_use:
            use[name] += amount * part.slots
    command, comment = command_and_comment(request.options)
    facts: JobFacts = {
        "id": request.job_id or "",
        "batch": request.options.get("batch"),
        "user": request.caller.user,
        "command": command,
        "app": request.named_app,
        "account": request.account,
        "hostnames": [],
        "gpus": [],
        "cpus": sum(max(0, part.query.needs.load) * part.slots for part in request.parts),
        "mem": sum(part.query.needs.mem * part.slots for part in request.parts),
        "use": dict(use),
        "waited": max(0, now - request.since),
    }
    if comment:
        facts["comment"] = comment
    return facts


def held_facts(hold: Hold, slots: list[Slot]) -> JobFacts:
    use: Counter[str] = Counter()
    for slot in slots:
        for name, amount in slot.host_use + slot.farm_use:
            use[name] += amount
    return {
        **asked_facts(hold.request, hold.granted_at),
        "hostnames": [slot.host.name for slot in slots],
        "gpus": [list(slot.gpus) for slot in slots],
        "cpus": sum(slot.load for slot in slots),
        "mem": sum(slot.mem for slot in slots),
        "use": dict(use),
    }


def row_without_a_run(facts: JobFacts, reason: str, wall: float) -> HistoryRow:
    return {
        **facts,
        "started": None,
        "ended": wall,
        "elapsed": None,
        "status": None,
        "reason": reason,
        "cancelled_by": None,
        "cpu_time": None,
        "peak_mem": None,
        "message": None,
        "logs": [],
    }
