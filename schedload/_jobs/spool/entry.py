"""An entry of the spool: a file of JSON lines. docs/formats.md has the format.

The first four are a header, the farm, the context and the plan. The rest say what has happened.
"""

from __future__ import annotations

import json
import marshal
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.failover import user_name
from schedload._config.settings import Connection
from schedload._jobs.batch.job_file import LINE_OPTIONS, Line
from schedload._jobs.job import Context, context_of
from schedload._jobs.plans.plan import Plan
from schedload._model import keywords
from schedload._model.addresses import names_a_file
from schedload._model.errors import UsageError
from schedload._model.job_frames import read_copy, read_plan_ending
from schedload._model.job_options import OPTIONS
from schedload._model.messages import PlanEnding
from schedload._model.stored import (
    Checker,
    IfPresent,
    MapOf,
    OneOf,
    OrNone,
    checker,
    from_json,
)
from schedload._model.units import as_seconds


def _read_ending(ending: Any, what: str) -> PlanEnding:
    with suppress(KeyError, TypeError, AttributeError):
        ending["log"]["path"] = _data(ending["log"]["path"])
    return read_plan_ending(ending)


def _read_request(request: Any, what: str) -> Any:
    """It is checked, but stays as it was given. Its `host` may be a list."""
    typed = keywords.read_keywords(request, _KEYWORDS)
    if unknown := {name for name in request if request[name] is not None} - {*typed, "host"}:
        raise UsageError(f"{what} has the unknown keyword {min(unknown)}")
    return request


def _read_tree(tree: Any, what: str) -> Any:
    if not isinstance(tree, str) or not re.fullmatch("[0-9a-f]+-[0-9a-f]+", tree):
        raise UsageError(f"{what} names no tree")
    return tree


_KEYWORDS = {name: row.parse for name, row in keywords.PUBLIC.items() if name != "host"}
_HEADER = {"format": "schedload-spool", "version": 1}
_TEXTS = [(str, str)]
_FARM = checker(
    {
        "addresses": [(str, int)],
        **dict.fromkeys(("user", "known_as"), str),
        **dict.fromkeys(("token", "tls_ca", "resume", "config"), OrNone(str)),
        "timeout": float,
    }
)
_BYTES = ("directory", "from_login", "search_path_names")
_VARIABLES = ("variables", "search_paths")
_CONTEXT = checker(
    {
        "ssh": [str],
        **dict.fromkeys(("login", *_VARIABLES), _TEXTS),
        **dict.fromkeys((*_BYTES, "platform"), str),
        "umask": int,
        "limits": MapOf(OrNone(int)),
        "sync": IfPresent(
            {"tree": _read_tree, "top": str, "others": str, "patterns": [str], "fetches_here": bool}
        ),
    }
)
_LINE_OPTIONS = {one.keyword or name: IfPresent(one.parse) for name, one in LINE_OPTIONS.items()}
_PLAN = checker(
    {
        "id": keywords.parse_job_id,
        "submitted": float,
        "spool": str,
        "request": _read_request,
        "options": {name: IfPresent(parse) for name, parse in OPTIONS.items()},
        "words": [str],
        "file": str,
        "lines": [(int, str, int, _LINE_OPTIONS)],
    }
)
_TRY = {
    "event": str,
    "id": str,
    # Of a batch's job.
    "line": OrNone(int),
    **dict.fromkeys(("starts", "tries", "failures"), int),
    "failed_on": [str],
}
_COPY = {"host": str, "address": OrNone(str), "start": lambda value, _: read_copy(value)}
_EVENT = checker(
    OneOf(
        "event",
        {
            "placed": {"event": str},
            "refused": {"event": str, "error": object},
            "met": {"event": str, "id": str},
            "start": _TRY | {"copies": [_COPY], "output": OrNone(str)},
            "end": _TRY | {"result": keywords.Choice(("again", "ok", "failed", "unfinished"))},
            "over": {"event": str, "status": int, "ending": _read_ending},
        },
    )
)


