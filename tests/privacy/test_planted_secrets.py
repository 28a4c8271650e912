"""One account plants secrets in its commands, and another searches all that it can fetch."""

import json
import secrets
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from schedload._chooser.ops.table import OPERATIONS
from tests.accounts import OTHER, OWNER, as_account, needs_root
from tests.daemons import eventually
from tests.jobs.lab import Lab, gated, let_end, started
from tests.jobs.scripts import special_ssh
from tests.nvml import GIB, Nvml
from tests.secure import Secure
from tests.stored.samples import execute
from tests.stored.test_upgrade import FOR_EVER, leave_files
from tests.web.site import Site

HERE = socket.gethostname()
SETTINGS = {
    "counters": {"seat": 4, "vcs": 1},
    "owner_silence": "1h",
    "history": FOR_EVER,
    "usage": FOR_EVER,
}
# Arguments of jobs in the sample of release 1.1.0: running, and in its history.
OLD_ARGUMENTS = ["-e five", "-e all", "exit 3", "twice", "-e never"]
COMMENT = "the nightly run"
BUSY = "import time\nwhile True: sum(range(200_000)); time.sleep(0.02)"
COPY = dict.fromkeys(("rank", "uid", "pid", "born", "session", "session_born"), 2) | {
    "namespace": "x"
}
START = {"id": "x", "command": "x", "serial": 1, "copies": [COPY]}
LISTINGS = [["ps"], ["holds"], ["loads"], ["top"], ["gpus"], ["history", "--since", "2020-01-01"]]


with_and_without_credentials = pytest.mark.parametrize(
    "credentials", [True, False], ids=["credentials", "none"]
)


