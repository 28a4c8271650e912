"""The operations that choose hosts: pick, with its wait in line, and explain."""

from __future__ import annotations

import logging
from collections.abc import Callable

import trio

from schedload._chooser.session import Session
from schedload._core.farm import Farm
from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.gpus import FAILED, WITHHELD
from schedload._core.placement.rule import Refusal
from schedload._core.queue.buckets import Waiter
from schedload._core.reports.explain_text import as_text
from schedload._core.request import Request, check_request
from schedload._core.role import STANDBY
from schedload._core.work import collect
from schedload._model.errors import NoHostError, NoMatchError, ProtocolError, recast
from schedload._model.messages import Slot as SlotRecord
from schedload._model.sentences import Advice
from schedload._model.units import format_duration
from schedload._wire import Message

log = logging.getLogger(__name__)

# After a restart, a pick that cannot be served yet is kept this long while hosts return.
_RESTART_WAIT_SECONDS = 3
# Waiters are told that the chooser is alive each second, or less often in a long queue.
_WAITING_FRAMES_A_SECOND = 500
_LONGEST_QUIET_SECONDS = 10
# Nobody watches a spool's waiters, and each frame wakes its process.
_SPOOL_QUIET_SECONDS = 5
# A listing spends this long on reasons. The rest of its waiters get the last known one.
_LISTING_REASONS_SECONDS = 0.5
_SLOTS_AT_ONCE = 100


def _visible_devices(slot: Slot) -> str:
    """CUDA numbers only the devices that it can use, so without one the indexes would shift."""
    fields = slot.host.fields
    if slot.gpus and any(one.state in (FAILED, WITHHELD) for one in slot.host.devices()):
        return ",".join(str(fields.get(f"gpu{index}_uuid", index)) for index in slot.gpus)
    return ",".join(map(str, slot.gpus))


def granted_slot(slot: Slot) -> SlotRecord:
    record, fields = slot.record(), slot.host.fields
    if "address" in fields:
        record["address"] = fields["address"]
    if fields.get("gpus"):
        record["cuda"] = _visible_devices(slot)
    if slot.gpu_mem:
        sizes = (one.mem_total for one in slot.host.devices() if one.number in slot.gpus)
        record["gpu_total"] = max(sizes, default=0)
    if slot.names_cpus:
        record["names_cpus"] = True
    if not slot.host.real:
        record["fake"] = True
    return record


def granted(hold: Hold, slots: list[SlotRecord]) -> Message:
    answer = {"key": hold.key, "slots": slots, "exclusive": hold.exclusive}
    if hold.exclusive and hold.needs_primary:
        answer["needs_primary"] = True
    return answer


async def grant(session: Session, request: Request, given: Message, now: float) -> Hold:
    """Place a request, waiting in line if it may, and store its hold if that must be."""
    service = session.service
    farm, outcome = service.farm, "refused"
    if request.terms:  # Any other request was checked as it was read.
        await session.run_read_only(farm.check_expressions(request, now))
    try:
        found = await service.run(farm.pick(request, now), session.keep_alive_if_possible)
        if service.metrics:
            service.metrics.decided(trio.current_time() - now)
        if isinstance(found, Refusal):
            found = await _wait_or_fail(session, farm, request, found, given, now)
        await _store_or_revoke(session, farm, found)
        outcome = "granted"
    except NoHostError as error:
        outcome = error._code
        if given.get("explain", True):
            why = await session.run_read_only(farm.explainer.why_refused(request, service.now()))
            error.explanation = "\n".join(filter(None, [as_text(why), error.explanation]))
            if isinstance(error, NoMatchError):
                work = farm.explainer.keyword_at_fault(request, service.now())
                if keyword := await session.run_read_only(work):
                    error.fields = error.fields | {"keyword": keyword}
        raise
    finally:
        if service.metrics:
            service.metrics.answered(outcome)
    return found


async def pick(session: Session, given: Message, now: float) -> Message:
    service, request = session.service, await session.read_request(given, now)
    check_request(request)
    found = await grant(session, request, given, now)
    slots = map(granted_slot, found.slots)
    records = (
        list(slots) if len(found.slots) < _SLOTS_AT_ONCE else await service.run(collect(slots, 10))
    )
    answer = granted(found, records)
    answer["op"] = "ok"
    return answer


