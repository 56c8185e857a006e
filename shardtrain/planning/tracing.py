"""Running the real models on fake tensors, which have shapes but no memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Batch
from shardtrain.families.base_model import BaseModel
from shardtrain.families.family import Family
from shardtrain.methods.loss import batch_loss
from shardtrain.methods.recipe import make_blueprints, make_method
from shardtrain.planning.applying import lay_out, set_modes, trains
from shardtrain.planning.layout import Layout
from shardtrain.planning.meter import Meter, metering
from shardtrain.runtime.private import FakeTensorMode
from shardtrain.sharding.loading import assign
from shardtrain.sharding.prefetch import learning_prefetch_order
from shardtrain.sharding.shards import local
from shardtrain.sharding.wrap import sync_gradients_on_backward

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Trace:
    # The most that an update allocates beyond the resident state: activations, gradients and gathered weights.
    peak_bytes: int
    sent_bytes: float
    model_flops: int


class Tracer:
    """`absent` names the encoders that precomputed encodings replace."""

    def __init__(self, config: TrainConfig, base: BaseModel, absent: set[str]) -> None:
        # Neither compiling nor offloading changes what is allocated in a pass.
        self._config = replace(config, compile=False, cpu_offload=False, lora_model_name_or_path=None)
        self._base = replace(base, with_weights=False)
        self._absent = absent

    def empty_models(self) -> tuple[Family, dict[str, Any]]:
        method = make_method(self._config, self._base)
        return method.family, {name: blueprint.model for name, blueprint in make_blueprints(method).items()}

    def update(self, layout: Layout) -> Trace:
        """One update of the sharded models, as rank 0 of the current process group, which should be a fake one."""
        passes = self._config.gradient_accumulation_steps
        with self._faked(layout) as (family, models):
            batch = self._batch(family, models, self._config.train_batch_size)
            with _metering(models) as meter:
                # One pass that accumulates and one that ends the update stand for any number.
                for is_last in (False, True)[-min(passes, 2) :]:
                    sent_before = meter.sent_bytes
                    for model in filter(trains, models.values()):
                        sync_gradients_on_backward(model, is_last, deferred=layout.defer_gradient_sync)
                    with learning_prefetch_order(model for name, model in models.items() if name not in self._absent):
                        loss = batch_loss(family, models, batch, _CPU)
                    loss.backward()
        # With deferred synchronisation, only the first pass gathers and only the last reduces.
        repeats = 0 if layout.defer_gradient_sync and layout.strategy == "grad_op" else max(0, passes - 2)
        return Trace(meter.peak_bytes, meter.sent_bytes + repeats * sent_before, 0)

    def unsharded_pass(self) -> Trace:
        """One forward and backward pass with no FSDP. The peak is that of the activations alone."""
        with self._faked(None) as (family, models):
            trained = [p for model in models.values() for p in model.parameters() if p.requires_grad]
            for parameter in trained:
                parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
            batch = self._batch(family, models, self._config.train_batch_size)
            with _metering(models) as meter:
                batch_loss(family, models, batch, _CPU).backward()
        return Trace(meter.peak_bytes, 0, meter.model_flops)

    def sampling_bytes(self) -> int:
        """The activations of making one image: a denoising step with guidance, then decoding."""
        with self._faked(None) as (family, models), torch.no_grad():
            batch = self._batch(family, models, 2, encoded=set(family.encoders))
            with _metering(models) as meter:
                batch_loss(family, models, batch, _CPU)
                if "vae" in models:
                    models["vae"].decode(batch.images["mean"][:1])
        return meter.peak_bytes

    @contextmanager
    def _faked(self, layout: Layout | None) -> Iterator[tuple[Family, dict[str, Any]]]:
        family, models = self.empty_models()
        for name, model in models.items():
            if layout and name not in self._absent:
                lay_out(name, model, family, layout)
            else:
                set_modes(name, model, family)
                # Without FSDP, nothing else would cast the trained weights for computing.
                nn.Module.to(model, family.storage_dtype(name))
        with FakeTensorMode(allow_non_fake_inputs=True):
            for model in models.values():
                assign(model, lambda name, empty: torch.empty(local(empty).shape, dtype=empty.dtype), _CPU)
            yield family, models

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


@contextmanager
def _metering(models: dict[str, Any]) -> Iterator[Meter]:
    with metering(tensor for model in models.values() for tensor in (*model.parameters(), *model.buffers())) as meter:
        yield meter
