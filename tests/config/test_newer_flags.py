"""The flags of diffusers' newer scripts, and those of validation, do what they say."""

import pytest
import torch
import yaml
from PIL import Image

from shardtrain import ShardtrainError
from shardtrain.config.parsing import overridden, recorded_settings
from shardtrain.export.lora.adapters import lora_layers
from shardtrain.families.base.draws import Draws
from shardtrain.families.registry import FAMILIES
from shardtrain.training.setup.settings import resolve_config
from tests.config.test_parsing import settings_of
from tests.support.inprocess import CPU, method_for
from tests.support.models import write_data
from tests.support.pairs import pair_settings
from tests.support.runs import train


def test_flags_that_are_short_for_others_are_recorded_as_those():
    given = settings_of("--method=lora", "--cache_latents", "--offset_noise", "--caption_dropout=0.2")
    recorded = recorded_settings(resolve_config(given, FAMILIES["sd"]))
    expected = {"precompute": "on", "center_crop": True, "noise_offset": 0.1, "proportion_empty_prompts": 0.2}
    assert {name: recorded[name] for name in expected} == expected
    assert not recorded.keys() & {"cache_latents", "offset_noise"}


def test_a_flag_displaces_the_configs_other_way_to_shift_only_if_it_is_on():
    assert overridden({"flow_shift": 3.0}, {"dynamic_shift": True}) == {"dynamic_shift": True}
    assert overridden({"flow_shift": 3.0}, {"dynamic_shift": False})["flow_shift"] == 3.0


@pytest.mark.parametrize(
    ("settings", "first", "last", "share"),
    [
        ({"timestep_bias_strategy": "later"}, 750, 1000, 0.5),
        ({"timestep_bias_strategy": "earlier", "timestep_bias_portion": 0.5}, 0, 500, 0.75),
        ({"timestep_bias_strategy": "range", "timestep_bias_begin": 100, "timestep_bias_end": 200}, 100, 200, 0.25),
    ],
)
def test_biased_timesteps_are_drawn_three_times_as_often(base, settings, first, last, share):
    method = method_for({"pretrained_model_name_or_path": base("sd"), "timestep_bias_multiplier": 3, **settings})
    drawn = method.family.objective.noised(torch.zeros(4000, 1, 1, 1), Draws(list(range(4000)), CPU)).timesteps
    assert ((first <= drawn) & (drawn < last)).float().mean().item() == pytest.approx(share, abs=0.025)


@pytest.mark.parametrize(("family", "stack"), [("sd3", "transformer_blocks"), ("z_image", "layers")])
def test_lora_blocks_choose_among_a_transformers_blocks(base, family, stack):
    def adapted(blocks):
        settings = {"pretrained_model_name_or_path": base(family), "method": "lora", "lora_blocks": blocks}
        return list(
            lora_layers(method_for({**settings, "lora_layers": ("to_k",)}).make_blueprints()["transformer"].model)
        )

    assert [name.rsplit(".", 2)[0] for name in adapted("1")] == [f"{stack}.1"]
    with pytest.raises(ShardtrainError, match=r'no block "7".*choose from 0 to'):
        adapted("0, 7")


def test_a_list_of_buckets_and_validations_own_size_and_guidance(base, tmp_path):
    data, run = write_data(tmp_path / "data", sizes=((40, 20), (16, 16))), tmp_path / "out"
    validation = {"validation_prompt": "a", "validation_size": [24, 8], "validation_inference_steps": 1}
    validation |= {"num_validation_images": 1, "validation_negative_prompt": "blur", "validation_guidance_scale": 2}
    settings = {**pair_settings("qwen_image", "lora", base, data), **validation, "output_dir": run}
    output = train(
        {**settings, "use_aspect_ratio_buckets": True, "aspect_ratio_buckets": "16,16; 8,24", "max_train_steps": 1},
        ranks=1,
    )
    assert "3 at 16w x 16h, 4 at 24w x 8h" in output
    assert Image.open(run / "validation/step-1/prompt-0-image-0.png").size == (24, 8)
    assert "prompt='a', width=24, height=8, true_cfg_scale=2.0, negative_prompt='blur'" in output
    recorded = yaml.safe_load((run / "run.yaml").read_text())
    assert (recorded["aspect_ratio_buckets"], recorded["bucket_list"]) == (True, "16,16; 8,24")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("sd", {"bucket_list": "16x16"}, "not height,width pairs"),
        ("sd", {"bucket_list": "16,20"}, "--bucket_list 20 must be a multiple of 8"),
        ("sd", {"timestep_bias_strategy": "range", "timestep_bias_end": 1001}, "no range in 0 to 1000"),
        ("flux", {"validation_negative_prompt": "blur"}, "is for the family"),
        ("flux", {"dynamic_shift": True, "flow_shift": 2.0}, "give only one"),
        ("z_image", {"method": "lora", "train_text_encoder": True}, "is for the family"),
    ],
)
def test_what_cannot_be_honoured_is_refused(base, family, settings, message):
    with pytest.raises(ShardtrainError, match=message):
        method_for({"pretrained_model_name_or_path": base(family), **settings})
