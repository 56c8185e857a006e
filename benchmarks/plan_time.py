"""The CPU time of `shardtrain plan` at real sizes, each in a new process: python -m benchmarks.plan_time [ROW ...]"""

import io
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path

from benchmarks.architectures import write_pipeline
from benchmarks.processes import work_folder
from shardtrain.cli import main as shardtrain
from shardtrain.commands.libraries import quiet_libraries

_CONFIGS = Path(__file__).parents[1] / "configs"
# The architecture, the config and the devices of each row.
_ROWS = [
    ("qwen-image", "qwen_image_lora", "--device_memory 24GiB --devices 1"),
    ("qwen-image", "qwen_image_lora", "--device_memory 24GiB"),
    ("qwen-image", "qwen_image_full", "--device_memory 80GiB"),
    ("wan-14b", "wan_lora", "--device_memory 80GiB --devices 1"),
    ("wan-14b", "wan_lora", "--device_memory 24GiB"),
    ("wan-14b", "wan_full", "--device_memory 80GiB"),
]


def _row(architecture: str, config: str, devices: str) -> str:
    quiet_libraries()
    import torch

    import shardtrain.commands.plan.report as _  # noqa: F401 - so that the imports are not timed

    torch.set_num_threads(1)
    base = write_pipeline(architecture, work_folder() / f"{architecture}-configs", weights=False)
    flags = ["--config", str(_CONFIGS / f"{config}.yaml"), "--pretrained_model_name_or_path", str(base)]
    started = time.process_time()
    with redirect_stdout(io.StringIO()) as printed:
        shardtrain(["plan", *flags, *devices.split(), "--validation_prompt", "a", "--num_samples", "200"])
    seconds = time.process_time() - started
    return f"| {architecture} | {config} | `{devices}` | {seconds:.0f} | {printed.getvalue().splitlines()[0]} |"


def main() -> None:
    print("| Model | Config | Flags | CPU time, s | Answer |\n|---|---|---|--:|---|")
    for row in [_ROWS[int(number)] for number in sys.argv[1:]] or _ROWS:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(_row, *row).result(), flush=True)


if __name__ == "__main__":
    main()
