"""`rschedule ssh-config`, and the `ssh-pick` that its block has ssh run.

ssh cannot take a host name from a command. So a `Match exec` runs `ssh-pick`, which writes the name
to a file, and an `Include` reads that. The file is also a lock: it can be made only while it does
not exist, and its last line has the ssh that read it remove it. So each of several logins at once
reads its own choice.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from contextlib import suppress
from time import monotonic, sleep

from schedload._cli.call import Call, WaitLine
from schedload._client.blocking import block
from schedload._model.errors import RefusedError, UsageError
from schedload._model.fields import parse_address, parse_hostname
from schedload._model.text import printable
from schedload._model.units import brief
from schedload._system.program import complain
from schedload._system.ssh.options import settings_for, version_of
from schedload._system.ssh.own_farm import destination_of

# How long a chooser has to answer. It is short, since a person is waiting for their login.
_CHOOSER_SECONDS = 3
# A choice that is still there after this long belongs to an ssh that was killed.
_ABANDONED_SECONDS = 3
_POLL_SECONDS = 0.005
# No quoting carries these through every version of ssh and every login shell.
_UNQUOTABLE = "\"'\\`$%#!"
_FLAGS_FOR_VARIABLES = {
    "SLCHOOSED_HOST": "dhost",
    "SLCHOOSED_PORT": "port",
    "SCHEDLOAD_CONFIG": "config",
}


def _escaped(word: str) -> str:
    """`ssh-pick` reads its words as a URL's are read. ssh takes %% for %."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and chr(byte) not in _UNQUOTABLE else f"%%{byte:02X}"
        for byte in os.fsencode(word)
    )


def _checked_path(path: str, what: str) -> str:
    if not path.isprintable() or not set(path).isdisjoint(_UNQUOTABLE + "*?["):
        raise UsageError(f"ssh would misread the path of {what}, {brief(path)}")
    return path


def _options(call: Call) -> list[tuple[str, ...]]:
    """The options as they were typed, made absolute. An editor's ssh has another environment."""
    typed = [words for words in call.typed_options if words[0] not in ("--json", "--debug")]
    for variable, name in _FLAGS_FOR_VARIABLES.items():
        if os.environ.get(variable) and name not in call.values:
            typed.append((f"--{name}", os.environ[variable]))
    return [(one[0], os.path.abspath(one[1])) if one[0] == "--config" else one for one in typed]


def _ssh_in_use() -> str:
    """The ssh that runs this process, perhaps through a shell; or else the one on the PATH."""
    with suppress(OSError), open(f"/proc/{os.getppid()}/stat", "rb") as stat:
        for pid in (os.getppid(), int(stat.read().rpartition(b")")[2].split()[1])):
            if os.path.basename(program := os.readlink(f"/proc/{pid}/exe")) == "ssh":
                return program
    return "ssh"


def _check_ssh() -> None:
    """An ssh with no `Match final` would fail on the file of the choice, and never remove it."""
    if (version := version_of(_ssh_in_use())) and version < (8, 0):
        raise RefusedError(
            f"an alias needs OpenSSH 8.0 or newer, and this ssh is {version[0]}.{version[1]};"
            ' use ssh "$(rschedule best --address)" instead'
        )


def _earlier_blocks(path: str, name: str) -> list[re.Match[str]]:
    """The parts of a configuration file that give the alias a host: ours, or a user's `Host`."""
    alias, within = re.escape(name), r"(?:(?![ \t]*(?:Host|Match)[ \t=]).*\n)*?"
    ours = (
        rf"(?:# From: .*\n)?Match originalhost {alias} host {alias} exec (?:.*\n){{1,9}}?Match all"
    )
    users = rf"[ \t]*Host[ \t=](?:.*[ \t])?{alias}(?!\S).*\n{within}[ \t]*HostName[ \t=].*"
    if os.path.isfile(path):
        with suppress(OSError), open(path, errors="replace") as file:
            return list(re.finditer(f"^(?:{ours}|{users})", file.read(), re.I | re.MULTILINE))
    return []


