"""A batch's line means what it means to bash."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.jobs.interfaces import logged_ends
from tests.jobs.scripts import PYTHON, special_ssh
from tests.jobs.watching import script

MODULE = {"BASH_FUNC_module%%": '() { echo "loaded $2"; }'}
LINES = [
    'sh -c "exit 3" &> r.log',
    "echo {1..3}",
    "source settings; echo $SET",
    "module load gcc; echo $?",
    "./uses-module",
    "[[ a == a ]] && cat <(echo substituted)",
    # A first word with no slash may be a builtin or a function.
    "echo --version",
    "printf %q a,b",
    "type echo",
    "exit 4",
    # These have a slash in the first word, and some syntax.
    "/bin/echo {1..3}",
    "/bin/echo ~root",
    "/bin/echo a=~root",
    "/bin/echo sett*",
    "/bin/echo setting[s] setting?",
    "/bin/echo a # a comment",
    "/bin/echo a\\ \\ b 'c  d'",
    "/bin/echo 'a\u00a0b\u2003c'",
    "/bin/echo $WORD `echo quoted`",
    "/bin/echo a;/bin/echo b",
    "/bin/echo a|/bin/cat",
    "/bin/echo a>/dev/null",
    "WORD=a/b printenv WORD",
    "WORD+=/b printenv WORD",
    "./uses-modul?",
    # These have none.
    "/bin/echo a \t b",
    "/usr/bin/printenv PWD",
    "./no-first-line",
    "./missing",
    "./settings",
    "./",
]


def test_each_line_does_what_it_does_in_bash(one, work):
    Path("settings").write_text("SET=sourced\n")
    for name, text in [
        ("uses-module", "#!/bin/bash\nmodule load x"),
        ("no-first-line", "echo {1..2}"),
    ]:
        script(work / name, "").write_text(text + "\n")
    variables = MODULE | {"WORD": "word"}
    Path("jobs").write_text("\n".join(LINES) + "\n")
    one.run("batch", "jobs", env=variables, status=1)
    statuses = {end["line"]: end["status"] for end in logged_ends()}
    got, wanted = {}, {}
    for number, line in enumerate(LINES, 1):
        got[line] = statuses[number], Path(f"jobs.out/{number}.1.out").read_bytes()
        bash = subprocess.run(
            ["bash", "--norc", "-c", line], env=one.environment(**variables), capture_output=True
        )
        wanted[line] = bash.returncode, bash.stdout
    assert got == wanted


def test_no_start_up_file_is_read(one, work):
    for name in (".bashrc", ".bash_profile", ".profile", "bash-env"):
        Path(name).write_text(f"echo read {name}\n")
    Path("jobs").write_text("echo only this\n")
    # bash reads .bashrc if it seems to have been started by sshd.
    like_sshd = [f"--env={one}" for one in (f"HOME={work}", "SSH_CLIENT=::1 1 22", "SHLVL=0")]
    one.run("batch", "jobs", *like_sshd, env={"BASH_ENV": "./bash-env", "ENV": "./bash-env"})
    assert Path("jobs.out/1.1.out").read_text() == "only this\n"


def test_a_chosen_shell_gets_even_a_line_that_needs_none(one, work):
    script(work / "own-shell", 'echo "$1 <$2>"')
    Path("jobs").write_text("/bin/echo plain\n")
    one.run("batch", "jobs", "--shell", "./own-shell")
    assert Path("jobs.out/1.1.out").read_text() == "-c </bin/echo plain>\n"


def test_a_host_without_bash_says_so_and_names_the_option(one, ssh, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    (folder / "python3").symlink_to(sys.executable)
    (folder / "sh").symlink_to(shutil.which("sh"))
    without_bash = special_ssh(tmp_path, ssh, there=f"PATH={folder}")
    words = ["batch", "jobs", "--ssh", without_bash, "--env", f"PATH={folder}"]
    Path("jobs").write_text("echo hello\n")
    said = one.run(*words, status=1).stderr
    assert "bash" in said and "--shell" in said
    one.run(*words, "--shell", "/bin/sh", "--output-dir", "again")
    assert Path("again/1.1.out").read_text() == "hello\n"


def test_a_line_has_its_own_grace_and_warning(lab):
    waits = "until [ -e all.open ]; do sleep 0.02; done"
    Path("jobs").write_text(
        f"--timeout 1 --grace 0.1 -- trap '' TERM; {waits}\n"
        f"--timeout 3601 --signal USR1@1h -- trap 'exit 7' USR1; {waits}\n"
    )
    lab.run("batch", "jobs", "--grace", "1h", status=1)
    assert {end["line"]: end["status"] for end in logged_ends()} == {1: 124, 2: 7}


def test_a_bad_warning_on_a_line_stops_the_batch_before_anything_starts(one):
    Path("jobs").write_text("touch ran\n--signal USR1@2m -- true\n")
    said = one.run("batch", "jobs", "--timeout", "1m", status=2).stderr
    assert "line 2" in said and "time" in said and not Path("ran").exists()


def test_a_job_inherits_nothing_from_the_one_before_it_in_its_slot(lab):
    burn = "import time\nwhile time.process_time() < 0.4: ballast = b'x' * (150 << 20)"
    Path("burn.py").write_text(burn)
    daemon = "until [ -e all.open ]; do sleep 0.02; done"
    Path("daemon").write_text(f"echo $$ > pid; {daemon}")
    Path("jobs").write_text(
        f"{PYTHON} burn.py\n"
        "setsid sh daemon & until [ -s pid ]; do sleep 0.02; done\n"
        "--timeout 0.1 -- sleep 600\n"
        "kill -0 $(cat pid)\n"
    )
    lab.run("batch", "jobs", "--max-jobs", 1, status=1)
    ends = logged_ends()
    assert [end["outcome"] for end in ends] == ["ok", "ok", "timeout", "ok"]
    large, small = (lab.row(end["id"]) for end in ends[:2])
    assert small["cpu_time"] < 0.39 <= large["cpu_time"]
    assert small["peak_mem"] < 150 << 20 <= large["peak_mem"]
