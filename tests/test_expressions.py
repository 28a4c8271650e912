import math
import operator
import random
from contextlib import suppress
from fractions import Fraction
from types import SimpleNamespace

import pytest

from schedload import ExpressionError
from schedload._expr.expression import compile_expression
from schedload._expr.hints import version_hint

HOST = SimpleNamespace(
    fields={"cpus": 8, "mem_free": 2**35, "osname": "linux", "zero": 0, "a-b": 1}
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('cpus >= 8 and mem_free > 16*GB and osname == "linux"', True),
        ("1 < cpus <= 8", True),
        ("1 < cpus < 8", False),
        ("cpus in [4, 8]", True),
        ('osname not in ("linux", "darwin")', False),
        ('"lin" in osname', True),
        ("(cpus + 1) * 2 // 3 % 4 - 1 / 2", 1.5),
        ("-cpus if zero else +cpus", 8),
        ("min(cpus, 3) + max(1, 2) + abs(-1) + log(1)", 6),
        ('glob(osname, "l*x")', True),
        ("defined(cpus) and not defined(gpus) and defined('a-b')", True),
        ("  cpus\n > 1  ", True),
        ("gpus", None),
        ("gpus + 1", None),
        ("-min(gpus, 1)", None),
        ("gpus > 0", False),
        ("gpus <= 0", False),
        ("1 < gpus < 3", False),
        ("gpus == None", True),
        ("gpus is not None", False),
        ("(gpus or 5) * 2", 10),
        ('"x" in gpus', False),
        ('glob(gpus, "*")', False),
        ("get", None),
        ("host", None),
        ("__import__", None),
    ],
)
def test_values(text, value):
    assert compile_expression(text).evaluate(HOST) == value


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("osname > 1", "type mismatch"),
        ("osname * 1000000000000", "type mismatch"),
        ("osname % cpus", "type mismatch"),
        ("1 in cpus", "type mismatch"),
        ("cpus / zero", "division by zero"),
        ("1 / 0", "division by zero"),
        ("log(zero)", "out of range"),
    ],
)
def test_a_fault_fails_that_host_and_can_be_named(text, fault):
    expression = compile_expression(text)
    assert expression.evaluate(HOST) is None
    assert fault in expression.fault(HOST)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cpus.real", "attributes"),
        ("osname[0]", "subscripts"),
        ("9**9**9", "only arithmetic"),
        ("1 << 99", "only arithmetic"),
        ("[x for x in osname]", "loops"),
        ("lambda: 1", "lambdas"),
        ("(x := 1)", "not allowed"),
        ("f'{cpus}'", "not allowed"),
        ("b'x'", "not allowed"),
        ("min(*osname, 1)", "not allowed"),
        ("[1] * 9", "a list is allowed only after"),
        ("'a' * 1000000000", "not text"),
        ("9" * 1000, "too large"),
        ("1e999", "too large"),
        ("open('x')", "unknown function open"),
        ("mni(1, 2)", "did you mean min"),
        ("defined(1)", "name of a field"),
        ("abs(1, 2)", "takes 1"),
        ("cpus is 1", "compare with =="),
        ("cpus = 4", "compare with =="),
        ("a && b", "write `and`"),
        ("mem_free > 8G", r"8\*GB"),
        ("cpus > 1 and", "column 13"),
        ("", "empty"),
        ("a\0b", "null"),
        ("sub { return $_[0]->cpus > 4 }", "this is Perl.*cpus >= 4"),
        ("-" * 4000 + "1", "nested"),
        ("(" * 2000 + "1" + ")" * 2000, "nested"),
        ("+".join(["a"] * 2000), "nested"),
        ("version(osvers)", "only for comparisons"),
        ("version(osvers) + 1 > 2", "only for comparisons"),
        ("version(osvers) in osname", "only for comparisons"),
        ("version(osvers) > 'new'", "'new' is not a version"),
        ("version(osvers) > version('')", "'' is not a version"),
        ("version(osvers) > 5.10.1", "version in quotes"),
        ("a" * 4097, "the limit is 4096"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(text, message):
    with pytest.raises(ExpressionError, match=message):
        compile_expression(text)


def test_numbers_cannot_grow_without_bound():
    factor = "(" + "*".join(["mem_free"] * 20) + ")"
    assert compile_expression("*".join([factor] * 20)).evaluate(HOST) == float("inf")


@pytest.mark.parametrize(
    "shape",
    ["0 < {} < 9", "{} != 0", "{} != zero", "0 != {} != 9", "{} not in [0]", "zero not in [{}]"],
)
def test_the_deepest_allowed_expression_compiles(shape):
    text = "cpus"
    for _ in range(59):
        text = f"({shape.format(text)})"
    expression = compile_expression(text)
    assert expression.evaluate(HOST) is True and expression.fault(HOST) is None


def value_of(text, **fields):
    """It must be the same from a host, from columns, and by the path that explanations take."""
    expression, host = compile_expression(text), SimpleNamespace(fields=fields)
    value = expression.evaluate(host)
    assert value == expression.evaluate_values(*map(fields.get, expression.names)), text
    assert value == (None if expression.fault(host) else expression._evaluate_or_raise(host)), text
    return value


@pytest.mark.parametrize(
    ("text", "number"),
    [("41.50", 41.5), ("007", 7), ("+5", 5), ("1e3", 1000), (".5", 0.5), ("41.", 41), ("-0.0", 0)],
)
def test_text_that_spells_a_number_counts_as_one(text, number):
    assert value_of(f"x == {number} and {number} - 1 < x < {number} + 1", x=text) is True
    assert value_of("-x + abs(x) * 2", x=text) == number
    assert compile_expression("x").rate(SimpleNamespace(fields={"x": text})) == number


@pytest.mark.parametrize(
    "text", ["nan", "inf", "-Infinity", "1_000", "٤٢", "1e999", "", ".", "e", "0x10", " 5"]
)
def test_other_text_does_not(text):
    assert value_of("x < 60 or x >= 60", x=text) is None
    assert value_of("+x", x=text) is None
    assert compile_expression("x").rate(SimpleNamespace(fields={"x": text})) == math.inf


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a == '9.5'", False),
        ("a == '9.50'", True),
        ("a < b", False),
        ("+a < +b", True),
        ("max(a, b)", 10),
        ("max(a, 'x')", "x"),
        ("log(b) == log(10)", True),
        ("'.5' in a and glob(a, '*0')", True),
        ("not zero", False),
        ("zero != 0", False),
        ("cpus == '8'", True),
    ],
)
def test_against_text_it_stays_text(text, value):
    assert value_of(text, a="9.50", b="10.00", zero="0.00", cpus=8) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('mem > "1G" and "1.5 GB" < mem <= "2GiB" < "1T"', True),
        ('mem < "512m"', False),
        ('mem == "2G" and "2048M" == mem and mem in ["1G", "2g"]', True),
        ('mem != "2G" or mem not in ["2G"]', False),
        ('min(mem, "1G")', 2**30),
        ('scratch < "1T" and scratch == "500G"', True),
        ('missing > "1G" or missing <= "1G"', False),
        ('rack > "2g" and rack != "2g"', True),
        ('mem > "2b"', None),
    ],
)
def test_text_with_a_unit_is_a_size(text, value):
    assert value_of(text, mem=2**31, scratch="500G", rack="2h") == value
    assert version_hint(text) is None


