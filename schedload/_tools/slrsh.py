"""`slrsh`: one command on many hosts."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import signal
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing

from schedload._client.api import ChooserApi, configured_api
from schedload._jobs.job import ssh_command
from schedload._model.errors import Error
from schedload._model.text import counted, printable
from schedload._model.units import parse_count
from schedload._system import program
from schedload._system.ssh.options import ssh_argv
from schedload._system.ssh.own_farm import destination_of
from schedload._tools.fan_out import FanOut, Result, Spool, Target, print_summary
from schedload._tools.host_lists import Roster

PROGRAM = "slrsh"

# Each ssh takes three file descriptors, of the usual 1,024, and a fourth with --stdin.
_DEFAULT_FANOUT, _MAX_FANOUT, _MAX_FANOUT_WITH_INPUT = 32, 256, 192
_EACH_HOST = re.compile(r"@HOSTS\b")
_ANY_HOST = re.compile(r"@HOSTS?\b")
_EXITS = ("exit", "quit", "x", "q")


def argument_parser() -> argparse.ArgumentParser:
    parser = program.argument_parser(
        PROGRAM,
        "Run a shell command on the farm's hosts by ssh; with no command, prompt for them.\n"
        "In a command @HOST is the host that it runs on, and @HOSTS repeats it for each host.",
        f"{PROGRAM} --hosts sim,-sim7 --parallel --summary uname -r",
    )
    add = parser.add_argument
    add(
        "--hosts",
        action="append",
        metavar="LIST",
        help="names, node[01-16], classes or ALL (the default); -NAME takes away; may be repeated",
    )
    add("--parallel", action="store_true", help="run on several hosts at once, with no input")
    add("--stdin", action="store_true", help="with --parallel, send the input to every host")
    add(
        "--fanout",
        metavar="N",
        default=_DEFAULT_FANOUT,
        help=f"with --parallel, the most hosts at once (default {_DEFAULT_FANOUT})",
    )
    add("--noprefix", "--no-prefix", action="store_true", help="put no host name before each line")
    add("--summary", action="store_true", help="print each distinct output once, with its hosts")
    add("--ssh", metavar="COMMAND", help="the ssh command, with any options")
    add("command", nargs=argparse.REMAINDER, help="joined by spaces, and read by the remote shell")
    return parser


def _read_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    flags = argument_parser().parse_args(argv)
    command = flags.command
    flags.command = " ".join(command[1:] if command[:1] == ["--"] else command)
    return flags


class _Shell:
    def __init__(self, api: ChooserApi, flags: argparse.Namespace) -> None:
        fanout = parse_count(flags.fanout, "--fanout", minimum=1, maximum=_MAX_FANOUT)
        if flags.stdin:
            fanout = min(fanout, _MAX_FANOUT_WITH_INPUT)
        self._at_once = fanout if flags.parallel else 1
        self._api, self._flags = api, flags
        self._ssh = ssh_command(api, flags.ssh)
        self._roster = Roster(api)
        self._hosts = self._roster.choose(flags.hosts or ["ALL"])

    def _commands(self, command: str, host: str) -> Iterator[list[str]]:
        address = self._roster.addresses[host]
        # If the ssh command asks for a terminal, as sudo may need, leave it as it is.
        wants_terminal = "-t" in self._ssh or "-tt" in self._ssh
        ssh = (
            [*self._ssh, destination_of(address)]
            if wants_terminal
            else ssh_argv(self._ssh, address)
        )
        for name in self._hosts if _EACH_HOST.search(command) else [host]:
            argv = [*ssh, _ANY_HOST.sub(name, command)]
            if self._flags.debug:
                program.complain(PROGRAM, shlex.join(argv))
            yield argv

    def _stdin(self) -> Spool | int | None:
        # If the commands come from a pipe, ssh must not read it: it would take the later ones.
        if sys.stdin is None or not (self._flags.command or sys.stdin.isatty()):
            return subprocess.DEVNULL
        # A terminal, or a device such as /dev/null.
        is_device = stat.S_ISCHR(os.fstat(0).st_mode)
        # The input may belong to a `while read` loop around us.
        if self._at_once > 1 and not self._flags.stdin:
            if not is_device and os.isatty(2):
                program.complain(PROGRAM, "--parallel sends no input; add --stdin, or </dev/null")
            return subprocess.DEVNULL
        if len(self._hosts) == 1 or (is_device and self._at_once == 1):
            return None
        return Spool()

    def run(self, command: str) -> int:
        targets = [Target(host, self._commands(command, host), Result()) for host in self._hosts]
        flags = self._flags
        fan_out = FanOut(
            self._at_once, prefix=not flags.noprefix, collect=flags.summary, stdin=self._stdin()
        )
        stopped_by = fan_out.run(targets)
        if flags.summary:
            print_summary(targets)
        failures = [f"{host} ({result.failure})" for host, _, result in targets if result.failure]
        problems = [fan_out.problem] if fan_out.problem else []
        if failures:
            share = f"{len(failures)} of {counted(len(targets), 'host')}"
            problems.append(f"failed on {share}: {', '.join(failures)}")
        elif problems:
            problems.append("every command had started, and was given all of it")
        if problems:
            program.complain(PROGRAM, "; ".join(problems))
        if stopped_by:
            signal.raise_signal(stopped_by)
        return int(bool(problems))

    def _change_hosts(self, lists: list[str]) -> None:
        roster = Roster(self._api)
        if lists:
            self._roster, self._hosts = roster, roster.choose(lists, self._hosts)
        else:
            for group, hosts in sorted(roster.groups.items()):
                if real := [host for host in hosts if host in roster.addresses]:
                    print(f"  {printable(group)}:", *real)
        print("Hosts:", *self._hosts)

    def _run_line(self, line: str) -> int:
        first, *rest = line.split()
        if first != "hosts":
            return self.run(line)
        self._change_hosts(rest)
        return 0

    def prompt(self) -> int:
        is_terminal, status = sys.stdin.isatty(), 0
        if is_terminal:
            import readline  # noqa: F401 - importing it gives `input` line editing and history

            print("Hosts:", *self._hosts)
            print("`hosts LIST` changes them, `hosts` shows the groups, and `exit` leaves.")
        while True:
            try:
                line = input(f"{PROGRAM}> " if is_terminal else "").strip()
                if line in _EXITS:
                    return status
                status |= self._run_line(line) if line else 0
            except EOFError:
                print(end="\n" if is_terminal else "")
                return status
            except (Error, KeyboardInterrupt) as error:
                # A script must not go on to run its commands on the wrong hosts.
                if not is_terminal:
                    raise
                status = 1
                if isinstance(error, Error):
                    program.complain(PROGRAM, error)
                else:
                    print()


def _run(flags: argparse.Namespace) -> int:
    api = configured_api(flags.dhost, flags.port, flags.config)
    with closing(api.choosers):
        shell = _Shell(api, flags)
        return shell.run(flags.command) if flags.command else shell.prompt()


def main(argv: Sequence[str] | None = None) -> int:
    flags = _read_flags(argv)
    return program.exit_status(PROGRAM, lambda: _run(flags))
