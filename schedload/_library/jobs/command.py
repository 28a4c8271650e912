"""A command given to the library in the manner of `subprocess`: its job, streams and result."""

from __future__ import annotations

import io
import locale
import os
import subprocess
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, Any

from schedload._jobs.job import (
    Job,
    command_and_argv,
    current_directory,
    read_timing,
    ssh_command,
)
from schedload._jobs.streams import Streams, reader, writer
from schedload._jobs.sync import context_for
from schedload._jobs.wrapper.frames import CHUNK
from schedload._model.command_lines import program_of_job
from schedload._model.errors import UsageError
from schedload._model.units import brief
from schedload._system.ids import new_id

if TYPE_CHECKING:
    from schedload._client.api import ChooserApi
    from schedload._client.keyword_types import (
        Argv,
        Duration,
        Environment,
        PathOrText,
        Patterns,
        Redirection,
    )
    from schedload._jobs.streams import Sink, Source
    from schedload._model.endings import Ending

    class CompletedJob(subprocess.CompletedProcess[Any]):
        hostname: str
        job_id: str

else:
    CompletedJob = subprocess.CompletedProcess  # Exactly that, as `Hold.run` was released.


def refuse_function(*words: object) -> None:
    if any(callable(word) and not isinstance(word, os.PathLike) for word in words):
        raise UsageError(
            "a job is a program and its arguments, not a Python function;"
            " to run functions on the farm, use Dask with schedload.dask.Cluster"
        )


def _words_of(argv: Any) -> list[str]:
    is_list = isinstance(argv, Iterable) and not isinstance(argv, str | bytes | os.PathLike)
    words = list(argv) if is_list else [argv]
    refuse_function(*words)
    try:
        return [os.fsdecode(word) for word in words]
    except TypeError as error:
        raise UsageError(f"each word of a command must be text or a path: {error}") from None


def patterns_of(given: Any) -> list[str]:
    """One, or several."""
    is_one = isinstance(given, str | bytes | os.PathLike)
    try:
        return [os.fsdecode(one) for one in ([given] if is_one else given or ())]
    except TypeError:
        raise UsageError(f"fetch takes patterns, as text or paths, not {brief(given)}") from None


class Command:
    """Close it. It copies the caller's descriptors, so the caller may close its own at once."""

    def __init__(
        self,
        api: ChooserApi,
        argv: Argv,
        *,
        stdin: Redirection = None,
        input: str | bytes | None = None,
        stdout: Redirection = None,
        stderr: Redirection = None,
        capture_output: bool = False,
        shell: bool = False,
        cwd: PathOrText | None = None,
        env: Environment | None = None,
        env_all: bool | None = None,
        timeout: Duration | None = None,
        grace: Duration | None = None,
        signal: str | None = None,
        check: bool = False,
        text: bool = False,
        encoding: str | None = None,
        errors: str | None = None,
        ssh: PathOrText | None = None,
        sync: bool = False,
        fetch: Patterns | None = None,
    ) -> None:
        if input is not None and stdin is not None:
            raise UsageError("give only one of stdin and input")
        if capture_output:
            if stdout is not None or stderr is not None:
                raise UsageError("capture_output cannot go with stdout or stderr")
            stdout = stderr = subprocess.PIPE
        self.argv, self._check = argv, check
        self.is_text = bool(text or encoding or errors)
        self.encoding, self.errors = encoding or locale.getpreferredencoding(False), errors
        texts = _words_of(argv)
        first = texts[0] if texts else ""
        # What its track record goes by.
        self.program = program_of_job(first) if shell else first
        directory = os.fsdecode(cwd) if cwd else ""
        if not os.path.isabs(directory):
            directory = os.path.join(current_directory(), directory).rstrip("/") or "/"
        settings = {os.fsencode(name): os.fsencode(value) for name, value in (env or {}).items()}
        self.words = ["/bin/sh", "-c", *texts] if shell else texts
        self.job = Job(
            new_id(),
            *command_and_argv(self.words),
            context_for(
                api,
                ssh_command(api, ssh),
                directory,
                env_all=env_all,
                settings=settings,
                sync=sync,
                fetch=patterns_of(fetch),
            ),
            read_timing(timeout, grace, signal),
            has_input=input is not None or stdin != subprocess.DEVNULL,
        )
        self._may_block = False
        self._files: list[io.FileIO] = []
        # By descriptor, the output that goes into the result.
        self._kept: dict[int, bytearray] = {}
        try:
            to_stdout = self._sink(stdout, 1)
            to_stderr = to_stdout if stderr == subprocess.STDOUT else self._sink(stderr, 2)
            source = self._source(stdin, input)
            self.streams = Streams(source, to_stdout, to_stderr, may_block=self._may_block)
        except BaseException:
            self.close()
            raise

    @property
    def file_count(self) -> int:
        return len(self._files)

    def _own(self, stream: int | IO[Any], mode: str) -> io.FileIO:
        descriptor = stream if isinstance(stream, int) else stream.fileno()
        self._files.append(io.FileIO(os.dup(descriptor), mode))
        return self._files[-1]

    def _source(self, stdin: Redirection, data: str | bytes | None) -> Source | None:
        if data is not None:
            stream = io.BytesIO(self.encode(data))
            return lambda: stream.read(CHUNK)
        if stdin in (subprocess.DEVNULL, subprocess.PIPE):
            return None
        return reader(0 if stdin is None else self._own(stdin, "r"))

    def _sink(self, target: Redirection, inherited: int) -> Sink:
        if target == subprocess.PIPE:
            return self._kept.setdefault(inherited, bytearray()).extend
        if target == subprocess.DEVNULL:
            return lambda data: None
        file = inherited if target is None else self._own(target, "w")
        self._may_block |= not os.path.isfile(file if isinstance(file, int) else file.fileno())
        return writer(file)

    def encode(self, data: str | bytes) -> bytes:
        return (
            data.encode(self.encoding, self.errors or "strict") if isinstance(data, str) else data
        )

    def decode(self, data: bytes | bytearray) -> Any:
        if not self.is_text:
            return bytes(data)
        return io.TextIOWrapper(io.BytesIO(data), self.encoding, self.errors).read()

    def result(self, ending: Ending, hostname: str, job_id: str, job: Job) -> CompletedJob:
        """Or raise what `subprocess.run` would, with the same two attributes added."""
        decode = bytes if ending.timed_out else self.decode  # What was cut short may not decode.
        out, err = (decode(self._kept[one]) if one in self._kept else None for one in (1, 2))
        done: Any = CompletedJob(self.argv, ending.returncode, out, err)
        if ending.timed_out:
            done = subprocess.TimeoutExpired(self.argv, job.timing.timeout or 0, out, err)
        elif self._check and ending.returncode:
            done = subprocess.CalledProcessError(ending.returncode, self.argv, out, err)
        done.hostname, done.job_id = hostname, job_id
        if isinstance(done, CompletedJob):
            return done
        raise done

    def close(self) -> None:
        for file in self._files:
            file.close()