def test_mixed_values_agree_with_exact_arithmetic():
    """Each value is made from its meaning, so the expected answers need no reading of text."""
    chance = random.Random(11)
    signs = {
        "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
        "==": operator.eq, "!=": operator.ne,
    }  # fmt: skip
    sums = {
        "{} + {}": operator.add, "{} - {}": operator.sub, "{} * {}": operator.mul,
        "min({}, {})": min, "max({}, {})": max, "abs({}) + -{}": lambda a, b: abs(a) - b,
    }  # fmt: skip

    def draw():
        meaning = Fraction(chance.randint(-6, 6), 2) * chance.choice([1, 1, 10])
        if chance.random() < 0.15:
            return chance.choice([None, "hot", "nan", "1_0"]), None
        form = chance.choice([None, None, "{:.2f}", "{:+g}", "{:06.1f}", "{:e}"])
        number = int(meaning) if meaning.denominator == 1 else float(meaning)
        return form.format(number) if form else number, meaning

    def compare(left, sign, right):
        """None is a fault."""
        if type(left[0]) is str and type(right[0]) is str:
            return signs[sign](left[0], right[0])
        if None not in (left[1], right[1]):
            return signs[sign](left[1], right[1])
        if sign in ("==", "!="):
            return signs[sign](left[0], right[0])
        return False if None in (left[0], right[0]) else None

    for _ in range(1500):
        a, b, c = drawn = draw(), draw(), draw()
        fields = {name: one[0] for name, one in zip("abc", drawn, strict=True)}
        x, y, z = (chance.choice([name, name, repr(value)]) for name, value in fields.items())
        fields = {name: value for name, value in fields.items() if value is not None}
        first, second = chance.choices(list(signs), k=2)
        is_listed = compare(a, "==", b) or compare(a, "==", c)
        expected = {
            f"{x} {first} {y}": compare(a, first, b),
            f"{x} {first} {y} {second} {z}": compare(a, first, b) and compare(b, second, c),
            f"{x} in [{y}, {z}]": is_listed,
            f"{x} not in [{y}, {z}]": not is_listed,
        }
        shape = chance.choice(list(sums))
        if None not in (a[1], b[1]):
            expected[shape.format("a", "b")] = sums[shape](a[1], b[1])
        for text, value in expected.items():
            assert value_of(text, **fields) == value, (text, fields)


