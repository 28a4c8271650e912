"""farm.json, the record of `slsetup ssh`."""

import json

import pytest

from schedload._model.errors import UsageError
from schedload._setup.over_ssh.record import read_record, record_text
from schedload._system.ssh.options import ssh_argv
from tests.stored.samples import DATA, damages

SAMPLE = (DATA / "2.0.0/farm.json").read_bytes()


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "schedload").mkdir()
    return tmp_path / "schedload/farm.json"


def test_it_opens_whole_and_is_written_as_the_release_wrote_it(capsys):
    assert record_text(read_record(SAMPLE, "farm.json")) == SAMPLE
    assert not capsys.readouterr().err


def test_logins_use_its_aliases(place):
    place.write_bytes(SAMPLE)
    routes = "n1", "n3", "192.0.2.3", "another"
    assert [ssh_argv(["wrapper"], one)[1] for one in routes] == ["n1", "third", "third", "another"]


def test_damage_is_named_and_stops_no_login(place, capsys):
    for how, keys, record in damages(json.loads(SAMPLE)):
        if how == "missing" and keys[:-1] == ("hosts",):
            continue  # That is a smaller farm.
        place.write_text(json.dumps(record))
        assert ssh_argv(["wrapper"], "another") == ["wrapper", "another"]
        if how == "unknown" and keys != ("hosts", "novel"):
            assert record_text(read_record(place.read_bytes(), "farm.json")) == SAMPLE
            assert "novel" in capsys.readouterr().err
        else:
            with pytest.raises(
                UsageError, match=f"farm.json is damaged: .*{keys[-1] if keys else ''}"
            ):
                read_record(place.read_bytes(), "farm.json")


def test_a_destination_cannot_be_an_option_of_ssh():
    with pytest.raises(UsageError, match=r"hosts\.n3\.ssh must be"):
        read_record(SAMPLE.replace(b'"third"', b'"-oProxyCommand=x"'), "farm.json")
