from contextlib import closing

import pytest

from schedload._model.errors import NoHostError, UsageError
from schedload._tools.host_lists import Roster
from tests.daemons import Cluster, eventually


@pytest.fixture(scope="module")
def roster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roster")
    (folder / "client.yaml").write_text("timeout: 30")
    with closing(Cluster(folder)) as farm:
        farm.start_chooser()
        farm.add_host("a", class_sim=1, archname="x86_64", osvers="b.1")
        farm.add_host("b", class_sim=1, class_build=1)
        farm.add_host("Sim7.lab.example", class_build=1)
        farm.add_host("twin.east")
        farm.add_host("twin.west")
        farm.add_host("licence", fake=1, class_sim=1, class_vcs=1)
        farm.add_host("away").close()
        farm.add_host("b.old").close()
        client = farm.client(config=folder)
        eventually(lambda: not {"away", "b.old"} & set(client.hostnames()))
        yield Roster(client._api)


@pytest.mark.parametrize(
    ("lists", "hosts"),
    [
        (["ALL"], "a b Sim7.lab.example twin.east twin.west"),
        (["b", "a,b"], "b a"),
        (["a:b sim7"], "a b Sim7.lab.example"),
        (["sim"], "a b"),
        (["class_sim", "CLASS_BUILD"], "a b Sim7.lab.example"),
        (["sim", "-build"], "a"),
        (["-sim,-build"], "twin.east twin.west"),
        (["X86_64"], "a"),
        (["sim,-licence,-away"], "a b"),
        (["sim[7],a"], "Sim7.lab.example a"),
        (["build", "-sim[7,7-7].lab.example"], "b"),
        (["A.example.com"], "a"),
        (["sim,-a.example.com,-away.example.com"], "b"),
        (["b.1"], "a"),
    ],
)
def test_lists_add_and_take_away(roster, lists, hosts):
    assert roster.choose(lists) == hosts.split()


def test_the_current_hosts_can_be_built_on(roster):
    assert roster.choose(["HOSTS b"], ["a"]) == ["a", "b"]
    assert roster.choose(["-a"], ["a", "b"]) == ["b"]


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("biuld", UsageError, "did you mean build"),
        ("ALL,-biuld", UsageError, "no host or class is called biuld"),
        ("a;reboot", UsageError, "no host or class"),
        ("twin", UsageError, "twin.east and twin.west"),
        ("licence", UsageError, "fake host"),
        ("", UsageError, "empty"),
        ("vcs", NoHostError, "no real host"),
        ("a,-a", NoHostError, "no real host"),
        ("away", NoHostError, "away is not reporting"),
        ("away.example.com", NoHostError, "is not reporting"),
        ("b.old", NoHostError, "b.old is not reporting"),
        ("twin.north", UsageError, "no host or class"),
        ("sim7.other.example", UsageError, "no host or class"),
        ("sim[7-8]", UsageError, "no host or class is called sim8"),
        ("sim[7", UsageError, "unmatched bracket"),
    ],
)
def test_a_bad_list_names_its_fault(roster, text, error, message):
    with pytest.raises(error, match=message):
        roster.choose([text])
