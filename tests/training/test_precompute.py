"""Encoding once: what is stored, when it is rebuilt, what `auto` chooses, and long or broken runs."""

import logging
import os
import shutil
import signal
import sys
import time
import weakref
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from shardtrain.data import encodings
from shardtrain.data.batches import Precomputed, collate
from shardtrain.data.dataset import load_class_images, load_dataset
from shardtrain.data.stream import SampleStream
from shardtrain.data.workers import Workers
from shardtrain.families.family import Family
from shardtrain.methods.recipe import make_blueprints
from shardtrain.planning.layout import Layout
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.log import log
from shardtrain.runtime.stop import StopRequest
from shardtrain.runtime.world import join, leave
from shardtrain.training import precompute as precompute_module
from shardtrain.training.models import ModelSet
from shardtrain.training.precompute import plan_encodings, precompute
from tests.support.cells import cell_settings
from tests.support.inprocess import method_for
from tests.support.models import noise_image, write_data
from tests.support.runs import assert_identical, assert_same_training, column, start, stored, stored_group, train


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    world = join()
    yield Workers(world, StopRequest(world.channel, tmp_path_factory.mktemp("stop") / "STOP"))
    leave()


def entries(store):
    """How many images and captions a folder of stores has, read with nothing but safetensors."""
    fields = Counter(name.partition(".")[2] for path in store.glob("*/*.safetensors") for name in load_file(path))
    images = fields.pop("mean", 0)
    fields.pop("std", None)
    return images, max(fields.values(), default=0)


@pytest.fixture
def run(base, data, workers, tmp_path, caplog, monkeypatch):
    """Precompute in this process. The result says how many images and captions were added, and what was said."""
    monkeypatch.setattr(log, "propagate", True)
    store = tmp_path / "store"

    def precomputed(samples=1000, **settings):
        usual = {"pretrained_model_name_or_path": base("sd"), "train_data_dir": data, "precompute": "on"}
        method = method_for({**usual, "precompute_dir": store, **settings})
        layout = Layout("none", False)
        models = ModelSet(method.family, make_blueprints(method), layout, workers.world, workers.stop)
        config = method.config
        class_items = load_class_images(config, workers) if config.with_prior_preservation else []
        stream = SampleStream(load_dataset(config, method.needs(), workers), class_items, config, 2)
        before = entries(store)
        caplog.clear()
        with caplog.at_level(logging.INFO, log.name):
            stores = precompute(
                plan_encodings(method.family, models.trained, stream, samples, workers), models, workers
            )
        added = tuple(now - then for now, then in zip(entries(store), before, strict=True))
        return SimpleNamespace(stores=stores, stream=stream, models=models, added=added, said=caplog.text)

    return precomputed


@torch.no_grad()
def assert_pairs_hold(result, model, folder):
    """Over three shuffled epochs, against the stock pipeline."""
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(model)
    for visit in result.stream.visits(range(21)):
        batch = collate([visit], 1, "bilinear", result.stores)
        image = Image.open(folder / visit.item.image.picture.name).resize(visit.frame.size, Image.Resampling.BILINEAR)
        pixels = torch.tensor(np.array(ImageOps.mirror(image) if visit.frame.flip else image)).permute(2, 0, 1)
        latents = pipeline.vae.encode(pixels[None] / 127.5 - 1).latent_dist
        torch.testing.assert_close(batch.images, {"mean": latents.mean, "std": latents.std})
        (text,) = batch.text.values()
        torch.testing.assert_close(text, pipeline.encode_prompt(visit.caption, "cpu", 1, False)[0])


def test_pairs_hold_with_buckets_flips_and_dropped_captions(run, base, tmp_path):
    folder = write_data(tmp_path / "data", sizes=((16, 16), (32, 8)))
    options = {"aspect_ratio_buckets": True, "bucket_step": 8, "random_flip": True, "proportion_empty_prompts": 0.4}
    result = run(train_data_dir=folder, **options)
    assert result.added == (14, 8)
    assert "" in {visit.caption for visit in result.stream.visits(range(21))}
    assert_pairs_hold(result, base("sd"), folder)


