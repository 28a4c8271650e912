"""GPUs and licences."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from schedload._model.messages import GpuRow
from schedload._model.units import GB, parse_size
from schedload._web.inputs import reading
from schedload._web.look import Look
from schedload._web.views.paging import paged


def shown_gpu(gpu: GpuRow) -> GpuRow:
    """A GPU is not free if its host is reserved, drained or silent."""
    return {**gpu, "state": "closed"} if gpu["state"] == "free" and gpu["reason"] else gpu


def _texts(gpu: GpuRow) -> list[object]:
    """All that the page says of it."""
    is_outside = any(one["outside"] for one in gpu["processes"])
    texts = gpu["hostname"], gpu["model"], gpu["state"], gpu["reason"], *gpu["users"]
    return [*texts, gpu["idle"] is not None and "idle", is_outside and "outside schedload"]


async def view(look: Look) -> dict[str, Any]:
    get, hosts = look.query.get, (await look.hosts()).hosts
    model, user = get("model"), get("user")
    with reading("mem"):
        # A card that is sold as 80G has at least 80 thousand million bytes.
        least = parse_size(get("mem", 0), "the size") / GB * 10**9
    models: dict[str, Counter[str]] = defaultdict(Counter)
    users: Counter[str] = Counter()
    by_host: dict[str, list[GpuRow]] = defaultdict(list)
    for gpu in map(shown_gpu, await look.listing("gpus")):
        name, is_free = gpu["model"] or "unknown model", gpu["state"] == "free"
        counts = models[name]
        counts["total"] += 1
        counts["free"] += is_free
        counts["shared"] += gpu["state"] == "shared"
        counts["idle"] += gpu["idle"] is not None
        users.update(gpu["users"])
        is_wanted = model in (None, name) and (is_free or not get("free"))
        is_wanted &= (gpu["mem_total"] or 0) >= least and user in (None, *gpu["users"])
        if is_wanted and (not look.has_search or look.matches(_texts(gpu))):
            by_host[gpu["hostname"]].append(gpu)
    counters = await look.listing("counters")
    free_first = sorted(
        by_host.values(), key=lambda its: all(one["state"] != "free" for one in its)
    )
    return {
        "models": [{"model": name, **counts} for name, counts in sorted(models.items())],
        "users": users.most_common(),
        "hosts": paged(look, "gpus", free_first),
        "are_away": not models and any(host.get("gpus") for host in hosts.values()),
        "has_counters": bool(counters),
        "counters": [
            one
            for one in counters
            if user in (None, *one["users"])
            and (not get("free") or (one["used"] < one["total"] and not one["problem"]))
            and look.matches(
                [one["name"], one["problem"], *one["users"], one["outside"] and "outside schedload"]
            )
        ],
    }
