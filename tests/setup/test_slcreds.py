"""What `slcreds` tells people."""

import re

import pytest
import yaml

from schedload._chooser.auth.certificates import trust_warning
from tests.secure import site_certificate


@pytest.mark.parametrize(
    ("site", "warning"),
    [
        ({}, None),
        ({"key_usage": False}, "clients on Python 3.13 and newer will reject .*key usage"),
        ({"name": "127.0.0.2"}, "clients will reject the certificate of 127.0.0.1: .*mismatch"),
        ({"days": -1}, "clients will reject .*has expired"),
    ],
)
def test_init_warns_of_a_certificate_that_clients_will_reject(cluster, site, warning):
    words = site_certificate(cluster.folder, **site)
    done = cluster.run("init", cluster.folder / "farm", *words, program="slcreds")
    assert re.search(warning, done.stderr) if warning else done.stderr == ""
    assert "slsetup chooser" in done.stdout


def test_the_farms_own_certificate_passes_the_strictest_check(farm_dir):
    files = [str(farm_dir / name) for name in ("chooser.crt", "chooser.key", "ca.crt")]
    assert trust_warning(*files, ["127.0.0.1", "localhost"]) is None


def test_add_says_what_comes_next_and_can_write_a_ready_file(secure, tmp_path):
    cluster, ready = secure.cluster, tmp_path / "elsewhere.yaml"
    cluster.client_settings = {}
    with open(secure.folder / "client.yaml", "a") as site:
        site.write("ssh: ssh -4\ntimeout: 1m\n")

    def add(*words, **options):
        return cluster.run("--config", secure.folder, "add", *words, program="slcreds", **options)

    done = add("one")
    assert re.fullmatch(r"slt_\S+\n", done.stdout) and "no longer works for one" in done.stderr
    refused = cluster.run("status", "--config", secure.folder, env={"LOGNAME": "one"}, status=5)
    assert "~/.config/schedload/" in refused.stderr and "SCHEDLOAD_TOKEN" in refused.stderr

    done = add("two", "--output", ready)
    assert "slt_" not in done.stdout + done.stderr and f"save {ready} as" in done.stderr
    assert ready.stat().st_mode & 0o777 == 0o600
    assert yaml.safe_load(ready.read_text())["ssh"] == "ssh -4"
    cluster.run("status", "--config", ready, env={"LOGNAME": "two", "SLCHOOSED_HOST": ""})

    assert "never overwrites" in add("three", "--output", ready, status=1).stderr
    assert "cannot write" in add("three", "--output", tmp_path / "no/file", status=1).stderr
    assert "names a folder" in add("three", "--output", f"{tmp_path}/new/", status=2).stderr
    assert "three" not in secure.slcreds("list")
