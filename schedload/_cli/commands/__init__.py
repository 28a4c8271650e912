"""The commands of `rschedule`. A command's module is imported only when it runs."""

from __future__ import annotations

from schedload._cli import options
from schedload._cli.options import COMMENT, HOST, LOAD, PRINTED_PICK, SELECTION, USER, Option
from schedload._model import keywords
from schedload._model.fields import check_settable, class_field, parse_assignment, parse_hostname
from schedload._model.text import parse_name, parse_text
from schedload._model.units import parse_duration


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


_pid = keywords.bounded(1, 2**31)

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
        options.OUTCOME | USER | options.FORCE, "KEY", parse_name),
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
    "ps": Command(
        "jobs:ps", "show running and waiting jobs", "rschedule ps --user ci",
        SELECTION | options.OF_USER),
    "cancel": Command(
        "jobs:cancel", "end jobs or batches", "rschedule cancel k7d2m9xq4a",
        options.CANCEL, "ID...", _ids),
    "wait": Command(
        "jobs:wait", "wait for jobs or batches, and exit with their status",
        'id=$(rschedule run --detach -- make) && rschedule wait "$id"', {}, "ID...", _ids),
    "logs": Command(
        "jobs:logs", "print a detached job's output", "rschedule logs --follow k7d2m9xq4a",
        options.FOLLOW | options.SSH, "ID", parse_name),
    "history": Command(
        "jobs:history", "show the jobs that have ended",
        "rschedule history --since 18:00 --user ci", options.HISTORY),
    "capacity": Command(
        "reports:capacity", "print how many such jobs fit now",
        "rschedule capacity --mem 24G --verbose", options.CAPACITY),
    "jobs": Command(
        "listings:jobs", "print the number of free slots",
        'n=$(rschedule jobs --min 1 --max 32) && make -j"$n"', SELECTION | options.BOUNDS),
    "hosts": Command(
        "listings:hosts", "show each host's load and rating",
        "rschedule hosts --fields cpus,mem_free --sort -mem_free",
        SELECTION | options.ALL | options.COLUMNS),
    "hostnames": Command(
        "listings:hostnames", "print the hosts' names",
        "rschedule hostnames --class build --format parallel", SELECTION | options.FORMAT),
    "idle_host_names": Command(
        "listings:idle_host_names", "print a host's name for each free slot",
        "rschedule idle_host_names --class sim", SELECTION),
    "classes": Command(
        "listings:classes", "show which hosts are in which classes",
        "rschedule classes", SELECTION),
    "top": Command(
        "processes:top", "show busy processes", "rschedule top --host sim7 --sort mem",
        SELECTION | options.PROCESS_ORDER),
    "loads": Command(
        "processes:loads", "show busy processes with their comments and fixed loads",
        "rschedule loads --kill TERM", SELECTION | options.KILL),
    "holds": Command(
        "listings:holds", "show holds and waiters", "rschedule holds", SELECTION),
    "gpus": Command(
        "resources:gpus", "show each GPU, and who is on it", "rschedule gpus --host gpu3",
        SELECTION),
    "counters": Command(
        "resources:counters", "show each licence or other counter, and who has it",
        "rschedule counters", {}),
    "status": Command(
        "reports:status", "show the chooser, its reporters and recent events",
        "rschedule status", {}),
    "doctor": Command(
        "doctor:doctor", "find what is wrong; with a selection, try ssh to those hosts too",
        "rschedule doctor --host sim7", SELECTION | options.SSH),
    "backup": Command(
        "backup:backup", "save the chooser's store, history and usage in a file",
        "rschedule backup farm.backup", {}, "FILE"),
    "shares": Command(
        "reports:shares", "show what each account holds and deserves", "rschedule shares", {}),
    "health": Command(
        "reports:health", "show each host's track record for each app",
        "rschedule health --reset --host sim7 --app vcs", HOST | options.APP | options.RESET),
    "usage": Command(
        "usage:usage", "show CPU time so far; with --since, all that was held, used and waited for",
        "rschedule usage --since 7d --by user", options.USAGE),
    "reserve": Command(
        "reservations:reserve", "keep others off hosts, now or later; --mine then uses them",
        "rschedule reserve --class gpu --from 'tomorrow 9:30' --for 4h", options.RESERVE),
    "release": Command(
        "reservations:release", "end a reservation, or cancel a booking",
        "rschedule release --host sim7", options.RELEASE),
    "reservations": Command(
        "reservations:reservations", "show present and booked reservations and drains",
        "rschedule reservations --mine", SELECTION),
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

LISTINGS = (
    "hosts", "hostnames", "idle_host_names", "jobs", "capacity", "classes", "top", "loads", "holds",
    "reservations", "gpus", "counters", "ps", "history", "status", "doctor", "shares", "health",
    "usage",
)  # fmt: skip
for _name in LISTINGS:
    COMMANDS[_name].options = COMMANDS[_name].options | options.CSV

OPTIONS = options.GENERAL | {
    name: option for command in COMMANDS.values() for name, option in command.options.items()
}
