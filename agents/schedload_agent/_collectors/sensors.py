"""Site sensors: programs that print `key=value` lines."""

from __future__ import annotations

import os
import re
import selectors
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import trio

from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.fields import CLOSURE_FIELDS, Fields, parse_assignment
from schedload_agent._collectors.fault_log import FaultLog
from schedload_agent._collectors.worker_thread import WorkerThread
from schedload_agent._state import HostState, Rank, Source

# The same as the limit on the size of all of a host's fields.
MAX_OUTPUT_BYTES = 64 * 1024
# How long past its time-out we wait for a killed sensor, which may be stuck on a dead mount.
KILL_SECONDS = 1

_FORBIDDEN_FIELDS = CLOSURE_FIELDS | {"hostname", "address", "fake"}
_PRIVATE_VARIABLES = {"SCHEDLOAD_TOKEN", "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"}


@dataclass(frozen=True)
class Sensor:
    name: str
    command: tuple[str, ...]
    interval: float = 60
    timeout: float = 10


def _unquoted(text: str) -> str:
    """Remove quotes, and a comment after quotes or a number. In other values, # is kept."""
    found = re.fullmatch(
        r"""(?:"([^"]*)"|'([^']*)'|([-+.0-9eE]*[0-9]\.?))(?:(?:\s+#|#\s).*)?""", text
    )
    return found[found.lastindex or 0] if found else text


def parse_output(output: bytes) -> tuple[Fields, list[str]]:
    """The fields on the good lines, and what is wrong with each of the others."""
    fields: Fields = {}
    faults = []
    for number, line in enumerate(re.split(r"\r\n?|\n", output.decode("utf-8-sig", "replace")), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            name, equals, text = line.partition("=")
            name, value = parse_assignment(name.strip() + equals + _unquoted(text.strip()))
            if name in _FORBIDDEN_FIELDS:
                raise UsageError(f"a sensor may not set {name}")
            fields[name] = value
        except UsageError as error:
            faults.append(f"line {number} is ignored: {error}")
    return fields, faults


def _read_until(pipe: IO[bytes], deadline: float) -> bytes:
    output = b""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while selector.select(deadline - time.monotonic()):
            if not (chunk := os.read(pipe.fileno(), MAX_OUTPUT_BYTES)):
                return output
            output += chunk
            if len(output) > MAX_OUTPUT_BYTES:
                raise RefusedError(f"it printed more than {MAX_OUTPUT_BYTES} bytes")
    raise TimeoutError


class _Runner:
    """Runs one sensor. Even starting it can hang, so all of `run` belongs in a thread."""

    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._group: int | None = None

    def run(self) -> bytes:
        deadline = time.monotonic() + self._sensor.timeout
        with subprocess.Popen(
            self._sensor.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env={name: os.environ[name] for name in os.environ.keys() - _PRIVATE_VARIABLES},
            start_new_session=True,
        ) as process:
            assert process.stdout
            self._group = process.pid
            try:
                output = _read_until(process.stdout, deadline)
                status = process.wait(deadline - time.monotonic())
            except (TimeoutError, subprocess.TimeoutExpired):
                raise RefusedError(
                    f"it ran past its timeout of {self._sensor.timeout:g} s"
                ) from None
            finally:
                self.kill()
        if status:
            raise RefusedError(f"it ended with status {status}")
        return output

    def kill(self) -> None:
        """End the sensor and whatever it started."""
        group, self._group = self._group, None
        if group:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)


async def report_sensor(sensor: Sensor, state: HostState) -> None:
    """Keep one sensor's fields up to date. They are missing while it fails."""
    source = Source("dynamic", Rank.SENSED, sensor)
    runner, worker, fault_log = _Runner(sensor), WorkerThread(), FaultLog(f"sensor {sensor.name}")
    try:
        while True:
            began = trio.current_time()
            try:
                output = await worker.call(runner.run, sensor.timeout + KILL_SECONDS)
                fields, faults = parse_output(output)
                state.check_room(source, fields)
            except (Error, OSError) as error:
                fields, faults = {}, [str(error)]
                state.publish_fault(source, "sensor_fails", f"sensor {sensor.name} fails: {error}")
            else:
                if faults:
                    # What it printed may be private, so only the log quotes it.
                    text = f"sensor {sensor.name} prints lines that are ignored"
                    state.publish_fault(source, "sensor_lines", text)
                else:
                    state.clear_fault(source)
            fault_log.note("; ".join(faults[:3]))
            state.publish_sensed(source, fields, began)
            await trio.sleep(sensor.interval)
    finally:
        runner.kill()
        state.publish(source, {})
        state.clear_fault(source)
