from pathlib import Path

import pytest
import torch
import yaml

from shardtrain.families.registry import FAMILIES
from shardtrain.methods.registry import METHODS
from tests.support.pairs import (
    EDITING,
    PAIRS,
    VIDEO,
    WITH_LANGUAGE_MODELS,
    WORD,
    data_settings,
    image_encoder,
    text_settings,
)
from tests.support.runs import COMMON, metrics, stored_group, train
from tests.support.tiers import tiered_cases

CONFIGS = Path(__file__).parents[2] / "configs"
# The method with which `make test` trains each family.
QUICK = dict(PAIRS) | {"sd": "controlnet", "sdxl": "textual_inversion", "sd3": "full", "qwen_image": "controlnet"}
CASES = tiered_cases({"-".join(pair): pair for pair in PAIRS}, quick=[*map("-".join, QUICK.items()), "sd-ip_adapter"])


def test_there_is_one_for_every_pair():
    assert sorted(path.stem for path in CONFIGS.glob("*.yaml")) == sorted(map("_".join, PAIRS))


def test_the_quick_tier_trains_every_registered_family_and_method():
    families, methods = zip(*(case.values for case in CASES if not case.marks), strict=True)
    assert {*families, "wan_vace"} == {family.name for family in FAMILIES}, "test_control_configs.py has VACE"
    assert set(methods) == {method.name for method in METHODS}


@pytest.mark.parametrize(("family", "method"), CASES)
def test_it_trains_a_tiny_model_of_its_family(family, method, base, data, tmp_path):
    path = CONFIGS / f"{family}_{method}.yaml"
    own = yaml.safe_load(path.read_text())
    tiny = {
        "pretrained_model_name_or_path": base(family),
        "resolution": 16,
        "train_batch_size": 1,
        "max_train_steps": 1,
        "lr_warmup_steps": 0,
        "dataloader_num_workers": 0,
        "num_validation_images": 0,
        "bucket_step": 8 if own.get("aspect_ratio_buckets") else None,
        "max_sequence_length": 16 if "max_sequence_length" in own else None,
    }
    if family.startswith(WITH_LANGUAGE_MODELS):
        tiny |= text_settings(family) | {"max_sequence_length": 40}
    if family in (*EDITING, *VIDEO):
        tiny |= {"bucket_step": None, "bucket_list": "16,16"} | (
            {"max_sequence_length": 512} if family in VIDEO else {}
        )
    if family.startswith("qwen_image_edit"):
        # Each reference is encoded at a megapixel, which some CPUs do very slowly in bf16.
        tiny |= {"max_train_samples": 1, "mixed_precision": "no"}
    if method == "ip_adapter":
        tiny["image_encoder_name_or_path"] = image_encoder(base)
    tiny |= data_settings(family, data)
    words = {"placeholder_token": WORD, "initializer_token": "a"} if method == "textual_inversion" else {}
    unset = dict.fromkeys(COMMON)
    output = train({**unset, "config": path, **tiny, **words, "output_dir": tmp_path}, ranks=1)
    assert f"Training {family} {method}" in output
    # Qwen-Image's published config has this key, of which diffusers warns.
    assert [line for line in output.splitlines() if "warning" in line and "pooled_projection_dim" not in line] == []

    recorded = yaml.safe_load((tmp_path / "run.yaml").read_text())
    (row,) = metrics(tmp_path)
    assert row["lr"] == pytest.approx(float(own["learning_rate"]))
    assert 0.01 < row["loss"] < 100, "an untrained model misses noise of unit variance by about that much"
    # After one update, Adam's first moment is the clipped gradient times 1 - beta1.
    state = stored_group(tmp_path / "checkpoint-1", "optimizer")
    moment = torch.cat([tensor.flatten() for name, tensor in state.items() if name.endswith(".exp_avg")]).norm().item()
    clipped = min(row["grad_norm"], recorded["max_grad_norm"] or row["grad_norm"])
    assert moment == pytest.approx((1 - recorded["adam_beta1"]) * clipped, rel=1e-3)
    assert moment > 0
