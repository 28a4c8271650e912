import pytest

from schedload._model.errors import UsageError
from schedload._model.host_ranges import expand_hosts


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("node[01-03,20],gpu3", "node01 node02 node03 node20 gpu3"),
        ("n[9-11] m[099-100]:k[7]", "n9 n10 n11 m099 m100 k7"),
        ("r[1-2]n[1,3].lab", "r1n1.lab r1n3.lab r2n1.lab r2n3.lab"),
        (",ALL,,-n[0-1, 5],", "ALL -n0 -n1 -n5"),
        ("", ""),
    ],
)
def test_ranges_expand_in_order(text, names):
    assert expand_hosts(text) == names.split()


def test_the_most_names_are_allowed():
    assert len(expand_hosts("a[1-99999],b")) == 100_000


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("a[1-100000],b", "too many hosts"),
        ("a[1-999999999999]b[1-999999999999]", "the limit is 100,000"),
        ("a" * 300 + "[1-2]", "too long"),
        ("a" + "[1-2]" * 5000, "too long"),
        ("node[3-1]", "3-1 in 'node.3-1.' runs backwards"),
        ("node[1-2", "unmatched bracket"),
        ("node1-2]", "unmatched bracket"),
        ("node[1[2]]", "unmatched bracket"),
        *((f"n[{bad}]", "numbers") for bad in ("", "a-c", "1-", "1,,2", "1-2-3", "²", "9" * 5000)),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_range_names_its_fault(text, fault):
    with pytest.raises(UsageError, match=fault):
        expand_hosts(text)
