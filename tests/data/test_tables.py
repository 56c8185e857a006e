"""Data sets of the `datasets` library, from local files."""

import datasets
import pytest
from pyarrow.parquet import write_table

from shardtrain.utils.errors import ShardtrainError
from tests.data.colours import CAPTIONS, EXPECTED, POINTER, bmp, pictures, png, rewrite, rows, seen, trained_on, write
from tests.support.runs import column, train


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


def embedded(first=0, **columns):
    table = datasets.Dataset.from_dict(
        {
            "image": [{"bytes": png(red=first + n), "path": None} for n in range(5)],
            "conditioning_image": [{"bytes": png(green=n), "path": "gone.png"} for n in range(5)],
            "text": CAPTIONS,
            **columns,
        }
    )
    return table.cast_column("image", datasets.Image()).cast_column("conditioning_image", datasets.Image())


def test_a_parquet_file(load, tmp_path):
    embedded().to_parquet(tmp_path / "all.parquet")
    assert seen(load(dataset_name=tmp_path / "all.parquet")) == EXPECTED


def test_a_copy_of_a_hub_repository_gives_its_train_split(load, tmp_path):
    for index in range(2):
        embedded().shard(2, index).to_parquet(tmp_path / f"data/train-0000{index}-of-00002.parquet")
    embedded(first=50).to_parquet(tmp_path / "data/test-00000-of-00001.parquet")
    assert seen(load(dataset_name=tmp_path)) == seen(load(tmp_path)) == EXPECTED


