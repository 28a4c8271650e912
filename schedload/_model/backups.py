"""What a backup is made of. It is a zip file; docs/formats.md describes it."""

from __future__ import annotations

FORMAT_VERSION = 1
# The member that marks a zip file as a backup, and has its version.
MANIFEST = "schedload-backup.json"
# The other members. Each is a chooser's file of that name.
STORE, HISTORY, USAGE = FILES = "chooser.db", "history.db", "usage.db"
