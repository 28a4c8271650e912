"""The files of a reporter, of slcreds, of slsetup and of a batch."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from schedload._chooser.auth.tokens import Tokens, mint, read_tokens, write_tokens
from schedload._jobs.batch.job_file import read_job_file
from schedload._jobs.batch.job_log import JobLog
from schedload._model.endings import Ending
from schedload._model.errors import AuthError, UsageError
from schedload._setup.installer import Installer
from schedload._setup.roles import File
from schedload_agent._endings import Endings
from schedload_agent._secret import own_secret
from schedload_agent._state import HostState
from schedload_agent._stored import StoredFields, StoredFile
from tests.stored.samples import DATA, JUNK, RELEASES, damages

each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.fixture
def said(caplog, capsys):
    """Gives what was logged or printed since the last call."""

    def take():
        text = caplog.text + capsys.readouterr().err
        caplog.clear()
        return text

    return take


def json_of(sample):
    return json.loads((DATA / sample).read_text())


def damaged_lines(sample, number):
    """Each damage to one line, with the file's lines and the damaged one."""
    lines = (DATA / sample).read_text().splitlines()
    cases = [
        (one.how, one.key, json.dumps(one.record)) for one in damages(json.loads(lines[number - 1]))
    ]
    for how, key, line in [*cases, ("junk", "decoded", lines[number - 1][:20])]:
        yield how, key, "\n".join([*lines[: number - 1], line, *lines[number:], ""])


# A reporter's stored fields


@each_release
def test_stored_fields_open_whole_and_are_written_back_unchanged(path, release, said):
    shutil.copy(DATA / release / "stored.json", path)
    with closing(StoredFile(path)) as file:
        wanted = {"reserved": "mine", "reserved_by": "ann", "room": "née", "share": 0.5, "rack": 3}
        assert wanted.items() < file.fields_at_start.items()
        file.write(file.fields_at_start)
    assert path.read_text() == (DATA / release / "stored.json").read_text() and not said()


@each_release
def test_a_damaged_stored_field_is_named_and_kept_and_costs_no_other(path, release, said):
    sample = json_of(f"{release}/stored.json")
    for how, keys, record in damages(sample):
        path.write_text(text := json.dumps(record))
        if len(keys) < 2 and how != "unknown":
            with pytest.raises(UsageError, match=f"{path} is damaged.*{''.join(keys)}"):
                StoredFile(path)
            assert path.read_text() == text
        elif how in ("unknown", "junk"):  # Any field may be absent, and most may be any scalar.
            with closing(StoredFile(path)) as file:
                assert keys[-1] in (message := said()) and str(path) in message
                others = {name: one for name, one in sample["fields"].items() if name != keys[-1]}
                assert others.items() <= file.fields_at_start.items()
                file.write(file.fields_at_start)
            if keys[-1] in ("reserved", "drained"):
                assert file.fields_at_start[keys[-1]]  # The host is closed.
            else:
                assert json.loads(path.read_text())["fields"] == record["fields"]


@pytest.mark.parametrize("fields", ['{"cpus": 0}', '{"x": NaN}', '{"hostname": "a"}', '{"a b": 1}'])
async def test_a_damaged_stored_field_can_be_removed(path, fields, said):
    path.write_text(f'{{"version": 1, "id": "a", "fields": {fields}}}')
    (name,) = json.loads(fields)
    with closing(StoredFile(path)) as file:
        assert f"the field {name} in {path} is damaged" in said()
        assert name not in file.fields_at_start
        await StoredFields(file, HostState()).change({name: None}, {})
    assert name not in json.loads(path.read_text())["fields"]


# A reporter's endings

ENDINGS = "1.1.0/endings.jsonl"
FIFTH = "0/ryxves33tm/49915e0d7d4b402e/2/0"
LAST = "0/fbb5djdsh6/49915e0d7d4b402e/2/0"


def test_endings_open_whole_and_are_written_as_the_release_wrote_them(path, said):
    shutil.copy(DATA / ENDINGS, path)
    endings = Endings(path)
    assert [endings.get(name)["status"] for name in (FIFTH, LAST)] == [3, 5]
    endings.add(LAST, Ending(b"5 6.999621 itself 0.043 7794688 0").record())
    assert path.read_text() == (DATA / ENDINGS).read_text() and not said()


def test_an_ending_for_memory_keeps_its_message(path, said):
    shutil.copy(DATA / "2.0.0/endings.jsonl", path)
    ending = Endings(path).get("0/wgjc3dz6tk/4813494d137e1631/2/0")
    assert ending["reason"] == "memory" and "share of 8G" in ending["message"] and not said()


