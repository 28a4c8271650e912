"""Asking each chooser alone: its reach, certificate, token, version and clock."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from schedload._cli.doctor.findings import BROKEN, OK, WARNING, Finding, first_match
from schedload._cli.doctor.store import TO_MEND_ETCD, check_store
from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.rpc import Channel, ChooserUnreachable
from schedload._model.addresses import format_address, is_loopback
from schedload._model.errors import AuthError, Error, error_from_frame
from schedload._model.units import DAY, format_duration
from schedload._version import __version__
from schedload._wire import CLOCK_SLACK_SECONDS

if TYPE_CHECKING:
    from schedload._model.addresses import Address
    from schedload._model.messages import Status

_EXPIRY_WARNING_SECONDS = 30 * DAY

_TO_REACH = {
    "refused": "check its port, and `systemctl status slchoosed` there",
    "in time": "check that the machine is up, that no firewall drops this port,"
    " and that slchoosed is not frozen",
    "not known": "correct the name in dhost",
    "name resolution": "correct the name in dhost, or this machine's DNS",
    "its limit": "raise max_connections in its chooser.yaml",
}
_TO_TRUST = {
    "mismatch": "name it in dhost as its certificate does, or make one that has this name",
    "expired": "check this machine's clock; then renew the certificate, and reload slchoosed",
    "not yet valid": "check this machine's clock",
    "does not speak TLS": "give the chooser its credentials with slsetup, or remove tls_ca",
    "needs TLS": "install the farm's client.yaml and ca.crt, with `slsetup client`",
    "key usage": "have the site's authority made again with keyUsage",
}
_TO_BE_ACCEPTED = {
    "personal token": "use your own client.yaml, which `slcreds add --output` writes",
    "may only report": "use client.yaml, not the reporter's file",
    "needs a token": "install the farm's client.yaml, or put your token in its token_file",
}


class Visit:
    """What one chooser had to say. `status` is None unless it serves."""

    def __init__(self, api: ChooserApi, address: Address) -> None:
        self.name = format_address(address)
        self.findings: list[Finding] = []
        self.status: Status | None = None
        self.is_follower = False
        choosers = api.alone(address).choosers
        try:
            with closing(block(choosers.connect())) as channel:
                self.findings += self._greeting(channel, has_token=bool(choosers.connection.token))
                self._ask(channel, choosers.answer_timeout)
        except ChooserUnreachable as failure:
            self._not_serving(str(failure).removeprefix(f"{self.name}: "))
        except AuthError as error:
            self._refused(str(error))
        except Error as error:
            self._add(BROKEN, "chooser", f"gives an error: {error}", "read its log")

    def _add(self, level: str, check: str, message: str, advice: str | None = None) -> None:
        self.findings.append(self._finding(level, check, message, advice))

    def _finding(self, level: str, check: str, message: str, advice: str | None = None) -> Finding:
        return Finding(level, check, f"{self.name} {message}", advice)

    def _not_serving(self, cause: str) -> None:
        why = cause.partition("not the leader: ")[2]
        self.is_follower = why.startswith("the leader is ")
        if self.is_follower:
            self._add(OK, "store", f"stands by: {why}")
        elif why:
            self._add(BROKEN, "store", f"cannot lead: {why}", TO_MEND_ETCD)
        else:
            advice = first_match(cause, _TO_REACH, "check dhost, the port and the network")
            self._add(BROKEN, "chooser", f"does not answer: {cause}", advice)

    def _refused(self, cause: str) -> None:
        if "TLS" in cause or "certificate" in cause:
            advice = first_match(cause, _TO_TRUST, "point tls_ca at this farm's ca.crt")
            self._add(BROKEN, "certificate", f"cannot be used: {cause}", advice)
        else:
            otherwise = (
                "get a new token with `slcreds add`; each chooser needs the same tokens.json"
            )
            advice = first_match(cause, _TO_BE_ACCEPTED, otherwise)
            self._add(BROKEN, "token", f"refuses us: {cause}", advice)

    def _greeting(self, channel: Channel, *, has_token: bool) -> Iterator[Finding]:
        welcome, now, say = channel.welcome, time.time(), self._finding
        yield say(OK, "chooser", f"answers, and runs {welcome['software']}")
        if expiry := channel.certificate_expiry():
            until = f"is trusted until {time.strftime('%Y-%m-%d', time.gmtime(expiry))}"
            if expiry - now < _EXPIRY_WARNING_SECONDS:
                yield say(WARNING, "certificate", until, "renew it, and reload slchoosed")
            else:
                yield say(OK, "certificate", until)
        elif not is_loopback(channel.address[0]):
            advice = "unless you trust the whole network, make credentials with `slcreds init`"
            yield say(WARNING, "certificate", "is reached without TLS", advice)
        yield say(OK, "token", "accepts the token" if has_token else "needs no token")
        if welcome["software"] != __version__:
            advice = "upgrade the older one; until then newer options and checks are missing"
            yield say(WARNING, "version", f"differs from this, {__version__}", advice)
        if abs(ahead := welcome.get("time", now) - now) > CLOCK_SLACK_SECONDS:
            way = f"{format_duration(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'}"
            advice = "run chrony or another NTP client on both"
            yield say(WARNING, "clock", f"has a clock that is {way} this machine's", advice)

    def _ask(self, channel: Channel, timeout: float) -> None:
        answer = block(channel.ask({"op": "status"}, timeout))
        if answer["op"] == "error":
            raise error_from_frame(answer)
        self.status = answer
        self.findings += check_store(self.name, answer["chooser"])
