"""Start-up time, memory and the cost of resuming, against the number of rows in metadata.jsonl.

    python benchmarks/data_scale.py [--rows 100000 1000000 10000000] [--scratch DIR] [--lazy_scan]

Each row has its own caption and its own path, and the first scan opens, decodes and hashes every one. To save inodes,
the paths lead through links to one folder of 1,000 small PNG files. Nothing in the scan notices that, but the files are
in the page cache and decode at once: what is measured is shardtrain's cost for each row, not the disk's or the codec's.
Each start is a fresh process on one core, and times are CPU time, so other load on the machine matters little.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Collator, updates
from shardtrain.data.dataset import load_dataset
from shardtrain.data.fields import caption_field, image_field
from shardtrain.data.sampling.mixture import Mixture, Source
from shardtrain.data.sampling.order import ORDER_VERSION
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.distributed.faults.stop import StopRequest
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.world import join, leave

SHAPES = ((16, 16), (32, 8), (8, 32))
ROWS_IN_FOLDER = 1000
BATCH = 8
STARTS = {"first start": False, "restart": False, "restart with --trust_index": True}
MOST_BYTES_A_ROW, MOST_BATCH_MILLISECONDS = 32, 100


def write_data(folder: Path, rows: int) -> None:
    (folder / "0").mkdir(parents=True)
    for index in range(ROWS_IN_FOLDER):
        Image.new("RGB", SHAPES[index % len(SHAPES)], (index % 256, index // 256, 0)).save(folder / f"0/{index}.png")
    for number in range(1, -(-rows // ROWS_IN_FOLDER)):
        (folder / str(number)).symlink_to("0")
    with (folder / "metadata.jsonl").open("w") as metadata:
        for row in range(rows):
            name, text = "{}/{}.png".format(*divmod(row, ROWS_IN_FOLDER)), f"a photograph of thing {row}, in soft light"
            metadata.write(json.dumps({"file_name": name, "text": text}) + "\n")


class PrivateMemory(threading.Thread):
    """A sampler of the process's own memory. Mapped files are the page cache's, and a node's ranks share them."""

    def __init__(self, interval: float = 0.05) -> None:
        super().__init__(daemon=True)
        self._process, self._interval = psutil.Process(), interval
        self._first = self._most = self._now()
        self.start()

    def run(self) -> None:
        while True:
            self.added()
            time.sleep(self._interval)

    def added(self) -> int:
        self._most = max(self._most, self._now())
        return self._most - self._first

    def _now(self) -> int:
        return (memory := self._process.memory_info()).rss - memory.shared


def start(folder: Path, trusts: bool, lazy: bool) -> dict[str, float]:
    """Do what the trainer does with its data before the first update."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    world = join()
    buckets: dict[str, Any] = {"resolution": 16, "aspect_ratio_buckets": True, "bucket_step": 8}
    config = TrainConfig(train_data_dir=str(folder), trust_index=trusts, lazy_scan=lazy, **buckets)
    fields = (image_field(config), caption_field(config))
    pool = RankPool(world, StopRequest(world.channel, folder / "STOP"))
    memory, began = PrivateMemory(), time.process_time()
    mixture = Mixture([Source(load_dataset(config, fields, 0, pool, skip_bad=False), fields, config)])
    mixture.fingerprint(ORDER_VERSION)
    seconds = time.process_time() - began

    def first_batch(epochs: float) -> float:
        position, began = int(epochs * len(mixture)) // BATCH * BATCH, time.process_time()
        stream, collate = SampleStream(mixture, [], 0, BATCH), Collator(fields, "lanczos")
        next(updates(stream, collate, range(position, position + BATCH), BATCH, world.dims(), world))
        return (time.process_time() - began) * 1000

    slowest = max(map(first_batch, (0, 0.5, 0.99, 1000.5)))
    figures = {"s": seconds, "MiB": memory.added() / 2**20, "bytes a row": memory.added() / len(mixture)}
    leave()
    return figures | {"slowest first batch, ms": slowest}


def measure(rows: int, scratch: Path | None, lazy: bool) -> dict[str, float]:
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        os.environ["SHARDTRAIN_CACHE"] = f"{temporary}/cache"
        write_data(folder := Path(temporary, "data"), rows)
        for name, trusts in STARTS.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                found = process.submit(start, folder, trusts, lazy).result()
            figures |= {f"{name}: {unit}": value for unit, value in found.items()}
        on_disk = sum(path.stat().st_size for path in Path(temporary, "cache").rglob("*"))
    return figures | {"the index on disk: bytes a row": on_disk / rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs="+", default=(100_000, 1_000_000, 10_000_000))
    parser.add_argument("--scratch", type=Path, help="Where to write the data, which is removed afterwards.")
    parser.add_argument("--lazy_scan", action="store_true", help="Read only the headers.")
    arguments = parser.parse_args()
    for rows in arguments.rows:
        figures = measure(rows, arguments.scratch, arguments.lazy_scan)
        print(f"{rows:,} rows", *(f"  {name:56}{value:10.2f}" for name, value in figures.items()), sep="\n", flush=True)
    limits = {"start: bytes a row": MOST_BYTES_A_ROW, "first batch, ms": MOST_BATCH_MILLISECONDS}
    if missed := [
        name for name in figures for end, limit in limits.items() if name.endswith(end) and figures[name] > limit
    ]:
        sys.exit(f"at the largest size, these are over their limits: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
