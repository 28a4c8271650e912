"""The operations on holds that exist: releasing, renewing, attaching, and their owners' beats."""

from __future__ import annotations

from contextlib import suppress

import trio

from schedload._chooser.ops.arguments import needs, parse_elapsed, takes
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._core.features.track_records.outcomes import UNSTARTED, WRONG, Result
from schedload._core.holds.claims import Claims
from schedload._core.holds.hold import Hold
from schedload._core.store_format import parse_born
from schedload._core.work import Work, collect
from schedload._model import keywords
from schedload._model.errors import AuthError, RefusedError, UsageError
from schedload._wire import Message

_RESULT = needs(
    host=keywords.parse_host, outcome=keywords.Choice((*keywords.OUTCOMES, UNSTARTED, WRONG))
) | takes(elapsed=parse_elapsed)


def _whose(session: Session, given: Message) -> str:
    user: str = given.get("user", session.caller.user)
    if user != session.caller.user and not session.caller.admin:
        raise AuthError("only an administrator may act on another user's hold", cause="not_admin")
    return user


def _own_hold(session: Session, given: Message) -> Hold:
    hold = session.service.farm.ledger.find(_whose(session, given), given["key"])
    if hold is None:
        session.service.farm.role.check_knows_all(f"the hold {given['key']}")
        raise RefusedError(
            f"there is no hold {given['key']} of yours; it may have expired",
            cause="unknown_hold",
            key=given["key"],
        )
    return hold


def release(session: Session, given: Message, now: float) -> Work[bool]:
    farm = session.service.farm
    user, key, result = _whose(session, given), given["key"], None
    if "outcome" in given:
        result = Result(given["outcome"], given.get("elapsed"))
        if farm.is_anothers_key(user, key, own_counts=user == session.caller.user):
            raise RefusedError(f"hold {key} is someone else's; only its user can give its outcome")
    released = yield from farm.release(user, key, now, result, given.get("session"))
    if released and user != session.caller.user:
        session.audit("hold_release", f"released the hold {key} of {user}")
    return released


async def hold_release(session: Session, given: Message, now: float) -> Message:
    released = await session.service.run(release(session, given, now))
    return await _answer_release(session, given, released=released)


async def force_release(session: Session, given: Message, now: float) -> Message:
    service, user, key = session.service, _whose(session, given), given["key"]
    if released := await service.run(service.farm.force_release(user, key, now)):
        session.audit("force_release", f"forced the release of the hold {key} of {user}")
    return await _answer_release(session, given, released=released)


async def _answer_release(session: Session, given: Message, *, released: bool) -> Message:
    service, answer = session.service, {"op": "ok", "released": released}
    if hold := service.farm.ledger.find(given.get("user", session.caller.user), given["key"]):
        answer["jobs"] = [job.id for job in hold.jobs]
    elif not released and "session" not in given:
        service.farm.role.check_knows_all(f"the hold {given['key']}")
        answer["others"] = service.farm.users_of_key(given["key"])
    if service.flush():
        with suppress(RefusedError):  # It is released, and the store is mended when it can be.
            await service.store.settled()
    return answer


async def hold_renew(session: Session, given: Message, now: float) -> None:
    session.service.farm.renew(_own_hold(session, given), given.get("hold_time"), now)
    await session.service.commit()


async def attach(session: Session, given: Message, now: float) -> Message:
    service = session.service
    hold, rank, pid = _own_hold(session, given), given.get("rank", 0), given["pid"]
    if not hold.request.session:
        raise RefusedError("a process can be attached only to an owned hold")
    if rank >= len(hold.slots):
        raise UsageError(f"rank must be below {len(hold.slots)}, the number of the hold's slots")
    host, born = hold.slots[rank].host, None
    reporter = service.reporters.get(host.key)
    owner = None if session.caller.admin else session.caller.user
    watch: Message = {"op": "watch", "job": hold.job_name(rank), "pid": pid, "owner": owner}
    if reporter and host.real and reporter.can_administer:
        born = parse_born((await reporter.ask(watch)).get("born"), "born")
    if service.farm.attach(hold, rank, pid, born, trio.current_time()):
        service.flush()
    elif reporter:
        reporter.tell({"op": "unwatch", "job": watch["job"]})
    return {"op": "ok", "born": born}


async def job_results(session: Session, given: Message, now: float) -> None:
    def read(entry: Message) -> tuple[str, Result]:
        one = _RESULT.read(entry, "a result")
        return one["host"].lower(), Result(one["outcome"], one.get("elapsed"))

    service, replicas = session.service, given.get("replicas", False)
    results = dict(await service.run(collect(map(read, given.get("results", [])), 20)))
    await service.run(
        service.farm.job_results(session.caller.user, given["job"], results, now, replicas=replicas)
    )
    await session.service.commit()


async def beat(session: Session, given: Message, now: float) -> Message:
    """An owner's sign of life. With `holds`, it also says what it believes that it holds."""
    service, farm = session.service, session.service.farm
    name, silence = given["session"], farm.policy.owner_silence
    session.heartbeat_of = name
    owner = farm.heartbeat(session.caller.user, name, session, now)
    lost: list[str] = []
    if "holds" in given:
        pending, serial = given.get("pending", []), given.get("serial", 0)
        claims = Claims(session.caller, name, given["holds"], pending, serial, given.get("running"))
        work = farm.reconciler.reconcile(owner, claims, service.store_id, now)
        lost, adopted = await service.run(work)
        await service.run(_watch_again(service, adopted))
        with suppress(RefusedError):  # The owner must still hear what it has lost.
            await service.commit()
    return {
        "op": "ok",
        "lost": lost,
        "holds": len(owner.holds),
        "lapses": owner.lapses,
        "silence": silence,
        "next": min(silence / 6, farm.owners.beat_seconds),
        "standby": bool(farm.role.why_standby),
    }


def _watch_again(service: Service, holds: list[Hold]) -> Work[None]:
    for hold in holds:
        for host in {slot.host for slot in hold.slots if slot.job}:
            if reporter := service.reporters.get(host.key):
                reporter.watch_again(hold, checks_owners=bool(service.tokens))
                yield


async def away(session: Session, given: Message, now: float) -> None:
    """The owner is about to hang up and look for a chooser that answers. It is not dead."""
    service, name, session.heartbeat_of = session.service, session.heartbeat_of, None
    if name:
        await service.run(service.farm.reconciler.owner_left(session.caller.user, name, now))


def heartbeat_closed(session: Session) -> None:
    if name := session.heartbeat_of:
        farm = session.service.farm
        farm.heartbeat_closed(session.caller.user, name, session, trio.current_time())
