"""A request, once it has been read and checked."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from schedload._core.bookings.booking import Terms
from schedload._core.hosts.charge import Counters
from schedload._core.hosts.state import HostState
from schedload._core.policy import Policy
from schedload._expr.expression import compile_expression
from schedload._model import keywords
from schedload._model.errors import AuthError, UsageError
from schedload._model.keywords import EVERY_CPU
from schedload._model.text import MAX_NAME

# Jobs that name neither an app nor a program share this record.
UNNAMED_APP = "-"
_OWN_ENDING = "'s)"

# In a request for GPUs these are each device's own, and not its host's.
DEVICE_FIELDS = frozenset({"gpu_model", "gpu_mem_total"})

PACK, FASTEST = "pack", "fastest"

arrivals = itertools.count()


class Unbooked(NamedTuple):
    """No booking starts at or before `through`, by the wall clock."""

    through: float
    # This user's reservations do not count.
    user: str
    # If true, no reservation counts, and only drains do.
    allow_reserved: bool


class Selection(NamedTuple):
    """Which hosts are meant, however busy they are."""

    classes: tuple[str, ...] = ()
    match: str | None = None
    allow_reserved: bool = False
    pool: str | None = None
    real: bool = False
    # Keys of the only hosts that will do.
    among: tuple[str, ...] | None = None
    # If true, hosts with `by_request` are included although no class is named.
    named: bool = False
    # A level, and the platform class at that level.
    platform: tuple[str, str] | None = None
    reserved_by: str | None = None
    unbooked: Unbooked | None = None
    # This is true only in a request to book a host for later.
    allow_drained: bool = False
    # Whether `among` is the one host that a sticky request keeps to.
    is_kept: bool = False


WHOLE_FARM = Selection(allow_reserved=True, named=True)


class DeviceNeeds(NamedTuple):
    """What each GPU of a slot must be."""

    mem: int = 0
    model: str | None = None
    # Whether the slot takes only `mem` of the device.
    shared: bool = False
    # The clauses of the request's match that read one of DEVICE_FIELDS.
    match: str | None = None


ANY_DEVICE = DeviceNeeds()


class Needs(NamedTuple):
    """What one slot takes."""

    load: float = 1
    cpus: int = 0
    mem: int = 0
    gpus: int = 0
    host_use: Counters = ()
    farm_use: Counters = ()
    bind: bool = False
    free_cpu: bool = False
    device: DeviceNeeds | None = None

    def has_gpus_like(self, other: Needs) -> bool:
        """Whether each of its GPUs would do for `other` too."""
        mine, theirs = self.device or ANY_DEVICE, other.device or ANY_DEVICE
        return (
            mine.shared == theirs.shared
            and mine.mem >= theirs.mem
            and theirs.model in (None, mine.model)
            and theirs.match in (None, mine.match)
        )

    def load_on(self, host: HostState) -> float:
        return host.cpus if self.load == EVERY_CPU else self.load

    @property
    def exclusive(self) -> bool:
        return bool(self.gpus or self.host_use or self.farm_use or self.bind)


class Query(NamedTuple):
    """All that decides which hosts can take a slot, and in what order. It is the key of a view."""

    selection: Selection = Selection()
    needs: Needs = Needs()
    rating: str | None = None
    # Whether `selection.among` is in the caller's order of preference.
    ranked: bool = False
    # For `fastest`: the app, the version of its estimates, and whether the job is a small one.
    speed: tuple[str, int, bool] | None = None

    @property
    def matches(self) -> list[str]:
        """The expressions that a host, and each of its devices, must meet."""
        return list(filter(None, [self.selection.match, (self.needs.device or ANY_DEVICE).match]))

    @property
    def rates_by_expression(self) -> bool:
        return self.rating not in (None, PACK, FASTEST)


class Gate(NamedTuple):
    """Conditions on the matching hosts taken together."""

    max_jobs: float = -1
    jobs_running: float = 0
    keep_idle_cpus: float = 0


class Part(NamedTuple):
    """One or more like slots."""

    query: Query
    slots: int = 1
    distinct: bool = False
    gate: Gate | None = None
    avoid: tuple[str, ...] = ()
    favor_host: str | None = None
    # The checked keywords that have no field above. Each is read by the rule that it belongs to.
    keywords: tuple[tuple[str, Any], ...] = ()

    def keyword(self, name: str) -> Any:
        return dict(self.keywords).get(name) if self.keywords else None


_HAVE_FIELDS = frozenset(
    {*Selection._fields, *Needs._fields, *Query._fields, *Gate._fields, *Part._fields}
    | {"host", "hosts", "mine", "hold_load", "use", "count", "here"}
    | {"gpu_mem", "gpu_model", "gpu_shared"}
)


class Caller(NamedTuple):
    user: str
    host: str = ""
    pid: int = 0
    admin: bool = False


def is_own_name(app: str) -> bool:
    """Whether it is like `make (alice's)`, the name of one user's jobs that gave no app."""
    return app.endswith(_OWN_ENDING)


