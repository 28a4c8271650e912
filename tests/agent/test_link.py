"""A link over a real socket, which it reads and writes without trio's stream."""

import pytest
import trio
import trio.testing

from schedload._system.link import Link, LinkClosed
from schedload._wire import MAX_ANSWER, encode

SMALL = {"op": "small"}
# More than a socket's buffers hold.
LARGE = {"op": "large", "data": bytes(range(256)) * 2**14}


@pytest.fixture
async def links():
    """Our link has just received, so its next send is a reply."""
    near, far = trio.socket.socketpair()
    with near, far:
        ours, theirs = (Link(trio.SocketStream(end), MAX_ANSWER) for end in (near, far))
        await theirs.send(SMALL)
        assert await ours.receive() == SMALL
        yield ours, theirs


async def test_a_large_reply_arrives_whole_and_no_other_frame_cuts_into_it(links, nursery):
    ours, theirs = links
    nursery.start_soon(ours.send, LARGE)
    await trio.testing.wait_all_tasks_blocked()
    await theirs.send(SMALL)
    await ours.receive()
    with pytest.raises(trio.BusyResourceError):
        await ours.send(SMALL)
    assert await theirs.receive() == LARGE


async def test_a_reply_waits_for_room_in_a_full_socket(links, nursery):
    ours, theirs = links
    sent = 0

    async def reply_for_ever():
        nonlocal sent
        while True:
            await ours.send(SMALL)
            sent += 1
            await theirs.send(SMALL)
            await ours.receive()

    nursery.start_soon(reply_for_ever)
    await trio.testing.wait_all_tasks_blocked()
    count = sent + 2
    assert [await theirs.receive() for _ in range(count)] == [SMALL] * count
    nursery.cancel_scope.cancel()


async def test_a_peer_that_sends_in_bulk_and_a_long_answer_both_take_turns(links):
    ours, theirs = links
    await theirs.stream.send_all(encode(SMALL) * 3)
    for _ in range(3):
        with trio.testing.assert_checkpoints():
            await ours.receive()
    await ours.send(SMALL)
    for _ in range(3):
        with trio.testing.assert_checkpoints():
            await ours.send(SMALL)


async def test_a_cancelled_call_neither_sends_nor_loses_a_frame(links):
    ours, theirs = links
    await theirs.send({"op": "kept"})
    for call in (lambda: ours.send({"op": "cancelled"}), ours.receive):
        with trio.CancelScope() as scope:
            scope.cancel()
            await call()
        assert scope.cancelled_caught
    await ours.send(SMALL)
    assert [await ours.receive(), await theirs.receive()] == [{"op": "kept"}, SMALL]


@pytest.mark.parametrize("end", [0, 1], ids=["ours", "theirs"])
async def test_closing_either_end_fails_both_calls(links, end):
    ours = links[0]
    await links[end].stream.aclose()
    for call in (lambda: ours.send(SMALL), ours.receive):
        with pytest.raises(LinkClosed):
            await call()


async def test_closing_wakes_a_waiting_receive(links, nursery):
    ours = links[0]
    nursery.start_soon(ours.stream.aclose)
    with pytest.raises(LinkClosed):
        await ours.receive()
