"""The programs that run on a job's host. Their code is sent there, and needs only Python 3.6.

`runner` runs jobs, and `errands` cancels one or reads its log. Both read frames on stdin and write
frames on stdout. Imports delay the start of every job, so there are few.
"""
