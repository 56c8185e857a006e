"""A ControlNet for a model of SD 1.5's size, sharded over two ranks: python -m benchmarks.large

It trains, validates, saves and gathers, and reports the memory of both ranks together. With --tuned, one rank trains
with CUDA graphs and cuDNN's attention instead: on a GPU if there is one, and else on the tests' emulated one.
"""

import os
import shutil
import sys
from importlib import import_module

import torch

from benchmarks.architectures import write_pipeline
from benchmarks.processes import GIB, hide_gpus, torchrun, watch, work_folder
from shardtrain.demo.circles import circles, write_dataset

# For the fully sharded layout. Another, chosen with arguments, is only measured.
_LIMIT_GIB = 16
# The emulated GPU keeps every tensor of a captured pass, so the pictures are small.
_TUNED = {
    **{"sharding_strategy": "none", "shard_frozen": "off", "cuda_graphs": "on", "attention_backend": "cudnn"},
    **{"recompute": "all_but_attention", "recompute_blocks": 8, "resolution": 128, "train_batch_size": 1},
    **{"max_train_steps": 4, "checkpointing_steps": 3, "validation_steps": 2, "async_checkpointing": False},
}


def main() -> None:
    folder, is_tuned = work_folder(), "--tuned" in sys.argv
    others = [argument for argument in sys.argv[1:] if argument != "--tuned"]
    if not is_tuned:
        hide_gpus()
    elif not torch.cuda.is_available():
        shutil.rmtree(folder / "hook", ignore_errors=True)
        emulating = "from tests.support import emulated_gpu\nemulated_gpu.install()"
        os.environ.update(import_module("tests.support.faults").hooked_environment(folder, emulating))
    base, data, run = write_pipeline("sd15", folder / "sd15", weights=True), folder / "large-data", folder / "large-run"
    write_dataset(data, circles()[:4])
    shutil.rmtree(run, ignore_errors=True)
    settings = {
        "pretrained_model_name_or_path": base,
        "train_data_dir": data,
        "output_dir": run,
        "resolution": 256,
        "train_batch_size": 2,
        "max_train_steps": 2,
        "checkpointing_steps": 1,
        "sharding_strategy": "full",
        "shard_frozen": "on",
        "recompute": "full",
        "validation_prompt": "red circle",
        "validation_image": data / "outlines/0.png",
        "validation_steps": 1,
        "num_validation_images": 2,
        "validation_inference_steps": 1,
    }
    flags = [*(f"--{name}={value}" for name, value in (settings | (_TUNED if is_tuned else {})).items()), *others]
    trained = watch([*torchrun(1 if is_tuned else 2), "launch/train.py", *flags], folder / "large.txt")
    gathered = watch([sys.executable, "-m", "shardtrain", "gather", min(run.glob("checkpoint-*"))], folder / "log.txt")
    print((folder / "large.txt").read_text())
    print(f"Trained in {trained.seconds:.0f} s. Peak over all ranks: {trained.peak_bytes_in_all / GIB:.1f} GiB.")
    print(f"Gathered in {gathered.seconds:.1f} s, with {gathered.peak_private_bytes / 2**20:.0f} MiB.")
    shutil.rmtree(run)
    if is_tuned and "Replaying CUDA graphs" not in (folder / "large.txt").read_text():
        sys.exit("No graph was replayed.")
    if trained.peak_bytes_in_all > _LIMIT_GIB * GIB and not sys.argv[1:]:
        sys.exit(f"That is more than the {_LIMIT_GIB} GiB allowed.")


if __name__ == "__main__":
    main()
