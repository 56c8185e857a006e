"""The denoising loss in two parts: the host's work on a batch, and a function of device tensors alone."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn.functional import adaptive_avg_pool2d

from shardtrain.data.batches import Batch
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import IMAGE, MASK
from shardtrain.distributed.device import send
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models, encode_batch
from shardtrain.families.base.family import Inputs
from shardtrain.utils.errors import ShardtrainError

if TYPE_CHECKING:
    from shardtrain.methods.method import Method


class Loss(NamedTuple):
    value: torch.Tensor
    # Other scalars to log. They are averaged over an update's passes and ranks, as the loss is.
    metrics: Mapping[str, torch.Tensor] = {}


class DeviceBatch(NamedTuple):
    """A batch after its encoders, on the device."""

    encodings: dict[str, Encoding]
    geometry: torch.Tensor
    loss_weights: torch.Tensor


def to_device(method: "Method", models: Models, batch: Batch, device: torch.device) -> DeviceBatch:
    """Send a batch, and run the encoders that were not precomputed."""
    encodings = encode_batch(method.family.encoders, method.fields, models, batch, device)
    return DeviceBatch(encodings, send(batch.geometry, device), send(batch.loss_weights, device))


def denoising_loss(method: "Method", models: Models, batch: DeviceBatch, draws: Draws) -> Loss:
    """Compute the loss. A CUDA graph replays this, so all that differs between batches comes in as a tensor."""
    family, (encodings, geometry, shares) = method.family, batch
    noised = family.objective.noised(family.codec.latents(encodings[IMAGE], draws), draws)
    inputs = Inputs(noised.noisy.to(family.dtype), noised.timesteps, encodings, geometry)
    prediction = method.predict(models, inputs, draws).float()
    if prediction.shape != noised.target.shape:
        raise ShardtrainError(
            f"{family.base.root}: its {family.denoiser} predicts a shape of {list(prediction.shape[1:])} for "
            f"latents of {list(noised.target.shape[1:])}, so there is no loss to take"
        )
    errors = family.squared_errors(prediction, noised.target)
    if MASK in encodings:
        # A video's mask holds for all of its frames.
        mask = adaptive_avg_pool2d(encodings[MASK]["raw"], (errors.shape[-2], errors.shape[-1]))
        errors = errors * mask.view(len(mask), *[1] * (errors.ndim - 3), *mask.shape[2:])
    loss = (errors.flatten(1).mean(dim=1) * noised.loss_weights * shares).sum()
    terms = {}
    for name, term in method.loss_terms(prediction, noised.target, inputs).items():
        if term.shape != shares.shape or name == "loss":
            raise ShardtrainError(
                f'--method {method.name}: the loss term "{name}" needs a name of its own and one value for each of '
                f"the {len(shares)} samples, and has the shape {list(term.shape)}"
            )
        terms[name] = (term * shares).sum()
    return Loss(sum(terms.values(), loss), terms)
