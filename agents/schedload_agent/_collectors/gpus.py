"""NVIDIA GPUs, through NVML.

This file needs only trio and pynvml. Run it alone to see what would be reported over the next
few seconds: `python gpus.py [SECONDS]`.
"""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

import trio

log = logging.getLogger(__name__)

POLL_SECONDS = 1
ANSWER_SECONDS = 5
# A driver that is not kept loaded can take many seconds to start.
START_SECONDS = 30
# While a device fails, NVML is restarted after this long. The wait then doubles each time.
FIRST_RETRY_SECONDS = 2
# The longest wait. A host without devices always uses it, since a driver may be loaded later.
DRIVER_RETRY_SECONDS = 60
DRIVER_FILE = "/proc/driver/nvidia/version"

MIB = 1024 * 1024
MEMORY_STEP = 16 * MIB
# A larger size is a negative or unknown one, and a chooser would refuse the whole report for it.
MAX_BYTES = 2**50
UTILISATION_STEP = 5
# A container hides other processes, so a device also counts as busy from these thresholds up.
# An idle device stays under both, and even an empty CUDA context takes more memory.
BUSY_MEMORY = 256 * MIB
BUSY_UTILISATION = 20

Fields = dict[str, Any]
# Takes the const fields, the dynamic fields, and each compute process's `gpu`, `pid` and `mem`.
Publish = Callable[[Fields, Fields, list[Fields]], Awaitable[None]]


class _Reading(NamedTuple):
    facts: Fields
    use: Fields
    processes: list[Fields]
    # Why ordinary jobs cannot use the device in its present mode. Empty if they can.
    barred: str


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


def _barring_mode(nvml: Any, handle: Any) -> str:
    current_and_pending = _optional(nvml, nvml.nvmlDeviceGetMigMode, handle)
    if current_and_pending and current_and_pending[0] == nvml.NVML_DEVICE_MIG_ENABLE:
        return "in MIG mode"
    if _optional(nvml, nvml.nvmlDeviceGetComputeMode, handle) == nvml.NVML_COMPUTEMODE_PROHIBITED:
        return "set to prohibit compute work"
    return ""


