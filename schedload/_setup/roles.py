"""The files that a machine needs for its role, taken from a farm's directory."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from schedload._chooser import config as chooser_config
from schedload._chooser.auth.tokens import Token, read_tokens
from schedload._config import schema
from schedload._config.settings import SYSTEM_CONFIG_DIR, read_client_config
from schedload._model.errors import UsageError
from schedload._model.text import bare_token
from schedload._system import tls
from schedload._system.files import PRIVATE, PROGRAM, PUBLIC
from schedload._web import settings as web_settings
from schedload_agent import _settings as reporter_settings

USER = "schedload"
UNIT_DIR = Path("/etc/systemd/system")


class Daemon(NamedTuple):
    name: str
    user: str = USER
    # Whether its unit has ProtectHome and PrivateTmp.
    hides_homes: bool = False
    # Whether it reads client.yaml.
    is_client: bool = False

    @property
    def user_line(self) -> str:
        """The line of sysusers.d(5) that makes its user."""
        return f'u {self.user} - "schedload daemons"'


DAEMONS = {
    "chooser": Daemon("slchoosed", hides_homes=True),
    "host": Daemon("slreportd"),
    "web": Daemon("rweb", "schedload-web", hides_homes=True, is_client=True),
    "client": None,
    # A client with --vouch.
    "voucher": Daemon("slreportd"),
}
_REPORTER_FILE = Path(SYSTEM_CONFIG_DIR, "reporter.yaml")


class File(NamedTuple):
    path: Path
    data: bytes
    mode: int
    # Whether the daemon must restart when it changes.
    restarts: bool = False
    # A PRIVATE file belongs to its daemon's user. None means root.
    owner: str | None = None
    # The contents of the chooser's tokens_file, which is merged and never replaced.
    tokens: list[Token] | None = None


# A path that a configuration file names, or None, and the mode that it needs.
Named = Iterator[tuple[Any, int]]


def _named_by_connection(farm: Path, name: str, values: dict[str, Any], mode: int) -> Named:
    if not values.get("dhost"):
        raise UsageError(f"{farm / name} names no chooser in dhost")
    yield farm / name, mode
    yield values.get("token_file"), mode
    yield (authority := values.get("tls_ca")), PUBLIC
    if _is_in(farm, authority):
        tls.client_context(str(authority))


def _named_by_client(farm: Path) -> Named:
    values = read_client_config(str(farm / "client.yaml"))
    return _named_by_connection(farm, "client.yaml", values, PUBLIC)


def _named_by_reporter(farm: Path) -> Named:
    values = schema.load(str(farm / "reporter.yaml"), reporter_settings.FILE)
    yield from _named_by_connection(farm, "reporter.yaml", values, PRIVATE)
    for sensor in values.get("sensors", {}).values():
        yield sensor["command"][0], PROGRAM


def _token_in(values: dict[str, Any]) -> str | None:
    path = values.get("token_file")
    is_in_file = path and not values.get("token") and os.path.isfile(path)
    return bare_token(Path(str(path)).read_text()) if is_in_file else values.get("token")


def _named_by_voucher(farm: Path) -> Named:
    path, hosts_file = farm / "voucher.yaml", farm / "reporter.yaml"
    if not path.exists():
        raise UsageError(f"{farm} has no voucher.yaml; {_how_to_make_voucher(farm)}")
    values = schema.load(str(path), reporter_settings.FILE)
    of_hosts = schema.load(str(hosts_file), reporter_settings.FILE) if hosts_file.exists() else {}
    token = _token_in(values)
    if not values.get("vouch_only") or (token and token == _token_in(of_hosts)):
        problem = f"{path} must have `vouch_only: true`, and a token that is not the hosts'"
        raise UsageError(f"{problem}; remove it, and {_how_to_make_voucher(farm)}")
    return _named_by_connection(farm, "voucher.yaml", values, PRIVATE)


def _how_to_make_voucher(farm: Path) -> str:
    word, output = shlex.quote(str(farm)), shlex.quote(str(farm / "voucher.yaml"))
    return (
        "to make one, run\n"
        f"  slcreds --config {word} add vouchers --role voucher --output {output}\n"
        "and then `slsetup chooser` again on each chooser, with that directory. Or run the same"
        " `add` on the chooser, without --config, and copy the file here"
    )


def is_host(below_root: Callable[[Path], Path]) -> bool:
    """Whether the machine has a reporter that does more than vouch."""
    if (path := below_root(_REPORTER_FILE)).exists():
        return not schema.load(str(path), reporter_settings.FILE).get("vouch_only")
    return (below_root(UNIT_DIR) / "slreportd.service").is_file()


def _named_by_chooser(farm: Path) -> Named:
    get = schema.load(str(farm / "chooser.yaml"), chooser_config.FILE).get
    yield from [(farm / "chooser.yaml", PUBLIC), (get("tls_cert"), PUBLIC)]
    yield from [(get("tls_key"), PRIVATE), (get("tokens_file"), PRIVATE)]
    if etcd := get("etcd"):
        yield from [(etcd.ca, PUBLIC), (etcd.cert, PUBLIC)]
        yield from [(etcd.key, PRIVATE), (etcd.password_file, PRIVATE)]
    if _is_in(farm, get("tls_cert")) and _is_in(farm, get("tls_key")):
        tls.server_context(get("tls_cert", ""), get("tls_key", ""))


def _tokens_in(farm: Path, path: Path) -> list[Token] | None:
    """None unless this is the chooser's tokens_file."""
    named = schema.load(str(farm / "chooser.yaml"), chooser_config.FILE).get("tokens_file")
    return read_tokens(named) if named and Path(named) == path else None


