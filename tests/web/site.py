"""A real rweb beside a cluster, and a headless browser. Benchmarks use these too."""

import json
import os
import shutil
import ssl
import subprocess
import sys
from contextlib import contextmanager

import httpx

from tests.accounts import as_account
from tests.daemons import BIN, PATIENCE, free_port

# The browser's.
ZONE = "America/New_York"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

# It makes the requests on stdin over one connection, and prints each status and answer.
VISIT = """
import http.client, json, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
for method, path, body, headers in json.load(sys.stdin):
    connection.request(method, path, body and json.dumps(body), headers)
    response = connection.getresponse()
    print(json.dumps([response.status, json.load(response)]))
"""


class Site:
    """rweb finds the cluster's choosers, and has the token of `client_settings` as its own."""

    def __init__(self, cluster, *words, env=None, ca=None, account=None):
        self.port = free_port()
        self.url = f"http{'s' * bool(ca)}://127.0.0.1:{self.port}"
        argv = [*as_account(account), BIN / "rweb", "--http", f"127.0.0.1:{self.port}", *words]
        self.daemon = cluster.start_daemon(
            argv, port=self.port, env=cluster.environment(**env or {})
        )
        verify = ssl.create_default_context(cafile=ca) if ca else False
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60, verify=verify)
        cluster._closeables.append(self.http)

    def ask(self, method, path, body=None, *, token=None, user=None, status=None, **options):
        """A request below /api/v1/, whose status is checked unless that is None."""
        headers = options.pop("headers", {})
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        headers |= {"Schedload-User": user} if user else {}
        path = path if path.startswith("/") else f"/api/v1/{path}"
        response = self.http.request(method, path, json=body, headers=headers, **options)
        assert status in (None, response.status_code), (path, response.status_code, response.text)
        return response

    def json(self, path, **options):
        return self.ask("GET", path, status=200, **options).json()


def visit(site, account, *requests):
    """Each request is a method, a path, a body and headers."""
    done = subprocess.run(
        [*as_account(account), sys.executable, "-I", "-c", VISIT, str(site.port)],
        input=json.dumps(requests), capture_output=True, text=True, check=True, timeout=PATIENCE,
    )  # fmt: skip
    return [json.loads(line) for line in done.stdout.splitlines()]


def link_for(site, cluster, token):
    return cluster.run("login", "--web", site.url, env={"SCHEDLOAD_TOKEN": token}).stdout.strip()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet, env=os.environ)
        try:
            yield browser
        finally:
            browser.close()
