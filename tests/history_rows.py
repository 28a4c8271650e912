"""Rows for a history, for tests and benchmarks."""

import hashlib


def ended_job(number, ended):
    return {
        "id": "j" + hashlib.sha1(str(number).encode()).hexdigest()[:9],
        "batch": None,
        "user": f"user{number % 50}",
        "command": f"./simulate --seed {number} --config regress/nightly.yaml",
        "app": "sim",
        "account": "default",
        "hostnames": [f"host{number % 1000}"],
        "gpus": [[]],
        "cpus": 1,
        "mem": 1 << 30,
        "use": {},
        "waited": 1.5,
        "started": ended - 30,
        "ended": ended,
        "elapsed": 30.0,
        "status": 0,
        "reason": "exited",
        "cancelled_by": None,
        "cpu_time": 29.5,
        "peak_mem": 1 << 29,
        "message": None,
        "logs": [],
    }
