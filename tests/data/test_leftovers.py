"""What lies beside the images is neither trained on nor dropped in silence."""

import pytest

from shardtrain.data.dataset import load_class_images
from shardtrain.utils.files import is_lfs_pointer
from tests.data.colours import POINTER, png, seen, tar, write
from tests.support.fields import config_and_fields

OWN = {"a.png": png(1), "a.txt": "a"}
ONLY_OWN = [(1, None, ("a",))]


@pytest.mark.parametrize(
    "name",
    [
        *("a-masklabel.png", "a-condlabel.png", "_controls/a.depth.jpg", "_latent_cache/a_x.safetensors"),
        *("a_0512x0512_sdxl.npz", "metadata_cache.json", "aspect_ratio_bucket_indices_x.json", "dataset_info.json"),
        *("cache/flux/metadata/grouping_keys.json", "masks/a.png", "Thumbnails/a.jpg", "#recycle/b.png"),
        *(".b.png", "b.mp4", "b.CR2", "more.zip"),
    ],
)
def test_what_is_passed_over_is_said_once(load, said, tmp_path, name):
    assert seen(load(write(tmp_path, OWN | {name: png(9)}), pairs=False)) == ONLY_OWN
    assert said().count(f'"{name}"') == 1


@pytest.mark.parametrize(
    ("names", "is_doubtful"),
    [
        (["man.png", "man_mask.png"], True),
        (["hats/1.png", "masks/1.png"], True),
        (["1.png", "masks/1.png", "masks/2.png"], True),
        (["1.png", "masks/1.png", "masks/1.txt"], True),
        (["img/1_a/1.png", "reg/1_a/1.png"], True),
        (["masks/venice.png", "gas_mask.png", "thumbs/up.png", "cache/a.png", "_controls/dial.png"], False),
    ],
)
def test_pictures_that_may_be_the_users_own_are_kept(load, said, tmp_path, names, is_doubtful):
    dataset = load(write(tmp_path, dict.fromkeys(names, png())), pairs=False, captions=())
    assert len(dataset) == sum(name.endswith(".png") for name in names)
    assert ("is trained on as a picture" in said()) == is_doubtful


def test_masks_serve_as_conditioning_images_when_asked_for(load, tmp_path):
    write(tmp_path, OWN | {"masks/a.png": png(green=7)})
    assert seen(load(tmp_path, conditioning_data_dir=tmp_path / "masks")) == [(1, 7, ("a",))]


def test_masks_are_not_class_images(pool, said, tmp_path):
    write(tmp_path, {"a.png": png(), "a-masklabel.png": png()})
    config, fields = config_and_fields(pairs=False, class_data_dir=tmp_path)
    assert [item.image.picture.name for item in load_class_images(config, fields, pool)] == ["a.png"]
    assert '"a-masklabel.png"' in said()


@pytest.mark.parametrize("flag", ["source", "dataset_name"])
@pytest.mark.parametrize("files", [{"00000.tar": tar(OWN)}, {f"00000/{name}": OWN[name] for name in OWN}])
def test_the_index_of_img2dataset_is_not_the_data(load, said, tmp_path, files, flag):
    write(tmp_path, files | {"00000.parquet": b"PAR1", "00000_stats.json": "{}"})
    assert seen(load(pairs=False, **{flag: tmp_path})) == ONLY_OWN
    assert '"00000.parquet" and 1 more' in said()


def test_a_table_among_images_is_pointed_out(load, said, tmp_path):
    write(tmp_path, OWN | {"b.png": png(), "b.txt": "b", "scores.parquet": b"PAR1"})
    assert len(load(tmp_path, pairs=False)) == 2
    assert "scores.parquet is not read, but the images are" in said()


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["train/a.png", "car/a.png", "b.png"], {}, 'beside train/, which is taken for the data: "b.png" and 1 more'),
        (["images/a.png", "conditioning/a.png", "more/a.png"], {}, 'which is taken for the data: "more"'),
        (["a.png", "conditioning/a.png"], {}, 'which this run does not use: "conditioning"'),
        (["cats/a.png", "cats/metadata.jsonl"], {}, "metadata.jsonl is not read from a subfolder"),
        (["a.png"], {"caption_column": "long"}, "--caption_column has no effect"),
    ],
)
def test_other_input_that_is_not_used(load, said, tmp_path, names, settings, message):
    assert len(load(write(tmp_path, dict.fromkeys(names, png())), pairs=False, default_caption="", **settings)) == 1
    assert message in said()


@pytest.mark.parametrize("name", ["a.png", "a.txt", "metadata.jsonl", "metadata.csv", "0.tar"])
def test_lfs_pointers_are_named(refusal, tmp_path, name):
    write(tmp_path, ({} if name == "0.tar" else OWN) | {name: POINTER})
    assert f"{name} is a Git LFS pointer" in refusal(tmp_path, pairs=False).replace('"', "")
    assert [path.name for path in (tmp_path, *tmp_path.iterdir()) if is_lfs_pointer(path)] == [name]
