"""Any layout gives the weights of a plain loop over stock diffusers."""

import pytest

from tests.support.reference import train_controlnet
from tests.support.runs import COMMON, assert_same_training, column, distance, stored_group, train

GLOBAL_BATCH = 12
RECIPE = {"max_train_steps": 4, "lr_scheduler": "cosine", "lr_warmup_steps": 1, "max_grad_norm": 0.005, "use_ema": True}
CLASSES = {"wrap_policy": "classes", "wrap_classes": ["ResnetBlock2D", "BasicTransformerBlock", "CLIPEncoderLayer"]}
SIZE = {"wrap_policy": "size", "wrap_min_params": 2000}
WHOLE = {"shard_frozen": "off"}

LAYOUTS = {
    "one rank": (1, 1, {}),
    "one rank, accumulating": (1, 3, {"sharding_strategy": "none", **WHOLE}),
    "full": (2, 1, {}),
    "full, three ranks, accumulating, size": (3, 2, SIZE),
    "full, checkpointing, classes": (2, 2, {**CLASSES, "gradient_checkpointing": True}),
    "grad_op, three ranks, classes": (3, 1, {"sharding_strategy": "grad_op", **CLASSES}),
    "grad_op, accumulating, frozen whole": (2, 3, {"sharding_strategy": "grad_op", **WHOLE}),
    "hybrid, size, checkpointing": (4, 1, {"sharding_strategy": "hybrid", **SIZE, "gradient_checkpointing": True}),
    "hybrid, accumulating": (4, 3, {"sharding_strategy": "hybrid"}),
    "none": (3, 1, {"sharding_strategy": "none", **WHOLE}),
    "none, accumulating, workers": (2, 2, {"sharding_strategy": "none", **WHOLE, "dataloader_num_workers": 1}),
    "auto": (2, 1, {"sharding_strategy": None, "shard_frozen": None, "precompute": None}),
}


def compare(job, ranks, accumulation, settings):
    settings = {**COMMON, **job, **RECIPE, **settings}
    reference = train_controlnet(settings, GLOBAL_BATCH)
    batch = {"train_batch_size": GLOBAL_BATCH // ranks // accumulation, "gradient_accumulation_steps": accumulation}
    output = train({**settings, **batch}, ranks, ranks_on_node=2 if ranks == 4 else None)
    run = job["output_dir"]
    assert min(reference["grad_norm"]) > RECIPE["max_grad_norm"], "clipping must be active"
    for name in ("loss", "grad_norm", "lr"):
        assert column(run, name) == pytest.approx(reference[name], rel=1e-4), name
    assert_same_training(stored_group(run / "checkpoint-4"), reference["weights"], reference["start"])
    assert_same_training(stored_group(run / "checkpoint-4", "ema"), reference["ema"], reference["start"])
    assert distance(reference["ema"], reference["weights"]) > 0.01 * distance(reference["start"], reference["weights"])
    return output


@pytest.mark.parametrize(("ranks", "accumulation", "settings"), LAYOUTS.values(), ids=LAYOUTS)
def test_layout(job, ranks, accumulation, settings):
    compare(job, ranks, accumulation, settings)


@pytest.mark.parametrize("family", ["sd", "sd_v"])
def test_objective_and_ema_options(job, base, family):
    options = {
        "snr_gamma": 1.5,
        "noise_offset": 0.1,
        "input_perturbation": 0.1,
        "ema_warmup": True,
        "offload_ema": True,
    }
    compare(job, 2, 1, {"pretrained_model_name_or_path": base(family), **options})
