"""The ssh command for a login: options that undo harmful settings, and that share connections.

They are added only for OpenSSH's own program, and only against what `ssh -G` says is set: an
older ssh refuses options that it does not know.
"""

from __future__ import annotations

import os
import pwd
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain

from schedload._system.ssh.own_farm import destination_of, is_set_up_here
from schedload._system.ssh.sockets import private_directory, socket_name

_Settings = dict[str, str]

# By setting: the value that replaces it, and others that do no harm.
_OVERRIDES = {
    "remotecommand": ("none",),
    "sessiontype": ("default",),
    "stdinnull": ("no",),
    "forkafterauthentication": ("no",),
    "permitlocalcommand": ("no",),
    # Only one login at a time can listen on a forwarded port.
    "exitonforwardfailure": ("no",),
    "loglevel": ("ERROR", "INFO"),
}
# At lower levels, a recent ssh says the same of a busy sshd as of one that refuses the account.
_VERBOSE = "-oLogLevel=VERBOSE"
# Otherwise the first command's ssh carries the others, which end with it or keep it waiting.
_PERSIST = "-oControlPersist=2"
# For trying a login with no help. An open connection may have been let in by a forwarded agent.
BY_ITSELF = ["-oBatchMode=yes", "-oConnectTimeout=10", "-Snone"]
_MOST_HOPS = 4
# These set some of `_OVERRIDES`, and no option can undo a flag.
_HARMFUL_FLAGS = ("-q", "-n", "-N", "-f")
_FLAGS_WITH_VALUES = "BbcDEeFIiJLlmOoPpQRSWw"
# `ssh -G` prints an explicit `no` just as it prints the default. The first value of a setting wins,
# so these show only where the user's files, which come before them, say nothing.
_UNSET_PATH = "/unset"
_SHARING_DEFAULTS = (
    f"Match final all\nControlMaster auto\nControlPath {_UNSET_PATH}\nControlPersist 30\n"
)


def is_ssh(name: str) -> bool:
    """Whether this is OpenSSH's program. A user's script named ssh has no ssh-keygen beside it."""
    path = os.path.realpath(shutil.which(name) or "/")
    return os.path.basename(path) == "ssh" and os.path.exists(path + "-keygen")


