"""The base class of families. docs/plugins.md shows how to add one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import diffusers
import torch
from PIL import Image

from shardtrain.checkpoint.manifest import PipelineRecipe
from shardtrain.config.registry import Component
from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Batch
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import (
    KEPT,
    DropoutField,
    Field,
    Fields,
    HoleField,
    MaskField,
    ModeField,
    PictureField,
    ReferenceField,
    VideoField,
    image_field,
)
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.distributed.device import DTYPES
from shardtrain.families.base.codecs import LatentCodec, PixelCodec
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Encoder, Models
from shardtrain.families.base.objectives import Objective
from shardtrain.families.base.sampling import casting_inputs
from shardtrain.families.base.snippets import dtype_code, loading_code, placing_code
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.sharding.context.plans import ContextPlan, add_plans
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation

# The names of the usual two encoders, as messages and fields use them.
IMAGES, CAPTIONS = "images", "captions"
SCHEDULER = "scheduler"
# Every encoder cuts this, so it takes the most memory that a caption can.
_LONG_TEXT = "a " * 512
_Support = TypeVar("_Support")


class Inputs(NamedTuple):
    """The inputs of one call of the denoiser."""

    # In the compute dtype. Timesteps keep their precision.
    noisy: torch.Tensor
    timesteps: torch.Tensor
    # The encoding of every field, by its name.
    encodings: Mapping[str, Encoding]
    geometry: torch.Tensor

    def unless_dropped(self, condition: torch.Tensor) -> torch.Tensor:
        """Zero the rows of the samples whose conditions --conditioning_dropout_prob has dropped."""
        if KEPT not in self.encodings:
            return condition
        return condition * self.encodings[KEPT]["raw"].to(condition.dtype).view(-1, *[1] * (condition.ndim - 1))


class Distillation(NamedTuple):
    """What is known of a model that was distilled to a few steps."""

    # The published model to train on instead.
    teacher: str
    steps: int
    guidance: float


class Family(Component, ABC):
    """All that the rest of shardtrain knows of a kind of model."""

    pipeline: str
    # Other values of `_class_name` in model_index.json that have the same components.
    related_pipelines: ClassVar[tuple[str, ...]] = ()
    denoiser: str = "unet"
    # Frozen denoisers that only the pipeline runs. They are loaded for making samples, and leave afterwards.
    sampling_models: tuple[str, ...] = ()
    trainable_text_encoders: ClassVar[tuple[str, ...]] = ()
    # A subclass of `Support` for each method that it can be trained with.
    supports: ClassVar[tuple[type, ...]]
    sample_suffix: ClassVar[str] = ".png"
    # How a user takes the sample from a call of the pipeline.
    sample_code: ClassVar[str] = "image = {}.images[0]"
    guidance_argument: ClassVar[str] = "guidance_scale"
    # What the model's authors guide against, if that is not the pipeline's default.
    negative_prompt: ClassVar[str | None] = None
    # Whether the denoiser was distilled to take its guidance as an input, and the value that it is given in training.
    takes_guidance = False
    guidance_scale = 1.0
    # Whether the pipeline guides with one call on a batch of two, and not with two calls, or with none.
    guides_in_one_batch: ClassVar[bool] = True
    # The subclasses of `Control` that its denoiser can take, the one that it does take, and the layer widened for that.
    controls: ClassVar[tuple[Any, ...]] = ()
    control: Any = None
    widened_layer: str | None = None
    # If captions are padded to the longest in a batch, the argument by which the attention modules learn of that.
    padding_mask: ClassVar[str | None] = None
    # The plans of its transformer and its ControlNet, by class name. Those that `shard()` knows need no entry.
    context_plans: ClassVar[Mapping[str, ContextPlan]] = {}
    # ComfyUI's name for each pattern of the denoiser's layers that it knows by another. Checkpoints record them.
    comfyui_names: ClassVar[Mapping[str, str] | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        add_plans(cls.context_plans)

    def __init__(self, config: TrainConfig, base: BaseModel, seed: int) -> None:
        self._config, self._seed, self.base = config, seed, base
        # Without the models that a method adds, which are no part of the pipeline that `gather` writes.
        self._plain_base = base
        for name in self.required_components():
            base.component_class(name)
        self.dtype = DTYPES[config.mixed_precision]
        self.tokenizers: dict[str, Any] = {}
        # The class and the arguments of a distilled model's scheduler, and its pipeline's arguments.
        self._own_scheduler: tuple[str, dict[str, Any]] | None = None
        self.few_step_arguments: dict[str, Any] = {}
        self.objective = self.make_objective()
        self.codec = self.make_codec()
        self.encoders = self.make_encoders()
        # A VAE is small, and a pipeline would need it whole on every rank anyway.
        self.unsharded_models = self.encoders[IMAGES].models if IMAGES in self.encoders else ()

    @classmethod
    def pipelines(cls) -> tuple[str, ...]:
        return (cls.pipeline, *cls.related_pipelines)

    @classmethod
    def support(cls, kind: type[_Support]) -> type[_Support] | None:
        return next((support for support in cls.supports if issubclass(support, kind)), None)

    @classmethod
    def control_for(cls, base: BaseModel, given: Mapping[str, Any]) -> Any:
        """Return the one of `controls` that the denoiser's channels, or else the user's flags, ask for."""
        return None

    @classmethod
    def required_components(cls) -> list[str]:
        """List what a base model must have to be trained."""
        return [cls.denoiser, SCHEDULER]

    @classmethod
    def distillation(cls, base: BaseModel) -> Distillation | None:
        """Recognise a base model that was distilled to a few steps."""
        return None

    @abstractmethod
    def make_objective(self) -> Objective: ...

    @abstractmethod
    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        """Call the denoiser as the stock pipeline would, with any `extra` arguments that the method has for it."""

    def clean_latents(self, encodings: Mapping[str, Encoding], field: str, draws: Draws) -> torch.Tensor:
        """Return what the denoiser should recover of a picture field: its normalised latents, in fp32."""
        return self.codec.latents(encodings[field], draws)

    def controlled(self, inputs: Inputs, draws: Draws) -> Inputs:
        """Join the channels of any control to the noisy latents."""
        if not self.control:
            return inputs
        added = (part.to(self.dtype) for part in self.control.channels(inputs, draws))
        return inputs._replace(noisy=torch.cat([inputs.noisy, *added], dim=1))

    def squared_errors(self, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Return the error at each position that the pipeline uses the prediction for."""
        return (prediction - target).square()

    def make_codec(self) -> LatentCodec:
        return PixelCodec()

    def make_encoders(self) -> dict[str, Encoder]:
        return {IMAGES: encoder} if (encoder := self.codec.encoder()) else {}

    def add_encoder(self, name: str, encoder: Encoder, models: Mapping[str, tuple[type, ModelLocation]]) -> None:
        """Add a method's own encoder, with the stock class and the place of each model that the base lacks.

        These are loaded, sharded, quantised and precomputed as the base's are, and given to the pipeline by name.
        """
        base, index = self.base, {n: [c.__module__.partition(".")[0], c.__name__] for n, (c, _) in models.items()}
        components = base.components | {component: location for component, (_, location) in models.items()}
        absent = tuple(component for component in base.absent if component not in models)
        self.base = replace(base, index=base.index | index, components=components, absent=absent)
        self.encoders[name] = encoder

    def fields(self, config: TrainConfig) -> Fields:
        """List what the family needs of each sample, whatever the method. `config` is that of one source."""
        return (image_field(config, IMAGES if IMAGES in self.encoders else None),)

    @property
    def encoder_models(self) -> list[str]:
        return [*dict.fromkeys(name for encoder in self.encoders.values() for name in encoder.models)]

    @property
    def model_names(self) -> list[str]:
        return [self.denoiser, *self.sampling_models, *self.encoder_models]

    @property
    def takes_embeddings(self) -> bool:
        """Whether the pipeline can be given a prompt's embeddings, and then needs no text encoder."""
        return False

    @property
    def task(self) -> str:
        """The Hub's name for what the model does."""
        return "unconditional-image-generation"

    @property
    def size_multiple(self) -> int:
        """The number that the sides of an image must be multiples of."""
        return max(8, self.codec.scale)

    def blueprint(self, name: str) -> Blueprint:
        return self.base.blueprint(name)

    def storage_dtype(self, name: str) -> torch.dtype:
        """Return the dtype of a component's frozen weights."""
        return self.dtype

    def example_batch(self, fields: Fields, size: int, bucket: Bucket) -> Batch:
        """Make a batch that takes as much memory as any real one, with nothing precomputed. The planner traces it."""

        def example(field: Field) -> Any:
            if isinstance(field, ReferenceField):
                return [torch.empty(size, 3, *sides[::-1]) for sides in bucket.references]
            if isinstance(field, DropoutField | ModeField):
                return torch.zeros(size, dtype=torch.long if isinstance(field, ModeField) else torch.float32)
            if not isinstance(field, PictureField):
                return [_LONG_TEXT] * size
            frames = [bucket.frames] if isinstance(field, VideoField) or field.follows_clip else []
            sides = (field.side, field.side) if field.side else bucket.size[::-1]
            if isinstance(field, HoleField):
                return torch.empty(size, 1, *frames, *sides, dtype=torch.bool)
            return torch.empty(size, 1 if isinstance(field, MaskField) else 3, *frames, *sides)

        raw = {field.name: example(field) for field in fields}
        return Batch(raw, {}, torch.empty(size, 6), list(range(size)), torch.empty(size))

    def with_given_latents(self, latents: torch.Tensor, encodings: Mapping[str, Encoding]) -> torch.Tensor:
        """Put into a finished sample what the pipeline takes as given, such as a first frame."""
        return latents

    def usual_guidance(self) -> float | None:
        """Return the stock pipeline's guidance, if it has any."""
        parameter = inspect.signature(getattr(diffusers, self.pipeline).__call__).parameters.get(self.guidance_argument)
        return parameter.default if parameter else None

    def sample_in_few_steps(self, steps: int) -> list[float]:
        """Have validation and the result sample as a distilled model does, and return the timesteps of that."""
        config = self._config
        positions = (config.resolution // self.codec.scale) ** 2
        self._own_scheduler = self.objective.few_step_scheduler(steps, positions)
        self.few_step_arguments = {"num_inference_steps": steps}
        if self.usual_guidance() is not None and config.validation_guidance_scale is None:
            self.few_step_arguments[self.guidance_argument] = self.guidance_scale if self.takes_guidance else 0.0
        (scheduler := self.make_scheduler()).set_timesteps(steps)
        return scheduler.timesteps.tolist()

    def scheduler_class(self) -> Any:
        return self.base.component_class(SCHEDULER)

    def make_scheduler(self) -> Any:
        if self._own_scheduler:
            return getattr(diffusers, self._own_scheduler[0])(**self._own_scheduler[1])
        return self.scheduler_class().from_config(self.objective.scheduler_config)

    def check_sampling(self, steps: int | None) -> None:
        """Refuse a number of denoising steps that the scheduler cannot take. None stands for the pipeline's own."""
        scheduler = self.make_scheduler()
        if steps is None or not hasattr(scheduler, "alphas_cumprod"):
            return
        try:
            if steps > (limit := len(scheduler.alphas_cumprod)):
                raise ValueError(f"it has only {limit} timesteps")
            scheduler.set_timesteps(steps)
            sample = scheduler.scale_model_input(torch.ones(1, 1, 1, 1), scheduler.timesteps[0])
            scheduler.step(sample, scheduler.timesteps[0], sample)
        except (ValueError, IndexError) as error:
            raise ShardtrainError(
                f"--validation_inference_steps {steps} is too many for the {type(scheduler).__name__}: {error}"
            ) from error

    def make_pipeline(self, models: Models, tokenizers: Mapping[str, Any], pipeline: str | None = None) -> Any:
        """Put a stock pipeline around the given models: the family's own, unless another class is named."""
        components = {**self.pipeline_options(), **models, **tokenizers}
        made = getattr(diffusers, pipeline or self.pipeline)(**components, scheduler=self.make_scheduler())
        made.set_progress_bar_config(disable=True)
        return made

    def pipeline_options(self) -> dict[str, Any]:
        """Return the other arguments of the pipeline's constructor."""
        return {}

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        """Return the arguments of a pipeline call that makes one sample."""
        config, negative = self._config, self._config.validation_negative_prompt
        chosen = {
            self.guidance_argument: config.validation_guidance_scale,
            "negative_prompt": self.negative_prompt if negative is None else negative,
        }
        return {"prompt": prompt, "width": width, "height": height} | {k: v for k, v in chosen.items() if v is not None}

    def sampling(self, pipeline: Any, denoisers: Iterable[str]) -> AbstractContextManager[object]:
        """Fit a pipeline of the run's own models for `write_sample`, for a block."""
        return casting_inputs(pipeline, [*denoisers, *self.sampling_models], self.dtype)

    def write_sample(self, pipeline: Any, arguments: dict[str, Any], path: Path) -> None:
        pipeline(**arguments).images[0].save(path, "PNG")

    def previews(self, path: Path) -> list[Image.Image]:
        """Return pictures of a written sample, for the contact sheet."""
        return [Image.open(path).convert("RGB")]

    def pipeline_recipe(self, trained_folders: Iterable[str]) -> PipelineRecipe:
        """Describe the base pipeline around the folders that training makes."""
        base, made = self._plain_base, {SCHEDULER, *trained_folders}
        index = {key: value for key, value in base.index.items() if key not in ("_module", "_name_or_path")}
        if self.control:
            # With the version of an early base, diffusers would load its legacy inpainting pipeline.
            index |= {"_class_name": self.pipeline, "_diffusers_version": diffusers.__version__}
        scheduler = self.objective.scheduler_config
        if self._own_scheduler:
            name, arguments = self._own_scheduler
            index[SCHEDULER], scheduler = ["diffusers", name], {"_class_name": name, **arguments}
        return PipelineRecipe(
            documents={"model_index.json": index, "scheduler/scheduler_config.json": scheduler},
            copies={name: location for name, location in base.components.items() if name not in made},
            base=base.root.name_or_path if base.root else None,
            comfyui_names=None if self.comfyui_names is None else list(self.comfyui_names.items()),
        )

    def loading_code(self, pipeline: str | None = None, arguments: str = "") -> list[str]:
        """Return Python for a user, which imports what it needs and sets `pipeline` to the base model."""
        scheduler, dtypes = self.objective.scheduler_config, self.loading_dtypes()
        lines = loading_code(self._config, self.base, scheduler, pipeline or self.pipeline, arguments, dtypes)
        if self._own_scheduler:
            name, options = self._own_scheduler
            lines[0] += f", {name}"
            lines[3:] = [f"pipeline.scheduler = {name}({', '.join(f'{k}={v!r}' for k, v in options.items())})"]
        return lines

    def loading_dtypes(self) -> dict[str, torch.dtype]:
        """Return the dtype that a user should load the pipeline in, as "default", and any component's own."""
        return {"default": self.dtype}

    def dtype_code(self) -> str:
        """Return the argument of `from_pretrained` that loads the pipeline in those dtypes."""
        return dtype_code(self.loading_dtypes())

    def preparing_code(self) -> list[str]:
        """Return Python that readies a loaded `pipeline` to be called as training calls its models."""
        return placing_code(self.base)
