"""Encoding once: what is stored, when it is rebuilt, what `auto` chooses, and long or broken runs."""

import logging
import os
import re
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

from shardtrain.algorithms.supervised import Supervised
from shardtrain.cli import main
from shardtrain.data.batches import Collator
from shardtrain.data.dataset import load_class_images, load_dataset
from shardtrain.data.encodings import store as encoding_store
from shardtrain.data.index.records import as_keys
from shardtrain.data.sampling.buckets import usual_bucket
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.distributed.faults.stop import StopRequest
from shardtrain.distributed.world import join
from shardtrain.families.base.codecs import VaeCodec
from shardtrain.optim.adamw import AdamW
from shardtrain.planning.job import Job
from shardtrain.planning.layout import Layout
from shardtrain.planning.traces import Traces
from shardtrain.training.models import ModelSet
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup import precompute, precompute_plan
from shardtrain.training.setup.precompute_plan import plan_encodings
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log
from tests.data.colours import rewrite
from tests.support.fields import mixture_of
from tests.support.inprocess import config_and_method
from tests.support.models import noise_image, write_data
from tests.support.pairs import pair_settings
from tests.support.runs import assert_identical, assert_same_training, column, start, stored, stored_group, train
from tests.support.tiers import full


def entries(store):
    """How many images and captions a folder of stores has, read with nothing but safetensors."""
    fields = Counter(name.partition(".")[2] for path in store.glob("*/*.safetensors") for name in load_file(path))
    images = fields.pop("mean", 0)
    fields.pop("std", None)
    return images, max(fields.values(), default=0)


@pytest.fixture
def run(base, data, pool, tmp_path, caplog, monkeypatch):
    """Precompute in this process. The result says how many images and captions were added, and what was said."""
    monkeypatch.setattr(log, "propagate", True)
    store = tmp_path / "store"

    def precomputed(samples=1000, once_planned=lambda: None, **settings):
        usual = {"pretrained_model_name_or_path": base("sd"), "train_data_dir": data, "precompute": "on"}
        config, method = config_and_method({**usual, "precompute_dir": store, **settings})
        world, fields, seed = join(), method.fields, config.seed or 0
        job = Job(
            Supervised(method, config, 0), method.make_blueprints(), AdamW, [], usual_bucket(method.fields, config)
        )
        stop = StopRequest(world.channel, tmp_path / "STOP")
        class_items = load_class_images(config, fields, pool) if config.with_prior_preservation else []
        mixture = mixture_of(load_dataset(config, fields, seed, pool, skip_bad=False), fields, config)
        stream = SampleStream(mixture, class_items, seed, 2)
        before = entries(store)
        caplog.clear()
        with caplog.at_level(logging.INFO, log.name):
            plans = plan_encodings(Runtime(config, world, stop), job, stream, samples, Traces(job, config, pool))
        once_planned()
        models = ModelSet(Runtime(config, world, stop), method.family, job.blueprints, Layout("none", False))
        stores = precompute.fill_stores(Runtime(config, world, stop), models, plans)
        added = tuple(now - then for now, then in zip(entries(store), before, strict=True))
        collate = Collator(fields, "bilinear", stores)
        return SimpleNamespace(
            stores=stores, collate=collate, stream=stream, models=models, method=method, added=added, said=caplog.text
        )

    return precomputed


@torch.no_grad()
def assert_pairs_hold(result, model, folder):
    """Over three shuffled epochs, against the stock pipeline."""
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(model)
    for visit in result.stream.visits(range(21)):
        batch = result.collate([visit], 1)
        image = Image.open(folder / visit.image.picture.picture.name).resize(
            visit.image.frame.size, Image.Resampling.BILINEAR
        )
        pixels = torch.tensor(np.array(ImageOps.mirror(image) if visit.image.frame.flip else image)).permute(2, 0, 1)
        latents = pipeline.vae.encode(pixels[None] / 127.5 - 1).latent_dist
        torch.testing.assert_close(batch.encoded["image"], {"mean": latents.mean, "std": latents.std})
        (text,) = batch.encoded["caption"].values()
        torch.testing.assert_close(text, pipeline.encode_prompt(visit.values["caption"], "cpu", 1, False)[0])


def test_pairs_hold_with_buckets_flips_and_dropped_captions(run, base, tmp_path):
    folder = write_data(tmp_path / "data", sizes=((16, 16), (32, 8)))
    options = {"aspect_ratio_buckets": True, "bucket_step": 8, "random_flip": True, "proportion_empty_prompts": 0.4}
    result = run(train_data_dir=folder, **options)
    assert result.added == (14, 8)
    assert "" in {visit.values["caption"] for visit in result.stream.visits(range(21))}
    assert_pairs_hold(result, base("sd"), folder)


