"""What DMD2, DPO and NFT cost: python -m benchmarks.post_training updates|plans|script"""

import argparse
import io
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.processes import GIB, spread, torchrun, watch, work_folder
from shardtrain.commands.libraries import quiet_libraries

quiet_libraries()

import torch  # noqa: E402
from diffusers import DiffusionPipeline  # noqa: E402
from peft import LoraConfig  # noqa: E402
from transformers import CLIPConfig  # noqa: E402

from benchmarks.architectures import clip_sizes, write_pipeline  # noqa: E402
from benchmarks.plain_algorithms import PlainDmd2, PlainDpo, PlainNft  # noqa: E402
from shardtrain.commands.plan import planned_job  # noqa: E402
from shardtrain.config.parsing import read_yaml  # noqa: E402
from shardtrain.demo.circles import circles  # noqa: E402
from shardtrain.distributed.world import leave  # noqa: E402
from shardtrain.planning.auto import predictions  # noqa: E402
from shardtrain.planning.estimator import Estimator  # noqa: E402
from shardtrain.planning.job import Cluster  # noqa: E402
from shardtrain.training.hooks import add_update_hook  # noqa: E402
from shardtrain.training.run import train  # noqa: E402

_RESOLUTION, _WARM_UP_STEPS = 128, 2
_SETTINGS: dict[str, dict[str, Any]] = {
    "dmd2": {"student_steps": 4, "critic_updates": 2, "teacher_guidance_scale": 8.0},
    "dpo": {"random_flip": False},
    "nft": {"reward": ("jpeg_size",), "samples_per_prompt": 2, "sampling_steps": 4},
}
_CONFIGS = Path(__file__).parents[1] / "configs/post_training"
_ARCHITECTURES = {"sdxl": "sdxl", "qwen_image": "qwen-image", "wan": "wan-14b"}


def _encoded(picture: Any, form: str = "PNG") -> bytes:
    picture.save(file := io.BytesIO(), form, quality=95)
    return file.getvalue()


def _prepared(pairs: int) -> tuple[Path, Path]:
    """Write a random SD 1.5 of half the width, and pairs in Pick-a-Pic's layout."""
    import datasets

    base, data, chosen = work_folder() / "half", work_folder() / f"pairs-{pairs}", circles()[:pairs]
    write_pipeline("half", base, weights=True)
    columns = {
        "jpg_0": [_encoded(each.disc()) for each in chosen],
        "jpg_1": [_encoded(each.outline()) for each in chosen],
    }
    table = datasets.Dataset.from_dict({**columns, "label_0": [1.0] * pairs, "caption": [c.caption for c in chosen]})
    table.to_parquet(data / "data/validation-0.parquet")
    return base, data


