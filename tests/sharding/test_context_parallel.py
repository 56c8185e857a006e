"""Dividing a sample's tokens among ranks gives the outputs and gradients of one plain process."""

import copy

import diffusers
import pytest
import torch
import torch.distributed as dist

from shardtrain import ShardtrainError, shard, summon_full_params
from shardtrain.distributed.world import join
from shardtrain.sharding.recompute import checkpoint_activations
from shardtrain.sharding.transforms import compile_blocks
from tests.support import models
from tests.support.ranks import on_ranks

HEADS = {"num_attention_heads": 4, "attention_head_dim": 8}
ROPE = {**HEADS, "joint_attention_dim": 8, "in_channels": 16}
Z_SIZES = {"dim": 32, "n_refiner_layers": 2, "n_heads": 4, "n_kv_heads": 4}


def sd3(rows):
    sizes = {**HEADS, "in_channels": 4, "out_channels": 4, "joint_attention_dim": 8, "caption_projection_dim": 32}
    sizes |= {"pooled_projection_dim": 8, "pos_embed_max_size": 8, "dual_attention_layers": (0,), "sample_size": 8}
    inputs = {"hidden_states": torch.randn(2, 4, 2 * rows, 10), "encoder_hidden_states": torch.randn(2, 7, 8)}
    inputs |= {"pooled_projections": torch.randn(2, 8), "timestep": torch.rand(2)}

    def call(transformer, controlnet):
        residuals = controlnet(controlnet_cond=inputs["hidden_states"].cos(), **inputs)[0]
        return transformer(**inputs, block_controlnet_hidden_states=residuals)[0]

    return call, lambda: [
        diffusers.SD3Transformer2DModel(**sizes, num_layers=3),
        diffusers.SD3ControlNetModel(**sizes, num_layers=2),
    ]


def flux_inputs(rows, axes):
    inputs = {"hidden_states": torch.randn(2, 5 * rows, 16), "encoder_hidden_states": torch.randn(2, 3, 8)}
    return inputs | {
        "img_ids": torch.rand(5 * rows, axes) * 9,
        "txt_ids": torch.rand(3, axes),
        "timestep": torch.rand(2),
    }


def flux(rows):
    sizes = {**ROPE, "axes_dims_rope": (2, 2, 4), "pooled_projection_dim": 8, "num_layers": 2, "num_single_layers": 1}
    inputs = flux_inputs(rows, 3) | {"pooled_projections": torch.randn(2, 8)}

    def call(transformer, controlnet):
        double, single = controlnet(controlnet_cond=inputs["hidden_states"].cos(), **inputs, return_dict=False)
        return transformer(**inputs, controlnet_block_samples=double, controlnet_single_block_samples=single)[0]

    return call, lambda: [diffusers.FluxTransformer2DModel(**sizes), diffusers.FluxControlNetModel(**sizes)]


def flux2(rows):
    sizes = {**ROPE, "axes_dims_rope": (2, 2, 2, 2), "num_layers": 1, "num_single_layers": 2, "guidance_embeds": False}
    inputs = flux_inputs(rows, 4)
    return lambda transformer: transformer(**inputs)[0], lambda: [diffusers.Flux2Transformer2DModel(**sizes)]


def qwen_image(rows):
    """Its text is masked, and shorter than the largest group. Its reference has a timestep of its own."""
    sizes = {**ROPE, "axes_dims_rope": (2, 2, 4), "num_layers": 2, "out_channels": 4}
    inputs = {"hidden_states": torch.randn(2, 5 * rows + 2, 16), "encoder_hidden_states": torch.randn(2, 3, 8)}
    inputs |= {"timestep": torch.rand(2), "img_shapes": [[(1, rows, 5), (1, 1, 2)]] * 2}
    inputs["encoder_hidden_states_mask"] = (
        torch.tensor([[True, True, True], [True, False, False]]) if rows > 1 else None
    )

    def call(transformer, controlnet):
        residuals = controlnet(controlnet_cond=inputs["hidden_states"].cos(), **inputs, return_dict=False)
        return transformer(**inputs, controlnet_block_samples=residuals)[0]

    return call, lambda: [
        diffusers.QwenImageTransformer2DModel(**sizes, zero_cond_t=True),
        diffusers.QwenImageControlNetModel(**sizes),
    ]


def z_image(rows):
    inputs = (list(torch.randn(2, 4, 1, 6 * rows, 10)), torch.rand(2), [torch.randn(length, 8) for length in (5, 40)])

    def call(transformer, controlnet):
        residuals = controlnet(*inputs, [latents.cos() for latents in inputs[0]])
        return torch.stack(transformer(*inputs, controlnet_block_samples=residuals)[0])

    def build():
        ropes = {"axes_dims": [2, 2, 4], "axes_lens": [128, 32, 32]}
        transformer = diffusers.ZImageTransformer2DModel(**Z_SIZES, **ropes, in_channels=4, n_layers=3, cap_feat_dim=8)
        for token in (transformer.x_pad_token, transformer.cap_pad_token):
            torch.nn.init.normal_(token)
        controlnet = diffusers.ZImageControlNetModel(**Z_SIZES, control_layers_places=[0, 2], control_in_dim=4)
        controlnet.gradient_checkpointing = False
        return [transformer, diffusers.ZImageControlNetModel.from_transformer(controlnet, copy.deepcopy(transformer))]

    return call, build


