"""A real rweb beside a cluster, and a headless browser. Benchmarks use these too."""

import os
import shutil
import ssl
from contextlib import contextmanager

import httpx

from tests.daemons import BIN, free_port

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


class Site:
    """rweb finds the cluster's choosers, and has the token of `client_settings` as its own."""

    def __init__(self, cluster, *words, env=None, ca=None):
        self.port = free_port()
        self.url = f"http{'s' * bool(ca)}://127.0.0.1:{self.port}"
        argv = [BIN / "rweb", "--http", f"127.0.0.1:{self.port}", *words]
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
