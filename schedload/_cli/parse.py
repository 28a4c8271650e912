"""Reading a command line: a chain of commands, with options anywhere among them.

argparse cannot chain commands, or take a value that starts with `-`.
"""

from __future__ import annotations

from typing import Any

from schedload._cli import options
from schedload._cli.commands import COMMANDS, Command, every_command, find_command, options_of
from schedload._model.errors import UsageError, suggestion
from schedload._model.options import Reader, flag
from schedload._model.units import FOREVER, shortened

_RESTARTS = {
    "restart": "slchoosed slreportd",
    "restart_chooser": "slchoosed",
    "restart_reporter": "slreportd",
}
_BOOKING_COMMANDS = ("reserve", "drain")
# The options by which `reserve` chooses hosts. Without one it means --host, or this machine.
_CHOOSING = ("class", "match", "pool", "similar", "count")
_NOT_FOR_A_CHANGE = (*_CHOOSING, "if_free", "wait")
# In a chain, any of these shows that such an option is meant for `reserve` too.
_ABOUT_RESERVING = {"mine", "from", "until", "if_free", "all", "reservations"}
_EXCLUSIVE = [
    ("csv", "json"),
    ("favor_host", "no_favor"),
    ("force", "outcome"),
    ("id", "host"),
    ("resume", "restart"),
]
_OF_SEVERAL_WORDS = {"from": "time", "since": "time", "until": "time", "search": "search"}
_NOT_FOR_A_LOGIN = "; a login holds no GPU, but `rschedule shell --gpus 1` does"


def _is_command(word: str) -> bool:
    return bool(find_command(word.replace("-", "_")))


