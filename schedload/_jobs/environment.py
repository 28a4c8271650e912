"""What of the submitter's environment follows a job, and what the job is told of its slot."""

from __future__ import annotations

import fnmatch
import math
import os
import re
import resource
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from schedload._client.owned_hold import OwnedHold
from schedload._jobs.wrapper.context import matching
from schedload._jobs.wrapper.defaults import JAX_FRACTION, THREAD_COUNTS, TORCH_SETTINGS
from schedload._jobs.wrapper.processes import read_proc
from schedload._model.errors import UsageError
from schedload._model.gpu_shares import framework_limit
from schedload._model.units import MB, brief
from schedload._system.program import complain

if TYPE_CHECKING:
    from schedload._model.messages import Slot

Variables = dict[bytes, bytes]

# docs/jobs.md has these three lists. A job has its host's values of the first.
OF_A_LOGIN = b"""
    HOSTNAME HOST HOSTTYPE MACHTYPE OSTYPE TMPDIR
    HOME USER LOGNAME SHELL MAIL PWD OLDPWD SHLVL _
    DISPLAY XAUTHORITY WAYLAND_DISPLAY SESSION_MANAGER TMUX TMUX_PANE STY
    XDG_RUNTIME_DIR XDG_SESSION_* XDG_SEAT* XDG_VTNR DBUS_* NOTIFY_SOCKET
    SSH_* GPG_AGENT_INFO GPG_TTY KRB5CCNAME
    *_VISIBLE_DEVICES CUDA_DEVICE_ORDER GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
"""
ONLY_BY_NAME = b"""
    SCHEDLOAD_TOKEN SCHEDLOAD_JOB_ID SCHEDLOAD_HOST SCHEDLOAD_HOLD_KEY SCHEDLOAD_COUNT
    SCHEDLOAD_RANK SCHEDLOAD_HOST_RANK SCHEDLOAD_CPUS SCHEDLOAD_CPU_SET SCHEDLOAD_OUTPUT_DIR
    SCHEDLOAD_GPU_MEM SCHEDLOAD_DEFAULTS SCHEDLOAD_HOSTS SCHEDLOAD_LEADER SCHEDLOAD_TRY
    SCHEDLOAD_INDEX SCHEDLOAD_STATUS
"""
SEARCH_PATHS = b"""
    PATH LD_LIBRARY_PATH LD_PRELOAD LD_RUN_PATH DYLD_* LIBRARY_PATH CPATH C_INCLUDE_PATH
    CPLUS_INCLUDE_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH MANPATH MODULEPATH
    PYTHONPATH PYTHONHOME VIRTUAL_ENV CONDA_PREFIX PERL5LIB
"""
_LOGIN_PATH = b"/usr/local/bin:/usr/bin:/bin"
# Linux's limits: on one variable, and on all of them however large the stack may be.
_LARGEST_VARIABLE, _LARGEST_ENVIRONMENT = 128 * 1024, 6 * 1024**2
# For the variables of the login and of the slot.
_ROOM_LEFT = 8192
_LIMITS = {name: getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}


def local_login(here: Variables) -> Variables:
    """What stands for a login's environment, for a job on this machine."""
    login = matching(here, OF_A_LOGIN) | {b"PATH": _LOGIN_PATH}
    for name in matching(login, b"CUDA_*") if b"SCHEDLOAD_JOB_ID" in here else ():
        del login[name]  # We set these for the enclosing job.
    return login


def _for_an_inner_make(here: Variables) -> Variables:
    """make's options and variables, without its job server, which only its children can use."""
    if b"MAKELEVEL" not in here or b"MAKEFLAGS" not in here:
        return {}
    options, dashes, variables = (b" " + here[b"MAKEFLAGS"]).partition(b" -- ")
    kept = [word for word in options.split(b" ") if not word.startswith(b"--jobserver")]
    if b"--jobserver" in options:  # Before make 4.2 the number is left out, which means no limit.
        kept = [word for word in kept if word != b"-j"]
    flags = b" ".join(kept) + dashes + variables
    return {b"MAKEFLAGS": flags[1:], b"MAKELEVEL": here[b"MAKELEVEL"]}


def without_defaults(variables: Variables) -> Variables:
    """Less those that an enclosing job was given by default."""
    defaults = variables.get(b"SCHEDLOAD_DEFAULTS", b"").split()
    return {name: value for name, value in variables.items() if name + b"=" + value not in defaults}


def _free_to_follow(here: Variables) -> Variables:
    staying = matching(here, OF_A_LOGIN + ONLY_BY_NAME)
    return {name: value for name, value in without_defaults(here).items() if name not in staying}


def _check_one_variable(name: str, value: bytes) -> None:
    """Other schedulers take a list. A value may be a secret, so it is never shown."""
    advice = "for several, give each its own --env"
    if re.search(r"[,\s]", name):
        raise UsageError(f"--env takes one name, not {brief(name)}; {advice}")
    if re.match(rb"[^=]*[,;\s][A-Za-z_]\w*=", value):
        complain("rschedule", f"--env {name}=... sets one variable to all that follows; {advice}")