def _read(nvml: Any, index: int) -> _Reading:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    facts: Fields = {
        "model": _text(nvml.nvmlDeviceGetName, handle),
        "uuid": _text(nvml.nvmlDeviceGetUUID, handle),
    }
    # Only the second version leaves out what the driver reserves for itself.
    memory = _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    memory = memory or _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _optional(nvml, nvml.nvmlDeviceGetUtilizationRates, handle)
    compute = _optional(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    processes = []
    for process in compute or []:
        processes.append({"gpu": index, "pid": process.pid})
        if (size := _size(process)) is not None:
            processes[-1]["mem"] = size // MEMORY_STEP * MEMORY_STEP
    busy, use = bool(compute), {"failed": 0}
    if rates:
        use["util"] = round(rates.gpu / UTILISATION_STEP) * UTILISATION_STEP
        busy = busy or rates.gpu >= BUSY_UTILISATION
    if memory and memory.total <= MAX_BYTES:
        facts["mem_total"], used = memory.total, memory.used
        sizes_known = compute is not None and all("mem" in process for process in processes)
        if sizes_known and _is_numa_node(nvml, handle):
            # The kernel manages such a device's memory, and keeps some in use after a job ends.
            used = sum(process.usedGpuMemory for process in compute)
        if used <= MAX_BYTES:
            use["mem_used"] = used // MEMORY_STEP * MEMORY_STEP
            if not busy and used >= BUSY_MEMORY:
                displays = _optional(nvml, nvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
                busy = used - sum(_size(process) or 0 for process in displays or []) >= BUSY_MEMORY
    return _Reading(facts, use | {"busy": int(busy)}, processes, _barring_mode(nvml, handle))


def _visible_devices(setting: str, uuids: list[str]) -> tuple[set[int], str]:
    """The devices that a value of CUDA_VISIBLE_DEVICES names, and what is wrong with it.

    An index is NVML's, which follows the PCI bus order that jobs are given in CUDA_DEVICE_ORDER.
    """
    visible: set[int] = set()
    entries = setting.rstrip(", ")
    for entry in map(str.strip, entries.split(",") if entries else []):
        named = []
        if number := re.match(r"\+?[0-9]+", entry):  # CUDA ignores what follows the digits.
            named = [index for index in range(len(uuids)) if index == int(number[0])]
        elif entry.startswith("GPU-"):
            named = [index for index, uuid in enumerate(uuids) if uuid.startswith(entry)]
            if not named and not all(uuids):
                continue  # It may name a device that has never answered.
        if len(named) != 1:
            return visible, f"{entry!r} does not name one GPU, so it and the rest are ignored"
        if named[0] in visible:
            return set(), f"{entry!r} names a GPU twice, which hides them all"
        visible.add(named[0])
    return visible, ""


class _Warning:
    """Logs a state when it begins or changes, however often it is seen."""

    def __init__(self, template: str) -> None:
        self._template = template
        self.text = ""

    def set(self, text: str) -> None:
        if text and text != self.text:
            log.warning(self._template, text)
        self.text = text


class _Device:
    def __init__(self, index: int) -> None:
        self._index = index
        # A call that hangs keeps this limiter, so no second thread is started.
        self._limiter = trio.CapacityLimiter(1)
        self.reading = _Reading({}, {}, [], "")
        self.fault = _Warning(f"GPU {index} is not offered: %s")
        self.withheld = _Warning(f"GPU {index} is %s, so it is not offered")
        self.polled = trio.Event()
        self.polled.set()

    @property
    def in_call(self) -> bool:
        return not self.polled.is_set() or self._limiter.borrowed_tokens > 0

    def start_poll(self, nvml: Any, nursery: trio.Nursery) -> None:
        self.polled = trio.Event()
        nursery.start_soon(self._poll, nvml)

    async def _poll(self, nvml: Any) -> None:
        try:
            with trio.fail_after(ANSWER_SECONDS):
                self.reading = await trio.to_thread.run_sync(
                    _read, nvml, self._index, abandon_on_cancel=True, limiter=self._limiter
                )
            self.fault.set("")
        except Exception as error:  # The binding raises more than NVMLError.
            reason = "it hangs" if isinstance(error, trio.TooSlowError) else str(error)
            # Keep the first reason, so that a device whose errors alternate is logged once.
            self.fault.set(self.fault.text or reason or repr(error))
            self.mark_failed()
        self.polled.set()

    def mark_failed(self) -> None:
        self.reading = self.reading._replace(use={"failed": 1}, processes=[])


class _Collector:
    """Polls the devices, and restarts NVML while one fails.

    NVML finds its devices when it is initialised, so only a restart sees a driver that was
    reloaded or a device that was reset.
    """

    def __init__(self, nvml: Any, publish: Publish) -> None:
        self._nvml = nvml
        self._publish = publish
        self._initialised = False
        self._devices: list[_Device] | None = None  # None until NVML has first counted them.
        self._problem = _Warning("no GPUs are offered: %s")
        self._bad_setting = _Warning("CUDA_VISIBLE_DEVICES: %s")

    async def run(self, nursery: trio.Nursery) -> None:
        wait: float = FIRST_RETRY_SECONDS
        while True:
            await self._restart()
            devices = self._devices
            restart_at = trio.current_time() + (wait if devices else DRIVER_RETRY_SECONDS)
            wait = min(2 * wait, DRIVER_RETRY_SECONDS)
            if self._problem.text or not devices:
                await self._report()
                await trio.sleep_until(restart_at)
                continue
            while True:
                await self._poll(devices, nursery)
                if not any(device.fault.text for device in devices):
                    wait = FIRST_RETRY_SECONDS
                    restart_at = trio.current_time() + wait
                # Shutting NVML down would free what a call in another thread is using.
                elif trio.current_time() >= restart_at and not any(d.in_call for d in devices):
                    break

    async def _poll(self, devices: list[_Device], nursery: trio.Nursery) -> None:
        """Each device has its own thread, and a slow one's answer goes in a later report."""
        end = trio.current_time() + POLL_SECONDS
        ready = [device for device in devices if not device.in_call]
        for device in ready:
            device.start_poll(self._nvml, nursery)
        with trio.move_on_at(end):
            for device in ready:
                await device.polled.wait()
        if all(device.reading.use for device in devices):
            await self._report()
        await trio.sleep_until(end)

    async def _restart(self) -> None:
        async def report_hang() -> None:
            await trio.sleep(START_SECONDS)
            self._fail_all("the NVIDIA driver does not answer")
            await self._report()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(report_hang)
            try:
                count = await trio.to_thread.run_sync(self._count_afresh, abandon_on_cancel=True)
            except Exception as error:
                log.debug("NVML did not start: %s", error)
                self._fail_all(self._problem_from(error))
            else:
                self._problem.set("")
                if self._devices is None or count != len(self._devices):
                    self._devices = [_Device(index) for index in range(count)]
            nursery.cancel_scope.cancel()

    def _count_afresh(self) -> int:
        if self._initialised:
            self._initialised = False
            with suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()
        self._nvml.nvmlInit()
        self._initialised = True
        return int(self._nvml.nvmlDeviceGetCount())

    def _problem_from(self, error: Exception) -> str:
        """Describe why NVML did not start. The text is empty on an ordinary host without GPUs."""
        nvml, code = self._nvml, getattr(error, "value", None)
        if code in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return "the NVIDIA driver is no longer loaded" if self._devices else ""
        if code == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            # The binding never unloads the library, so a newer one needs a new process.
            return (
                "the NVIDIA driver's and library's versions differ;"
                " reboot, or reload the driver and restart slreportd"
            )
        return f"the NVIDIA driver cannot be used: {error}"[:200]

    def _fail_all(self, problem: str) -> None:
        """The devices stay listed, so that requests for them wait and are not refused."""
        self._problem.set(problem)
        for device in self._devices or []:
            device.mark_failed()

    def _withhold(self, devices: list[_Device]) -> None:
        visible = set(range(len(devices)))
        if devices and (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            uuids = [device.reading.facts.get("uuid", "") for device in devices]
            visible, fault = _visible_devices(setting, uuids)
            self._bad_setting.set(fault)
        hidden = "not in the reporter's CUDA_VISIBLE_DEVICES"
        for index, device in enumerate(devices):
            device.withheld.set(device.reading.barred if index in visible else hidden)

    async def _report(self) -> None:
        devices = self._devices or []
        self._withhold(devices)
        const: Fields = {} if self._devices is None else {"gpus": len(devices)}
        dynamic: Fields = {"gpu_problem": self._problem.text} if self._problem.text else {}
        for index, device in enumerate(devices):
            const |= {f"gpu{index}_{name}": value for name, value in device.reading.facts.items()}
            dynamic |= {f"gpu{index}_{name}": value for name, value in device.reading.use.items()}
            if device.withheld.text:
                const[f"gpu{index}_withheld"] = device.withheld.text
                dynamic[f"gpu{index}_failed"] = 1
        offered = [device.reading.facts for device in devices if not device.withheld.text]
        if models := [facts["model"] for facts in offered if facts]:
            const["gpu_model"] = ", ".join(dict.fromkeys(models))
        if sizes := [facts["mem_total"] for facts in offered if "mem_total" in facts]:
            const["gpu_mem_total"] = min(sizes)
        processes = [process for device in devices for process in device.reading.processes]
        await self._publish(const, dynamic, processes)


async def report_gpus(publish: Publish) -> None:
    """Call `publish` after each poll, and after each attempt that finds no GPUs."""
    try:
        import pynvml as nvml
    except ImportError:
        problem = "an NVIDIA driver is loaded, but slreportd needs `pip install nvidia-ml-py`"
        has_driver = os.path.exists(DRIVER_FILE)
        if has_driver:
            log.warning("no GPUs are offered: %s", problem)
        else:
            log.debug("no GPUs are reported: nvidia-ml-py is not installed")
        await publish({}, {"gpu_problem": problem} if has_driver else {}, [])
        return
    async with trio.open_nursery() as nursery:
        await _Collector(nvml, publish).run(nursery)


async def _print_changes(seconds: float) -> None:
    shown: list[Fields] = []

    async def show(const: Fields, dynamic: Fields, processes: list[Fields]) -> None:
        nonlocal shown
        if shown != (lines := [const | dynamic, *processes]):
            shown = lines
            print(*lines, sep="\n", flush=True)

    with trio.move_on_after(seconds):
        await report_gpus(show)


if __name__ == "__main__":
    logging.basicConfig(level=logging.DEBUG)
    trio.run(_print_changes, float(sys.argv[1]) if sys.argv[1:] else 3)
