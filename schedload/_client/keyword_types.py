"""The library's keywords, for type checkers and editors, which show the text under each.

Import this only under TYPE_CHECKING. A test keeps it in step with `_model.keywords.TABLE`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from datetime import timedelta
from typing import IO, Any, Literal, TypedDict

from schedload._client.host import Host

PathOrText = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Patterns = PathOrText | Iterable[PathOrText]
Argv = PathOrText | Sequence[PathOrText]
# Names are text or bytes. With a union of two mappings, mypy rejects a literal of mixed values.
Environment = Mapping[Any, PathOrText]
Duration = float | str | timedelta
Hosts = str | Sequence[str] | Set[str]
Redirection = int | IO[Any] | None


class SelectionKeywords(TypedDict, total=False):
    classes: str | Sequence[str] | Set[str] | None
    """Hosts in any of these classes. Where no host has the class, a true field will do."""
    match: str | Callable[[Host], object] | None
    """Hosts for which this is true: an expression such as `"mem_free > 8*GB"`, or a function."""
    allow_reserved: bool | None
    """Include reserved hosts. By default listings do; picks and counts of free slots do not."""
    mine: bool | None
    """Only the hosts that you have reserved."""
    pool: str | None
    """Hosts in this pool and those below it."""
    host: Hosts | None
    """This host only; or these, as a list or as text such as `"node[01-16],gpu3"`."""


class ReserveKeywords(TypedDict, total=False):
    classes: str | Sequence[str] | Set[str] | None
    """Hosts in any of these classes. Where no host has the class, a true field will do."""
    match: str | None
    """Hosts for which this expression is true, such as `"mem_total > 64*GB"`."""
    pool: str | None
    """Hosts in this pool and those below it."""


class _LoadKeyword(TypedDict, total=False):
    hold_load: float | None
    """The load that the hold counts on each host: 1 by default, and -1 for every CPU."""


class PartKeywords(SelectionKeywords, _LoadKeyword, total=False):
    cpus: int | None
    """Free CPUs that each slot needs. This is also its load, so leave out `hold_load`."""
    mem: float | str | None
    """Free memory that each slot needs: bytes, or text such as `"8G"`."""
    gpus: int | None
    """GPUs that each slot needs. No other hold gets them, unless both have `gpu_shared`."""
    gpu_mem: float | str | None
    """Memory that each GPU must have: bytes, or text such as `"20G"`. It implies one GPU."""
    gpu_model: str | None
    """Part of each GPU's name, or a glob for it, in any letter case. It implies one GPU."""
    gpu_shared: bool | None
    """Take only `gpu_mem` of each GPU, and leave the rest to other such holds."""
    use: dict[str, int] | str | Sequence[str | tuple[str, int]] | Set[str] | None
    """Units of counters, such as licences, for each slot: `{"vcs": 1}` or `"vcs=1"`."""
    bind: bool | None
    """Give each slot CPUs of its own."""
    count: int | None
    """This many slots, all or nothing."""
    distinct: bool | None
    """Put each of the `count` slots on a different host."""
    same: str | None
    """All the `count` slots share one value of this field, such as `"rack"`."""
    rating: str | Callable[[Host], float | None] | None
    """Rank hosts by this, lowest first: an expression, a function, `"pack"` or `"fastest"`."""
    favor_host: str | None
    """Prefer this host if it has a free CPU. `best` prefers this machine unless this is None."""
    max_jobs: float | str | None
    """With `allow_none` or `wait`, grant nothing unless `jobs_running` is below this.

    `"50%"` or -0.5 is half of the matching hosts' CPUs.
    """
    jobs_running: float | None
    """How many of `max_jobs` run already."""
    keep_idle_cpus: float | str | None
    """With `allow_none` or `wait`, grant nothing unless this many CPUs are free.

    `"50%"` or -0.5 is half of the matching hosts' CPUs.
    """


