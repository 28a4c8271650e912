"""The options of `rschedule`, in the groups in which commands take them."""

from __future__ import annotations

import os

from schedload._client.requests import put_hosts
from schedload._config.settings import parse_service
from schedload._model import keywords
from schedload._model.errors import UsageError
from schedload._model.fields import class_field
from schedload._model.text import parse_any_name, parse_name, parse_text
from schedload._model.units import brief, parse_count, parse_duration, parse_time_limit
from schedload._model.usage import parse_kind


class Option:
    """With no `metavar` it is a switch, and `--no-NAME` turns it off.

    Its value is found under `keyword`, or else its own name; a list, if it `repeats`.
    """

    def __init__(
        self,
        metavar: str | None,
        parse: keywords.Parser | None,
        help: str,
        *,
        keyword: str | None = None,
        repeats: bool = False,
    ) -> None:
        self.metavar = metavar
        self.parse = parse
        self.help = help
        self.keyword = keyword
        self.repeats = repeats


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


def _field_names(value: object, what: str) -> tuple[str, ...]:
    return keywords.parse_field_names([name.strip() for name in str(value).split(",")], what)


def _elapsed(value: object, what: str) -> float:
    """Nonsense such as -5 or nan is passed on: the chooser ignores it, and keeps the outcome."""
    try:
        return float(str(value))
    except ValueError:
        return parse_duration(value, what)


def parse_signal(value: object, what: str) -> str:
    import signal

    name = str(value).removeprefix("-").upper().removeprefix("SIG")
    if "SIG" + name in signal.Signals.__members__ or (name.isascii() and name.isdigit()):
        return name
    raise UsageError(f"{what} must be a signal such as TERM or 9, not {brief(value)}")


def _output_file(value: object, what: str) -> str:
    name = os.path.normpath(str(value))
    if name.split("/")[0] in ("", ".", ".."):
        raise UsageError(f"{what} must name a file in the output directory, not {brief(value)}")
    return name


def _moment(value: object, what: str) -> object:
    from schedload._client.history import parse_moment

    parse_moment(value, what)
    return value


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


def _flags(*names: str) -> dict[str, Option]:
    return {keywords.PUBLIC[name].flag: _REQUEST[name] for name in names}


def _reworded(name: str, help: str) -> Option:
    return Option(_REQUEST[name].metavar, _REQUEST[name].parse, help)


