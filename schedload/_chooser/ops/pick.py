"""The operations that choose hosts: pick, with its wait in line, and explain."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import trio

from schedload._chooser.session import Session, in_slices
from schedload._core.holds.hold import Hold, Slot
from schedload._core.placement import explain
from schedload._core.queue.buckets import Bucket, Waiter
from schedload._core.request import Request, check_request
from schedload._model.errors import Error, NoHostError, NoMatchError, ProtocolError
from schedload._model.units import format_duration

if TYPE_CHECKING:
    from schedload._wire import Message

log = logging.getLogger(__name__)

# After a restart, a pick that cannot be served yet is kept this long while hosts return.
_RESTART_WAIT_SECONDS = 3
# Waiters are explanation that the chooser is alive each second, or less often in a long queue.
_WAITING_FRAMES_A_SECOND = 500
_LONGEST_QUIET_SECONDS = 10
_REASON_SECONDS = 5

_reasons: WeakKeyDictionary[Bucket, tuple[float, str]] = WeakKeyDictionary()


def _visible_devices(slot: Slot) -> str:
    """CUDA numbers only the devices that work, so with one down the indexes would shift."""
    fields = slot.host.fields
    if any(fields.get(f"gpu{index}_failed") for index in range(fields.get("gpus", 0))):
        return ",".join(str(fields.get(f"gpu{index}_uuid", index)) for index in slot.gpus)
    return ",".join(map(str, slot.gpus))


def _granted_slot(slot: Slot) -> dict[str, Any]:
    granted, fields = slot.record(), slot.host.fields
    if "address" in fields:
        granted["address"] = fields["address"]
    if fields.get("gpus"):
        granted["cuda"] = _visible_devices(slot)
    if not slot.host.real:
        granted["fake"] = True
    return granted


def _grant_frame(hold: Hold) -> Message:
    slots = [_granted_slot(slot) for slot in hold.slots]
    return {"op": "ok", "key": hold.key, "slots": slots, "exclusive": hold.exclusive}


async def pick(session: Session, frame: Message, now: float) -> Message:
    service = session.service
    farm = service.farm
    request = session.read_request(frame, now)
    check_request(request)
    outcome = "refused"
    try:
        # Until owners have said what they hold, room that looks free may not be.
        too_soon = farm.waiting.is_settling and request.parts[0].query.needs.free_cpu
        hold = None if too_soon else farm.pick(request, now)
        if service.metrics:
            service.metrics.pick_seconds.observe(trio.current_time() - now)
        if hold is None:
            hold = await _wait_or_fail(session, request, frame, now)
        service.flush()
        if hold.stored:
            await _make_safe(session, hold)
        outcome = "granted"
        return _grant_frame(hold)
    except NoHostError as error:
        outcome = error._code
        if frame.get("explain", True):
            explanation = await in_slices(explain.explain(farm, request, trio.current_time()))
            error.explanation = "\n".join(
                filter(None, [explain.as_text(explanation), error.explanation])
            )
        raise
    finally:
        if service.metrics:
            service.metrics.picks.labels(outcome).inc()


async def _make_safe(session: Session, hold: Hold) -> None:
    """Nobody hears of a hold that must be stored until it is."""
    service, farm = session.service, session.service.farm
    try:
        await service.store.settled()
    except Error:
        if farm.ledger.find(hold.user, hold.key) is hold:
            farm.release(hold.user, hold.key, trio.current_time())
        raise
    if hold.exclusive:
        log.info("%s holds %s as %s", hold.user, " ".join(hold.hostnames), hold.key)


async def _wait_or_fail(session: Session, request: Request, frame: Message, now: float) -> Hold:
    service, farm = session.service, session.service.farm
    seconds = request.wait
    if farm.waiting.awaits_hosts or farm.waiting.is_settling:
        seconds = max(seconds, _RESTART_WAIT_SECONDS)
    if not seconds:
        if frame.get("explain", True):
            farm.waiting.check_possible(request, now)
        raise NoHostError("no host is free now")
    waiter = farm.wait(request, now)
    try:
        service.flush()
        await _stand_in_line(session, waiter, now + seconds, bool(frame.get("progress")))
        notes = explain.waiter_notes(farm, waiter)
    except BaseException:
        if waiter.hold and farm.ledger.find(waiter.hold.user, waiter.key) is waiter.hold:
            farm.release(waiter.hold.user, waiter.key, trio.current_time())
        raise
    finally:
        farm.withdraw(waiter, trio.current_time())
        service.flush()
    if waiter.error:
        raise type(waiter.error)(waiter.error.args[0])
    service.check_leading(trio.current_time())
    if waiter.hold:
        return waiter.hold
    waited = format_duration(trio.current_time() - request.since)
    message = f"no host came free in {waited}" if request.wait else "no host is free now"
    raise NoHostError(message, "\n".join(notes))


async def _stand_in_line(session: Session, waiter: Waiter, deadline: float, progress: bool) -> None:
    farm = session.service.farm
    while waiter.line and trio.current_time() < deadline:
        quiet = min(_LONGEST_QUIET_SECONDS, max(1, farm.queue.length / _WAITING_FRAMES_A_SECOND))
        progress_frame: Message = {"op": "waiting", "next": quiet}
        if progress:
            progress_frame |= {
                "reason": await _reason(session, waiter),
                "place": farm.queue.place_of(waiter),
            }
        await session.link.send(progress_frame)
        if not waiter.line:
            return
        with trio.move_on_at(min(deadline, trio.current_time() + quiet)) as scope:
            waiter.wake = scope.cancel
            # Listening is how a waiter's death is noticed.
            await session.link.receive()
            raise ProtocolError("a second request arrived while the first was waiting")
        if not waiter.request.wait and not (farm.waiting.awaits_hosts or farm.waiting.is_settling):
            return


async def _reason(session: Session, waiter: Waiter) -> str:
    farm, line, now = session.service.farm, waiter.line, trio.current_time()
    if problem := farm.placer.farm_problem(waiter.request):
        return problem
    if line is None:
        return ""
    found_at, reason = _reasons.get(line, (now - _REASON_SECONDS, "its turn"))
    if now - found_at >= _REASON_SECONDS:
        _reasons[line] = now, reason
        reason = explain.summary(await in_slices(explain.explain(farm, waiter.request, now)))
        _reasons[line] = now, reason
    return "; ".join([reason, *explain.waiter_notes(farm, waiter)])


async def explain_request(session: Session, frame: Message, now: float) -> Message:
    farm = session.service.farm
    request = session.read_request(frame, now)
    waiter = farm.queue.find(session.caller.user, request.key)
    if waiter:
        request = waiter.request
    explanation = await in_slices(explain.explain(farm, request, now))
    explanation["outcome"], heading = (
        "chosen",
        f"best would pick {' '.join(explanation['hostnames'])}",
    )
    if not explanation["hostnames"]:
        explanation["outcome"], heading = "not_now", "no host is free now"
        try:
            farm.waiting.check_possible(request, now)
        except NoMatchError as error:
            explanation["outcome"], heading = "impossible", error.args[0]
    if waiter:
        explanation["notes"] += [f"it is number {farm.queue.place_of(waiter)} in line"]
        explanation["notes"] += explain.waiter_notes(farm, waiter)
    explanation["text"] = f"{heading}\n{explain.as_text(explanation)}".rstrip()
    return {"op": "ok", "explanation": explanation}
