"""Jobs on GPUs: a real chooser and reporter, and the real NVML binding over a stub."""

import getpass
import os
import sys
from pathlib import Path

import pytest

import schedload
from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import gated, started
from tests.nvml import GIB, MIB, ON_THE_GPU, Nvml


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    """A T4, an A100 and two H100s."""
    nvml = Nvml(tmp_path / "nvml")
    nvml.gpus[0].set(name="Tesla T4", total=16 * GIB)
    nvml.gpus[1].set(name="NVIDIA A100-SXM4-40GB", total=40 * GIB)
    nvml.activate(monkeypatch)
    return nvml


def start(lab, field="gpu3_model"):
    lab.chooser = lab.cluster.start_chooser()
    lab.reporter, lab.client = lab.add_host("a"), lab.cluster.client()
    eventually(lambda: lab.client.get_host("a").exists(field))
    return lab


def visible(lab, *words):
    return lab.run("run", *words, "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout.strip()


def states(lab):
    return [gpu["state"] for gpu in lab.client.gpus()]


def test_a_job_and_each_line_of_a_batch_get_the_device_that_they_ask_for(nvml, idle_lab, work):
    lab = start(idle_lab)
    assert visible(lab, "--gpu-model", "a100") == "1"
    assert visible(lab, "--gpus", 2, "--gpu-mem", "50G") == "2,3"
    options = {"t4": "--gpu-model 'tesla t4'", "a100": "--gpu-mem 20G --gpu-model A100"}
    options |= {"none": "--gpus 0", "h100": "--cpus 1"}
    lines = [f"{words} -- echo $CUDA_VISIBLE_DEVICES > {name}\n" for name, words in options.items()]
    (work / "jobs").write_text("".join(lines))
    lab.run("batch", "jobs", "--gpu-model", "H100", "--gpu-mem", "1G")
    found = [(work / name).read_text() for name in options]
    assert found == ["0\n", "1\n", "\n", "2\n"]


@pytest.mark.parametrize(
    ("mode", "reason"), [({"mig": True}, "in MIG mode"), ({"compute_mode": 2}, "prohibit")]
)
def test_a_host_that_withholds_a_device_hands_out_uuids(nvml, idle_lab, mode, reason):
    nvml.gpus[0].set(**mode)
    lab = start(idle_lab)
    assert visible(lab, "--gpus", 1) == nvml.gpus[1].uuid
    assert reason in lab.run("gpus").stdout
    with pytest.raises(schedload.NoMatchError, match=reason):
        lab.client.hold(gpu_model="T4")


def test_a_reporter_offers_only_its_visible_devices(nvml, idle_lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    lab = start(idle_lab)
    assert states(lab) == ["withheld", "withheld", "free", "free"]
    assert visible(lab, "--gpus", 2) == f"{nvml.gpus[2].uuid},{nvml.gpus[3].uuid}"
    assert lab.client.capacity(gpus=1) == 2


@pytest.mark.parametrize(("code", "words"), [(18, "versions differ"), (4, "Permissions")])
def test_a_driver_that_cannot_be_used_is_in_the_log_and_in_status(nvml, idle_lab, code, words):
    nvml.driver.set(errors={"init": code})
    lab = start(idle_lab, "gpu_problem")
    assert words in lab.run("status").stdout and words in lab.reporter.log


def test_a_share_is_charged_its_own_use_and_outsiders_are_named(nvml, idle_lab):
    lab = start(idle_lab)
    share = {"gpu_mem": "10G", "gpu_model": "A100", "gpu_shared": True}
    lab.spawn("run", "--gpu-mem", "10G", "--gpu-model", "A100", "--gpu-shared", "--", *gated("j"))
    job_id, pid, _ = started("j")
    lab.client.hold(**share)
    assert lab.client.capacity(**share) == 2

    nvml.gpus[1].set(used=18 * GIB, compute={pid: 18 * GIB})
    nvml.gpus[2].set(used=GIB, compute={os.getpid(): GIB})
    # The job is charged 18G and the other hold 10G. Without attribution, the two would take 20G.
    eventually(lambda: lab.client.gpus()[1]["mem_free"] == 12 * GIB and states(lab)[2] == "busy")
    assert lab.client.capacity(**share) == 1
    _, ours, theirs, _ = lab.client.gpus()
    assert [job_id] in [hold["jobs"] for hold in ours["holds"]]
    assert [(one["pid"], one["outside"]) for one in ours["processes"]] == [(pid, False)]
    assert [(one["pid"], one["outside"]) for one in theirs["processes"]] == [(os.getpid(), True)]
    assert theirs["users"] == [getpass.getuser()]


@pytest.fixture
def h100(nvml, idle_lab, tmp_path):
    """A lab that offers one real-sized H100, and the words of a job on it."""
    nvml.gpus[3].set(name="H100 80GB HBM3", total=81559 * MIB)
    lab = start(idle_lab)

    def job(mebibytes, until, *options):
        program = [sys.executable, "-c", ON_THE_GPU, tmp_path / "nvml", mebibytes, until]
        return "--gpu-model", "HBM3", *options, "--", *program

    return lab, job


def used(lab):
    return sorted(one["mem"] // MIB for one in lab.client.gpus()[3]["processes"])


def test_jax_keeps_to_its_share_beside_a_neighbour(h100):
    lab, job = h100
    jax = lab.spawn("run", *job(0, "go", "--gpu-mem", "8G", "--gpu-shared"))
    eventually(lambda: used(lab))
    other = lab.spawn("run", *job(40_000, "go", "--gpu-mem", "40G", "--gpu-shared"))
    eventually(lambda: len(used(lab)) == 2)
    assert 7 * 1024 < used(lab)[0] <= 8 * 1024
    Path("go").touch()
    assert (jax.wait(PATIENCE), other.wait(PATIENCE)) == (0, 0)


def test_a_job_that_takes_its_neighbours_share_is_ended_and_told_why(h100):
    lab, job = h100
    with lab.client.hold(gpu_model="HBM3", gpu_mem="40G", gpu_shared=True):
        said = lab.run("run", *job(61_440, "never", "--gpu-mem", "8G", "--gpu-shared"), status=143)
    why = "it used 60G of GPU 3 with a share of 8G"
    (row,) = eventually(lab.client.history)
    assert why in said.stderr and why in row["message"] and row["reason"] == "memory"


def test_the_device_is_free_once_its_job_has_ended_and_the_listings_have_its_use(h100):
    lab, job = h100
    running = lab.spawn("run", *job(12 * 1024, "go", "--gpu-mem", "80G"))
    eventually(lambda: "gpu:3(85%,12G)" in lab.run("ps").stdout)
    Path("go").touch()
    assert running.wait(PATIENCE) == 0
    assert states(lab)[3] == "free"
    (row,) = eventually(lab.client.history)
    # An average, which takes in the time before it began to compute.
    util = row["gpu_util"]
    assert util <= 85
    assert row["peak_gpu_mem"] == 12 * GIB
    assert f"gpu:3({util}%,12G)" in lab.run("history").stdout
    shown = lab.run("show", row["id"]).stdout
    assert f"{util}% of its GPU time, 12G of GPU memory at most" in shown
