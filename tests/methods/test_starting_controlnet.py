"""--controlnet_model_name_or_path starts from a transformer's ControlNet, if it is one that the family can drive."""

import json

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from tests.support.pairs import pair_settings
from tests.support.runs import refused, train
from tests.support.tiers import tiered

WIDER = ({"num_attention_heads": 4}, "it is 32 wide, and the transformer is 16")
ODD = "it takes channels that no stock pipeline gives"
MISFITS = {
    "sd3": [WIDER, ({"extra_conditioning_channels": 2}, ODD)],
    "flux": [WIDER, ({"conditioning_embedding_channels": 4}, "those that take pixels")],
    "qwen_image": [WIDER, ({"extra_condition_channels": 8}, ODD)],
    "z_image": [({"dim": 32}, WIDER[1]), ({"control_layers_places": [0, 2]}, "it controls block 2")],
}
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("family", tiered(MISFITS, quick=["flux"]))
def test_an_export_is_a_start_and_another_kind_is_refused(family, base, data, tmp_path):
    settings = {**pair_settings(family, "controlnet", base, data), "max_train_steps": 1}
    first, second, misfit = (tmp_path / name for name in ("first", "second", "misfit"))
    train({**settings, "output_dir": first}, ranks=1)
    settings = {name: value for name, value in settings.items() if not name.endswith("_layers")}
    # The first update of a warm-up has a rate of zero.
    still = {"lr_scheduler": "constant_with_warmup", "controlnet_model_name_or_path": first, "seed": 99}
    train({**settings, **still, "output_dir": second})
    torch.testing.assert_close(load_file(second / WEIGHTS), load_file(first / WEIGHTS), rtol=0, atol=0)

    config = json.loads((first / "config.json").read_text())
    for changes, message in MISFITS[family]:
        getattr(diffusers, config["_class_name"]).from_config(config | changes).save_pretrained(misfit)
        output = refused({**settings, "controlnet_model_name_or_path": misfit, "output_dir": tmp_path / "none"})
        assert f"the ControlNet {misfit}: {message}" in output
