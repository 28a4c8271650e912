"""Choosing the hosts for a request."""
