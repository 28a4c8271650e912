"""The `slsetup` command: make this machine a farm's chooser, host, web server or client."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from schedload._model.errors import RefusedError, without_secrets
from schedload._model.text import printable
from schedload._setup import machine, roles
from schedload._setup.check import check_step
from schedload._setup.installer import Installer, Step
from schedload._system import program

PROGRAM = "slsetup"


def _parser() -> argparse.ArgumentParser:
    parser = program.bare_parser(
        PROGRAM,
        f"`{PROGRAM} ssh HOST...` makes a whole farm with no root; see `{PROGRAM} ssh --help`.\n\n"
        "With a role, set this machine up from the directory that `slcreds init` made: install\n"
        "its files in /etc/schedload, start its daemon under systemd, and check that it works.",
        f"sudo {PROGRAM} host farm",
    )
    add = parser.add_argument
    choices = "chooser", "host", "web", "client"
    add("role", choices=choices, help="web runs rweb; a client only asks for hosts")
    add("farm", metavar="FARM_DIR", help="the farm's directory")
    add("--vouch", action="store_true", help="client: run a reporter that only vouches for users")
    add("--dry-run", action="store_true", help="print the steps, and change nothing")
    add("--root", metavar="DIR", help="only write the files, below DIR, for an image or a package")
    add("--replace", action="store_true", help="overwrite edited files too, keeping a copy")
    return parser


def _installed(daemon: str, root: str | None) -> Path:
    """The daemon is beside this program. A path below `root` is given without that prefix."""
    path = Path(sys.argv[0]).resolve().with_name(daemon)
    if not path.exists():
        raise RefusedError(f"{path} is missing; install schedload again")
    top = Path(root or "/").resolve()
    return "/" / path.relative_to(top) if path.is_relative_to(top) else path


def _plan(flags: argparse.Namespace) -> list[Step]:
    """List the steps. Every check is made here, before anything changes."""
    installer = Installer(flags.root, replaces_edits=flags.replace)
    role, is_live = flags.role, flags.root is None
    if flags.vouch and roles.is_host(installer.below_root):
        installer.steps.append(Step("keep this host's reporter, which vouches too"))
    elif flags.vouch:
        role = "voucher"
    daemon, files = roles.DAEMONS[role], roles.farm_files(role, flags.farm)
    if daemon:
        path = _installed(daemon.name, flags.root)
        files.append(unit := roles.unit_file(path))
        if not is_live:
            files += roles.first_boot_files(role, daemon, files)
        elif not flags.dry_run:
            machine.check_can_run(daemon, path)
    for file in files:
        installer.add(file)
    if daemon:
        installer.enable(unit.path)
        if is_live:
            shared = roles.farm_files("client", flags.farm) if daemon.is_client else []
            installer.note_release(daemon.name, shared)
    installer.finish()
    if not flags.dry_run:
        installer.check_rights()
    steps = installer.steps
    if daemon and is_live:
        start = machine.start_steps(daemon.name, needs_restart=installer.needs_restart)
        steps = [*machine.user_steps(daemon), *steps, *start]
    return steps


def _run(flags: argparse.Namespace) -> None:
    try:
        steps = _plan(flags)
    except OSError as error:
        advice = "; run this as root" if isinstance(error, PermissionError) else ""
        raise RefusedError(f"cannot read {error.filename}: {error.strerror}{advice}") from None
    is_change = any(step.action for step in steps)
    if flags.root is None:
        steps.append(check_step("voucher" if flags.vouch else flags.role))
    for step in steps:
        print(printable(without_secrets(step.text)), flush=True)
        if step.action and not flags.dry_run:
            step.action()
    # conf/playbook.yaml reads this line.
    is_done = is_change and not flags.dry_run
    print(f"The {flags.role} is set up." if is_done else "Nothing has changed.")


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if words and words[0] == "ssh":
        from schedload._setup.over_ssh import command

        return command.main(words[1:])
    parser = _parser()
    flags = parser.parse_args(words)
    if flags.root == "":
        parser.error("--root needs a directory")
    if flags.vouch and flags.role != "client":
        parser.error("--vouch is for a client; a host's reporter vouches anyway")
    return program.exit_status(PROGRAM, lambda: _run(flags))
