"""Many open pages, without their browsers: python -m benchmarks.open_pages PORT

Each line of stdin is a page's token and route. It polls as the page would, until it is killed.
"""

import gzip
import http.client
import json
import random
import sys
import threading
import time
from urllib.parse import urlsplit

SECONDS = {"/live/farm": 1, "/live/usage": 10}


def poll(port, token, route, has_loaded):
    connection, query = http.client.HTTPConnection("127.0.0.1", port), ""
    headers = {"Authorization": f"Bearer {token}", "Accept-Encoding": "gzip"}
    period = SECONDS.get(urlsplit(route).path, 2)
    time.sleep(random.uniform(0, period))
    while True:
        began = time.monotonic()
        try:
            connection.request("GET", route + query, headers=headers)
            response = connection.getresponse()
        except ConnectionError:  # The server closes an idle connection.
            connection.close()
            continue
        body = response.read()
        assert response.status == 200, body
        body = gzip.decompress(body) if response.getheader("Content-Encoding") else body
        if cursor := json.loads(body)["data"].get("cursor"):
            query = f"?cursor={cursor}"
        has_loaded.set()
        time.sleep(max(0, began + period - time.monotonic()))


if __name__ == "__main__":
    pages = [(*line.split(), threading.Event()) for line in sys.stdin]
    threads = [
        threading.Thread(target=poll, args=(int(sys.argv[1]), *page), daemon=True) for page in pages
    ]
    for thread in threads:
        thread.start()
    assert all(has_loaded.wait(60) for *_, has_loaded in pages)
    print("ready", flush=True)
    while all(thread.is_alive() for thread in threads):
        time.sleep(0.5)