class Farm(NamedTuple):
    """How the spool reaches the choosers. It has no repr of its own: that would show the token."""

    addresses: tuple[tuple[str, int], ...]
    # The name to state, and the one that the farm took its user for.
    user: str
    known_as: str
    token: str | None
    tls_ca: str | None
    # In hex. It lets a process connect after its login has expired.
    resume: str | None
    # The configuration file that was named, in which a later login would be.
    config: str | None
    timeout: float

    def __repr__(self) -> str:
        return f"Farm({self.addresses})"

    @property
    def identity(self) -> tuple[object, ...]:
        return self.addresses, self.tls_ca, self.user, self.known_as

    @classmethod
    def of(cls, api: ChooserApi) -> Farm:
        """This blocks."""
        known_as = block(api.welcome())["user"]
        connection, tls_ca = api.choosers.connection, api.choosers.connection.tls_ca
        if tls_ca and names_a_file(tls_ca):
            with open(tls_ca, encoding="ascii", errors="ignore") as file:
                tls_ca = "".join(file.read().partition("-----BEGIN ")[1:])
        resume = connection.resume.hex() if connection.resume else None
        user, config = connection.user or user_name(), api.config_path
        addresses = (*connection.addresses,)
        token, timeout = connection.token, api.choosers.timeout
        return cls(addresses, user, known_as, token, tls_ca, resume, config, timeout)

    def connect(self) -> ChooserApi:
        connection = Connection(list(self.addresses), self.token, self.tls_ca, self.user)
        connection.resume = bytes.fromhex(self.resume) if self.resume else None
        api = ChooserApi(connection, self.timeout)
        api.warns_of_memory = False
        return api


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _data(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return _text(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if (seconds := as_seconds(value)) is value:
        raise UsageError(f"a detached job cannot be given a {type(value).__name__}")
    return seconds


def _line(record: object) -> bytes:
    return json.dumps(record, default=_plain, separators=(",", ":")).encode() + b"\n"


def _context_record(context: Context) -> dict[str, Any]:
    sent = marshal.loads(context.frame) | {"login": dict(context.login), "ssh": context.ssh}
    for key in ("login", *_VARIABLES):
        sent[key] = list(sent[key].items())
    return dict(sent)


def entry_text(farm: Farm, plan: Plan, events: Iterable[Mapping[str, Any]] = ()) -> bytes:
    names = "id", "submitted", "spool", "request", "options", "words", "file"
    record = {name: getattr(plan, name) for name in names} | {"lines": plan.file_lines}
    return b"".join(
        map(_line, (_HEADER, farm._asdict(), _context_record(plan.context), record, *events))
    )


def _read(check: Checker, line: bytes, what: str) -> Any:
    """A plan that was used in part could do what its user did not ask for."""
    faults: list[str] = []
    try:
        record = check(from_json(line), faults)
    except UsageError as error:
        faults.append(str(error))
    if faults:
        raise UsageError(f"{what} is damaged: {faults[0]}")
    return record


@lru_cache(maxsize=16)
def read_farm(line: bytes) -> Farm:
    record = _read(_FARM, line, "its farm")
    return Farm(**record | {"addresses": tuple(map(tuple, record["addresses"]))})


@lru_cache(maxsize=16)  # Thousands of entries mostly have one context.
def _read_context(line: bytes) -> Context:
    try:
        sent = _read(_CONTEXT, line, "its context")
    except UsageError:  # The cause would show a variable's value.
        raise UsageError("its environment is damaged") from None
    for key in ("login", *_VARIABLES):
        sent[key] = {_data(name): _data(value) for name, value in sent[key]}
    sent |= {key: _data(sent[key]) for key in _BYTES}
    return context_of(sent.pop("ssh"), sent.pop("login"), sent)


def read_entry(text: bytes) -> tuple[Farm, Plan, list[dict[str, Any]]]:
    """With its events. A last line that a crash has cut short is left out. Raises UsageError."""
    lines = text.split(b"\n")[:-1]
    header = from_json(lines[0]) if lines else None
    if header != _HEADER and isinstance(header, dict) and header.get("format") == _HEADER["format"]:
        raise UsageError("it is in a format that needs a newer schedload")
    if header != _HEADER or len(lines) < 4:
        raise UsageError("it is cut short" if header == _HEADER else "its first line is damaged")
    record = _read(_PLAN, lines[3], "its plan")
    file_lines = [Line(*line) for line in record.pop("lines")]
    plan = Plan(**record, context=_read_context(lines[2]), file_lines=file_lines)
    if plan.options.keys().isdisjoint(["output_dir" if plan.is_batch else "log"]):
        raise UsageError("its plan is damaged: it has no place for its output")
    events = [_read(_EVENT, line, f"line {at}") for at, line in enumerate(lines[4:], 5)]
    return read_farm(lines[1]), plan, events


class Journal:
    """Adds events to an entry. It keeps no file open, since there may be very many."""

    __slots__ = ("path", "error", "size", "_synced")

    def __init__(self, path: str, size: int) -> None:
        """`size` is that of its whole lines."""
        self.path, self.size, self._synced = path, size, 0
        self.error: OSError | None = None

    def add(self, event: Mapping[str, Any]) -> bool:
        """Say whether it was written. If not, `error` says why."""
        line = _line(event)
        try:
            with open(self.path, "r+b", buffering=0) as file:
                # After a short write, the second one says why.
                file.seek(self.size)
                rest = line[file.write(line) or 0 :]
                if rest and file.write(rest) != len(rest):
                    raise OSError(0, "it was cut short")
        except OSError as error:
            self.error = error
            return False
        self.size += len(line)
        return True

    def sync(self, size: int) -> None:
        """Wait until the disk has the events up to this size. Raises OSError."""
        if size > self._synced:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            self._synced = self.size
