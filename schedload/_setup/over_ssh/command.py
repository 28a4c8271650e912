"""The command line of `slsetup ssh`."""

from __future__ import annotations

import argparse
import fcntl
import shutil
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from schedload._chooser.state_dir import locked
from schedload._client.api import ChooserApi
from schedload._config import settings
from schedload._jobs.job import ssh_command
from schedload._model.addresses import parse_port
from schedload._model.errors import RefusedError, UsageError
from schedload._model.fields import parse_destination
from schedload._model.host_ranges import expand_hosts
from schedload._setup.over_ssh.hosts import Hosts
from schedload._setup.over_ssh.removing import remove
from schedload._setup.over_ssh.setting_up import set_up
from schedload._system import daemon, program
from schedload._system.ssh.own_farm import record_path


def _parser() -> argparse.ArgumentParser:
    parser = program.bare_parser(
        "slsetup ssh",
        "Make a farm of machines to which you have ssh, with no root: install this release in\n"
        "your home on each, and start the daemons. Run it again to add hosts or to upgrade.",
        "slsetup ssh 'node[1-6]'",
    )
    add = parser.add_argument
    add("hosts", nargs="*", metavar="HOST", help="as you name it to ssh, or a range of such")
    add("--chooser", metavar="HOST", help="where the chooser runs (default: the first host)")
    add("--port", metavar="N", help="the chooser's port (default: 1752, or the next free one)")
    add("--web", action="store_true", help="serve the pages too, from the chooser's machine")
    add("--ssh", metavar="COMMAND", help="how to reach a host (default ssh)")
    add("--remove", action="store_true", help="remove these hosts, or with none the whole farm")
    add("--purge", action="store_true", help="--remove: delete the stored data too")
    add("--force", action="store_true", help="--remove: even with jobs, or a host that is gone")
    return parser


def _destinations(word: str) -> list[str]:
    with suppress(UsageError):  # The colons of an IPv6 address do not separate names.
        return [parse_destination(word, "a host")]
    return [parse_destination(one, "a host") for one in expand_hosts(word) or [word]]


def _run(flags: argparse.Namespace) -> int:
    flags.hosts = list(dict.fromkeys(one for word in flags.hosts for one in _destinations(word)))
    if flags.chooser is not None:
        flags.chooser = parse_destination(flags.chooser, "--chooser")
    if flags.port is not None:
        flags.port = parse_port(flags.port, "--port")
    config = {}
    with suppress(UsageError):
        config = settings.read_client_config(None)
    ssh = ssh_command(ChooserApi(settings.Connection([], None, None), config=config), flags.ssh)
    if not shutil.which(ssh[0]):
        raise UsageError(f"there is no program {ssh[0]}; name your ssh with --ssh")
    daemon.raise_descriptor_limit()
    with locked(Path(record_path()).parent, fcntl.LOCK_EX) as is_free:
        if not is_free:
            raise RefusedError("another `slsetup ssh` of yours is running; wait for it to end")
        with closing(Hosts(ssh)) as hosts:
            (remove if flags.remove else set_up)(hosts, flags)
    return int(hosts.console.has_failures)


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    flags = parser.parse_intermixed_args(argv)
    if (flags.purge or flags.force) and not flags.remove:
        parser.error("--purge and --force go with --remove")
    if flags.remove and (flags.chooser or flags.port or flags.web):
        parser.error("--remove takes none of --chooser, --port and --web")
    return program.exit_status("slsetup", lambda: _run(flags))
