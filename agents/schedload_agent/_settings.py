"""The reporter's settings, from its flags, the environment and reporter.yaml."""

from __future__ import annotations

import argparse
import logging
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from schedload._config import keys, schema, settings
from schedload._config.ready_file import INVITATION_KEYS, ready_file
from schedload._model.errors import UsageError
from schedload._model.fields import (
    CLOSURE_FIELDS,
    Fields,
    parse_assignment,
    parse_field_name,
    parse_hostname,
)
from schedload._model.text import parse_text
from schedload._model.units import DAY, brief, parse_duration, parse_switch
from schedload._system.tls import client_context
from schedload_agent._collectors.filesystems import Filesystem
from schedload_agent._collectors.sensors import Sensor
from schedload_agent._memory_guard import DEFAULT_RESERVE, Reserve, parse_reserve
from schedload_agent._uplink import Chooser

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    hostname: str
    fake: bool
    stored_filename: Path
    fields: Fields
    choosers: tuple[Chooser, ...]
    interval: float = 1
    process_interval: float = 10
    filesystems: tuple[Filesystem, ...] = (Filesystem("root", "/"),)
    sensors: tuple[Sensor, ...] = ()
    memory_reserve: Reserve = DEFAULT_RESERVE
    # It vouches for a login machine's users, and reports no host.
    vouch_only: bool = False
    # The client.yaml that any user of this machine may ask for, to join the farm.
    invitation: bytes | None = field(default=None, repr=False)


def _duration_between(text: str, what: str, shortest: float, longest: float) -> float:
    seconds = parse_duration(text, what)
    if not shortest <= seconds <= longest:
        raise UsageError(f"{what} must be {shortest} to {longest} seconds, not {brief(text)}")
    return seconds


def _interval(text: str, what: str) -> float:
    return _duration_between(text, what, 1, 60)


def _period(text: str, what: str) -> float:
    return _duration_between(text, what, 0.1, DAY)


def warn_if_closing(fields: Fields, source: str) -> None:
    """In Schedule::Load a load_limit of 0 meant no limit. Here it closes the host."""
    if fields.get("load_limit") == 0:
        log.warning("load_limit=0 in %s closes this host; for no limit, remove the field", source)


def _check_const(name: str) -> None:
    if name in CLOSURE_FIELDS:
        raise UsageError(f"{name} is changed by reserve, release, drain and undrain only")


def _fields(node: yaml.Node, what: str) -> Fields:
    for name, (key_node, _) in schema.entries(node, what).items():
        try:
            _check_const(name)
        except UsageError as error:
            raise schema.fault(key_node, str(error)) from None
    return schema.host_fields(node, what)


def _filesystems(node: yaml.Node, what: str) -> tuple[Filesystem, ...]:
    """A list of paths, each named after itself, or a map of names to paths."""
    if isinstance(node, yaml.MappingNode):
        named = list(schema.named(schema.path)(node, what).items())
    else:
        paths = schema.list_of(schema.path)(node, what)
        named = [(re.sub(r"[^A-Za-z0-9]+", "_", path).strip("_") or "root", path) for path in paths]
    found: dict[str, Filesystem] = {}
    for name, path in named:
        if name in found:
            message = f"{found[name].path} and {path} would both be fs_{name}; write `NAME: PATH`"
            raise schema.fault(node, message)
        try:
            parse_field_name(f"fs_{name}_size", f"the field for {path}")
        except UsageError as error:
            raise schema.fault(node, str(error)) from None
        found[name] = Filesystem(name, path)
    return tuple(found.values())


def _command(node: yaml.Node, what: str) -> tuple[str, ...]:
    words = schema.list_of(schema.scalar(parse_text))(node, what)
    if not words or not words[0] or any("\0" in word for word in words):
        raise schema.fault(node, f"{what} must be a program, or a list of one and its arguments")
    if "/" in words[0]:
        program = node.value[0] if isinstance(node, yaml.SequenceNode) else node
        words[0] = schema.path(program, what)
    return tuple(words)


def _invitation(node: yaml.Node, what: str) -> bytes:
    path = schema.path(node, what)
    values = schema.load(path, schema.section(keys.CLIENT_KEYS, required=INVITATION_KEYS))
    return ready_file(values, values["token"])


_SENSOR_KEYS = {
    "command": _command,
    "interval": schema.scalar(_period),
    "timeout": schema.scalar(_period),
}

# SCHEDLOAD_CONFIG may name one file for all programs, so the client's keys are allowed too.
FILE = schema.section(
    {
        **keys.CLIENT_KEYS,
        "fields": _fields,
        "interval": schema.scalar(_interval),
        "process_interval": schema.scalar(_period),
        "memory_reserve": schema.scalar(parse_reserve),
        "fake": schema.scalar(parse_switch),
        "vouch_only": schema.scalar(parse_switch),
        "invitation": _invitation,
        "stored_filename": schema.path,
        "filesystems": _filesystems,
        "sensors": schema.named(schema.section(_SENSOR_KEYS, required=("command",))),
    }
)


def _choosers(
    file: dict[str, Any], flags: argparse.Namespace, interval: float
) -> tuple[Chooser, ...]:
    about_file = settings.describe_config("reporter.yaml", flags.config)
    connection = settings.read_connection(file, about_file, dhost=flags.dhost, port=flags.port)
    if connection.tls_ca:
        client_context(connection.tls_ca)  # Refuse a bad file now, and not at each connection.
    listed = tuple(connection.addresses)
    return tuple(
        Chooser(address, interval, connection.tls_ca, connection.token, listed, connection.origin)
        for address in listed
    )


def read_settings(flags: argparse.Namespace) -> Settings:
    """Read everything afresh. Any fault is a UsageError."""
    filename = settings.find_config("reporter.yaml", flags.config)
    file = schema.load(filename, FILE) if filename else {}
    words = dict(map(parse_assignment, flags.fields))
    for name in words:
        _check_const(name)
    fields = file.get("fields", {}) | words
    warn_if_closing(fields, "the command line" if "load_limit" in words else str(filename))
    hostname = fields.get("hostname") or parse_hostname(
        socket.gethostname(), "this machine's name (hostname=NAME gives another)"
    )
    fake = bool(fields.get("fake", file.get("fake")) if flags.fake is None else flags.fake)
    fake |= (vouch_only := file.get("vouch_only", False))  # So it measures nothing.
    interval = file.get("interval", Settings.interval)
    if flags.interval is not None:
        interval = _interval(flags.interval, "--interval")
    stored_filename = (
        flags.stored_filename
        or file.get("stored_filename")
        or Path(settings.default_state_dir(), f"stored-{hostname.lower()}.json")
    )
    return Settings(
        hostname=hostname,
        fake=fake,
        stored_filename=Path(stored_filename).absolute(),
        fields=fields | {"hostname": hostname, "fake": int(fake)},
        choosers=_choosers(file, flags, interval),
        interval=interval,
        process_interval=file.get("process_interval", Settings.process_interval),
        filesystems=() if fake else file.get("filesystems", Settings.filesystems),
        sensors=tuple(Sensor(name, **given) for name, given in file.get("sensors", {}).items()),
        memory_reserve=file.get("memory_reserve", DEFAULT_RESERVE),
        vouch_only=vouch_only,
        invitation=file.get("invitation"),
    )
