"""All that the rest of shardtrain knows of a way of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from shardtrain.checkpoint.manifest import Export, PipelineRecipe
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.registry import Component
from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Batch
from shardtrain.data.conditions import refuse_unused_settings
from shardtrain.data.fields import Fields, with_mask
from shardtrain.distributed.device import send
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models, encode_batch
from shardtrain.families.base.family import Family, Inputs
from shardtrain.families.base.support import Support
from shardtrain.methods.context import ROLLOUT, Context, DeviceBatch, Loss
from shardtrain.methods.low_precision import quantize_frozen, train_in_float8
from shardtrain.methods.roles import MODEL, FrozenRole, Role, name_in, original
from shardtrain.sharding.shards import trains
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.utils.errors import ShardtrainError

Blueprints = dict[str, Blueprint]
# It makes a stock pipeline of the given models, and of the base model's for the components not given.
PipelineMaker = Callable[[dict[str, Any]], Any]


class LearningSettings(NamedTuple):
    rate: float
    # None leaves it to the optimizer's own setting.
    weight_decay: float | None = None


class Method(Component, ABC):
    # Groups of settings that a method may list in `honours`, and the `defaults` of diffusers' fine-tuning scripts.
    caption_settings = (
        "caption_column",
        "default_caption",
        "proportion_empty_prompts",
        "shuffle_caption",
        "caption_tag_dropout_rate",
        "keep_tokens",
    )
    dreambooth_settings = ("instance_data_dir", "instance_prompt", "with_prior_preservation", "train_text_encoder")
    fine_tuning_defaults = {
        "train_batch_size": 16,
        "learning_rate": 1e-4,
        "num_train_epochs": 100,
        "center_crop": False,
    }

    title: ClassVar[str]
    # A family can be trained this way if it lists a subclass of this.
    requires: ClassVar[type[Support]]
    # Whether a run leaves a whole pipeline, or only its exports.
    leaves_pipeline = False
    # Whether it can train a denoiser that takes one of its family's `controls`.
    takes_control: ClassVar[bool] = False
    # Whether loading the result adds rows to the text encoders' tables of tokens, which then cannot be quantised.
    adds_tokens: ClassVar[bool] = False
    # The checkpoint that the run continues, which is set before `prepare`.
    resumed: Checkpoint | None = None

    def __init__(self, family: Family, config: TrainConfig, seed: int) -> None:
        self.family, self._config, self._seed = family, config, seed
        if family.control and not self.takes_control:
            cause = (
                f"--{family.control.flag}"
                if family.widened_layer
                else f"{family.base.root}, which is {family.control.title},"
            )
            raise ShardtrainError(f"{cause} needs --method full or lora, and this run is {family.name} {self.name}")
        if config.concat_conditioning and not family.control:
            raise ShardtrainError(
                f"--concat_conditioning has no use in this run: no pipeline of {family.name} takes that"
            )
        self.support: Any = self.choose_support()(family, config)
        self._extend_fields: Callable[[Fields, TrainConfig], Fields] = lambda fields, config: fields
        self.fields = self.fields_for(config)
        # The components that run at every denoising step.
        self.denoisers = [family.denoiser]

    def choose_support(self) -> type[Support]:
        support = self.family.support(self.requires)
        assert support is not None, "the settings were checked"
        return support

    def fields_for(self, config: TrainConfig) -> Fields:
        """List what the run needs of each sample of a source with these settings."""
        fields = self.data_fields(with_mask(self.family.fields(config), config), config, type(self.support))
        refuse_unused_settings(fields, config)
        return self._extend_fields(fields, config)

    def extend_fields(self, extend: Callable[[Fields, TrainConfig], Fields]) -> None:
        """Let the algorithm change the fields of every source."""
        self._extend_fields = extend
        self.fields = self.fields_for(self._config)

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig, support: Any) -> Fields:
        """Add to the family's fields, or change them. `support` is None if data is checked without a model."""
        return fields

    @abstractmethod
    def prepare(self, blueprints: Blueprints) -> None:
        """Add what is new to the frozen meta models, and make what trains require gradients."""

    @abstractmethod
    def exports(self, blueprints: Blueprints) -> list[Export]:
        """Describe the result's files. Stored tensors are named "<component>.<name in the model>"."""

    @abstractmethod
    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        """Return a pipeline with the finished run's files in it, loaded as a user would."""

    @abstractmethod
    def usage(self, result: str) -> list[str]:
        """Return Python that does the same for a user: it imports what it needs, and sets `pipeline`."""

    def make_blueprints(self, roles: Sequence[Role] = ()) -> Blueprints:
        """Build every model of the run on the meta device. This checks the weight files, but reads no weights."""
        family, base = self.family, self.family.base
        blueprints = {name: family.blueprint(name) for name in family.model_names}
        if base.root and base.root.variant and base.with_weights and not base.components[family.denoiser].has_variant():
            raise ShardtrainError(
                f'{base.root}: its {family.denoiser} has no weights of the variant "{base.root.variant}"'
            )
        self.prepare(blueprints)
        if roles and (encoders := [name for name in family.encoder_models if trains(blueprints[name].model)]):
            raise ShardtrainError(
                f"--algorithm {self._config.algorithm} cannot train the {encoders[0]}, which all of its roles share"
            )
        for role in roles:
            self.add_role(role, blueprints)
        models = {name: blueprint.model for name, blueprint in blueprints.items()}
        if self._config.quantize_frozen != "no":
            stored = {name for export in self.exports(blueprints) for name in export.keys.values()}
            quantize_frozen(models, family, self._config, stored, token_tables=not self.adds_tokens)
        if self._config.fp8_training:
            train_in_float8([model for name, model in models.items() if original(name) in self.denoisers])
        return blueprints

    def add_role(self, role: Role, blueprints: Blueprints) -> None:
        """Give a role its own copy of what trains. Weights that require gradients are kept in fp32, and saved."""
        for name in self.denoisers:
            if trains(blueprints[name].model):
                blueprints[name_in(role.name, name)] = copy = blueprints[name].copy()
                if isinstance(role, FrozenRole):
                    copy.model.requires_grad_(False)

    @contextmanager
    def acting_as(self, role: str, models: Models) -> Iterator[Models]:
        """Yield the models under their usual names, computing with a role's weights for a block."""
        yield {**models, **{name: models.get(name_in(role, name), models[name]) for name in self.denoisers}}

    def overridden(self, *names: str) -> str | None:
        """Return the first of these functions that this method has its own version of."""
        return next((name for name in names if getattr(type(self), name) is not getattr(Method, name)), None)

    def to_device(self, models: Models, batch: Batch, device: torch.device) -> DeviceBatch:
        """Send a batch, and run the encoders that were not precomputed."""
        encodings = encode_batch(self.family.encoders, self.fields, models, batch, device)
        encodings |= {ROLLOUT: batch.encoded[ROLLOUT]} if ROLLOUT in batch.encoded else {}
        return DeviceBatch(encodings, send(batch.geometry, device), send(batch.loss_weights, device))

    def loss(self, models: Models, batch: Batch, device: torch.device) -> Loss:
        """Compute the denoising loss on one batch. Nothing in it may make the host wait for the device."""

        def predict(role: str, inputs: Inputs, draws: Draws) -> torch.Tensor:
            return self.predict(models, inputs, draws)

        sent = self.to_device(models, batch, device)
        return self.denoising_loss(Context(self.family, sent, Draws(batch.seeds, device), predict))

    def denoising_loss(self, context: Context) -> Loss:
        noised = context.noise(context.encode())
        prediction = context.denoise(MODEL, noised)
        errors, terms = context.errors(prediction, noised.target), {}
        for name, term in self.loss_terms(prediction, noised.target, context.inputs(noised)).items():
            if term.shape != errors.shape or name == "loss":
                raise ShardtrainError(
                    f'--method {self.name}: the loss term "{name}" needs a name of its own and one value for each of '
                    f"the {len(errors)} samples, and has the shape {list(term.shape)}"
                )
            terms[name] = context.mean(term)
        return Loss(sum(terms.values(), context.mean(errors * noised.loss_weights)), terms)

    def loss_terms(self, prediction: torch.Tensor, target: torch.Tensor, inputs: Inputs) -> Mapping[str, torch.Tensor]:
        """Return what is added to each sample's loss. Each term is logged under its name."""
        return {}

    def predict(self, models: Models, inputs: Inputs, draws: Draws) -> torch.Tensor:
        return self.family.predict(models, inputs)

    def learning_settings(self, component: str) -> LearningSettings:
        config = self._config
        if config.train_text_encoder and component in self.family.trainable_text_encoders:
            return LearningSettings(config.text_encoder_lr, config.adam_weight_decay_text_encoder)
        return LearningSettings(config.learning_rate)

    def trained_components(self) -> list[str]:
        """List the base model's own components that train, for the methods that change those."""
        family = self.family
        return [family.denoiser, *(family.trainable_text_encoders if self._config.train_text_encoder else ())]

    def load_components(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        """Do the work of `load_result` for a run that leaves a pipeline."""
        base, dtype = self.family.base, self.family.dtype
        names = self.trained_components()
        return make_pipeline(
            {name: base.component_class(name).from_pretrained(folder / name, dtype=dtype) for name in names}
        )

    def pipeline_usage(self, result: str) -> list[str]:
        """Do the work of `usage` for such a run."""
        return [
            "from diffusers import DiffusionPipeline",
            "import torch",
            f"pipeline = DiffusionPipeline.from_pretrained({result!r}, {self.family.dtype_code()})",
        ]

    def make_pipeline(self, models: Models, tokenizers: Mapping[str, Any]) -> Any:
        return self.family.make_pipeline(models, tokenizers)

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        arguments, distilled = self.family.call_arguments(prompt, width, height), self.family.few_step_arguments
        if distilled:
            arguments.pop("negative_prompt", None)
        return arguments | distilled

    def pipeline_recipe(self, exports: list[Export]) -> PipelineRecipe:
        return self.family.pipeline_recipe(export.folder for export in exports)

    def example_prompt(self) -> str | None:
        """Return a prompt that calls up what was learned, if there is one."""
        return self._config.instance_prompt or self._config.default_caption