def _is_needed(name: str, text: str) -> bool:
    """ssh takes the first block for a name, so refuse to append one that would have no effect."""
    output = os.path.realpath("/dev/stdout")
    for path in dict.fromkeys([output, os.path.realpath(os.path.expanduser("~/.ssh/config"))]):
        if not (blocks := _earlier_blocks(path, name)):
            continue
        if blocks[0][0] == text.strip():
            complain("rschedule", f"note: {path} already has this very block")
            return path != output
        spans = [[one.string.count("\n", 0, at) + 1 for at in one.span()] for one in blocks]
        lines = " and ".join(f"{first} to {last}" for first, last in spans)
        problem = (
            f"ssh would use the earlier block for {name}; first remove lines {lines} of {path}"
        )
        if path == output:
            raise UsageError(f"nothing was added, since {problem}")
        complain("rschedule", f"note: {problem}")
    return True


def ssh_config(call: Call) -> None:
    name, options = call.argument, _options(call)
    if call.values.get("local"):
        raise UsageError("--local means nothing to ssh_config")
    program = _checked_path(os.path.abspath(sys.argv[0]), "rschedule")
    choice = _checked_path(os.path.expanduser(f"~/.ssh/schedload/{name}"), "your home")
    _check_ssh()
    words = [word for option in options for word in option]
    command = shlex.join([program, "ssh-pick", *map(_escaped, [choice, *words])])
    # Once a host has been chosen, `host` is no longer the alias.
    undecided = f"Match originalhost {name} host {name}"
    # The empty line is for a file that ends with no newline. A ProxyJump would beat ProxyCommand.
    text = f"""
# From: rschedule ssh-config {printable(shlex.join([name, *words]))}
{undecided} exec "{command}"
    Include "{choice}"
# If no host was chosen, fail. Another machine may have this name.
{undecided}
    HostName no-host-was-chosen.invalid
    ProxyCommand false
Match all"""
    for variable in filter(os.environ.get, ("SCHEDLOAD_TOKEN", "SCHEDLOAD_TLS_CA")):
        complain("rschedule", f"note: an editor's ssh may lack {variable}; put that in client.yaml")
    if _is_needed(name, text) and not call.print_json(text):
        print(text)


def _settings(path: str, alias: str, hostname: str, address: str | None) -> str:
    dialled = parse_address(address or hostname, "the host's address")
    if dialled.lower() == alias.lower():
        raise RefusedError(f"the host {hostname} has the alias's own name; choose another alias")
    lines = [f"HostName {dialled.replace('%', '%%')}"]
    if (destination := destination_of(dialled)) != dialled:  # As `slsetup ssh` was given it.
        theirs = settings_for(["ssh"], destination)
        kept = "hostname", "user", "port", "proxyjump", "hostkeyalias"
        lines = [f"{name} {theirs[name]}" for name in kept if name in theirs] or lines
    elif address:
        lines.append(f"HostKeyAlias {parse_hostname(hostname, 'the host')}")
    # Any other ssh that starts just now reads this too, and must leave it alone.
    lines.append(
        f'Match originalhost {alias} !host {alias} !final exec "rm -f {shlex.quote(path)}"'
    )
    # This has ssh read its configuration again, for the settings of the real host.
    return "\n".join([*lines, "Match final all", ""])


def _take_turn(draft: str, path: str) -> None:
    seen, seen_at = None, monotonic()
    while True:
        try:
            return os.link(draft, path)
        except FileExistsError:
            sleep(_POLL_SECONDS)
        try:
            status = os.stat(path)
        except FileNotFoundError:
            continue
        if (status.st_ino, status.st_mtime_ns) != seen:
            seen, seen_at = (status.st_ino, status.st_mtime_ns), monotonic()
        elif monotonic() > seen_at + _ABANDONED_SECONDS:
            with suppress(FileNotFoundError):
                os.unlink(path)


def ssh_pick(call: Call) -> None:
    path = _checked_path(call.argument, "the choice")
    folder, alias = os.path.split(path)
    parse_hostname(alias, "the alias")
    _check_ssh()
    choosers = call.api.choosers
    choosers.answer_timeout = min(choosers.answer_timeout, _CHOOSER_SECONDS)
    with WaitLine() as on_waiting:
        request = {"favor_host": None} | call.request() | {"real": True}
        (slot,) = block(call.api.pick(request, on_waiting))["slots"]
    text = _settings(path, alias, slot["host"], slot.get("address"))
    for one in (os.path.dirname(folder), folder):  # sshd refuses a ~/.ssh that others can write.
        os.makedirs(one, 0o700, exist_ok=True)
    draft = f"{path}+{os.urandom(4).hex()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0) as file:
        try:
            file.write(os.fsencode(text))
            _take_turn(draft, path)
        finally:
            os.unlink(draft)
