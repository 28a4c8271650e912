import os
import random
import shlex
import signal
import subprocess

import pytest

from tests.daemons import BIN, PATIENCE, eventually
from tests.sshd import with_each_ssh

MIB = 1024**2


@pytest.fixture
def slrsh(farm, ssh):
    farm.add_host("a")
    farm.add_host("b")
    farm.add_host("licence", fake=1)

    def run(*words, **options):
        options = {"env": {"SCHEDLOAD_SSH": ssh}, "input": ""} | options
        return farm.run(*words, program="slrsh", **options)

    return run


def test_a_command_runs_on_every_real_host(slrsh):
    done = slrsh("echo on @HOST, not @HOSTNAME;", "printf", "oops", ">&2")
    assert done.stdout == "a: on a, not @HOSTNAME\nb: on b, not @HOSTNAME\n"
    assert done.stderr == "a: oops\nb: oops\n"


def test_at_hosts_repeats_the_command_for_each_host(slrsh):
    lines = slrsh("--parallel", "echo", "/net/@HOSTS").stdout.splitlines()
    assert sorted(lines) == ["a: /net/a", "a: /net/b", "b: /net/a", "b: /net/b"]


def test_options_end_where_the_command_starts(slrsh):
    done = slrsh("--hosts", "-a", "--noprefix", "cat; echo", "--hosts", "-x", "@HOST", input="in\n")
    assert done.stdout == "in\n--hosts -x b\n"


def test_ranges_work_in_the_option_and_at_the_prompt(slrsh, farm):
    for number in (1, 2, 3):
        farm.add_host(f"n0{number}")
    done = slrsh("-hosts", "n[01-02,03]", input="hosts -n[01, 03]\necho hi\n")
    assert done.stdout == "Hosts: n02\nn02: hi\n"


@with_each_ssh
def test_failures_are_named_and_the_rest_still_run(slrsh, farm):
    farm.add_host("absent", address="down-1")
    done = slrsh("--parallel", "echo ran; test @HOST = b || exit 3", status=1)
    assert sorted(done.stdout.splitlines()) == ["a: ran", "b: ran"]
    assert "failed on 2 of 3 hosts: a (exit 3), absent (ssh failed)" in done.stderr


def test_a_summary_groups_identical_outputs(slrsh, farm):
    farm.add_host("c")
    command = "test @HOST != a && echo same || { echo odd; false; }"
    done = slrsh("--parallel", "--summary", command, status=1)
    assert done.stdout == "== b,c\nsame\n== a (exit 1)\nodd\n"


def test_parallel_hosts_overlap_up_to_the_fanout(slrsh, farm, tmp_path):
    farm.add_host("c")
    farm.add_host("d")
    log = tmp_path / "log"
    # Nobody goes on until two have started, which one at a time would never do.
    meet = f"for i in $(seq 300); do [ $(grep -c in {log}) -ge 2 ] && break; sleep 0.1; done"
    slrsh("--parallel", "--fanout", 2, f"echo in >>{log}; {meet}; sleep 0.3; echo out >>{log}")
    events = log.read_text().split()
    running = [events[:at].count("in") - events[:at].count("out") for at in range(9)]
    assert (len(events), max(running)) == (8, 2)


@pytest.fixture
def shell(slrsh, farm, ssh, tmp_path):
    """Run a line of sh, and return its output."""

    def run(line):
        options = {"env": {"SCHEDLOAD_SSH": ssh}, "cwd": tmp_path}
        return farm.run("-c", line, program="/bin/sh", **options).stdout

    return run


@pytest.mark.parametrize(
    "start", ["cat data | slrsh", "<data slrsh", "cat data | slrsh --parallel --stdin --fanout 2"]
)
@with_each_ssh
def test_every_host_gets_the_whole_input(shell, farm, tmp_path, start):
    farm.add_host("c")
    data = random.Random(0).randbytes(5 * MIB + 1)
    (tmp_path / "data").write_bytes(data)
    shell(f"{start} 'cat > {tmp_path}/conf.@HOST'")
    assert [(tmp_path / f"conf.{host}").read_bytes() == data for host in "abc"] == [True] * 3


def test_every_repetition_gets_the_input(slrsh):
    assert slrsh("cat; echo @HOSTS", input="x").stdout == "a: xa\na: xb\nb: xa\nb: xb\n"


def test_a_host_may_read_more_than_the_one_before(slrsh):
    done = slrsh("test @HOST = a || wc -c", input="x" * 5 * MIB)
    assert done.stdout == f"b: {5 * MIB}\n"


def test_an_endless_input_is_not_read_to_its_end(shell):
    assert shell("seq inf | slrsh head -1") == "a: 1\nb: 1\n"


@pytest.mark.parametrize("flags", [[], ["--parallel", "--stdin"]])
def test_an_input_that_stays_open_is_not_waited_for(slrsh, flags):
    ends = os.pipe()
    with open(ends[0], "rb") as reader, open(ends[1], "wb", buffering=0) as writer:
        writer.write(b"x\n")
        done = slrsh(*flags, "head -1", input=None, stdin=reader)
    assert sorted(done.stdout.splitlines()) == ["a: x", "b: x"]


