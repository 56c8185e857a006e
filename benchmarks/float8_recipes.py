"""How far each float8 recipe is from bf16, and from itself in another layout: python -m benchmarks.float8_recipes

A miniature Flux with random weights takes the gradient of four samples, in one pass and then in four. To a scale,
four passes are the same as four ranks.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from shardtrain.sharding.quantization.float8 import float8_layers, use_float8

_SAMPLES, _TOKENS, _WIDTH = 4, 16, 64


def _gradient(model: Any, inputs: dict[str, torch.Tensor], passes: int) -> torch.Tensor:
    positions = {"img_ids": torch.arange(3.0 * _TOKENS).view(-1, 3), "txt_ids": torch.zeros(_TOKENS, 3)}
    total = torch.zeros(())
    for number in range(passes):
        own = {name: tensor.chunk(passes)[number].to(model.dtype) for name, tensor in inputs.items()}
        loss = (model(**own, **positions).sample - own["hidden_states"]).float().square().mean() / passes
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        total = total + torch.cat([gradient.flatten() for gradient in gradients]).float()
    return total


def _with_torchao(recipe: str, model: Any) -> None:
    """Convert the same layers as we do."""
    use_float8(ours := deepcopy(model))
    names = {name for name, layer in ours.named_modules() if layer in float8_layers(layer)}
    config = Float8LinearConfig.from_recipe_name(recipe)
    convert_to_float8_training(model, module_filter_fn=lambda layer, name: name in names, config=config)


def main() -> None:
    torch.manual_seed(0)
    sizes = {"joint_attention_dim": _WIDTH, "pooled_projection_dim": _WIDTH, "axes_dims_rope": (8, 12, 12)}
    plain = FluxTransformer2DModel(
        num_layers=2, num_single_layers=2, num_attention_heads=2, attention_head_dim=_WIDTH // 2, **sizes
    )
    inputs = {name: torch.randn(_SAMPLES, _TOKENS, _WIDTH) for name in ("hidden_states", "encoder_hidden_states")}
    inputs |= {"pooled_projections": torch.randn(_SAMPLES, _WIDTH), "timestep": torch.rand(_SAMPLES)}
    recipes: dict[str, Callable[[Any], object]] = {
        "no float8": lambda model: None,
        "`--fp8_training`": use_float8,
        **{f"torchao's {name}": partial(_with_torchao, name) for name in ("rowwise", "tensorwise")},
    }
    dtypes = (torch.float32, torch.bfloat16)
    print(
        "| Recipe | Four passes against one, fp32 | The same, bf16 | Against bf16 without float8 |\n|---|--:|--:|--:|"
    )
    reference = _gradient(deepcopy(plain).bfloat16(), inputs, 1)
    for name, convert in recipes.items():
        pairs = []
        for dtype in dtypes:
            convert(model := torch.nn.Module.to(deepcopy(plain), dtype))
            pairs.append((_gradient(model, inputs, _SAMPLES), _gradient(model, inputs, 1)))
        pairs.append((pairs[-1][1], reference))
        print(f"| {name} | {' | '.join(f'{(a - b).norm() / b.norm():.1e}' for a, b in pairs)} |", flush=True)


if __name__ == "__main__":
    main()
