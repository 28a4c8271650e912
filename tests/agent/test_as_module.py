import subprocess
import sys

from schedload._version import __version__


def test_the_package_runs_as_slreportd():
    argv = [sys.executable, "-m", "schedload_agent", "--version"]
    assert subprocess.check_output(argv, text=True) == f"slreportd {__version__}\n"
