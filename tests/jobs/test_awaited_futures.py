"""`submit` as users of asyncio, trio and executors expect it."""

import subprocess

import anyio
import pytest

import schedload

each_loop = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@each_loop
def test_a_submitted_job_may_be_awaited_or_not(here, work, backend):
    async def main():
        async with schedload.AsyncClient(here.dhost) as farm:
            farm.submit(["touch", "unawaited"])
            job = farm.submit(["echo", "a"], capture_output=True)
            assert (await job).stdout == b"a\n" and await job is job.result()
            with pytest.raises(subprocess.CalledProcessError):
                await farm.submit(["false"], check=True)

    anyio.run(main, backend=backend)
    assert (work / "unawaited").exists()


@each_loop
def test_cancelling_the_await_ends_the_job(here, backend):
    async def main():
        async with schedload.AsyncClient(here.dhost) as farm:
            job = farm.submit(["sleep", "600"])
            while not job.running():
                await anyio.sleep(0.01)
            with anyio.move_on_after(0):
                await job
            assert job.cancelled()

    anyio.run(main, backend=backend)
    assert here.client().holds() == []


@pytest.mark.parametrize("call", ["run", "submit"])
def test_a_function_is_no_command(farm, each_client, call):
    start = getattr(farm.client(), call)
    for argv, keywords in (print, {}), ([print, "a"], {}), (lambda x: x, {"x": 1}):
        with pytest.raises(schedload.UsageError, match=r"not a Python function.*schedload\.dask"):
            start(argv, **keywords)
    with pytest.raises(schedload.UsageError, match="not a Python function"):
        start(pow, 2, 3)
    with pytest.raises(schedload.UsageError, match="as one list"):
        start("make", "all")
    for argv in (["sleep", 1], None):
        with pytest.raises(schedload.UsageError, match="must be text"):
            start(argv)
