"""An argument parser that also takes the spellings of Perl's Getopt::Long."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from schedload._model.errors import without_secrets
from schedload._model.options import opposite, spelling, unknown_option

_OPTION = re.compile(r"--?[A-Za-z][\w-]*")


class Parser(argparse.ArgumentParser):
    """Takes one dash or two, any letter case, `_` for `-`, and `no` before a switch."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        return super().parse_known_args(list(self._respelt(args)), namespace)

    # From Python 3.12 on, this does not call the method above.
    def parse_known_intermixed_args(
        self, args: Iterable[str] | None = None, namespace: Any = None
    ) -> Any:
        return super().parse_known_intermixed_args(list(self._respelt(args)), namespace)

    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))

    def _respelt(self, args: Iterable[str] | None) -> Iterator[str]:
        words = list(sys.argv[1:] if args is None else args)[::-1]
        has_command = any(
            action.nargs in (argparse.REMAINDER, argparse.PARSER) for action in self._actions
        )
        while words:
            word = words.pop()
            typed, equals, value = word.partition("=")
            if not _OPTION.fullmatch(typed):
                yield word
                if word == "--" or has_command:
                    break
                continue
            option, action = self._find(typed)
            # Joined to its option, a value that starts with a dash is not taken for another.
            if action.nargs is None and not equals and words and not words[-1].startswith("--"):
                equals, value = "=", words.pop()
            yield option + equals + value
        yield from reversed(words)

    def _find(self, typed: str) -> tuple[str, argparse.Action]:
        actions = self._option_string_actions
        options, key = {spelling(option): option for option in actions}, spelling(typed)
        if option := typed if typed in actions else options.get(key):
            return option, actions[option]
        switch = actions.get(options.get(opposite(typed), ""))
        if switch and switch.nargs == 0 and type(switch.const) is bool:
            return f"--{key}", self.add_argument(
                f"--{key}",
                dest=switch.dest,
                action="store_false" if switch.const else "store_true",
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )
        self.error(str(unknown_option(typed, actions)))
