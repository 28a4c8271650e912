"""Ratings and choices recorded from the scheduler of Schedule::Load 3.064."""

import json
from pathlib import Path

import pytest

FARMS = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data" / "choices.jsonl").read_text().splitlines()
]


def test_the_recording_is_whole():
    assert sum("best" in step for farm in FARMS for step in farm["steps"]) == 420


@pytest.mark.parametrize("recorded", FARMS, ids=range(len(FARMS)))
def test_every_rating_and_choice_is_reproduced(core, recorded):
    for given in recorded["hosts"]:
        const = dict(given["const"])
        host = core.add(
            const.pop("hostname"), stored=given["stored"], dynamic=given["dynamic"], **const
        )
        expected = given["expect"]
        assert host.rating == pytest.approx(expected["rating"], rel=1e-12)
        assert host.free_cpus == expected["free_cpus"]
        assert host.fields["rating_text"] == expected["rating_text"]
    for step in recorded["steps"]:
        if "release" in step:
            core.release_key(step["release"])
        else:
            assert core.best(**step["best"]) == step["expect"], step