def test_a_damaged_ending_is_named_and_kept_and_costs_no_other(path, said):
    for how, key, text in damaged_lines(ENDINGS, 6):
        path.write_text(text)
        endings, message = Endings(path), said()
        is_optional = how == "missing" and key not in ("reason", "status")
        assert is_optional or (f"line 6 of {path}" in message and key in message), text
        assert endings.get(LAST) and (endings.get(FIFTH) or how != "unknown")
        endings.add("new", {"reason": "lost"})
        assert endings.get(FIFTH) or text.splitlines()[5] in path.read_text()
        assert Endings(path).get("new") and (said() or endings.get(FIFTH))


def test_endings_whose_header_is_damaged_are_left_alone(path, said):
    for how, key, text in damaged_lines(ENDINGS, 1):
        path.write_text(text)
        endings = Endings(path)
        assert key in (message := said()) and str(path) in message
        endings.add("new", {"reason": "lost"})
        assert (path.read_text() != text) == bool(endings.get(LAST)) == (how == "unknown")


# Tokens


@each_release
def test_tokens_open_whole_and_are_written_back_unchanged(path, release):
    tokens = read_tokens(DATA / release / "tokens.json", pytest.fail)
    assert [(one.name, one.role, one.host, one.shared) for one in tokens] == [
        ("reporters", "reporter", None, False),
        ("users", "user", None, True),
        ("admin", "admin", None, False),
        ("ann", "user", None, False),
        ("pinned", "reporter", "b", False),
    ]
    write_tokens(path, tokens)
    assert path.read_text() == (DATA / release / "tokens.json").read_text()


@pytest.mark.parametrize(("place", "secret"), [(0, "sample-admin"), (2, "sample-reporter")])
def test_a_damaged_token_is_named_refused_and_kept_and_costs_no_other(path, place, secret):
    contents = json_of("tokens-v1.json")
    path.write_text(json.dumps(contents))
    named, entry = [], contents["tokens"][place]
    tokens = Tokens(str(path), named.append)
    role = "reporter" if entry["role"] == "reporter" else "client"
    assert tokens.check(secret, role).name == entry["name"]
    for damage in damages(entry):
        contents["tokens"][place] = damage.record
        path.write_text(json.dumps(contents))
        write_tokens(path, [*read_tokens(path), mint("new", "user")[1]])
        assert json.loads(path.read_text())["tokens"][:3] == contents["tokens"]
        tokens._stamp = None  # The file may change twice within one tick of its clock.
        tokens.refresh()
        name = f"entry-{place + 1}" if damage.key in ("", "name") else entry["name"]
        assert f"the token {name} in {path}" in named[-1] and damage.key in named.pop()
        with pytest.raises(AuthError, match="unknown or revoked"):
            tokens.check(secret, role)
        assert tokens.check("sample-shared", "client").shared


def test_revoked_tokens_and_a_reporters_secret_open_whole(path):
    sample = json_of("2.0.0/tokens.json")
    write_tokens(path, read_tokens(DATA / "2.0.0/tokens.json"))
    assert json.loads(path.read_text()) == sample and sample["revoked"]
    shutil.copy(DATA / "2.0.0/secret.json", f"{path}.secret")
    assert own_secret(path) == json_of("2.0.0/secret.json")["secret"]


def test_only_a_tokens_file_with_no_version_or_list_is_refused(path):
    for damage in damages(json_of("tokens-v1.json") | {"tokens": "junk"}):
        path.write_text(json.dumps(damage.record))
        if damage.key in ("", "version") or damage.how == "missing":
            with pytest.raises(UsageError, match=f"is damaged: .*{damage.key}"):
                read_tokens(path)
    named = []
    path.write_text(json.dumps(json_of("tokens-v1.json") | {"novel": JUNK}))
    assert len(read_tokens(path, named.append)) == 3 and "novel" in named[0]


# What slsetup installed

CLIENT_YAML = "/etc/schedload/client.yaml"


def install_over(root, record):
    """Plan to install client.yaml over the one that the older sample records."""
    (etc := root / "etc/schedload").mkdir(parents=True, exist_ok=True)
    (etc / ".slsetup.json").write_text(json.dumps(record))
    (etc / "client.yaml").write_text("dhost: chooser1\n")
    (etc / "client.yaml").chmod(0o644)
    installer = Installer(str(root), replaces_edits=False)
    installer.add(File(Path(CLIENT_YAML), b"dhost: chooser2\n", 0o644))
    return installer.steps[0].text.split()[0]


def test_slsetups_record_opens_whole_and_is_written_as_the_release_wrote_it(tmp_path, said):
    sample, path = DATA / "1.1.0/slsetup.json", tmp_path / "etc/schedload/.slsetup.json"
    path.parent.mkdir(parents=True)
    shutil.copy(sample, path)
    installer = Installer(str(tmp_path), replaces_edits=False)
    assert len(installer._record) == 6 and not said()
    path.unlink()
    installer._record = {}
    installer.finish()
    installer.steps[0].action()
    assert path.read_text() == sample.read_text()


