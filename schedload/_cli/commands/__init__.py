"""The commands of `rschedule`. A command's module is imported only when it runs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from schedload._cli import options
from schedload._cli.options import COMMENT, HOST, LOAD, PRINTED_PICK, SELECTION
from schedload._model import keywords
from schedload._model.fields import check_settable, class_field, parse_assignment, parse_hostname
from schedload._model.options import Option
from schedload._model.text import parse_name, parse_text
from schedload._model.units import parse_duration
from schedload._views.options import CSV, HOLD_RELEASE, USER


class Command:
    """`runner` is `module:function` in this package. It takes a Call, and may be async."""

    def __init__(
        self,
        runner: str,
        summary: str,
        example: str,
        options: dict[str, Option],
        argument: str | None = None,
        parse: keywords.Parser | None = None,
    ) -> None:
        self.runner = runner
        self.summary = summary
        self.example = example
        self.options = options
        self.argument = argument
        self.parse = parse


def _assignment(word: object, what: str) -> dict[str, object]:
    return check_settable(dict([parse_assignment(str(word))]))


def _unset(word: object, what: str) -> dict[str, object]:
    return check_settable({word: None})


def _class(value: int) -> keywords.Parser:
    return lambda word, what: {class_field(word): value}


def _ids(word: object, what: str) -> list[str]:
    return [parse_name(word, what)]


def _word(word: object, what: str) -> list[object]:
    return [word]


_pid = keywords.bounded(1, 2**31)

# All but the listings.
# fmt: off
COMMANDS = {
    "best": Command(
        "picks:best", "print the best host, and count a job there for a few seconds",
        'host=$(rschedule best --class sim) && ssh "$host" make', PRINTED_PICK),
    "best_or_none": Command(
        "picks:best_or_none", "the same, but only a host with a free CPU",
        'host=$(rschedule best_or_none) || host=localhost', PRINTED_PICK),
    "explain": Command(
        "picks:explain", "say what best would do, and why",
        "rschedule explain --match 'mem_free > 8*GB'", options.EXPLAIN),
    "hold": Command(
        "picks:hold", "like best, with a key to release; prints HOST KEY",
        "rschedule hold --class sim --hold-time 1h", PRINTED_PICK),
    "hold_renew": Command(
        "picks:hold_renew", "extend a hold", "rschedule hold_renew nightly --hold-time 1h",
        options.HOLD_TIME | USER, "KEY", parse_name),
    "hold_release": Command(
        "picks:hold_release", "end a hold", "rschedule hold_release nightly --outcome ok",
        HOLD_RELEASE, "KEY", parse_name),
    "run": Command(
        "run:run", "wait for room, and run a command there",
        "rschedule run --cpus 8 --mem 16G -- make -j8", options.RUN, "-- CMD ..."),
    "shell": Command(
        "run:shell", "wait for room, and start your login shell there",
        "rschedule shell --gpus 1", options.SHELL),
    "batch": Command(
        "batch:batch", "run each line of a file, or of stdin for -, as a job",
        "rschedule batch tests.txt --retries 1", options.BATCH, "FILE"),
    "login": Command(
        "login:login", "prove who you are by ssh to one of the farm's machines, and save a token",
        "rschedule login sim7", options.LOGIN, "[HOST]", parse_text),
    "ssh_config": Command(
        "ssh_alias:ssh_config", "print ssh settings with which `ssh NAME` reaches the best host",
        "rschedule ssh-config sim --class sim --sticky 8h >> ~/.ssh/config", options.SSH_ALIAS,
        "NAME", parse_hostname),
    "ssh_pick": Command(
        "ssh_alias:ssh_pick", "what those settings have ssh run; not for use by hand",
        "rschedule ssh-pick ~/.ssh/schedload/sim --class sim", options.SSH_ALIAS, "FILE"),
    "cancel": Command(
        "jobs:cancel", "end jobs or batches", "rschedule cancel k7d2m9xq4a",
        options.CANCEL, "[ID...]", _ids),
    "wait": Command(
        "jobs:wait", "wait for jobs or batches, and exit with their status",
        'id=$(rschedule run --detach -- make) && rschedule wait "$id"',
        options.WAIT, "[ID...]", _ids),
    "promote": Command(
        "jobs:promote", "put a waiting job or batch ahead of your others",
        "rschedule promote k7d2m9xq4a", {}, "ID", parse_name),
    "rerun": Command(
        "plans:rerun", "submit a detached job again, or a detached batch's failures",
        "rschedule rerun k7d2m9xq4a", options.AFTER | options.SSH, "ID", parse_name),
    "spool": Command(
        "plans:spool", "start your spool on this machine, if it has work left",
        "rschedule spool", {}),
    "spool_take": Command(
        "plans:spool_take", "what --via has ssh run; not for use by hand",
        "rschedule spool-take", {}),
    "logs": Command(
        "jobs:logs", "print the output of a detached job, or of a batch's job",
        "rschedule logs -f --tail 20 k7d2m9xq4a",
        options.LOGS, "ID", parse_name),
    "fetch": Command(
        "jobs:fetch", "bring the results of a job or a batch with --sync into this directory",
        "rschedule fetch k7d2m9xq4a 'results/*.csv'", options.SSH, "ID [PATTERN...]", _word),
    "forward": Command(
        "jobs:forward", "reach ports of your running job from this machine, until it ends",
        "rschedule forward k7d2m9xq4a 8888", options.SSH, "ID PORT...", _word),
    "doctor": Command(
        "doctor:doctor", "find what is wrong; with a selection, try ssh to those hosts too",
        "rschedule doctor --host sim7", SELECTION | options.SSH | CSV),
    "backup": Command(
        "backup:backup", "save the chooser's store, history and usage in a file",
        "rschedule backup farm.backup", {}, "FILE"),
    "reserve": Command(
        "reservations:reserve", "keep others off hosts, now or later; --mine then uses them",
        "rschedule reserve --class gpu --from 'tomorrow 9:30' --for 4h", options.RESERVE),
    "release": Command(
        "reservations:release", "end a reservation, or cancel a booking",
        "rschedule release --host sim7", options.RELEASE),
    "drain": Command(
        "reservations:drain", "close hosts to new work, now or later",
        "rschedule drain --host 'node[01-16]' --comment 'new disks' --wait", options.DRAIN),
    "undrain": Command(
        "reservations:undrain", "open drained hosts", "rschedule undrain --host sim7", HOST),
    "forget": Command(
        "reservations:forget", "remove a retired host", "rschedule forget --host sim7", HOST),
    "allow_class": Command(
        "changes:set_stored", "put a host in a class",
        "rschedule allow_class sim --host sim7", HOST, "CLASS", _class(1)),
    "deny_class": Command(
        "changes:set_stored", "take a host out of a class",
        "rschedule deny_class sim --host sim7", HOST, "CLASS", _class(0)),
    "set_stored": Command(
        "changes:set_stored", "set a field that lasts across reboots",
        "rschedule set_stored load_limit=8", HOST, "FIELD=VALUE", _assignment),
    "unset_stored": Command(
        "changes:set_stored", "remove a stored field", "rschedule unset_stored load_limit",
        HOST, "FIELD", _unset),
    "set_const": Command(
        "changes:set_const", "set a field until the reporter restarts",
        "rschedule set_const rating_mult=2", HOST, "FIELD=VALUE", _assignment),
    "fixed_load": Command(
        "changes:fixed_load", "count a process and its descendants as a fixed load",
        "rschedule fixed_load $$ --load 4", HOST | LOAD, "PID", _pid),
    "cmnd_comment": Command(
        "changes:cmnd_comment", "label a process and its descendants",
        "rschedule cmnd_comment $$ --comment 'nightly build'", HOST | COMMENT, "PID", _pid),
    "sleep": Command(
        "changes:sleep", "pause between chained commands", "rschedule hosts sleep 5 hosts",
        {}, "TIME", parse_duration),
    "completion": Command(
        "completion:completion", "print a completion script",
        'eval "$(rschedule completion bash)"', {}, "SHELL", keywords.Choice(("bash", "zsh"))),
}
# fmt: on

# The options of a listing that only its command takes.
_COMMAND_ONLY = {"hostnames": options.FORMAT, "loads": options.KILL, "health": options.RESET}


@cache
def every_command() -> dict[str, Command]:
    """With the listings, whose table a pick need not load."""
    from schedload._views.table import LISTINGS

    commands = list(COMMANDS.items())
    listings = {
        name: Command(
            f"listings:{name if name in _COMMAND_ONLY else 'listing'}",
            one.summary,
            f"rschedule {name} {one.example}".rstrip(),
            {
                **one.options,
                **(options.SIMILAR if "class" in one.options else {}),
                **_COMMAND_ONLY.get(name, {}),
                **CSV,
            },
            *(("ID", parse_name) if one.takes_id else ()),
        )
        for name, one in LISTINGS.items()
    }
    at = list(COMMANDS).index("cancel")  # For the order of --help.
    return dict(commands[:at]) | listings | dict(commands[at:])


def find_command(name: str) -> Command | None:
    return COMMANDS.get(name) or every_command().get(name)


def options_of(commands: Mapping[str, Command]) -> dict[str, Option]:
    return options.GENERAL | {
        name: option for command in commands.values() for name, option in command.options.items()
    }
