import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from shardtrain import ShardtrainError
from shardtrain.checkpoint.manifest import Export, Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.restore import open_verified, stored_weights
from shardtrain.checkpoint.saver import Saver
from shardtrain.cli import main
from shardtrain.distributed.world import join
from shardtrain.export.writer import ExportOptions, write_export
from shardtrain.sharding.shards import LocalRows
from shardtrain.sharding.weights.loading import overwrite
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical, metrics, stored, stored_group, train

VERSION_1 = Path(__file__).parent / "version-1"
SHAPES = st.lists(st.integers(0, 7), max_size=4).map(tuple)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int64])
# Ranks, and how many of them share one copy.
LAYOUTS = st.sampled_from([(1, 1), (2, 2), (3, 3), (4, 4), (5, 5), (4, 2), (2, 1)])


def distributed(tensor, shard_count):
    """Split by torch itself, not by our idea of how it splits."""

    if not tensor.ndim or not tensor.numel():
        return tensor
    mesh = join().mesh(shard_count)
    return distribute_tensor(tensor, mesh, [Replicate(), Shard(0)][-mesh.ndim :], src_data_rank=None)


@settings(max_examples=8)
@given(st.lists(st.tuples(SHAPES, DTYPES), min_size=10, max_size=30), LAYOUTS, LAYOUTS)
def test_any_tensors_survive_any_change_of_rank_count(tmp_path_factory, specs, saving, loading):
    path = tmp_path_factory.mktemp("property") / "checkpoint-1"
    generator = torch.Generator().manual_seed(0)
    specs = [*specs, ((), torch.float32), ((1, 3), torch.float32)]
    tensors = {
        f"t{i}": (100 * torch.randn(shape, generator=generator)).to(dtype) for i, (shape, dtype) in enumerate(specs)
    }

    def save():
        saver = Saver(join())
        parts = {f"model/{name}": LocalRows.of(distributed(tensor, saving[1])) for name, tensor in tensors.items()}
        saver.save(path, parts, Manifest(step=1, exports=[]))
        saver.wait()

    def load():
        weights = stored_weights(open_verified(path, join()).group("model"))
        targets = {name: distributed(torch.zeros_like(tensor), loading[1]) for name, tensor in tensors.items()}
        for name, target in targets.items():
            overwrite(target, weights[name])
        return {name: getattr(target, "full_tensor", target.clone)() for name, target in targets.items()}

    on_ranks(saving[0], save)
    assert_identical(on_ranks(loading[0], load)[-1], tensors)
    export = Export("", "all.safetensors", {name: name for name in tensors})
    write_export(export, Checkpoint(path).group("model"), path.parent, ExportOptions())
    assert_identical(load_file(path.parent / "all.safetensors"), tensors)
    written = sum(t.nbytes for file in (path / "shards").iterdir() for t in load_file(file).values())
    assert written == sum(tensor.nbytes for tensor in tensors.values()), "replicas are stored once"


def test_a_checkpoint_is_json_and_safetensors_with_no_frozen_weights(finished_run):
    checkpoint = finished_run["output_dir"] / "checkpoint-4"
    assert {path.suffix for path in checkpoint.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    assert {name.partition(".")[0] for name in stored(checkpoint)} == {
        f"{g}/controlnet" for g in ("model", "ema", "optimizer")
    }


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_reader_reads_the_shards(finished_run):
    checkpoint = finished_run["output_dir"] / "checkpoint-4"
    expected = stored(checkpoint)
    found = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint / "shards")), no_dist=True)
    assert_identical(found, expected)


def test_a_newer_format_is_named_and_a_path_out_of_the_folder_is_refused(run):
    path = run / "checkpoint-4/manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 2}))
    with pytest.raises(ShardtrainError, match=r"format version 2.*upgrade"):
        Checkpoint(path.parent)
    Manifest(step=1, exports=[Export("../elsewhere", "a.safetensors", {})]).write(path.parent)
    with pytest.raises(ShardtrainError, match="leads out of its folder"):
        Checkpoint(path.parent)


def test_format_version_1_still_gathers_and_resumes(data, tmp_path):
    """The files in version-1/ were written by commit 5803ed6. Never write them again."""
    checkpoint = VERSION_1 / "checkpoint-2"
    main(["inspect", str(checkpoint)])
    main(["gather", str(checkpoint), "--output_dir", str(tmp_path / "gathered")])
    for folder, group in (("unet", "model"), ("unet_ema", "ema")):
        gathered = load_file(tmp_path / "gathered" / folder / "diffusion_pytorch_model.safetensors")
        assert_identical({f"unet.{name}": tensor for name, tensor in gathered.items()}, stored_group(checkpoint, group))

    run = shutil.copytree(VERSION_1, tmp_path / "run")
    moved = {"model_config_name_or_path": run / "unet.json", "train_data_dir": data, "output_dir": run}
    train({"config": run / "run.yaml", **moved, "resume_from_checkpoint": "latest", "train_batch_size": 4}, ranks=1)
    assert [row["step"] for row in metrics(run)] == [3]
    after = stored(run / "checkpoint-3")
    assert after.keys() == stored(checkpoint).keys()
    assert {tensor.item() for name, tensor in after.items() if name.endswith(".step")} == {3}
