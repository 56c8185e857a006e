"""Folders like 30_cat/, with and without --folder_repeats."""

from collections import Counter

import pytest

from shardtrain.data.sampling.stream import SampleStream
from shardtrain.training.evaluation.held_out import hold_out
from shardtrain.utils.errors import ShardtrainError
from tests.data.colours import jsonl, png, tar, write
from tests.support.fields import config_and_fields, mixture_of

COUNTS = {"30_cat/a.png": 30, "30_cat/2024_trip/b.png": 30, "1_dog/c.png": 1, "more/2_owl/d.png": 2, "5_e.png": 1}
PLAIN = {"pairs": False, "captions": ("a",)}
FILES = {name: png(number) for number, name in enumerate(COUNTS)}


def uses(dataset):
    return Counter(item.image.picture.name for items in dataset.buckets.values() for item in items)


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "7_data", FILES)


def test_each_image_is_visited_as_often_as_its_folder_says(load, said, folder):
    dataset = load(write(folder, {"0_off/f.png": png()}), folder_repeats=True, **PLAIN)
    config, fields = config_and_fields(**PLAIN)
    visits = SampleStream(mixture_of(dataset, fields, config), [], 0, 1).visits(range(len(dataset)))
    assert Counter(visit.image.picture.picture.name for visit in visits) == COUNTS
    assert mixture_of(dataset, fields, config).summary() == "5 samples, 64 with repeats (64 at 16w x 16h)"
    assert said() == "Repeats: 0_off/ x0, 1_dog/ x1, 30_cat/ x30, 2_owl/ x2; 1 in no such folder x1"


def test_folders_in_metadata_and_in_shards(load, folder, tmp_path):
    write(folder, {"metadata.jsonl": jsonl({"image": str(folder / name)} for name in COUNTS)})
    assert list(uses(load(folder, folder_repeats=True, **PLAIN)).values()) == list(COUNTS.values())
    assert uses(load(write(tmp_path / "shards", {"0.tar": tar(FILES)}), folder_repeats=True, **PLAIN)) == COUNTS


def test_without_the_flag_there_is_only_a_note(load, said, folder, tmp_path):
    assert uses(load(folder, **PLAIN)) == dict.fromkeys(COUNTS, 1)
    assert "in 30_cat/, 2_owl/ are repeats, as in kohya's scripts, pass --folder_repeats" in said()
    load(write(tmp_path / "other", {"2024_trip/a.png": png(), "1_dog/b.png": png()}), **PLAIN)
    assert said() == ""


def test_the_flag_is_refused_where_it_cannot_apply(refusal, folder):
    assert "no image is in a folder like 10_name/" in refusal(folder / "1_dog", folder_repeats=True, **PLAIN)
    assert "2,024 times, and the limit is 1,000" in refusal(folder / "30_cat", folder_repeats=True, **PLAIN)


@pytest.mark.parametrize("seed", range(3))
def test_subsets_and_held_out_samples_take_whole_images(load, folder, seed):
    subset = uses(load(folder, max_train_samples=2, seed=seed, **PLAIN))
    repeated = uses(load(folder, max_train_samples=2, seed=seed, folder_repeats=True, **PLAIN))
    assert repeated == {name: COUNTS[name] for name in subset}

    config, fields = config_and_fields(**PLAIN)
    mixture = mixture_of(load(folder, folder_repeats=True, **PLAIN), fields, config)
    kept, visits = hold_out(mixture, 2, seed)
    held = {visit.image.picture.picture.name for visit in visits}
    assert len(held) == 2
    assert visits == hold_out(mixture_of(load(folder, **PLAIN), fields, config), 2, seed)[1]
    assert uses(kept.sources[0].dataset) == {name: count for name, count in COUNTS.items() if name not in held}
    with pytest.raises(ShardtrainError, match="none of the 5 samples"):
        hold_out(mixture, 5, seed)
