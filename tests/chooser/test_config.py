import os
import shutil
import signal
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest

import schedload
from schedload._chooser.config import ResourceLogSettings, read_settings
from schedload._chooser.main import argument_parser
from schedload._chooser.resource_log import ResourceLog
from schedload._core.effects import ResourceEvent
from schedload._core.policy import Account, Policy
from tests.daemons import BIN, PATIENCE, eventually, free_port

ROOT = Path(__file__).parents[2]


def settings_from(path, *words):
    return read_settings(argument_parser().parse_args(["--config", str(path), *words]))


def test_the_examples_load_and_state_the_true_defaults():
    settings = settings_from(ROOT / "conf" / "chooser.yaml")
    assert settings.policy.pools_in_order("engineering") == ["engineering", "sim"]
    limits = ("max_holds_per_user", "max_waiters_per_user")
    for name in ("starvation_age", "owner_silence", "gpu_idle_after", *limits):
        assert getattr(settings.policy, name) == getattr(Policy(), name)
    assert schedload.Client(config=ROOT / "conf" / "client.yaml")._api.choosers.timeout == 10


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_stay_as_written_however_the_file_was_saved(tmp_path, newline, encoding):
    text = "\naccounts:\n\n  no: {members: [on, 010, 1.10, '12:30'], weight: 010}"
    (tmp_path / "c.yaml").write_bytes(text.replace("\n", newline).encode(encoding))
    accounts = settings_from(tmp_path / "c.yaml").policy.accounts
    assert accounts == {"no": Account(10, frozenset(["on", "010", "1.10", "12:30"]))}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nport: 2", ":2: port is given twice"),
        ("port: 1\ncountres: {}", ":2: unknown key countres; did you mean counters"),
        ("pools:\n  a: {parent: b}\n  b: {parent: a}", ":2: pools form a cycle: a -> b -> a"),
        ("pools:\n  a:\n    parent: a", ":3: pools form a cycle"),
        ("pools:\n  top:\n  a: {parent: tpo}", ":3: pool a has the unknown parent tpo"),
        ("pools:\n  a: {rating: 'cpus +'}", ":2: bad expression"),
        ("accounts:\n  a: {weight: 0}", ":2: weight must be above 0"),
        ("counters: {vcs: lots}", ":1: vcs must be a number"),
        ("counters: [vcs]", ":1: counters must be `key: value` lines"),
        ("counters:\n  vcs: {total: 3}", ":2: counter vcs needs free_field"),
        ("counters:\n  vcs: {free_field: f}", ":2: counter vcs needs total"),
        ("counters:\n  vcs: {total: 3, free_feild: f}", ":2: .*did you mean free_field"),
        ("counters:\n  v: {total: 3, free_field: f, stale_after: 0}", ":2: stale_after must be"),
        ("counters:\n  v: {total: 3, free_field: f, checkout_time: soon}", ":2: checkout_time"),
        ("host_counters:\n  v: {total: 3, free_field: f}", ":2: v must be"),
        ("usage: {max_size: 1K}", ":1: max_size must be at least 1M"),
        ("etcd: etcd1:2379", ":1: etcd must be URLs"),
        ("a: [", ":1: not valid YAML"),
        ("listen: 0.0.0.0", "slcreds init.*--insecure"),
        ("tls_cert: x", "go together"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=lambda text: text[:25],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(schedload.UsageError, match=message):
        settings_from(tmp_path / "c.yaml")


def test_listening_beyond_loopback_needs_credentials_or_insecure(cluster):
    cluster.run("--listen", "0.0.0.0", program="slchoosed", status=2)
    assert settings_from(os.devnull, "--listen", "0.0.0.0", "--insecure").listen == ["0.0.0.0"]
    pid = cluster.start_chooser().pid
    listening = [one for one in psutil.net_connections() if one.pid == pid]
    assert listening and {one.laddr.ip for one in listening} <= {"127.0.0.1", "::1"}


def test_a_port_or_a_store_in_use_is_named(farm):
    port, state = farm.ports[0], farm.folder / f"state-{farm.ports[0]}"
    assert "cannot listen" in farm.run("--port", port, program="slchoosed", status=2).stderr
    second = farm.run("--port", free_port(), "--state-dir", state, program="slchoosed", status=2)
    assert "another slchoosed" in second.stderr


def test_sighup_reloads_and_a_bad_file_leaves_the_old_in_force(cluster):
    chooser = cluster.start_chooser("counters: {vcs: 1}\npools: {old: {}}")
    cluster.add_host("a", pool="old", dynamic={"report_load": 1})
    client = cluster.client()
    client.hold(use="vcs")
    waiter = cluster.spawn("hold", "--use", "vcs", "--hold-time", "1h", "--wait", "5m")
    in_pool = cluster.spawn("best", "--pool", "old", "--cpus", "4", "--wait", "5m")
    eventually(lambda: len(client.holds()) == 3)
    chooser.reload("counters: {vcs: many}")
    assert "old configuration stays in force" in chooser.log and len(client.holds()) == 3
    chooser.reload("counters: {vcs: 2}")
    assert waiter.wait(PATIENCE) == 0
    assert "unknown pool old" in in_pool.communicate()[1]


def test_fork_returns_once_the_chooser_is_serving(cluster):
    cluster.run("--fork", "--port", cluster.ports[0], program="slchoosed")
    marker = str(cluster.ports[0])
    (daemon,) = [
        one
        for one in psutil.process_iter(["cmdline"])
        if (one.info["cmdline"] or [])[-3:] == ["--fork", "--port", marker]
    ]
    try:
        assert cluster.client().ping()
    finally:
        daemon.send_signal(signal.SIGKILL)


def test_systemd_hears_of_readiness_the_watchdog_and_stopping(cluster):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0schedload-{cluster.ports[0]}")
        systemd.settimeout(PATIENCE)
        more = {"NOTIFY_SOCKET": f"@schedload-{cluster.ports[0]}", "WATCHDOG_USEC": "600000000"}
        chooser = cluster.start_chooser(env=os.environ | more)
        assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
        assert (chooser.stop(), systemd.recv(99)) == (0, b"STOPPING=1")


@pytest.mark.slow(needs="systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "slchoosed.service"
    unit.write_text((ROOT / "systemd" / unit.name).read_text().replace("/usr/local/bin", str(BIN)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def test_metrics(cluster):
    port = free_port()
    cluster.start_chooser(f"metrics: {{port: {port}}}\npools: {{p: {{}}}}\naccounts: {{ci: {{}}}}")
    cluster.add_host("a", 1, pool="p")
    client = cluster.client()
    client.hold(account="ci")
    client.best_or_none()
    lines = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text.splitlines()
    assert {
        "schedload_pick_seconds_count 2.0",
        'schedload_picks_total{outcome="no_host"} 1.0',
        'schedload_hosts{state="up"} 1.0',
        'schedload_host_load{host="a"} 1.0',
        'schedload_pool_cpus{pool="p"} 1.0',
        'schedload_account_held{account="ci"} 1.0',
        "schedload_waiters 0.0",
    } <= set(lines)


@pytest.mark.filterwarnings("ignore:mem is only")
def test_the_resource_log_has_each_change_and_rotates(cluster):
    cluster.start_chooser("resource_log: {path: log/r.csv, max_size: 300, keep: 2}")
    cluster.add_host("a", 4, mem_total=1000)
    client, log = cluster.client(), cluster.folder / "log" / "r.csv"
    client.hold(cpus=3, mem=400, hold_key="k").release()
    eventually(lambda: "release" in log.read_text())
    heading, *rows = (line.split(",") for line in log.read_text().splitlines())
    assert heading == ["time", "host", "event", "key", "user", "free_cpus", "free_mem"]
    assert [(row[2], row[3], row[5], row[6]) for row in rows] == [
        ("join", "", "4", "1000"),
        ("allocate", "k", "1", "600"),
        ("release", "k", "4", "1000"),
    ]
    eventually(lambda: client.hold().release() or log.with_name("r.csv.2").exists())
    assert not log.with_name("r.csv.3").exists()
    cluster.chooser.stop()
    for path in log.parent.iterdir():
        lines = path.read_text().splitlines()
        assert (
            [line for line in lines if line.startswith("time,")] == lines[:1] == [",".join(heading)]
        )


def test_a_resource_log_that_cannot_be_written_is_reported_once_until_it_is_mended(
    tmp_path, caplog
):
    folder, event = tmp_path / "log", ResourceEvent("a", "join", "", "", 4, 0)
    with closing(ResourceLog(ResourceLogSettings(str(folder / "r.csv"), max_size=1))) as log:
        for faults in 1, 2:
            log.write([event])
            shutil.rmtree(folder)
            for _ in range(3):
                log.write([event])
            assert caplog.text.count("cannot write") == faults
            folder.mkdir()
