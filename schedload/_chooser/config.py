"""The chooser's settings, from its flags, the environment and chooser.yaml."""

from __future__ import annotations

import argparse
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import yaml

from schedload._config import keys, schema, settings
from schedload._core.features.time_limits import why_too_long
from schedload._core.policy import Account, CounterSensor, Policy, Pool, Primary
from schedload._core.request import FASTEST, PACK
from schedload._expr.expression import compile_expression
from schedload._model.addresses import DEFAULT_PORT, is_loopback, parse_choosers, parse_port
from schedload._model.errors import UsageError, suggestion
from schedload._model.fields import parse_address, parse_field_name, without_nil
from schedload._model.keywords import Choice, bounded
from schedload._model.text import parse_name
from schedload._model.units import (
    DAY,
    GB,
    MAX_NUMBER,
    MB,
    brief,
    parse_count,
    parse_duration,
    parse_positive,
    parse_size,
    parse_switch,
)


@dataclass(frozen=True)
class EtcdSettings:
    # A URL may hold a password, so `repr` leaves these out.
    endpoints: list[str] = field(repr=False)
    prefix: str = "/schedload"
    lease: int = 5
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password_file: str | None = None
    # Whether to compact an etcd that others use too.
    compact: bool = False


@dataclass(frozen=True)
class MetricsSettings:
    port: int
    listen: str = "127.0.0.1"


@dataclass(frozen=True)
class ResourceLogSettings:
    path: str
    max_size: int = 100 * MB
    keep: int = 5


@dataclass(frozen=True)
class HistorySettings:
    max_age: float = 90 * DAY
    max_size: int = GB


@dataclass(frozen=True)
class UsageSettings:
    max_age: float = 400 * DAY
    max_size: int = 256 * MB


@dataclass(frozen=True)
class Settings:
    # No address means loopback.
    listen: list[str] = field(default_factory=list)
    port: int = DEFAULT_PORT
    state_dir: str = ""
    insecure: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    tokens_file: str | None = None
    trust_stated_names: bool = False
    login_time: float = 30 * DAY
    # Who sees a command's arguments, besides administrators: its `own` user, or `all`.
    show_commands: str = "own"
    etcd: EtcdSettings | None = None
    metrics: MetricsSettings | None = None
    resource_log: ResourceLogSettings | None = None
    history: HistorySettings = HistorySettings()
    usage: UsageSettings = UsageSettings()
    # 10,000 reporters, and twice as many clients with two connections each.
    max_connections: int = 50_000
    # A storm of 10,000 TLS handshakes takes some seconds to get through.
    handshake_timeout: float = 20
    policy: Policy = field(default_factory=Policy)


def _rating(text: str, _what: str) -> str:
    if text not in (PACK, FASTEST):
        compile_expression(text)
    return text


def _fraction(text: str, what: str) -> float:
    if (fraction := parse_positive(text, what)) > 1:
        raise UsageError(f"{what} must be at most 1, not {brief(text)}")
    return fraction


def _seconds_from(least: float) -> schema.Reader:
    def parse(text: str, what: str) -> float:
        if (seconds := parse_duration(text, what)) < least:
            raise UsageError(f"{what} must be at least {least} s, not {brief(text)}")
        return seconds

    return schema.scalar(parse)


def _file_size(text: str, what: str) -> int:
    if (size := parse_size(text, what)) < MB:
        raise UsageError(f"{what} must be at least 1M, not {brief(text)}")
    return size


def _endpoint(text: str, what: str) -> str:
    if not text.startswith(("http://", "https://")):
        # The text is not quoted, since it may hold a password.
        raise UsageError(f"{what} must be URLs that start with http:// or https://")
    return text.rstrip("/")


def _primary(text: str, what: str) -> Primary:
    try:
        ((host, port),) = parse_choosers(text, default_port=0)
    except (UsageError, ValueError):
        problem = f"{what} must name one chooser, as HOST or HOST:PORT, not {brief(text)}"
        raise UsageError(problem) from None
    return Primary(host.lower(), port or None)


def _built(kind: Any, readers: dict[str, schema.Reader], *required: str) -> schema.Reader:
    read = schema.section(readers, required=required)
    return lambda node, what: kind(**read(node, what))


