"""slreportd as a real process: starting, stopping, reloading and being administered."""

import datetime
import ipaddress
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from schedload._model.fields import check_fields
from schedload._system.tls import server_context
from tests.agent.stand_in import StandInChooser
from tests.agent.waiting import PATIENCE, eventually, has_ended

REPOSITORY = Path(__file__).parents[2]


def test_a_real_host_reports_every_documented_field(slreportd, chooser):
    reporter = slreportd("class_sim=1", "osvers=5.10")
    peer = chooser.accept()
    hello = peer.hello
    assert (hello["version"], hello["role"], hello["capabilities"]) == (1, "reporter", ["admin"])
    assert hello["id"] and hello["instance"] and hello["software"]
    assert {cpu for cores in hello["topology"] for core in cores for cpu in core} >= {
        *os.sched_getaffinity(0)
    }
    assert peer.const["hostname"] == socket.gethostname()
    assert [peer.const[name] for name in ("osvers", "reservable", "fake")] == ["5.10", 0, 0]
    assert peer.const.keys() >= {"cpus", "physical_cpus", "osname", "archname", "distro"}
    assert 0 < peer.dynamic["mem_free"] <= peer.const["mem_total"]
    assert peer.stored == {"reserved": 0, "drained": 0}
    expected = """total_load report_load fixed_load total_pctcpu load_avg mem_free swap_used
        total_rss total_size disk_rd_num disk_wr_num disk_rd_bytes disk_wr_bytes network_rx_bytes
        network_tx_bytes network_rx_packets network_tx_packets fs_root_size fs_root_free fs_root_pct
        """
    peer.until(lambda: peer.dynamic.keys() >= set(expected.split()))
    fields = peer.const | peer.stored | peer.dynamic
    assert check_fields(fields) == fields
    documented = (REPOSITORY / "docs/fields.md").read_text()
    for name in fields.keys() - {"class_sim"}:
        assert re.sub(r"^gpu\d+", "gpuN", name.replace("_root_", "_NAME_")) in documented
    assert reporter.stop() == 0


def test_a_fake_host_has_no_machine_behind_it(slreportd, chooser):
    slreportd("--fake", "hostname=lic1", "gpus=4", "mem_total=64G")
    peer = chooser.accept()
    given = {"hostname": "lic1", "gpus": 4, "mem_total": 64 * 1024**3}
    assert peer.const == given | {"cpus": 1, "physical_cpus": 1, "fake": 1, "reservable": 0}
    loads = dict.fromkeys(("total_load", "report_load", "fixed_load", "total_pctcpu"), 0)
    assert peer.dynamic == loads | {"mem_free": 64 * 1024**3}
    assert "topology" not in peer.hello
    for op in ("fixed_load", "cmnd_comment", "watch"):
        answer = peer.ask(op, pid=os.getpid(), load=1, job="job", comment="x")
        assert (answer["code"], answer["message"]) == (
            "refused",
            "lic1 is fake and has no processes",
        )
    peer.do("set_const", fields={"report_load": 2.5})
    assert peer.dynamic["report_load"] == 2.5


def test_bad_requests_are_refused_and_change_nothing(slreportd, chooser):
    slreportd("--fake")
    peer = chooser.accept()
    before = peer.const, peer.stored
    for op, keys, code, named in [
        ("set_stored", {"fields": {"a": 1, "load_limit": "lots"}}, "usage", "load_limit"),
        ("set_stored", {"fields": {"a": float("nan")}}, "usage", "finite"),
        ("set_stored", {"fields": {"hostname": "b"}}, "usage", "hostname"),
        ("set_stored", {"fields": {"a": 1}, "expect": {"reserved": "x"}}, "refused", "reserved"),
        ("set_stored", {}, "usage", "fields"),
        ("set_const", {"fields": {"cpus": 0}}, "usage", "cpus"),
        ("set_const", {"fields": {"cpus": None}}, "usage", "cpus"),
        ("set_const", {"fields": {"reserved": "x"}}, "usage", "reserved"),
        ("fixed_load", {"pid": 1, "load": -2}, "usage", "load"),
        ("watch", {"pid": -1, "job": "job"}, "usage", "pid"),
        ("watch", {"pid": 1, "job": [1]}, "usage", "job"),
        ("reboot", {}, "refused", "reboot"),
    ]:
        answer = peer.ask(op, **keys)
        assert (answer["op"], answer["code"]) == ("failed", code)
        assert named in answer["message"]
    peer.do("ping")
    assert (peer.const, peer.stored) == before


def test_stored_fields_and_the_id_outlive_a_kill_and_const_fields_do_not(slreportd, chooser):
    first = slreportd("--fake", "a=1")
    peer = chooser.accept()
    peer.do("set_stored", fields={"reserved": "mine", "b": 1, "c": 1}, expect={"reserved": 0})
    peer.do("set_stored", fields={"c": None})
    peer.do("set_const", fields={"a": 2})
    assert (peer.const["a"], peer.stored) == (2, {"reserved": "mine", "drained": 0, "b": 1})
    duplicate = slreportd("--fake")
    assert duplicate.wait(PATIENCE) == 1
    assert "another slreportd" in duplicate.log
    first.kill()
    first.wait()
    slreportd("--fake", "a=1")
    again = chooser.accept()
    assert (again.const["a"], again.stored) == (1, peer.stored)
    assert again.hello["id"] == peer.hello["id"]
    assert again.hello["instance"] != peer.hello["instance"]


