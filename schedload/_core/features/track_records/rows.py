"""Track records as rows, for `health`."""

from __future__ import annotations

from collections.abc import Iterator

from schedload._core.features.track_records.apps import ANY_APP, CEILING, App
from schedload._core.hosts.table import HostTable
from schedload._core.request import is_default_name
from schedload._core.state import FarmState
from schedload._core.work import Stream
from schedload._model.messages import AppRow, HealthRow


def _is_named(app: App) -> bool:
    return app.name != ANY_APP and not is_default_name(app.name)


def health_rows(farm: FarmState, *, troubled_only: bool = False) -> Stream[HealthRow]:
    for app in list(farm.records.apps.values()):
        for key, record in list(app.records.items()):
            is_troubled = app.stands_out(record) or record.total_wrong
            is_troubled = is_troubled or (key in app.announced and record.allowance < CEILING)
            if not is_troubled and (troubled_only or not _is_named(app)):
                yield None
                continue
            host = farm.table.hosts.get(key)
            state = "limited" if record.allowance < CEILING else "good"
            if record.failures:
                state = "probes only" if app.is_benched(record) else "last failed"
            yield {
                "hostname": farm.table.name_of(key),
                "app": app.name,
                "state": state,
                "allowance": record.allowance if record.allowance < CEILING else None,
                "running": record.running,
                "streak": record.streak,
                "ok": record.total_ok,
                "failed": record.total_failed,
                "wrong": record.total_wrong,
                "run_time": record.run_time.mean if record.run_time.count else None,
                "turnaround": record.turnaround.mean if record.turnaround.count else None,
                "speed": app.speed(host) if host else None,
            }


def _app_row(table: HostTable, app: App) -> AppRow:
    speeds = [app.speed(host) for key in app.records if (host := table.hosts.get(key))]
    mean = sum(speeds) / len(speeds) if speeds else 0
    variance = sum((one - mean) ** 2 for one in speeds) / (len(speeds) or 1)
    return {
        "app": app.name,
        "failing_everywhere": app.failing,
        "speed_mean": mean,
        "speed_deviation": variance**0.5,
        "size_mean": app.sizes.mean,
        "size_deviation": app.sizes.deviation,
    }


def app_rows(farm: FarmState) -> Iterator[AppRow]:
    for app in list(farm.records.apps.values()):
        if _is_named(app):
            yield _app_row(farm.table, app)
