"""The stage that decides which encoders run once for all of the data, without loading any."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from shardtrain.cache.folders import claim
from shardtrain.cache.kinds import ENCODINGS
from shardtrain.config.schema import TrainConfig
from shardtrain.data.digests import digest, file_digest, weights_digest
from shardtrain.data.encodings.required import RequiredInputs
from shardtrain.data.encodings.store import EncodingStore, verify
from shardtrain.data.fields import Field, video_among
from shardtrain.data.sampling.stream import DrawnAnew, SampleStream, Unlistable, require_listable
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

T = TypeVar("T")

# Raise it when a change to decoding or encoding makes stored entries wrong.
_ENCODING_VERSION = 2
# `auto` leaves at least this share of the free disk to others, checkpoints among them.
_AUTO_DISK_SHARE = 0.5
# Storing and reading cost something too, so an encoding that is used barely more than once does not pay.
AUTO_LEAST_USES = 1.5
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
    """The reason why an encoder is not precomputed."""


def plan_encodings(
    runtime: Runtime, job: Job, stream: SampleStream, samples: int, traces: Traces
) -> dict[str, EncodingPlan]:
    """Return a plan for each encoder that is to be precomputed, and say what was chosen.

    All are planned before any is begun, so that a refusal does not come after hours of work.
    """
    planner = _Planner(runtime, job, stream, samples, traces)
    plans, declined = _choose(job, runtime.config, planner.plan)
    notes = {name: f"{name} no ({reason})" for name, reason in declined.items()}
    for name, plan in plans.items():
        size = f", up to {format_bytes(plan.missing_bytes)}" if plan.missing else ""
        notes[name] = f"{name} yes ({plan.missing:,} of {len(plan.entries):,} to encode{size})"
    if notes:
        place = f" They are in {planner.root}." if plans else ""
        log.info(f"Precomputed encodings: {'; '.join(sorted(notes.values()))}.{place}")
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


def encoders_for_data(runtime: Runtime, job: Job, stream: SampleStream, samples: float) -> frozenset[str]:
    """Name the encoders that `plan_encodings` would choose for an empty store with room enough. No weight is read."""

    def attempt(name: str) -> None:
        names = [field.name for field in job.method.fields if field.encoder == name]
        entries = RequiredInputs(stream, names).table(runtime.pool)
        _require_reuse(runtime.config, samples * len(names), len(entries))

    chosen, declined = _choose(job, runtime.config, attempt)
    for name, reason in declined.items():
        log.info(f"The {name} are not precomputed: {reason}.")
    return frozenset(chosen)


def encoders_for_settings(job: Job, config: TrainConfig, sources: list[TrainConfig]) -> frozenset[str]:
    """Name those that it would choose for a long run, on images that need cropping unless --precompute is on."""

    def attempt(name: str) -> None:
        for own in sources:
            fields = job.method.fields_for(own)
            is_hashed = not own.lazy_scan or bool(video_among(fields))
            for field in (each for each in fields if each.encoder == name):
                require_listable(fields, field.name, own, is_hashed=is_hashed, is_cropped=config.precompute != "on")

    return frozenset(_choose(job, config, attempt)[0])


def _choose(job: Job, config: TrainConfig, attempt: Callable[[str], T]) -> tuple[dict[str, T], dict[str, str]]:
    """Return what `attempt` gives for each encoder that is precomputed, and why each of the others is not."""
    encoders, chosen, declined = job.method.family.encoders, {}, {}
    if config.precompute == "on" and not encoders:
        raise ShardtrainError("--precompute on: this model has no encoders")
    for name in sorted(encoders) if config.precompute != "off" else ():
        if any(trains(job.models[model]) for model in encoders[name].models):
            # Even `on` can then only mean the others.
            declined[name] = "their encoder is being trained"
            continue
        try:
            chosen[name] = attempt(name)
        except (_Declined, Unlistable) as reason:
            if config.precompute == "on" and not isinstance(reason, DrawnAnew):
                raise ShardtrainError(f"--precompute on is not possible for {name}: {reason}") from None
            declined[name] = str(reason)
    return chosen, declined


def _require_reuse(config: TrainConfig, uses: float, missing: int) -> None:
    if missing and config.precompute == "auto" and uses < AUTO_LEAST_USES * missing:
        raise _Declined("this run is too short to use them again")


class _Planner:
    def __init__(self, runtime: Runtime, job: Job, stream: SampleStream, samples: int, traces: Traces) -> None:
        self._config, self._world, self._pool = runtime.config, runtime.world, runtime.pool
        self._job, self._method, self._stream, self._traces = job, job.method, stream, traces
        self._visits = samples * stream.visits_per_position
        self._promised_bytes = 0
        self.root = Path(runtime.config.precompute_dir or ENCODINGS.root)

    def plan(self, name: str) -> EncodingPlan:
        encoder, on_main = self._method.family.encoders[name], self._world.channel.on_main
        fields = [field for field in self._method.fields if field.encoder == name]
        required = RequiredInputs(self._stream, [field.name for field in fields])
        entries = required.table(self._pool)
        reads_pictures = bool(entries["pixels"][0])
        with self._world.channel.together():
            locations = [self._method.family.base.components[model] for model in encoder.models]
            weights = stamps_of(path for location in locations for path in location.weight_files().parts)
        store = self._store(encoder, fields, self._config.image_interpolation_mode if reads_pictures else None)
        self._drop_damaged(store, entries["key"])
        lengths = on_main(lambda: _counts(entries["frames"][store.lacks(entries["key"])]))
        missing = sum(lengths.values())
        _require_reuse(self._config, self._visits * len(fields), missing)
        # Every entry is taken to be as large as the largest, except that a short clip counts as short.
        needed = sum(count * self._traces.encoding_bytes(fields[0], frames) for frames, count in lengths.items())
        if missing:
            self._reserve(needed, _AUTO_DISK_SHARE if self._config.precompute == "auto" else 1)
        return EncodingPlan(encoder, store, required, entries, missing, needed, weights)

    def _store(self, encoder: Encoder, fields: list[Field], interpolation: str | None) -> EncodingStore:
        channel = self._world.channel
        try:
            outsiders = ranks_not_sharing(self.root, channel)
        except ShardtrainError as error:
            raise _Declined(f"{error}; see --precompute_dir") from error
        if outsiders:
            raise _Declined(f"{self.root} is not shared with {first_few(outsiders, 2)}; see --precompute_dir")
        components = (*encoder.models, *encoder.other_components)
        contents = channel.on_main(lambda: [self._content_of(name, name in encoder.models) for name in components])
        arithmetic: tuple[object, ...] = (self._world.device.type, self._config.allow_tf32)
        if any(quantized_layers(self._job.models[name]) for name in encoder.models):
            arithmetic += (self._config.quantize_frozen,)
        if any(was_untied(self._job.models[name]) for name in encoder.models):
            arithmetic += ("untied",)  # A store without this was filled with the wrong table of tokens.
        transforms = self._stream.transforms([field.name for field in fields])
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
        if (promised := self._promised_bytes) + needed > free * share:
            others = f" beside the other encodings' {format_bytes(promised)}" if promised else ""
            kept = ", of which auto takes at most half" if share < 1 else ""
            raise _Declined(
                f"they need {format_bytes(needed)}{others}, and {self.root} has {format_bytes(free)} free{kept}; "
                "see --precompute_dir"
            )
        self._promised_bytes += needed


def _counts(values: np.ndarray) -> dict[int, int]:
    return {int(value): int(count) for value, count in zip(*np.unique(values, return_counts=True), strict=True)}
