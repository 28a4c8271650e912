from collections import Counter

import pytest

from schedload._core.hosts.membership import GONE_SECONDS
from schedload._model.errors import NoMatchError, RefusedError, UsageError
from schedload._model.fields import MAX_CPUS, check_fields
from schedload._model.units import GB, MAX_NUMBER

TINY = 5e-324


def test_picks_between_two_reports_spread_evenly(core):
    for name in "abcd":
        core.add(name)
    assert Counter(core.best() for _ in range(40)) == dict.fromkeys("abcd", 10)


def test_a_field_is_looked_up_in_dynamic_then_stored_then_const(core):
    host = core.add("a", class_sim=1, x=1, stored={"class_sim": 0, "x": 2}, dynamic={"x": 3})
    assert core.best(classes="sim") is None
    assert host.fields["x"] == 3
    core.report("a", x=None, stored={"class_sim": None})
    assert host.fields["x"] == 2
    assert core.best(classes="class_sim") == "a"


def test_a_host_used_by_request_needs_its_class_named(core):
    core.add("licence", by_request=1, class_vcs=1)
    assert core.best() is None
    assert core.best(classes="vcs") == "licence"


@pytest.mark.parametrize(("given", "seconds"), [({"hold_key": None}, 10), ({}, 70)])
def test_a_timed_hold_ends_on_time(core, given, seconds):
    host = core.add("a")
    core.pick(hold_time=None, **given)
    core.advance(seconds - 0.1)
    assert host.adj_load == 1
    core.advance(0.1)
    assert host.adj_load == 0


def test_hold_time_0_places_no_hold_and_load_minus_1_takes_every_cpu(core):
    host = core.add("a", 8)
    assert core.best(hold_time=0) == "a"
    assert host.adj_load == 0
    core.pick(hold_load=-1)
    assert host.adj_load == 8


def test_renewing_extends_a_hold_in_place(core):
    host = core.add("a")
    hold = core.pick(hold_time=20)
    core.advance(15)
    core.renew(hold)
    core.advance(15)
    assert host.adj_load == 1
    core.advance(5)
    assert host.adj_load == 0


def test_a_key_replaces_its_users_hold_or_leaves_it_if_that_fails(core):
    host = core.add("a", load_limit=2)
    core.pick(hold_key="k", hold_load=2)
    assert core.best(hold_key="k", hold_load=3) is None
    assert host.adj_load == 2
    assert core.best(hold_key="k") == "a"
    assert core.best(hold_key="k", user="other") == "a"
    assert host.adj_load == 2


def test_a_silent_host_is_slow_until_it_speaks(core):
    host = core.add("a", interval=2)
    core.advance(7.9, step=0.1)
    assert not host.slow
    core.advance(0.2)
    assert (host.fields["rating_text"], core.best()) == ("slow", None)
    core.report("a")
    assert core.best() == "a"


def test_the_choosers_own_stall_is_nobodys_silence(core):
    host = core.add("a", interval=1)
    hold = core.pick(session="s", hold_time=None)
    core.stall(100)
    core.advance(1)
    assert not host.slow
    assert core.holds() == [hold]


def test_an_owned_hold_lapses_after_30_s_of_silence_but_not_while_its_job_is_seen(core):
    core.add("a")
    bare, attached = (core.pick(session="s", serial=n, hold_time=None) for n in (1, 2))
    core.report("a", jobs={core.attach(attached, 123): (1, 0)})
    core.advance(29.9)
    assert core.holds() == [bare, attached]
    core.advance(100, step=1)
    assert core.holds() == [attached]
    core.report("a", jobs={})
    core.advance(0.5)
    assert not core.holds()


@pytest.mark.parametrize(("burning", "charged"), [(0, 2), (2, 2), (3, 3)])
def test_an_attached_job_is_charged_the_larger_of_held_and_used(core, burning, charged):
    host = core.add("a", 8, mem_total=16 * GB)
    hold = core.pick(session="s", cpus=2, mem=2 * GB)
    jobs = {core.attach(hold, 123): (burning, burning * GB)}
    core.report("a", report_load=1 + burning, mem_free=(15 - burning) * GB, jobs=jobs)
    assert (host.adj_load, host.free_mem) == (1 + charged, (15 - charged) * GB)
    core.release(hold)
    assert (host.adj_load, host.free_mem) == (1, 15 * GB)


