"""Outliving the end of a login, on a host whose logind then kills what the login started."""

import os
import time

from schedload._jobs.wrapper.processes import read_proc

_TIMEOUT = 3.0
_LOGIND = "org.freedesktop.login1"
_SYSTEMD = "org.freedesktop.systemd1"
_KILLS = "ends a user's processes at logout (logind's KillUserProcesses)"


def _session_owner(pid: int) -> str:
    """The uid whose logind session the process is in, or "". After `sudo`, it is not our own."""
    for line in read_proc(f"{pid}/cgroup").decode("latin-1").splitlines():
        _, controllers, path = line.split(":", 2)
        owner, is_session, _ = path.rpartition("/user-")[2].partition(".slice/session-")
        if is_session and controllers in ("", "name=systemd"):  # In cgroup v2, and in v1.
            return owner
    return ""


def _busctl(*words: str) -> "list[str]":
    """The lines of its answer. There are none if it is missing, fails or is too slow."""
    from subprocess import DEVNULL, SubprocessError, check_output

    # The login's own variable may name a bus that the user's manager is not on.
    env = dict(os.environ, DBUS_SESSION_BUS_ADDRESS=f"unix:path=/run/user/{os.getuid()}/bus")
    command = ["busctl", *words]
    try:
        answer = check_output(command, stdin=DEVNULL, stderr=DEVNULL, env=env, timeout=_TIMEOUT)
    except (OSError, SubprocessError):
        return []
    return answer.decode("latin-1").splitlines()


def _ask_logind(path: str, kind: str, *names: str) -> "list[str]":
    """Each value, without its type: `true`, `"ann"` or `2 "ann" "bob"`."""
    path = "/org/freedesktop/login1" + path
    lines = _busctl("get-property", _LOGIND, path, f"{_LOGIND}.{kind}", *names)
    return [line.partition(" ")[2] for line in lines]


def _logind_kills(uid: str) -> bool:
    """Without an answer it is taken not to, which is the default of most distributions."""
    rules = _ask_logind("", "Manager", "KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers")
    if len(rules) != 3 or rules[:2] == ["false", "0"]:
        return False
    _, only, excluded = rules
    if uid == "0" and excluded == "0":  # By default root is excluded, but is not listed.
        return False
    names = _ask_logind(f"/user/_{uid}", "User", "Name")
    # KillOnlyUsers applies even with KillUserProcesses=no.
    return not any(name in excluded or (only != "0" and name not in only) for name in names)


def _leave_session(pids: "list[int]") -> bool:
    """Move them to a new scope of the user's manager. Say whether they have moved."""
    members = [str(pid) for pid in pids if _session_owner(pid)]
    call = ["--user", "call", _SYSTEMD, "/org/freedesktop/systemd1", _SYSTEMD + ".Manager"]
    call += ["StartTransientUnit", "ssa(sv)a(sa(sv))", f"schedload-{os.urandom(6).hex()}.scope"]
    # As in a session, tasks are not limited, and one OOM kill does not end the other processes.
    basic = ["PIDs", "au", str(len(members)), *members, "TasksMax", "t", str(2**64 - 1)]
    job = _busctl(*call, "fail", "3", *basic, "OOMPolicy", "s", "continue", "0")
    job = job or _busctl(*call, "fail", "2", *basic, "0")  # Older scopes have no OOMPolicy.
    deadline = time.monotonic() + _TIMEOUT
    while any(map(_session_owner, pids)):  # The answer comes before the move.
        if not job or time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def outlive_logout(pids: "list[int]") -> str:
    """Have these processes and their future children survive logout, or say why they will not."""
    owner = _session_owner(os.getpid())
    if not owner or not _logind_kills(owner):
        return ""
    # Without lingering, the user's manager and its scopes end soon after the last logout.
    if _ask_logind(f"/user/_{os.getuid()}", "User", "Linger") != ["true"]:
        return _KILLS + "; run `loginctl enable-linger` there"
    if not _leave_session(pids):
        return _KILLS + ", and `systemd --user` did not take them; try `busctl --user` there"
    return ""
