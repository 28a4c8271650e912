import math
import random
import time

import msgpack
import pytest

from schedload import UsageError
from schedload._cli.commands import every_command, options_of
from schedload._client.times import parse_past
from schedload._model.addresses import parse_choosers
from schedload._model.errors import ProtocolError, suggestion
from schedload._model.fields import check_fields, check_settable, parse_assignment
from schedload._model.options import flag
from schedload._model.text import csv_cell, printable
from schedload._model.units import GB, format_duration, parse_duration, parse_size
from schedload._wire import Decoder, encode


@pytest.mark.parametrize("text", ["8G", "8g", "8GB", "8GiB", "8gib", "8192M", "8.0 G", 8 * GB])
def test_sizes(text):
    assert parse_size(text, "mem") == 8 * GB


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90), ("90s", 90), ("10m", 600), ("2H", 7200), ("1d", 86400), (0.5, 0.5),
        ("1.5 h", 5400), ("1h30m", 5400), (" 1h 30m ", 5400), ("2d12h", 216000),
        ("1:30:00", 5400), ("100:00:01.5", 360001.5), ("2-12", 216000), ("2-12:30", 217800),
        ("2-12:30:15", 217815), ("90 min", 5400), ("2 hours", 7200), ("1w", 604800),
        ("500ms", 0.5), ("1 day, 2 hrs and 5 secs", 93605),
    ],
)  # fmt: skip
def test_durations(text, seconds):
    assert parse_duration(text, "wait") == seconds


@pytest.mark.parametrize(
    "text",
    ["30m1h", "1h1h", "h", "1h-30m", "1:75:00", "1:2:3:4", "1 month", "1 2", "٣h"],
)
def test_a_duration_that_could_be_a_slip_is_refused(text):
    with pytest.raises(UsageError, match="wait must be a duration such as"):
        parse_duration(text, "wait")


def test_a_duration_with_one_colon_is_ambiguous():
    with pytest.raises(UsageError, match="wait 1:30 is ambiguous; write 1h30m or 1m30s"):
        parse_duration("1:30", "wait")


@pytest.mark.parametrize("seconds", [0, 59, 61, 3600, 3660, 86400, 400 * 86400 + 3600])
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds), "wait") == seconds


def test_a_moment_is_a_duration_ago_unless_it_looks_like_a_clock_or_a_date():
    for text, seconds in {
        "1h30m": 5400,
        "1:30:00": 5400,
        "0-36": 129600,
        "1 week": 604800,
    }.items():
        before = time.time()
        assert before <= parse_past(text, None)[0] + seconds + 1e-3 <= time.time() + 1
    assert time.localtime(parse_past("18:00", None)[0])[3:6] == (18, 0, 0)
    for text in ("18:00:00", "2026-1", "2026-12", "12-20", "20261224"):
        with pytest.raises(UsageError, match=f"since '{text}' could be a"):
            parse_past(text, None)[0]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((word, None) for word in ("remove", "delete", "stop", "start", "list", "ls", "submit")),
        *((word, None) for word in ("--nodes", "--queue", "--partition", "--force-it-all")),
        ("bets", "best"), ("rnu", "run"), ("resreve", "reserve"), ("drian", "drain"),
        ("HOSTS", "hosts"), ("histroy", "history"), ("capcaty", "capacity"),
        ("renew", "hold_renew"), ("hold-renw", "hold_renew"), ("hostname", "hostnames"),
        ("--allow-res", "--allow-reserved"), ("--cla", "--class"), ("--memory", "--mem"),
        ("--mem-gpu", "--gpu-mem"), ("--timout", "--timeout"), ("--gpu", "--gpus"), ("-x", "-X"),
        ("--pooling", "--pool"), ("holding", "hold"), ("runner", "run"),
    ],
)  # fmt: skip
def test_only_a_near_word_is_suggested(typed, meant):
    known = map(flag, options_of(every_command())) if typed.startswith("-") else every_command()
    assert suggestion(typed, known) == (f"; did you mean {meant}?" if meant else "")


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize(
    "bad", ["-1", -1, "lots", "", "1,5", "nan", math.nan, math.inf, True, "9" * 99]
)
def test_an_unreadable_amount_is_named(parse, bad):
    with pytest.raises(UsageError, match=r"^--it must be"):
        parse(bad, "--it")


