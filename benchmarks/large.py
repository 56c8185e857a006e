"""A ControlNet for a model of SD 1.5's size, sharded over two ranks: python -m benchmarks.large

It trains, validates, saves and gathers, and reports the memory of both ranks together.
"""

import shutil
import sys

from benchmarks.architectures import write_pipeline
from benchmarks.processes import GIB, hide_gpus, torchrun, watch, work_folder
from shardtrain.demo.circles import circles, write_dataset

# For the fully sharded layout. Another, chosen with arguments, is only measured.
_LIMIT_GIB = 16


def main() -> None:
    hide_gpus()
    folder = work_folder()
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
    flags = [*(f"--{name}={value}" for name, value in settings.items()), *sys.argv[1:]]
    trained = watch([*torchrun(2), "launch/train.py", *flags], folder / "large.txt")
    gathered = watch([sys.executable, "-m", "shardtrain", "gather", run / "checkpoint-1"], folder / "log.txt")
    print((folder / "large.txt").read_text())
    print(f"Trained in {trained.seconds:.0f} s. Peak over both ranks: {trained.peak_bytes_in_all / GIB:.1f} GiB.")
    print(f"Gathered in {gathered.seconds:.1f} s, with {gathered.peak_private_bytes / 2**20:.0f} MiB.")
    shutil.rmtree(run)
    if trained.peak_bytes_in_all > _LIMIT_GIB * GIB and not sys.argv[1:]:
        sys.exit(f"That is more than the {_LIMIT_GIB} GiB allowed.")


if __name__ == "__main__":
    main()
