"""The options that the command and the API share: those of a request, and of a hold's release."""

from __future__ import annotations

from schedload._client.requests import put_hosts
from schedload._model import keywords
from schedload._model.fields import class_field
from schedload._model.options import Option
from schedload._model.text import parse_name
from schedload._model.units import parse_duration, parse_job_timeout


def _expression(value: object, what: str) -> str:
    text = str(value)
    if what != "--rating" or text not in ("pack", "fastest"):
        from schedload._expr.check import checked_tree

        checked_tree(text)
    return text


def _class(value: object, what: str) -> list[str]:
    return [class_field(name.strip()) for name in str(value).split(",")]


def _use(value: object, what: str) -> object:
    keywords.parse_use(value, what)
    return value


def _elapsed(value: object, what: str) -> float:
    """Nonsense such as -5 or nan is passed on: the chooser ignores it, and keeps the outcome."""
    try:
        return float(str(value))
    except ValueError:
        return parse_duration(value, what)


def parse_host_list(value: object, what: str) -> object:
    keywords.read_keywords(put_hosts({"host": value}), keywords.WIRE_SELECTION)
    return value


# These flags take text in a form of their own, or check more than the keyword's parser does.
_FLAG_PARSERS = {
    "classes": _class, "match": _expression, "rating": _expression, "use": _use,
    "host": parse_host_list,
}  # fmt: skip
_REQUEST = {
    name: Option(
        row.metavar, _FLAG_PARSERS.get(name, row.parse), row.help, keyword=name, repeats=row.repeats
    )
    for name, row in keywords.PUBLIC.items()
}


def flags(*names: str) -> dict[str, Option]:
    return {keywords.PUBLIC[name].flag: _REQUEST[name] for name in names}


def reworded(name: str, help: str) -> Option:
    return Option(_REQUEST[name].metavar, _REQUEST[name].parse, help)


SELECTION = flags(*keywords.SELECTION)
REQUEST = flags(*keywords.PUBLIC)
CAPACITY = flags(*(row.name for row in keywords.TABLE if row.capacity))
TIME_LIMIT = {"timeout": Option("TIME", parse_job_timeout, "as for a job with this limit")}
CSV = {"csv": Option(None, None, "print the rows as CSV")}
USER = {"user": Option("NAME", parse_name, "whose hold it is (administrators only)")}
HOLD_RELEASE = {
    "outcome": Option("RESULT", keywords.parse_outcome, "ok, failed or timeout"),
    "elapsed": Option("TIME", _elapsed, "the job's run time"),
    **USER,
    "force": Option(None, None, "free it though a job runs under it (administrators only)"),
}
