"""Serving a reporter: its hello, its reports, and its leaving."""

from __future__ import annotations

import logging
from contextlib import suppress

import trio

from schedload._chooser import reports
from schedload._chooser.auth.bindings import NO_HOST, Bindings, Claim, bound_error, read_record
from schedload._chooser.auth.tokens import Token
from schedload._chooser.primary import read_chooser_list
from schedload._chooser.refusals import claimed_name
from schedload._chooser.reporter import Reporter
from schedload._chooser.service import WELCOME, Service
from schedload._core.work import Work
from schedload._model import keywords
from schedload._model.errors import AuthError, Error, ProtocolError, RefusedError, UsageError
from schedload._model.fields import Fields
from schedload._model.text import parse_name
from schedload._model.units import parse_number
from schedload._system.link import Link
from schedload._wire import CLOCK_SLACK_SECONDS, MAX_FRAME, Message

_DUPLICATE_PING_SECONDS = 1
_HANGUP_SECONDS = 0.2


class ConnectedAlready(RefusedError):
    """One reporter has connected twice. Its first connection stays, so `status` shows nothing."""


async def serve_reporter(
    service: Service,
    bindings: Bindings,
    link: Link,
    hello: Message,
    token: Token | None,
    scope: trio.CancelScope,
    address: str,
) -> None:
    """Follow a reporter until it leaves, or raise the Error to close it with."""
    reporter = Reporter(service.nursery, link, token, scope)
    claim = await _join(service, bindings, reporter, hello)
    service.refusals.clear(address, reporter.host.name)
    hello.clear()
    try:
        reporter.post(WELCOME | _farm_time(service, reporter))
        service.flush()  # After the welcome, since it may have requests for this reporter.
        service.bring_up_to_date(reporter)
        link.decoder.limit = MAX_FRAME
        while True:
            await _handle(service, reporter, await link.receive())
    except Error as error:
        service.note(
            f"{reporter.host.name} sent a bad frame: {error}", logging.WARNING, code="bad_frame"
        )
        raise
    finally:
        bindings.release(claim)
        _leave(service, reporter)
        # An error frame may follow, and it must not cut into one that is going out.
        with trio.move_on_after(_HANGUP_SECONDS):
            while reporter.is_sending:
                await trio.sleep(0.01)


def _farm_time(service: Service, reporter: Reporter) -> Message:
    """A reporter ends its reservation and its drain by this time, and not by its own clock."""
    return {"time": service.clock.time_for(reporter)} if service.is_leading(service.now()) else {}


async def serve_voucher(
    service: Service,
    bindings: Bindings,
    link: Link,
    hello: Message,
    token: Token | None,
    scope: trio.CancelScope,
    address: str,
) -> None:
    """Serve the reporter of a login machine, which vouches for users and reports no host."""
    if not (record := read_record(hello, token)) or "voucher" not in record:
        raise UsageError("vouch_only needs Linux, and a chooser that has credentials")
    claim = Claim(NO_HOST + record["sha256"][:16], record, True, scope.cancel)
    bindings.bind(claim)
    service.refusals.clear(address, claimed_name(hello))
    try:
        service.flush()
        await link.send(WELCOME)
        while (frame := await link.receive())["op"] == "report":
            if token and not (service.tokens and service.tokens.is_valid(token)):
                return
            if frame.get("ping"):
                await link.send({"op": "pong"})
    finally:
        bindings.release(claim)


def _name_in_use(service: Service, name: str) -> RefusedError:
    service.note(f"refused a second reporter for {name}", logging.WARNING, code="name_in_use")
    return RefusedError(
        f"another reporter is live as {name}; stop it, or set hostname=",
        cause="name_in_use",
        host=name,
    )


def _check_claim(service: Service, bindings: Bindings, claim: Claim, name: str) -> None:
    if not bindings.allows(claim):
        raise _name_in_use(service, name) if claim.name in service.reporters else bound_error(name)


