"""Folders with no metadata file."""

import pytest

from tests.data.colours import CAPTIONS, EXPECTED, pictures, png, seen, tar, texts, write

ALONE = [(n, None, captions) for n, _, captions in EXPECTED]


@pytest.mark.parametrize("caption", ["{}.txt", "{}.TXT", "{}.png.txt", "{}.caption"])
@pytest.mark.parametrize("place", ["", "train/", "10_toys/"])
def test_captions_beside_images(load, tmp_path, place, caption):
    write(tmp_path / place, pictures("{}.png", None) | texts(caption))
    assert seen(load(tmp_path, pairs=False)) == seen(load(dataset_name=tmp_path, pairs=False)) == ALONE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_caption_files_from_windows(load, tmp_path, encoding):
    write(tmp_path, {"IMG.PNG": png(1), "img.txt": "a café,\r\nat night\r\n".encode(encoding)})
    assert seen(load(tmp_path, pairs=False)) == [(1, None, (CAPTIONS[1],))]


def test_the_more_exact_caption_file_wins(load, tmp_path):
    files = {"a.png": png(0), "a.jpg": png(1), "A.png": png(2), "a.txt": "a", "a.jpg.txt": "jpg", "A.txt": "A"}
    assert sorted(seen(load(write(tmp_path, files), pairs=False))) == [
        (0, None, ("a",)),
        (1, None, ("jpg",)),
        (2, None, ("A",)),
    ]


def test_missing_and_conflicting_captions(load, refusal, tmp_path):
    write(tmp_path, {"a.png": png(), "b.png": png(), "b.txt": ""})
    assert 'no caption for "a.png"' in refusal(tmp_path, pairs=False)
    assert [sample[2] for sample in seen(load(tmp_path, pairs=False, default_caption="x"))] == [("x",), ("",)]
    write(tmp_path, {"b.caption": "other"})
    assert "caption files that differ (b.caption, b.txt)" in refusal(tmp_path, pairs=False)


def test_a_plain_folder_without_what_tools_leave_in_it(load, tmp_path):
    litter = ["._0.png", ".ipynb_checkpoints/0-checkpoint.png", "__MACOSX/0.png", "out/1.png", "data-samples.png"]
    write(tmp_path, pictures("{}.PNG", None) | dict.fromkeys([*litter, ".DS_Store", "Thumbs.db"], png(99)))
    (tmp_path / "loop").symlink_to(tmp_path)
    dataset = load(tmp_path, pairs=False, captions=("a toy",), output_dir=tmp_path / "out")
    assert seen(dataset) == [(n, None, ("a toy",)) for n in range(5)]


@pytest.mark.parametrize("run", ["earlier", "."])
def test_an_earlier_runs_pictures_are_not_samples(load, tmp_path, run):
    write(tmp_path, pictures("{}.png", None))
    write(tmp_path / run, {"run.yaml": "", "metrics.jsonl": "", "samples.png": png(), "validation/step-1/a.png": png()})
    assert len(load(tmp_path, pairs=False, captions=("a toy",))) == 5


def test_photographs_that_cannot_be_read_are_not_passed_over(refusal, tmp_path):
    write(tmp_path, {"a.png": png(), "b.HEIC": b"\0\0\0\x18ftypheic" + bytes(40)})
    assert '"b.HEIC" ' in refusal(tmp_path, pairs=False, captions=())


@pytest.mark.parametrize(
    ("images", "conditioning"),
    [("images", "conditioning_images"), ("target", "source"), (".", "Conditioning"), ("images/a", "conditioning/a")],
)
def test_parallel_folders(load, tmp_path, images, conditioning):
    write(tmp_path, pictures(images + "/{}.jpg", conditioning + "/{}.png") | texts(images + "/{}.txt"))
    assert seen(load(tmp_path)) == EXPECTED
    assert seen(load(tmp_path, pairs=False)) == ALONE


def test_pairs_go_by_name_and_not_by_position(load, refusal, tmp_path):
    write(tmp_path, pictures() | texts("images/{}.txt"))
    (tmp_path / "edges/1.png").rename(tmp_path / "edges/9.png")
    settings = {"conditioning_data_dir": tmp_path / "edges"}
    assert 'image "1.png" has no conditioning image' in refusal(tmp_path / "images", **settings)
    assert seen(load(tmp_path / "images", **settings, skip_bad_samples=True)) == EXPECTED[:1] + EXPECTED[2:]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["images/a.bmp", "conditioning/a.png", "conditioning/a.jpg"], "several conditioning images (a.jpg, a.png)"),
        (["images/cat/1.png", "images/dog/1.png", "conditioning/1.png"], 'shares the conditioning image "1.png"'),
        (["a.png"], "no conditioning images. Add a metadata.jsonl"),
        (["conditioning/a.png"], "no images found"),
    ],
)
def test_unclear_pairs_are_refused(refusal, tmp_path, names, message):
    assert message in refusal(write(tmp_path, dict.fromkeys(names, png())), default_caption="")


def test_a_backup_is_not_taken_for_the_data(refusal, tmp_path):
    write(tmp_path, {"a.png": png(), "old.tar": tar({"b.png": png()})})
    assert "both archives (old.tar) and images (a.png)" in refusal(tmp_path, pairs=False, captions=())


def test_no_source_or_two(refusal, tmp_path):
    assert "no training data" in refusal()
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "only one of" in refusal(dataset_name="a", jsonl_for_train="b")
