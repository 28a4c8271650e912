"""`rschedule login`: getting a token of one's own for another machine, or for a browser."""

from __future__ import annotations

import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from schedload._cli.call import Call
from schedload._client.api import ChooserApi, configured_api, each_chooser
from schedload._client.blocking import block
from schedload._client.failover import DEFAULT_TIMEOUT
from schedload._client.local_times import show_time
from schedload._client.rpc import Channel, ChooserUnreachable
from schedload._config import keys, schema, settings
from schedload._config.ready_file import FARMS_KEYS, HEADING, INVITATION_KEYS, ready_file
from schedload._jobs.connection import READY_SECONDS, Connection, ConnectionBroken
from schedload._jobs.job import ssh_command
from schedload._jobs.wrapper import calls
from schedload._jobs.wrapper.frames import ErrandFailed
from schedload._model.addresses import DEFAULT_PORT, format_address, names_a_file, parse_choosers
from schedload._model.errors import (
    AuthError,
    Error,
    RefusedError,
    UnavailableError,
    UsageError,
    error_from_frame,
)
from schedload._model.fields import parse_destination
from schedload._model.text import printable
from schedload._model.tokens import digest_of, kind_of, new_secret
from schedload._system.files import PRIVATE, replace_file, unused_bak_path
from schedload._system.program import complain
from schedload._system.ssh.options import ssh_argv
from schedload._system.tls import client_context
from schedload._wire import PROTOCOL_VERSION, Decoder, Message, encode

if TYPE_CHECKING:
    from schedload._model.messages import Hello

_DEFAULT_WEB_URL = "http://127.0.0.1:1753"
_ERRORS: dict[int, type[Error]] = {4: UnavailableError, 5: AuthError}
_JOINING = ("frames", "waiting", "reporter_link", "answering", "calls", "joining")
_SSH_FAILED, _NOT_FOUND = 255, 127
# ssh's PATH is short, so these are tried after it, and then this command's own directory.
_FIND_AND_PRINT = 'PATH="$PATH:/opt/schedload/bin:$HOME/.local/bin:$0" exec rschedule login --print'


def _print_link(call: Call) -> None:
    given = call.argument or call.api.config.get("web_url", _DEFAULT_WEB_URL)
    url, secret = keys.parse_web_url(given, "the address of the pages"), new_secret("link")
    expires = block(call.api.ask("make_link", sha256=digest_of(secret)))["expires"]
    if not call.print_json({"link": (link := f"{url}/#link={secret}"), "expires": expires}):
        print(link)
        complain("rschedule", f"it signs one browser in as you, until {show_time(expires)}")


def _new_file(api: ChooserApi) -> bytes:
    """Log in as whoever `api` proves, and return their client.yaml."""
    secret, connection = new_secret("login"), api.choosers.connection
    origin = os.environ.get("SSH_CONNECTION", "").partition(" ")[0] or None
    asked = {"sha256": digest_of(secret), "resume": os.urandom(16), "origin": origin}
    if not block(api.ask("log_in", **asked))["welcome"]["replicated"]:
        with each_chooser(api) as choosers:
            for one in choosers:
                try:
                    block(one.ask("log_in", **asked))
                except Error as error:
                    api.warn(f"one chooser will not know this login: {error}")
    values = {key: value for key, value in api.config.items() if key != "port"}
    values |= {"dhost": list(map(format_address, connection.addresses))}
    return ready_file(values | {"tls_ca": connection.tls_ca}, secret)


def _print_file(call: Call) -> None:
    """A login in a shared home cannot make another, and it hides the site's file."""
    try:
        data = _new_file(call.api)
    except AuthError:
        get = call.values.get
        if len(files := settings.existing_configs("client.yaml", get("config"))) < 2:
            raise
        api = configured_api(get("dhost"), get("port"), files[-1])
        with closing(api.choosers):
            data = _new_file(api)
    sys.stdout.write(data.decode())


