"""Reading a command line: a chain of commands, with options anywhere among them.

argparse cannot chain commands, or take a value that starts with `-`.
"""

from __future__ import annotations

from typing import Any

from schedload._cli import options
from schedload._cli.commands import COMMANDS, OPTIONS
from schedload._model.errors import UsageError, suggestion
from schedload._model.units import FOREVER, parse_switch

_RESTARTS = {
    "restart": "slchoosed slreportd",
    "restart_chooser": "slchoosed",
    "restart_reporter": "slreportd",
}
_BOOKING_COMMANDS = ("reserve", "drain")
# The options by which `reserve` chooses hosts. Without one it means --host, or this machine.
_CHOOSING = ("class", "match", "pool", "similar", "count")
# In a chain, any of these shows that such an option is meant for `reserve` too.
_ABOUT_RESERVING = {"mine", "from", "until", "if_free", "all", "reservations"}
_EXCLUSIVE = [
    ("csv", "json"),
    ("favor_host", "no_favor"),
    ("force", "outcome"),
    ("id", "host"),
    ("resume", "restart"),
]
_NOT_FOR_A_LOGIN = "; a login holds no GPU, but `rschedule shell --gpus 1` does"


def flag(name: str) -> str:
    return ("-" if len(name) == 1 else "--") + name.replace("_", "-")


def check_together(names: list[str], values: dict[str, Any]) -> None:
    """The checks that need more than one option, and that the HTTP API makes too."""
    if values.get("min", 0) > values.get("max", values.get("min", 0)):
        raise UsageError("--min is above --max")
    if "top" in names and values.get("sort", "cpu").removeprefix("-") not in ("mem", "cpu"):
        raise UsageError(f"top sorts by mem or cpu, not {values['sort']}")
    given = {name for name, value in values.items() if value is not False}
    for one, other in _EXCLUSIVE:
        if one in given and other in given:
            raise UsageError(f"give only one of {flag(one)} and {flag(other)}")


