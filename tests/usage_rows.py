"""Writing a meter's sums to a usage file, and reading spans back as a client would."""

import math

from schedload._chooser.config import UsageSettings
from schedload._chooser.storage.usage_query import COLUMNS, UsageQuery
from schedload._client.usage import add_up
from schedload._model.usage import KINDS

# A midnight in UTC.
MIDNIGHT = 20_000 * 86400


def write(file, sums, wall, **bounds):
    """Write everything, and thin until the file is within its bounds."""
    rows = sums.take_others() + list(sums.hosts.items())
    sums.hosts.clear()
    while file.write(rows, wall, UsageSettings(**bounds)):
        rows = []


def read(file, since, until, *, kinds=KINDS, name=None, step=None):
    steps = math.ceil((until - since) / step) if step else 1
    names = dict.fromkeys(kinds, (name,) if name else ())
    rows = [
        {key: value for key, value in zip(COLUMNS, values, strict=True) if value is not None}
        for values in file.read(UsageQuery(names, since, until, step or 1, steps))
    ]
    edges = [since + number * (step or 0) for number in range(steps)] + [until]
    return add_up([{"rows": rows, "replicated": False}], edges)


def by_name(spans):
    return {(span["kind"], span["name"]): span for span in spans}
