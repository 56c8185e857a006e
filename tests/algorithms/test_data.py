"""Pairs and prompt files, as people have them."""

import io
import json
import tarfile

import datasets
import numpy as np
import pytest
from PIL import Image

from shardtrain import ShardtrainError
from shardtrain.cli import main
from shardtrain.data.batches import Collator
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.training.setup.sources import load_mixture
from tests.support import models
from tests.support.inprocess import algorithm_for
from tests.support.ranks import Job
from tests.support.videos import write_video

GOOD, BAD = 200, 40


@pytest.fixture
def read(base, pool):
    """Return a batch of one pass over the data."""

    def batch(algorithm, family="sd", count=None, **settings):
        own = {"pretrained_model_name_or_path": base(family), "method": "lora", "algorithm": algorithm}
        made = algorithm_for(own | settings)
        mixture = load_mixture(made._config, made.method, made.method.fields_for, 0, pool)
        visits = SampleStream(mixture, [], 0, 1).visits(range(count or len(mixture)))
        return Collator(made.method.fields, "nearest")(visits, len(visits))

    return batch


def grey(level, size=(16, 16)):
    return Image.new("RGB", size, (level,) * 3)


def levels(pixels):
    return (255 * pixels.flatten(1).mean(dim=1)).round().tolist()


