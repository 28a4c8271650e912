"""What a user has asked for, as values that a spool can store; and the jobs that follow from it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from schedload._jobs.batch.job_file import Line
from schedload._jobs.batch.job_log import MESSAGES
from schedload._jobs.job import Context, Job, command_and_argv, job_request, read_timing
from schedload._model.command_lines import without_env_values
from schedload._model.errors import UsageError
from schedload._model.job_options import OPTIONS, dependencies_of, parse_array
from schedload._model.text import MAX_TEXT

# The options of a line that are not keywords of its request.
_OF_THE_JOB = ("timeout", "grace", "signal", "shell", "name", "after", "after_any")
# Words that mean the same to bash as to execve, of which the first is a path.
_NEEDS_NO_SHELL = re.compile(rb"[\w.+-]*/[\w./+-]*(?: +[\w./+=:,@%-]+)*")


class Plan(NamedTuple):
    id: str
    # By the wall clock.
    submitted: float
    context: Context
    # The request keywords, and the other options. The latter are those of `OPTIONS`.
    request: dict[str, Any]
    options: dict[str, Any]
    # The command of a job or an array; or else a job file's name and lines.
    words: Sequence[str] = ()
    file: str = ""
    file_lines: Sequence[Line] = ()
    # If it is detached: the machine whose spool has it.
    spool: str | None = None

    @property
    def is_batch(self) -> bool:
        return not self.words or "array" in self.options

    @property
    def command(self) -> str:
        """As listings show it."""
        what = command_and_argv(self.words)[0] if self.words else self.file
        return (f"{self.options['name']}: {what}" if "name" in self.options else what)[:MAX_TEXT]

    @property
    def dependencies(self) -> dict[str, bool]:
        return dependencies_of(self.options)

    @property
    def log(self) -> str:
        """Of one that is detached: the file with a job's output, or with a batch's messages."""
        get = self.options.get
        return os.path.join(get("output_dir", ""), MESSAGES) if self.is_batch else get("log", "")

    def lines(self) -> Sequence[Line]:
        if "array" not in self.options:
            return self.file_lines
        command = command_and_argv(self.words)[0]
        return [Line(one, command, one, {}) for one in parse_array(self.options["array"], "array")]

    def shared_request(self) -> dict[str, Any]:
        """What the chooser is told of the plan, and each of its jobs starts from."""
        request = dict(self.request)
        if self.spool:
            request |= {"detach": True, "parent": None, "spool": self.spool}
        if self.is_batch:
            request.pop("max_jobs", None)  # Only the dispatcher knows how many run now.
            request["batch"] = self.id
        return request | ({"job_name": self.options["name"]} if "name" in self.options else {})

    def job(self) -> tuple[Job, dict[str, Any]]:
        """Of a plan that is no batch: its job, and the request for that."""
        get = self.options.get
        job = Job(
            self.id,
            self.command,
            command_and_argv(self.words)[1],
            self.context,
            read_timing(get("timeout"), get("grace"), get("signal")),
            is_detached=bool(self.spool),
            log=get("log"),
            fails_fast=get("fail_fast", False),
            is_logged=bool(self.spool),
            is_awaited=bool(self.spool),
        )
        return job, job_request(self.shared_request(), self.words[0])

    def line_jobs(self) -> Iterator[tuple[Line, Job, dict[str, Any]]]:
        """Of a batch. Raises UsageError, which names the line."""
        lines, shared = self.lines(), self.shared_request()
        shared.pop("job_name", None)
        shared["batch_size"] = len(lines)
        if self.words:
            job, _ = self.job()
            job = job._replace(is_logged=True, is_awaited=False)
            for line in lines:
                own = job._replace(id=f"{self.id}.{line.number}", array_index=line.number)
                yield line, own, job_request(shared, self.words[0])
            return
        for line in lines:
            try:
                yield line, self._line_job(line), job_request(_request(line, shared), self.file)
            except UsageError as error:
                raise UsageError(f"{self.file}, line {line.number}: {error}") from None

    def _line_job(self, line: Line) -> Job:
        get = (self.options | line.options).get
        # The shell gets the file's own bytes, whatever the locale.
        command = line.command.encode(errors="surrogateescape")
        argv, for_bash = argv_and_line(command, os.fsencode(get("shell", "")).split())
        shown = without_env_values(f"{line.name}: {line.command}" if line.name else line.command)
        return Job(
            f"{self.id}.{line.number}",
            shown[:MAX_TEXT],
            argv,
            self.context,
            read_timing(get("timeout"), get("grace"), get("signal")),
            for_bash,
            is_detached=bool(self.spool),
            is_logged=True,
        )


def _request(line: Line, shared: dict[str, Any]) -> dict[str, Any]:
    if line.options.get("gpus") == 0:
        shared = {name: value for name, value in shared.items() if not name.startswith("gpu_")}
    request = shared | {key: value for key, value in line.options.items() if key not in _OF_THE_JOB}
    if "cpus" in line.options:
        request.pop("hold_load", None)
    return request | ({"job_name": line.name} if line.name else {})


def argv_and_line(command: bytes, shell: Sequence[bytes]) -> tuple[list[bytes], bytes]:
    """Those of a `Job`. With no `shell`, the line is for bash."""
    if shell:
        return [*shell, b"-c", command], b""
    return command.split() if _NEEDS_NO_SHELL.fullmatch(command) else [], command


def options_among(values: Mapping[str, Any], shown: Callable[[str], str]) -> dict[str, Any]:
    """Of what a user gave. `shown` writes an option's name for a message."""
    given = {name: values[name] for name in OPTIONS if values.get(name) not in (None, [])}
    options = {name: OPTIONS[name](value, shown(name)) for name, value in given.items()}
    if "retry_on" in options and not options.get("retries"):
        raise UsageError(f"{shown('retry_on')} needs {shown('retries')}, to say how many times")
    return options
