"""Every listing. From its row come the command with its text, JSON and CSV, the library's call,
the route and its OpenAPI, and its rows in rtop and on the pages.
"""

from __future__ import annotations

from functools import partial

from schedload._client import history, processes, usage
from schedload._client.api import ChooserApi
from schedload._client.times import parse_past
from schedload._model import keywords
from schedload._model.options import Option
from schedload._model.search import parse_search
from schedload._model.text import parse_any_name, parse_name
from schedload._model.units import parse_count, parse_duration
from schedload._model.usage import parse_kind
from schedload._views import farm, hosts, job_report, jobs
from schedload._views.listing import Listing
from schedload._views.options import CAPACITY, SELECTION, flags, reworded


def _field_names(value: object, what: str) -> tuple[str, ...]:
    return keywords.parse_field_names([name.strip() for name in str(value).split(",")], what)


def _moment(value: object, what: str) -> object:
    parse_past(value, None, (what, "until"))
    return value


def _search(value: object, what: str) -> object:
    parse_search(value, what)
    return value


_USER = {"user": Option("NAME", parse_name, "only this user's")}
_PERIOD = {
    "since": Option("WHEN", _moment, "such as 2h, 9am, mon or 2026-12-24 (default one day)"),
    "until": Option("WHEN", _moment, "likewise (default now)"),
}

# fmt: off
_TABLE = (
    Listing(
        "ps", "show running and waiting jobs", "--user ci", SELECTION | _USER,
        jobs.PS, "JobRow", arrange=jobs.arrange_ps),
    Listing(
        "show", "show all about one job or batch", "k7d2m9xq4a", {},
        jobs.HISTORY, "EndedJob", job_report.show, "JobReport", job_report.arrange_show,
        takes_id=True),
    Listing(
        "history", "show the jobs that have ended", "--since 18:00 --user ci --failed",
        _PERIOD | _USER | {
            "host": reworded("host", "only this host's"),
            "app": Option("NAME", parse_name, "only this app's"),
            "batch": Option("ID", parse_name, "only this batch's, of any age"),
            "failed": Option(None, None, "only those that did not succeed"),
            "search": Option("WORDS", _search, "only those with words that begin so, of any age"),
            "limit": Option("N", keywords.bounded(1, 2**31), "only the latest N, of any age"),
            "events": Option(None, None, "show reservations, drains, and hosts coming and going"),
        },
        jobs.HISTORY, "EndedJob", history.history, "list[EndedJob | HistoryEvent]",
        jobs.arrange_history, history.read_query,
        pages=lambda api, values: history.HistoryPages(api, history.read_query(values))),
    Listing(
        "capacity", "print how many such jobs fit now", "--mem 24G --verbose",
        CAPACITY | {"verbose": Option(None, None, "break the number down by pool")},
        farm.CAPACITY, "", farm.fetch_capacity, "int | Capacity | list[dict[str, int]]",
        farm.arrange_capacity, call=ChooserApi.capacity),
    Listing(
        "jobs", "print the number of free slots", "--min 1 --max 32",
        SELECTION | {
            "min": Option("N", parse_count, "print at least this"),
            "max": Option("N", parse_count, "print at most this"),
        },
        (), "", farm.free_slots, "int", farm.arrange_number, farm.check_bounds, ChooserApi.jobs),
    Listing(
        "hosts", "show each host's load and rating", "--fields cpus,mem_free --sort -mem_free",
        SELECTION | {
            "all": Option(None, None, "include the hosts that are down"),
            "fields": Option("A,B", _field_names, "show these fields instead"),
            "sort": Option("FIELD", parse_name, "order by this field; -FIELD reverses"),
        },
        hosts.HOSTS, "", hosts.fetch_hosts, arrange=hosts.arrange_hosts, call=ChooserApi.hosts,
        for_columns={"columns_only": True}),
    Listing(
        "hostnames", "print the hosts' names", "--class build --format parallel", SELECTION,
        [hosts.HOST], "", ChooserApi.hostnames, "list[str]", hosts.arrange_names),
    Listing(
        "idle_host_names", "print a host's name for each free slot", "--class sim", SELECTION,
        [hosts.HOST], "", ChooserApi.idle_host_names, "list[str]", hosts.arrange_names),
    Listing(
        "classes", "show which hosts are in which classes", "", SELECTION,
        (), "ClassesRow", ChooserApi.host_classes, arrange=hosts.arrange_classes,
        call=ChooserApi.classes),
    Listing(
        "top", "show busy processes", "--host sim7 --sort mem",
        SELECTION | {"sort": Option("mem|cpu", parse_name, "order by this; mem has idle ones too")},
        hosts.TOP, "ProcessRow", processes.top, check=processes.check_order,
        pages=partial(processes.ProcessPages, only_busy=True)),
    Listing(
        "loads", "show busy processes with their comments and fixed loads", "--kill TERM",
        SELECTION, hosts.LOADS, "ProcessRow", processes.loads, pages=processes.ProcessPages),
    Listing(
        "holds", "show holds and waiters", "", SELECTION, jobs.HOLDS, "HoldRow"),
    Listing(
        "gpus", "show each GPU, and who is on it", "--host gpu3", SELECTION,
        hosts.GPUS, "GpuRow", ChooserApi.gpus, arrange=hosts.arrange_gpus),
    Listing(
        "counters", "show each licence or other counter, and who has it", "", {},
        farm.COUNTERS, "CounterRow", arrange=farm.arrange_counters),
    Listing(
        "reservations", "show present and booked reservations and drains", "--mine", SELECTION,
        hosts.RESERVATIONS, "ReservationRow", ChooserApi.reservations,
        arrange=lambda table, rows, values: table._replace(cuts=False, if_empty="")),
    Listing(
        "status", "show the chooser, its reporters and recent events", "", {},
        farm.STATUS, "ReporterRow", ChooserApi.status_report, "StatusReport", farm.arrange_status,
        call=ChooserApi.status),
    Listing(
        "shares", "show what each account holds and deserves", "", {},
        farm.SHARES, "AccountRow", ChooserApi.shares),
    Listing(
        "health", "show each host's track record for each app", "--reset --host sim7 --app vcs",
        flags("host", "app"), farm.HEALTH, "HealthRow", ChooserApi.health, "Health",
        farm.arrange_health),
    Listing(
        "usage", "show CPU time so far; with --since, all that was held, used and waited for",
        "--since 7d --by user",
        _PERIOD | {
            "by": Option("KIND", parse_kind, "only user, account, host, app, licence or farm"),
            "name": Option("NAME", parse_any_name, "only the one with this name"),
            "step": Option("TIME", parse_duration, "a row for each interval of this length"),
        },
        farm.USAGE, "UsageRow", usage.usage, "list[UsageRow | UsageSpan | AppSpan]",
        farm.arrange_usage, usage.check_period),
)
# fmt: on

LISTINGS = {listing.name: listing for listing in _TABLE}
