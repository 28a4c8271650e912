"""The GPU collector, against pynvml with its calls into the driver replaced."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest
import trio

from schedload._model.fields import check_fields
from schedload_agent._collectors import gpus
from tests.agent.waiting import PATIENCE, until

MIB, GIB = 1024**2, 1024**3
RESERVED = 500 * MIB


class Gpu:
    def __init__(self, index):
        self.name, self.uuid, self.total = "NVIDIA H100", f"GPU-{index}", 80 * GIB
        self.used = self.util = self.calls = 0
        self.compute, self.graphics = [], []
        self.errors = {}
        self.answering = threading.Event()
        self.answering.set()

    def answer(self, what, value):
        if code := self.errors.get(what):
            raise pynvml.NVMLError(code)
        return value

    def handle(self):
        self.calls += 1
        self.answering.wait(PATIENCE)
        return self.answer("handle", self)

    def memory(self, version=None):
        used = self.answer("memory_v2", self.used) if version else self.used + RESERVED
        return self.answer("memory", SimpleNamespace(total=self.total, used=used))


class Driver:
    def __init__(self, monkeypatch, nursery):
        self.gpus = [Gpu(index) for index in range(4)]
        self.fields = None
        self._nursery = nursery
        monkeypatch.setattr(gpus, "POLL_SECONDS", 0.01)
        monkeypatch.setattr(pynvml, "nvmlErrorString", lambda code: f"error {code}")
        # A copy for each test: a thread that an earlier test abandoned may still make calls.
        self.nvml = SimpleNamespace(**vars(pynvml))
        monkeypatch.setitem(sys.modules, "pynvml", self.nvml)
        for name, stand_in in {
            "Init": lambda: None,
            "DeviceGetCount": lambda: len(self.gpus),
            "DeviceGetHandleByIndex": lambda index: self.gpus[index].handle(),
            "DeviceGetName": lambda gpu: gpu.name,
            "DeviceGetUUID": lambda gpu: gpu.uuid,
            "DeviceGetMemoryInfo": Gpu.memory,
            "DeviceGetUtilizationRates": lambda g: g.answer("util", SimpleNamespace(gpu=g.util)),
            "DeviceGetComputeRunningProcesses": lambda gpu: gpu.answer("compute", gpu.compute),
            "DeviceGetGraphicsRunningProcesses": lambda gpu: gpu.graphics,
        }.items():
            setattr(self.nvml, f"nvml{name}", stand_in)

    async def start(self):
        self._nursery.start_soon(gpus.report_gpus, self._publish)
        await until(lambda: self.fields is not None)
        return self.fields

    def _publish(self, const, dynamic):
        self.fields = check_fields(const | dynamic)

    def failed(self):
        return [self.fields[f"gpu{index}_failed"] for index in range(4)]


@pytest.fixture
def driver(monkeypatch, nursery):
    return Driver(monkeypatch, nursery)


async def test_each_device_is_described(driver):
    driver.gpus[1].name, driver.gpus[1].total = "NVIDIA L4", 24 * GIB
    driver.gpus[1].used, driver.gpus[1].util = GIB + 5, 73
    fields = await driver.start()
    assert (fields["gpus"], fields["gpu_mem_total"]) == (4, 24 * GIB)
    assert fields["gpu_model"] == "NVIDIA H100, NVIDIA L4"
    assert {name[5:]: value for name, value in fields.items() if name.startswith("gpu1_")} == {
        "model": "NVIDIA L4",
        "uuid": "GPU-1",
        "mem_total": 24 * GIB,
        "mem_used": GIB,
        "util": 75,
        "busy": 1,
        "failed": 0,
    }


def using(size):
    return [SimpleNamespace(pid=7, usedGpuMemory=size)]


@pytest.mark.parametrize(
    ("traits", "busy"),
    [
        ({}, 0),
        ({"compute": using(None)}, 1),
        ({"used": 900 * MIB, "graphics": using(850 * MIB), "util": 3}, 0),
        ({"used": 9 * GIB, "graphics": using(850 * MIB)}, 1),
        ({"used": 500 * MIB}, 1),
        ({"util": 90, "errors": {"compute": pynvml.NVML_ERROR_NO_PERMISSION}}, 1),
        ({"errors": {"util": pynvml.NVML_ERROR_NOT_SUPPORTED}}, 0),
        ({"errors": {"memory": pynvml.NVML_ERROR_NOT_SUPPORTED}}, 0),
        ({"used": -RESERVED, "errors": {"memory_v2": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND}}, 0),
    ],
    ids=[
        "idle",
        "compute process",
        "idle display",
        "display and hidden job",
        "hidden context",
        "processes refused",
        "MIG",
        "unified memory",
        "old driver",
    ],
)
async def test_busy_means_real_use(driver, traits, busy):
    vars(driver.gpus[0]).update(traits)
    fields = await driver.start()
    assert (fields["gpu0_busy"], fields["gpu0_failed"]) == (busy, 0)


@pytest.mark.parametrize("call", ["handle", "memory", "util"])
async def test_one_failed_gpu_of_four_leaves_three_on_offer(driver, call, caplog):
    driver.gpus[2].errors[call] = pynvml.NVML_ERROR_GPU_IS_LOST
    assert (await driver.start())["gpus"] == 4
    assert driver.failed() == [0, 0, 1, 0]
    await until(lambda: driver.gpus[2].calls > 3)
    assert caplog.text.count("GPU 2 is not offered") == 1
    driver.gpus[2].errors.clear()
    await until(lambda: driver.failed() == [0, 0, 0, 0])


async def test_a_hung_gpu_holds_up_no_other_and_gathers_no_threads(driver, monkeypatch):
    monkeypatch.setattr(gpus, "ANSWER_SECONDS", 0.05)
    driver.gpus[0].answering.clear()
    await driver.start()
    driver.gpus[3].util = 100
    await until(lambda: driver.failed() == [1, 0, 0, 0] and driver.fields["gpu3_busy"])
    await trio.sleep(0.15)
    await until(lambda: driver.gpus[0].calls)
    assert driver.gpus[0].calls == 1
    driver.gpus[0].answering.set()
    await until(lambda: driver.failed() == [0, 0, 0, 0])


async def test_a_driver_that_is_loaded_later_is_found(driver, monkeypatch):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    driver.nvml.nvmlInit = no_driver
    monkeypatch.setattr(gpus, "DRIVER_RETRY_SECONDS", 0.01)
    assert await driver.start() == {}
    driver.nvml.nvmlInit = lambda: None
    await until(lambda: driver.fields.get("gpus") == 4)


async def test_without_pynvml_there_are_no_gpu_fields(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert await driver.start() == {}


def test_the_file_runs_alone(tmp_path):
    (tmp_path / "pynvml.py").write_text("raise ImportError")
    (tmp_path / "schedload.py").write_text("raise ImportError")
    argv = [sys.executable, gpus.__file__, "0.1"]
    assert subprocess.check_output(argv, env={"PYTHONPATH": str(tmp_path)}) == b"{}\n"


def test_the_manuals_command_prints_what_would_be_reported(tmp_path):
    (tmp_path / "pynvml.py").write_text("def nvmlInit(): pass\ndef nvmlDeviceGetCount(): return 0")
    argv = [sys.executable, "-m", "schedload_agent._gpus", "60"]
    assert subprocess.check_output(argv, cwd=tmp_path) == b"{'gpus': 0}\n"
