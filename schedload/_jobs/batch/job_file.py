"""Reading a job file: a shell command a line, each with options of its own if it likes."""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import Any, NamedTuple

from schedload._model import keywords
from schedload._model.errors import UsageError, suggestion
from schedload._model.text import parse_name
from schedload._model.units import brief, parse_duration, parse_timeout

STDIN = "-"


def _name(value: object, what: str) -> str:
    """It names files, beside those that are named by their lines' numbers."""
    if not re.fullmatch(r"\w[\w.+=@,-]*", name := str(value)) or len(name.encode()) > 128:
        raise UsageError(
            f"{what} must be up to 128 letters, digits and _.+=@,- that start with a letter or"
            f" a digit, not {brief(value)}"
        )
    if name.isdigit():
        raise UsageError(f"{what} {name} could be taken for a line's number")
    return name


# By flag: the key that its value goes under, and its parser.
_LINE_OPTIONS = {row.flag: (row.name, row.parse) for row in keywords.TABLE if row.job_file} | {
    "timeout": ("timeout", parse_timeout),
    "grace": ("grace", parse_duration),
    "signal": ("signal", parse_name),
    "name": ("name", _name),
    "shell": ("shell", parse_name),
}
_SWITCHES = {row.flag for row in keywords.TABLE if row.job_file and not row.metavar}
# A value may be in quotes, as in `--gpu-model 'RTX 4090'`.
_WORD = re.compile(r"""((?:--[\w-]+=)?)(?:"([^"]*)"|'([^']*)')(?!\S)|(\S+)""")
_EXAMPLE = "--cpus 4 --mem 8G -- make -j4"
_PROBLEMS_SHOWN = 10
# Linux passes no longer argument to a shell.
_LONGEST_COMMAND = 128 * 1024 - 1


class Line(NamedTuple):
    number: int
    command: str
    # Counts lines with this same command.
    copy: int
    options: dict[str, Any]

    @property
    def name(self) -> str | None:
        return self.options.get("name")

    def __str__(self) -> str:
        return f"line {self.number}" + (f" ({self.name})" if self.name else "")


def _read_options(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    words = map("".join, _WORD.findall(text))
    for word in words:
        typed, equals, value = word.partition("=")
        flag = typed.removeprefix("--").replace("-", "_")
        if flag.removeprefix("no_") in _SWITCHES and not equals:
            flag, equals, value = flag.removeprefix("no_"), "=", str(flag in _SWITCHES)
        if not typed.startswith("--") or flag not in _LINE_OPTIONS:
            known = ["--" + one.replace("_", "-") for one in _LINE_OPTIONS]
            hint = suggestion(typed, known) or f"; a line can set {' '.join(known)}"
            raise UsageError(f"unknown option {typed}{hint}")
        name, parse = _LINE_OPTIONS[flag]
        if name in options:
            raise UsageError(f"{typed} is given twice")
        if not equals and not (value := next(words, "")):
            raise UsageError(f"{typed} needs a value")
        options[name] = parse(value, typed)
    return options


def _read_line(text: str) -> tuple[str, dict[str, Any]]:
    options = {}
    if text.startswith("-"):
        found = re.fullmatch(r"((?:.*?\s)??)--\s+(.+)", text)
        if not found:
            raise UsageError(f"options must be followed by ` -- ` and a command, as in: {_EXAMPLE}")
        options, text = _read_options(found[1]), found[2]
    if (len(text) - len(text.rstrip("\\"))) % 2:
        raise UsageError("it ends in a backslash, but a job cannot go on to the next line")
    if len(text.encode(errors="surrogateescape")) > _LONGEST_COMMAND:
        raise UsageError("the command is over 128 KiB; put it in a script")
    return text, options


def shown_as(filename: str) -> str:
    return "stdin" if filename == STDIN else filename


def read_job_file(given: str) -> list[Line]:
    filename = shown_as(given)
    try:
        source = os.dup(0) if given == STDIN else given
        # Bytes that are not UTF-8 reach the shell as they are.
        with open(source, encoding="utf-8-sig", errors="surrogateescape") as file:
            texts = file.read().split("\n")
    except OSError as error:
        raise UsageError(f"cannot read {filename}: {error.strerror}") from None
    lines, problems = [], []
    seen: Counter[str] = Counter()
    named: dict[str, int] = {}
    for number, text in enumerate(texts, 1):
        if "\0" in text:
            raise UsageError(f"{filename}, line {number}: not plain text; save the file as UTF-8")
        text = text.strip()
        if not text or text.startswith("#"):
            continue
        try:
            command, options = _read_line(text)
            # Some file systems do not tell cases apart.
            if (name := options.get("name")) and named.setdefault(name.lower(), number) != number:
                raise UsageError(f"line {named[name.lower()]} has the name {name} too")
        except UsageError as error:
            problems.append(f"{filename}, line {number}: {error}")
        else:
            seen[command] += 1
            lines.append(Line(number, command, seen[command], options))
    if len(problems) > _PROBLEMS_SHOWN:
        problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
    if problems:
        raise UsageError("\n".join(problems))
    return lines
