"""Holds, their slots and their owners."""
