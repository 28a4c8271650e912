"""`--via`: both ends of handing work to the spool of another machine, over the user's own ssh."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from schedload._client.api import ChooserApi, configured_api
from schedload._client.blocking import block
from schedload._jobs import environment
from schedload._jobs.connection import Errands
from schedload._jobs.job import USE_SYNC, ssh_command, warn
from schedload._jobs.plans.plan import Plan
from schedload._jobs.spool.entry import Farm, entry_text, read_entry, read_farm
from schedload._jobs.spool.putting import put, rerun_here
from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.logout import outlive_logout
from schedload._model import keywords
from schedload._model.errors import Error, RefusedError, UsageError, error_frame, error_from_frame
from schedload._model.fields import parse_destination
from schedload._model.text import printable_lines
from schedload._system.ssh.failures import judge
from schedload._system.ssh.options import BY_ITSELF, is_ssh, route_to, ssh_argv

# With no ! or \ in single quotes, this means the same to sh, csh and fish. It reads one more place
# to look, which is where this machine has rschedule.
_COMMAND = (
    'exec sh -c \'read -r p; for c in rschedule "$p" ~/.local/bin/rschedule;'
    ' do command -v "$c" >/dev/null && exec "$c" spool-take; done; exit 99\''
)
_NOT_INSTALLED = 99
# Whatever else is printed comes from the login shell.
_ANSWER = "\0schedload answer\0"
_HOSTS_TRIED = 4


def _identity(api: ChooserApi) -> list[str]:
    welcome = block(api.welcome())
    return [welcome["store"], welcome["user"]]


def send(api: ChooserApi, host: str, ssh: Sequence[str], asked: dict[str, Any]) -> dict[str, str]:
    """`asked` has a `plan`, or else the id to `rerun` and what that should be `after`."""
    farm = Farm.of(api)._replace(config=None)
    if plan := asked.pop("plan", None):
        asked["entry"] = entry_text(farm, plan).decode()
    asked |= {"farm": farm._asdict(), "identity": _identity(api), "is_openssh": is_ssh(ssh[0])}
    if not shutil.which(ssh[0]):
        raise UsageError(f"there is no program {ssh[0]}; name your ssh with --ssh")
    words = [*ssh, "-a"] if asked["is_openssh"] else ssh
    argv = [*ssh_argv(words, parse_destination(host, "--via")), _COMMAND]
    ours = os.path.join(os.path.dirname(sys.executable), "rschedule")
    text = os.fsencode(f"{ours}\n{json.dumps(asked)}\n")
    done = subprocess.run(argv, input=text, capture_output=True, check=False)
    said = done.stderr.decode(errors="replace")
    _, found, printed = done.stdout.decode(errors="replace").rpartition(_ANSWER)
    if done.returncode == _NOT_INSTALLED:
        raise RefusedError(f"{host} has no rschedule on the PATH of a login; install it there")
    if not found:
        perhaps = (
            f"; if the link broke, `rschedule show {plan.id}` says if it arrived" if plan else ""
        )
        why = judge(said, done.returncode).reason
        raise RefusedError(f"cannot use the spool on {host}: {why}{perhaps}")
    sys.stderr.write(
        printable_lines("".join(x for x in said.splitlines(True) if x.startswith("rschedule: ")))
    )
    answer: dict[str, str] = json.loads(printed.partition("\n")[0])
    if answer.get("op") == "error":
        raise error_from_frame(answer | {"message": f"on {host}: {answer['message']}"})
    return answer


def _connect(farm: Farm, identity: list[str]) -> ChooserApi:
    """By this machine's own settings, if they lead to the same farm as the same user."""
    config: dict[str, Any] = {}
    with suppress(Error):
        own = configured_api(None, None, None)
        config = dict(own.config)
        if config.get("dhost") and _identity(own) == identity:
            return own
    api = farm.connect()
    api.config = config
    if (user := _identity(api)[1]) != identity[1]:
        raise RefusedError(f"the farm takes you for {user} here, and not for {identity[1]}")
    return api


def _own_ssh(api: ChooserApi, senders: Sequence[str]) -> tuple[str, ...]:
    """The sender's will do if this machine has none set, and has the files that it names."""
    has_its_files = all(os.path.exists(word) for word in senders if os.path.isabs(word))
    is_set = os.environ.get("SCHEDLOAD_SSH") or api.config.get("ssh")
    return (*(senders if has_its_files and not is_set else ssh_command(api, None)),)


def _check_logins(api: ChooserApi, plan: Plan) -> None:
    """It is enough that one of a few hosts lets us in, since any one may be out of order."""
    ssh = plan.context.ssh
    words = [*ssh, *BY_ITSELF] if is_ssh(ssh[0]) else ssh
    selection = {name: plan.request[name] for name in keywords.SELECTION if name in plan.request}
    hosts = [
        (row["hostname"], row.get("address"))
        for row in block(api.host_fields(selection, ["address", "fake"]))
        if route_to(row["hostname"], row.get("address"), api.here) and not row.get("fake")
    ]

    def failure(host: tuple[Any, Any]) -> str:
        try:
            with closing(Errands(words, *host, api.here, share=False)) as errands:
                errands.ask(frames.ENTER, b"/")
        except RefusedError as error:
            return str(error)
        return ""

    with ThreadPoolExecutor(_HOSTS_TRIED) as pool:
        failures = list(pool.map(failure, hosts[:_HOSTS_TRIED]))
    if failures and all(failures):
        raise RefusedError(
            f"it cannot log in to the farm without your ssh agent ({failures[0]}). Log in there,"
            f" run `ssh-keygen -t ed25519 -N ''` and `ssh-copy-id {hosts[0][1] or hosts[0][0]}`,"
            " and do the latter for each host that does not share that home"
        )
    for one in filter(None, failures):
        warn(f"from {api.here}: {one}")


def _take(asked: dict[str, Any]) -> dict[str, str]:
    if not asked["is_openssh"]:  # The agent may be the sender's, since nothing said not to send it.
        os.environ.pop("SSH_AUTH_SOCK", None)
    if why := outlive_logout([os.getpid()]):
        raise RefusedError(f"it cannot keep detached work, since it {why}")
    api = _connect(read_farm(json.dumps(asked["farm"]).encode()), asked["identity"])
    if "rerun" in asked:
        return rerun_here(api, asked["rerun"], asked["after"])
    _, plan, _ = read_entry(asked["entry"].encode())
    os.umask(plan.context.umask)
    login = (*environment.local_login(dict(os.environb)).items(),)
    context = plan.context._replace(ssh=_own_ssh(api, plan.context.ssh), login=login)
    writes_in_cwd = plan.options.get("output_dir", "").startswith(os.path.join(context.cwd, ""))
    if writes_in_cwd and not (context.sync or os.path.isdir(context.cwd)):
        raise UsageError(f"there is no {context.cwd} for the batch's outputs. {USE_SYNC}")
    _check_logins(api, plan := plan._replace(context=context))
    put(api, plan)
    return {}


def take() -> None:
    """Read what `send` has sent on stdin, and answer on stdout."""
    try:
        try:
            asked = json.load(sys.stdin)
        except ValueError:
            raise UsageError("this is for `--via`, and not for use by hand") from None
        answer = _take(asked)
    except Error as error:
        answer = error_frame(error)
    print(_ANSWER + json.dumps(answer))
