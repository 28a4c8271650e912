"""The entries that a release's spool wrote."""

import json

import pytest

from schedload._jobs.spool.entry import entry_text, read_entry
from schedload._model.errors import UsageError
from tests.stored.samples import DATA, damages

KINDS = "job", "batch", "sync"
JOB, BATCH, SYNC = (DATA / f"2.0.0/spool-{kind}.jsonl" for kind in KINDS)


@pytest.mark.parametrize("sample", [JOB, BATCH, SYNC], ids=KINDS)
def test_an_entry_is_written_as_it_was_read(sample):
    written = entry_text(*read_entry(sample.read_bytes()))
    assert [*map(json.loads, written.splitlines())] == [
        *map(json.loads, sample.read_bytes().splitlines())
    ]


def test_the_samples_give_the_jobs_that_were_submitted():
    _, plan, events = read_entry(JOB.read_bytes())
    job, request = plan.job()
    assert (request["count"], job.argv[0], events[-1]["status"]) == (2, b"sh", 0)
    assert job.context.variables[b"SEED"] == "née ".encode() + b"\xff"
    assert read_entry(SYNC.read_bytes())[1].context.sync["patterns"] == ["out*"]
    _, plan, events = read_entry(BATCH.read_bytes())
    jobs = [(line.name, line.dependencies, job.timing.timeout) for line, job, _ in plan.line_jobs()]
    assert jobs == [("a", {}, None), ("b", {"a": True}, 3600), ("c", {"b": True}, None)]
    assert (events[-1]["event"], events[-1]["output"]) == ("start", "b.1")


@pytest.mark.parametrize("sample", [JOB, BATCH, SYNC], ids=KINDS)
def test_a_damaged_key_is_refused_or_leaves_a_plan_that_can_be_run(sample):
    lines, refused = sample.read_bytes().splitlines(keepends=True), 0
    for at, line in enumerate(lines):
        for damage in damages(json.loads(line)):
            text = [*lines[:at], json.dumps(damage.record).encode() + b"\n", *lines[at + 1 :]]
            try:
                _, plan, _ = read_entry(b"".join(text))
            except UsageError as error:
                refused += 1
                assert "née" not in str(error)
            else:
                assert plan.log and ([*plan.line_jobs()] if plan.is_batch else plan.job())
                assert damage.how != "junk", damage.keys
    assert refused > 200


def test_a_newer_format_is_named():
    with pytest.raises(UsageError, match="needs a newer schedload"):
        read_entry(JOB.read_bytes().replace(b'"version":1', b'"version":2', 1))
