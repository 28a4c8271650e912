"""A reporter inside another program, for `rschedule --local`."""

from __future__ import annotations

import socket
from contextlib import closing
from pathlib import Path

import trio

from schedload_agent._reporter import Reporter
from schedload_agent._settings import Settings
from schedload_agent._stored import StoredFile
from schedload_agent._uplink import Chooser


async def report_this_machine(address: tuple[str, int], token: str, folder: str) -> None:
    """Report with the default settings until cancelled, keeping stored fields in `folder`."""
    hostname = socket.gethostname()
    settings = Settings(
        hostname=hostname,
        fake=False,
        stored_filename=Path(folder, "stored.json"),
        fields={"hostname": hostname, "fake": 0},
        choosers=(Chooser(address, Settings.interval, None, token),),
    )
    with closing(StoredFile(settings.stored_filename)) as stored_file:
        async with trio.open_nursery() as nursery:
            Reporter(settings, stored_file).start(nursery)