def test_every_chooser_hears_of_a_change_though_one_is_frozen(slreportd, chooser):
    with closing(StandInChooser()) as second, closing(StandInChooser()) as third:
        slreportd("--fake", "--dhost", f"{second.address},{third.address}")
        chooser.accept(welcome=False)
        serving, standby = second.accept(), third.accept()
        serving.do("set_stored", fields={"drained": "disk"})
        standby.until(lambda: standby.stored["drained"] == "disk")


def test_a_job_that_ends_while_the_chooser_is_too_old_is_reported_after_the_upgrade(
    slreportd, chooser
):
    reporter = slreportd()
    old = chooser.accept(welcome=False)
    old.send(op="welcome", version=1, software="1.1.0")
    with pytest.raises(EOFError):
        old.receive()
    eventually(lambda: "is release 1.1.0, which is too old" in reporter.log)
    job_socket = old.hello["job_socket"]
    with socket.socket(socket.AF_UNIX) as wrapper:
        wrapper.connect("\0" + job_socket["name"])
        wrapper.sendall(b"running j\nended j 3 1.0 itself 0.5 1024\n")
        assert wrapper.recv(99) == b"noted j\n"
    peer, job = chooser.accept(), f"{os.getuid()}/j"
    copy = dict.fromkeys(("pid", "born", "session", "session_born"), 1)
    peer.send(op="supervise", id=1, job=job, namespace=job_socket["namespace"], uid=0, **copy)
    while "ended" not in (frame := peer.receive()):
        assert frame["op"] == "report", frame
    assert frame["ended"][job]["status"] == 3


def test_sighup_reloads_and_a_bad_file_leaves_the_old_in_force(slreportd, chooser, config):
    config.write_text("fields: {a: 1, b: 1}\nsensors: {old: {command: [echo, old=1]}}")
    reporter = slreportd("--fake")
    peer = chooser.accept()
    peer.until(lambda: "old" in peer.dynamic)
    peer.do("set_const", fields={"c": 3})
    config.write_text("fields: {a: 2, c: 1}\nsensors: {new: {command: [echo, new=1]}}")
    reporter.send_signal(signal.SIGHUP)
    peer.until(lambda: "new" in peer.dynamic and "old" not in peer.dynamic)
    for text, complaint in [
        ("fields: {a: 3}\nintervall: 2", "reporter.yaml:2: unknown key"),
        ("fields: {a: 3, hostname: other}", "changing hostname needs a restart"),
    ]:
        config.write_text(text)
        reporter.send_signal(signal.SIGHUP)
        eventually(lambda complaint=complaint: complaint in reporter.log)
    peer.do("ping")
    assert [peer.const.get(name) for name in "abc"] == [2, None, 3]
    config.write_text("interval: 30")
    reporter.send_signal(signal.SIGHUP)
    assert chooser.accept().hello["interval"] == 30


def test_a_hung_sensor_and_mount_stop_neither_reports_nor_shutdown(
    slreportd, chooser, config, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\nos.statvfs = lambda _: time.sleep(99)"
    )
    config.write_text("sensors: {hung: {command: [sleep, 99], timeout: 99}}")
    reporter = slreportd(env=os.environ | {"PYTHONPATH": str(tmp_path)})
    peer = chooser.accept()
    (sensor,) = eventually(psutil.Process(reporter.pid).children)
    assert peer.receive()["op"] == "report"
    assert "total_load" in peer.dynamic
    assert "fs_root_size" not in peer.dynamic
    assert reporter.stop() == 0
    eventually(lambda: has_ended(sensor.pid))


def test_systemd_hears_readiness_and_the_watchdog(slreportd):
    name = f"schedload-test-{os.urandom(8).hex()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(PATIENCE)
        slreportd(
            "--fake", env=os.environ | {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "90000"}
        )
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]


def test_fork_returns_once_the_reporter_runs(slreportd, chooser, config):
    config.write_text("sensors: {pid: {command: [sh, -c, echo daemon=$PPID]}}")
    assert slreportd("--fake", "--fork").wait(PATIENCE) == 0
    peer = chooser.accept()
    peer.until(lambda: "daemon" in peer.dynamic)
    os.kill(peer.dynamic["daemon"], signal.SIGTERM)
    with pytest.raises((EOFError, ConnectionError)):
        peer.until(lambda: False)


def self_signed(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    pem, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, key_format, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    return server_context(path, path)


def test_the_token_goes_only_to_the_right_certificate(slreportd, chooser, config, tmp_path):
    right, wrong = self_signed(tmp_path / "right.pem"), self_signed(tmp_path / "wrong.pem")
    config.write_text("tls_ca: right.pem\ntoken: s3cret")
    reporter = slreportd("--fake", "--debug")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        chooser.accept(tls=wrong)
    peer = chooser.accept(tls=right)
    assert peer.hello["token"] == "s3cret"
    peer.do("ping")
    assert "certificate verify failed" in reporter.log
    assert "s3cret" not in reporter.log


@pytest.mark.slow(needs="systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    text = (REPOSITORY / "systemd/slreportd.service").read_text()
    assert not re.search(r"(?m)^(ProtectProc|ProcSubset|Private\w+|ProtectClock)=", text)
    unit = tmp_path / "slreportd.service"
    unit.write_text(text.replace("/usr/local/bin/slreportd", sys.executable))
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verdict.returncode == 0, verdict.stderr
    assert "slreportd" not in verdict.stderr
