"""The `slcreds` command: make a farm's credentials, and add, list and revoke tokens."""

from __future__ import annotations

import argparse
import fcntl
import filecmp
import json
import os
import shlex
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from schedload._chooser.auth.certificates import make_certificate, trust_warning
from schedload._chooser.auth.tokens import ROLES, Token, mint, read_tokens, write_tokens
from schedload._chooser.config import read_settings
from schedload._cli.table import print_table
from schedload._config.settings import (
    SYSTEM_CONFIG_DIR,
    find_config,
    read_client_config,
    resolve_port,
)
from schedload._model.addresses import format_address, parse_choosers
from schedload._model.errors import RefusedError, UsageError, suggestion
from schedload._model.fields import parse_hostname
from schedload._model.text import parse_name
from schedload._system import program
from schedload._system.files import PRIVATE, PUBLIC, ids_of, replace_file

PROGRAM = "slcreds"


def _parser() -> argparse.ArgumentParser:
    parser = program.argument_parser(
        PROGRAM,
        "Make a farm's certificate, tokens and configuration files, and manage its tokens.\n\n"
        "  init DIR      write everything into DIR, for the choosers named by --dhost\n"
        "  add NAME      print a new token, or write it with --output\n"
        "  list          show the tokens\n"
        "  revoke NAME   withdraw a token; its connections close within a second\n\n"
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
    add("--shared", action="store_true", help="add: a user token that trusts the stated user name")
    add("--output", metavar="FILE", help="add: write a ready configuration file with the token")
    add("--json", action="store_true", help="list: print JSON")
    return parser


def _yaml(heading: str, values: dict[str, Any]) -> bytes:
    return f"# {heading}\n{yaml.safe_dump(values, sort_keys=False)}".encode()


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
    minted = {
        "reporter": mint("reporters", "reporter"),
        "client": mint("users", "user", shared=True),
        "admin": mint("admin", "admin"),
    }
    chooser = {
        "listen": ["0.0.0.0", "::"],
        "port": addresses[0][1],
        "tls_cert": "chooser.crt",
        "tls_key": "chooser.key",
        "tokens_file": "tokens.json",
    }
    files = {
        "chooser.yaml": (_yaml("For each chooser.", chooser), PUBLIC),
        "chooser.crt": (certificate, PUBLIC),
        "chooser.key": (key, PRIVATE),
    }
    if authority:
        files["ca.crt"] = (authority, PUBLIC)
    for name, heading, mode in (
        ("reporter", "For each host. Keep it from users.", PRIVATE),
        ("client", "For everyone who may use the farm.", PUBLIC),
        ("admin", "For administrators: rschedule --config admin.yaml", PRIVATE),
    ):
        values = {
            "dhost": [format_address(address) for address in addresses],
            "tls_ca": "ca.crt" if authority else "system",
            "token": minted[name][0],
        }
        files[f"{name}.yaml"] = (_yaml(heading, values), mode)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name, (data, mode) in files.items():
        replace_file(folder / name, data, mode=mode)
    write_tokens(str(folder / "tokens.json"), [token for _, token in minted.values()])
    word = shlex.quote(str(folder))
    print(
        f"Wrote {folder}. Keep it safe. With a copy of it on each machine, run as root:\n"
        f"  slsetup chooser {word}    on each chooser\n"
        f"  slsetup host {word}       on each host\n"
        f"  slsetup client {word}     where people only type commands"
    )


def _tokens_file(flags: argparse.Namespace) -> str:
    daemon_flags = argparse.Namespace(
        config=flags.config, listen=None, port=None, state_dir=None, insecure=True
    )
    path = read_settings(daemon_flags).tokens_file
    if path is None:
        raise UsageError("the chooser's configuration names no tokens_file; give it with --config")
    return path


@contextmanager
def _editing(path: str) -> Iterator[list[Token]]:
    folder = os.open(Path(path).resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # Without it, one of two simultaneous edits is lost.
        tokens = read_tokens(path) if os.path.exists(path) else []
        yield tokens
        write_tokens(path, tokens)
    finally:
        os.close(folder)


def _write_ready_file(flags: argparse.Namespace, token: Token, secret: str) -> None:
    """A personal client.yaml hides the site's, so it needs all of that one's settings."""
    output = Path(flags.output)
    if os.path.lexists(output):
        raise RefusedError(f"{output} exists, and add never overwrites a file")
    site = Path(str(find_config("chooser.yaml", flags.config))).with_name("client.yaml")
    values = read_client_config(str(site))
    values.pop("token_file", None)
    if Path(values.get("tls_ca", "")).parent == site.absolute().parent:
        # Users cannot read a farm's directory, but slsetup gives them its certificate.
        installed = Path(SYSTEM_CONFIG_DIR, Path(values["tls_ca"]).name)
        if installed.exists() and filecmp.cmp(installed, values["tls_ca"], shallow=False):
            values["tls_ca"] = str(installed)
        else:
            program.complain(PROGRAM, f"{output} names {values['tls_ca']}, which they must reach")
    owner = ids_of(token.name) if token.is_personal else None
    data = _yaml("This has a token. Keep it from others.", values | {"token": secret})
    try:
        replace_file(output, data, mode=PRIVATE, owner=owner)
    except OSError as error:
        raise RefusedError(f"cannot write {output}: {error.strerror}") from None


def _add(flags: argparse.Namespace) -> None:
    if flags.host and flags.role != "reporter":
        raise UsageError("--host is for --role reporter")
    if flags.shared and flags.role != "user":
        raise UsageError("--shared is for --role user")
    host = flags.host and parse_hostname(flags.host, "--host")
    name = parse_name(flags.name, "a token's name")
    secret, token = mint(name, flags.role, host=host, shared=flags.shared)
    with _editing(_tokens_file(flags)) as tokens:
        if any(other.name == name for other in tokens):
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
        program.complain(PROGRAM, f"a shared token no longer works for {name}; {step}")


def _revoke(flags: argparse.Namespace) -> None:
    with _editing(_tokens_file(flags)) as tokens:
        names = [token.name for token in tokens]
        if flags.name not in names:
            raise RefusedError(f"no token is named {flags.name}{suggestion(flags.name, names)}")
        tokens[:] = [token for token in tokens if token.name != flags.name]


def _list(flags: argparse.Namespace) -> None:
    columns = ("name", "role", "host", "shared", "created")
    rows = [
        {column: getattr(token, column) for column in columns}
        for token in read_tokens(_tokens_file(flags))
    ]
    if flags.json:
        print(json.dumps(rows))
    else:
        shown = (row | {"shared": "yes" if row["shared"] else None} for row in rows)
        print_table(list(map(str.upper, columns)), (list(row.values()) for row in shown))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse_intermixed_args(argv)
    if (flags.name is None) != (flags.command == "list"):
        parser.error("list takes no argument, init a folder, and add and revoke a token's name")
    command = {"init": _init, "add": _add, "list": _list, "revoke": _revoke}[flags.command]
    return program.exit_status(PROGRAM, lambda: command(flags))