_NAME, _COUNT = schema.scalar(parse_name), schema.scalar(parse_count)
_AT_LEAST_ONE = schema.scalar(bounded(1, MAX_NUMBER))
_SIZE, _SWITCH = schema.scalar(parse_size), schema.scalar(parse_switch)
_MOST = schema.or_unlimited(_AT_LEAST_ONE)
_LONGEST = schema.or_unlimited(_seconds_from(1))
_AMOUNTS = schema.section(
    {
        kind: schema.or_unlimited(_SIZE if kind == "mem" else _COUNT, None)
        for kind in ("cpus", "mem", "gpus", "jobs")
    }
)
_LIMIT = schema.or_unlimited(lambda node, what: without_nil(_AMOUNTS(node, what)), {})
_POOL = _built(Pool, {"parent": _NAME, "lend": _SWITCH, "rating": schema.scalar(_rating)})
_ACCOUNT = _built(
    Account,
    {
        "weight": schema.scalar(parse_positive),
        "members": lambda node, what: frozenset(schema.list_of(_NAME)(node, what)),
        "limit": _LIMIT,
    },
)


def _pools(node: yaml.Node, what: str) -> dict[str, Pool]:
    pools: dict[str, Pool] = schema.named(_POOL)(node, what)
    parent_nodes = {
        name: schema.entries(body, name)["parent"][1]
        for name, (_, body) in schema.entries(node, what).items()
        if pools[name].parent
    }
    for name, at in parent_nodes.items():
        if at.value not in pools:
            hint = suggestion(at.value, pools) or f"; the pools are {', '.join(pools)}"
            raise schema.fault(at, f"pool {name} has the unknown parent {at.value}{hint}")
    for name, at in parent_nodes.items():
        path = {name: None}
        ancestor = pools[name].parent
        while ancestor and ancestor not in path:
            path[ancestor] = None
            ancestor = pools[ancestor].parent
        if ancestor == name:
            raise schema.fault(at, f"pools form a cycle: {' -> '.join([*path, name])}")
    return pools


def _etcd(node: yaml.Node, what: str) -> EtcdSettings:
    endpoints = schema.list_of(schema.scalar(_endpoint))
    if isinstance(node, yaml.MappingNode):
        for key, _ in node.value:
            if {*":@"} & {*str(key.value)}:  # "Unknown key" would quote it, with any password.
                raise schema.fault(key, "a key of etcd looks like a URL; write endpoints: [A, B]")
        paths = dict.fromkeys(("ca", "cert", "key", "password_file"), schema.path)
        lease = schema.scalar(lambda text, what: int(_lease(text, what)))
        readers = {"endpoints": endpoints, "prefix": _NAME, "lease": lease, **paths}
        readers["compact"] = _SWITCH
        readers["user"] = schema.scalar(lambda text, _what: text)
        etcd: EtcdSettings = _built(EtcdSettings, readers, "endpoints")(node, what)
    else:
        etcd = EtcdSettings(endpoints(node, what))
    if not etcd.endpoints:
        raise schema.fault(node, "etcd names no endpoint")
    if bool(etcd.user) != bool(etcd.password_file):
        raise schema.fault(node, "etcd's user and password_file go together")
    if etcd.user and any("@" in endpoint for endpoint in etcd.endpoints):
        raise schema.fault(node, "etcd's user cannot be combined with a password in an endpoint")
    return etcd


def _lease(text: str, what: str) -> float:
    if not 2 <= (seconds := parse_duration(text, what)) <= 3600:
        raise UsageError(f"{what} must be 2 s to 1 h, not {brief(text)}")
    return seconds


_SENSED_COUNTER = schema.section(
    {
        "total": _COUNT,
        "free_field": schema.scalar(parse_field_name),
        "checkout_time": schema.scalar(parse_duration),
        "stale_after": _seconds_from(1),
    },
    required=("total", "free_field"),
)


def _counter(node: yaml.Node, what: str) -> tuple[int, CounterSensor | None]:
    if not isinstance(node, yaml.MappingNode):
        return _COUNT(node, what), None
    given = _SENSED_COUNTER(node, f"counter {what}")
    return given.pop("total"), CounterSensor(**given)


