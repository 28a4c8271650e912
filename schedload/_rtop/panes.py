"""The panes of rtop, and their columns."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

from rich.text import Text

from schedload._model.units import format_duration, format_size
from schedload._rtop import cells
from schedload._rtop.columns import Column, listed, number_column, text_column
from schedload._rtop.tracker import Row


class Pane(NamedTuple):
    columns: list[Column]
    sorted_by: str
    when_empty: str
    # It has no tab until it has a row.
    optional: bool = False


def _amount(number: float) -> str:
    return f"{round(number, 1):g}"


def _percent(number: float) -> str:
    return f"{number:.0f}%"


def _gauge(heading: str, used: Callable[[Row], float], whole: Callable[[Row], float]) -> Column:
    return Column(
        heading,
        lambda row, width: cells.bar(used(row), whole(row), width),
        lambda row: used(row) / (whole(row) or 1),
        width=14,
        widest=40,
        descending=True,
    )


def _job_ids(hold: Row) -> str:
    return ",".join(hold.get("jobs", ()))


def _held_besides(hold: Row) -> str:
    mem = sum(slot.get("mem") or 0 for slot in hold["slots"])
    gpus = sum(len(slot.get("gpus") or ()) for slot in hold["slots"])
    return " ".join(
        text for text, amount in ((format_size(mem), mem), (f"{gpus} GPU", gpus)) if amount
    )


def pool_tree(pools: list[Row], parent: str | None = None, depth: int = 0) -> list[Row]:
    """Each pool, and then those below it, whose hosts it counts as `--pool` does."""
    rows = []
    for pool in pools:
        if pool["parent"] == parent:
            below = pool_tree(pools, pool["pool"], depth + 1)
            parts = [pool, *(row for row in below if row["parent"] == pool["pool"])]
            sums = {key: sum(map(itemgetter(key), parts)) for key in ("hosts", "cpus", "free_cpus")}
            rows += [pool | sums | {"indented": "  " * depth + pool["pool"]}, *below]
    return rows


_HOSTS = [
    text_column("HOST", "hostname", 20)._replace(draw=cells.host_name),
    Column(
        "LOAD", cells.load, lambda host: host["adj_load"] / host["cpus"], 16, 36, descending=True
    ),
    Column("MEM FREE", cells.memory, lambda host: host.get("mem_free", 0), 12, 22, descending=True),
    Column(
        "HISTORY",
        lambda host, width: cells.history(host["history"], width),
        lambda host: sum(map(ord, host["history"][-12:])),
        width=8,
        widest=30,
        descending=True,
        optional=1,
    ),
    number_column("CPU%", "total_pctcpu", 4, _percent, optional=4),
    number_column("FREE", "free_cpus", 4, optional=5),
    Column(
        "RATE",
        lambda host, _: Text(host["rating_text"]),
        lambda host: (host["rating_text"] in ("inf", "slow", "down"), host["rating"]),
        width=5,
        right=True,
        optional=2,
    ),
    text_column("GPUS", lambda host: str(host.get("gpus") or ""), 5, optional=7),
    text_column("POOL", "pool", 12, optional=3),
    text_column("CLASSES", "classes", 16, optional=6),
    Column("NOTES", cells.notes, cells.urgency, 26, descending=True),
]
_PROCESSES = listed(
    "top",
    {"HOST": 20, "PID": 7, "USER": 10, "NICE": 4, "MEM": 6, "STATE": 8, "RUNTM": 6, "CPU%": 6},
    *("PID", "RUNTM", "NICE", "STATE"),
)
_PROCESSES += [text_column("COMMAND", "command", 24)._replace(draw=cells.command)]
_HOLDS = [
    text_column("JOB", _job_ids, 16),
    text_column("USER", "user", 10),
    listed("holds", {"ON_HOST": 18})[0]._replace(heading="ON HOST"),
    number_column("LOAD", "load", 4, _amount),
    text_column("WITH", _held_besides, 12, optional=2),
    number_column("AGE", "age", 6, format_duration),
    number_column("ENDS IN", "expires_in", 6, format_duration, optional=4),
    text_column("APP", "app", 10, optional=1),
    text_column("FROM", "user_host", 16, optional=5),
    text_column("KEY", "key", 16, optional=3),
    *listed("holds", {"COMMENT": 20}),
]
_WAITERS = [
    number_column("#", "place", 3)._replace(descending=False),
    text_column("JOB", _job_ids, 16),
    text_column("USER", "user", 10),
    number_column("PRI", "priority", 3, optional=2)._replace(descending=False),
    number_column("LOAD", "load", 4, _amount),
    number_column("WAIT", "waited", 6, format_duration),
    text_column("APP", "app", 10, optional=1),
    text_column("FROM", "user_host", 16, optional=4),
    text_column("KEY", "key", 16, optional=3),
    *listed("holds", {"COMMENT": 20}),
]
_POOLS = [
    text_column("POOL", "indented", 24)._replace(sort_key=lambda pool: 0),
    number_column("HOSTS", "hosts", 5),
    number_column("CPUS", "cpus", 6, _amount),
    number_column("FREE", "free_cpus", 6),
    _gauge("TAKEN", lambda pool: max(0, pool["cpus"] - pool["free_cpus"]), itemgetter("cpus")),
    text_column("PARENT", "parent", 8),
]
_SHARES = [
    *listed("shares", {"ACCOUNT": 16, "WEIGHT": 6, "HELD": 6, "DESERVED": 6}),
    _gauge("OF DESERVED", itemgetter("held"), itemgetter("deserved"))._replace(optional=1),
    *listed("shares", {"WAITING": 6, "LIMIT": 8}),
]
_HEALTH = listed(
    "health",
    {"HOST": 20, "APP": 15}
    | dict.fromkeys(("ALLOWANCE", "RUNNING", "STREAK", "OK", "FAILED", "WRONG", "SPEED"), 5)
    | {"STATE": 11},
    *("WRONG", "STREAK", "RUNNING", "SPEED"),
)
_GPUS = [
    *listed("gpus", {"HOST": 12}),
    number_column("#", "index", 2)._replace(descending=False),
    *listed("gpus", {"MODEL": 10}),
    Column("UTIL", cells.gpu_util, lambda gpu: gpu["util"] or 0, 10, 26, descending=True),
    Column("MEM FREE", cells.gpu_memory, lambda gpu: gpu["mem_free"] or 0, 12, 28, descending=True),
    number_column("TOTAL", "mem_total", 6, format_size, optional=1),
    Column("STATE", cells.gpu_state, lambda gpu: (-(gpu["idle"] or 0), gpu["state"]), 8),
    Column("USERS", cells.gpu_users, itemgetter("users"), 18, descending=True),
]
_COUNTERS = [
    *listed("counters", {"NAME": 16}),
    _gauge("TAKEN", itemgetter("used"), itemgetter("total"))._replace(width=10),
    *listed("counters", {"USED": 4, "TOTAL": 5, "WAITING": 5}),
    Column("USERS", cells.counter_users, itemgetter("users"), 20, descending=True),
]

# In the order of their keys, 1 to 9.
PANES = {
    "hosts": Pane(_HOSTS, "HOST", "No host is reporting."),
    "processes": Pane(_PROCESSES, "CPU%", "No process is busy."),
    "holds": Pane(_HOLDS, "AGE", "Nothing is held."),
    "waiters": Pane(_WAITERS, "#", "Nobody is waiting."),
    "pools": Pane(_POOLS, "POOL", "", optional=True),
    "shares": Pane(_SHARES, "WEIGHT", "", optional=True),
    "health": Pane(_HEALTH, "FAILED", "", optional=True),
    "gpus": Pane(_GPUS, "HOST", "", optional=True),
    "counters": Pane(_COUNTERS, "NAME", "", optional=True),
}


def pane_title(name: str) -> str:
    return "GPUs" if name == "gpus" else name.title()
