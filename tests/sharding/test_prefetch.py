import diffusers
import torch
from torch.distributed.fsdp import FSDPModule

import shardtrain
from shardtrain.sharding.fsdp.prefetch import learning_prefetch_order
from tests.support import models
from tests.support.ranks import on_ranks
from tests.support.traffic import Traffic


def test_the_frozen_denoisers_first_gather_starts_within_the_controlnet(base, start_controlnet):
    folder = base("sd")

    def work():
        controlnet = shardtrain.load_sharded(diffusers.ControlNetModel, start_controlnet)
        unet = shardtrain.load_sharded(diffusers.UNet2DConditionModel, folder, subfolder="unet", trainable=False)
        inputs = torch.randn(1, 4, 8, 8), 1, torch.randn(1, 3, models.WIDTH)

        def gathers():
            """How many by the end of the ControlNet, of the forward pass and of the backward pass."""
            with Traffic() as meter:
                down, middle = controlnet(*inputs, torch.rand(1, 3, 16, 16), return_dict=False)
                counts = [meter.gathers]
                output = unet(*inputs, down_block_additional_residuals=down, mid_block_additional_residual=middle)
                counts.append(meter.gathers)
                output.sample.sum().backward()
            return [*counts, meter.gathers]

        with learning_prefetch_order([controlnet, unet]):
            before = gathers()
        return before, gathers()

    before, after = on_ranks(2, work)[0]
    assert after == [before[0] + 1, before[1], before[2] - 1]


def test_a_unit_inside_a_stage_with_several_outputs_is_gathered_once_a_pass(start_controlnet):
    def work():
        policy = shardtrain.class_policy("DownBlock2D", "CrossAttnDownBlock2D", "Downsample2D")
        controlnet = shardtrain.shard(diffusers.ControlNetModel.from_pretrained(start_controlnet), policy=policy)
        inputs = torch.randn(1, 4, 8, 8), 1, torch.randn(1, 3, models.WIDTH), torch.rand(1, 3, 16, 16)

        def run():
            down, middle = controlnet(*inputs, return_dict=False)
            sum(residual.sum() for residual in (*down, middle)).backward()

        with learning_prefetch_order([controlnet]):
            run()
        with Traffic() as meter:
            run()
        return meter.gathers, sum(isinstance(module, FSDPModule) for module in controlnet.modules())

    gathers, units = on_ranks(2, work)[0]
    assert gathers == 2 * units