def wan(rows):
    sizes = {**HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "num_layers": 2}
    timesteps = torch.rand(2, 3 * rows * 3) if rows > 1 else torch.rand(2)
    inputs = (torch.randn(2, 4, 3, 2 * rows, 6), 1000 * timesteps, torch.randn(2, 515, 8), torch.randn(2, 3, 8))
    sizes |= {"image_dim": 8, "added_kv_proj_dim": 32}
    return lambda transformer: transformer(*inputs)[0], lambda: [diffusers.WanTransformer3DModel(**sizes)]


KINDS = (sd3, flux, flux2, qwen_image, z_image, wan)


def errors(kind, size, *, recompute="full", compiled=False, **options):
    """Two passes of different lengths come before one backward pass, on each group's own samples."""

    def loss(parts, group):
        torch.manual_seed(group)
        return sum(kind(rows)[0](*parts).sin().mean() for rows in (3, 1))

    torch.manual_seed(0)
    plain = [models.perturbed(model) for model in kind(1)[1]()]
    divided, groups = copy.deepcopy(plain), join().size // size
    losses = [loss(plain, group) for group in range(groups)]
    (sum(losses) / groups).backward()
    for model in divided:
        checkpoint_activations(model, recompute)
        if compiled:
            compile_blocks(model)
        shard(model, context_parallel_size=size, **options)
    found = loss(divided, dist.get_rank() // size)
    found.backward()

    pairs = [
        pair
        for pair in zip(*([p for m in ms for p in m.parameters()] for ms in (plain, divided)), strict=True)
        if pair[0].grad is not None
    ]
    expected, gradients = (
        torch.cat([g.flatten() for g in each])
        for each in zip(*((a.grad, b.grad.full_tensor()) for a, b in pairs), strict=True)
    )
    return abs(found.item() - losses[dist.get_rank() // size].item()), (
        (gradients - expected).norm() / expected.norm()
    ).item()


def assert_small(results):
    assert [name for found in results for name, pair in found.items() if not max(pair) < 1e-5] == [], results[0]


@pytest.mark.full
def test_every_transformer_and_controlnet_with_uneven_shares():
    assert_small(on_ranks(4, lambda: {kind.__name__: errors(kind, 4) for kind in KINDS}))


@pytest.mark.full
def test_beside_data_parallelism_hybrid_sharding_and_each_way_to_recompute():
    def work():
        return {
            "hybrid": errors(flux, 2, recompute="selective", strategy="hybrid", shard_group_size=2),
            "wider than the shards": errors(wan, 4, recompute="off", strategy="hybrid", shard_group_size=2),
            "grad_op": errors(qwen_image, 2, recompute="selective", strategy="grad_op"),
        }

    assert_small(on_ranks(4, work))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [flux, qwen_image, wan])
def test_with_compiled_blocks(kind):
    assert_small(on_ranks(2, lambda: {kind.__name__: errors(kind, 2, compiled=True)}, timeout=580))


def test_a_summoned_copy_is_undivided_and_misuse_is_refused():
    def message(action):
        with pytest.raises(ShardtrainError) as caught:
            action()
        return str(caught.value)

    def work():
        torch.manual_seed(0)
        call, build = flux2(2)
        (plain,) = build()
        model = shard(copy.deepcopy(plain), context_parallel_size=2)
        with summon_full_params(model) as whole, torch.no_grad():
            if dist.get_rank():
                torch.testing.assert_close(call(whole), call(plain))

        torch.manual_seed(dist.get_rank())
        found = [message(lambda: flux2(2)[0](model))]
        found.append(message(lambda: shard(build()[0], context_parallel_size=4)))
        found.append(message(lambda: shard(models.unet(), context_parallel_size=2)))
        other = shard(build()[0], context_parallel_size=2)
        torch.manual_seed(0)
        diffusers.models.transformers.transformer_flux2.dispatch_attention_fn = lambda query, *others, **options: query
        return [*found, message(lambda: call(other))]

    expected = (
        "rank 1 passed other inputs than the first rank of its context group",
        "it must divide both the 2 ranks and the 4 attention heads. The sizes that work: 1, 2",
        "a UNet2DConditionModel is none of the transformers whose tokens can be divided",
        'needs the "native" attention backend',
    )
    for messages in on_ranks(2, work):
        assert [text for text, found in zip(expected, messages, strict=True) if text not in found] == [], messages
