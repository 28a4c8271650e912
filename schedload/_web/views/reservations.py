"""The calendar."""

from __future__ import annotations

import math
from typing import Any

from schedload._model.units import parse_number
from schedload._web.look import Look
from schedload._web.views.paging import paged


async def view(look: Look) -> dict[str, Any]:
    """`from` and `until` are the ends of the days on show, in the viewer's zone."""
    start, end = (parse_number(look.query.get(name, 0), name) for name in ("from", "until"))
    user, hosts = look.query.get("user"), (await look.hosts()).hosts
    everyones = await look.listing("reservations")

    def about(hostname: str) -> list[object]:
        return [hostname, hosts.get(hostname.lower(), {}).get("gpu_model")]

    bookings = [
        row
        for row in everyones
        if user in (None, row["user"])
        and look.matches([*about(row["hostname"]), row["user"], row["comment"], row["kind"]])
    ]
    booked = {row["hostname"] for row in bookings}
    others = {
        host["hostname"]
        for host in (() if user else hosts.values())
        if host.get("reservable") and look.matches(about(host["hostname"]))
    }
    shown = paged(
        look, "hosts", [*sorted(booked, key=str.lower), *sorted(others - booked, key=str.lower)]
    )
    lanes: dict[str, dict[str, Any]] = {
        name: {"hostname": name, "bookings": []}
        | {key: fields.get(key) for key in ("reservable", "cpus", "gpus", "gpu_model")}
        for name in shown["rows"]
        for fields in [hosts.get(name.lower(), {})]
    }
    # A lane shows all that is on its host, or a booked time would look free.
    for row in everyones:
        if row["hostname"] in lanes and row["from"] < end and (row["until"] or math.inf) > start:
            lanes[row["hostname"]]["bookings"].append(row)
    return {
        "lanes": shown | {"rows": list(lanes.values())},
        "bookings": paged(look, "bookings", bookings),
    }
