"""The other tests prove nothing unless each release's programs run that release's code."""

import re
from pathlib import Path

import pytest

from tests.compat.releases import ALL_OLD, NEW, OLD, OLD_SOURCE, ROOT, Python


def loaded_files(cluster, program):
    done = cluster.run("--version", program=program, env={"PYTHONVERBOSE": "1"})
    names = re.findall(r"^# code object from '?(.+?)'?$", done.stderr, re.MULTILINE)
    paths = [Path(name).resolve() for name in names]
    # The checkout's own folder may be named schedload too.
    inner = [path.relative_to(ROOT) if path.is_relative_to(ROOT) else path for path in paths]
    return [path for path in inner if {"schedload", "schedload_agent"} & set(path.parts)]


@pytest.mark.parametrize("program", ["slchoosed", "slreportd", "rschedule"])
def test_each_release_loads_only_its_own_modules(cluster, program):
    for folder, homes in ((OLD, {"build"}), (NEW, {"schedload", "agents"})):
        cluster.command_bin = folder
        paths = loaded_files(cluster, program)
        assert paths and {path.parts[0] for path in paths} <= homes


def test_the_old_library_is_the_source_from_the_git_history(cluster):
    python = Python(ALL_OLD.apply(cluster))
    for package, source in (("schedload", OLD_SOURCE), ("schedload_agent", OLD_SOURCE / "agents")):
        installed = Path(python("__import__(package).__file__", package=package)).parent
        assert installed.is_relative_to(OLD.parent)
        assert modules_in(installed) == modules_in(source / package)


def modules_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}
