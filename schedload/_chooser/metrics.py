"""The Prometheus endpoint."""

from __future__ import annotations

from collections import Counter as Tally
from typing import Any

import trio
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from schedload._chooser.config import MetricsSettings
from schedload._chooser.privacy import shown_app
from schedload._chooser.service import Service
from schedload._chooser.startup import listening_error
from schedload._core.features.track_records.rows import health_rows
from schedload._core.hosts.state import HostState
from schedload._core.request import Selection
from schedload._core.work import Work, chunks, collect

_PICK_BUCKETS = (25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.01, 0.025, 0.1, 1)
_HOST_STATES = ("up", "reserved", "drained", "slow", "gone")

# A name, a meaning, a label, and a value for each value of the label; or None, and one value.
_Gauge = tuple[str, str, str | None, Any]


def _state(host: HostState) -> str:
    if host.slow:
        return "slow"
    if not host.undrained:
        return "drained"
    return "up" if host.unreserved else "reserved"


def _family(name: str, meaning: str, label: str | None, values: Any) -> Metric:
    if label is None:
        return GaugeMetricFamily("schedload_" + name, meaning, values)
    family = GaugeMetricFamily("schedload_" + name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class Metrics(Collector):
    """Serves from a thread of its own until `close`. The farm is read on the event loop."""

    def __init__(self, service: Service, settings: MetricsSettings) -> None:
        self._service = service
        self._loop = trio.lowlevel.current_trio_token()
        registry = CollectorRegistry()
        self._pick_seconds = Histogram(
            "schedload_pick_seconds",
            "Time to decide a pick, without any wait in line",
            buckets=_PICK_BUCKETS,
            registry=registry,
        )
        self._picks = Counter("schedload_picks", "Picks by outcome", ["outcome"], registry=registry)
        for outcome in ("granted", "no_host", "no_match", "refused"):
            self._picks.labels(outcome)
        ProcessCollector(registry=registry)
        registry.register(self)
        try:
            self._server, _ = start_http_server(settings.port, settings.listen, registry)
        except OSError as error:
            raise listening_error(f"serve metrics on port {settings.port}", error) from None

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def decided(self, seconds: float) -> None:
        self._pick_seconds.observe(seconds)

    def answered(self, outcome: str) -> None:
        self._picks.labels(outcome).inc()

    def _read_farm(self) -> Work[list[_Gauge]]:
        farm, now = self._service.farm, trio.current_time()
        listings, load, cpus = farm.listings, {}, {}
        states = dict.fromkeys(_HOST_STATES, 0)
        for some in chunks(listings.considered(Selection()), 5):
            for host in some:
                if host.present:
                    states[_state(host)] += 1
                    load[host.name], cpus[host.name] = host.adj_load, host.cpus
            yield
        states["gone"] = len(farm.table.names) - len(load)
        health = yield from collect(health_rows(farm, troubled_only=True), 5)
        used = farm.resources.counters_held()
        troubled = Tally(shown_app(row["app"]) for row in health if row)
        pools: Any = yield from listings.pool_rows()
        accounts: Any = (yield from listings.share_rows(now)) if farm.policy.accounts else []
        gauges: list[_Gauge] = [
            ("leader", "1 while it serves clients", None, self._service.is_leading(now)),
            ("holds", "Holds in force", None, len(farm.ledger)),
            ("waiters", "Requests in the queue", None, farm.queue.length),
            ("hosts", "Hosts by state", "state", states),
            ("host_load", "Measured load plus holds", "host", load),
            ("host_cpus", "CPUs", "host", cpus),
            ("counter_used", "Held units of a farm-wide counter", "counter", used),
            ("troubled_hosts", "Hosts with a poor record for an app", "app", troubled),
        ]
        for label, rows, columns in (
            ("pool", pools, ("hosts", "cpus", "free_cpus")),
            ("account", accounts, ("weight", "held", "deserved", "waiting")),
        ):
            for column in columns:
                values = {row[label]: row[column] for row in rows}
                gauges.append((f"{label}_{column}", f"The {column} of each {label}", label, values))
        return gauges

    def collect(self) -> list[Metric]:
        gauges = trio.from_thread.run(self._service.run, self._read_farm(), trio_token=self._loop)
        return [_family(*gauge) for gauge in gauges]
