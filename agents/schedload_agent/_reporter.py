"""Putting the reporter together, and keeping its tasks in step with its settings."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any

import trio

from schedload._model.errors import Error, UsageError
from schedload._model.fields import Fields
from schedload._system import daemon
from schedload._system.tickets import this_machine
from schedload._version import __version__
from schedload._wire import Message
from schedload_agent._collectors.filesystems import report_filesystem
from schedload_agent._collectors.gpu_processes import GpuProcessLister
from schedload_agent._collectors.gpus import Prompt, report_gpus
from schedload_agent._collectors.machine import Machine
from schedload_agent._collectors.sensors import report_sensor
from schedload_agent._memory_guard import MemoryGuard
from schedload_agent._requests import Requests
from schedload_agent._secret import own_secret
from schedload_agent._settings import Settings
from schedload_agent._state import HostState, Rank, Source
from schedload_agent._stored import StoredFields, StoredFile
from schedload_agent._supervisor import Supervisor
from schedload_agent._uplink import Uplink

log = logging.getLogger(__name__)

# A hello without its GPUs would make requests for them look impossible, so it waits this long.
GPU_START_SECONDS = 5

_DEFAULTS = Source("const", Rank.MEASURED, "defaults")
_CONFIGURED = Source("const", Rank.CONFIGURED, "settings")

Task = Callable[[], Awaitable[None]]


class Reporter:
    def __init__(self, settings: Settings, stored_file: StoredFile) -> None:
        self._settings = settings
        self._state = HostState(fake=settings.fake)
        self._stored = StoredFields(stored_file, self._state)
        self._machine = None if settings.fake else Machine(self._state)
        self._supervisor = Supervisor(self._state, stored_file.reporter_id, stored_file.path)
        self._guard = MemoryGuard(self._machine) if self._machine else None
        self._supervisor.guard = self._guard
        self._requests = Requests(self._state, self._stored, self._machine, self._supervisor)
        self._identity: Message = {
            "role": "voucher" if settings.vouch_only else "reporter",
            "secret": own_secret(stored_file.path),
            "id": stored_file.reporter_id,
            "instance": os.urandom(8).hex(),
            "capabilities": ["admin"],
            "software": __version__,
        }
        self._tasks: dict[Hashable, trio.CancelScope] = {}
        self._gpus_known = trio.Event()
        self._measured = trio.Event()
        self._configure(settings)

    async def run(
        self, read_settings: Callable[[], Settings], started: Callable[[], None] | None
    ) -> None:
        """Report until SIGTERM or SIGINT."""
        log.info("slreportd %s is starting as %s", __version__, self._settings.hostname)
        async with trio.open_nursery() as nursery:
            self.start(nursery)
            await daemon.run_until_stopped(partial(self._reload, read_settings, nursery), started)
            nursery.cancel_scope.cancel()

    def start(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._stored.expire_when_due)
        nursery.start_soon(self._start_measuring, nursery)
        self._update_tasks(nursery)

    async def _start_measuring(self, nursery: trio.Nursery) -> None:
        if self._machine and self._guard:
            lister = GpuProcessLister(self._machine.table, self._machine.jobs_of)
            prompt = Prompt()
            self._supervisor.on_gpus_left = prompt.read_again
            nursery.start_soon(report_gpus, partial(self._publish_gpus, lister), prompt)
            await nursery.start(self._supervisor.run)
            await nursery.start(self._machine.run)
            self._supervisor.on_short_job = self._machine.note_short_job
            nursery.start_soon(self._guard.run)
            with trio.move_on_after(GPU_START_SECONDS):
                await self._gpus_known.wait()
        self._measured.set()

    async def _publish_gpus(
        self, lister: GpuProcessLister, const: Fields, dynamic: Fields, rows: list[dict[str, Any]]
    ) -> None:
        if self._machine and const.get("gpu_unified") and self._measured.is_set():
            self._machine.count_as_memory({row["pid"]: row.get("mem", 0) for row in rows})
        # Nothing is awaited after this, so the list and the fields go out in one frame.
        self._state.publish_listings(gpu_processes=await lister.describe(rows))
        self._state.publish(Source("const", Rank.MEASURED, "gpus"), const)
        self._state.publish(Source("dynamic", Rank.MEASURED, "gpus"), dynamic)
        self._gpus_known.set()

    def _configure(self, settings: Settings) -> None:
        self._state.check_room(_CONFIGURED, settings.fields)
        self._settings = settings
        self._state.publish(_CONFIGURED, settings.fields)
        defaults: Fields = {"reservable": 0}
        if self._machine and self._guard:
            self._machine.configure(settings.interval, settings.process_interval)
            self._guard.reserve = settings.memory_reserve
            if (nodename := socket.gethostname()).lower() != settings.hostname.lower():
                defaults["nodename"] = nodename  # A licence server knows the machine by this.
        else:
            defaults |= dict.fromkeys(("cpus", "physical_cpus"), settings.fields.get("cpus", 1))
        self._state.publish(_DEFAULTS, defaults)

    def _reload(self, read_settings: Callable[[], Settings], nursery: trio.Nursery) -> None:
        try:
            settings = read_settings()
            for name in ("hostname", "fake", "vouch_only", "stored_filename"):
                if getattr(settings, name) != getattr(self._settings, name):
                    raise UsageError(f"changing {name} needs a restart")
            self._configure(settings)
        except Error as error:
            log.error("the old configuration stays in force: %s", error)
            return
        self._update_tasks(nursery)
        log.info("the configuration is reloaded")

    def _start_vouching(self, nursery: trio.Nursery) -> None:
        """Only a farm with tokens needs this, and its library takes 8 MB."""
        has_token = any(chooser.token for chooser in self._settings.choosers)
        if has_token and "voucher" not in self._identity and (machine := this_machine()):
            from schedload_agent._voucher import Voucher

            voucher = Voucher(machine, lambda: self._settings.invitation)
            self._identity["voucher"] = voucher.description
            nursery.start_soon(voucher.run)

    def _update_tasks(self, nursery: trio.Nursery) -> None:
        """Start and stop tasks to match the settings. Those that have not changed run on."""
        self._start_vouching(nursery)
        state, settings = self._state, self._settings
        wanted: dict[Hashable, Task] = {}
        state.farm_time.choosers = settings.choosers
        for chooser in settings.choosers:
            uplink = Uplink(chooser, state, self._identity, self._requests.answer)
            wanted[chooser] = partial(self._report_once_measured, uplink)
        for filesystem in settings.filesystems:
            wanted[filesystem] = partial(report_filesystem, filesystem, state)
        for sensor in settings.sensors:
            wanted[sensor] = partial(report_sensor, sensor, state)
        for key in self._tasks.keys() - wanted.keys():
            self._tasks.pop(key).cancel()
        for key in wanted.keys() - self._tasks.keys():
            self._tasks[key] = trio.CancelScope()
            nursery.start_soon(_run_within, self._tasks[key], wanted[key])

    async def _report_once_measured(self, uplink: Uplink) -> None:
        await self._measured.wait()  # Otherwise a busy host would first be reported as idle.
        await uplink.run()


async def _run_within(scope: trio.CancelScope, task: Task) -> None:
    with scope:
        await task()
