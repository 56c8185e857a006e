"""Codecs, which encode, sample, normalise and decode a family's latents."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from shardtrain.data.encodings.batching import Encoding
from shardtrain.distributed.device import constant
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Encoder, Models

VAE = "vae"


class LatentCodec(ABC):
    @property
    @abstractmethod
    def scale(self) -> int:
        """The number of pixels along one side of a latent position."""

    @abstractmethod
    def encoder(self) -> Encoder | None:
        """Return what encodes pixels, if anything does."""

    @abstractmethod
    def latents(self, encoding: Encoding, draws: Draws, purpose: str = "latent") -> torch.Tensor:
        """Return the normalised latents that the denoiser works on, in fp32."""

    @abstractmethod
    def decode_one(self, models: Models, encoding: Encoding) -> torch.Tensor:
        """Decode the first of a batch, as a pipeline would. The planner traces this."""

    def decode(self, models: Models, latents: torch.Tensor) -> torch.Tensor:
        """Return the pixels of one sample's normalised latents, from 0 to 1 and in fp32."""
        return (latents + 1) / 2

    def tile_side(self, models: Models) -> int | None:
        """Return the side of a tile in pixels, if samples can be decoded in tiles."""
        return None


class PixelCodec(LatentCodec):
    """The codec of a denoiser that works on the pixels themselves."""

    scale = 1

    def encoder(self) -> None:
        return None

    def latents(self, encoding: Encoding, draws: Draws, purpose: str = "latent") -> torch.Tensor:
        return 2 * encoding["raw"] - 1

    def decode_one(self, models: Models, encoding: Encoding) -> torch.Tensor:
        return encoding["raw"][:1]


@dataclass(frozen=True)
class VaeCodec(LatentCodec):
    """The codec of an `AutoencoderKL`. It normalises by the inverse of what the stock pipeline does before decoding."""

    vae_config: dict[str, Any]
    dtype: torch.dtype
    # Whether the family's pipeline heeds the VAE's `shift_factor`, and its `latents_mean` and `latents_std`.
    shifts: bool = False
    standardizes: bool = False

    @property
    def stages(self) -> int:
        return len(self.vae_config["block_out_channels"])

    @property
    def channels(self) -> int:
        return self.vae_config.get("latent_channels", 4)

    @property
    def scale(self) -> int:
        return 2 ** (self.stages - 1)

    def encoder(self) -> Encoder:
        return Encoder((VAE,), self.encode, options=(self.dtype,))

    def encode(self, models: Models, device: torch.device, pixels: torch.Tensor) -> Encoding:
        """Return the distribution of the latents, so that a stored encoding can be sampled anew at each visit."""
        distribution = models[VAE].encode((2 * pixels - 1).to(self.dtype)).latent_dist
        return {"mean": distribution.mean, "std": distribution.std}

    def latents(self, encoding: Encoding, draws: Draws, purpose: str = "latent") -> torch.Tensor:
        mean = encoding["mean"].float()
        return self.normalized(mean + encoding["std"].float() * draws.normal(purpose, mean.shape[1:]))

    def normalized(self, latents: torch.Tensor) -> torch.Tensor:
        config = self.vae_config
        if self.shifts:
            latents = latents - (config.get("shift_factor") or 0)
        statistics: list[Any] = [config.get(key) for key in ("latents_mean", "latents_std")]
        if self.standardizes and None not in statistics:
            shape = (-1, *[1] * (latents.ndim - 2))
            offset, spread = (constant(values, latents.device).view(shape) for values in statistics)
            latents = (latents - offset) / spread
        return latents * config.get("scaling_factor", 1.0)

    def decode_one(self, models: Models, encoding: Encoding) -> torch.Tensor:
        return models[VAE].decode(encoding["mean"][:1]).sample

    def decode(self, models: Models, latents: torch.Tensor) -> torch.Tensor:
        # Normalising is affine, so two points give its inverse.
        zero, one = (self.normalized(torch.full_like(latents, value)) for value in (0, 1))
        return (self.decode_one(models, {"mean": ((latents - zero) / (one - zero)).to(self.dtype)}).float() + 1) / 2

    def tile_side(self, models: Models) -> int | None:
        vae = models[VAE]
        return getattr(vae, "tile_sample_min_height", None) or getattr(vae, "tile_sample_min_size", None)
