"""The `slcreds` command: make a farm's credentials, and add, list and revoke tokens."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from schedload._chooser.auth.certificates import make_certificate, trust_warning
from schedload._chooser.auth.tokens import (
    ROLES,
    Token,
    editing,
    mint,
    read_tokens,
    today,
)
from schedload._chooser.config import read_settings
from schedload._config.ready_file import ready_file
from schedload._config.settings import find_config, read_client_config, resolve_port
from schedload._model.addresses import parse_choosers
from schedload._model.errors import Error, RefusedError, UsageError, suggestion, without_secrets
from schedload._model.fields import parse_hostname
from schedload._model.text import counted, parse_name, printable
from schedload._setup.credentials import VOUCH_ONLY, new_farm
from schedload._setup.slcreds_farm import ask_farm, left_by, logins
from schedload._system import program
from schedload._system.files import PRIVATE, ids_of, names_a_folder, replace_file
from schedload._views.columns import Layout, named

PROGRAM = "slcreds"


def _parser() -> argparse.ArgumentParser:
    parser = program.argument_parser(
        PROGRAM,
        "Make a farm's certificate, tokens and configuration files, and manage its tokens.\n\n"
        "  init DIR      write everything into DIR, for the choosers named by --dhost\n"
        "  add NAME      print a new token, or write it with --output\n"
        "  list          show the tokens, and people's logins\n"
        "  revoke NAME   withdraw a token, a login, or all the logins of a user\n\n"
        "add, list and revoke work on the tokens_file that the chooser's --config names.",
        f"{PROGRAM} init farm --dhost chooser1,chooser2",
    )
    add = parser.add_argument
    add("command", choices=("init", "add", "list", "revoke"))
    add("name", nargs="?", metavar="DIR|NAME")
    add("--cert", metavar="FILE", help="init: the site's own certificate, instead of a new one")
    add("--key", metavar="FILE", help="init: its key")
    add("--ca", metavar="FILE", help="init: what signed it (default: the system's authorities)")
    add("--role", choices=ROLES, default="user", help="add: the token's role (default user)")
    add("--host", metavar="NAME", help="add: the only host that a reporter token may report as")
    add("--shared", action="store_true", help="add: a user token for everyone, like `users`")
    add("--output", metavar="FILE", help="add: write a ready configuration file with the token")
    add("--json", action="store_true", help="list: print JSON")
    return parser


def _certificate(flags: argparse.Namespace, hosts: list[str]) -> tuple[bytes, bytes, bytes | None]:
    """The certificate, its key, and what clients trust; None for the system's authorities."""
    if not (flags.cert or flags.key or flags.ca):
        certificate, key = make_certificate(hosts)
        return certificate, key, certificate
    if not (flags.cert and flags.key):
        raise UsageError("a site's own certificate needs both --cert and --key")
    if warning := trust_warning(flags.cert, flags.key, flags.ca or "system", hosts):
        program.complain(PROGRAM, f"warning: {warning}")
    authority = Path(flags.ca).read_bytes() if flags.ca else None
    return Path(flags.cert).read_bytes(), Path(flags.key).read_bytes(), authority


def _init(flags: argparse.Namespace) -> None:
    folder = Path(flags.name)
    if folder.exists() and any(folder.iterdir()):
        raise RefusedError(f"{folder} is not empty; init never overwrites credentials")
    port = resolve_port({}, flags.port)
    dhost = flags.dhost or os.environ.get("SLCHOOSED_HOST") or socket.gethostname()
    addresses = parse_choosers(dhost, port)
    certificate, key, authority = _certificate(flags, [host for host, _ in addresses])
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name, (data, mode) in new_farm(addresses, certificate, key, authority).items():
        replace_file(folder / name, data, mode=mode)
    word = shlex.quote(str(folder))
    print(
        f"Wrote {folder}. Keep it safe. With a copy of it on each machine, run as root:\n"
        f"  slsetup chooser {word}          on each chooser\n"
        f"  slsetup host {word}             on each host\n"
        f"  slsetup client {word} --vouch   on each login machine\n"
        "On any other machine, people run `rschedule login HOST`."
    )


def _tokens_file(flags: argparse.Namespace) -> str:
    daemon_flags = argparse.Namespace(
        config=flags.config, listen=None, port=None, state_dir=None, insecure=True
    )
    path = read_settings(daemon_flags).tokens_file
    if path is None:
        raise UsageError("the chooser's configuration names no tokens_file; give it with --config")
    return path


def _write_ready_file(flags: argparse.Namespace, token: Token, secret: str) -> None:
    """A personal client.yaml hides the site's, so it needs all of that one's settings."""
    output = Path(flags.output)
    if os.path.lexists(output):
        raise RefusedError(f"{output} exists, and add never overwrites a file")
    if names_a_folder(flags.output):
        raise UsageError(f"{flags.output} names a folder; --output needs the name of a file")
    site = Path(str(find_config("chooser.yaml", flags.config))).with_name("client.yaml")
    values = read_client_config(str(site)) | (VOUCH_ONLY if token.role == "voucher" else {})
    owner = ids_of(token.name) if token.is_personal else None
    try:
        replace_file(output, ready_file(values, secret), mode=PRIVATE, owner=owner)
    except OSError as error:
        raise RefusedError(f"cannot write {output}: {error.strerror}") from None


