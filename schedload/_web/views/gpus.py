"""GPUs and licences."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import partial
from typing import Any

from schedload._model.messages import GpuRow
from schedload._web.look import Look
from schedload._web.views.jobs import first


def _is_free(gpu: GpuRow) -> bool:
    """A GPU is not free if its host is reserved, drained or silent."""
    return gpu["state"] == "free" and not gpu["reason"]


async def view(look: Look) -> dict[str, Any]:
    gpus = await look.fetch("gpus", partial(look.api.rows, "gpus", {}))
    model, only_free = look.query.get("model"), look.query.get("free")
    models: dict[str, Counter[str]] = defaultdict(Counter)
    users: Counter[str] = Counter()
    by_host: dict[str, list[GpuRow]] = defaultdict(list)
    for gpu in gpus:
        name = gpu["model"] or "unknown model"
        counts = models[name]
        counts["total"] += 1
        counts["free"] += _is_free(gpu)
        counts["shared"] += gpu["state"] == "shared"
        counts["idle"] += gpu["idle"] is not None
        users.update(gpu["users"])
        is_wanted = model in (None, name) and (_is_free(gpu) or not only_free)
        if is_wanted and look.matches([gpu["hostname"], name, gpu["state"], *gpu["users"]]):
            by_host[gpu["hostname"]].append(gpu)
    return {
        "models": [{"model": name, **counts} for name, counts in sorted(models.items())],
        "users": users.most_common(),
        "hosts": first(sorted(by_host.values(), key=lambda its: not any(map(_is_free, its)))),
        "counters": await look.fetch("counters", look.api.counters),
    }
