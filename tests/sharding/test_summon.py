import gc
import json
import weakref

import diffusers
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardtrain
from tests.support import models
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical
from tests.support.tiers import full

CONTROLNET = diffusers.ControlNetModel


def picture(base, controlnet):
    pipeline = diffusers.StableDiffusionControlNetPipeline.from_pretrained(base, controlnet=controlnet)
    generator = torch.Generator().manual_seed(0)
    return pipeline("cat", models.noise_image(0), num_inference_steps=2, generator=generator, output_type="np").images


def forward(controlnet):
    torch.manual_seed(0)
    return controlnet(torch.randn(1, 4, 8, 8), 1, torch.randn(1, 3, models.WIDTH), torch.rand(1, 3, 16, 16))


@pytest.mark.parametrize("strategy", ["full", full("grad_op"), full("none")])
def test_the_stock_pipeline_takes_the_summoned_model_and_training_is_untouched(base, start_controlnet, strategy):
    folder = base("sd")

    def work():
        stock = CONTROLNET.from_pretrained(start_controlnet)
        model = shardtrain.shard(CONTROLNET.from_pretrained(start_controlnet).train(), strategy=strategy)
        forward(model)  # With no backward pass, which leaves gathered weights behind.
        with shardtrain.summon_full_params(model) as plain:
            assert type(plain) is CONTROLNET
            assert [type(module) for module in plain.modules()] == [type(module) for module in stock.modules()]
            image = picture(folder, plain) if dist.get_rank() == 0 else None
            storage = weakref.ref(plain.conv_in.weight.untyped_storage())
            for parameter in plain.parameters():
                parameter.zero_()
        gc.collect()
        assert storage() is None
        assert model.training
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        assert_identical(shardtrain.full_state_dict(model), stock.state_dict())
        for each in (model, stock):
            forward(each).mid_block_res_sample.sum().backward()
        torch.testing.assert_close(model.conv_in.weight.grad.full_tensor(), stock.conv_in.weight.grad)
        return image

    assert np.array_equal(on_ranks(2, work)[0], picture(folder, CONTROLNET.from_pretrained(start_controlnet)))


def test_options_of_summon(start_controlnet):
    def work():
        model = shardtrain.load_sharded(CONTROLNET, start_controlnet)
        with shardtrain.summon_full_params(model, dtype=torch.bfloat16, device="cpu", rank0_only=True) as plain:
            found = plain and dict(plain.state_dict())
        return found, len(shardtrain.full_state_dict(model, rank0_only=True))

    (first, count), second = on_ranks(2, work)
    assert_identical(first, CONTROLNET.from_pretrained(start_controlnet, dtype=torch.bfloat16).state_dict())
    assert count == len(first)
    assert second == (None, 0)


def test_save_pretrained_writes_stock_files_and_replaces_an_earlier_split(start_controlnet, tmp_path):
    def work():
        model = shardtrain.load_sharded(CONTROLNET, start_controlnet)
        shardtrain.save_pretrained(model, tmp_path / "split", max_shard_size="30KB", dtype=torch.float16)
        shardtrain.save_pretrained(model, tmp_path / "single", max_shard_size="30KB")
        shardtrain.save_pretrained(model, tmp_path / "single")

    on_ranks(3, work)
    stock = CONTROLNET.from_pretrained(start_controlnet)
    assert sorted(p.name for p in (tmp_path / "single").iterdir()) == sorted(p.name for p in start_controlnet.iterdir())
    assert json.loads((tmp_path / "single/config.json").read_text()) == json.loads(
        (start_controlnet / "config.json").read_text()
    )
    assert_identical(CONTROLNET.from_pretrained(tmp_path / "single").state_dict(), stock.state_dict())
    assert len(list((tmp_path / "split").glob("*.safetensors"))) > 2
    assert_identical(CONTROLNET.from_pretrained(tmp_path / "split").state_dict(), stock.half().float().state_dict())


def test_a_failed_save_raises_on_every_rank(start_controlnet, tmp_path):
    (tmp_path / "file").touch()

    def work():
        model = shardtrain.load_sharded(CONTROLNET, start_controlnet)
        with pytest.raises(shardtrain.ShardtrainError, match="could not write"):
            shardtrain.save_pretrained(model, tmp_path / "file/out")
        with pytest.raises(shardtrain.ShardtrainError, match="already sharded"):
            shardtrain.shard(model)
        with pytest.raises(shardtrain.ShardtrainError, match="does not divide"):
            shardtrain.shard(models.unet(), strategy="hybrid", shard_group_size=3)

    on_ranks(2, work)