class CommandLine:
    """`chain` is (command, argument) pairs. `values` are typed, and keyed by keyword."""

    def __init__(self) -> None:
        self.chain: list[tuple[str, Any]] = []
        self.values: dict[str, Any] = {}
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
        if self.chain[-1:] != [("run", None)]:
            raise UsageError("`--` goes after run, as in: rschedule run -- make")
        self.chain[-1] = ("run", self._words[::-1] or None)
        self._words = []

    def _read_word(self, word: str) -> None:
        last, argument = self.chain[-1] if self.chain else ("", None)
        command = COMMANDS.get(last)
        if last == "run":
            raise UsageError(f"put `--` before the command to run: rschedule run -- {word}")
        if command and command.argument:
            is_field = command.argument == "FIELD=VALUE" and "=" in word
            is_id = command.argument == "ID..." and word.replace("-", "_") not in COMMANDS
            if argument is None or is_field or is_id:
                what = f"the {command.argument} of {last}"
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
        elif name in COMMANDS:
            self.chain.append((name, None))
        else:
            hint = suggestion(name, COMMANDS) or "; `rschedule --help` lists them"
            if self._given[-1:] in (["from"], ["until"]):
                hint = "; put a time of several words in quotes"
            raise UsageError(f"unknown command {word}{hint}")

    def _read_option(self, word: str) -> None:
        typed, equals, text = word.partition("=")
        name = typed.removeprefix("-").removeprefix("-").replace("-", "_")
        if len(name.removeprefix("no").removeprefix("_")) > 1:  # One letter keeps its case.
            name = name.lower()
        name = "no_favor" if name == "nofavor" else options.ALIASES.get(name, name)
        value: Any = True
        if name not in OPTIONS:
            name, value = name.removeprefix("no").removeprefix("_"), False
            if name not in OPTIONS or OPTIONS[name].metavar:
                hint = suggestion(typed, map(flag, OPTIONS)) or "; see `rschedule COMMAND --help`"
                raise UsageError(f"unknown option {typed}{hint}")
        option = OPTIONS[name]
        if name == "kill" and not equals:
            value = self._optional_signal()
        elif name == "wait" and not equals and not self._has_value():
            value, self._is_wait_bare = FOREVER, True
        elif option.metavar:
            if not equals and not self._words:
                raise UsageError(f"{flag(name)} needs a value: {flag(name)} {option.metavar}")
            text = text if equals else self._words.pop()
            value = option.parse(text, flag(name)) if option.parse else text
        elif equals:
            value = value if parse_switch(text, flag(name)) else not value
        keyword = option.keyword or name
        if option.repeats:
            self.values.setdefault(keyword, []).append(value)
        elif name in self._given and (option.metavar or self.values[keyword] != value):
            raise UsageError(f"{flag(name)} is given twice, and it applies to every command")
        else:
            self.values[keyword] = value
        self._given.append(name)
        switch = flag(name if value else f"no_{name}")
        self.typed_options.append((flag(name), text) if option.metavar else (switch,))

    def _has_value(self) -> bool:
        word = self._words[-1] if self._words else "--"
        is_option = word.startswith("-") and not word[1:2].isdigit()
        return not (is_option or word.replace("-", "_") in COMMANDS)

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
            needed = COMMANDS[name].argument
            if needed and not needed.startswith("[") and argument is None:
                raise UsageError(f"{name} needs {needed}: {COMMANDS[name].example}")
        if "ssh_config" in names and len(names) > 1:
            raise UsageError("ssh_config cannot be chained with another command")
        known = set(options.GENERAL).union(*(COMMANDS[name].options for name in names))
        for given in self._given:
            if given not in known:
                is_gpu_login = names == ["ssh_config"] and given.startswith("gpu")
                hint = _NOT_FOR_A_LOGIN if is_gpu_login else ""
                raise UsageError(f"{flag(given)} means nothing to {' or '.join(names)}{hint}")
        values = self.values
        if "cmnd_comment" in names and "comment" not in values:
            raise UsageError("cmnd_comment needs --comment TEXT")
        check_together(names, values)
        for needy, is_given in ("--reset", values.get("reset")), ("forget", "forget" in names):
            if is_given and "host" not in values:
                raise UsageError(f"{needy} needs --host")
        waiters = {name for name in names if "wait" in COMMANDS[name].options}
        if self._is_wait_bare and not waiters.issubset(_BOOKING_COMMANDS):
            raise UsageError("--wait needs a value: --wait TIME")
        if "from" in values or "until" in values:
            self._check_times(names)
        if "reserve" in names:
            self._check_reserving(names)

    def _check_reserving(self, names: list[str]) -> None:
        """`reserve best --class sim` could reserve this machine, or the best host of the class."""
        others = [name for name in names if name != "reserve"]
        given = [option for option in _CHOOSING if option in self._given]
        shared = [one for one in given if any(one in COMMANDS[name].options for name in others)]
        is_clear = _ABOUT_RESERVING & {*self._given, *names} or "count" in {*given} - {*shared}
        if shared and not is_clear:
            raise UsageError(
                f"{flag(shared[0])} could be meant for reserve or not; give reserve a command line"
                " of its own, or add --mine to use the hosts that it reserves"
            )

    def _check_times(self, names: list[str]) -> None:
        """`--until` looks back for `history` and `usage`, and ahead for a booking."""
        from schedload._client.history import parse_moment
        from schedload._client.times import parse_period

        get = self.values.get
        if {"history", "usage"} & {*names} and get("until") is not None:
            parse_moment(get("until"), "--until")
        if not {*names}.isdisjoint(_BOOKING_COMMANDS):
            if "for" in self.values and "until" in self.values:
                raise UsageError("give only one of --until and --for")
            parse_period(get("from"), get("until"), ("--from", "--until"))
