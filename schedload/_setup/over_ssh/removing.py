"""`slsetup ssh --remove`."""

from __future__ import annotations

import argparse
import threading
import time
from contextlib import ExitStack, closing

from schedload._client.blocking import block
from schedload._client.changes import Changes
from schedload._jobs.wrapper import setup_host
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.text import counted, some_of
from schedload._setup.over_ssh.client_file import ClientFile, own_certificate
from schedload._setup.over_ssh.farm import Farm, local_record, this_machine
from schedload._setup.over_ssh.hosts import Host, Hosts, Machine
from schedload._setup.over_ssh.record import Record, record_text, with_aliases_of
from schedload._system.ssh.own_farm import RECORD_NAME, record_path

_FORCE = "or add --force, after which nothing follows running jobs or starts waiting ones"
# For the chooser to notice that a reporter has gone.
_FORGETTING_SECONDS = 5


def _leave(machine: Machine, certificate: str) -> bool:
    """Take the farm out of the owner's settings there. Say whether they had it."""
    files = [ClientFile(machine, certificate, name) for name in ("client.yaml", "admin.yaml")]
    for file in files:
        file.leave()
    return any(file.is_ours for file in files)


class _Removal:
    def __init__(self, hosts: Hosts, flags: argparse.Namespace) -> None:
        self._hosts, self._flags, self._lock = hosts, flags, threading.Lock()
        self._named = [hosts[one] for one in flags.hosts]
        self._record: Record | None = local_record()
        self._farm: Farm | None = None
        # Why the chooser cannot be asked about jobs, if there is a chooser.
        self._unreachable = ""
        self._chooser: Host | None = None
        self._certificate = own_certificate(this_machine()) if self._record else ""
        self._has_work = False

    def _find_farm(self, cleanups: ExitStack) -> None:
        if not self._record:
            answering = self._hosts.answering(self._named)
            self._record = next(filter(None, (host.record for host in answering)), None)
        record = self._record
        if record and (member := record["hosts"].get(record["chooser"])):
            try:
                chooser = self._hosts.original(self._hosts[member["ssh"]])
                if chooser.record:
                    self._farm = cleanups.enter_context(closing(Farm(chooser, chooser.record)))
                    self._record = with_aliases_of(record, chooser.record)
                    self._certificate = self._farm.certificate
                    self._farm.connect()
            except Error as error:
                self._unreachable = str(error)

    def _check_no_jobs(self, hostname: str | None) -> None:
        """Of that host, or of the whole farm."""
        if self._flags.force:
            return
        if self._unreachable:
            problem = f"the chooser cannot be asked about jobs ({self._unreachable})"
            raise RefusedError(f"{problem}; mend that, {_FORCE}")
        rows = block(self._farm.api.ask("ps"))["rows"] if self._farm and self._farm.api else []
        if ids := [row["id"] for row in rows if hostname in (None, *row["hostnames"])]:
            self._has_work = True
            raise RefusedError(
                f"{'it' if hostname else 'the farm'} has {counted(len(ids), 'job')}"
                f" ({some_of(ids, 3)}); wait for or cancel what `rschedule ps` lists, {_FORCE}"
            )
        if waiting := [row["id"] for row in rows if row["state"] == "waiting"]:
            self._hosts.console.say(
                f"of the jobs that wait ({some_of(waiting, 3)}), any that only {hostname} could run"
                " will not start"
            )

    def _forget(self, name: str) -> None:
        """Otherwise it would be listed as down, and its name would stay bound to its secret."""
        give_up_at = time.monotonic() + _FORGETTING_SECONDS
        while self._farm and self._farm.api:
            try:
                return block(Changes(self._farm.api).forget(name))
            except Error as error:
                if error.cause == "unknown_host":
                    return
                if time.monotonic() > give_up_at:
                    return self._hosts.console.say(f"the chooser still lists {name}: {error}")
            time.sleep(0.1)

    def _drop(self, name: str, destination: str) -> None:
        """From the record."""
        record = self._record
        with self._lock:
            if not (record and (member := record["hosts"].pop(name, None))):
                return
            if self._farm and record["chooser"] in record["hosts"]:
                self._farm.save()
            else:
                setup_host.write_files({record_path(): record_text(record)})
            file = ClientFile(this_machine(), self._certificate)
            if file.is_ours and file.values.get("via") in (name, destination, member["ssh"]):
                file.change(via=None)
        if self._named and name != record["chooser"]:
            self._forget(name)

    def _clear(self, host: Host) -> None:
        if (count := host.facts["submissions"]) and not self._flags.force:
            self._has_work = True
            raise RefusedError(
                f"your spool there has {counted(count, 'submission')} to finish; wait for or cancel"
                f" what `rschedule ps` lists, {_FORCE}"
            )
        certificate = (host.call(setup_host.read_file, "ca.crt") or b"").decode(errors="replace")
        if self._record and host.name in self._record["hosts"]:
            self._certificate = self._certificate or certificate
        was_last = host.call(setup_host.remove, self._flags.purge)
        # A home with a record is that of a machine from which the owner runs slsetup.
        its_record = f"{host.config}/{RECORD_NAME}"
        is_needed = host is not self._chooser and host.call(setup_host.read_file, its_record)
        if was_last and not is_needed and _leave(host, certificate):
            host.call(setup_host.write_files, {its_record: None})
        member = self._record["hosts"].get(host.name) if self._record else None
        # Another machine may have the same name.
        if host.record or (member and member["ssh"] == host.destination):
            self._drop(host.name, host.destination)
        if not host.facts["has_folder"]:
            return host.say("it has nothing of slsetup's")
        kept = f", but for its stored data and settings in {host.facts['folder']}"
        host.say("removed" + ("" if self._flags.purge else kept))

    def _remove(self, host: Host) -> None:
        members = self._record["hosts"] if self._record else {}
        if error := host.login.exception():
            for name, one in list(members.items()):
                if host.destination in (name, one["ssh"], one["address"]):
                    if not self._flags.force:
                        raise RefusedError(f"{error}; if it is gone for good, add --force")
                    self._drop(name, host.destination)
                    return host.say(
                        f"it is only struck from the farm, and its daemons stay: {error}"
                    )
        first, chooser = self._hosts.original(host), self._record and self._record["chooser"]
        if host.record and host.record["chooser"] != chooser and not self._flags.force:
            raise RefusedError(
                f"it is in another farm of yours, whose chooser is on {host.record['chooser']};"
                f" remove it from a machine that uses that farm, {_FORCE}"
            )
        if host.name == chooser:
            self._chooser = first
        elif first is host:
            if self._named and host.name in members:
                self._check_no_jobs(host.name)
            self._clear(host)

    def _remove_chooser(self, host: Host) -> None:
        assert self._record
        others = [name for name in self._record["hosts"] if name != host.name]
        if others and (self._named or self._has_work):
            raise RefusedError(
                f"it has the chooser, which {some_of(others, 3)} still need; `slsetup ssh --remove`"
                " removes the whole farm"
            )
        if self._named:
            self._check_no_jobs(None)
        self._clear(host)

    def run(self, cleanups: ExitStack) -> None:
        self._find_farm(cleanups)
        hosts, record = self._named, self._record
        if not hosts:
            if not record:
                raise UsageError("this machine knows of no farm of yours; name the hosts to clear")
            self._check_no_jobs(None)
            hosts = [self._hosts[one["ssh"]] for one in record["hosts"].values()]
        for result in self._hosts.each(hosts, self._remove):
            result.result()
        if self._chooser:
            self._hosts.each([self._chooser], self._remove_chooser)[0].result()
        if record and record["chooser"] not in record["hosts"]:
            _leave(this_machine(), self._certificate)
            if not record["hosts"]:
                setup_host.write_files({record_path(): None})
            setup_host.stop_sharing_logins()


def remove(hosts: Hosts, flags: argparse.Namespace) -> None:
    with ExitStack() as cleanups:
        _Removal(hosts, flags).run(cleanups)