def version_of(program: str) -> tuple[int, int] | None:
    """None if it cannot be run, or is not OpenSSH."""
    try:
        said = subprocess.run([program, "-V"], stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return None
    found = re.search(rb"OpenSSH\w*?_([0-9]+)\.([0-9]+)", said.stderr + said.stdout)
    return (int(found[1]), int(found[2])) if found else None


def has_terminal() -> bool:
    """Whether this process has a controlling terminal, on which ssh could ask for a password."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def route_to(host: str, address: str | None, here: str) -> str | None:
    """What ssh should be given, or None for this machine.

    The address that `slsetup ssh` gives a host is only for other machines.
    """
    is_here = host.lower() == here.lower() and (not address or is_set_up_here(here))
    return None if is_here else address or host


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


def _config_file(words: Sequence[str]) -> str | None:
    named = [flag[1] for flag in _flags(words[1:]) if flag[0] == "-F"]
    return named[-1] if named else None


def _ask(words: Sequence[str]) -> subprocess.Popen[bytes]:
    nothing = subprocess.DEVNULL
    argv = [words[0], "-G", *words[1:]]
    return subprocess.Popen(argv, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing)


def _answer(asked: subprocess.Popen[bytes]) -> _Settings:
    """Nothing, if the configuration is bad. The login itself will say why."""
    settings: _Settings = {}
    for line in os.fsdecode(asked.communicate()[0]).splitlines():
        name, _, value = line.partition(" ")
        settings[name] = f"{settings[name]}\n{value}" if name in settings else value
    return settings


def _idle_time(words: Sequence[str], directory: str) -> str | None:
    """The ControlPersist for our sharing. None if the user's settings rule it out, or may."""
    copy = os.path.join(directory, f"config-{os.urandom(8).hex()}")
    try:
        named = _config_file(words)
        own = os.path.join(pwd.getpwuid(os.getuid()).pw_dir, ".ssh", "config")
        with open(copy, "xb") as file:
            for path in [named] if named else [own, "/etc/ssh/ssh_config"]:
                with suppress(FileNotFoundError), open(path, "rb") as source:
                    file.write(source.read() + b"\nHost *\n")
            file.write(_SHARING_DEFAULTS.encode())
        settings = _answer(_ask([*words[:-1], "-F", copy, words[-1]]))
    except (OSError, KeyError):
        return None
    finally:
        with suppress(OSError):
            os.unlink(copy)
    is_open = settings.get("controlpath") == _UNSET_PATH and settings["controlmaster"] == "auto"
    return settings["controlpersist"] if is_open and settings["controlpersist"] != "no" else None


def _jump_command(words: Sequence[str], jump: str, for_all: list[str], hops: int) -> str | None:
    """The command that ssh would run for a ProxyJump, if that needs options."""
    earlier, _, last = jump.rpartition(",")
    hop = [words[0]]
    if earlier:
        hop.append(f"-oProxyJump={earlier}")
    if config := _config_file(words):
        hop += "-F", config
    hop.append("ssh://" + last.removeprefix("ssh://"))
    options = _hop_options(hop, _answer(_ask(hop)), for_all, hops + 1)
    command = shlex.join([hop[0], *options, *hop[1:]]).replace("%", "%%")
    return f"{command} -W '[%h]:%p'" if options else None


def _proxy_command(command: str) -> str | None:
    """A ProxyCommand that is an ssh, with the options that it needs, if any."""
    try:
        words = shlex.split(command.replace("%p", "22").replace("%", ""))
    except ValueError:
        return None
    if words and is_ssh(words[0]) and _shares_briefly(_answer(_ask(words))):
        return command.replace(" ", f" {_PERSIST} ", 1)
    return None


def _shares_briefly(settings: _Settings) -> bool:
    is_shared = "controlpath" in settings and settings["controlmaster"] != "false"
    return is_shared and settings["controlpersist"] == "no"


def _hop_options(
    words: Sequence[str], settings: _Settings, for_all: list[str], hops: int = 0
) -> list[str]:
    """The options that a jump host's ssh needs as much as the host's own."""
    options = [*for_all, _PERSIST] if _shares_briefly(settings) else [*for_all]
    proxy = _proxy_command(settings.get("proxycommand", ""))
    if "proxyjump" in settings and hops < _MOST_HOPS:
        proxy = _jump_command(words, settings["proxyjump"], for_all, hops)
    return [*options, f"-oProxyCommand={proxy}"] if proxy else options


@cache
def _plan(
    ssh: tuple[str, ...], address: str, share: bool, directory: str | None
) -> tuple[list[str], _Settings, str | None]:
    """The arguments without our sharing, the user's settings, and `_idle_time`."""
    flags = [flag for flag in _flags(ssh[1:]) if flag[0] not in _HARMFUL_FLAGS]
    words = [ssh[0], *chain.from_iterable(flags), address]
    with _ask(words) as asked:
        idle_time = _idle_time(words, directory) if directory else None
        settings = _answer(asked)
    # The first value of an option wins, but the last flag does.
    arguments = _hop_options(words, settings, [_VERBOSE] if share else [])
    for name, values in _OVERRIDES.items():
        if settings.get(name, values[0]) not in values:
            arguments.append(f"-o{name}={values[0]}")
    for flag in flags:
        # ssh refuses a ProxyCommand beside -J, but not beside the same thing spelled out.
        arguments += [f"-oProxyJump={flag[1]}"] if flag[0] == "-J" else flag
    if settings.get("requesttty") in ("true", "force"):
        arguments.append("-T")
    # With ControlPersist, ssh discards what a proxy says of its failure. The proxy would also stay
    # in the first command's process group, where Ctrl-Z or a kill would cut the others' jobs.
    if not settings or settings.keys() & {"controlpath", "proxycommand", "proxyjump"}:
        idle_time = None
    return [*arguments, address], settings, idle_time


def settings_for(ssh: Sequence[str], destination: str) -> _Settings:
    """The user's, by their lower-case names. A wrapper script has none."""
    return _plan(tuple(ssh), destination, False, None)[1] if is_ssh(ssh[0]) else {}


def real_address(ssh: Sequence[str], destination: str) -> tuple[str, bool]:
    """The name or address behind an alias, and whether its sshd is on the usual port."""
    settings = settings_for(ssh, destination)
    name = settings.get("hostname") or destination.rpartition("@")[2]
    return name, settings.get("port", "22") == "22"


def ssh_argv(ssh: Sequence[str], address: str, *, share: bool = False) -> list[str]:
    """The words that go before a remote command. Any thread may call it, for each login.

    With `share`, the connection stays open for later commands, unless the user's settings say
    otherwise, and ssh's stderr is meant for `failures.judge` instead of the user.
    """
    address = destination_of(address)
    if not is_ssh(ssh[0]):
        return [*ssh, address]
    # A connection that a job opened would be one of its processes, and end with it.
    is_in_job = "SCHEDLOAD_JOB_ID" in os.environ
    # This is checked each time, because a logout removes it.
    directory = private_directory() if share and not is_in_job else None
    arguments, settings, idle_time = _plan(tuple(ssh), address, share, directory)
    if not idle_time:
        return [ssh[0], *arguments]
    path = f"-oControlPath={directory}/{socket_name(settings)}"
    return [ssh[0], "-oControlMaster=auto", path, f"-oControlPersist={idle_time}", *arguments]
