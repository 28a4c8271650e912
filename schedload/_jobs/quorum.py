"""`rschedule run --quorum`: replicas on different hosts, until enough of them agree."""

from __future__ import annotations

import hashlib
import os
import shutil
import signal
import stat
import subprocess
import tempfile
from collections.abc import Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._jobs.attempt import Attempt
from schedload._jobs.dispatch import Dispatcher
from schedload._jobs.job import Job, warn
from schedload._jobs.shared_input import SharedInput
from schedload._jobs.single import Show, Single
from schedload._jobs.streams import Streams, writer
from schedload._jobs.wrapper.frames import CHUNK
from schedload._model.endings import CANCELLED, MEMORY, TIMED_OUT, Ending
from schedload._model.errors import Error, NoHostError, RefusedError
from schedload._model.text import counted, printable

if TYPE_CHECKING:
    from schedload._jobs.streams import Sink, Source
    from schedload._model.messages import JobResult

# A shell's statuses from here up say that a program did not run to its end.
_CANNOT_RUN = 126
_NAMED = 10
# So that a script with no #! line runs.
_THROUGH_SH = ("/bin/sh", "-c", 'exec "$@"', "sh")


class Quorum(NamedTuple):
    # How many replicas must agree.
    size: int
    max_replicas: int
    # Files in the job's output directory. With none, stdout and all of them are compared.
    compared: list[str]
    # A command that is given two replicas' directories, and exits 0 if they agree.
    comparer: list[str]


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

    def __init__(self, host: str, folder: Path, stdin: Source) -> None:
        self.host, self._folder, self.files = host, folder, folder / "files"
        # By the name of each entry of its output directory. 0 is one that could not be sent.
        self.modes: dict[str, int] = {}
        self.ending: Ending | None = None
        # None, if it has no vote.
        self.answer: Hashable = None
        stdout, stderr = (_appender(folder / name) for name in ("stdout", "stderr"))
        self.files.mkdir(exist_ok=True)
        self.streams = Streams(stdin, stdout, stderr, open_file=self._open_file)

    def _open_file(self, name: str, mode: int) -> Sink:
        if os.path.isabs(name) or ".." in name.split("/"):
            raise RefusedError(f"{self.host} sent {name}, which is outside its output directory")
        self.modes[name] = mode
        if stat.S_ISDIR(mode):
            (self.files / name).mkdir(parents=True, exist_ok=True)
        return _appender(self.files / name) if stat.S_ISREG(mode) else len

    def content(self, name: str) -> Hashable:
        return stat.S_IFMT(self.modes.get(name, 0)), _digest(self.files / name)

    def ended(self, ending: Ending | Exception | None, quorum: Quorum) -> None:
        if not isinstance(ending, Ending):
            return warn(ending)
        self.ending = ending
        if ending.timed_out:
            warn(f"the replica on {self.host} was ended at its time limit")
        elif ending.was_stopped:
            warn(f"the replica on {self.host} was interrupted")
        elif ending.reason == MEMORY:
            warn(f"the replica on {self.host} was ended for its memory")
        elif quorum.comparer:
            self.answer = (ending.status,)
        elif quorum.compared:
            self.answer = (ending.status, *map(self.content, quorum.compared))
        else:
            # The files of a replica that failed are not delivered.
            files = ((name, self.content(name)) for name in self.modes if not ending.status)
            self.answer = ending.status, _digest(self._folder / "stdout"), frozenset(files)

    def deliver(self, name: str) -> None:
        target, mode = Path(name), self.modes[name]
        (target if stat.S_ISDIR(mode) else target.parent).mkdir(parents=True, exist_ok=True)
        if stat.S_ISREG(mode):
            # make would take a half-written file for a finished one.
            draft = target.with_name(f".schedload-{os.urandom(6).hex()}")
            try:
                shutil.copyfile(self.files / name, draft)
                draft.chmod(mode & 0o777)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

    def print_output(self) -> None:
        for name, sink in (("stderr", writer(2)), ("stdout", writer(1))):
            with open(self._folder / name, "rb") as file:
                while data := file.read(CHUNK):
                    sink(data)


class _Replicas(Single):
    """The first replicas, which are one job, or one that is added later."""

    def __init__(self, vote: _Vote, job: Job, request: dict[str, Any]) -> None:
        super().__init__(vote.dispatcher, job, request, vote.show)
        self._vote = vote
        self.replicas: list[_Replica] = []

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        folder, stdin = self._vote.folder, self._vote.stdin
        hosts = (copy.host for copy in attempt.copies)
        self.replicas = [_Replica(host, folder / host, stdin.from_the_start()) for host in hosts]
        return [replica.streams for replica in self.replicas]

    def reported(self, results: list[JobResult]) -> list[JobResult]:
        """Reporting a failure unpins the group's platform, which a later replica needs."""
        if not (self.replicas or self._vote.replicas):
            return results
        self._vote.results |= {result["host"]: result for result in results}
        return []


