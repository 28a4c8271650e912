"""Tests of today's code against the last release, which `make compat` installs."""

import pytest

from tests.compat.releases import MIXED, OLD, OLD_CHOOSER


@pytest.fixture(scope="session", autouse=True)
def old_release_is_installed():
    assert (OLD / "slchoosed").exists(), "run these tests with `make compat`"


@pytest.fixture(params=MIXED)
def mixed(request, cluster):
    """A cluster, not yet started, whose chooser is of one release and the rest of the other."""
    return MIXED[request.param].apply(cluster)


@pytest.fixture
def old_chooser(cluster):
    """A cluster whose old chooser is running. `client`, `run` and reporters are today's."""
    OLD_CHOOSER.apply(cluster).start_chooser()
    return cluster
