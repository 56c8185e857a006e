"""Running the frozen encoders once for all of the data, instead of at every step."""

import shutil
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardtrain.data.batches import Precomputed, load_pixels
from shardtrain.data.encodings import Encoding, EncodingStore, caption_key, picture_key, weights_digest
from shardtrain.data.images import Frame, Size, centred
from shardtrain.data.items import CheckedPicture
from shardtrain.data.scan import digest, file_digest
from shardtrain.data.stream import SampleStream
from shardtrain.data.workers import Workers
from shardtrain.families.family import Family
from shardtrain.runtime.device import send
from shardtrain.runtime.errors import ShardtrainError, first_few
from shardtrain.runtime.files import cache_folder
from shardtrain.runtime.log import format_bytes, log, progress_bar
from shardtrain.runtime.shared import hosts_without
from shardtrain.training.models import ModelSet

# Raise it when a change to decoding or encoding makes stored entries wrong.
_ENCODING_VERSION = 2
# Batches are always filled up, since kernels round differently at other sizes, and a restart should give the same bits.
_CAPTIONS_AT_ONCE = 8
_IMAGES_AT_ONCE = 8
# Large images go fewer at a time, so that the VAE's activations stay within a few GiB.
_PIXELS_AT_ONCE = 2**21
# `auto` leaves at least this share of the free disk to others, checkpoints among them.
_AUTO_DISK_SHARE = 0.5
# Storing and reading cost something too, so an encoding that is used barely more than once does not pay.
_AUTO_LEAST_USES = 1.5


class _Declined(Exception):
    """Why something is not precomputed."""


class _Plan(NamedTuple):
    store: EncodingStore
    # What each key encodes.
    inputs: dict[str, Any]
    # The same list on every rank.
    missing: list[str]
    missing_bytes: int


def plan_encodings(
    family: Family, trained: Collection[str], stream: SampleStream, samples_to_train: int, workers: Workers
) -> dict[str, _Plan]:
    """Decide whether "captions" and "images" are precomputed, and say so. Every rank must call this."""
    config = stream.config
    if config.precompute == "off" or not family.encoders:
        if config.precompute == "on":
            raise ShardtrainError("--precompute on: this model has no encoders")
        return {}
    planner, notes = _Planner(family, trained, stream, samples_to_train, workers), []
    plans: dict[str, _Plan] = {}
    for kind, make_plan in (("captions", planner.captions), ("images", planner.images)):
        try:
            plan = plans[kind] = make_plan()
            size = f", up to {format_bytes(plan.missing_bytes)}" if plan.missing else ""
            notes.append(f"{kind} yes ({len(plan.missing):,} of {len(plan.inputs):,} to encode{size})")
        except _Declined as reason:
            # A text encoder that trains leaves only the images to precompute, which is all that `on` can mean.
            if config.precompute == "on" and not (kind == "captions" and planner.trains_text):
                raise ShardtrainError(f"--precompute on is not possible for {kind}: {reason}") from None
            notes.append(f"{kind} no ({reason})")
    log.info(f"Precomputed encodings: {'; '.join(notes)}." + (f" They are in {planner.root}." if plans else ""))
    return plans


def precompute(plans: dict[str, _Plan], models: ModelSet, workers: Workers) -> Precomputed:
    """Fill the stores. Every rank must call this."""
    family = models.family
    for kind, plan in plans.items():
        if plan.missing:
            (_encode_captions if kind == "captions" else _encode_images)(plan, models, workers)
        with workers.together():
            plan.store.flush()
        workers.stop.raise_if_agreed()
        with workers.together():
            plan.store.await_entries(plan.inputs)
    images, captions = (plans[kind].store if kind in plans else None for kind in ("images", "captions"))
    return Precomputed(images, images if family.encodes_conditioning else None, captions)