def test_a_configuration_of_a_repository(load, refusal, tmp_path):
    embedded(first=50).to_parquet(tmp_path / "large/train.parquet")
    embedded().to_parquet(tmp_path / "small/train.parquet")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/*.parquet\n" for name in ("large", "small"))
    write(tmp_path, {"README.md": f"---\nconfigs:\n{configs}---\n"})
    assert seen(load(dataset_name=tmp_path, dataset_config_name="small")) == EXPECTED
    assert "['large', 'small']" in refusal(dataset_name=tmp_path)


def test_save_to_disk(load, refusal, tmp_path):
    embedded().save_to_disk(tmp_path / "one", num_shards=3)
    datasets.DatasetDict(test=embedded(first=50), train=embedded()).save_to_disk(tmp_path / "splits")
    datasets.DatasetDict(test=embedded()).save_to_disk(tmp_path / "other")
    assert seen(load(dataset_name=tmp_path / "one")) == seen(load(tmp_path / "splits")) == EXPECTED
    assert 'no "train" split, only test' in refusal(dataset_name=tmp_path / "other")


def test_a_change_to_any_shard_is_noticed(load, tmp_path):
    embedded().save_to_disk(tmp_path / "a", num_shards=3)
    embedded(first=50).save_to_disk(tmp_path / "b", num_shards=3)
    before = load(tmp_path / "a").fingerprint
    middle = "data-00001-of-00003.arrow"
    (tmp_path / "b" / middle).replace(tmp_path / "a" / middle)
    assert load(tmp_path / "a").fingerprint != before


def test_columns_of_paths_and_of_bytes(load, tmp_path):
    records = [{**row, "image": png(red=n)} for n, row in enumerate(rows("image"))]
    datasets.Dataset.from_list(records).to_parquet(write(tmp_path, pictures()) / "all.parquet")
    assert seen(load(dataset_name=tmp_path / "all.parquet")) == EXPECTED


def test_an_image_that_the_table_only_points_to_is_watched_itself(load, tmp_path):
    write(tmp_path, {"a.png": png(1)})
    table = datasets.Dataset.from_list([{"image": {"bytes": None, "path": "a.png"}, "text": "a"}])
    table.to_parquet(tmp_path / "all.parquet")
    before = load(dataset_name=tmp_path / "all.parquet", pairs=False).fingerprint
    write(tmp_path, {"a.png": png(2, size=(20, 20))})
    assert load(dataset_name=tmp_path / "all.parquet", pairs=False).fingerprint != before


def test_lists_of_captions_and_class_labels(load, tmp_path):
    table = embedded(text=[[caption, "b"] for caption in CAPTIONS], label=[0, 1, 1, 0, 1])
    table.cast_column("label", datasets.ClassLabel(names=["cat", "dog"])).save_to_disk(tmp_path)
    assert [sample[2] for sample in seen(load(tmp_path))] == [(caption, "b") for caption in CAPTIONS]
    assert [sample[2][0] for sample in seen(load(tmp_path, caption_column="label"))][:3] == ["cat", "dog", "dog"]


def test_bad_cells_and_columns(refusal, tmp_path):
    images = [
        {"bytes": png(), "path": None},
        None,
        {"bytes": b"junk", "path": None},
        *[{"bytes": png(), "path": None}] * 2,
    ]
    embedded(image=images, text=["a", "b", "c", None, "e"], width=[1] * 5).to_parquet(tmp_path / "all.parquet")
    message = refusal(dataset_name=tmp_path / "all.parquet")
    for part in ("3 problems", "row 2: no image", 'row 3: image "image" is not an image', "row 4: no caption"):
        assert part in message
    assert '"width" holds int64' in refusal(dataset_name=tmp_path / "all.parquet", image_column="width")


def test_what_cannot_be_loaded(refusal, tmp_path):
    write(tmp_path, {"cut.parquet": b"PAR1 and no more"})
    assert "cut.parquet cannot be loaded" in refusal(dataset_name=tmp_path / "cut.parquet")
    assert "no such file or folder" in refusal(dataset_name=tmp_path / "absent")


@pytest.mark.full
def test_two_ranks_with_loader_workers_train_from_parquet(job, tmp_path):
    embedded().to_parquet(tmp_path / "all.parquet")
    source = {"train_data_dir": None, "dataset_name": tmp_path / "all.parquet", "cache_dir": tmp_path / "cache"}
    output = train({**job, **source, "max_train_steps": 2, "dataloader_num_workers": 1}, env={"HF_HUB_OFFLINE": 1})
    assert "5 samples" in output
    assert column(job["output_dir"], "step") == [1, 2]


def bitmaps(*reds):
    return datasets.Dataset.from_dict({"image": list(map(bmp, reds)), "text": [f"red {red}" for red in reds]})


def test_a_table_that_is_rewritten_during_the_run(load, tmp_path):
    bitmaps(1, 2).save_to_disk(tmp_path, num_shards=2)
    dataset, (_, last) = load(tmp_path, pairs=False), sorted(tmp_path.glob("*.arrow"))
    rewrite(last, last.read_bytes().replace(bmp(2), bmp(3)))
    with pytest.raises(ShardtrainError, match=r'row 2: image "image" has changed'):
        trained_on(dataset)
    dataset = load(tmp_path, pairs=False)
    assert trained_on(dataset) == [(1, "red 1"), (3, "red 2")]
    last.write_bytes(b"")
    with pytest.raises(ShardtrainError, match=rf"row 2: .* rewritten \(.*{last.name}\)"):
        trained_on(dataset)


@pytest.mark.parametrize("source", ["data/train.parquet", "."])
def test_parquet_that_changes_between_starts_is_converted_again(load, tmp_path, source):
    path = tmp_path / "data/train.parquet"
    plain = {"compression": "none", "write_statistics": False}
    path.parent.mkdir()
    write_table(bitmaps(1).data.table, path, **plain)
    assert trained_on(load(dataset_name=tmp_path / source, pairs=False)) == [(1, "red 1")]
    rewrite(path, path.read_bytes().replace(bmp(1), bmp(2)).replace(b"red 1", b"red 2"))
    assert trained_on(load(dataset_name=tmp_path / source, pairs=False)) == [(2, "red 2")]


def test_the_parquet_files_that_img2dataset_writes_images_into(load, tmp_path):
    for shard in range(2):
        bitmaps(shard).rename_column("image", "jpg").to_parquet(tmp_path / f"0000{shard}.parquet")
        write(tmp_path, {f"0000{shard}_stats.json": '{"count": 1}'})
    assert trained_on(load(tmp_path, pairs=False, image_column="jpg")) == [(0, "red 0"), (1, "red 1")]


def test_lists_of_class_labels_and_unused_splits(load, said, tmp_path):
    labels = datasets.List(datasets.ClassLabel(names=["cat", "dog"]))
    table = embedded(text=[[1, 0]] * 5).cast_column("text", labels)
    datasets.DatasetDict(train=table, extra=table).save_to_disk(tmp_path)
    assert seen(load(tmp_path))[0][2] == ("dog", "cat")
    assert 'splits other than "train": "extra"' in said()


def test_a_pointer_in_place_of_a_table(refusal, tmp_path):
    write(tmp_path, {"data/train-00000-of-00001.parquet": POINTER})
    assert "00001.parquet is a Git LFS pointer" in refusal(tmp_path)