class CommandLine:
    """`chain` is (command, argument) pairs. `values` are typed, and keyed by keyword."""

    def __init__(self) -> None:
        self.chain: list[tuple[str, Any]] = []
        self._reader = Reader(options_of(COMMANDS), options.ALIASES)
        self.values = self._reader.values
        self._commands: dict[str, Command] = {}
        # Each option's flag, and its text if it has one.
        self.typed_options: list[tuple[str, ...]] = []
        self._given: list[str] = []
        self._words: list[str] = []
        self._is_wait_bare = False

    def read(self, words: list[str]) -> None:
        if words[:1] == ["ssh-pick"]:  # `ssh-config` escaped what ssh or a shell would misread.
            from urllib.parse import unquote

            words = [unquote(word, errors="surrogateescape") for word in words]
        self._words = words[::-1]
        while self._words:
            word = self._words.pop()
            if word == "--":
                self._read_job()
            elif word.startswith("-") and word != "-":
                self._read_option(word)
            else:
                self._read_word(word)
        if not (self.values.get("help") or self.values.get("version")):
            self._check()

    def _read_job(self) -> None:
        if self.chain and self.chain[-1][0] == "fetch":  # A pattern may start with `-`.
            while self._words:
                self._read_word(self._words.pop())
            return
        if self.chain[-1:] != [("run", None)]:
            raise UsageError("`--` goes after run, as in: rschedule run -- make")
        self.chain[-1] = ("run", self._words[::-1] or None)
        self._words = []

    def _read_word(self, word: str) -> None:
        last, argument = self.chain[-1] if self.chain else ("", None)
        command = self._commands.get(last)
        if last == "run":
            raise UsageError(
                f"put `--` before the command to run: rschedule run -- {shortened(word)}"
            )
        if command and command.argument:
            is_field = command.argument == "FIELD=VALUE" and "=" in word
            takes_ids = command.argument == "[ID...]"
            takes_the_rest = command.argument.startswith("ID ")
            is_id = takes_the_rest or (takes_ids and not _is_command(word))
            if (argument is None and not takes_ids) or is_field or is_id:
                what = f"the {command.argument.strip('[]')} of {last}"
                value = command.parse(word, what) if command.parse else word
                if argument is not None:
                    value = argument + value if is_id else argument | value
                self.chain[-1] = (last, value)
                return
        name = word.replace("-", "_")
        if name in _RESTARTS:
            raise UsageError(f"restarting is systemd's job: systemctl restart {_RESTARTS[name]}")
        if name == "help":
            self.values["help"] = True
        elif command := find_command(name):
            self._commands[name] = command
            self.chain.append((name, None))
        else:
            hint = suggestion(name, every_command()) or "; `rschedule --help` lists them"
            if self._given and self._given[-1] in _OF_SEVERAL_WORDS:
                hint = f"; put a {_OF_SEVERAL_WORDS[self._given[-1]]} of several words in quotes"
            raise UsageError(f"unknown command {shortened(word)}{hint}")

    def _read_option(self, word: str) -> None:
        reader = self._reader
        if not reader.find(word.partition("=")[0]):
            reader.add(options_of(every_command()))
        name, text = (reader.find(word) or ("", True))[0] if "=" not in word else "", None
        if name == "kill":
            reader.put(name, self._optional_signal())
        elif name == "wait" and not self._has_value():
            reader.put(name, FOREVER)
            self._is_wait_bare = True
        else:
            name, text = reader.read_word(word, self._next_word, "; see `rschedule COMMAND --help`")
        self._given.append(name)
        option = reader.options[name]
        switch = flag(name if self.values[option.keyword or name] else f"no_{name}")
        self.typed_options.append((flag(name), text or "") if option.metavar else (switch,))

    def _next_word(self) -> str | None:
        return self._words.pop() if self._words else None

    def _has_value(self) -> bool:
        word = self._words[-1] if self._words else "--"
        is_option = word.startswith("-") and not word[1:2].isdigit()
        return not (is_option or _is_command(word))

    def _optional_signal(self) -> str:
        try:
            name = options.parse_signal(self._words[-1], "--kill")
        except (IndexError, UsageError):
            return ""
        self._words.pop()
        return name

    def _check(self) -> None:
        if not self.chain:
            raise UsageError("name a command, such as best or hosts; `rschedule --help` lists them")
        names = [name for name, _ in self.chain]
        for name, argument in self.chain:
            needed = self._commands[name].argument
            if needed and not needed.startswith("[") and argument is None:
                raise UsageError(f"{name} needs {needed}: {self._commands[name].example}")
        if "ssh_config" in names and len(names) > 1:
            raise UsageError("ssh_config cannot be chained with another command")
        known = set(options.GENERAL).union(*(self._commands[name].options for name in names))
        for given in self._given:
            if given not in known:
                is_gpu_login = names == ["ssh_config"] and given.startswith("gpu")
                hint = _NOT_FOR_A_LOGIN if is_gpu_login else ""
                raise UsageError(f"{flag(given)} means nothing to {' or '.join(names)}{hint}")
        values = self.values
        if "cmnd_comment" in names and "comment" not in values:
            raise UsageError("cmnd_comment needs --comment TEXT")
        are_on = {name for name, value in values.items() if value is not False}
        for one, other in _EXCLUSIVE:
            if one in are_on and other in are_on:
                raise UsageError(f"give only one of {flag(one)} and {flag(other)}")
        for name in self._commands.keys() - COMMANDS.keys():
            self._check_listing(name)
        for needy, is_given in ("--reset", values.get("reset")), ("forget", "forget" in names):
            if is_given and "host" not in values:
                raise UsageError(f"{needy} needs --host")
        waiters = {name for name in names if "wait" in self._commands[name].options}
        if self._is_wait_bare and not waiters.issubset(_BOOKING_COMMANDS):
            raise UsageError("--wait needs a value: --wait TIME")
        if not {*names}.isdisjoint(_BOOKING_COMMANDS):
            self._check_booking(names)
        if "reserve" in names:
            self._check_reserving(names)

    def _check_reserving(self, names: list[str]) -> None:
        """`reserve best --class sim` could reserve this machine, or the best host of the class."""
        others = [name for name in names if name != "reserve"]
        given = [option for option in _CHOOSING if option in self._given]
        shared = [
            one for one in given if any(one in self._commands[name].options for name in others)
        ]
        is_clear = _ABOUT_RESERVING & {*self._given, *names} or "count" in {*given} - {*shared}
        if shared and not is_clear:
            raise UsageError(
                f"{flag(shared[0])} could be meant for reserve or not; give reserve a command line"
                " of its own, or add --mine to use the hosts that it reserves"
            )

    def _check_listing(self, name: str) -> None:
        """Its own reading of an option may be stricter: `--until` looks back, and not ahead."""
        from schedload._views.table import LISTINGS

        listing = LISTINGS[name]
        for given, typed in zip(self._given, self.typed_options, strict=True):
            if (option := listing.options.get(given)) and option.parse and option.metavar:
                option.parse(typed[1], typed[0])
        listing.check({key: self.values[key] for key in listing.keywords if key in self.values})

    def _check_booking(self, names: list[str]) -> None:
        if "for" in self.values and "until" in self.values:
            raise UsageError("give only one of --until and --for")
        if "id" in self.values and "reserve" in names:
            if misplaced := [one for one in self._given if one in _NOT_FOR_A_CHANGE]:
                raise UsageError(f"{flag(misplaced[0])} means nothing to reserve --id")
        elif "from" in self.values or "until" in self.values:
            from schedload._client.times import parse_period

            parse_period(self.values.get("from"), self.values.get("until"), ("--from", "--until"))
