"""Polling NVIDIA GPUs through NVML, and starting that again when it fails.

To see what would be reported: `python -m schedload_agent._collectors.gpus [SECONDS]`.
"""

from __future__ import annotations

import glob
import logging
import os
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio

from schedload_agent._collectors.gpu_reading import POLL_SECONDS, Fields, Reading, read_device

log = logging.getLogger(__name__)

ANSWER_SECONDS = 5
# A driver that is not kept loaded can take many seconds to start.
START_SECONDS = 30
# While a device fails, NVML is restarted after this long. The wait then doubles each time.
FIRST_RETRY_SECONDS = 2
# The longest wait. A host without devices always uses it, since a driver may be loaded later.
DRIVER_RETRY_SECONDS = 60
DRIVER_FILE = "/proc/driver/nvidia/version"
DEVICE_FILES = ("/dev/nvidiactl", "/dev/nvidia[0-9]*")
# A job's end waits this long for its devices to be read again.
PROMPT_SECONDS = 0.5
# Utilisation is an average over up to a second, so it outlasts the job that caused it.
AFTERGLOW_SECONDS = 2

# Takes the const fields, the dynamic fields, and each compute process's `gpu`, `pid`, `mem`
# and `util`.
Publish = Callable[[Fields, Fields, list[Fields]], Awaitable[None]]


class Prompt:
    """Lets the end of a job bring the next poll forward."""

    def __init__(self) -> None:
        self.is_polling = False
        self.is_wanted, self.is_read = trio.Event(), trio.Event()
        # By device, when a job last left it.
        self.left_at: dict[int, float] = {}

    async def read_again(self, indexes: list[int]) -> None:
        """Return once a poll that began after this call has been published."""
        if self.is_polling:
            self.left_at |= dict.fromkeys(indexes, trio.current_time())
            self.is_wanted.set()
            with trio.move_on_after(PROMPT_SECONDS):
                await self.is_read.wait()


def _missing_device_files() -> str:
    """NVML makes them through a setuid program, which the reporter's unit forbids."""
    if not os.path.exists(DRIVER_FILE) or all(map(glob.glob, DEVICE_FILES)):
        return ""
    return (
        "the NVIDIA driver is loaded, but /dev/nvidia* is missing;"
        " run nvidia-smi once as root, and enable nvidia-persistenced to have that done at boot"
    )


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
        self.reading = Reading({}, {}, [], "")
        self.fault = _Warning(f"GPU {index} is not offered: %s")
        self.withheld = _Warning(f"GPU {index} is %s, so it is not offered")
        self.polled = trio.Event()
        self.polled.set()

    @property
    def in_call(self) -> bool:
        return not self.polled.is_set() or self._limiter.borrowed_tokens > 0

    def start_poll(self, nvml: Any, nursery: trio.Nursery, prompt: Prompt) -> None:
        self.polled = trio.Event()
        quiet_since = trio.current_time() - AFTERGLOW_SECONDS
        nursery.start_soon(
            self._poll, nvml, prompt.left_at.get(self._index, quiet_since) > quiet_since
        )

    async def _poll(self, nvml: Any, was_just_left: bool) -> None:
        try:
            with trio.fail_after(ANSWER_SECONDS):
                self.reading = await trio.to_thread.run_sync(
                    read_device,
                    nvml,
                    self._index,
                    was_just_left,
                    abandon_on_cancel=True,
                    limiter=self._limiter,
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

    def __init__(self, nvml: Any, publish: Publish, prompt: Prompt) -> None:
        self._nvml, self._prompt = nvml, prompt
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
            self._prompt.is_polling = bool(devices and not self._problem.text)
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
        end, prompt = trio.current_time() + POLL_SECONDS, self._prompt
        is_read, prompt.is_read, prompt.is_wanted = prompt.is_read, trio.Event(), trio.Event()
        ready = [device for device in devices if not device.in_call]
        for device in ready:
            device.start_poll(self._nvml, nursery, prompt)
        with trio.move_on_at(end):
            for device in ready:
                await device.polled.wait()
        if all(device.reading.use for device in devices):
            await self._report()
        is_read.set()
        with trio.move_on_at(end):
            await prompt.is_wanted.wait()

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
                self._problem.set("" if count else _missing_device_files())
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
        if code != nvml.NVML_ERROR_LIBRARY_NOT_FOUND and (problem := _missing_device_files()):
            return problem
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
        if any(device.reading.is_unified for device in devices):
            const["gpu_unified"] = 1
        if sizes := [facts["mem_total"] for facts in offered if "mem_total" in facts]:
            const["gpu_mem_total"] = min(sizes)
        processes = [process for device in devices for process in device.reading.processes]
        await self._publish(const, dynamic, processes)


async def report_gpus(publish: Publish, prompt: Prompt | None = None) -> None:
    """Call `publish` after each poll, and after each attempt that finds no GPUs."""
    import pynvml as nvml  # Only here, so that a fake host does not load it.

    async with trio.open_nursery() as nursery:
        await _Collector(nvml, publish, prompt or Prompt()).run(nursery)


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
