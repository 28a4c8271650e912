"""The library's entry points."""

from __future__ import annotations

import os
import socket
from _thread import allocate_lock

from schedload._client import requests
from schedload._client.failover import DEFAULT_TIMEOUT, Choosers
from schedload._client.hold import REPORTER_SECONDS, Hold
from schedload._client.host import Host
from schedload._client.requests import PUBLIC_KEYWORDS, ResourceReq, check_names
from schedload._config.settings import Connection, read_client_config
from schedload._model import keywords
from schedload._model.errors import NoHostError, UsageError
from schedload._model.units import parse_duration, parse_positive

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

    from schedload._client.heartbeat import Heartbeat
    from schedload._model.addresses import Address
    from schedload._wire import Message

    OnWaiting = Callable[[Message], None]


class Client:
    """A connection to a farm. It is blocking, safe to share between threads, and reconnects.

    Arguments that are left out come from the environment, then the configuration file. Nothing
    connects until the first call. `close`, or leaving a `with` block, releases its owned holds.
    A call that no chooser answers within `timeout` raises UnavailableError.
    """

    def __init__(
        self,
        dhost: str | Iterable[str] | None = None,
        port: int | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        timeout: float | str | None = None,
    ) -> None:
        self._config = read_client_config(os.fspath(config) if config else None)
        authority = os.fspath(tls_ca) if tls_ca else None
        connection = Connection(self._config, dhost=dhost, port=port, token=token, tls_ca=authority)
        seconds = self._config.get("timeout", DEFAULT_TIMEOUT) if timeout is None else timeout
        self._set_up(connection, parse_positive(parse_duration(seconds, "timeout"), "timeout"))

    def _set_up(self, connection: Connection, timeout: float) -> None:
        self._choosers = Choosers(connection, timeout)
        self._heartbeat: Heartbeat | None = None
        self._heartbeat_lock = allocate_lock()
        self._here = socket.gethostname()

    @classmethod
    def _direct(cls, addresses: list[Address], token: str | None, tls_ca: str | None) -> Client:
        """A client that takes nothing from the environment or a file."""
        connection, client = object.__new__(Connection), object.__new__(cls)
        connection.addresses, connection.token, connection.tls_ca = addresses, token, tls_ca
        client._config = {}
        client._set_up(connection, DEFAULT_TIMEOUT)
        return client

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release this client's owned holds and hang up. Calls in other threads then raise."""
        try:
            for hold in self._heartbeat.holds() if self._heartbeat else ():
                hold.release()
        finally:
            self._choosers.close()
            if self._heartbeat:
                self._heartbeat.close()

    def _call(self, op: str, **arguments: Any) -> Message:
        return self._choosers.call({"op": op, **arguments})

    # Picking

    def _pick_frame(self, op: str, parts: list[Message], options: Message) -> Message:
        parts = [requests.with_candidates(part, options, self.hosts) for part in parts]
        return {"op": op, "parts": parts, **options}

    def _best_frame(self, op: str, request: Mapping[str, Any]) -> Message:
        part, options = requests.split(request)
        if "favor_host" not in part:
            part["here"] = self._here
        return self._pick_frame(op, [part], options)

    def _pick(self, request: Mapping[str, Any], on_waiting: OnWaiting | None = None) -> Message:
        frame = self._best_frame("pick", request)
        if on_waiting:
            frame["progress"] = True
        return self._choosers.call(frame, on_waiting=on_waiting)

    def best(self, **request: Any) -> str:
        """The best host's name, under a timed hold. Raises NoHostError if there is none."""
        check_names(request, PUBLIC_KEYWORDS)
        return str(self._pick(request)["slots"][0]["host"])

    def best_or_none(self, **request: Any) -> str | None:
        """Like `best`, but only a host with a free CPU will do, and None is the answer if not."""
        check_names(request, PUBLIC_KEYWORDS)
        try:
            grant = self._pick(request | {"allow_none": True, "explain": False})
        except NoHostError:
            return None
        return str(grant["slots"][0]["host"])

    def explain(self, **request: Any) -> dict[str, Any]:
        """What `best` would do, and why, placing no hold. The key `text` has it in words."""
        check_names(request, PUBLIC_KEYWORDS)
        return dict(self._choosers.call(self._best_frame("explain", request))["explanation"])

    def hold(self, **request: Any) -> Hold:
        """Take an owned hold. It ends when it is released, or soon after this process does."""
        check_names(request, PUBLIC_KEYWORDS)
        return self._hold(request)

    def _hold(self, request: Mapping[str, Any], on_waiting: OnWaiting | None = None) -> Hold:
        part, options = requests.split(request)
        return self._own([part], options, on_waiting)

    def schedule(self, resources: Iterable[ResourceReq], **hold_options: Any) -> Hold:
        """Take one owned hold on a host for each request, all or nothing."""
        check_names(hold_options, {*keywords.HOLD, "hold_load"})
        shared, options = requests.split(hold_options)
        parts = []
        for resource in resources:
            if not isinstance(resource, ResourceReq):
                raise UsageError("schedule takes a list of ResourceReq")
            part = requests.split(resource._keywords)[0]
            parts.append(part if "cpus" in part else shared | part)
        return self._own(parts, options, None)

    def _own(self, parts: list[Message], options: Message, on_waiting: OnWaiting | None) -> Hold:
        frame = self._pick_frame("pick", parts, options)
        if "hold_time" in options and not parse_duration(options["hold_time"], "hold_time"):
            raise UsageError("an owned hold needs a hold_time above 0, or none")
        heartbeat = self._heartbeat or self._start_heartbeat()
        key, serial = heartbeat.begin(options.get("hold_key"))
        owner = {"hold_key": key, "session": heartbeat.session, "serial": serial}
        hold = None
        try:
            grant = self._choosers.call(
                frame | owner | {"progress": bool(on_waiting)}, on_waiting=on_waiting
            )
            hold = Hold(self, heartbeat, options | owner, grant)
        finally:
            heartbeat.settle(serial, hold)
        return hold

    def _start_heartbeat(self) -> Heartbeat:
        from schedload._client.heartbeat import Heartbeat

        with self._heartbeat_lock:
            self._heartbeat = self._heartbeat or Heartbeat(self._choosers)
            return self._heartbeat

    def hold_release(
        self, key: str, outcome: str | None = None, elapsed: float | None = None
    ) -> None:
        """End one of this user's holds, or a wait for one. An unknown key is not an error."""
        if self._heartbeat and (hold := self._heartbeat.find(key)):
            hold.release(outcome, elapsed)
        else:
            outcome = outcome and keywords.one_of(keywords.OUTCOMES)(outcome, "outcome")
            self._choosers.call(
                {"op": "hold_release", "key": key, "outcome": outcome, "elapsed": elapsed}
            )

    def hold_renew(self, key: str, hold_time: float | str | None = None) -> None:
        """Let a hold last `hold_time` from now; by default, as long as it was first given."""
        self._call("hold_renew", key=key, hold_time=hold_time)
        if self._heartbeat and (hold := self._heartbeat.find(key)):
            hold._renewed(hold_time)

    def _job_results(self, job: str, results: list[Message], *, replicas: bool) -> None:
        """Give each host's outcome for a job whose holds have been released without one."""
        self._call("job_results", job=job, results=results, replicas=replicas)

    # Listing

    def _list(self, op: str, selection: Mapping[str, Any], **details: Any) -> Message:
        check_names(selection, keywords.SELECTION)
        chosen = requests.split(selection)[0]
        if not callable(match := chosen.get("match")):
            return self._call(op, **chosen, **details)
        chosen["match"] = None
        names = {host["hostname"] for host in self.hosts(**chosen) if match(host)}
        answer = self._call(op, **chosen, **details)
        answer["rows"] = [
            row
            for row in answer["rows"]
            if names.intersection(row.get("hostnames") or [row.get("hostname")])
        ]
        return answer

    def _rows(self, op: str, selection: Mapping[str, Any], **details: Any) -> list[Message]:
        rows: list[Message] = self._list(op, selection, **details)["rows"]
        return sorted(rows, key=lambda row: row["hostname"].lower())

    def hosts(self, **selection: Any) -> list[Host]:
        """The selected hosts by name, reserved ones included unless `allow_reserved=False`."""
        match = selection.pop("match") if callable(selection.get("match")) else None
        rows = self._list("hosts", selection, form="layers")["rows"]
        found = sorted(map(Host, rows), key=lambda host: host["hostname"].lower())
        return list(filter(match, found)) if match else found

    def get_host(self, name: str) -> Host | None:
        """The host of that name, or None if no such host is reporting."""
        answer = self._call("hosts", host=name, form="layers", if_known=True)
        return Host(answer["rows"][0]) if answer["rows"] else None

    def hostnames(self, **selection: Any) -> list[str]:
        return [row["hostname"] for row in self._rows("hosts", selection, fields=[])]

    def idle_host_names(self, **selection: Any) -> list[str]:
        """A host's name once for each of its free slots."""
        return [
            row["hostname"] for row in self._rows("slots", selection) for _ in range(row["slots"])
        ]

    def jobs(self, **selection: Any) -> int:
        """The number of free slots."""
        return sum(row["slots"] for row in self._list("slots", selection)["rows"])

    def cpus(self, **selection: Any) -> float:
        """The CPUs of the hosts that a pick could choose from, busy or not."""
        total: float = sum(row["cpus"] for row in self._list("slots", selection)["rows"])
        return total

    def classes(self, **selection: Any) -> list[str]:
        rows = self._list("hosts", selection, form="classes")["rows"]
        return sorted({name for row in rows for name in row["classes"]})

    def holds(self, **selection: Any) -> list[dict[str, Any]]:
        """Everyone's holds, then the waiters; with a selection, the holds on those hosts."""
        return list(self._list("holds", selection)["rows"])

    def _capacity(self, request: Mapping[str, Any]) -> Message:
        part, options = requests.split(request)
        return dict(self._choosers.call(self._pick_frame("capacity", [part], options))["capacity"])

    def capacity(self, **request: Any) -> int:
        """How many such jobs fit now. Each takes one CPU unless `cpus` says otherwise."""
        check_names(request, PUBLIC_KEYWORDS)
        return int(self._capacity(request)["jobs"])

    def ping(self) -> bool:
        """True once a chooser has answered. Like every call, it raises if none does."""
        return bool(self._call("ping"))

    # Changing hosts. A host that is None is this machine.

    def _change(self, op: str, host: str | None, **arguments: Any) -> Message:
        request = {"op": op, "host": self._here if host is None else host, **arguments}
        return self._choosers.call(request, extra_time=REPORTER_SECONDS)

    def reserve(
        self,
        host: str | None = None,
        comment: str | None = None,
        duration: float | str | None = None,
    ) -> None:
        """Keep picks off a reservable host, until `release` or for `duration`."""
        self._change("reserve", host, comment=comment, duration=duration)

    def release(self, host: str | None = None) -> bool:
        """End a reservation, and say whether there was one."""
        return bool(self._change("release", host)["released"])

    def drain(
        self,
        host: str | None = None,
        comment: str | None = None,
        duration: float | str | None = None,
    ) -> None:
        """Close a host to new work, even one that is down."""
        self._change("drain", host, comment=comment, duration=duration)

    def undrain(self, host: str | None = None) -> None:
        self._change("undrain", host)

    def set_stored(self, host: str | None = None, **fields: Any) -> None:
        """Set fields that the host keeps across reboots. None removes one."""
        self._change("set_stored", host, fields=fields)

    def set_const(self, host: str | None = None, **fields: Any) -> None:
        """Set fields until the host's reporter restarts."""
        self._change("set_const", host, fields=fields)

    def fixed_load(
        self, pid: int | None = None, *, load: float = 1, host: str | None = None
    ) -> None:
        """Count a process and its descendants as `load` until it ends; 0 removes a fixed load.

        The process, by default this one, is on `host`; for a fake host it is on this machine.
        """
        pid = os.getpid() if pid is None else pid
        fake = self._change("fixed_load", host, pid=pid, load=load).get("fake")
        if fake is None:
            return
        key = f"fixed-{pid}-{self._here[:50]}-{fake[:60]}"
        if not load:
            self.hold_release(key)
            return
        from schedload._client.follower import follow

        follow(self, {"host": fake, "hold_load": load, "hold_key": key, "fixed_pid": pid})

    def cmnd_comment(
        self, pid: int | None = None, *, comment: str, host: str | None = None
    ) -> None:
        """Label a process and its descendants in listings, until it ends."""
        self._change("cmnd_comment", host, pid=os.getpid() if pid is None else pid, comment=comment)


def _once(method: Callable[..., Any], request: dict[str, Any]) -> Any:
    with Client(request.pop("dhost", None), request.pop("port", None)) as client:
        return method(client, **request)


def best(**request: Any) -> str:
    """`Client.best` on a connection of its own. It also takes `dhost` and `port`."""
    name: str = _once(Client.best, request)
    return name


def best_or_none(**request: Any) -> str | None:
    """`Client.best_or_none` on a connection of its own. It also takes `dhost` and `port`."""
    name: str | None = _once(Client.best_or_none, request)
    return name
