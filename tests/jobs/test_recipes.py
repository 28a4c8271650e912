"""The manual's recipes, as they are printed, with the real tools."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.daemons import PATIENCE, eventually
from tests.jobs.separate import write
from tests.jobs.watching import script

pytestmark = pytest.mark.slow(needs="sshd ssh")
DOCS = Path(__file__).parents[2] / "docs"
# Left alone, Dask would look for the route to a public address, and listen on every interface.
ON_LOOPBACK = """
import functools, schedload.dask
schedload.dask.Cluster = functools.partial(
    schedload.dask.Cluster, scheduler_options={"host": "127.0.0.1"}
)
"""


def block_under(heading, page="recipes.md"):
    text = (DOCS / page).read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```\w+\n(.*?)```", text, re.DOTALL)[1]


@pytest.fixture
def two(remote):
    for name in "ab":
        remote.add_host(name, 2, mem_total=2**32, dynamic={"mem_free": 2**32})
    return remote


def run(farm, *argv):
    env = farm.environment(XDG_CACHE_HOME=str(Path.cwd()), TMPDIR=str(farm.folder))
    done = subprocess.run(
        argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    eventually(lambda: not farm.client().holds())
    return done.stdout


def jobs(farm, count):
    client = farm.client()
    return eventually(lambda: len(rows := client.history()) == count and rows)


def test_snakemake(two, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Its job scripts break on a ' in the directory's name.
    Path("Snakefile").write_text(
        'rule all:\n  input: "1.part", "2.part"\n'
        'rule part:\n  output: "{n}.part"\n  threads: 2\n  resources: mem_mb=1500\n'
        '  shell: "echo $SCHEDLOAD_CPUS > {output}"\n'
    )
    run(two, "sh", "-c", block_under("Snakemake"))
    assert [Path(f"{n}.part").read_text() for n in "12"] == ["2\n"] * 2
    assert {(row["app"], row["mem"] // 2**20 >= 1500) for row in jobs(two, 2)} == {("part", True)}


def test_pytest_xdist(two):
    Path("test_it.py").write_text(
        "import os, pytest\n@pytest.mark.parametrize('n', range(16))\n"
        "def test(n): open(os.environ['SCHEDLOAD_HOST'], 'w').close()\n"
    )
    assert "16 passed" in run(two, "sh", "-c", block_under("pytest-xdist"))
    assert Path("a").exists() and Path("b").exists()
    assert [row["status"] for row in jobs(two, 4)] == [0] * 4


@pytest.mark.parametrize(
    ("heading", "page", "printed"),
    [
        ("joblib over Dask", "recipes.md", [0, 1, 4, 9, 16, 25, 36, 49]),
        ("Dask", "dask.md", 99 * 100 * 199 // 6),
    ],
)
def test_dask(two, heading, page, printed):
    said = run(two, sys.executable, "-c", ON_LOOPBACK + block_under(heading, page))
    assert said == f"{printed}\n"
    assert "dask_spec" in eventually(two.client().history)[0]["command"]


# It succeeds only if `together` of them are running at one time.
COMPILER = """#!/bin/sh
touch ../started/$$
until [ $(ls ../started | wc -l) -ge {together} ]; do sleep 0.1; done
echo $SCHEDLOAD_JOB_ID > $1
"""


@pytest.mark.parametrize(("folders", "cpus"), [(8, 8), (1, 4)], ids=["wide", "deep, as Lua is"])
@pytest.mark.parametrize("form", ["Makefile", "command line"])
def test_make_builds_a_recursive_project_on_every_cpu(remote, folders, cpus, form):
    remote.add_host("a", cpus)
    Path("started").mkdir()
    Path("cc").write_text(COMPILER.format(together=cpus))
    Path("cc").chmod(0o755)
    names = [f"part{number}" for number in range(folders)]
    for name in names:
        Path(name).mkdir()
        Path(name, "Makefile").write_text(
            "SHELL = /bin/sh\n.PHONY: all\nguess:\n\t$(MAKE) linux\nlinux:\n\t$(MAKE) all\n"
            f"all: {' '.join(f'{n}.o' for n in range(2 * cpus // folders))}\n%.o:\n\t../cc $@\n"
        )
    rules = f".PHONY: {' '.join(names)}\nall: {' '.join(names)}\n{' '.join(names)}:\n"
    rules += f"\tcd $@ && $(MAKE) {'all' if folders > 1 else ''}\n"
    recipe = block_under("make").partition("\n\n")[0] if form == "Makefile" else ""
    Path("Makefile").write_text(f"{recipe}\n{rules}")
    command = re.search("^make -j32 .*", (DOCS / "recipes.md").read_text(), re.MULTILINE)[0]
    run(remote, "sh", "-c", ("make -j32" if recipe else command).replace("32", str(cpus)))
    assert len({path.read_text() for path in Path().glob("*/*.o")}) == 2 * cpus


# It meets its peer at the master's address and port, and says which rank it is.
TORCHRUN = """
import socket, sys, time
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
master = given["--master-addr"], int(given["--master-port"])
if given["--node-rank"] == "0":
    socket.create_server(master).accept()
