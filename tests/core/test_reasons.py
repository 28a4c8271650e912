"""What a waiter is said to wait for, and the words of an explanation."""

import itertools
import re
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schedload._core.placement.place import Placer
from schedload._core.queue.reasons import UNKNOWN
from schedload._model.units import GB, HOUR
from tests.core.oracle import CHANGING_MATCHES, Request
from tests.core.test_against_oracle import Pair, farms, histories, limits, parts, requests, users
from tests.gpu_fields import A100, gpu_fields


def two_hosts(core):
    """Only `g` has a GPU, and much memory."""
    core.add("g", 4, mem_total=32 * GB, rack=1, **gpu_fields(A100))
    core.add("plain", 4, mem_total=8 * GB, rack=2)


@pytest.mark.parametrize(
    ("held", "asked", "reason"),
    [
        ({"gpus": 1}, [{"gpus": 1}], "a GPU"),
        ({"gpus": 1}, [{"gpu_mem": "8G", "gpu_shared": True}], "a GPU with 8G to share"),
        ({"mem": "20G"}, [{"mem": "16G"}], "16G of memory"),
        ({"gpus": 1, "cpus": 4}, [{"gpus": 1, "cpus": 2}], "2 free CPUs and a GPU"),
        ({"use": "vcs"}, [{"use": "vcs"}], "a vcs licence: 0 of 1 free"),
        ({"gpus": 1}, [{}, {"gpus": 1}], "a GPU, for part 2 of 2"),
        ({"cpus": 3}, [{"count": 6}], "a free CPU: there is room for 5 of the 6 slots"),
        (
            {"cpus": 4},
            [{"count": 2, "distinct": True}],
            "a free CPU: there is room for 1 of the 2 slots on different hosts",
        ),
        ({"cpus": 2}, [{"cpus": 4}, {"cpus": 3}], "room for all of its slots together"),
    ],
)
def test_a_program_that_failed_once_waits_for_what_it_lacks(make, held, asked, reason):
    core = make(counters={"vcs": 1})
    two_hosts(core)
    core.release(core.pick(host="g", app="sim"), "failed")
    core.pick(host="g", **held)
    assert core.reasons(core.queue(*asked, app="sim")) == [f"waiting for {reason}"]


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"gpus": 1}, "a host that is not reserved"),
        ({"count": 6}, "a host that is not reserved: there is room for 4 of the 6 slots"),
    ],
)
def test_a_waiter_waits_for_what_closes_the_hosts_that_could_serve_it(core, asked, reason):
    two_hosts(core)
    core.report("g", stored={"reserved": "ann"})
    assert core.reasons(core.queue(**asked)) == [f"waiting for {reason}"]


def test_a_reason_follows_the_farm_at_once(core):
    two_hosts(core)
    core.pick(gpus=1)
    waiter = core.queue(gpus=1)
    assert core.reasons(waiter) == ["waiting for a GPU"]
    core.report("g", stored={"drained": "fan"})
    assert core.reasons(waiter, has_time=False) == ["waiting for a host that is not drained"]
    core.leave("g")
    assert core.reasons(waiter) == ["waiting for a host that is reporting"]
    core.withdraw(waiter)
    assert core.reasons(waiter) == [""]


def test_the_waiters_of_one_bucket_have_their_own_reasons(core):
    core.add("a", 1)
    core.pick()
    short, long = core.queue(hold_time=60), core.queue(hold_time=9 * HOUR)
    core.book("a", "admin", "drained", start=3 * HOUR, duration=HOUR)
    assert core.reasons(short, long) == [
        "waiting for a free CPU",
        "waiting for a host that is not booked before the work would end",
    ]


def test_hosts_that_are_set_aside_hold_up_only_the_others(make):
    core = make(starvation_age=5)
    core.add("a", 4)
    core.pick()
    large = core.queue(cpus=4)
    core.advance(6)
    small = core.queue()
    assert core.reasons(large, small) == [
        "waiting for 4 free CPUs",
        "waiting for a host that is not set aside for a request that has waited long",
    ]
    younger, older = core.reasons(core.queue(count=4), core.queue(count=4, waited=60))
    assert "room for 0 of the 4 slots" in younger and "room for 3 of the 4 slots" in older


