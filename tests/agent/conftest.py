from contextlib import closing

import pytest

from tests.agent.fake_linux import FakeLinux
from tests.agent.stand_in import Slreportd, StandInChooser


@pytest.fixture
def config(tmp_path):
    return tmp_path / "reporter.yaml"


@pytest.fixture
def chooser():
    with closing(StandInChooser()) as stand_in:
        yield stand_in


@pytest.fixture
def slreportd(chooser, tmp_path, launcher):
    started = []

    def start(*arguments, **options):
        log_path = tmp_path / f"slreportd-{len(started)}.log"
        words = ["--dhost", chooser.address, *arguments]
        started.append(Slreportd(launcher, words, log_path, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        assert "Traceback" not in process.log, process.log


@pytest.fixture
def linux(tmp_path, monkeypatch):
    return FakeLinux(tmp_path / "root", monkeypatch)
