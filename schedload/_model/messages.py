"""The shapes of the messages between a client and a chooser, as docs/protocol.md describes them.

Making these classes takes time, so `rschedule best` imports this only for type checking.
Every frame also has an `op`. The keywords of a request are in `keywords`.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from schedload._model.fields import Fields

# With `room`, this key of a host has the memory that a job could get. No field can have the name.
MEM_ROOM = "mem room"

# Seconds since 1970. A CSV file shows such a column as a date and a time.
Time = Annotated[float, "time"]


# From a client to a chooser


class Hello(TypedDict):
    op: Literal["hello"]
    version: int
    role: Literal["client"]
    user: str | None
    host: str
    pid: int
    token: str | None
    # Lets a chooser that is not the leader answer from its history.
    history: NotRequired[bool]
    # Asks for a challenge, if this machine has a reporter.
    machine: NotRequired[str | None]
    # From an earlier welcome.
    resume: NotRequired[bytes]
    # From rweb. See `Connection`.
    relay: NotRequired[bool]
    visitor_uid: NotRequired[int | None]
    guest: NotRequired[bool]


class Log(TypedDict):
    path: bytes
    inode: str
    # Where the job's output begins.
    offset: int
    # Once it has ended: a checksum of the output's last bytes.
    sum: NotRequired[int]


class CopyStart(TypedDict):
    """The processes of one copy of a job, as its runner gives them."""

    rank: int
    namespace: str
    uid: int
    # The runner, and the leader of the job's session. Each `born` tells it from a later one.
    # They are one process, except in a job that an earlier release started.
    pid: int
    born: int
    session: int
    session_born: int
    log: NotRequired[Log]
    # Seconds from TERM to KILL. A job that an earlier release started has none.
    grace: NotRequired[float]


class JobStart(TypedDict):
    id: str
    command: str
    serial: int
    copies: list[CopyStart]
    detached: NotRequired[bool]
    # If its user gave one. 0 is no limit.
    time_limit: NotRequired[float]
    # In a claim, the seconds since it started.
    age: NotRequired[float]
    # For a batch's job: the file for its stdout, on the submitter's machine.
    output: NotRequired[bytes]
    # Whether its other copies are ended when one fails.
    fail_fast: NotRequired[bool]


class CopyEnding(TypedDict):
    """Only the reason, if it is `lost` or `unstarted`."""

    reason: str
    status: NotRequired[int]
    elapsed: NotRequired[float]
    cpu_time: NotRequired[float]
    peak_mem: NotRequired[int]
    # The size of a detached job's log at its end, and a checksum of its last bytes.
    log_end: NotRequired[int]
    log_sum: NotRequired[int]
    message: NotRequired[str]


class EndedLog(Log):
    end: NotRequired[int]


class Progress(TypedDict):
    """Of a batch. The jobs that are not counted have yet to run, or were cancelled."""

    jobs: int
    ok: int
    failed: int
    running: int
    waiting: int


class PlanUpdate(TypedDict):
    id: str
    # What it waits for, unless it is in line.
    reason: str
    # The frame of its request.
    request: dict[str, Any]
    current: NotRequired[int]
    may_retry: NotRequired[bool]
    fetches: NotRequired[bool]
    # Of a batch: its counts, and if it is detached the file of its messages.
    progress: NotRequired[Progress]
    log: NotRequired[Log]
    # The lowest and the highest of its jobs' numbers.
    numbers: NotRequired[list[int]]


class PlanEnding(TypedDict):
    """With a `reason`, it makes a row in the history: for the try `last`, or the whole batch."""

    id: str
    reason: NotRequired[str]
    last: NotRequired[str]
    batch: NotRequired[str]
    command: NotRequired[str]
    status: NotRequired[int]
    message: NotRequired[str]
    log: NotRequired[Log | EndedLog]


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
    # The jobs that run under it, and whether it lasts only for their sake.
    jobs: NotRequired[list[JobStart]]
    released: NotRequired[bool]


class Beat(TypedDict, total=False):
    """Empty, unless the owner is comparing its list of holds with the chooser's."""

    holds: list[Claim]
    pending: list[str]
    serial: int
    # The ids of the jobs that it is starting or running.
    running: list[str]


class JobResult(TypedDict):
    host: str
    outcome: str
    elapsed: NotRequired[float]


