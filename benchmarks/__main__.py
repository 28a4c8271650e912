"""Run the benchmarks: python -m benchmarks [NAME ...]. Plots are written to build/.

bookings, listings, queues, shapes and stalls also take some of their cases alone:
NAME:CASE[,CASE ...].
"""

import shutil
import sys
from functools import partial
from pathlib import Path

# The installed package is what is measured, not the checkout that this runs from.
sys.path.append(sys.path.pop(0))

import yaml

from benchmarks import (
    bookings,
    core,
    failover,
    gpus,
    history,
    jobs,
    licences,
    listings,
    live_view,
    neighbours,
    no_shared_disk,
    picks,
    placement,
    queues,
    reporter_cost,
    shapes,
    soak,
    spool,
    stalls,
    throughput,
    web,
)

BENCHMARKS = {
    "cycle": picks.on_one_cpu,
    "cycle-tls": partial(picks.on_one_cpu, tls=True),
    "largest": partial(picks.largest_farm, tls=False),
    "largest-tls": partial(picks.largest_farm, tls=True),
    "command": picks.command_with_tls,
    "proving": picks.proving,
    "sizes": picks.by_farm_size,
    "shapes": shapes.measure,
    "gpus": gpus.measure,
    "bookings": bookings.measure,
    "licences": licences.measure,
    "queues": queues.measure,
    "stalls": stalls.measure,
    "rtop": live_view.responsiveness,
    "web": web.measure,
    "queue": core.serving_the_next,
    "turns": core.waits_behind_a_sweep,
    "reporter": partial(reporter_cost.measure, 40),
    "runners": neighbours.cost_of_jobs,
    "gpu-batch": neighbours.gpu_handover,
    "run": jobs.run_overhead,
    "batch": jobs.batch_utilisation,
    "throughput": throughput.measure,
    "spool": spool.measure,
    "sync": no_shared_disk.measure,
    "history": history.measure,
    "listings": listings.measure,
    "slurm": jobs.against_slurm,
    "failover": partial(failover.measure, with_etcd=bool(shutil.which("etcd"))),
    "placement": placement.compare_policies,
    "soak": soak.measure,
}
PLOTS = {
    "sizes": ("cost_against_hosts", "cost.png"),
    "placement": ("slowdown_by_policy", "slowdown.png"),
}

asked = [word.replace(":", ",").split(",") for word in sys.argv[1:] or BENCHMARKS]
if unknown := {name for name, *_ in asked} - set(BENCHMARKS):
    sys.exit(f"unknown benchmark {', '.join(unknown)}; they are {', '.join(BENCHMARKS)}")
for name, *cases in asked:
    found = BENCHMARKS[name](*cases)
    print(yaml.safe_dump({name: found}, sort_keys=False, default_flow_style=None), flush=True)
    if name in PLOTS:
        from benchmarks import plots  # Only these need matplotlib.

        drawer, filename = PLOTS[name]
        Path("build").mkdir(exist_ok=True)
        getattr(plots, drawer)(found, Path("build", filename))
