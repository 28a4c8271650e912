"""Making a farm, adding hosts to it and upgrading it, which are all the same steps."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial

from packaging.version import Version

from schedload._jobs.connection import READY_SECONDS
from schedload._jobs.wrapper.setup_host import any_record, free_port, remove, write_files
from schedload._jobs.wrapper.setup_releases import choose_python
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.text import some_of
from schedload._setup.over_ssh import bundle, this_side
from schedload._setup.over_ssh.client_file import own_certificate
from schedload._setup.over_ssh.farm import (
    WEB_PORT,
    Farm,
    found_farm,
    has_credentials,
    local_record,
    this_machine,
)
from schedload._setup.over_ssh.hosts import Host, Hosts, name_taken
from schedload._setup.over_ssh.installing import Installer
from schedload._setup.over_ssh.record import Record, read_record, with_aliases_of
from schedload._setup.over_ssh.starting import Starter
from schedload._system.ssh.options import real_address
from schedload._system.ssh.own_farm import RECORD_NAME, record_path
from schedload._system.threads import in_thread
from schedload._version import __version__
from schedload._web.settings import check_extra


class _SetUp:
    def __init__(self, hosts: Hosts, flags: argparse.Namespace) -> None:
        self._hosts, self._flags = hosts, flags
        self._named = [hosts[one] for one in flags.hosts]
        self._chosen = hosts[flags.chooser] if flags.chooser else None
        self._installer = Installer()
        # The farm as it was, if there was one.
        self._old: Record | None = None
        self._releases: dict[Host, Future[str]] = {}
        # It has None if no chooser could be started.
        self._farm: Future[Farm | None] = Future()
        self._starters: dict[Host, Starter] = {}
        self._newcomers: set[Host] = set()
        self._done: list[Host] = []
        # Why a host could not be a new farm's chooser.
        self._unfit: dict[Host, Error] = {}

    def _record_of_a_host(self) -> Record | None:
        """Of this machine, if it has a host's home; or of one that is named."""
        if data := any_record(RECORD_NAME):
            record = read_record(data, f"this home's {RECORD_NAME}")
            for name, member in record["hosts"].items():  # The aliases are another machine's.
                member["ssh"] = member["address"] or name
            return record
        asked = [self._chosen] if self._chosen else self._named
        next(self._hosts.answering(asked), None)
        for host in self._hosts.answering(asked, with_late=False):
            with suppress(RefusedError):  # Its own thread names the failure.
                if data := host.call(any_record, RECORD_NAME):
                    return host.record or read_record(data, f"{host.destination}'s {RECORD_NAME}")
        return None

    def _named_as(self, name: str) -> Host | None:
        return next((one for one in self._named if one.has_answered and one.name == name), None)

    def _find_farm(self) -> Host | None:
        """The chooser's machine, if there is a farm already."""
        if not (known := local_record() or self._record_of_a_host()):
            if self._named and own_certificate(this_machine()):
                raise RefusedError(
                    f"{this_side.admin_path()} is of a farm of yours; name one of its hosts too, or"
                    " remove that file to make a new farm"
                )
            return None
        name = known["chooser"]
        if name not in known["hosts"]:
            raise RefusedError(
                "your farm was removed only in part; finish that with `slsetup ssh --remove`, or"
                f" remove {record_path()}"
            )
        chooser = self._chosen or self._named_as(name) or self._hosts[known["hosts"][name]["ssh"]]
        try:
            chooser = self._hosts.original(chooser)
        except Error as error:
            raise RefusedError(f"{chooser.destination}, which has the chooser: {error}") from None
        if chooser.name != name:
            raise UsageError(
                f"your farm's chooser is on {name}; to move it, first run `slsetup ssh --remove`"
            )
        if not chooser.record and has_credentials(chooser):
            chooser.record = known
        if not chooser.record and not (self._chosen or chooser in self._named):
            raise RefusedError(
                f"{name} no longer has your farm's chooser; make a new one with --chooser"
                f" {chooser.destination}, or clear the other hosts with `slsetup ssh --remove`"
            )
        self._old = old = with_aliases_of(known, chooser.record or known)
        if Version(old["software"]) > Version(__version__):
            raise UsageError(f"your farm has release {old['software']}; upgrade this machine first")
        if chooser.record and self._flags.port not in (None, old["port"]):
            raise UsageError(f"your farm has port {old['port']}; to change that, remove it first")
        if old["web_port"]:
            check_extra()
        return chooser

    def _outdated(self, chooser: Host) -> list[Host]:
        """The farm's other hosts that need this run. With none named, that is all of them."""
        assert self._old
        release = self._installer.bundle.release if self._named and chooser.record else ""
        members = (one for name, one in self._old["hosts"].items() if name != chooser.name)
        return [self._hosts[one["ssh"]] for one in members if one["release"] != release]

    def _install(self, host: Host) -> str:
        """Nothing, for a second name of a machine."""
        if (first := self._hosts.original(host)) is not host:
            host.say(f"it is the same machine as {first.destination}")
            return ""
        if host.record and host.record["chooser"] != (self._old and self._old["chooser"]):
            raise RefusedError(
                f"it is in your farm whose chooser is on {host.record['chooser']}; first run"
                f" `slsetup ssh --remove {host.destination}`"
            )
        member = self._old["hosts"].get(host.name) if self._old else None
        if member and member["release"] and not host.record and member["ssh"] != host.destination:
            raise name_taken(host, member["ssh"])
        python = host.call(choose_python, bundle.ABI)
        if not host.record:
            self._newcomers.add(host)
        return self._installer.install(host, python)

    def _fit(self) -> Iterator[Host]:
        for host in self._hosts.answering([self._chosen] if self._chosen else self._named):
            with suppress(Error):  # Its own thread names the failure.
                if (first := self._hosts.original(host)) not in self._unfit:
                    yield first

    def _start_chooser(self, host: Host, cleanups: ExitStack) -> Farm:
        ssh, flags, record = self._hosts.ssh, self._flags, host.record
        if not record:
            record = found_farm(host, real_address(ssh, host.destination)[0], flags.port)
            record["hosts"] = self._old["hosts"] if self._old else {}
        if flags.web and not record["web_port"]:
            record["web_port"] = host.call(free_port, WEB_PORT, [record["port"]])
        farm = cleanups.enter_context(closing(Farm(host, record)))
        self._starters[host] = Starter(farm, self._installer, host, self._releases[host].result())
        # To name the chooser's machine alone is only to find the farm.
        reports = self._named_as(host.name) and (self._chosen or not host.record)
        self._starters[host].start(ssh, reports=bool(reports))
        record["software"] = __version__
        return farm

    def _start_farm(self, chooser: Host | None, cleanups: ExitStack) -> Farm | None:
        """A new farm's chooser goes to the first host on which it works."""
        for host in [chooser] if chooser else self._fit():
            try:
                if not self._releases[host].exception():
                    return self._start_chooser(host, cleanups)
            except Error as error:
                self._unfit[host] = error
                if not chooser:
                    self._starters.pop(host, None)
                    write_files({record_path(): None})
        return None

    def _bring_in(self, host: Host) -> None:
        try:
            release, farm = self._releases[host].result(), self._farm.result()
            if host in self._unfit:
                raise self._unfit[host]
            if farm and release:
                if host is not farm.chooser:
                    self._starters[host] = Starter(farm, self._installer, host, release)
                    self._starters[host].start(self._hosts.ssh, reports=True)
                self._starters[host].finish()
                self._done.append(host)
        finally:
            # `--remove` will not know of a host that never got into the record.
            if host in self._newcomers and not (
                host in self._starters and self._starters[host].member
            ):
                with suppress(Error):
                    host.call(remove, False)

    def run(self, cleanups: ExitStack) -> None:
        console = self._hosts.console
        console.say(f"logging in; a host that is silent for {READY_SECONDS} s is given up")
        chooser = self._find_farm()
        if not (chooser or self._named):
            raise UsageError("name the machines of the new farm: slsetup ssh HOST...")
        outdated = self._outdated(chooser) if chooser else []
        every = chooser or self._chosen, *self._named, *outdated
        hosts = list(dict.fromkeys(filter(None, every)))
        self._releases = {host: in_thread(partial(self._install, host)) for host in hosts}
        if not chooser:
            console.say("making a new farm")
        results = self._hosts.each(hosts, self._bring_in)
        if farm := self._start_farm(chooser, cleanups):
            this_side.write_files(farm, console, self._flags.ssh)
        self._farm.set_result(farm)
        failed = [host for host, one in zip(hosts, results, strict=True) if not one.result()]
        if not farm:
            raise RefusedError("no chooser could be started, so the other hosts are as they were")
        done = [host for host in dict.fromkeys([farm.chooser, *hosts]) if host in self._done]
        this_side.set_via(
            farm, [one for one in done if self._starters[one].outlives_logout], self._hosts
        )
        this_side.show(farm, done)
        if failed:
            names = some_of([host.destination for host in failed], 10)
            console.fail(f"not set up, for the reasons above: {names}")


def set_up(hosts: Hosts, flags: argparse.Namespace) -> None:
    if flags.web:
        check_extra()
    with ExitStack() as cleanups:
        _SetUp(hosts, flags).run(cleanups)
