"""Learning to denoise the data."""

import torch

from shardtrain.algorithms.algorithm import Algorithm, Phase
from shardtrain.data.batches import Batch
from shardtrain.families.base.encoders import Models
from shardtrain.methods.context import Loss


class Supervised(Algorithm):
    name = "supervised"
    takes_method_loss = True

    def phases(self, update: int) -> list[Phase]:
        return [Phase("denoising", self.method.denoising_loss)]

    def loss(self, phase: Phase, models: Models, batch: Batch, device: torch.device) -> Loss:
        """Go through `Method.loss`, which a plug-in may override."""
        return self.method.loss(models, batch, device)