def test_a_closed_input_is_empty(shell):
    assert shell("slrsh wc -c <&-") == "a: 0\nb: 0\n"


def test_one_host_needs_no_room_for_the_input(shell):
    assert shell("ulimit -f 0; echo x | slrsh --hosts a cat") == "a: x\n"


@pytest.mark.parametrize(
    ("flags", "served"), [("", "a"), ("--parallel --stdin --fanout 2", "ab")], ids=["one", "two"]
)
@pytest.mark.parametrize("blocks", [1, 300])
def test_no_host_gets_part_of_an_input_that_cannot_be_kept(shell, farm, flags, served, blocks):
    farm.add_host("c")
    whole = shell("seq 200000 | cksum")
    command = f"ulimit -f {blocks}; seq 200000 | slrsh {flags} cksum 2>&1; echo $?"
    *sums, error, status = shell(command).splitlines(keepends=True)
    assert sorted(sums) == [f"{host}: {whole}" for host in served]
    assert "cannot keep the input" in error and "c (not started)" in error and status == "1\n"


def test_a_host_that_stops_reading_holds_up_no_other_when_the_input_cannot_be_kept(shell):
    command = "slrsh --parallel --stdin 'test @HOST = a || wc -l'"
    assert shell(f"ulimit -f 1; seq 200000 | {command}; echo $?") == "b: 200000\n1\n"


def test_an_input_with_nowhere_to_be_kept_starts_nothing(shell):
    output = shell("ulimit -f 0; echo x | slrsh cat 2>&1; echo $?")
    assert output.startswith("slrsh: cannot keep the input") and output.splitlines()[1:] == ["1"]


def test_parallel_leaves_the_input_to_a_loop_around_it(shell):
    loop = 'seq 2 | while read x; do slrsh --parallel --summary "cat; echo $x" 2>&1; done'
    assert shell(loop) == "== a,b\n1\n== a,b\n2\n"


def test_parallel_warns_on_a_terminal_that_it_sends_no_input(slrsh, ssh, terminal):
    session = terminal("sh", "-c", "echo x | slrsh --parallel cat", SCHEDLOAD_SSH=ssh)
    session.expect("add --stdin")
    assert session.exit_status() == 0


@with_each_ssh
def test_each_host_reads_a_terminal_for_itself(slrsh, ssh, terminal):
    session = terminal(BIN / "slrsh", "--ssh", ssh, "echo ready; head -1")
    for host, line in [("a", "one"), ("b", "two")]:
        session.expect(f"{host}: ready")
        session.type(line + "\n")
        session.expect(f"{host}: {line}")
    assert session.exit_status() == 0


def test_only_a_line_over_one_mib_is_cut(slrsh):
    command = f"for n in {MIB} {16 * MIB}; do head -c $n /dev/zero; echo; done"
    whole, *pieces = slrsh("--hosts", "a", command).stdout.splitlines()
    assert (len(whole), {piece[:3] for piece in pieces}) == (3 + MIB, {"a: "})
    sizes = [len(piece) - 3 for piece in pieces]
    assert sum(sizes) == 16 * MIB and all(MIB < size < 1.1 * MIB for size in sizes[:-1])


def test_a_summary_cuts_no_line(slrsh):
    done = slrsh("--summary", f"head -c {2 * MIB} /dev/zero; test @HOST = a || echo")
    assert [len(line) for line in done.stdout.split("\n")] == [len("== a,b"), 2 * MIB, 0]


def test_noprefix_gives_exact_bytes(shell, tmp_path):
    data = b"\r\n" + random.Random(0).randbytes(16 * MIB).replace(b"\n", b"\0")
    (tmp_path / "data").write_bytes(data)
    shell(f"slrsh --hosts a --noprefix cat {tmp_path}/data > copy")
    assert [(tmp_path / "copy").read_bytes() == data] == [True]


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.killpg, signal.SIGINT, 130),
        (os.kill, signal.SIGINT, 130),
        (os.killpg, signal.SIGTERM, -signal.SIGTERM),
    ],
)
@with_each_ssh
def test_an_interrupted_summary_is_printed(slrsh, farm, ssh, tmp_path, send, number, status):
    for host in "cde":
        farm.add_host(host)
    hang = f"touch {tmp_path}/hung.@HOST; while [ -e /proc/$PPID ]; do sleep 0.1; done"
    command = f"case @HOST in a) echo fine;; b) exit 3;; *) {hang};; esac"
    words = ["--ssh", ssh, "--parallel", "--fanout", 2, "--summary", command]
    process = farm.spawn(*words, program="slrsh", stdin=subprocess.DEVNULL, process_group=0)
    # With two at once, c and d both run only after a and b have ended.
    eventually(lambda: len(list(tmp_path.glob("hung.*"))) == 2)
    send(process.pid, number)
    stdout, stderr = process.communicate(timeout=PATIENCE)
    assert stdout == "== a\nfine\n== b (exit 3)\n== c,d (interrupted)\n== e (not started)\n"
    assert stderr == (
        "slrsh: failed on 4 of 5 hosts:"
        " b (exit 3), c (interrupted), d (interrupted), e (not started)\n"
    )
    assert process.returncode == status


