"""The chooser's store, on a virtual clock."""

import json
from contextlib import closing
from functools import cache

import msgpack
import pytest

from schedload._chooser.storage.sqlite import SqliteStore
from schedload._core.bookings import calendar
from schedload._core.bookings.booking import Booking
from schedload._core.features import sticky
from schedload._core.holds.records import hold_record, store_key
from schedload._core.hosts.membership import Report
from schedload._core.hosts.state import JobSocket
from schedload._core.policy import Pool
from schedload._core.store_format import KINDS, check_version, read_about, read_store
from schedload._model.errors import JobCancelled, UsageError
from tests.core.driver import NEVER, Driver
from tests.stored.samples import (
    DATA,
    RELEASES,
    WALL,
    damages,
    execute,
    make_database,
    store_records,
)

LATEST = "1.1.0/chooser.sql"
SAMPLES = [f"{release}/{name}" for release in RELEASES for name in ("chooser.sql", "etcd.json")]
# A smaller farm, with the kinds of record and the keys that 2.0.0 added.
ADDED = "2.0.0/chooser.sql"
BATCH = "2.0.0/batch-store.sql"
NEIGHBOURS = "2.0.0/neighbours-store.sql"
PLANS = "2.0.0/plans-store.sql"
SYNC = "2.0.0/sync-store.sql"
OLDER_SAMPLES = sorted(path.name for path in DATA.glob("store-v1*.sql"))
# A detached job of the latest sample, and its hold.
JOB, ITS_HOLD = "sf46gbg89y", "df821473-1"
NAMESPACE = "00000000.4026531836.4026531833"

# A sound record may lack these keys, or any key of these maps.
OPTIONAL_FACTS = {"log", "program", "needs", "batch_size", "grace", "name", "spool"}
OPTIONAL_KEYS = {
    "closures", "layers", "released", "disowned", "usual_failures", "reserved_id", "drained_id",
    "pid", "born", "mem", "gpus", "gpu_mem", "cpu_set", "use",
    "comment", "metering", "voucher", "resume", "admin", "output", "doubted", "gpu_use",
    "fails_fast", "progress", "numbers", "fetches",
    *OPTIONAL_FACTS,
}  # fmt: skip
OPTIONAL_IN = {"options", "closures", "use", "ending"}
TEXT_OR_NUMBER = {
    f"{kind}{ending}" for kind in ("reserved", "drained") for ending in ("", "_by", "_id")
}

records_of = cache(store_records)


def restored(records):
    core = Driver(counters={"seat": 4})
    core.now = WALL
    core.farm.restore(msgpack.unpackb(msgpack.packb(records)), core.now)
    return core


def hosts_return(core):
    """Reporters say hello, and owners have had their second."""
    for name in "ac":
        report = Report({"hostname": name, "cpus": 64}, job_socket=JobSocket("s", 0, NAMESPACE))
        core.farm.join(report, core.now, interval=NEVER)
    core.add("b", osname="linux", archname="x86_64", class_sim=1)
    core.add("gpu1", 8, osname="linux", archname="aarch64", gpus=2, gpu_mem_total=40 * 2**30)
    core.advance(1)


def rewritten(core):
    """What today's writers make of everything that the farm has."""
    farm, jobs = core.farm, core.farm._jobs
    records = {store_key(hold): hold_record(hold, 0) for hold in core.holds()}
    records |= {f"job/{job.id}": job.record() for job in (jobs.running | jobs._lost).values()}
    records |= {calendar._store_key(one): calendar.record_of(one) for one in farm.calendar.upcoming}
    for (kind, key), fields in farm.calendar._pending.items():
        records[f"{'drain' if kind == 'drained' else 'reserve'}/{key}"] = fields
    for name, app in farm.records.apps.items():
        records[f"app/{name}"] = app.saved()
        records |= {f"record/{host}/{name}": one.saved() for host, one in app.records.items()}
    for key, group in farm.groups._groups.items():
        farm.groups._save(key, group)
        records[key] = farm.effects.changes.pop(key)
    records |= {f"host/{key}": one for key, one in farm.membership._last_seen.items()}
    records |= {f"ended/{row['id']}": row for row in farm.effects.endings}
    records |= {f"cancelled/{name}": by for name, by in jobs.submissions.cancelled.items()}
    for key in [*(f"plan/{name}" for name in jobs.plans.by_id), *jobs.plans._submitters]:
        records[key] = jobs.plans._record_of(key)
    return msgpack.unpackb(msgpack.packb(records | farm.sticky._last | farm.usage.rows))


def running(core):
    control = core.farm.job_control
    return {job.id: control.running_row(job, core.now) for job in control.running()}


