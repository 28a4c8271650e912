"""The commands that pick a host, and renew or release its hold."""

from __future__ import annotations

from typing import Any

from schedload._cli.call import Call, WaitLine
from schedload._client.requests import hold_defaults, picked
from schedload._model.text import printable, printable_lines
from schedload._model.units import as_time_limit
from schedload._system.program import complain


async def _pick(call: Call, request: dict[str, Any], *, with_key: bool = False) -> None:
    with WaitLine() as on_waiting:
        found = picked(await call.api.pick(request, on_waiting))
    if not call.print_json(found):
        for name in found["addresses" if call.values.get("address") else "hostnames"]:
            print(f"{name} {printable(found['key'])}" if with_key else name)


async def best(call: Call) -> None:
    await _pick(call, call.request())


async def best_or_none(call: Call) -> None:
    await _pick(call, call.request() | {"allow_none": True})


async def hold(call: Call) -> None:
    await _pick(call, hold_defaults() | call.request(), with_key=True)


async def explain(call: Call) -> None:
    request = call.request() | {"time_limit": as_time_limit(call.values.get("timeout"))}
    explanation = (await call.api.consider("explain", request))["explanation"]
    if not call.print_json(explanation):
        print(printable_lines(explanation["text"]))


async def hold_renew(call: Call) -> None:
    await call.api.ask("hold_renew", key=call.argument, **call.given("hold_time", "user"))


async def hold_release(call: Call) -> None:
    key, options = call.argument, call.given("outcome", "elapsed", "user", "force")
    answer = await call.api.release_key(key, **options)
    if jobs := " ".join(answer.get("jobs", ())):
        note = f"{key} stays charged while its job runs; to end that: rschedule cancel {jobs}"
        complain("rschedule", f"note: {note}")
    if others := " and ".join(answer.get("others", ())):
        note = f"the key {key} belongs to {others}; an administrator can name them with --user"
        complain("rschedule", f"note: nothing was released: {note}")
