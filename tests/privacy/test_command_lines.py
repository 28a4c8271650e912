"""What is left of a command for other users, and of `--env` for anyone."""

import json
import os
import shlex
import shutil
import subprocess
from typing import get_args, get_type_hints, is_typeddict

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from schedload._chooser.privacy import NESTED, PackedRows, shown, shown_page
from schedload._cli.parse import CommandLine
from schedload._jobs.job import command_and_argv, job_request
from schedload._model import command_lines, messages
from schedload._model.command_lines import (
    command_and_comment,
    program_of_job,
    program_of_process,
    without_env_values,
    words_without_env_values,
)
from tests.history_rows import ended_job

# Each piece of such a value has the mark, so that no part of it can get out unnoticed.
MARK = "Z9"
secrets = st.lists(
    st.text(" \t\n'\"\\$`(){};&|<>=/-:#é\xa0", max_size=3), min_size=1, max_size=4
).map(lambda gaps: MARK.join(gaps) + MARK)
quotings = st.sampled_from(
    [
        shlex.quote,
        lambda text: '"' + "".join("\\" * (char in '"$`\\') + char for char in text) + '"',
        lambda text: "".join(char if char.isalnum() else "\\" + char for char in text),
        lambda text: f"$(printf %s {shlex.quote(text)})",
        lambda text: f'"$(printf %s {shlex.quote(text)})"',
    ]
)


def only_ci(user):
    return user == "ci"


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("./train --api-key=Z9", "./train"),
        ("/opt/g++-12/bin/g++\tZ9", "/opt/g++-12/bin/g++"),
        ("sh -c 'curl -H Z9'", "sh"),
        ("KEY=Z9 OTHER='Z9 Z9' THIRD=\"$HOME Z9\" ./train Z9", "./train"),
        ("KEY=Z9; ./train", "./train"),
        ("KEY=/a/Z9", "?"),
        ("KEY=$(cat Z9) ./train", "?"),
        ("KEY=${KEY:-a Z9} ./train", "?"),
        ("KEYS=(a Z9) ./train", "?"),
        ("KEY='Z9 Z9", "?"),
        ("'KEY=Z9 Z9' ./train", "?"),
        ("'./train --api-key=Z9'", "./train"),
        ("(cd Z9 && make)", "cd"),
        ("make>Z9", "make"),
        ("<<<Z9 ./train", "?"),
        ("big: KEY=Z9 ./train Z9", "big: ./train"),
        ("KEY=Z9: ./train", "./train"),
        ("KEY=Z9&&./train Z9", "./train"),
        ("KEY=Z9> Z9 ./train", "?"),
        ("KEY=Z9\xa0Z9 ./train", "./train"),
        ("", ""),
    ],
)
def test_a_jobs_program(command, program):
    assert program_of_job(command) == program


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("/usr/bin/python3 train.py --key Z9", "/usr/bin/python3"),
        ("-bash", "-bash"),
        ("worker: Z9", "worker"),
        ("worker[key=Z9]", "worker"),
        ("ray::train(Z9)", "ray"),
        ("KEY=Z9 Z9", "?"),
        ("--key=Z9", "?"),
    ],
)
def test_a_processs_program(command, program):
    assert program_of_process(command) == program


@given(secrets, quotings)
def test_no_variable_or_argument_is_taken_for_the_program(secret, quote):
    for line in f"KEY={quote(secret)} ./train", f"one: A=1 KEY={quote(secret)} ./train {MARK}":
        assert program_of_job(line).removeprefix("one: ") in ("./train", "?")
    for words in ["./train", secret], [f"KEY={secret}", "./train"], [f"./train --key={secret}"]:
        assert MARK not in program_of_job(command_and_argv(words)[0])
        assert MARK not in job_request({}, words[0])["program"]


def test_a_file_with_spaces_in_its_name_still_names_its_track_record(tmp_path):
    (path := tmp_path / "night jobs").touch()
    assert job_request({}, str(path))["program"] == "night jobs"


