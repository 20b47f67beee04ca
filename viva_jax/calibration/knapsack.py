"""Picking one option for each layer, for the least total loss within a total size."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike


def choose(sizes: Sequence[ArrayLike], losses: Sequence[ArrayLike], budget: float) -> list[int]:
    """Returns an index into each layer's options; the smallest options must fit the budget.

    Every layer starts at its smallest option. The change that saves most loss for its size, among
    those that still fit, is made until none is left.
    """
    width = max(map(np.size, sizes))
    size, loss = (
        np.array(
            [np.pad(np.asarray(row, float), (0, width - np.size(row)), "edge") for row in rows]
        )
        for rows in (sizes, losses)
    )
    layers, picks = np.arange(len(size)), np.lexsort((loss, size))[:, 0]
    while True:
        extra = size - size[layers, picks, None]
        saved = loss[layers, picks, None] - loss
        possible = (saved > 0) & (extra <= budget - size[layers, picks].sum())
        if not possible.any():
            return picks.tolist()
        worth = np.where(possible, saved / np.maximum(extra, 1e-9), -np.inf)
        layer, option = np.unravel_index(worth.argmax(), worth.shape)
        picks[layer] = option