def _encode_captions(plan: _Plan, models: ModelSet, workers: Workers) -> None:
    family, world = models.family, workers.world
    mine, per_round = plan.missing[world.rank :: world.size], _CAPTIONS_AT_ONCE * world.size
    with (
        models.borrowing(_text_encoders(family)),
        torch.no_grad(),
        progress_bar("encoding captions", len(mine), "caption", delay=2) as bar,
    ):
        # The encoders may be sharded, so every rank takes part in every round.
        for number in range(-(-len(plan.missing) // per_round)):
            keys = mine[number * _CAPTIONS_AT_ONCE : (number + 1) * _CAPTIONS_AT_ONCE]
            texts = [plan.inputs[key] for key in keys] + [""] * (_CAPTIONS_AT_ONCE - len(keys))
            encoded = family.encode_text(models.loaded, texts, world.device)
            with workers.together():
                _store_rows(plan.store, keys, {field: tensor.to(family.dtype) for field, tensor in encoded.items()})
            bar.update(len(keys))
            if workers.stop.agreed():
                break


def _encode_images(plan: _Plan, models: ModelSet, workers: Workers) -> None:
    family, world = models.family, workers.world
    by_size: dict[Size, list[str]] = {}
    for key in plan.missing[world.rank :: world.size]:
        by_size.setdefault(plan.inputs[key][1].size, []).append(key)
    mine = [key for keys in by_size.values() for key in keys]
    batches = [
        (keys[first : first + count], count)
        for (width, height), keys in by_size.items()
        for count in [max(1, min(_IMAGES_AT_ONCE, _PIXELS_AT_ONCE // (width * height)))]
        for first in range(0, len(keys), count)
    ]

    def load(key: str) -> torch.Tensor:
        picture, frame = plan.inputs[key]
        return load_pixels(picture, frame, family.config.image_interpolation_mode)

    # No collective in this loop: ranks may be hours apart at its end.
    with (
        models.borrowing(["vae"]),
        workers.together(),
        torch.no_grad(),
        progress_bar("encoding images", len(mine), "image", delay=2) as bar,
    ):
        loaded = workers.ahead(load, mine)
        for keys, count in batches:
            if workers.stop.noticed():
                break
            pixels = list(islice(loaded, len(keys)))
            filled = torch.stack(pixels + pixels[-1:] * (count - len(keys)))
            _store_rows(plan.store, keys, family.encode_pixels(models.loaded, send(filled, world.device)))
            bar.update(len(keys))
        plan.store.flush()


def _store_rows(store: EncodingStore, keys: list[str], encoded: Encoding) -> None:
    on_host = {field: tensor.cpu() for field, tensor in encoded.items()}
    for row, key in enumerate(keys):
        store.add(key, {field: tensor[row] for field, tensor in on_host.items()})


def _text_encoders(family: Family) -> list[str]:
    return [name for name in family.encoders if name != "vae"]


class _Planner:
    """Decides what is to be encoded, without loading a model. Its public methods are collectives."""

    def __init__(
        self, family: Family, trained: Collection[str], stream: SampleStream, samples_to_train: int, workers: Workers
    ) -> None:
        self._family, self._config, self._stream, self._world = family, stream.config, stream, workers.world
        self._visits = samples_to_train * (2 if stream.class_items else 1)
        self._promised_bytes = 0
        self.trains_text = any(name in trained for name in _text_encoders(self._family))
        self.root = Path(self._config.precompute_dir or cache_folder("encodings"))

    def captions(self) -> _Plan:
        if self.trains_text:
            raise _Declined("a text encoder is being trained")
        family = self._family
        groups = [*(items for _, items in self._stream.buckets), self._stream.class_items]
        texts = dict.fromkeys(["", *(text for items in groups for item in items for text in item.captions)])
        # SDXL's options say how the empty caption is encoded.
        options = (family.dtype, self._config.max_sequence_length, family.pipeline_options())
        store = self._store([*_text_encoders(family), *family.tokenizers], *options)
        return self._plan(store, {caption_key(text): text for text in texts}, self._visits, self._caption_bytes())

    def images(self) -> _Plan:
        family, config = self._family, self._config
        pictures = {picture_key(*pair): pair for pair in self._framed_pictures()}
        dtype = family.storage_dtype("vae")
        values = family.vae_config.get("latent_channels", 4) * (config.resolution // family.vae_scale) ** 2
        uses = self._visits * (2 if family.encodes_conditioning and config.method == "controlnet" else 1)
        store = self._store(["vae"], dtype, config.image_interpolation_mode)
        return self._plan(store, pictures, uses, 2 * values * dtype.itemsize)

    def _framed_pictures(self) -> Iterator[tuple[CheckedPicture, Frame]]:
        config = self._config
        for size, items in self._stream.buckets:
            for item in (*items, *self._stream.class_items):
                for flip in (False, True) if config.random_flip else (False,):
                    frame = centred(item.image.facts.size, size, flip)
                    if not config.center_crop and frame.resized != size:
                        raise _Declined("crops are random; --center_crop would fix them")
                    yield item.image, frame
                    if item.conditioning and self._family.encodes_conditioning:
                        yield item.conditioning, frame

    def _caption_bytes(self) -> int:
        """An upper bound, from the configs: every encoder's tokens and a pooled vector, at the denoiser's width."""
        family = self._family
        denoiser = family.base.components[family.denoiser].config()
        encoders = [family.base.components[name].config() for name in _text_encoders(family)]
        width = denoiser.get("joint_attention_dim") or sum(config.get("hidden_size", 512) for config in encoders)
        tokens = max(config.get("max_position_embeddings", 77) for config in encoders) + 1
        if "max_sequence_length" in family.settings:
            tokens += self._config.max_sequence_length
        return tokens * width * family.dtype.itemsize

    def _store(self, components: list[str], *preprocessing: object) -> EncodingStore:
        channel = self._world.channel
        try:
            if strangers := hosts_without(self.root, channel):
                raise _Declined(f"{self.root} is not shared with {first_few(strangers, 2)}; see --precompute_dir")
        except ShardtrainError as error:
            raise _Declined(f"{error}; see --precompute_dir") from error
        contents = channel.on_main(lambda: [self._content_of(name) for name in components])
        arithmetic = (self._world.device.type, self._config.allow_tf32)
        name = digest(repr((_ENCODING_VERSION, self._family.name, contents, arithmetic, preprocessing)))
        return EncodingStore(self.root / name)

    def _content_of(self, component: str) -> list[str]:
        """Not where it is: jobs copy models to scratch disks, and tools replace files and keep their dates."""
        location = self._family.base.components[component]
        weights = [] if component.startswith("tokenizer") else location.weight_files().parts
        small = sorted(path for path in location.folder.iterdir() if path.suffix in (".json", ".txt", ".model"))
        return [*map(weights_digest, weights), *map(file_digest, small)]

    def _plan(self, store: EncodingStore, inputs: dict[str, Any], uses: int, entry_bytes: int) -> _Plan:
        channel, is_auto = self._world.channel, self._config.precompute == "auto"
        missing = channel.on_main(lambda: [key for key in inputs if key not in store])
        if is_auto and uses < _AUTO_LEAST_USES * len(missing):
            raise _Declined("this run is too short to use them again")
        needed = len(missing) * entry_bytes
        free = channel.on_main(lambda: shutil.disk_usage(self.root).free)
        if missing and self._promised_bytes + needed > free * (_AUTO_DISK_SHARE if is_auto else 1):
            others = f" beside the captions' {format_bytes(self._promised_bytes)}" if self._promised_bytes else ""
            kept = ", of which auto takes at most half" if is_auto else ""
            raise _Declined(
                f"they need {format_bytes(needed)}{others}, and {self.root} has {format_bytes(free)} free{kept}; "
                "see --precompute_dir"
            )
        self._promised_bytes += needed
        return _Plan(store, inputs, missing, needed)
