"""The first Ctrl-C gives a job its time to save. The second does not."""

import os
import signal
from pathlib import Path

import pytest

from tests.daemons import eventually
from tests.jobs.interfaces import INTERFACES
from tests.jobs.lab import started
from tests.jobs.scripts import IGNORE_TERM, TRACKED, all_have_gone, gate, in_another_session


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_second_ctrl_c_ends_every_process_at_once(lab, interface):
    worker = in_another_session("worker", gate("worker", IGNORE_TERM))
    script = TRACKED + worker + gate("j", "trap 'touch told' INT TERM; ")
    job = INTERFACES[interface](lab.cluster, script, grace="1h")
    job_id = started("j")[0]
    os.killpg(job.process.pid, signal.SIGINT)
    eventually(Path("told").exists)
    assert not all_have_gone()
    os.killpg(job.process.pid, signal.SIGINT)
    assert eventually(job.process.poll) in (130, 137, -signal.SIGINT)
    eventually(all_have_gone)
    assert (lab.row(job_id)["reason"], lab.row(job_id)["status"]) == ("interrupted", 137)
