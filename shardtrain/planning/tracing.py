"""Running the real models on fake tensors, which have shapes but no memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shardtrain.data.batches import Batch
from shardtrain.families.family import Family
from shardtrain.methods.loss import batch_loss
from shardtrain.methods.method import Blueprints
from shardtrain.planning.applying import set_modes
from shardtrain.planning.meter import Meter
from shardtrain.planning.units import UnitName
from shardtrain.runtime.private import FakeTensorMode, in_backward_pass, tree_leaves
from shardtrain.sharding.data_parallel import trained_parameters
from shardtrain.sharding.loading import assign

_CPU = torch.device("cpu")


class Stretch(NamedTuple):
    """A part of a pass in which one unit computes, or none."""

    unit: UnitName | None
    is_backward: bool
    # The most that is live, without the weights and their gradients.
    activation_bytes: int
    # The trained values whose gradients have been computed by its end.
    gradient_values: int


@dataclass(frozen=True)
class Trace:
    """One forward and backward pass of the whole models. It holds for any sharding."""

    stretches: list[Stretch]
    model_flops: int


class Tracer:
    """`absent` names the encoders that precomputed encodings replace. The blueprints are left as they are."""

    def __init__(self, family: Family, blueprints: Blueprints, absent: set[str]) -> None:
        self._family, self._config, self._blueprints, self._absent = family, family.config, blueprints, absent

    def training_pass(self, units: list[UnitName], recompute: str, micro_batch: int) -> Trace:
        with self._faked(recompute) as models:
            batch = self._batch(self._family, models, micro_batch)
            with _meter(models) as meter:
                recorder = _Recorder(models, units, meter)
                batch_loss(self._family, models, batch, _CPU).backward()
                recorder.move_to(None)
        return Trace(recorder.stretches, meter.model_flops)

    def sampling_bytes(self) -> int:
        """The activations of making one image: a denoising step with guidance, then decoding."""
        family = self._family
        with self._faked("off") as models, torch.no_grad():
            batch = self._batch(family, models, 2, encoded=set(family.encoders))
            with _meter(models) as meter:
                batch_loss(family, models, batch, _CPU)
                if "vae" in models:
                    models["vae"].decode(batch.images["mean"][:1])
        return meter.peak_bytes

    @contextmanager
    def _faked(self, recompute: str) -> Iterator[dict[str, Any]]:
        models = {name: blueprint.copy().model for name, blueprint in self._blueprints.items()}
        for name, model in models.items():
            set_modes(name, model, self._family, recompute)
            # In a run, the trained weights are cast for computing too.
            nn.Module.to(model, self._family.storage_dtype(name))
        with FakeTensorMode(allow_non_fake_inputs=True):
            for model in models.values():
                assign(model, lambda name, empty: torch.empty(empty.shape, dtype=empty.dtype), _CPU)
            yield models

    def _batch(self, family: Family, models: dict[str, Any], size: int, encoded: set[str] | None = None) -> Batch:
        config = self._config
        if encoded is None:
            encoded, size = self._absent, size * (2 if config.with_prior_preservation else 1)
        images = pixels = {"pixels": torch.empty(size, 3, config.resolution, config.resolution)}
        captions, text = ["a"] * size, None
        if "vae" in encoded:
            side = config.resolution // family.vae_scale
            shape = (size, family.vae_config.get("latent_channels", 4), side, side)
            images = {field: torch.empty(shape, dtype=family.storage_dtype("vae")) for field in ("mean", "std")}
        if encoded.intersection(family.text_encoders):
            with torch.no_grad():
                text = family.encode_text(models, captions, _CPU)
        conditioning = (images if family.encodes_conditioning else pixels) if "controlnet" in models else None
        return Batch(images, conditioning, captions, text, torch.empty(size, 6), list(range(size)), torch.empty(size))


def _meter(models: dict[str, Any]) -> Meter:
    return Meter(tensor for model in models.values() for tensor in (*model.parameters(), *model.buffers()))


class _Recorder:
    """Cuts a pass into stretches, at the points where FSDP would gather a unit."""

    def __init__(self, models: dict[str, Any], units: list[UnitName], meter: Meter) -> None:
        self.stretches: list[Stretch] = []
        self._meter = meter
        self._unit: UnitName | None = None
        self._is_backward = False
        self._gradient_values = 0
        self._callers: list[UnitName | None] = []
        self._reached: set[UnitName] = set()
        for unit in units:
            module = models[unit.component].get_submodule(unit.path)
            module.register_forward_pre_hook(partial(self._enter, unit))
            module.register_forward_hook(partial(self._leave, unit))
        for parameter in trained_parameters(models).values():
            parameter.register_post_accumulate_grad_hook(self._drop_gradient)

    def move_to(self, unit: UnitName | None) -> None:
        self.stretches.append(Stretch(self._unit, self._is_backward, self._meter.take_peak(), self._gradient_values))
        self._unit, self._is_backward = unit, in_backward_pass()

    def _enter(self, unit: UnitName, module: nn.Module, arguments: Any) -> None:
        if not in_backward_pass():
            self._callers.append(self._unit)
            self.move_to(unit)

    def _leave(self, unit: UnitName, module: nn.Module, arguments: Any, output: Any) -> None:
        if not in_backward_pass():
            self.move_to(self._callers.pop())
            for tensor in tree_leaves(output):
                if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                    tensor.register_hook(partial(self._reach, unit))

    def _reach(self, unit: UnitName, gradient: torch.Tensor) -> None:
        # A stage's output is also that of its last block, which is the one that computes next.
        is_around = self._is_backward and self._unit is not None and unit.encloses(self._unit)
        if unit not in self._reached and not is_around:
            self.move_to(unit)
        self._reached.add(unit)

    def _drop_gradient(self, parameter: torch.Tensor) -> None:
        self._gradient_values += parameter.numel()
        parameter.grad = None
