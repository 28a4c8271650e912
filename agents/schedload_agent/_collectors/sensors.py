"""Site sensors: programs that print `key=value` lines."""

from __future__ import annotations

import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import trio

from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.fields import CLOSURE_FIELDS, LABEL_FIELDS, Fields, parse_assignment
from schedload._model.text import some_of
from schedload._model.units import amount_in, as_number
from schedload_agent._collectors.fault_log import FaultLog
from schedload_agent._collectors.worker_thread import WorkerThread
from schedload_agent._state import HostState, Rank, Source

# The same as the limit on the size of all of a host's fields.
MAX_OUTPUT_BYTES = 64 * 1024
# How long past its time-out we wait for a killed sensor, which may be stuck on a dead mount.
KILL_SECONDS = 1

_FORBIDDEN_FIELDS = CLOSURE_FIELDS | {"hostname", "address", "fake"}
_PRIVATE_VARIABLES = {"SCHEDLOAD_TOKEN", "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"}
# These were probably meant as numbers: `41,5`, `1,024`, `1 024`, `1,8T`, `5m`, `41.5°C`.
_DOUBTFUL = re.compile(
    r"[-+]?(?:[0-9]{1,3}(?:[,'\s][0-9]{3})+(?:[.,][0-9]+)?|[0-9.]+,[0-9]+)"
    r"\s?(?:%|°?[A-Za-z]{0,3})"
    r"|[-+]?[0-9]+(?:\.[0-9]+)?\s?(?:°[CF]?|[CWV]|[kMG]?Hz|[mu]?s|m|min|h|rpm|RPM)"
)


@dataclass(frozen=True)
class Sensor:
    name: str
    command: tuple[str, ...]
    interval: float = 60
    timeout: float = 10


def _bare(text: str) -> tuple[str, bool]:
    """Remove quotes, and a comment after quotes or a number. Also say whether it was quoted."""
    if found := re.fullmatch(r"""(["'])((?:(?!\1).)*)\1(?:(?:\s+#|#\s).*)?""", text):
        return found[2], True
    head = re.split(r"\s#|#\s", text, maxsplit=1)[0].rstrip()
    is_number = as_number(head) != head or _DOUBTFUL.fullmatch(head)
    return head if is_number else text, False


def _lines(output: bytes) -> Iterator[tuple[int, str, str, bool]]:
    """Of each line: its number, its `name=`, its value, and whether that may be a measurement."""
    for number, line in enumerate(re.split(r"\r\n?|\n", output.decode("utf-8-sig", "replace")), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            name, equals, text = map(str.strip, line.partition("="))
            text, is_quoted = _bare(text)
            yield number, name + equals, text, not (is_quoted or name in LABEL_FIELDS)


def parse_output(output: bytes) -> tuple[Fields, list[str]]:
    """The fields on the good lines, and what is wrong with each of the others."""
    fields: Fields = {}
    faults = []
    for number, start, text, is_measured in _lines(output):
        # `2B` is more often a rack than a size. As text it can still be compared with a number.
        amount = amount_in(text) if is_measured and not re.fullmatch("[1-9][0-9]*B", text) else None
        try:
            name, value = parse_assignment(f"{start}{text if amount is None else amount}")
            if name in _FORBIDDEN_FIELDS:
                raise UsageError(f"a sensor may not set {name}")
            fields[name] = value
        except UsageError as error:
            faults.append(f"line {number} is ignored: {error}")
    return fields, faults


def find_doubts(output: bytes) -> list[str]:
    """The fields whose values look like numbers, but stay text."""
    return [
        start.removesuffix("=")
        for _, start, text, is_measured in _lines(output)
        if is_measured and _DOUBTFUL.fullmatch(text)
    ]


def _problems(output: bytes, fields: Fields, faults: list[str]) -> Iterator[str]:
    """For `status`. What a sensor printed may be private, so only the log quotes it."""
    if faults:
        yield "prints lines that are ignored"
    if names := [name for name in find_doubts(output) if name in fields]:
        yield (
            f"gives {some_of(names, 3)} as text, since a number with a comma, a space or that unit"
            " is ambiguous; print a plain number such as 1024.5, or put the text in quotes"
        )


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
                if text := ", and ".join(_problems(output, fields, faults)):
                    state.publish_fault(source, "sensor_lines", f"sensor {sensor.name} {text}")
                    faults = faults or [text]
                else:
                    state.clear_fault(source)
            fault_log.note("; ".join(faults[:3]))
            state.publish_sensed(source, fields, began)
            await trio.sleep(sensor.interval)
    finally:
        runner.kill()
        state.publish(source, {})
        state.clear_fault(source)
