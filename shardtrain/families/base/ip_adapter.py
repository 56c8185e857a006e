"""The support for IP-Adapters, as diffusers' UNets take them."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from diffusers.models.embeddings import ImageProjection, MultiIPAdapterImageProjection

from shardtrain.families.base.family import Inputs
from shardtrain.families.base.support import Support
from shardtrain.families.base.text_to_image import REFERENCE_SETTINGS

# The stock loader assumes that a picture becomes this many.
_TOKENS = 4
_PROJECTION = "encoder_hid_proj.image_projection_layers.0"


class IpAdapterSupport(Support):
    """Support for training an IP-Adapter: a projection of the picture's embedding, and keys and values for it."""

    honours = REFERENCE_SETTINGS

    def install(self, denoiser: Any, embedding_width: int) -> None:
        """Add the modules that `load_ip_adapter` would."""
        width = denoiser.config.cross_attention_dim
        for attention in self._cross_attentions(denoiser).values():
            attention.set_processor(IPAdapterAttnProcessor2_0(attention.inner_dim, width, [_TOKENS]))
        denoiser.encoder_hid_proj = MultiIPAdapterImageProjection([ImageProjection(embedding_width, width, _TOKENS)])
        denoiser.register_to_config(encoder_hid_dim_type="ip_image_proj")

    def file_keys(self, denoiser: Any) -> dict[str, str]:
        """Return the denoiser's name for each key of an IP-Adapter's file."""
        keys = {
            f"image_proj.{stored}.{part}": f"{_PROJECTION}.{layer}.{part}"
            for stored, layer in (("proj", "image_embeds"), ("norm", "norm"))
            for part in ("weight", "bias")
        }
        # The numbers count the self-attention layers too, one of which comes before each of these.
        for number, name in enumerate(self._cross_attentions(denoiser)):
            for layer in ("to_k_ip", "to_v_ip"):
                keys[f"ip_adapter.{2 * number + 1}.{layer}.weight"] = f"{name}.processor.{layer}.0.weight"
        return keys

    def source_of(self, name: str) -> str:
        """Return the name of the denoiser's weight that a new one starts from, if it has one of that name."""
        return name.replace(".processor.", ".").replace("_ip.0.", ".")

    def arguments(self, inputs: Inputs, embeddings: torch.Tensor) -> Mapping[str, Any]:
        """Return the denoiser's arguments for one picture's embedding a sample."""
        added = self.family.conditions(inputs).get("added_cond_kwargs", {})
        return {"added_cond_kwargs": {**added, "image_embeds": [embeddings[:, None]]}}

    @staticmethod
    def _cross_attentions(denoiser: Any) -> dict[str, Any]:
        names = (name.removesuffix(".processor") for name in denoiser.attn_processors)
        return {name: denoiser.get_submodule(name) for name in names if not name.endswith("attn1")}
