"""`slpolice`: tell owners about CPU hogs and old reservations."""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

from schedload._client.api import ChooserApi, configured_api
from schedload._client.blocking import block
from schedload._jobs.job import ssh_command
from schedload._model.errors import RefusedError, UsageError
from schedload._model.fields import Fields
from schedload._model.messages import ProcessRow
from schedload._model.text import printable
from schedload._model.units import MINUTE, not_negative
from schedload._system import program
from schedload._system.ssh.options import ssh_argv
from schedload._tools import letters
from schedload._tools.letters import Finding
from schedload._tools.limits import is_past, parse_exemption

PROGRAM = "slpolice"

_NICEST = 19
# By custom these mark a process whose owner has chosen its priority.
_CHOSEN_NICE = (1, 10)
# It runs from cron, where one hung host must not hold up the rest for ever.
_COMMAND_SECONDS = 60
# Where sendmail usually is; cron's PATH lacks it.
_SYSTEM_PROGRAMS = "/usr/sbin"
_LIMITS = {
    "cpu_min": "tell of processes with this many minutes of CPU time",
    "renice_min": f"renice those with this many to {_NICEST}, by ssh",
    "reserved_min": "tell of hosts reserved for this many minutes",
}


def argument_parser() -> argparse.ArgumentParser:
    parser = program.argument_parser(
        PROGRAM,
        "Mail the owners of CPU hogs and of old reservations. A limit of 0, the default, is off.",
        f"{PROGRAM} --cpu-min 120 --reserved-min 480 simv=1440 root=0",
    )
    add = parser.add_argument
    for name, meaning in _LIMITS.items():
        add("--" + name.replace("_", "-"), "--" + name, metavar="N", default=0, help=meaning)
    add("--dry-run", "--dry_run", action="store_true", help="only print, as --debug does")
    add("--sendmail", metavar="PROGRAM", default="sendmail", help="what sends the mail")
    add("--ssh", metavar="COMMAND", help="the ssh command, with any options")
    # Schedule::Load mailed this user under --debug, which here sends nothing.
    add("--debug-user", help=argparse.SUPPRESS)
    add(
        "exemptions",
        nargs="*",
        metavar="pattern=minutes",
        help="another limit for a program or a user; 0 exempts",
    )
    return parser


def _call(argv: list[str], text: bytes = b"") -> None:
    path = os.pathsep.join([*os.get_exec_path(), _SYSTEM_PROGRAMS])
    try:
        done = subprocess.run(
            argv,
            input=text,
            capture_output=True,
            timeout=_COMMAND_SECONDS,
            env=os.environ | {"PATH": path},
        )
    except OSError as error:
        raise RefusedError(f"cannot run {argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise RefusedError(f"{argv[0]} took over {_COMMAND_SECONDS} s") from None
    if done.returncode:
        said = printable(done.stderr.decode(errors="replace").strip())
        raise RefusedError(said or f"{argv[0]} exited with {done.returncode}")


class _Patrol:
    def __init__(self, api: ChooserApi, flags: argparse.Namespace) -> None:
        self._cpu_min, self._renice_min, self._reserved_min = limits = [
            not_negative(getattr(flags, name), "--" + name.replace("_", "-")) for name in _LIMITS
        ]
        self._exemptions = list(map(parse_exemption, flags.exemptions))
        if not any(limits):
            raise UsageError("give at least one of --cpu-min, --renice-min and --reserved-min")
        self._api = api
        self._only_print = flags.dry_run or flags.debug
        self._sendmail = flags.sendmail
        self._ssh = ssh_command(self._api, flags.ssh)
        self._status = 0

    def run(self) -> int:
        fields = ["fake", "reserved", "reserved_by", "reserved_at"]
        hosts = block(self._api.host_fields({}, fields))
        by_user: dict[str, list[Finding]] = defaultdict(list)
        for finding in (*self._hogs(hosts), *self._old_reservations(hosts)):
            by_user[finding.user].append(finding)
        for user, findings in sorted(by_user.items()):
            try:
                self._mail(user, findings)
            except RefusedError as error:
                self._fail(f"could not tell {printable(user)}: {error}")
        return self._status

    def _fail(self, message: str) -> None:
        program.complain(PROGRAM, message)
        self._status = 1

    def _hogs(self, hosts: list[Fields]) -> Iterator[Finding]:
        real = {host["hostname"] for host in hosts if not host.get("fake")}
        for process in block(self._api.processes({})):
            if process["hostname"] not in real:
                continue
            if is_past(process, self._cpu_min, self._exemptions):
                yield letters.about_process(letters.HOG, process)
            if self._needs_renice(process):
                try:
                    self._renice(process)
                except RefusedError as error:
                    which = f"{process['pid']} on {process['hostname']}"
                    self._fail(f"could not renice {which}: {error}")
                else:
                    yield letters.about_process(letters.RENICED, process)

    def _needs_renice(self, process: ProcessRow) -> bool:
        is_system = process["user"] == "root" or process["pid"] <= 1
        is_settled = process["nice"] >= _NICEST or process["nice"] in _CHOSEN_NICE
        is_hog = is_past(process, self._renice_min, self._exemptions)
        return is_hog and not (is_system or is_settled)

    def _renice(self, process: ProcessRow) -> None:
        # On Linux each thread has a priority of its own.
        pid = int(process["pid"])
        script = f"renice {_NICEST} -p {pid} $(ls /proc/{pid}/task 2>/dev/null)"
        argv = [
            *ssh_argv(self._ssh, process["address"] or process["hostname"]),
            f"sh -c '{script}'",
        ]
        if self._only_print:
            print(printable(shlex.join(argv)))
        else:
            _call(argv)

    def _old_reservations(self, hosts: list[Fields]) -> Iterator[Finding]:
        now = time.time()
        for host in hosts:
            age = now - host.get("reserved_at", now)
            if host.get("reserved") and 0 < self._reserved_min * MINUTE <= age:
                yield letters.about_reservation(host, age)

    def _mail(self, user: str, findings: list[Finding]) -> None:
        message = letters.letter(user, findings)
        if self._only_print:
            print(f"To: {user}\nSubject: {message['Subject']}\n\n{message.get_content()}")
        else:
            _call([self._sendmail, "-oi", user], message.as_bytes())


def _run(flags: argparse.Namespace) -> int:
    api = configured_api(flags.dhost, flags.port, flags.config)
    with closing(api.choosers):
        return _Patrol(api, flags).run()


def main(argv: Sequence[str] | None = None) -> int:
    flags = argument_parser().parse_intermixed_args(argv)
    return program.exit_status(PROGRAM, lambda: _run(flags))
