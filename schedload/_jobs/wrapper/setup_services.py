"""For `slsetup ssh`: keeping a user's daemons running, by systemd or else by a keeper and cron.

Each daemon has a script in the host's folder `start`, which either of them runs.
"""

import os
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from schedload._jobs.wrapper import setup_home as home
from schedload._jobs.wrapper.frames import ErrandFailed
from schedload._jobs.wrapper.logout import outlive_logout
from schedload._jobs.wrapper.processes import SPOOL_MODULE, read_proc
from schedload._jobs.wrapper.setup_home import FOLDER, HOSTNAME

DAEMONS = ("slchoosed", "slreportd", "rweb")
_KEEPER = "schedload._setup.over_ssh.keeper"
_START = FOLDER / "start"
_START_IN_HOME = _START.relative_to(home.HOME)
_UNITS = home.HOME / ".config/systemd/user"
# This empty file says that lingering was off until slsetup turned it on.
_MADE_LINGER = FOLDER / "made-linger"
_STOPPING_SECONDS, _MANAGER_SECONDS = 15, 10
# These variables of a login would beat the files.
OVERRIDING = ("SLCHOOSED_HOST", "SLCHOOSED_PORT", "SCHEDLOAD_TOKEN", "SCHEDLOAD_TLS_CA")
# The log is a file, so its lines need their times.
_SCRIPT = """unset {overriding} JOURNAL_STREAM
{exports}cd {folder} || exit
[ -z "$(find {name}.log -size +10M 2>/dev/null)" ] || mv {name}.log {name}.log.1
exec {command} >> {name}.log 2>&1
"""
# Hosts that share a home see each other's units.
_UNIT = """[Unit]
Description=schedload {name}
ConditionHost={host}
StartLimitIntervalSec=0

[Service]
ExecStart=/bin/sh "%h/{start}/{name}"
{settings}
"""
_OF_A_DAEMON = """Type=notify
ExecReload=/bin/kill -HUP $MAINPID
Restart=always
RestartSec=2
RestartPreventExitStatus=2
WatchdogSec=60"""
# The spool and its jobs stay in this unit, and nothing that is done to the unit may end them.
_OF_THE_SPOOL = """Type=oneshot
RemainAfterExit=yes
KillMode=process
OOMPolicy=continue
TasksMax=infinity"""


def _systemctl(*words: str) -> "tuple[bool, str]":
    runtime = f"/run/user/{os.getuid()}"
    bus = {"XDG_RUNTIME_DIR": runtime, "DBUS_SESSION_BUS_ADDRESS": f"unix:path={runtime}/bus"}
    return home.run("systemctl", "--user", *words, variables=bus)


def _loginctl(verb: str, *words: str) -> "tuple[bool, str]":
    return home.run("loginctl", "--no-ask-password", verb, os.getuid(), *words)


def _undo_lingering() -> None:
    if _MADE_LINGER.exists():
        _loginctl("disable-linger")
        _MADE_LINGER.unlink()


def _has_lasting_manager() -> bool:
    if "=yes" not in _loginctl("show-user", "--property=Linger")[1]:
        if not _loginctl("enable-linger")[0]:
            return False
        home.write(_MADE_LINGER, b"")
    give_up_at = time.monotonic() + _MANAGER_SECONDS
    while not _systemctl("show-environment")[0]:
        if time.monotonic() > give_up_at:
            _undo_lingering()
            return False
        time.sleep(0.2)
    return True


def _unit(name: str) -> str:
    return f"schedload-{HOSTNAME}-{name}.service"


def _remove_units(names: "tuple[str, ...]") -> None:
    units = [unit for unit in map(_unit, names) if (_UNITS / unit).exists()]
    if units:
        _systemctl("stop", *units)
        _systemctl("reset-failed", *units)
        for unit in units:
            home.unlink(_UNITS / "default.target.wants" / unit)
            home.unlink(_UNITS / unit)
        _systemctl("daemon-reload")


def _start_units(daemons: "list[str]") -> None:
    for name in [*daemons, "spool"]:
        settings = _OF_A_DAEMON if name in daemons else _OF_THE_SPOOL
        text = _UNIT.format(name=name, host=HOSTNAME, start=_START_IN_HOME, settings=settings)
        home.write(_UNITS / _unit(name), text.encode(), 0o644)
        home.link(_UNITS / "default.target.wants" / _unit(name), _UNITS / _unit(name))
    _systemctl("daemon-reload")
    works, said = _systemctl("start", "--no-block", *map(_unit, daemons))
    if not works:
        raise ErrandFailed(f"`systemctl --user start` failed: {home.last_lines(said)}")


