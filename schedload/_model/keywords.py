"""The keywords of a request: one table, and the parsers of their values.

From the table come the flags with their help and completion, the keys that a chooser reads and
stores, and the options of a job file. To add a keyword, add a row, add its type to
`_client/keyword_types.py`, and raise `_wire.REVISION`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

from schedload._model.errors import UsageError
from schedload._model.fields import MAX_CPUS, MAX_GPUS, class_field, parse_field_name
from schedload._model.text import parse_name, parse_text
from schedload._model.units import (
    MAX_NUMBER,
    MB,
    brief,
    is_endless,
    not_negative,
    parse_count,
    parse_duration,
    parse_number,
    parse_positive,
    parse_size,
    parse_switch,
    parse_wait,
)

Parser = Callable[[object, str], Any]

# One slot on every host of the largest farm.
MAX_SLOTS = 10_000
MAX_PARTS = 32
MAX_LISTED = 100
# Starts, ends and picks in one `batch_round`.
MAX_IN_A_ROUND = 32
MAX_CANDIDATES = 50_000
# In a list of hosts, once its ranges are expanded.
MAX_NAMES = 100_000
EVERY_CPU = -1

OUTCOMES = ("ok", "failed", "timeout")
PLATFORM_LEVELS = ("coarse", "fine")


def _items(value: object, what: str, limit: int) -> list[object]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set | frozenset):
        raise UsageError(f"{what} must be a list, not {brief(value)}")
    if len(items) > limit:
        raise UsageError(f"{what} has {len(items)} entries; the limit is {limit}")
    return list(items)


def _classes(value: object, what: str) -> tuple[str, ...]:
    return tuple(sorted({class_field(name) for name in _items(value, what, MAX_LISTED)}))


def parse_field_names(value: object, what: str) -> tuple[str, ...]:
    return tuple(parse_field_name(name) for name in _items(value, what, MAX_LISTED))


def parse_host(value: object, what: str) -> str:
    """A name to look up. It need not be a valid one: then it is simply not found."""
    return parse_text(value, what, limit=253)


def parse_hosts(value: object, what: str) -> tuple[str, ...]:
    names = _items(value, what, MAX_CANDIDATES)
    return tuple(dict.fromkeys(parse_host(name, what).lower() for name in names))


def _host_list(value: object, what: str) -> list[object]:
    """Its names are checked one by one, as they are looked up."""
    if not (names := _items(value, what, MAX_NAMES)):
        raise UsageError("the list of hosts is empty")
    return names


def _expression(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{what} must be the text of an expression, not {brief(value)}")
    return value


def _model(value: object, what: str) -> str:
    return parse_name(parse_text(value, what).strip(), what)


def _gpu_size(value: object, what: str) -> int:
    size = parse_size(value, what)
    if 0 < size < MB:
        raise UsageError(f"{what} is only {size} bytes; give a size with a unit, such as 20G")
    return size


def parse_load(value: object, what: str) -> float:
    load = parse_number(value, what)
    if load > MAX_CPUS:
        raise UsageError(f"{what} must be 0 to {MAX_CPUS}, or -1 for every CPU, not {brief(value)}")
    return EVERY_CPU if load < 0 else round(load, 3)


def _cpu_count(value: object, what: str) -> float:
    """A negative number is a share of the CPUs, so `50%` is -0.5."""
    if isinstance(value, str) and value.rstrip().endswith("%"):
        return -not_negative(value.rstrip()[:-1], what) / 100
    return parse_number(value, what)


def _job_count(value: object, what: str) -> float:
    return MAX_NUMBER if is_endless(value) else _cpu_count(value, what)


def parse_use(value: object, what: str) -> tuple[tuple[str, int], ...]:
    """Counters as `{"vcs": 1}`, `"vcs=1,sim=2"` or a list of such text. A bare name is one."""
    if isinstance(value, dict):
        pairs = _items(list(value.items()), what, MAX_LISTED)
    else:
        pairs = []
        for item in _items(value, what, MAX_LISTED):
            if not isinstance(item, str):
                pairs.append(item)
                continue
            for word in item.split(",", MAX_LISTED):
                name, equals, amount = word.partition("=")
                pairs.append((name.strip(), amount if equals else 1))
    amounts: dict[str, int] = {}
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError(f"{what} must be of the form name=count, not {brief(pair)}")
        name = parse_field_name(pair[0], f"a counter in {what}")
        if name in amounts:
            raise UsageError(f"{what} names {name} twice")
        amounts[name] = parse_count(pair[1], f"{what} {name}")
    return tuple(sorted(pair for pair in amounts.items() if pair[1]))


class Choice:
    """A parser of fixed words. Shell completion offers its `choices`."""

    def __init__(self, choices: tuple[str, ...]) -> None:
        self.choices = choices

    def __call__(self, value: object, what: str) -> str:
        if value not in self.choices:
            raise UsageError(f"{what} must be one of {', '.join(self.choices)}, not {brief(value)}")
        return str(value)


parse_outcome = Choice(OUTCOMES)


def bounded(minimum: int, maximum: int) -> Parser:
    return lambda value, what: parse_count(value, what, minimum=minimum, maximum=maximum)


def parse_job_id(value: object, what: str) -> str:
    text = parse_name(value, what)
    if not (text.isascii() and text.replace(".", "").isalnum()):
        raise UsageError(f"{what} must be letters, digits and dots, not {brief(value)}")
    return text


def _path(value: object, what: str) -> bytes:
    if not isinstance(value, bytes) or not value.startswith(b"/") or len(value) > 4096:
        raise UsageError(f"{what} must be the bytes of an absolute path, at most 4096")
    return value


# An inode's number is text, since it may take all of 64 bits.
LOG: dict[str, Parser] = {"path": _path, "inode": parse_name, "offset": parse_count}


def parse_log(value: object, what: str) -> dict[str, Any]:
    return read_map(value, what, LOG, *LOG)


class Keyword:
    """A row of the table.

    scope: "selection" says which hosts are meant, and listings take it too. "part" is anything
        else that one ResourceReq can say. "hold" applies to the hold as a whole.
    metavar, help: for its flag. With no metavar, the flag is a switch.
    flag: the flag's name, if that is not the keyword's. With `repeats`, its values form a list.
    public: False if only schedload's own code sends it. It then has no flag.
    stored: the chooser saves it with the hold.
    capacity, batch: that command takes its flag. `capacity` takes every selection anyway.
    job_file: a line of a job file may set it.
    shapes: for those, how it decides whether a job fits. A job with less of an "amount" fits
        wherever one with more does. Jobs of different "kind" cannot be compared.
    """

    def __init__(
        self,
        name: str,
        scope: Literal["selection", "part", "hold"],
        parse: Parser,
        metavar: str | None,
        help: str,
        *,
        flag: str | None = None,
        repeats: bool = False,
        public: bool = True,
        stored: bool = False,
        capacity: bool = False,
        batch: bool = True,
        job_file: bool = False,
        shapes: Literal["amount", "kind"] | None = None,
    ) -> None:
        self.name, self.scope, self.parse = name, scope, parse
        self.metavar, self.help, self.flag, self.repeats = metavar, help, flag or name, repeats
        self.public, self.stored = public, stored
        self.capacity, self.batch = capacity or (public and scope == "selection"), batch
        self.job_file, self.shapes = job_file, shapes


# In the order of `--help`.
# fmt: off
TABLE = (
    Keyword("classes", "selection", _classes, "CLASS",
            "hosts in this class; repeat for any of several", flag="class", repeats=True),
    Keyword("match", "selection", _expression, "EXPR", "hosts for which the expression is true"),
    Keyword("allow_reserved", "selection", parse_switch, None, "include reserved hosts"),
    Keyword("mine", "selection", parse_switch, None, "only the hosts that you have reserved"),
    Keyword("pool", "selection", parse_name, "POOL", "hosts in this pool and those below it"),
    Keyword("host", "selection", parse_host, "HOST",
            "this host, or these: 'node[01-16],gpu3'; for a change, by default this machine"),

    Keyword("cpus", "part", bounded(1, MAX_CPUS), "N", "free CPUs that each slot needs",
            capacity=True, job_file=True, shapes="amount"),
    Keyword("mem", "part", parse_size, "SIZE", "free memory that each slot needs",
            capacity=True, job_file=True, shapes="amount"),
    Keyword("gpus", "part", bounded(0, MAX_GPUS), "N", "GPUs that each slot needs",
            capacity=True, job_file=True, shapes="amount"),
    Keyword("gpu_mem", "part", _gpu_size, "SIZE", "memory that each GPU needs; implies one GPU",
            capacity=True, job_file=True, shapes="amount"),
    Keyword("gpu_model", "part", _model, "MODEL", "part of each GPU's name, or a glob; likewise",
            capacity=True, job_file=True, shapes="kind"),
    Keyword("gpu_shared", "part", parse_switch, None, "take only --gpu-mem of a GPU, beside others",
            capacity=True, job_file=True, shapes="kind"),
    Keyword("use", "part", parse_use, "NAME=N", "units of a counter, such as a licence",
            repeats=True, capacity=True, job_file=True, shapes="amount"),
    Keyword("bind", "part", parse_switch, None, "give each slot CPUs of its own", capacity=True),
    Keyword("count", "part", bounded(1, MAX_SLOTS), "N", "this many slots, all or nothing",
            capacity=True, batch=False),
    Keyword("distinct", "part", parse_switch, None, "each slot on a different host",
            capacity=True, batch=False),
    Keyword("same", "part", parse_field_name, "FIELD",
            "all the slots share one value of this field", capacity=True, batch=False),
    Keyword("hold_load", "part", parse_load, "N", "the load to count; -1 is every CPU (default 1)",
            flag="load", capacity=True),
    Keyword("rating", "part", _expression, "EXPR",
            "rank by this, lowest first; or pack, or fastest"),
    Keyword("favor_host", "part", parse_host, "HOST", "prefer this host if it has a free CPU"),
    Keyword("max_jobs", "part", _job_count, "N", "the most jobs to run; 50% is half the CPUs"),
    Keyword("jobs_running", "part", not_negative, "N", "how many of those run already",
            batch=False),
    Keyword("keep_idle_cpus", "part", _cpu_count, "N", "leave this many CPUs free"),

    Keyword("allow_none", "hold", parse_switch, None, "take only a host with a free CPU"),
    Keyword("wait", "hold", parse_wait, "TIME", "wait this long for room, or forever"),
    Keyword("priority", "hold", bounded(-1_000_000, 1_000_000), "N",
            "the place among waiters; lower goes first", stored=True, job_file=True),
    Keyword("hold_key", "hold", parse_name, "KEY",
            "name the hold, or replace the one with this key", stored=True, batch=False),
    Keyword("hold_time", "hold", parse_duration, "TIME", "how long the hold lasts; 0 places none",
            stored=True),
    Keyword("comment", "hold", parse_text, "TEXT", "a note for others to read", stored=True),
    Keyword("account", "hold", parse_name, "NAME", "the account to charge",
            stored=True, capacity=True),
    Keyword("app", "hold", parse_name, "NAME", "the program, for track records",
            stored=True, capacity=True, job_file=True, shapes="kind"),
    Keyword("size", "hold", parse_positive, "N", "how large the job is, beside others of its app",
            stored=True, job_file=True),
    Keyword("group", "hold", parse_name, "NAME", "keep to the platform of this group's first host",
            stored=True),
    Keyword("platform", "hold", Choice(PLATFORM_LEVELS), "LEVEL",
            "how alike a group's hosts are: coarse or fine"),
    Keyword("sticky", "hold", parse_duration, "TIME",
            "get the same host for the same request, until this long after the last"),

    Keyword("hosts", "selection", _host_list, None, "the names that `host` lists",
            public=False),
    Keyword("here", "part", parse_host, None,
            "the caller's machine, favoured under the default rating", public=False),
    Keyword("among", "part", parse_hosts, None,
            "only these hosts, which the caller's functions accepted", public=False),
    Keyword("ranked", "part", parse_switch, None, "`among` is in order of preference",
            public=False),
    Keyword("avoid", "part", parse_hosts, None, "not these hosts", public=False),
    Keyword("real", "part", parse_switch, None, "no fake host", public=False),
    Keyword("job", "hold", parse_name, None, "names a job through its retries and replicas",
            public=False, stored=True),
    Keyword("session", "hold", parse_name, None, "names the owner of an owned hold",
            public=False, stored=True),
    Keyword("serial", "hold", parse_count, None, "counts that owner's requests",
            public=False, stored=True),
    Keyword("waited", "hold", parse_duration, None, "the time spent waiting before it was re-sent",
            public=False),
    Keyword("fixed_pid", "hold", parse_count, None, "the process whose fixed load this hold is",
            public=False, stored=True),
    Keyword("detach", "part", parse_switch, None, "only hosts that can follow a detached job",
            public=False),
    Keyword("job_id", "hold", parse_job_id, None, "the one job that the hold is for",
            public=False, stored=True),
    Keyword("parent", "hold", parse_job_id, None, "the job that starts it, and may lend it CPUs",
            public=False, stored=True),
    Keyword("parent_rank", "hold", parse_count, None, "which copy of that job", public=False,
            stored=True),
    Keyword("command", "hold", parse_text, None, "that job's command",
            public=False, stored=True),
    Keyword("program", "hold", parse_name, None, "stands in for `app`, among this user's jobs",
            public=False, stored=True),
    Keyword("time_limit", "hold", parse_duration, None, "the longest that it runs; 0 is no limit",
            public=False, stored=True),
    Keyword("batch", "hold", parse_job_id, None, "the id of that job's batch",
            public=False, stored=True),
    Keyword("batch_size", "hold", parse_count, None, "how many jobs that batch has",
            public=False, stored=True),
    Keyword("job_name", "hold", parse_name, None, "the name that its user gave that job",
            public=False, stored=True),
    Keyword("spool", "hold", parse_host, None, "the machine whose spool has that job",
            public=False, stored=True),
)
# fmt: on

PUBLIC = {row.name: row for row in TABLE if row.public}
SELECTION = {row.name: row.parse for row in PUBLIC.values() if row.scope == "selection"}
PART = {row.name: row.parse for row in PUBLIC.values() if row.scope != "hold"}
HOLD = {row.name: row.parse for row in PUBLIC.values() if row.scope == "hold"}
WIRE_SELECTION = {row.name: row.parse for row in TABLE if row.scope == "selection"}
WIRE_PART = {row.name: row.parse for row in TABLE if row.scope != "hold"}
WIRE_HOLD = {row.name: row.parse for row in TABLE if row.scope == "hold"}
STORED = [row.name for row in TABLE if row.stored]


def read_keywords(given: object, parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """Type the keywords that `parsers` knows. Others, and those that are None, are left out."""
    if not isinstance(given, dict):
        raise UsageError(f"a request must be a map, not {brief(given)}")
    typed = {}
    for name, value in given.items():
        if value is not None and name in parsers:
            try:
                typed[name] = parsers[name](value, name)
            except UsageError as error:
                error.fields["keyword"] = name
                raise
    return typed


def read_map(
    given: object, what: str, parsers: Mapping[str, Parser], *required: str
) -> dict[str, Any]:
    typed = read_keywords(given, parsers)
    for name in required:
        if name not in typed:
            raise UsageError(f"{what} needs {name}")
    return typed
