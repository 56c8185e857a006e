"""The loss on one batch, for any family and method. Nothing here makes the host wait for the device."""

import torch

from shardtrain.data.batches import Batch
from shardtrain.data.encodings import Encoding
from shardtrain.families.draws import Draws
from shardtrain.families.family import Family, Inputs, Models
from shardtrain.runtime.device import send


def batch_loss(family: Family, models: Models, batch: Batch, device: torch.device) -> torch.Tensor:
    def on_device(encoding: Encoding) -> Encoding:
        return {field: send(tensor, device) for field, tensor in encoding.items()}

    draws, dtype = Draws(batch.seeds, device), family.dtype
    with torch.no_grad():
        noised = family.objective.noised(family.clean_latents(models, on_device(batch.images), draws), draws)
        control = None
        if batch.conditioning is not None:
            control = family.control_input(models, on_device(batch.conditioning), draws).to(dtype)
    text = family.encode_text(models, batch.captions, device) if batch.text is None else on_device(batch.text)
    text = {field: tensor.to(dtype) for field, tensor in text.items()}
    inputs = Inputs(noised.noisy.to(dtype), noised.timesteps, text, send(batch.geometry, device), control)
    errors = (family.predict(models, inputs).float() - noised.target).square().flatten(1).mean(dim=1)
    return (errors * noised.loss_weights * send(batch.loss_weights, device)).sum()
