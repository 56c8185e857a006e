import pytest
import torch

from shardtrain.sharding.recompute import checkpoint_activations
from tests.support import models as tiny
from tests.support.inprocess import CPU, method_for, random_batch, whole_models
from tests.support.pairs import WORD, pair_settings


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
