"""The one process that serves a user's spool on a machine. It leaves when the spool is empty."""

from __future__ import annotations

import fcntl
import gc
import hashlib
import os
from collections import deque
from contextlib import closing, suppress
from time import monotonic

from schedload._client.api import configured_api
from schedload._client.loop import READ, Loop
from schedload._jobs.connection import FULL_LOGIN, LOGIN, program_text
from schedload._jobs.dispatch import Dispatcher
from schedload._jobs.job import warn
from schedload._jobs.plans.updates import Updates
from schedload._jobs.single import most_at_once
from schedload._jobs.spool.entry import Farm, Journal, read_entry, read_farm
from schedload._jobs.spool.folder import Folder
from schedload._jobs.spool.runs import Entry
from schedload._jobs.wrapper.frames import CHUNK
from schedload._jobs.wrapper.logout import outlive_logout
from schedload._model.endings import LOST
from schedload._model.errors import AuthError, Error, UsageError, reason_of
from schedload._model.keywords import parse_job_id
from schedload._model.text import MAX_TEXT
from schedload._model.units import FOREVER

# An empty spool waits this long for the next of a script's submissions.
_LINGER_SECONDS = 1
# A submitter may have died between writing an entry and saying so.
_LOOK_SECONDS = 10
# Entries are read for this long at a time, so that those that run are not kept waiting.
_LOADING_SECONDS = 0.05
# If no chooser can be told of a damaged entry in this time, it is only named in the log.
_DAMAGE_SECONDS = 60


class _Link:
    """The spool's dealings with one farm, as one user."""

    def __init__(self, farm: Farm, loop: Loop, name: str, host: str) -> None:
        self.farm, self.api, self._loop = farm, farm.connect(), loop
        self.updates = Updates(self.api, loop, name, host)
        self.dispatcher = Dispatcher(self.api, most_at_once(), loop)

    def renew(self, farm: Farm | None, error: Exception | None = None) -> None:
        """Take the token of a later submission or login, if that is the same user's."""
        if farm and farm != self.farm and farm.identity == self.farm.identity:
            ours, theirs = self.api.choosers.connection, farm.connect().choosers.connection
            self.farm, ours.token, ours.resume = farm, theirs.token, theirs.resume

    def seek_a_later_login(self) -> None:
        def look() -> Farm:
            with closing((api := configured_api(None, None, self.farm.config)).choosers):
                return Farm.of(api)

        if isinstance(self.updates.error, AuthError):
            self._loop.in_thread(look, self.renew)


