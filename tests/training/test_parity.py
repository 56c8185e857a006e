"""Any layout gives the weights of a plain loop over stock diffusers."""

import pytest

from tests.support.reference import train_controlnet
from tests.support.runs import (
    COMMON,
    assert_identical,
    assert_same_training,
    column,
    distance,
    refused,
    stored,
    stored_group,
    train,
)
from tests.support.tiers import full, tiered_cases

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
    "none, offloaded, selective": (
        3,
        1,
        {"sharding_strategy": "none", **WHOLE, "cpu_offload": True, "recompute": "selective"},
    ),
    "hybrid, offloaded": (4, 1, {"sharding_strategy": "hybrid", "cpu_offload": True}),
    "grad_op, deferred, selective": (
        2,
        2,
        {"sharding_strategy": "grad_op", "recompute": "selective", "wrap_min_params": 1},
    ),
    "auto": (2, 1, {"sharding_strategy": None, "shard_frozen": None, "precompute": None}),
}
QUICK = ("full, three ranks, accumulating, size", "grad_op, accumulating, frozen whole", "hybrid, offloaded")
QUICK += ("none, accumulating, workers",)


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


@pytest.mark.parametrize(("ranks", "accumulation", "settings"), tiered_cases(LAYOUTS, quick=QUICK))
def test_layout(job, ranks, accumulation, settings):
    compare(job, ranks, accumulation, settings)


@pytest.mark.parametrize("family", [full("sd"), "sd_v"])
def test_objective_and_ema_options(job, base, family):
    options = {
        "snr_gamma": 1.5,
        "noise_offset": 0.1,
        "input_perturbation": 0.1,
        "ema_warmup": True,
        "offload_ema": True,
    }
    compare(job, 2, 1, {"pretrained_model_name_or_path": base(family), **options})


@pytest.mark.full
def test_a_global_batch_size_is_split_by_the_planner_and_kept_on_other_ranks(job):
    settings = {
        **COMMON,
        **job,
        **RECIPE,
        "train_batch_size": None,
        "global_batch_size": GLOBAL_BATCH,
        "checkpointing_steps": 2,
    }
    reference, run = train_controlnet(settings, GLOBAL_BATCH), job["output_dir"]
    assert "--train_batch_size 6 --gradient_accumulation_steps 1" in train(settings)
    resumed = {**settings, "resume_from_checkpoint": "checkpoint-2"}
    assert "pass --global_batch_size 12" in refused({**resumed, "global_batch_size": 6})
    assert "--train_batch_size 5 cannot make" in refused({**resumed, "train_batch_size": 5})
    assert "--train_batch_size 4 --gradient_accumulation_steps 3" in train({**resumed, "train_batch_size": 4}, ranks=1)
    assert_same_training(stored_group(run / "checkpoint-4"), reference["weights"], reference["start"])


@pytest.mark.full
def test_three_replicas_resume_to_the_same_bits(job, tmp_path):
    """With three terms, the order of an all-reduce's additions matters."""
    settings = {
        **job,
        "sharding_strategy": "none",
        **WHOLE,
        "use_ema": True,
        "checkpointing_steps": 1,
        "mixed_precision": "bf16",
    }
    train(settings, ranks=3)
    train(
        {**settings, "output_dir": tmp_path / "again", "resume_from_checkpoint": job["output_dir"] / "checkpoint-1"},
        ranks=3,
    )
    assert_identical(stored(tmp_path / "again/checkpoint-3"), stored(job["output_dir"] / "checkpoint-3"))
