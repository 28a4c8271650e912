"""What one slot takes from its host."""

from __future__ import annotations

# Names and amounts.
Counters = tuple[tuple[str, int], ...]


class Charge:
    __slots__ = (
        "load", "mem", "gpus", "gpu_mem", "gpu_user", "gpu_excess", "cpu_set", "host_use", "job",
        "lender", "borrowed",
    )  # fmt: skip

    load: float
    mem: int
    gpus: tuple[int, ...]
    # For a share, the memory that it holds on each of its GPUs; else 0.
    gpu_mem: int
    gpu_user: str | None
    # For a share, each of its GPUs with what is left of its `Device.excess` at the grant.
    gpu_excess: tuple[tuple[int, int], ...]
    cpu_set: tuple[int, ...]
    host_use: Counters
    # Once a process is attached, its name in the reporter's `jobs`.
    job: str | None
    # The slot on the same host whose idle CPUs it uses, and how many of them.
    lender: Charge | None
    borrowed: float