@pytest.mark.parametrize(
    ("dhost", "expected"),
    [
        ("a", [("a", 1752)]),
        ("a:b", [("a", 1752), ("b", 1752)]),
        ("a, b", [("a", 1752), ("b", 1752)]),
        (["a", "b:c"], [("a", 1752), ("b", 1752), ("c", 1752)]),
        ("a:1800,b:1801", [("a", 1800), ("b", 1801)]),
        ("127.0.0.1:1800:b", [("127.0.0.1", 1800), ("b", 1752)]),
        ("::1", [("::1", 1752)]),
        ("[::1]:1800", [("::1", 1800)]),
    ],
)
def test_chooser_lists(dhost, expected):
    assert parse_choosers(dhost, 1752) == expected


@pytest.mark.parametrize("dhost", [",", "a:99999", "1800", "[::1", "[a]:1", "a;b"])
def test_bad_chooser_lists(dhost):
    with pytest.raises(UsageError, match="dhost"):
        parse_choosers(dhost, 1752)


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("x=5", 5),
        ("x=-1.5", -1.5),
        ("x=5.10", "5.10"),
        ("x=010", "010"),
        ("x=1e3", "1e3"),
        ("x=nan", "nan"),
        ("x=a=b", "a=b"),
        ("osvers=6.1", "6.1"),
        ("class_sim=no", 0),
        ("rating_mult=1.50", 1.5),
        ("mem_total=8G", 8 * GB),
        ("64bit=1", 1),
        ("class_c++=yes", 1),
    ],
)
def test_a_value_is_a_number_only_if_it_reads_back_unchanged(word, value):
    found = parse_assignment(word)[1]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "fields",
    [
        {"cpus": 0},
        {"load_limit": "lots"},
        {"report_load": math.nan},
        {"temperature": math.inf},
        {"list": [1]},
        {"rating": 1},
        {"note": "x" * 2000},
        *(
            {name: bad}
            for name in ("hostname", "address")
            for bad in ("a b", "a;b", "-oX", "a\n", "")
        ),
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_a_bad_field_is_refused_by_name(fields):
    with pytest.raises(UsageError, match=f"^{next(iter(fields))} "):
        check_fields(fields)


@pytest.mark.parametrize("name", ["64", "5.10", "+x", "-x", "a b", "a,b", "é", "x" * 101, ""])
def test_a_bad_name_of_a_field_is_refused(name):
    with pytest.raises(UsageError, match="a field name must be"):
        check_fields({name: 1})


@pytest.mark.parametrize("name", ["reserved", "drained_by", "hostname"])
def test_some_fields_cannot_be_set(name):
    with pytest.raises(UsageError, match=name):
        check_settable({name: "x"})


def test_other_peoples_text_stays_text():
    assert printable("a\nb\x1b[31m\u202eé") == "a\\nb\\x1b[31m\\u202eé"
    assert [csv_cell(value) for value in ("=1+1", "-x", -1, "a")] == ["'=1+1", "'-x", -1, "a"]


def test_frames_survive_any_split():
    messages = [{"op": "report", "n": number} for number in range(3)]
    decoder, found = Decoder(), []
    for byte in b"".join(map(encode, messages)):
        found += filter(None, [decoder.next_message(bytes([byte]))])
    assert found == messages


def test_the_quick_way_to_read_a_frame_agrees_with_the_plain_one():
    # The second holds bytes that look like a whole frame when they arrive alone.
    messages = [{"op": "ok"}, {"op": "rows", "rows": encode({"op": "ok"})}]
    data = b"".join(map(encode, messages))
    for cut in range(1, len(data)):
        decoder, found = Decoder(), []
        for piece in (data[:cut], data[cut:]):
            found += filter(None, [decoder.next_message(piece), decoder.next_message()])
        assert found == messages
    with pytest.raises(ProtocolError, match="past the limit"):
        Decoder(limit=3).next_message(encode({"op": "ok"}))


def test_a_value_that_cannot_be_sent_leaves_nothing_in_the_next_frame():
    with pytest.raises(UsageError, match="cannot be sent"):
        encode({"op": "pick", "mem": object()})
    assert Decoder().next_message(encode({"op": "ok"})) == {"op": "ok"}


def test_fuzzed_frames_give_a_message_or_a_protocol_error():
    chance, seen = random.Random(3), set()
    good = msgpack.packb({"op": "hello", "const": {"cpus": 4, "x": [1.5, None, b"y"]}, "n": -1})
    for _ in range(20_000):
        body = bytearray(good)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(body))
            body[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(0, 5))
        header = len(body).to_bytes(4) if chance.random() < 0.9 else chance.randbytes(4)
        try:
            message = Decoder().next_message(header + body)
            assert message is None or isinstance(message["op"], str)
            seen.add(type(message))
        except ProtocolError:
            seen.add(ProtocolError)
    assert seen >= {dict, ProtocolError}
