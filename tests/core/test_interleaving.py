"""Long work is done in steps, and anything may happen between two of them."""

import random
from collections import Counter
from unittest import mock

from hypothesis import example, given, settings
from hypothesis import strategies as st

from schedload._core import work
from schedload._core.holds import grants
from schedload._core.placement.rule import Refusal
from schedload._model.errors import NoMatchError, RefusedError
from tests.core.driver import NEVER
from tests.core.oracle import Request, Slot
from tests.core.test_against_oracle import Pair, Scene, accounts, scenes


class Clients:
    """Each event is a task that does what the chooser would. Tasks advance a step at a time."""

    def __init__(self, pair, chance):
        self.pair, self.chance = pair, chance
        self.core, self.farm = pair.core, pair.core.farm
        self.tasks = []

    def _store(self, hold):
        """One write in four fails."""
        yield
        finish = self.farm.confirm if self.chance.random() < 0.75 else self.farm.revoke
        yield from finish(hold, self.core.now)

    def queue(self, asked):
        core, key = self.core, {"hold_key": asked.key} if asked.key else {}
        request = core.request(*asked.parts, user=asked.user, wait=NEVER, **key)
        try:
            found = yield from self.farm.pick(request, core.now)
            if isinstance(found, Refusal):
                yield
                waiter = yield from self.farm.queue_service.add(request, found, core.now)
                self.pair.asked_by[waiter] = asked._replace(allow_none=True)
                waiter.on_answer = lambda: (
                    waiter.hold and self.tasks.append(self._store(waiter.hold))
                )
                found = waiter.hold
        except (NoMatchError, RefusedError):
            return
        if found:
            yield from self._store(found)

    def release(self, number):
        if holds := self.core.holds():
            hold = holds[number % len(holds)]
            yield from self.farm.release(hold.user, hold.key, self.core.now)

    def withdraw(self, number):
        yield
        if waiters := self.core.waiters():
            self.farm.withdraw(waiters[number % len(waiters)], self.core.now)

    def report(self, detail):
        yield
        with mock.patch.object(self.core, "settle"):
            self.pair.report(*detail)

    def advance(self, seconds):
        self.core.now += seconds
        yield from self.farm.tick(self.core.now)

    def step(self):
        if self.farm.queue_service.is_busy and (not self.tasks or self.chance.random() < 0.3):
            self.farm.queue_service.step(self.core.now)
        elif self.tasks:
            task = self.chance.choice(self.tasks)
            if next(task, StopIteration) is StopIteration:
                self.tasks.remove(task)
        assert not self.farm.effects.errors
        self.assert_nothing_is_held_twice()

    def assert_nothing_is_held_twice(self):
        slots = [slot for hold in self.core.holds() for slot in hold.slots]
        gpus = Counter((slot.host, gpu) for slot in slots for gpu in slot.gpus)
        cpus = Counter((slot.host, cpu) for slot in slots for cpu in slot.cpu_set)
        assert max([*gpus.values(), *cpus.values()], default=1) == 1
        assert sum(amount for slot in slots for _, amount in slot.farm_use) <= 3
        for host in {slot.host for slot in slots}:
            mine = [slot for slot in slots if slot.host is host]
            assert sum(slot.mem for slot in mine) <= host.fields["mem_total"]
            disks = sum(amount for slot in mine for _, amount in slot.host_use)
            assert disks <= host.fields.get("counter_disk", 2)


# With seed 4, a waiter finds its key taken while it is being served, and gives back five slots.
KEY_TAKEN = Scene(
    hosts=[
        {"cpus": 4, "bindable": 4, "mem_total": 8589934592, "gpus": 2, "class_x": 1, "class_y": 0},
        {"cpus": 4, "bindable": 4, "mem_total": 8589934592, "gpus": 2, "class_x": 1, "class_y": 0},
        {
            "cpus": 4,
            "bindable": 4,
            "mem_total": 8589934592,
            "gpus": 2,
            "class_x": 1,
            "class_y": 0,
            "load_limit": 2,
        },
        {"cpus": 2, "bindable": 2, "mem_total": 8589934592, "gpus": 2, "class_x": 1, "class_y": 0},
    ],
    limits={},
    steps=[
        ("release", 0),
        ("queue", Request(parts=[{"rating": "pack"}], user="u1", key="k1", allow_none=True)),
        (
            "queue",
            Request(
                parts=[{}, {}, {"cpus": 3, "classes": ["x"], "rating": "pack"}],
                user="u2",
                key="k1",
                allow_none=True,
            ),
        ),
        ("queue", Request(parts=[{}], user="u1", key=None, allow_none=False)),
        ("release", 0),
        ("withdraw", 0),
        ("withdraw", 0),
        ("queue", Request(parts=[{}], user="u1", key=None, allow_none=False)),
        (
            "queue",
            Request(parts=[{}, {}, {"cpus": 2, "count": 3}], user="u1", key="k1", allow_none=True),
        ),
        ("release", 0),
        ("release", 0),
        ("release", 0),
        ("release", 0),
        ("withdraw", 0),
        ("queue", Request(parts=[{}, {}], user="u1", key="k1", allow_none=True)),
    ],
)


@settings(max_examples=100)
@example(scene=KEY_TAKEN, fair=False, starves=False, seed=4)
@given(scene=scenes(waiting=True), fair=st.booleans(), starves=st.booleans(), seed=st.integers())
def test_steps_in_any_order_grant_nothing_twice_and_leave_no_waiter_that_fits(
    scene, fair, starves, seed
):
    age = 2 if starves else 1e6
    pair = Pair(scene.hosts, scene.limits, accounts=accounts(fair), starvation_age=age)
    core, clients = pair.core, Clients(pair, random.Random(seed))
    with mock.patch.object(work, "STEP", 1), mock.patch.object(grants, "_SLOTS_A_STEP", 1):
        for kind, detail in scene.steps:
            clients.tasks.append(getattr(clients, kind)(detail))
            for _ in range(clients.chance.choice([0, 3, 10, 40])):
                clients.step()
        # Time passes, since a try that took many steps is not repeated at once.
        for _ in range(5):
            clients.tasks.append(clients.advance(100))
            while clients.tasks or core.farm.queue_service.is_busy:
                clients.step()
    core.check_invariants()
    pair.oracle.holds = {
        (hold.user, hold.key): [
            Slot(
                one.host.name,
                one.load,
                one.mem,
                one.gpus,
                one.cpu_set,
                dict(one.host_use + one.farm_use),
            )
            for one in hold.slots
        ]
        for hold in core.holds()
    }
    for waiter in () if starves else core.waiters():
        assert not pair.oracle.can_place(pair.asked_by[waiter])
