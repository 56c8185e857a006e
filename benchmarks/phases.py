"""What `plan` predicts for each phase of a LoRA run that validates, on one device: python -m benchmarks.phases"""

from benchmarks.architectures import write_pipeline
from benchmarks.plans import LARGE_MODELS
from benchmarks.processes import GIB, work_folder
from shardtrain.commands.libraries import quiet_libraries

_SETTINGS = {"method": "lora", "mixed_precision": "bf16", "train_batch_size": 1, "center_crop": True}
_SETTINGS |= {"gradient_checkpointing": True, "validation_prompt": ("a",)}
# The architecture, the device's GiB, and the settings of each row.
_ROWS: list[tuple[str, int, dict[str, object]]] = [
    ("flux2", 80, {}),
    ("qwen-image", 48, {}),
    ("qwen-image", 24, {"quantize_frozen": "nf4"}),
    ("wan-1.3b", 12, {}),
    ("wan-1.3b", 24, {"validation_size": (1280, 720)}),
    ("wan-1.3b", 16, {"validation_size": (1280, 720)}),
]


def main() -> None:
    quiet_libraries()
    from shardtrain.commands.plan import planned_job
    from shardtrain.planning.auto import choose_layout
    from shardtrain.planning.estimator import Estimator
    from shardtrain.planning.job import Cluster

    print("| Model | Device | Settings | Update | Validation | Encoding | Tiles | Fits |")
    print("|---|--:|---|--:|--:|--:|---|---|")
    for name, gib, own in _ROWS:
        folder, cluster = (
            write_pipeline(name, work_folder() / f"{name}-configs", weights=False),
            Cluster(1, 1, gib * GIB),
        )
        settings = {"pretrained_model_name_or_path": str(folder), **_SETTINGS, **LARGE_MODELS[name].settings, **own}
        job, config = planned_job(settings, cluster)
        estimator = Estimator(job, config, cluster)
        best = estimator.predict(choose_layout(estimator, config)[0])
        sizes = " | ".join(f"{size / GIB:.1f}" for size in best.phases(cluster).values())
        print(f"| {name} | {gib} | {own} | {sizes} | {best.layout.tiles_vae} | {best.fits(cluster)} |", flush=True)


if __name__ == "__main__":
    main()
