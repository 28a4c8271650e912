"""rweb under load, behind a proxy, and with long answers."""

import json
import resource
import socket
import subprocess
import time
from contextlib import ExitStack, closing

import h2.connection
import h2.events

from schedload._chooser.storage.history_file import HistoryFile
from tests.daemons import PATIENCE, eventually
from tests.history_rows import ended_job
from tests.web.site import Site


def test_every_request_of_one_http2_connection_is_answered(farm):
    farm.add_host("a")
    site, peer = Site(farm), h2.connection.H2Connection()
    peer.initiate_connection()
    with socket.create_connection(("127.0.0.1", site.port), PATIENCE) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def ask(method, path):
            stream, status = peer.get_next_available_stream_id(), None
            head = {":method": method, ":path": path, ":scheme": "http", ":authority": "localhost"}
            peer.send_headers(stream, head.items(), end_stream=True)
            while True:
                link.sendall(peer.data_to_send())
                data = link.recv(65536)
                assert data, "the connection was closed"
                for event in peer.receive_data(data):
                    if isinstance(event, h2.events.ResponseReceived):
                        status = dict(event.headers)[b":status"]
                    elif isinstance(event, h2.events.DataReceived):
                        peer.acknowledge_received_data(event.flow_controlled_length, stream)
                    elif isinstance(event, h2.events.StreamEnded):
                        return status

        assert {ask("GET", "/api/v1/none") for _ in range(1000)} == {b"404"}
        assert [ask("POST", "/api/v1/holds") for _ in range(2)] == [b"201"] * 2


def test_a_proxy_on_another_port(farm):
    site = Site(farm, "--behind-proxy", "--server-name", "farm.example.com")

    def status(origin, host="farm.example.com", **more):
        headers = {"Origin": origin, "Host": host, **more}
        return site.ask("POST", "explain", {}, headers=headers).status_code

    for host in "farm.example.com", "farm.example.com:8443", f"127.0.0.1:{site.port}":
        assert status("https://farm.example.com:8443", host) == 200
    assert status("https://farm.example.com:9999", **{"Sec-Fetch-Site": "same-site"}) == 403
    for origin in "https://other.example.com:8443", "http://farm.example.com:8443":
        assert status(origin) == 403


def test_six_hundred_waiting_requests_with_1024_descriptors(farm, monkeypatch):
    farm.add_host("a", 1, class_busy=1)
    farm.add_host("b", 1, class_idle=1)
    client, start = farm.client(), farm.start_daemon
    monkeypatch.setattr(
        farm,
        "start_daemon",
        lambda argv, **options: start(
            ["/bin/sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", *argv], **options
        ),
    )
    monkeypatch.setattr(farm, "_launcher", subprocess)
    site = Site(farm)
    assert resource.prlimit(site.daemon.pid, resource.RLIMIT_NOFILE) == (1024, 1024)
    body = json.dumps({"classes": ["busy"], "wait": "5m", "hold_time": 0})
    head = f"POST /api/v1/best HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with ExitStack() as stack:
        hold, callers = client.hold(classes="busy"), []
        for _ in range(600):
            address = "127.0.0.1", site.port
            callers.append(stack.enter_context(socket.create_connection(address, 4 * PATIENCE)))
            callers[-1].sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: len(client.holds()) > 200)
        # One that need not wait is not kept behind the others.
        answer = site.ask("POST", "best", {"classes": ["idle"], "wait": "5m"}, status=200)
        assert answer.json()["hostname"] == "b" and site.json("hostnames") == ["a", "b"]
        site.ask("POST", "best", {"classes": ["busy"], "wait": 0.2}, status=409)
        hold.release()
        assert {caller.recv(12) for caller in callers} == {b"HTTP/1.1 200"}


def test_a_long_history_comes_in_pages_and_every_job_can_be_reached(cluster):
    # Many end at one moment, so a page of the site ends among them.
    jobs = [ended_job(number, int(time.time()) - 9000 + number // 150) for number in range(1300)]
    with closing(HistoryFile(cluster.folder / f"state-{cluster.ports[0]}/history.db")) as file:
        file.write(jobs, [], 0, 1 << 30)
    cluster.start_chooser()
    site, ids = Site(cluster), sorted(job["id"] for job in jobs)
    response = site.ask("GET", "history", status=200)
    assert "content-length" not in response.headers
    assert sorted(job["id"] for job in response.json()) == ids
    assert len(site.ask("GET", "history?csv").text.splitlines()) == 1 + len(jobs)
    seen, before = [], ""
    while before is not None:
        ended = site.json("/live/jobs", params={"before": before})["data"]["ended"]
        seen, before = seen + [job["id"] for job in ended["rows"]], ended["older"]
    assert sorted(seen) == ids


def test_a_zone_in_a_query_needs_no_escape(farm):
    site = Site(farm)
    (span,) = eventually(lambda: site.json("usage?by=farm&since=2026-03-04T09:30+01:00"))
    assert span["from"] == 1772613000