def _fetch_file(ssh: list[str], host: str) -> dict[str, Any]:
    command = shlex.join(["sh", "-c", _FIND_AND_PRINT, str(Path(sys.argv[0]).resolve().parent)])
    try:
        done = subprocess.run(
            [*ssh_argv(ssh, host), command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        )
    except OSError as error:
        raise UsageError(
            f"cannot run {ssh[0]}: {error.strerror}; name your ssh with --ssh"
        ) from None
    # The login shell may print things first.
    _, heading, data = done.stdout.rpartition(HEADING)
    if done.returncode == _SSH_FAILED:
        raise RefusedError(f"ssh could not log in to {host}; try `ssh -v {host} true`")
    if done.returncode == _NOT_FOUND:
        raise RefusedError(
            f"{host} has no rschedule on its PATH; name one of the farm's machines, and add"
            " --owner USER if that user set the farm up with `slsetup ssh`"
        )
    if done.returncode or not heading:
        raise _ERRORS.get(done.returncode, RefusedError)(
            f"{host} gave no login; it must run a reporter of this release or a later one"
        )
    return schema.parse(f"the client.yaml from {host}", data, schema.section(keys.CLIENT_KEYS))


def _log_in_as_vouched(
    answer: Message, ask_reporter: Callable[[Message], Message], host: str
) -> dict[str, Any]:
    """With the invitation in a reporter's `answer`, as the account for which it vouches."""

    async def vouch(challenge: Message, certificate: bytes) -> Message:
        request = {"op": "vouch", "challenge": challenge["challenge"], "certificate": certificate}
        return ask_reporter(request)

    read = schema.section(keys.CLIENT_KEYS, required=INVITATION_KEYS)
    invitation = schema.parse(f"the invitation from {host}", answer["file"], read)
    if names_a_file(invitation["tls_ca"]):
        raise RefusedError(f"the invitation from {host} has no certificate")
    hello: Hello = {
        "op": "hello",
        "version": PROTOCOL_VERSION,
        "role": "client",
        "user": None,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "token": invitation["token"],
        "machine": answer["machine"],
    }
    secret, tls, problems = new_secret("login"), client_context(invitation["tls_ca"]), []
    request = {"op": "log_in", "sha256": digest_of(secret), "resume": os.urandom(16)}
    for address in parse_choosers(invitation["dhost"], invitation.get("port", DEFAULT_PORT)):
        try:
            with closing(block(Channel.open(address, hello, tls, DEFAULT_TIMEOUT, vouch))) as link:
                answer = block(link.ask(request, DEFAULT_TIMEOUT))
        except (ChooserUnreachable, AuthError) as error:
            if isinstance(error, AuthError) and error.cause.startswith(("token_", "ticket_")):
                raise
            problems.append(f"{format_address(address)}: {error}")
            continue
        if answer["op"] == "error":
            raise error_from_frame(answer)
        # The owner's other settings could choose what runs here, or what follows a job.
        values = {key: invitation[key] for key in ("tls_ca", "web_url") if key in invitation}
        return values | {"dhost": [format_address(address)], "token": secret}
    raise UnavailableError(f"no chooser answered this machine ({'; '.join(problems)})")


def _join(ssh: list[str], host: str, owner: str) -> dict[str, Any]:
    """For a farm whose files are in its owner's home. The host needs only python3."""

    def ask_reporter(name: str, request: Message) -> Message:
        data = calls.call(connection, READY_SECONDS, "ask_reporter", owner, name, encode(request))
        if not (answer := Decoder().next_message(data)):
            raise RefusedError(f"the reporter on {host} did not answer; try again")
        return answer | {"socket": name}

    is_here = host.lower() in ("localhost", socket.gethostname().lower())
    route = None if is_here else parse_destination(host, "the host")
    try:
        with closing(Connection(ssh, route, _JOINING, share=False)) as connection:
            connection.open()
            for name in calls.call(connection, READY_SECONDS, "find_reporters", owner):
                if isinstance((answer := ask_reporter(name, {"op": "join"})).get("file"), bytes):
                    return _log_in_as_vouched(answer, partial(ask_reporter, name), host)
            raise RefusedError(f"the reporter on {host} invites nobody; leave out --owner")
    except ConnectionBroken as broken:
        raise RefusedError(f"cannot run python3 on {host}: {broken}") from None
    except ErrandFailed as error:
        raise RefusedError(f"on {host}: {printable(error)}") from None


def _save(path: Path, data: bytes, *, keeps_a_copy: bool) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if keeps_a_copy:
            copy = unused_bak_path(path)
            replace_file(copy, path.read_bytes(), mode=PRIVATE)
            complain("rschedule", f"the earlier {path.name} is kept as {copy}")
        replace_file(path, data, mode=PRIVATE)
    except OSError as error:
        raise RefusedError(f"cannot write {path}: {error.strerror}") from None


def _settings_in(path: str | Path | None) -> dict[str, Any]:
    """Nothing, if the file is missing or damaged."""
    with suppress(UsageError):
        return settings.read_client_config(str(path) if path else None)
    return {}


def _is_login(values: dict[str, Any]) -> bool:
    return kind_of(values.get("token", "")) == "login"


def _target(flag: str | None) -> Path:
    """A file that --config or SCHEDLOAD_CONFIG names may be the site's, or an administrator's."""
    first, personal = (
        settings.config_places("client.yaml", flag)[0],
        settings.personal_config("client.yaml"),
    )
    if first == personal or not os.path.lexists(first) or _is_login(_settings_in(first)):
        return Path(first)
    complain("rschedule", f"{first} is left alone; stop naming it, to use the login")
    return Path(personal)


def _log_in_by_ssh(call: Call) -> None:
    flag = call.values.get("config")
    # Only its `config` is used, since the old file's token may be missing.
    unconnected = ChooserApi(settings.Connection([], None, None), config=_settings_in(flag))
    ssh, owner = ssh_command(unconnected, call.values.get("ssh")), call.values.get("owner")
    theirs = _join(ssh, call.argument, owner) if owner else _fetch_file(ssh, call.argument)
    theirs.pop("ssh", None)  # Another machine must not choose a command that runs here.
    path = _target(flag)
    old = _settings_in(path) or dict(unconnected.config)
    is_same_farm = old.get("dhost") == theirs["dhost"]
    ours = {key: value for key, value in old.items() if key not in FARMS_KEYS}
    if is_same_farm and "web_url" in old:
        theirs.setdefault("web_url", old["web_url"])
    is_renewal = is_same_farm and _is_login(_settings_in(path))
    data = ready_file(theirs | ours, theirs["token"])
    _save(path, data, keeps_a_copy=path.exists() and not is_renewal)

    for variable in ("SCHEDLOAD_TOKEN", "SLCHOOSED_HOST", "SCHEDLOAD_TLS_CA"):
        if os.environ.get(variable):
            complain("rschedule", f"{variable} is set, and beats what {path} says")
    api = configured_api(theirs["dhost"], None, path, theirs["token"], theirs.get("tls_ca"))
    with closing(api.choosers):
        try:
            welcome = block(api.ask("ping"))["welcome"]
        except UnavailableError as error:
            raise UnavailableError(f"the login is saved, but from this machine {error}") from None
    user, expires = welcome["user"], welcome["expires"]
    if not call.print_json({"user": user, "expires": expires, "file": str(path)}):
        print(printable(f"Logged in as {user} until {show_time(expires)}. Saved {path}."))


def login(call: Call) -> None:
    is_web, is_print = call.values.get("web"), call.values.get("print")
    if is_print and (is_web or call.argument):
        raise UsageError("--print is for this machine, so it takes neither --web nor a host")
    if "owner" in call.values and (is_web or is_print):
        raise UsageError("--owner goes with a host, and with neither --web nor --print")
    if is_web:
        _print_link(call)
    elif is_print:
        _print_file(call)
    elif call.argument:
        _log_in_by_ssh(call)
    else:
        raise UsageError("login needs one of the farm's machines, or --web: rschedule login sim7")
