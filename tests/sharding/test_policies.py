import diffusers
import pytest
import torch
from torch import nn

from shardtrain import ShardtrainError, block_policy, class_policy, size_policy
from shardtrain.sharding.fsdp.policies import select_units
from shardtrain.sharding.weights.blueprint import empty_model
from tests.support import models


def classes_of(model, policy):
    return [type(module).__name__ for _, module in select_units(model, policy)]


def own_sizes(model, policy):
    claimed, sizes = set(), []
    for _, unit in select_units(model, policy):
        own = [p for p in unit.parameters() if id(p) not in claimed]
        claimed.update(map(id, own))
        sizes.append(sum(p.numel() for p in own))
    return sizes


@pytest.mark.parametrize(
    ("name", "config", "block"),
    [
        ("UNet2DConditionModel", {"cross_attention_dim": 768}, "ResnetBlock2D"),
        ("ControlNetModel", {"cross_attention_dim": 768}, "BasicTransformerBlock"),
        ("UNet2DModel", {}, "ResnetBlock2D"),
        ("DiTTransformer2DModel", {}, "BasicTransformerBlock"),
        ("SD3ControlNetModel", {"sample_size": 16, "pos_embed_max_size": 16}, "JointTransformerBlock"),
        ("FluxControlNetModel", {"num_layers": 4, "num_single_layers": 4}, "FluxSingleTransformerBlock"),
        ("FluxTransformer2DModel", {}, "FluxTransformerBlock"),
    ],
)
def test_blocks_of_full_size_models_are_found_and_no_unit_dominates(name, config, block):
    model = empty_model(getattr(diffusers, name), config)
    assert block in classes_of(model, block_policy())
    sizes = own_sizes(model, block_policy())
    assert len(sizes) > 4
    assert max(sizes) < 0.2 * sum(sizes)


def test_small_blocks_share_the_unit_of_their_stage():
    model = empty_model(diffusers.UNet2DConditionModel, {"cross_attention_dim": 768})
    names = [name for name, _ in select_units(model, block_policy())]
    assert [name for name in names if name.startswith("down_blocks.0")] == ["down_blocks.0"]
    assert "down_blocks.2.resnets.1" in names
    assert "down_blocks.0.resnets.0" in [name for name, _ in select_units(model, block_policy(min_params=1))]


@pytest.mark.parametrize("policy", [block_policy(), block_policy(1), size_policy(500)])
def test_every_unit_is_really_called_and_inner_ones_come_first(policy):
    model, called = models.unet(), set()
    units = select_units(model, policy)
    for name, unit in units:
        unit.register_forward_hook(lambda *_, name=name: called.add(name) and None)
    model(torch.randn(1, 4, 8, 8), 1, torch.randn(1, 3, models.WIDTH))
    names = [name for name, _ in units]
    assert called == set(names)
    assert not any(later.startswith(f"{name}.") for index, name in enumerate(names) for later in names[index:])


def test_size_policy_makes_no_unit_below_its_size():
    sizes = own_sizes(models.unet(), size_policy(3000))
    assert len(sizes) > 3
    assert min(sizes[:-1]) >= 3000


def test_a_class_that_the_model_lacks_is_refused_with_those_it_has():
    with pytest.raises(ShardtrainError, match=r'did you mean "ResnetBlock2D".*BasicTransformerBlock'):
        select_units(models.unet(), class_policy("ResnetBlock"))


def test_a_callable_may_judge_modules_or_list_them():
    model = models.unet()
    assert classes_of(model, lambda module: module is model.mid_block) == classes_of(model, lambda m: [m.mid_block])
    with pytest.raises(ShardtrainError, match=r"down_blocks.*no forward"):
        select_units(model, lambda m: [m.down_blocks])
    with pytest.raises(ShardtrainError, match="not part of"):
        select_units(model, lambda m: [nn.Linear(1, 1)])


def test_tied_weights_stay_in_one_unit():
    encoder = models.part("flux", "text_encoder_2")
    names = [name for name, _ in select_units(encoder, size_policy(1))]
    assert not {"shared", "encoder.embed_tokens", "encoder"} & set(names)