class Scene:
    """A farm that began with the files of release 1.1.0, and work of OWNER's in every state."""

    def __init__(self, cluster, work, monkeypatch, *, credentials, **settings):
        self.cluster, self.lab = cluster, Lab(cluster, work)
        self.argument, self.value = secrets.token_hex(8), secrets.token_hex(8)
        self.state = leave_files(cluster)
        # Otherwise each refusal would first wait for the sample's hosts to return.
        execute(self.state / "chooser.db", "DELETE FROM records WHERE key LIKE 'host/%'")
        if credentials:
            self.secure = Secure(cluster, settings=SETTINGS | settings)
            self.admin = {"SCHEDLOAD_TOKEN": self.secure.tokens["admin"]}
        else:
            cluster.start_chooser(SETTINGS | settings)
            self.admin = {}
        self._nvml = Nvml(cluster.folder / "nvml", count=1)
        self._nvml.activate(monkeypatch)
        quick = {"process_interval": 1, "interval": 1}
        cluster.start_reporter(HERE, "reservable=1", fake=False, settings=quick)

    def _own(self, *words, **options):
        return self.cluster.run(*words, account=OWNER, stdin=subprocess.DEVNULL, **options).stdout

    def plant(self, spawn):
        key, env = f"--api-key={self.argument}", f"TOKEN=a {self.value}"
        job = ["--host", HERE, "--env", env]
        inner = shlex.join(["rschedule", "run", f"--env={env}", "--", "true"])
        ended = f'[ "$TOKEN" ] # {key}'
        self._own("run", *job, "--", "sh", "-c", ended, inner)
        self._own("run", *job, "--", f"KEY={self.argument}", "true", status=127)
        call = f"KEY={self.argument} false"
        self._own("-c", f"import schedload; schedload.Client().run({call!r}, shell=True)",
                  program="python")  # fmt: skip

        detach = ["run", "--detach", *job, "--use", "vcs=1"]
        self._own(*detach, "--gpus", 1, "--comment", COMMENT, "--", *gated("j"), key, inner)
        self.ids = [started("j")[0], self._own(*detach, "--", "echo", key).strip()]

        gate = shlex.join(gated("line"))
        lines = [f"KEY={self.argument} true", f"--name two -- {gate} {key} # {inner}"]
        Path("jobs").write_text("\n".join(lines))
        batch = self.lab.spawn("batch", *job, "jobs", account=OWNER)
        line = started("line")[0]
        self.ids += [line, line.partition(".")[0], "fbb5djdsh6", "ryxves33tm"]
        # The submitter and the job are idle. These have the reporter list them.
        self._own("fixed_load", batch.pid, "--load", 0.1, "--host", HERE)
        self._own("cmnd_comment", started("j")[1], "--comment", COMMENT, "--host", HERE)

        busy = spawn(*as_account(OWNER), sys.executable, "-c", BUSY, key, "--env", env)
        title = f'exec -a "worker {key}" {shlex.join([sys.executable, "-c", BUSY])}'
        titled = spawn(*as_account(OWNER), "bash", "-c", title)
        pids = {batch.pid, busy.pid, titled.pid, started("j")[1]}
        eventually(lambda: psutil.Process(busy.pid).name().startswith("python"))
        self._nvml.gpus[0].set(used=GIB, compute={busy.pid: GIB})
        client = self.cluster.client()
        eventually(lambda: pids <= {row["pid"] for row in client.get_host(HERE).top_processes})
        eventually(lambda: [one for one in client.gpus(host=HERE)[0]["processes"] if one["user"]])
        eventually(lambda: len(client.history(user=OWNER)) == 4)
        self.keys = [hold["key"] for hold in client.holds()]
        self.cluster.run("reserve", "--host", HERE, "--from", "+10m", "--for", "1m", env=self.admin)

    def look(self, *web, account=OTHER, env=None):
        """By operation, or by route of rweb, the text of all its answers."""
        values = {
            "host": [HERE], "hosts": [[HERE]], "id": self.ids, "user": [OWNER, "ann"],
            "key": self.keys, "hold_key": self.keys, "form": ["flat", "layers", "classes"],
            "by": ["app"], "pid": [1], "limit": [50],
            **{name: [True] for name in ("all", "large", "reasons", "events", "troubled")},
            # The rest are only what some operation needs.
            **{name: ["x"] for name in ("session", "submitter", "epoch", "command", "comment")},
            "sha256": ["0" * 64], "resume": [bytes(16)], "job": ["x", START],
            "serial": [1], "rank": [0], "load": [1], "fields": [{"x": 1}], "endings": [[]],
        }  # fmt: skip
        looker = Path(__file__).with_name("looker.py")
        return json.loads(
            self.cluster.run(
                looker, repr(values), *web, program="python", account=account, env=env
            ).stdout
        )

    def printed(self, account=None, env=None):
        """By listing, its JSON."""
        return {
            words[0]: self.cluster.run(*words, "--json", account=account, env=env).stdout
            for words in LISTINGS
        }

    def with_arguments(self, found):
        assert not [source for source, text in found.items() if self.value in text]
        planted = [self.argument, *OLD_ARGUMENTS]
        return {source for source, text in found.items() if any(one in text for one in planted)}


@pytest.fixture
def planted(cluster, tmp_path, monkeypatch, spawn):
    work = tmp_path / "work"
    work.mkdir()
    work.chmod(0o777)
    monkeypatch.chdir(work)

    scenes = []

    def start(**options):
        scenes.append(scene := Scene(cluster, work, monkeypatch, **options))
        scene.plant(spawn)
        return scene

    yield start
    (work / "all.open").touch()
    for scene in scenes:
        cluster.run("cancel", *scene.ids[:2], env=scene.admin)


