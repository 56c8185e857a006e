"""Random streams that depend on what they are for, and not on who draws them or when."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def uniform(seed: int, *purpose: str | int) -> float:
    """Return one number in [0, 1)."""
    return (derive_seed(seed, *purpose) >> 10) / 2**53
