"""Writing the past week into the files of a chooser that has yet to start."""

import random
import time
from contextlib import closing

from schedload._chooser.storage import history_file
from schedload._model.backups import HISTORY, USAGE
from schedload._model.units import GB
from schedload._system.ids import new_id
from simulation import past_usage, past_week
from simulation.inventory import account_of
from simulation.usage_spans import add_past


def _history_row(run):
    workload, elapsed = run.workload, run.ended - run.started
    return {
        "id": new_id(),
        "batch": None,
        "user": workload.user,
        "command": workload.draw_command(),
        "app": workload.app,
        "account": account_of(workload.user),
        "hostnames": [run.machine.name],
        "gpus": [run.gpus],
        "cpus": workload.cpus,
        "mem": workload.mem,
        "use": workload.use,
        "waited": round(run.waited),
        "started": run.started,
        "ended": run.ended,
        "elapsed": elapsed,
        "status": workload.draw_status(),
        "reason": "exited",
        "cancelled_by": None,
        "cpu_time": round(elapsed * workload.cpus * workload.effort * random.uniform(0.85, 1.05)),
        "peak_mem": int(workload.mem * random.uniform(0.55, 0.95)),
        "message": None,
        "logs": [],
    }


def write(folder):
    now = time.time()
    moments = list(past_week.moments(now))
    runs = {id(run): run for moment in moments for run in moment.running if run.ended < now}
    with closing(history_file.HistoryFile(folder / HISTORY)) as history:
        history.write([_history_row(run) for run in runs.values()], [], oldest=0, max_size=GB)
    add_past(folder / USAGE, past_usage.spans(moments, now))
