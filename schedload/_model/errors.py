"""Every error that schedload raises, with its code on the wire and its exit status.

A message is for people. Code that must tell errors apart reads the class, `cause` and `fields`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from schedload._model.sentences import Sentence, times_in, utc

# A job may exit with any of our usual statuses, so this one stands for every failure of our own.
RUN_FAILED = 125


def without_secrets(message: str) -> str:
    """A message may quote a token, or a URL's password, that was typed in the wrong place."""
    if isinstance(message, Sentence):
        return message.with_texts(without_secrets)
    if "slt_" in message:
        message = re.sub(r"slt_[\w-]{20,}", "slt_...", message)
    if "://" in message:  # A long quotation is cut short, perhaps before the @.
        message = re.sub(r"://[^\s/:]*:\S*(@|\.\.\.)", "://...@", message)
    return message


class Error(Exception):
    """The base of every schedload error."""

    _code = "error"
    _exit_status = 1

    def __init__(self, *args: object, cause: str = "", **fields: Any) -> None:
        super().__init__(*(without_secrets(one) if isinstance(one, str) else one for one in args))
        # A finer code than the class's, such as "unknown_host"; and the values that it concerns.
        self.cause, self.fields = cause, fields


class NoHostError(Error):
    """No host is free now, or the wait ran out. `explanation` says why, as text."""

    _code = "no_host"

    def __init__(self, message: str, explanation: str = "", **details: Any) -> None:
        super().__init__(message, **details)
        self.explanation = explanation

    def __str__(self) -> str:
        message = f"{self.args[0]}"
        more = (line for line in self.explanation.split("\n") if line != message)
        return "\n".join([message, *more]).rstrip()


class NoMatchError(NoHostError):
    """No known host could ever satisfy the request, so waiting would not help."""

    _code = "no_match"
    _exit_status = 3


class UsageError(Error, ValueError):
    """The caller gave a bad argument or a bad configuration file."""

    _code = "usage"
    _exit_status = 2


class ExpressionError(UsageError):
    """A match or rating expression is not valid."""

    _code = "expression"


class UnavailableError(Error):
    """No chooser answered."""

    _code = "unavailable"
    _exit_status = 4


class AuthError(Error):
    """The token or certificate was not accepted, or its role does not allow this."""

    _code = "auth"
    _exit_status = 5


class RefusedError(Error):
    """The request was understood, but the chooser or a reporter would not or could not do it."""

    _code = "refused"


class JobCancelled(RefusedError):
    """Someone has cancelled the job, so it must not start."""

    _code = "cancelled"


class BatchCancelled(JobCancelled):
    """Someone has cancelled the job's whole batch."""

    _code = "batch_cancelled"


class ChooserTooOld(UsageError):
    """The chooser's revision of the protocol is lower than this program's."""


class ProtocolError(Error):
    """The peer sent something that is not a valid frame. The connection cannot go on."""

    _code = "protocol"


class NotLeaderError(UnavailableError):
    """This replicated chooser is not the leader; another one may be."""

    _code = "not_leader"


_BY_CODE = {
    kind._code: kind
    for kind in (
        NoHostError,
        NoMatchError,
        UsageError,
        ExpressionError,
        UnavailableError,
        AuthError,
        RefusedError,
        JobCancelled,
        BatchCancelled,
        ProtocolError,
        NotLeaderError,
    )
}


_MOST_COMPARED = 200

E = TypeVar("E", bound=Error)


def first_in(error: BaseException) -> BaseException:
    """The first error, however deeply the nurseries have wrapped it."""
    return first_in(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def reason_of(error: BaseException) -> str:
    """For a message. An OSError gives its words alone, without its number and its file."""
    return str(getattr(error, "strerror", None) or error)


def error_class(code: str) -> type[Error]:
    return _BY_CODE.get(code, RefusedError)


def recast(error: Error, kind: type[E], message: str | None = None) -> E:
    """A new error with the same cause and fields, and by default the same message."""
    return kind(message or error.args[0], cause=error.cause, **error.fields)


def error_frame(error: Error) -> dict[str, Any]:
    frame = {"op": "error", "code": error._code, "message": error.args[0]}
    frame |= times_in(error.args[0])
    if error.cause:
        frame["cause"] = error.cause
    if error.fields:
        frame["fields"] = error.fields
    if isinstance(error, NoHostError):
        frame["explanation"] = error.explanation
    return frame


def error_from_frame(frame: dict[str, Any], show_time: Callable[[float], str] = utc) -> Error:
    kind = error_class(str(frame.get("code")))
    error = kind(
        Sentence(frame["parts"], show_time) if "parts" in frame else str(frame.get("message"))
    )
    error.cause, error.fields = frame.get("cause", ""), frame.get("fields", {})
    if isinstance(error, NoHostError):
        error.explanation = str(frame.get("explanation", ""))
    return error


def _is_near(typed: str, known: str, likeness: float) -> bool:
    """Whether one is a part of the other, or differs little. `likeness` is difflib's ratio."""
    if min(len(typed), len(known)) < 3:
        return typed == known
    if known.startswith(typed) or (typed.startswith(known) and len(typed) <= 2 * len(known)):
        return True
    if set(typed.split("_")) <= set(known.split("_")):
        return True
    if len(known) > 3:
        return likeness >= 0.75
    # Short words that start differently, such as `stop` and `top`, are different words.
    return typed[0] == known[0] and likeness > 0.6


def _plain(word: str) -> str:
    return word.lower().lstrip("-").replace("-", "_")


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return "; did you mean X?" if `word` could be a slip for a known word, or nothing."""
    import difflib

    word, near = word[:100], list(known)
    # difflib takes 30 us a word, so thousands are first narrowed by the pieces that they share.
    for start in range(0, len(word), max(2, len(word) // 8)):
        if len(near) > _MOST_COMPARED:
            piece = word[start : start + 3]
            near = [one for one in near if piece in one] or near
    word, by_plain = _plain(word), {_plain(one): one for one in near[:_MOST_COMPARED]}
    close = difflib.get_close_matches(word, by_plain, n=10, cutoff=0.3)
    # difflib gives swapped letters a low score, though they are the likeliest slip.
    meant = [one for one in close if sorted(one) == sorted(word)] or [
        one for one in close if _is_near(word, one, difflib.SequenceMatcher(a=word, b=one).ratio())
    ]
    return f"; did you mean {by_plain[meant[0]]}?" if meant else ""