class HoldKeywords(_LoadKeyword, total=False):
    allow_none: bool | None
    """Take only a host with a free CPU."""
    wait: Duration | bool | None
    """Wait this long for room: seconds, text such as `"10m"`, or True or `"forever"`."""
    priority: int | None
    """The place among waiters; lower goes first. Below 0 is for administrators."""
    hold_key: str | None
    """Name the hold, or replace your hold with this key."""
    hold_time: Duration | None
    """How long the hold lasts: seconds, or text such as `"1h30m"`. With `best`, 0 places none."""
    comment: str | None
    """A note for others to read in listings."""
    account: str | None
    """The account to charge."""
    app: str | None
    """The program, for track records. Hosts on which it has been failing go last."""
    size: float | None
    """How large the job is, beside others of its `app`."""
    group: str | None
    """Keep to the platform of this group's first host."""
    platform: Literal["coarse", "fine"] | None
    """How alike the hosts of a `group` are: `"coarse"`, the default, or `"fine"`."""
    sticky: Duration | None
    """Give you the same host for the same request, until this long after the last one."""


class RequestKeywords(PartKeywords, HoldKeywords):
    pass


class StandaloneKeywords(RequestKeywords, total=False):
    dhost: str | Iterable[str] | None
    """The choosers, first choice first. By default, from SLCHOOSED_HOST or client.yaml."""
    port: int | None
    """The choosers' port. By default, from SLCHOOSED_PORT or client.yaml, or else 1752."""


class _CommandKeywords(TypedDict, total=False):
    stdin: Redirection
    """A file, a descriptor, `subprocess.PIPE` or `DEVNULL`. By default, this process's stdin."""
    stdout: Redirection
    """A file, a descriptor, `subprocess.PIPE` or `DEVNULL`. By default, this process's stdout."""
    stderr: Redirection
    """Like `stdout`; or `subprocess.STDOUT`, to merge the two."""
    shell: bool
    """Run the command by `/bin/sh -c`."""
    cwd: PathOrText | None
    """The job's directory on its host. By default, the current one."""
    env: Environment | None
    """Variables to add to the job's environment. Unlike in `subprocess`, the rest stay."""
    env_all: bool | None
    """With False, the job has a login's environment, and not this process's."""
    grace: Duration | None
    """The time that the job has between TERM and KILL; 30 s by default."""
    text: bool
    """Decode the output that is kept or piped."""
    encoding: str | None
    """The encoding of input and output text. It implies `text`."""
    errors: str | None
    """How to handle encoding errors, as in `bytes.decode`. It implies `text`."""
    ssh: PathOrText | None
    """How to reach the host: a command with its options, or the path of a program."""
    sync: bool
    """Run it in a copy of the current directory, less what git ignores."""
    fetch: Patterns | None
    """Bring these results back from that copy when the job has ended."""


class _WaitedKeywords(_CommandKeywords, total=False):
    input: str | bytes | None
    """Send this to the job's stdin."""
    capture_output: bool
    """Keep stdout and stderr in the result."""
    timeout: Duration | None
    """End the job after this long, and raise `subprocess.TimeoutExpired`."""
    signal: str | None
    """Warn the job before its `timeout`, as in `"USR1@2m"`."""
    check: bool
    """Raise `subprocess.CalledProcessError` if the job's status is not 0."""


class _RankKeyword(TypedDict, total=False):
    rank: int | None
    """The slot to run in. By default, the first on a real host."""


class RunKeywords(_WaitedKeywords, _RankKeyword):
    pass


class PopenKeywords(_CommandKeywords, _RankKeyword, total=False):
    bufsize: int
    """The buffering of the pipes, as in `open`."""


class CommonKeywords(_WaitedKeywords, RequestKeywords):
    pass


class JobKeywords(CommonKeywords, total=False):
    name: str | None
    """A name for listings, and for `rschedule cancel --name` and `wait --name`."""
    fail_fast: bool
    """End all the `count` copies when one fails."""


class SubmitKeywords(JobKeywords, total=False):
    detach: bool
    """Put the job in your spool, so that it outlives this process. The rest need this."""
    via: str | None
    """Use your spool on that machine."""
    log: PathOrText | None
    """The file for its output. `%j` is its id."""
    after: str | list[str] | None
    """Start once the jobs or batches with these ids have succeeded."""
    after_any: str | list[str] | None
    """Start once they have ended, in any way."""
    on_end: str | None
    """A line for bash, which is run on the spool's machine when the job has ended."""
    retries: int | None
    """Run it this many times more if it fails."""
    retry_on: int | list[int] | None
    """Only after these statuses, or if it was cut off."""
