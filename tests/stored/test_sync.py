"""What a release's `--sync` kept on a machine."""

import os
import shutil
from pathlib import Path

import pytest

from schedload._jobs.sync.delivery import Delivery
from schedload._jobs.wrapper import copies, store, trees
from tests.jobs.separate import read
from tests.stored.samples import DATA

JOB, TREE = b"s76p5kx5kr", "1df3115f333e-3d9881110f4d01e3159116a5"


@pytest.fixture
def kept():
    return shutil.copytree(
        DATA / "2.0.0/sync", Path(os.environ["XDG_STATE_HOME"], "schedload/sync")
    )


def test_its_results_can_be_fetched_and_its_tree_built_on(kept, tmp_path):
    (here := tmp_path / "here").mkdir()
    answer = copies.send_results(Delivery(str(here), "job").take, JOB, 0, None, True)
    assert answer["is_all"]
    assert read(here) == {"out.txt": "given\n", "schedload-s76p5kx5kr.log": "said\n"}
    assert list(trees.read_index(TREE)) == [b"data", b"data/in put"]


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"version": 2}', '{"version": 1}'])
def test_a_copy_whose_record_is_damaged_is_kept_and_a_damaged_index_is_not_used(kept, text):
    (entry,) = kept.glob("copies/*")
    (entry / "fetched.json").rename(entry / "ended.json").write_text(text)
    os.utime(entry / "lock", (0, 0))
    store.sweep()
    assert list(entry.glob("*/work/out.txt"))
    (kept / "trees" / TREE / "index").write_text(text)
    assert not trees.read_index(TREE)
