"""Writing made-up use into a chooser's usage file."""

from contextlib import closing

from schedload._chooser.config import UsageSettings
from schedload._chooser.storage.usage_file import UsageFile
from schedload._chooser.storage.usage_query import AMOUNTS
from schedload._core.features.metering.sums import Sums


def _rows(spans):
    sums = Sums()
    for span in spans:
        kind, start, end = span["kind"], span["from"], span["until"]
        name = span["name"].lower() if kind == "host" else span["name"]
        amounts = {key: span[key] for key in AMOUNTS if span.get(key) is not None}
        amounts.pop("licence_held", None)  # It is the sum of `licences`.
        sums.add([(kind, name, "")], start, end, amounts)
        for counter, seconds in span.get("licences", {}).items():
            sums.add([(kind, name, counter)], start, end, {"licence_held": seconds})
        if span.get("grants"):
            waits = span.get("wait_total", 0), span.get("wait_max", 0)
            sums.add_grants([(kind, name, "")], start, span["grants"], *waits)
        for rows in sums.hosts, sums.others:
            yield from rows.items()
            rows.clear()


def add_past(path, spans):
    """Each span has some of the keys of a `UsageSpan`."""
    with closing(UsageFile(path)) as file:
        # At the time 0 no row is old enough to be thinned.
        file.write(_rows(spans), 0, UsageSettings())
