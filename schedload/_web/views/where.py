"""Where a job would run, and the command that runs it."""

from __future__ import annotations

import re
import shlex
from typing import Any

from schedload._model import keywords
from schedload._model.errors import NoMatchError, UsageError
from schedload._model.options import flag
from schedload._model.text import parse_text
from schedload._model.units import as_time_limit, parse_switch
from schedload._views.options import REQUEST, TIME_LIMIT
from schedload._web.inputs import read_query, reading
from schedload._web.look import Look

_FORM = {
    name: (REQUEST | TIME_LIMIT)[name]
    for name in (
        "cpus", "mem", "gpus", "gpu_mem", "gpu_model", "gpu_shared", "use", "class", "pool", "host",
        "match", "count", "timeout", "account", "mine",
    )
}  # fmt: skip
# `run` passes its arguments on with no shell in between.
_NEEDS_SHELL = re.compile(
    r"[|&;<>(){$`*?\[~#]|^\w+=|^(\.|!|source|cd|export|module|ulimit|umask|exec|eval|set|time)\s"
)


def _command(typed: list[tuple[str, str]], job: str) -> str:
    words = ["rschedule", "run"]
    for name, text in typed:
        if _FORM[name].metavar:
            words += [flag(name), text]
        elif parse_switch(text, name):
            words.append(flag(name))
    with reading("command"):
        try:
            argv = shlex.split(parse_text(job, "the command"))
        except ValueError as error:
            raise UsageError(f"the command cannot be read: {str(error).lower()}") from None
    if _NEEDS_SHELL.search(job):
        argv = ["bash", "-c", job]
    return shlex.join([*words, "--", *(argv or ["COMMAND"])])


async def view(look: Look) -> dict[str, Any]:
    given = {name: text.strip() for name, text in look.query.items()}
    for name, text in given.items():
        if not text.isprintable():  # It would act on the terminal that it is pasted into.
            raise UsageError(f"{name} has a control character", field=name)
    typed = [(name, given[name]) for name in _FORM if given.get(name)]
    values = read_query(typed, _FORM)
    command = _command(typed, given.get("command", ""))
    # Like `run`, and unlike `best`, it needs a free CPU on a real host.
    limit, values["real"] = as_time_limit(values.pop("timeout", None)), True
    request = values | {"allow_none": True, "favor_host": None, "time_limit": limit}
    # Limits and reservations make the answers differ by user.
    try:
        answer = await look.fetch_as_caller(
            ("explain", *typed), lambda api: api.consider("explain", request, plain=True)
        )
        explanation, fits = answer["explanation"], 0
        if explanation["outcome"] == "chosen":
            answer = await look.fetch_as_caller(
                ("capacity", *typed), lambda api: api.consider("capacity", values)
            )
            fits = answer["capacity"]["jobs"]
    except (UsageError, NoMatchError) as error:
        if row := keywords.PUBLIC.get(error.fields.get("keyword", "")):
            error.fields["field"] = row.flag
        raise
    return {"explanation": explanation, "fits": fits, "command": command}
