"""Running the frozen encoders once for all of the data, instead of at every step."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from shardtrain.data.batches import Precomputed, load_pixels
from shardtrain.data.dataset import CheckedPicture
from shardtrain.data.encodings import EncodingStore, caption_key, picture_key
from shardtrain.data.images import Frame, centred
from shardtrain.data.scan import digest
from shardtrain.data.stream import SampleStream
from shardtrain.data.workers import Workers
from shardtrain.runtime.device import send
from shardtrain.runtime.errors import ShardtrainError, first_few
from shardtrain.runtime.files import cache_folder
from shardtrain.runtime.log import format_bytes, log, progress_bar
from shardtrain.runtime.shared import hosts_without
from shardtrain.training.models import ModelSet

# Raise it when a change to decoding or encoding makes stored entries wrong.
_ENCODING_VERSION = 1
# Always filled up, since kernels round differently at other sizes, and a restart should give the same bits.
_CAPTIONS_AT_ONCE = 8
# `auto` leaves at least this share of the free disk to others, checkpoints among them.
_AUTO_DISK_SHARE = 0.5

Pictures = dict[str, tuple[CheckedPicture, Frame]]


class _Declined(Exception):
    """Why something is not precomputed."""


def precompute(models: ModelSet, stream: SampleStream, samples_to_train: int, workers: Workers) -> Precomputed:
    """Fill the stores that this run should use, and say what was chosen. A collective."""
    family, config = models.family, stream.config
    if config.precompute == "off" or not family.encoders:
        if config.precompute == "on":
            raise ShardtrainError("--precompute on: this model has no encoders")
        return Precomputed()
    job = _Job(models, stream, samples_to_train, workers)
    stores: dict[str, EncodingStore] = {}
    notes = []
    for kind, fill in (("captions", job.captions), ("images", job.images)):
        try:
            stores[kind] = fill()
            notes.append(f"{kind} yes")
        except _Declined as reason:
            # A text encoder that trains leaves only the images to precompute, which is all that `on` can mean.
            if config.precompute == "on" and not (kind == "captions" and job.trains_text):
                raise ShardtrainError(f"--precompute on is not possible for {kind}: {reason}") from None
            notes.append(f"{kind} no ({reason})")
    log.info(f"Precomputed encodings: {'; '.join(notes)}." + (f" They are in {job.root}." if stores else ""))
    images = stores.get("images")
    return Precomputed(images, images if family.encodes_conditioning else None, stores.get("captions"))


class _Job:
    def __init__(self, models: ModelSet, stream: SampleStream, samples_to_train: int, workers: Workers) -> None:
        self._models, self._family, self._config = models, models.family, stream.config
        self._stream = stream
        self._visits = samples_to_train * (2 if stream.class_items else 1)
        self._world, self._stop = workers.world, workers.stop
        self._text_encoders = [name for name in self._family.encoders if name != "vae"]
        self.trains_text = any(name in models.trained for name in self._text_encoders)
        self.root = Path(self._config.precompute_dir or cache_folder("encodings"))

    def captions(self) -> EncodingStore:
        if self.trains_text:
            raise _Declined("a text encoder is being trained")
        family, world = self._family, self._world
        items = [
            *(item for _, members in self._stream.buckets for item in members),
            *self._stream.class_items,
        ]
        captions = {
            caption_key(text): text for text in dict.fromkeys(["", *(text for item in items for text in item.captions)])
        }
        store = self._store([*self._text_encoders, *family.tokenizers], family.dtype, self._config.max_sequence_length)
        missing = self._missing(store, list(captions), self._visits, self._caption_bytes())
        if not missing:
            return store
        mine, per_round = missing[world.rank :: world.size], _CAPTIONS_AT_ONCE * world.size
        with (
            self._models.borrowing(self._text_encoders),
            torch.no_grad(),
            progress_bar("encoding captions", len(mine), "caption", delay=2) as bar,
        ):
            # The encoders may be sharded, so every rank takes part in every round.
            for number in range(-(-len(missing) // per_round)):
                keys = mine[number * _CAPTIONS_AT_ONCE :][:_CAPTIONS_AT_ONCE]
                texts = [captions[key] for key in keys] + [""] * (_CAPTIONS_AT_ONCE - len(keys))
                encoded = family.encode_text(self._models.loaded, texts, world.device)
                with world.channel.together():
                    for row, key in enumerate(keys):
                        store.add(key, {field: tensor[row].to(family.dtype) for field, tensor in encoded.items()})
                bar.update(len(keys))
                if self._stop.agreed():
                    break
        return self._finished(store, missing)

    def images(self) -> EncodingStore:
        family, config, world = self._family, self._config, self._world
        pictures: Pictures = {picture_key(*pair): pair for pair in self._framed_pictures()}
        dtype = family.storage_dtype("vae")
        store = self._store(["vae"], dtype, config.image_interpolation_mode)
        latent_bytes = (
            2
            * family.vae_config.get("latent_channels", 4)
            * (config.resolution // family.vae_scale) ** 2
            * dtype.itemsize
        )
        uses = self._visits * (2 if family.encodes_conditioning and config.method == "controlnet" else 1)
        missing = self._missing(store, list(pictures), uses, latent_bytes)
        if not missing:
            return store
        mine = missing[world.rank :: world.size]
        # No collective in this loop: ranks may be hours apart at its end.
        with (
            self._models.borrowing(["vae"]),
            world.channel.together(),
            torch.no_grad(),
            progress_bar("encoding images", len(mine), "image", delay=2) as bar,
        ):
            for key in mine:
                if self._stop.noticed():
                    break
                pixels = send(load_pixels(*pictures[key], config.image_interpolation_mode)[None], world.device)
                store.add(
                    key,
                    {field: tensor[0] for field, tensor in family.encode_pixels(self._models.loaded, pixels).items()},
                )
                bar.update()
            store.flush()
        return self._finished(store, missing)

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
        """An upper bound, from the configs."""
        configs = [self._family.base.components[name].config() for name in self._text_encoders]
        tokens = 78 + (self._config.max_sequence_length if "max_sequence_length" in self._family.settings else 0)
        return (
            tokens
            * sum(config.get("d_model") or config.get("hidden_size", 512) for config in configs)
            * self._family.dtype.itemsize
        )

    def _store(self, components: list[str], *preprocessing: object) -> EncodingStore:
        family, channel = self._family, self._world.channel
        try:
            if strangers := hosts_without(self.root, channel):
                raise _Declined(f"{self.root} is not shared with {first_few(strangers, 2)}; see --precompute_dir")
        except ShardtrainError as error:
            raise _Declined(f"{error}; see --precompute_dir") from error
        identity = channel.on_main(lambda: [family.base.identity(name) for name in components])
        return EncodingStore(self.root / digest(repr((_ENCODING_VERSION, family.name, identity, preprocessing))))

    def _missing(self, store: EncodingStore, keys: list[str], uses: int, entry_bytes: int) -> list[str]:
        """The same list on every rank."""
        channel, is_auto = self._world.channel, self._config.precompute == "auto"
        missing = channel.on_main(lambda: [key for key in keys if key not in store])
        if is_auto and len(missing) >= uses:
            raise _Declined("this run would not use them more than once")
        free = channel.on_main(lambda: shutil.disk_usage(self.root).free)
        if (needed := len(missing) * entry_bytes) > free * (_AUTO_DISK_SHARE if is_auto else 1):
            raise _Declined(
                f"they need {format_bytes(needed)}, and {self.root} has {format_bytes(free)} free; see --precompute_dir"
            )
        return missing

    def _finished(self, store: EncodingStore, keys: list[str]) -> EncodingStore:
        with self._world.channel.together():
            store.flush()
        self._stop.raise_if_agreed()
        with self._world.channel.together():
            store.await_entries(keys)
        return store
