"""`rschedule login HOST --owner USER` on HOST itself. test_own_farm.py does it by ssh."""

import json
import shutil
from contextlib import closing

import pytest
import yaml

from tests.accounts import OTHER, OWNER, as_account
from tests.daemons import eventually
from tests.setup.homes import Homes


@pytest.fixture
def homes(tmp_path):
    """In a network of its own, where the reporters of other tests cannot be found."""
    with closing(Homes(tmp_path)) as homes:
        yield homes


def test_a_colleague_gets_a_login_and_none_of_the_owners_settings(homes, tmp_path):
    farm, theirs = tmp_path / "farm", tmp_path / "colleague"
    theirs.mkdir()
    shutil.chown(theirs, OTHER)

    def as_colleague(*words, status=0):
        return homes.run(*as_account(OTHER), "rschedule", *words, status=status, HOME=str(theirs))

    def join(owner, status):
        return as_colleague("--json", "login", "laptop", "--owner", owner, status=status)

    homes.run("slcreds", "init", farm, "--dhost", "localhost")
    homes.run("slchoosed", "--config", farm, "--state-dir", tmp_path / "state", "--fork")
    reporter = "slreportd", "--config", farm, "--fake", "--fork"
    homes.run(*reporter, "hostname=closed")
    assert "there is no user no-such" in join("no-such", 1)
    assert f"{OWNER} runs no reporter" in join(OWNER, 1)
    assert "invites nobody" in join("root", 1)
    assert "neither --web" in as_colleague("login", "--web", "--owner", "root", status=2)

    # Nothing listens on the first of the chooser's addresses.
    owners = {"via": "head", "ssh": "touch planted", "env": ["SECRET"]}
    values = yaml.safe_load((farm / "client.yaml").read_text()) | owners
    values["dhost"].insert(0, "localhost:1751")
    (farm / "invitation.yaml").write_text(yaml.safe_dump(values))
    with open(farm / "reporter.yaml", "a") as settings:
        settings.write("invitation: invitation.yaml\n")
    homes.run(*reporter, "hostname=open")
    admin = "--config", farm / "admin.yaml"
    eventually(lambda: "open" in homes.json("hostnames", *admin))
    assert json.loads(join("root", 0))["user"] == OTHER
    saved = yaml.safe_load((theirs / ".config/schedload/client.yaml").read_text())
    assert saved.keys() == {"token", "dhost", "tls_ca"} and saved["dhost"] == ["localhost:1752"]
    assert saved["token"].startswith("slt_login_")
    as_colleague("hold", "--hold-key", "k", "--host", "open")
    assert [row["user"] for row in homes.json("holds", *admin)] == [OTHER]
