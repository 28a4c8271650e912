"""The library's jobs, in the manner of `subprocess` and `concurrent.futures`."""
