"""Viewers share what rweb fetches, but not each other's rights."""

import random
from types import SimpleNamespace

import pytest
import trio

from schedload._views import poller
from schedload._web.look import Look
from tests.daemons import eventually
from tests.jobs.lab import gated, started
from tests.web.conftest import HERE
from tests.web.site import Site

USERS = [f"user{number}" for number in range(8)]


class Chooser:
    """It answers one viewer, and counts the rows that it sends."""

    def __init__(self, jobs, sent, welcome=None):
        self._jobs, self._sent, self._welcome = jobs, sent, welcome

    def view(self, user=None):
        who = self._welcome or {"admin": False, "proved": False}
        return [
            dict(job)
            if who["admin"] or (who["proved"] and who["user"] == job["user"])
            else job | {"command": "p"}
            for job in self._jobs
            if user in (None, job["user"])
        ]

    async def rows_of(self, op, known, values):
        user = values["user"]
        await trio.lowlevel.checkpoint()
        self._sent += self.view(user)
        return self.view(user)


async def test_each_viewer_gets_what_the_chooser_would_tell_them_at_little_cost(
    monkeypatch, autojump_clock
):
    monkeypatch.setattr(poller, "monotonic", trio.current_time)
    monkeypatch.setattr(poller, "drive", lambda work: work)
    chance, sent = random.Random(1), []
    app = SimpleNamespace(state=SimpleNamespace(poller=poller.Poller()))
    request = SimpleNamespace(app=app, query_params={})
    rights = (True, True), (True, False), (False, False)
    welcomes = [{"user": u, "proved": p, "admin": a} for u in USERS for p, a in rights]
    for turn in range(20):
        if is_new := turn % 2 == 0:
            ids = range(12 * turn, 12 * turn + 12)
            jobs = [{"id": n, "user": chance.choice(USERS), "command": f"p {n}"} for n in ids]
        for job in jobs:
            job["elapsed"] = turn
        sent.clear()
        for welcome in chance.sample(welcomes * 2, 2 * len(welcomes)):
            own = Chooser(jobs, sent, welcome)
            caller = SimpleNamespace(api=own, guest_api=Chooser(jobs, sent))
            assert await Look(request, caller, welcome).jobs() == own.view()
        # Once as a guest, once for the administrators, and if it is new, once for its user.
        assert len(sent) == (3 if is_new else 2) * len(jobs)
        await trio.sleep(2)


@pytest.mark.parametrize("first", ["ci", "admin", "qa"])
def test_arguments_reach_only_their_user_and_administrators_whoever_looks_first(idle_shop, first):
    shop = idle_shop.start(credentials=True)
    site = Site(shop.cluster, "--public", env={"SCHEDLOAD_TOKEN": shop.tokens["admin"]})
    shop.run("run", "--class=sim", "--", "true", "ENDED", env=shop.env("ci"))
    shop.submit("ci", "--class=sim", "--", *gated("job"), "RUNNING")
    started("job")
    eventually(lambda: site.json("history"))
    tokens = shop.tokens | {"shared": shop.secure.tokens["client"], "guest": None}
    for path, words in [
        ("/live/jobs", {"ENDED", "RUNNING"}),
        ("/live/jobs?q=ended", {"ENDED"}),
        (f"/live/host?name={HERE}", {"ENDED", "RUNNING"}),
        ("ps", {"RUNNING"}),
        ("history", {"ENDED"}),
    ]:
        for name in (first, *tokens):
            text = site.ask("GET", path, token=tokens[name], status=200).text
            seen = {word for word in ("ENDED", "RUNNING") if word in text}
            assert seen == (words if name in ("ci", "admin") else set()), (path, name)
