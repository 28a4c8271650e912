"""`rschedule --help`, from the same tables that the parser reads."""

from __future__ import annotations

from collections.abc import Mapping

from schedload._cli.commands import every_command
from schedload._cli.options import GENERAL, HELP_GROUPS, MOST_USED
from schedload._model.options import Option, flag

# A command with more options than this lists them in groups.
_FEW = 10
_FOOTER = """\
Commands chain, and options apply to all of them. `rschedule COMMAND --help` says more.
Exit status: 0 done, 1 not now or refused, 2 bad usage, 3 never possible, 4 no chooser,
5 not authorised. run, shell and wait give their job's status, or 125 if it has none."""


def _print_options(heading: str, options: Mapping[str, Option]) -> None:
    if options:
        print(f"\n{heading}:")
    for name, option in options.items():
        print(f"  {flag(name) + ' ' + (option.metavar or ''):24} {option.help}")


def _print_groups(command: str, options: Mapping[str, Option]) -> None:
    if len(options) <= _FEW:
        _print_options("options", options)
        return
    grouped = {name for names in HELP_GROUPS.values() for name in names}
    own = [name for name in options if name not in grouped]
    left = dict(options)
    groups = {"most used": MOST_USED, f"more for {command}": own, **HELP_GROUPS}
    for heading, names in groups.items():
        _print_options(heading, {name: left.pop(name) for name in names if name in left})


def _usage(name: str) -> str:
    return f"{name} {every_command()[name].argument or ''}".rstrip()


def print_help(names: list[str]) -> None:
    for name in names:
        command = every_command()[name]
        print(f"usage: rschedule [options] {_usage(name)}\n")
        print(f"{command.summary[0].upper()}{command.summary[1:]}.\n")
        print(f"example:\n  {command.example}")
        _print_groups(name, command.options)
    if not names:
        print("usage: rschedule [options] COMMAND ...\n")
        print("Pick hosts from a farm, and look after it.\n\ncommands:")
        for name, command in every_command().items():
            print(f"  {_usage(name):24} {command.summary}")
    _print_options("options of every command", GENERAL)
    if not names:
        print("\n" + _FOOTER)
