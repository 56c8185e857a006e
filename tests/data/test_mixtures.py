"""Several sources in one run."""

import re
from collections import Counter

import pytest
import yaml

from shardtrain.commands.check_data import _fields_without_model
from shardtrain.config.parsing import read_yaml
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.training.evaluation.held_out import hold_out
from shardtrain.training.setup.settings import resolve_config
from shardtrain.training.setup.sources import load_mixture
from shardtrain.utils.errors import ShardtrainError
from tests.data.colours import jsonl, png, tar, write
from tests.support.runs import COMMON, assert_identical, assert_same_training, column, stored, stored_group, train


@pytest.fixture
def config(tmp_path):
    """`config(...)` is a YAML file of three kinds of source, with 8, 4 and 2 samples, and these settings for each."""
    write(tmp_path / "cats", {f"{n}.png": png(n) for n in range(8)})
    rows = jsonl({"photo": f"{n}.png", "about": "dog"} for n in range(4))
    write(tmp_path / "dogs", {f"{n}.png": png(100 + n, size=(48, 24)) for n in range(4)} | {"metadata.jsonl": rows})
    write(tmp_path, {"owls.tar": tar({"0.png": png(200), "0.txt": "owl", "1.png": png(201), "1.txt": "owl"})})

    def written(cats=(), dogs=(), owls=(), **settings):
        sources = [
            {"train_data_dir": str(tmp_path / "cats"), "default_caption": "cat", **dict(cats)},
            {
                "train_data_dir": str(tmp_path / "dogs"),
                "image_column": "photo",
                "caption-column": "about",
                **dict(dogs),
            },
            {"train_data_dir": str(tmp_path / "owls.tar"), **dict(owls)},
        ]
        (tmp_path / "mix.yaml").write_text(
            yaml.safe_dump({"method": "full", "resolution": 16, "datasets": sources, **settings}, sort_keys=False)
        )
        return tmp_path / "mix.yaml"

    return written


@pytest.fixture
def mixture(config, pool):
    def loaded(**settings):
        given = read_yaml(config(**settings))
        return load_mixture(resolve_config(given, None), None, _fields_without_model, 0, pool)

    return loaded


def drawn(mixture, count):
    return SampleStream(mixture, [], 0, 4).visits(range(count))


def test_repeats_count_in_the_epoch_and_sources_share_updates(mixture):
    mixed = mixture(owls={"repeats": 6})
    visits = drawn(mixed, len(mixed))
    assert Counter(visit.values["caption"] for visit in visits) == {"cat": 8, "dog": 4, "owl": 12}
    assert len({visit.values["caption"] for visit in visits[:4]}) == 3


def test_weights_are_shares_whatever_the_sizes_buckets_and_resolutions(mixture):
    dogs = {"weight": 0.3, "bucket_list": "16,32", "random_flip": True}
    mixed = mixture(cats={"weight": 0.1}, dogs=dogs, owls={"weight": 0.6, "resolution": [16, 32]})
    visits = drawn(mixed, 800)
    counts = Counter((visit.values["caption"], visit.image.frame.size) for visit in visits)
    assert counts == pytest.approx(
        {("cat", (16, 16)): 80, ("dog", (32, 16)): 240, ("owl", (16, 16)): 240, ("owl", (32, 32)): 240}, abs=4
    )
    assert {visit.values["caption"] for visit in visits if visit.image.frame.flip} == {"dog"}


def test_a_held_out_sample_is_trained_at_no_resolution(mixture):
    kept, held_out = hold_out(mixture(cats={"resolution": [16, 32]}), 6, 0)
    held, trained = ({visit.image.picture.facts.content for visit in visits} for visits in (held_out, drawn(kept, 200)))
    assert (len(held), len(trained), len(held | trained)) == (6, 8, 14)


def test_the_fingerprint_follows_the_shares(mixture):
    assert len({mixture(owls={"repeats": count}).fingerprint(2) for count in (1, 1, 2)}) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cats": {"weight": 1}}, "give every source a `weight`"),
        ({"cats": {"weight": 0}}, '"weight" in line 6: 0 is not more than 0'),
        ({"dogs": {"repeat": 2}}, '"repeat" in line 9 is no setting of a source (did you mean "repeats"?)'),
        ({"dogs": {"learning_rate": 1}}, "it is one for the whole run"),
        ({"owls": {"train_data_dir": None}}, "source 3 of `datasets`: no training data"),
        ({"owls": {"conditioning_data_dir": "."}}, "source 3 of `datasets` has conditioning images, so all must"),
        ({"owls": {"reference_data_dir": "."}}, "source 3 of `datasets` has reference images, so all must"),
        ({"train_data_dir": "more"}, "more is given beside `datasets`"),
        ({"datasets": ["cats"]}, "expected a list of sources"),
    ],
)
def test_mistakes_are_named(mixture, settings, message):
    with pytest.raises(ShardtrainError, match=re.escape(message)):
        mixture(**settings)


@pytest.mark.full
def test_a_mixture_trains_alike_on_any_ranks_and_resumes_from_its_record(config, base, tmp_path):
    path = config(cats={"resolution": [16, 24]}, owls={"repeats": 3, "random_flip": True}, center_crop=True)
    report = train({"config": path, "sheet": tmp_path / "sheet.png"}, ranks=1, command="check-data")
    assert re.findall(r"(\w+)(?:.tar)? at (\d+): ([\d.]+)%", report) == [
        ("cats", "16", "30.8"),
        ("cats", "24", "30.8"),
        ("dogs", "16", "15.4"),
        ("owls", "16", "23.1"),
    ]

    settings = {
        "config": path,
        "pretrained_model_name_or_path": base("sd"),
        "max_train_steps": 4,
        "checkpointing_steps": 1,
    }
    three, one = tmp_path / "three", tmp_path / "one"
    train({**settings, "output_dir": three, "precompute": "on", "precompute_dir": tmp_path / "store"}, ranks=3)
    train({**settings, "output_dir": one, "train_batch_size": 6}, ranks=1)
    assert column(three, "loss") == pytest.approx(column(one, "loss"), rel=1e-4)
    assert_same_training(*map(stored_group, (three / "checkpoint-4", one / "checkpoint-4", one / "checkpoint-1")))

    again = {
        "config": one / "run.yaml",
        "resume_from_checkpoint": one / "checkpoint-2",
        "output_dir": tmp_path / "again",
    }
    output = train({**dict.fromkeys(COMMON), **again}, ranks=1)
    assert "warning" not in output
    assert "datasets" not in output
    assert_identical(stored(tmp_path / "again/checkpoint-4"), stored(one / "checkpoint-4"))
