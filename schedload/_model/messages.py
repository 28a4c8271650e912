"""The shapes of the messages between a client and a chooser, as docs/protocol.md describes them.

Import this only under TYPE_CHECKING: it needs `typing`, which `rschedule best` does not load.
Every frame also has an `op`. The keywords of a request are in `keywords`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

if TYPE_CHECKING:
    from schedload._model.fields import Fields


# From a client to a chooser


class Hello(TypedDict):
    op: Literal["hello"]
    version: int
    role: Literal["client"]
    user: str
    host: str
    pid: int
    token: str | None


class Claim(TypedDict):
    """What a chooser needs to take over an owned hold. The hold's keywords are sent beside it."""

    slots: list[Slot]
    exclusive: bool
    # Seconds since it was granted, and since it was last renewed.
    age: float
    renewed: float
    # From the welcome of the chooser that last confirmed it.
    epoch: str
    store: str


class Beat(TypedDict, total=False):
    """Empty, unless the owner is comparing its list of holds with the chooser's."""

    holds: list[Claim]
    pending: list[str]
    serial: int


class JobResult(TypedDict):
    host: str
    outcome: str
    elapsed: NotRequired[float]


# From a chooser to a client: connecting and picking


class Welcome(TypedDict):
    version: int
    software: str
    epoch: str
    store: str
    replicated: bool
    # The keywords that it knows and release 1.0.0 did not.
    keywords: NotRequired[list[str]]


class Waiting(TypedDict):
    # The most seconds until the next frame.
    next: float
    # Only for a request with `progress`.
    reason: NotRequired[str]
    place: NotRequired[int]


class Slot(TypedDict):
    host: str
    load: float
    mem: NotRequired[int]
    gpus: NotRequired[list[int]]
    cpu_set: NotRequired[list[int]]
    use: NotRequired[dict[str, int]]
    address: NotRequired[str]
    # The value for CUDA_VISIBLE_DEVICES.
    cuda: NotRequired[str]
    fake: NotRequired[bool]
    # The attached process, and what tells it from a later one with the same PID.
    pid: NotRequired[int]
    born: NotRequired[object]


class Grant(TypedDict):
    key: str
    slots: list[Slot]
    exclusive: bool
    # Not sent: the client adds the welcome of the connection that the answer came by.
    welcome: Welcome


class BeatAnswer(TypedDict):
    lost: list[str]
    holds: int
    lapses: int
    # Seconds: until the chooser would end the holds, and until the next beat is due.
    silence: float
    next: float


class ConditionCount(TypedDict):
    condition: str
    removed: int


class FailedCondition(TypedDict):
    condition: str
    actual: str


class NearMiss(TypedDict):
    hostname: str
    fails: list[FailedCondition]


class RatedHost(TypedDict):
    hostname: str
    rating: float
    terms: Fields
    speed: NotRequired[float]
    estimated_seconds: NotRequired[float]


class Explanation(TypedDict):
    outcome: Literal["chosen", "not_now", "impossible"]
    text: str
    hostname: str | None
    hostnames: list[str]
    hosts: int
    remaining: int
    conditions: list[ConditionCount]
    nearest: list[NearMiss]
    winner: RatedHost | None
    runner_up: RatedHost | None
    notes: list[str]


class PoolCapacity(TypedDict):
    pool: str | None
    jobs: int
    hosts: int
    hosts_with_room: int
    free_cpus: int
    free_gpus: int
    free_mem: int
    largest_free_mem: int


class Capacity(TypedDict):
    jobs: int
    limited_by: str
    pools: list[PoolCapacity]


# From a chooser to a client: listings. The client gathers the `rows` frames into the answer.


class HostListing(TypedDict):
    rows: list[Fields]
    epoch: str
    version: int
    # Whether `rows` and `gone` are only the changes since the version that was asked about.
    update: bool
    gone: list[str]


class LayersRow(TypedDict):
    const: Fields
    stored: Fields
    dynamic: Fields
    derived: Fields
    holds: list[HoldRow]
    # A list of processes, still packed as its reporter sent it.
    processes: bytes


class ClassesRow(TypedDict):
    hostname: str
    classes: list[str]


class SlotsRow(TypedDict):
    hostname: str
    address: str | None
    fake: bool
    cpus: float
    slots: int


class ProcessRow(TypedDict):
    hostname: str
    address: str | None
    pid: int
    user: str
    nice: int
    mem: int
    state: str
    cpu_time: float
    pctcpu: float
    command: str
    comment: NotRequired[str]
    fixed_load: NotRequired[float]
    req_host: NotRequired[str]
    # The process runs on `req_host`, and puts a fixed load on the fake host `hostname`.
    remote: NotRequired[bool]


class HoldRow(TypedDict):
    state: Literal["held", "waiting"]
    key: str
    user: str
    user_host: str
    user_pid: int
    priority: int
    comment: str
    account: str
    app: str | None
    owned: bool
    hostnames: list[str]
    load: float
    slots: list[Slot]
    waited: float
    age: float
    expires_in: float | None


class HoldListing(TypedDict):
    rows: list[HoldRow]
    # Counts for the whole farm.
    held: int
    waiting: int


class AccountRow(TypedDict):
    account: str
    weight: float
    held: float
    deserved: float
    waiting: int
    limit: dict[str, float]


class PoolRow(TypedDict):
    pool: str
    parent: str | None
    hosts: int
    cpus: float
    free_cpus: int


class Shares(TypedDict):
    configured: bool
    accounts: list[AccountRow]
    pools: list[PoolRow]


class HealthRow(TypedDict):
    hostname: str
    app: str
    state: str
    allowance: int | None
    running: int
    streak: int
    ok: int
    failed: int
    wrong: int
    run_time: float | None
    turnaround: float | None
    speed: float | None


class AppRow(TypedDict):
    app: str
    failing_everywhere: bool
    speed_mean: float
    speed_deviation: float
    size_mean: float
    size_deviation: float


class Health(TypedDict):
    rows: list[HealthRow]
    apps: list[AppRow]


class UsageRow(TypedDict):
    kind: Literal["user", "account", "host"]
    name: str
    total: float
    recent: float


class ReporterRow(TypedDict):
    hostname: str
    state: Literal["up", "slow", "gone"]
    version: str | None
    age: float | None
    silence: float | None
    problems: list[str]


class ChooserStatus(TypedDict):
    hostname: str
    version: str
    age: float
    store: str
    hosts: int
    clients: int
    holds: int
    waiters: int


class Event(TypedDict):
    time: float
    text: str


class Status(TypedDict):
    rows: list[ReporterRow]
    chooser: ChooserStatus
    events: list[Event]
