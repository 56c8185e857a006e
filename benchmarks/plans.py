"""What `shardtrain plan` predicts for public models on 80 GiB devices: python -m benchmarks.plans [MODEL ...]"""

import argparse
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.architectures import write_pipeline
from benchmarks.processes import GIB, work_folder
from shardtrain.commands.libraries import quiet_libraries

_IMAGES = {"resolution": 1024}
_480P = {"num_frames": (81,), "bucket_list": "480,832", "resolution": 640}
_720P = {"num_frames": (121,), "bucket_list": "704,1280", "resolution": 960}
_WITH_CONTROLNET = ("lora", "controlnet", "full")


class LargeModel(NamedTuple):
    title: str
    settings: Mapping[str, object] = _IMAGES
    methods: tuple[str, ...] = ("lora", "full")


MODELS = {"sd15": ("SD 1.5", 512), "sdxl": ("SDXL", 1024), "sd35": ("SD3.5 Large", 1024), "flux": ("Flux.1", 1024)}
LARGE_MODELS = {
    "flux2-klein": LargeModel("Flux.2 klein 4B"),
    "z-image": LargeModel("Z-Image", methods=_WITH_CONTROLNET),
    "qwen-image": LargeModel("Qwen-Image", methods=_WITH_CONTROLNET),
    "flux2": LargeModel("Flux.2"),
    "kontext": LargeModel("Flux.1 Kontext"),
    "qwen-image-edit": LargeModel("Qwen-Image-Edit"),
    "qwen-image-edit-plus": LargeModel("Qwen-Image-Edit-2511"),
    "wan-1.3b": LargeModel("Wan 2.1 T2V 1.3B", _480P),
    "wan-14b": LargeModel("Wan 2.1 T2V 14B", _480P),
    "wan-i2v-14b": LargeModel("Wan 2.1 I2V 14B", _480P),
    "wan2.2-a14b": LargeModel("Wan 2.2 T2V A14B", {**_480P, "expert": "high"}),
    "wan2.2-i2v-a14b": LargeModel("Wan 2.2 I2V A14B", {**_480P, "expert": "high"}),
    "wan2.2-5b": LargeModel("Wan 2.2 TI2V 5B", _720P),
}
_SETTINGS = {"mixed_precision": "bf16", "train_batch_size": 1, "gradient_checkpointing": True, "center_crop": True}


def _chosen_models() -> list[str]:
    known = [*MODELS, *LARGE_MODELS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"Compute only these rows: {', '.join(known)}.")
    chosen: list[str] = parser.parse_args().models
    if unknown := [name for name in chosen if name not in known]:
        parser.error(f"no such model: {', '.join(unknown)}; choose from {', '.join(known)}")
    return chosen


def main() -> None:
    chosen = _chosen_models()
    small = {name: model for name, model in MODELS.items() if name in chosen or not chosen}
    large = {name: model for name, model in LARGE_MODELS.items() if name in chosen or not chosen}
    quiet_libraries()
    from shardtrain.commands.plan import planned_job
    from shardtrain.planning.auto import predictions
    from shardtrain.planning.estimator import Estimator, Prediction
    from shardtrain.planning.job import Cluster

    def base(name: str) -> dict[str, object]:
        return {
            "pretrained_model_name_or_path": str(write_pipeline(name, work_folder() / f"{name}-configs", weights=False))
        }

    def fastest(settings: dict[str, object], cluster: Cluster) -> Prediction | None:
        job, config = planned_job(settings, cluster)
        return next((each for each in predictions(Estimator(job, config, cluster), config) if each.fits(cluster)), None)

    if small:
        print(
            "| Model | Devices | Layout | Weights | Optimizer | Peak | Sent an update |\n|---|--:|---|--:|--:|--:|--:|"
        )
    for name, (title, resolution) in small.items():
        for ranks in (1, 8, 64, 512):
            cluster = Cluster(ranks, min(ranks, 8), 80 * GIB)
            best = fastest({**base(name), **_SETTINGS, "method": "full", "resolution": resolution}, cluster)
            if best:
                sizes = (best.held.weights, best.held.optimizer, best.peak, best.sent_bytes or 0)
                columns = " | ".join(f"{size / GIB:.1f}" for size in sizes)
                print(f"| {title} | {ranks} | {best.layout.strategy} | {columns} |", flush=True)
            else:
                print(f"| {title} | {ranks} | does not fit | | | | |", flush=True)

    if large:
        print("\n| Model | Method | Devices | Layout | Weights | Peak | Sent an update |")
        print("|---|---|--:|---|--:|--:|--:|")
    for name, (title, own, methods) in large.items():
        for method in methods:
            job, config = planned_job({**base(name), **_SETTINGS, **own, "method": method}, Cluster(1, 1, 80 * GIB))
            for ranks in (1, 2, 4, 8, 16, 32):
                cluster = Cluster(ranks, min(ranks, 8), 80 * GIB)
                if best := next(
                    (p for p in predictions(Estimator(job, config, cluster), config) if p.fits(cluster)), None
                ):
                    columns = " | ".join(
                        f"{size / GIB:.1f}" for size in (best.held.weights, best.peak, best.sent_bytes or 0)
                    )
                    layout = best.layout.strategy + ", frozen sharded" * best.layout.shard_frozen
                    print(f"| {title} | {method} | {ranks} | {layout} | {columns} |", flush=True)
                    break
            else:
                print(f"| {title} | {method} | 32 | does not fit | | | |", flush=True)
    if chosen:
        return

    inversion = {"method": "textual_inversion", "placeholder_token": "<toy>", "initializer_token": "a"}
    cluster = Cluster(1, 1, 80 * GIB)
    settings = {**base("sd15"), **_SETTINGS, **inversion, "mixed_precision": "fp16", "center_crop": False}
    first = fastest(settings, cluster)
    assert first is not None
    print(f"\nSD 1.5 textual inversion, 512 px, batch 1, fp16, checkpointing, no precompute: {first.peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
