"""Reading a job file: a shell command a line, each with options of its own if it likes."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from schedload._jobs.job import warn
from schedload._model import keywords
from schedload._model.errors import UsageError, suggestion
from schedload._model.job_options import LONGEST_COMMAND, OPTIONS, dependencies_of
from schedload._model.options import Option, Reader, flag, unknown_option
from schedload._model.text import parse_name, some_of
from schedload._model.units import MB, brief, format_size, parse_duration, parse_job_timeout

STDIN = "-"


LINE_OPTIONS = {
    **{
        row.flag: Option(row.metavar, row.parse, row.help, keyword=row.name)
        for row in keywords.TABLE
        if row.job_file
    },
    "timeout": Option("TIME", parse_job_timeout, ""),
    "grace": Option("TIME", parse_duration, ""),
    "signal": Option("NAME@TIME", parse_name, ""),
    "name": Option("NAME", OPTIONS["name"], ""),
    **{name: Option("NAME", OPTIONS[name], "", repeats=True) for name in ("after", "after_any")},
    "shell": Option("PROGRAM", parse_name, ""),
}
_ADVICE = f"; a line can set {' '.join(map(flag, LINE_OPTIONS))}"
# A value may be in quotes, as in `--gpu-model 'RTX 4090'`.
_WORD = re.compile(r"""((?:--[\w-]+=)?)(?:"([^"]*)"|'([^']*)')(?!\S)|(\S+)""")
_EXAMPLE = "--cpus 4 --mem 8G -- make -j4"
_PROBLEMS_SHOWN = 10
_LONGEST_OPTIONS = 4096
# These stop endless input.
_MOST_BYTES, _MOST_LINES = 256 * MB, 5_000_000

