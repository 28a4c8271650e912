"""GPUs through the commands and the library, with a real chooser."""

import re

import pytest

import schedload
from tests.daemons import eventually
from tests.gpu_fields import A100, GB, T4, gpu_fields

KEPT = ["--hold-time", "1h", "--hold-key"]


@pytest.fixture
def mixed(farm):
    farm.add_host("g1", 64, **gpu_fields(T4, A100))
    return farm


def table(cluster, *words):
    return [" ".join(line.split()) for line in cluster.run(*words).stdout.splitlines()]


@pytest.mark.parametrize(
    ("words", "index"),
    [("--gpus 1", 0), ("--gpu-mem 20G", 1), ("--gpu-model a100", 1), ("--gpu-model *t4", 0)],
)
def test_the_options_choose_the_device(mixed, words, index):
    assert mixed.json("hold", *KEPT, "k", *words.split())["gpus"] == [[index]]


@pytest.mark.parametrize(("model", "index"), [(A100[0], 1), (T4[0], 0)])
def test_a_match_on_the_model_gets_that_device(mixed, model, index):
    match = f"gpu_model == '{model}'"
    assert mixed.json("hold", *KEPT, "k", "--gpus", 1, "--match", match)["gpus"] == [[index]]
    with pytest.raises(schedload.NoHostError):
        mixed.client().hold(gpus=1, match=match)


@pytest.mark.parametrize("command", [["hold", *KEPT, "k"], ["explain"], ["capacity"]])
def test_a_share_without_a_size_is_a_usage_error(mixed, command):
    assert re.search(
        "gpu.shared needs .*gpu.mem", mixed.run(*command, "--gpu-shared", status=2).stderr
    )


@pytest.mark.parametrize("size", ["20", "20000", "20K"])
def test_a_size_that_has_lost_its_unit_is_refused(mixed, size):
    assert "such as 20G" in mixed.run("explain", "--gpu-mem", size, status=2).stderr


def test_what_no_device_could_meet_is_impossible_even_with_a_wait(mixed):
    ask = ["hold", *KEPT, "k", "--wait", "forever"]
    said = mixed.run(*ask, "--gpu-model", "H100", status=3).stderr
    assert "the models are NVIDIA A100-SXM4-40GB" in said and "Tesla T4" in said
    said = mixed.run(*ask, "--gpu-model", "T4", "--gpu-mem", "20G", status=3).stderr
    assert "the nearest, GPU 0 (Tesla T4, 16G), is too small" in said
    with pytest.raises(schedload.NoMatchError, match=r"GPU 1 .*40G"):
        mixed.client().hold(gpu_mem="41G", wait="forever")


def test_capacity_counts_shares_and_whole_devices(mixed):
    assert mixed.json("capacity", "--gpu-mem", "8G") == 2
    assert mixed.json("capacity", "--gpu-mem", "8G", "--gpu-shared") == 7


def test_gpus_lists_each_device_by_host_and_index(mixed):
    busy = {"gpu0_busy": 1, "gpu0_util": 95, "gpu0_mem_used": 30 * GB}
    mig = {"gpu1_withheld": "in MIG mode"}
    other = mixed.add_host("f2", dynamic=busy, class_big=1, **gpu_fields(A100, T4) | mig)
    process = {"gpu": 0, "pid": 7, "user": "o\x1b[2J", "command": "train", "mem": 30 * GB}
    other.ask({"op": "report", "gpu_processes": [process], "ping": True})
    mixed.add_host("none")
    share = ["hold", "--gpu-mem", "10G", "--gpu-shared", "--gpu-model", "A100", *KEPT, "k"]
    for user in ("sim", "ci"):
        mixed.run(*share, env={"LOGNAME": user})
    assert table(mixed, "gpus") == [
        "HOST GPU MODEL STATE UTIL MEM_FREE IDLE USERS",
        r"f2 0 A100-SXM4-40GB busy 95% 10G/40G - o\x1b[2J*",
        "f2 1 Tesla T4 withheld - 16G/16G - - (in MIG mode)",
        "g1 0 Tesla T4 free - 16G/16G - -",
        "g1 1 A100-SXM4-40GB shared - 20G/40G - ci,sim",
        "",
        "* not through schedload",
    ]
    rows = mixed.json("gpus")
    assert rows == mixed.client().gpus()
    expected = {"hostname": "g1", "index": 1, "model": A100[0], "mem_free": 20 * GB}
    assert rows[-1].items() >= expected.items() and sorted(rows[-1]["users"]) == ["ci", "sim"]
    assert mixed.json("gpus", "--class", "big") == mixed.client().gpus(host="f2") == rows[:2]


def test_a_held_device_that_does_no_work_is_marked(cluster):
    cluster.start_chooser("gpu_idle_after: 1s")
    host = cluster.add_host("g1", dynamic={"gpu0_util": 0, "gpu1_util": 90}, **gpu_fields(T4, T4))
    client = cluster.client()
    client.hold(gpus=2)
    eventually(lambda: client.gpus()[0]["idle"])
    idle, working = table(cluster, "gpus")[1:]
    assert re.search(r"held 0% \S+ \d+\S*s ", idle) and re.search(r"held 90% \S+ - ", working)
    host.ask({"op": "report", "dynamic": {"gpu0_util": 50}, "ping": True})
    assert client.gpus()[0]["idle"] is None


def test_a_farm_without_gpus_or_counters_has_empty_lists(farm):
    farm.add_host("a")
    assert farm.json("gpus") == farm.json("counters") == []
    assert len(table(farm, "gpus")) == len(table(farm, "counters")) == 1