def test_a_job_that_this_chooser_has_no_hold_for_counts_as_load(core):
    host = core.add("a")
    core.report("a", report_load=2, jobs={"elsewhere.1.0": (2, 0)})
    assert host.adj_load == 2


@pytest.mark.parametrize(
    ("request_", "impossible"),
    [
        ({"classes": "gpu"}, True),
        ({"classes": "denied"}, True),
        ({"classes": "sensed"}, False),
        ({"match": "cpus > 4"}, True),
        ({"match": "mem_free > 9*GB"}, False),
        ({"match": "cpus > 4 and adj_load < 1"}, True),
        ({"match": "cpus > 4 or adj_load < 1"}, False),
        ({"match": "mem_fre > adj_load"}, True),
        ({"match": "not reserved"}, False),
        ({"rating": "-mem_fre"}, True),
        ({"cpus": 4}, False),
        ({"cpus": 5}, True),
        ({"cpus": 2, "count": 3}, True),
        ({"count": 2, "distinct": True}, True),
        ({"mem": "16G"}, False),
        ({"mem": "17G"}, True),
        ({"gpus": 1}, True),
        ({"bind": True}, True),
        ({"hold_load": 7}, True),
    ],
)
def test_only_lasting_facts_make_a_request_impossible(core, request_, impossible):
    stored = {"reserved": "mine", "drained": "disk", "class_denied": 0}
    dynamic = {"report_load": 6, "mem_free": GB, "class_sensed": 0}
    core.add("a", mem_total=16 * GB, load_limit=6, class_denied=1, stored=stored, dynamic=dynamic)
    assert core.is_impossible(**request_) == impossible


def test_an_empty_farm_and_a_host_just_gone_are_not_now(core):
    assert not core.is_impossible(classes="sim")
    core.add("plain")
    core.add("sim", class_sim=1)
    core.leave("sim")
    waiter = core.queue(classes="sim")
    core.advance(GONE_SECONDS - 1, step=5)
    assert core.waiters() == [waiter]
    core.advance(15, step=5)
    assert isinstance(waiter.error, NoMatchError)


def test_a_failure_counts_each_condition_and_names_the_nearest_miss(core):
    core.add("other")
    core.add("far", 4, class_sim=1, dynamic={"mem_free": GB})
    core.add("near", 16, class_sim=1, dynamic={"mem_free": 30 * GB})
    core.add("odd", 16, class_sim=1, dynamic={"mem_free": 64 * GB}, speed="fast")
    told = core.explain(classes="sim", match="cpus >= 16 and mem_free > 32*GB and (speed or 1) > 0")
    assert [(one["condition"], one["removed"]) for one in told["conditions"]] == [
        ("in class sim", 1),
        ("cpus >= 16", 1),
        ("mem_free > 32*GB", 1),
        ("(speed or 1) > 0", 1),
    ]
    assert [miss["hostname"] for miss in told["nearest"]] == ["near", "odd", "far"]
    assert "needs mem_free > 32*GB, but mem_free = 30G" in told["text"]
    assert "type mismatch" in told["nearest"][1]["fails"][0]["actual"]
    assert len(told["nearest"][2]["fails"]) == 2


def test_a_success_shows_the_winner_and_the_runner_up_and_holds_nothing(core):
    core.add("small", 2)
    big = core.add("big", 8)
    told = core.explain()
    assert (told["winner"]["hostname"], told["runner_up"]["hostname"]) == ("big", "small")
    assert (told["winner"]["rating"], told["winner"]["terms"]["cpus"]) == (big.rating, 8)
    assert big.adj_load == 0


def test_a_misspelt_field_or_class_gets_a_suggestion(core):
    core.add("a", class_build=1, dynamic={"mem_free": GB})
    assert "did you mean mem_free?" in core.explain(match="mem_fre > 1")["text"]
    assert "did you mean build?" in core.explain(classes="biuld")["text"]


