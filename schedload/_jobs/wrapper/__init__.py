"""The programs that run on a job's host. Their code is sent there, and needs only Python 3.6.

`login` starts a `runner` for each slot, and a runner runs one `job` at a time. `errands` cancels a
job or reads its log, `sync_errands` takes a tree or sends results, and `relay` forwards ports.
These programs read frames on stdin and write frames on stdout.
"""
