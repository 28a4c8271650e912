"""Times to come and times past, as people type them."""

import pickle
import random
import time
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from schedload import UsageError
from schedload._client.local_times import show_time
from schedload._client.times import on_day_of, parse_past, parse_period, parse_time
from schedload._model.errors import RefusedError, error_frame, error_from_frame
from schedload._model.sentences import sentence
from schedload._wire import Decoder, encode

BERLIN = ZoneInfo("Europe/Berlin")
# A Tuesday. The clocks go forward on 28 March, and back on 31 October.
NOW = datetime(2027, 3, 2, 12, 10, 30, tzinfo=BERLIN).timestamp()


@pytest.fixture(autouse=True)
def in_berlin(monkeypatch):
    monkeypatch.setenv("TZ", "Europe/Berlin")
    monkeypatch.setattr(time, "time", lambda: NOW)
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def seconds(text):
    return text and datetime.fromisoformat(text).replace(tzinfo=BERLIN).timestamp()


@pytest.mark.parametrize(
    ("meant", "typed"),
    [
        ("2027-03-02 14:00", ["14:00", " 2pm", "2:00 PM", "today 14:00", "14:00:00", "tue 14:00"]),
        ("2027-03-02 14:00", ["13:00 UTC", "13:00z", "15:00 +02:00", "14:00 CET", "8:00 -0500"]),
        ("2027-03-03 09:30", ["tomorrow 9:30", "Tomorrow at 09:30", "9:30am tomorrow", "wed,9:30"]),
        ("2027-03-03 02:00", ["2:00", "2am", "tomorrow\u00a02:00"]),
        ("2027-03-03 00:00", ["tomorrow", "midnight", "24:00", "12am", "wednesday", "2027-03-03"]),
        ("2027-03-03 00:00", ["20270303", date(2027, 3, 3), "2027-W09-3"]),
        ("2027-03-05 18:00", ["fri 18:00", "Friday 6pm", "this fri at 18:00", "mar 5 18:00"]),
        ("2027-03-05 18:00", ["5 March 18:00", "March 5th, 2027 6pm", "Fri 5 Mar 18:00"]),
        ("2027-03-05 18:00", ["2027-03-05T18:00", "2027-03-05 18:00:00", "2027/3/5 18:00"]),
        ("2027-03-05 18:00", ["2027-03-05T17:00:00Z", "2027-03-05T12:00-05:00", "20270305T1800"]),
        ("2027-03-05 18:00", ["2027-03-05T17:00:00.000+00:00", "2027-03-05 17:00 UTC"]),
        ("2027-03-05 18:00", [1804266000, "1804266000", "@1804266000", datetime(2027, 3, 5, 18)]),
        ("2027-03-05 18:00", ["2027-03-05 12:00:00-05:00", "2027-03-05 12:00 -05:00"]),
        ("2027-03-05 09:30", ["2027-03-05 9:30", datetime(2027, 3, 5, 8, 30, tzinfo=UTC)]),
        ("2027-03-04 12:00", ["thurs noon", "thu 12pm"]),
        ("2027-03-09 07:00", ["tue 7:00"]),
        ("2028-01-05 00:00", ["jan 5"]),
        ("2028-02-29 00:00", ["feb 29"]),
        ("2027-03-02 14:10:30", ["+2h", "in 2 hours"]),
        ("2027-10-31 02:30", ["2027-10-31T02:30+02:00", "2027-10-31 02:30 CEST"]),
        ("2027-03-02 17:00", ["5 p.m.", "5p.m", "5:00 P.M.", "today at 5 p.m."]),
        ("2027-03-02 13:10:30", ["now+1hour", "now + 1h", "now 1hour", timedelta(hours=1)]),
        ("2027-03-13 00:00", ["13/03/2027", "03/13/2027", "13.3.2027", "13-03-2027", "13/3"]),
        ("2027-04-04 00:00", ["4/4", "04.04.2027"]),
        ("2027-03-05 18:00", ["Fri Mar  5 18:00:00 CET 2027", "Fri Mar  5 17:00:00 UTC 2027"]),
        ("2027-03-05 18:00", ["Fri 05 Mar 2027 06:00:00 PM CET", "Fri Mar 5 14:00:00 -03 2027"]),
        ("2027-03-05 18:00", ["Fri, 05 Mar 2027 18:00:00 +0100", "2027-03-05T18:00 01:00"]),
        (None, ["now", "12:10", NOW - 1]),
    ],
)
def test_a_start(meant, typed):
    assert [parse_period(one, None)[0] for one in typed] == [seconds(meant)] * len(typed)


