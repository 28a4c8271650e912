"""What jobs take from their submitter: a directory, an environment, a umask and limits."""

import os
import resource
from typing import Any


def platform() -> str:
    system = os.uname()
    return f"{system.sysname} {system.machine}"


def matching(variables: "dict[bytes, bytes]", patterns: bytes) -> "dict[bytes, bytes]":
    """The patterns are separated by spaces, and each may start or end with a star."""
    words = set(patterns.split())
    starts = tuple(word[:-1] for word in words if word.endswith(b"*"))
    ends = tuple(word[1:] for word in words if word.startswith(b"*"))
    return {
        name: value
        for name, value in variables.items()
        if name in words or name.startswith(starts) or name.endswith(ends)
    }


class HostContext:
    """`sent` is what `current_context` in _jobs/job.py makes."""

    def __init__(self, sent: "dict[str, Any]") -> None:
        self.directory: bytes = sent["directory"]
        self.umask: int = sent["umask"]
        self.sync: dict[str, Any] | None = sent.get("sync")
        self.named: dict[bytes, bytes] = sent["variables"]
        login = dict(os.environb)
        self.environment = matching(login, sent["from_login"])
        if sent["platform"] == platform():
            self.environment.update(sent["search_paths"])
        else:
            self.environment.update(matching(login, sent["search_path_names"]))
        self.environment.update(sent["variables"])
        self.has_our_path = b"PATH" not in sent["variables"] and (
            b"PATH" not in sent["search_paths"] or sent["platform"] != platform()
        )
        self.environment.setdefault(b"PATH", login.get(b"PATH", os.fsencode(os.defpath)))
        # At the first level of an ssh login, `bash -c` would read .bashrc.
        if self.environment.get(b"SHLVL", b"0") == b"0":
            self.environment[b"SHLVL"] = b"1"
        # The submitter's soft limits, within our hard ones, where they differ from ours.
        self.limits: dict[int, tuple[int, int]] = {}
        for name, soft in sent["limits"].items():
            which = getattr(resource, name, None)
            if which is not None:
                ours, hard = resource.getrlimit(which)
                soft = resource.RLIM_INFINITY if soft is None else soft
                if hard != resource.RLIM_INFINITY and not 0 <= soft <= hard:
                    soft = hard
                if soft != ours:
                    self.limits[which] = soft, hard
