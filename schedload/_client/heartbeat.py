"""Keeping a client's owned holds alive, at whichever chooser is serving.

Beats go over a connection of their own, the heartbeat channel. When it closes without an `away`
frame, the chooser concludes that this process has died, and ends its holds. A thread sends them,
for an AsyncClient too, so that a busy event loop loses no hold.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING, cast
from weakref import WeakSet

import msgpack

from schedload._client import steps
from schedload._client.blocking import block
from schedload._client.failover import Choosers
from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._client.requests import Keywords
from schedload._client.rpc import Channel, ChooserUnreachable
from schedload._model.addresses import Address
from schedload._model.errors import Error
from schedload._wire import MAX_FRAME

if TYPE_CHECKING:
    from schedload._model.messages import Beat, BeatAnswer, Claim, Grant


_RETRY_SECONDS = 0.1
# The thread and its connection end after this long with nothing held.
_LINGER_SECONDS = 10
_CONFIRM_SECONDS = 3
# Claims are sent in frames of about this size.
_CLAIM_BYTES = MAX_FRAME // 8

_heartbeats: WeakSet[Heartbeat] = WeakSet()


def _forget_in_child() -> None:
    for heartbeat in _heartbeats:
        heartbeat.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def _size(message: object) -> int:
    return len(msgpack.packb(message, unicode_errors="replace"))


def _in_frames(claims: list[Claim]) -> Iterator[list[Claim]]:
    gathered: list[Claim] = []
    room = _CLAIM_BYTES
    for claim in claims:
        size = _size(claim)
        if gathered and size > room:
            yield gathered
            gathered, room = [], _CLAIM_BYTES
        gathered.append(claim)
        room -= size
    if gathered:
        yield gathered


class Heartbeat:
    def __init__(self, choosers: Choosers) -> None:
        self._choosers = choosers
        self._heartbeat_channel: Channel | None = None
        self.reset()
        _heartbeats.add(self)

    def reset(self) -> None:
        """Forget every hold. A forked child closes its copy of the channel, or the chooser would
        not see the parent die."""
        self._hang_up()
        self.session = os.urandom(8).hex()
        self._lock = threading.Lock()
        self._tried = threading.Condition()
        self._holds: dict[str, OwnedHold] = {}
        self._pending: dict[int, str] = {}
        # `_changes` counts changes to the holds, and `_needed_for` is the serial at `_needed_at`.
        self._serial = self._changes = self._needed_for = self._tries = 0
        # Grants up to this serial may have expired, because no beat was sent for too long.
        self._maybe_expired_serial = 0
        self._is_running = False
        # The chooser's count of lapses and ours of failed calls, at the last `_compare_lists`.
        self._agreed: tuple[object, ...] = ()
        self._pause = 1.0
        self._confirmed_until = self._beat_at = self._needed_at = 0.0
        # The last chooser to answer a beat that was no standby, and until when it keeps the holds.
        self._primary: Address | None = None
        self._kept_until = 0.0
        self._is_on_standby = False

    async def begin(self, options: Keywords) -> Keywords:
        """Note a request, and add the owner's keys to it. Then call `keep` or `abandon`."""
        with self._lock:
            self._serial += 1
            self._changes += 1
            serial = self._serial
            key = self._pending[serial] = options.get("hold_key") or f"{self.session[:8]}-{serial}"
            must_start, self._is_running = not self._is_running, True
        if must_start:
            self._beat_at = monotonic()
            try:
                # Connect before the first pick, so that the chooser sees us die at any moment.
                await self._try_beat()
            except BaseException:
                self._hang_up()
                self.abandon(serial)
                raise
            finally:
                name = "schedload heartbeat"
                threading.Thread(target=block, args=(self._run(),), name=name, daemon=True).start()
        return {**options, "hold_key": key, "session": self.session, "serial": serial}

    def abandon(self, serial: int) -> None:
        with self._lock:
            del self._pending[serial]
            self._changes += 1

    def keep(self, serial: int, options: Keywords, grant: Grant) -> OwnedHold:
        hold = OwnedHold(options, grant)
        with self._lock:
            key = self._pending.pop(serial)
            self._changes += 1
            if replaced := self._holds.get(key):
                replaced.is_lost = True
            self._holds[key] = hold
            channel = self._heartbeat_channel
            is_same_chooser = channel and channel.welcome["epoch"] == hold.confirmed_by["epoch"]
            hold.is_in_doubt = serial <= self._maybe_expired_serial
            if hold.is_in_doubt or not is_same_chooser:
                self._agreed = ()
        return hold

    def forget(self, hold: OwnedHold) -> bool:
        """Stop keeping a hold, and say whether this process was keeping it."""
        with self._lock:
            self._changes += 1
            if was_kept := self._holds.get(hold.key) is hold:
                del self._holds[hold.key]
            return was_kept

    def add_job(self, hold: OwnedHold, job: OwnedJob) -> None:
        with self._lock:
            if job not in hold.jobs:
                self._serial += 1
                job.start["serial"] = self._serial
                hold.jobs += (job,)

    def remove_job(self, hold: OwnedHold, job: OwnedJob) -> None:
        with self._lock:
            hold.jobs = tuple(one for one in hold.jobs if one is not job)

    def find(self, key: str) -> OwnedHold | None:
        return self._holds.get(key)

    def holds(self) -> list[OwnedHold]:
        with self._lock:
            return list(self._holds.values())

    async def await_confirmation(self, hold: OwnedHold) -> None:
        """If a hold may have lapsed unnoticed, as while this process was stopped, find out."""

        def is_known() -> bool:
            is_fresh = monotonic() <= min(self._confirmed_until, hold.lapses_at)
            return hold.is_lost or (is_fresh and not hold.is_in_doubt)

        def wait() -> None:
            with self._tried:
                # The try that is under way may have begun before the hold lapsed.
                enough = self._tries + 2
                self._tried.wait_for(lambda: is_known() or self._tries >= enough, _CONFIRM_SECONDS)

        if self._is_running and not is_known():
            await steps.off_loop(wait)

    def close(self) -> None:
        if channel := self._heartbeat_channel:
            channel.interrupt()

    def _is_needed(self) -> bool:
        """Whether the thread should go on. If not, this hangs up."""
        with self._lock:
            if self._holds or self._pending or self._serial != self._needed_for:
                self._needed_at, self._needed_for = monotonic(), self._serial
            if self._choosers.is_closed or monotonic() > self._needed_at + _LINGER_SECONDS:
                self._hang_up()
                self._is_running = False
            return self._is_running

    def _hang_up(self) -> None:
        channel, self._heartbeat_channel = self._heartbeat_channel, None
        if channel:
            channel.close()

    async def _go_away(self) -> None:
        channel, self._heartbeat_channel = self._heartbeat_channel, None
        if channel:
            await channel.send_last({"op": "away"})

    async def _run(self) -> None:
        while self._is_needed():
            try:
                if self._heartbeat_channel:
                    await self._heartbeat_channel.wait_idle(self._pause)
                else:
                    await steps.sleep(_RETRY_SECONDS)
            except ChooserUnreachable:
                self._hang_up()
            if not self._choosers.is_closed:
                await self._try_beat()

    async def _try_beat(self) -> None:
        choosers = self._choosers
        try:
            await choosers.fail_back()
            if self._heartbeat_channel and self._heartbeat_channel.address != choosers.current:
                await self._go_away()
            if self._heartbeat_channel is None:
                self._heartbeat_channel, self._agreed = await choosers.connect(), ()
            await self._beat(self._heartbeat_channel)
        except Error as error:
            if self._heartbeat_channel and isinstance(error, ChooserUnreachable):
                choosers.note_failure(self._heartbeat_channel.address, error)
            await self._go_away()
        with self._tried:
            self._tries += 1
            self._tried.notify_all()

    async def _ask(self, channel: Channel, beat: Beat) -> BeatAnswer:
        request = {"op": "beat", "session": self.session, **beat}
        answer = await channel.ask(request, self._choosers.answer_timeout)
        if answer["op"] == "error":
            raise ChooserUnreachable(answer["message"])
        return cast("BeatAnswer", answer)

    async def _beat(self, channel: Channel) -> None:
        sent_at = monotonic()
        with self._lock:
            changes, held, pending = self._changes, len(self._holds), len(self._pending)
        answer = await self._ask(channel, {})
        if monotonic() > self._beat_at + answer["silence"]:
            with self._lock:
                self._maybe_expired_serial, self._agreed = self._serial, ()
        miscounted = changes == self._changes and not held <= answer["holds"] <= held + pending
        if miscounted or self._agreed != (answer["lapses"], self._choosers.failed_calls):
            await self._compare_lists(channel, answer["lapses"])
        self._note_role(channel, answer, sent_at)
        self._pause = answer["next"]
        self._beat_at, self._confirmed_until = sent_at, sent_at + answer["silence"]

    def _note_role(self, channel: Channel, answer: BeatAnswer, sent_at: float) -> None:
        """A standby cannot keep what only the primary grants: the primary may be up and end it."""
        if not answer["standby"]:
            self._primary, self._kept_until = channel.address, sent_at + answer["silence"]
            for hold in self.holds() if self._is_on_standby else ():
                hold.lapses_at = math.inf
            self._is_on_standby = False
            return
        self._is_on_standby, holds = True, self.holds()
        self._choosers.note_standby(channel)
        # A primary that is down ends nothing, and waits for its owners afresh when it starts.
        down_at = self._choosers.down_at.get(self._primary, 0) if self._primary else 0
        if down_at <= self._kept_until:
            self._kept_until = max(self._kept_until, down_at + answer["silence"])
        # Otherwise the primary is back, and may have granted some of these just now.
        if channel.address == self._choosers.current:
            for hold in holds:
                hold.lapses_at = self._kept_until if hold.needs_primary else math.inf

    async def _compare_lists(self, channel: Channel, lapses: int) -> None:
        with self._lock:
            self._agreed = (lapses, self._choosers.failed_calls)
            holds, pending = dict(self._holds), list(self._pending.values())
            running = [job.start["id"] for hold in holds.values() for job in hold.jobs]
            summary: Beat = {"pending": [*pending, *holds], "running": running}
            summary["serial"] = self._serial
        lost: set[str] = set()
        # Holds that the chooser should drop go first, since they may be in the way of the claims.
        # A frame with no `serial` ends none.
        beats: list[Beat] = [{"holds": [], **summary}]
        beats += ({"holds": some} for some in _in_frames([one.claim() for one in holds.values()]))
        for beat in beats:
            if _size(beat) < MAX_FRAME - 1024:
                lost.update((await self._ask(channel, beat))["lost"])
        for key, hold in holds.items():
            if key not in lost:
                hold.confirmed_by, hold.is_in_doubt = channel.welcome, False
            elif hold.jobs or self.forget(hold):  # One with running jobs is still claimed.
                hold.is_lost = True
