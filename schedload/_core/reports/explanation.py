"""The answer to `explain`: what placement found, with what the features and the queue add."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from schedload._core.features.track_records.apps import ANY_APP
from schedload._core.features.track_records.rules import crowding
from schedload._core.hosts.state import HostState
from schedload._core.placement.devices import is_model
from schedload._core.placement.explain import Misses, sift, try_out
from schedload._core.placement.match import NOT_RESERVED
from schedload._core.placement.pipeline import PartRules
from schedload._core.placement.slips import hint_for
from schedload._core.queue.buckets import Waiter
from schedload._core.queue.reasons import Reasons
from schedload._core.reports.explain_text import as_text
from schedload._core.request import ANY_DEVICE, Request
from schedload._core.state import FarmState
from schedload._core.work import Work
from schedload._expr.expression import Expression, compile_expression
from schedload._model.errors import NoMatchError, suggestion
from schedload._model.messages import Explanation, RatedHost
from schedload._model.places import in_line
from schedload._model.sentences import Advice

_MOST_NAMED = 3
_MOST_MISSPELT = 10
_MOST_MODELS = 50


class Explainer:
    def __init__(self, farm: FarmState, reasons: Reasons) -> None:
        self._farm, self._reasons = farm, reasons

    def explain(self, request: Request, now: float, *, is_brief: bool = False) -> Work[Explanation]:
        """`is_brief` leaves out the tally of hosts, unless the request is impossible."""
        user, key = request.caller.user, request.key
        waiter = self._farm.queue.find(user, key)
        is_held = self._farm.ledger.find(user, key)
        if key and not waiter and not is_held:
            waiter = next(
                filter(None, (its.get(key) for its in self._farm.queue.by_user.values())), None
            )
        if waiter:
            request = waiter.request
        explanation, part = yield from self._try_out(request, now)
        heading = f"best would pick {' '.join(explanation['hostnames'])}"
        if not explanation["hostnames"]:
            heading = "no host is free now"
            try:
                yield from self._farm.check_possible(request, now)
            except NoMatchError as error:
                explanation["outcome"], heading = "impossible", error.args[0]
        if not is_brief or explanation["outcome"] == "impossible":
            yield from self._add_details(explanation, part)
        if waiter:
            whose = "it" if request.caller.user == user else f"this waiter of {request.caller.user}"
            place = self._farm.queue.place_of(waiter)
            if reason := (yield from self._reasons.of(waiter, now, has_time=True)):
                explanation["notes"] += [f"{whose} is {in_line(place, reason)}"]
            explanation["notes"] += self.waiter_notes(waiter)
        elif key and not is_held:
            explanation["notes"] += [f"no waiter has the key {key}, so this is about a new request"]
        explanation["heading"] = heading
        explanation["text"] = f"{heading}\n{as_text(explanation)}".rstrip()
        return explanation

    def why_refused(self, request: Request, now: float) -> Work[Explanation]:
        explanation, part = yield from self._try_out(request, now)
        yield from self._add_details(explanation, part)
        return explanation

    def keyword_at_fault(self, request: Request, now: float) -> Work[str | None]:
        """The first keyword that names a class, a field or a GPU's model that no host has."""
        placer = self._farm.placer
        for part in (yield from placer.rules_for_all(placer.attempt(request, now))):
            for keyword, _ in (yield from self._unknown_names(part)):
                return keyword
            if (yield from self._unknown_model(part)):
                return "gpu_model"
        return None

    def _try_out(self, request: Request, now: float) -> Work[tuple[Explanation, PartRules]]:
        replacing = self._farm.ledger.find(request.caller.user, request.key)
        slots, part, obstacles = yield from try_out(self._farm.placer, request, replacing, now)
        if not self._farm.table.present_count:
            obstacles.insert(0, "no host is reporting to this chooser; start slreportd on each")
        explanation: Explanation = {
            "hostname": slots[0].host.name if slots else None,
            "hostnames": [slot.host.name for slot in slots],
            "notes": obstacles,
            "outcome": "chosen" if slots else "not_now",
            "winner": None,
            "runner_up": None,
            "hosts": 0,
            "remaining": 0,
            "conditions": [],
            "nearest": [],
            "heading": "",
            "text": "",
        }
        return explanation, part

    def _add_details(self, explanation: Explanation, part: PartRules) -> Work[None]:
        notes, chosen = explanation["notes"], explanation["hostname"]
        notes += self._doubted_hosts(part)
        notes += yield from self._farm.booking_rules.notes(part, is_refused=not chosen)
        misses = yield from sift(part, explanation)
        if not chosen:
            notes += [note for _, note in (yield from self._unknown_names(part))]
            notes += yield from self._unknown_model(part)
            notes += self._own_reservation(part.attempt.request, misses)
            return
        offers = yield from self._farm.placer.offers(part, 2)
        by_name = {offer[-1].name: offer for offer in offers}
        if winner := by_name.pop(chosen, None):
            explanation["winner"] = self._rated(part, winner[-1])
        elif host := self._farm.table.hosts.get(chosen.lower()):
            explanation["winner"] = self._rated(part, host)
        if second := next(iter(by_name.values()), None):
            explanation["runner_up"] = self._rated(part, second[-1])
            if winner and winner[-1] is part.favoured and second[3:5] < winner[3:5]:
                notes.append(f"{winner[-1].name} is the favoured host, and has a free CPU")

    def _own_reservation(self, request: Request, misses: Misses) -> list[str]:
        for host, failed in () if request.terms else misses.items():
            is_only_reserved = [rule.code for rule in failed] == [NOT_RESERVED]
            if is_only_reserved and host.fields.get("reserved_by") == request.caller.user:
                return [
                    Advice(
                        f"you have reserved {host.name}; to use it, ",
                        "add --mine",
                        "ask for only the hosts that you have reserved",
                    )
                ]
        return []

    def _rated(self, part: PartRules, host: HostState) -> RatedHost:
        request, state = part.attempt.request, part.attempt.state_of(host)
        rating, terms = part.compiled.rating.terms(state)
        rated: RatedHost = {"hostname": host.name, "rating": rating, "terms": terms}
        app = self._farm.records.apps.get(request.app or "")
        if app and app.ranking_time:
            rated["speed"] = app.speed(host)
            alone = (request.size or 1) * app.ranking_time / app.speed(host)
            rated["estimated_seconds"] = alone * crowding(
                state, part.part.query.needs.load_on(host)
            )
        return rated

    def _doubted_hosts(self, part: PartRules) -> Iterator[str]:
        name, selection = part.attempt.request.app, part.compiled.query.selection
        if not name:
            return
        apps = filter(None, map(self._farm.records.apps.get, (name, ANY_APP)))
        suspects = {key for app in apps for key in app.suspects if key in self._farm.table.hosts}
        if selection.named:
            suspects.intersection_update(selection.among or ())
        for key in heapq.nsmallest(_MOST_NAMED, suspects):
            host = self._farm.table.hosts[key]
            why = self._farm.records.describe(name, host, part.attempt.now)
            yield f"{host.name} ranks last: {why}"

    def _unknown_names(self, part: PartRules) -> Work[list[tuple[str, str]]]:
        """The keyword, and a note, for the first classes and fields in a part that no host has."""
        table, query, found = self._farm.table, part.compiled.query, list[tuple[str, str]]()
        if not table.present_count:
            return found
        known = table.known_fields
        for field in query.selection.classes:
            if len(found) < _MOST_MISSPELT and not known.keys() & {
                field,
                *table.classes.stand_ins([field]),
            }:
                classes = [one.removeprefix("class_") for one in known if one.startswith("class_")]
                name = field.removeprefix("class_")
                found.append(("classes", f"no host has a class {name}{suggestion(name, classes)}"))
                yield
        rating = query.rating if query.rates_by_expression else None
        sources: dict[str, tuple[str, Expression | None]] = {}
        for keyword, text in ("match", query.selection.match), ("rating", rating):
            if text:
                for name in compile_expression(text).names:
                    sources.setdefault(name, (keyword, compile_expression(text)))
        for rule in part.live:
            if rule.field:
                sources.setdefault(rule.field, (rule.code, None))
        for name, (keyword, expression) in sources.items():
            if len(found) < _MOST_MISSPELT and name not in known:
                hint = expression and (yield from hint_for(name, expression, table))
                found.append(
                    (keyword, f"no host has a field {name}{hint or suggestion(name, known)}")
                )
                yield
        return found

    def _unknown_model(self, part: PartRules) -> Work[list[str]]:
        """A note if no GPU is of the model that a part asks for."""
        wanted = (part.part.query.needs.device or ANY_DEVICE).model
        if not wanted or not self._farm.table.present_count:
            return []
        models: set[str] = set()
        for host in list(self._farm.table.hosts.values()):
            devices = host.devices()
            models.update([one.model for one in devices if one.model])
            if part.attempt.pace.is_due(2 + 5 * len(devices)):
                yield
        if any(is_model(wanted, model) for model in models):
            return []
        names = sorted(models)
        if len(names) > _MOST_MODELS:
            names[_MOST_MODELS:] = ["and more"]
        known = f"the models are {', '.join(names)}" if names else "no host reports a GPU's model"
        return [f"no GPU is of the model {wanted}; {known}"]

    def waiter_notes(self, waiter: Waiter) -> list[str]:
        """What starvation, and fair order, have to do with a waiter's wait."""
        request, notes = waiter.request, []
        if hosts := self._farm.set_aside.hosts_for(waiter):
            notes.append("set aside for this request: " + ", ".join(one.name for one in hosts[:10]))
        head = waiter.lane.bucket.head() if waiter.lane else None
        if head and head[0].priority == request.priority:
            first, mine = head[1].request, self._farm.queue.turn(waiter)
            if head[0].account_level < mine.account_level:
                notes.append(
                    f"fair share: account {first.account} goes first, as it holds less for its"
                    f" weight than {request.account}"
                )
            elif head[0].member_level < mine.member_level:
                notes.append(f"fair share: {first.caller.user} goes first, as that user holds less")
        return notes
