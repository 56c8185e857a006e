"""The family of Flux.1 Kontext: Flux.1, with the tokens of a reference image after the image's own."""

from typing import Any

from shardtrain.families.base.support import ControlNetSupport
from shardtrain.families.base.text_to_image import MOST_TOKENS, REFERENCE_SETTINGS
from shardtrain.families.flux import Flux


class FluxKontext(Flux):
    name = "flux_kontext"
    pipeline = "FluxKontextPipeline"
    honours = (*Flux.honours, *REFERENCE_SETTINGS)
    supports = tuple(support for support in Flux.supports if not issubclass(support, ControlNetSupport))
    defaults = {"max_sequence_length": MOST_TOKENS}
    most_references, needs_references = 1, True

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        # The pipeline would otherwise scale the sample and its reference to a megapixel, whatever they were trained at.
        return super().call_arguments(prompt, width, height) | {"max_area": width * height, "_auto_resize": False}
