"""Downloads happen once a node, and a node with no network works from the cache."""

import json
import os
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError

from shardtrain import ShardtrainError
from shardtrain.distributed.world import join
from shardtrain.utils.model_location import ModelLocation
from tests.support.hub import serving
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical, refused, stored, train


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


def test_ranks_that_share_a_cache_leave_the_hub_to_rank_0(job, base, tmp_path):
    # Only the UNet has this variant, so the others' is first looked for in vain.
    served = shutil.copytree(base("sd"), tmp_path / "served")
    weights = served / "unet/diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".fp16.safetensors"))
    hub = {"pretrained_model_name_or_path": "someone/tiny", "variant": "fp16", "cache_dir": tmp_path / "cache"}
    with serving(served) as (use_stand_in, requests):
        train({**job, **hub, "max_train_steps": 1}, ranks_on_node=1, before=use_stand_in)
    assert {rank for rank, _ in requests} == {0}


def test_a_node_with_its_own_cache_downloads_rank_0s_commit_once(base, tmp_path):
    def work():
        world = join()
        use_stand_in(world.rank)
        vae = ModelLocation("someone/tiny", "vae", variant="fp16", cache_dir=str(tmp_path / f"node-{world.rank // 2}"))
        return world.node_by_node(vae.weight_files).parts[0]

    with serving(base("sd")) as (use_stand_in, requests):
        found = on_ranks(4, work, ranks_on_node=2)
    assert [path.relative_to(tmp_path).parts[0] for path in found] == ["node-0", "node-0", "node-1", "node-1"]
    assert found[3].read_bytes() == (base("sd") / "vae/diffusion_pytorch_model.safetensors").read_bytes()
    assert {rank for rank, _ in requests} == {0, 2}
    assert all("c" * 40 in path and "fp16" not in path for rank, path in requests if rank == 2)

    def work_offline():
        go_offline(0)
        return ModelLocation("someone/tiny", "vae", cache_dir=str(tmp_path / "node-1")).weight_files().parts[0]

    assert on_ranks(1, work_offline) == [found[2]]


def go_offline(rank):
    # The variable is read on import, which the fork server has done.
    os.environ["HF_HUB_OFFLINE"] = "1"
    constants.HF_HUB_OFFLINE = True


def cache_as_main(pipeline, cache, commit):
    repository = cache / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return shutil.copytree(pipeline, repository / "snapshots" / commit)


@pytest.mark.full
def test_offline_ranks_train_from_the_cache_and_resume_at_the_same_commit(job, base, tmp_path):
    cache, run = tmp_path / "cache", job["output_dir"]
    settings = {**job, "pretrained_model_name_or_path": "someone/tiny", "cache_dir": cache}
    cache_as_main(base("sd"), cache, "1" * 40)
    train({**settings, "max_train_steps": 1}, before=go_offline)

    scheduler = cache_as_main(base("sd"), cache, "2" * 40) / "scheduler/scheduler_config.json"
    scheduler.write_text(json.dumps(json.loads(scheduler.read_text()) | {"beta_end": 0.5}))
    output = train({**settings, "resume_from_checkpoint": "latest"}, before=go_offline)
    assert f"Keeping commit {'1' * 40}" in output
    train({**job, "output_dir": tmp_path / "local"})
    train({**settings, "revision": "1" * 40, "output_dir": tmp_path / "named"}, before=go_offline)
    assert_identical(stored(tmp_path / "named/checkpoint-3"), stored(tmp_path / "local/checkpoint-3"))
    assert_identical(stored(run / "checkpoint-3"), stored(tmp_path / "local/checkpoint-3"))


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


def test_an_outage_falls_back_to_cached_weights_and_the_hub_is_asked_once(base, tmp_path, monkeypatch):
    asked = []

    def unreachable(repository, name, **options):
        asked.append(name)
        raise LocalEntryNotFoundError("the connection was refused")

    snapshot = cache_as_main(base("sd"), tmp_path, "3" * 40)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *given, **options: snapshot)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    location = ModelLocation("someone/tiny", "vae", variant="fp16", cache_dir=str(tmp_path))
    assert location.weight_files().parts == [snapshot / "vae/diffusion_pytorch_model.safetensors"]
    assert asked
    asked.clear()
    location.weight_files()
    assert not asked
    (snapshot / "unet/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(ShardtrainError, match=r"could not download.*connection was refused"):
        replace(location, subfolder="unet").weight_files()
