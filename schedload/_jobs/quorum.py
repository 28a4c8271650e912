"""`rschedule run --quorum`: replicas on different hosts, until enough of them agree."""

from __future__ import annotations

import hashlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from schedload._client.blocking import block
from schedload._jobs.launch import Launcher, result_of, warn
from schedload._jobs.signals import Forwarding
from schedload._jobs.streams import Streams, reader, writer
from schedload._jobs.wrapper.frames import CHUNK
from schedload._model.endings import TIMED_OUT, Ending
from schedload._model.errors import Error, NoHostError, RefusedError
from schedload._model.text import counted, printable

if TYPE_CHECKING:
    from schedload._jobs.streams import Sink, Source


# A shell's statuses from here up say that a program did not run to its end.
_CANNOT_RUN = 126
# So that a script with no #! line runs.
_THROUGH_SH = ("/bin/sh", "-c", 'exec "$@"', "sh")


class Quorum(NamedTuple):
    # How many replicas must agree.
    size: int
    max_replicas: int
    # Files in the job's output directory. With none, stdout is compared.
    compared: list[str]
    # A command that is given two replicas' directories, and exits 0 if they agree.
    comparer: list[str]


class _SharedInput:
    """Our stdin, kept as it is read, so that a replica that starts late still gets all of it."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._read = reader(0)
        self._lock = threading.Lock()
        self._has_ended = os.isatty(0)

    def from_the_start(self) -> Source:
        offset = 0

        def read() -> bytes | None:
            nonlocal offset
            with self._lock:
                if self._spool.closed:
                    return b""
                self._spool.seek(offset)
                data: bytes | None = self._spool.read(CHUNK)
                if not data and not self._has_ended:
                    data = self._read()
                    self._spool.write(data or b"")
                    self._has_ended = data == b""
            offset += len(data or b"")
            return data

        return read

    def close(self) -> None:
        with self._lock:
            self._spool.close()


def _appender(path: Path) -> Sink:
    def append(data: bytes) -> None:
        with open(path, "ab") as file:
            file.write(data)

    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return append


def _digest(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class _Replica:
    """One host's answer, kept here until it is known to be the right one."""

    def __init__(self, host: str, folder: Path) -> None:
        self.host = host
        self._folder = folder
        self.files = folder / "files"
        self._modes: dict[str, int] = {}
        self.ending: Ending | Error = Error("it has not ended")
        # None, if it has no vote.
        self.answer: Hashable = None

    def streams(self, stdin: Source) -> Streams:
        stdout, stderr = (_appender(self._folder / name) for name in ("stdout", "stderr"))
        return Streams(stdin, stdout, stderr, self._open_file)

    def _open_file(self, name: str, mode: int) -> Sink:
        if os.path.isabs(name) or ".." in name.split("/"):
            raise RefusedError(f"{self.host} sent {name}, which is outside its output directory")
        self._modes[name] = mode & 0o777
        return _appender(self.files / name)

    def ended(self, ending: Ending | Error, compared: list[str] | None) -> None:
        """With None, only its status is compared here."""
        self.ending = ending
        if isinstance(ending, Error):
            warn(ending)
        elif ending.timed_out:
            warn(f"the replica on {self.host} was ended at its time limit")
        elif compared is None:
            self.files.mkdir(exist_ok=True)
            self.answer = (ending.status,)
        else:
            paths = [self.files / name for name in compared] or [self._folder / "stdout"]
            self.answer = (ending.status, *map(_digest, paths))

    def emit(self) -> None:
        for name, mode in self._modes.items():
            target = Path(name)
            target.parent.mkdir(parents=True, exist_ok=True)
            # make would take a half-written file for a finished one.
            draft = target.with_name(f".schedload-{os.urandom(6).hex()}")
            try:
                shutil.copyfile(self.files / name, draft)
                draft.chmod(mode)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
        for name, sink in (("stderr", writer(2)), ("stdout", writer(1))):
            with open(self._folder / name, "rb") as file:
                while data := file.read(CHUNK):
                    sink(data)


