"""Rounding weights to a format, and reading them back."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from viva_jax.formats.catalog import FORMATS
from viva_jax.formats.grid import encode, fit_grid, tensor_scale
from viva_jax.formats.search import search_grid
from viva_jax.weights.axes import Axes, AxisSpec
from viva_jax.weights.checks import as_float_array, refuse_abstract, refuse_tree, require_finite
from viva_jax.weights.parts import Parts, matrix_values, over_stack, pack, split_groups, unpack
from viva_jax.weights.recipe import Recipe, encoding_of
from viva_jax.weights.sharding import keeping_sharding
from viva_jax.weights.weight import CompressedWeight, Encoding


def quantize(
    w: ArrayLike | CompressedWeight,
    format: str,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    input_format: str | None = None,
    search: bool = False,
    in_axis: AxisSpec = None,
    out_axis: AxisSpec = None,
) -> CompressedWeight:
    """Rounds each weight to the nearest value of a format, with a scale for each group of inputs.

    Args:
        w: float32, bfloat16 or float16 `[..., in, out]`, or the result of `prune`.
            Leading axes are a stack, and a vector is one column.
        format: "int8", "fp8", "int4", "nf4", "nvfp4" or "mxfp4".
        group_size: Inputs that share a scale, or -1 for a whole output channel. The default
            is a channel for int8 and fp8, 128 for int4, 64 for nf4, 16 for nvfp4, 32 for mxfp4.
        symmetric: False gives each int4 group a zero point.
        input_format: "int8" or "fp8" makes products quantize `x` too, token by token.
        search: Picks each scale by its squared error, not by the group's largest value.
        in_axis: The axis or axes that products sum over; by default the second last.
        out_axis: The axis or axes of the outputs; by default the last.

    Raises:
        TypeError: If `w` does not hold floats, or `format` is no name.
        ValueError: For an unknown option, or a weight that is not finite. Under `jit` such a
            weight makes its output NaN instead.
    """
    if not isinstance(format, str):
        raise TypeError(
            f"format must be a name such as 'int4', not a {type(format).__name__}; "
            "viva_jax.compress takes a Recipe"
        )
    if format not in FORMATS:
        raise ValueError(
            f"unknown format {format!r}; choose one of {', '.join(FORMATS)}. "
            "viva_jax.compress also takes short names such as 'int4+2:4' and 'w8a8'"
        )
    recipe = Recipe(format, group_size, symmetric, input_format=input_format, search=search)
    if isinstance(w, CompressedWeight):
        if w.format is not None:
            raise ValueError(f"w is {w.format} already; decompress it first to quantize it again")
        require_same_axes(w, in_axis, out_axis)
        recipe = dataclasses.replace(recipe, sparsity=w.sparsity)
        return keeping_sharding(lambda w: _quantize_pruned(w, recipe), w._axes, w)
    array = as_float_array(w, "w")
    axes = Axes.of(array.shape, in_axis, out_axis)
    require_finite(array, "w")
    return keeping_sharding(lambda w: _quantize_dense(w, recipe, axes), axes, array)


def decompress(w: CompressedWeight | ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
    """Returns the dense array that `w` stands for, by default in its original dtype.

    Pruned entries are exactly zero. A plain array is only cast.
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type, not {jnp.dtype(dtype)}")
    if not isinstance(w, CompressedWeight):
        refuse_tree(w, "decompress")
        return jnp.asarray(as_float_array(w, "w"), dtype)
    refuse_abstract(w, "w")
    wanted = w.dtype if dtype is None else jnp.dtype(dtype)
    return keeping_sharding(lambda w: _decompress(w, wanted), w._axes, w)


def require_same_axes(w: CompressedWeight, in_axis: AxisSpec, out_axis: AxisSpec) -> None:
    """Refuses axes other than those that `w` was compressed along."""
    if (in_axis, out_axis) != (None, None) and Axes.of(w.shape, in_axis, out_axis) != w._axes:
        raise ValueError(
            f"in_axis={in_axis} and out_axis={out_axis} differ from the axes that w was "
            "compressed along; leave them out"
        )


def round_matrix(matrix: jax.Array, encoding: Encoding, symmetric: bool, search: bool) -> Parts:
    """Rounds one `[in, out]` matrix. The caller adds a mask and axes."""
    assert encoding.format is not None
    format, (rows, columns) = FORMATS[encoding.format], matrix.shape
    groups = split_groups(matrix.astype(jnp.float32), encoding.group_size)
    factor = tensor_scale(format, matrix)
    grid = (search_grid if search else fit_grid)(
        format, groups, dtype=encoding.dtype, symmetric=symmetric, channel_scales=factor
    )
    return Parts(
        codes=encode(format, groups, grid).reshape(-1, columns)[:rows],
        scales=grid.scales[:, 0],
        zeros=None if grid.zeros is None else grid.zeros[:, 0],
        channel_scales=None if factor is None else jnp.broadcast_to(factor, (1, columns)),
        encoding=encoding,
    )


def _round_stack(matrices: jax.Array, recipe: Recipe) -> Parts:
    encoding = encoding_of(recipe, matrices.dtype)
    return over_stack(
        lambda matrix: round_matrix(matrix, encoding, recipe.symmetric, recipe.search),
        matrices.ndim - 2,
    )(matrices)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize_dense(array: jax.Array, recipe: Recipe, axes: Axes) -> CompressedWeight:
    return pack(dataclasses.replace(_round_stack(axes.fold(array), recipe), axes=axes))


@functools.partial(jax.jit, static_argnums=1)
def _quantize_pruned(w: CompressedWeight, recipe: Recipe) -> CompressedWeight:
    pruned = unpack(w)
    return pack(
        dataclasses.replace(
            _round_stack(pruned.codes, recipe),
            mask=pruned.mask,
            permutation=pruned.permutation,
            input_scales=pruned.input_scales,
            axes=pruned.axes,
        )
    )


@functools.partial(jax.jit, static_argnums=1)
def _decompress(w: CompressedWeight, dtype: jnp.dtype) -> jax.Array:
    values = matrix_values(unpack(w))
    if w.format is not None:  # rounding can carry a weight just past the largest finite value
        limit = max(float(jnp.finfo(kind).max) for kind in (dtype, w.dtype))
        limit = min(limit, float(jnp.finfo(jnp.float32).max))
        values = jnp.clip(values, -limit, limit)
    return w._axes.unfold(values.astype(dtype))