async def _join(service: Service, bindings: Bindings, reporter: Reporter, hello: Message) -> Claim:
    report, token = await service.run(reports.read_report(hello)), reporter.token
    name = (report.const or {}).get("hostname")
    if name is None:
        raise UsageError("a host needs the const field hostname")
    if token and token.host and token.host.lower() != name.lower():
        raise AuthError(
            f"this token is for the host {token.host}, not {name}",
            cause="token_host",
            host=token.host,
        )
    interval = parse_number(hello.get("interval") or 1, "interval", minimum=1)
    if interval > 60:
        raise UsageError(f"interval must be 1 to 60 seconds, not {interval:g}")
    topology = reports.read_topology(hello.get("topology"))
    listed = read_chooser_list(hello)
    given = keywords.read_keywords(hello, dict.fromkeys(("id", "instance", "software"), parse_name))
    reporter.identity = given.get("id"), given.get("instance")
    reporter.software = given.get("software")
    capabilities = hello.get("capabilities")
    reporter.can_administer = isinstance(capabilities, list) and "admin" in capabilities
    if reporter.can_administer and hello.get("job_socket"):
        report = report._replace(job_socket=reports.read_job_socket(hello["job_socket"]))
    reporter.take_extras(hello)

    claim = Claim(
        name.lower(), read_record(hello, token), bool(token and token.host), reporter.drop
    )
    _check_claim(service, bindings, claim, name)
    while (rival := service.reporters.get(name.lower())) and not await _outranks(reporter, rival):
        if rival.is_gone:
            continue
        if reporter.identity == rival.identity and all(rival.identity):
            service.farm.role.set_second_place(rival.host.key, listed)
            raise ConnectedAlready(
                "it is connected already, so dhost names this chooser twice",
                cause="connected_already",
            )
        raise _name_in_use(service, name)
    _check_claim(service, bindings, claim, name)  # Another may have bound the name meanwhile.
    # This comes first, since joining serves the waiters.
    service.farm.role.set_list(name.lower(), listed)
    host = service.farm.join(report, trio.current_time(), interval=interval, topology=topology)
    reporter.host = host
    bindings.bind(claim)
    displaced, service.reporters[host.key] = service.reporters.get(host.key), reporter
    if displaced:
        displaced.drop()
    service.note(f"{name} joined", code="join")
    return claim


async def _outranks(reporter: Reporter, rival: Reporter) -> bool:
    """Whether this is the same host come back, rather than a second claim to its name."""
    (own_id, own_instance), (rival_id, _) = reporter.identity, rival.identity
    if rival.host.slow:
        return True
    if own_id is None or own_id != rival_id:
        await trio.sleep(_HANGUP_SECONDS)  # Its last connection may have only just closed.
        return False
    if own_instance is None or not rival.can_administer:
        return True
    with suppress(Error):
        await rival.ask({"op": "ping"}, seconds=_DUPLICATE_PING_SECONDS)
        return False
    return True


async def _handle(service: Service, reporter: Reporter, frame: Message) -> None:
    op = frame["op"]
    if op == "report":
        report = await service.run(reports.read_report(frame))
        reporter.take_extras(frame)
        if service.reporters.get(reporter.host.key) is reporter:
            if report.stored:
                _note_expiries(service, reporter, report.stored)
            service.farm.report(reporter.host, report, trio.current_time())
            if "ended" in frame:
                await service.run(_end_copies(service, reporter, frame["ended"]))
            service.flush()
        if frame.get("ping"):
            reporter.post({"op": "pong"} | _farm_time(service, reporter))
    elif op in ("done", "failed"):
        reporter.take_answer(frame)
    else:
        raise ProtocolError(f"a reporter may only report, not {op[:40]}")


def _end_copies(service: Service, reporter: Reporter, ended: object) -> Work[None]:
    for name, ending in (yield from reports.read_endings(ended)):
        yield from service.farm.copy_ended(reporter.host, name, ending, trio.current_time())
        yield


def _note_expiries(service: Service, reporter: Reporter, stored: Fields) -> None:
    """Record the reservation or drain that a reporter has ended because its time was up."""
    host = reporter.host
    # If it has been asked for something, an early end is more likely a release than a time-out.
    slack = 0 if reporter.is_asked else CLOCK_SLACK_SECONDS
    now = service.now()
    for event, until in service.farm.desk.timed_out(host, stored, slack, now):
        service.record(event, host.name, text="its time was up")
        service.farm.calendar.start_adjoining(host.key, until, now)


def _leave(service: Service, reporter: Reporter) -> None:
    host = reporter.host
    reporter.has_left()
    if service.reporters.get(host.key) is reporter:
        del service.reporters[host.key]
        # When the chooser itself is stopping, its successor should expect this host back.
        if not service.is_stopping:
            service.farm.leave(host, trio.current_time())
            service.note(f"{host.name} is gone: its reporter disconnected", code="leave")
            service.flush()