def is_default_name(app: str) -> bool:
    return app == UNNAMED_APP or is_own_name(app)


def _record_name(options: dict[str, Any], user: str) -> str | None:
    app: str | None = options.get("app")
    # An app such as `make (bob's)` is taken as a program, so that nobody can write bob's record.
    if app and not is_own_name(app):
        return app
    if program := app or options.get("program"):
        # The last "(" must be the one before the user, or two users could share a name.
        whose = f" ({user.replace('%', '%25').replace('(', '%28')}{_OWN_ENDING}"
        return f"{program[: max(1, MAX_NAME - len(whose))]}{whose}"
    return UNNAMED_APP if "job" in options else None


class Request:
    """One attempt to get a hold. `options` are checked hold keywords."""

    __slots__ = (
        "parts", "caller", "account", "key", "hold_time", "priority", "comment", "wait", "app",
        "size", "group", "platform", "job", "session", "serial", "since", "fixed_pid",
        "options", "arrival", "job_id", "terms", "parent",
    )  # fmt: skip

    def __init__(
        self,
        parts: tuple[Part, ...],
        caller: Caller,
        account: str,
        options: dict[str, Any],
        now: float,
    ) -> None:
        get = options.get
        self.parts = parts
        self.caller = caller
        self.account = account
        self.options = options
        self.key: str | None = get("hold_key")
        self.hold_time: float | None = get("hold_time")
        self.priority: int = get("priority", 0)
        self.comment: str = get("comment", "")
        self.wait: float = get("wait", 0)
        self.size: float | None = get("size")
        self.group: str | None = get("group")
        self.platform: str = get("platform", "coarse")
        # Names one job through its retries and replicas.
        self.job: str | None = get("job")
        # The one job that the hold is for, and with which it ends.
        self.job_id: str | None = get("job_id")
        # The job that is starting this one, and stays attached to it.
        self.parent: str | None = get("parent")
        # The name of its track record.
        self.app = _record_name(options, caller.user)
        # Names the owner of an owned hold.
        self.session: str | None = get("session")
        self.serial: int = get("serial", 0)
        self.since: float = now - get("waited", 0)
        self.fixed_pid: int | None = get("fixed_pid")
        # If given, its hosts are reserved on these terms, and it places no hold.
        self.terms: Terms | None = None
        self.arrival = next(arrivals)

    @property
    def length(self) -> float | None:
        """The longest that its work runs, if that is known."""
        return self.options.get("time_limit", self.hold_time) or None

    @property
    def origin(self) -> tuple[str | None, int]:
        """The same for an owner's request and its repeats."""
        return self.session, self.serial

    @property
    def named_app(self) -> str | None:
        """The app, unless it has a default name."""
        return None if not self.app or is_default_name(self.app) else self.app


def _gpu_needs(given: dict[str, Any]) -> tuple[int, DeviceNeeds | None]:
    mem, model = given.get("gpu_mem", 0), given.get("gpu_model")
    shared = given.get("gpu_shared", False)
    if shared and not mem:
        raise UsageError(
            "gpu_shared needs gpu_mem, the memory that the job takes on the device",
            keyword="gpu_shared",
        )
    if not (mem or model):
        return given.get("gpus", 0), None
    if given.get("gpus") == 0:
        raise UsageError("gpu_mem and gpu_model ask for a GPU, but gpus is 0", keyword="gpus")
    return given.get("gpus", 1), DeviceNeeds(mem, model, shared)


