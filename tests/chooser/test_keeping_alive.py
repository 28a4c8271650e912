"""A block during which the chooser keeps its client waiting."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from schedload._chooser.session import Session
from schedload._model.errors import NotLeaderError


async def test_an_error_that_comes_with_the_sessions_end_is_not_wrapped():
    with trio.CancelScope() as scope, pytest.raises(NotLeaderError):
        async with Session.kept_alive(None):
            await wait_all_tasks_blocked()
            scope.cancel()
            raise NotLeaderError("this chooser is no longer the leader")
