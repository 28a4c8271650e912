"""Choosing the hosts for a request. Read `pipeline.py` first. Nothing here imports a feature."""
