"""The library on models that someone else wrapped, and on models that the trainer does not know."""

import diffusers
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import shardtrain
from shardtrain.export.gather import gather
from shardtrain.sharding.shards import local_bytes
from tests.sharding.test_summon import picture
from tests.support import models
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical
from tests.support.tiers import full

CONTROLNET = diffusers.ControlNetModel
RESNET = diffusers.models.resnet.ResnetBlock2D


def fsdp1(model, **options):
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([RESNET]), **options
    )


def fsdp2(model):
    for block in model.down_blocks:
        fully_shard(block)
    return fully_shard(model)


def nested(model):
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, RESNET))
    model.mid_block = torch.compile(model.mid_block, backend="eager")
    return torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")


WRAPPERS = {
    "plain": lambda model: model,
    "fsdp1": fsdp1,
    "fsdp1 with original parameters": lambda model: fsdp1(model, use_orig_params=True),
    "fsdp2": fsdp2,
    "compiled, ddp and checkpointed": nested,
}


def test_any_wrapper_gives_the_stock_model_and_stock_files(base, start_controlnet, tmp_path):
    folder = base("sd")

    def work():
        stock = CONTROLNET.from_pretrained(start_controlnet)
        expected = picture(folder, stock)
        for name, wrap in WRAPPERS.items():
            model = wrap(CONTROLNET.from_pretrained(start_controlnet))
            assert_identical(shardtrain.full_state_dict(model), stock.state_dict())
            with shardtrain.summon_full_params(model) as plain:
                assert [type(module) for module in plain.modules()] == [type(module) for module in stock.modules()], (
                    name
                )
                assert np.array_equal(picture(folder, plain), expected), name
            shardtrain.save_pretrained(model, tmp_path / name)
            assert_identical(CONTROLNET.from_pretrained(tmp_path / name).state_dict(), stock.state_dict())

    on_ranks(2, work)


@pytest.mark.full
def test_an_fsdp1_controlnet_fails_in_the_stock_pipeline_after_unwrap_model(base, start_controlnet):
    folder = base("sd")

    def work():
        accelerator = Accelerator(cpu=True)
        model = fsdp1(CONTROLNET.from_pretrained(start_controlnet))
        with shardtrain.summon_full_params(model) as plain:
            image = picture(folder, plain)
        with pytest.raises(shardtrain.ShardtrainError, match="taken out of its FSDP1 wrapper"):
            shardtrain.full_state_dict(accelerator.unwrap_model(model))
        with pytest.raises(RuntimeError):
            picture(folder, accelerator.unwrap_model(model))
        return image

    assert np.array_equal(on_ranks(2, work)[0], picture(folder, CONTROLNET.from_pretrained(start_controlnet)))


@pytest.mark.parametrize("wrapped_by_peft", [False, full(True)])
def test_adapters_stay_in_the_summoned_model_and_are_saved_beside_it(base, tmp_path, wrapped_by_peft):
    folder = base("sd")
    torch.manual_seed(0)
    inputs = torch.randn(1, 4, 8, 8), 1, torch.randn(1, 3, models.WIDTH)

    def work():
        unet = diffusers.UNet2DConditionModel.from_pretrained(folder, subfolder="unet")
        adapter = LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_v"], init_lora_weights=False)
        torch.manual_seed(0)
        model = get_peft_model(unet, adapter) if wrapped_by_peft else unet.add_adapter(adapter) or unet
        expected = model(*inputs).sample.detach()
        shardtrain.shard(model)
        with shardtrain.summon_full_params(model) as plain:
            assert type(plain) is diffusers.UNet2DConditionModel
            torch.testing.assert_close(plain(*inputs).sample, expected)
        shardtrain.save_pretrained(model, tmp_path)
        return expected

    expected = on_ranks(2, work)[0]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        folder, unet=diffusers.UNet2DConditionModel.from_pretrained(tmp_path)
    )
    assert not torch.allclose(pipeline.unet(*inputs).sample, expected, atol=1e-3)
    pipeline.load_lora_weights(str(tmp_path), weight_name="pytorch_lora_weights.safetensors")
    torch.testing.assert_close(pipeline.unet(*inputs).sample, expected)


def other_models():
    """By class name: a tiny config, and the arguments of a forward pass."""
    r, heads, time = (
        torch.randn,
        {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8},
        torch.tensor([5]),
    )
    text = {"encoder_hidden_states": r(1, 3, 16), "timestep": time}
    image = {"hidden_states": r(1, 4, 8, 8), **text}
    caption = {
        **heads,
        "in_channels": 4,
        "out_channels": 4,
        "sample_size": 8,
        "caption_channels": 16,
        "cross_attention_dim": 16,
    }
    return {
        "PixArtTransformer2DModel": (
            caption,
            {**image, "added_cond_kwargs": {"resolution": None, "aspect_ratio": None}},
        ),
        "SanaTransformer2DModel": ({**caption, "num_cross_attention_heads": 2, "cross_attention_head_dim": 8}, image),
        "QwenImageTransformer2DModel": (
            {**heads, "in_channels": 16, "out_channels": 4, "joint_attention_dim": 16, "axes_dims_rope": (4, 2, 2)},
            {"hidden_states": r(1, 4, 16), **text, "timestep": time / 10, "img_shapes": [(1, 2, 2)]},
        ),
        "Flux2Transformer2DModel": (
            {
                **heads,
                "in_channels": 4,
                "num_single_layers": 2,
                "joint_attention_dim": 16,
                "axes_dims_rope": (2, 2, 2, 2),
            },
            {
                "hidden_states": r(1, 4, 4),
                **text,
                "guidance": time / 2,
                "img_ids": torch.zeros(4, 4),
                "txt_ids": torch.zeros(3, 4),
            },
        ),
        "WanTransformer3DModel": (
            {
                **heads,
                "attention_head_dim": 12,
                "in_channels": 4,
                "out_channels": 4,
                "text_dim": 16,
                "ffn_dim": 32,
                "rope_max_seq_len": 8,
            },
            {"hidden_states": r(1, 4, 2, 4, 4), **text},
        ),
        "AutoencoderKL": (dict(models.vae().config), {"sample": r(1, 3, 16, 16)}),
    }


def test_shard_step_summon_save_and_gather_work_on_any_model(tmp_path):
    def work():
        torch.manual_seed(0)
        for name, (config, inputs) in other_models().items():
            model_class, accelerator = getattr(diffusers, name), Accelerator(cpu=True)
            stock = model_class.from_config(config)
            shardtrain.save_pretrained(stock, tmp_path / name / "start")
            model = shardtrain.load_sharded(model_class, tmp_path / name / "start")
            assert sum(map(local_bytes, model.parameters())) < 0.55 * sum(p.nbytes for p in stock.parameters())
            for each in (stock, model):
                optimizer = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)
                each(**inputs).sample.square().mean().backward()
                optimizer.step()
            with shardtrain.summon_full_params(model) as plain:
                assert type(plain) is model_class
                torch.testing.assert_close(plain(**inputs).sample, stock(**inputs).sample, msg=name)
            shardtrain.save_pretrained(model, tmp_path / name / "saved")
            shardtrain.register_state_hooks(accelerator, model, optimizer, name="model")
            accelerator.save_state(tmp_path / name / "state")
            (gathered,) = gather(
                tmp_path / name / "state/model_state", tmp_path / name / str(accelerator.process_index)
            )
            for folder in (tmp_path / name / "saved", gathered):
                torch.testing.assert_close(model_class.from_pretrained(folder).state_dict(), stock.state_dict())

    on_ranks(2, work)
