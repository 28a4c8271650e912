"""The commands that reserve and drain hosts, and change or end those."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

from schedload._cli.call import Call, WaitLine
from schedload._client.changes import RESERVE_SELECTION, Changes, notes_in, rows_in
from schedload._client.local_times import show_time
from schedload._client.times import parse_period
from schedload._model.text import counted
from schedload._system.program import complain
from schedload._views.hosts import still_running
from schedload._wire import Message

_say = partial(complain, "rschedule")


def _show_notes(answers: list[Message]) -> None:
    for note in notes_in(answers):
        _say(f"note: {note}")


def _ending(end: float | None) -> str:
    return f"until {show_time(end)}" if end else "with no end"


async def _period(call: Call, changes: Changes) -> dict[str, Any]:
    """Read the times once, so that the period that is printed is the one that is booked."""
    get = call.values.get
    start = until = None
    if call.given("from", "until", "for"):
        now = await changes.now()
        start, until = parse_period(get("from"), get("until"), ("--from", "--until"), now)
        end = until or (get("for") and (start or now) + call.values["for"])
        _say(f"from {show_time(start) if start else 'now'} {_ending(end)}")
    period = {"duration": get("for"), "start": start, "until": until}
    return period | call.given("comment", "wait")


def _show_booked(call: Call, answers: list[Message], *, prints_names: bool) -> None:
    rows = rows_in(answers)
    is_booking = not call.values.keys().isdisjoint(("from", "until"))
    if not call.print_json(rows) and prints_names:
        print(*(row["hostname"] for row in rows), sep="\n")
    by_id: dict[str, list[str]] = defaultdict(list)
    for row in rows if is_booking else ():
        by_id[row["id"].partition(".")[0]].append(row["hostname"])
    for name, hosts in by_id.items():
        _say(f"booked {hosts[0] if len(hosts) == 1 else counted(len(hosts), 'host')}, id {name}")
    _show_notes(answers)
    for row in rows:
        if row["running"]:
            _say(f"note: still running on {row['hostname']}: {still_running(row)}")


async def _change(call: Call) -> None:
    get = call.values.get
    duration = (get("for") or "unlimited") if "for" in call.values else None
    rows = await Changes(call.api, _show_notes).change(
        call.values["id"], get("comment"), duration, get("from"), get("until")
    )
    call.print_json(rows)
    for start, end in dict.fromkeys((row["from"], row["until"]) for row in rows):
        _say(f"{call.values['id']} is now from {show_time(start)} {_ending(end)}")


async def reserve(call: Call) -> None:
    if "id" in call.values:
        return await _change(call)
    # Other options of a selection, such as --mine, are for other commands of the chain.
    chosen = call.selection(("host", *RESERVE_SELECTION)) | call.given("count")
    line = WaitLine()

    def show(answers: list[Message]) -> None:
        line.clear()
        _show_booked(call, answers, prints_names=bool(chosen.keys() - {"host"}))

    with line as on_waiting:
        changes = Changes(call.api, show, on_waiting)
        await changes.reserve(**chosen, **await _period(call, changes), **call.given("if_free"))


async def drain(call: Call) -> None:
    show = partial(_show_booked, call, prints_names=False)
    with WaitLine() as on_waiting:
        changes = Changes(call.api, show, on_waiting)
        await changes.drain(call.values.get("host"), **await _period(call, changes))


def _show_released(answers: list[Message]) -> None:
    for one in answers:
        if not one["released"]:
            _say(f"note: {one['hostname']} was not reserved")
    _show_notes(answers)


async def release(call: Call) -> None:
    if "id" in call.values:
        await Changes(call.api).release(id=call.values["id"])
    else:
        await Changes(call.api, _show_released).release(call.values.get("host"))


async def undrain(call: Call) -> None:
    await Changes(call.api, _show_notes).undrain(call.values.get("host"))


async def forget(call: Call) -> None:
    await Changes(call.api, _show_notes).forget(call.values["host"])
