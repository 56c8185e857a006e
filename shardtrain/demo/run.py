"""`shardtrain demo`: training, judging, gathering and sampling from end to end, in miniature."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import mean

import torch
from diffusers import ControlNetModel, StableDiffusionControlNetPipeline
from PIL import Image

from shardtrain.checkpoint.best import BEST
from shardtrain.data.media.sheet import contact_sheet
from shardtrain.demo.circles import SIZE, Circle, circles, outline_of, write_dataset
from shardtrain.demo.miniature import trained_pipeline
from shardtrain.export.gather import gather
from shardtrain.training.evaluation.record import Record, validation_folders
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log
from shardtrain.utils.terminal import printable

_UNSEEN, _TRAINING, _SHOWN = 32, 512, 8
_STEPS = 400
_PLUGIN = "shardtrain.demo.outline"
_MARK = ".shardtrain-demo"


def run_demo(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and ((folder / _MARK).exists() or not any(folder.iterdir()))):
        raise ShardtrainError(f"{folder} holds other files: choose another --output_dir")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    samples = circles()
    # The checkpoint is chosen on other circles than those that it is tried on.
    unseen, training, judged = samples[:_UNSEEN], samples[_UNSEEN : _UNSEEN + _TRAINING], samples[-_SHOWN:]

    log.info("1/4  Drawing circles, and teaching a miniature base model what they look like.")
    write_dataset(folder / "data", training)
    write_dataset(folder / "prompts", judged)
    base = trained_pipeline(training)
    base.save_pretrained(folder / "base")
    untrained = ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=(16, 32))
    before = _generate(folder, untrained, unseen)

    log.info("2/4  Training a ControlNet on two sharded ranks, and scoring how well it follows outlines.")
    _train(folder, judged)

    log.info("3/4  Gathering the best checkpoint.")
    (gathered,) = gather(folder / "run" / BEST)

    log.info("4/4  Loading it into the stock pipeline.")
    after = _generate(folder, ControlNetModel.from_pretrained(gathered), unseen)
    scores = [mean(map(Circle.overlap, unseen, images)) for images in (before, after)]
    contact_sheet(
        [
            ("Outlines that training never saw", [outline_of(circle.disc()) for circle in unseen[:_SHOWN]]),
            (f"Before training: overlap {scores[0]:.2f}", before[:_SHOWN]),
            (f"After training: overlap {scores[1]:.2f}", after[:_SHOWN]),
        ]
    ).save(folder / "result.png")
    print(f"Overlap with {_UNSEEN} unseen outlines: {scores[0]:.2f} before, {scores[1]:.2f} after.")
    print(f"The picture is {printable(str(folder / 'result.png'))}")
    command = shlex.join(["shardtrain", "sample", str(folder / "run" / BEST), "--plugin", _PLUGIN])
    print(f"To compare the best checkpoint with the base: {printable(command)}")
    _show_scores(folder)


def _show_scores(folder: Path) -> None:
    for record in filter(None, map(Record.read, validation_folders(folder / "run").values())):
        control, loss = record.scores["control"], record.scores["denoising_loss"]
        print(f"Step {record.step:>3}: control {control}, held-out loss {loss}")
    sys.stdout.flush()
    if subprocess.call(
        [sys.executable, "-m", "shardtrain", "status", f"--html={folder / 'page.html'}", "--", folder / "run"]
    ):
        raise ShardtrainError("the demo's page could not be written; the cause is above")


def _train(folder: Path, judged: list[Circle]) -> None:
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
        "plugin": _PLUGIN,
        "conditioning_transform": "outline",
        "validate_at_start": True,
        "validation_steps": _STEPS // 4,
        "validation_samples": _SHOWN,
        "num_validation_images": 1,
        "validation_guidance_scale": 1,
        "validation_metrics": "control",
        "keep_best": "control",
        "sharding_strategy": "full",
        "shard_frozen": "on",
    }
    arguments = ["--standalone", "--nproc_per_node=2", "-m", "shardtrain", "train"]
    arguments += [f"--{name}={value}" for name, value in settings.items()]
    for number, circle in enumerate(judged):
        arguments += [
            f"--validation_prompt={circle.caption}",
            f"--validation_image={folder}/prompts/images/{number}.png",
        ]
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
        [outline_of(circle.disc()) for circle in wanted],
        num_inference_steps=20,
        guidance_scale=1.0,
        generator=torch.Generator().manual_seed(0),
    ).images
