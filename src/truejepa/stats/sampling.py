"""Deterministic seed derivation and subsampling."""

import numpy as np


def derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def select_evenly(stop: int, limit: int, first: int = 0) -> list[int]:
    """Up to `limit` of `range(first, stop)`, with both of its ends."""
    return np.linspace(first, stop - 1, min(limit, stop - first)).round().astype(int).tolist()
