"""A farm in a temporary folder: a chooser, this machine's reporter and a few fake hosts."""

import shlex
import subprocess
import sys
import time
from contextlib import suppress

from private_farm import BIN, START_SECONDS, private_farm

import schedload

FAKE_HOSTS = [
    "hostname=fake-sim1 class_sim=1 cpus=16 max_clock=3200 mem_total=64G",
    "hostname=fake-sim2 class_sim=1 cpus=64 max_clock=2600 mem_total=256G",
    "hostname=fake-sim3 class_sim=1 cpus=128 max_clock=3000 mem_total=512G reservable=1",
    "hostname=fake-build class_build=1 cpus=32 max_clock=3500 mem_total=32G",
]
COMMANDS = [
    "reserve --host fake-sim3 --for 2h --comment benchmarking",
    "hosts",
    "explain --class sim",
    "best --class sim",
    "explain --class sim --match 'mem_free > 300*GB'",
]


def are_all_up():
    with schedload.Client() as farm, suppress(schedload.UnavailableError):
        return len(farm.hostnames()) > len(FAKE_HOSTS)


def main():
    with private_farm() as farm:
        print(f"Starting a chooser, this machine's reporter and {len(FAKE_HOSTS)} fake hosts.")
        farm.start("slchoosed")
        farm.start("slreportd")
        for fields in FAKE_HOSTS:
            farm.start("slreportd", "--fake", *fields.split())
        deadline = time.monotonic() + START_SECONDS
        while not are_all_up():
            if time.monotonic() > deadline:
                sys.exit(f"The daemons did not start:\n{farm.last_logged()}")
            time.sleep(0.1)
        for command in COMMANDS:
            print(f"\n$ rschedule {command}", flush=True)
            subprocess.run([BIN / "rschedule", *shlex.split(command)], check=True)


if __name__ == "__main__":
    main()
