"""Logging in to a real etcd, and what is said when it cannot be reached."""

import json
import threading
import time
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import schedload
from schedload._chooser.auth.certificates import make_certificate
from schedload._chooser.config import EtcdSettings
from schedload._chooser.storage.etcd import Etcd
from schedload._chooser.storage.etcd_errors import EtcdError, answer_of
from schedload._chooser.storage.etcd_room import RoomGauge
from tests.daemons import BIN, eventually, free_port
from tests.etcd import Operator, needs_etcd, start_etcd

SECRET = "hunter2"


def gateway(*endpoints, **settings):
    return Etcd(EtcdSettings(list(endpoints), lease=120, **settings))


async def read(etcd):
    return await etcd.call("kv/range", {"key": etcd.key("leader")})


async def complaint(*endpoints, **settings):
    etcd = gateway(*endpoints, **settings)
    async with etcd.http:
        with pytest.raises(EtcdError) as raised:
            await read(etcd)
    assert SECRET not in str(raised.value)
    return str(raised.value)


@needs_etcd
async def test_it_logs_in_again_when_auth_comes_on_a_token_expires_or_the_password_changes(cluster):
    operator, file = Operator(cluster, "--auth-token-ttl", "1"), cluster.folder / "password"
    file.write_bytes("\ufeff sécret \r\n".encode())
    etcd = gateway(operator.url, user="schedload", password_file=str(file))
    async with etcd.http:
        await read(etcd)
        operator.enable_auth(" sécret ")
        await read(etcd)

        first = etcd._token

        def has_expired():
            time.sleep(2.1)  # Each use renews it.
            return operator.post("kv/range", first, key=etcd.key("leader")).status_code == 401

        eventually(has_expired)
        await read(etcd)

        operator.call("auth/user/changepw", name="schedload", password="new")
        with pytest.raises(
            EtcdError, match=r"HTTP 400.*invalid user ID or password.*password_file"
        ):
            await read(etcd)
        file.unlink()
        with pytest.raises(EtcdError, match="cannot read etcd's password_file"):
            await read(etcd)
        file.write_text("new\n")
        await read(etcd)


@needs_etcd
def test_a_refused_login_reaches_the_log_once_and_the_client_without_the_password(cluster):
    etcd = Operator(cluster)
    etcd.enable_auth(SECRET)
    (cluster.folder / "password").write_text(SECRET + "x")
    with_password = etcd.url.replace("//", f"//schedload:{SECRET}@")
    login = {"user": "schedload", "password_file": "password"}
    cases = {
        "HTTP 400, etcdserver: user name is empty; set user": {"endpoints": [etcd.url]},
        "HTTP 401, etcdserver: invalid auth token; set user": {"endpoints": [with_password]},
        "HTTP 400, etcdserver: authentication failed": {"endpoints": [etcd.url], **login},
    }
    for cause, settings in cases.items():
        config, port = cluster.folder / "chooser.yaml", free_port()
        config.write_text(json.dumps({"etcd": {**settings, "lease": 60}}))
        argv = [BIN / "slchoosed", "--debug", "--port", port, "--config", config]
        chooser = cluster.start_daemon(argv, port=port)
        eventually(lambda chooser=chooser: "no lease" in chooser.log)
        with pytest.raises(schedload.UnavailableError) as raised:
            cluster.client(dhost=f"127.0.0.1:{port}", timeout=1.2).best()
        for text in (str(raised.value), chooser.log):
            assert text.count(f"{etcd.url}: {cause}") == 1 and SECRET not in text
        chooser.kill()


