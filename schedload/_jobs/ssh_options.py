"""Options that undo the settings of an ssh configuration that would break a remote command.

They are added only for OpenSSH's own program, and only against what `ssh -G` says is set: an
older ssh refuses options that it does not know.
"""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from itertools import chain

from schedload._jobs.child import Child

# By setting: the value that replaces it, and others that do no harm.
_OVERRIDES = {
    "remotecommand": ("none",),
    "sessiontype": ("default",),
    "stdinnull": ("no",),
    "forkafterauthentication": ("no",),
    "permitlocalcommand": ("no",),
    # Only one login at a time can listen on a forwarded port.
    "exitonforwardfailure": ("no",),
    # A failure is judged by what ssh says of it.
    "loglevel": ("ERROR", "INFO"),
}
# Otherwise the first command's ssh carries the others, which end with it or keep it waiting.
_PERSIST = "-oControlPersist=2"
_MOST_HOPS = 4
# These set some of `_OVERRIDES`, and no option can undo a flag.
_HARMFUL_FLAGS = ("-q", "-n", "-N", "-f")
_FLAGS_WITH_VALUES = "BbcDEeFIiJLlmOoPpQRSWw"

# By an ssh command with its address, that command with its options.
_known: dict[tuple[str, ...], list[str]] = {}


def is_ssh(name: str) -> bool:
    path = os.path.realpath(shutil.which(name) or "/")
    if os.path.basename(path) != "ssh" or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        start = file.read(256)
    return b"\0" in start and not start.startswith(b"#!")


def _flags(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Each flag by itself, with its value if it takes one. Last comes whatever follows them."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-") or word.startswith("--"):
            yield [word, *words]
            return
        for at, letter in enumerate(word[1:], 2):
            if letter in _FLAGS_WITH_VALUES:
                yield [f"-{letter}", word[at:] or next(words, "")]
                break
            yield [f"-{letter}"]


def without_harmful_flags(ssh: list[str]) -> list[str]:
    flags = list(_flags(ssh[1:]))
    kept = [flag for flag in flags if flag[0] not in _HARMFUL_FLAGS]
    return [ssh[0], *chain.from_iterable(kept)] if kept != flags and is_ssh(ssh[0]) else ssh


def _settings(words: list[str]) -> dict[str, str]:
    """Nothing, if the configuration is bad. The login itself will say why."""
    child = Child([words[0], "-G", *words[1:]])
    child.stdin.close()
    child.stderr.close()
    with child.stdout:
        said = os.fsdecode(child.stdout.read())
    child.reap()
    return dict(line.partition(" ")[::2] for line in said.splitlines())


def _jump_command(words: list[str], jump: str, hops: int) -> str | None:
    """The command that ssh would run for a ProxyJump, if that needs options."""
    earlier, _, last = jump.rpartition(",")
    hop = [words[0], *[f"-oProxyJump={earlier}"] * bool(earlier)]
    hop += chain.from_iterable(flag for flag in _flags(words[1:]) if flag[0] == "-F")
    hop.append("ssh://" + last.removeprefix("ssh://"))
    options = _sharing(hop, _settings(hop), hops + 1)
    command = shlex.join([hop[0], *options, *hop[1:]]).replace("%", "%%")
    return f"{command} -W '[%h]:%p'" if options else None


def _proxy_command(command: str) -> str | None:
    """A ProxyCommand that is an ssh, with the options that it needs, if any."""
    try:
        words = shlex.split(command.replace("%p", "22").replace("%", ""))
    except ValueError:
        return None
    if words and is_ssh(words[0]) and _shares_briefly(_settings(words)):
        return command.replace(" ", f" {_PERSIST} ", 1)
    return None


def _shares_briefly(settings: dict[str, str]) -> bool:
    is_shared = "controlpath" in settings and settings["controlmaster"] != "false"
    return is_shared and settings["controlpersist"] == "no"


def _sharing(words: list[str], settings: dict[str, str], hops: int = 0) -> list[str]:
    proxy = _proxy_command(settings.get("proxycommand", ""))
    if "proxyjump" in settings and hops < _MOST_HOPS:
        proxy = _jump_command(words, settings["proxyjump"], hops)
    return [_PERSIST] * _shares_briefly(settings) + [f"-oProxyCommand={proxy}"] * bool(proxy)


def _with_options(words: Sequence[str], options: list[str], *, no_terminal: bool) -> list[str]:
    # ssh refuses a ProxyCommand beside -J, but not beside the same thing spelled out.
    own = chain.from_iterable(
        [f"-oProxyJump={flag[1]}"] if flag[0] == "-J" else flag for flag in _flags(words[1:-1])
    )
    # The first value of an option wins, but the last flag does.
    return [words[0], *options, *own, *["-T"] * no_terminal, words[-1]]


def _argv(words: list[str]) -> list[str]:
    if not is_ssh(words[0]):
        return words
    settings = _settings(words)
    options = _sharing(words, settings)
    options += (
        f"-o{name}={values[0]}"
        for name, values in _OVERRIDES.items()
        if settings.get(name, values[0]) not in values
    )
    no_terminal = settings.get("requesttty") in ("true", "force")
    return _with_options(words, options, no_terminal=no_terminal)


def route_to(host: str, address: str | None, here: str) -> str | None:
    """What ssh should be given, or None for this machine."""
    return address or (None if host.lower() == here.lower() else host)


def shared_argv(ssh: list[str], address: str) -> list[str] | None:
    """Words that use a shared connection that is open, or else fail without opening one.

    They need no `ssh -G`, which takes as long as such a login.
    """
    words = (*ssh, address)
    if words in _known or not is_ssh(ssh[0]):
        return None
    options = [f"-o{name}={values[0]}" for name, values in _OVERRIDES.items()]
    options += "-oControlMaster=no", "-oProxyCommand=false"
    return _with_options(words, options, no_terminal=True)


def ssh_argv(ssh: list[str], address: str) -> list[str]:
    """The words that go before a remote command."""
    if (words := (*ssh, address)) not in _known:
        _known[words] = _argv(list(words))
    return list(_known[words])