@pytest.mark.full
def test_images_go_in_full_batches_and_their_bits_do_not_depend_on_their_company(run, tmp_path, monkeypatch):
    def stored_in(folder):
        return {name: tensor for path in folder.glob("*/*.safetensors") for name, tensor in load_file(path).items()}

    batches, encode = [], VaeCodec.encode
    monkeypatch.setattr(VaeCodec, "encode", lambda *args: batches.append(len(args[-1])) or encode(*args))
    monkeypatch.setattr(precompute, "is_host", lambda device: False)  # The CPU takes one image at a time.
    folder = write_data(tmp_path / "data", 11)
    run(train_data_dir=folder, precompute_dir=tmp_path / "at once")
    assert batches == [1, 8, 8], "one traced image for the size of an encoding, and then full batches"
    for samples in (1, 4, 11):
        run(train_data_dir=folder, max_train_samples=samples)
    assert_identical(stored_in(tmp_path / "store"), stored_in(tmp_path / "at once"))


@pytest.mark.full
def test_class_images_are_encoded_in_every_bucket(run, data, tmp_path):
    folder = write_data(tmp_path / "data", 2, sizes=((16, 16), (32, 8)))
    prior = {"with_prior_preservation": True, "class_data_dir": data / "edges", "class_prompt": "a thing"}
    shapes = {"aspect_ratio_buckets": True, "bucket_step": 8, "center_crop": True}
    result = run(method="lora", train_data_dir=folder, **prior, **shapes)
    assert result.added == (2 + 2 * 7, 4)
    batch = result.collate(result.stream.visits(range(2, 4)), 2)
    assert batch.encoded["image"]["mean"].shape == (4, 4, 4, 16)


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
    folder = result.stores["images"].folder
    (path,) = folder.glob("*.safetensors")
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ShardtrainError, match=r"cannot be read.* it will be rebuilt"):
        result.collate(result.stream.visits(range(7)), 7)
    store = encoding_store.EncodingStore(folder)
    store.write_index()
    assert store.lacks(
        as_keys([encoding_store.encoding_key([visit.image]) for visit in result.stream.visits(range(7))])
    ).all()

    path.unlink()
    old, recent = folder / ".incomplete-old", folder / ".incomplete-recent"
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    assert run().added == (7, 0)
    assert (old.exists(), recent.exists()) == (False, True)


def zero_the_end(path):
    rewrite(path, path.read_bytes()[:-64] + bytes(64))


def test_damaged_data_is_rebuilt_at_the_start_and_sound_files_are_not_read_again(run, base, data, monkeypatch):
    folder = run().stores["images"].folder
    (damaged,) = folder.glob("*.safetensors")
    zero_the_end(damaged)
    result = run()
    assert f"will be encoded again: {damaged.name}" in result.said
    assert "images yes (7 of 7" in result.said
    assert_pairs_hold(result, base("sd"), data)

    read, real = [], encoding_store._read
    monkeypatch.setattr(encoding_store, "_read", lambda path, *rest: read.append(path) or real(path, *rest))
    shutil.rmtree(folder / "verified")
    assert [run().added, run().added] == [(0, 0)] * 2
    assert read == list(folder.glob("*.safetensors"))


