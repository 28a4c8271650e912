"""Comparing what the product offers with tests/data/promise.yaml."""

import re
from pathlib import Path

import yaml

_LIST = yaml.safe_load((Path(__file__).parents[1] / "data" / "promise.yaml").read_text())


def _words(text):
    for word in (text or "").split():
        yield from _words(_LIST["groups"][word[1:]]) if word.startswith("$") else [word]


def listed(section):
    """Each subject of a section, with its items."""
    return {
        subject: set(_words(text))
        for subjects, text in _LIST[section].items()
        for subject in subjects.split(", ")
    }


def _flat(items_by_subject):
    """Every subject, and every item beside its subject."""
    return {
        (subject, *item)
        for subject, items in items_by_subject.items()
        for item in [(), *zip(items)]
    }


def check(section, offered):
    """Fail if `offered` lacks a promised item, or has one that the list does not."""
    found = _flat(offered)
    entries = _flat(listed(section))
    promised = {entry for entry in entries if not any(part[0] == "(" for part in entry)}
    known = {tuple(re.sub(r"^\((.*)\)$", r"\1", part) for part in entry) for entry in entries}
    faults = [f"promised, but lost: {': '.join(entry)}" for entry in sorted(promised - found)]
    faults += [f"not in promise.yaml: {': '.join(entry)}" for entry in sorted(found - known)]
    assert not faults, "\n".join(faults)
