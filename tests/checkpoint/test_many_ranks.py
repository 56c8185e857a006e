"""A rank that resumes reads the headers of its own rows, and not those of every rank that saved."""

from dataclasses import replace

import pytest
import torch

from shardtrain.checkpoint import saver
from shardtrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.restore import CheckpointTensors, open_verified, stored_weights
from shardtrain.checkpoint.shard_files import ShardFiles
from shardtrain.distributed.world import join
from shardtrain.sharding.shards import LocalRows
from tests.support.damage import flip_byte
from tests.support.faults import before_calls
from tests.support.ranks import on_ranks

WHOLE = torch.arange(24.0).view(12, 2)
NAMES = [f"w{index}" for index in range(8)]


def part(start, stop, copies=1, copy_index=0):
    return LocalRows(WHOLE[start:stop], start, WHOLE.shape, copies, copy_index)


def save(path, parts):
    saver.Saver(join(), background=False).save(path, parts, Manifest(step=1, exports=[]))


def note_headers():
    """Return a list of the files whose headers this process reads from now on."""
    names = []
    before_calls(ShardFiles, "pieces", lambda count, files, file: names.append(files.names[file]))
    return names


def test_a_rank_reads_only_its_own_headers_and_damage_anywhere_reaches_all(tmp_path):
    path = tmp_path / "checkpoint-1"

    def work():
        world = join()
        rank, rows = world.rank, slice(2 * world.rank, 2 * world.rank + 2)
        parts = {}
        for name in NAMES:
            scales = LocalRows(torch.tensor([float(rank)]), 0, torch.Size([1]))
            parts |= dict.fromkeys([f"model/{name}", f"optimizer/{name}.exp_avg"], part(rows.start, rows.stop))
            parts[f"optimizer/{name}.exp_avg.scales.{rows.start}-{rows.stop}"] = scales
            parts[f"optimizer/{name}.step"] = LocalRows.of(torch.tensor(5.0))
        save(path, parts)

        headers = note_headers()
        stored = CheckpointTensors.of(open_verified(path, world))
        assert len(stored.optimizer) == 2 * len(NAMES), "what has a name for each rank is not listed"
        for name in NAMES:
            assert stored.weights[name].shape == WHOLE.shape
            assert torch.equal(stored.weights[name].read(rows), WHOLE[rows])
            assert torch.equal(stored.optimizer[f"{name}.exp_avg"].read(rows), WHOLE[rows])
            assert stored.optimizer[f"{name}.step"].whole() == 5
            assert stored.optimizer.get(f"{name}.exp_avg.scales.{rows.start}-{rows.stop}").whole() == rank
            assert f"{name}.exp_avg.scales.{rows.start}-{rows.stop - 1}" not in stored.optimizer
        assert set(headers) == {f"shards/{group}-{rank:05d}.safetensors" for group in ("model", "optimizer")}

        world.channel.any(False)  # No rank may still be reading.
        world.channel.on_main(lambda: flip_byte(path / "shards/optimizer-00005.safetensors", -1))
        with pytest.raises(DamagedCheckpoint, match=r"optimizer-00005.*does not match"):
            open_verified(path, world)
        return world.channel.reduce([rank], list.__add__)

    assert on_ranks(6, work) == [[0, 1, 2, 3, 4, 5]] * 6


def test_rows_and_scales_that_lie_where_fsdp_would_not_put_them_are_found(tmp_path):
    path = tmp_path / "checkpoint-1"

    def work():
        world = join()
        uneven = part(*[(5, 12), (0, 1), (1, 5)][world.rank])
        parts = {"model/uneven": uneven, "optimizer/w.exp_avg": part(0, 12, 3, world.rank)}
        # Commit 5803ed6 chose the replica that writes the scales by their own name.
        scales = LocalRows(torch.tensor([7.0]), 0, torch.Size([1]), 3, (world.rank + 1) % 3)
        save(path, parts | {"optimizer/w.exp_avg.scales.0-12": scales})

        stored = CheckpointTensors.of(open_verified(path, world))
        assert torch.equal(stored.weights["uneven"].read(slice(3, 9)), WHOLE[3:9])
        assert stored.optimizer["w.exp_avg.scales.0-12"].whole() == 7

    on_ranks(3, work)
    assert torch.equal(stored_weights(Checkpoint(path).group("model"))["uneven"].whole(), WHOLE)

    manifest = Manifest.read(path)
    replace(manifest, files={n: f for n, f in manifest.files.items() if "model-00002" not in n}).write(path)
    uneven = stored_weights(Checkpoint(path).group("model"))["uneven"]
    with pytest.raises(DamagedCheckpoint, match="rows 0 to 12 of model/uneven"):
        uneven.whole()
    (path / "shards/model-00000.safetensors").write_bytes(b"")
    with pytest.raises(DamagedCheckpoint, match="cut short"):
        uneven.read(slice(5, 12))