@needs_etcd
async def test_a_gateway_that_is_off_and_each_fault_of_tls_is_explained(cluster):
    certificate, key = cluster.folder / "etcd.crt", cluster.folder / "etcd.key"
    for path, pem in zip((certificate, key), make_certificate([]), strict=True):
        path.write_bytes(pem)
    flags = ["--cert-file", certificate, "--key-file", key]
    flags += ["--client-cert-auth", "--trusted-ca-file", certificate]
    secure = start_etcd(cluster, *flags, scheme="https")
    plain = start_etcd(cluster, "--enable-grpc-gateway=false")
    for scheme, port, settings, words in (
        ("http", plain, {}, "HTTP 404 Not Found; run etcd 3.4 or later with --enable-grpc-gateway"),
        ("https", plain, {}, "write http://"),
        ("https", secure, {}, "not trusted: self"),
        ("http", secure, {}, "write https://"),
        ("https", secure, {"ca": str(certificate)}, "client certificate"),
        ("http", free_port(), {}, "Connection refused"),
    ):
        said = await complaint(f"{scheme}://me:{SECRET}@127.0.0.1:{port}", **settings)
        assert said.startswith(f"{scheme}://127.0.0.1:{port}: ") and words in said


@pytest.mark.parametrize(
    "rest",
    [SECRET + end for end in ("", "/x@127.0.0.1", "@", "@[::1", "@127.0.0.1:99999")]
    + [f"1{mark}{SECRET}@127.0.0.1" for mark in "/?#"],
)
async def test_a_malformed_endpoint_is_named_by_its_place(rest):
    assert "endpoint 1 is not a valid URL" in await complaint(f"http://localhost:{rest}")


@pytest.fixture
def proxy(cluster):
    """It wants a password, repeats a wrong one, and passes on only /v3."""
    etcd = Operator(cluster)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, given = self.rfile.read(int(self.headers["Content-Length"])), self.headers
            status, answer = 401, json.dumps({"message": f"not {SECRET}"}).encode()
            if given["Authorization"] == "Basic " + b64encode(b"me:p@ss/").decode():
                passed = httpx.post(etcd.url + self.path, content=body, trust_env=False, timeout=30)
                status, answer = passed.status_code, passed.content
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@needs_etcd
async def test_a_password_in_an_endpoint_is_for_a_proxy(proxy):
    wrong = f"http://me:{SECRET}@{proxy}"
    assert "HTTP 401 Unauthorized; check the user" in await complaint(wrong)
    etcd = gateway(wrong, "http://[", f"http://me:p@ss%2F@{proxy}")
    async with etcd.http:
        await read(etcd)
        gauge = RoomGauge(etcd, print)
        await gauge._measure()
        assert (await gauge.room())["used"] > 0


@pytest.mark.parametrize(
    ("etcd", "words"),
    [
        (f"etcd://me:{SECRET}@localhost", "must be URLs"),
        (f"me:{SECRET}@localhost:2379", "must be URLs"),
        (f"{{endpoints: http://localhost, http://me:{SECRET}@localhost}}", "looks like a URL"),
        (f"{{endpoints: http://localhost, password: {SECRET}}}", "did you mean password_file"),
        ("{endpoints: http://localhost, user: me}", "go together"),
        (f"{{endpoints: http://me:{SECRET}@localhost, user: me, password_file: x}}", "combined"),
        ("{endpoints: http://localhost, user: me, password_file: absent}", "absent: No such file"),
        ("{endpoints: http://localhost, user: me, password_file: empty}", "empty is empty"),
        ("{endpoints: http://localhost, user: me, password_file: wide}", "wide is not UTF-8"),
    ],
)
def test_bad_settings_stop_the_start_and_show_no_password(cluster, etcd, words):
    (cluster.folder / "empty").write_text("\ufeff\n")
    (cluster.folder / "wide").write_text(SECRET, encoding="utf-16")
    (cluster.folder / "chooser.yaml").write_text(f"etcd: {etcd}")
    said = cluster.run("--port", free_port(), program="slchoosed", status=2).stderr
    assert words in said and SECRET not in said


@pytest.mark.parametrize(
    "answer",
    [
        {"code": 14, "message": "etcdserver: no leader"},
        {"error": {"grpc_code": 14, "message": "etcdserver: no leader"}},
    ],
)
def test_any_other_refusal_by_etcd_is_quoted_and_may_pass(answer):
    with pytest.raises(EtcdError, match=r"HTTP 503, etcdserver: no leader$") as raised:
        answer_of("http://127.0.0.1:1", httpx.Response(503, json=answer))
    assert not raised.value.is_lasting