@pytest.mark.parametrize(
    ("start", "until", "meant"),
    [
        ("tomorrow 9:30", "18:00", "2027-03-03 18:00"),
        ("22:00", "6:00", "2027-03-03 06:00"),
        ("fri 18:00", "mon 8:00", "2027-03-08 08:00"),
        ("22:00", "tomorrow 6:00", "2027-03-03 06:00"),
        ("mar 27 22:00", "+8h", "2027-03-28 07:00"),
        (None, "18:00", "2027-03-02 18:00"),
        ("17:00", "9:00", "2027-03-03 09:00"),
        ("tomorrow 1:00", "midnight", "2027-03-04 00:00"),
        ("tomorrow 1:00", "23:00", "2027-03-03 23:00"),
        ("dec 20", "jan 5", "2028-01-05 00:00"),
    ],
)
def test_an_end_follows_its_start(start, until, meant):
    assert parse_period(start, until)[1] == seconds(meant)


@pytest.mark.parametrize(
    ("why", "typed"),
    [
        ("in the past", ["12:00", "11am", "yesterday 14:00", "today", "2026-03-05", "mar 1"]),
        ("in the past", ["tue 11:00", NOW - 10, "today 2:00"]),
        (
            "the day or the month",
            ["3/4", "3/4 14:00", "03/04/2027", "3.4.2027", "3-4", "13.03", "9-17", "13/03/27"],
        ),
        ("comes twice; write 2027-10-31T02:30:00\\+02:00 or", ["2027-10-31T02:30", "oct 31 2:30"]),
        ("comes twice", [datetime(2027, 10, 31, 2, 30)]),
        ("clocks skip 02:30", ["2027-03-28T02:30", "mar 28 2:30", datetime(2027, 3, 28, 2, 30)]),
        ("is ambiguous", ["9", "1400", "next fri", "fri midnight", "+1M"]),
        ("is a range", ["9:00-17:00", "tomorrow 9:00 - 11:00", "2027-03-04 09:00-17:00"]),
        ("is not a Monday", ["mon 2027-03-05"]),
        ("not this machine's on that day", ["2027-07-01 14:00 CET"]),
        ("must be a time", ["", "soon", "25:00", "14:60", "13pm", "2h", "feb 30", "2027-13-01"]),
        ("must be a time", ["14:00 15:00", "14:00 EST", "fri soon", "x" * 10**6, "+", "+soon"]),
        ("must be a time", [True, 3600, float("nan"), 1e18, [], "9999-12-31 24:00", "\u0661:00"]),
    ],
)
def test_a_bad_start_says_why(why, typed):
    for one in typed:
        with pytest.raises(UsageError, match=f"^start.*{why}"):
            parse_period(one, None)


@pytest.mark.parametrize(
    ("start", "until", "why"),
    [
        ("14:00", "13:00", "not after the start, Tue 2027-03-02 14:00 CET"),
        ("14:00", "14:00", "not after the start"),
        ("fri 9:00", "tomorrow 9:00", "not after the start"),
        (None, "11:00", "in the past"),
        ("fri 18:00", "fri 9:00", "not after the start"),
        ("tomorrow 18:00", "14:00", "not after the start"),
        ("jun 10", "apr 8", "not after the start"),
    ],
)
def test_an_end_before_its_start(start, until, why):
    with pytest.raises(UsageError, match=why):
        parse_period(start, until)


