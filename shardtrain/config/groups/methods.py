"""The settings of the built-in methods."""

from dataclasses import dataclass
from typing import Literal

from shardtrain.config.options import setting, settings_group


@settings_group("ControlNet")
@dataclass(frozen=True)
class ControlNetSettings:
    """Where a ControlNet comes from."""

    controlnet_model_name_or_path: str | None = setting(
        None, "A ControlNet to start from. By default it is made from the denoiser.", path=True
    )


@settings_group("LoRA")
@dataclass(frozen=True)
class LoraSettings:
    """The shape of the adapters, or some to start from."""

    rank: int = setting(
        4, "The rank of the adapters.", at_least=1, at_most=16384, idle_with=("lora_model_name_or_path",)
    )
    lora_alpha: float | None = setting(
        None, "Adapters are scaled by alpha / rank; by default by 1.", above=0, idle_with=("lora_model_name_or_path",)
    )
    lora_dropout: float = setting(
        0.0, "Dropout on the adapters' input.", at_least=0, below=1, idle_with=("lora_model_name_or_path",)
    )
    lora_layers: tuple[str, ...] = setting(
        (),
        "The ends of the names of the denoiser's layers to adapt, or all-linear; by default its attention projections.",
        aliases=("lora_target_modules",),
        idle_with=("lora_model_name_or_path",),
    )
    lora_blocks: str | None = setting(
        None,
        "The numbers of the transformer's blocks to adapt, like 12,13; by default all.",
        idle_with=("lora_model_name_or_path",),
    )
    use_dora: bool = setting(
        False, "Train DoRA: a magnitude for each output as well.", idle_with=("lora_model_name_or_path",)
    )
    lora_model_name_or_path: str | None = setting(
        None,
        "A LoRA to start from, also as peft saves it. It sets the layers, ranks and scales.",
        path=True,
        displaces=("rank", "lora_alpha", "lora_dropout", "lora_layers", "lora_blocks", "use_dora"),
    )


@settings_group("Textual inversion")
@dataclass(frozen=True)
class TextualInversionSettings:
    """The word to learn."""

    placeholder_token: str | None = setting(None, "The new word, such as <cat-toy>.")
    initializer_token: str | None = setting(None, "A word of one token whose embedding it starts from.")
    num_vectors: int = setting(1, "How many embeddings the new word has.", at_least=1, at_most=4096)
    learnable_property: Literal["object", "style"] = setting("object", "Chooses the caption templates.")


@settings_group("IP-Adapter")
@dataclass(frozen=True)
class IpAdapterSettings:
    """The encoder of the prompt picture, and an adapter to start from."""

    image_encoder_name_or_path: str | None = setting(
        None,
        "The CLIP vision model: a folder, or a Hub id and any folder in it, like h94/IP-Adapter/models/image_encoder.",
        path=True,
        locates="model",
    )
    ip_adapter_model_name_or_path: str | None = setting(
        None,
        "An IP-Adapter to start from: a file, a run's folder, or a Hub id and the path of a file in it.",
        path=True,
    )