def test_names_match_without_case_and_a_short_one_finds_its_long_one(core):
    core.add("Sim7.lab.example")
    assert core.resolve("sim7") == core.resolve("SIM7.LAB.EXAMPLE") == "sim7.lab.example"
    with pytest.raises(RefusedError, match="unknown host"):
        core.resolve("sim7.other.example")
    core.add("sim7.hq.example")
    with pytest.raises(UsageError, match=r"sim7\.hq\.example and Sim7\.lab\.example"):
        core.resolve("sim7")


def test_a_host_drained_while_down_comes_back_drained_until_that_expires(core):
    core.add("a")
    core.leave("a")
    core.set_drain("a", drained="disk", drained_until=5000)
    core.advance(1000)
    core.add("a")
    assert core.best() is None
    core.advance(4000)
    assert core.best() == "a"


@pytest.mark.parametrize(("key", "seconds"), [(None, 10), ("k", 70)])
def test_a_renewed_hold_gets_the_default_time_of_its_kind(core, key, seconds):
    core.add("a")
    hold = core.pick(hold_key=key, hold_time=None)
    core.advance(5)
    core.renew(hold)
    core.advance(seconds - 0.5)
    assert core.holds() == [hold]
    core.advance(1)
    assert not core.holds()


def test_explain_counts_the_room_of_the_hold_that_its_key_would_replace(core):
    host = core.add("a")
    hold = core.pick(hold_key="k", cpus=4)
    assert core.explain(hold_key="k", cpus=4, user="other")["hostnames"] == []
    told = core.explain(hold_key="k", cpus=4)
    assert (told["hostnames"], told["remaining"]) == (["a"], 1)
    assert (core.holds(), host.adj_load) == ([hold], 4)


@pytest.mark.parametrize(
    "fields",
    [
        {"cpus": 0.001, "max_clock": 1},
        {"cpus": MAX_CPUS, "max_clock": MAX_NUMBER},
        {"max_clock": 0},
        *(
            {name: value}
            for name in ("rating_mult", "report_load", "total_pctcpu", "load_limit")
            for value in (0, TINY, MAX_NUMBER)
        ),
        *({"rating_adder": value} for value in (-MAX_NUMBER, TINY, MAX_NUMBER)),
        *({name: value} for name in ("mem_total", "mem_free") for value in (0, 1, MAX_NUMBER)),
        {"cpus": MAX_CPUS, "max_clock": MAX_NUMBER, "rating_mult": TINY},
        {"cpus": 0.001, "max_clock": 1, "rating_mult": MAX_NUMBER, "report_load": MAX_NUMBER},
    ],
    ids=str,
)
def test_a_host_with_extreme_fields_stops_no_request_or_timer(make, fields):
    core = make(starvation_age=1)
    core.add("good", 4, mem_total=4 * GB)
    core.add("odd", interval=1, **check_fields(fields))
    core.pick(host="good")
    core.queue(cpus=4)
    for asked in ({}, {"mem": 1, "rating": "pack"}, {"app": "sim", "rating": "fastest"}):
        told = core.explain(**asked)
        hold = core.pick(**asked)
        assert told["hostnames"] == hold.hostnames
        core.release(hold, "ok", 1)
    core.advance(10, step=1)
    core.report("odd")
    core.leave("odd")
    core.advance(GONE_SECONDS + 20, step=10)
    assert core.best() == "good"


@pytest.mark.parametrize("load", [TINY, 1e-9, 0.001])
def test_a_waiter_with_a_tiny_load_is_served_and_stops_no_timer(make, load):
    core = make(starvation_age=1)
    core.add("odd", 1, load_limit=2)
    core.pick(hold_time=5)
    waiter = core.queue(hold_load=load, count=2)
    core.advance(10, step=1)
    assert waiter.hold.hostnames == ["odd", "odd"]


def test_text_that_spells_a_number_is_matched_rated_and_explained_as_one(core):
    for name, temp in {"a": "100.00", "b": "41.50", "c": 50, "d": "n/a"}.items():
        core.add(name, temp=temp)
    assert core.best(match="temp < 45") == "b"
    assert core.best(rating="-temp") == "a"
    assert "winner: b, rating 41.5 (temp = '41.50')" in core.explain(rating="temp")["text"]
    assert [miss["hostname"] for miss in core.explain(match="temp < 40")["nearest"]] == [*"bca"]
