"""Derives an independent seed for each use of the user's seed."""

from hashlib import sha256


def derive_seed(*keys: object) -> int:
    """Hash the `repr` of `keys` into a 63-bit seed. Changing a key at a call site changes published results."""
    return int.from_bytes(sha256(repr(keys).encode()).digest()[:8]) >> 1
