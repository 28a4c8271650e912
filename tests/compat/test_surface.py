"""Every old program, flag and library name is still there. The lists come from the old release."""

import re

import pytest

from tests.compat.releases import ALL_NEW, ALL_OLD, Python
from tests.compat.surface import flags_in, read_surface

LISTED_BUT_REFUSED_BY_BATCH = ("--count 2", "--distinct", "--hold-key k", "--jobs-running 1")
NOT_CALLED_BY_USERS = (".__exit__", "Hold.__init__", "Host.__init__")


@pytest.fixture
def old(cluster):
    return Python(ALL_OLD.apply(cluster))


@pytest.fixture
def new(cluster):
    return Python(ALL_NEW.apply(cluster))


def offered(helps):
    found = set()
    for name, text in helps.items():
        found.add(name)
        found.update(f"{name} {flag}{' VALUE' * value}" for flag, value in flags_in(text).items())
        for choices in re.findall(r"\{([\w,]+)\}", text):
            found.update(f"{name} {choice}" for choice in choices.split(","))
    return found


def test_every_program_command_and_flag_is_in_the_help(old, new):
    before, now = offered(read_surface(old)), offered(read_surface(new))
    assert {"rschedule run -t", "slrsh --no-prefix", "rtop --pool VALUE", "slcreds add"} < before
    for flag, *value in map(str.split, LISTED_BUT_REFUSED_BY_BATCH):
        done = old("command('rschedule', 'batch', os.devnull, *words)", words=[flag, *value])
        assert done["status"] == 2 and flag in done["stderr"]
        before.remove(f"rschedule batch {flag}{' VALUE' * len(value)}")
    assert sorted(before - now) == []


def broken_calls(before, now):
    """The ways of calling with the old parameters that the new ones do not allow."""

    def names(parameters, *kinds):
        return [one["name"] for one in parameters if one["kind"] in kinds]

    def required(parameters):
        return {one["name"] for one in parameters if one["required"] and "VAR" not in one["kind"]}

    by_position = names(before, "POSITIONAL_OR_KEYWORD")
    if names(now, "POSITIONAL_OR_KEYWORD")[: len(by_position)] != by_position:
        yield f"no longer starts with {by_position}"
    # Keywords that are taken by ** are tried, one by one, in test_answers.py.
    if not names(now, "VAR_KEYWORD"):
        by_name = names(now, "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
        yield from (
            f"lacks {name}" for name in names(before, "KEYWORD_ONLY") if name not in by_name
        )
    yield from (f"needs {name}" for name in required(now) - required(before))


def test_every_library_name_has_its_old_bases_and_parameters(old, new):
    before, now = old("library_names()"), new("library_names()")
    assert {"best", "Client.hold", "Hold.__enter__", "Host.const"} < before.keys()
    assert sorted(before.keys() - now.keys()) == []
    faults = []
    for name, was in before.items():
        lost = set(was.get("bases", ())) - set(now[name].get("bases", ()))
        faults += [f"{name} is not a {base}" for base in lost]
        if "parameters" in was and not name.endswith(NOT_CALLED_BY_USERS):
            broken = broken_calls(was["parameters"], now[name].get("parameters", []))
            faults += [f"{name} {fault}" for fault in broken]
    assert faults == []