_POLICY_KEYS: dict[str, schema.Reader] = {
    "primary": schema.scalar(_primary),
    "pools": _pools,
    "accounts": schema.named(_ACCOUNT),
    "user_limit": _LIMIT,
    "user_limits": schema.named(_LIMIT),
    "counters": schema.named(_counter, parse_field_name),
    "host_counters": schema.named(_COUNT, parse_field_name),
    "memory_quantum": _SIZE,
    "gpu_idle_after": _LONGEST,
    "starvation_age": schema.or_unlimited(schema.scalar(parse_duration)),
    "owner_silence": _seconds_from(3),
    "job_lost_after": _LONGEST,
    **dict.fromkeys(
        ("max_reservation", "default_timeout", "max_timeout"),
        schema.or_unlimited(_seconds_from(1), None),
    ),
    "queue_limit": schema.or_unlimited(schema.scalar(bounded(2, MAX_NUMBER)), None),
    "daily_quota": schema.or_unlimited(_AT_LEAST_ONE, None),
    "average_weight": schema.scalar(_fraction),
    "max_holds_per_user": _MOST,
    "max_waiters_per_user": _MOST,
}
_FILE_BOUNDS = {"max_age": _LONGEST, "max_size": schema.or_unlimited(schema.scalar(_file_size))}
_SERVER_KEYS: dict[str, schema.Reader] = {
    "listen": schema.list_of(schema.scalar(parse_address)),
    "state_dir": schema.path,
    "insecure": _SWITCH,
    "tls_cert": schema.path,
    "tls_key": schema.path,
    "tokens_file": schema.path,
    "trust_stated_names": _SWITCH,
    "login_time": _seconds_from(1),
    "show_commands": schema.scalar(Choice(("own", "all"))),
    "etcd": _etcd,
    "metrics": _built(
        MetricsSettings,
        {"port": schema.scalar(parse_port), "listen": schema.scalar(parse_address)},
        "port",
    ),
    "resource_log": _built(
        ResourceLogSettings,
        {"path": schema.path, "max_size": schema.or_unlimited(_SIZE), "keep": _AT_LEAST_ONE},
        "path",
    ),
    "history": _built(HistorySettings, _FILE_BOUNDS),
    "usage": _built(UsageSettings, _FILE_BOUNDS),
    "max_connections": _MOST,
    "handshake_timeout": _seconds_from(1),
}
# SCHEDLOAD_CONFIG may name one file for all programs, so the client's keys are allowed too.
FILE = schema.section({**keys.CLIENT_KEYS, **_SERVER_KEYS, **_POLICY_KEYS})


def _only(file: dict[str, Any], names: dict[str, schema.Reader]) -> dict[str, Any]:
    return {name: value for name, value in file.items() if name in names}


def _policy(file: dict[str, Any]) -> Policy:
    given = _only(file, _POLICY_KEYS)
    counters = given.pop("counters", {}).items()
    return Policy(
        counters={name: total for name, (total, _) in counters},
        counter_sensors={name: sensor for name, (_, sensor) in counters if sensor},
        **given,
    )


def _check_exposure(chosen: Settings) -> None:
    if bool(chosen.tls_cert) != bool(chosen.tls_key):
        raise UsageError("tls_cert and tls_key go together")
    if chosen.insecure or (chosen.tls_cert and chosen.tokens_file):
        return
    for address in chosen.listen:
        if not is_loopback(address):
            raise UsageError(
                f"listening on {address} would let anyone who reaches it run the farm;"
                " make credentials with `slcreds init`, or pass --insecure on a network you trust"
            )


def read_settings(flags: argparse.Namespace) -> Settings:
    """Read everything afresh. Any fault is a UsageError."""
    filename = settings.find_config("chooser.yaml", flags.config)
    file = schema.load(filename, FILE) if filename else {}
    from_file = Settings(**_only(file, _SERVER_KEYS), policy=_policy(file))
    for name in from_file.policy.counters.keys() & from_file.policy.host_counters.keys():
        raise UsageError(f"{filename}: {name} is in both counters and host_counters")
    if why := why_too_long(from_file.policy.default_timeout, from_file.policy):
        raise UsageError(f"{filename}: default_timeout is too long: {why}")
    chosen = dataclasses.replace(
        from_file,
        listen=[parse_address(one.strip("[]"), "--listen") for one in flags.listen or ()]
        or from_file.listen,
        port=settings.resolve_port(file, flags.port),
        state_dir=flags.state_dir or from_file.state_dir or settings.default_state_dir(),
        insecure=flags.insecure or from_file.insecure,
    )
    _check_exposure(chosen)
    return chosen
