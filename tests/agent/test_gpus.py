"""The GPU collector, against the real nvidia-ml-py over a stub library."""

import os
import shutil
import subprocess
import sys

import pynvml
import pytest
import trio

from schedload._model.fields import check_fields
from schedload_agent._collectors import gpus
from tests.agent.waiting import PATIENCE, until
from tests.nvml import GIB, MIB, Nvml

LOST = pynvml.NVML_ERROR_GPU_IS_LOST
NO_DRIVER = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
HIDDEN = "not in the reporter's CUDA_VISIBLE_DEVICES"


class Collector:
    def __init__(self, nursery):
        self.fields = None
        self.history = []
        self._nursery, self.prompt = nursery, gpus.Prompt()

    async def start(self):
        self._nursery.start_soon(gpus.report_gpus, self._publish, self.prompt)
        await until(lambda: self.fields is not None)
        return self.fields

    async def _publish(self, const, dynamic, processes):
        self.const, self.processes = const, processes
        self.fields = check_fields(const | dynamic)
        self.history.append(self.fields)

    async def polls(self, count):
        enough = len(self.history) + count
        await until(lambda: len(self.history) >= enough)

    def each(self, name):
        return [self.fields.get(f"gpu{index}_{name}") for index in range(self.fields["gpus"])]


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    nvml = Nvml(tmp_path / "nvml")
    nvml.load_here(monkeypatch)
    yield nvml
    for subject in (nvml.driver, *nvml.gpus):
        subject.set(hangs=False)


@pytest.fixture
def collector(nursery, monkeypatch):
    for name in ("POLL_SECONDS", "FIRST_RETRY_SECONDS", "DRIVER_RETRY_SECONDS"):
        monkeypatch.setattr(gpus, name, 0.01)
    for name in ("ANSWER_SECONDS", "START_SECONDS"):
        monkeypatch.setattr(gpus, name, PATIENCE)
    return Collector(nursery)


async def test_each_device_is_described(nvml, collector):
    nvml.gpus[1].set(name="NVIDIA L4", uuid="GPU-1", total=24 * GIB, used=GIB + 5, util=73)
    fields = await collector.start()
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


@pytest.mark.parametrize(
    ("traits", "busy"),
    [
        ({}, 0),
        ({"compute": {7: None}}, 1),
        ({"used": 900 * MIB, "graphics": {7: 850 * MIB}, "util": 3}, 0),
        ({"used": 900 * MIB, "graphics": {7: 50 * MIB, 8: 400 * MIB, 9: 400 * MIB}}, 0),
        ({"used": 9 * GIB, "graphics": {7: 850 * MIB}}, 1),
        ({"used": 500 * MIB}, 1),
        ({"util": 90, "errors": {"compute": pynvml.NVML_ERROR_NO_PERMISSION}}, 1),
        ({"errors": {"util": pynvml.NVML_ERROR_NOT_SUPPORTED}}, 0),
        ({"errors": {"memory": pynvml.NVML_ERROR_NOT_SUPPORTED}}, 0),
        ({"reserved": 0, "errors": {"memory_v2": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND}}, 0),
    ],
    ids=[
        "idle",
        "compute process",
        "idle display",
        "several display processes",
        "display and hidden job",
        "hidden context",
        "processes refused",
        "no utilisation",
        "unified memory",
        "old driver",
    ],
)
async def test_busy_means_real_use(nvml, collector, traits, busy):
    nvml.gpus[0].set(**traits)
    fields = await collector.start()
    assert (fields["gpu0_busy"], fields["gpu0_failed"]) == (busy, 0)


@pytest.mark.parametrize("call", ["handle", "memory", "util"])
async def test_one_failed_gpu_of_four_leaves_three_on_offer(nvml, collector, call, caplog):
    nvml.gpus[2].set(errors={call: LOST})
    assert (await collector.start())["gpus"] == 4
    assert collector.each("failed") == [0, 0, 1, 0]
    await until(lambda: nvml.calls("handle 2") > 3)
    assert caplog.text.count("GPU 2 is not offered") == 1
    nvml.gpus[2].set(errors={})
    await until(lambda: collector.each("failed") == [0, 0, 0, 0])


async def test_a_hung_gpu_holds_up_no_other_and_gathers_no_threads(nvml, collector, monkeypatch):
    monkeypatch.setattr(gpus, "ANSWER_SECONDS", 0.05)
    nvml.gpus[0].set(hangs=True)
    await collector.start()
    nvml.gpus[3].set(util=100)
    await until(lambda: collector.each("failed") == [1, 0, 0, 0] and collector.fields["gpu3_busy"])
    await until(lambda: nvml.calls("handle 0"))
    await collector.polls(20)
    assert (nvml.calls("handle 0"), nvml.calls("shutdown during a call")) == (1, 0)
    nvml.gpus[0].set(hangs=False)
    await until(lambda: collector.each("failed") == [0, 0, 0, 0])