@needs_root
@pytest.mark.slow
@with_and_without_credentials
def test_another_user_finds_no_secret(planted, credentials):
    scene = planted(credentials=credentials)
    cluster, names = scene.cluster, {words[0] for words in LISTINGS}
    for printed in scene.printed(OWNER), scene.printed(env=scene.admin):
        assert scene.with_arguments(printed) == names
        assert all(scene.argument in text for text in printed.values())
    assert all(one in printed["ps"] + printed["history"] for one in OLD_ARGUMENTS)

    seen = scene.printed(OTHER, {"LOGNAME": OWNER, "USER": OWNER})
    assert not scene.with_arguments(seen)
    jobs = {row["id"]: (row["command"], row.get("comment")) for row in json.loads(seen["ps"])}
    assert [jobs[one] for one in scene.ids[:3]] == [
        ("sh", COMMENT),
        ("echo", None),
        ("two: sh", None),
    ]
    assert all(
        COMMENT in cluster.run(one, account=OTHER).stdout for one in ("ps", "holds", "loads")
    )
    assert '"worker"' in seen["top"]

    found = scene.look()
    untried = sorted(OPERATIONS.keys() - found.keys())
    assert not untried, "`look` has no good arguments for these"
    assert not scene.with_arguments(found)
    assert scene.ids[0] in found["ps"] and "ryxves33tm" in found["history"]
    assert not scene.with_arguments({"log": cluster.chooser.log})
    stored = b"".join(path.read_bytes() for path in scene.state.iterdir() if path.is_file())
    assert scene.argument.encode() in stored and scene.value.encode() not in stored


@needs_root
@pytest.mark.slow
@with_and_without_credentials
def test_a_visitor_of_rweb_finds_no_secret(planted, credentials):
    scene = planted(credentials=credentials)
    site = Site(scene.cluster, "--public")
    admin, other = scene.admin.get("SCHEDLOAD_TOKEN", ""), ""
    if credentials:
        other = scene.secure.slcreds("add", "qa")
    for token in dict.fromkeys(["", other]):
        # What an administrator has just fetched must not be passed on.
        for page in "jobs", f"host?name={HERE}":
            assert scene.argument in site.ask("GET", f"/live/{page}", token=admin).text
        found = scene.look(site.url, token)
        assert not scene.with_arguments(found)
        assert scene.ids[0] in found["/live/jobs"] and scene.ids[0] in found["GET ps"]


@needs_root
@pytest.mark.slow
def test_a_site_can_show_every_command_to_all(planted):
    """This also shows that the search would find a secret in each operation that can give one."""
    scene = planted(credentials=False, show_commands="all")
    listings = {"ps", "history", "holds", "hosts", "processes", "gpus", "reservations", "reserve"}
    assert scene.with_arguments(scene.look()) >= listings


def test_a_written_comment_is_for_all_and_outlasts_a_restart(secure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster, lab = secure.cluster, Lab(secure.cluster, tmp_path)
    ci, qa = ({"SCHEDLOAD_TOKEN": secure.slcreds("add", name)} for name in ("ci", "qa"))
    lab.add_host(HERE)
    job_id = lab.detach("--comment", COMMENT, "--", *gated("j"), env=ci)
    started("j")
    cluster.chooser.restart()
    assert lab.run("ps", env=qa).stdout.endswith(f" sh  # {COMMENT}\n")
    let_end("j")
    lab.run("wait", job_id, env=qa)
    assert lab.run("history", env=qa).stdout.endswith(f" sh  # {COMMENT}\n")
    assert lab.json("history", env=ci)[0]["command"] == shlex.join(gated("j"))


def test_a_hosts_fields_are_not_taken_for_a_command(secure):
    secure.cluster.start_reporter("a", "user=qa", "command=sim -v")
    assert secure.cluster.json("hosts")[0]["command"] == "sim -v"
    assert secure.cluster.client().get_host("a").command == "sim -v"


def test_a_value_of_env_is_in_no_argument_list_on_its_way(farm, ssh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    farm.add_host("a")
    recording = special_ssh(tmp_path, ssh, here='echo "$@" >> arguments')
    Path("jobs").write_text('[ "$TOKEN" = planted ]\n')
    for words in ["batch", "jobs"], ["run", "--", "sh", "jobs"]:
        farm.run("--ssh", recording, "--env", "TOKEN=planted", *words, stdin=subprocess.DEVNULL)
    arguments = Path("arguments").read_text()
    assert arguments.count("-ISc") >= 2 and "planted" not in arguments
