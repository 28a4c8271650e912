"""`show`: all that is known of one job, or of a batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from schedload._client.api import ChooserApi
from schedload._client.history import HistoryPages, read_history
from schedload._client.local_times import away_text, local_sentence
from schedload._model.endings import (
    CANCELLED,
    EXITED,
    INTERRUPTED,
    LOST,
    MEMORY,
    TIMEOUT,
    UNSTARTED,
)
from schedload._model.job_ids import first_try, try_number
from schedload._model.sentences import sentence
from schedload._model.text import counted, counts_in_words, parse_name, printable, some_of
from schedload._model.units import format_duration, format_size
from schedload._views.columns import FINE_SECONDS, Row, Table
from schedload._views.jobs import copies_in_words, cpus_used, mem_used, memory_excess, why_it_waits
from schedload._views.listing import Values

_MOST_FAILURES = 50
_MOST_NAMED = 20
_ENDINGS = {
    TIMEOUT: "ended at its time limit",
    INTERRUPTED: "interrupted: what started it was signalled, died or lost its connection",
    MEMORY: "ended for its memory",
    LOST: "lost: nobody saw how it ended",
    UNSTARTED: "never started",
    CANCELLED: "cancelled",
}
_WITHOUT_A_ROW = {
    "waiting": "waiting to join the queue",
    "running": "running",
    "away": "not in line: its rschedule is stopped, or has been killed",
}


def summary(job: Row) -> str:
    """Why it waits, or how it ended."""
    if "ended" not in job:
        if job["state"] == "running":
            return sentence("running; ", away_text(job["away"])) if "away" in job else "running"
        return why_it_waits(job)
    status = job["status"]
    if job["cancelled_by"]:
        how = f"cancelled by {job['cancelled_by']}"
    elif job["reason"] != EXITED:
        how = _ENDINGS.get(job["reason"], "ended")
    elif job["signal"]:
        how = f"ended by the signal {job['signal']}"
    else:
        how = "failed" if status else "succeeded"
    how += f", with status {status}" if status else ""
    return "; ".join(filter(None, [how, memory_excess(job), job["message"]]))


def _first_try(job: Row) -> str:
    return first_try(job["id"], job["batch"])


def _try_number(job: Row) -> int:
    return try_number(job["id"], job["batch"])


async def _family(api: ChooserApi, name: str) -> dict[str, Any]:
    """By id: a job and its later tries, or a batch and its live jobs. They have their `logs`."""
    # In this order, a job that ends meanwhile is not missed.
    live = (await api.ask("ps", family=name))["rows"]
    ended = await read_history(api, {"family": name})
    return {job["id"]: job for job in live + ended}


async def _add_batch(api: ChooserApi, report: dict[str, Any], live: list[Row]) -> None:
    # By each job's first id: the number of its last try, and what became of that.
    outcomes: dict[str, tuple[int, str]] = {}
    failures: dict[str, Row] = {}
    totals: dict[str, Any] = {"jobs": None, "cpu_time": 0, "peak_mem": None}

    def count(job: Row) -> None:
        report["user"], totals["jobs"] = job["user"], job.get("batch_size", totals["jobs"])
        totals["cpu_time"] += job.get("cpu_time") or 0
        totals["peak_mem"] = max(totals["peak_mem"] or 0, mem_used(job) or 0) or None
        if job.get("started", 0) is None and not job["cancelled_by"]:
            return  # What it waited for has failed.
        outcome = job.get("state") or ("ok" if job["status"] == 0 else "failed")
        if (number := _try_number(job)) >= outcomes.get(first := _first_try(job), (0,))[0]:
            outcomes[first] = number, outcome
            failures.pop(first, None)
            # Some that are kept may yet succeed on another try.
            if outcome == "failed" and len(failures) < 100 * _MOST_FAILURES:
                failures[first] = job

    for job in live:
        count(job)
    with closing(HistoryPages(api, {"batch": report["id"]})) as pages:
        while not pages.is_done:
            for job in await pages.next():
                count(job)
    counts = Counter(outcome for _, outcome in outcomes.values())
    if counts or report["job"]:
        report["totals"] = totals | {
            key: counts[key] for key in ("ok", "failed", "running", "waiting")
        }
        report["totals"]["jobs"] = totals["jobs"] or (report["job"] or {}).get("batch_size")
        report["failures"] = list(failures.values())[:_MOST_FAILURES]


async def show(api: ChooserApi, id: str) -> dict[str, Any]:
    """What a job asked for and used, why it waits or how it ended, its tries and its output.

    A batch has `totals` and `failures`. An unknown id is a RefusedError.
    """
    from schedload._jobs import following

    family = await _family(api, name := parse_name(id, "an id"))
    job = family.get(name)
    if tries := [one for one in family.values() if not one["batch"] and "." not in name]:
        job = max(tries, key=lambda one: (one.get("status") == 0, _try_number(one)))
    is_batch = not job or job["batch"] == name
    if job and not is_batch and _first_try(job) != name:
        family |= await _family(api, _first_try(job))
    report: dict[str, Any] = {
        "id": name,
        "user": job and job["user"],
        "job": job,
        "totals": None,
        "failures": [],
    }
    if job:
        state, words, logs = job.get("state", "ended"), summary(job), job.get("logs", [])
        if is_batch and state != "ended":
            logs = (await following.find(api, name))["logs"]
    else:
        found = await following.find(api, name)
        if found["state"] == "ended":  # It has just done so.
            return await show(api, name)
        state, words, logs = found["state"], _WITHOUT_A_ROW[found["state"]], found["logs"]
    for one in family.values():
        one.pop("logs", None)
    if is_batch:
        live = [
            one for one in family.values() if "state" in one and one["batch"] == name != one["id"]
        ]
        words = summary(live[0]) if live and not job else words  # Running jobs are listed first.
        await _add_batch(api, report, live)
    if state == "waiting" and any("away" in one for one in family.values()):
        state = "away"
    return report | {
        "state": state,
        "summary": words,
        "output": [{"host": log["host"], "path": _as_text(log["path"])} for log in logs],
        "tries": [] if is_batch else sorted(family.values(), key=_try_number),
    }


def _as_text(path: str | bytes) -> str:
    return path if isinstance(path, str) else path.decode(errors="surrogateescape")


def asked_for(job: Row) -> str:
    mem = f"{format_size(job['mem'])} of memory" if job["mem"] else ""
    counters = (f"{amount} {name}" for name, amount in job["use"].items())
    gpus = sum(map(len, job["gpus"]))
    others = job.get("needs") or (counted(gpus, "GPU") if gpus else "")
    return ", ".join(filter(None, [counted(job["cpus"], "CPU"), mem, *counters, others]))


def gpu_use(job: Row) -> str:
    util, mem = job.get("gpu_util"), job.get("peak_gpu_mem")
    parts = [
        "" if util is None else f"{util}% of its GPU time",
        mem and f"{format_size(mem)} of GPU memory at most",
    ]
    return ", ".join(filter(None, parts))


def _used(job: Row) -> str:
    cpus, mem, cpu_time = cpus_used(job), mem_used(job), job.get("cpu_time")
    parts = [
        "" if cpus is None else f"{cpus:.1f} CPUs",
        "" if cpu_time is None else f"{FINE_SECONDS.show(cpu_time)} of CPU time",
        mem and f"{format_size(mem)} of memory{' at most' if 'ended' in job else ''}",
        gpu_use(job),
    ]
    return ", ".join(filter(None, parts))


def _about_a_job(job: Row) -> Iterator[tuple[str, str]]:
    places = (
        host + (f" (GPU {','.join(map(str, gpus))})" if gpus else "")
        for host, gpus in zip(job["hostnames"], job["gpus"], strict=False)
    )
    yield from ((key, job.get(key) or "") for key in ("command", "comment", "batch", "app"))
    yield "asked for", asked_for(job)
    yield "ran on" if "ended" in job else "host", some_of([*dict.fromkeys(places)], _MOST_NAMED)
    yield "copies", copies_in_words(job)
    yield "waited", format_duration(job["waited"])
    yield "started", sentence(job["started"]) if job.get("started") else ""
    yield "run time", "" if job["elapsed"] is None else FINE_SECONDS.show(job["elapsed"])
    yield "used", _used(job)


def _about_a_batch(totals: Row, own: Row) -> Iterator[tuple[str, str]]:
    counts = {key: totals[key] for key in ("ok", "failed", "running", "waiting")}
    jobs = max(totals["jobs"] or 0, sum(counts.values()))
    counts["not run" if "ended" in own else "not yet in line"] = jobs - sum(counts.values())
    parts = counts_in_words(counts)
    largest = f"; the largest had {format_size(totals['peak_mem'])}" if totals["peak_mem"] else ""
    yield "file", own.get("command", "")
    yield "jobs", f"{jobs:,}: {parts or 'none'}"
    yield "used", f"{FINE_SECONDS.show(totals['cpu_time'])} of CPU time{largest}"


def facts(report: Row) -> list[tuple[str, str]]:
    """Labels and texts. A text that mentions a time is a `Sentence`."""
    job, totals = report["job"] or {}, report["totals"]
    places = [f"{one['path']} on {one['host']}" for one in report["output"]]
    if places and job.get("batch") and "ended" in job:
        places[-1] += "; in earlier.N there if the batch has been restarted"
    no_output = (
        "it is not kept: it went to whatever started the job" if job.get("hostnames") else ""
    )
    found = [
        ("batch" if totals else "job", report["id"]),
        ("user", report["user"] or ""),
        ("state", report["summary"]),
        *(_about_a_batch(totals, job) if totals else _about_a_job(job) if job else ()),
        ("ended", sentence(job["ended"]) if "ended" in job else ""),
        ("output", some_of(places, _MOST_NAMED) or no_output),
    ]
    return [(label, text) for label, text in found if text]


def logs_command(report: Row) -> str | None:
    follow = "" if report["state"] == "ended" else "-f "
    return f"rschedule logs {follow}{report['id']}" if report["output"] else None


def arrange_show(table: Table, report: Row, values: Values) -> Table:
    pairs = facts(report)
    pairs += [("to print", command)] if (command := logs_command(report)) else []
    lines = [f"{label:11}{printable(local_sentence(text))}" for label, text in pairs]
    rows, failed = report["failures"] or report["tries"], (report["totals"] or {}).get("failed", 0)
    if failed or len(rows) > 1:
        title = "Failures; `rschedule logs ID` prints one's output:" if failed else "Tries:"
        more = f"and {failed - len(rows):,} more: rschedule history --batch {report['id']} --failed"
        below = [more] if failed > len(rows) else []
        return table._replace(rows=rows, above=[*lines, "", title], below=below)
    return table._replace(rows=rows, alone="\n".join(lines))
