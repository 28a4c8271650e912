"""For `slsetup ssh`: its places in a host's home, and its plumbing there."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from schedload._jobs.wrapper.processes import read_proc

HOME = Path(os.path.expanduser("~"))
# Below the home. Hosts that share the home share the releases, and each has a folder of its own.
TOP = ".local/share/schedload"
RELEASES, HOSTS = HOME / TOP / "releases", HOME / TOP / "hosts"
HOSTNAME = socket.gethostname()
FOLDER = HOSTS / HOSTNAME
_COMMAND_SECONDS = 30


def read(path: Path) -> "bytes | None":
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def draft_of(path: Path) -> Path:
    """Another host may be writing the same file."""
    return path.with_name(f".{path.name}.{HOSTNAME}.new")


def write(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace the file at once, unless it has this data already."""
    if read(path) == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        unlink(draft)


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unlink(draft_of(path))
    draft_of(path).symlink_to(target)
    draft_of(path).replace(path)


def unlink(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.unlink()


def run(
    *argv: object,
    data: bytes = b"",
    seconds: float = _COMMAND_SECONDS,
    variables: "dict[str, str] | None" = None,
) -> "tuple[bool, str]":
    """Whether it succeeded, with its stdout if so and its stderr if not."""
    pipe, words = subprocess.PIPE, list(map(str, argv))
    environment = dict(os.environ, **variables or {})
    try:
        done = subprocess.run(
            words, input=data, stdout=pipe, stderr=pipe, timeout=seconds, env=environment
        )
    except OSError as error:
        return False, f"cannot run {words[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return False, f"{words[0]} did not end in {seconds:g} s"
    return not done.returncode, os.fsdecode(done.stderr if done.returncode else done.stdout)


def last_lines(text: str, count: int = 1) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


def running() -> "dict[int, list[str]]":
    """By PID, the arguments of this user's processes that run from one of the releases."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        words = os.fsdecode(read_proc(pid + "/cmdline")).split("\0")
        with suppress(OSError):
            if RELEASES in Path(words[0]).parents and os.stat("/proc/" + pid).st_uid == os.getuid():
                found[int(pid)] = words
    return found
