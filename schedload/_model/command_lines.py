"""The parts of a command line that may be shown. Text that cannot be read surely is left out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

UNKNOWN_PROGRAM = "?"
_LEFT_OUT = "..."
# Earlier releases gave a job with no comment this much of its command as one.
_DEFAULT_COMMENT_LENGTH = 200

# It ends at a space or at punctuation, since a process can put any text in its title.
_PROGRAM = r"(-?[\w./~$@+][\w./~$@+-]*+)(?!=)"
# Groups are atomic, since in Python 3.11.2 `(...)*+` can lose a character.
# One whose value has an escape or runs a command does not match, since its end is hard to find.
_ASSIGNMENT = (
    r"""\w+=(?>(?:[^ \t\n'"`\\$();&|<>]|\$\w|'[^']*'|"(?>(?:[^"`\\$]|\$\w)*)")*)[ \t\n;&|]+"""
)
_OF_A_PROCESS = re.compile(_PROGRAM)
# A line of a batch may have its name in front. A name with `=` is taken for an assignment.
_OF_A_JOB = re.compile(rf"""(?>(\w[\w.+@,-]*: )?)(?>(?:[\s({{!]|{_ASSIGNMENT})*)['"]?{_PROGRAM}""")

# These take every spelling that `rschedule` does.
_ENV_FLAG = re.compile("--?env", re.IGNORECASE)
_ENV_SETTING = re.compile(
    r"""
    ( (?<![\w-]) --?env [\s='",\\]+ [^\s=-][^\s=]* = )
    # A value with quotes, or in them, may end anywhere. So it takes the rest of the text along.
    ( \.\.\.['"]*(?![^ \t\n]) | .* )
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_PLAIN_ENV_SETTING = re.compile(
    r"(?<!\S)(--?env[ =]\w+=)[\w./:,@%+=~-]*(?![^ \t\n])", re.IGNORECASE
)


def program_of_process(command: str) -> str:
    """`command` is its arguments joined by spaces, or the title that it gave itself."""
    found = _OF_A_PROCESS.match(command)
    return found[1] if found else command and UNKNOWN_PROGRAM


def program_of_job(command: str) -> str:
    """`command` is a line for a shell. Variables that it sets before the program are dropped."""
    found = _OF_A_JOB.match(command)
    return (found[1] or "") + found[2] if found else command and UNKNOWN_PROGRAM


def may_have_env(text: str) -> bool:
    return "-env" in text.lower()


def without_env_values(text: str) -> str:
    """Write `--env NAME=VALUE` as `--env NAME=...`, wherever it stands in the text."""
    if not may_have_env(text):
        return text
    text = _PLAIN_ENV_SETTING.sub(rf"\1{_LEFT_OUT}", text)
    return _ENV_SETTING.sub(
        lambda found: found[0] if _is_left_out(found[2]) else found[1] + _LEFT_OUT, text
    )


def _is_left_out(value: str) -> bool:
    return value.rstrip("'\"") == _LEFT_OUT


def words_without_env_values(words: Iterable[str]) -> Iterator[str]:
    """The same for separate arguments, where the end of a value is known."""
    before = ""
    for word in words:
        flag, _, setting = word.partition("=")
        if _ENV_FLAG.fullmatch(before) and "=" in word and not word.startswith("-"):
            yield f"{flag}={_LEFT_OUT}"
        elif _ENV_FLAG.fullmatch(flag) and "=" in setting:
            yield f"{flag}={setting.partition('=')[0]}={_LEFT_OUT}"
        else:
            yield without_env_values(word)
        before = word


def command_and_comment(options: Mapping[str, Any]) -> tuple[str, str]:
    """Of a hold with these keywords: its job's command, and the comment that its user wrote."""
    command, comment = options.get("command", ""), options.get("comment", "")
    if not comment:
        return command, ""
    if not command and "job" in options:  # Release 1.0.0 had only the comment for a command.
        return comment, ""
    is_default = comment == command[:_DEFAULT_COMMENT_LENGTH] or command.startswith(f"{comment}: ")
    return command, "" if is_default else comment
