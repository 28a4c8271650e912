"""What follows a job to its host."""

import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import schedload
from schedload._jobs.environment import OF_A_LOGIN, ONLY_BY_NAME, SEARCH_PATHS, passed_variables
from tests.jobs.watching import script
from tests.sshd import with_each_ssh

MANUAL = Path(__file__).parents[2] / "docs" / "jobs.md"


def seen_by_a_job(farm, *words, **options):
    listing = farm.run("run", *words, "--", "/usr/bin/env", "-0", **options).stdout
    return dict(entry.split("=", 1) for entry in listing.split("\0")[:-1])


def test_a_virtual_environment_follows(one, tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "only_here.py").write_text("print('found')")
    env = {"PATH": f"{venv}/bin:{os.defpath}", "VIRTUAL_ENV": str(venv)}
    job = ["--", "python", "-c", "import only_here"]
    assert one.run("run", *job, env=env).stdout == "found\n"
    quiet_job = ["--", "sh", "-c", "python -c 'import only_here' 2>/dev/null || echo missing"]
    assert one.run("run", "--no-env-all", *quiet_job, env=env).stdout == "missing\n"


def test_the_manuals_list_stays_here_and_ps_is_shown_no_value(one):
    section = (
        MANUAL.read_text().partition("| Of | Variables | The job has |")[2].partition("\n\n")[0]
    )
    listed = (OF_A_LOGIN + ONLY_BY_NAME).decode().split()
    assert set(re.findall("`(.+?)`", section)) == {*listed, *SEARCH_PATHS.decode().split()}
    staying = {name.replace("*", "X"): "stays" for name in listed}
    del staying["SHELL"]  # ssh runs it.
    odd = {"SECRET": "swordfish 'x'\n$y", "BASH_FUNC_module%%": "() {  :\n}", "EMPTY": ""}
    seen = seen_by_a_job(one, "--env", "DISPLAY", env=staying | odd)
    assert odd.items() <= seen.items()
    assert [name for name in staying if seen.get(name) == "stays"] == ["DISPLAY"]
    listing = one.run("run", "--env-all", "--", "sh", "-c", "cat /proc/*/cmdline; :", env=odd)
    assert "python3" in listing.stdout and "swordfish" not in listing.stdout


def test_patterns_and_the_sites_defaults(one, tmp_path, monkeypatch):
    (tmp_path / "client.yaml").write_text(
        "env_all: false\nenv:\n- SITE_*\n- NEVER_SET\n- MODE=site\n- KEPT=site\n"
    )
    for name in ("SITE_A", "LM_ONE", "LM_TWO", "XLM_THREE"):
        monkeypatch.setenv(name, "1")
    seen = seen_by_a_job(one, "--env", "MODE=mine", "--env", "LM_*")
    assert {"SITE_A", "LM_ONE", "LM_TWO"} <= seen.keys() and "XLM_THREE" not in seen
    assert (seen["MODE"], seen["KEPT"]) == ("mine", "site")
    with one.client().hold() as hold:
        done = hold.run("echo $SITE_A $MODE", shell=True, env={"MODE": "x"}, capture_output=True)
    assert done.stdout == b"1 x\n"
    assert "matches no variable" in one.run("run", "--env", "NO_*", "--", "true").stderr


@pytest.mark.parametrize("entry", ["LM_*, SEED", "LM_* SEED", "$SEED", "export A=1", "=1"])
def test_an_entry_that_would_silently_match_nothing_is_refused(tmp_path, entry):
    (path := tmp_path / "client.yaml").write_text(f"port: 1\nenv: {entry}\n")
    with pytest.raises(schedload.UsageError, match=r"client\.yaml:2: .*one NAME"):
        schedload.Client(config=path)


