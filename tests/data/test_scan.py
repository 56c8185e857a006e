"""The check before training: remembered, shared out, and the same on all ranks."""

import os
import shutil
from pathlib import Path

import pytest

from shardtrain.data.dataset import load_dataset
from shardtrain.data.index import listing
from shardtrain.data.samples import PictureFile
from shardtrain.distributed.faults.stop import StopRequest
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.world import join
from shardtrain.utils.errors import ShardtrainError
from tests.data.colours import EXPECTED, jsonl, pictures, png, rows, seen, texts, write
from tests.support.fields import config_and_fields
from tests.support.ranks import on_ranks
from tests.support.runs import refused, train


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / "cache"))
    return write(tmp_path / "data", pictures() | {"metadata.jsonl": jsonl(rows())})


@pytest.fixture
def opened(monkeypatch):
    paths, real = [], PictureFile.read
    monkeypatch.setattr(PictureFile, "read", lambda file, *most: paths.append(file.name) or real(file, *most))
    return paths


def test_a_restart_reads_only_what_changed(load, folder, opened):
    first = load(folder).fingerprint
    assert len(opened) == 10
    opened.clear()
    assert load(folder).fingerprint == first
    assert opened == []

    write(folder, {"images/1.png": png(77)})
    status = (folder / "edges/2.png").stat()
    write(folder, {"edges/2.png": png(size=(64, 64))})
    os.utime(folder / "edges/2.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(folder).fingerprint != first
    assert sorted(opened) == ["edges/2.png", "images/1.png"]


def test_an_image_that_goes_bad_is_not_remembered_as_sound(load, refusal, folder):
    load(folder)
    assert 'row 2: image "images/1.png" cannot be read' in refusal(write(folder, {"images/1.png": png()[:50]}))


def test_a_cut_or_unwritable_memory_costs_only_time(load, folder, tmp_path, monkeypatch, opened):
    first = load(folder).fingerprint
    (memory,) = (tmp_path / "cache").rglob("*.scan")
    memory.write_bytes(memory.read_bytes()[:-5])
    (folder / "metadata.jsonl").write_text("\n" + jsonl(rows()))
    opened.clear()
    assert load(folder).fingerprint == first
    assert len(opened) == 1

    monkeypatch.setenv("SHARDTRAIN_CACHE", str(folder / "metadata.jsonl"))
    assert load(folder).fingerprint == first


def test_the_fingerprint_follows_content_and_not_place(load, folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert load(moved).fingerprint == load(folder).fingerprint
    write(moved, {"metadata.jsonl": jsonl(rows()).replace("007", "7")})
    assert load(moved).fingerprint != load(folder).fingerprint


def test_a_conditioning_image_may_be_a_resized_copy(load, refusal, folder):
    write(folder, {"images/0.png": png(size=(1000, 750)), "edges/0.png": png(size=(704, 512))})
    assert len(load(folder)) == 5
    assert "is 1000w x 750h, but conditioning image" in refusal(write(folder, {"edges/0.png": png(size=(512, 704))}))


def loading(source_of_rank):
    def work():
        world, paths, real = join(), [], PictureFile.read
        PictureFile.read = lambda file: paths.append(file.name) or real(file)
        listing._SMALLEST_PART = 1
        config, fields = config_and_fields(train_data_dir=source_of_rank(world.rank))
        try:
            dataset = load_dataset(
                config, fields, 0, RankPool(world, StopRequest(world.channel, Path("no-stop"))), skip_bad=True
            )
        except ShardtrainError as error:
            return str(error)
        return list(paths), list(dataset.skipped), seen(dataset)

    return work


def test_ranks_share_the_scan_and_skip_the_same_samples(folder):
    write(folder, {"images/1.png": b"junk"})
    (folder / "edges/3.png").unlink()
    paths, skipped, samples = zip(*on_ranks(3, loading(lambda rank: folder), timeout=60), strict=True)
    assert [len(own) for own in paths] == [4, 4, 2]
    assert len({path for own in paths for path in own}) == 10
    assert list(samples) == [EXPECTED[::2]] * 3
    assert len(skipped[0]) == 2
    assert skipped[0] == skipped[1] == skipped[2]


def test_nodes_with_different_copies_are_refused(tmp_path):
    for rank in range(2):
        write(
            tmp_path / str(rank), pictures(conditioning="conditioning/{}.png", count=4 + rank) | texts("images/{}.txt")
        )
    for message in on_ranks(2, loading(lambda rank: tmp_path / str(rank)), timeout=60, ranks_on_node=1):
        assert "does not have the same samples on all nodes" in message


@pytest.mark.full
def test_a_bad_sample_stops_the_run_unless_skipping_is_asked_for(job, folder):
    job = {**job, "train_data_dir": write(folder, {"images/1.png": b"junk"}), "max_train_steps": 1}
    output = refused(job, ranks=2)
    assert 'metadata.jsonl, row 2: image "images/1.png" is not an image' in output
    assert "Traceback" not in output
    assert "4 samples (4 at 16w x 16h), 1 skipped" in train({**job, "skip_bad_samples": True})
