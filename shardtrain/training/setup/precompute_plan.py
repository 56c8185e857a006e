"""The stage that decides which encoders run once for all of the data, without loading any."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardtrain.cache.folders import claim
from shardtrain.cache.kinds import ENCODINGS
from shardtrain.data.digests import digest, file_digest, weights_digest
from shardtrain.data.encodings.required import RequiredInputs
from shardtrain.data.encodings.store import EncodingStore, verify
from shardtrain.data.fields import Field, picture_fields
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.data.sampling.stream import SampleStream, Unlistable
from shardtrain.distributed.launch.shared_folders import ranks_not_sharing
from shardtrain.families.base.encoders import Encoder
from shardtrain.planning.job import Job
from shardtrain.planning.traces import Traces
from shardtrain.sharding.quantization.convert import quantized_layers
from shardtrain.sharding.shards import trains
from shardtrain.sharding.weights.lazy import was_untied
from shardtrain.training.runtime import Runtime
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import format_bytes, log, progress_bar
from shardtrain.utils.model_location import SMALL_SUFFIXES
from shardtrain.utils.source_code import code_digests
from shardtrain.utils.stamps import stamps_of

# Raise it when a change to decoding or encoding makes stored entries wrong.
_ENCODING_VERSION = 2
# `auto` leaves at least this share of the free disk to others, checkpoints among them.
_AUTO_DISK_SHARE = 0.5
# Storing and reading cost something too, so an encoding that is used barely more than once does not pay.
_AUTO_LEAST_USES = 1.5
_MUCH_AT_HOME_BYTES = 10 << 30


class EncodingPlan(NamedTuple):
    encoder: Encoder
    store: EncodingStore
    required: RequiredInputs
    # All that the run needs, and how many of those the store lacks.
    entries: np.ndarray
    missing: int
    missing_bytes: int
    # The stamps of the encoder's weights, from before they were hashed to name the store.
    weights: dict[Path, str]


class _Declined(Exception):
    """The message says why something is not precomputed."""


def plan_encodings(
    runtime: Runtime, job: Job, stream: SampleStream, samples: int, traces: Traces
) -> dict[str, EncodingPlan]:
    """Return a plan for each encoder that is to be precomputed, and say what was chosen.

    All are planned before any is begun, so that a refusal does not come after hours of work.
    """
    config, encoders = runtime.config, job.method.family.encoders
    if config.precompute == "off" or not encoders:
        if config.precompute == "on":
            raise ShardtrainError("--precompute on: this model has no encoders")
        return {}
    planner, plans, notes = _Planner(runtime, job, stream, samples, traces), {}, []
    for name, encoder in sorted(encoders.items()):
        if any(trains(job.models[model]) for model in encoder.models):
            # Even `on` can then only mean the others.
            notes.append(f"{name} no (their encoder is being trained)")
            continue
        try:
            plan = plans[name] = planner.plan(name, encoder)
            size = f", up to {format_bytes(plan.missing_bytes)}" if plan.missing else ""
            notes.append(f"{name} yes ({plan.missing:,} of {len(plan.entries):,} to encode{size})")
        except _Declined as reason:
            if config.precompute == "on":
                raise ShardtrainError(f"--precompute on is not possible for {name}: {reason}") from None
            notes.append(f"{name} no ({reason})")
    log.info(f"Precomputed encodings: {'; '.join(notes)}." + (f" They are in {planner.root}." if plans else ""))
    if runtime.world.is_main:
        for name, plan in plans.items():
            claim(plan.store.folder, f"{name} encoded for {job.method.family.base.root}")
    added = sum(plan.missing_bytes for plan in plans.values())
    if added > _MUCH_AT_HOME_BYTES and planner.root.resolve().is_relative_to(Path.home().resolve()):
        log.warning(
            f"up to {format_bytes(added)} of encodings are about to go into your home folder, which may have a quota. "
            "--precompute_dir puts them elsewhere, and `shardtrain cache` prunes them."
        )
    return plans


class _Planner:
    def __init__(self, runtime: Runtime, job: Job, stream: SampleStream, samples: int, traces: Traces) -> None:
        self._config, self._world, self._pool = runtime.config, runtime.world, runtime.pool
        self._job, self._method, self._stream, self._traces = job, job.method, stream, traces
        self._visits = samples * stream.visits_per_position
        self._promised_bytes = 0
        self.root = Path(runtime.config.precompute_dir or ENCODINGS.root)

    def plan(self, name: str, encoder: Encoder) -> EncodingPlan:
        on_main, is_auto = self._world.channel.on_main, self._config.precompute == "auto"
        fields = [field for field in self._method.fields if field.encoder == name]
        required = RequiredInputs(self._stream, [field.name for field in fields])
        try:
            entries = required.table(self._pool)
        except Unlistable as reason:
            raise _Declined(str(reason)) from None
        reads_pictures = bool(entries["pixels"][0])
        with self._world.channel.together():
            locations = [self._method.family.base.components[model] for model in encoder.models]
            weights = stamps_of(path for location in locations for path in location.weight_files().parts)
        store = self._store(encoder, fields, self._config.image_interpolation_mode if reads_pictures else None)
        self._drop_damaged(store, entries["key"])
        lengths = on_main(lambda: _counts(entries["frames"][store.lacks(entries["key"])]))
        missing, needed = sum(lengths.values()), 0
        if missing and is_auto and self._visits * len(fields) < _AUTO_LEAST_USES * missing:
            raise _Declined("this run is too short to use them again")
        if missing:
            # Every entry is taken to be as large as the largest, except that a short clip counts as short.
            needed = sum(count * self._traces.encoding_bytes(fields[0], frames) for frames, count in lengths.items())
            self._reserve(needed, _AUTO_DISK_SHARE if is_auto else 1)
        return EncodingPlan(encoder, store, required, entries, missing, needed, weights)

    def _store(self, encoder: Encoder, fields: list[Field], interpolation: str | None) -> EncodingStore:
        channel = self._world.channel
        try:
            if hosts_without_folder := ranks_not_sharing(self.root, channel):
                raise _Declined(
                    f"{self.root} is not shared with {first_few(hosts_without_folder, 2)}; see --precompute_dir"
                )
        except ShardtrainError as error:
            raise _Declined(f"{error}; see --precompute_dir") from error
        components = (*encoder.models, *encoder.other_components)
        contents = channel.on_main(lambda: [self._content_of(name, name in encoder.models) for name in components])
        arithmetic: tuple[object, ...] = (self._world.device.type, self._config.allow_tf32)
        if any(quantized_layers(self._job.models[name]) for name in encoder.models):
            arithmetic += (self._config.quantize_frozen,)
        if any(was_untied(self._job.models[name]) for name in encoder.models):
            arithmetic += ("untied",)  # A store without this was filled with the wrong table of tokens.
        transforms = [TRANSFORMS[field.transform] for field in picture_fields(tuple(fields)) if field.transform]
        arithmetic += channel.on_main(lambda: tuple(code_digests([type(self._method.family), *transforms])))
        identity = (_ENCODING_VERSION, self._method.family.name, contents, arithmetic, encoder.options, interpolation)
        return EncodingStore(self.root / digest(repr(identity)), encoder.collate)

    def _drop_damaged(self, store: EncodingStore, keys: np.ndarray) -> None:
        """Share out the reading of the files that are not known to be sound. A plain restart has none."""
        world = self._world
        world.channel.on_main(store.write_index)
        if not (files := world.channel.on_main(lambda: store.unverified_files(keys))):
            return
        mine, found = files[world.rank :: world.size], []
        with world.channel.together(), progress_bar("verifying encodings", len(mine), "file", delay=2) as bar:
            for path in mine:
                found += [] if verify(path) else [path]
                bar.update()
        if damaged := {path for paths in world.channel.gather(found) for path in paths}:
            store.forget(damaged)
            world.channel.on_main(store.write_index)
            names = first_few(sorted(path.name for path in damaged), 2)
            log.warning(f"{store.folder} has damaged files, whose entries will be encoded again: {names}")

    def _content_of(self, component: str, has_weights: bool) -> list[str]:
        """Hash a component's files. Its path would not do: jobs copy models to scratch disks, and tools keep dates."""
        location = self._method.family.base.components[component]
        small = sorted(path for path in location.folder.iterdir() if path.suffix in SMALL_SUFFIXES)
        return [*map(weights_digest, location.weight_files().parts if has_weights else []), *map(file_digest, small)]

    def _reserve(self, needed: int, share: float) -> None:
        free = self._world.channel.on_main(lambda: shutil.disk_usage(self.root).free)
        if self._promised_bytes + needed > free * share:
            others = (
                f" beside the other encodings' {format_bytes(self._promised_bytes)}" if self._promised_bytes else ""
            )
            kept = ", of which auto takes at most half" if share < 1 else ""
            raise _Declined(
                f"they need {format_bytes(needed)}{others}, and {self.root} has {format_bytes(free)} free{kept}; "
                "see --precompute_dir"
            )
        self._promised_bytes += needed


def _counts(values: np.ndarray) -> dict[int, int]:
    return {int(value): int(count) for value, count in zip(*np.unique(values, return_counts=True), strict=True)}