@pytest.mark.parametrize(
    ("traits", "reason"),
    [({"mig": True}, "in MIG mode"), ({"compute_mode": 2}, "set to prohibit compute work")],
)
async def test_a_device_is_withheld_while_its_mode_bars_jobs(
    nvml, collector, caplog, traits, reason
):
    nvml.gpus[2].set(name="NVIDIA A30", total=24 * GIB, used=GIB)
    assert (await collector.start())["gpu_model"] == "NVIDIA H100, NVIDIA A30"
    nvml.gpus[2].set(**traits)
    await until(lambda: collector.each("failed") == [0, 0, 1, 0])
    await collector.polls(10)
    assert collector.each("withheld") == [None, None, reason, None]
    const = collector.const
    assert (const["gpu2_withheld"], const["gpu2_uuid"]) == (reason, nvml.gpus[2].uuid)
    assert (const["gpu2_model"], const["gpu2_mem_total"]) == ("NVIDIA A30", 24 * GIB)
    assert (const["gpu_model"], const["gpu_mem_total"]) == ("NVIDIA H100", 80 * GIB)
    assert collector.fields["gpu2_mem_used"] == GIB
    assert caplog.messages == [f"GPU 2 is {reason}, so it is not offered"]
    assert nvml.calls("init") == 1
    nvml.gpus[2].set(mig=False, compute_mode=0)
    await until(lambda: collector.each("failed") == [0, 0, 0, 0])
    assert collector.each("withheld") == [None] * 4