@pytest.mark.full
def test_damage_that_leaves_no_trace_stops_the_run_and_the_next_start_rebuilds_it(run, monkeypatch):
    monkeypatch.setattr(encoding_store, "version", lambda status: "")
    result = run()
    (path,) = result.stores["captions"].folder.glob("*.safetensors")
    content = bytearray(path.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1
    rewrite(path, content)
    with pytest.raises(ShardtrainError, match=rf"{path.name}: cannot be read \(its data does not match"):
        result.stores["captions"].batch([name.partition(".")[0] for name in load_file(path)])
    assert "captions yes (8 of 8" in run().said


@pytest.mark.full
def test_a_store_without_checksums_is_encoded_again(run):
    (path,) = run().stores["images"].folder.glob("*.safetensors")
    save_file({name: tensor * 0 for name, tensor in load_file(path).items()}, path)
    assert run().added == (7, 0)


@pytest.mark.full
def test_what_is_replaced_before_its_encoding_does_not_reach_the_store(run, base, tmp_path):
    model, folder = shutil.copytree(base("sd"), tmp_path / "model"), write_data(tmp_path / "data")
    settings = {"pretrained_model_name_or_path": model, "train_data_dir": folder}
    with pytest.raises(ShardtrainError, match=r'"images/4.png" has changed'):
        run(**settings, once_planned=lambda: noise_image(99).save(folder / "images/4.png"))
    weights = model / "vae/diffusion_pytorch_model.safetensors"
    with pytest.raises(ShardtrainError, match=f"{weights.name} changed while it was being read"):
        run(**settings, once_planned=lambda: nudge_keeping_size_and_date(weights))
    assert entries(tmp_path / "store")[0] == 0


@pytest.mark.parametrize("family", [full("sd"), full("sdxl"), full("sd3"), "flux"])
def test_two_files_within_the_estimate_and_no_encoder_left(run, base, data, tmp_path, monkeypatch, family):
    modules, real = [], ModelSet.unload

    def unload(models, names):
        modules.extend(weakref.ref(models.loaded[name]) for name in names)
        real(models, names)

    monkeypatch.setattr(ModelSet, "unload", unload)
    settings = pair_settings(family, "controlnet", base, data)
    result = run(**settings)
    assert result.added == (14 if family in ("sd3", "flux") else 7, 8)
    assert result.models.loaded == {}
    assert [module() for module in modules] == [None] * len(result.method.family.encoder_models)

    files = list((tmp_path / "store").glob("*/*.safetensors"))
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
    assert result.stores == {}
    assert "images no (they need" in result.said


@pytest.mark.parametrize(
    ("settings", "added", "said"),
    [
        ({}, (7, 8), "images yes (7 of 7 to encode"),
        ({"center_crop": False}, (7, 8), "images yes"),
        ({"center_crop": False, "wide": True}, (0, 8), "images no (crops are random"),
        ({"method": "lora", "train_text_encoder": True}, (7, 0), "captions no (their encoder is being trained)"),
        ({"method": "textual_inversion", "placeholder_token": "<a>", "initializer_token": "a"}, (14, 0), "captions no"),
        ({"shuffle_caption": True}, (7, 0), "captions no (their tags are shuffled"),
        ({"lazy_scan": True}, (0, 8), "images no (--lazy_scan has not hashed"),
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
    assert ("images" in result.stores, "captions" in result.stores) == tuple(map(bool, added))
    assert said in result.said


@pytest.mark.full
def test_much_in_a_home_folder_gets_a_warning(run, tmp_path, monkeypatch):
    monkeypatch.setattr(precompute_plan, "_MUCH_AT_HOME_BYTES", 1000)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert "home folder" not in run().said
    assert "are about to go into your home folder" in run(precompute_dir=tmp_path / "home/store").said


def test_the_cache_command_lists_and_prunes_only_idle_stores(run, tmp_path, capsys):
    def cache(*flags):
        main(["cache", "--precompute_dir", str(tmp_path / "store"), *flags])
        return capsys.readouterr().out

    def idle(name, days):
        for path in stores[name].folder.rglob("*"):
            os.utime(path, (time.time() - days * 86400,) * 2)

    stores, foreign = run().stores, tmp_path / "store" / ("a" * 32) / "notes.txt"
    foreign.parent.mkdir()
    foreign.touch()
    os.utime(foreign, (0, 0))
    assert cache("--max_size", "1KB").count("kept, since a job may be using it") == 2
    idle("images", 10), idle("captions", 40)
    assert re.findall(r"idle +(\d+).0 days +\w+ +(\w+) encoded for", cache()) == [("40", "captions"), ("10", "images")]
    assert cache("--older_than", "30").count("(removed)") == 1
    assert entries(tmp_path / "store") == (7, 0)
    assert "(removed)" not in cache("--max_size", "1GB")
    assert "(removed)" in cache("--max_size", "1KB")
    assert foreign.exists()
    assert run().added == (7, 8)


def test_on_is_refused_before_any_work_where_it_cannot_be_honoured(run, base, tmp_path):
    with pytest.raises(ShardtrainError, match="not possible for images: crops are random"):
        run(train_data_dir=write_data(tmp_path / "data", sizes=((24, 16),)), center_crop=False)
    assert entries(tmp_path / "store") == (0, 0)
    with pytest.raises(ShardtrainError, match="no encoders"):
        run(pretrained_model_name_or_path=base("unconditional"), method="full")


def before_each_image(action):
    """For `start(before=...)`: calls `action(rank, number)` as a rank is about to encode an image."""

    def plant(rank):
        real, done = VaeCodec.encode, []

        def encode_pixels(*arguments):
            if type(arguments[-1]) is torch.Tensor:  # The planner's are fake.
                action(rank, len(done))
                done.append(None)
            return real(*arguments)

        VaeCodec.encode = encode_pixels
        encoding_store._FILE_SECONDS = 0
        sys.stderr.isatty = lambda: True  # A log file gets a line of progress only every half minute.

    return plant


@pytest.mark.full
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
    assert entries(store) == (6, 0)

    def dawdle(rank, number):
        # The process group's own limit is a minute longer than the watchdog's.
        torch.distributed.group.WORLD.set_timeout(timedelta(seconds=8))
        time.sleep(2.5 if rank == 0 else 0)

    output = train({**job, "timeout_seconds": 8}, before=before_each_image(dawdle))
    assert "images yes (8 of 14" in output
    assert "encoding images: " in output
    assert entries(store) == (14, 8)
    run = job["output_dir"]
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=1e-5)
    assert_same_training(
        *(stored_group(path) for path in (run / "checkpoint-3", plain / "checkpoint-3", plain / "checkpoint-1"))
    )

    again = tmp_path / "again"
    output = train({**job, "output_dir": again, "dataloader_num_workers": 1})
    assert "vae (frozen)" not in output
    assert "text_encoder (frozen)" not in output
    assert_identical(stored(again / "checkpoint-3"), stored(run / "checkpoint-3"))
