"""Asking each chooser alone: its reach, certificate, token, version, clock and store."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from schedload._cli.doctor.findings import Finding, finding, known_or
from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.rpc import Channel, ChooserUnreachable
from schedload._model.addresses import Address, format_address, is_loopback
from schedload._model.errors import Error, error_from_frame
from schedload._model.messages import ChooserStatus, Status
from schedload._model.units import DAY, GB
from schedload._version import __version__
from schedload._wire import CLOCK_SLACK_SECONDS

_EXPIRY_WARNING_SECONDS = 30 * DAY
_LOGIN_WARNING_SECONDS = 3 * DAY
_FULL_SHARE = 0.8
# A disk with this much free has room for the store and the history, however large the disk is.
_ENOUGH_BYTES = 5 * GB


class Visit:
    """What one chooser had to say. `status` is None unless it serves."""

    def __init__(self, api: ChooserApi, address: Address) -> None:
        self.name = format_address(address)
        self.findings: list[Finding] = []
        self.status: Status | None = None
        self.is_follower = False
        # Tells two choosers from two addresses of one.
        self.epoch = ""
        choosers = api.alone(address).choosers
        try:
            with closing(block(choosers.open(address, choosers.answer_timeout))) as channel:
                self._check_welcome(channel, has_token=bool(choosers.connection.token))
                self._ask_status(channel, choosers.answer_timeout)
        except ChooserUnreachable as failure:
            if failure.cause == "not_leader":
                self.is_follower = bool(failure.fields.get("leader"))
                code = "standing_by" if self.is_follower else "cannot_lead"
                self._add(code, why=failure.fields.get("why", str(failure)))
                if why := failure.fields.get("ignored_store"):
                    self._add("store_ignored", why=why)
            else:
                code = known_or(f"chooser_{failure.cause}", "chooser_unreachable")
                self._add(code, why=str(failure))
        except Error as error:
            self._add(known_or(error.cause, "chooser_error"), why=str(error))

    def _add(self, code: str, **fields: Any) -> None:
        self.findings.append(finding(code, chooser=self.name, **fields))

    def _check_welcome(self, channel: Channel, *, has_token: bool) -> None:
        welcome, now = channel.welcome, time.time()
        self.epoch = welcome["epoch"]
        self._add("chooser_answers", release=welcome["software"])
        if expiry := channel.certificate_expiry():
            is_expiring = expiry - now < _EXPIRY_WARNING_SECONDS
            self._add(
                "certificate_expiring" if is_expiring else "certificate_trusted", until=expiry
            )
        elif not is_loopback(channel.address[0]):
            self._add("tls_unused")
        self._add("token_accepted" if has_token else "token_not_needed")
        if welcome["proved"]:
            self._add("user_proved", user=welcome["user"])
        else:
            self._add("reporter_away" if "reporter_away" in welcome else "user_unproved")
        if welcome.get("expires", math.inf) - now < _LOGIN_WARNING_SECONDS:
            self._add("login_expiring", until=welcome["expires"])
        if welcome.get("trusts_names"):
            self._add("names_trusted")
        if welcome["software"] != __version__:
            self._add("chooser_release", release=__version__)
        if abs(ahead := welcome["time"] - now) > CLOCK_SLACK_SECONDS:
            self._add("chooser_clock", ahead=ahead)

    def _ask_status(self, channel: Channel, timeout: float) -> None:
        answer = block(channel.ask({"op": "status"}, timeout))
        if answer["op"] == "error":
            raise error_from_frame(answer)
        self.status = answer
        self.findings += check_store(self.name, answer["chooser"])


def check_primary(visits: list[Visit]) -> Iterator[Finding]:
    """A chooser that knows of no host has not been told its role, and can grant nothing."""
    serving = [(one, one.status) for one in visits if one.status and one.status["rows"]]
    roles = {one.epoch: (one.name, status["chooser"]["role"]) for one, status in serving}
    primaries = [name for name, role in roles.values() if role != "standby"]
    if len(primaries) > 1:
        yield finding("two_primaries", choosers=" and ".join(primaries))
    elif roles and not primaries:
        yield finding("no_primary")
    elif len(roles) > 1:
        yield finding("is_primary", chooser=primaries[0])


def check_store(name: str, chooser: ChooserStatus) -> Iterator[Finding]:
    is_etcd = chooser["store"] == "etcd"
    codes = {"counter": "counter_unread", "store": "etcd_fails" if is_etcd else "file_fails"}
    codes |= {
        "ignored_store": "store_ignored",
        "uncompacted": "etcd_uncompacted",
        "clock": "fault_clock",
        "standby": "is_standby",
    }
    for code, problem in zip(chooser["problem_codes"], chooser["problems"], strict=True):
        yield finding(codes.get(code, "file_fails"), chooser=name, why=problem)
    if not (room := chooser["room"]):
        return
    used, limit, store = room["used"], room["limit"], "etcd" if is_etcd else "its disk"
    if not limit:
        yield finding("store_size", chooser=name, store=store, used=used)
        return
    code = "store_has_room"
    if used > _FULL_SHARE * limit and (is_etcd or limit - used < _ENOUGH_BYTES):
        code = "etcd_filling" if is_etcd else "disk_filling"
    yield finding(code, chooser=name, store=store, share=used / limit, limit=limit)