@given(
    secrets,
    st.sampled_from(["--env", "-env", "--ENV", "-Env"]),
    st.booleans(),
    st.lists(quotings, max_size=2),
)
def test_no_value_of_env_is_left_however_it_is_spelt_or_nested(secret, flag, is_joined, shells):
    option = [f"{flag}=KEY={secret}"] if is_joined else [flag, f"KEY={secret}"]
    words, line = ["rschedule", "batch", *option, "jobs"], CommandLine()
    line.read(words[1:])
    assert line.values["env"] == [f"KEY={secret}"]
    assert " ".join(words_without_env_values(words)).endswith("KEY=... jobs")
    for quote in shells:
        typed = [
            word.replace(secret, quote(secret)) if "KEY" in word else shlex.quote(word)
            for word in words
        ]
        is_typed = words[0] == "rschedule"
        words = ["sh", "-c", " ".join(typed) if is_typed else shlex.join(words)]
    stripped = command_and_argv(words)[0]
    assert MARK not in stripped + without_env_values(shlex.join(words))
    assert without_env_values(stripped) == stripped


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x --env A=Z9 --env B --env=C=Z9 -- y D=1", "x --env A=... --env B --env=C=... -- y D=1"),
        ("x --env A=Z9\xa0Z9 y", "x --env A=..."),
        ("run(['x', '--env', 'A=Z9 Z9'])", "run(['x', '--env', 'A=..."),
        ("x --env prod --seed=1 --env-all A=1 --no-env B=2 my-env C=3", None),
    ],
)  # fmt: skip
def test_the_rest_of_a_command_is_kept_where_the_values_end_is_certain(text, left):
    assert without_env_values(text) == (left or text)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"comment": "nightly run"}, ("", "nightly run")),
        ({"command": "sim -k Z9", "comment": "sim"}, ("sim -k Z9", "sim")),
        ({"command": "sim -k Z9", "comment": "sim -k Z9"}, ("sim -k Z9", "")),
        ({"command": "s " * 300, "comment": "s " * 100}, ("s " * 300, "")),
        ({"command": "one: sim", "comment": "one"}, ("one: sim", "")),
        ({"job": "j", "comment": "sim -k Z9"}, ("sim -k Z9", "")),
    ],
)
def test_a_comment_that_an_earlier_release_filled_in_is_no_comment(options, expected):
    assert command_and_comment(options) == expected


@pytest.mark.parametrize(
    ("row", "seen"),
    [
        ({"app": "KEY=Z9 (qa's)"}, {"app": "? (qa's)"}),
        ({"apps": [{"app": "sim -k Z9 (qa's)"}]}, {"apps": [{"app": "sim (qa's)"}]}),
        ({"kind": "app", "name": "KEY=Z9"}, {"kind": "app", "name": "?"}),
        ({"app": "night jobs (qa's)"}, None),
        ({"kind": "app", "name": "lr=0.1"}, None),
        ({"user": "qa", "pid": 7, "command": "nightly run", "comment": "nightly run"}, None),
    ],
)
def test_names_that_an_earlier_release_took_from_a_command_are_cut(row, seen):
    assert shown(row, only_ci) == (seen or row)
    assert shown(row, lambda user: True) == row


def test_packed_processes_are_filtered_and_the_choosers_copy_is_not():
    def host(*commands):
        users = zip(("ci", "qa", None), commands, strict=True)
        rows = [{"pid": 7, "user": user, "command": command} for user, command in users]
        return {"processes": PackedRows(msgpack.packb(rows)), "holds": rows}

    whole = ["a 1 --env K=Z9", "b 2", "c 3"]
    row = host(*whole)
    assert shown(row, only_ci) == host("a 1 --env K=...", "b", "c")
    assert shown(row, lambda user: False) == host("a", "b", "c")
    assert shown(row, lambda user: True) == host("a 1 --env K=...", "b 2", "c 3")
    assert row == host(*whole)


def _types_in(hint):
    return [hint] if is_typeddict(hint) else [t for one in get_args(hint) for t in _types_in(one)]


def test_the_filter_reaches_every_row_with_a_command_that_another_row_holds():
    holders = {
        key
        for shape in filter(is_typeddict, vars(messages).values())
        if shape is not messages.JobReport  # A client makes it, from rows that were filtered.
        for key, hint in get_type_hints(shape).items()
        for inner in _types_in(hint)
        if {"user", "command"} <= get_type_hints(inner).keys()
    }
    assert holders and holders <= NESTED


_TRICKY = st.lists(st.sampled_from(['"user":"ci",', '"command":"', "\\", '"', "é", "\udcff", " "]))


@given(
    st.lists(st.tuples(st.sampled_from(["ci", "qa", 'q"user":"ci']), _TRICKY.map("".join))),
    st.sampled_from([(",", ":"), (", ", ": ")]),
)
def test_a_page_of_history_is_filtered_as_its_decoded_rows_would_be(jobs, separators):
    rows = [
        ended_job(0, 100) | {"user": user, "command": f"sim {text}", "message": text}
        for user, text in jobs
    ]
    page = shown_page(json.dumps(rows, separators=separators), only_ci)
    assert json.loads(page) == [
        row if row["user"] == "ci" else row | {"command": "sim"} for row in rows
    ]


def test_a_row_of_history_with_its_keys_in_another_order_is_nobodys():
    rows = [{"user": "ci", "id": "a"}, {"command": "sim Z9", "user": "qa"}]
    assert MARK not in shown_page(json.dumps(rows), only_ci)


def test_the_systems_own_python_reads_programs_alike():
    """Debian 12's is 3.11.2, whose regular expressions differ."""
    if not (python := shutil.which("python3.11", path=os.defpath)):
        pytest.skip("the system has no Python 3.11")
    code = "import runpy, sys; read = runpy.run_path(sys.argv[1])['program_of_job']"
    lines = "x secret", "make all", 'A="1 $B" C=2 sh -c x', "big: R -e secret"
    argv = [python, "-Ic", code + "; print(*map(read, sys.argv[2:]))", command_lines.__file__]
    assert subprocess.check_output([*argv, *lines], text=True) == "x make sh big: R\n"
