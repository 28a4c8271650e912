"""The options of `rschedule`, in the groups in which commands take them."""

from __future__ import annotations

import os

from schedload._config.settings import parse_service
from schedload._model import keywords
from schedload._model.addresses import parse_port
from schedload._model.errors import UsageError
from schedload._model.options import Option
from schedload._model.text import parse_name, parse_text
from schedload._model.units import (
    brief,
    parse_count,
    parse_duration,
    parse_job_timeout,
    parse_timeout,
)
from schedload._views import options as shared
from schedload._views.options import flags, reworded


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


def parse_ports(value: object, what: str) -> tuple[int, int]:
    """`PORT` or `LOCAL:PORT`. A LOCAL of 0 is any that is free."""
    local, _, port = str(value).rpartition(":")
    if not port.isdigit() or not str(value)[0].isdigit() or ":" in local or "." in local:
        raise UsageError(
            f"{what} must be like 8888, or 9000:8888 for 9000 here, not {brief(value)}"
        )
    return 0 if local == "0" else parse_port(local or port, what), parse_port(port, what)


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
HOST = flags("host")
LOAD = flags("hold_load")
COMMENT = flags("comment")
HOLD_TIME = flags("hold_time")
SIMILAR = {"similar": Option(None, None, "hosts with this machine's archname and osvers")}
SELECTION = shared.SELECTION | SIMILAR
PICK = {**SELECTION, **shared.REQUEST, "no_favor": Option(None, None, "do not prefer this machine")}
PRINTED_PICK = {**PICK, "address": Option(None, None, "print what ssh should dial, not the name")}
NOT_FOR_BATCH = flags(*(row.name for row in keywords.TABLE if not row.batch))
CLOSING = {
    **HOST,
    **COMMENT,
    "for": Option("TIME", parse_timeout, "end it after this long"),
    "from": Option("WHEN", None, "book it for 14:00, 'tomorrow 9:30', 'fri 18:00' or an ISO time"),
    "until": Option("WHEN", None, "end it then"),
}
RESERVE = {
    **CLOSING,
    "if_free": Option(None, None, "fail if the host is reserved already, even by you"),
    **flags("classes", "match", "pool"),
    **SIMILAR,
    "id": Option("ID", parse_name, "change this one of `rschedule reservations`"),
    "count": reworded("count", "take this many of the best free hosts, all or none"),
    "wait": reworded("wait", "wait this long for them to be free"),
}
DRAIN = {**CLOSING, "wait": reworded("wait", "return once the jobs have ended; TIME is optional")}
RELEASE = {**HOST, "id": Option("ID", parse_name, "cancel this one of `rschedule reservations`")}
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
    "owner": Option("USER", parse_name, "join the farm that this user set up with `slsetup ssh`"),
    "web": Option(None, None, "print a link that signs a browser in; the argument is rweb's URL"),
    "print": Option(None, None, "on one of the farm's machines, print your personal client.yaml"),
}
LOGS = {
    "follow": Option(None, None, "go on printing until the job ends; or -f"),
    "tail": Option("N", parse_count, "begin with the last N lines"),
    **SSH,
}
ENVIRONMENT = {
    "env": Option(
        "NAME[=VALUE]", None, "pass this variable, or those that match 'PATTERN*'", repeats=True
    ),
    "env_all": Option(None, None, "pass your environment (default); --no-env-all gives a login's"),
    "cwd": Option("DIR", None, "start in this directory (default the current one)"),
    **SSH,
}
SYNC = {
    "sync": Option(None, None, "run in a copy of this directory, less what git ignores"),
    "fetch": Option("PATTERN", None, "bring these results back from that copy", repeats=True),
}
FORWARD = {
    "forward": Option(
        "PORT", parse_ports, "reach the job's PORT from here; or LOCAL:PORT", repeats=True
    ),
}
_TIMEOUT = {
    "timeout": Option("TIME", parse_job_timeout, "end a job that runs for longer"),
    "grace": Option("TIME", parse_duration, "the time between TERM and KILL (default 30s)"),
    "signal": Option("NAME@TIME", None, "warn a job this long before its --timeout, as in USR1@2m"),
}
WAIT = {
    "all": Option(None, None, "all your jobs and batches"),
    "name": Option("NAME", None, "those of yours that have this name"),
}
CANCEL = {
    **WAIT,
    "user": Option(
        "USER", parse_name, "all this user's, or with --name those (administrators only)"
    ),
    "grace": Option("TIME", parse_duration, "the time between TERM and KILL (default the job's)"),
    "signal": Option("NAME", None, "only send this signal, such as USR1"),
    **SSH,
}
AFTER = {
    "after": Option("ID", None, "start once this job or batch has succeeded", repeats=True),
    "after_any": Option("ID", None, "start once it has ended, in any way", repeats=True),
}
_JOB = {
    **ENVIRONMENT,
    **SYNC,
    **_TIMEOUT,
    "detach": Option(None, None, "put it in your spool, and print its id"),
    "via": Option("HOST", parse_name, "use your spool on this machine, which stays on"),
    "name": Option("NAME", None, "a name for listings, `cancel` and `wait`"),
    **AFTER,
    "on_end": Option("COMMAND", None, "run this here, or on the --via machine, at the end"),
    "retries": Option("N", parse_count, "run a failed job this many times more, elsewhere"),
    "retry_on": Option(
        "STATUS", None, "only after this status, or if it was cut off", repeats=True
    ),
}
_OF_A_BATCH = {
    "max_failures": Option(
        "N", keywords.bounded(1, 2**31), "start no more once this many jobs have failed"
    ),
    "output_dir": Option("DIR", None, "where outputs and the job log go"),
    "resume": Option(None, None, "skip the jobs that the job log shows as finished"),
    "restart": Option(None, None, "run every job afresh, and keep the earlier outputs aside"),
}
EXPLAIN = PICK | shared.TIME_LIMIT
_ONE_SLOT = {name: option for name, option in PICK.items() if name not in NOT_FOR_BATCH}
BESIDE = {
    "job": Option(
        "ID", parse_name, "open it beside this job of yours, with its directory and GPUs"
    ),
    "X": Option(None, None, "forward X11"),
    **FORWARD,
    **SSH,
    "env": ENVIRONMENT["env"],
}
SHELL = {**_ONE_SLOT, **ENVIRONMENT, **SYNC, **_TIMEOUT, **BESIDE}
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
    **FORWARD,
    "t": Option(None, None, "give the job a terminal"),
    "fail_fast": Option(None, None, "end all the copies of --count when one fails"),
    "array": Option("INDEXES", None, "a batch, with a job for each $SCHEDLOAD_INDEX: 1-40, 2-8:3"),
    **_OF_A_BATCH,
    **QUORUM,
}
BATCH = {
    **_ONE_SLOT,
    **_JOB,
    "shell": Option("PROGRAM", parse_name, "run each line with this (default bash)"),
    **_OF_A_BATCH,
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
    "with no shared disk": [*SYNC, *FORWARD],
    "walking away": ["via", "name", *AFTER, "on_end", "retry_on"],
    "quorum": list(QUORUM),
}  # fmt: skip
# These go first, wherever a command has many options.
MOST_USED = (
    "cpus", "mem", "gpus", "class", "retries", "resume", "timeout", "detach", "X",
)  # fmt: skip

ALIASES = {"h": "help", "f": "follow", "duration": "for"}
