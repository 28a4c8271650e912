"""What a job asked for and was given, as `ps` and the history both show it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from schedload._core.holds.hold import Hold, Slot
from schedload._core.request import ANY_DEVICE, Request
from schedload._model.command_lines import command_and_comment
from schedload._model.messages import Copies, GpuFigures, HistoryRow, JobFacts
from schedload._model.text import MAX_TEXT, counted, some_of
from schedload._model.units import format_duration, format_size


def _other_needs(request: Request) -> Iterator[str]:
    """In words, what it asked for beside CPUs, memory and counters."""
    for part in request.parts:
        needs, hosts = part.query.needs, part.query.selection
        if needs.gpus:
            device = needs.device or ANY_DEVICE
            kind = f"{'shared ' if device.shared else ''}{device.model or ''} GPU"
            size = f" of {format_size(device.mem)}" if device.mem else ""
            yield counted(needs.gpus * part.slots, " ".join(kind.split())) + size
        if part.slots > 1:
            yield f"in {part.slots:,} copies"
        if hosts.classes:
            yield "class " + " or ".join(name.removeprefix("class_") for name in hosts.classes)
        if hosts.named and hosts.among:
            yield "host " + some_of(list(hosts.among), 3)
        if hosts.pool:
            yield f"pool {hosts.pool}"
        yield from (f"match {text}" for text in part.query.matches)
        if hosts.reserved_by:
            yield "a reserved host"
    if limit := request.options.get("time_limit"):
        yield f"for at most {format_duration(limit)}"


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
    get = request.options.get
    if not facts["app"] and (program := get("app") or get("program")):
        facts["program"] = program
    if needs := ", ".join(_other_needs(request)):
        facts["needs"] = needs[:MAX_TEXT]
    if size := get("batch_size"):
        facts["batch_size"] = size
    if job_name := get("job_name"):
        facts["name"] = job_name
    if spool := get("spool"):
        facts["spool"] = spool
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
        **GpuFigures(),
        **Copies(),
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
