import email
import email.policy
import os
import sys
import time
from pathlib import Path
from subprocess import PIPE

import pytest

from schedload._model.errors import UsageError
from schedload._tools.limits import is_past, parse_exemption
from tests.sshd import with_each_ssh

# Above any real process number, should a test ever renice what it means only to list.
NO_PID = 2**30


def process(user, minutes, command="simv +seed=1", **more):
    return {"pid": NO_PID, "user": user, "cpu_time": minutes * 60, "command": command} | more


def reservation(user, minutes, comment="benchmarks"):
    return {"reserved": comment, "reserved_by": user, "reserved_at": time.time() - minutes * 60}


class Police:
    """Runs slpolice with a stand-in sendmail, which keeps each message under its arguments."""

    def __init__(self, farm, folder):
        self._farm, self._outbox = farm, folder / "outbox"
        self._outbox.mkdir()
        self.sendmail = folder / "stand-in-sendmail"
        self.sendmail.write_text(f'#!/bin/sh\ncat >"{self._outbox}/$*"\n')
        self.sendmail.chmod(0o755)

    def __call__(self, *words, ssh="false", **options):
        words = ("--sendmail", self.sendmail, "--ssh", ssh, *words)
        return self._farm.run(*words, program="slpolice", **options)

    @property
    def mail(self):
        return {
            path.name.removeprefix("-oi "): email.message_from_bytes(
                path.read_bytes(), policy=email.policy.default
            )
            for path in self._outbox.iterdir()
        }


@pytest.fixture
def police(farm, tmp_path):
    return Police(farm, tmp_path)


def test_each_owner_gets_one_message_about_what_is_past_its_limit(police, add_host):
    add_host("a", processes=[process("sim", 121), process("ci", 119), process("ci", 500, "gdb")])
    add_host("b", stored=reservation("sim", 61))
    add_host("c", stored=reservation("ci", 30))
    add_host("d", stored=reservation("nightly", 90))
    assert police("--cpu_min", 120, "gdb=0", "--reserved-min=60").stdout == ""
    mail = police.mail
    assert sorted(mail) == ["nightly", "sim"]
    assert mail["nightly"]["Subject"] == "slpolice: long reservation on d"
    assert mail["sim"]["To"] == "sim"
    assert mail["sim"]["Subject"] == "slpolice: high CPU time, long reservation on 2 hosts"
    assert f"a  pid {NO_PID}, 2h01m of CPU" in mail["sim"].get_content()
    assert "b  for 1h01m: benchmarks" in mail["sim"].get_content()


@pytest.mark.parametrize("flag", ["--dry-run", "--debug"])
def test_a_rehearsal_only_prints(police, add_host, flag):
    add_host("a", address="a-fast", processes=[process("sim", 200)])
    done = police(flag, "--cpu-min", 1, "--renice-min", 1)
    assert "To: sim\nSubject: slpolice: high CPU time, reniced on a\n" in done.stdout
    assert done.stdout.startswith("false a-fast ")
    assert police.mail == {}


@with_each_ssh
def test_renicing_reaches_every_thread_and_spares_the_rest(police, add_host, ssh, spawn):
    code = "import threading, time; threading.Timer(120, int).start(); print(flush=True)"
    hog, *spared = [
        spawn(sys.executable, "-c", code, stdout=PIPE),
        *(spawn("sleep", "120") for _ in range(3)),
    ]
    hog.stdout.readline()
    listed = [
        process("sim", 61, pid=hog.pid),
        process("sim", 59, pid=spared[0].pid),
        process("sim", 61, pid=spared[1].pid, nice=10),
        process("root", 61, pid=spared[2].pid),
    ]
    add_host("a", processes=listed)
    police("--renice-min", 60, ssh=ssh)
    threads = [int(path.name) for path in Path(f"/proc/{hog.pid}/task").iterdir()]
    assert [os.getpriority(os.PRIO_PROCESS, thread) for thread in threads] == [19, 19]
    assert {os.getpriority(os.PRIO_PROCESS, one.pid) for one in spared} == {os.nice(0)}
    assert police.mail["sim"].get_content().count(" pid ") == 1


def test_settings_for_interactive_logins_are_overridden(police, add_host, sshd, spawn, tmp_path):
    hog, config = spawn("sleep", "120"), tmp_path / "ssh_config"
    config.write_text("RequestTTY force\nRemoteCommand tmux\n" + sshd.config.read_text())
    add_host("a", processes=[process("sim", 61, pid=hog.pid)])
    police("--renice-min", 60, ssh=f"ssh -N -F '{config}'")
    assert os.getpriority(os.PRIO_PROCESS, hog.pid) == 19


def test_a_failed_renice_is_reported_and_not_claimed(police, add_host, ssh):
    add_host("down-1", processes=[process("sim", 61)])
    done = police("--renice-min", 60, "--cpu-min", 60, ssh=ssh, status=1)
    assert f"could not renice {NO_PID} on down-1" in done.stderr
    assert police.mail["sim"]["Subject"] == "slpolice: high CPU time on down-1"


def test_text_from_the_farm_stays_text(police, add_host):
    nasty = "x\nBcc: other\n.\n\x1b[2J[bold]é"
    users = ["ci\nBcc: other", "-oQ", "|cat", "a,b"]
    listed = [process("sim", 9, nasty, comment=nasty), *(process(user, 9) for user in users)]
    add_host("a", processes=listed, stored=reservation("sim", 9, nasty))
    done = police("--cpu-min", 1, "--reserved-min", 1, status=1)
    assert [("not a plain user name" in line) for line in done.stderr.splitlines()] == [True] * 4
    (message,) = police.mail.values()
    assert message["Bcc"] is None
    assert message.get_content().count(r"x\nBcc: other\n.\n\x1b[2J[bold]é") == 3


def test_a_sendmail_that_fails_is_an_error(police, add_host):
    add_host("a", processes=[process("sim", 9)])
    police.sendmail.write_text("#!/bin/sh\necho queue is full >&2; exit 75\n")
    assert "could not tell sim: queue is full" in police("--cpu-min", 1, status=1).stderr
    police.sendmail.unlink()
    assert "cannot run" in police("--cpu-min", 1, status=1).stderr


def test_a_limit_is_needed_and_is_a_number(police):
    assert "give at least one of" in police(status=2).stderr
    assert "--cpu-min must be a number" in police("--cpu-min", "soon", status=2).stderr


@pytest.mark.parametrize(
    ("command", "words", "expected"),
    [
        ("/opt/bin/simv -l log", [], True),
        ("/opt/bin/simv -l log", ["simv=999"], False),
        ("simv2", ["simv=999"], True),
        ("simv2", ["^simv=999"], False),
        ("g++ -O2", ["g++=0"], False),
        ("make simv", ["simv=0"], True),
        ("simv", ["nightly=0"], False),
        ("simv", ["nightly=0", "sim.*=90"], True),
    ],
)
def test_exemptions_name_a_program_or_a_user(command, words, expected):
    exemptions = list(map(parse_exemption, words))
    assert is_past(process("nightly", 100, command), 60, exemptions) is expected
    assert not is_past(process("nightly", 100, command), 0, exemptions)


@pytest.mark.parametrize(
    ("word", "message"),
    [("simv", "pattern=minutes"), ("*=5", "not a regular"), ("simv=-1", "at least 0")],
)
def test_a_bad_exemption_names_its_fault(word, message):
    with pytest.raises(UsageError, match=message):
        parse_exemption(word)