def encoded(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_pairs(folder, preferred="images", rejected="rejected"):
    for name, level in ((preferred, GOOD), (rejected, BAD)):
        (folder / name).mkdir()
        for number in range(2):
            grey(level).save(folder / name / f"{number}.png")


@pytest.mark.parametrize("layout", ["columns", "named columns", "folders", "two folders"])
def test_pairs_come_from_columns_or_folders(read, tmp_path, layout):
    write_pairs(tmp_path)
    settings = {"train_data_dir": tmp_path, "default_caption": "a"}
    if "columns" in layout:
        header = "image,rejected_image" if layout == "columns" else "won,lost"
        (tmp_path / "metadata.csv").write_text(f"{header}\nimages/0.png,rejected/0.png\nimages/1.png,rejected/1.png\n")
        settings |= {"image_column": "won", "rejected_image_column": "lost"} if "named" in layout else {}
    elif layout == "two folders":
        settings |= {"train_data_dir": tmp_path / "images", "rejected_data_dir": tmp_path / "rejected"}
    raw = read("dpo", **settings).raw
    assert (levels(raw["image"]), levels(raw["rejected"])) == ([GOOD] * 2, [BAD] * 2)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_pick_a_pics_label_orders_a_pair_and_ties_are_left_out(read, tmp_path, kind):
    good, bad = grey(GOOD), grey(BAD, (16, 24))
    rows = {"jpg_0": [good, bad, bad], "jpg_1": [bad, good, bad], "label_0": [1.0, 0.0, 0.5], "caption": [*"abc"]}
    if kind == "parquet":
        table = {name: [*map(encoded, cells)] if "jpg" in name else cells for name, cells in rows.items()}
        datasets.Dataset.from_dict(table).to_parquet(tmp_path / "data/validation-0.parquet")
        settings = {"dataset_name": tmp_path}
    else:
        good.save(tmp_path / "good.png"), bad.save(tmp_path / "bad.png")
        rows |= {
            name: ["good.png" if each is good else "bad.png" for each in rows[name]] for name in ("jpg_0", "jpg_1")
        }
        lines = [json.dumps(dict(zip(rows, row, strict=True))) + "\n" for row in zip(*rows.values(), strict=True)]
        (tmp_path / "metadata.jsonl").write_text("".join(lines))
        settings = {"train_data_dir": tmp_path}
    raw = read("dpo", **settings).raw
    assert (levels(raw["image"]), levels(raw["rejected"]), sorted(raw["caption"])) == ([GOOD] * 2, [BAD] * 2, [*"ab"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("image,rejected_image\nimages/0.png,\n", "row 2: no rejected image"),
        ("image,rejected_image\nimages/0.png,rejected/7.png\n", 'row 2: rejected image "rejected/7.png" not found'),
        ("image\nimages/0.png\n", 'no column "rejected_image"'),
        ("jpg_0,jpg_1\nimages/0.png,rejected/0.png\n", 'the column "jpg_0" needs "label_0"'),
        ("jpg_0,jpg_1,label_0\nimages/0.png,rejected/0.png,2\n", 'label_0 is "2", and must be 0, 0.5 or 1'),
        ("jpg_0,jpg_1,label_0\nimages/0.png,rejected/0.png,\n", 'label_0 is "", and must be'),
    ],
)
def test_a_pair_with_a_missing_half_or_no_order_is_named(read, tmp_path, table, message):
    write_pairs(tmp_path)
    (tmp_path / "metadata.csv").write_text(table)
    with pytest.raises(ShardtrainError, match=message):
        read("dpo", train_data_dir=tmp_path, default_caption="a")


def test_a_label_orders_only_pick_a_pics_own_columns(read, tmp_path):
    write_pairs(tmp_path)
    (tmp_path / "metadata.csv").write_text("chosen,rejected,label_0\nimages/0.png,rejected/0.png,0\n")
    assert levels(read("dpo", train_data_dir=tmp_path, default_caption="a").raw["image"]) == [GOOD]


def test_a_shards_label_is_read_too(read, tmp_path):
    files = {
        "jpg_0.png": encoded(grey(BAD)),
        "jpg_1.png": encoded(grey(GOOD)),
        "json": b'{"label_0": 0, "caption": "a"}',
    }
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for suffix, content in files.items():
            (member := tarfile.TarInfo(f"0.{suffix}")).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    raw = read("dpo", train_data_dir=tmp_path, image_column="jpg_0", rejected_image_column="jpg_1").raw
    assert (levels(raw["image"]), levels(raw["rejected"])) == ([GOOD], [BAD])


def test_a_pair_shares_its_crop_and_flip(read, tmp_path):
    for name in ("images", "rejected"):
        (tmp_path / name).mkdir()
        models.noise_image(0, (40, 16)).save(tmp_path / name / "0.png")
    raw = read("dpo", count=8, train_data_dir=tmp_path, default_caption="a", random_crop=True).raw
    assert raw["image"].equal(raw["rejected"])
    assert len(raw["image"].unique(dim=0)) > 4


def test_a_pair_of_clips_shares_the_frames_that_both_have(read, tmp_path):
    for name, count in (("images", 20), ("rejected", 7)):
        (tmp_path / name).mkdir()
        write_video(tmp_path / name / "0.mkv", [np.asarray(models.noise_image(n)) for n in range(count)])
    raw = read("dpo", "wan", 4, train_data_dir=tmp_path, default_caption="a", num_frames=(5, 9)).raw
    assert raw["image"].shape == (4, 3, 5, 16, 16)
    assert raw["image"].equal(raw["rejected"])


def test_check_data_shows_a_pair_side_by_side(tmp_path):
    write_pairs(tmp_path)
    flags = ["--train_data_dir", str(tmp_path), "--algorithm", "dpo", "--default_caption", "a", "--resolution", "64"]
    with Job(lambda: main(["check-data", *flags, "--sheet", str(tmp_path / "sheet.png")]), 1) as job:
        job.results()
    rows = np.asarray(Image.open(tmp_path / "sheet.png").convert("L"))
    row = next(row for row in rows if min((row == GOOD).sum(), (row == BAD).sum()) > 32)
    assert np.argmax(row == GOOD) < np.argmax(row == BAD)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_is_read_as_people_save_it(read, tmp_path, encoding):
    (tmp_path / "prompts.txt").write_text('a café\r\n\r\n  "b", #c \r\nd', encoding=encoding, newline="")
    batch = read("dmd2", prompt_file=tmp_path / "prompts.txt")
    assert sorted(batch.captions) == ['"b", #c', "a café", "d"]
    assert batch.raw["image"].shape == (3, 3, 16, 16)
    assert batch.geometry.tolist() == [[16, 16, 0, 0, 16, 16]] * 3


@pytest.mark.parametrize("name", ["prompts.csv", "prompts.jsonl", "prompts.parquet"])
def test_a_table_of_prompts_needs_no_images(read, tmp_path, name):
    table = datasets.Dataset.from_dict({"id": [1, 2], "prompt": ["a, b", "c"]})
    {"csv": table.to_csv, "jsonl": table.to_json, "parquet": table.to_parquet}[name.split(".")[1]](tmp_path / name)
    source = "dataset_name" if "parquet" in name else "jsonl_for_train"
    assert sorted(read("dmd2", **{source: tmp_path / name}).captions) == ["a, b", "c"]


def test_conditions_need_no_target_beside_them(read, tmp_path):
    grey(GOOD, (32, 16)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("it moves")
    clip = read("dmd2", "wan_i2v", train_data_dir=tmp_path, num_frames=(5, 9)).raw["image"]
    assert (clip.shape, levels(clip[:, :, 0])) == ((1, 3, 9, 16, 16), [GOOD])
    (tmp_path / "metadata.csv").write_text("reference_image,text\na.png,an edit\n")
    raw = read("dmd2", "flux_kontext", train_data_dir=tmp_path, bucket_list="16,16;16,32").raw
    assert (raw["image"].shape, levels(raw["reference"][0])) == ((1, 3, 16, 32), [GOOD])


def test_any_sources_captions_serve_as_prompts_for_whole_clips(read, data):
    batch = read("dmd2", "wan", train_data_dir=data, num_frames=(5, 9))
    assert sorted(batch.captions) == [f"picture {letter}" for letter in "abcdefg"]
    assert batch.raw["image"].shape == (7, 3, 9, 16, 16)


@pytest.mark.parametrize(
    ("family", "name", "text", "message"),
    [
        ("sd", "prompts.txt", "\n \n", "has no prompts"),
        ("sd", "prompts.csv", "prompt\na\n", "is named like a table"),
        ("flux_kontext", "prompts.txt", "a\n", "each prompt needs its reference image"),
    ],
)
def test_a_prompt_file_that_cannot_serve_is_refused(read, tmp_path, family, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ShardtrainError, match=message):
        read("dmd2", family, prompt_file=tmp_path / name)