def _named_by_web(farm: Path) -> Named:
    web_settings.check_extra()
    if not os.path.lexists(path := farm / "web.yaml"):
        return
    web_settings.read_settings(str(path))
    get = schema.load(str(path), web_settings.FILE).get
    # web.yaml is private, because with `public` it may hold a token.
    yield from [(path, PRIVATE), (get("tls_cert"), PUBLIC), (get("tls_ca"), PUBLIC)]
    for key in ("tls_key", "token_file"):
        # Installing another role's secret for rweb would change its owner to rweb's user.
        if _is_in(farm, get(key)) and not Path(get(key, "")).name.startswith("web."):
            raise UsageError(f"{path}: {key} must be a file of rweb's own, named web.SOMETHING")
        yield get(key), PRIVATE
    if _is_in(farm, get("tls_cert")) and _is_in(farm, get("tls_key")):
        tls.server_context(get("tls_cert", ""), get("tls_key", ""))


# For each role, the file that a farm's directory must have, and all the files that it needs.
_OWN_FILES = {
    "chooser": ("chooser.yaml", _named_by_chooser),
    "host": ("reporter.yaml", _named_by_reporter),
    "web": ("client.yaml", _named_by_web),
    "client": ("client.yaml", _named_by_client),
    "voucher": ("client.yaml", _named_by_voucher),
}


def _is_in(farm: Path, path: str | Path | None) -> bool:
    """Whether `path` is in the farm's directory. The site itself installs any other file."""
    return bool(path) and Path(os.path.normpath(path or "")).is_relative_to(farm)


def farm_files(role: str, folder: str) -> list[File]:
    """The configuration files, checked, and the files in `folder` that they name."""
    farm, files, daemon = Path(folder).resolve(), {}, DAEMONS[role]
    # Every machine gets the client's files, so that `rschedule` works there.
    for one in ("client", role):
        name, named = _OWN_FILES[one]
        try:
            if not (farm / name).exists():
                problem = f"it has no {name}" if farm.is_dir() else "there is no such directory"
                raise UsageError(
                    f"{folder} is not a farm's directory: {problem}; `slcreds init` makes one"
                )
            for path, mode in named(farm):
                if _is_in(farm, path):
                    target = SYSTEM_CONFIG_DIR / Path(os.path.normpath(path)).relative_to(farm)
                    if one == "voucher" and path == farm / "voucher.yaml":
                        target = _REPORTER_FILE
                    is_read = daemon is not None and (one == role or daemon.is_client)
                    tokens = _tokens_in(farm, Path(path)) if one == "chooser" else None
                    # The chooser reads its tokens again when they change.
                    restarts = is_read and tokens is None
                    owner = daemon.user if daemon and mode == PRIVATE else None
                    data = Path(path).read_bytes()
                    files[target] = File(target, data, mode, restarts, owner, tokens)
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    return list(files.values())


def unit_file(program: Path) -> File:
    """The unit of the daemon at this path."""
    if re.search(r"""[\x00-\x1f\x7f"'\\$]""", str(program)):
        raise UsageError(f"systemd cannot start {program}; install schedload at a plainer path")
    name, word = f"{program.name}.service", os.fsencode(program).replace(b"%", b"%%")
    shipped = Path(__file__).with_name("units").joinpath(name).read_bytes()
    line = b'ExecStart="%s"' % word if b" " in word else b"ExecStart=" + word
    return File(UNIT_DIR / name, re.sub(rb"ExecStart=.*", line, shipped), PUBLIC, restarts=True)


def first_boot_files(role: str, daemon: Daemon, files: list[File]) -> list[File]:
    """An image has no user yet, so systemd makes it when the image boots, and sets the owners."""
    owners = "".join(
        f'z "{file.path}" {file.mode:04o} {file.owner}\n' for file in files if file.owner
    )
    return [
        File(Path(f"/etc/sysusers.d/{daemon.user}.conf"), f"{daemon.user_line}\n".encode(), PUBLIC),
        File(Path(f"/etc/tmpfiles.d/schedload-{role}.conf"), os.fsencode(owners), PUBLIC),
    ]
