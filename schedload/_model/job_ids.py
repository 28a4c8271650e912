"""The ids of a job's tries. The first has the job's own, and the second adds `.2`."""

from __future__ import annotations


def first_try(job_id: str, batch: str | None) -> str:
    return ".".join(job_id.split(".")[: 2 if batch else 1])


def try_number(job_id: str, batch: str | None) -> int:
    number = job_id.removeprefix(first_try(job_id, batch)).removeprefix(".")
    return int(number) if number.isdecimal() else 1


def try_id(job_id: str, number: int) -> str:
    return f"{job_id}.{number}" if number > 1 else job_id
