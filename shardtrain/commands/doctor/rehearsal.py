"""This module trains a miniature ControlNet on all ranks, and compares it with one process on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from shardtrain.checkpoint.manifest import MODEL
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.restore import stored_weights
from shardtrain.commands.doctor.finding import Finding
from shardtrain.config.parsing import Settings, to_yaml
from shardtrain.demo.circles import SIZE, circles, write_dataset
from shardtrain.demo.miniature import untrained_pipeline
from shardtrain.distributed.world import World
from shardtrain.training.run import train
from shardtrain.utils.log import silenced

_STEPS = 4
# Of the distance that the weights moved. Rounding gives about 1e-5, and one rank's lost gradients over 1e-1.
_TOLERANCE = 5e-3
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "SLURM_", "TORCHELASTIC_", "ACCELERATE_", "FSDP_")


def check_training(folder: Path, world: World) -> Finding:
    """Every rank must call this."""
    os.environ["SHARDTRAIN_CACHE"] = str(folder / "cache")
    torch.backends.cudnn.allow_tf32 = False  # It is on by default, and would hide a small error among large ones.
    settings = world.channel.on_main(lambda: _write_job(folder, world.size))
    sharded = {
        **settings,
        "output_dir": str(folder / "sharded"),
        "sharding_strategy": "full",
        "shard_frozen": "on",
        "validation_prompt": ("red circle",),
        "validation_image": (str(folder / "data/outlines/0.png"),),
        "num_validation_images": 1,
        "validation_inference_steps": 2,
        "validation_steps": _STEPS - 1,
    }
    with silenced():
        train({**sharded, "max_train_steps": _STEPS // 2})
        train({**sharded, "resume_from_checkpoint": "latest"})
    return world.channel.on_main(lambda: _compare(folder))


def _write_job(folder: Path, ranks: int) -> Settings:
    untrained_pipeline().save_pretrained(folder / "base")
    write_dataset(folder / "data", circles()[:8])
    settings = {
        "pretrained_model_name_or_path": str(folder / "base"),
        "train_data_dir": str(folder / "data"),
        "resolution": SIZE,
        "global_batch_size": 2 * ranks,
        "recompute": "off",
        "max_train_steps": _STEPS,
        "checkpointing_steps": 1,
        "learning_rate": 1e-2,
        # With the usual epsilon, Adam would magnify the rounding of gradients that are nearly zero.
        "adam_epsilon": 1e-3,
        "seed": 0,
        "precompute": "off",
        "report_to": ("none",),
    }
    alone = {"output_dir": str(folder / "alone"), "train_batch_size": 2 if ranks % 8 else 16}
    (folder / "alone.yaml").write_text(to_yaml(settings | alone), encoding="utf-8")
    return settings


def _compare(folder: Path) -> Finding:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
    command = [sys.executable, "-m", "shardtrain", "train", "--config", str(folder / "alone.yaml")]
    environment["CUDA_VISIBLE_DEVICES"] = ""
    alone = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if alone.returncode:
        return Finding("no reference", [f"one process on the CPU could not train. Mend that first:\n{alone.stderr}"])
    start, reference, found = (
        _weights(folder / run / f"checkpoint-{step}")
        for run, step in (("alone", 1), ("alone", _STEPS), ("sharded", _STEPS))
    )
    error = ((found - reference).norm() / (reference - start).norm()).item()
    summary = f"trained sharded, saved, resumed and validated; differs from one process by {error:.1e} of the way moved"
    problem = (
        "the sharded run's weights are wrong. Do not train here: run `doctor` on single nodes to find a faulty one, "
        "and report it to us if all of them fail."
    )
    return Finding(summary, [] if error <= _TOLERANCE else [problem], {"relative_error": error})


def _weights(checkpoint: Path) -> torch.Tensor:
    weights = stored_weights(Checkpoint(checkpoint).group(MODEL))
    return torch.cat([weights[name].whole().flatten() for name in sorted(weights)])
