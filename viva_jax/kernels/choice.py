"""Picking a tuning without running anything."""

import functools

from viva_jax.kernels import cost
from viva_jax.kernels.candidates import candidates
from viva_jax.kernels.card import Card
from viva_jax.kernels.product import Product
from viva_jax.kernels.run import Tuning


@functools.lru_cache(maxsize=1024)
def ranked(product: Product, card: Card) -> list[Tuning]:
    """All candidates, those predicted to be fastest first."""
    return sorted(candidates(product, card), key=lambda t: cost.microseconds(product, t, card))


def choose(product: Product, card: Card) -> Tuning:
    return ranked(product, card)[0]
