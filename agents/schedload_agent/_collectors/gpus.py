"""NVIDIA GPUs, through NVML.

This file needs only trio and pynvml. Run it alone to see what would be reported over the next
few seconds: `python gpus.py [SECONDS]`.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import trio

log = logging.getLogger(__name__)

POLL_SECONDS = 1
ANSWER_SECONDS = 5
# The driver may be loaded after the reporter has started.
DRIVER_RETRY_SECONDS = 60

MIB = 1024 * 1024
MEMORY_STEP = 16 * MIB
UTILISATION_STEP = 5
# A container hides other processes, so a device also counts as busy from these thresholds up.
# An idle device stays under both, and even an empty CUDA context takes more memory.
BUSY_MEMORY = 256 * MIB
BUSY_UTILISATION = 20

Fields = dict[str, Any]
Result = TypeVar("Result")


async def _in_thread(function: Callable[[], Result], limiter: trio.CapacityLimiter) -> Result:
    """A call that hangs goes on holding `limiter`, so later calls start no more threads."""
    with trio.fail_after(ANSWER_SECONDS):
        return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)


class _Device:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml = nvml
        self._index = index
        self.facts: Fields = {}
        self.use: Fields = {"failed": 1}
        self.tried = False

    async def poll(self, changed: Callable[[], None]) -> None:
        """Each device has its own task and thread, so one that hangs holds up no other."""
        limiter = trio.CapacityLimiter(1)
        while True:
            try:
                self.facts, self.use = await _in_thread(self._read, limiter)
            except (self._nvml.NVMLError, trio.TooSlowError) as error:
                if not self.use["failed"] or not self.tried:
                    log.warning("GPU %d is not offered: %s", self._index, str(error) or "it hangs")
                self.use = {"failed": 1}
            self.tried = True
            changed()
            # Poll at the same instants as the other devices, so their changes go in one frame.
            await trio.sleep(POLL_SECONDS - trio.current_time() % POLL_SECONDS)

    def _optional(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """None if a healthy device or an old driver does not support the query, as under MIG."""
        nvml = self._nvml
        try:
            return function(*arguments)
        except nvml.NVMLError as error:
            if error.value not in (
                nvml.NVML_ERROR_NOT_SUPPORTED,
                nvml.NVML_ERROR_NO_PERMISSION,
                nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            ):
                raise
        return None

    def _read(self) -> tuple[Fields, Fields]:
        nvml, optional = self._nvml, self._optional
        handle = nvml.nvmlDeviceGetHandleByIndex(self._index)
        facts = self.facts or {
            "model": nvml.nvmlDeviceGetName(handle),
            "uuid": nvml.nvmlDeviceGetUUID(handle),
        }
        # Only the second version leaves out what the driver reserves for itself.
        memory = optional(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
        memory = memory or optional(nvml.nvmlDeviceGetMemoryInfo, handle)
        rates = optional(nvml.nvmlDeviceGetUtilizationRates, handle)
        busy = bool(optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle))
        use = {"failed": 0}
        if rates:
            use["util"] = round(rates.gpu / UTILISATION_STEP) * UTILISATION_STEP
            busy = busy or rates.gpu >= BUSY_UTILISATION
        if memory:
            facts = facts | {"mem_total": memory.total}
            use["mem_used"] = memory.used // MEMORY_STEP * MEMORY_STEP
            if not busy and memory.used >= BUSY_MEMORY:
                displays = optional(nvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
                for_display = sum(process.usedGpuMemory or 0 for process in displays)
                busy = memory.used - for_display >= BUSY_MEMORY
        return facts, use | {"busy": int(busy)}


def _fields(devices: list[_Device]) -> tuple[Fields, Fields]:
    const: Fields = {"gpus": len(devices)}
    dynamic: Fields = {}
    for index, device in enumerate(devices):
        const |= {f"gpu{index}_{name}": value for name, value in device.facts.items()}
        dynamic |= {f"gpu{index}_{name}": value for name, value in device.use.items()}
    if models := [device.facts["model"] for device in devices if device.facts]:
        const["gpu_model"] = ", ".join(dict.fromkeys(models))
    if sizes := [device.facts["mem_total"] for device in devices if "mem_total" in device.facts]:
        const["gpu_mem_total"] = min(sizes)
    return const, dynamic


async def report_gpus(publish: Callable[[Fields, Fields], None]) -> None:
    """Call `publish(const, dynamic)` after each poll, with empty maps while there are no GPUs."""
    try:
        import pynvml as nvml
    except ImportError:
        log.debug("no GPUs are reported: nvidia-ml-py is not installed")
        publish({}, {})
        return

    def count_devices() -> int:
        nvml.nvmlInit()
        return int(nvml.nvmlDeviceGetCount())

    while True:
        try:
            # No time limit: a driver that is not kept loaded can take many seconds to start.
            count = await trio.to_thread.run_sync(count_devices, abandon_on_cancel=True)
            break
        except nvml.NVMLError as error:
            log.debug("no GPUs are reported: %s", error)
            publish({}, {})
            await trio.sleep(DRIVER_RETRY_SECONDS)
    devices = [_Device(nvml, index) for index in range(count)]

    def changed() -> None:
        if all(device.tried for device in devices):
            publish(*_fields(devices))

    changed()
    async with trio.open_nursery() as nursery:
        for device in devices:
            nursery.start_soon(device.poll, changed)


async def _print_changes(seconds: float) -> None:
    shown: Fields | None = None

    def show(const: Fields, dynamic: Fields) -> None:
        nonlocal shown
        if shown != const | dynamic:
            shown = const | dynamic
            print(shown, flush=True)

    with trio.move_on_after(seconds):
        await report_gpus(show)


def main() -> None:
    logging.basicConfig(level=logging.DEBUG)
    trio.run(_print_changes, float(sys.argv[1]) if sys.argv[1:] else 3)


if __name__ == "__main__":
    main()