# From a chooser to a client: connecting and picking


class Welcome(TypedDict):
    version: int
    revision: int
    software: str
    time: Time
    epoch: str
    store: str
    replicated: bool
    standby: bool
    # Whom it takes the caller for, and by what kind of token; None if it has no credentials.
    user: str
    admin: bool
    token: Literal["personal", "shared"] | None
    # Whether anything proves `user`. If not, its machine may have a reporter that did not answer.
    proved: bool
    reporter_away: NotRequired[bool]
    vouched: NotRequired[bool]
    # The setting `trust_stated_names` is on.
    trusts_names: NotRequired[bool]
    # For a login: its end, and what lets this process connect again after that.
    expires: NotRequired[Time]
    resume: NotRequired[bytes]


class Waiting(TypedDict):
    # The most seconds until the next frame.
    next: float
    # Only for a request with `progress`.
    reason: NotRequired[str]
    place: NotRequired[int]
    # Only from a standby.
    standby: NotRequired[bool]


class Slot(TypedDict):
    host: str
    load: float
    mem: NotRequired[int]
    gpus: NotRequired[list[int]]
    # Only for a share: what it holds of each of those GPUs.
    gpu_mem: NotRequired[int]
    # And the memory of the largest of them.
    gpu_total: NotRequired[int]
    # Whether the request gave `cpus`.
    names_cpus: NotRequired[bool]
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
    # Whether it has something that a standby would not grant.
    needs_primary: NotRequired[bool]
    # Not sent: the client adds the welcome of the connection that the answer came by.
    welcome: Welcome


class BeatAnswer(TypedDict):
    lost: list[str]
    holds: int
    lapses: int
    # Seconds: until the chooser would end the holds, and until the next beat is due.
    silence: float
    next: float
    standby: bool


class Release(TypedDict):
    released: bool
    # The jobs for which it stays charged; and, if there was no such hold, who else has the key.
    jobs: NotRequired[list[str]]
    others: NotRequired[list[str]]


class Started(TypedDict):
    state: Literal["started", "later", "lapsed", "unsupervised"]
    # For each copy, its reporter's socket and user, and its name there; or None.
    reporters: NotRequired[list[tuple[str, int, str] | None]]
    # The farm's, for a job that gave none.
    time_limit: NotRequired[float]
    # For `later` from a standby: the reason, in words.
    why: NotRequired[str]
    # The hosts that cannot supervise a detached job.
    hosts: NotRequired[list[str]]


class ConditionCount(TypedDict):
    condition: str
    removed: int
    # The same in plain words, such as "6 are reserved".
    text: str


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
    # The first line of `text`.
    heading: str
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
    # The ids of the jobs that it is for.
    jobs: list[str]
    # Of the job that it is for, if any.
    command: str


class JobFacts(TypedDict):
    id: str
    batch: str | None
    user: str
    command: str
    app: str | None
    account: str
    # For each copy.
    hostnames: list[str]
    gpus: list[list[int]]
    # What all the copies together asked for.
    cpus: float
    mem: int
    use: dict[str, int]
    waited: float
    # Only if its user wrote one.
    comment: NotRequired[str]
    # With no app, the name under which its use is counted.
    program: NotRequired[str]
    # In words, what else it asked for, such as GPUs or a class.
    needs: NotRequired[str]
    # How many jobs its batch has.
    batch_size: NotRequired[int]
    name: NotRequired[str]
    # If it is detached: the machine whose spool has it.
    spool: NotRequired[str]


class CopyState(TypedDict):
    # `running`, or the reason for its end.
    state: str
    status: int | None


class Copies(TypedDict):
    # By rank, if it has several.
    copies: NotRequired[list[CopyState]]


class Away(TypedDict):
    host: str
    since: Time


class PlanNotes(TypedDict):
    # Of its batch as a whole.
    progress: NotRequired[Progress]
    batch_name: NotRequired[str]
    # If its spool is.
    away: NotRequired[Away]


class GpuFigures(TypedDict):
    """Only of a job whose GPUs were measured."""

    # In percent: now, or on average if it has ended.
    gpu_util: NotRequired[int]
    peak_gpu_mem: NotRequired[int]


class _LiveJob(JobFacts):
    state: Literal["waiting", "running"]
    reason: str | None
    place: int | None
    elapsed: float | None
    used_cpus: float | None
    used_mem: int | None


