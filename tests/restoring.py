"""Running `slchoosed --restore` with the arguments of a test's chooser."""

from pathlib import Path


def state_of(chooser):
    return Path(chooser.argv[chooser.argv.index("--state-dir") + 1])


def restore(cluster, chooser, backup, *words, **options):
    words = [*chooser.argv[1:], "--restore", backup, *words]
    return cluster.run(*words, program="slchoosed", **options)
