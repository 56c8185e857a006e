"""Downloads happen once a node, and a node with no network works from the cache."""

import os
import shutil

import pytest
from huggingface_hub import constants

from shardtrain.runtime.world import join
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical, refused, stored, train

COMMIT = "1" * 40


def test_each_nodes_first_rank_fills_the_cache_for_the_others(tmp_path):
    def work():
        world = join()
        cached = tmp_path / f"node-{world.rank // 2}"

        def fetch():
            found = cached.exists()
            cached.touch()
            return found

        return world.node_by_node(fetch)

    assert on_ranks(4, work, ranks_on_node=2) == [False, True, False, True]


def go_offline(rank):
    # The variable is read on import, which the fork server has done.
    os.environ["HF_HUB_OFFLINE"] = "1"
    constants.HF_HUB_OFFLINE = True


def test_offline_ranks_train_from_the_cache(job, base, unbroken, tmp_path):
    repository = tmp_path / "cache/models--someone--tiny"
    shutil.copytree(base("sd"), repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    hub = {"pretrained_model_name_or_path": "someone/tiny", "cache_dir": tmp_path / "cache"}
    train({**job, **hub, "max_train_steps": 1}, before=go_offline)
    assert_identical(stored(job["output_dir"] / "checkpoint-1"), stored(unbroken / "checkpoint-1"))


def test_offline_with_an_empty_cache_names_the_model(job, tmp_path):
    hub = {"pretrained_model_name_or_path": "someone/tiny", "cache_dir": tmp_path / "cache"}
    assert "error: someone/tiny: " in refused({**job, **hub}, 2, before=go_offline)


@pytest.mark.slow
def test_what_one_run_downloads_is_enough_for_an_offline_run(data, tmp_path):
    settings = {"pretrained_model_name_or_path": "google/ddpm-cifar10-32", "cache_dir": tmp_path / "cache"}
    settings |= {"method": "full", "train_data_dir": data, "max_train_steps": 1, "num_validation_images": 0}
    train({**settings, "output_dir": tmp_path / "online"}, timeout=500)
    train({**settings, "output_dir": tmp_path / "offline"}, before=go_offline)
    assert_identical(stored(tmp_path / "offline/checkpoint-1"), stored(tmp_path / "online/checkpoint-1"))
