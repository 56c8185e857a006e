"""Hashes of the base model, by which a resume can tell whether it is still the same."""

from collections.abc import Callable, Iterable
from pathlib import Path

from shardtrain.data.digests import digest, weights_digest
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.families.base.family import Family
from shardtrain.utils.model_location import ModelLocation


def begin_fingerprints(family: Family, pool: RankPool) -> Callable[[], dict[str, str]]:
    """Start hashing the weights of each model that the run reads, and return a function that waits for the hashes.

    Every rank must call both.
    """
    names = [name for name in (family.denoiser, *family.encoder_models) if name in family.base.components]
    with pool.together():
        files: list[tuple[str, Path]] = [
            (name, path) for name in names for path in family.base.components[name].weight_files().parts
        ]
    finish = pool.begin(weights_digest, [path for _, path in files], "hashing the base model")

    def fingerprints() -> dict[str, str]:
        hashes = list(zip(files, finish(), strict=True))
        return {name: _combined(content for (owner, _), content in hashes if owner == name) for name in names}

    return fingerprints


def fingerprint_at(location: ModelLocation) -> str:
    """Return the same hash of one model, in one process."""
    return _combined(map(weights_digest, location.weight_files().parts))


def _combined(hashes: Iterable[str]) -> str:
    return digest(" ".join(hashes))
