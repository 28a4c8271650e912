"""`rweb`: the farm's pages and its HTTP API. All but `main` and `settings` need the extra `web`.

A request passes `guard`, and `access` gives it a client with its caller's token. `api` has the
public routes, and `live` those that the pages in `static/` poll, from the cache in `feeds`.
"""
