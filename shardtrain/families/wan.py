"""The families of Wan 2.1 and 2.2, which make video from text, or from text and a first frame."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch.nn.functional import pad

from shardtrain.checkpoint.manifest import PipelineRecipe
from shardtrain.config.groups.families import FlowMatchingSettings, TextLengthSettings, WanSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.media.images import to_image
from shardtrain.distributed.device import send
from shardtrain.families.base.codecs import VaeCodec
from shardtrain.families.base.encoders import Encoder, Models
from shardtrain.families.base.family import Inputs
from shardtrain.families.base.objectives import FlowMatching
from shardtrain.families.base.support import FineTuningSupport, LoraSupport
from shardtrain.families.base.text_to_video import TextToVideo
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.torch_internals import is_tracing

_TEXT_LENGTH = 512
_EXPERTS = {"high": "transformer", "low": "transformer_2"}
_FROM_IMAGE = "WanImageToVideoPipeline"
_CLIP, _CLIP_PROCESSOR = "image_encoder", "image_processor"
# What Wan's authors sample with: `sample_neg_prompt` in the configs of Wan-Video/Wan2.1.
_NEGATIVE_PROMPT = (
    "色调艳丽 过曝 静态 细节模糊不清 字幕 风格 作品 画作 画面 静止 整体发灰 最差质量 低质量 JPEG压缩残留 丑陋的 残缺的 "
    "多余的手指 画得不好的手部 画得不好的脸部 畸形的 毁容的 形态畸形的肢体 手指融合 静止不动的画面 杂乱的背景 三条腿 "
    "背景人很多 倒着走"
).replace(" ", "\N{FULLWIDTH COMMA}")


class _VideoCodec(VaeCodec):
    @property
    def scale(self) -> int:
        return self.vae_config["scale_factor_spatial"]


class _Lora(LoraSupport):
    denoiser_layers = ("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj")

    def loader_arguments(self) -> dict[str, Any]:
        return {"load_into_transformer_2": True} if self.family.denoiser == _EXPERTS["low"] else {}


class Wan(TextToVideo):
    name = "wan"
    pipeline = "WanPipeline"
    settings_groups = (FlowMatchingSettings, TextLengthSettings, WanSettings)
    defaults = {
        **{"num_frames": (81,), "max_sequence_length": _TEXT_LENGTH, "weighting_scheme": "none", "upcast_vae": True},
        **{"center_crop": True, "train_batch_size": 1, "num_validation_images": 1},
    }
    denoiser = "transformer"
    text_encoders = ("text_encoder",)
    long_text_encoder = "text_encoder"
    supports = (FineTuningSupport, _Lora)
    codec_class = _VideoCodec
    codec_options = {"standardizes": True}
    guides_in_one_batch = False
    negative_prompt = _NEGATIVE_PROMPT

    def __init__(self, config: TrainConfig, base: BaseModel, seed: int) -> None:
        # Without ftfy, one pipeline would clean captions in another way, and the other would fail.
        if lacking := [package for package in ("av", "ftfy") if not find_spec(package)]:
            raise ShardtrainError(f"{self.name} needs the video extra: pip install {' '.join(lacking)}")
        settings = config.of(WanSettings)
        self._boundary = base.index.get("boundary_ratio")
        self._choose_expert(settings.expert, base)
        base = base.with_own_denoiser_as(self.denoiser)
        self._transformer = base.config_of(self.denoiser)
        # The TI2V model has a timestep for each token, and so takes a first frame as tokens with no noise.
        self._times_tokens = bool(base.index.get("expand_timesteps"))
        if settings.image_to_video and self.pipeline != _FROM_IMAGE and not self._times_tokens:
            raise ShardtrainError(
                f"--image_to_video: {base.root} makes video from text alone. Choose an I2V or TI2V model."
            )
        self.pipeline = _FROM_IMAGE if settings.image_to_video else self.pipeline
        self.from_image = self.pipeline == _FROM_IMAGE
        self.native_fps = 24 if self._times_tokens else 16
        super().__init__(config, base, seed)
        self._check(config)

    def _choose_expert(self, expert: str | None, base: BaseModel) -> None:
        if expert and self._boundary is None:
            raise ShardtrainError(f"--expert is for Wan 2.2's models with two transformers, and {base.root} has one")
        if expert:
            self.denoiser = _EXPERTS[expert]
            self.sampling_models = tuple(name for name in _EXPERTS.values() if name != self.denoiser)
        elif self._boundary is not None:
            raise ShardtrainError(
                f"{base.root} has two experts, and a run trains one: pass --expert high or --expert low"
            )

    def _check(self, config: TrainConfig) -> None:
        if config.of(FlowMatchingSettings).dynamic_shift:
            raise ShardtrainError("--dynamic_shift: Wan's pipelines shift every size alike. See --flow_shift.")
        if self._transformer["pos_embed_seq_len"]:
            raise ShardtrainError(f"{self.base.root} needs a last frame as well as a first, which is not supported")
        if self._transformer["image_dim"] and self.text_length != _TEXT_LENGTH:
            # Its attention finds the end of the image's tokens by counting back from that of the text.
            raise ShardtrainError(f"--max_sequence_length must be {_TEXT_LENGTH} for {self.base.root}")

    @property
    def size_multiple(self) -> int:
        return max(16, self.codec.scale * self._transformer["patch_size"][-1])

    def make_objective(self) -> FlowMatching:
        boundary = self._boundary or 0
        low, high = (boundary, math.inf) if self.denoiser == _EXPERTS["high"] else (0, boundary)
        settings, scheduler = self.settings(FlowMatchingSettings), self.base.scheduler_config
        # Wan is sampled at the shift that it is trained at, which its authors choose by the resolution.
        shift = {"flow_shift" if scheduler.get("use_flow_sigmas") else "shift": settings.flow_shift}
        return FlowMatching(scheduler | (shift if settings.flow_shift else {}), settings, sigma_range=(low, high))

    def make_encoders(self) -> dict[str, Encoder]:
        encoders = super().make_encoders()
        encoders["captions"] = replace(encoders["captions"], collate=self._collate_padded)
        if not self.from_image or self._times_tokens:
            return encoders
        clip = replace(encoders["images"], encode=self._encode_with_start, reads_on_host=True)
        if self._transformer["image_dim"]:
            self.base.component_class(_CLIP)
            self.tokenizers[_CLIP_PROCESSOR] = self.base.tokenizer(_CLIP_PROCESSOR)
            options = (*clip.options, self.dtype)
            clip = replace(clip, models=("vae", _CLIP), other_components=(_CLIP_PROCESSOR,), options=options)
        return encoders | {"images": clip}

    def _encode_with_start(self, models: Models, device: torch.device, pixels: torch.Tensor) -> Encoding:
        """Encode a clip, and what the pipeline makes of its first frame: a clip that goes on in mid-grey."""
        clip = send(pixels, device)
        start = pad(clip[:, :, :1], (0, 0, 0, 0, 0, clip.shape[2] - 1), value=0.5)
        encoding = self.codec.encode(models, device, clip) | {"start": self.codec.encode(models, device, start)["mean"]}
        if _CLIP_PROCESSOR in self.tokenizers:
            if is_tracing():
                seen = torch.empty(len(pixels), 3, *[models[_CLIP].config.image_size] * 2)
            else:
                firsts = [to_image(frame.numpy()) for frame in pixels[:, :, 0]]
                seen = self.tokenizers[_CLIP_PROCESSOR](images=firsts, return_tensors="pt").pixel_values
            encoding["seen"] = models[_CLIP](send(seen, device), output_hidden_states=True).hidden_states[-2]
        return encoding

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        texts = list(map(prompt_clean, captions))
        tokens = self.tokenizers["tokenizer"](texts, padding="max_length", max_length=self.text_length, truncation=True)
        ids, mask = (send(torch.tensor(rows), device) for rows in (tokens.input_ids, tokens.attention_mask))
        states = models["text_encoder"](ids, mask).last_hidden_state
        return {"tokens": [row[: sum(used)] for row, used in zip(states, tokens.attention_mask, strict=True)]}

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        return {"prompt_embeds": self._padded(text["tokens"])}

    def _collate_padded(self, stored: list[Encoding]) -> Encoding:
        """Pad stored captions on the host, so that all batches have one shape and one CUDA graph serves them."""
        return {"tokens": self._padded([encoding["tokens"] for encoding in stored])}

    def _padded(self, texts: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.stack([pad(text, (0, 0, 0, self.text_length - len(text))) for text in texts])

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        clip, latents, timesteps = inputs.encodings["image"], inputs.noisy, inputs.timesteps
        count, _, frames, height, width = latents.shape
        is_first = torch.arange(frames, device=latents.device) == 0
        if self._times_tokens:
            timesteps = timesteps[:, None] * ~(is_first & self.from_image)
            timesteps = timesteps.repeat_interleave(height * width // math.prod(self._transformer["patch_size"]), 1)
        latents = self.with_given_latents(latents, inputs.encodings)
        if self.from_image and not self._times_tokens:
            known = is_first.view(-1, 1, 1).expand(count, self.frame_step, frames, height, width)
            latents = torch.cat([latents, known.to(self.dtype), self.latent_mode(clip["start"])], dim=1)
        return models[self.denoiser](
            hidden_states=latents,
            timestep=timesteps,
            encoder_hidden_states=self._padded(inputs.encodings["caption"]["tokens"]),
            encoder_hidden_states_image=clip.get("seen"),
            return_dict=False,
            **extra,
        )[0]

    def with_given_latents(self, latents: torch.Tensor, encodings: Mapping[str, Encoding]) -> torch.Tensor:
        if not (self.from_image and self._times_tokens):
            return latents
        # The VAE is causal, so the first latent frame is that of the first frame alone.
        return torch.cat([self.latent_mode(encodings["image"]["mean"][:, :, :1]), latents[:, :, 1:]], dim=2)

    def squared_errors(self, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        given_frames = int(self.from_image and self._times_tokens)
        return super().squared_errors(prediction, target)[:, :, given_frames:]

    def pipeline_options(self) -> dict[str, Any]:
        return {"boundary_ratio": self._boundary, "expand_timesteps": self._times_tokens}

    def pipeline_recipe(self, trained_folders: Iterable[str]) -> PipelineRecipe:
        recipe = super().pipeline_recipe(trained_folders)
        recipe.documents["model_index.json"]["_class_name"] = self.pipeline
        return recipe

    def loading_dtypes(self) -> dict[str, torch.dtype]:
        return super().loading_dtypes() | {"vae": self.codec.dtype}


class WanImageToVideo(Wan):
    name = "wan_i2v"
    pipeline = _FROM_IMAGE
