"""The settings that say which model trains, and how."""

from dataclasses import dataclass
from typing import Literal

from shardtrain.config.options import setting, settings_group


@settings_group("Model")
@dataclass(frozen=True)
class ModelSource:
    """Where the base model is. It is needed first, since the other defaults depend on its family."""

    pretrained_model_name_or_path: str | None = setting(
        None,
        "The base model: a diffusers folder, a Hub id, or a single .safetensors or .ckpt file.",
        path=True,
        locates="model",
    )
    revision: str | None = setting(None, "The Hub branch, tag or commit of the base model.", locates="model")
    variant: str | None = setting(None, "The variant of the base model's weight files, such as fp16.")
    cache_dir: str | None = setting(
        None, "Where Hub downloads are kept.", path=True, changes_result=False, per_node=True
    )
    single_file_config: str | None = setting(
        None,
        "For a single-file model: a pipeline folder or Hub id with its configs. By default diffusers infers it.",
        path=True,
    )
    denoiser_name_or_path: str | None = setting(
        None, "A UNet or transformer to use instead of the base model's: a folder, a Hub id or a file.", path=True
    )
    pretrained_vae_model_name_or_path: str | None = setting(
        None, "A VAE to use instead of the base model's.", path=True, locates="model"
    )
    tokenizer_name: str | None = setting(
        None, "A tokenizer to use instead of the base model's first.", path=True, locates="model"
    )
    model_config_name_or_path: str | None = setting(
        None, "The config of a UNet2DModel to train from scratch, instead of a base model.", path=True
    )
    ddpm_num_steps: int = setting(
        1000,
        "The timesteps of a model trained from scratch.",
        at_least=1,
        at_most=10**6,
        needs=("model_config_name_or_path",),
    )
    ddpm_beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"] = setting(
        "linear", "The noise schedule of a model trained from scratch.", needs=("model_config_name_or_path",)
    )


@settings_group("Model")
@dataclass(frozen=True)
class ModelSettings(ModelSource):
    """The method, the algorithm and the plug-ins."""

    method: str = setting("controlnet", "What to train: controlnet, full, lora or textual_inversion.")
    algorithm: str = setting("supervised", "How it learns: supervised, dmd2, dpo or nft.")
    plugin: tuple[str, ...] = setting(
        (), "A Python file or module that adds components, such as families or methods. It is run.", path=True
    )
    upcast_vae: bool = setting(
        False, "Run the VAE in fp32, as diffusers' SDXL scripts do. Under fp16, one marked force_upcast always does."
    )
