"""The operations that a client can ask for. `table.py` lists them.

A handler takes the session, its checked arguments and the time, and returns the answer.
None stands for a plain `ok`.
"""
