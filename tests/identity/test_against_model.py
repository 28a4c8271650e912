"""Random histories of tokens, logins and revocations on a virtual clock, against a plain model."""

import random
from dataclasses import dataclass

import pytest
import trio

from schedload._chooser.auth.identity import Identity, by_token
from schedload._chooser.auth.tokens import Token, Tokens, mint
from schedload._chooser.config import Settings
from schedload._chooser.ops import logins
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._chooser.storage.sqlite import NoStore
from schedload._core.request import Caller
from schedload._model.errors import AuthError
from schedload._model.tokens import digest_of, new_secret

DAY = 86400
USERS = ("ci", "qa", "ops")
LIFETIMES = {"login": 30 * DAY, "link": 600, "browser": 14 * DAY}
HANDLERS = {"login": logins.log_in, "link": logins.make_link, "browser": logins.redeem_link}


@dataclass(eq=False)
class Known:
    """What the model knows of a secret. `parent` is None for a token."""

    secret: str
    name: str
    kind: str
    user: str | None
    parent: "Known | None" = None
    admin: bool = False
    ends: float = float("inf")
    is_revoked: bool = False

    @property
    def line(self):
        return [self, *self.parent.line] if self.parent else [self]


class World:
    def __init__(self, service, clock, chance):
        self.service, self.clock, self.chance = service, clock, chance
        self.tokens, self.known, self.have_had_a_token = [], [], set()
        self.add_token(None)

    def admits(self, one):
        """Whom the model takes its holder for, or None."""
        if any(its.is_revoked for its in one.line) or trio.current_time() >= one.ends:
            return None
        if one.line[-1].user is None and one.user in self.have_had_a_token:
            return None
        return one.user or "nobody?", one.admin

    async def identity(self, one):
        try:
            return await by_token(self.service, Tokens(self.tokens), None, {"token": one.secret})
        except AuthError:
            return None

    def add_token(self, user):
        admin = bool(user) and self.chance.random() < 0.5
        name = user or f"shared-{len(self.tokens)}"
        secret, token = mint(name, "admin" if admin else "user", shared=not user)
        self.tokens.append(token)
        self.known.append(Known(secret, name, "token", user, admin=admin))
        self.have_had_a_token.add(name)

    def revoke(self, one):
        one.is_revoked = True
        digest = digest_of(one.secret)
        self.tokens = [its.as_revoked() if its.sha256 == digest else its for its in self.tokens]
        if one.parent:
            self.tokens.append(Token(one.name, "user", "").as_revoked())

    async def derive(self, one):
        if not (identity := await self.identity(one)) or one.kind == "browser":
            return
        user = one.user or self.chance.choice(USERS)
        if not one.user:  # A reporter vouches.
            identity = Identity(Caller(user), user, "ticket", identity.token)
        kind = {"login": "link", "link": "browser"}.get(one.kind)
        secret = new_secret(kind := kind or self.chance.choice(["login", "link"]))
        given = {"sha256": digest_of(secret), "resume": bytes(16)}
        self.service.tokens = Tokens(self.tokens)
        session, now = Session(self.service, None, identity, None), trio.current_time()
        name = (await HANDLERS[kind](session, given, now))["name"]
        parent = one.parent if kind == "browser" else one
        one.is_revoked |= kind == "browser"
        admin, ends = one.admin and kind != "login", min(now + LIFETIMES[kind], parent.ends)
        self.known.append(Known(secret, name, kind, user, parent, admin, ends))

    async def step(self):
        chance, one = self.chance, self.chance.choice(self.known[-6:])
        match chance.choices(["derive", "wait", "revoke", "add"], [12, 3, 1, 1])[0]:
            case "derive":
                await self.derive(one)
            case "wait":
                self.clock.jump(chance.choice([7, 599, 9 * DAY + 1, 22 * DAY + 1]))
            case "revoke":
                self.revoke(one)
            case "add":
                self.add_token(chance.choice([*USERS, None, None]))


@pytest.mark.parametrize("seed", range(20))
async def test_a_secret_admits_whom_the_model_says(seed, mock_clock, nursery, tmp_path):
    service = Service(Settings(state_dir=str(tmp_path)), nursery)
    service.take_charge(NoStore(), {})
    world = World(service, mock_clock, random.Random(seed))
    for _ in range(50):
        await world.step()
        for one in world.known:
            found = await world.identity(one)
            assert (found and (found.caller.user, found.caller.admin)) == world.admits(one), one
