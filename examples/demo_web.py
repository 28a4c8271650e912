"""rweb over a simulated farm, in a temporary folder, until Ctrl-C."""

import argparse
import signal
import sys

import trio
import yaml
from private_farm import BIN, LOOPBACK, START_SECONDS, free_port, private_farm
from simulation import inventory, live, past
from simulation.connection import Refused

from schedload._system.link import LinkClosed

USUAL_WEB_PORT = 1753
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


async def wait_for_listener(port):
    while True:
        try:
            await (await trio.open_tcp_stream(LOOPBACK, port)).aclose()
            return
        except OSError:
            await trio.sleep(0.1)


async def serve(farm, web_port, nursery):
    print(f"Simulating {len(inventory.MACHINES)} hosts and their past week.", flush=True)
    (farm.folder / "chooser.yaml").write_text(yaml.safe_dump(inventory.CHOOSER_SETTINGS))
    past.write(farm.folder)
    # In process groups of their own, Ctrl-C does not stop them before the simulation.
    farm.start("slchoosed", process_group=0)
    with trio.fail_after(START_SECONDS):
        await wait_for_listener(farm.port)
        web_port = free_port(web_port)  # Before now, the chooser's own port would seem free.
        farm.start("rweb", "--http", f"{LOOPBACK}:{web_port}", process_group=0)
        await nursery.start(live.run, (LOOPBACK, farm.port))
        await wait_for_listener(web_port)
    print(
        f"\n    http://{LOOPBACK}:{web_port}/\n\nThe commands work on it too:\n\n"
        f"    SCHEDLOAD_CONFIG={farm.folder} SLCHOOSED_PORT={farm.port} {BIN}/rschedule ps\n\n"
        "Ctrl-C stops it.",
        flush=True,
    )


async def watch_daemons(farm):
    while not farm.has_lost_a_daemon():
        await trio.sleep(0.5)
    raise ChildProcessError("a daemon has exited")


async def run(web_port):
    """Returns what went wrong, if anything did."""
    problem = None
    with trio.open_signal_receiver(*STOP_SIGNALS) as signals, private_farm() as farm:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve, farm, web_port, nursery)
                nursery.start_soon(watch_daemons, farm)
                await anext(signals)
                nursery.cancel_scope.cancel()
        except* (OSError, LinkClosed, Refused, trio.TooSlowError) as errors:
            while isinstance(errors, ExceptionGroup):
                errors = errors.exceptions[0]
            problem = f"The demo failed: {errors!r}. The daemons' log ends:\n{farm.last_logged()}"
    return problem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--port", type=int, default=USUAL_WEB_PORT, help="rweb's port, if it is free; 0 is any"
    )
    port = parser.parse_args().port
    if not 0 <= port <= 65535:
        parser.error("--port must be 0 to 65535")
    # The receiver puts this back as it closes, so that a second Ctrl-C gives no traceback.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.exit(trio.run(run, port))


if __name__ == "__main__":
    main()
