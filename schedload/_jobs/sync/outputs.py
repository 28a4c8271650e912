"""The output directory of a batch that was sent with `--sync --via`.

The sender's directory is not on this machine. So they are kept like a job's results.
"""

from __future__ import annotations

import glob
import os
import shutil

from schedload._jobs.job import Sync
from schedload._jobs.wrapper import store
from schedload._jobs.wrapper.copies import JobCopy


def keep_outputs(sync: Sync, batch: str, folder: str) -> str:
    """Return the directory that stands for the sender's `folder`. Raises OSError.

    For a rerun, `folder` is the earlier batch's here.
    """
    copy, kept = JobCopy(sync, batch.encode(), 0), os.fsdecode(store.entry_path(store.COPIES))
    is_rerun = folder.startswith(kept + "/")
    if is_rerun:
        name = os.path.relpath(folder, kept).split("/", 3)[3]
    elif copy.has(os.fsencode(os.path.dirname(folder))):
        name = os.path.relpath(folder, sync["top"])
    else:
        name = os.path.basename(folder)
    path = os.path.join(os.fsdecode(copy.top), name)
    if is_rerun and os.path.isdir(folder):
        shutil.copytree(folder, path, symlinks=True)
    copy.begin([glob.escape(name) + "/[!.]*"], None)
    copy.end()
    return path
