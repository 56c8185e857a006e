"""This module hashes the base model, so that a resume can tell whether it is still the same."""

from collections.abc import Iterable
from pathlib import Path

from shardtrain.data.digests import digest, weights_digest
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.families.family import Family
from shardtrain.utils.model_location import ModelLocation


def base_fingerprints(family: Family, pool: RankPool) -> dict[str, str]:
    """Return a hash of the weights of each model that the run reads. Every rank must call this."""
    names = [name for name in (family.denoiser, *family.encoder_models) if name in family.base.components]
    with pool.together():
        files: list[tuple[str, Path]] = [
            (name, path) for name in names for path in family.base.components[name].weight_files().parts
        ]
    hashes = pool.map(weights_digest, [path for _, path in files], "hashing the base model")
    return {
        name: _combined(content for (owner, _), content in zip(files, hashes, strict=True) if owner == name)
        for name in names
    }


def fingerprint_at(location: ModelLocation) -> str:
    """Return the same hash of one model, in one process."""
    return _combined(map(weights_digest, location.weight_files().parts))


def _combined(hashes: Iterable[str]) -> str:
    return digest(" ".join(hashes))