def _needs(given: dict[str, Any], policy: Policy, *, allow_none: bool) -> Needs:
    bind = given.get("bind", False)
    cpus = given.get("cpus", 1 if bind else 0)
    load = given.get("hold_load", cpus or 1)
    if cpus and load != cpus:
        raise UsageError(
            "cpus sets the load of the hold; give only one of cpus and hold_load",
            keyword="hold_load",
        )
    quantum = policy.memory_quantum or 1
    mem = -(-given.get("mem", 0) // quantum) * quantum
    gpus, device = _gpu_needs(given)
    use = given.get("use", ())
    asks_for_room = allow_none or cpus or mem or gpus or use or given.get("count", 1) > 1
    return Needs(
        load=load,
        cpus=cpus,
        mem=mem,
        gpus=gpus,
        host_use=tuple(pair for pair in use if pair[0] not in policy.counters),
        farm_use=tuple(pair for pair in use if pair[0] in policy.counters),
        bind=bind,
        free_cpu=bool(allow_none or (asks_for_room and load)),
        device=device,
    )


def _check_expression(text: Any, keyword: str) -> None:
    try:
        compile_expression(text)
    except UsageError as error:
        error.fields["keyword"] = keyword
        raise


def _split_match(match: str) -> tuple[str | None, str | None]:
    """Its clauses about the host, and those about each device."""

    def joined(texts: list[str]) -> str | None:
        return " and ".join(f"({text})" if texts[1:] else text for text in texts) or None

    clauses = compile_expression(match).clauses
    of_device = [one.text for one in clauses if not DEVICE_FIELDS.isdisjoint(one.names)]
    if not of_device:
        return match, None
    return joined([one.text for one in clauses if one.text not in of_device]), joined(of_device)


def build_part(given: dict[str, Any], policy: Policy, *, allow_none: bool) -> Part:
    """Make a part from checked keywords, in which `hosts` are keys and `mine` is a user."""
    pool, match, rating = given.get("pool"), given.get("match"), given.get("rating")
    if pool is not None:
        policy.pools_in_order(pool)
        rating = rating or policy.pools[pool].rating
    if match is not None:
        _check_expression(match, "match")
    if rating not in (None, PACK, FASTEST):
        _check_expression(rating, "rating")
    needs = _needs(given, policy, allow_none=allow_none)
    if needs.gpus and match:
        match, of_device = _split_match(match)
        if of_device:
            needs = needs._replace(device=(needs.device or ANY_DEVICE)._replace(match=of_device))
    selection = Selection(
        classes=given.get("classes", ()),
        match=match,
        allow_reserved=given.get("allow_reserved", False),
        allow_drained=given.get("allow_drained", False),
        pool=pool,
        real=given.get("real", False),
        among=given.get("hosts", given.get("among")),
        named="hosts" in given,
        reserved_by=given.get("mine") or None,
    )
    gate = Gate(**{name: given[name] for name in Gate._fields if name in given})
    return Part(
        Query(selection, needs, rating, given.get("ranked", False)),
        slots=given.get("count", 1),
        distinct=given.get("distinct", False),
        gate=gate if allow_none and gate != Gate() else None,
        avoid=given.get("avoid", ()),
        favor_host=given.get("favor_host", None if rating or needs.device else given.get("here")),
        keywords=tuple(sorted(pair for pair in given.items() if pair[0] not in _HAVE_FIELDS)),
    )


def check_request(request: Request) -> None:
    """Refuse what is wrong with a request as a whole."""
    if request.priority < 0 and not request.caller.admin:
        raise AuthError("a priority below 0 is for administrators", cause="not_admin")
    slots = 0
    for part in request.parts:
        slots += part.slots
        if part.query.needs.exclusive and not (
            request.hold_time != 0 if request.session else request.key and request.hold_time
        ):
            raise UsageError(
                "gpus, use and bind need an owned hold (`rschedule run`, `Client.hold`),"
                " or a hold key with a hold time"
            )
    if request.options.get("sticky") and (slots > 1 or request.parts[0].gate):
        raise UsageError(
            "sticky is for one slot, with no max_jobs or keep_idle_cpus", keyword="sticky"
        )
    if slots > keywords.MAX_SLOTS:
        raise UsageError(
            f"a request may take {keywords.MAX_SLOTS} slots, not {slots}", keyword="count"
        )