@pytest.mark.parametrize(
    "zone", ["Europe/Berlin", "America/Sao_Paulo", "Australia/Lord_Howe", "UTC"]
)
def test_a_time_that_is_shown_reads_back_as_itself(zone, monkeypatch):
    monkeypatch.setenv("TZ", zone)
    time.tzset()
    chance, repeated_hour = random.Random(zone), seconds("2027-10-31 01:30")
    moments = [NOW + chance.randrange(10**8) for _ in range(200)]
    for moment in moments + [repeated_hour + 1800 * step for step in range(6)]:
        assert parse_time(show_time(moment), "start", NOW, NOW) == moment


@pytest.mark.parametrize(
    ("meant", "typed"),
    [
        ("2027-03-01 00:00", ["mon", "Monday", "yesterday", "mar 1", date(2027, 3, 1)]),
        ("2027-03-02 00:00", ["tue", "today", "0:00", "midnight"]),
        ("2027-03-02 09:00", ["9am", "9:00", "9 a.m.", "tue 9:00", "Tue Mar  2 09:00:00 CET 2027"]),
        ("2027-02-23 18:00", ["tue 18:00"]),
        ("2027-03-01 18:00", ["18:00", "6pm", "yesterday 18:00", "2027-03-01T18:00 01:00"]),
        ("2026-12-24 00:00", ["dec 24", "24 December", "24/12", "24/12/2026", "2026-12-24"]),
        ("2027-02-23 12:10:30", ["7 days ago", "7d", "now-1w", 604800, "604800", timedelta(7)]),
    ],
)
def test_a_time_in_the_past(meant, typed):
    assert [parse_past(one, None)[0] for one in typed] == [seconds(meant)] * len(typed)


@pytest.mark.parametrize(
    ("since", "until", "start", "end"),
    [
        ("2027-03-01", "2027-03-01", "2027-03-01 00:00", "2027-03-02 00:00"),
        ("mon", "yesterday", "2027-03-01 00:00", "2027-03-02 00:00"),
        ("2026-10-25", "2026-10-25", "2026-10-25 00:00", "2026-10-26 00:00"),
        ("2027-02-01", "2027-03-01", "2027-02-01 00:00", "2027-03-01 00:00"),
        ("9:00", "9:00", "2027-03-02 09:00", "2027-03-02 09:00"),
    ],
)
def test_one_day_named_twice_is_that_day(since, until, start, end):
    assert parse_past(since, until) == (seconds(start), seconds(end))


@pytest.mark.parametrize("typed", ["2026", "1999", "1M", "3/4"])
def test_an_ambiguous_time_in_the_past(typed):
    with pytest.raises(UsageError, match=r"^since .*(could be|is ambiguous)"):
        parse_past(typed, None)


def test_a_choosers_times_are_shown_in_the_callers_zone():
    comment = " (2027-01-01T00:00:00Z)"  # A user's text stays as it was typed.
    error = RefusedError(sentence("free at ", 1814443200, comment), cause="booked", host="a")
    frame = Decoder().next_message(encode(error_frame(error)))
    assert frame["message"] == "free at 2027-07-01T12:00:00Z" + comment
    shown = error_from_frame(frame, show_time)
    assert str(shown) == "free at Thu 2027-07-01 14:00 CEST" + comment
    assert (type(shown), shown.cause, shown.fields) == (RefusedError, "booked", {"host": "a"})
    copied = pickle.loads(pickle.dumps(shown))
    assert (str(copied), error_frame(copied)["parts"]) == (str(shown), frame["parts"])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((text, "2027-03-05 12:00") for text in ("12:00", "Noon", "at 12 p.m.", "11:00 UTC")),
        ("12:00 CET", "2027-03-05 12:00"),
        ("midnight", "2027-03-06 00:00"),
        ("wed noon", "2027-03-03 12:00"),
        ("+2h", "2027-03-02 14:10:30"),
        ("in 1:30:00", "2027-03-02 13:40:30"),
        ("2027-03-04T09:30", "2027-03-04 09:30"),
    ],
)
def test_only_a_time_of_day_alone_takes_a_bookings_day(typed, meant):
    assert parse_period(on_day_of(seconds("2027-03-05 09:00"), typed), None)[0] == seconds(meant)