def passed_variables(
    here: Variables, defaults: Sequence[str], words: Sequence[str]
) -> tuple[Variables, Variables]:
    """Those that always follow, and the search paths that follow only to a like platform.

    Each word is NAME, NAME=VALUE or a pattern. Of `defaults`, a name need not be set here.
    """
    passed = _for_an_inner_make(here)
    here = here | passed
    free, by_pattern = _free_to_follow(here), set()
    for is_asked_for, some in ((False, defaults), (True, words)):
        given: Variables = {}
        for word in some:
            name, equals, value = os.fsencode(word).partition(b"=")
            if not name:
                raise UsageError("--env must name a variable")
            if is_asked_for:
                _check_one_variable(os.fsdecode(name), value)
            if equals or name in here:
                given[name] = value if equals else here[name]
            elif any(sign in word for sign in "*?["):
                matches = fnmatch.filter(free, name)
                by_pattern.update(set(matches) - passed.keys())
                passed |= {one: free[one] for one in matches}
                if is_asked_for and not matches:
                    complain("rschedule", f"--env {word} matches no variable that can follow")
            elif is_asked_for:
                raise UsageError(
                    f"--env {word}: it is not set here; export it, or write {word}=VALUE"
                )
        passed |= given
        by_pattern -= given.keys()
    paths = by_pattern.intersection(matching(passed, SEARCH_PATHS))
    search_paths = {name: passed.pop(name) for name in sorted(paths)}
    return passed, search_paths


def check_variables(variables: Mapping[bytes, bytes]) -> None:
    sizes = {}
    for key, value in variables.items():
        name = os.fsdecode(key)
        if not name or "=" in name:
            raise UsageError(f"{brief(name)} cannot be the name of an environment variable")
        if b"\0" in key + value:
            raise UsageError(
                f"the variable {brief(name)} holds a NUL, which no program can be given"
            )
        sizes[name] = len(key) + len(value) + 2
        if sizes[name] > _LARGEST_VARIABLE:
            raise UsageError(
                f"the variable {brief(name)} is too large to pass: {sizes[name]} bytes,"
                " and the limit is 128 KiB"
            )
    limit = min(os.sysconf("SC_ARG_MAX"), _LARGEST_ENVIRONMENT) - _ROOM_LEFT
    if (total := sum(sizes.values()) + 8 * len(sizes)) > limit:  # Each has a pointer.
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise UsageError(
            f"the environment is too large to pass: {total} bytes, and the limit is {limit}."
            f" Its largest variables are {largest}"
        )


def current_umask() -> int:
    """Without setting it where that can be avoided, since another thread may be making a file."""
    if found := read_proc("self/status").partition(b"\nUmask:")[2]:
        return int(found.split(None, 1)[0], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def soft_limits() -> tuple[tuple[str, int | None], ...]:
    """By their names. None is no limit."""
    limits = ((name, resource.getrlimit(which)[0]) for name, which in _LIMITS.items())
    return tuple((name, None if soft == resource.RLIM_INFINITY else soft) for name, soft in limits)


def slot_variables(hold: OwnedHold, rank: int) -> dict[str, str]:
    slot, leader = hold.slots[rank], hold.slots[0]
    variables = {
        "SCHEDLOAD_HOST": slot["host"],
        "SCHEDLOAD_HOLD_KEY": hold.key,
        "SCHEDLOAD_COUNT": str(len(hold.slots)),
        "SCHEDLOAD_RANK": str(rank),
        "SCHEDLOAD_HOST_RANK": str(hold.hostnames[:rank].count(slot["host"])),
        "SCHEDLOAD_CPUS": str(max(1, math.ceil(slot["load"]))),
        "SCHEDLOAD_CPU_SET": ",".join(map(str, slot.get("cpu_set", ()))),
        "SCHEDLOAD_LEADER": leader.get("address", leader["host"]),
    }
    if len(hosts := " ".join(hold.hostnames)) < _LARGEST_VARIABLE - _ROOM_LEFT:
        variables["SCHEDLOAD_HOSTS"] = hosts
    if "gpu_mem" in slot:
        variables["SCHEDLOAD_GPU_MEM"] = str(slot["gpu_mem"])
    if "cuda" in slot:
        variables |= {"CUDA_VISIBLE_DEVICES": slot["cuda"], "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return variables


def defaults_for(slot: Slot, *, is_logged: bool) -> Variables:
    """The runner leaves out those that the user has set, or that do not suit the command."""
    defaults = {b"PYTHONUNBUFFERED": b"1"} if is_logged else {}
    if slot.get("names_cpus"):
        defaults |= dict.fromkeys(THREAD_COUNTS, b"%d" % slot["load"])
    if slot.get("gpu_total"):
        limit = framework_limit(slot["gpu_mem"])
        fraction = b"0.%06d" % (10**6 * limit // (slot["gpu_total"] + 1))
        defaults |= {
            JAX_FRACTION: fraction,
            TORCH_SETTINGS: b"per_process_memory_fraction:" + fraction,
            b"CUPY_GPU_MEMORY_LIMIT": b"%d" % limit,
            b"TF_FORCE_GPU_ALLOW_GROWTH": b"true",
            b"TF_PER_DEVICE_MEMORY_LIMIT_MB": b"%d" % (limit // MB),
        }
    return defaults
