"""The products that layers call, for whatever `layer.kernel[...]` gives.

That is an array, a `CompressedWeight`, or one of those inside a `Wrapped`, which is how adapters,
fake quantization and calibration reach a layer. Unwrapped kernels go straight to the fused
products.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import viva_jax as vj
from viva_jax.weights.axes import Axes
from viva_jax.weights.weight import CompressedWeight

Kernel: TypeAlias = "jax.Array | CompressedWeight | Wrapped"
Activation: TypeAlias = str | Callable[[jax.Array], jax.Array] | None

# An embedding table is `[tokens, features]`. As a tied head it sums over the features.
TABLE_AXES = Axes.of((1, 1), in_axis=-1, out_axis=-2)


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapped:
    """A kernel with something around its product. Subclasses are pytrees."""

    base: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def ndim(self) -> int:
        return self.base.ndim

    @property
    def dtype(self) -> jnp.dtype:
        return self.base.dtype

    def multiply(self, x: jax.Array, product: "Product") -> jax.Array:
        """Returns what stands in for `product(x, self.base)`; the base is in matrix form."""
        raise NotImplementedError

    def columns(self, ids: jax.Array) -> jax.Array:
        """Returns what stands in for `columns(self.base, ids)`."""
        return columns(self.base, ids)


@dataclasses.dataclass(frozen=True)
class Product:
    """`x [..., in]` times a matrix, or times a stack of experts if there are group sizes."""

    group_sizes: jax.Array | None = None
    compute_dtype: DTypeLike | None = None
    backend: str = "auto"

    def __call__(self, x: jax.Array, w: Kernel) -> jax.Array:
        if isinstance(w, Wrapped):
            return w.multiply(x, self)
        options: dict[str, Any] = {
            "compute_dtype": choose_compute_dtype(self.compute_dtype, x, w),
            "backend": self.backend,
        }
        if self.group_sizes is None:
            return vj.linear(x, w, **options)
        return vj.grouped_linear(x, w, self.group_sizes, **options)


def choose_compute_dtype(asked: DTypeLike | None, x: jax.Array, *kernels: Any) -> DTypeLike | None:
    """bfloat16 where float32 inputs would keep a compressed weight off the GPU kernels."""
    compressed = any(isinstance(w, CompressedWeight) for w in kernels)
    if asked is None and compressed and x.dtype == jnp.float32 and on_gpu():
        return jnp.bfloat16
    return asked


def on_gpu() -> bool:
    """Whether the default device is a GPU."""
    device = jax.config.jax_default_device
    return (getattr(device, "platform", device) or jax.default_backend()) in ("gpu", "cuda")


def as_matrices(w: Kernel, axes: Axes) -> Kernel:
    """Views a kernel as `[*stack, in, out]`."""
    if isinstance(w, Wrapped):
        return dataclasses.replace(w, base=as_matrices(w.base, axes))
    if not isinstance(w, CompressedWeight):
        return axes.fold(w)
    if w._axes != axes:
        raise ValueError(
            f"this layer sums over other axes of its kernel than those that {w} was compressed "
            "along; if it is a stack, slice it as the other parameters are sliced"
        )
    return dataclasses.replace(w, _axes=Axes())


def linear(
    x: jax.Array,
    w: Kernel,
    bias: jax.Array | None = None,
    *,
    group_sizes: jax.Array | None = None,
    activation: Activation = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    precision: Any = None,
    backend: str = "auto",
) -> jax.Array:
    """`vj.linear`, or with `group_sizes`, `vj.grouped_linear` without a bias."""
    if isinstance(w, Wrapped):
        y = Product(group_sizes, compute_dtype, backend)(x, w).astype(jnp.float32)
        return _activate(y if bias is None else y + bias, activation).astype(out_dtype or x.dtype)
    product = functools.partial(vj.linear, x, w, bias)
    if group_sizes is not None:
        product = functools.partial(vj.grouped_linear, x, w, group_sizes)
    return product(
        activation=activation,
        compute_dtype=choose_compute_dtype(compute_dtype, x, w),
        out_dtype=out_dtype,
        backend=backend,
    )


def gated_linear(
    x: jax.Array,
    gate: Kernel,
    up: Kernel,
    *,
    group_sizes: jax.Array | None = None,
    activation: Activation = "silu",
    compute_dtype: DTypeLike | None = None,
    backend: str = "auto",
) -> jax.Array:
    """`vj.gated_linear`, or with `group_sizes`, its grouped form."""
    if isinstance(gate, Wrapped) or isinstance(up, Wrapped):
        product = Product(group_sizes, compute_dtype, backend)
        gates = _activate(product(x, gate).astype(jnp.float32), activation)
        return (gates * product(x, up)).astype(x.dtype)
    options: dict[str, Any] = {
        "activation": activation,
        "compute_dtype": choose_compute_dtype(compute_dtype, x, gate, up),
        "backend": backend,
    }
    if group_sizes is None:
        return vj.gated_linear(x, gate, up, **options)
    return vj.grouped_gated_linear(x, gate, up, group_sizes, **options)


def columns(w: Kernel, ids: jax.Array) -> jax.Array:
    """Columns `[*ids.shape, in]` of one matrix `[in, out]`."""
    if isinstance(w, Wrapped):
        return w.columns(ids)
    return jnp.take(vj.decompress(w).T, ids, axis=0)


def resharded(y: jax.Array, out_sharding: Any) -> jax.Array:
    """Honours the `out_sharding` argument of Flax's layers."""
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def _activate(y: jax.Array, activation: Activation) -> jax.Array:
    if activation is None:
        return y
    if activation == "gelu_exact":
        return jax.nn.gelu(y, approximate=False)
    return activation(y) if callable(activation) else getattr(jax.nn, activation)(y)
