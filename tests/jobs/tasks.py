"""Tasks that no front has made."""

from schedload._jobs.attempt import Task
from schedload._jobs.job import Job, Timing

JOB = Job("id", "true", [b"true"], None, Timing())


def numbered(number, request, job=JOB):
    task = Task(job, request)
    task.number = number
    return task
