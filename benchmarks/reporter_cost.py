"""What a real slreportd costs among 1,000 sleeping processes.

python benchmarks/reporter_cost.py [SECONDS]
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import psutil

from schedload._wire import PROTOCOL_VERSION, REVISION, Decoder, encode

SLEEPERS = 1000
# Past the imports and the two scans with which a reporter starts.
WARM_UP_SECONDS = 3
START_SECONDS = 30
TARGET_CPU_PERCENT = 1
TARGET_RSS_MB = 45


def _start(stack, argv, **options):
    process = stack.enter_context(subprocess.Popen(argv, **options))
    stack.callback(process.kill)
    return process


def _play_chooser(connection, decoder, seconds):
    """Welcome the reporter and answer its pings. Returns the frames and bytes that it sent."""
    frames = size = 0
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        connection.settimeout(left)
        try:
            data = connection.recv(65536)
        except TimeoutError:
            break
        if not data:
            raise RuntimeError("slreportd closed its connection")
        size += len(data)
        while message := decoder.next_message(data):
            frames, data = frames + 1, b""
            if message["op"] == "hello":
                connection.sendall(
                    encode({"op": "welcome", "version": PROTOCOL_VERSION, "revision": REVISION})
                )
            elif message.get("ping"):
                connection.sendall(encode({"op": "pong"}))
    return frames, size


def _cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


def measure(seconds):
    """Use a multiple of 10 seconds, the time between scans of the process table."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        # They also end by themselves, in case this process is killed.
        lifetime = str(int(seconds) + 10 * START_SECONDS)
        for _ in range(SLEEPERS):
            _start(stack, ["sleep", lifetime])
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(START_SECONDS)
        argv = [sys.executable, "-m", "schedload_agent", "--config", folder]
        argv += ["--dhost", f"127.0.0.1:{listener.getsockname()[1]}"]
        argv += ["--stored_filename", f"{folder}/stored.json"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SCHEDLOAD_")}
        connection_closer = stack.enter_context(ExitStack())  # Closes after the reporter has ended.
        reporter = psutil.Process(_start(stack, argv, env=environment).pid)
        connection, decoder = connection_closer.enter_context(listener.accept()[0]), Decoder()
        _play_chooser(connection, decoder, WARM_UP_SECONDS)
        before = _cpu_seconds(reporter)
        frames, size = _play_chooser(connection, decoder, seconds)
        return {
            "cpu_percent": round(100 * (_cpu_seconds(reporter) - before) / seconds, 2),
            "rss_mb": round(reporter.memory_info().rss / 1e6, 1),
            "target_cpu_percent": TARGET_CPU_PERCENT,
            "target_rss_mb": TARGET_RSS_MB,
            "processes": len(psutil.pids()),
            "frames_per_second": round(frames / seconds, 2),
            "bytes_per_second": round(size / seconds),
            "seconds": seconds,
        }


if __name__ == "__main__":
    print(json.dumps(measure(float(sys.argv[1]) if sys.argv[1:] else 30), indent=2))
