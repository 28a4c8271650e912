"""Fetch all that the caller can, and print each answer by its source: looker.py VALUES [URL TOKEN]

VALUES is a Python literal with the values to try for each argument of an operation. With a URL it
asks rweb, and otherwise the chooser. It is a program so that it can run as another account.
"""

import ast
import json
import sys
from collections import defaultdict
from contextlib import closing
from itertools import product

import httpx

from schedload import Error, UsageError
from schedload._chooser.ops.table import OPERATIONS
from schedload._client.api import configured_api
from schedload._client.blocking import block
from schedload._web import api, live


def calls(arguments, values):
    """Every choice of what it needs, alone and with each other argument that has values."""
    needed = arguments.required
    first = {"host": values["host"][0]} if "host" in arguments.readers else {}
    for chosen in product(*(values[name] for name in needed)):
        base = dict(zip(needed, chosen, strict=True))
        yield base
        for name in arguments.readers:
            for value in () if name in needed else values.get(name, ()):
                yield from (base | {name: value}, first | base | {name: value})


def from_chooser(values):
    for name, op in OPERATIONS.items():
        chooser = configured_api(None, None, None)
        with closing(chooser.choosers):
            for given in calls(op.arguments, values):
                try:
                    yield name, block(chooser.ask(name, **given))
                except Error as error:
                    source = f"{name}, misused" if isinstance(error, UsageError) else name
                    yield source, (str(error), vars(error))


def from_web(values, url, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    host, since = values["host"][0], "2020-01-01"
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http:
        for route in live.routes():
            yield route.path, http.get(route.path, params={"name": host}).text
        tried = {"csv": 1, "since": since, "events": 1, "sort": "mem", "all": 1, "by": "app"}
        for one in api.ENDPOINTS:
            for id_, key in zip(values["id"], values["hold_key"], strict=False):
                path = one.path.replace(":path", "").format(id=id_, key=key)
                body = None if one.body is None else {"host": host} if "host" in one.body else {}
                for query in [{}, *({name: tried[name]} for name in tried if name in one.query)]:
                    answer = http.request(one.method, api.PREFIX + path, params=query, json=body)
                    yield f"{one.method} {one.path}", answer.text
                if "{" not in one.path:
                    break


if __name__ == "__main__":
    found, values = defaultdict(str), ast.literal_eval(sys.argv[1])
    for source, answer in from_web(values, *sys.argv[2:]) if sys.argv[2:] else from_chooser(values):
        found[source] += f"{answer!r}\n"
    print(json.dumps(found))