def _set_cron_line(when: "str | None") -> bool:
    """Keep the user's other lines. Say whether the crontab is as it should be."""
    script = f"{_START_IN_HOME}/keeper"
    works, said = home.run("crontab", "-l", variables={"LC_ALL": "C"})
    # The second is BusyBox's. After any other failure, writing could lose the user's lines.
    if not works and "no crontab" not in said and "can't open" not in said:
        return False
    old = said.rstrip("\n").split("\n") if works and said else []
    new = [line for line in old if script not in line]
    new += [f'{when} /bin/sh "$HOME/{script}"'] if when else []
    data = os.fsencode("".join(line + "\n" for line in new))
    return new == old or home.run("crontab", "-" if new else "-r", data=data)[0]


def _may_have_cron() -> bool:
    """A container often has `crontab` and no cron. /proc may hide other users' processes."""
    names = {read_proc(pid + "/comm").strip() for pid in os.listdir("/proc") if pid.isdigit()}
    return not read_proc("1/comm") or any(name.endswith((b"cron", b"crond")) for name in names)


def _start_keeper() -> None:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SSH_")}
    nothing, argv = subprocess.DEVNULL, ["/bin/sh", str(_START / "keeper")]
    subprocess.Popen(
        argv, stdin=nothing, stdout=nothing, stderr=nothing, env=environment, start_new_session=True
    )


def _processes(*names: str) -> "list[int]":
    """This host's processes that run one of these programs or modules."""
    folders = HOSTNAME, HOSTNAME.lower()
    return [
        pid
        for pid, words in home.running().items()
        if words[3:] and os.path.basename(words[2]) in names
        if any(os.path.basename(word) in folders for word in words[3:])
    ]


def _end(*names: str) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in _processes(*names):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        give_up_at = time.monotonic() + _STOPPING_SECONDS
        while _processes(*names) and time.monotonic() < give_up_at:
            time.sleep(0.05)


def _stop_daemons() -> None:
    _remove_units(DAEMONS)
    _end(_KEEPER)
    _end(*DAEMONS)


def start(release: Path, daemons: "dict[str, list[str]]", settings: str) -> "tuple[str, bool]":
    """Return how they are kept running, and whether they had to be started.

    `daemons` has the arguments of each. `settings` is a digest of the files that they read.
    """
    programs = release / "bin"
    commands = {name: [programs / name, "--config", FOLDER, *daemons[name]] for name in daemons}
    commands["spool"] = [programs / "rschedule", "spool"]
    commands["keeper"] = [programs / "python", "-Im", _KEEPER, FOLDER, *daemons]
    # The spool must be found at boot where a login finds it.
    places = [name for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME") if os.environ.get(name)]
    exports = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in places)
    for name, words in commands.items():
        command = " ".join(shlex.quote(str(word)) for word in words)
        text = _SCRIPT.format(
            overriding=" ".join(OVERRIDING),
            exports=exports,
            folder=shlex.quote(str(FOLDER)),
            name=name,
            command=command,
        )
        home.write(_START / name, os.fsencode(text))

    if _has_lasting_manager():
        how = "systemd"
        _set_cron_line(None)
    else:
        is_killed = bool(outlive_logout([os.getpid()]))
        has_cron = _set_cron_line("* * * * *" if is_killed else "@reboot") and _may_have_cron()
        how = ("cron" if has_cron else "keeper") + "_until_logout" * is_killed
    stamp = ascii((how, settings, commands)).encode()
    needed = [*daemons] if how == "systemd" else [*daemons, _KEEPER]
    if home.read(_START / "started") == stamp and all(map(_processes, needed)):
        return how, False
    _stop_daemons()
    if how == "systemd":
        _start_units(list(daemons))
    else:
        _remove_units(("spool",))
        _start_keeper()
    home.write(_START / "started", stamp)
    return how, True


def stop() -> None:
    """End the daemons and the spool's process for good. Jobs are left running."""
    _set_cron_line(None)
    _stop_daemons()
    _remove_units(("spool",))
    _end(SPOOL_MODULE)
    _undo_lingering()
    shutil.rmtree(_START, ignore_errors=True)