def _plain_update(algorithm: str, base: Path) -> Callable[[int], object]:
    """Return a plain loop's update of a LoRA, whose encodings are ready."""
    pipeline = DiffusionPipeline.from_pretrained(base)
    model, shape = deepcopy(pipeline.unet), (4, _RESOLUTION // 8, _RESOLUTION // 8)
    model.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_k", "to_q", "to_v", "to_out.0"]))
    with torch.no_grad():
        text, negative = ({"encoder_hidden_states": each} for each in pipeline.encode_prompt("a", "cpu", 1, True))
    if algorithm == "dmd2":
        dmd2 = PlainDmd2(pipeline, model, steps=4, seed=0, rate=5e-5)
        return lambda number: dmd2.update(number, shape, (text, negative), [number], 8.0, 2)
    if algorithm == "dpo":
        dpo, pair = PlainDpo(pipeline, model, rate=5e-4), torch.randn(2, *shape)
        return lambda number: dpo.update(pair, text, [number], 2500)
    nft = PlainNft(pipeline, model, steps=4, group=2, beta=1.0, rate=3e-4)
    return lambda number: nft.update(number, shape, text, [number], lambda picture: -len(_encoded(picture, "JPEG")))


def _time_updates(algorithm: str, steps: int) -> None:
    """Have a real run and the plain loop take turns, update by update, so that both meet the same noise."""
    (base, data), run, marks = _prepared(4), work_folder() / "post-training-run", []
    plain = _plain_update(algorithm, base)

    @contextmanager
    def take_turns(state: Any) -> Iterator[None]:
        started = time.perf_counter()
        plain(state.progress.step)
        marks.append((started, time.perf_counter()))
        yield

    shutil.rmtree(run, ignore_errors=True)
    settings = {
        "pretrained_model_name_or_path": str(base),
        "dataset_name": str(data),
        "output_dir": str(run),
        "seed": 0,
    }
    settings |= {"method": "lora", "algorithm": algorithm, "resolution": _RESOLUTION, "train_batch_size": 1}
    settings |= {"max_train_steps": _WARM_UP_STEPS + steps + 1, "precompute": "on", "image_column": "jpg_0"}
    remove_hook = add_update_hook(take_turns)
    train(settings | _SETTINGS[algorithm])
    remove_hook()
    pairs = [(later - ended, ended - started) for (started, ended), (later, _) in pairwise(marks)][_WARM_UP_STEPS:]
    ours, theirs = (median(seconds) for seconds in zip(*pairs, strict=True))
    print(f"| {algorithm} | {ours:.2f} | {theirs:.2f} | {spread([a / b for a, b in pairs])} |", flush=True)


def _plan(path: Path) -> None:
    """Print the fewest 80 GiB devices that a config fits."""
    family, _, algorithm = path.stem.rpartition("_")
    base = write_pipeline(_ARCHITECTURES[family], work_folder() / f"{_ARCHITECTURES[family]}-configs", weights=False)
    given = read_yaml(path) | {"pretrained_model_name_or_path": str(base), "train_batch_size": 1, "recompute": "full"}
    if algorithm == "nft":
        # PickScore is a CLIP ViT-H/14.
        sizes = {
            "text_config": clip_sizes(1024, 24, 16),
            "vision_config": clip_sizes(1280, 32, 16) | {"patch_size": 14},
        }
        CLIPConfig(**sizes, projection_dim=1024).save_pretrained(work_folder() / "clip-h")
        given["reward_model"] = str(work_folder() / "clip-h")
    for ranks in (1, 2, 4, 8):
        cluster = Cluster(ranks, ranks, 80 * GIB)
        job, config = planned_job(given, cluster)
        if best := next(
            (each for each in predictions(Estimator(job, config, cluster), config) if each.fits(cluster)), None
        ):
            kept = ("pretrained_model_name_or_path", "method", "rank", "mixed_precision", "num_frames", "resolution")
            plain = planned_job({name: given[name] for name in kept if name in given} | {"center_crop": True}, cluster)
            weights, usual = best.held.weights, Estimator(*plain, cluster).held(best.layout).weights
            rewards = sum(reward.memory_bytes() for reward in job.on_policy.rewards) if job.on_policy else 0
            figures = f"{weights / GIB:.1f} | {(weights - rewards) / usual:.2f} | {best.peak / GIB:.1f}"
            print(f"| {family} | {algorithm} | {ranks} | {best.layout.strategy} | {figures} |", flush=True)
            return
    print(f"| {family} | {algorithm} | does not fit on 8 |", flush=True)


def _time_jobs(script: Path, steps: int, rounds: int) -> None:
    """Time whole DPO jobs on two ranks, from cold caches, in turn with diffusers' script."""
    (base, data), folder = _prepared(4), work_folder()
    flags = [f"--pretrained_model_name_or_path={base}", f"--dataset_name={data}", f"--output_dir={folder / 'run'}"]
    flags += ["--resolution=256", "--train_batch_size=1", f"--max_train_steps={steps}", "--seed=0"]
    commands = {
        "script": ["-m", "benchmarks.observed", str(script.absolute())],
        "shardtrain": ["-m", "shardtrain", "train", "--method=lora", "--algorithm=dpo"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            for stale in ("run", "cache"):
                shutil.rmtree(folder / stale, ignore_errors=True)
            watched = watch([*torchrun(2), *command, *flags], folder / "log.txt", lambda seconds: False)
            seconds[name].append(watched.seconds)
            print(f"{name}: {watched.seconds:.0f} s, {watched.peak_bytes_a_process / GIB:.2f} GiB a rank", flush=True)
    print("Speed:", spread([theirs / ours for theirs, ours in zip(*seconds.values(), strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("updates", "plans", "script"), nargs="?", default="updates")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stock_script", type=Path, help="diffusers' train_diffusion_dpo.py.")
    options = parser.parse_args()
    if options.part == "updates":
        print("| Algorithm | Ours, s | Plain, s | Ratio |\n|---|--:|--:|--:|")
        for algorithm in _SETTINGS:
            _time_updates(algorithm, options.steps)
        leave()
    elif options.part == "plans":
        print(
            "| Model | Algorithm | Devices | Layout | Weights | Of supervised | Peak |\n|---|---|--:|---|--:|--:|--:|"
        )
        for path in sorted(_CONFIGS.iterdir()):
            _plan(path)
    else:
        _time_jobs(options.stock_script or sys.exit("script needs --stock_script"), options.steps, options.rounds)


if __name__ == "__main__":
    main()
