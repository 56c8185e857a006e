"""Errors, full disks and kills at seeded random points lose no update that could have been saved."""

import errno
import os
import random
import time
from collections import Counter
from pathlib import Path

import pytest
from accelerate.tracking import TensorBoardTracker
from huggingface_hub import HfApi
from PIL import Image
from safetensors.torch import load_file

from shardtrain.checkpoint import storage
from shardtrain.checkpoint.folder import checkpoints_in
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.data import batches
from shardtrain.export import writer
from shardtrain.families.base.family import Family
from shardtrain.training.evaluation import validation
from shardtrain.training.output import model_card
from shardtrain.training.reporting import reporter
from tests.support.faults import before_calls
from tests.support.hub import TOKEN
from tests.support.pairs import validation_settings
from tests.support.runs import assert_identical, column, metrics, start, stored, train
from tests.support.tiers import full

STEPS, SAVED_EVERY = 9, 3
RESULT = "diffusion_pytorch_model.safetensors"
# Where a fault strikes: the function, how many of its first calls may be the one, and whether only rank 0 calls it.
PLACES = {
    "data": (batches, "load_value", 12, False),
    "sampling": (Family, "write_sample", 2, False),
    "writing an image": (Image.Image, "save", 2, False),
    "contact sheet": (validation, "contact_sheet", 2, True),
    "metrics": (reporter, "sync", 1, True),
    "tracker": (TensorBoardTracker, "log", 3, True),
    "shards": (storage, "write_file", 4, False),
    "manifest": (Manifest, "write", 2, True),
    "export": (writer, "start_files", 3, True),
    "model card": (model_card, "usage", 1, True),
    "upload": (HfApi, "create_commit", 1, True),
}
# A fault in these is only a warning.
SURVIVED = {"metrics", "tracker"}
KINDS = ("error", "full disk", "kill")


def newest(run):
    return max(checkpoints_in(run), default=0)


def plant(place, kind, rank, call, fired, disk_stays_full):
    """Return a `before` that strikes once, and touches the file `fired` when it does."""

    def strike(count, *arguments):
        if count == call:
            Path(fired).touch()
            if kind == "kill":
                os.kill(os.getpid(), 9)
            if kind == "error" and place != "metrics":
                raise RuntimeError("a planted fault")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def refuse_to_write(count, *arguments):
        if Path(fired).exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def before(own_rank):
        if disk_stays_full:
            before_calls(storage, "write_file", refuse_to_write)
        if own_rank == rank:
            before_calls(*PLACES[place][:2], strike)

    return before


@pytest.mark.parametrize("faults", [full(5), pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(7200)])])
def test_no_update_that_could_have_been_saved_is_lost(job, data, hub, tmp_path, faults):
    use_stand_in, uploaded = hub
    common = {**job, **validation_settings("sd", "controlnet", data), "max_train_steps": STEPS, "use_ema": True}
    common |= {"num_validation_images": 2, "validation_inference_steps": 1, "resume_from_checkpoint": "latest"}
    common |= {"checkpointing_steps": SAVED_EVERY, "checkpoints_total_limit": 1, "checkpoint_format": "diffusers"}
    common |= {"report_to": "tensorboard", "push_to_hub": True, "hub_token": TOKEN}
    layouts = [{}, {"validation_mode": "sharded"}, {"sharding_strategy": "none", "shard_frozen": "off"}]
    chance, struck, runs, unsavable = random.Random(0), Counter(), 0, 0

    while struck.total() < faults:
        layout, run = runs % len(layouts), tmp_path / f"run-{runs}"
        settings, unbroken = {**common, **layouts[layout]}, tmp_path / f"unbroken-{layout}"
        if not unbroken.exists():
            train({**settings, "output_dir": unbroken, "num_validation_images": 0}, before=use_stand_in)
        runs, codes = runs + 1, None
        uploaded.clear()
        while codes != [0, 0]:
            place, kind = chance.choice(list(PLACES)), chance.choice(KINDS)
            _, _, calls, is_rank_0s = PLACES[place]
            rank, call = 0 if is_rank_0s else chance.randrange(2), chance.randint(1, calls)
            stays_full, fired = kind == "full disk" and chance.random() < 0.3, tmp_path / f"fired-{struck.total()}"
            # Half of the kills come from outside, at any moment.
            delay = chance.random() * 2 if kind == "kill" and chance.random() < 0.5 else None
            is_armed, saved_before = struck.total() < faults, newest(run)
            fault = plant(place, kind, rank, call if is_armed and delay is None else 0, fired, stays_full)
            with start({**settings, "output_dir": run}, before=lambda r, f=fault: (use_stand_in(r), f(r))) as running:
                if is_armed and delay is not None:
                    time.sleep(delay)
                    saved_before = newest(run)
                    if running.processes[rank].is_alive():
                        running.processes[rank].kill()
                        fired.touch()
                        # As a launcher would. A rank that has yet to meet the other would wait for it to start.
                        running.processes[1 - rank].join(5)
                        running.kill()
                codes, case = running.wait(), f"{kind} in {place}, call {call} of rank {rank}:\n{running.output}"
            struck[kind] += fired.exists()
            assert newest(run) >= saved_before, case
            for path in checkpoints_in(run).values():
                Checkpoint(path).verify(Checkpoint(path).manifest.files)
            if not fired.exists() or (place in SURVIVED and kind != "kill" and not stays_full):
                assert codes == [0, 0], case
            elif kind != "kill" and not stays_full:
                assert 0 not in codes, case
                # In sharded validation, the other rank is stuck in a collective that the failed one never joins.
                could_save = (place, settings.get("validation_mode")) != ("sampling", "sharded")
                assert newest(run) >= len(metrics(run)) * could_save, case
                unsavable += not could_save

        assert_identical(stored(run / f"checkpoint-{STEPS}"), stored(unbroken / f"checkpoint-{STEPS}"))
        assert_identical(load_file(run / RESULT), load_file(unbroken / RESULT))
        assert column(run, "loss") == column(unbroken, "loss")
        assert uploaded[RESULT] == (run / RESULT).read_bytes()
    print(f"{dict(struck)} in {runs} runs of {STEPS} updates; {unsavable} left the ranks unable to save")
