"""Which host a name means. The chooser, slrsh and the pages all decide it here."""

from __future__ import annotations

from collections.abc import Callable

from schedload._model.errors import RefusedError, UsageError, suggestion


def short_name(name: str) -> str:
    return name.partition(".")[0]


def unknown_host(message: str, name: str) -> RefusedError:
    return RefusedError(message, cause="unknown_host", host=name, keyword="host")


class HostNames:
    """A host's key is its name in lower case. `is_up` is given a key, known or not."""

    def __init__(self, is_up: Callable[[str], object]) -> None:
        self._is_up = is_up
        # By key.
        self.names: dict[str, str] = {}
        self._by_short_name: dict[str, set[str]] = {}

    def remember_name(self, name: str) -> None:
        key = name.lower()
        self.names[key] = name
        self._by_short_name.setdefault(short_name(key), set()).add(key)

    def forget_name(self, key: str) -> None:
        del self.names[key]
        related = self._by_short_name[short_name(key)]
        related.remove(key)
        if not related:
            del self._by_short_name[short_name(key)]

    def name_of(self, key: str) -> str:
        """A host's name; or its key, if it has been forgotten."""
        return self.names.get(key, key)

    def keys_for(self, name: str) -> list[str]:
        """The hosts that a name may mean. A short name means its long ones, and the reverse."""
        key = name.lower()
        if self._is_up(key):
            return [key]
        short = short_name(key)
        if not (related := self._by_short_name.get(short)):
            return []
        keys = sorted(related if short == key else related & {key, short})
        up = list(filter(self._is_up, keys))
        if key in keys and (short != key or len(up) != 1):
            return [key]
        return up or keys

    def resolve(self, name: str, *, exactly: bool = False) -> str:
        """The key of the one host that a name means. It need not be up.

        With `exactly`, a host of just that name beats one that is up under a longer name.
        """
        keys = [name.lower()] if exactly and name.lower() in self.names else self.keys_for(name)
        if not keys:
            hint = suggestion(name, self.names.values()) or "; `rschedule hosts` lists the hosts"
            raise unknown_host(f"unknown host {name}{hint}", name)
        if len(keys) > 1:
            both = " and ".join(self.names[key] for key in keys[:10])
            raise UsageError(f"{name} could be {both}; give the full name", keyword="host")
        return keys[0]
