"""`Hold.run`."""

from __future__ import annotations

import io
import locale
import os
import subprocess
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any

from schedload._jobs.copies import Copies
from schedload._jobs.environment import passed_variables
from schedload._jobs.job import Context, Job, current_directory, ssh_command
from schedload._jobs.streams import Streams, reader, writer
from schedload._jobs.wrapper.frames import CHUNK
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.units import parse_count, parse_duration

if TYPE_CHECKING:
    from schedload._client.api import ChooserApi
    from schedload._client.keyword_types import Environment, PathOrText, Redirection
    from schedload._client.owned_hold import OwnedHold
    from schedload._jobs.streams import Sink, Source


def _rank_to_run_in(api: ChooserApi, hold: OwnedHold, rank: int | None) -> int:
    if hold.is_released or api.is_lost(hold):
        raise RefusedError(f"the hold {hold.key} has ended; take another")
    ranks: Sequence[int] = range(len(hold.slots))
    if rank is not None:
        ranks = [parse_count(rank, "rank", maximum=ranks[-1])]
    for one in ranks:
        if not hold.slots[one].get("fake"):
            return one
    names = ", ".join(hold.hostnames[one] for one in ranks)
    raise RefusedError(f"nothing can run on a fake host ({names}); hold a real one too")


def _descriptor(stream: int | IO[Any]) -> int:
    return stream if isinstance(stream, int) else stream.fileno()


def _source(stdin: Redirection, data: bytes | None) -> Source | None:
    if data is not None:
        stream = io.BytesIO(data)
        return lambda: stream.read(CHUNK)
    if stdin in (subprocess.DEVNULL, subprocess.PIPE):
        return None
    return reader(0 if stdin is None else _descriptor(stdin))


def _sink(target: Redirection, inherited: int, captured: bytearray) -> Sink:
    if target == subprocess.PIPE:
        return captured.extend
    if target == subprocess.DEVNULL:
        return lambda data: None
    return writer(inherited if target is None else _descriptor(target))


def run_on_hold(
    api: ChooserApi,
    hold: OwnedHold,
    argv: PathOrText | Sequence[PathOrText],
    *,
    stdin: Redirection = None,
    input: str | bytes | None = None,
    stdout: Redirection = None,
    stderr: Redirection = None,
    capture_output: bool = False,
    shell: bool = False,
    cwd: PathOrText | None = None,
    env: Environment | None = None,
    timeout: float | str | None = None,
    check: bool = False,
    text: bool = False,
    encoding: str | None = None,
    errors: str | None = None,
    rank: int | None = None,
    ssh: PathOrText | None = None,
) -> subprocess.CompletedProcess[Any]:
    if input is not None and stdin is not None:
        raise UsageError("give only one of stdin and input")
    if capture_output:
        if stdout is not None or stderr is not None:
            raise UsageError("capture_output cannot go with stdout or stderr")
        stdout = stderr = subprocess.PIPE
    is_text = bool(text or encoding or errors)
    encoding = encoding or locale.getpreferredencoding(False)
    if isinstance(input, str):
        input = input.encode(encoding, errors or "strict")
    words = [argv] if isinstance(argv, str | bytes | os.PathLike) else argv
    directory = os.fsdecode(cwd) if cwd else ""
    if not os.path.isabs(directory):
        directory = os.path.join(current_directory(), directory).rstrip("/") or "/"
    variables = passed_variables(api.config.get("env", ()))
    variables |= {os.fsdecode(name): os.fsdecode(value) for name, value in (env or {}).items()}
    job = Job(
        ["/bin/sh", "-c"] * shell + [os.fsdecode(word) for word in words],
        Context(ssh_command(api, ssh), variables, directory),
        timeout=None if timeout is None else parse_duration(timeout, "timeout"),
    )
    output, complaints = bytearray(), bytearray()
    to_stdout = _sink(stdout, 1, output)
    to_stderr = to_stdout if stderr == subprocess.STDOUT else _sink(stderr, 2, complaints)
    streams = Streams(_source(stdin, input), to_stdout, to_stderr)
    rank = _rank_to_run_in(api, hold, rank)
    with Copies(api, job, hold, rank=rank) as copies:
        for problem in (copies.prepare() or copies.confirm()).values():
            if problem.is_hosts_fault:
                api.start_failed(hold, rank)
            raise problem
        copies.go()
        (ending,) = copies.relay([streams])
    if isinstance(ending, Error):
        raise ending

    def captured(target: Redirection, data: bytearray) -> Any:
        if target != subprocess.PIPE:
            return None
        if ending.timed_out or not is_text:  # Output that was cut short may not decode.
            return bytes(data)
        return io.TextIOWrapper(io.BytesIO(data), encoding, errors).read()

    outputs = captured(stdout, output), captured(stderr, complaints)
    if ending.timed_out:
        raise subprocess.TimeoutExpired(argv, job.timeout or 0, *outputs)
    done = subprocess.CompletedProcess(argv, ending.returncode, *outputs)
    if check:
        done.check_returncode()
    return done
