"""The spool: a user's detached work on one machine, and the process that serves it.

`handing.py` puts a plan in, and `server.py` carries it out. docs/architecture.md has the reasons.
"""
