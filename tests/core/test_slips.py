"""Expressions that are valid, but that the farm's fields show to be mistakes."""

from unittest import mock

import pytest

from schedload._core.placement import slips
from schedload._core.policy import Pool
from schedload._model.errors import ExpressionError
from schedload._model.units import GB


def add_hosts(core):
    shared = {"distro": "debian-12", "maint_ok": 1, "class_cpu": 1, "gpu0_busy": 0, "drained": 0}
    core.add("gpu3.example.com", rack="b2", dynamic={"mem_free": 2 * GB}, **shared)
    core.add("other", **shared)


@pytest.mark.parametrize(
    ("match", "advice"),
    [
        ("rack != b2", 'no host has a field b2; to compare rack with text, put it in quotes: "b2"'),
        ("b2 != rack", '"b2"'),
        ("rack == b2", '"b2"'),
        ("cpus > 1 and not (rack == B2 and cpus)", '"b2"'),
        ('rack not in ["a1", b2]', '"b2"'),
        ("hostname != gpu3", '"gpu3.example.com"'),
        ("not glob(hostname, other)", '"other"'),
        ("gpu not in hostname", '"gpu"'),
        ("distro != debian-12", '"debian-12"'),
        ('hostnme != "gpu3"', "no host has a field hostnme; did you mean hostname?"),
        ('"gpu3" not in Hostname', "did you mean hostname?"),
        ('host != "gpu3"', "did you mean hostname?"),
        ("not draind", "did you mean drained?"),
        ('rakc not in ["b2"]', "did you mean rack?"),
        ("not memfree < 5", "did you mean mem_free?"),
        ("maint_ok != true", "did you mean True?"),
        ('mem_free > "1 gig"', 'mem_free is a number, and "1 gig" is neither'),
    ],
)
def test_a_slip_is_refused_with_advice(core, match, advice):
    add_hosts(core)
    with pytest.raises(ExpressionError) as raised:
        core.check_expressions(match=match)
    assert advice in str(raised.value) and raised.value.fields == {"keyword": "match"}


@pytest.mark.parametrize(
    "match",
    [
        "maint != 1",
        "not gpus",
        "not class_gpu",
        "not gpu1_busy",
        'drained_by != "ann"',
        "rack != spare",
        "not defined(x)",
        "not defined(rakc) or rakc != 1",
        "racks is None",
        'rack > "a"',
        'mem_free > "1G"',
    ],
)
def test_a_field_may_be_missing_from_every_host(core, match):
    add_hosts(core)
    core.check_expressions(match=match)
    assert core.best(match=match)


def test_a_slip_that_no_host_can_pass_is_called_impossible_with_the_same_advice(core):
    core.add("a", rack="b2")
    core.check_expressions(match="rack == b2")
    explanation = core.explain(match="rack == b2")
    assert explanation["outcome"] == "impossible" and 'in quotes: "b2"' in explanation["text"]


def test_the_callers_rating_is_checked_and_a_pools_is_not(make):
    rating = "1 if rack == b2 else 0"
    core = make(pools={"p": Pool(rating=rating)})
    core.add("a", rack="b2", pool="p")
    core.check_expressions(pool="p")
    with pytest.raises(ExpressionError, match='"b2"'):
        core.check_expressions(rating=rating)


def test_nothing_is_refused_until_the_hosts_are_here(make):
    old, core = make(), make()
    old.check_expressions(match="adj_laod != 1")
    old.add("a", rack="b2")
    old.add("b", b2=1)
    core.restore_from(old)
    core.add("a", rack="b2")
    core.check_expressions(match="rack != b2")
    core.advance(31)
    with pytest.raises(ExpressionError):
        core.check_expressions(match="rack != b2")


def test_a_name_is_compared_with_the_fields_only_once(core):
    add_hosts(core)
    core.check_expressions(match="maint != 1")
    with mock.patch.object(slips, "_differs_little") as compared:
        core.check_expressions(match="maint != 2")
    assert not compared.called
