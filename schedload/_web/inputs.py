"""Reading a request's parameters and body, so that an error names the one at fault."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import anyio
import msgpack
from starlette.requests import ClientDisconnect, Request

from schedload._model.errors import UsageError, suggestion
from schedload._model.keywords import Parser
from schedload._model.options import Option, Reader
from schedload._web.guard import MAX_BODY, too_large

_BODY_SECONDS = 10


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Blame any UsageError on this parameter."""
    try:
        yield
    except UsageError as error:
        error.fields["field"] = name
        raise


def _check_known(name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise UsageError(f"unknown keyword {name[:100]}{suggestion(name, known)}")


def read_query(pairs: Iterable[tuple[str, str]], options: Mapping[str, Option]) -> dict[str, Any]:
    """As the command line reads the same options. Each goes by its flag or its keyword."""
    reader = Reader(options, shown=str)
    for typed, text in pairs:
        with reading(typed[:100]):
            found = reader.find(typed)
            is_bare_switch = found and not text and not options[found[0]].metavar
            reader.read(typed, None if is_bare_switch else text)
    return reader.values


async def _read_bytes(request: Request) -> bytes:
    """A body that comes in chunks has not said how long it is."""
    body = b""
    try:
        with anyio.fail_after(_BODY_SECONDS):
            async for chunk in request.stream():
                if len(body := body + chunk) > MAX_BODY:
                    raise too_large()
    except (TimeoutError, ClientDisconnect):
        message = f"the body did not arrive in {_BODY_SECONDS} s"
        raise UsageError(message, cause="body_late") from None
    return body


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"it has {name[:100]!r} twice")
        values[name] = value
    return values


async def read_body(request: Request, parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """A JSON object, checked but with its values as they were sent. Nulls are left out."""
    data = await _read_bytes(request)
    try:
        body = json.loads(data.strip() or "{}", object_pairs_hook=_once_each)
        msgpack.packb(body)  # JSON can hold numbers and text that no frame can.
    except (ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"the body is not usable JSON: {error}") from None
    if not isinstance(body, dict):
        raise UsageError('the body must be a JSON object, such as {"cpus": 4}')
    for name, value in body.items():
        with reading(name):
            _check_known(name, parsers)
            if value is not None:
                parsers[name](value, name)
    return {name: value for name, value in body.items() if value is not None}
