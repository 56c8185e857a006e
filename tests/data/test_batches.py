"""From the stream to each rank's tensors."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from shardtrain.data.batches import Collator, updates
from shardtrain.data.sampling.buckets import nearest_bucket
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.distributed.dims import ParallelDims
from shardtrain.distributed.world import join
from shardtrain.utils.errors import ShardtrainError
from tests.data.colours import jsonl, png, write
from tests.support.fields import config_and_fields, mixture_of
from tests.support.models import noise_image, write_data
from tests.support.runs import column, train

BUCKETS = {"aspect_ratio_buckets": True, "bucket_step": 8}
SIZES = ((16, 16), (40, 9), (16, 16), (20, 17), (9, 40), (16, 16), (16, 16))


def stream_of(dataset, global_batch, **options):
    config, fields = config_and_fields(**options)
    return SampleStream(mixture_of(dataset, fields, config), [], 3, global_batch)


def collator(interpolation="lanczos"):
    return Collator(config_and_fields()[1], interpolation)


def alone(stream, positions, size):
    return updates(stream, collator(), positions, size, ParallelDims(1), join())


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("mixed"), 14, SIZES)


@pytest.mark.parametrize(
    ("size", "resolution", "bucket"),
    [
        ((3000, 3000), 1024, (1024, 1024)),
        ((1920, 1080), 1024, (1344, 768)),
        ((3000, 4000), 1024, (896, 1152)),
        ((9000, 100), 512, (1024, 256)),
        ((700, 700), 1000, (960, 960)),
    ],
)
def test_usual_shapes(size, resolution, bucket):
    assert nearest_bucket(size, resolution, 64) == bucket


@given(st.tuples(st.integers(1, 5000), st.integers(1, 5000)), st.integers(64, 2048), st.sampled_from([8, 32, 64]))
def test_buckets_fit_the_step_and_the_area(size, resolution, step):
    width, height = nearest_bucket(size, resolution, step)
    assert width % step == height % step == 0
    assert 0 < width * height <= resolution**2
    assert (width - height) * (size[0] - size[1]) >= 0


def test_every_image_has_a_bucket(load, mixed):
    counts = {bucket.size: len(items) for bucket, items in load(mixed, **BUCKETS).buckets.items()}
    assert counts == {(8, 32): 2, (16, 16): 10, (32, 8): 2}


@pytest.mark.parametrize("buckets", [{}, BUCKETS], ids=["square", "buckets"])
def test_crop_and_flip_are_alike_for_an_image_and_its_conditioning(load, tmp_path, buckets):
    """The conditioning image is the negative, at twice the size."""
    width, height = (40, 8) if buckets else (24, 16)
    original = np.asarray(noise_image(0, (width, height)))
    Image.fromarray(original).save(tmp_path / "a.png")
    Image.fromarray((255 - original).repeat(2, 0).repeat(2, 1)).save(tmp_path / "b.png")
    write(tmp_path, {"metadata.jsonl": jsonl([{"image": "a.png", "conditioning_image": "b.png", "text": "a"}])})
    visits = stream_of(load(tmp_path, **buckets), 1, center_crop=False, random_flip=True).visits(range(150))
    batch = collator("nearest")(visits, 150)
    torch.testing.assert_close(batch.raw["conditioning"], 1 - batch.raw["image"])
    for visit, pixels, geometry in zip(visits, batch.raw["image"], batch.geometry.int().tolist(), strict=True):
        left = visit.image.frame.corner[0]
        assert geometry == [height, width, 0, left, height, width - 8]
        expected = (original[:, ::-1] if visit.image.frame.flip else original)[:, left : left + width - 8]
        np.testing.assert_allclose(pixels.permute(1, 2, 0), expected / 255, atol=1e-6)
    assert len({(visit.image.frame.corner, visit.image.frame.flip) for visit in visits}) == 2 * 9


def test_caption_choice_and_dropout(load, tmp_path):
    write(tmp_path, {"a.png": png(), "metadata.jsonl": jsonl([{"image": "a.png", "text": ["a", "b", "c"]}])})
    visits = stream_of(load(tmp_path, pairs=False), 1, pairs=False, proportion_empty_prompts=0.25).visits(range(2000))
    shares = {caption: count / 2000 for caption, count in Counter(visit.values["caption"] for visit in visits).items()}
    assert shares == pytest.approx(dict.fromkeys(["", "a", "b", "c"], 0.25), abs=0.04)
    assert len({visit.seed for visit in visits}) == 2000


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kept=st.tuples(st.integers(1, 2), st.integers(1, 10), st.integers(0, 2)),
    layout=st.tuples(st.integers(1, 4), st.integers(1, 2), st.integers(1, 3)),
    resumed_at=st.integers(0, 6),
    context=st.integers(1, 2),
)
def test_ranks_share_out_what_one_rank_would_see(load, pool, mixed, kept, layout, resumed_at, context):
    """`updates` has no collective in it, so one process can take each rank's part in turn."""
    dataset = load(mixed, **BUCKETS)
    buckets = zip(dataset.buckets.values(), kept, strict=True)
    dataset = dataset.without(items.row(index) for items, count in buckets for index in range(count, len(items)))
    (ranks, accumulation, size), total = layout, math.prod(layout)

    stream, end = stream_of(dataset, total, center_crop=False, random_flip=True), (resumed_at + 2) * total
    dims, positions = ParallelDims(ranks * context, context=context), range(resumed_at * total, end)
    parts = [
        list(updates(stream, collator(), positions, size, dims, replace(join(), rank=rank)))
        for rank in range(dims.ranks)
    ]
    seeds = [[batch.seeds for update in part for batch in update] for part in parts]
    assert seeds[::context] == seeds[context - 1 :: context], "the ranks of a context group share their samples"
    for (whole,), *by_rank in zip(list(alone(stream, range(end), total))[resumed_at:], *parts[::context], strict=True):
        assert {len(update) for update in by_rank} == {accumulation}
        pieces = [batch for forward in zip(*by_rank, strict=True) for batch in forward]
        assert [seed for batch in pieces for seed in batch.seeds] == whole.seeds
        assert [caption for batch in pieces for caption in batch.raw["caption"]] == whole.raw["caption"]
        assert torch.equal(torch.cat([batch.raw["image"] for batch in pieces]), whole.raw["image"])


