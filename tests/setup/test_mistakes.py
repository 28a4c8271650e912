"""Settings as people really paste and mistype them."""

from importlib.metadata import distribution

import pytest

import schedload
from schedload._config.settings import read_client_config
from tests.daemons import eventually

TOKEN = "slt_" + "Ab-_9" * 8 + "xyz"


def test_an_empty_token_file_is_named_by_a_client_and_a_reporter(secure, tmp_path):
    cluster = secure.cluster
    (tmp_path / "token").write_text("\n")
    (tmp_path / "client.yaml").write_text("token_file: token")
    cluster.client_settings.pop("token")
    cluster.reporter_settings.pop("token")
    cause = f"token_file {tmp_path}/token is empty"
    assert cause in cluster.run("status", status=5).stderr
    reporter = cluster.start_reporter("a", settings={"token_file": "token"}, wait=False)
    eventually(lambda: cause in reporter.log)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\ndhost:\u00a0a\ntimeout: 1", "line 2 has a no-break space"),
        ("dhost:\u202fa", "line 1 has a no-break space"),
        ("env:\n\u00a0\u00a0- A", "line 2 has a no-break space"),
        ("port: 1\n\u00a0timeout: 1", "line 2 has a no-break space"),
        ("# it\u2019s\ndhost: \u201ca\u201d", "line 2 has curly quotes"),
        ("dhost:\n\t- a", "line 2 is indented with a tab"),
        ("```yaml\ndhost: a\n```", "line 1 is a Markdown fence"),
    ],
)
def test_a_pasted_file_names_its_fault(tmp_path, text, cause):
    (tmp_path / "client.yaml").write_text(text)
    with pytest.raises(schedload.UsageError, match=f"^{tmp_path}/client.yaml:.*{cause}"):
        schedload.Client()


def test_pasted_spaces_and_quotes_that_change_no_meaning_are_dropped(tmp_path):
    (tmp_path / "client.yaml").write_text("token\u00a0: \u00a0\u201ct\u201d\u00a0\nssh: 'a\u00a0'")
    assert read_client_config(None) == {"token": "t", "ssh": "a\u00a0"}


@pytest.mark.parametrize(
    ("program", "words", "text"),
    [
        ("rschedule", ["status"], f"token_file: {TOKEN}"),
        ("rschedule", ["status"], f"port: 1\n  token {TOKEN}"),
        ("rschedule", ["status"], f"token={TOKEN}: x"),
        ("slcreds", ["--config", "farm", "revoke", TOKEN], ""),
    ],
)
def test_a_token_in_the_wrong_place_is_not_repeated(cluster, farm_dir, program, words, text):
    (cluster.folder / "client.yaml").write_text(text)
    done = cluster.run(*words, program=program, status=None, cwd=cluster.folder)
    assert done.returncode and "slt_..." in done.stderr and TOKEN[:12] not in done.stderr


@pytest.mark.parametrize("program", sorted(distribution("schedload").entry_points.names))
def test_no_program_repeats_a_token_among_its_arguments(cluster, program):
    first = {"rschedule": ["status"], "slsetup": ["host", "farm"], "slcreds": ["list"]}
    mistakes = [f"--{TOKEN}"], [f"--version={TOKEN}"], ["--port", TOKEN], ["--config", TOKEN]
    # slrsh would take a stray word for its command.
    for words in [*mistakes, *[[TOKEN]] * (program != "slrsh")]:
        done = cluster.run(*first.get(program, ()), *words, program=program, status=None)
        assert done.returncode and TOKEN[4:16] not in done.stdout + done.stderr, words


def test_a_token_in_a_path_is_in_no_step_warning_or_log(cluster, farm_dir):
    blocked = farm_dir / "ca.crt" / TOKEN
    for program, *words in [
        ("slsetup", "client", farm_dir, "--dry-run", "--root", cluster.folder / TOKEN),
        ("slcreds", "init", blocked, "--dhost", cluster.dhost),
    ]:
        done = cluster.run(*words, program=program, status=None)
        assert "slt_..." in done.stdout + done.stderr and TOKEN not in done.stdout + done.stderr
    cluster.start_chooser()
    cluster.add_host("a")
    cluster.run("drain", "--host", "a", "--comment", TOKEN)
    assert "slt_..." in cluster.chooser.log and TOKEN not in cluster.chooser.log


def test_a_reporter_with_two_names_for_one_chooser_stays_joined(farm):
    reporter = farm.start_reporter("a", "--dhost", f"localhost:{farm.ports[0]}", "--debug")
    eventually(lambda: reporter.log.count("names this chooser twice") >= 3)
    assert farm.chooser.log.count("a joined") == 1
    assert farm.json("status")["chooser"]["refused"] == []


@pytest.mark.parametrize("text", ["{etcd:URL}", "port: 3\n  etcd:URL", f"port: {'x' * 28} URL"])
def test_a_password_in_a_misplaced_url_is_not_repeated(cluster, text):
    url = "http://user:SECRET-and-much-more-of-it@127.0.0.1:1"
    (cluster.folder / "chooser.yaml").write_text(text.replace("URL", url))
    said = cluster.run(program="slchoosed", status=2).stderr
    assert "http://" in said and "SECRET" not in said