async def _store_or_revoke(session: Session, farm: Farm, hold: Hold) -> None:
    """Wait for the store, if the hold needs it. If that fails, take the hold back."""
    service = session.service
    try:
        # Time has passed if the hold took many steps, or a wait.
        service.check_leading(service.now())
        service.flush()
        if hold.stored:
            await service.store.settled()
    except BaseException:
        await service.run(farm.revoke(hold, trio.current_time()))
        raise
    if hold.replaces:
        await service.run(farm.confirm(hold, trio.current_time()))
        service.flush()
    if hold.stored and hold.exclusive:
        log.info("%s holds %s as %s", hold.user, " ".join(hold.hostnames), hold.key)


async def _wait_or_fail(
    session: Session, farm: Farm, request: Request, refusal: Refusal, given: Message, now: float
) -> Hold:
    service = session.service
    none_free = f"no host is free {'then' if request.terms and request.terms.start else 'now'}"
    cause = STANDBY if refusal.code == STANDBY else ""
    seconds = max(request.wait, _RESTART_WAIT_SECONDS if farm.is_restarting else 0)
    if not seconds:
        if given.get("explain", True):
            await session.run_read_only(farm.check_possible(request, now))
        raise NoHostError(none_free, cause=cause)
    waiter = await session.run_read_only(farm.queue_service.add(request, refusal, service.now()))
    try:
        service.flush()
        await _stand_in_line(session, farm, waiter, now + seconds, given.get("progress", False))
        notes = farm.explainer.waiter_notes(waiter)
    except BaseException:
        farm.withdraw(waiter, trio.current_time())
        if waiter.hold:
            await service.run(farm.revoke(waiter.hold, trio.current_time()))
        raise
    finally:
        farm.withdraw(waiter, trio.current_time())
        service.flush()
    if waiter.error:
        raise recast(waiter.error, type(waiter.error))  # Several waiters may share one error.
    if waiter.hold:
        return waiter.hold
    service.check_leading(trio.current_time())
    waited = format_duration(trio.current_time() - request.since)
    message = f"no host came free in {waited}" if request.wait else none_free
    raise NoHostError(message, "\n".join(notes), cause=cause)


async def _stand_in_line(
    session: Session, farm: Farm, waiter: Waiter, deadline: float, with_progress: bool
) -> None:
    least_quiet = _SPOOL_QUIET_SECONDS if "spool" in waiter.request.options else 1
    while waiter.lane and trio.current_time() < deadline:
        quiet = farm.queue.length / _WAITING_FRAMES_A_SECOND
        quiet = min(_LONGEST_QUIET_SECONDS, max(least_quiet, quiet))
        progress: Message = {"op": "waiting", "next": quiet}
        if farm.role.why_standby:
            progress["standby"] = True
        if with_progress:
            progress["reason"] = await session.run_read_only(
                farm.reasons.of(waiter, trio.current_time())
            )
            progress["place"] = farm.queue.place_of(waiter)
        await session.link.send(progress)
        session.quiet_since = trio.current_time()
        if not waiter.lane:
            return
        with trio.move_on_at(min(deadline, trio.current_time() + quiet)) as scope:
            waiter.on_answer = scope.cancel
            # Listening is how a waiter's death is noticed.
            await session.link.receive()
            raise ProtocolError("a second request arrived while the first was waiting")
        if not waiter.request.wait and not farm.is_restarting:
            return


async def with_reasons(
    session: Session, waiters: list[Waiter], is_wanted: Callable[[Request], object]
) -> list[tuple[Waiter, str, int]]:
    """The waiters that pass `is_wanted` and still wait, each with its reason and its place."""
    farm, now, found = session.service.farm, trio.current_time(), []
    for place, waiter in enumerate(waiters, 1):
        if is_wanted(waiter.request):
            has_time = trio.current_time() < now + _LISTING_REASONS_SECONDS
            if reason := await session.run_read_only(
                farm.reasons.of(waiter, now, has_time=has_time)
            ):
                found.append((waiter, reason, place))
        if not place % 20:
            await session.service.pause()
            await session.keep_alive()
    return found


async def explain(session: Session, given: Message, now: float) -> Message:
    service, request = session.service, await session.read_request(given, now)
    work = service.farm.explainer.explain(request, now, is_brief=given.get("brief", False))
    found = await session.run_read_only(work)
    if given.get("plain"):
        found["notes"] = [one.plain if isinstance(one, Advice) else one for one in found["notes"]]
    return {"op": "ok", "explanation": found}
