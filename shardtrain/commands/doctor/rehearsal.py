"""A miniature ControlNet, trained on all ranks and compared with one process on the CPU."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch

from shardtrain.checkpoint.folder import checkpoint_path
from shardtrain.checkpoint.manifest import MODEL
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.restore import stored_weights
from shardtrain.commands.doctor.finding import LEAST_GAIN, Finding
from shardtrain.config.parsing import Settings, to_yaml
from shardtrain.demo.circles import SIZE, circles, write_dataset
from shardtrain.demo.miniature import untrained_pipeline
from shardtrain.distributed.world import World
from shardtrain.training.hooks import add_update_hook
from shardtrain.training.run import train
from shardtrain.training.state import TrainState
from shardtrain.utils.log import silenced

_STEPS, _TIMED_STEPS = 4, 12
# Of the distance that the weights moved. Rounding gives about 1e-5, and one rank's lost gradients over 1e-1.
_TOLERANCE = 5e-3
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "SLURM_", "TORCHELASTIC_", "ACCELERATE_", "FSDP_")


def check_training(folder: Path, world: World) -> Finding:
    """Train sharded, with a resume and a validation, and compare the weights with those of one process."""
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
    return world.channel.on_main(lambda: _compare_with_one_process(folder))


def check_graphs(folder: Path, world: World) -> Finding:
    """Train the job of `check_training` again, eagerly and with CUDA graphs."""
    settings = _job_settings(folder, world.size) | {"sharding_strategy": "none", "checkpointing_steps": _STEPS}
    settings |= {"max_train_steps": _TIMED_STEPS, "precompute": "on", "precompute_dir": str(folder / "encodings")}
    failures: list[str | None] = []

    @contextmanager
    def note_failure(state: TrainState) -> Iterator[None]:
        graphs = state.graphs
        yield
        failures.append(graphs.failure if graphs else None)

    remove_hook = add_update_hook(note_failure)
    with silenced():
        for mode in ("off", "on"):
            train({**settings, "cuda_graphs": mode, "output_dir": str(folder / f"graphs-{mode}")})
    remove_hook()
    if failure := next(filter(None, world.channel.gather(next(filter(None, failures), None))), None):
        return Finding(f"not usable here: {failure}", details={"passed": False})
    return world.channel.on_main(lambda: _compare_graphs(folder))


def _compare_graphs(folder: Path) -> Finding:
    errors = {
        "eager": _relative_error(folder, "graphs-on", "graphs-off"),
        "the CPU": _relative_error(folder, "graphs-on", "alone"),
    }
    speed = _step_seconds(folder / "graphs-off") / _step_seconds(folder / "graphs-on")
    passed = all(error <= _TOLERANCE for error in errors.values())
    distances = " and ".join(f"from {name} by {error:.1e}" for name, error in errors.items())
    gain = f"{speed:.2f}x on a miniature model, which is the most that a real one can gain"
    return Finding(
        f"the weights differ {distances} of the way moved; {gain if passed else 'WRONG, do not use them'}",
        details={"passed": passed, "relative_errors": errors, "speed": speed},
        flags={"--cuda_graphs on": gain} if passed and speed >= LEAST_GAIN else {},
    )


def _step_seconds(run: Path) -> float:
    """Return the usual time of an update, after those that capture and check a graph."""
    rows = (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return median(json.loads(row)["step_seconds"] for row in rows[2:])


def _write_job(folder: Path, ranks: int) -> Settings:
    untrained_pipeline().save_pretrained(folder / "base")
    write_dataset(folder / "data", circles()[:8])
    alone = {"output_dir": str(folder / "alone"), "train_batch_size": 2 if ranks % 8 else 16}
    (folder / "alone.yaml").write_text(to_yaml(_job_settings(folder, ranks) | alone), encoding="utf-8")
    return _job_settings(folder, ranks)


def _job_settings(folder: Path, ranks: int) -> Settings:
    return {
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


def _compare_with_one_process(folder: Path) -> Finding:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
    command = [sys.executable, "-m", "shardtrain", "train", "--config", str(folder / "alone.yaml")]
    environment["CUDA_VISIBLE_DEVICES"] = ""
    alone = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if alone.returncode:
        return Finding("no reference", [f"one process on the CPU could not train. Mend that first:\n{alone.stderr}"])
    error = _relative_error(folder, "sharded", "alone")
    summary = f"trained sharded, saved, resumed and validated; differs from one process by {error:.1e} of the way moved"
    problem = (
        "the sharded run's weights are wrong. Do not train here: run `doctor` on single nodes to find a faulty one, "
        "and report it to us if all of them fail."
    )
    return Finding(summary, [] if error <= _TOLERANCE else [problem], {"relative_error": error})


def _relative_error(folder: Path, run: str, reference: str) -> float:
    """Return the distance between two runs' weights, as a share of the way that they have moved."""
    start, expected, found = _weights(folder / "alone", 1), _weights(folder / reference), _weights(folder / run)
    return ((found - expected).norm() / (expected - start).norm()).item()


def _weights(run: Path, step: int = _STEPS) -> torch.Tensor:
    weights = stored_weights(Checkpoint(checkpoint_path(run, step)).group(MODEL))
    return torch.cat([weights[name].whole().flatten() for name in sorted(weights)])
