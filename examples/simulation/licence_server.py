"""The sensed licence's server, which also lends seats to people outside schedload."""

import random

from simulation.inventory import LICENCES, SENSED_LICENCE

OUTSIDE_SEATS = 4


class LicenceServer:
    def __init__(self, hosts):
        self._hosts = hosts
        self._wanted_outside = OUTSIDE_SEATS

    def free_seats(self):
        if random.random() < 0.05:
            self._wanted_outside = OUTSIDE_SEATS + random.randint(-2, 2)
        processes = (process for host in self._hosts for process in host.processes.values())
        taken = sum(process.licence == SENSED_LICENCE for process in processes)
        return max(0, LICENCES[SENSED_LICENCE] - taken - self._wanted_outside)