class Server:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._loop = folder, Loop()
        self._links: dict[tuple[object, ...], _Link] = {}
        # By file: every entry that is known, with None until it has been read.
        self._entries: dict[str, Entry | None] = {}
        self._unread: deque[str] = deque()
        # The entries that could not be read for now.
        self._put_off: set[str] = set()
        self._unanswered: list[Entry] = []
        # A batch with `--max-jobs` has a dispatcher to itself.
        self._own_dispatchers: dict[Entry, Dispatcher] = {}
        self._partial_name, self._looked_at = b"", 0

    def _link_for(self, farm: Farm, host: str) -> _Link:
        if (key := farm.identity) not in self._links:
            # Two links may lead to one chooser, which must tell their plans apart.
            name = hashlib.sha256(ascii((self._folder.path, key)).encode()).hexdigest()[:16]
            self._links[key] = _Link(farm, self._loop, name, host)
        self._links[key].renew(farm)
        return self._links[key]

    # Entries

    def _note(self, names: list[str]) -> None:
        for name in names:
            if name not in self._entries and os.path.isfile(self._folder.waiting_path(name)):
                self._entries[name] = None
                self._unread.append(name)

    def _read_pipe(self, pipe: int) -> None:
        *names, self._partial_name = (self._partial_name + os.read(pipe, CHUNK)).split(b"\n")
        self._note(list(map(os.fsdecode, names)))

    def _look(self) -> None:
        self._loop.later(_LOOK_SECONDS, self._look)
        with suppress(OSError):
            if (changed_at := os.stat(self._folder.waiting).st_mtime_ns) != self._looked_at:
                self._looked_at = changed_at
                self._note(self._folder.names())
        self._folder.forget_old()
        for link in self._links.values():
            link.seek_a_later_login()
        self._unread += sorted(self._put_off)
        self._put_off.clear()

    def _load(self, name: str) -> None:
        path, text = self._folder.waiting_path(name), b""
        try:
            with open(path, "r+b") as file:
                text = file.read()
                farm, plan, events = read_entry(text)
                if (size := text.rfind(b"\n") + 1) < len(text):
                    file.truncate(size)
            link = self._link_for(farm, plan.spool or "")
        except (Error, FileNotFoundError) as error:
            return self._name_damage(name, text, f"{path} cannot be used: {reason_of(error)}")
        except OSError as error:
            warn(f"cannot read {path} for now: {error.strerror}")
            return self._put_off.add(name)
        entry = Entry(plan, Journal(path, size), self._folder, link.updates, self._gone)
        self._entries[name], dispatcher = entry, link.dispatcher
        if "at_once" in plan.options:
            at_once = most_at_once(plan.options["at_once"])
            dispatcher = self._own_dispatchers[entry] = Dispatcher(link.api, at_once, self._loop)
        entry.start(events, dispatcher)
        if not entry.is_answered:
            self._unanswered.append(entry)

    def _name_damage(self, name: str, text: bytes, why: str) -> None:
        """In the log, and to the entry's own farm or else the configured one."""

        def retire() -> None:
            if name in self._entries:
                self._folder.retire(name)
                del self._entries[name]

        warn(why)
        self._loop.later(_DAMAGE_SECONDS, retire)
        try:
            plan_id = parse_job_id(name.partition(".")[2], "its id")
            try:
                farm = read_farm(text.split(b"\n", 2)[1])
            except (UsageError, IndexError):
                farm = Farm.of(configured_api(None, None, None))
            updates = self._link_for(farm, os.path.basename(self._folder.path)).updates
        except (Error, OSError):
            return retire()
        updates.end({"id": plan_id, "reason": LOST, "message": why[:MAX_TEXT]}, retire)

    def _gone(self, entry: Entry) -> None:
        del self._entries[entry.name]
        if dispatcher := self._own_dispatchers.pop(entry, None):
            dispatcher.close()

    # The loop

    def _turn(self, until: float) -> None:
        stop_at = monotonic() + _LOADING_SECONDS
        while self._unread and monotonic() < stop_at:
            self._load(self._unread.popleft())
        for link in self._links.values():
            link.updates.is_whole = not (self._unread or self._put_off)
            until = min(until, link.dispatcher.keep_up(), link.updates.keep_up())
        for dispatcher in self._own_dispatchers.values():
            until = min(until, dispatcher.keep_up())
        for entry in self._unanswered:
            entry.keep_answering()
        self._unanswered = [entry for entry in self._unanswered if not entry.is_answered]
        self._loop.turn(0 if self._unread else until)

    def serve(self) -> None:
        """Until the spool has been empty for a moment. The caller has its lock."""
        with suppress(FileExistsError):
            os.mkfifo(self._folder.pipe, 0o600)
        pipe = os.open(self._folder.pipe, os.O_RDWR | os.O_NONBLOCK)
        self._loop.watch(pipe, READ, lambda: self._read_pipe(pipe))
        self._look()
        leave_at = monotonic() + _LINGER_SECONDS
        while monotonic() < leave_at:
            had_work = bool(self._entries)
            self._turn(FOREVER if had_work else leave_at)
            owes_primary = any(link.updates.owes_primary for link in self._links.values())
            if had_work or self._entries or self._loop.threads or owes_primary:
                leave_at = monotonic() + _LINGER_SECONDS
        os.close(pipe)
        for link in self._links.values():
            link.dispatcher.close()


def serve(path: str) -> None:
    folder = Folder(path)
    for program in LOGIN, FULL_LOGIN:  # Now, while there are descriptors, and before any upgrade.
        program_text(program)
    gc.set_threshold(20_000)  # The tasks live long, so looking through them frees little.
    if why := outlive_logout([os.getpid()]):
        warn(f"this machine {why}")
    # A submitter that found the lock taken has left its entry for this second look.
    while folder.has_work():
        with open(folder.file("lock"), "ab", buffering=0) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                break
            with suppress(OSError):  # For whoever wants to know which process has it.
                lock.truncate(0)
                lock.write(b"%d\n" % os.getpid())
            Server(folder).serve()
    os._exit(0)
