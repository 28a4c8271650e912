"""Hosts that share no directory with the submitter, or with each other."""

import os
import subprocess
from pathlib import Path

from tests.jobs.watching import script


def write(files, top="."):
    for name, text in files.items():
        (path := Path(top, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, errors="surrogateescape")


def read(top="."):
    return {
        str(path.relative_to(top)): path.read_text(errors="surrogateescape")
        for path in Path(top).rglob("*")
        if path.is_file() and ".git" not in path.parts
    }


def git(*words, cwd=None):
    subprocess.run(["git", *words], cwd=cwd, check=True, capture_output=True)


class Separate:
    """Each host has a state directory of its own, and a login that prints a banner.

    Its ssh notes each command and counts the bytes that go to a host. It cannot reach HOST while
    the file `down-HOST` is there, and runs `before-HOST` there first.
    """

    def __init__(self, folder):
        self.folder, ssh = folder, os.environ["SCHEDLOAD_SSH"]
        text = f"""
        cd {folder}
        [ -e down-$1 ] && {{ echo "ssh: connect to host $1 port 22: No route" >&2; exit 255; }}
        printf '%s\\n' "$1 $2" >> commands
        there="echo Welcome; export XDG_STATE_HOME={folder}/$1-state; $(cat before-$1 2>/dev/null)"
        if [ -e sent ]; then
            exec bash -c 'exec "$@" < <(tee -a sent)' - {ssh} "$1" "$there
$2"
        fi
        exec {ssh} "$1" "$there
$2"
        """
        self.ssh = str(script(folder / "separate-ssh", text))

    def store(self, host):
        return self.folder / f"{host}-state/schedload/sync"

    def copies(self, host):
        return sorted(self.store(host).glob("copies/*"))

    def rsyncs(self):
        lines = (self.folder / "commands").read_text().splitlines()
        return sorted(line.split()[0] for line in lines if "rsync --server" in line)

    def bytes_sent(self, action):
        (sent := self.folder / "sent").write_bytes(b"")
        action()
        return sent.stat().st_size
