"""Giving a host that has the release its files, starting its daemons, and seeing that they work."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from schedload._client.blocking import block
from schedload._client.changes import Changes
from schedload._config.ready_file import ready_file
from schedload._jobs.wrapper import setup_host, setup_releases
from schedload._model.addresses import format_address
from schedload._model.errors import Error, RefusedError, UnavailableError
from schedload._setup.credentials import yaml_file
from schedload._setup.over_ssh.client_file import ClientFile
from schedload._setup.over_ssh.farm import LOOPBACK, Farm, is_for_others
from schedload._setup.over_ssh.hosts import Host
from schedload._setup.over_ssh.installing import Installer
from schedload._setup.over_ssh.record import Member, record_text
from schedload._system.ssh.options import real_address
from schedload._system.ssh.own_farm import RECORD_NAME

# A first start compiles every module, perhaps on a busy host.
STARTING_SECONDS = 60
_POLL_SECONDS = 0.25
_REPORTER_SETTINGS = {
    "tls_ca": "ca.crt",
    "token_file": "reporter.token",
    "invitation": "invitation.yaml",
    "stored_filename": "data/stored.json",
}
_SECRET = "data/stored.json.secret"
# A daemon is started again when one of these has changed.
_FILES_READ = ["ca.crt", "chooser.yaml", "reporter.yaml", "invitation.yaml", "web.yaml"]
_LINGER = "ask its administrator for `loginctl enable-linger {user}`, and run this again"
_HOW = {
    "systemd": "systemd restarts {them} after a crash or a reboot",
    "cron": "a keeper restarts {them} after a crash, and cron after a reboot",
    "cron_until_logout": "logind ends {them} when you log out, and cron restarts {them} within a"
    f" minute; {_LINGER}",
    "keeper": "a keeper restarts {them} after a crash, but NOT after a reboot, since neither"
    f" lingering nor cron can be had; {_LINGER}",
    "keeper_until_logout": "logind ENDS {them} when you log out, and neither lingering nor cron can"
    f" be had; {_LINGER}",
}


class Starter:
    """Call `start`, and then `finish`, which needs the farm to have tried to `connect`."""

    def __init__(self, farm: Farm, installer: Installer, host: Host, release: str) -> None:
        self._farm, self._installer, self._host, self._release = farm, installer, host, release
        self._is_chooser = host is farm.chooser
        self._daemons: dict[str, list[str]] = {}
        # Its entry in the farm's record, once it has one.
        self.member: Member | None = None

    def _enrol(self, ssh: Sequence[str], *, reports: bool) -> Member:
        """Before anything runs there, so that `--remove` knows of it whatever happens next."""
        host, members = self._host, self._farm.record["hosts"]
        address, has_usual_port = real_address(ssh, host.destination)
        with self._farm.lock:
            old = members.pop(host.name, None)
            taken = {host.name.lower(), *(one["address"] for one in members.values())}
            # Another port may be a forwarded one, on another machine.
            is_useful = has_usual_port and is_for_others(address) and address.lower() not in taken
            member = members[host.name] = Member(
                ssh=host.destination,
                address=address if is_useful else None,
                release=None,
                reports=reports or bool(old and old["reports"]),
            )
            self._farm.save()
        return member

    def _write_files(self) -> None:
        farm, host = self._farm, self._host
        invitation = farm.settings("client", *farm.record["names"])
        with farm.lock:
            files: dict[str, bytes | None] = {
                "ca.crt": farm.certificate.encode(),
                "reporter.token": farm.tokens["reporter"].encode(),
                "invitation.yaml": ready_file(invitation, invitation["token"]),
            }
            if not self._is_chooser:
                files[RECORD_NAME] = record_text(farm.record)
        if host.call(setup_host.read_file, "reporter.yaml") is None:
            heading = "After a change, run `slsetup ssh` again."
            files["reporter.yaml"] = yaml_file(heading, _REPORTER_SETTINGS)
        host.call(setup_host.write_files, files)

    def _name_of_chooser(self) -> str:
        try:
            return self._farm.name_from(self._host)
        except UnavailableError as error:
            raise RefusedError(
                f"{error}; have that port opened, or set the farm up anew with a --port that is"
                " open or another --chooser"
            ) from None

    def _run(self, release: str) -> list[str]:
        """Return the commands that are not ours."""
        call, self._began = self._host.call, time.monotonic()
        foreign = call(setup_releases.switch_to, release, self._installer.bundle.commands)
        self._how, self._is_new = call(setup_host.start, release, self._daemons, _FILES_READ)
        return foreign

    def _await(self, daemon: str, works: Callable[[], object]) -> None:
        """If it does not come to work, go back to the earlier release."""
        host, give_up_at = self._host, time.monotonic() + STARTING_SECONDS
        while time.monotonic() < give_up_at:
            with suppress(UnavailableError):
                if works():
                    return
            time.sleep(_POLL_SECONDS)
        log, problem = (
            host.call(setup_host.log_of, daemon),
            f"does not work after {STARTING_SECONDS} s",
        )
        if self._earlier and self._earlier != self._release:
            self._run(self._earlier)
            problem += ", so the earlier release has been started again"
        raise RefusedError(
            f"{daemon} {problem}; mend what its log says, and run this again."
            f" {host.facts['folder']}/{daemon}.log ends:\n{log}"
        )

    def start(self, ssh: Sequence[str], *, reports: bool) -> None:
        host, record, daemons = self._host, self._farm.record, self._daemons
        name = LOOPBACK if self._is_chooser else self._name_of_chooser()
        self.member = member = self._enrol(ssh, reports=reports)
        self._write_files()
        if self._farm.api and host.call(setup_host.read_file, _SECRET) is None:
            with suppress(Error):  # Its name may be bound to the secret of an earlier life.
                block(Changes(self._farm.api).forget(host.name))
        if self._is_chooser:
            daemons["slchoosed"] = ["--port", str(record["port"])]
        if member["reports"]:
            fields = [f"address={member['address']}"] if member["address"] else []
            daemons["slreportd"] = ["--dhost", format_address((name, record["port"])), *fields]
        if self._is_chooser and record["web_port"]:
            has_settings = host.call(setup_host.read_file, "web.yaml") is not None
            daemons["rweb"] = [] if has_settings else ["--http", f"{LOOPBACK}:{record['web_port']}"]
        self._earlier = host.call(setup_host.check, self._release, daemons)
        if "rschedule" in self._run(self._release):
            host.say("~/.local/bin/rschedule is not slsetup's, so it stays; keep it up to date")
        if self._is_chooser:
            self._await("slchoosed", lambda: self._farm.name_from(host))
        with self._installer.turn(host, "client.yaml"):
            settings = self._farm.settings("owner", self._name_of_chooser())
            copy = ClientFile(host, self._farm.certificate).join(settings)
        if copy:
            host.say(f"its earlier client.yaml is kept as {copy}")

    @property
    def outlives_logout(self) -> bool:
        return not self._how.endswith("_until_logout")

    def _has_reported(self) -> bool:
        assert self._farm.api
        rows = block(self._farm.api.status())["hosts"]
        # An older connection is that of the reporter that was stopped.
        oldest = time.monotonic() - self._began if self._is_new else float("inf")
        ages = [row["age"] for row in rows if row["hostname"].lower() == self._host.name.lower()]
        return any(age is not None and age <= oldest for age in ages)

    def finish(self) -> None:
        host, farm = self._host, self._farm
        assert self.member
        if "slreportd" in self._daemons and farm.api:
            self._await("slreportd", self._has_reported)
        if self._daemons.get("rweb") and (port := farm.record["web_port"]):
            self._await("rweb", lambda: host.call(setup_host.is_listening, port))
        host.call(setup_releases.prune)
        with farm.lock:
            self.member["release"] = self._installer.bundle.release
            farm.save()
        them = "them" if len(self._daemons) > 1 else "it"
        how = _HOW[self._how].format(them=them, user=host.facts["user"])
        verb = "started" if self._is_new else "already running"
        host.say(f"{verb} {', '.join(self._daemons)}; {how}")
        if not host.facts["has_rsync"]:
            host.say("it has no rsync, which jobs with --sync need")
