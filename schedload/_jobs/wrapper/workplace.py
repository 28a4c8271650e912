"""Where a job runs: in its submitter's directory, in a copy of that, or beside another job.

The modules for the last two are sent only to a login that needs them.
"""

import marshal
import os
import select
import socket
from contextlib import suppress
from time import monotonic
from typing import Any

from schedload._jobs.wrapper import frames, store
from schedload._jobs.wrapper.context import HostContext, matching

# A shell beside a job has these of its own login.
_OF_THIS_LOGIN = b"DISPLAY XAUTHORITY SSH_*"
# It has this long between TERM and KILL, once the job has ended.
GUEST_GRACE = 2


class Unfit(Exception):
    """The job cannot start on this host. Its arguments are those of the frame that says so."""


def cannot(step: bytes, error: OSError, kind: int = frames.UNFIT) -> Unfit:
    return Unfit(kind, b"cannot %s: %s" % (step, os.fsencode(error.strerror or str(error))))


class Workplace:
    """Call `enter`, and then `begin` and `end`, or else `abandon`. The first two raise Unfit.

    It may change the job's `settings` and `environment`.
    """

    # It can be read once the job that this one is beside has ended.
    companion: "socket.socket | None" = None

    def __init__(
        self, context: HostContext, settings: "dict[str, Any]", environment: "dict[bytes, bytes]"
    ) -> None:
        self._context, self._settings, self._environment = context, settings, environment
        self.directory = context.directory

    def enter(self) -> None:
        try:
            os.chdir(self.directory)
        except OSError as error:
            raise cannot(b"enter " + self.directory, error, frames.NO_DIRECTORY) from None

    def begin(self) -> None:
        pass

    def end(self) -> bytes:
        """Return what its user should be told, if anything."""
        return b""

    def tidy(self) -> None:
        """Once its end has been told, if it has left no daemon."""

    def abandon(self) -> None:
        pass


class _InACopy(Workplace):
    def enter(self) -> None:
        from schedload._jobs.wrapper.copies import JobCopy, NoTree

        settings, self._sync = self._settings, self._context.sync or {}
        try:
            self._copy = copy = JobCopy(self._sync, settings["id"], settings["rank"])
            copy.fill()
            self.directory = os.path.normpath(copy.place(self.directory + b"/"))
            if settings["log"] and copy.has(settings["log"]):
                settings["log"] = copy.place(settings["log"])
                # It starts empty, since a fetch adds it to the submitter's.
                with suppress(FileNotFoundError):
                    os.unlink(settings["log"])
        except NoTree:
            raise Unfit(frames.NO_TREE, b"has lost the copy that it was sent") from None
        except OSError as error:
            raise cannot(b"make the job's copy", error) from None
        self._environment[b"PWD"] = self.directory
        super().enter()

    def begin(self) -> None:
        try:
            self._copy.begin(self._sync["patterns"], self._settings["log"])
        except OSError as error:
            raise cannot(b"make the job's copy", error) from None

    def tidy(self) -> None:
        self._copy.keep_only_results()

    def end(self) -> bytes:
        self._copy.end()
        if self._sync["patterns"] or not self._settings["names_results"]:
            return b""
        count = sum(b"__pycache__/" not in path for path in self._copy.results())
        if not count:
            return b""
        return b"the job wrote %d file%s in its copy. `rschedule fetch %s` works for %d days" % (
            count, b"s" if count > 1 else b"", self._settings["id"], store.KEPT_DAYS,
        )  # fmt: skip

    def abandon(self) -> None:
        if hasattr(self, "_copy"):
            self._copy.discard()


class _BesideAJob(Workplace):
    def enter(self) -> None:
        from schedload._jobs.wrapper.other_runner import join

        settings, environment = self._settings, self._environment
        try:
            self.companion, its = join(settings["beside"])
        except OSError as error:
            raise cannot(b"join " + settings["beside"]["id"].encode(), error) from None
        own = {**matching(environment, _OF_THIS_LOGIN), **self._context.named}
        self.directory = own[b"PWD"] = its["directory"]
        environment.clear()
        environment.update({**its["environment"], **own})
        settings.update(cpus=its["cpus"], daemons=frames.END)
        super().enter()
        self._joined = self.companion

    def end(self) -> bytes:
        self.companion = None
        self._joined.close()
        return b""


class Guests:
    """The shells beside a job. Each closes its socket once its processes have gone."""

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []

    def add(self, guest: socket.socket, surroundings: "dict[str, Any]") -> None:
        for gone in select.select(self._sockets, [], [], 0)[0]:
            self._sockets.remove(gone)
            gone.close()
        self._sockets.append(guest)
        answer = marshal.dumps(surroundings, frames.MARSHAL_VERSION)
        with suppress(OSError):
            guest.sendall(b"%d\n%s" % (len(answer), answer))

    def see_out(self) -> None:
        """This blocks, so that the job's GPUs are not given to another while a shell uses them."""
        for guest in self._sockets:
            with suppress(OSError):
                guest.shutdown(socket.SHUT_WR)
        give_up_at = monotonic() + 2 * GUEST_GRACE
        while self._sockets:
            with self._sockets.pop() as guest:
                select.select([guest], [], [], max(0, give_up_at - monotonic()))


def workplace_for(
    context: HostContext, settings: "dict[str, Any]", environment: "dict[bytes, bytes]"
) -> Workplace:
    kind = _BesideAJob if settings["beside"] else _InACopy if context.sync else Workplace
    return kind(context, settings, environment)
