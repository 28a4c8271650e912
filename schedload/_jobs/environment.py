"""What of the submitter's environment follows a job, and what the job is told of its slot."""

from __future__ import annotations

import fnmatch
import math
import os
import resource
from collections.abc import Mapping, Sequence

from schedload._client.owned_hold import OwnedHold
from schedload._jobs.wrapper.processes import own_environment, read_proc
from schedload._model.errors import UsageError
from schedload._model.units import brief
from schedload._system.program import complain

# No pattern matches these. docs/jobs.md has the same list.
STAYS_HERE = """
    HOSTNAME HOST HOSTTYPE MACHTYPE OSTYPE TMPDIR
    HOME USER LOGNAME SHELL MAIL PWD OLDPWD SHLVL _
    DISPLAY XAUTHORITY WAYLAND_DISPLAY SESSION_MANAGER TMUX TMUX_PANE STY
    XDG_RUNTIME_DIR XDG_SESSION_* XDG_SEAT* XDG_VTNR DBUS_* NOTIFY_SOCKET
    SSH_* GPG_AGENT_INFO GPG_TTY KRB5CCNAME
    *_VISIBLE_DEVICES CUDA_DEVICE_ORDER GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
    SCHEDLOAD_JOB_ID SCHEDLOAD_HOST SCHEDLOAD_HOLD_KEY SCHEDLOAD_COUNT SCHEDLOAD_RANK
    SCHEDLOAD_HOST_RANK SCHEDLOAD_CPUS SCHEDLOAD_CPU_SET SCHEDLOAD_OUTPUT_DIR
"""
# Linux's limits: on one variable, and on all of them however large the stack may be.
_LARGEST_VARIABLE, _LARGEST_ENVIRONMENT = 128 * 1024, 6 * 1024**2
# For the variables of the login and of the slot.
_ROOM_LEFT = 8192


def _matching(pattern: str, environment: Mapping[str, str]) -> dict[str, str]:
    names = set(fnmatch.filter(environment, pattern))
    for staying in STAYS_HERE.split():
        names.difference_update(fnmatch.filter(names, staying) if "*" in staying else [staying])
    return {name: environment[name] for name in sorted(names)}


def _for_an_inner_make(environment: Mapping[str, str]) -> dict[str, str]:
    """make's options and variables, without its job slots, which only its own children can use."""
    if "MAKELEVEL" not in environment or "MAKEFLAGS" not in environment:
        return {}
    options, dashes, variables = f" {environment['MAKEFLAGS']}".partition(" -- ")
    kept = (word for word in options.split(" ") if not word.startswith(("-j", "--jobserver")))
    flags = " ".join(kept) + dashes + variables
    return {"MAKEFLAGS": flags[1:], "MAKELEVEL": environment["MAKELEVEL"]}


def passed_variables(defaults: Sequence[str], words: Sequence[str] = ()) -> dict[str, str]:
    """Each is NAME, NAME=VALUE or a pattern. Of `defaults`, a name need not be set here."""
    if not (defaults or words):  # Decoding every variable would be most of a `submit`.
        return _for_an_inner_make(os.environ)
    here = {os.fsdecode(name): os.fsdecode(value) for name, value in own_environment().items()}
    here |= (found := _for_an_inner_make(here))
    given: dict[str, str] = {}
    for is_asked_for, some in ((False, defaults), (True, words)):
        found |= given
        given = {}
        for word in some:
            name, equals, value = word.partition("=")
            if not name:
                raise UsageError("--env must name a variable")
            if equals or name in here:
                given[name] = value if equals else here[name]
            elif any(sign in name for sign in "*?["):
                found |= (matches := _matching(name, here))
                if is_asked_for and not matches:
                    complain("rschedule", f"--env {name} matches no variable that can follow")
            elif is_asked_for:
                raise UsageError(
                    f"--env {name}: it is not set here; export it, or write {name}=VALUE"
                )
    return found | given


def check_variables(variables: Mapping[str, str]) -> None:
    sizes = {}
    for name, value in variables.items():
        if not name or "=" in name:
            raise UsageError(f"{brief(name)} cannot be the name of an environment variable")
        if "\0" in name + value:
            raise UsageError(
                f"the variable {brief(name)} holds a NUL, which no program can be given"
            )
        sizes[name] = len(os.fsencode(f"{name}={value}\0"))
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
        return int(found.split()[0], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def soft_limits() -> str:
    names = (name for name in dir(resource) if name.startswith("RLIMIT_"))
    limits = {name: resource.getrlimit(getattr(resource, name))[0] for name in names}
    return " ".join(
        f"{name}={'none' if soft == resource.RLIM_INFINITY else soft}"
        for name, soft in limits.items()
    )


def slot_variables(hold: OwnedHold, rank: int) -> dict[str, str]:
    slot = hold.slots[rank]
    variables = {
        "SCHEDLOAD_HOST": slot["host"],
        "SCHEDLOAD_HOLD_KEY": hold.key,
        "SCHEDLOAD_COUNT": str(len(hold.slots)),
        "SCHEDLOAD_RANK": str(rank),
        "SCHEDLOAD_HOST_RANK": str(hold.hostnames[:rank].count(slot["host"])),
        "SCHEDLOAD_CPUS": str(max(1, math.ceil(slot["load"]))),
        "SCHEDLOAD_CPU_SET": ",".join(map(str, slot.get("cpu_set", ()))),
    }
    if "cuda" in slot:
        variables |= {"CUDA_VISIBLE_DEVICES": slot["cuda"], "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return variables
