"""`max_timeout`, with others in the queue."""

import pytest

from schedload._model.errors import RefusedError
from tests.core.driver import NEVER


def wait(core, name, **given):
    owned = {"session": name, "hold_time": None, "hold_key": name, "job_id": name, "job": name}
    return core.queue(cpus=1, **owned, **given)


@pytest.fixture
def core(make):
    core = make(default_timeout=3600, max_timeout=7200, owner_silence=NEVER)
    core.add("a", 1)
    return core


@pytest.mark.parametrize("limit", [7201, 0])
def test_too_long_a_job_is_refused_at_once_though_a_like_one_waits(core, limit):
    core.pick(cpus=1)
    wait(core, "first", time_limit=60)
    with pytest.raises(RefusedError, match="may run for 2h00m"):
        wait(core, "long", time_limit=limit)


def test_lowering_it_fails_no_waiter_that_named_no_time(core):
    running = core.pick(cpus=1)
    waiter = wait(core, "usual")
    core.set_policy(max_timeout=60, owner_silence=NEVER)
    core.advance(30, step=1)
    core.release(running)
    assert core.served() == [waiter] and waiter.hold