def _add(flags: argparse.Namespace) -> None:
    if flags.host and flags.role != "reporter":
        raise UsageError("--host is for --role reporter")
    if flags.shared and flags.role != "user":
        raise UsageError("--shared is for --role user")
    host = flags.host and parse_hostname(flags.host, "--host")
    name = parse_name(flags.name, "a token's name")
    if without_secrets(name) != name:
        raise UsageError("that looks like a token; add takes a name, and makes the token")
    secret, token = mint(name, flags.role, host=host, shared=flags.shared)
    with editing(_tokens_file(flags)) as tokens:
        if any(other.name == name and not other.revoked for other in tokens):
            raise RefusedError(f"there is a token named {name}; revoke it first")
        if flags.output:
            _write_ready_file(flags, token, secret)
        tokens.append(token)
    if not flags.output:
        print(secret)
    if token.is_personal:
        step = (
            f"save {flags.output} as their ~/.config/schedload/client.yaml"
            if flags.output
            else "put this one in their SCHEDLOAD_TOKEN. With --output FILE, add writes their"
            " client.yaml instead"
        )
        program.complain(PROGRAM, f"a shared token or a login no longer works for {name}; {step}")


def _warn(text: str) -> None:
    program.complain(PROGRAM, text)


def _logins(flags: argparse.Namespace) -> list[dict[str, Any]] | None:
    """None if no chooser could be asked."""
    try:
        return ask_farm(flags, _warn, logins)
    except Error as error:
        _warn(f"the chooser keeps the logins, and could not be asked for them: {error}")
        return None


def _logins_meant(flags: argparse.Namespace, token_names: list[str]) -> list[str]:
    """The names of a user's logins, or the one login that has this name."""
    name, rows = flags.name, _logins(flags)
    if rows is None and re.fullmatch("login-[0-9a-f]{10}", name):
        return [name]
    if meant := [row["name"] for row in rows or () if name in (row["name"], row["user"])]:
        return meant
    known = [*token_names, *(row[key] for row in rows or () for key in ("name", "user"))]
    raise RefusedError(f"no token is named {name}{suggestion(name, known)}")


def _say_what_is_left(flags: argparse.Namespace, user: str) -> None:
    try:
        lines = ask_farm(flags, _warn, lambda api: left_by(api, user))
    except Error as error:
        _warn(f"any jobs, holds and reservations of {user} stay, and could not be listed: {error}")
        _warn("`rschedule ps holds reservations` shows them")
    else:
        if lines:
            print(printable(f"{user} still has these. An administrator ends them as shown."))
        for line in lines:
            print("  " + printable(line))


def _revoke(flags: argparse.Namespace) -> None:
    name = flags.name
    with editing(_tokens_file(flags)) as tokens:
        live = [token for token in tokens if not token.revoked]
        if meant := [token for token in live if token.name == name]:
            tokens[:] = [one.as_revoked() if one in meant else one for one in tokens]
        else:
            names = _logins_meant(flags, [token.name for token in live])
            tokens += (Token(one, "user", "", today()).as_revoked() for one in names)
    if any(token.is_personal for token in meant):
        print(printable(f"Revoked {name}. No token stands for that name until you add one."))
        _say_what_is_left(flags, name)
    elif meant or names == [name]:
        print(printable(f"Revoked {name}."))
    else:
        print(printable(f"Revoked {counted(len(names), 'login')}. {name} may log in again."))
        _say_what_is_left(flags, name)


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(moment))


def _list(flags: argparse.Namespace) -> None:
    columns = ("name", "role", "host", "shared", "created")
    rows: list[dict[str, Any]] = [
        {column: getattr(token, column) for column in columns}
        | {"user": token.name if token.is_personal else None, "expires": None}
        for token in read_tokens(_tokens_file(flags))
        if not token.revoked
    ]
    for login in _logins(flags) or ():
        role, created = "admin" if login["admin"] else "user", _date(login["created"])
        values = login["name"], role, login["origin"], False, created
        more = {"user": login["user"], "expires": login["expires"]}
        rows.append(dict(zip(columns, values, strict=True)) | more)
    if flags.json:
        print(json.dumps(rows))
        return
    for row in rows:
        row["shared"] = "yes" if row["shared"] else None
        row["expires"] = row["expires"] and _date(row["expires"])
    layout = Layout(named(*columns, "user", "expires"))
    layout.add(rows)
    print(*layout.take(), sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse_intermixed_args(argv)
    if (flags.name is None) != (flags.command == "list"):
        parser.error("list takes no argument, init a folder, and add and revoke a token's name")
    command = {"init": _init, "add": _add, "list": _list, "revoke": _revoke}[flags.command]
    return program.exit_status(PROGRAM, lambda: command(flags))
