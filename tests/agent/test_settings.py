import re
import socket
from pathlib import Path

import pytest

from schedload._model.errors import UsageError
from schedload_agent._collectors.filesystems import Filesystem
from schedload_agent._collectors.sensors import Sensor
from schedload_agent._main import argument_parser, main
from schedload_agent._settings import read_settings

EXAMPLE = Path(__file__).parents[2] / "conf/reporter.yaml"


def settings(*argv):
    return read_settings(argument_parser().parse_intermixed_args(map(str, argv)))


def test_no_file_is_needed(tmp_path):
    default = settings()
    assert default.hostname == socket.gethostname()
    assert [chooser.address for chooser in default.choosers] == [("localhost", 1752)]
    assert (default.interval, default.fake) == (1, False)
    assert default.filesystems == (Filesystem("root", "/"),)
    assert settings("hostname=Lic1").stored_filename == tmp_path / "state/stored-lic1.json"


def test_the_example_loads_with_and_without_its_commented_keys(config):
    assert settings("--config", EXAMPLE).fields["reservable"] == 1
    keys = r"(?m)^( *)# (?= *(?!tls_ca|token_file|vouch_only)[a-z_]+:( |$))"
    config.write_text(re.sub(keys, r"\1", EXAMPLE.read_text()))
    config.with_name("client.yaml").write_text("{dhost: a, tls_ca: system, token: slt_shared}")
    full = settings()
    assert b"slt_shared" in full.invitation and "slt_shared" not in repr(full)
    assert (full.fields["counter_scratch"], len(full.sensors), len(full.filesystems)) == (2, 2, 2)


def test_a_flag_beats_the_environment_which_beats_the_file(config, monkeypatch):
    config.write_text("dhost: a\nport: 1\ninterval: 5\nfields: {x: 1, y: 1}\nssh: rsh\ntimeout: 3")
    assert settings().choosers[0].address == ("a", 1)
    monkeypatch.setenv("SLCHOOSED_PORT", "2")
    assert settings().choosers[0].address == ("a", 2)
    given = settings("x=2", "--port", 3, "--interval", "1m", "z=2")
    assert (given.choosers[0].address, given.interval) == (("a", 3), 60)
    assert [given.fields[name] for name in "xyz"] == [2, 1, 2]


def test_yaml_values_stay_as_written(config):
    config.write_text(
        "dhost: no\nfake: on\nfields:\n  hostname: 010\n  pool: no\n  mode: on\n"
        "  osvers: 1.10\n  backup: 12:30\n  mem_total: 64G\n  reservable: no\n"
    )
    assert settings().choosers[0].address == ("no", 1752)
    assert settings().fields == {
        "hostname": "010",
        "pool": "no",
        "mode": "on",
        "osvers": "1.10",
        "backup": "12:30",
        "mem_total": 64 * 1024**3,
        "reservable": 0,
        "fake": 1,
    }


def test_crlf_a_bom_and_blank_lines_change_nothing(config):
    config.write_bytes(b"interval: 5\nfields:\n  a: b\n")
    clean = settings()
    config.write_bytes(b"\xef\xbb\xbf\r\ninterval: 5\r\n\r\nfields:\r\n  a: b")
    assert settings() == clean


def test_sensors_and_file_systems(config, tmp_path):
    config.write_text(
        "filesystems: [/, /var/tmp/]\n"
        "sensors:\n  a: {command: bin/a}\n  b: {command: [b, 010, ''], interval: 2m, timeout: 3}\n"
    )
    assert settings().filesystems == (Filesystem("root", "/"), Filesystem("var_tmp", "/var/tmp"))
    assert settings().sensors == (
        Sensor("a", (f"{tmp_path}/bin/a",)),
        Sensor("b", ("b", "010", ""), interval=120, timeout=3),
    )
    assert settings("--fake").filesystems == ()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("port: 1\nintervall: 2", ":2: unknown key intervall; did you mean interval?"),
        ("fake: 1\n\nfake: 0", ":3: fake is given twice; it is also on line 1"),
        ("fields:\n  a: 1\n  a: 2", ":3: a is given twice"),
        ("fields:\n  cpus: 0", ":2: cpus must be above 0"),
        ("fields:\n  reserved: me", ":2: reserved is changed by reserve"),
        ("interval: 61", ":1: interval must be 1 to 60 seconds"),
        ("sensors:\n  a:\n    comand: x", ":3: unknown key comand; did you mean command?"),
        ("sensors:\n  a: {interval: 1}", ":2: a needs command"),
        ("sensors:\n  a: {command: []}", ":2: command must be a program"),
        ("sensors:\n  a: {command: x, timeout: 0}", ":2: timeout must be 0.1 to"),
        ("filesystems: [/, /root]", ":1: / and /root would both be fs_root"),
        ("filesystems: {a b: /}", ":1: the field for / must be"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(config, text, complaint):
    config.write_text(text)
    with pytest.raises(UsageError, match=re.escape(f"{config}{complaint}")):
        settings()


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("cpus=0", "cpus"),
        ("load_limit=lots", "load_limit"),
        ("rating_mult=nan", "rating_mult"),
        ("hostname=-a", "hostname"),
        ("address=a;b", "address"),
        ("drained=1", "drained"),
        ("adj_load=1", "adj_load"),
        ("sim", "field=value"),
        ("--interval=0", "--interval"),
        ("--config=absent.yaml", "absent.yaml"),
    ],
)
def test_a_bad_argument_is_exit_2_and_is_named(chooser, capsys, argument, named):
    assert main(["--dhost", chooser.address, argument]) == 2
    assert named in capsys.readouterr().err


def test_an_unusable_tls_ca_is_found_at_the_start(config):
    config.write_text("tls_ca: absent.pem")
    with pytest.raises(UsageError, match="cannot use tls_ca"):
        settings()


def test_nofake_beats_the_file(config):
    config.write_text("fake: on")
    assert (settings().fake, settings("--nofake").fake) == (True, False)
