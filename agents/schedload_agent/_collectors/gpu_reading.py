"""What NVML says of one device. Each call may block."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

POLL_SECONDS = 1
MIB = 1024 * 1024
MEMORY_STEP = 16 * MIB
# A larger size is a negative or unknown one, and a chooser would refuse the whole report for it.
MAX_BYTES = 2**50
UTILISATION_STEP = 5
# A container hides other processes, so a device also counts as busy from these thresholds up.
# An idle device stays under both, and even an empty CUDA context takes more memory.
BUSY_MEMORY = 256 * MIB
BUSY_UTILISATION = 20
# An MPS server stays when its clients have gone. Before Volta, their memory counts as its own.
MPS_SERVER, LARGEST_IDLE_SERVER = "nvidia-cuda-mps", 1024 * MIB

Fields = dict[str, Any]


class Reading(NamedTuple):
    facts: Fields
    use: Fields
    processes: list[Fields]
    # Why ordinary jobs cannot use the device in its present mode. Empty if they can.
    barred: str
    # Whether it has no memory of its own, and uses the host's.
    is_unified: bool = False


def _optional(nvml: Any, query: Callable[..., Any], *arguments: Any) -> Any:
    """None if a healthy device or an old driver does not support the query, as under MIG."""
    try:
        return query(*arguments)
    except nvml.NVMLError as error:
        if error.value not in (
            nvml.NVML_ERROR_NOT_SUPPORTED,
            nvml.NVML_ERROR_NO_PERMISSION,
            nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        ):
            raise
    return None


def _text(query: Callable[[Any], str], handle: Any) -> str:
    try:
        text = query(handle)
    except UnicodeDecodeError as error:
        text = error.object.decode("ascii", "replace")
    return re.sub(r"[^ -~]", "?", text)


def _size(process: Any) -> int | None:
    size: int | None = process.usedGpuMemory
    return size if size is not None and size <= MAX_BYTES else None


def _is_numa_node(nvml: Any, handle: Any) -> bool:
    # Old bindings lack the function.
    with suppress(nvml.NVMLError, AttributeError):
        return bool(nvml.nvmlDeviceGetNumaNodeId(handle) >= 0)
    return False


def _barring_mode(nvml: Any, handle: Any, mode: int | None) -> str:
    current_and_pending = _optional(nvml, nvml.nvmlDeviceGetMigMode, handle)
    if current_and_pending and current_and_pending[0] == nvml.NVML_DEVICE_MIG_ENABLE:
        return "in MIG mode"
    return "set to prohibit compute work" if mode == nvml.NVML_COMPUTEMODE_PROHIBITED else ""


def _memory(nvml: Any, handle: Any) -> tuple[Any, bool]:
    """Its memory if that is known, and whether it has none of its own."""
    # Only the second version leaves out what the driver reserves for itself.
    if memory := _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2):
        return memory, False
    try:
        return nvml.nvmlDeviceGetMemoryInfo(handle), False
    except nvml.NVMLError_NotSupported:
        return None, True
    except nvml.NVMLError_NoPermission:
        return None, False


def _is_mps_server(nvml: Any, process: Any) -> bool:
    if (_size(process) or 0) >= LARGEST_IDLE_SERVER:
        return False
    with suppress(nvml.NVMLError, UnicodeDecodeError):
        path: str = nvml.nvmlSystemGetProcessName(process.pid)
        return os.path.basename(path).startswith(MPS_SERVER)
    with suppress(OSError), open(f"/proc/{process.pid}/comm", errors="replace") as file:
        return file.read().startswith(MPS_SERVER)
    return False


def _compute_processes(nvml: Any, handle: Any) -> tuple[list[Any] | None, int]:
    """Those that do work, if they can be listed; and the memory of MPS servers, which do none."""
    compute = _optional(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if not (servers := [one for one in compute or [] if _is_mps_server(nvml, one)]):
        return compute, 0
    clients = _optional(nvml, nvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    working = {one.pid: one for one in [*clients, *compute] if one not in servers}
    return list(working.values()), sum(_size(server) or 0 for server in servers)


def _rounded_util(percent: int) -> int:
    return round(percent / UTILISATION_STEP) * UTILISATION_STEP


def _process_rows(nvml: Any, handle: Any, index: int, compute: list[Any]) -> list[Fields]:
    utils = None
    if len(compute) > 1:  # Otherwise the device's own figure says as much.
        since = int((time.time() - POLL_SECONDS) * 1e6)
        with suppress(nvml.NVMLError):  # As when none has computed since then.
            samples = nvml.nvmlDeviceGetProcessUtilization(handle, since)
            utils = {one.pid: min(one.smUtil, 100) for one in samples}
    rows = []
    for process in compute:
        rows.append({"gpu": index, "pid": process.pid})
        if (size := _size(process)) is not None:
            rows[-1]["mem"] = size // MEMORY_STEP * MEMORY_STEP
        if utils is not None:
            rows[-1]["util"] = _rounded_util(utils.get(process.pid, 0))
    return rows


def read_device(nvml: Any, index: int, was_just_left: bool) -> Reading:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    facts: Fields = {
        "model": _text(nvml.nvmlDeviceGetName, handle),
        "uuid": _text(nvml.nvmlDeviceGetUUID, handle),
    }
    mode = _optional(nvml, nvml.nvmlDeviceGetComputeMode, handle)
    if mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS:
        facts["exclusive"] = 1
    memory, is_unified = _memory(nvml, handle)
    rates = _optional(nvml, nvml.nvmlDeviceGetUtilizationRates, handle)
    compute, of_servers = _compute_processes(nvml, handle)
    processes = _process_rows(nvml, handle, index, compute or [])
    busy, use = bool(compute), {"failed": 0}
    if rates:
        use["util"] = 0 if was_just_left and not busy else _rounded_util(rates.gpu)
        busy = busy or (rates.gpu >= BUSY_UTILISATION and not was_just_left)
    used = None
    if memory and memory.total <= MAX_BYTES:
        facts["mem_total"], used = memory.total, memory.used
    sizes_known = compute is not None and all("mem" in process for process in processes)
    if sizes_known and (is_unified or (used is not None and _is_numa_node(nvml, handle))):
        # The kernel manages such a device's memory, and keeps some in use after a job ends.
        used = of_servers + sum(process.usedGpuMemory for process in compute or [])
    if used is not None and used <= MAX_BYTES:
        use["mem_used"] = used // MEMORY_STEP * MEMORY_STEP
        if not busy and used - of_servers >= BUSY_MEMORY:
            displays = _optional(nvml, nvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
            busy = used - of_servers - sum(_size(one) or 0 for one in displays or []) >= BUSY_MEMORY
    barred = _barring_mode(nvml, handle, mode)
    return Reading(facts, use | {"busy": int(busy)}, processes, barred, is_unified and not barred)
