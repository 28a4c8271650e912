"""Bringing the simulated farm to life."""

import trio

from simulation import inventory
from simulation.bookings import book_all
from simulation.host import Host
from simulation.licence_server import LicenceServer
from simulation.user import User
from simulation.workloads import WORKLOADS


async def run(address, task_status):
    """This has started once the farm is full of jobs, and runs until it is cancelled."""
    hosts = {machine.name: Host(machine) for machine in inventory.MACHINES}
    licences = LicenceServer(hosts.values())
    hosts[inventory.SENSOR_HOST].sensors[inventory.SENSOR_FIELD] = licences.free_seats
    async with hosts.pop(inventory.DOWN_HOST).connect(address):
        pass  # The chooser remembers a host that has left.
    users = {workload.user: User(workload.user, address, hosts) for workload in WORKLOADS}
    async with trio.open_nursery() as nursery:
        for host in hosts.values():
            await nursery.start(host.run, address)
        await book_all(address)
        for user in users.values():
            await nursery.start(user.keep_beating)
        for workload in WORKLOADS:
            for _ in range(workload.at_once):
                await nursery.start(users[workload.user].keep_submitting, workload)
        task_status.started()
