"""The program that `slsetup ssh` runs on each host. A file's name is below the host's folder."""

import hashlib
import os
import pwd
import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from schedload._jobs.wrapper import calls, setup_releases, setup_services
from schedload._jobs.wrapper import setup_home as home
from schedload._jobs.wrapper.frames import CHUNK, ErrandFailed
from schedload._jobs.wrapper.processes import read_proc
from schedload._jobs.wrapper.setup_home import FOLDER, HOSTNAME, RELEASES

# Random text, by which hosts are known to share a home.
_HOME_ID = home.HOME / home.TOP / "home-id"
_CONNECT_SECONDS = 5
_PORTS_TRIED = 100
_LOG_BYTES, _LOG_LINES = 8192, 4
_PREFLIGHT, _CHECK_SECONDS = "schedload._setup.over_ssh.preflight", 50
# The files that slsetup has made, but for the settings, which the user may have edited.
_OURS = """
    ca.crt chooser.crt chooser.key tokens.json tokens.json.lock client.yaml invitation.yaml
    farm.json admin.token client.token owner.token reporter.token
    slchoosed.log* slreportd.log* rweb.log* spool.log* keeper.log* .*.new
"""


def describe() -> "dict[str, Any]":
    """This changes nothing."""
    if os.uname().sysname != "Linux":
        raise ErrandFailed(f"it runs {os.uname().sysname}, and a farm's host needs Linux")
    config = os.environ.get("XDG_CONFIG_HOME") or home.HOME / ".config"
    state = Path(os.environ.get("XDG_STATE_HOME") or home.HOME / ".local/state")
    waiting = (state / "schedload/spool" / HOSTNAME.lower() / "waiting").glob("*")
    # The address by which this login came, and then the others.
    addresses = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    works, said = home.run("hostname", "-I")
    return {
        "hostname": HOSTNAME,
        # Containers may share a kernel and a name.
        "identity": (read_proc("sys/kernel/random/boot_id"), os.stat(home.HOME)[1:3]),
        "has_folder": FOLDER.exists(),
        "user": pwd.getpwuid(os.getuid()).pw_name,
        "folder": str(FOLDER),
        "config": os.path.join(config, "schedload"),
        "addresses": addresses + (said.split() if works else []),
        "has_rsync": bool(shutil.which("rsync")),
        "submissions": len(list(waiting)),
    }


def make_folder() -> str:
    """Return the home's id."""
    _HOME_ID.parent.parent.mkdir(parents=True, exist_ok=True)
    _HOME_ID.parent.mkdir(0o700, exist_ok=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        _HOME_ID.symlink_to(os.urandom(8).hex())  # Unlike a file, a link is made whole at once.
    return os.readlink(_HOME_ID)


def read_file(name: str) -> "bytes | None":
    return home.read(FOLDER / name)


def any_record(name: str) -> "bytes | None":
    """This host's, or else that of another which has this home."""
    return next(filter(None, map(home.read, [FOLDER / name, *home.HOSTS.glob("*/" + name)])), None)


def write_files(files: "dict[str, bytes | None]") -> None:
    """In order, and for this user alone. None removes the file."""
    for name, data in files.items():
        if data is None:
            home.unlink(FOLDER / name)
        else:
            home.write(FOLDER / name, data)


def log_of(daemon: str) -> str:
    with suppress(OSError), open(FOLDER / f"{daemon}.log", "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_BYTES))
        return home.last_lines(file.read().decode(errors="replace"), _LOG_LINES)
    return ""


def free_port(first: int, taken: "list[int]") -> int:
    for port in range(first, min(first + _PORTS_TRIED, 65536)):
        with suppress(OSError), socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("", port))
            if port not in taken:
                return port
    raise ErrandFailed(f"it has no free port from {first} on; name another with --port")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def try_chooser(
    names: "list[str]", port: int, certificate: str, hello: bytes
) -> "tuple[str | None, str]":
    """The first of these names that leads to the chooser, or else None and why none does."""
    context = ssl.create_default_context(cadata=certificate)

    def problem(name: str) -> str:
        try:
            with socket.create_connection((name, port), _CONNECT_SECONDS) as plain:  # noqa: SIM117
                with context.wrap_socket(plain, server_hostname=name) as chooser:
                    chooser.sendall(hello)  # Otherwise it reports a peer that distrusts it.
                    chooser.recv(CHUNK)
        except (OSError, ValueError) as error:
            return f"{name}: {getattr(error, 'strerror', None) or error}"
        return ""

    pool, problems = ThreadPoolExecutor(len(names)), []
    answers = pool.map(problem, names)
    pool.shutdown(wait=False)
    for name in names:
        problems.append(next(answers))
        if not problems[-1]:
            return name, ""
    return None, "; ".join(problems)


def try_login(ssh: "list[str]", options: "list[str]", route: str) -> str:
    """Why this host cannot log in there without an agent. Like `--via`, it may need its own ssh."""
    if not all(os.path.exists(word) for word in ssh if os.path.isabs(word)):
        ssh = ["ssh"]
    if os.path.basename(ssh[0]) != "ssh":
        options = []
    works, said = home.run(*ssh, *options, route, "true", variables={"SSH_AUTH_SOCK": ""})
    return "" if works else home.last_lines(said) or "the login failed"


def start(release: str, daemons: "dict[str, list[str]]", reads: "list[str]") -> "tuple[str, bool]":
    settings = hashlib.sha256(ascii(list(map(read_file, reads))).encode()).hexdigest()
    return setup_services.start(RELEASES / release, daemons, settings)


def check(release: str, daemons: "dict[str, list[str]]") -> "str | None":
    """Refuse daemons that could not start, before any is stopped. Return the present release."""
    unset = dict.fromkeys(setup_services.OVERRIDING, "")
    for name, words in daemons.items():
        argv = RELEASES / release / "bin/python", "-Im", _PREFLIGHT, name, "--config", FOLDER
        works, said = home.run(*argv, *words, seconds=_CHECK_SECONDS, variables=unset)
        if not works:
            raise ErrandFailed(f"{home.last_lines(said)}; mend that, and run this again")
    link = FOLDER / "release"
    return os.path.basename(os.readlink(link)) if link.exists() else None


def stop_sharing_logins() -> None:
    """The ssh connections that jobs have left open end once nothing uses them."""
    for parent in {os.environ.get("XDG_RUNTIME_DIR") or "/tmp", "/tmp"}:
        for path in Path(parent, f"schedload-{os.getuid()}").glob("*"):
            with suppress(OSError):
                if path.is_socket() and path.lstat().st_uid == os.getuid():
                    home.run("ssh", "-F", os.devnull, "-S", path, "-O", "stop", "any")


def remove(purges: bool) -> bool:
    """Say whether this was the last host of its home."""
    setup_services.stop()
    stop_sharing_logins()
    was_last = setup_releases.uninstall()
    for path in [path for pattern in _OURS.split() for path in FOLDER.glob(pattern)]:
        path.unlink()
    if purges and FOLDER.exists():
        shutil.rmtree(FOLDER)
    if was_last:
        home.unlink(_HOME_ID)
    for folder in (FOLDER, home.HOSTS, home.HOSTS.parent):
        with suppress(OSError):
            folder.rmdir()
    return was_last


def main() -> None:
    calls.serve(
        *(describe, make_folder, read_file, write_files, log_of, any_record),
        *(free_port, is_listening, try_chooser, try_login, check, start, remove),
        *(setup_releases.choose_python, setup_releases.claim, setup_releases.prune),
        *(setup_releases.install, setup_releases.install_from_index, setup_releases.switch_to),
    )
