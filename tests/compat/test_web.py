"""Today's rweb, in front of a chooser of the last release."""

import json

from tests.web.site import Site


def test_it_shows_what_the_chooser_has_and_says_what_it_lacks(old_chooser):
    old_chooser.start_reporter("a", "reservable=1")
    site = Site(old_chooser)
    assert [row[0] for row in json.loads(site.json("/live/farm")["data"]["rows"])] == ["a"]
    host = site.json("/live/host?name=a")
    assert host["data"]["summary"]["state"] == "up" and "needs upgrading" in host["warnings"][0]
    assert site.ask("POST", "holds", {}, user="ci", status=201).json()["hostname"] == "a"
    assert [hold["user"] for hold in site.json("holds")] == ["ci"]
    for path in ("gpus", "usage?since=1h", "hosts?mine"):
        assert "needs upgrading" in site.ask("GET", path, status=501).json()["message"]
    site.ask("POST", "reservations", {"host": "a", "from": "+1h"}, status=501)
    assert not site.json("hosts")[0].get("reserved")
