"""The commands that report on the farm as a whole."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from schedload._cli.call import Call
from schedload._cli.table import closure_notes, format_limit, format_time, print_table
from schedload._client.changes import Changes
from schedload._client.local_times import local_sentence
from schedload._model.sentences import Sentence
from schedload._model.text import counted, printable
from schedload._model.units import GB, format_duration, format_size

if TYPE_CHECKING:
    from schedload._cli.csv_rows import Columns
    from schedload._model.messages import Capacity, HealthRow


_EVENTS_SHOWN = 20
_TABLE_MEMORY = [2**power * GB for power in range(11)]
_TABLE_CPUS = [2**power for power in range(9)]
_SIZES = {"cpus", "mem", "gpus", "gpu_mem", "gpu_model", "use", "hold_load", "bind"}
_APP_NAMES = {"*": "(starting jobs)", "-": "(no app)"}
_HEALTH_COUNTS = ("running", "streak", "ok", "failed", "wrong")


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return f"{seconds:.2f}s" if seconds < 10 else format_duration(seconds)


async def status_report(call: Call) -> dict[str, Any]:
    answer = await call.api.status()
    return {
        "chooser": answer["chooser"],
        "hosts": sorted(answer["rows"], key=lambda row: row["hostname"].lower()),
        "events": [
            {"time": one["time"], "text": Sentence(one.get("parts", [one["text"]]))}
            for one in answer["events"]
        ],
    }


async def status(call: Call) -> None:
    report = await status_report(call)
    chooser, hosts, events = report["chooser"], report["hosts"], report["events"]
    if call.print_rows(hosts, "ReporterRow", report):
        return
    numbers = {"host": chooser["hosts"], "hold": chooser["holds"], "waiter": chooser["waiters"]}
    counts = ", ".join(counted(number, noun) for noun, number in numbers.items())
    where = printable(
        f"slchoosed {chooser['version']} on {chooser['hostname']} ({chooser['role']})"
    )
    print(f"{where}, up {format_duration(chooser['age'])}, store {chooser['store']}: {counts}")
    for problem in chooser["problems"]:
        print(printable(problem))
    print()
    print_table(
        ["HOST", "STATE", "VERSION", "AGE", "SILENT", "NOTES"],
        (
            [
                *map(row.get, ("hostname", "state", "version")),
                *(seconds and format_duration(seconds) for seconds in (row["age"], row["silence"])),
                "; ".join([*closure_notes(row), *row["problems"]]),
            ]
            for row in hosts
        ),
        cuts=False,
    )
    print("\nRecent events:")
    for event in events[-_EVENTS_SHOWN:]:
        print(f"  {format_time(event['time'])} {printable(local_sentence(event['text']))}")


async def _capacity_by_size(call: Call, request: dict[str, Any]) -> list[dict[str, int]]:
    """A row for each amount of memory, and then of CPUs, up to the first that fits nowhere."""
    rows = []
    for sizes in (
        [{"cpus": cpus, "mem": 0} for cpus in _TABLE_CPUS],
        [{"cpus": 1, "mem": mem} for mem in _TABLE_MEMORY],
    ):
        for size in sizes:
            rows.append(size | {"jobs": await call.api.capacity(**request | size)})
            if not rows[-1]["jobs"]:
                break
    return rows


def _explain_capacity(found: Capacity, request: dict[str, Any]) -> None:
    pools, jobs = found["pools"], found["jobs"]
    counts = ("pool", "jobs", "hosts", "hosts_with_room", "free_cpus", "free_gpus")
    headings = [*(key.removeprefix("hosts_").upper() for key in counts), "FREE_MEM", "LARGEST"]
    lines = (
        [*map(row.get, counts), format_size(row["free_mem"]), format_size(row["largest_free_mem"])]
        for row in pools
    )
    print(f"{counted(jobs, 'job')} {'fits' if jobs == 1 else 'fit'} now\n")
    print_table(headings, lines, right=headings[1:])
    mem, free = request.get("mem"), sum(row["free_mem"] for row in pools)
    if found["limited_by"] != "hosts":
        print(f"\nThe hosts have more room, but {printable(found['limited_by'])} allows no more.")
    elif mem and free // mem > jobs * request.get("count", 1):
        largest = format_size(max(row["largest_free_mem"] for row in pools))
        hosts = counted(sum(row["hosts"] for row in pools), "host")
        print(
            f"\n{format_size(free)} is free in all, but it is spread over {hosts}, and the largest"
            f" piece is {largest}.\nEach job needs {format_size(mem)} on one host, with its CPUs."
        )


async def capacity_report(call: Call) -> list[dict[str, int]] | Capacity | int:
    request = call.request()
    if not request.keys() & _SIZES:
        return await _capacity_by_size(call, request)
    found: Capacity = (await call.api.consider("capacity", request))["capacity"]
    return found if call.values.get("verbose") else found["jobs"]


def capacity_rows(found: list[dict[str, int]] | Capacity | int) -> tuple[list[Any], Columns]:
    if isinstance(found, dict):
        return found["pools"], "PoolCapacity"
    if isinstance(found, int):
        return [{"jobs": found}], ["jobs"]
    return found, ["cpus", "mem", "jobs"]


async def capacity(call: Call) -> None:
    found = await capacity_report(call)
    if call.print_rows(*capacity_rows(found), found):
        return
    if isinstance(found, int):
        print(found)
    elif isinstance(found, dict):
        _explain_capacity(found, call.request())
    else:
        lines = (
            [row["cpus"], (row["mem"] and format_size(row["mem"])) or None, row["jobs"]]
            for row in found
        )
        print_table(["CPUS", "MEM", "JOBS"], lines, right=("CPUS", "MEM", "JOBS"))


async def shares(call: Call) -> None:
    rows = (await call.api.ask("shares"))["accounts"]
    if call.print_rows(rows, "AccountRow"):
        return
    columns = ("account", "weight", "held", "deserved", "waiting")
    headings = [*(name.upper() for name in columns), "LIMIT"]
    lines = ([*map(row.get, columns), format_limit(row["limit"])] for row in rows)
    print_table(headings, lines, right=headings[1:5])


def _health_line(row: HealthRow) -> list[object]:
    return [
        row["hostname"],
        _APP_NAMES.get(row["app"], row["app"]),
        row["state"],
        row["allowance"] or "full",
        *map(row.get, _HEALTH_COUNTS),
        _duration(row["run_time"]),
        _duration(row["turnaround"]),
        row["speed"] and f"{row['speed']:.2f}",
    ]


async def health_report(call: Call) -> dict[str, Any]:
    answer = await call.api.health(call.values.get("host"), call.values.get("app"))
    rows = sorted(answer["rows"], key=lambda row: (row["app"], row["hostname"].lower()))
    return {"records": rows, "apps": answer["apps"]}


async def health(call: Call) -> None:
    get = call.values.get
    if get("reset"):
        await Changes(call.api).apply("health_reset", get("host"), app=get("app"))
        return
    answer = await health_report(call)
    if call.print_rows(rows := answer["records"], "HealthRow", answer):
        return
    numbers = ["ALLOWANCE", *map(str.upper, _HEALTH_COUNTS), "RUNTIME", "TURNAROUND", "SPEED"]
    print_table(["HOST", "APP", "STATE", *numbers], map(_health_line, rows), right=numbers)
    if answer["apps"]:
        print()
    for row in answer["apps"]:
        print(
            f"{printable(row['app'])}: host speed {row['speed_mean']:.2f}"
            f" (deviation {row['speed_deviation']:.2f}), job size {row['size_mean']:.3g}"
            f" (deviation {row['size_deviation']:.3g})"
            + ("; it fails on most hosts, so none is blamed" if row["failing_everywhere"] else "")
        )