def test_versions_are_ordered_by_their_numbers():
    rising = [
        2.9, "glibc-2.17", "2.36", "4.18.0-80.el8.x86_64", "4.18.0-553.el8_10.x86_64", "5.4.0",
        "5.10-rc2", "5.10.0-rc10", "5.10", "5.10.0-9", "5.10.1", "5.15.0-91-generic",
        "5.15.0-101-generic", 12, 12.4, "v12.10", "535.54.03", "535.104.05", "R2023a", "R2023b",
    ]  # fmt: skip
    for i, a in enumerate(rising):
        for j, b in enumerate(rising):
            assert value_of("version(a) < version(b)", a=a, b=b) == (i < j), (a, b)
            assert value_of("version(a) == b", a=a, b=b) == (i == j), (a, b)


@pytest.mark.parametrize(
    ("text", "passing"),
    [
        ('version(x) >= version("5.10")', ["5.10.0", "5.15.0-91-generic"]),
        ('version(x) >= "5.10"', ["5.10.0", "5.15.0-91-generic"]),
        ("x >= version(5.10)", ["5.10.0", "5.15.0-91-generic"]),
        ("5.2 < version(x) <= 5.10", ["5.4.0", "5.10.0"]),
        ("version(x or 5.10) == (5.10 if x != 1 else 1)", ["5.10.0", None]),
        ('version(x) in [5.10, "5.4"]', ["5.4.0", "5.10.0"]),
        ("version(x) < 5.4", [5.1]),
        ("version(x) is None", ["unknown", None]),
    ],
)
def test_what_is_compared_with_a_version_is_one_too(text, passing):
    values = [5.1, "5.4.0", "5.10.0", "5.15.0-91-generic", "unknown", None]
    assert [x for x in values if value_of(text, x=x)] == passing


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('cpus > 4 and osvers >= "5.10"', 'version(osvers) >= version("5.10")'),
        ("'5.4.0'<kernel", 'version("5.4.0") < version(kernel)'),
        ("osvers>=5.10", 'version(osvers) >= version("5.10")'),
        ("osvers < 6", 'version(osvers) < version("6")'),
        ("libc >= 2.17", 'version(libc) >= version("2.17")'),
        ('libc >= "glibc-2.17"', 'version(libc) >= version("glibc-2.17")'),
        ("cuda_version > 12.4", 'version(cuda_version) > version("12.4")'),
        ("tool >= 3.10", 'version(tool) >= version("3.10")'),
        ('version(osvers) >= "5.10"', None),
        ('"5.15" <= version(osvers) < "5.16" and 3.10 < float(tool)', None),
        ('osvers == "5.10" and temp < 41.50 and load_avg > 0.10 and api_version > 3', None),
        ('hostname < "node10" and note == "osvers > 5.10" and server > 1.5', None),
    ],
)
def test_ordering_by_what_looks_like_a_version_gets_a_hint(text, advice):
    hint = version_hint(text)
    assert hint.endswith(advice) if advice else hint is None


def test_fuzzed_text_is_refused_or_evaluates_without_raising():
    chance, compiled = random.Random(5), 0
    atoms = ["cpus", "osname", "gpus", "zero", "1", "2.5", "'x'", "None", "True", "GB", "é", "'\\'"]
    atoms += ["'2.50'", "version(cpus)"]
    shapes = [
        *(
            f"({{}} {sign} {{}})"
            for sign in [
                "+",
                "-",
                "*",
                "/",
                "//",
                "%",
                "**",
                "<",
                ">=",
                "==",
                "!=",
                "and",
                "or",
                "in",
                "is",
                ",",
                ".",
                ":=",
            ]
        ),
        *(
            "not {}",
            "-{}",
            "{} if {} else {}",
            "{} in [{}, {}]",
            "{} < {} <= {}",
            "{}[{}]",
            "{}({})",
        ),
        *("min({}, {})", "log({})", "abs({})", "glob({}, {})", "defined({})", "{} not in {} in {}"),
    ]

    def grow(depth):
        if not depth or chance.random() < 0.3:
            return chance.choice(atoms)
        return chance.choice(shapes).format(*(grow(depth - 1) for _ in range(3)))

    for _ in range(4000):
        text = grow(3)
        if chance.random() < 0.2:
            cut = chance.randrange(len(text))
            text = text[:cut] + chr(chance.randrange(0x250)) + text[cut + 1 :]
        try:
            expression = compile_expression(text)
        except ExpressionError:
            continue
        compiled += 1
        exact = None if expression.fault(HOST) else expression._evaluate_or_raise(HOST)
        rating = math.inf
        with suppress(TypeError, ValueError):
            rating = float(exact)
        values = [HOST.fields.get(name) for name in expression.names]
        assert expression.evaluate(HOST) == expression.evaluate_values(*values) == exact, text
        assert expression.rate(HOST) == expression.rate_values(*values) == rating, text
        for clause in expression.clauses:
            assert 0 <= clause.gap(HOST) <= 1 and clause.text in " ".join(text.splitlines())
            assert clause.fault(HOST) is None or clause.evaluate(HOST) is None
    assert compiled > 1000
