"""A plug-in as commit e68f733 let one be written, which begins with its manual's examples. It is never changed."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardtrain.plugin import (
    Diffusion,
    DiffusionSettings,
    FineTuningSupport,
    Full,
    Lora,
    TextLimit,
    TextToImage,
    register,
    setting,
    settings_group,
)


@settings_group("Edges")
@dataclass(frozen=True)
class EdgeSettings:
    edge_weight: float = setting(0.1, "The weight of the error between neighbouring latents.", at_least=0)


@register
class LoraWithEdges(Lora):
    name = "lora_with_edges"
    settings_groups = (*Lora.settings_groups, EdgeSettings)

    def loss_terms(self, prediction, target, inputs):
        error = prediction - target
        edges = sum(error.diff(dim=dim).square().flatten(1).mean(dim=1) for dim in (-2, -1))
        return {"edge_loss": self.settings(EdgeSettings).edge_weight * edges}


@settings_group("PixArt")
@dataclass(frozen=True)
class PixArtSettings:
    pixart_tokens: int = setting(300, "How many tokens of a caption are read.", at_least=1, at_most=512)


@register
class PixArt(TextToImage):
    name = "pixart"
    pipeline = "PixArtSigmaPipeline"
    denoiser = "transformer"
    text_encoders = ("text_encoder",)
    supports = (FineTuningSupport,)
    settings_groups = (DiffusionSettings, PixArtSettings)
    defaults = {"resolution": 1024, "learning_rate": 2e-5}  # noqa: RUF012
    size_multiple = 16

    def make_objective(self):
        return Diffusion(self.base.scheduler_config, self.settings(DiffusionSettings))

    def text_limit(self, encoder):
        return TextLimit(self.settings(PixArtSettings).pixart_tokens, at_most=512)

    def text_options(self):
        return (self.settings(PixArtSettings),)

    def encode_text(self, models, captions, device):
        ids = self.token_ids("text_encoder", [caption.lower().strip() for caption in captions], device)
        mask = (ids != self.tokenizers["tokenizer"].pad_token_id).long()
        return {"tokens": models["text_encoder"](ids, attention_mask=mask)[0], "mask": mask}

    def predict(self, models, inputs):
        text = inputs.encodings["caption"]
        output = models["transformer"](
            inputs.noisy,
            timestep=inputs.timesteps,
            encoder_hidden_states=text["tokens"],
            encoder_attention_mask=text["mask"],
            added_cond_kwargs={"resolution": None, "aspect_ratio": None},
        )
        # The other half of the channels is a variance, which the pipeline drops too.
        return output.sample[:, : inputs.noisy.shape[1]]

    def call_arguments(self, prompt, width, height):
        as_trained = {"max_sequence_length": self.settings(PixArtSettings).pixart_tokens, "clean_caption": False}
        return super().call_arguments(prompt, width, height) | as_trained | {"use_resolution_binning": False}


@register
class Doubled(Lora):
    name = "doubled"

    def loss(self, models, batch, device):
        loss = super().loss(models, batch, device)
        return loss._replace(value=2 * loss.value, metrics={"single": loss.value})


@register
class Muted(Full):
    name = "muted"

    def predict(self, models, inputs, draws):
        return 0 * super().predict(models, inputs, draws)

    def loss_terms(self, prediction, target, inputs):
        return {"energy": target.square().flatten(1).mean(dim=1)}


class OwnLoss(NamedTuple):
    value: torch.Tensor
    metrics: dict


@register
class Copying(Full):
    """It teaches the UNet to return the latents that it is given."""

    name = "copying"

    def loss(self, models, batch, device):
        latents = models["vae"].encode(2 * batch.raw["image"].to(device) - 1).latent_dist.mean
        text = self.family.encode_text(models, batch.raw["caption"], device)["tokens"]
        output = models["unet"](latents, torch.full((len(latents),), 500, device=device), text).sample
        errors = (output - latents).square().flatten(1).mean(dim=1)
        return OwnLoss((errors * batch.loss_weights.to(device)).sum(), {})
