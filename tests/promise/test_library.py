"""The promised names of the library, with their parameters and attributes."""

import asyncio
import importlib
import inspect
import re
import socket
import subprocess
from concurrent.futures import Future
from functools import cache
from pathlib import Path

import pytest

import schedload
from tests.promise.listed import check

_PROTOCOLS = {"__enter__", "__aenter__", "__getitem__", "__contains__", "__aiter__"}
# Users make these themselves. The constructors of the other classes are private.
_CONSTRUCTED = ("Client", "AsyncClient", "ResourceReq")


def members(thing):
    return {name for name in dir(thing) if not name.startswith("_") or name in _PROTOCOLS}


@cache
def typed_keywords(annotation):
    """The keys that an editor offers for `**keywords: Unpack[SomeTypedDict]`."""
    name, package = re.search(r"(\w+)'?\)?\]", annotation)[1], Path(schedload.__file__).parent
    (path,) = (one for one in package.rglob("*.py") if f"\nclass {name}(" in one.read_text())
    module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
    return set(getattr(importlib.import_module(module), name).__annotations__)


def parameters(function):
    """The named parameters as the list writes them, and the keywords that `**` declares."""
    named, keywords = set(), set()
    for place, one in enumerate(inspect.signature(function).parameters.values(), 1):
        if one.kind is one.VAR_KEYWORD and "Unpack" in str(one.annotation):
            keywords = typed_keywords(str(one.annotation))
        elif one.kind in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
            named.add("..." if one.kind is one.VAR_POSITIONAL else "ANY_KEYWORD")
        else:
            prefix = "" if one.kind is one.KEYWORD_ONLY else f"{place}:"
            named.add(f"{prefix}{one.name}{'!' if one.default is one.empty else ''}")
    return named, keywords


async def accepts(function, keywords):
    """Whether a real call takes these keywords. None is as if a keyword were left out."""
    first = next(iter(inspect.signature(function).parameters))
    arguments = {"argv": [["true"]], "resources": [[schedload.ResourceReq()]]}.get(first, [])
    values = dict.fromkeys(keywords)
    try:
        result = function(*arguments, **values)
        if inspect.isawaitable(result):
            await result
    except (TypeError, schedload.UsageError):
        return False
    except schedload.RefusedError:  # The call was understood.
        pass
    return True


async def accepted_parameters(function):
    named, keywords = parameters(function)
    if keywords and not await accepts(function, keywords):
        keywords = {one for one in keywords if await accepts(function, [one])}
    return named | keywords


async def library_surface():
    offered, functions = {"schedload": set(schedload.__all__)}, {}
    with schedload.Client() as client:
        async with schedload.AsyncClient() as async_client:
            hold, async_hold = client.hold(), await async_client.hold()
            examples = {
                "Client": client,
                "AsyncClient": async_client,
                "Hold": hold,
                "AsyncHold": async_hold,
                "Host": client.hosts()[0],
            }
            for name in schedload.__all__:
                thing = getattr(schedload, name)
                if inspect.isfunction(thing) or name in _CONSTRUCTED:
                    functions[f"{name}()"] = thing
                elif inspect.isclass(thing) and issubclass(thing, Exception):
                    bases = {
                        base.__name__ for base in thing.__mro__[1:] if base not in Exception.__mro__
                    }
                    offered[name] = bases | (members(thing("text")) - members(Exception))
            for name, example in examples.items():
                # A Host also lists its fields, which are the site's own.
                offered[name] = members(type(example) if name == "Host" else example)
                for member in offered[name] - _PROTOCOLS:
                    if inspect.isroutine(method := getattr(example, member)):
                        functions[f"{name}.{member}()"] = method
            for name, function in functions.items():
                offered[name] = await accepted_parameters(function)
            offered |= results_of_jobs(client, hold)
            async with async_hold.popen(["true"], stdout=subprocess.PIPE) as job:
                offered["result of AsyncHold.popen"] = members(job)
                offered["pipe of AsyncHold.popen"] = members(job.stdout)
    return offered


def results_of_jobs(client, hold):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        client.run(["false"], check=True)
    with pytest.raises(subprocess.TimeoutExpired) as time_out:
        client.run(["sleep", "60"], timeout=0.01)
    done, future = client.run(["true"]), client.submit(["true"])
    assert isinstance(done, subprocess.CompletedProcess) and isinstance(future, Future)
    with hold.popen(["true"]) as job:
        return {
            "result of Client.run": members(done),
            "failure of Client.run": members(failure.value) - members(Exception),
            "time-out of Client.run": members(time_out.value) - members(Exception),
            "result of Client.submit": members(future) - members(Future),
            "result of Hold.popen": members(job),
        }


def test_names_parameters_and_attributes(farm, monkeypatch):
    monkeypatch.setenv("SLCHOOSED_HOST", farm.dhost)
    farm.add_host(socket.gethostname(), cpus=999)
    check("library", asyncio.run(library_surface()))


@pytest.mark.slow
def test_the_dask_cluster():
    pytest.importorskip("distributed")
    module = importlib.import_module("schedload.dask")
    named, keywords = parameters(module.Cluster)
    check("dask", {"schedload.dask": set(module.__all__), "Cluster()": named | keywords})
