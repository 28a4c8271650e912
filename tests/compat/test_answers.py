"""With either release at either end, commands and library calls answer as the old release does."""

import os
import re
from contextlib import closing
from unittest import mock

import pytest

from tests.compat.comparing import changes, lost_keys
from tests.compat.releases import ALL_NEW, ALL_OLD, MIXED, Python
from tests.compat.surface import flags_in, read_surface
from tests.compat.tour import Tour
from tests.daemons import Cluster, free_port

MIXES = MIXED | {"all_new": ALL_NEW}


@pytest.fixture(scope="module")
def new_cluster(tmp_path_factory):
    """Makes clusters that outlast a test, and so cannot count on the `own_settings` fixture."""
    ours = ("SCHEDLOAD_", "SLCHOOSED_", "NOTIFY_SOCKET")
    environment = {name: text for name, text in os.environ.items() if not name.startswith(ours)}
    environment["SCHEDLOAD_CONFIG"] = str(tmp_path_factory.mktemp("no_settings"))
    with mock.patch.dict(os.environ, environment | {"LOGNAME": "ci"}, clear=True):
        yield lambda mix: closing(mix.apply(Cluster(tmp_path_factory.mktemp("tour"))))


@pytest.fixture(scope="module")
def old(new_cluster):
    with new_cluster(ALL_OLD) as cluster:
        python = Python(cluster)
        return {
            "helps": read_surface(python),
            "names": python("old_names()"),
            "library": python("library_names()"),
        }


@pytest.fixture(scope="module")
def take_tour(new_cluster, old):
    flags = {name: flags_in(text) for name, text in old["helps"].items()}

    def take(mix):
        with new_cluster(mix) as cluster:
            return Tour(cluster, flags, old["names"], free_port())

    return take


@pytest.fixture(scope="module")
def expected(take_tour):
    return take_tour(ALL_OLD)


@pytest.mark.parametrize("mix", MIXES)
def test_the_answers_are_those_of_the_old_release(take_tour, expected, mix):
    found = take_tour(MIXES[mix])
    faults = []
    for before, now, compare in (
        (expected.exact, found.exact, changes),
        (expected.by_shape, found.by_shape, lost_keys),
    ):
        for step, outcome in before.items():
            faults += [f"{step}: {fault}" for fault in compare(outcome, now[step])]
    assert not faults, "\n".join(faults[:40])


def test_the_tour_leaves_out_no_command_method_exit_status_or_error(expected, old):
    steps, outcomes = " ".join(expected.exact), expected.exact.values()
    commands = {name.split()[1] for name in old["helps"] if " " in name}
    # test_work.py has batch.
    assert commands - set(steps.split()) == {"batch"}
    methods = {name.split(".")[1] for name in old["library"] if re.match(r"Client\.[a-z]", name)}
    assert methods - set(re.findall(r"farm\.(\w+)", steps)) == {"close"}
    statuses = re.findall(r"\d+", old["helps"]["rschedule"].partition("Exit status")[2])
    assert {one["status"] for one in outcomes if "status" in one} == set(map(int, statuses))
    errors = {name for name, about in old["library"].items() if "Error" in about.get("bases", ())}
    assert {kind for one in outcomes for kind in one.get("error", ())} == errors
