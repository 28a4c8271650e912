"""The API's description in OpenAPI 3.1, from its tables and the types of the messages."""

from __future__ import annotations

import re
from collections import abc
from functools import cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    TypedDict,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from schedload._client import keyword_types
from schedload._model import keywords, messages
from schedload._model.options import Option
from schedload._version import __version__
from schedload._views.columns import TIME
from schedload._views.listing import Listing
from schedload._web.access import USER_HEADER
from schedload._web.api import Endpoint, by_path

Schema = dict[str, Any]


class Picked(TypedDict):
    hostname: str
    hostnames: list[str]
    addresses: list[str]
    key: str
    gpus: list[list[int]]
    cpu_sets: list[list[int]]


class Cancelled(TypedDict):
    # False if it had ended already.
    cancelled: bool


class Done(TypedDict):
    pass


class Error(TypedDict):
    code: str
    message: str
    explanation: NotRequired[str]
    field: NotRequired[str]
    cause: NotRequired[str]
    fields: NotRequired[dict[str, Any]]
    parts: NotRequired[list[str | float]]


_TYPES: dict[str, Any] = {
    **vars(messages),
    **{kind.__name__: kind for kind in (Picked, Cancelled, Done, Error)},
    "messages": messages,
    "Fields": dict[str, Any],
}
_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
# The keys of a body that are not request keywords.
_TIME = "seconds since 1970, or text such as 2027-03-04T09:30+01:00; with no zone it is UTC"
_OTHER_KEYS = {
    "from": (float | str | None, f"when it starts, by default now: {_TIME}"),
    "until": (float | str | None, f"when it ends: {_TIME}"),
    "duration": (float | str | None, "how long it lasts, such as 4h"),
    "if_free": (bool | None, "fail if the host is reserved already, even by you"),
    "user": (str | None, "whose hold it is (administrators only)"),
}
_ERRORS = {
    "400": "a bad value, which `field` names where it can",
    "401": "no token, or one that is unknown, expired or revoked",
    "403": "the caller may not do this, or has not proved who they are",
    "404": "no such host, hold, job or reservation",
    "409": "refused, or no host is free now",
    "422": "no host could ever satisfy the request",
    "503": "no chooser answered",
    "default": "another error",
}


def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, localns=_TYPES, include_extras=True)


class _Schemas:
    def __init__(self) -> None:
        self.named: dict[str, Schema] = {}

    def of(self, kind: Any) -> Schema | None:
        """None for a type that JSON does not have."""
        origin, arguments = get_origin(kind), get_args(kind)
        if kind in _PLAIN:
            return {"type": _PLAIN[kind]}
        if is_typeddict(kind):
            return self._reference(kind)
        if origin in (NotRequired, Annotated):
            return self.of(arguments[0])
        if origin is Literal:
            return {"enum": list(arguments)}
        if origin in (Union, UnionType):
            return {"anyOf": [one for one in map(self.of, arguments) if one is not None]}
        if origin in (list, abc.Sequence):
            return {"type": "array", "items": self.of(arguments[0]) or {}}
        if origin is dict:
            return {"type": "object", "additionalProperties": self.of(arguments[1]) or True}
        return {} if kind in (Any, object) else None

    def _reference(self, kind: type) -> Schema:
        if kind.__name__ not in self.named:
            hints = _hints(kind)
            self.named[kind.__name__] = {
                "type": "object",
                "properties": {name: self.of(hint) for name, hint in hints.items()},
                "required": [name for name in hints if get_origin(hints[name]) is not NotRequired],
            }
        return {"$ref": f"#/components/schemas/{kind.__name__}"}

    def add_units(self, listing: Listing) -> None:
        """Describe each key of its rows whose column has a unit."""
        keys = self.named.get(listing.row, {}).get("properties", {})
        for column in listing.columns:
            if column.source in keys and (unit := column.unit).words and unit.per == 1:
                words = "seconds since 1970" if unit.words == TIME.words else unit.words
                keys[column.source] = keys[column.source] | {"description": f"in {words}"}

    def as_json(self, annotation: str) -> Schema:
        schema = self.of(_hints(type("Answer", (), {"__annotations__": {"it": annotation}}))["it"])
        return {"application/json": {"schema": schema}}

    def body(self, names: abc.Iterable[str]) -> Schema:
        hints, properties = _hints(keyword_types.RequestKeywords), {}
        for name in names:
            kind, words = _OTHER_KEYS.get(name) or (hints[name], keywords.PUBLIC[name].help)
            properties[name] = (self.of(kind) or {}) | {"description": words}
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        return {"content": {"application/json": {"schema": schema}}}


def _parameter(name: str, option: Option) -> Schema:
    schema: Schema = {"type": "string" if option.metavar else "boolean"}
    if isinstance(option.parse, keywords.Choice):
        schema["enum"] = list(option.parse.choices)
    schema = {"type": "array", "items": schema} if option.repeats else schema
    return {"name": name, "in": "query", "description": option.help, "schema": schema}


def _operation(endpoint: Endpoint, path: str, schemas: _Schemas) -> Schema:
    content = schemas.as_json(endpoint.answer)
    if isinstance(listing := endpoint.run, Listing):
        schemas.add_units(listing)
        content["text/csv"] = {"schema": {"type": "string"}}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    parameters += [_parameter(name, option) for name, option in endpoint.query.items()]
    operation = {
        "operationId": "_".join([endpoint.method.lower(), *re.findall(r"\w+", path)[2:]]),
        "summary": endpoint.summary,
        "parameters": [*parameters, {"$ref": "#/components/parameters/user"}],
        "responses": {
            str(endpoint.status): {"description": "done", "content": content},
            **{status: {"$ref": f"#/components/responses/{status}"} for status in _ERRORS},
        },
    }
    return operation | ({"requestBody": schemas.body(endpoint.body)} if endpoint.body else {})


@cache
def describe() -> Schema:
    schemas, paths = _Schemas(), {}
    for pattern, endpoints in by_path().items():
        path = pattern.replace(":path", "")
        paths[path] = {
            method.lower(): _operation(one, path, schemas) for method, one in endpoints.items()
        }
    user = {"name": USER_HEADER, "in": "header", "schema": {"type": "string"}}
    user["description"] = "the caller's name, where the chooser believes a stated one"
    return {
        "openapi": "3.1.0",
        "info": {"title": "schedload", "version": __version__},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "parameters": {"user": user},
            "responses": {
                status: {"description": words, "content": schemas.as_json("Error")}
                for status, words in _ERRORS.items()
            },
            "schemas": schemas.named,
        },
    }
