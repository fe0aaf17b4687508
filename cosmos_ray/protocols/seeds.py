"""Randomness is addressed, not consumed: a draw depends only on what it is for."""

import hashlib


def seed_for(*address: int | str) -> int:
    """A 63-bit number that follows from the address alone, such as (seed, "order", epoch)."""
    digest = hashlib.blake2b(repr(address).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
