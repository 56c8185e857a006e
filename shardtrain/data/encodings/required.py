"""All that a run may give an encoder, in a table on disk that the ranks make together."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardtrain.data.digests import digest
from shardtrain.data.encodings.store import encoding_key
from shardtrain.data.index.records import KEY, by_key, mapped, write_records
from shardtrain.data.sampling.crops import crops_among
from shardtrain.data.sampling.stream import SampleStream, Unlistable, possible_inputs
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import explain_os_errors
from shardtrain.utils.heartbeat import note_progress

# An entry is the `variant`th of the inputs that a sample has for the encoder. Entries of one `shape` can share a batch.
_PLACE = [("group", "<u4"), ("index", "<u8"), ("variant", "<u4")]
REQUIRED_INPUT = np.dtype([KEY, *_PLACE, ("shape", "<u8"), ("pixels", "<u8"), ("frames", "<u4")])
_SAMPLES_AT_ONCE = 2048


class RequiredInputs:
    """The inputs of the encoder of the named fields."""

    def __init__(self, stream: SampleStream, names: list[str]) -> None:
        self._groups, self._names, sources = stream.distinct_groups(), names, stream.mixture.sources
        self.folder = sources[0].dataset.folder
        settings = [(s.dataset.fingerprint, s.fields, s.config.center_crop, s.config.random_flip) for s in sources]
        class_images = [(item.image.facts, *item.values()) for item in stream.class_items]
        # A plug-in's strengths may change under the same name.
        strengths = [transform.strengths for transform in stream.transforms(names)]
        self._path = self.folder / f"{digest(repr((names, settings, class_images, strengths)))}.wanted"

    def table(self, pool: RankPool) -> np.ndarray:
        """Return the entries, sorted by key. Every rank must call this, and all may raise Unlistable."""
        if not pool.on_main(self._path.exists):
            own = self.folder / f"{uuid.uuid4().hex}.part"
            starts = [range(0, len(group.items), _SAMPLES_AT_ONCE) for group in self._groups]
            jobs = [(own, group, first) for group, firsts in enumerate(starts) for first in firsts]
            try:
                results = pool.map(lambda job: self._list(*job), jobs, "listing encodings", threaded=False, unit="part")
                if reason := next((each for each in results if isinstance(each, Unlistable)), None):
                    raise reason
                parts = (mapped(Path(str(each)), REQUIRED_INPUT) for each in dict.fromkeys(results))
                pool.on_main(lambda: write_records(self._path, by_key(np.concatenate(list(parts)))))
            finally:
                own.unlink(missing_ok=True)
        return mapped(self._path, REQUIRED_INPUT)

    def inputs_of(self, entry: np.void) -> tuple[Any, ...]:
        return list(self._inputs(int(entry["group"]), int(entry["index"])))[entry["variant"]]

    def estimated_count(self, most_samples: int = 1000) -> int:
        """Count the entries of some samples of each group, and scale that up."""
        total, seen = 0.0, set[str]()
        for number, group in enumerate(self._groups):
            taken = range(0, len(group.items), -(-len(group.items) // most_samples))
            keys = {encoding_key(inputs) for index in taken for inputs in self._inputs(number, index)} - seen
            total, seen = total + len(keys) * len(group.items) / len(taken), seen | keys
        return round(total)

    def _inputs(self, group: int, index: int) -> Iterator[tuple[Any, ...]]:
        return (inputs for name in self._names for inputs in possible_inputs(self._groups[group], index, name))

    def _list(self, path: Path, group: int, first: int) -> Path | Unlistable:
        note_progress()
        records = []
        try:
            for index in range(first, min(first + _SAMPLES_AT_ONCE, len(self._groups[group].items))):
                for variant, inputs in enumerate(self._inputs(group, index)):
                    shapes = [crop.shape for crop in crops_among(inputs)]
                    sizes = sum(shape.pixels for shape in shapes), max((shape.frames for shape in shapes), default=1)
                    key, shape = bytes.fromhex(encoding_key(inputs)), xxhash.xxh3_64_intdigest(repr(shapes).encode())
                    records.append((key, group, index, variant, shape, *sizes))
        except Unlistable as reason:
            return reason
        with explain_os_errors(f"cannot write to {self.folder}"), path.open("ab") as file:
            file.write(by_key(np.array(records, REQUIRED_INPUT)).tobytes())
        return path