def test_the_samples_have_every_kind_of_record():
    stored = read_store(records_of(LATEST) | records_of(ADDED) | records_of(PLANS), pytest.fail)
    assert {kind for kind, records in stored.items() if records} == set(KINDS)


@pytest.mark.parametrize(
    "sample", [*SAMPLES, *OLDER_SAMPLES, ADDED, BATCH, NEIGHBOURS, PLANS, SYNC]
)
def test_reading_a_sample_drops_and_changes_nothing(sample):
    records = dict(records_of(sample))
    check_version(records, sample)
    assert read_about(records, "new", pytest.fail) == records.pop("store")
    stored = read_store(records, pytest.fail)
    assert {
        f"{kind}/{name}": one for kind in stored for name, one in stored[kind].items()
    } == records


@pytest.mark.parametrize("sample", [LATEST, "1.1.0/etcd.json"])
def test_what_was_read_is_written_as_the_release_wrote_it(sample):
    records = store_records(sample)
    for key in filter(lambda key: key.startswith("hold/"), records):
        records[key]["options"].pop("batch_log", None)  # It is no longer written.
    written = rewritten(restored(records_of(sample))) | {"store": records["store"]}
    assert {key: written.get(key) for key in records} == records


def test_a_batchs_running_job_keeps_its_output_and_its_needs():
    records, key = records_of(BATCH), "job/bbdctcwack.2"
    core = restored(records)
    assert rewritten(core)[key] == records[key]
    assert running(core)["bbdctcwack.2"]["needs"] == "class sim, for at most 1h00m"


def test_a_job_keeps_its_parent_and_its_use_of_a_gpu():
    records, key = records_of(NEIGHBOURS), "job/ra3xnm25v9"
    core = restored(records)
    assert rewritten(core)[key] == records[key]
    assert running(core)["ra3xnm25v9"]["peak_gpu_mem"] == 30_000 * 2**20
    assert [hold.slots[0].borrowed for hold in core.holds()] == [0, 1]


def test_a_spools_plans_are_listed_as_they_were_and_then_as_away():
    records = records_of(PLANS)
    core = restored(records)
    keys = [key for key in records if key.startswith(("plan/", "spool/", "job/"))]
    assert [rewritten(core)[key] for key in keys] == [records[key] for key in keys]
    core.advance(5)
    plans = core.farm.job_control.plans.by_id
    assert [plan.cancelled_by for plan in plans.values() if not plan.is_waiting] == ["ann"]
    notes = plans["m6b3nmqftd"].notes
    assert (notes["progress"]["ok"], notes["batch_name"], notes["away"]["host"]) == (
        1,
        "sweep",
        "vm",
    )


def test_a_plan_that_fetches_still_does():
    records, key = records_of(SYNC), "plan/s76p5kx5kr"
    assert records[key]["fetches"] and rewritten(restored(records))[key] == records[key]


def test_new_records_are_written_as_the_release_wrote_them():
    sample, core = records_of(LATEST), Driver()
    core.now = 1798879703
    core.add("b", osname="linux", archname="x86_64", class_sim=1)
    core.add("Down", 16, reservable=1)
    booking = Booking(core.now, 2051222400, "reserved", "down", "ann", "timing", "jyvghgux67")
    core.farm.calendar.add(booking, core.now)
    hold = core.pick(user="ann", classes="sim", sticky=100, job_id="j", session="s")
    core.advance(10)
    core.run(core.farm.job_control.cancel("j", "ann", [], core.now))
    core.farm.save_figures(core.now, everything=True)
    written = core.farm.effects.changes
    assert hold not in core.holds()
    assert [written[key] for key in ("host/b", "reserve/down")] == [
        sample["host/b"],
        sample["reserve/down"],
    ]
    assert written["sticky/aebb75ba93d1b90ccfb255f0b1d409c8"] == {"host": "b", "until": 1798879803}
    assert written["usage/user/ann"] == [10, 10, 1798879713]
    assert written["ended/j"].pop("needs") == "class sim"
    assert (written["cancelled/j"], [*written["ended/j"]]) == ("ann", [*sample["ended/z8mh2dkbtz"]])


def test_sticky_keys_are_those_that_the_release_made():
    core = Driver(counters={"seat": 4}, pools={"default": Pool()})
    lines = (DATA / "1.1.0/sticky-keys.jsonl").read_text().splitlines()
    assert len(lines) == 22
    for row in map(json.loads, lines):
        assert sticky._key(core.request(sticky=100, **row["asked"])) == row["key"], row