class _Vote:
    def __init__(
        self, dispatcher: Dispatcher, job: Job, request: dict[str, Any], quorum: Quorum, show: Show
    ) -> None:
        self.dispatcher, self._job, self._request, self.show = dispatcher, job, request, show
        self._quorum, self._is_decided = quorum, False
        self.stdin = SharedInput()
        self.folder = Path(tempfile.mkdtemp(prefix="schedload-quorum-"))
        # Whether the folder has something that was not delivered.
        self.is_kept = False
        self.replicas: list[_Replica] = []
        # By host, for the track records.
        self.results: dict[str, JobResult] = {}
        self._agree = cache(self._compare)

    def _compare(self, one: _Replica, other: _Replica) -> bool:
        if one.answer != other.answer or not self._quorum.comparer:
            return one.answer == other.answer
        # Its stdout must not mix with the job's.
        argv = [*_THROUGH_SH, *self._quorum.comparer, str(one.files), str(other.files)]
        status = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=2, check=False).returncode
        if not 0 <= status < _CANNOT_RUN:
            how = f"signal {-status}" if status < 0 else f"status {status}"
            raise RefusedError(f"--compare-with {self._quorum.comparer[0]} ended with {how}")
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

    def _add_replicas(self, count: int) -> int | None:
        """Run them to their end. Returns the signal, if the user stopped them."""
        job, request = self._job, self._request | {"count": count}
        if self.replicas:  # A tie-breaker is a job of its own, which a cancel of the first reaches.
            used = {*self.results, *(replica.host for replica in self.replicas)}
            request |= {"avoid": list(used), "batch": job.id}
            job = job._replace(id=f"{job.id}.{len(self.replicas) + 1}")
        task = _Replicas(self, job, request)
        task.run()
        for error in filter(None, (replica.streams.error for replica in task.replicas)):
            raise error
        assert task.last
        endings = [copy.ending or copy.problem for copy in task.last.copies]
        if any(isinstance(one, Ending) and one.reason == CANCELLED for one in endings):
            warn(f"job {self._job.id} was cancelled")
            return signal.SIGTERM
        if not task.ended_by:
            for replica, ending in zip(task.replicas, endings, strict=True):
                replica.ended(ending, self._quorum)
            self.replicas += task.replicas
        return task.ended_by

    def decide(self) -> int:
        stopped_by = self._add_replicas(self._quorum.size)
        while not stopped_by:
            agreeing = self._largest_agreement()
            if len(agreeing) >= self._quorum.size:
                return self._accept(agreeing)
            endings = [replica.ending for replica in self.replicas]
            if sum(one.timed_out for one in endings if one) >= self._quorum.size:
                return TIMED_OUT
            hosts = ", ".join(replica.host for replica in self.replicas)
            failure = f"no {self._quorum.size} of the replicas on {hosts} agree"
            if len(agreeing) + self._quorum.max_replicas - len(self.replicas) < self._quorum.size:
                raise RefusedError(
                    f"{failure}, and the limit is {counted(self._quorum.max_replicas, 'replica')}"
                )
            try:
                stopped_by = self._add_replicas(1)
            except NoHostError as error:
                raise RefusedError(
                    f"{failure}, and there is no host of their platform for a tie-breaker"
                    f" ({error.args[0]})"
                ) from None
        return 128 + stopped_by

    def _accept(self, agreeing: list[_Replica]) -> int:
        winner = agreeing[0]
        assert winner.ending
        for name in self._quorum.compared:
            if not winner.ending.status and not (winner.files / name).is_file():
                raise RefusedError(f"the job did not write $SCHEDLOAD_OUTPUT_DIR/{printable(name)}")
        for replica in self.replicas:
            if replica.answer is not None and replica not in agreeing:
                self.results[replica.host] = {"host": replica.host, "outcome": "wrong"}
                others = ", ".join(one.host for one in agreeing)
                warn(f"{replica.host} gave a different answer from {others}, and is marked")
        self._is_decided = True
        self._deliver(agreeing, has_failed=bool(winner.ending.status))
        winner.print_output()
        return winner.ending.status

    def _deliver(self, agreeing: list[_Replica], *, has_failed: bool) -> None:
        """A file is delivered only if it has been compared. A comparer is given them all."""
        winner, held_back = agreeing[0], []
        for name in sorted({name for replica in agreeing for name in replica.modes}):
            if winner.modes.get(name) == 0:
                warn(f"{printable(name)} is not a readable file or directory, and is not delivered")
            elif has_failed or name not in winner.modes:
                held_back.append(name)
            elif self._quorum.comparer or len({replica.content(name) for replica in agreeing}) == 1:
                winner.deliver(name)
            else:
                held_back.append(name)
        if held_back:
            self.is_kept = True
            why = "the job failed" if has_failed else "the replicas' copies differ"
            names = printable(", ".join(held_back[:_NAMED]))
            names += f" and {len(held_back) - _NAMED} more" if len(held_back) > _NAMED else ""
            warn(f"not delivered, since {why}: {names}; each replica's are kept in {self.folder}")

    def report(self, api: ChooserApi) -> None:
        """Of a vote that was not decided, no answer counts for or against its host."""
        voters = {replica.host for replica in self.replicas if replica.answer is not None}
        results = [
            result
            for host, result in self.results.items()
            if self._is_decided or host not in voters
        ]
        try:
            if results:
                job = self._request["job"]
                block(api.ask("job_results", job=job, results=results, replicas=True))
        except Error as error:
            warn(f"the job's outcome is not on record: {error}")


def run_quorum(
    api: ChooserApi,
    dispatcher: Dispatcher,
    job: Job,
    request: dict[str, Any],
    quorum: Quorum,
    show: Show,
) -> int:
    """Return the exit status. Replicas go on different hosts of one platform."""
    request = {"group": "quorum-" + request["job"]} | request | {"distinct": True}
    vote = _Vote(dispatcher, job._replace(has_output_dir=True), request, quorum, show)
    try:
        return vote.decide()
    except BrokenPipeError:
        raise
    except (Error, OSError) as error:
        vote.is_kept = bool(vote.replicas)
        if vote.is_kept:
            raise RefusedError(f"{error}; each replica's output is kept in {vote.folder}") from None
        raise
    finally:
        if not vote.is_kept:
            shutil.rmtree(vote.folder, ignore_errors=True)
        vote.stdin.close()
        vote.report(api)
