"""Predicting how long a tuning takes."""

from viva_jax.kernels.card import Card
from viva_jax.kernels.hopper_kernel import HopperTuning
from viva_jax.kernels.product import Product, ceil_div
from viva_jax.kernels.run import Tuning, kernel_for
from viva_jax.kernels.staging import Staging


def microseconds(p: Product, t: Tuning, card: Card) -> float:
    launch = kernel_for(p, t).launch
    tile_bytes = Staging(p, 1, 1).copied_bytes * p.weights
    memory = tile_bytes * p.tiles * p.blocks * min(p.experts or 1, p.tokens) / 3e6
    rows = p.row_tiles(t.tokens) - (p.experts or 0) // 2 * (p.tokens > 16 * (p.experts or 0))
    decode = 0 if p.element is None else 20
    if isinstance(t, HopperTuning):
        tiles, sharing = 4 * t.slabs * t.warpgroups, t.sharing
        each = max(t.tokens / 2 + 6, decode + 12)
    else:
        tiles, sharing = t.tiles * t.team, 1
        each = t.tokens * 0.8 + decode / 2
    waves = ceil_div(rows * ceil_div(p.tiles, tiles) * t.ranks, card.sms)
    traffic = (t.tokens * 64 * p.x_itemsize / sharing + tiles * tile_bytes) / 36
    block = max(tiles / 4 * p.weights * p.mmas_per_block * each, traffic)
    cycles = waves * (p.blocks / t.ranks * block + tiles * t.tokens * t.ranks**0.5)
    return 3.5 + (memory**4 + (cycles / 1700) ** 4) ** 0.25 + 1e-6 * launch.warpgroups
