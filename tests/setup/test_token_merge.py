"""`slsetup chooser` again, after tokens have changed on the chooser or in the farm's directory."""

import hashlib
import json
import random
from contextlib import suppress

import pytest

from schedload._chooser.auth.tokens import Token, Tokens, editing, mint, read_tokens
from schedload._model.errors import AuthError
from schedload._setup.slsetup import main
from tests.daemons import BIN


class Files:
    """The two copies of tokens.json, and every token that either was given."""

    def __init__(self, farm_dir, root, capsys):
        self.farm, self.chooser = farm_dir / "tokens.json", root / "etc/schedload/tokens.json"
        self._root, self._capsys, self._secrets = root, capsys, {}

    def slsetup(self, *words, status=0):
        assert main(["chooser", str(self.farm.parent), "--root", str(self._root), *words]) == status
        return "".join(self._capsys.readouterr())

    def add(self, path, name, role="user"):
        self._secrets[name], token = mint(name, role)
        with editing(str(path)) as tokens:
            tokens.append(token)

    def revoke(self, path, name):
        with editing(str(path)) as tokens:
            tokens[:] = [t.as_revoked() if t.name == name else t for t in tokens]

    def drop(self, path, name):
        """Revoke as release 1.1.0 did."""
        with editing(str(path)) as tokens:
            tokens[:] = [token for token in tokens if token.name != name]

    def install_as_old_release(self):
        self.drop(self.farm, "vouchers")
        self.slsetup()
        record = {"/etc/schedload/tokens.json": hashlib.sha256(self.farm.read_bytes()).hexdigest()}
        self.record.write_text(json.dumps({"version": 1, "sha256": record}))

    @property
    def record(self):
        return self.chooser.with_name(".slsetup.json")

    def names(self, path):
        return {token.name for token in read_tokens(str(path))}

    def accepted(self):
        """Those of the added tokens that a chooser would take."""
        tokens, names = Tokens(str(self.chooser)), set()
        for name, secret in self._secrets.items():
            with suppress(AuthError):
                tokens.check(secret, "voucher" if name == "vouchers" else "client")
                names.add(name)
        return names


@pytest.fixture
def files(farm_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(BIN / "slsetup")])
    return Files(farm_dir, tmp_path / "root", capsys)


@pytest.mark.parametrize("words", [(), ("--replace",)])
@pytest.mark.parametrize("side", ["farm", "chooser"])
@pytest.mark.parametrize("how", ["revoke", "drop"])
def test_a_revoked_token_stays_revoked_and_added_ones_are_kept(files, how, side, words):
    files.add(files.farm, "leaver")
    files.install_as_old_release()
    getattr(files, how)(getattr(files, side), "leaver")
    files.add(files.chooser, "here")
    files.add(files.farm, "there")
    said = files.slsetup(*words)
    assert "add there" in said and "changed here: it has added or edited here" in said
    for _ in range(2):
        assert files.accepted() == {"here", "there"}
        assert "leaver" in files.names(files.chooser)
        assert files.slsetup(*words).endswith("Nothing has changed.\n")


def test_with_no_record_a_token_that_the_chooser_lacks_may_have_been_revoked(files):
    files.add(files.farm, "leaver")
    files.install_as_old_release()
    files.record.unlink()
    files.drop(files.chooser, "leaver")
    files.add(files.farm, "vouchers", "voucher")
    assert "add vouchers; mark leaver as revoked" in files.slsetup("--replace")
    assert files.accepted() == {"vouchers"}


def test_an_edited_role_is_kept_until_it_is_replaced(files):
    files.add(files.farm, "ci", "admin")
    files.slsetup()
    with editing(str(files.chooser)) as tokens:
        tokens[-1] = tokens[-1]._replace(role="user")
    assert "changed here: it has added or edited ci" in files.slsetup()
    assert read_tokens(str(files.chooser))[-1].role == "user"
    assert "change ci" in files.slsetup("--replace")
    assert read_tokens(str(files.chooser))[-1].role == "admin"


def test_damage_brings_no_token_back_and_ends_none(files):
    for name in ("leaver", "stayer"):
        files.add(files.farm, name)
    files.slsetup()
    files.revoke(files.chooser, "leaver")
    for path, name in (files.chooser, "leaver"), (files.farm, "stayer"):
        path.write_text(path.read_text().replace(f'"{name}",', f'"{name}", "colour": 1,'))
    files.slsetup("--replace")
    assert files.accepted() == {"stayer"}
    files.chooser.write_text("{")
    assert "might bring revoked tokens back" in files.slsetup("--replace", status=2)
    assert files.chooser.read_text() == "{"


@pytest.mark.parametrize("seed", range(3))
def test_after_any_changes_the_tokens_in_force_are_those_that_nobody_revoked(files, seed):
    chance, in_force = random.Random(seed), set()
    files.slsetup()
    for turn in range(12):
        for step in range(chance.randrange(4)):
            path = chance.choice([files.farm, files.chooser])
            names = sorted(in_force & files.names(path))
            if names and chance.random() < 0.4:
                name = chance.choice(names)
                chance.choice([files.revoke, files.drop])(path, name)
                in_force.remove(name)
            else:
                files.add(path, name := f"user{turn}-{step}")
                in_force.add(name)
        taken = files.names(files.farm) | files.names(files.chooser)
        files.slsetup(*["--replace"] * chance.randrange(2))
        assert files.accepted() == in_force
        assert files.names(files.chooser) == taken


def test_logins_that_were_revoked_on_either_side_stay_revoked(files):
    files.slsetup()
    for path, name in (files.chooser, "login-1"), (files.farm, "login-2"), (files.farm, "login-3"):
        with editing(str(path)) as tokens:
            tokens.append(Token(name, "user", "").as_revoked())
    files.slsetup("--replace")
    revoked = [token.name for token in read_tokens(str(files.chooser)) if token.revoked]
    assert revoked == ["login-1", "login-2", "login-3"]