def test_a_waiter_for_an_empty_or_restarting_farm_is_told_so(make):
    old, core = make(), make()
    assert old.reasons(old.queue()) == ["waiting for a host to join the farm"]
    old.add("a")
    core.restore_from(old)
    core.add("a")
    assert core.reasons(core.queue()) == ["waiting for the chooser to finish restarting"]


def test_like_waiters_share_the_work_and_a_busy_chooser_does_not_guess(core):
    core.add("a", 1, mem_total=GB)
    core.pick()
    alike = [core.queue(user=f"user{number}", hold_time=0) for number in range(20)]
    with mock.patch.object(Placer, "place", autospec=True, side_effect=Placer.place) as tries:
        assert set(core.reasons(*alike)) == {"waiting for a free CPU"}
    assert tries.call_count == 1
    unlike = [core.queue(match=f"cpus < {number + 2}") for number in range(300)]
    first, *_, last = core.reasons(*unlike, has_time=False)
    assert (first, last) == ("waiting for a free CPU", UNKNOWN)
    assert core.reasons(unlike[-1]) == [first]


def test_an_explanation_says_what_is_true_of_the_hosts_that_it_rules_out(core):
    for number in range(2):
        core.add(f"reserved{number}", stored={"reserved": "ann"})
        core.add(f"small{number}", 1)
        core.add(f"plain{number}")
    core.add("drained", stored={"drained": "fan"})
    core.add("odd", 3)
    explanation = core.explain(match="cpus != 3", cpus=2, gpus=1)
    expected = [
        ("cpus != 3", 1, "1 does not match cpus != 3"),
        ("not reserved", 2, "2 are reserved"),
        ("not drained", 1, "1 is drained"),
        ("2 free CPUs", 2, "2 have fewer than 2 free CPUs"),
        ("1 free GPU", 2, "2 have no free GPU"),
    ]
    assert [tuple(one.values()) for one in explanation["conditions"]] == expected
    assert "".join(f"  {text}\n" for *_, text in expected) in explanation["text"]


def test_an_explanation_drafts_no_host_that_is_too_small(core):
    for number in range(50):
        core.add(f"h{number}", mem_total=GB, **gpu_fields(A100))
    with mock.patch.object(type(core.host("h0")), "draft", side_effect=AssertionError):
        for asked in {"cpus": 5}, {"mem": "2G"}, {"gpus": 2}, {"gpu_model": "T4"}:
            assert core.explain(**asked)["outcome"] == "impossible"


# The oracle's name for the rule that each phrase blames.
RULES = {
    "a host in class .*": "classes",
    "a host that matches .*": "match",
    "a host that is not reserved": "reserved",
    "a host that is not drained": "drained",
    "a host that it has not tried": "avoid",
    "room under a host's load_limit": "load_limit",
    r"a free CPU|\d free CPUs": "cpus",
    r"\dG of memory": "mem",
    r"a GPU|\d GPUs": "gpus",
    r"\d CPUs? to bind": "bind",
    r"\d of counter disk": "disk",
    "a host that is not booked before the work would end": "booked",
    "a host that is not set aside for a request that has waited long": "set aside",
    "room in a host's allowance or daily quota for this app": "allowance",
    "room for a whole host's CPUs under the limit of user u.": "limit",
}
OPTIONS = [{}, {"app": "sim"}, {"time_limit": 60}, {"app": "sim", "time_limit": 60}]