class JobRow(_LiveJob, GpuFigures, Copies, PlanNotes):
    pass


class KeptOn(TypedDict):
    # For a detached batch's job: its own host and address, where its output may still be.
    kept_on: NotRequired[tuple[str, str | None]]


class LogPlace(Log, KeptOn):
    """With an empty `inode` it is the stdout of a batch's job, which its job log identifies."""

    # Where the job's output ends, once that is known.
    end: int | None
    host: str
    address: str | None


class _JobEnding(JobFacts):
    started: Time | None
    ended: Time
    elapsed: float | None
    status: int | None
    reason: str
    cancelled_by: str | None
    cpu_time: float | None
    peak_mem: int | None
    message: str | None


class HistoryRow(_JobEnding, GpuFigures, Copies):
    """The row of a batch as a whole has its own id as `batch`."""

    logs: list[LogPlace]


class _ShownEnding(_JobEnding):
    log: str | None
    # The name of the signal that its status stands for.
    signal: str | None


class EndedJob(_ShownEnding, GpuFigures, Copies):
    """A `HistoryRow` as the client gives it."""


class HistoryEvent(TypedDict):
    time: Time
    event: str
    hostname: str
    user: str | None
    text: str
    parts: NotRequired[list[str | float]]


class Runner(CopyStart):
    """Of a running job's first copy that has not ended."""

    id: str
    user: str
    host: str
    address: str | None


class JobState(TypedDict):
    """`away` is not in line, since its submitter is stopped, dead or about to ask again."""

    state: Literal["waiting", "running", "away", "ended", "unknown"]
    logs: list[LogPlace]
    # True if it runs, or if its end is only a guess.
    may_run: NotRequired[bool]
    runner: NotRequired[Runner]
    away: NotRequired[Away]
    # Not sent: the client notes the choosers that it could not ask.
    unasked: NotRequired[list[str]]
    # Once it has ended.
    status: NotRequired[int | None]
    reason: NotRequired[str]
    cancelled_by: NotRequired[str | None]
    message: NotRequired[str | None]
    elapsed: NotRequired[float | None]
    hostnames: NotRequired[list[str]]
    spool: NotRequired[str]


class PlansAnswer(TypedDict):
    # Whether the submitter should name all its plans again.
    afresh: bool
    # By id, who cancelled each plan; and the ids that were promoted, the latest last.
    cancelled: dict[str, str]
    promoted: list[str]
    # Those of the ids asked about that neither wait nor run.
    awaited: dict[str, JobState]
    tries: dict[str, JobState]
    welcome: Welcome


class CancelRow(CopyStart):
    """A copy that still runs."""

    id: str
    host: str
    address: str | None
    # Why the chooser cannot have it ended or signalled, if it cannot.
    obstacle: Literal["unsupervised", "silent_host"] | None


class GpuHold(TypedDict):
    user: str
    key: str
    jobs: list[str]
    # None if it has the whole device.
    mem: int | None


class GpuProcess(TypedDict):
    pid: int
    user: str | None
    command: str
    mem: int
    # Whether it is in no job of a hold on this device, nor its user's.
    outside: bool


class GpuRow(TypedDict):
    hostname: str
    index: int
    model: str | None
    state: str
    # Why it is withheld, or why its host takes no work.
    reason: str | None
    util: float | None
    mem_total: int | None
    mem_used: int | None
    mem_free: int | None
    users: list[str]
    holds: list[GpuHold]
    processes: list[GpuProcess]
    # Seconds, only once it has been held and idle for `gpu_idle_after`.
    idle: float | None


class CounterRow(TypedDict):
    name: str
    total: int
    used: int
    waiting: int
    users: list[str]
    # By user.
    held: dict[str, int]
    outside: int
    per_host: bool
    problem: str | None


class Running(TypedDict):
    """A hold, with its `key`; or else a busy process, with its `pid`."""

    user: str
    key: str | None
    jobs: list[str]
    pid: int | None
    command: str
    # Only if its user wrote one.
    comment: NotRequired[str]


ReservationRow = TypedDict(
    "ReservationRow",
    {
        "id": str,
        "hostname": str,
        "user": str,
        "from": Time,
        "until": Time | None,
        "comment": str,
        # "reservation" or "drain".
        "kind": str,
        "running": list[Running],
    },
)