class _Vote:
    def __init__(self, launcher: Launcher, quorum: Quorum, folder: Path) -> None:
        self._launcher = launcher
        self._quorum, self._most, self._compared, self._comparer = quorum
        self._folder = folder
        self._id = launcher.job.id
        self.replicas: list[_Replica] = []
        self._agree = cache(self._compare)

    def _compare(self, one: _Replica, other: _Replica) -> bool:
        if one.answer != other.answer or not self._comparer:
            return one.answer == other.answer
        # Its stdout must not mix with the job's.
        argv = [*_THROUGH_SH, *self._comparer, str(one.files), str(other.files)]
        status = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=2, check=False).returncode
        if not 0 <= status < _CANNOT_RUN:
            how = f"signal {-status}" if status < 0 else f"status {status}"
            raise RefusedError(f"--compare-with {self._comparer[0]} ended with {how}")
        return not status

    def _largest_agreement(self) -> list[_Replica]:
        """Each agrees with all the others, since agreeing within a tolerance is not transitive."""
        groups: list[list[_Replica]] = []
        for replica in self.replicas:
            if replica.answer is None:
                continue
            for group in list(groups):
                agreeing = [one for one in group if self._agree(one, replica)]
                if agreeing == group:
                    group.append(replica)
                elif agreeing and [*agreeing, replica] not in groups:
                    groups.append([*agreeing, replica])
            if not any(replica in group for group in groups):
                groups.append([replica])
        return max(groups, key=len, default=[])

    def _add_replicas(self, count: int, stdin: _SharedInput) -> int | None:
        """Run them to their end. Returns the signal, if the user stopped them."""
        used = [replica.host for replica in self.replicas]
        if used:  # A tie-breaker is a job of its own, which a cancel of the first reaches too.
            self._launcher.job.id = f"{self._id}.{len(used) + 1}"
        batch = self._id if used else None
        with block(self._launcher.ready(count=count, avoid=used, batch=batch)) as copies:
            added = [
                _Replica(process.host, self._folder / process.host) for process in copies.processes
            ]
            streams = [replica.streams(stdin.from_the_start()) for replica in added]
            with Forwarding(copies.signal) as signals:
                copies.go()
                endings = copies.relay(streams)
        if copies.was_cancelled:
            warn(f"job {self._id} was cancelled")
            return signal.SIGTERM
        if not signals.ended_by:
            for replica, ending in zip(added, endings, strict=True):
                replica.ended(ending, None if self._comparer else self._compared)
            self.replicas += added
        return signals.ended_by

    def _without_a_vote(self) -> list[_Replica]:
        return [replica for replica in self.replicas if replica.answer is None]

    def decide(self, stdin: _SharedInput) -> int:
        stopped_by = self._add_replicas(self._quorum, stdin)
        while not stopped_by:
            agreeing = self._largest_agreement()
            if len(agreeing) >= self._quorum:
                return self._accept(agreeing)
            endings = [replica.ending for replica in self.replicas]
            if sum(isinstance(end, Ending) and end.timed_out for end in endings) >= self._quorum:
                return TIMED_OUT
            hosts = ", ".join(replica.host for replica in self.replicas)
            failure = f"no {self._quorum} of the replicas on {hosts} agree"
            if len(agreeing) + self._most - len(self.replicas) < self._quorum:
                raise RefusedError(f"{failure}, and the limit is {counted(self._most, 'replica')}")
            try:
                stopped_by = self._add_replicas(1, stdin)
            except NoHostError as error:
                raise RefusedError(
                    f"{failure}, and there is no host of their platform for a tie-breaker"
                    f" ({error.args[0]})"
                ) from None
        return 128 + stopped_by

    def _accept(self, agreeing: list[_Replica]) -> int:
        winner = agreeing[0]
        assert isinstance(winner.ending, Ending)
        for name in self._compared:
            if not winner.ending.status and not (winner.files / name).is_file():
                raise RefusedError(f"the job did not write $SCHEDLOAD_OUTPUT_DIR/{printable(name)}")
        for replica in self.replicas:
            if replica in agreeing:
                self._launcher.results.append(result_of(replica.host, replica.ending))
            elif replica.answer is not None:
                self._launcher.results.append({"host": replica.host, "outcome": "wrong"})
                others = ", ".join(one.host for one in agreeing)
                warn(f"{replica.host} gave a different answer from {others}, and is marked")
        winner.emit()
        return winner.ending.status

    def report(self) -> None:
        self._launcher.results += [
            result_of(replica.host, replica.ending) for replica in self._without_a_vote()
        ]
        block(self._launcher.report(replicas=True))


def replica_request(request: dict[str, Any]) -> dict[str, Any]:
    """Replicas go on different hosts of one platform."""
    return {"group": "quorum-" + request["job"]} | request | {"distinct": True}


def run_quorum(launcher: Launcher, quorum: Quorum) -> int:
    """Return the exit status. `launcher` needs a `replica_request` and `job.has_output_dir`."""
    stdin = _SharedInput(tempfile.TemporaryFile())  # noqa: SIM115
    folder = Path(tempfile.mkdtemp(prefix="schedload-quorum-"))
    vote = _Vote(launcher, quorum, folder)
    is_kept = False
    try:
        return vote.decide(stdin)
    except BrokenPipeError:
        raise
    except (Error, OSError) as error:
        is_kept = bool(vote.replicas)
        if is_kept:
            raise RefusedError(f"{error}; each replica's output is kept in {folder}") from None
        raise
    finally:
        if not is_kept:
            shutil.rmtree(folder, ignore_errors=True)
        stdin.close()
        vote.report()
