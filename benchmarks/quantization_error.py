"""The error of each format of --quantize_frozen, on two trained models: python -m benchmarks.quantization_error

Both come from the Hub. Everything is computed in fp32, so that the format's error is the only one.
"""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DModel
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoTokenizer, T5EncoderModel

from shardtrain.sharding.quantization.convert import quantize, quantized_layers
from shardtrain.sharding.quantization.formats import FORMATS
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.sharding.weights.lazy import LazyTensor
from shardtrain.sharding.weights.loading import materialize

_UNET, _T5 = "google/ddpm-cifar10-32", "google/flan-t5-small"
_CAPTIONS = [
    "a photograph of a red fox asleep in fresh snow, at dawn",
    "an oil painting of a harbour with fishing boats under a stormy sky",
    'a shop front with a neon sign that reads "open all night"',
    "macro shot of a dragonfly on a reed, shallow depth of field",
]
_SAMPLES, _SAMPLING_STEPS = 8, 10

# Given a model, it returns the model's output and a loss.
Task = Callable[[Any], tuple[torch.Tensor, torch.Tensor]]


@torch.no_grad()
def _denoising(unet: Any) -> Task:
    # The images are the model's own samples, so that they are of the kind that it was trained on.
    scheduler, images = DDPMScheduler.from_pretrained(_UNET), torch.randn(_SAMPLES, 3, 32, 32)
    scheduler.set_timesteps(_SAMPLING_STEPS)
    for timestep in scheduler.timesteps:
        images = scheduler.step(unet(images, timestep).sample, timestep, images).prev_sample
    noise, timesteps = torch.randn_like(images), torch.linspace(50, 950, _SAMPLES).long()
    noisy = scheduler.add_noise(images, noise, timesteps)
    return lambda model: (output := model(noisy, timesteps).sample, (output - noise).square().mean())


def _encoding(encoder: Any) -> Task:
    # An encoder has no loss of its own, so the gradient is that of a fixed random projection of its output.
    tokens = AutoTokenizer.from_pretrained(_T5)(_CAPTIONS, padding=True, return_tensors="pt")
    direction = torch.randn(*tokens.input_ids.shape, encoder.config.d_model)
    return lambda model: (output := model(**tokens)[0], (output * direction).mean())


def _results(model: Any, format_name: str | None, layers: list[str], task: Task) -> tuple[Any, list[torch.Tensor]]:
    """Return a copy of the model with a new LoRA, and its output and the LoRA's gradient."""
    weights = {name: LazyTensor.of(tensor) for name, tensor in model.state_dict().items()}
    blueprint = Blueprint(model, weights).copy()
    if format_name:
        quantize(blueprint.model, format_name)
    materialize(blueprint, torch.device("cpu"))
    torch.manual_seed(0)
    inject_adapter_in_model(LoraConfig(r=16, target_modules=layers), blueprint.model)
    output, loss = task(blueprint.model.eval())
    gradients = torch.autograd.grad(loss, [p for p in blueprint.model.parameters() if p.requires_grad])
    return blueprint.model, [output.detach(), torch.cat([gradient.flatten() for gradient in gradients])]


def _error(found: torch.Tensor, expected: torch.Tensor) -> str:
    return f"{(found - expected).double().norm() / expected.double().norm():.1%}"


def main() -> None:
    torch.manual_seed(0)
    unet, encoder = UNet2DModel.from_pretrained(_UNET), T5EncoderModel.from_pretrained(_T5)
    cases = [
        (_UNET, unet.requires_grad_(False), ["to_q", "to_k", "to_v", "to_out.0"], _denoising(unet)),
        (_T5, encoder.requires_grad_(False), ["q", "k", "v", "o"], _encoding(encoder)),
    ]
    print("| Model | Format | Weights | Output | A LoRA's gradient |\n|---|---|--:|--:|--:|")
    for title, model, layers, task in cases:
        _, expected = _results(model, None, layers, task)
        for format_name in FORMATS:
            copy, found = _results(model, format_name, layers, task)
            errors = [
                (layer.weight - (exact := model.get_submodule(name.removesuffix(".base_layer")).weight)).norm()
                / exact.norm()
                for name, layer in quantized_layers(copy).items()
            ]
            columns = " | ".join(map(_error, found, expected))
            print(f"| {title} | {format_name} | {torch.stack(errors).mean():.1%} | {columns} |", flush=True)


if __name__ == "__main__":
    main()