else:
    while socket.socket().connect_ex(master):
        time.sleep(0.05)
print("rank", given["--node-rank"], "of", given["--nnodes"])
"""
TRAIN = """
import torch.distributed as group
group.init_process_group("gloo")
group.barrier()
print("rank", group.get_rank(), "of", group.get_world_size())
"""


def test_torchrun(remote, monkeypatch, tmp_path):
    for number in 1, 2:
        remote.add_host(f"gpu{number}", 2, gpus=1, address=f"127.0.0.{number}")
    if not shutil.which("torchrun"):
        (tmp_path / "torchrun").write_text(f"#!{sys.executable}{TORCHRUN}")
        (tmp_path / "torchrun").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("train.py").write_text(TRAIN)
    printed = run(remote, "sh", "-c", block_under("torchrun"))
    assert sorted(re.findall("rank . of .", printed)) == ["rank 0 of 2", "rank 1 of 2"]
    assert sorted(jobs(remote, 1)[0]["hostnames"]) == ["gpu1", "gpu2"]


def test_jupyter(lab, spawn, tmp_path):
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    # The host has a network of its own, so only the forwarded port leads to Jupyter.
    network = spawn(
        "unshare",
        "--net",
        "sh",
        "-c",
        "ip link set lo up; echo; exec sleep 600",
        stdout=subprocess.PIPE,
    )
    network.stdout.readline()
    enter = f"nsenter --net=/proc/{network.pid}/ns/net"
    ssh = script(
        tmp_path / "far-ssh", f'exec {os.environ["SCHEDLOAD_SSH"]} "$1" "exec {enter} ${{2#exec }}"'
    )
    write({"jupyter/jupyter_server_config.py": "c.ServerApp.allow_root = True"}, tmp_path)
    folders = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"), str(tmp_path / "jupyter"))
    env = lab.cluster.environment(SCHEDLOAD_SSH=str(ssh), **folders)
    recipe = block_under("Jupyter").replace("rschedule", "exec rschedule")
    job = spawn(
        "sh", "-c", recipe, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    printed = (
        re.search(r"(http://127.0.0.1:\d+)/lab\?token=(\w{40,})$", line) for line in job.stderr
    )
    found = next(filter(None, printed))

    def front_page():
        with suppress(httpx.TransportError):  # Jupyter prints the address before it listens.
            return browser.get("/lab", follow_redirects=True).text

    with httpx.Client(
        base_url=found[1], params={"token": found[2]}, trust_env=False, timeout=PATIENCE
    ) as browser:
        assert "JupyterLab" in eventually(front_page)
        assert browser.post("/api/contents", json={"type": "notebook"}).is_success
    assert Path("Untitled.ipynb").exists() and lab.client.ps()[0]["gpus"] == [[0]]
    job.send_signal(signal.SIGINT)
    job.communicate(timeout=PATIENCE)
    eventually(lambda: not lab.client.ps())