GENERAL = {
    "dhost": Option("HOST", parse_text, "the choosers, first choice first", repeats=True),
    "port": Option("N", parse_service, "the chooser's port (default 1752)"),
    "config": Option("FILE", None, "the configuration file"),
    "local": Option(None, None, "use no daemon, and look at this machine alone"),
    "json": Option(None, None, "print one line of JSON for each command"),
    "debug": Option(None, None, "say which chooser answered, and how soon"),
    "help": Option(None, None, "explain the commands"),
    "version": Option(None, None, "print the version"),
}
CSV = {"csv": Option(None, None, "print the rows as CSV")}
HOST = _flags("host")
LOAD = _flags("hold_load")
COMMENT = _flags("comment")
APP = _flags("app")
HOLD_TIME = _flags("hold_time")
SELECTION = {
    **_flags(*keywords.SELECTION),
    "similar": Option(None, None, "hosts with this machine's archname and osvers"),
}
PICK = {
    **SELECTION,
    **_flags(*keywords.PUBLIC),
    "no_favor": Option(None, None, "do not prefer this machine"),
}
PRINTED_PICK = {**PICK, "address": Option(None, None, "print what ssh should dial, not the name")}
CAPACITY = {
    **SELECTION,
    **_flags(*(row.name for row in keywords.TABLE if row.capacity)),
    "verbose": Option(None, None, "break the number down by pool"),
}
NOT_FOR_BATCH = _flags(*(row.name for row in keywords.TABLE if not row.batch))
CLOSING = {
    **HOST,
    **COMMENT,
    "for": Option("TIME", parse_duration, "end it after this long"),
    "from": Option("WHEN", None, "book it for 14:00, 'tomorrow 9:30', 'fri 18:00' or an ISO time"),
    "until": Option("WHEN", None, "end it then"),
}
RESERVE = {
    **CLOSING,
    "if_free": Option(None, None, "fail if the host is reserved already, even by you"),
    **_flags("classes", "match", "pool"),
    "similar": SELECTION["similar"],
    "count": _reworded("count", "take this many of the best free hosts, all or none"),
    "wait": _reworded("wait", "wait this long for them to be free"),
}
DRAIN = {**CLOSING, "wait": _reworded("wait", "return once the jobs have ended; TIME is optional")}
RELEASE = {**HOST, "id": Option("ID", parse_name, "cancel this one of `rschedule reservations`")}
ALL = {"all": Option(None, None, "include the hosts that are down")}
USER = {"user": Option("NAME", parse_name, "whose hold it is (administrators only)")}
FORCE = {"force": Option(None, None, "free it though a job runs under it (administrators only)")}
OUTCOME = {
    "outcome": Option("RESULT", keywords.parse_outcome, "ok, failed or timeout"),
    "elapsed": Option("TIME", _elapsed, "the job's run time"),
}
COLUMNS = {
    "fields": Option("A,B", _field_names, "show these fields instead"),
    "sort": Option("FIELD", parse_name, "order by this field; -FIELD reverses"),
}
PROCESS_ORDER = {"sort": Option("mem|cpu", parse_name, "order by this; mem lists idle ones too")}
BOUNDS = {
    "min": Option("N", parse_count, "print at least this"),
    "max": Option("N", parse_count, "print at most this"),
}
FORMAT = {
    "format": Option(
        "TOOL",
        keywords.Choice(("parallel", "distcc", "mpi", "mpich")),
        "free slots for parallel, distcc, mpi (Open MPI) or mpich",
    )
}
KILL = {
    "kill": Option("[SIGNAL]", parse_signal, "print commands that would kill them; run nothing")
}
RESET = {"reset": Option(None, None, "forget the records of --host (administrators only)")}
_replicas = keywords.bounded(1, keywords.MAX_SLOTS)
SSH = {"ssh": Option("COMMAND", None, "how to reach another host (default ssh)")}
LOGIN = SSH | {
    "web": Option(None, None, "print a link that signs a browser in; the argument is rweb's URL"),
    "print": Option(None, None, "on one of the farm's machines, print your personal client.yaml"),
}
OF_USER = {"user": Option("NAME", parse_name, "only this user's")}
FOLLOW = {"follow": Option(None, None, "go on printing until the job ends")}
HISTORY = {
    "since": Option("WHEN", _moment, "such as 2h, 18:00 or 2026-12-24 (default one day)"),
    "until": Option("WHEN", None, "likewise (default now)"),
    **OF_USER,
    "host": _reworded("host", "only this host's"),
    "app": Option("NAME", parse_name, "only this app's"),
    "events": Option(None, None, "show reservations, drains, and hosts coming and going"),
}
USAGE = {
    "since": HISTORY["since"],
    "until": HISTORY["until"],
    "by": Option("KIND", parse_kind, "only user, account, host, app, licence or farm"),
    "name": Option("NAME", parse_any_name, "only the one with this name"),
    "step": Option("TIME", parse_duration, "a row for each interval of this length"),
}
ENVIRONMENT = {
    "env": Option(
        "NAME[=VALUE]", None, "pass this variable, or those that match 'PATTERN*'", repeats=True
    ),
    "env_all": Option(None, None, "pass your environment (default); --no-env-all gives a login's"),
    "cwd": Option("DIR", None, "start in this directory (default the current one)"),
    **SSH,
}
_TIMEOUT = {
    "timeout": Option("TIME", parse_time_limit, "end a job that runs for longer"),
    "grace": Option("TIME", parse_duration, "the time between TERM and KILL (default 30s)"),
    "signal": Option("NAME@TIME", None, "warn a job this long before its --timeout, as in USR1@2m"),
}
CANCEL = {
    "grace": Option("TIME", parse_duration, "the time between TERM and KILL (default the job's)"),
    "signal": Option("NAME", None, "only send this signal, such as USR1"),
    **SSH,
}
_JOB = {
    **ENVIRONMENT,
    **_TIMEOUT,
    "detach": Option(None, None, "print the id, and go on in the background"),
}
EXPLAIN = {**PICK, "timeout": Option("TIME", parse_time_limit, "as for a job with this limit")}
_ONE_SLOT = {name: option for name, option in PICK.items() if name not in NOT_FOR_BATCH}
SHELL = {**_ONE_SLOT, **ENVIRONMENT, **_TIMEOUT, "X": Option(None, None, "forward X11")}
# A plain ssh login cannot be given a device, a seat or a CPU set, and cannot release a hold.
SSH_ALIAS = {
    name: option
    for name, option in _ONE_SLOT.items()
    if not name.startswith("gpu") and name not in ("use", "bind", "max_jobs")
}
QUORUM = {
    "quorum": Option("N", _replicas, "accept a result when this many hosts agree"),
    "max_replicas": Option("N", _replicas, "the most to run (default twice --quorum)"),
    "compare": Option(
        "FILE", _output_file, "compare this file in $SCHEDLOAD_OUTPUT_DIR, not stdout", repeats=True
    ),
    "compare_with": Option("PROGRAM", None, "two replicas agree if PROGRAM DIR1 DIR2 exits 0"),
}
RUN = {
    **PICK,
    **_JOB,
    "log": Option("FILE", None, "a detached job's output; %j is its id (default schedload-%j.log)"),
    "t": Option(None, None, "give the job a terminal"),
    **QUORUM,
}
BATCH = {
    **_ONE_SLOT,
    **_JOB,
    "shell": Option("PROGRAM", parse_name, "run each line with this (default bash)"),
    "retries": Option("N", parse_count, "run a failed job this many times more, elsewhere"),
    "max_failures": Option(
        "N", keywords.bounded(1, 2**31), "start no more once this many jobs have failed"
    ),
    "output_dir": Option("DIR", None, "where outputs and the job log go (default FILE.out)"),
    "resume": Option(None, None, "skip the jobs that the job log shows as finished"),
    "restart": Option(None, None, "run every job afresh, and keep the earlier outputs aside"),
}

# The groups of `--help`.
HELP_GROUPS = {
    "which hosts": [*SELECTION, "rating", "sticky", "favor_host", "no_favor", "group", "platform"],
    "what it needs": [
        "cpus", "mem", "gpus", "gpu_mem", "gpu_model", "gpu_shared", "use", "bind", "count",
        "distinct", "same", "load",
    ],
    "when to start": [
        "wait", "priority", "allow_none", "max_jobs", "jobs_running", "keep_idle_cpus",
    ],
    "the hold": ["hold_key", "hold_time", "comment", "account", "app", "size"],
    "environment": list(ENVIRONMENT),
    "quorum": list(QUORUM),
}  # fmt: skip
# These go first, wherever a command has many options.
MOST_USED = (
    "cpus", "mem", "gpus", "class", "retries", "resume", "timeout", "detach", "X",
)  # fmt: skip

ALIASES = {"h": "help", "duration": "for"} | {row.name: row.flag for row in keywords.TABLE}
