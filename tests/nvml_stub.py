"""A stand-in for libnvidia-ml.so.1, which the real nvidia-ml-py calls as it would the library.

Every call reads the file `state`, which tests/nvml.py writes. That module also copies this one
beside it as pynvml.py, so that a process with that folder on its path gets the stand-in.
"""

import ctypes
import json
import sys
import time
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED = 0, 1, 2, 3
NOT_FOUND, INSUFFICIENT_SIZE, ARGUMENT_VERSION_MISMATCH, UNKNOWN = 6, 7, 25, 999
NOT_AVAILABLE = 2**64 - 1
# The size of nvmlMemory_v2_t, and its version.
MEMORY_V2 = 40 | 2 << 24


class Failure(Exception):
    """Its argument is an NVML error code."""


def target(pointer, kind):
    return ctypes.cast(pointer, ctypes.POINTER(kind)).contents


def put(pointer, number):
    target(pointer, ctypes.c_uint).value = number


def put_text(buffer, text):
    buffer.value = text.encode(errors="surrogateescape")


class Library:
    """Each C function `nvmlX` is the method `X`. A handle is the device's index plus one."""

    def __init__(self, folder, binding):
        self._folder, self._binding = Path(folder), binding
        self._initialisations, self._found, self._hanging = 0, None, []

    def __getattr__(self, symbol):
        if not symbol.startswith("nvml"):
            raise AttributeError(symbol)
        method = getattr(self, symbol.removeprefix("nvml"))

        def call(*arguments):
            try:
                return method(*arguments) or SUCCESS
            except Failure as failure:
                return failure.args[0]

        return call

    def _record(self, event):
        with open(self._folder / "events", "a") as events:
            events.write(event + "\n")

    def _traits(self, subject):
        state = json.loads((self._folder / "state").read_text())
        if subject != "driver" and state["driver"]["generation"] != self._found["generation"]:
            raise Failure(UNKNOWN)
        return state[str(subject)]

    def _ask(self, subject, query):
        """Hang for as long as the test wants. Then fail as it wants, or return the traits."""
        self._hanging.append(subject)
        try:
            while (traits := self._traits(subject))["hangs"]:
                time.sleep(0.005)
        finally:
            self._hanging.remove(subject)
        if query in traits["errors"]:
            raise Failure(traits["errors"][query])
        return traits

    def _ask_device(self, handle, query):
        index = (ctypes.cast(handle, ctypes.c_void_p).value or 0) - 1
        if not self._initialisations:
            raise Failure(UNINITIALIZED)
        if not 0 <= index < self._found["count"]:
            raise Failure(INVALID_ARGUMENT)
        return self._ask(index, query)

    def ErrorString(self, code):
        return b"Stub Error"

    def InitWithFlags(self, flags):
        self._record("init")
        driver = self._ask("driver", "init")
        # As in NVML, only the first of several initialisations finds the devices.
        if not self._initialisations:
            self._found = driver
        self._initialisations += 1

    def Shutdown(self):
        self._record("shutdown during a call" if self._hanging else "shutdown")
        if not self._initialisations:
            raise Failure(UNINITIALIZED)
        self._initialisations -= 1

    def DeviceGetCount_v2(self, count):
        if not self._initialisations:
            raise Failure(UNINITIALIZED)
        put(count, self._found["count"])
        self._ask("driver", "count")

    def DeviceGetHandleByIndex_v2(self, index, handle):
        self._record(f"handle {index.value}")
        target(handle, ctypes.c_void_p).value = index.value + 1
        self._ask_device(index.value + 1, "handle")

    def DeviceGetName(self, handle, buffer, size):
        put_text(buffer, self._ask_device(handle, "name")["name"])

    def DeviceGetUUID(self, handle, buffer, size):
        put_text(buffer, self._ask_device(handle, "uuid")["uuid"])

    def DeviceGetMemoryInfo(self, handle, pointer):
        gpu, memory = (
            self._ask_device(handle, "memory"),
            target(pointer, self._binding.c_nvmlMemory_t),
        )
        memory.total, memory.used = gpu["total"], gpu["used"] + gpu["reserved"]
        memory.free = memory.total - memory.used

    def DeviceGetMemoryInfo_v2(self, handle, pointer):
        self._ask_device(handle, "memory_v2")
        gpu, memory = (
            self._ask_device(handle, "memory"),
            target(pointer, self._binding.c_nvmlMemory_v2_t),
        )
        if memory.version != MEMORY_V2:
            raise Failure(ARGUMENT_VERSION_MISMATCH)
        memory.total, memory.used, memory.reserved = gpu["total"], gpu["used"], gpu["reserved"]
        memory.free = memory.total - memory.used - memory.reserved

    def DeviceGetUtilizationRates(self, handle, rates):
        gpu = self._ask_device(handle, "util")
        if gpu["mig"]:
            raise Failure(NOT_SUPPORTED)
        target(rates, self._binding.c_nvmlUtilization_t).gpu = gpu["util"]

    def DeviceGetMigMode(self, handle, current, pending):
        gpu = self._ask_device(handle, "mig")
        put(current, gpu["mig"])
        put(pending, gpu["mig"] or gpu["mig_pending"])

    def DeviceGetComputeMode(self, handle, mode):
        put(mode, self._ask_device(handle, "compute_mode")["compute_mode"])

    def DeviceGetNumaNodeId(self, handle, node):
        number = self._ask_device(handle, "numa_node")["numa_node"]
        if number is None:
            raise Failure(NOT_SUPPORTED)
        put(node, number)

    def _list_processes(self, kind, handle, count, rows):
        processes = self._ask_device(handle, kind)[kind]
        put(count, len(processes))
        if len(processes) > len(rows or ()):
            raise Failure(INSUFFICIENT_SIZE)
        for row, (pid, size) in zip(rows or (), processes.items(), strict=False):
            row.pid, row.usedGpuMemory = int(pid), NOT_AVAILABLE if size is None else size

    def DeviceGetComputeRunningProcesses_v3(self, *arguments):
        self._list_processes("compute", *arguments)

    def DeviceGetGraphicsRunningProcesses_v3(self, *arguments):
        self._list_processes("graphics", *arguments)

    def DeviceGetMPSComputeRunningProcesses_v3(self, *arguments):
        self._list_processes("mps", *arguments)

    def DeviceGetProcessUtilization(self, handle, rows, count, since):
        utils = self._ask_device(handle, "utils")["utils"]
        put(count, len(utils))
        if not utils or rows is None:
            raise Failure(INSUFFICIENT_SIZE if utils else NOT_FOUND)
        for row, (pid, util) in zip(rows, utils.items(), strict=True):
            row.pid, row.smUtil = int(pid), util

    def SystemGetProcessName(self, pid, buffer, size):
        if not (name := self._traits("driver")["names"].get(str(pid.value))):
            raise Failure(NOT_FOUND)
        put_text(buffer, name)


def load_binding(folder):
    """A new copy of the real pynvml, whose library is the stand-in."""
    spec = PathFinder.find_spec("pynvml", [one for one in sys.path if one != str(folder)])
    # pynvml looks itself up by name as it loads.
    binding = sys.modules["pynvml"] = module_from_spec(spec)
    spec.loader.exec_module(binding)
    binding.nvmlLib = Library(folder, binding)
    return binding


if __name__ == "pynvml":
    load_binding(Path(__file__).parent)