def test_settings_for_interactive_logins_are_overridden(slrsh, sshd, tmp_path):
    config = tmp_path / "ssh_config"
    config.write_text("RequestTTY force\nRemoteCommand tmux\n" + sshd.config.read_text())
    ssh = shlex.join(["ssh", "-F", str(config)])
    done = slrsh("--ssh", ssh, "test ! -t 0 && cat && echo oops >&2", input=b"x\n", text=False)
    assert (done.stdout, done.stderr) == (b"a: x\nb: x\n", b"a: oops\nb: oops\n")


def test_a_terminal_can_be_asked_for_in_the_ssh_command(slrsh, sshd):
    slrsh("--ssh", f"{sshd.command} -tt", "--hosts", "a", "test -t 0")


def test_commands_can_come_from_a_pipe(slrsh):
    script = "cat; echo one\n\nhosts -a\necho two; false\nexit\necho never\n"
    assert slrsh(input=script, status=1).stdout == "a: one\nb: one\nHosts: b\nb: two\n"


def test_a_piped_script_stops_at_a_bad_host_list(slrsh):
    done = slrsh(input="hosts nowhere\necho ran\n", status=2)
    assert done.stdout == ""
    assert "no host or class is called nowhere" in done.stderr


@with_each_ssh
def test_the_prompt_outlives_mistakes_and_ctrl_c(slrsh, ssh, terminal):
    session = terminal(BIN / "slrsh", "--ssh", ssh, "--parallel", "--hosts", "a")
    for typed, seen in [
        ("hosts nowhere\n", "no host or class"),
        ("hosts\n", "ALL: a b\r"),
        ("for i in $(seq 150); do echo tick; sleep 0.2; done\n", "a: tick"),
    ]:
        session.expect("slrsh> ")
        session.type(typed)
        session.expect(seen)
    session.type("\x03")
    session.expect("slrsh> ")
    session.type("echo $((6 * 7))\n")
    session.expect("a: 42")
    session.expect("slrsh> ")
    session.type("x\n")
    assert session.exit_status() == 1


def test_the_flag_beats_the_environment_which_beats_the_file(slrsh, tmp_path):
    (tmp_path / "client.yaml").write_text("ssh: echo file")
    words, env = ("--hosts", "a", "true"), {"SCHEDLOAD_SSH": "echo variable"}
    assert slrsh(*words, env={}).stdout == "a: file a true\n"
    assert slrsh(*words, env=env).stdout == "a: variable a true\n"
    assert slrsh("--ssh", "echo flag", *words, env=env).stdout == "a: flag a true\n"


def test_bad_usage_names_its_cause(slrsh, tmp_path):
    assert "--fanout must be at least 1" in slrsh("--fanout", 0, "true", status=2).stderr
    assert "cannot run" in slrsh("--ssh", tmp_path / "no-ssh", "true", status=2).stderr


def test_a_closed_pipe_is_not_an_error_message(slrsh, farm, ssh):
    process = farm.spawn("--ssh", ssh, "--parallel", "seq 300000", program="slrsh")
    assert process.stdout.readline().endswith(": 1\n")
    process.stdout.close()
    assert process.stderr.read() == ""


@pytest.mark.slow(needs="parallel")
def test_gnu_parallel_uses_the_list_written_for_it(farm, sshd, tmp_path):
    farm.add_host("a", 2)
    farm.add_host("b", 4, dynamic={"report_load": 3})
    farm.add_host("full", 1, dynamic={"report_load": 1})
    farm.add_host("licence", fake=1)
    (tmp_path / "hosts").write_text(farm.run("hostnames", "--format", "parallel").stdout)
    # Three jobs that wait for one another need all three slots.
    job = (
        f"touch {tmp_path}/job{{}}; for i in $(seq 300); do"
        f" [ $(ls {tmp_path}/job? | wc -l) = 3 ] && break; sleep 0.1; done; echo $SSH_CONNECTION"
    )
    options = ["--will-cite", "--ssh", sshd.command, "--slf", "./hosts", "--joblog", "log"]
    done = subprocess.run(
        ["parallel", *options, job, ":::", "1", "2", "3"],
        cwd=tmp_path,
        env=farm.environment(HOME=str(tmp_path)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert [line.split()[-1] for line in done.stdout.splitlines()] == [str(sshd.port)] * 3
    log = (tmp_path / "log").read_text().splitlines()[1:]
    assert sorted(line.split("\t")[1].rpartition("/")[2] for line in log) == ["a", "a", "b"]
