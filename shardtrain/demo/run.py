"""`shardtrain demo`: training, gathering and sampling from end to end, in miniature."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import mean

import torch
from diffusers import ControlNetModel, StableDiffusionControlNetPipeline
from PIL import Image

from shardtrain.data.media.sheet import contact_sheet
from shardtrain.demo.circles import SIZE, Circle, circles, write_dataset
from shardtrain.demo.miniature import trained_pipeline
from shardtrain.export.gather import gather
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log
from shardtrain.utils.terminal import printable

_UNSEEN, _TRAINING, _SHOWN = 32, 512, 8
_STEPS = 400
_MARK = ".shardtrain-demo"


def run_demo(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and ((folder / _MARK).exists() or not any(folder.iterdir()))):
        raise ShardtrainError(f"{folder} holds other files: choose another --output_dir")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    samples = circles()
    unseen, training = samples[:_UNSEEN], samples[_UNSEEN : _UNSEEN + _TRAINING]

    log.info("1/4  Drawing circles, and teaching a miniature base model what they look like.")
    write_dataset(folder / "data", training)
    unseen[0].outline().save(folder / "outline.png")
    base = trained_pipeline(training)
    base.save_pretrained(folder / "base")
    untrained = ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=(16, 32))
    before = _generate(folder, untrained, unseen)

    log.info("2/4  Training a ControlNet on two sharded ranks.")
    _train(folder, unseen[0].caption)

    log.info("3/4  Gathering the checkpoint.")
    (gathered,) = gather(folder / "run" / f"checkpoint-{_STEPS}")

    log.info("4/4  Loading it into the stock pipeline.")
    after = _generate(folder, ControlNetModel.from_pretrained(gathered), unseen)
    scores = [mean(map(Circle.overlap, unseen, images)) for images in (before, after)]
    contact_sheet(
        [
            ("Outlines that training never saw", [circle.outline() for circle in unseen[:_SHOWN]]),
            (f"Before training: overlap {scores[0]:.2f}", before[:_SHOWN]),
            (f"After training: overlap {scores[1]:.2f}", after[:_SHOWN]),
        ]
    ).save(folder / "result.png")
    print(f"Overlap with {_UNSEEN} unseen outlines: {scores[0]:.2f} before, {scores[1]:.2f} after.")
    print(f"The picture is {printable(str(folder / 'result.png'))}")


def _train(folder: Path, prompt: str) -> None:
    settings = {
        "pretrained_model_name_or_path": folder / "base",
        "train_data_dir": folder / "data",
        "output_dir": folder / "run",
        "overwrite_output_dir": True,
        "resolution": SIZE,
        "train_batch_size": 8,
        "max_train_steps": _STEPS,
        "learning_rate": 3e-3,
        "lr_scheduler": "cosine",
        "lr_warmup_steps": 20,
        "seed": 0,
        "checkpointing_steps": _STEPS // 2,
        "validation_steps": _STEPS // 2,
        "validation_prompt": prompt,
        "validation_image": folder / "outline.png",
        "sharding_strategy": "full",
        "shard_frozen": "on",
    }
    arguments = ["--standalone", "--nproc_per_node=2", "-m", "shardtrain", "train"]
    arguments += [f"--{name}={value}" for name, value in settings.items()]
    log.info(f"     torchrun {shlex.join(arguments)}")
    # On the CPU, since two ranks would need two GPUs.
    environment = dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", SHARDTRAIN_CACHE=str(folder / "cache"))
    if subprocess.call([sys.executable, "-m", "torch.distributed.run", *arguments], env=environment):
        raise ShardtrainError("the demo's training failed; the cause is above")


def _generate(folder: Path, controlnet: ControlNetModel, wanted: list[Circle]) -> list[Image.Image]:
    pipeline = StableDiffusionControlNetPipeline.from_pretrained(folder / "base", controlnet=controlnet)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        [circle.caption for circle in wanted],
        [circle.outline() for circle in wanted],
        num_inference_steps=20,
        guidance_scale=1.0,
        generator=torch.Generator().manual_seed(0),
    ).images
