"""Waiting for a process to end."""

from __future__ import annotations

import os
import resource
import sys

import trio

from schedload_agent._collectors.procfs import ProcessKey, ProcessTable

# Only before Linux 5.3, which has pidfds.
POLL_SECONDS = 5


def allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        count = min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))


def _open_pidfd(pid: int) -> int | None:
    if sys.platform != "linux" or not hasattr(os, "pidfd_open"):
        return None
    try:
        return os.pidfd_open(pid)
    except OSError:
        return None


async def wait_for_exit(table: ProcessTable, key: ProcessKey) -> None:
    pidfd = _open_pidfd(key[0])
    try:
        # Check after opening the pidfd, because another process may have reused the PID.
        while (process := table.find(key)) and not process.ended:
            if pidfd is not None:
                return await trio.lowlevel.wait_readable(pidfd)
            await trio.sleep(POLL_SECONDS)
    finally:
        if pidfd is not None:
            os.close(pidfd)