@pytest.mark.parametrize("command", ["run", "batch"])
def test_the_umask_and_soft_limits_follow(one, command):
    stack = resource.getrlimit(resource.RLIMIT_STACK)[1]

    def set_up():
        os.umask(0o077)
        resource.setrlimit(resource.RLIMIT_STACK, (stack, stack))
        for limit, soft in ((resource.RLIMIT_NOFILE, 321), (resource.RLIMIT_CORE, 0)):
            resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))

    job = "(ulimit -s; ulimit -n; ulimit -c) > made"
    Path("jobs").write_text(job)
    one.run(
        command, *["jobs"] if command == "batch" else ["--", "sh", "-c", job], preexec_fn=set_up
    )
    wanted = "unlimited" if stack == resource.RLIM_INFINITY else str(stack // 1024)
    assert Path("made").read_text().split() == [wanted, "321", "0"]
    assert Path("made").stat().st_mode & 0o777 == 0o600


def test_a_limit_stays_within_the_hosts_hard_one(one, ssh, tmp_path):
    ssh = script(tmp_path / "low", f'exec {ssh} "$1" "ulimit -n 200; $2"')
    assert one.run("run", "--ssh", ssh, "--", "sh", "-c", "ulimit -n").stdout == "200\n"


def test_scripts_with_no_interpreter_or_a_missing_one(one, work):
    for name, text in {"bare": 'echo "ran $1"', "odd": "#!/no/such/perl -w\n"}.items():
        (work / name).write_text(text)
        (work / name).chmod(0o755)
    assert one.run("run", "--", "./bare", "it").stdout == "ran it\n"
    stderr = one.run("run", "--", "./odd", status=127).stderr
    assert "interpreter '/no/such/perl' does not exist" in stderr and "PATH" not in stderr


def test_a_program_that_is_not_found_points_to_path(one, tmp_path):
    script(tmp_path / "my-tool", "echo ran")
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    for job in (["my-tool"], ["sh", "-c", "my-tool"]):
        stderr = one.run("run", "--no-env-all", "--", *job, env=env, status=127).stderr
        assert "PATH did not follow" in stderr and "--env PATH" in stderr
    assert (
        one.run("run", "--no-env-all", "--env", "PATH", "--", "my-tool", env=env).stdout == "ran\n"
    )
    assert "PATH" not in one.run("run", "--", "nothing", env=env, status=127).stderr


def test_a_gpu_choice_that_is_overridden_is_warned_of(remote):
    remote.add_host("g", 4, gpus=4)
    words = ["--env", "CUDA_VISIBLE_DEVICES=3"]
    Path("jobs").write_text("true\ntrue\n")
    for done in (remote.run("run", *words, "--", "true"), remote.run("batch", "jobs", *words)):
        assert done.stderr.count("CUDA_VISIBLE_DEVICES") == 1 and "--gpus" in done.stderr


def test_cwd(one, work):
    (work / "sub").mkdir()
    assert one.run("run", "--cwd", "sub", "--", "pwd").stdout == f"{work}/sub\n"
    Path("jobs").write_text("touch made\n" * 9)
    one.run("batch", "jobs", "--cwd", work / "sub")
    assert Path("sub/made").exists() and Path("jobs.out/1.1.out").exists()
    for missing in ("gone", "/no/such/place"):
        assert missing in one.run("run", "--cwd", missing, "--", "true", status=125).stderr
        words = ["--cwd", missing, "--output-dir", Path(missing).name + ".out"]
        assert missing in one.run("batch", "jobs", *words, status=2).stderr
    assert len([row for row in one.client().history() if row["started"]]) == 10


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"BIG": "x" * 128 * 1024}, "'BIG' is too large"),
        ({f"V{number}": "x" * (100_000 + number) for number in range(70)}, "variables are V69"),
    ],
)
def test_an_environment_that_is_too_large_is_named(one, env, cause):
    with one.client().hold() as hold, pytest.raises(schedload.UsageError, match=cause):
        hold.run(["true"], env=env)


@with_each_ssh
def test_a_large_environment_that_fits_arrives(one):
    env = {f"V{number}": "x" * 100_000 for number in range(10)}
    show = "import os, json; print(json.dumps(dict(os.environ)))"
    done = one.run("run", "--env-all", "--", sys.executable, "-c", show, env=env)
    assert env.items() <= json.loads(done.stdout).items()


@pytest.mark.parametrize("word", ["A=secret,B=secret", "A=secret B=secret", "A=secret;B=secret"])
def test_several_settings_in_one_word_are_one_variable_with_a_warning(word, capsys):
    assert passed_variables({}, (), [word])[0] == {b"A": word[2:].encode()}
    said = capsys.readouterr().err
    assert "--env A" in said and "one variable" in said and "secret" not in said


@pytest.mark.parametrize("word", ["A=1,2", "A=-O2 -DB=1", "A=b=1,c=2"])
def test_a_value_with_commas_of_its_own_has_no_warning(word, capsys):
    assert passed_variables({}, (), [word])[0] == {b"A": word[2:].encode()}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("word", ["A,B", "ALL,A=secret", "A =secret"])
def test_several_names_in_one_word_are_refused(word):
    with pytest.raises(schedload.UsageError, match="give each its own --env") as refusal:
        passed_variables({b"A": b"1", b"B": b"2"}, (), [word])
    assert "secret" not in str(refusal.value)
