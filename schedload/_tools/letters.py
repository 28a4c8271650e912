"""The mail that `slpolice` sends: one message for each user."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from email.message import EmailMessage
from email.policy import default
from typing import NamedTuple

from schedload._model.errors import RefusedError
from schedload._model.fields import Fields
from schedload._model.messages import ProcessRow
from schedload._model.text import printable
from schedload._model.units import brief, format_duration, format_size

# A user's name comes from the network, and sendmail gives meaning to `-`, `|`, `/`, `,` and more.
_RECIPIENT = r"\w[\w.+-]{0,63}(@[\w.-]{1,253})?"
# The longest line that mail allows: lines are sent as they are, not folded or encoded.
_POLICY = default.clone(max_line_length=998)


class Topic(NamedTuple):
    subject: str
    advice: str


HOG = Topic(
    "high CPU time", "These processes have used much CPU time. End any that are not needed."
)
RENICED = Topic(
    "reniced",
    "These processes have been reniced to 19. One that runs at nice 1 or 10 is left alone.",
)
RESERVED = Topic(
    "long reservation",
    "These hosts have been reserved for long. To free one: rschedule release --host HOST",
)


class Finding(NamedTuple):
    user: str
    topic: Topic
    hostname: str
    detail: str


def about_process(topic: Topic, process: ProcessRow) -> Finding:
    detail = (
        f"pid {process['pid']}, {format_duration(process['cpu_time'])} of CPU,"
        f" now {process['pctcpu']:.0f}% and {format_size(process['mem'])}: {process['command']}"
    )
    if process.get("comment"):
        detail += f" ({process['comment']})"
    return Finding(process["user"], topic, process["hostname"], detail)


def about_reservation(host: Fields, age: float) -> Finding:
    detail = f"for {format_duration(age)}: {host['reserved']}"
    return Finding(str(host.get("reserved_by", "")), RESERVED, host["hostname"], detail)


def letter(user: str, findings: Iterable[Finding]) -> EmailMessage:
    if not re.fullmatch(_RECIPIENT, user, re.ASCII):
        raise RefusedError(f"no mail is sent to {brief(user)}, which is not a plain user name")
    lines: dict[Topic, list[str]] = defaultdict(list)
    hosts: set[str] = set()
    for finding in findings:
        lines[finding.topic].append(printable(f"  {finding.hostname}  {finding.detail}"))
        hosts.add(finding.hostname)
    where = next(iter(hosts)) if len(hosts) == 1 else f"{len(hosts)} hosts"
    paragraphs = ["\n".join([topic.advice, "", *found]) for topic, found in lines.items()]
    message = EmailMessage(_POLICY)
    message["To"] = user
    message["Subject"] = f"slpolice: {', '.join(topic.subject for topic in lines)} on {where}"
    # Keeps out-of-office replies away.
    message["Auto-Submitted"] = "auto-generated"
    message.set_content("\n\n".join([*paragraphs, "rtop shows how things stand now."]))
    return message
