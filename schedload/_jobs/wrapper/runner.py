"""Runs the jobs of one login, side by side. Unless detached, they end if the submitter goes."""

import os
from time import monotonic

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.frames import CHUNK, take_frame
from schedload._jobs.wrapper.job import Context, Job
from schedload._jobs.wrapper.links import CANCEL_SIGNAL, ENDING_SIGNALS, ReporterLink, Submitter

# Sending ALIVE this often also detects a connection that was dropped without being closed.
_ALIVE_SECONDS = 5
# With this much unsent, no more output is read.
_BACKLOG = 4 * CHUNK
# While a job that began this recently still runs, frames wait for its end to go with them.
_GATHERING_SECONDS = 0.005
# How long an ending is kept for a reporter that is away: of a detached job, and of another.
_DETACHED_PATIENCE, _PATIENCE = 86400, 600


class Runner:
    def __init__(self) -> None:
        self._reporter = ReporterLink()
        self._submitter = Submitter(self._reporter)
        self._shared: dict[int, bytes] = {}
        self._context: Context | None = None
        self._jobs: dict[int, Job] = {}
        self._is_leaving = False
        self._patience = _PATIENCE
        self._alive_at = monotonic() + _ALIVE_SECONDS

    def _take(self, kind: int, body: bytes, number: int) -> None:
        if number == frames.LOGIN:
            self._shared[kind], self._context = body, None
            return
        if kind == frames.ARGUMENTS:
            self._context = self._context or Context(self._shared)
            self._jobs[number] = Job(number, self._context, self._submitter, self._reporter)
        elif kind == frames.LOG:
            self._patience = _DETACHED_PATIENCE
        if number in self._jobs:
            self._jobs[number].take(kind, body)

    def _heed_requests(self) -> None:
        submitter = self._submitter
        for taken in iter(lambda: take_frame(submitter.incoming), None):
            self._take(*taken)
        if CANCEL_SIGNAL in submitter.caught:
            submitter.caught.remove(CANCEL_SIGNAL)
            for job in filter(Job.is_cancelled_by_login, self._jobs.values()):
                # Before its go a job has no name at the reporter, which then waits for our exit.
                self._is_leaving |= not job.has_begun
                job.terminate("cancelled")
        if submitter.is_gone:
            self._is_leaving = True
            for job in self._jobs.values():
                if not job.is_detached or submitter.caught.intersection(ENDING_SIGNALS):
                    job.terminate("stopped")

    def _step_jobs(self) -> float:
        due = self._alive_at
        for number, job in list(self._jobs.items()):
            due = min(due, job.step())
            if job.is_over:
                self._jobs.pop(number).close()
        return due

    def _wait(self, until: float) -> None:
        submitter = self._submitter
        # A shell reports a syntax error before its go, when the submitter has no file for it yet.
        streams = [job.io for job in self._jobs.values() if job.has_begun]
        if monotonic() >= self._alive_at:
            submitter.send(frames.ALIVE)
            self._alive_at = monotonic() + _ALIVE_SECONDS
        gather_until = max([job.began for job in self._jobs.values()] or [0]) + _GATHERING_SECONDS
        is_gathering = monotonic() < gather_until and len(self._jobs) > 1
        if submitter.outgoing and is_gathering:
            until = min(until, gather_until)
        elif submitter.outgoing:
            submitter.write_some()
            until = until if submitter.is_connected else 0
        has_room = len(submitter.outgoing) < _BACKLOG
        ready = submitter.wait(
            [descriptor for io in streams for descriptor in io.outputs if has_room],
            [io.stdin for io in streams if io.unfed]
            + [1] * (bool(submitter.outgoing) and not is_gathering),
            until - monotonic(),
        )
        for io in streams:
            io.transfer(ready)

    def run(self) -> None:
        try:
            while True:
                self._heed_requests()
                due = self._step_jobs()
                if self._is_leaving and not self._jobs:
                    break
                self._wait(due)
        except BaseException:
            for job in self._jobs.values():
                job.kill()
                job.close()
            raise
        self._submitter.flush()
        self._reporter.hand_over(self._patience)


def main() -> None:
    os.closerange(3, 1024)  # What the submitter inherited, a job must not keep open.
    Runner().run()
