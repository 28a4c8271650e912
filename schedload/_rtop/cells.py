"""How values look. Text from the farm goes through `plain`, and is never read as markup."""

from __future__ import annotations

import time

from rich.text import Text

from schedload._model.fields import comment_in
from schedload._model.units import format_duration, format_size
from schedload._rtop.tracker import Row
from schedload._views.columns import cell
from schedload._views.farm import app_name
from schedload._views.hosts import users_of_gpu

_TRACK, _HISTORY = "#3a3f4b", "#5580b8"
_GPU_STYLES = {"free": "green", "busy": "yellow", "failed": "bold red", "withheld": "dim"}


def plain(value: object, style: str = "") -> Text:
    return Text("" if value in (None, "") else cell(value), style)


def bar(used: float, whole: float, width: int, *, promised: float = 0) -> Text:
    """`promised` is the part of `used` that is held but not measured."""
    share = used / whole if whole else 0
    colour = "green" if share < 0.7 else "yellow" if share < 0.95 else "red"
    filled = round(min(1, share) * width)
    measured = min(filled, round((used - max(0, promised)) / whole * width)) if whole else 0
    return Text.assemble(
        ("━" * measured, colour),
        ("━" * (filled - measured), "cyan"),
        ("─" * (width - filled), _TRACK),
    )


def load(host: Row, width: int) -> Text:
    if host.get("down"):
        return Text()
    used = host["adj_load"]
    decimals = 1 if used < 99.95 else 0
    figures = f" {used:4.{decimals}f}/{host['cpus']:<3g}"
    promised = used - host["report_load"]
    return bar(used, host["cpus"], width - len(figures), promised=promised) + figures


def memory_share(host: Row) -> float:
    total = host.get("mem_total")
    return max(0, 1 - host.get("mem_free", total) / total) if total else 0


def memory(host: Row, width: int) -> Text:
    if host.get("down") or not host.get("mem_total"):
        return Text()
    free = f" {format_size(host['mem_free' if 'mem_free' in host else 'mem_total']):>6}"
    return bar(memory_share(host), 1, width - len(free)) + free


def history(samples: str, width: int) -> Text:
    return Text(samples[-width:].rjust(width), _HISTORY)


def host_name(host: Row, width: int) -> Text:
    is_closed = any(map(host.get, ("slow", "down", "drained", "reserved")))
    return plain(host["hostname"], "dim" if is_closed else "bold")


def _closure(host: Row, kind: str, colour: str) -> Text:
    owner, until = host.get(f"{kind}_by"), host.get(f"{kind}_until")
    note = Text.assemble((kind, colour), " ", plain(owner))
    if until:
        note.append(f" {format_duration(until - time.time())} left")
    return note


def notes(host: Row, width: int) -> Text:
    """What is unusual about a host, the most pressing first, since the end may be cut off."""
    found = []
    if host.get("down"):
        since = host["down_since"]
        age = f" {format_duration(time.time() - since)}" if since else ""
        found.append(Text(f"down{age}", "red"))
    if host["slow"]:
        found.append(Text("slow", "bold red"))
    if host.get("drained"):
        found.append(_closure(host, "drained", "yellow"))
    if host["idle"]:
        found.append(Text.assemble(("IDLE", "bold red"), " ", _closure(host, "reserved", "blue")))
    elif host.get("reserved"):
        found.append(_closure(host, "reserved", "blue"))
    found += (
        plain(f"{app_name(one).strip('()')}: {one['state']}", "red") for one in host["troubles"]
    )
    if "load_limit" in host:
        is_full = host["adj_load"] >= host["load_limit"]
        found.append(Text(f"limit {host['load_limit']:g}", "yellow" if is_full else "dim"))
    comments = filter(None, (comment_in(host.get(kind)) for kind in ("drained", "reserved")))
    # For a host that is down, the reason comes first.
    place = 1 if host.get("down") else len(found)
    found[place:place] = [plain(comment, "dim") for comment in comments]
    return Text("  ").join(found)


def urgency(host: Row) -> tuple[bool, ...]:
    flags = ("down", "slow", "troubles", "idle", "drained", "reserved")
    return tuple(bool(host.get(name)) for name in flags)


def command(process: Row, width: int) -> Text:
    text = plain(process.get("comment") or process["command"])
    if "fixed_load" in process:
        text.append(f" (fixed load {process['fixed_load']:g})", "cyan")
    return text


def gpu_util(gpu: Row, width: int) -> Text:
    if gpu["util"] is None:
        return Text()
    return bar(gpu["util"], 100, width - 5) + f" {gpu['util']:3.0f}%"


def gpu_memory(gpu: Row, width: int) -> Text:
    if not (total := gpu["mem_total"]):
        return Text()
    taken, free = total - gpu["mem_free"], f" {format_size(gpu['mem_free']):>6}"
    promised = taken - (gpu["mem_used"] or 0)
    return bar(taken, total, width - len(free), promised=promised) + free


def gpu_state(gpu: Row, width: int) -> Text:
    if gpu["idle"]:
        return Text("IDLE", "bold red")
    return plain(gpu["state"], _GPU_STYLES.get(gpu["state"], "cyan"))


def gpu_users(gpu: Row, width: int) -> Text:
    """Who is on it; then, as far as there is room, what they run."""
    holders, outsiders = users_of_gpu(gpu)
    found = [*map(plain, holders), *(plain(user, "yellow") for user in outsiders)]
    if gpu["idle"]:
        found.append(Text(f"for {format_duration(gpu['idle'])}", "red"))
    if gpu["reason"]:
        found.append(plain(gpu["reason"], "yellow"))
    running = ", ".join(
        f"{one['command'] or one['pid']} {format_size(one['mem'])}" for one in gpu["processes"]
    )
    return Text(" ").join([*found, plain(running, "dim")])


def counter_users(counter: Row, width: int) -> Text:
    found = [plain(f"{user}={amount}") for user, amount in counter["held"].items()]
    if counter["outside"]:
        found.append(Text(f"{counter['outside']} outside", "yellow"))
    if counter["problem"]:
        found.insert(0, plain(counter["problem"], "bold red"))
    return Text(" ").join(found)