def test_images_go_in_full_batches_and_their_bits_do_not_depend_on_their_company(run, tmp_path, monkeypatch):
    def stored_in(folder):
        return {name: tensor for path in folder.glob("*/*.safetensors") for name, tensor in load_file(path).items()}

    batches, encode = [], Family.encode_pixels
    monkeypatch.setattr(Family, "encode_pixels", lambda *args: batches.append(len(args[-1])) or encode(*args))
    folder = write_data(tmp_path / "data", 11)
    run(train_data_dir=folder, precompute_dir=tmp_path / "at once")
    assert batches == [8, 8]
    for samples in (1, 4, 11):
        run(train_data_dir=folder, max_train_samples=samples)
    assert_identical(stored_in(tmp_path / "store"), stored_in(tmp_path / "at once"))


def test_class_images_are_encoded_in_every_bucket(run, data, tmp_path):
    folder = write_data(tmp_path / "data", 2, sizes=((16, 16), (32, 8)))
    prior = {"with_prior_preservation": True, "class_data_dir": data / "edges", "class_prompt": "a thing"}
    shapes = {"aspect_ratio_buckets": True, "bucket_step": 8, "center_crop": True}
    result = run(method="lora", train_data_dir=folder, **prior, **shapes)
    assert result.added == (2 + 2 * 7, 4)
    batch = collate(result.stream.visits(range(2, 4)), 2, "lanczos", result.stores)
    assert batch.images["mean"].shape == (4, 4, 4, 16)


def nudge_keeping_size_and_date(path):
    status = path.stat()
    save_file({name: tensor * 1.01 for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def test_only_stale_entries_are_rebuilt(run, base, tmp_path):
    assert run().added == (7, 8)
    model, folder = shutil.copytree(base("sd"), tmp_path / "model"), write_data(tmp_path / "data")
    settings = {"pretrained_model_name_or_path": model, "train_data_dir": folder}
    assert run(**settings, seed=5).added == (0, 0)

    metadata = folder / "metadata.jsonl"
    metadata.write_text(metadata.read_text().replace("picture c", "another"))
    assert run(**settings).added == (0, 1)
    noise_image(99).save(folder / "images/4.png")
    assert run(**settings).added == (1, 0)
    nudge_keeping_size_and_date(model / "vae/diffusion_pytorch_model.safetensors")
    assert run(**settings).added == (7, 0)
    nudge_keeping_size_and_date(model / "text_encoder/model.safetensors")
    assert run(**settings).added == (0, 8)
    assert run(**settings, image_interpolation_mode="nearest").added == (7, 0)
    assert run(**settings, mixed_precision="bf16").added == (7, 8)
    result = run(**settings, resolution=8)
    assert result.added == (7, 0)
    assert_pairs_hold(result, model, folder)


def test_a_damaged_file_is_rebuilt_and_a_dead_jobs_leavings_are_removed(run):
    result = run()
    folder = result.stores.images.folder
    (path,) = folder.iterdir()
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ShardtrainError, match="cut short"):
        collate(result.stream.visits(range(7)), 7, "lanczos", result.stores)
    (visit,) = result.stream.visits(range(1))
    assert encodings.picture_key(visit.item.image, visit.frame) not in encodings.EncodingStore(folder)

    path.unlink()
    old, recent = folder / ".incomplete-old", folder / ".incomplete-recent"
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    assert run().added == (7, 0)
    assert (old.exists(), recent.exists()) == (False, True)


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "flux"])
def test_two_files_within_the_estimate_and_no_encoder_left(run, base, data, tmp_path, monkeypatch, family):
    modules, real = [], ModelSet.unload

    def unload(models, names):
        modules.extend(weakref.ref(models.loaded[name]) for name in names)
        real(models, names)

    monkeypatch.setattr(ModelSet, "unload", unload)
    settings = cell_settings(family, "controlnet", base, data)
    result = run(**settings)
    assert result.added == (14 if result.models.family.encodes_conditioning else 7, 8)
    assert result.models.loaded == {}
    assert [module() for module in modules] == [None] * len(result.models.family.encoders)

    files = list((tmp_path / "store").glob("*/*"))
    assert len(files) == 2
    written = sum(tensor.nbytes for path in files for tensor in load_file(path).values())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=written - 1))
    with pytest.raises(ShardtrainError, match=r"they need .* free; see --precompute_dir"):
        run(**settings, precompute_dir=tmp_path / "full")
    assert list((tmp_path / "full").iterdir()) == []


def test_a_full_disk_stops_auto_only_from_adding(run, monkeypatch, tmp_path):
    run()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert "captions yes (0 of 8 to encode); images yes (0 of 7 to encode)" in run(precompute="auto").said
    result = run(precompute="auto", precompute_dir=tmp_path / "other")
    assert result.stores == Precomputed()
    assert "images no (they need" in result.said


