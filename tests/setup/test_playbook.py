"""conf/playbook.yaml, run by the real Ansible on machines that are directories."""

import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import yaml

from tests.daemons import BIN
from tests.setup.machines import lend_dependencies

pytestmark = pytest.mark.slow
PLAYBOOK = Path(__file__).parents[2] / "conf/playbook.yaml"
GROUPS = {"choosers": ["both"], "hosts": ["both", "node"], "web": ["both"]}
GROUPS["clients"] = ["laptop", "login", "node"]
CLIENT = {"ca.crt", "client.yaml"}
HOST = CLIENT | {"reporter.yaml"}
CHOOSER = {"chooser.yaml", "chooser.crt", "chooser.key", "tokens.json"}
FILES = {"both": HOST | CHOOSER | {"web.yaml"}, "node": HOST, "laptop": CLIENT, "login": HOST}


def with_another_unit(wheel, folder):
    """A later build, of the same version."""
    folder.mkdir()
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(folder / wheel.name, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name) + b"# newer\n" * name.endswith("slreportd.service"))
    return folder / wheel.name


def test_it_sets_up_an_inventory_changes_nothing_again_and_upgrades(tmp_path, wheel, farm_dir):
    # Otherwise each task compiles Ansible's library anew, from a zip file.
    lend_dependencies(tmp_path / "modules", startup="import ansible")
    (farm_dir / "web.yaml").write_text("public: true\n")
    variables = {
        "ansible_connection": "local",
        "ansible_become": False,
        "ansible_python_interpreter": f"{tmp_path}/modules/bin/python",
        "schedload_farm": str(farm_dir),
        "schedload_root": f"{tmp_path}/{{{{ inventory_hostname }}}}",
        "schedload_vouch": "{{ inventory_hostname != 'laptop' }}",
        # The dependencies are lent, so it needs no network. Compiling is slow.
        "schedload_pip_args": ["--no-index", "--no-compile"],
    }
    groups = {f"schedload_{name}": {"hosts": dict.fromkeys(one)} for name, one in GROUPS.items()}
    inventory = tmp_path / "inventory.yaml"
    inventory.write_text(yaml.safe_dump({"all": {"vars": variables, "children": groups}}))
    for name in FILES:
        lend_dependencies(tmp_path / name / "opt/schedload")

    def play(wheel, *words, status=0):
        argv = [BIN / "ansible-playbook", "-i", inventory, PLAYBOOK, "--diff", "-v", *words]
        done = subprocess.run(
            [*argv, "-e", f"schedload_wheel={wheel}"],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "slt_" not in done.stdout and "PRIVATE KEY" not in done.stdout
        return done.stdout

    settings = {
        "ANSIBLE_HOME": str(tmp_path / "ansible"),
        "ANSIBLE_REMOTE_TMP": str(tmp_path / "ansible"),
        "ANSIBLE_PIPELINING": "1",
        "LC_ALL": "C.UTF-8",
    }
    assert "must be the absolute path" in play(wheel, "-e", "schedload_farm=/none", status=2)
    play(wheel)
    for name, files in FILES.items():
        for folder in ("etc/schedload", "opt/schedload/farm"):
            found = {path.name for path in (tmp_path / name / folder).glob("[!.]*.*")}
            is_copy = (name, folder) == ("login", "opt/schedload/farm")
            assert found == (CLIENT | {"voucher.yaml"} if is_copy else files)
        installed = (tmp_path / name / "opt/schedload/installed-wheel").read_text()
        assert installed.endswith("[web]") == (name in GROUPS["web"])
    assert "vouch_only" in (tmp_path / "login/etc/schedload/reporter.yaml").read_text()
    unit = tmp_path / "node/etc/systemd/system/slreportd.service"
    assert "\nExecStart=/opt/schedload/bin/slreportd\n" in unit.read_text()

    with open(tmp_path / "node/etc/schedload/reporter.yaml", "a") as edited:
        edited.write("fields: {rack: r1}\n")
    assert re.search(r"node +: ok=\d+ +changed=0 ", play(wheel, "--limit", "node"))
    shown = play(with_another_unit(wheel, tmp_path / "later"), "--limit", "node")
    assert unit.read_text().endswith("# newer\n")
    assert re.search(r'"msg": "keep .*reporter.yaml, which was changed here', shown)
