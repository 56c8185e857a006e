"""What is trained on is what was checked, even if files change in between."""

import pytest

from shardtrain.data import samples
from shardtrain.data.index import checking, listing, scan
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.utils import stamps
from shardtrain.utils.errors import ShardtrainError
from tests.data.colours import bmp, rewrite, tar, trained_on, write


@pytest.fixture(params=["with change times", "without"])
def _file_system(request, monkeypatch):
    if request.param == "without":
        for module in (checking, stamps):
            monkeypatch.setattr(module, "version_numbers", lambda status: (status.st_size, status.st_mtime_ns))


def shard(*reds):
    return tar([file for red in reds for file in ((f"{red}.bmp", bmp(red)), (f"{red}.txt", f"red {red}"))])


@pytest.mark.usefixtures("_file_system")
def test_a_replaced_image_stops_the_run_and_a_restart_scans_it_again(load, tmp_path):
    dataset = load(write(tmp_path, {"a.bmp": bmp(1), "a.txt": "a"}), pairs=False)
    rewrite(tmp_path / "a.bmp", bmp(2))
    with pytest.raises(ShardtrainError, match=f'{tmp_path}: image "a.bmp" has changed'):
        trained_on(dataset)
    assert trained_on(load(tmp_path, pairs=False)) == [(2, "a")]


def test_an_image_that_is_replaced_between_starts_gets_a_new_key(load, tmp_path):
    before = load(write(tmp_path, {"a.bmp": bmp(1), "a.txt": "a"}), pairs=False).fingerprint
    rewrite(tmp_path / "a.bmp", bmp(2))
    assert load(tmp_path, pairs=False).fingerprint != before


def test_the_scan_hashes_the_bytes_that_it_decoded(load, tmp_path, monkeypatch):
    write(tmp_path, {"a.bmp": bmp(1), "a.txt": "a"})
    real = scan.decode_source
    monkeypatch.setattr(scan, "decode_source", lambda content: (real(content), write(tmp_path, {"a.bmp": bmp(2)}))[0])
    (item,) = load(tmp_path, pairs=False).buckets[Bucket((16, 16))]
    assert item.image.facts.content == scan.digest(bmp(1))


def test_touching_a_file_does_not_stop_the_run(load, tmp_path):
    dataset = load(write(tmp_path, {"0.tar": shard(1, 2)}), pairs=False)
    (tmp_path / "0.tar").touch()
    assert trained_on(dataset) == [(1, "red 1"), (2, "red 2")]


@pytest.mark.usefixtures("_file_system")
def test_a_tar_that_is_rewritten_during_the_run(load, tmp_path):
    dataset = load(write(tmp_path, {"0.tar": shard(1, 2)}), pairs=False)
    rewrite(tmp_path / "0.tar", shard(2, 1))
    with pytest.raises(ShardtrainError, match=r'0.tar was rewritten, and "1.bmp"'):
        trained_on(dataset)
    assert trained_on(load(tmp_path, pairs=False)) == [(2, "red 2"), (1, "red 1")]


def test_a_tar_that_is_rewritten_between_starts(load, tmp_path):
    load(write(tmp_path, {"0.tar": shard(1, 2)}), pairs=False)
    rewrite(tmp_path / "0.tar", tar({"2.txt": "red 2", "1.txt": "red 1", "1.bmp": bmp(1), "2.bmp": bmp(2)}))
    assert trained_on(load(tmp_path, pairs=False)) == [(2, "red 2"), (1, "red 1")]


def test_a_tar_that_is_rewritten_between_its_captions_and_its_images(refusal, tmp_path, monkeypatch):
    write(tmp_path, {"0.tar": shard(1)})
    real, other = listing.list_tar, tar({"1.bmp": bmp(2), "1.txt": "red 2"})
    monkeypatch.setattr(listing, "list_tar", lambda path, *rest: (list(real(path, *rest)), rewrite(path, other))[0])
    assert "0.tar changed while it was being read" in refusal(tmp_path, pairs=False, skip_bad_samples=True)


def test_a_huge_file_is_refused_unread(refusal, tmp_path):
    with (tmp_path / "a.png").open("wb") as file:
        file.truncate(samples.MAX_PICTURE_BYTES + 1)
    assert "larger than the limit of 4 GiB" in refusal(tmp_path, pairs=False, captions=())
