import socket
import subprocess

import pytest

from tests.daemons import PATIENCE
from tests.gpu_fields import A100, T4, gpu_fields
from tests.jobs.lab import Lab
from tests.secure import Secure
from tests.web.site import ZONE, chromium

HERE = socket.gethostname()
SETTINGS = {"counters": {"vcs": 1}}


class Shop(Lab):
    """This machine, on which jobs really run; a host with two GPUs; and a one-seat licence."""

    def start(self, *, credentials):
        self.tokens = dict.fromkeys(("ci", "qa", "admin"))
        if credentials:
            self.secure = Secure(self.cluster, settings=SETTINGS)
            self.tokens = {name: self.secure.slcreds("add", name) for name in ("ci", "qa")}
            self.tokens["admin"] = self.secure.tokens["admin"]
        else:
            self.cluster.start_chooser(SETTINGS)
        fields = [f"{name}={value}" for name, value in gpu_fields(A100, T4).items()]
        fields += ["cpus=16", "class_gpu=1", "reservable=1", "mem_total=64G"]
        self.gpu_host = self.cluster.start_reporter("gpu1", *fields, wait=False)
        self.reporter = self.add_host(HERE, "class_sim=1")
        self.cluster.await_hosts("gpu1")
        self.client = self.cluster.client()
        return self

    def env(self, user):
        token = self.tokens[user]
        return {"LOGNAME": user} | ({"SCHEDLOAD_TOKEN": token} if token else {})

    def submit(self, user, *words):
        return self.detach(*words, env=self.env(user), stdin=subprocess.DEVNULL)


@pytest.fixture
def idle_shop(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop = Shop(cluster, tmp_path)
    yield shop
    shop.open_gates()


@pytest.fixture(params=["credentials", "none"])
def shop(request, idle_shop):
    return idle_shop.start(credentials=request.param == "credentials")


@pytest.fixture
def page():
    with chromium() as browser:
        context = browser.new_context(timezone_id=ZONE, locale="en-GB", color_scheme="dark")
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        page.set_default_timeout(1000 * PATIENCE)
        page.errors, page.requested = [], set()
        page.on("console", lambda said: said.type == "error" and page.errors.append(said.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("request", lambda request: page.requested.add(request.url.split("/")[2]))
        yield page
        assert page.errors == []
        assert len(page.requested) == 1, "every asset is rweb's own"
