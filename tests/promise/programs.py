"""The installed programs, run in the test's process because there are many calls."""

import io
import logging
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import distribution
from typing import NamedTuple

PROGRAMS = {entry.name: entry for entry in distribution("schedload").entry_points}


class Done(NamedTuple):
    status: int
    stdout: str
    stderr: str


def call(program, *words):
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
    loggers = [logging.getLogger(name) for name in ("schedload", "schedload_agent")]
    levels = [logger.level for logger in loggers]
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            status = PROGRAMS[program].load()([str(word) for word in words])
        except SystemExit as ending:
            status = ending.code
        finally:
            # A daemon sets these as it starts, which would change what other tests capture.
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
    return Done(status, *(stream.buffer.getvalue().decode() for stream in (stdout, stderr)))
