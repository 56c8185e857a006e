"""Every tensor of a LoRA that training starts from is used, or named in a refusal."""

import diffusers
import peft
import pytest
import torch
from safetensors.torch import save_file

from shardtrain import ShardtrainError
from tests.support import models
from tests.support.inprocess import method_for, whole_models

BLOCK = "down_blocks.1.attentions.0.transformer_blocks.{}.attn1.to_q"


def pair(key, down="lora_A", up="lora_B"):
    return {f"{key}.{down}.weight": torch.randn(2, 16), f"{key}.{up}.weight": torch.randn(16, 2)}


def kohya(block):
    key = "lora_unet_" + BLOCK.format(block).replace(".", "_")
    return {**pair(key, "lora_down", "lora_up"), f"{key}.alpha": torch.tensor(1.0)}


def unet_with(base, **settings):
    return whole_models(method_for({"pretrained_model_name_or_path": base("sd"), "method": "lora", **settings}))["unet"]


FITTING = pair(f"unet.{BLOCK.format(0)}")
SURPLUS = {
    "a deeper model": ({**FITTING, **pair(f"unet.{BLOCK.format(1)}")}, r"transformer_blocks\.1"),
    "a deeper model, by kohya": ({**kohya(0), **kohya(3)}, "transformer_blocks_3"),
    "a second text encoder": ({**FITTING, **pair("text_encoder_2.encoder.layers.0.mlp.fc1")}, "text_encoder_2"),
    "dropped in conversion": ({**kohya(0), "lora_unet_conv_in.dora_scale": torch.rand(8)}, "dora_scale"),
}


@pytest.mark.parametrize(("tensors", "named"), SURPLUS.values(), ids=SURPLUS)
def test_tensors_with_no_place_are_named(base, tmp_path, tensors, named):
    save_file(tensors, tmp_path / "start.safetensors")
    with pytest.raises(ShardtrainError, match=f"no place for: .*{named}"):
        unet_with(base, lora_model_name_or_path=tmp_path)


@pytest.mark.parametrize("dora", [False, True])
def test_a_folder_that_peft_saved_keeps_its_strength(base, tmp_path, dora):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_v", "conv1"], use_rslora=True, use_dora=dora)
    stock = peft.get_peft_model(diffusers.UNet2DConditionModel.from_pretrained(base("sd"), subfolder="unet"), config)
    models.perturbed(torch.nn.ParameterList(p for p in stock.parameters() if p.requires_grad), 0.2)
    stock.save_pretrained(tmp_path)
    inputs = (torch.randn(1, 4, 8, 8), 5, torch.randn(1, 3, models.WIDTH))
    torch.testing.assert_close(unet_with(base, lora_model_name_or_path=tmp_path)(*inputs), stock(*inputs))


def test_all_linear_adapts_what_peft_would(base):
    def adapted(model):
        return [name for name, module in model.named_modules() if isinstance(module, peft.tuners.lora.LoraLayer)]

    expected = peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), models.unet())
    assert adapted(unet_with(base, lora_layers=("all-linear",))) == adapted(expected) != []