@pytest.mark.parametrize("sample", SAMPLES)
def test_holds_groups_track_records_and_drains_are_in_force(sample):
    core = restored(records_of(sample))
    timed, bound = core.farm.ledger.find("ann", "timed"), core.farm.ledger.find("bob", "bound")
    asked = timed.request
    assert (asked.account, asked.comment, asked.priority, asked.app) == ("nightly", "née", 4, "sim")
    assert timed.expires == pytest.approx(WALL + 36500 * 86400, abs=600)
    assert [slot.record() for slot in timed.slots + bound.slots] == [
        {"host": "gpu1", "load": 2, "mem": 2**30},
        {"host": "gpu1", "load": 1, "gpus": [0], "cpu_set": [0], "use": {"disk": 1, "seat": 1}},
    ]
    hosts_return(core)
    lint = [row for row in core.health_rows() if row["app"] == "lint"]
    assert [(r["hostname"], r["ok"], r["failed"], r["allowance"], r["run_time"]) for r in lint] == [
        ("b", 0, 2, 16, None),
        ("gpu1", 2, 0, None, 6),
    ]
    assert [core.best(user="ann", group=name, hold_time=9) for name in ("arm", "x86")] == [
        "gpu1",
        "b",
    ]
    assert {"ann", "nightly", "gpu1"} < {row["name"] for row in core.usage_rows()}
    drain = core.farm.calendar.present("drained", "down", core.now)
    assert (drain.user, drain.text, drain.until) == ("ops", "new disk", None)
    assert core.notes() == []
    core.check_invariants()


def test_jobs_bookings_and_sticky_picks_are_in_force():
    core = restored(records_of(LATEST))
    assert {key: (row["cpus"], row["use"]) for key, row in running(core).items()} == {
        "fbb5djdsh6": (1, {"seat": 1}),
        JOB: (2, {"seat": 1}),
        "kxeqpkse46.1": (1, {}),
        "wvk6gm9hdw": (2, {}),
    }
    assert [(row["id"], row["reason"]) for row in core.farm.effects.endings] == [
        ("z8mh2dkbtz", "cancelled")
    ]
    assert [(one.user, one.text, one.until) for one in core.bookings("down")] == [
        ("ops", "new disk", None),
        ("ann", "timing", 2051222400),
        ("bob", "deadline", 2082765600),
    ]
    assert [(one.id, one.kind, one.start) for one in core.bookings("b")] == [
        ("kyc7xmtqsc", "drained", 2085436800)
    ]
    hosts_return(core)
    assert (core.host("a").held_load, core.capacity(use="seat")) == (6, 0)
    # This job was given up as lost. Its host is back, so it is charged again.
    assert "gufjhvyes6" in running(core) and core.host("c").held_mem == 2**20
    with pytest.raises(JobCancelled, match="cancelled by ann"):
        core.pick(user="ann", job_id="z8mh2dkbtz")
    core.add("idle", 64, class_sim=1)
    picks = [
        core.best(user=user, classes="sim", sticky=100, hold_time=9) for user in ("ann", "bob")
    ]
    assert picks == ["b", "idle"]
    core.check_invariants()


def distinct_damages(kind):
    """For each key that a record of this kind has in any sample, each kind of damage."""
    seen = set()
    for sample in [LATEST, *SAMPLES, ADDED, BATCH, NEIGHBOURS, PLANS]:
        for key, record in records_of(sample).items():
            found = [one for one in damages(record) if key.startswith(kind + "/")]
            yield from ((sample, key, one) for one in found if (one.how, one.keys) not in seen)
            seen |= {(one.how, one.keys) for one in found}


def may_be_sound(damage):
    if damage.how == "swapped":
        return damage.key in TEXT_OR_NUMBER
    above = damage.keys[-2] if len(damage.keys) > 1 else ""
    # These keys are optional only in a slot, and an ending needs its reason and status.
    is_needed = above in ("facts", "start") and damage.key not in OPTIONAL_FACTS
    is_needed |= above == "ending" and damage.key in ("reason", "status")
    is_optional = damage.key in OPTIONAL_KEYS or above in OPTIONAL_IN
    return damage.how == "missing" and is_optional and not is_needed


