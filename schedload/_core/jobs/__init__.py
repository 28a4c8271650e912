"""The jobs that schedload starts.

A job starts only under a hold that is in force, and that hold stays charged until the job's last
process has gone. Read `table.py` first.
"""
