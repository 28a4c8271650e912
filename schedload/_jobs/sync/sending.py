"""Sending a tree of this machine to another, by rsync. Only what that one lacks is named."""

from __future__ import annotations

import atexit
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from schedload._jobs.connection import SYNC_ERRANDS, Errands, ssh_environment
from schedload._jobs.job import Context
from schedload._jobs.wrapper import frames, store, trees
from schedload._model.errors import RefusedError, UsageError, reason_of
from schedload._model.text import printable
from schedload._system.ssh.failures import judge
from schedload._system.ssh.options import has_terminal, route_to, ssh_argv

_turn = threading.Semaphore(8)
_SILENT_SECONDS = 120
# How long a host may take to link a large tree on a slow disk.
_LINKING_SECONDS = 600
# Without --checksum, an edit that keeps a file's size and its second would be missed.
_RSYNC = ("rsync", "--links", "--perms", "--times", "--checksum", "--from0", "--files-from=-")
_MARK = "schedload-rsync-begins"
# rsync gives this a host's name, and then its command there. A login may print a banner first,
# which rsync would take for its peer's words.
_REMOTE_SHELL = """shift; {ssh} {begin}" $*" | {{
    while IFS= read -r line && [ "$line" != {mark} ]; do :; done; exec cat
}}"""


def _rsync(
    context: Context,
    route: str | None,
    source: bytes,
    paths: Sequence[bytes],
    there: Any,
    basis: str,
) -> None:
    """`there` is what `Arrival.begin` has answered."""
    argv = [*_RSYNC, f"--timeout={_SILENT_SECONDS}"]
    argv += [f"--link-dest=../../{basis}/files"] if basis else []
    env, folder, draft = ssh_environment(dict(context.login)), there["trees"], there["draft"]
    if route:
        quoted = shlex.quote(os.fsdecode(folder)).replace("!", "'\\!'")  # As csh needs.
        begin = f"cd {quoted} && echo && echo {_MARK} && exec"
        ssh = shlex.join(ssh_argv(context.ssh, route, share=True))
        script = _REMOTE_SHELL.format(ssh=ssh, begin=shlex.quote(begin), mark=_MARK)
        env[b"SCHEDLOAD_RSH"] = os.fsencode(script)
        argv += "--blocking-io", """--rsh=sh -c 'eval "$SCHEDLOAD_RSH"' sh"""
    target = b"host:" + draft if route else os.path.join(folder, draft)
    with tempfile.TemporaryFile() as said:
        process = subprocess.Popen(
            [*map(os.fsencode, argv), source + b"/", target + b"/"],
            stdin=subprocess.PIPE,
            stdout=said,
            stderr=said,
            env=env,
            start_new_session=not has_terminal(),
        )
        atexit.register(process.terminate)  # A Ctrl-C abandons this thread.
        process.communicate(b"".join(b"./%s\0" % path for path in paths))
        atexit.unregister(process.terminate)
        said.seek(0)
        lines = os.fsdecode(said.read()).splitlines()
    if process.returncode:
        # rsync's first line has the cause, unless the login failed before it began.
        its = [line for line in lines if line.startswith("rsync")]
        if its and "(0 bytes received" not in its[0]:
            raise RefusedError(printable(its[0]))
        why = judge("\n".join(line for line in lines if line not in its), process.returncode).reason
        raise RefusedError(why, cause="login_failed")


def _send(context: Context, tree: str, route: str | None, errands: Errands) -> None:
    offered = errands.call(frames.OFFER_TREE, tree)
    if offered is None:
        return
    if not trees.is_whole(tree):
        raise RefusedError("the copy that was made at its submission has been removed")
    ours = trees.read_index(tree)
    basis = next((one for one in offered if os.path.exists(trees.entry_of(one) + b"/index")), "")
    theirs = trees.read_index(basis) if basis else {}
    outdated = [path for path, mark in theirs.items() if ours.get(path) != mark]
    basis = basis or next(iter(offered), "")
    asked = tree, basis, outdated if theirs else None
    there = errands.call(frames.BEGIN_TREE, *asked, seconds=_LINKING_SECONDS)
    paths = [path for path, _ in store.walk(trees.files_of(tree))]
    if lacking := [path for path in paths if path not in theirs or theirs[path] != ours.get(path)]:
        _rsync(context, route, trees.files_of(tree), lacking, there, basis)
    errands.call(frames.FINISH_TREE, seconds=_LINKING_SECONDS)


def send_tree(context: Context, host: str, address: str | None, here: str) -> None:
    """This blocks. It raises RefusedError, with the cause `login_failed` if that is why."""
    assert context.sync
    if not shutil.which("rsync"):
        raise UsageError("--sync needs rsync on this machine")
    errands = Errands(
        context.ssh, host, address, here, environment=dict(context.login), program=SYNC_ERRANDS
    )
    try:
        with _turn, closing(errands):
            _send(context, context.sync["tree"], route_to(host, address, here), errands)
    except (RefusedError, OSError) as error:
        why = getattr(error, "fields", {}).get("why") or reason_of(error)
        message = f"cannot copy {context.sync['top']} to {host}: {why}"
        raise RefusedError(message, cause=getattr(error, "cause", "")) from None
