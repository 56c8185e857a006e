"""WebDataset shards."""

import json
import re
import tarfile

import pytest

from tests.data.colours import CAPTIONS, EXPECTED, pictures, png, seen, tar, write
from tests.support.runs import assert_identical, column, stored, train


def sample(n):
    return {f"s/{n}.png": png(red=n), f"s/{n}.conditioning_image.png": png(green=n), f"s/{n}.txt": CAPTIONS[n]}


def write_shards(folder):
    return write(folder, {"0.tar": tar(sample(0) | sample(1) | sample(2)), "1.tar": tar(sample(3) | sample(4))})


def test_shards(load, tmp_path):
    write_shards(tmp_path / "train")
    assert seen(load(tmp_path)) == seen(load(dataset_name=tmp_path)) == EXPECTED
    assert seen(load(tmp_path / "train/1.tar")) == EXPECTED[3:]


def test_captions_in_json_and_text(load, tmp_path):
    record = json.dumps({"caption": "scraped", "long": ["x", "y"]})
    files = {"a.jpg": png(0), "a.json": record, "a.txt": "café\r\n".encode("utf-16"), "b.JPG": png(1), "b.json": record}
    write(tmp_path, {"0.tar": tar({**files, "._a.jpg": b"junk", "README.md": "about"})})
    assert seen(load(tmp_path, pairs=False)) == [(0, None, ("café",)), (1, None, ("scraped",))]
    assert {found[2] for found in seen(load(tmp_path, pairs=False, caption_column="long"))} == {("x", "y")}


def test_conditioning_from_a_folder(load, tmp_path):
    shard = {name: content for n in range(5) for name, content in sample(n).items() if "conditioning" not in name}
    write(tmp_path, {"shards/0.tar": tar(shard), **pictures()})
    assert seen(load(tmp_path / "shards", conditioning_data_dir=tmp_path / "edges")) == EXPECTED


def test_bad_samples_are_listed(refusal, tmp_path):
    files = [("a.txt", "a"), ("b.png", png()), ("b.json", "{"), ("c.png", png()), ("c.png", png(1)), ("d.png", png())]
    message = refusal(write(tmp_path, {"0.tar": tar(files)}), pairs=False)
    for part in ("a: no image", "b: b.json is not valid JSON", "c: several samples have this name", "d: no caption"):
        assert f"0.tar, sample {part}" in message


@pytest.mark.parametrize(
    "content",
    [tar(sample(0), "w:gz"), tar(sample(0))[:550], tar(sample(0))[:1024], tar(sample(0))[:1100], b""],
    ids=["compressed", "cut in a file", "cut between files", "cut in a header", "empty"],
)
def test_a_shard_that_is_not_whole_is_refused(refusal, tmp_path, content):
    assert "0.tar: not a whole, uncompressed tar file" in refusal(write(tmp_path, {"0.tar": content}))


def test_only_a_changed_shard_is_walked_again(load, tmp_path, monkeypatch):
    load(write_shards(tmp_path))
    write(tmp_path, {"1.tar": tar(sample(4))})
    walked, real = [], tarfile.open
    monkeypatch.setattr(tarfile, "open", lambda fileobj, mode: walked.append(fileobj.name) or real(None, mode, fileobj))
    assert seen(load(tmp_path)) == EXPECTED[:3] + EXPECTED[4:]
    assert walked == [str(tmp_path / "1.tar")]


@pytest.mark.full
def test_shards_train_like_a_folder_and_resume_inside_the_second_epoch(job, tmp_path):
    files = pictures(conditioning="conditioning/{}.png") | {f"images/{n}.txt": c for n, c in enumerate(CAPTIONS)}
    train({**job, "train_data_dir": write(tmp_path / "folder", files)})
    run = tmp_path / "from shards"
    settings = {**job, "train_data_dir": write_shards(tmp_path / "shards"), "output_dir": run}
    train({**settings, "max_train_steps": 2})
    train({**settings, "resume_from_checkpoint": "latest", "dataloader_num_workers": 1})
    assert column(run, "loss") == column(job["output_dir"], "loss")
    assert_identical(stored(run / "checkpoint-3"), stored(job["output_dir"] / "checkpoint-3"))


@pytest.mark.parametrize("key", ["img.v2.00{}", "a.b/photo.{}.final", "./1.{}"])
def test_dots_in_keys(load, tmp_path, key):
    files = {name.replace(f"s/{n}", key.format(n)): content for n in range(5) for name, content in sample(n).items()}
    assert seen(load(write(tmp_path, {"0.tar": tar(files)}))) == EXPECTED
    without_texts = {name: content for name, content in files.items() if name.endswith(".png")}
    dataset = load(write(tmp_path, {"0.tar": tar(without_texts)}), pairs=False, default_caption="a")
    assert seen(dataset) == [(n, None, ("a",)) for n in range(5)]


def test_a_dotted_key_may_begin_with_another(load, tmp_path):
    files = {"a.x.png": png(0), "a.x.txt": "x", "a.x.y.png": png(1), "a.x.y.txt": "y"}
    assert seen(load(write(tmp_path, {"0.tar": tar(files)}), pairs=False)) == [(0, None, ("x",)), (1, None, ("y",))]


def test_dots_that_may_mark_the_parts_of_one_sample_are_named(load, refusal, said, tmp_path):
    write(tmp_path, {"0.tar": tar({"a.view1.png": png(1), "a.view2.png": png(2), "a.txt": "a"})})
    assert 'A key ends at its first dot, so "a.view1.png"' in refusal(tmp_path, pairs=False)
    assert seen(load(tmp_path, pairs=False, image_column="view2")) == [(2, None, ("a",))]
    assert 'first dot: "0.tar/a.view1.png"' in said()


@pytest.mark.parametrize("name", ["a.png.txt", "a.caption"])
def test_captions_named_as_in_a_folder(load, tmp_path, name):
    write(tmp_path, {"0.tar": tar({"a.png": png(1), name: "own"})})
    assert seen(load(tmp_path, pairs=False, default_caption="other")) == [(1, None, ("own",))]


def test_what_is_not_read_of_a_shard_is_said(load, said, tmp_path):
    write(tmp_path, {"0.tar": tar(sample(0) | {"s/0-masklabel.png": png(9)}), "more/1.tar": tar(sample(1))})
    with tarfile.open(tmp_path / "0.tar", "a") as archive:
        link = tarfile.TarInfo("s/1.png")
        link.type, link.linkname = tarfile.LNKTYPE, "s/0.png"
        archive.addfile(link)
    assert seen(load(tmp_path)) == EXPECTED[:1]
    assert re.findall(r'"(.+)"', said()) == ["more/1.tar", "0.tar/s/1.png", "0.tar/s/0-masklabel.png"]


def test_joined_tars_are_not_read_in_part(refusal, tmp_path):
    assert "several tars joined together" in refusal(write(tmp_path, {"0.tar": tar(sample(0)) + tar(sample(1))}))
