"""For `slsetup ssh`: installing a release beside the earlier ones, and removing those not in use.

A release is a virtual environment. A host's link `release` leads to its current one, and its folder
`uses` names each one that it may still be running.
"""

import errno
import hashlib
import io
import os
import shlex
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from schedload._jobs.wrapper import setup_home as home
from schedload._jobs.wrapper.frames import ErrandFailed
from schedload._jobs.wrapper.setup_home import FOLDER, HOSTS, RELEASES

PIP_SECONDS, _CHECK_SECONDS = 600, 60
_OLDEST_PYTHON = 11
_BIN = home.HOME / ".local/bin"
_DESCRIBE = (
    "import os, platform, sys, sysconfig; print(sys.version_info[1],"
    " sysconfig.get_config_var('SOABI'), os.path.realpath(sys.executable),"
    " *platform.libc_ver(), sep='\\n')"
)
_MARK = "# Written by slsetup ssh."
# The link is resolved here, so that a process stays with its release through an upgrade.
# A machine that only shares the home takes the release of any host.
_LAUNCHER = """#!/bin/sh
{mark}
for release in {hosts}/"$(uname -n)"/release {hosts}/*/release; do
  [ -x "$release/bin/python" ] && exec "$(readlink "$release")/bin/{name}" "$@"
done
echo "{name}: schedload is not installed for this machine" >&2
exit 127
"""


def choose_python(abi: str) -> "dict[str, str]":
    """One of that `abi` if there is one, or else the newest. Its `mark` tells builds apart."""
    path, found = os.environ.get("PATH", os.defpath) + os.pathsep + str(_BIN), []
    names = ["python3"] + [f"python3.{minor}" for minor in range(_OLDEST_PYTHON, 30)]
    for program in filter(None, (shutil.which(name, path=path) for name in names)):
        works, said = home.run(program, "-ISc", _DESCRIBE)
        if works:
            minor, its_abi, real = said.split("\n")[:3]
            found.append((its_abi == abi, int(minor), its_abi, real, said))
    _, newest, its_abi, real, said = max(found, default=(False, 0, "", "", ""))
    if newest < _OLDEST_PYTHON:
        raise ErrandFailed(
            f"its newest Python is 3.{newest}; install 3.{_OLDEST_PYTHON} or newer there, in your"
            f" home if need be, and link it as ~/.local/bin/python3.{_OLDEST_PYTHON} or the like"
        )
    mark = hashlib.sha256(os.fsencode(said)).hexdigest()[:8]
    return {"path": real, "abi": its_abi, "version": f"3.{newest}", "mark": mark}


def claim(release: str) -> bool:
    """Keep other hosts from removing it, and say whether it is installed."""
    home.write(FOLDER / "uses" / release, b"")
    return (RELEASES / release).is_dir()


def _unpack(archive: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(archive)) as members:
        needed = sum(one.file_size for one in members.infolist())
        if shutil.disk_usage(str(RELEASES)).free < needed:
            raise OSError(errno.ENOSPC, f"its disk lacks room for {needed // 2**20 + 1} MB")
        members.extractall(folder)


def _fetch(python: str, pip: bytes, requirements: "list[str]", packages: Path) -> None:
    """With the pip that was sent, since a system's Python often has none."""
    tools = packages.parent / "tools"
    _unpack(pip, tools)
    options = "--quiet", "--no-input", "--no-compile", "--no-cache-dir", "--retries=2"
    argv = python, "-m", "pip", "install", *options, "--target", packages, *requirements
    variables = {"PYTHONPATH": str(tools), "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_USER": "0"}
    works, said = home.run(*argv, seconds=PIP_SECONDS, variables=variables)
    shutil.rmtree(tools, ignore_errors=True)
    if not works:
        raise ErrandFailed(
            "this machine's packages do not suit it, and pip could not get others there"
            f" ({home.last_lines(said)}); give it a package index in ~/.config/pip/pip.conf, or run"
            " this from a machine of its platform and Python version"
        )


def _build(
    release: str,
    python: str,
    archives: "dict[str, bytes]",
    check: str,
    add: "Callable[[Path], None]",
) -> str:
    """`add` puts the dependencies in a folder. If the code `check` then fails, return why."""
    draft = home.draft_of(RELEASES / release)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        _unpack(archives["commands"], draft / "bin")
        for command in (draft / "bin").iterdir():
            command.chmod(0o755)
        works, said = home.run(python, "-Im", "venv", "--without-pip", draft)
        if not works:
            raise ErrandFailed(f"`python3 -m venv` failed: {home.last_lines(said)}")
        packages = next(draft.glob("lib/*/site-packages"))
        _unpack(archives["schedload"], packages)
        add(packages)
        works, said = home.run(draft / "bin/python", "-IBc", check, seconds=_CHECK_SECONDS)
        if not works:
            return home.last_lines(said) or "it crashes"
        try:
            draft.rename(RELEASES / release)
        except OSError:
            if not (RELEASES / release).is_dir():  # Or another host of this home was quicker.
                raise
        return ""
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def install(release: str, python: str, archives: "dict[str, bytes]", check: str) -> bool:
    """Return False, and install nothing, if the dependencies that were sent do not work here."""
    return not _build(release, python, archives, check, partial(_unpack, archives["dependencies"]))


def install_from_index(
    release: str, python: str, archives: "dict[str, bytes]", check: str, requirements: "list[str]"
) -> None:
    why = _build(
        release, python, archives, check, partial(_fetch, python, archives["pip"], requirements)
    )
    if why:
        raise ErrandFailed(f"schedload does not run with {python} ({why}); install another Python")


def _is_ours(launcher: Path) -> bool:
    with suppress(OSError), launcher.open("rb") as file:
        return _MARK.encode() in file.read(100)
    return False


def switch_to(release: str, commands: "list[str]") -> "list[str]":
    """Return the commands that ~/.local/bin has from elsewhere, which are left alone."""
    home.link(FOLDER / "release", RELEASES / release)
    foreign = [one for one in commands if os.path.lexists(_BIN / one) and not _is_ours(_BIN / one)]
    for name in set(commands) - set(foreign):
        text = _LAUNCHER.format(mark=_MARK, hosts=shlex.quote(str(HOSTS)), name=name)
        home.write(_BIN / name, os.fsencode(text), 0o755)
    return foreign


def _remove_unused() -> None:
    for release in RELEASES.glob("[!.]*"):
        if not any(HOSTS.glob("*/uses/" + release.name)):
            with suppress(OSError):  # It is renamed first, so that nobody takes half of it.
                release.rename(home.draft_of(release))
            shutil.rmtree(home.draft_of(release), ignore_errors=True)


def prune() -> None:
    """Let go of the earlier releases that no process of this host runs."""
    used = {Path(words[0]).relative_to(RELEASES).parts[0] for words in home.running().values()}
    used.add(os.path.basename(os.readlink(FOLDER / "release")))
    for mark in (FOLDER / "uses").iterdir():
        if mark.name not in used:
            mark.unlink()
    _remove_unused()


def uninstall() -> bool:
    """Say whether this was the last host of its home."""
    home.unlink(FOLDER / "release")
    shutil.rmtree(FOLDER / "uses", ignore_errors=True)
    _remove_unused()
    if any(HOSTS.glob("*/uses/*")):
        return False
    for launcher in filter(_is_ours, _BIN.glob("*")):
        home.unlink(launcher)
    shutil.rmtree(RELEASES, ignore_errors=True)
    return True
