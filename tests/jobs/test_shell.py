from contextlib import closing

import pytest

from tests.daemons import BIN, eventually
from tests.jobs.watching import records, script
from tests.sshd import with_each_ssh
from tests.tools.terminal import Terminal


@with_each_ssh
def test_a_login_shell_in_this_directory_under_a_hold_that_ends_with_it(remote, work):
    remote.add_host("small", 2)
    remote.add_host("g", 8, gpus=1)
    client = remote.client()
    argv = [BIN / "rschedule", "shell", "--gpus", "1", "--cpus", "3"]
    with closing(Terminal(argv, remote.environment())) as terminal:
        eventually(lambda: [row for row in client.ps() if row["state"] == "running"])
        terminal.type('[ -t 0 ] && echo "<$SCHEDLOAD_HOST $CUDA_VISIBLE_DEVICES $TERM $PWD>"\r')
        assert terminal.expect(r"<(g .*?)>") == f"g 0 xterm {work}"
        assert [hold["slots"][0]["load"] for hold in client.holds()] == [3]
        terminal.type("no-such-program; exit\r")
        assert terminal.exit_status() == 127
    assert client.holds() == [] and records(remote) == {}


def test_it_reads_the_login_files_and_a_pipe(remote, work):
    remote.add_host("a", 2)
    (work / ".profile").write_text("GREETING=hello\n")
    done = remote.run("shell", "--env", f"HOME={work}", input="echo $GREETING; exit 3", status=3)
    assert done.stdout == "hello\n"


@pytest.mark.slow(needs="ps")
def test_x_asks_ssh_to_forward_and_failures_of_our_own_exit_125(remote, work):
    remote.add_host("a", 2)
    job = "ps -ww -o args= -C ssh"
    assert " -X " in remote.run("shell", "-X", input=job).stdout
    ssh = script(work.parent / "hop", "exit 9")
    assert "-X is for ssh itself" in remote.run("shell", "-X", "--ssh", ssh, status=125).stderr
    assert "no host can ever" in remote.run("shell", "--cpus", 99, status=125).stderr
