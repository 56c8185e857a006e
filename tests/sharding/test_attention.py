"""Attention without the padding of a batch, and the kernels that are checked before their use."""

import pytest
import torch
from diffusers import ZImageTransformer2DModel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from shardtrain.distributed import device
from shardtrain.families.base.encoders import encode_batch
from shardtrain.sharding import attention_kernels
from shardtrain.sharding.attention import route_attention
from shardtrain.sharding.attention_kernels import TOLERANCE, cudnn_attention, error_against_fp32
from shardtrain.sharding.recompute import RECOMPUTE_MODES, checkpoint_activations
from shardtrain.sharding.shards import trains
from tests.support import emulated_gpu
from tests.support import models as tiny
from tests.support.inprocess import CPU, method_for, random_batch, whole_models
from tests.support.pairs import pair_settings
from tests.support.runs import assert_identical, refused, stored, train
from tests.support.tiers import full


class MaskedCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "scaled_dot_product" in func.__name__ and (kwargs or {}).get("attn_mask") is not None
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("recompute", RECOMPUTE_MODES)
@pytest.mark.parametrize(
    "pair", [("qwen_image", "lora"), full(("qwen_image", "controlnet")), full(("z_image", "full"))], ids=str
)
def test_captions_of_different_lengths_need_no_mask_and_give_the_stock_gradients(base, data, pair, recompute):
    method = method_for(pair_settings(*pair, base, data) | {"max_sequence_length": 96})
    batch, found = random_batch(["a", "a cat " * 12, "a dog"]), []
    for is_routed in (False, True):
        torch.manual_seed(0)
        models = whole_models(method, recompute)
        trained = [tiny.perturbed(model) for model in models.values() if trains(model)]
        for name in method.denoisers if is_routed else ():
            route_attention(models[name], None, method.family.padding_mask)
        with torch.no_grad():
            batch = batch._replace(encoded=encode_batch(method.family.encoders, method.fields, models, batch, CPU))
        with MaskedCalls() as masked:
            loss = method.loss(models, batch, CPU).value
            loss.backward()
        assert bool(masked.count) != is_routed
        found.append([loss, *(p.grad for model in trained for p in model.parameters() if p.grad is not None)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_selective_recomputation_of_blocks_that_share_one_of_several_masks():
    """The real Z-Image has two blocks for the captions alone, before those for all tokens."""
    sizes = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8, "axes_dims": [8, 4, 4], "in_channels": 4}
    model = tiny.perturbed(ZImageTransformer2DModel(n_layers=2, n_refiner_layers=2, **sizes))
    inputs, found = (list(torch.randn(2, 4, 1, 4, 4)), torch.rand(2), [torch.randn(5, 8), torch.randn(40, 8)]), []
    for name in ("x_pad_token", "cap_pad_token"):
        torch.nn.init.normal_(getattr(model, name))
    for _ in range(2):
        loss = torch.stack(model(*inputs, return_dict=False)[0]).square().mean()
        found.append(torch.autograd.grad(loss, list(model.parameters())))
        checkpoint_activations(model, "selective")
        route_attention(model, None, "attention_mask")
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


_PLANS = {}


class _CachedPlan(torch.autograd.Function):
    """cuDNN's fault: the incoming gradient is read with the strides that the first one of its shape had."""

    @staticmethod
    def forward(ctx, output):
        return output.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.as_strided(gradient.shape, _PLANS.setdefault(gradient.shape, gradient.stride()))


def faulty(*inputs, **options):
    return _CachedPlan.apply(scaled_dot_product_attention(*inputs, **options))


def test_the_check_finds_cudnns_fault_and_one_layout_of_the_gradient_avoids_it(monkeypatch):
    inputs = [torch.empty(2, 24, 3, 16, dtype=torch.bfloat16).transpose(1, 2)] * 3
    assert 0 < error_against_fp32(scaled_dot_product_attention, inputs, {}) < TOLERANCE / 3
    assert error_against_fp32(faulty, inputs, {}) > 1
    _PLANS.clear()
    monkeypatch.setattr(attention_kernels, "sdpa_kernel", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(
        attention_kernels,
        "scaled_dot_product_attention",
        lambda query, *others: (faulty if query.dtype == torch.bfloat16 else scaled_dot_product_attention)(
            query, *others
        ),
    )
    assert error_against_fp32(cudnn_attention, inputs, {}) < TOLERANCE / 3


@pytest.fixture
def flux(base, data):
    settings = {**pair_settings("flux", "lora", base, data), "lora_dropout": 0.2, "recompute": "all_but_attention"}
    return {**settings, "mixed_precision": "bf16", "max_train_steps": 2}


@pytest.mark.full
def test_a_kernel_is_used_only_if_it_passes_and_its_check_changes_nothing(flux, tmp_path):
    def emulate(factor):
        def kernel(*inputs, **options):
            print("\nkernel")
            return scaled_dot_product_attention(*inputs, **options) * factor

        emulated_gpu.install()
        attention_kernels.cudnn_attention = kernel

    train({**flux, "output_dir": tmp_path / "flash"}, 1, before=lambda rank: emulate(1))
    for factor, message in ((1, "Every other shape is checked too"), (1.1, "Another kernel takes each shape")):
        settings = {**flux, "attention_backend": "cudnn", "output_dir": tmp_path / str(factor)}
        output = train(settings, 1, before=lambda rank, factor=factor: emulate(factor))
        assert output.count(message) == 1
        # The check calls it twice for each of the two kinds of block, whose tensors are laid out alike.
        assert (output.count("\nkernel") > 4) == (factor == 1)
        assert_identical(stored(tmp_path / f"{factor}/checkpoint-2"), stored(tmp_path / "flash/checkpoint-2"))


@pytest.mark.full
def test_context_parallelism_reaches_the_chosen_kernel(flux, tmp_path):
    settings = {**flux, "context_parallel_size": 2, "attention_backend": "cudnn", "output_dir": tmp_path}
    assert "Every other shape is checked too" in train(settings, before=lambda rank: emulated_gpu.install())


@pytest.mark.full
def test_flash3_is_refused_where_it_is_not_installed_and_checked_where_it_is(flux, tmp_path):
    def pretend_installed(rank):
        emulated_gpu.install()
        device.activate_flash_attention_impl = lambda name: print("\nactivated", name)

    settings = {**flux, "attention_backend": "flash3", "output_dir": tmp_path}
    assert "needs FlashAttention-3 installed" in refused(settings, before=lambda rank: emulated_gpu.install())
    output = train(settings, 1, before=pretend_installed)
    assert "activated FA3" in output
    assert "--attention_backend flash3, for queries of" in output
