"""What each row of data costs a rank in private memory when a whole run starts again.

    python -m benchmarks.restart_memory [--rows 3000000] [--scratch DIR]

A narrow SD 1.5 trains a LoRA for one update on the data of benchmarks/data_scale.py, and is then resumed for another in
a fresh process, whose peak is compared with that of the same on 1,000 rows. This is done once as a short run does it,
encoding in the update, and once with every caption's encoding stored.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import shardtrain
from benchmarks.architectures import ARCHITECTURES, narrowed, write_pipeline
from benchmarks.data_scale import MOST_BYTES_A_ROW, ROWS_IN_FOLDER, PrivateMemory, write_data
from shardtrain.training.setup import precompute

# Few tokens keep the store small.
_MODEL = narrowed(ARCHITECTURES["narrow-sd15"], tokenizer={"model_max_length": 4})
_SETTINGS: dict[str, Any] = {
    "method": "lora",
    "resolution": 16,
    "aspect_ratio_buckets": True,
    "bucket_step": 8,
    "center_crop": True,
}
_SETTINGS |= {"train_batch_size": 8, "validation_samples": 8, "seed": 0, "report_to": "none", "lr_warmup_steps": 0}


def peak_of_start(folder: Path, mode: str, steps: int) -> int:
    settings = _SETTINGS | {"pretrained_model_name_or_path": folder.parent / "model", "train_data_dir": folder / "data"}
    settings |= {"output_dir": folder / mode, "max_train_steps": steps, "resume_from_checkpoint": "latest"}
    memory = PrivateMemory(interval=0.002)
    # A CPU encodes one caption at a time, which would take hours here. Only the first start encodes any.
    with patch.object(precompute, "encoding_batch", lambda pixels, on_host: 8 if pixels else 1024):
        shardtrain.train(**settings, precompute=mode)
    return memory.added()


def peaks_of_restarts(folder: Path, rows: int) -> dict[str, int]:
    os.environ["SHARDTRAIN_CACHE"] = str(folder / "cache")
    write_data(folder / "data", rows)
    peaks = {}
    for mode in ("auto", "on"):
        for steps in (1, 2):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks[mode] = process.submit(peak_of_start, folder, mode, steps).result()
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--scratch", type=Path, help="Where to write the data, which is removed afterwards.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as temporary:
        write_pipeline(_MODEL, Path(temporary, "model"), weights=True)
        few, many = (peaks_of_restarts(Path(temporary, str(rows)), rows) for rows in (ROWS_IN_FOLDER, arguments.rows))
    costs = {mode: (many[mode] - few[mode]) / (arguments.rows - ROWS_IN_FOLDER) for mode in few}
    for mode, cost in costs.items():
        print(f"--precompute {mode}: {few[mode] >> 20} MiB, then {many[mode] >> 20} MiB: {cost:.1f} bytes a row")
    if max(costs.values()) > MOST_BYTES_A_ROW:
        sys.exit(f"a row costs more than {MOST_BYTES_A_ROW} bytes")


if __name__ == "__main__":
    main()