class Notice(TypedDict):
    """Something to tell the user about a change that was made."""

    code: Literal["ends_early", "overlaps", "still_booked", "booking_cancelled"]
    message: str
    # Only if the message mentions a time. See `sentences`.
    parts: NotRequired[list[str | float]]


class AccountRow(TypedDict):
    account: str
    weight: float
    held: float
    deserved: float
    waiting: int
    limit: dict[str, float]
    # In percent, the largest part of the farm's CPUs, memory or GPUs that it holds.
    part: float


class PoolRow(TypedDict):
    pool: str
    parent: str | None
    hosts: int
    cpus: float
    free_cpus: int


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
    records: list[HealthRow]
    apps: list[AppRow]


class UsageRow(TypedDict):
    kind: Literal["user", "account", "host"]
    name: str
    total: float
    recent: float


class UsageSamples(TypedDict):
    """One chooser's part of a report of use. A row has only the sums that were measured."""

    rows: list[dict[str, Any]]
    problem: str | None
    epoch: str
    replicated: bool


# Amounts are units times seconds, and None if they were not measured. `covered` is the seconds that
# have samples. Only a host, a licence and the farm have that and the totals.
UsageSpan = TypedDict(
    "UsageSpan",
    {
        "kind": str,
        "name": str,
        "from": Time,
        "until": Time,
        "covered": float | None,
        "cpu_held": float,
        "cpu_used": float | None,
        "cpu_unused": float | None,
        "cpu_total": float | None,
        "mem_held": float,
        "mem_used": float | None,
        "mem_unused": float | None,
        "mem_total": float | None,
        "gpu_held": float,
        "gpu_used": float | None,
        "gpu_unused": float | None,
        "gpu_total": float | None,
        "licence_held": float,
        "licence_used": float | None,
        "licence_unused": float | None,
        "licence_total": float | None,
        "licences": dict[str, float],
        "grants": int,
        "wait_total": float,
        "wait_max": float,
    },
)


class AppSpan(UsageSpan):
    """The figures of the jobs that ended in the span. A typical one is the median."""

    typical_mem: int | None
    largest_mem: int | None
    typical_elapsed: float | None
    largest_elapsed: float | None


class ReporterRow(TypedDict):
    hostname: str
    state: Literal["up", "slow", "gone"]
    version: str | None
    age: float | None
    silence: float | None
    problems: list[str]
    # Where they apply. Times are seconds since 1970.
    down_since: NotRequired[Time | None]
    reserved: NotRequired[str]
    reserved_until: NotRequired[Time | None]
    drained: NotRequired[str]
    drained_until: NotRequired[Time | None]
    # The code of each of the `problems`.
    problem_codes: list[str]


class Room(TypedDict):
    used: int
    limit: int | None


class RefusedPeer(TypedDict):
    address: str
    # None if it did not get as far as saying who it is.
    hostname: str | None
    reason: str
    cause: str


class ChooserStatus(TypedDict):
    hostname: str
    version: str
    age: float
    store: str
    role: Literal["primary", "standby", "leader"]
    hosts: int
    clients: int
    holds: int
    waiters: int
    problems: list[str]
    problem_codes: list[str]
    room: Room | None
    refused: list[RefusedPeer]


class Event(TypedDict):
    time: Time
    text: str
    parts: NotRequired[list[str | float]]


class Status(TypedDict):
    rows: list[ReporterRow]
    chooser: ChooserStatus
    events: list[Event]


class StatusReport(TypedDict):
    chooser: ChooserStatus
    hosts: list[ReporterRow]
    events: list[Event]


class Output(TypedDict):
    host: str
    path: str


class BatchTotals(TypedDict):
    """Each job counts once, by its last try. `jobs` is None if that is not known."""

    jobs: int | None
    ok: int
    failed: int
    running: int
    waiting: int
    cpu_time: float
    peak_mem: int | None


class JobReport(TypedDict):
    """What `show` gives. `job` is the row of `ps` or `history`, if there is one."""

    id: str
    user: str | None
    state: Literal["waiting", "running", "away", "ended"]
    # Why it waits, or how it ended, in words.
    summary: str
    job: JobRow | EndedJob | None
    output: list[Output]
    tries: list[JobRow | EndedJob]
    totals: BatchTotals | None
    # The first of them, if there are many.
    failures: list[EndedJob]