@pytest.mark.parametrize(
    ("settings", "added", "said"),
    [
        ({}, (7, 8), "images yes (7 of 7 to encode"),
        ({"center_crop": False}, (7, 8), "images yes"),
        ({"center_crop": False, "wide": True}, (0, 8), "images no (crops are random"),
        ({"method": "lora", "train_text_encoder": True}, (7, 0), "captions no (a text encoder is being trained)"),
        ({"method": "textual_inversion", "placeholder_token": "<a>", "initializer_token": "a"}, (14, 0), "captions no"),
        ({"samples": 8}, (0, 0), "images no (this run is too short"),
        ({"samples": 8, "method": "lora", "instance_prompt": "a toy"}, (0, 2), "captions yes"),
        ({"precompute_dir": "/dev/null/store"}, (0, 0), "images no (cannot write to /dev/null/store"),
    ],
)
def test_what_auto_chooses_and_says(run, tmp_path, settings, added, said):
    settings = dict(settings)
    if settings.pop("wide", False):
        settings["train_data_dir"] = write_data(tmp_path / "data", sizes=((16, 16), (24, 16)))
    result = run(precompute="auto", **settings)
    assert result.added == added
    assert (result.stores.images is not None, result.stores.captions is not None) == tuple(map(bool, added))
    assert said in result.said


def test_on_is_refused_before_any_work_where_it_cannot_be_honoured(run, base, tmp_path):
    with pytest.raises(ShardtrainError, match="not possible for images: crops are random"):
        run(train_data_dir=write_data(tmp_path / "data", sizes=((24, 16),)), center_crop=False)
    assert entries(tmp_path / "store") == (0, 0)
    with pytest.raises(ShardtrainError, match="no encoders"):
        run(pretrained_model_name_or_path=base("unconditional"), method="full")


def before_each_image(action):
    """For `start(before=...)`: calls `action(rank, number)` as a rank is about to encode an image."""

    def plant(rank):
        real, done = Family.encode_pixels, []

        def encode_pixels(*arguments):
            action(rank, len(done))
            done.append(None)
            return real(*arguments)

        Family.encode_pixels = encode_pixels
        encodings._FILE_SECONDS, precompute_module._IMAGES_AT_ONCE = 0, 1
        sys.stderr.isatty = lambda: True  # A log file gets a line of progress only every half minute.

    return plant


def test_uneven_ranks_a_kill_and_a_stop_end_with_the_result_of_a_plain_run(job, tmp_path):
    store, plain = tmp_path / "store", tmp_path / "plain"
    job = {**job, "random_flip": True, "proportion_empty_prompts": 0.3, "checkpointing_steps": 1}
    train({**job, "output_dir": plain})
    job |= {"precompute": "on", "precompute_dir": store}

    def kill(rank, number):
        if number == 2:
            os.kill(os.getpid(), signal.SIGKILL if rank == 0 else signal.SIGSTOP)

    with start(job, before=before_each_image(kill)) as killed:
        killed.wait_until(lambda: not killed.processes[0].is_alive() and entries(store)[0] == 4)

    def stop(rank, number):
        os.kill(os.getpid(), signal.SIGTERM)

    assert "images yes (10 of 14" in train(job, before=before_each_image(stop))
    assert entries(store) == (6, 8)

    def dawdle(rank, number):
        # The process group's own limit is a minute longer than the watchdog's.
        torch.distributed.group.WORLD.set_timeout(timedelta(seconds=8))
        time.sleep(2.5 if rank == 0 else 0)

    output = train({**job, "timeout_seconds": 8}, before=before_each_image(dawdle))
    assert "captions yes (0 of 8 to encode); images yes (8 of 14" in output
    assert "encoding images: " in output
    assert "text_encoder (frozen)" not in output
    assert entries(store) == (14, 8)
    run = job["output_dir"]
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=1e-5)
    assert_same_training(
        *(stored_group(path) for path in (run / "checkpoint-3", plain / "checkpoint-3", plain / "checkpoint-1"))
    )

    again = tmp_path / "again"
    assert "vae (frozen)" not in train({**job, "output_dir": again, "dataloader_num_workers": 1})
    assert_identical(stored(again / "checkpoint-3"), stored(run / "checkpoint-3"))
