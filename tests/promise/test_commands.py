"""The promised programs, commands, flags, configuration keys and environment variables."""

import json
import os
import re
import socket

from tests.promise.listed import check, listed
from tests.promise.programs import PROGRAMS, call

_READERS = {
    "client.yaml": ["rschedule", "hostnames"],
    "chooser.yaml": ["slchoosed"],
    "reporter.yaml": ["slreportd"],
    "web.yaml": ["rweb"],
}
_OUR_PREFIXES = ("SCHEDLOAD_", "SLCHOOSED_")


def offered_in(help_text):
    """Each flag, with `=` after one that takes a value, and each choice of an argument."""
    found = set()
    for entry in re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE):
        for spelling in entry.split(", "):
            flag, value = re.match(r"(\S+)( [A-Z\[{]| \w+\|)?", spelling).groups()
            found.add(f"{flag}=" if value else flag)
    for choices in re.findall(r"\{([\w,]+)\}", help_text):
        found.update(choices.split(","))
    return found


def test_commands_and_flags():
    commands = call("rschedule", "--help").stdout.partition("\ncommands:\n")[2].split("\n\n")[0]
    names = [
        *PROGRAMS,
        "slsetup ssh",
        *(f"rschedule {line.split()[0]}" for line in commands.splitlines()),
    ]
    check("commands", {name: offered_in(call(*name.split(), "--help").stdout) for name in names})


def test_spellings_that_the_help_leaves_out():
    accepted = {
        name: {word for word in words if call(*name.split(), word, "--help").status == 0}
        for name, words in listed("spellings").items()
    }
    check("spellings", accepted)


def test_configuration_keys(tmp_path):
    """A program names the keys of a section when it refuses an unknown one there."""
    offered = {}
    for subject in listed("configuration"):
        name, *path = subject.split()
        values = {"zzzzzz": 1}
        for key in reversed(path):
            values = {key: values}
        # The bad port keeps a daemon from starting, whatever it makes of the rest.
        (file := tmp_path / name).write_text(json.dumps(values | {"port": "bad"}))
        said = call(*_READERS[name], "--config", tmp_path).stderr
        file.unlink()
        if keys := re.search(r"zzzzzz; the keys are ([\w, ]+)", said):
            offered[subject] = set(keys[1].strip().split(", "))
    check("configuration", offered)


class WatchedEnvironment(dict):
    def __init__(self, values):
        super().__init__(values)
        self.asked = set()

    def __getitem__(self, name):
        self.asked.add(name)
        return super().__getitem__(name)

    def get(self, name, default=None):
        self.asked.add(name)
        return super().get(name, default)


def variables_read(farm, monkeypatch):
    home = farm.folder / "home" / "schedload"
    home.mkdir(parents=True)
    (home / "client.yaml").write_text(f"dhost: 127.0.0.1\nport: {farm.ports[0]}")
    # A certificate with no key stops the chooser once it has read its settings.
    (home / "chooser.yaml").write_text("tls_cert: missing")
    environment = WatchedEnvironment(os.environ)
    environment |= {"SCHEDLOAD_CONFIG": "", "XDG_CONFIG_HOME": str(home.parent)}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        # The flags keep both programs to the test's own port, even if they miss these files.
        assert call("slchoosed", "--port", farm.ports[0]).status == 2
        call("rschedule", "hostnames", "--dhost", farm.dhost)
        # A host with this machine's name is reached without ssh, but the setting is still read.
        call("rschedule", "doctor", "--host", socket.gethostname(), "--config", home)
    promised = listed("environment")["read"]
    return {one for one in environment.asked if one in promised or one.startswith(_OUR_PREFIXES)}


def variables_of_a_job(farm):
    # The output of `env` names each variable. With these options a job gets them all.
    lines = farm.run("run", "--quorum", 1, "--gpu-mem", "4G", "--gpu-shared", "--", "env").stdout
    names = set(re.findall(r"^((?:SCHEDLOAD|CUDA)_\w+)=", lines, re.MULTILINE))
    return names - farm.environment().keys()


def test_environment_variables(farm, monkeypatch):
    for name in [name for name in os.environ if name.startswith("CUDA_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(farm.folder)
    farm.add_host(socket.gethostname(), gpus=1, gpu_mem_total=8 * 2**30)
    offered = {
        "read": variables_read(farm, monkeypatch),
        "given to a job": variables_of_a_job(farm),
    }
    check("environment", offered)