@cache
def whole(sample):
    return rewritten(restored(records_of(sample)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_key_is_named_and_costs_no_other_record(kind):
    cases = list(distinct_damages(kind))
    assert cases
    for sample, key, damage in cases:
        records = records_of(sample)
        core = restored(records | {key: damage.record})
        named = [note for note in core.notes() if f"record {key} " in note and damage.key in note]
        assert named or may_be_sound(damage), (key, damage)
        assert core.farm.effects.changes == {}, (key, damage)
        found = rewritten(core)
        lost = [one for one in records if found.get(one) != whole(sample).get(one)]
        assert lost in ([], [key]), (key, damage)
        if damage.how == "unknown" and "use" not in damage.keys:
            assert lost == [], (key, damage)
        hosts_return(core)
        core.advance(60)
        assert core.usage_rows() and core.best()
        assert core.health_rows() or sample in (ADDED, BATCH, NEIGHBOURS, PLANS)
        assert all(row["user"] for row in running(core).values())
        core.check_invariants()


def test_the_hold_of_a_job_that_cannot_be_read_stays_until_it_is_released():
    records = records_of(LATEST)
    core = restored(records | {f"job/{JOB}": {}})
    hosts_return(core)
    core.advance(3600, step=600)
    assert f"ann's hold {ITS_HOLD} stays until it is released" in core.notes()[1]
    assert core.release(core.farm.ledger.find("ann", ITS_HOLD))
    assert core.farm.ledger.find("ann", ITS_HOLD) is None

    core = restored({key: one for key, one in records.items() if key != f"job/{JOB}"})
    assert core.farm.ledger.find("ann", ITS_HOLD) is None


def test_the_bookings_of_a_host_whose_record_cannot_be_read_stand():
    core = restored(records_of(LATEST) | {"host/down": None})
    assert [one.user for one in core.bookings("down")] == ["ops", "ann", "bob"]
    assert core.resolve("Down") == "down"
    core.add("Down")
    assert core.best(host="down") is None


@pytest.mark.parametrize("layers", [b"\xc1", msgpack.packb([{"cpus": "many"}, {}, {}])])
@pytest.mark.parametrize("name", ["down", "b"])
def test_a_host_whose_fields_are_damaged_is_known_without_them(name, layers):
    """`down` is drained, so its fields are read at once. Those of `b` are read when needed."""
    records, key = records_of(LATEST), f"host/{name}"
    listed, joined = (restored(records | {key: records[key] | {"layers": layers}}) for _ in "12")
    for _ in range(2):
        assert listed.farm.membership.last_known(name).cpus == 1
    assert joined.add(name, 3).cpus == 3
    for core in listed, joined:
        (note,) = core.notes()
        assert f"record {key} is used in part" in note


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("hold/3/ann/timed", b"\xc1", "it cannot be decoded"),
        ("hold/3/ann/timed", b"\x82\xa3key", "it cannot be decoded"),
        ("hold/3/ann/timed", None, "it cannot be decoded"),
        ("hold/3/ann/timed", 7, "it must be a map, not 55"),
        ("novel/a", b"\x01", "its kind is unknown"),
        ("usage/novel", b"\x01", "its kind is unknown"),
        (b"\xff", b"\x01", "its kind is unknown"),
    ],
)
def test_a_row_that_is_no_record_is_named_and_stays_in_the_file(tmp_path, key, value, fault):
    path = make_database(tmp_path / "chooser.db", LATEST)
    execute(path, "REPLACE INTO records VALUES (?, ?)", key, value)
    core = Driver()
    with closing(SqliteStore(str(tmp_path))) as store:
        core.farm.restore(store.saved, WALL)
        store.submit(core.farm.effects.changes, durable=False)
    name = key if isinstance(key, str) else "\ufffd"
    assert core.notes() == [f"the stored record {name} is skipped: {fault}"]
    assert core.farm.ledger.find("bob", "bound")
    assert execute(path, "SELECT value FROM records WHERE key = ?", key) == [(value,)]


def test_only_a_store_whose_version_cannot_be_read_is_refused():
    for damage in damages(records_of(LATEST)["store"]):
        saved, named = {"store": damage.record}, []
        if damage.key in ("id", "novel"):
            check_version(saved, "here")
            about = read_about(saved, "new", named.append)
            assert about["id"] == ("new" if damage.key == "id" else "0cc308feae50199b")
            assert damage.key in named[0]
        else:
            with pytest.raises(UsageError, match=f"damaged record store: .*{damage.key}"):
                check_version(saved, "here")


@pytest.mark.parametrize("caller", [["ann", "desk"], ["ann", "desk", 1, "more"]])
def test_a_list_of_the_wrong_length_is_named_and_skipped(caller):
    records, key = records_of(LATEST), "hold/3/ann/timed"
    core = restored(records | {key: records[key] | {"caller": caller}})
    (note,) = core.notes()
    assert note.startswith(f"the stored record {key} is skipped: caller must be a list of 3")
    assert core.farm.ledger.find("bob", "bound")


def test_a_hold_that_has_lost_its_slots_is_named_and_skipped():
    records, key = records_of(LATEST), "hold/3/ann/timed"
    options = records[key]["options"] | {"group": "new"}
    core = restored(records | {key: records[key] | {"slots": [], "options": options}})
    assert core.notes() == [f"the stored record {key} is skipped: slots must not be empty"]
    assert core.farm.ledger.find("bob", "bound")
