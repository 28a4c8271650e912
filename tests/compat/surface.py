"""A release's programs, flags and library names, read from the release itself."""

import re

_FLAG = re.compile(r"(--?[a-z][\w-]*)(?: ([A-Z\[{]\S*))?")


def flags_in(help_text):
    """Each flag that has a line in a help text, and whether it takes a value."""
    entries = re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE)
    return {
        found[1]: bool(found[2])
        for entry in entries
        for spelling in entry.split(", ")
        if (found := _FLAG.match(spelling))
    }


def read_surface(python):
    def help_of(name):
        done = python("command(*words, '--help')", words=name.split())
        assert done["status"] == 0, (name, done)
        return done["stdout"]

    helps = {program: help_of(program) for program in python("programs()")}
    listed = helps["rschedule"].partition("\ncommands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\w+)", listed, re.MULTILINE):
        helps[f"rschedule {name}"] = help_of(f"rschedule {name}")
    return helps
