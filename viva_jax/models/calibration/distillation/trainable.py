"""What training moves in a block's weights, and the weights that this gives.

What moves is *offsets* from the weights as they are, which start at zero. Those of codes count
grid steps, and are rounded with a straight-through gradient. Those of scales and norms are the
logarithms of factors. Zero points and 2:4 patterns stay, and so do the encoding and the size.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.formats.catalog import FORMATS
from viva_jax.formats.grid import Grid, dequantize, encode
from viva_jax.models.architecture.block import Weights
from viva_jax.models.architecture.config import Config
from viva_jax.weights.parts import Parts, matrix_values, pack, stored_values, unpack
from viva_jax.weights.weight import FLOAT_DTYPES, CompressedWeight, Encoding

Offsets = dict[str, dict[str, jax.Array]]  # by a weight's name, and then "codes" or "scales"
PRUNED_GROUP = 64


class Rates(NamedTuple):
    """What offsets are multiplied by. Adam's steps have a size of one, so these are its rates.

    The values of a weight that is only pruned stand for its codes, in units of their output's root
    mean square, and a factor for each group of `PRUNED_GROUP` inputs for its scales.
    """

    codes: float
    scales: float


def no_offsets(weights: Weights, codes: bool) -> Offsets:
    """Zeros for all that can move; without `codes`, for scales and norms alone."""
    shapes: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, w in weights.items():
        if isinstance(w, CompressedWeight):
            *stack, rows, columns = w._matrix_shape
            shapes[name] = {}
            # A one-byte scale is too coarse to train, and an 8-bit code too fine to matter.
            if (w._encoding.scale_dtype or w._encoding.dtype) in FLOAT_DTYPES:
                shapes[name]["scales"] = (
                    *stack,
                    -(-rows // _group_size(w._encoding, rows)),
                    columns,
                )
            if codes and (w.format is None or FORMATS[w.format].bits < 8):
                shapes[name]["codes"] = w._matrix_shape
        elif name.endswith("norm.weight"):
            shapes[name] = {"scales": w.shape}
    return {
        name: {kind: jnp.zeros(shape, jnp.float32) for kind, shape in kinds.items()}
        for name, kinds in shapes.items()
    }


def dense_weights(config: Config, weights: Weights, offsets: Offsets, rates: Rates) -> Weights:
    """The weights as plain arrays, and a differentiable function of the offsets."""

    def dense(w: Any, own: dict[str, jax.Array]) -> jax.Array:
        if not isinstance(w, CompressedWeight):
            return _moved_norm(config, w, own, rates) if own else w
        parts, latent = _moved(unpack(w), own, rates)
        values = stored_values(parts)
        if latent is not None:
            assert parts.scales is not None
            step = lax.stop_gradient(Grid(parts.scales, None, parts.channel_scales).step)
            values += (latent - lax.stop_gradient(latent)) * _by_row(step, parts)
        plain = dataclasses.replace(parts, codes=values, encoding=Encoding("float32"))
        return parts.axes.unfold(matrix_values(plain))

    return {name: dense(w, offsets.get(name, {})) for name, w in weights.items()}


@jax.jit(static_argnums=0)
def trained_weights(config: Config, weights: Weights, offsets: Offsets, rates: Rates) -> Weights:
    """The weights that have offsets, in their own types again."""

    def trained(w: Any, own: dict[str, jax.Array]) -> Any:
        if not isinstance(w, CompressedWeight):
            return _moved_norm(config, w, own, rates).astype(w.dtype)
        old = unpack(w)
        return pack(jax.tree.map(lambda a, b: a.astype(b.dtype), _moved(old, own, rates)[0], old))

    return {name: trained(weights[name], own) for name, own in offsets.items()}


def _moved_norm(config: Config, w: jax.Array, own: dict[str, jax.Array], rates: Rates) -> jax.Array:
    wide = w.astype(jnp.float32)
    change = (wide + config.family.norm_offset) * jnp.expm1(rates.scales * own["scales"])
    return _rounded(wide + change, w.dtype)


def _rounded(values: jax.Array, dtype: Any) -> jax.Array:
    """So that the loss is that of the weights as they will be stored. The gradient passes by."""
    return values + lax.stop_gradient(
        lax.reduce_precision(values, 8, jnp.finfo(dtype).nmant) - values
    )


def _moved(parts: Parts, own: dict[str, jax.Array], rates: Rates) -> tuple[Parts, jax.Array | None]:
    """The parts with their floats as float32, and what any new codes were rounded from."""
    if parts.encoding.format is None:
        values = stored_values(parts)
        if "codes" in own:
            values += rates.codes * own["codes"] * jnp.sqrt(jnp.mean(values**2, -2, keepdims=True))
        if "scales" in own:
            values *= _by_row(jnp.exp(2 * rates.scales * own["scales"]), parts)
        return dataclasses.replace(parts, codes=_rounded(values, parts.codes.dtype)), None
    format, whole, latent = FORMATS[parts.encoding.format], parts.mask is None, None
    if "scales" in own:
        assert parts.scales is not None
        # Finer codes leave less to win back, unless half of them were pruned.
        rate = rates.scales * 2.0 ** (4 - (format.bits if whole else min(format.bits, 3)))
        scales = parts.scales.astype(jnp.float32) * jnp.exp(rate * own["scales"])
        parts = dataclasses.replace(parts, scales=_rounded(scales, parts.scales.dtype))
    if "codes" in own:
        grid = Grid(jnp.float32(1), None if parts.zeros is None else _by_row(parts.zeros, parts))
        spacing = 2 * format.element.largest / (2**format.bits - 1)
        rate = rates.codes * (1 if whole and format.bits > 2 else 2)  # more of these are wrong
        latent = dequantize(format, parts.codes, grid) + rate * spacing * own["codes"]
        parts = dataclasses.replace(parts, codes=encode(format, lax.stop_gradient(latent), grid))
    return parts, latent


def _by_row(by_group: jax.Array, parts: Parts) -> jax.Array:
    rows = parts.codes.shape[-2]
    return jnp.repeat(by_group, _group_size(parts.encoding, rows), -2)[..., :rows, :]


def _group_size(encoding: Encoding, rows: int) -> int:
    return min((encoding.group_size or rows) if encoding.format else PRUNED_GROUP, rows)
