"""The options of `rschedule`, in the groups in which commands take them."""

from __future__ import annotations

import os

from schedload._model import keywords
from schedload._model.addresses import parse_port
from schedload._model.errors import UsageError
from schedload._model.fields import class_field
from schedload._model.text import parse_name, parse_text
from schedload._model.units import brief, parse_count, parse_duration, parse_time_limit


class Option:
    """With no `metavar` it is a switch, and `--no-NAME` turns it off.

    Its value is found under `keyword`, or else its own name; a list, if it `repeats`.
    """

    __slots__ = ("metavar", "parse", "help", "keyword", "repeats")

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


def _request(keyword: str, metavar: str | None, help: str) -> Option:
    return Option(
        metavar, keywords.PART.get(keyword) or keywords.HOLD[keyword], help, keyword=keyword
    )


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


GENERAL = {
    "dhost": Option("HOST", parse_text, "the choosers, first choice first", repeats=True),
    "port": Option("N", parse_port, "the chooser's port (default 1752)"),
    "config": Option("FILE", None, "the configuration file"),
    "local": Option(None, None, "use no daemon, and look at this machine alone"),
    "json": Option(None, None, "print one line of JSON for each command"),
    "debug": Option(None, None, "say which chooser answered, and how soon"),
    "help": Option(None, None, "explain the commands"),
    "version": Option(None, None, "print the version"),
}
HOST = {"host": _request("host", "HOST", "this host only; for a change, by default this machine")}
SELECTION = {
    "class": Option(
        "CLASS", _class, "hosts in this class; repeat for any of several", repeats=True
    ),
    "match": Option("EXPR", _expression, "hosts for which the expression is true"),
    "allow_reserved": _request("allow_reserved", None, "include reserved hosts"),
    "similar": Option(None, None, "hosts with this machine's archname and osvers"),
    "pool": _request("pool", "POOL", "hosts in this pool and those below it"),
    **HOST,
}
LOAD = {"load": _request("hold_load", "N", "the load to count; -1 is every CPU (default 1)")}
COMMENT = {"comment": _request("comment", "TEXT", "a note for others to read")}
APP = {"app": _request("app", "NAME", "the program, for track records")}
HOLD_TIME = {"hold_time": _request("hold_time", "TIME", "how long the hold lasts; 0 places none")}
RESOURCES = {
    "cpus": _request("cpus", "N", "free CPUs that each slot needs"),
    "mem": _request("mem", "SIZE", "free memory that each slot needs"),
    "gpus": _request("gpus", "N", "GPUs that each slot needs"),
    "use": Option("NAME=N", _use, "units of a counter, such as a licence", repeats=True),
    "bind": _request("bind", None, "give each slot CPUs of its own"),
    "count": _request("count", "N", "this many slots, all or nothing"),
    "distinct": _request("distinct", None, "each slot on a different host"),
    "account": _request("account", "NAME", "the account to charge"),
    **LOAD,
    **APP,
}
PICK = {
    **SELECTION,
    **RESOURCES,
    **COMMENT,
    **HOLD_TIME,
    "rating": Option("EXPR", _expression, "rank by this, lowest first; or pack, or fastest"),
    "wait": _request("wait", "TIME", "wait this long for room, or forever"),
    "priority": _request("priority", "N", "the place among waiters; lower goes first"),
    "hold_key": _request("hold_key", "KEY", "name the hold, or replace the one with this key"),
    "allow_none": _request("allow_none", None, "take only a host with a free CPU"),
    "favor_host": _request("favor_host", "HOST", "prefer this host if it has a free CPU"),
    "no_favor": Option(None, None, "do not prefer this machine"),
    "max_jobs": _request("max_jobs", "N", "the most jobs to run; -0.5 is half the CPUs"),
    "jobs_running": _request("jobs_running", "N", "how many of those run already"),
    "keep_idle_cpus": _request("keep_idle_cpus", "N", "leave this many CPUs free"),
    "size": _request("size", "N", "how large the job is, beside others of its app"),
    "group": _request("group", "NAME", "keep to the platform of this group's first host"),
    "platform": _request("platform", "LEVEL", "how alike a group's hosts are: coarse or fine"),
}
CLOSING = {**HOST, **COMMENT, "for": Option("TIME", parse_duration, "end it after this long")}
USER = {"user": Option("NAME", parse_name, "whose hold it is (administrators only)")}
OUTCOME = {
    "outcome": Option("RESULT", keywords.parse_outcome, "ok, failed or timeout"),
    "elapsed": Option("TIME", _elapsed, "the job's run time"),
}
COLUMNS = {
    "fields": Option("A,B", _field_names, "show these fields instead"),
    "sort": Option("FIELD", parse_name, "order by this field; -FIELD reverses"),
}
BOUNDS = {
    "min": Option("N", parse_count, "print at least this"),
    "max": Option("N", parse_count, "print at most this"),
}
FORMAT = {
    "format": Option(
        "TOOL",
        keywords.one_of(("parallel", "distcc", "mpi")),
        "free slots for parallel, distcc or mpi",
    )
}
KILL = {
    "kill": Option("[SIGNAL]", parse_signal, "print commands that would kill them; run nothing")
}
VERBOSE = {"verbose": Option(None, None, "break the number down by pool")}
RESET = {"reset": Option(None, None, "forget the records of --host (administrators only)")}
_replicas = keywords.bounded(1, keywords.MAX_SLOTS)
_JOB = {
    "ssh": Option("COMMAND", None, "how to reach another host (default ssh)"),
    "env": Option("NAME[=VALUE]", None, "pass this variable to the job", repeats=True),
    "timeout": Option("TIME", parse_time_limit, "end a job that runs for longer"),
}
RUN = {
    **_JOB,
    "t": Option(None, None, "give the job a terminal"),
    "quorum": Option("N", _replicas, "accept a result when this many hosts agree"),
    "max_replicas": Option("N", _replicas, "the most to run (default twice --quorum)"),
    "compare": Option(
        "FILE", _output_file, "compare this file in $SCHEDLOAD_OUTPUT_DIR, not stdout", repeats=True
    ),
}
BATCH = {
    **_JOB,
    "retries": Option("N", parse_count, "run a failed job this many times more, elsewhere"),
    "max_failures": Option(
        "N", keywords.bounded(1, 2**31), "start no more once this many jobs have failed"
    ),
    "output_dir": Option("DIR", None, "where outputs and the job log go (default FILE.out)"),
    "resume": Option(None, None, "skip the jobs that the job log shows as finished"),
}

ALIASES = {"hold_load": "load", "classes": "class", "h": "help", "duration": "for"}