@pytest.mark.parametrize("unit", ["slchoosed.service", "slreportd.service"])
def test_a_unit_that_was_copied_by_hand_from_a_release_with_no_record_is_kept(tmp_path, unit):
    shutil.copyfile(DATA / "1.0.0" / unit, tmp_path / unit)
    installer = Installer(str(tmp_path), replaces_edits=False)
    installer.add(File(Path("/", unit), b"[Unit]\n", 0o644))
    said = installer.steps[-1].text
    assert said.startswith(f"keep {tmp_path / unit}") and "--replace overwrites it" in said


def test_a_damaged_hash_is_named_and_its_file_counts_as_edited(tmp_path, said):
    for how, keys, record in damages(json_of("slsetup-v1.json")):
        if len(keys) < 2 and how != "unknown":
            with pytest.raises(UsageError, match=f"is damaged: .*{''.join(keys)}"):
                install_over(tmp_path, record)
        else:
            assert install_over(tmp_path, record) == ("keep" if CLIENT_YAML in keys else "replace")
            assert keys[-1] in said() or how == "missing"


# A batch's job log and receipts

JOBS = "echo twice\necho twice\n--name bad -- exit 3\nuntil [ -e last ]; do sleep 0.1; done\n"
OUTCOMES = [[("ok", 0)], [("ok", 0)], [("failed", 3)], [("ok", 0)]]


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "jobs").write_text(JOBS)
    return read_job_file(str(tmp_path / "jobs"))


def resumed(folder, lines, text, receipt):
    """How each line's tries ended. Only the receipt says how the last one did."""
    (folder / "joblog.jsonl").write_text(text)
    (folder / ".4.1.ended").write_bytes(receipt)
    with closing(JobLog(folder, resume=True)) as log:
        for start in filter(None, map(log.unseen_try, lines)):
            log.settle(start)
        return [[(one.outcome, one.status) for one in log.earlier_ends(line)] for line in lines]


@each_release
def test_a_job_log_and_its_receipt_open_whole(tmp_path, lines, release, said):
    text, receipt = (DATA / release / "joblog.jsonl").read_text(), DATA / release / "receipt"
    if release == "1.0.0":  # Its jobs had no names.
        lines = [line._replace(options={}) for line in lines]
    assert resumed(tmp_path, lines, text, receipt.read_bytes()) == OUTCOMES
    assert not said() and not (tmp_path / ".4.1.ended").exists()


def test_a_job_log_is_written_as_the_release_wrote_it(tmp_path, lines):
    with closing(JobLog(tmp_path, resume=False)) as log:
        start = log.started(lines[2], "a", "bad.1", "t5t77mqrqv.3")
        log.ended(start, "failed", Ending(b"3 0.001 itself"))
    sample = (DATA / "1.1.0/joblog.jsonl").read_text().splitlines()
    written, wanted = (
        [json.loads(line) | {"time": 0} for line in some]
        for some in (log.path.read_text().splitlines(), [sample[0], sample[3], sample[5]])
    )
    assert written == wanted


@pytest.mark.parametrize("number", [4, 6], ids=["start", "end"])
def test_a_damaged_line_is_named_and_kept_and_costs_no_other(tmp_path, lines, number, said):
    for how, key, text in damaged_lines("1.1.0/joblog.jsonl", number):
        found, message = resumed(tmp_path, lines, text, b"0 1 itself"), said()
        is_optional = how == "missing" and key in ("id", "name")
        assert is_optional or (f"line {number} of" in message and key in message), text
        assert found[:2] + found[3:] == OUTCOMES[:2] + OUTCOMES[3:]
        is_needed = key in ("", "decoded", "event", "command", "copy", "output", "outcome")
        is_needed |= key in ("name", "status")
        assert found[2][0][0] == ("interrupted" if number == 6 and is_needed else "failed")
        assert (tmp_path / "joblog.jsonl").read_text().startswith(text)


def test_a_job_log_whose_header_is_damaged_is_refused(tmp_path, lines, said):
    for how, key, text in damaged_lines("1.1.0/joblog.jsonl", 1):
        if how == "unknown":
            assert resumed(tmp_path, lines, text, b"0 1 itself") == OUTCOMES and key in said()
        else:
            with pytest.raises(UsageError, match=f"joblog.jsonl: .*{key}"):
                resumed(tmp_path, lines, text, b"")


@pytest.mark.parametrize("receipt", [b"", b"0 1", b"x 1 itself", b"0 x itself", b"0 1 x", b"\xff"])
def test_a_damaged_receipt_is_named_and_kept(tmp_path, lines, receipt, said):
    found = resumed(tmp_path, lines, (DATA / "1.1.0/joblog.jsonl").read_text(), receipt)
    assert found == [*OUTCOMES[:3], [("interrupted", None)]]
    assert ".4.1.ended is damaged" in said() and (tmp_path / ".4.1.ended").read_bytes() == receipt
