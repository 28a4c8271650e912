"""The fields that a reporter would measure on a machine with these processes."""

import random

from schedload._model.units import GB, KB, MB, TB
from simulation.inventory import FAILED_GPUS

SYSTEM_MEM = 2 * GB


def const_fields(machine):
    fields = {
        "hostname": machine.name,
        # So that `rschedule run` cannot reach a real machine of the same name.
        "address": f"{machine.name}.invalid",
        "cpus": machine.cpus,
        "physical_cpus": machine.cpus // 2,
        "max_clock": machine.clock,
        "mem_total": machine.mem,
        "cpu_model": machine.cpu_model,
        "osname": "linux",
        "osvers": "6.1.0-28-amd64",
        "archname": "x86_64",
        "distro": "debian-12",
        "libc": "glibc-2.36",
        f"class_{machine.kind}": 1,
        "pool": machine.kind,
        "reservable": int(machine.kind != "ci"),
    }
    for index, gpu in enumerate(machine.gpus):
        fields |= {"gpus": index + 1, "gpu_model": gpu.model, "gpu_mem_total": gpu.mem}
        fields |= {f"gpu{index}_model": gpu.model, f"gpu{index}_mem_total": gpu.mem}
    return fields


def dynamic_fields(machine, processes):
    load = round(sum(process.load for process in processes), 1)
    used = SYSTEM_MEM + sum(process.mem for process in processes)
    percent_full = random.Random(machine.name).randint(20, 85)
    fields = {
        "total_load": load,
        "report_load": load,
        "fixed_load": 0,
        "load_avg": round(load * random.uniform(0.95, 1.05), 2),
        "total_pctcpu": min(100, round(100 * load / machine.cpus)),
        "mem_free": max(0, machine.mem - used),
        "total_rss": used,
        "swap_used": 0,
        "disk_rd_bytes": round(load * random.uniform(0, 3) * MB),
        "disk_wr_bytes": round(load * random.uniform(0, 1) * MB),
        "network_rx_bytes": round((1 + load) * random.uniform(20, 900) * KB),
        "network_tx_bytes": round((1 + load) * random.uniform(20, 300) * KB),
        "fs_root_size": 2 * TB,
        "fs_root_free": 2 * TB * (100 - percent_full) // 100,
        "fs_root_pct": percent_full,
    }
    for index in range(len(machine.gpus)):
        if FAILED_GPUS.get(machine.name) == index:
            fields[f"gpu{index}_failed"] = 1
            continue
        on_it = [process for process in processes if index in process.gpu_mem]
        fields[f"gpu{index}_util"] = min(100, round(100 * sum(one.effort for one in on_it)))
        fields[f"gpu{index}_mem_used"] = sum(one.gpu_mem[index] for one in on_it)
        fields[f"gpu{index}_busy"] = int(bool(on_it))
    return fields


def gpu_processes(processes):
    return [
        {
            "gpu": index,
            "pid": process.pid,
            "mem": mem,
            "user": process.user,
            "command": process.command,
            "jobs": [process.watched_as] if process.watched_as else [],
        }
        for process in processes
        for index, mem in process.gpu_mem.items()
    ]
