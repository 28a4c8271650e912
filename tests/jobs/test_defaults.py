"""What a job is given unless it says otherwise: thread counts, GPU limits, a time limit, a loan."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import schedload
from schedload._jobs.environment import defaults_for
from schedload._jobs.wrapper import defaults
from schedload._jobs.wrapper.defaults import JAX_FRACTION, THREAD_COUNTS, TORCH_SETTINGS
from schedload._model.units import GB, MB
from tests.daemons import eventually
from tests.gpu_fields import gpu_fields
from tests.jobs.interfaces import INTERFACES

H100 = 81559 * MB
SHARE = {"load": 1, "gpu_mem": 8 * GB, "gpu_total": H100}
FOUR = {"load": 4, "names_cpus": True}


def added(slot, command, **environment):
    environment = {"PATH": f".:{os.environ['PATH']}", **environment}
    environment = {name.encode(): value.encode() for name, value in environment.items()}
    words = os.fsencode(command).split()
    return defaults.to_add(defaults_for(slot, is_logged=False), environment, words)


def script(name, text):
    Path(name).write_text(text)
    Path(name).chmod(0o755)


@pytest.mark.parametrize(
    ("command", "has_counts"),
    [
        ("python train.py --backend ray", True),
        ("./plain.sh not-torchrun", True),
        ("torchrun --nproc-per-node 4 train.py", False),
        ("/opt/env/bin/torchrun train.py", False),
        ("uv run python -m torch.distributed.run train.py", False),
        ("cd x&&mpirun -n 4 ./solve", False),
        ("accelerate launch train.py", False),
        ("dask worker tcp://scheduler:8786", False),
        ("./launches.sh", False),
        ("bash -e launches.sh", False),
        ("env A=1 ./launches.sh", False),
        ("sh -c 'cd .&&./launches.sh'", False),
        ("python mentions.py", True),
    ],
)
def test_thread_counts_are_not_for_a_launcher(work, command, has_counts):
    script("plain.sh", "#!/bin/sh\n# No torchrun here.\npython train.py\n")
    script("mentions.py", "'''For several GPUs, use torchrun.'''\n")
    script("launches.sh", "#!/usr/bin/env bash\ntorchrun \\\n  train.py\n")
    assert [added(FOUR, command).get(name) for name in THREAD_COUNTS] == [
        b"4" if has_counts else None
    ] * len(THREAD_COUNTS)


def test_what_the_user_has_set_is_left_alone_and_is_not_overruled():
    assert not added(FOUR, "true", OMP_NUM_THREADS="1")
    assert {*THREAD_COUNTS} - added(FOUR, "true", MKL_NUM_THREADS="1").keys() == {
        b"MKL_NUM_THREADS"
    }
    for name in "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION":
        assert JAX_FRACTION not in added(SHARE, "true", **{name: ".5"})


@pytest.mark.parametrize("command", ["sh one.sh", "python one.py", "env OMP_NUM_THREADS=1 true"])
def test_a_count_that_the_job_sets_itself_is_not_overruled(work, command):
    script("one.sh", "export OMP_NUM_THREADS=1\n")
    script("one.py", "import os\nos.environ['OMP_NUM_THREADS'] = '1'\n")
    assert added(FOUR, command).keys() == {b"OMP_NUM_THREADS", b"SCHEDLOAD_DEFAULTS"}


def test_a_copy_of_a_jobs_environment_does_not_bring_its_defaults(one):
    copy = {"OMP_NUM_THREADS": "3", "SCHEDLOAD_DEFAULTS": "OMP_NUM_THREADS=3"}
    done = one.client().run(["printenv", "OMP_NUM_THREADS"], cpus=1, env=copy, capture_output=True)
    assert done.stdout == b"1\n"


def test_a_hold_that_a_job_takes_borrows_its_cpus(lab):
    cpus = lab.client.capacity(cpus=1) - 100
    inner = f"import schedload; schedload.Client().hold(cpus={cpus}).run(['true'], check=True)"
    lab.run("run", "--cpus", cpus, "--", sys.executable, "-c", inner)


@pytest.mark.parametrize("share", [2 * GB, 8 * GB, H100])
def test_each_framework_is_kept_within_the_share_less_the_context(share):
    found = added(SHARE | {"gpu_mem": share}, "true")
    limits = [
        float(found[JAX_FRACTION]) * H100,
        int(found[b"CUPY_GPU_MEMORY_LIMIT"]),
        int(found[b"TF_PER_DEVICE_MEMORY_LIMIT_MB"]) * MB,
    ]
    assert share - GB < limits[0] <= limits[1] == limits[2] < share - 502 * MB
    assert found[b"TF_FORCE_GPU_ALLOW_GROWTH"] == b"true"


@pytest.mark.parametrize(
    ("version", "command", "is_set"),
    [
        ("2.11.0+cu128", "python train.py", True),
        ("2.10.0", "./train.py", True),
        ("3.0.0", "./through-env.py", True),
        ("2.9.1", "python train.py", False),
        (None, "python train.py", False),
        ("2.11.0", "./train.sh", False),
    ],
)
def test_pytorch_gets_its_limit_only_if_it_is_known_to_take_it(work, version, command, is_set):
    Path("python").symlink_to(sys.executable)
    script("train.py", "#!./python\n")
    script("through-env.py", "#!/usr/bin/env python\n")
    script("train.sh", "#!/bin/sh\nconda activate old && python train.py\n")
    if version:
        Path(f"torch-{version}.dist-info").mkdir()
        Path(f"torch-{version}.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    expected = b"per_process_memory_fraction:0.091026" if is_set else None
    assert added(SHARE, command).get(TORCH_SETTINGS) == expected
    assert TORCH_SETTINGS not in added(SHARE, command, PYTORCH_ALLOC_CONF="backend:native")


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_job_has_them_and_a_job_that_it_starts_has_its_own(remote, interface):
    remote.add_host("a", 4, **gpu_fields(("H100", H100)))
    show = 'echo "$OMP_NUM_THREADS,$SCHEDLOAD_GPU_MEM,$TF_FORCE_GPU_ALLOW_GROWTH"'
    lines = f"{show}; rschedule run -- sh -c '{show}'; rschedule run --cpus 4 -- sh -c '{show}'"
    asked = {"cpus": 3, "gpu_mem": "8G", "gpu_shared": True}
    result = INTERFACES[interface](remote, lines, **asked).result()
    assert result.stdout.split() == [f"3,{8 * GB},true", ",,", "4,,"]


def test_a_holds_cpus_give_its_jobs_their_thread_counts(one):
    with one.client().hold(cpus=2) as hold:
        assert hold.run("echo $MKL_NUM_THREADS", shell=True, capture_output=True).stdout == b"2\n"


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("run -- true", 0),
        ("batch jobs", 0),
        ("run --detach -- true", 125),
        ("batch jobs --detach", 1),
    ],
)
def test_only_work_that_stays_attached_borrows_its_jobs_cpus(lab, words, status):
    Path("jobs").write_text("true\n")
    command, *rest = words.split()
    cpus = lab.client.capacity(cpus=1) - 100
    inner = ["rschedule", command, "--cpus", cpus, "--wait", 0, *rest]
    done = lab.run("run", "--cpus", cpus, "--", *inner, status=None)
    assert (done.returncode, "no host is free" in done.stderr) == (status, bool(status))


@pytest.fixture
def limited(cluster, ssh, work, monkeypatch):
    def start(**settings):
        monkeypatch.setenv("SCHEDLOAD_SSH", ssh)
        cluster.start_chooser(settings)
        cluster.add_host("a", 4)
        return cluster

    return start


@pytest.mark.parametrize("setting", ["default_timeout", "max_timeout"])
@pytest.mark.parametrize("interface", INTERFACES)
def test_a_job_with_no_timeout_gets_the_farms(limited, interface, setting):
    farm = limited(**{setting: "1s"})
    assert INTERFACES[interface](farm, "exec sleep 20").result().status == 124
    assert eventually(farm.client().history)[0]["needs"] == "for at most 1s"


def test_a_job_may_ask_for_more_than_the_default(limited):
    farm = limited(default_timeout="1s")
    jobs = [farm.spawn("run", "--timeout", its, "--", "sleep", 1.5) for its in ("1h", "unlimited")]
    assert [job.wait(30) for job in jobs] == [0, 0]
    with farm.client().hold() as hold, pytest.raises(subprocess.TimeoutExpired) as raised:
        hold.run(["sleep", "20"])
    assert raised.value.timeout == 1


@pytest.mark.parametrize("asked", ["3h", "unlimited"])
def test_more_than_max_timeout_is_refused_at_once_with_the_limit(limited, asked):
    farm, limit = limited(max_timeout="2h"), "may run for 2h00m, by max_timeout"
    Path("jobs").write_text(f"--timeout 2h -- touch ran\n--timeout {asked} -- true\n")
    with farm.client().hold(cpus=4) as hold:  # So it would otherwise wait.
        assert limit in farm.run("run", "--timeout", asked, "--", "true", status=125).stderr
        said = farm.run("batch", "jobs", status=3).stderr
        assert "line 2" in said and limit in said and not Path("ran").exists()
        with pytest.raises(schedload.RefusedError, match=limit):
            hold.run(["true"], timeout=asked)
    assert (
        json.loads(farm.run("explain", "--json", "--timeout", "3h").stdout)["outcome"]
        == "impossible"
    )
    farm.run("run", "--timeout", "2h", "--", "true")


def test_a_default_over_the_most_is_refused(cluster, tmp_path):
    (tmp_path / "chooser.yaml").write_text("default_timeout: 3h\nmax_timeout: 2h\n")
    assert "default_timeout is too long" in cluster.run(program="slchoosed", status=2).stderr