class Watched(Pair):
    """`sim` has failed once on each host. The first host may have a drain booked."""

    def __init__(self, hosts, limited, options, is_booked):
        super().__init__(hosts, limited, starvation_age=12)
        self._options, self._booked = itertools.cycle(options), "h0" if is_booked else None
        for name in self.oracle.hosts:
            if hold := self.core.pick(host=name, app="sim", hold_load=0, allow_reserved=True):
                self.core.release(hold, "failed")
        if is_booked:
            self.core.book("h0", "admin", "drained", start=9 * HOUR, duration=HOUR)

    def ask(self, method, request):
        def with_options(*parts, **given):
            return method(*parts, **given, **next(self._options))

        return super().ask(with_options, request)

    def _is_booked(self, waiter, name):
        return name == self._booked and "time_limit" not in waiter.request.options

    def _obstacles(self, waiter, request, part, name):
        """Those that the oracle knows, and those that this test has set up."""
        found, host = self.oracle.obstacles(request, part, name), self.core.host(name)
        if found is None:
            return set()
        held = [hold.request for hold in self.core.holds() if name in hold.hostnames]
        is_in_the_way = {
            "booked": self._is_booked(waiter, name),
            "set aside": self.core.farm.set_aside.hosts.get(host, waiter) is not waiter,
            "allowance": waiter.request.app
            and (part.get("count", 1) > 1 or any(one.app for one in held)),
            "limit": part.get("hold_load") == -1 and "cpus" in self.oracle.user_limit,
        }
        return found | {rule for rule, is_so in is_in_the_way.items() if is_so}

    def _is_quota_true(self, waiter, request, words, detail):
        oracle, held = self.oracle, self.oracle.held_by_others(request)
        if words.endswith(("licence", "licences")):
            free = oracle.counters["seat"] - sum(slot.use.get("seat", 0) for slot in held)
            asked = sum(p.get("use", {}).get("seat", 0) * p.get("count", 1) for p in request.parts)
            if "set aside" in detail:
                return asked and "seat" in self.core.farm.set_aside.counters
            return free < asked and detail == f"{free} of 3 free"
        if words == "room under a limit":
            return not oracle.is_within_limits(request)
        if self._is_booked(waiter, "h0"):
            oracle = replace(
                oracle, hosts=oracle.hosts | {"h0": oracle.hosts["h0"] | {"drained": 1}}
            )
        return not all(oracle.gate_is_open(part, held) for part in request.parts)

    def check(self, waiter, reason):
        request = self.asked_by[waiter]
        found = re.fullmatch(r"waiting for (.*?)(?:, for part (\d) of \d)?(?:: (.*))?", reason)
        words, number, detail = found.groups()
        if re.fullmatch(".* licences?|room under (a limit|max_jobs)|more idle CPUs", words):
            assert self._is_quota_true(waiter, request, words, detail), reason
        elif words == "more room":  # Each slot that is placed may close a host to the next.
            assert any(part.get("match") in CHANGING_MATCHES for part in request.parts), reason
        elif words.startswith("room for all of its slots together"):
            assert len(request.part_of_each_slot()) > 1, reason
            is_closed_by_test = waiter.request.app or self._booked or self.core.farm.set_aside.hosts
            assert is_closed_by_test or not self.oracle.can_place(request), reason
        else:
            part = request.parts[int(number or 1) - 1]
            blamed = {
                next(rule for pattern, rule in RULES.items() if re.fullmatch(pattern, phrase))
                for phrase in words.split(" and ")
            }
            assert any(
                blamed <= self._obstacles(waiter, request, part, name) for name in self.oracle.hosts
            ), reason


one_part = st.builds(
    Request, parts=st.lists(parts, min_size=1, max_size=1), user=users, key=st.none()
)
# A few requests are made again and again, so that waiters share buckets.
repetitive = st.lists(one_part, min_size=2, max_size=4).flatmap(
    lambda few: histories(st.sampled_from(few) | requests)
)


@settings(max_examples=200)
@given(
    farm=farms,
    limited=limits,
    events=repetitive,
    options=st.lists(st.sampled_from(OPTIONS), min_size=1, max_size=3),
    is_booked=st.booleans(),
)
def test_a_reason_names_a_rule_that_refuses_the_waiter(farm, limited, events, options, is_booked):
    pair = Watched(farm, limited, options, is_booked)
    for event in events:
        pair.apply(*event)
        pair.apply("advance", 5)
        waiters = pair.core.waiters()
        for waiter, reason in zip(waiters, pair.core.reasons(*waiters), strict=True):
            pair.check(waiter, reason)
