"""The matmuls that layers call, for whatever `layer.kernel[...]` gives.

That is an array, a `CompressedWeight`, or one of those inside a `Wrapped`, which is how adapters,
fake quantization and calibration reach a layer. Unwrapped kernels go straight to the fused
matmuls.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from viva_jax.ops import grouped
from viva_jax.ops import linear as ungrouped
from viva_jax.ops.norm import rms_norm
from viva_jax.ops.options import NORM_EPS, Activation, choose_compute_dtype, finish, read_options
from viva_jax.ops.xla.grouped import for_each_row
from viva_jax.weights.axes import Axes
from viva_jax.weights.outputs import lookup_outputs
from viva_jax.weights.weight import CompressedWeight

# An embedding table is `[tokens, features]`. As a tied head it sums over the features.
TABLE_AXES = Axes.of((1, 1), in_axis=-1, out_axis=-2)


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapped:
    """A kernel with something around its matmul. Subclasses are pytrees.

    `lift` carries one as it does a compressed weight. For that, each array beside `base` has the
    weight's stack axes first or is a scalar, and `axes` describes a dense `base`
    that is not `[..., in, out]`.
    """

    base: Any
    axes: Axes | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def ndim(self) -> int:
        return self.base.ndim

    @property
    def dtype(self) -> jnp.dtype:
        return self.base.dtype

    def multiply(self, x: jax.Array, matmul: "Matmul") -> jax.Array:
        """Returns what stands in for `matmul(x, self.base)`; the base is in matrix form."""
        raise NotImplementedError

    def columns(self, ids: jax.Array) -> jax.Array:
        """Returns what stands in for `columns(self.base, ids)`."""
        return columns(self.base, ids)

    def routed(self, positions: jax.Array) -> "Wrapped":
        """Tells a stack of experts which rows `[*tokens, top_k]` each token was sorted to."""
        return self


Kernel: TypeAlias = jax.Array | CompressedWeight | Wrapped


@dataclasses.dataclass(frozen=True)
class Matmul:
    """`x [..., in]` times a matrix, or times a stack of experts if there are group sizes.

    The last four fields are those of `vj.linear`. Only `prefetch` goes with group sizes.
    """

    group_sizes: jax.Array | None = None
    compute_dtype: DTypeLike | None = None
    backend: str = "auto"
    out_dtype: DTypeLike | None = None
    precision: Any = None
    tokens: tuple[int, ...] | None = None  # the axes that `lift` merged into the rows of `x`
    norm: jax.Array | None = None
    norm_eps: float = NORM_EPS
    residual: jax.Array | None = None
    prefetch: Any = None

    def __call__(self, x: jax.Array, w: Kernel) -> jax.Array:
        return self.fused(x, [w], [None], None)

    def fused(
        self, x: jax.Array, weights: Sequence[Any], biases: Sequence[Any], activation: Activation
    ) -> jax.Array:
        """With one kernel or a gated pair, a bias `[out]` or None for each, and an activation."""
        if self.group_sizes is None and weights[0].ndim != 2:
            raise stack_error(weights[0])
        with _as_default(self.precision):
            if any(isinstance(w, Wrapped) for w in weights):
                read_options(activation, None, None, "auto")
                # A derivative is traced later, so the default precision goes along by name.
                precision = jax.config.jax_default_matmul_precision
                named = dataclasses.replace(self, precision=precision, norm=None, residual=None)
                x = x if self.norm is None else rms_norm(x, self.norm, self.norm_eps)
                ys = [
                    w.multiply(x, named) if isinstance(w, Wrapped) else named(x, w) for w in weights
                ]
                ys = [self._plus(y, b).astype(jnp.float32) for y, b in zip(ys, biases, strict=True)]
                dtype = jnp.result_type(*jax.tree.leaves((x, self.residual)))
                return finish(ys, activation, self.out_dtype or dtype, self.residual)
            options: dict[str, Any] = {
                "activation": activation,
                "compute_dtype": choose_compute_dtype(self.compute_dtype, x, *weights),
                "out_dtype": self.out_dtype,
                "backend": self.backend,
                "prefetch": self.prefetch,
            }
            w, up = weights[0], weights[1] if len(weights) == 2 else None
            bias: Any = biases[0] if up is None else tuple(biases)
            if self.group_sizes is not None:
                return grouped.grouped_linear(x, w, self.group_sizes, bias, up=up, **options)
            options |= {"norm": self.norm, "norm_eps": self.norm_eps, "residual": self.residual}
            if up is None:
                return ungrouped.linear(x, w, bias, **options)
            return ungrouped.gated_linear(x, w, up, bias, **options)

    def _plus(self, y: jax.Array, bias: jax.Array | None) -> jax.Array:
        if bias is None:
            return y
        if self.group_sizes is not None and bias.ndim == 2:
            return y + for_each_row(bias, self.group_sizes, len(y))
        return y + lax.broadcast_to_rank(bias, y.ndim)

    def beside(self, x: jax.Array, w: Kernel) -> "Matmul":
        """The matmul for a plain matrix whose term is added to `self(x, w)`, in the same dtype."""
        dtype = choose_compute_dtype(self.compute_dtype, x, w)
        backend = "xla" if self.group_sizes is None or self.backend == "xla" else "auto"
        return dataclasses.replace(self, compute_dtype=dtype or x.dtype, backend=backend)


@dataclasses.dataclass(frozen=True)
class Promote:
    """A `promote_dtype` hook that lets the kernel decide the dtype, but does not cast it."""

    original: Callable[..., Any]

    def __call__(self, arguments: tuple, **options: Any) -> tuple:
        x, kernel, bias = arguments
        if not isinstance(kernel, CompressedWeight | Wrapped):
            return self.original(arguments, **options)
        x, _, bias = self.original((x, jnp.zeros((), kernel.dtype), bias), **options)
        return x, kernel, bias


def as_matrices(w: Kernel, axes: Axes) -> Kernel:
    """Views a kernel as `[*stack, in, out]`."""
    if isinstance(w, Wrapped):
        return dataclasses.replace(w, base=as_matrices(w.base, axes))
    if not isinstance(w, CompressedWeight):
        return axes.fold(w)
    if w._axes != axes:
        raise ValueError(
            f"this layer sums over other axes of its kernel than {w} was compressed along"
        )
    return dataclasses.replace(w, _axes=Axes())


def linear(
    x: jax.Array, w: Kernel, bias: Any = None, *, activation: Activation = None, **options: Any
) -> jax.Array:
    """`vj.linear`, or `vj.grouped_linear`. The options are those of `Matmul`."""
    return Matmul(**options).fused(x, [w], [bias], activation)


def gated_linear(
    x: jax.Array, gate: Kernel, up: Kernel, *, activation: Activation = "silu", **options: Any
) -> jax.Array:
    """`vj.gated_linear`, or its grouped form. The options are those of `Matmul`."""
    return Matmul(**options).fused(x, [gate, up], [None, None], activation)


def columns(w: Kernel, ids: jax.Array) -> jax.Array:
    """Columns `[*ids.shape, in]` of one matrix `[in, out]`."""
    if isinstance(w, Wrapped):
        return w.columns(ids)
    return lookup_outputs(w, ids) if isinstance(w, CompressedWeight) else jnp.take(w.T, ids, axis=0)


def look_up(table: Kernel, ids: jax.Array) -> jax.Array:
    """Rows `[*ids.shape, features]` of an embedding table."""
    ids = jnp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"an embedding takes integers, not {ids.dtype}")
    return columns(as_matrices(table, TABLE_AXES), ids)


def resharded(y: jax.Array, out_sharding: Any) -> jax.Array:
    """Honours the `out_sharding` argument of Flax's layers."""
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def stack_error(w: Kernel) -> ValueError:
    """For a layer whose kernel should have been sliced on the way to it."""
    return ValueError(
        f"a layer was called with a stack of kernels {w.shape}; wherever scan or vmap slices "
        "nnx.Param, let it slice vj.nn.Compressed too"
    )


def _as_default(precision: Any) -> contextlib.AbstractContextManager:
    """Makes any `precision` that `lax.dot_general` takes the default, which matmuls read."""
    if precision is None:
        return contextlib.nullcontext()
    return jax.default_matmul_precision(_precision_name(precision))


def _precision_name(precision: Any) -> str:
    if isinstance(precision, lax.DotAlgorithm):  # it has no name, and none is more exact than this
        return "highest"
    if isinstance(precision, lax.DotAlgorithmPreset):
        return "default" if precision is lax.DotAlgorithmPreset.DEFAULT else precision.name
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return _precision_name(lax.DotAlgorithmPreset[precision])
    pair = precision if isinstance(precision, tuple | list) else (precision,)
    return max(map(lax.Precision, pair), key=lambda one: one.value).name.lower()
