import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from tests.daemons import PATIENCE, eventually

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


def test_the_demo_picks_and_explains_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = subprocess.run([sys.executable, DEMO], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert f"\n{socket.gethostname()} " in done.stdout
    assert "$ rschedule best --class sim\nfake-sim2\n" in done.stdout
    assert "nearest miss: fake-sim2" in done.stdout
    assert not list(tmp_path.glob("schedload-demo-*"))


@pytest.fixture
def web_demo(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    argv = [sys.executable, DEMO.with_name("demo_web.py"), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, **pipes, text=True, process_group=0) as demo:
        yield demo
        demo.terminate()


@pytest.mark.slow
def test_the_web_demo_is_busy_at_once_and_leaves_nothing(web_demo, tmp_path):
    url = next((line.strip() for line in web_demo.stdout if "http://" in line), None)
    assert url, web_demo.stderr.read()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def api(path, body=None):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}api/v1/{path}", body, headers)
        with opener.open(request, timeout=PATIENCE) as response:
            return json.load(response)

    assert len(api("hosts")) > 50
    assert {"held", "shared", "busy", "failed"} <= {gpu["state"] for gpu in api("gpus")}
    assert any(counter["used"] for counter in api("counters"))
    assert {booking["kind"] for booking in api("reservations")} == {"reservation", "drain"}
    eventually(lambda: any(job["state"] == "waiting" for job in api("ps")))
    eventually(lambda: any(job["used_cpus"] for job in api("ps")))

    days_ago = time.time() - 6 * 86400
    assert api(f"history?since={days_ago:.0f}&until={days_ago + 7200:.0f}")
    held = [
        sum(row["cpu_held"] for row in api(f"usage?since=7d&until=6d&by={kind}"))
        for kind in ("user", "host", "farm")
    ]
    assert held[0] > 0 and held == pytest.approx([held[0]] * 3, rel=0.01)

    # This one does not end by itself for minutes.
    (doomed,) = [job["id"] for job in api("ps?user=notebook")]
    api(f"jobs/{doomed}/cancel", b"{}")
    ended = {job["id"]: job for job in api("history?since=1m")}
    assert (ended[doomed]["reason"], ended[doomed]["status"]) == ("cancelled", 143)

    daemons = psutil.Process(web_demo.pid).children()
    os.killpg(web_demo.pid, signal.SIGINT)
    assert web_demo.wait(PATIENCE) == 0 and web_demo.stderr.read() == ""
    assert len(daemons) == 2 and not any(daemon.is_running() for daemon in daemons)
    assert not list(tmp_path.glob("schedload-demo-*"))
