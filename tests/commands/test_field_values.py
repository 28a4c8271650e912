"""Fields' values as sensors and people write them."""

import json

import pytest

from schedload._expr.expression import compile_expression
from schedload._model.fields import check_fields
from schedload._model.units import GB, TB
from schedload_agent._collectors.sensors import find_doubts, parse_output
from tests.daemons import eventually


def holds_for(match, value):
    expression = compile_expression(match)
    return bool(expression.evaluate_values(check_fields({"x": value})["x"]))


@pytest.mark.parametrize("word", ["false", "no", "off", "False", "NO", "Off"])
def test_a_word_for_false_is_false_and_still_equals_its_text(word):
    assert not holds_for("x", word) and holds_for("not x", word)
    assert holds_for(f"x == {word!r}", word) and holds_for(f"x in ['a', {word!r}]", word)
    assert not holds_for("x == 1", word) and not holds_for("x == 'on'", word)


@pytest.mark.parametrize("word", ["true", "yes", "on", "True", "YES"])
def test_a_word_for_true_is_1(word):
    assert all(holds_for(match, word) for match in ("x", "x == 1", "x == True", f"x == {word!r}"))
    assert not holds_for("x != 1", word)


@pytest.mark.parametrize(
    "match", ["x == 0", "x == False", "x < 1", "x * 9 == -x", "glob(x, 'o*')", "x != 'no'"]
)
def test_a_word_for_false_is_0_beside_a_number_and_text_beside_text(match):
    assert holds_for(match, "off")


def test_a_reservations_comment_and_a_label_may_be_such_a_word():
    assert all(check_fields({"reserved": "no", "drained": "off", "pool": "off"}).values())


def test_no_keeps_a_host_out_of_matches_and_classes_wherever_it_comes_from(farm):
    stored = {"version": 1, "id": "x", "fields": {"sim": "Off"}}
    (farm.folder / "stored-old.json").write_text(json.dumps(stored))
    farm.start_reporter("old")
    farm.start_reporter("word", "sim=no")
    farm.start_reporter("sensed", settings={"sensors": {"s": {"command": ["echo", "sim=FALSE"]}}})
    farm.start_reporter("set", "sim=1")
    farm.start_reporter("good", "sim=yes")
    farm.run("set_stored", "sim=off", "--host", "set")
    client = farm.client()
    eventually(lambda: len(client.hostnames(match="defined(sim) and not sim")) == 4)
    for selection in ({"match": "sim"}, {"classes": "sim"}, {"match": lambda host: host.sim}):
        assert client.hostnames(**selection) == ["good"]
    assert [host.hostname for host in client.hosts() if host.classes_match("sim")] == ["good"]
    assert client.hostnames(match='sim == "off"') == ["set"]
    assert client.get_host("set").sim == farm.json("hosts", "--host", "set")[0]["sim"] == "off"


def test_a_fixed_load_needs_no_process_where_pid_track_is_no():
    assert check_fields({"pid_track": "no"}) == {"pid_track": 0}


AMOUNTS = [
    ("93%", 93), ("93.5 %", 93.5), ("-3%", -3), ("1.8T", int(1.8 * TB)), ("12 GB", 12 * GB),
    ("12Gi", 12 * GB), ("12g", 12 * GB), ("16 kB", 16384), ("0B", 0), ("3mb", 3 * 2**20),
]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "number"), [*AMOUNTS, ("93% # root", 93), ("12 GB# free", 12 * GB)]
)
def test_a_sensors_size_or_percentage_is_a_number(text, number):
    assert parse_output(f"x={text}".encode()) == ({"x": number}, [])


@pytest.mark.parametrize(("text", "number"), AMOUNTS)
def test_such_text_counts_as_its_number_on_either_side(text, number):
    assert holds_for(f"x == {number}", text) and holds_for(f"x == {text!r}", number)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("x='2G'", "2G"),
        ("x=2B", "2B"),
        ("pool=4G", "4G"),
        ("x=1080p", "1080p"),
        ("x=5m", "5m"),
        ("x=no # a", "no"),
    ],
)
def test_other_text_from_a_sensor_stays_text(line, value):
    assert [*parse_output(line.encode())[0].values()] == [value]


@pytest.mark.parametrize(
    "text", ["41,5", "1,024", "1.024,5", "1 024", "1,8T", "93,5 %", "5m", "41.5°C", "120 W # in"]
)
def test_a_doubtful_number_is_named(text):
    assert find_doubts(f"a=1\nx={text}\n".encode()) == ["x"]


@pytest.mark.parametrize("text", ["'0,1'", "0,1,2", "10.0.0.1", "5.10", "12 GB", "3 users", "a,b"])
def test_a_value_that_is_plainly_text_or_a_number_is_not(text):
    assert find_doubts(f"x={text}".encode()) == []


def test_status_names_a_doubtful_field_but_not_its_value(farm):
    sensor = {"command": ["printf", r"temp=41,5\ndisk=93%%\n"]}
    farm.start_reporter("a", settings={"sensors": {"heat": sensor}})
    eventually(lambda: farm.client().hostnames(match="disk > 90"))
    (problem,) = farm.json("status")["hosts"][0]["problems"]
    assert "sensor heat gives temp " in problem and "ambiguous" in problem and "41" not in problem
