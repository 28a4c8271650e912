"""A program that runs under either release, and evaluates what `releases.Python` sends it.

It uses only what is public, except in `old_names`.
"""

import inspect
import json
import os
import runpy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import distribution
from pathlib import Path

import schedload

background = ThreadPoolExecutor()


def programs():
    return sorted(entry.name for entry in distribution("schedload").entry_points)


def command(program, *words):
    """Run an installed script in this process, which saves starting Python hundreds of times."""
    sys.argv = [str(Path(sys.executable).with_name(program)), *words]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        status = None
        with redirect_stdout(out), redirect_stderr(err):
            try:
                runpy.run_path(sys.argv[0], run_name="__main__")
            except SystemExit as ending:
                status = ending.code or 0
        out.seek(0)
        err.seek(0)
        return {"status": status, "stdout": out.read(), "stderr": err.read()}


def outcome(source):
    """An expression's value, or the public classes of the error that it raises."""
    try:
        return {"value": eval(source)}
    except schedload.Error as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        return {"error": [kind for kind in kinds if kind in schedload.__all__]}


def _as_json(value):
    if isinstance(value, schedload.Hold):
        return {name: getattr(value, name) for name in ("hostnames", "gpus", "cpu_sets", "lost")}
    if isinstance(value, schedload.Host):
        layers = ("const", "stored", "dynamic", "holds", "cpus_slash", "top_processes")
        return {"fields": value.fields()} | {name: getattr(value, name) for name in layers}
    raise TypeError(f"{value!r} is not JSON")


def _describe(thing):
    if inspect.isclass(thing):
        bases = [base.__name__ for base in thing.__mro__]
        return {"bases": [name for name in bases if not name.startswith("_")]}
    if not inspect.isfunction(thing):
        return {}
    parameters = inspect.signature(thing).parameters.values()
    return {
        "parameters": [
            {"name": one.name, "kind": one.kind.name, "required": one.default is one.empty}
            for one in parameters
        ]
    }


def library_names():
    """Each public name and member, with its base classes or its parameters."""
    protocols = {"__init__", "__enter__", "__exit__", "__getitem__", "__contains__"}
    found = {}
    for name in schedload.__all__:
        thing = getattr(schedload, name)
        found[name] = _describe(thing)
        for member in dir(thing) if inspect.isclass(thing) else ():
            if member in protocols or not member.startswith("_"):
                found[f"{name}.{member}"] = _describe(getattr(thing, member))
    return found


def old_names():
    """What the old release accepts but shows in no public signature or help text."""
    from schedload._cli.options import ALIASES
    from schedload._jobs.library import run_on_hold
    from schedload._model import keywords

    return {
        "selection": list(keywords.SELECTION),
        "part": list(keywords.PART),
        "hold": list(keywords.HOLD),
        "run": list(inspect.signature(run_on_hold).parameters)[2:],
        "aliases": ALIASES,
    }


def _serve():
    # A job inherits descriptors 0 and 1, and must not read or write the test's messages.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in requests:
        source, names = json.loads(line)
        globals().update(names)
        try:
            code = compile(source, "<test>", "eval")
        except SyntaxError:
            code = compile(source, "<test>", "exec")
        print(json.dumps(eval(code, globals()), default=_as_json), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