async def test_other_modes_withhold_nothing(nvml, collector):
    nvml.gpus[0].set(mig_pending=True)
    nvml.gpus[1].set(compute_mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    nvml.gpus[2].set(errors={"mig": pynvml.NVML_ERROR_NOT_SUPPORTED})
    nvml.gpus[3].set(errors={"numa_node": pynvml.NVML_ERROR_INVALID_ARGUMENT})
    await collector.start()
    assert collector.each("failed") == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("value", "offered", "invalid"),
    [
        ("2,3", {2, 3}, None),
        (" 3 , 01,", {1, 3}, None),
        ("1gpu,+2", {1, 2}, None),
        ("", set(), None),
        ("GPU-0002abcd-0000-1111-2222-333344445555, GPU-0000", {0, 2}, None),
        ("0,2,-1,1", {0, 2}, "-1"),
        ("1,4,2", {1}, "4"),
        ("1,,2", {1}, ""),
        ("all", set(), "all"),
        ("GPU-0001,GPU-000,GPU-0002", {1}, "GPU-000"),
        ("GPU-ffff,GPU-0002", set(), "GPU-ffff"),
        ("0,1,0", set(), "0"),
    ],
)
async def test_only_the_reporters_visible_devices_are_offered(
    nvml, collector, monkeypatch, caplog, value, offered, invalid
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    fields = await collector.start()
    await collector.polls(3)
    assert collector.each("withheld") == [None if n in offered else HIDDEN for n in range(4)]
    assert collector.each("failed") == [n not in offered for n in range(4)]
    assert ("gpu_model" in fields, "gpu_mem_total" in fields) == (bool(offered),) * 2
    warnings = [text for text in caplog.messages if text.startswith("CUDA_VISIBLE_DEVICES")]
    assert [repr(invalid) in text for text in warnings] == [True] * (invalid is not None)


async def test_a_lost_device_does_not_hide_those_listed_after_it(nvml, collector, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-0001,GPU-0002")
    nvml.gpus[1].set(errors={"handle": LOST})
    await collector.start()
    assert collector.each("failed") == [1, 1, 0, 1]
    nvml.gpus[1].set(errors={})
    await until(lambda: collector.each("failed") == [1, 0, 0, 1])


async def test_a_device_whose_name_is_not_utf8_is_offered(nvml, collector):
    nvml.gpus[0].set(name="NVIDIA \udcf8\x1bRTX")
    fields = await collector.start()
    assert (fields["gpu0_model"], fields["gpu0_failed"]) == ("NVIDIA ??RTX", 0)


async def test_any_exception_from_the_binding_fails_only_its_device(
    nvml, collector, monkeypatch, caplog
):
    binding = sys.modules["pynvml"]
    find = binding.nvmlDeviceGetHandleByIndex
    monkeypatch.setattr(binding, "nvmlDeviceGetHandleByIndex", lambda n: find(n) if n else 1 / n)
    await collector.start()
    assert collector.each("failed") == [1, 0, 0, 0]
    assert caplog.messages == ["GPU 0 is not offered: division by zero"]


async def test_sizes_that_a_chooser_would_refuse_are_left_out(nvml, collector):
    nvml.gpus[0].set(used=2**64 - MIB, compute={7: 2**64 - MIB})
    nvml.gpus[1].set(total=2**64 - 1)
    await collector.start()
    assert collector.each("mem_used") == [None, None, 0, 0]
    assert collector.processes == [{"gpu": 0, "pid": 7}]


@pytest.mark.parametrize(
    ("traits", "used", "busy"),
    [
        ({}, 0, 0),
        ({"compute": {7: GIB, 8: 2 * GIB}}, 3 * GIB, 1),
        ({"compute": {7: GIB, 8: None}}, 40 * GIB, 1),
        ({"util": 90}, 0, 1),
        ({"errors": {"compute": pynvml.NVML_ERROR_NO_PERMISSION}}, 40 * GIB, 1),
        ({"numa_node": None}, 40 * GIB, 1),
    ],
    ids=["job ended", "jobs", "size unknown", "utilised", "processes refused", "not a node"],
)
async def test_a_numa_nodes_memory_in_use_is_that_of_its_processes(
    nvml, collector, traits, used, busy
):
    nvml.gpus[0].set(**{"numa_node": 0, "used": 40 * GIB} | traits)
    fields = await collector.start()
    assert (fields["gpu0_mem_used"], fields["gpu0_busy"]) == (used, busy)


@pytest.mark.parametrize("code", [NO_DRIVER, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND])
async def test_a_driver_that_is_loaded_later_is_found(nvml, collector, caplog, code):
    nvml.driver.set(errors={"init": code})
    assert await collector.start() == {}
    nvml.driver.set(errors={})
    await until(lambda: collector.fields.get("gpus") == 4)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("errors", "words"),
    [
        ({"init": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "versions differ"),
        ({"init": pynvml.NVML_ERROR_NO_PERMISSION}, "Insufficient Permissions"),
        ({"count": pynvml.NVML_ERROR_UNKNOWN}, "Unknown Error"),
    ],
)
async def test_a_driver_that_cannot_be_used_is_a_problem(nvml, collector, caplog, errors, words):
    nvml.driver.set(errors=errors)
    fields = await collector.start()
    assert (list(fields), collector.const) == (["gpu_problem"], {})
    assert words in fields["gpu_problem"]
    await collector.polls(3)
    nvml.driver.set(errors={})
    await until(lambda: collector.fields.get("gpus") == 4)
    assert "gpu_problem" not in collector.fields
    assert caplog.messages == [f"no GPUs are offered: {fields['gpu_problem']}"]


@pytest.mark.parametrize("count", [0, 2, 4, 6])
async def test_devices_are_counted_and_read_again_after_a_reload(nvml, collector, count):
    await collector.start()
    nvml.reload_driver(count)
    for gpu in nvml.gpus:
        gpu.set(name="NVIDIA B200")
    expected = ["NVIDIA B200"] * count, [0] * count
    await until(lambda: (collector.each("model"), collector.each("failed")) == expected)
    assert f"gpu{count}_model" not in collector.fields
    nvml.reload_driver(1)
    await until(lambda: collector.each("failed") == [0])
    assert nvml.calls("shutdown") == nvml.calls("init") - 1


async def test_devices_stay_listed_as_failed_while_the_driver_is_away(nvml, collector):
    before = await collector.start()
    nvml.driver.set(errors={"init": NO_DRIVER})
    nvml.gpus[0].set(errors={"handle": LOST})
    await until(lambda: "gpu_problem" in collector.fields)
    await collector.polls(3)
    assert collector.each("failed") == [1, 1, 1, 1]
    assert collector.const.items() <= before.items()
    assert all(fields["gpus"] == 4 and fields["gpu_model"] for fields in collector.history)
    nvml.gpus[0].set(errors={})
    nvml.driver.set(errors={})
    await until(lambda: collector.fields == before)


async def test_restarts_for_a_lost_device_change_no_field(nvml, collector):
    nvml.gpus[1].set(used=GIB, compute={7: GIB})
    await collector.start()
    nvml.gpus[2].set(errors={"handle": LOST})
    await until(lambda: collector.fields["gpu2_failed"])
    lost, collector.history = collector.fields, []
    await until(lambda: nvml.calls("init") > 4)
    assert lost["gpu2_uuid"]
    assert all(fields == lost for fields in collector.history)


async def test_restarts_for_a_lost_device_grow_rarer(nvml, collector, monkeypatch):
    monkeypatch.setattr(gpus, "DRIVER_RETRY_SECONDS", 60)
    nvml.gpus[2].set(errors={"handle": LOST})
    began = trio.current_time()
    await collector.start()
    await until(lambda: nvml.calls("init") > 6)
    assert trio.current_time() - began >= gpus.FIRST_RETRY_SECONDS * (2**5 - 1)


async def test_a_restart_that_hangs_fails_the_devices_and_gathers_no_threads(
    nvml, collector, monkeypatch
):
    await collector.start()
    monkeypatch.setattr(gpus, "START_SECONDS", 0.01)
    nvml.driver.set(hangs=True)
    nvml.gpus[0].set(errors={"handle": LOST})
    await until(lambda: "does not answer" in collector.fields.get("gpu_problem", ""))
    assert collector.each("failed") == [1, 1, 1, 1]
    await until(lambda: nvml.calls("init") > 1)
    await trio.sleep(0.1)
    assert nvml.calls("init") == 2
    nvml.driver.set(hangs=False)
    await until(lambda: collector.each("failed") == [1, 0, 0, 0])
    assert "gpu_problem" not in collector.fields


def test_the_manuals_command_prints_what_would_be_reported(tmp_path, spawn):
    environment = os.environ | Nvml(tmp_path / "nvml", count=1).environment
    argv = [sys.executable, "-m", "schedload_agent._collectors.gpus", "60"]
    command = spawn(*argv, env=environment, stdout=subprocess.PIPE, text=True)
    assert command.stdout.readline().startswith("{'gpus': 1, 'gpu0_model': 'NVIDIA H100'")


@pytest.mark.parametrize("named_by", ["NVML", "/proc"])
async def test_an_mps_server_is_no_work_and_its_clients_are(
    nvml, collector, spawn, tmp_path, named_by
):
    program = shutil.copy(shutil.which("sleep"), tmp_path / "nvidia-cuda-mps-server")
    server = spawn(program, "600").pid if named_by == "/proc" else 2**30
    nvml.driver.set(names={2**30: "/usr/bin/nvidia-cuda-mps-server"})
    nvml.gpus[0].set(used=300 * MIB, compute={server: 300 * MIB})
    nvml.gpus[1].set(used=GIB, compute={server: 30 * MIB}, mps={7: 900 * MIB})
    nvml.gpus[2].set(used=9 * GIB, compute={server: 9 * GIB})  # An old one, with its clients'.
    await collector.start()
    assert collector.each("busy") == [0, 1, 1, 0]
    assert [(row["gpu"], row["pid"]) for row in collector.processes] == [(1, 7), (2, server)]


async def test_exclusive_mode_and_unified_memory_are_reported(nvml, collector):
    nvml.gpus[1].set(compute_mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    nvml.gpus[2].set(errors={"memory": pynvml.NVML_ERROR_NO_PERMISSION})
    assert "gpu_unified" not in await collector.start()
    assert collector.each("exclusive") == [None, 1, None, None]
    nvml.gpus[0].set(errors={"memory": pynvml.NVML_ERROR_NOT_SUPPORTED}, compute={7: GIB})
    await until(lambda: collector.fields.get("gpu_unified"))
    assert (collector.fields["gpu0_mem_used"], collector.fields["gpu0_failed"]) == (GIB, 0)


async def test_each_process_has_its_own_utilisation_where_they_share_a_device(nvml, collector):
    nvml.gpus[0].set(compute={7: GIB, 8: GIB}, utils={7: 61})
    nvml.gpus[1].set(compute={7: GIB, 8: GIB})
    await collector.start()
    assert [row.get("util") for row in collector.processes] == [60, 0, None, None]


@pytest.mark.parametrize("present", [[], ["nvidiactl"]])
async def test_missing_device_files_are_named_with_the_remedy(
    nvml, collector, monkeypatch, tmp_path, present
):
    monkeypatch.setattr(gpus, "DRIVER_FILE", __file__)
    files = [one.replace("/dev", str(tmp_path)) for one in gpus.DEVICE_FILES]
    monkeypatch.setattr(gpus, "DEVICE_FILES", files)
    for name in present:
        (tmp_path / name).touch()
    nvml.driver.set(**{"count": 0} if present else {"errors": {"init": NO_DRIVER}})
    problem = (await collector.start())["gpu_problem"]
    assert "/dev/nvidia* is missing" in problem and "nvidia-persistenced" in problem
    nvml.driver.set(count=4, errors={})
    await until(lambda: collector.fields.get("gpus") and "gpu_problem" not in collector.fields)


async def test_a_jobs_end_has_its_device_read_at_once_and_its_last_work_forgotten(
    nvml, collector, monkeypatch
):
    for name in ("POLL_SECONDS", "PROMPT_SECONDS", "AFTERGLOW_SECONDS"):
        monkeypatch.setattr(gpus, name, 3600)
    for gpu in nvml.gpus:
        gpu.set(used=GIB, compute={7: GIB}, util=90)
    await collector.start()
    for gpu in nvml.gpus[:3]:
        gpu.set(used=GIB * (gpu is nvml.gpus[1]), compute={})
    with trio.fail_after(PATIENCE):
        await collector.prompt.read_again([0, 1])
    assert collector.each("busy") == [0, 1, 1, 1]
