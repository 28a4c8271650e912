"""`Client`, `AsyncClient` and their holds: the public fronts of `_client` and `_jobs`."""
