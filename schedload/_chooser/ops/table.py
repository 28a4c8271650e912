"""Every operation: its handler, its arguments, and who may ask for it.

After adding an operation or an argument, raise `_wire.REVISION` and describe it in
docs/protocol.md.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal, NamedTuple

from schedload._chooser.ops import (
    backup,
    history,
    holds,
    hosts,
    jobs,
    listings,
    logins,
    pick,
    plain_pick,
    plans,
    release,
    reserve,
    rounds,
    status,
    usage,
)
from schedload._chooser.ops.arguments import (
    END_JOB,
    FEEDBACK,
    HOLD,
    HOLD_RELEASE,
    REQUEST,
    SELECTION,
    START_JOB,
    Arguments,
    needs,
    parse_maps,
    parse_names,
    takes,
)
from schedload._chooser.session import Session
from schedload._model import keywords
from schedload._model.fields import DRAINED, RESERVED, check_settable
from schedload._model.job_frames import parse_signal_name
from schedload._model.keywords import Choice, bounded, parse_host, parse_job_id
from schedload._model.search import parse_search
from schedload._model.text import parse_any_name, parse_name, parse_text
from schedload._model.units import (
    MAX_NUMBER,
    parse_count,
    parse_duration,
    parse_number,
    parse_positive,
    parse_switch,
    parse_timeout,
    parse_wait,
)
from schedload._model.usage import MAX_STEPS, parse_kind
from schedload._wire import Message


class Op(NamedTuple):
    handler: Callable[[Session, Message, float], Awaitable[Message | None]]
    arguments: Arguments = takes()
    # `anyone` includes a caller whose name nothing proves. A handler may still refuse a `user`
    # what belongs to someone else.
    role: Literal["anyone", "user", "admin"] = "user"
    # For an administrator's operation: it completes "only an administrator may".
    action: str = ""
    # Each chooser has a history of its own, so one that is not the leader can answer from that.
    needs_leader: bool = True
    # The handler runs for the `host`, or once for each of the `hosts`, with its key as `host`.
    each_host: bool = False
    # For those: a host of exactly that name beats one that is up under a longer name.
    exact_names: bool = False
    # For a user's operation: whether anyone may ask for it with these arguments.
    open_if: Callable[[Session, Message, float], Awaitable[bool]] | None = None


_HOSTS = takes(host=parse_host, hosts=keywords.WIRE_SELECTION["hosts"])
_LIMITED = SELECTION | takes(limit=parse_count)
_SPAN = takes(since=parse_number, until=parse_number)
_JOB = needs(id=parse_name) | takes(seconds=parse_duration)
_SECRET = needs(sha256=logins.parse_digest)
_PID = needs(pid=bounded(1, 2**31))
_FIELDS = needs(fields=lambda value, _: check_settable(value))
_TERMS = takes(
    **{"from": parse_positive}, until=parse_positive, duration=parse_timeout,
    comment=parse_text, id=parse_job_id, if_free=parse_switch,
)  # fmt: skip
_CHOICE = takes(
    **{name: keywords.WIRE_PART[name] for name in ("classes", "match", "pool", "count")},
    each=parse_switch, wait=parse_wait, waited=parse_duration,
)  # fmt: skip

# fmt: off
OPERATIONS = {
    # Picking
    "pick": Op(pick.pick, REQUEST | FEEDBACK, open_if=plain_pick.is_plain),
    "explain": Op(pick.explain, REQUEST | takes(brief=parse_switch, plain=parse_switch), "anyone"),
    "capacity": Op(listings.capacity, REQUEST | takes(growing=parse_switch), "anyone"),

    # Holds, and their owners
    "hold_release": Op(holds.hold_release, HOLD_RELEASE),
    "force_release": Op(holds.force_release, HOLD, "admin", "force a release"),
    "hold_renew": Op(holds.hold_renew, HOLD | takes(hold_time=parse_duration)),
    "attach": Op(holds.attach, needs(key=parse_name) | _PID | takes(rank=parse_count)),
    "job_results": Op(holds.job_results,
                      needs(job=parse_name) | takes(results=parse_maps, replicas=parse_switch)),
    "beat": Op(holds.beat, needs(session=parse_name) | takes(
        serial=parse_count, holds=parse_maps, pending=parse_names, running=parse_names)),
    "away": Op(holds.away, role="anyone"),

    # Jobs
    "start_job": Op(jobs.start_job, START_JOB),
    "end_job": Op(jobs.end_job, END_JOB),
    "start_failed": Op(jobs.start_failed, needs(key=parse_name, rank=parse_count)),
    "batch_round": Op(rounds.batch_round, needs(session=parse_name) | takes(
        starts=rounds.parse_entries, ends=rounds.parse_entries, picks=rounds.parse_entries)),
    "plans": Op(plans.plans, needs(submitter=parse_job_id, session=parse_name) | takes(
        spool=parse_host, whole=parse_switch, plans=parse_maps, ended=parse_maps,
        awaited=parse_names, tries=parse_names)),
    "promote": Op(jobs.promote, needs(id=parse_name)),
    "ps": Op(jobs.ps, SELECTION | takes(user=parse_name, family=parse_name), "anyone"),
    "cancel": Op(jobs.cancel, _JOB | takes(
        grace=parse_duration, signal=parse_signal_name, ahead=parse_switch)),
    "find_job": Op(jobs.find_job, _JOB, "anyone", needs_leader=False),
    "history": Op(history.history, _SPAN | takes(
        before=parse_number, user=parse_name, host=parse_host, app=parse_name, batch=parse_name,
        search=parse_search, ids=parse_names, family=parse_name, name=parse_name,
        limit=bounded(1, MAX_NUMBER),
        **dict.fromkeys(("events", "failed", "newest"), parse_switch)),
                  "anyone", needs_leader=False),
    "app_figures": Op(history.app_figures, _SPAN | takes(name=parse_any_name),
                      "anyone", needs_leader=False),

    # Reservations and drains
    "reserve": Op(partial(reserve.book, RESERVED), _HOSTS | _TERMS, each_host=True),
    "release": Op(release.release, _HOSTS, each_host=True),
    "drain": Op(partial(reserve.book, DRAINED), _HOSTS | _TERMS, "admin", "drain a host",
                each_host=True),
    "undrain": Op(release.undrain, _HOSTS, "admin", "undrain a host", each_host=True),
    "reserve_best": Op(reserve.reserve_best,
                       _HOSTS | _TERMS | _CHOICE | FEEDBACK | needs(id=parse_job_id)),
    "change_booking": Op(reserve.change, _TERMS | needs(id=parse_text)),
    "cancel_booking": Op(release.cancel_booking, needs(id=parse_text)),
    "reservations": Op(listings.reservations, SELECTION, "anyone"),

    # Other changes to hosts
    "set_stored": Op(partial(hosts.set_fields, "set_stored"), _HOSTS | _FIELDS,
                     "admin", "change a host's fields", each_host=True),
    "set_const": Op(partial(hosts.set_fields, "set_const"), _HOSTS | _FIELDS,
                    "admin", "change a host's fields", each_host=True),
    "fixed_load": Op(partial(hosts.annotate, "fixed_load", "load"),
                     _HOSTS | _PID | needs(load=keywords.parse_load), each_host=True),
    "cmnd_comment": Op(partial(hosts.annotate, "cmnd_comment", "comment"),
                       _HOSTS | _PID | needs(comment=parse_text), each_host=True),
    "health_reset": Op(hosts.health_reset, _HOSTS | takes(app=parse_name),
                       "admin", "reset a track record", each_host=True),
    "forget": Op(hosts.forget, _HOSTS, "admin", "forget a host", each_host=True, exact_names=True),

    # Logins
    "log_in": Op(logins.log_in, _SECRET | needs(resume=logins.parse_resume) | takes(
        origin=parse_host)),
    "make_link": Op(logins.make_link, _SECRET),
    "redeem_link": Op(logins.redeem_link, _SECRET),
    "logins": Op(logins.list_logins, role="anyone", needs_leader=False),

    # Listings
    "hosts": Op(listings.hosts, SELECTION | takes(
        fields=keywords.parse_field_names, form=Choice(("flat", "layers", "classes")),
        all=parse_switch, if_known=parse_switch, room=parse_switch, epoch=parse_text,
        since=parse_count), "anyone"),
    "slots": Op(listings.slots, SELECTION, "anyone"),
    "processes": Op(listings.processes, _LIMITED | takes(
        large=parse_switch, by_host=parse_switch), "anyone"),
    "holds": Op(listings.holds, _LIMITED | takes(reasons=parse_switch), "anyone"),
    "gpus": Op(listings.gpus, _LIMITED, "anyone"),
    "counters": Op(listings.counters, role="anyone"),
    "shares": Op(listings.shares, role="anyone"),
    "health": Op(listings.health, takes(host=parse_host, app=parse_name, troubled=parse_switch),
                 "anyone"),
    "usage": Op(listings.usage, role="anyone"),
    "usage_samples": Op(usage.usage_samples, _SPAN | takes(
        by=parse_kind, name=parse_any_name, step=partial(parse_number, minimum=1),
        steps=bounded(1, MAX_STEPS)), "anyone", needs_leader=False),
    "status": Op(status.status, role="anyone"),
    "backup": Op(backup.backup, takes(), "admin", "take a backup", needs_leader=False),
    "ping": Op(listings.ping, role="anyone"),
}
# fmt: on