_DIRECTIVE = re.compile(
    r"#(?:SBATCH|SWARM|DISBATCH|PBS|BSUB|MSUB|OAR|COBALT|PJM|HQ|FLUX:)(?!\S)|#\$(?=\s*-)"
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""")
_COMMENT = re.compile(r"[ \t;]#")
# A substitution, an array, or output that is thrown away.
_PART_OF_A_WORD = re.compile(r"`[^`]*`|(?<=[$=])\([^()]*\)|&?> ?/dev/null|>&1")
# A command that only changes the shell that runs it.
_SETTING = re.compile(
    r"""(?:cd|pushd|popd|export|unset|setenv|source|\.|alias|declare|typeset|trap|ml
        |module\s+(?:load|add|unload|rm|purge|swap|switch|use|reset|restore)
        |(?:conda|mamba|micromamba|spack)\s+(?:activate|deactivate|load)
        |(?:set|shopt|umask|ulimit\s+-\S+)(?=\s))(?:\s[^<>|&]*)?
    |(?:[A-Za-z_]\w*\+?=[^\s<>|&]*(?:\s+|$))+""",
    re.VERBOSE,
)


class Line(NamedTuple):
    number: int
    command: str
    # Counts lines with this same command.
    copy: int
    options: dict[str, Any]

    @property
    def name(self) -> str | None:
        return self.options.get("name")

    @property
    def dependencies(self) -> dict[str, bool]:
        return dependencies_of(self.options) if self.options else {}

    def __str__(self) -> str:
        return f"line {self.number}" + (f" ({self.name})" if self.name else "")


def _read_options(text: str) -> dict[str, Any]:
    reader, words = Reader(LINE_OPTIONS), map("".join, _WORD.findall(text))
    for word in words:
        if not word.startswith("-"):
            raise unknown_option(word, (), _ADVICE)
        reader.read_word(word, lambda: next(words, None) or None, _ADVICE)
    return reader.values


def _check_visible(unquoted: str) -> None:
    for char in "" if unquoted.isprintable() else unquoted.replace("\t", ""):
        if char != " " and unicodedata.category(char) in ("Cc", "Cf", "Zs", "Zl", "Zp"):
            name = unicodedata.name(char, "a control character").lower()
            raise UsageError(
                f"it has the invisible U+{ord(char):04X} ({name}), which the shell would make part"
                " of a name; retype it, or put it in quotes"
            )


def _check_does_work(unquoted: str) -> None:
    for _ in range(3):  # Substitutions may nest.
        unquoted = _PART_OF_A_WORD.sub("_", unquoted)
    first, *rest = map(str.strip, re.split(r";|&&|\|\|", unquoted))
    if _SETTING.fullmatch(first) and all(
        _SETTING.fullmatch(one) or re.fullmatch(r"(exit( \d+)?)?", one) for one in rest
    ):
        raise UsageError(
            "it only sets up its shell, and each line is a job with a shell of its own; do that"
            " before `rschedule batch`, or join it to a command with &&. To run a script,"
            " write bash FILE"
        )


def _is_job(text: str) -> bool:
    """False for a blank line or a comment. Raises UsageError for one that would mislead."""
    if "\r" in text:
        raise UsageError(
            "it has a carriage return in the middle; make that a line end, or remove it"
        )
    if found := _DIRECTIVE.match(text):
        raise UsageError(
            f"{found[0]} is for another scheduler; give the options to `rschedule batch`, or start"
            f" a line with them, as in: {_EXAMPLE}"
        )
    return bool(text) and not text.startswith("#")


def _read_line(text: str) -> tuple[str, dict[str, Any]]:
    options = {}
    if text.startswith("-"):
        found = re.fullmatch(r"((?:.*?\s)??)--\s+(.+)", text)
        if not found:
            raise UsageError(f"options must be followed by ` -- ` and a command, as in: {_EXAMPLE}")
        if len(found[1]) > _LONGEST_OPTIONS:
            raise UsageError(
                f"its options are too long; the limit is {_LONGEST_OPTIONS:,} characters"
            )
        options, text = _read_options(found[1]), found[2]
    if (len(text) - len(text.rstrip("\\"))) % 2:
        raise UsageError("it ends in a backslash, but a job cannot go on to the next line")
    if len(text.encode(errors="surrogateescape")) > LONGEST_COMMAND:
        raise UsageError("the command is over 128 KiB; put it in a script")
    unquoted = _COMMENT.split(_QUOTED.sub("_", text), 1)[0]
    _check_visible(unquoted)
    _check_does_work(unquoted)
    return text, options


def shown_as(filename: str) -> str:
    return "stdin" if filename == STDIN else filename


def _read_texts(given: str) -> list[str]:
    filename, data = shown_as(given), bytearray()
    try:
        with open(os.dup(0) if given == STDIN else given, "rb") as file:
            while chunk := file.read1(MB):
                data += chunk
                if b"\0" in chunk or len(data) > _MOST_BYTES:
                    break
    except OSError as error:
        raise UsageError(f"cannot read {filename}: {error.strerror}") from None
    if b"\n" not in data and data.endswith(b"\r"):  # As old Macs end their lines.
        data = data.replace(b"\r", b"\n")
    if (at := data.find(0)) >= 0:
        number = data.count(b"\n", 0, at) + 1
        raise UsageError(f"{filename}, line {number}: not plain text; save the file as UTF-8")
    if len(data) > _MOST_BYTES or data.count(b"\n") > _MOST_LINES:
        limits = f"{_MOST_LINES:,} lines and {format_size(_MOST_BYTES)}"
        raise UsageError(f"{filename} is too large; a job file may have {limits}")
    # Bytes that are not UTF-8 reach the shell as they are.
    return data.decode("utf-8-sig", "surrogateescape").split("\n")


def _faults_of_order(lines: list[Line]) -> Iterator[tuple[Line, str]]:
    named = {line.name: line for line in lines if line.name}
    waiting = [line for line in lines if line.dependencies]
    unknown = ((line, name) for line in waiting for name in line.dependencies if name not in named)
    for count, (line, name) in enumerate(unknown):
        hint = suggestion(name, named) if count < _PROBLEMS_SHOWN else ""
        yield line, f"it is to start after {brief(name)}, but no line has that --name{hint}"
    try:
        TopologicalSorter({line.name: line.dependencies for line in waiting if line.name}).prepare()
    except CycleError as error:
        names = error.args[1][:0:-1]
        circle = "each other" if names[1:] else "itself"
        yield named[names[0]], f"{some_of(names, 5)} would wait for {circle} for ever"


def read_job_file(given: str) -> list[Line]:
    filename = shown_as(given)
    lines, problems = [], []
    seen: Counter[str] = Counter()
    named: dict[str, int] = {}
    for number, text in enumerate(map(str.strip, _read_texts(given)), 1):
        try:
            if not _is_job(text):
                continue
            command, options = _read_line(text)
            # Some file systems do not tell cases apart.
            if (name := options.get("name")) and named.setdefault(name.lower(), number) != number:
                raise UsageError(f"line {named[name.lower()]} has the name {name} too")
        except UsageError as error:
            problems.append(f"{filename}, line {number}: {error}")
        else:
            seen[command] += 1
            lines.append(Line(number, command, seen[command], options))
    if not problems:
        problems = [
            f"{filename}, line {line.number}: {why}" for line, why in _faults_of_order(lines)
        ]
    if len(problems) > _PROBLEMS_SHOWN:
        problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
    if problems:
        raise UsageError("\n".join(problems))
    if not lines and given != STDIN:
        raise UsageError(f"{filename} has no jobs")
    if not lines:  # The program that feeds a pipe may rightly find nothing to do.
        warn("stdin has no jobs")
    return lines
