"""The reporter's own secret, to which a chooser binds its host's name."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from schedload._model.errors import UsageError
from schedload._model.stored import read_json_file
from schedload._model.tokens import new_secret
from schedload._system.files import PRIVATE, replace_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def own_secret(stored_path: Path) -> str:
    """Read it from beside the stored file, whose lock the caller holds, or make it there."""
    path = stored_path.with_name(stored_path.name + ".secret")
    try:
        if not path.exists():
            made = {"version": FORMAT_VERSION, "secret": new_secret()}
            replace_file(path, json.dumps(made).encode() + b"\n", mode=PRIVATE)
        shape = {"secret": str}
        contents = read_json_file(path.read_bytes(), FORMAT_VERSION, shape, str(path), log.warning)
    except OSError as error:
        raise UsageError(f"cannot keep this host's secret in {path}: {error.strerror}") from None
    except UsageError as error:
        raise UsageError(
            f"{path} is damaged: {error}. Remove it, and have an administrator run"
            " `rschedule forget` for this host"
        ) from None
    return str(contents["secret"])
