"""farm.json: what a farm is made of. It has no secret.

The chooser's copy is the one that counts. Those of the other hosts and of the user's own machine
lead to it.
"""

from __future__ import annotations

import json
from functools import partial
from typing import TypedDict

from packaging.version import InvalidVersion, Version

from schedload._model.addresses import parse_port
from schedload._model.errors import UsageError
from schedload._model.fields import parse_address, parse_destination, parse_hostname
from schedload._model.stored import MapOf, OrNone, read_json_file
from schedload._model.text import parse_name
from schedload._model.units import brief
from schedload._system.program import complain

FORMAT_VERSION = 1


class Member(TypedDict):
    # What its owner gives to ssh.
    ssh: str
    # What others give to ssh, if that is not its name.
    address: str | None
    # None until its daemons have started.
    release: str | None
    # False for a machine that only runs the chooser.
    reports: bool


class Record(TypedDict):
    # The newest release that has been set up.
    software: str
    # The key in `hosts` of the chooser's machine.
    chooser: str
    # The names that the chooser's certificate has, best first.
    names: list[str]
    port: int
    web_port: int | None
    # By the machine's own name.
    hosts: dict[str, Member]


def _parse_release(value: object, what: str) -> str:
    try:
        return str(Version(parse_name(value, what)))
    except InvalidVersion:
        raise UsageError(f"{what} must be a version, not {brief(value)}") from None


_SHAPE = {
    "software": _parse_release,
    "chooser": parse_hostname,
    "names": [parse_address],
    "port": parse_port,
    "web_port": OrNone(parse_port),
    "hosts": MapOf(
        {
            "ssh": parse_destination,
            "address": OrNone(parse_address),
            "release": OrNone(str),
            "reports": bool,
        }
    ),
}


def read_record(data: bytes, path: str) -> Record:
    try:
        contents = read_json_file(data, FORMAT_VERSION, _SHAPE, path, partial(complain, "slsetup"))
        for name in contents["hosts"]:
            parse_hostname(name, "a host's name")
    except UsageError as error:
        raise UsageError(f"{path} is damaged: {error}; mend it or remove it") from None
    del contents["version"]
    record: Record = contents
    return record


def with_aliases_of(known: Record, record: Record) -> Record:
    """Change `record` to name hosts to ssh as `known` does. Aliases differ between machines."""
    for name in record["hosts"].keys() & known["hosts"].keys():
        record["hosts"][name]["ssh"] = known["hosts"][name]["ssh"]
    return record


def record_text(record: Record) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **record}, indent=2).encode() + b"\n"
