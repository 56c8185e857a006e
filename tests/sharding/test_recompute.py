from functools import partial

import pytest
import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from shardtrain.families.base.encoders import encode_batch
from shardtrain.sharding import recompute
from shardtrain.sharding.recompute import checkpoint_activations
from shardtrain.sharding.shards import trains
from shardtrain.sharding.transforms import compile_blocks
from tests.support import models as tiny
from tests.support.inprocess import CPU, method_for, random_batch, whole_models
from tests.support.pairs import WORD, pair_settings
from tests.support.ranks import on_ranks


@pytest.mark.parametrize(
    ("method_name", "component"),
    [
        ("controlnet", "unet"),
        ("controlnet", "controlnet"),
        ("textual_inversion", "unet"),
        ("textual_inversion", "text_encoder"),
    ],
)
def test_saved_activations_shrink_in_eval_mode_and_gradients_do_not_change(method_name, component, base, data):
    method = method_for(pair_settings("sd", method_name, base, data))
    models = whole_models(method)
    if "controlnet" in models:
        tiny.perturbed(models["controlnet"])
    model = models[component].eval()
    batch = random_batch([f"a {WORD}"] * 2)

    def measure():
        saved, inside = [], []
        hooks = [
            model.register_forward_pre_hook(lambda *_: inside.append(1)),
            model.register_forward_hook(lambda *_: inside.clear()),
        ]
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: (saved.append(t.nbytes * len(inside)), t)[1], lambda t: t
        ):
            loss = method.loss(models, batch, CPU).value
        for hook in hooks:
            hook.remove()
        trained = [p for each in models.values() for p in each.parameters() if p.requires_grad]
        return sum(saved), torch.autograd.grad(loss, trained)

    plain_bytes, plain_gradients = measure()
    checkpoint_activations(model)
    checkpointed_bytes, gradients = measure()
    assert not model.training
    assert checkpointed_bytes < 0.8 * plain_bytes
    assert any(gradient.abs().sum() > 0 for gradient in gradients)
    assert all(map(torch.equal, gradients, plain_gradients))


class Calls(TorchDispatchMode):
    """Counts forward calls of attention, also those of compiled code."""

    count = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return func(*args, **(kwargs or {}))


def gradients_and_attention_calls(settings, denoiser, mode, blocks=None, *, compiled=False):
    torch.manual_seed(0)
    method = method_for(settings)
    models = whole_models(method)
    checkpoint_activations(models[denoiser], mode, blocks)
    if compiled:
        compile_blocks(models[denoiser])
    trained = [tiny.perturbed(model) for model in models.values() if trains(model)]
    batch = random_batch()
    with torch.no_grad():
        batch = batch._replace(encoded=encode_batch(method.family.encoders, method.fields, models, batch, CPU))
    with Calls() as calls:
        method.loss(models, batch, CPU).value.backward()
    return [p.grad for model in trained for p in model.parameters() if p.grad is not None], calls.count


def test_only_the_chosen_blocks_run_again_and_attention_only_if_it_is_not_kept(base, data):
    settings = pair_settings("flux", "lora", base, data) | {"train_text_encoder": False}
    flux = partial(gradients_and_attention_calls, settings, "transformer")
    plain, blocks = flux("off")
    for mode, count, repeated in [("full", None, blocks), ("full", 1, 1), ("all_but_attention", None, 0)]:
        gradients, calls = flux(mode, count)
        assert calls == blocks + repeated
        assert all(map(torch.equal, gradients, plain))


def test_attention_with_dropout_is_recomputed_so_that_later_draws_stay_the_same():
    def block(inputs):
        return dropout(scaled_dot_product_attention(inputs, inputs, inputs, dropout_p=0.3), 0.5)

    inputs, found = torch.randn(1, 2, 8, 4, requires_grad=True), []
    for run in (block, partial(checkpoint, block, use_reentrant=False, context_fn=recompute._keeping_attention)):
        torch.manual_seed(0)
        found += torch.autograd.grad(run(inputs).square().sum(), inputs)
    assert torch.equal(*found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method_name", "denoiser"), [("flux", "lora", "transformer"), ("sd", "controlnet", "unet")]
)
def test_compiled_blocks_keep_attention_and_give_eagers_gradients(base, data, family, method_name, denoiser):
    """In a frozen model, some attention needs no backward pass, and compiled code may overwrite its result."""

    settings = pair_settings(family, method_name, base, data) | {"train_text_encoder": False}

    def work():
        run = partial(gradients_and_attention_calls, settings, denoiser)
        plain, calls = run("off")
        for blocks in (None, 2):
            gradients, compiled_calls = run("all_but_attention", blocks, compiled=True)
            assert compiled_calls == calls
            torch.testing.assert_close(gradients, plain, rtol=1e-3, atol=1e-5)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert on_ranks(1, work, timeout=900)[0] > 0


@pytest.mark.slow
def test_a_result_of_attention_that_compiled_code_overwrites_is_kept_intact():
    def plain(frozen, weight):
        # Nothing saves this attention's output, so Inductor adds to it in place.
        return (scaled_dot_product_attention(frozen, frozen, frozen) + frozen).sin() @ weight

    def work():
        block = torch.compile(plain)
        frozen, weight = torch.randn(1, 2, 8, 16), torch.randn(16, 16, requires_grad=True)
        kept = partial(checkpoint, block, use_reentrant=False, context_fn=recompute._keeping_attention)
        torch.testing.assert_close(*(torch.autograd.grad(run(frozen, weight).sum(), weight) for run in (kept, plain)))

    on_ranks(1, work, timeout=300)
