"""Every program takes its options as Perl's Getopt::Long would."""

import pytest

from schedload._chooser import main as slchoosed
from schedload._cli.parse import CommandLine
from schedload._model.errors import UsageError
from schedload._rtop import main as rtop
from schedload._system import program
from schedload._tools import slpolice, slrsh
from schedload_agent import _main as slreportd

READERS = {
    "slchoosed": lambda words: slchoosed.argument_parser().parse_args(words),
    "slreportd": lambda words: slreportd.argument_parser().parse_intermixed_args(words),
    "slpolice": lambda words: slpolice.argument_parser().parse_intermixed_args(words),
    "rtop": lambda words: rtop.argument_parser().parse_args(words),
    "slrsh": slrsh._read_flags,
}


def read(line):
    name, *words = line.split()
    if name != "rschedule":
        return vars(READERS[name](words))
    command_line = CommandLine()
    command_line.read(words)
    return command_line.values | {"chain": command_line.chain}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("slrsh -parallel -hosts X ls", {"parallel": True, "hosts": ["X"], "command": "ls"}),
        ("slrsh -HOSTS=Ab -Hosts -parallel", {"hosts": ["Ab", "-parallel"], "parallel": False}),
        ("slrsh --summary --nosummary -debug -no_debug", {"summary": False, "debug": False}),
        ("slrsh --no-summary --summary -noprefix", {"summary": True, "noprefix": True}),
        ("slrsh --noprefix --prefix --no-parallel", {"noprefix": False, "parallel": False}),
        ("slrsh ls -Parallel --no_x -h", {"command": "ls -Parallel --no_x -h", "parallel": False}),
        ("slrsh -parallel -- -Summary --", {"command": "-Summary --", "summary": False}),
        ("slreportd --fork -nofork", {"fork": False}),
        ("slreportd --fork a=1 --no-fork b=2", {"fork": False, "fields": ["a=1", "b=2"]}),
        ("slreportd --nofork -Fork --quiet --noquiet", {"fork": True}),
        ("slreportd -fake Rack=A -nofake", {"fake": False, "fields": ["Rack=A"]}),
        ("slreportd -Stored-Filename -Fake", {"stored_filename": "-Fake", "fake": None}),
        ("slchoosed -dhost X -port=9 -quiet --no-quiet", {"dhost": ["X"], "port": "9"}),
        ("slpolice -cpu_min 9 a=1 -Renice-Min=3", {"cpu_min": "9", "renice_min": "3"}),
        ("slpolice --debug_user me -dry_run", {"debug_user": "me", "dry_run": True}),
        ("rtop --Class Sim -match -x<0", {"classes": ["Sim"], "match": "-x<0"}),
        ("rschedule best --Class Sim", {"classes": ["class_Sim"]}),
        ("rschedule best -NoAllow_Reserved -LOAD=2", {"allow_reserved": False, "hold_load": 2}),
        ("rschedule best --nofavor --Hold_Load 2", {"no_favor": True, "hold_load": 2}),
        ("rschedule shell -X", {"X": True}),
        ("rschedule shell --noX", {"X": False}),
        ("rschedule run -t -- ls --Class", {"t": True, "chain": [("run", ["ls", "--Class"])]}),
    ],
)
def test_a_spelling_means_its_option(line, expected):
    values = read(line)
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize("line", ["shell -x", "run -T -- ls", "best --NoClass"])
def test_one_letter_keeps_its_case_and_only_a_switch_has_an_opposite(line):
    with pytest.raises(UsageError, match="unknown option"):
        read("rschedule " + line)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("slrsh -hots a ls", "unknown option -hots; did you mean --hosts?"),
        ("slrsh -H", "unknown option -H"),
        ("slchoosed --noport 1", "unknown option --noport"),
        ("slchoosed --noversion", "unknown option --noversion"),
        ("slreportd -stored_filename --fake", "expected one argument"),
        ("slpolice -cpu_min", "expected one argument"),
    ],
)
def test_a_bad_option_is_exit_2_and_is_named(capsys, line, complaint):
    with pytest.raises(SystemExit, match="2"):
        read(line)
    assert complaint in capsys.readouterr().err


def test_the_other_spellings_stay_out_of_the_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        read("slreportd -nofake -quiet -Help")
    assert capsys.readouterr().out == slreportd.argument_parser().format_help()
    assert "quiet" not in slreportd.argument_parser().format_help()


def test_options_in_groups_and_of_subcommands_are_covered():
    parser = program.argument_parser("new", "", "")
    parser.add_argument_group().add_argument("--all", action="store_true", default=True)
    parser.add_subparsers().add_parser("add").add_argument("--dry-run", action="store_true")
    flags = parser.parse_args(["-noall", "add", "-Dry_Run"])
    assert (flags.all, flags.dry_run) == (False, True)