def test_resuming_in_the_second_epoch_decodes_only_what_is_left(load, pool, data, monkeypatch):
    load(data)
    decoded, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file, **options: decoded.append(file.getvalue()) or real(file, **options))
    stream = stream_of(load(data), 2)
    assert len(list(alone(stream, range(10, 14), 2))) == 2
    left = [visit.values[name].picture for visit in stream.visits(range(10, 14)) for name in ("image", "conditioning")]
    assert sorted(decoded) == sorted(picture.picture.read() for picture in left)


def test_an_image_that_vanishes_during_the_run_is_named(load, pool, tmp_path):
    stream = stream_of(load(write_data(tmp_path, 1)), 1)
    (tmp_path / "edges/0.png").unlink()
    with pytest.raises(ShardtrainError, match=r'"edges/0.png" not found, though it was sound at the start'):
        next(alone(stream, range(1), 1))


@pytest.mark.full
def test_buckets_smaller_than_the_batch_train_alike_on_one_rank_and_on_three(job, mixed, tmp_path):
    job = {**job, **BUCKETS, "train_data_dir": mixed, "center_crop": False, "random_flip": True, "max_train_steps": 4}
    assert "2 at 8w x 32h, 10 at 16w x 16h, 2 at 32w x 8h" in train({**job, "train_batch_size": 1}, ranks=3)
    train({**job, "train_batch_size": 3, "output_dir": tmp_path / "alone"}, ranks=1)
    assert column(job["output_dir"], "loss") == pytest.approx(column(tmp_path / "alone", "loss"), rel=1e-4)
