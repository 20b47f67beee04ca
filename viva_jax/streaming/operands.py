"""Checking the operands of a streamed matmul, without reading or copying any."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.hardware.memory import in_host_memory
from viva_jax.ops.operands import as_matrices, broadcasts_to, with_dtypes
from viva_jax.ops.options import Elementwise, Options
from viva_jax.streaming import hosts
from viva_jax.streaming.tiling import Extent, Problem
from viva_jax.weights.checks import float_dtype, refuse_abstract, refuse_cast
from viva_jax.weights.leaves import is_traced
from viva_jax.weights.weight import CompressedWeight


class Addend(NamedTuple):
    """A float64 `c` of the result's shape, which the host adds since the device would round it."""

    c: np.ndarray
    beta: Any


@dataclasses.dataclass(frozen=True)
class Operands:
    """Matrices and options that fit together.

    Attributes:
        bias: One row, or None.
        c: None if it does not count. It and `bias` keep their axes of size 1.
        out: A NumPy view, or just a shape and a dtype.
        alpha: None for 1.
        beta: None without `c`.
        function: An activation that `options` cannot name.
        addend: Stands in for `c` and `beta`, or None.
    """

    a: Any
    b: Any
    bias: Any
    c: Any
    out: Any
    alpha: Any
    beta: Any
    options: Options
    function: Elementwise | None
    addend: Addend | None = None

    @property
    def inputs(self) -> dict[str, Any]:
        return {"a": self.a, "b": self.b, "bias": self.bias, "c": self.c}

    @property
    def traced(self) -> bool:
        return is_traced((self.inputs, self.alpha, self.beta))

    def map(self, function: Callable[[Any], Any]) -> "Operands":
        """Applies a function to each array among the inputs."""
        return dataclasses.replace(self, **jax.tree.map(function, self.inputs))

    def problem(self, is_resident: Callable[[Any], bool], devices: int) -> Problem:
        """What the choice of chunks needs to know."""
        a, b, c = self.a, self.b, self.c
        compressed = isinstance(b, CompressedWeight)
        return Problem(
            Extent(len(a), b.shape[1], a.shape[1]),
            a_bytes=device_dtype(a).itemsize,
            b_bytes=b.nbytes / b.size if compressed else device_dtype(b).itemsize,
            c_bytes=0 if c is None else device_dtype(c).itemsize,
            out_bytes=jnp.dtype(self.options.out_dtype).itemsize,
            a_resident=is_resident(a),
            b_resident=all(map(is_resident, jax.tree.leaves(b))),
            compressed=compressed,
            devices=devices,
        )


def device_dtype(array: Any) -> np.dtype:
    """The dtype that an array has once it is on the device."""
    dtype = array.dtype
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder())


def read_operands(
    a: Any,
    b: Any,
    c: Any,
    bias: Any,
    alpha: Any,
    beta: Any,
    out: Any,
    options: Options,
    function: Elementwise | None,
) -> Operands:
    """Checks the arguments of `stream_gemm`."""
    _require_floats(a, "a")
    if not isinstance(b, CompressedWeight):
        _require_floats(b, "b")
    elif b.ndim == 2 and len(b._out_shape) == 1 and not b._axes.order:
        refuse_abstract(b, "b")
        refuse_cast(b, "b")
        b = as_matrices(b)
    else:
        raise ValueError(f"b must be one matrix [k, n], compressed along k, but is {b}")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(
            f"a has shape {a.shape} and b has shape {b.shape}, "
            "but stream_gemm needs [m, k] and [k, n]"
        )
    shape = len(a), b.shape[1]
    if not a.shape[1]:  # an empty sum is a sum of zeros
        a, b = np.zeros((shape[0], 1), a.dtype), np.zeros((1, shape[1]), b.dtype)

    if c is not None:
        c = _broadcastable(c, "c", shape)
    beta = None if c is None else _factor(beta, neutral=0)
    if bias is not None:
        bias = np.float32(bias) if isinstance(bias, int | float) else bias
        bias = _broadcastable(bias, "bias", (1, shape[1]))

    if out is not None:
        options = options._replace(out_dtype=_dtype_for(out, shape, options.out_dtype))
    x, w = (m if isinstance(m, CompressedWeight) else np.empty(0, device_dtype(m)) for m in (a, b))
    options = with_dtypes(options, x, (w,))  # type: ignore[arg-type]
    result = jax.ShapeDtypeStruct(shape, options.out_dtype)
    c, alpha = (None if beta is None else c), _factor(alpha, neutral=1)
    return Operands(a, b, bias, c, result, alpha, beta, options, function)


def writable_view(out: Any, operands: Operands) -> np.ndarray:
    """The memory of `out`, if writing chunks to it as they finish cannot change an input."""
    if isinstance(out, jax.Array):
        kind = out.sharding.memory_kind
        view = hosts.host_view(out) if in_host_memory(out) else None
        if view is None:
            raise ValueError(
                f"out is a JAX array in {kind} memory on {len(out.devices())} device(s); "
                "pass a NumPy array, or a JAX array in one device's pinned_host memory"
            )
    else:
        view = np.asarray(out)
    if not view.flags.writeable:
        raise ValueError("out is read-only; open a memory map with mode 'r+' or 'w+'")
    read_maps = functools.cache(hosts.file_maps)
    for name, operand in operands.inputs.items():
        for leaf in jax.tree.leaves(operand):
            source = hosts.host_view(leaf) if isinstance(leaf, jax.Array) else leaf
            # A chunk reads its part of c before it writes that part of out, and no other.
            if source is None or (name == "c" and hosts.same_elements(source, view)):
                continue
            if hosts.overlap(source, view, read_maps):
                raise ValueError(
                    f"out overlaps {name}, which later chunks still read; "
                    "out may be c itself, or must be separate"
                )
    return view


def _require_floats(value: Any, name: str) -> None:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"{name} must be a NumPy array, a memory map or a JAX array, not {type(value).__name__}"
        )
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost; pass {name}.filled(0)"
        )
    float_dtype(np.empty(0, device_dtype(value)), name)


def _broadcastable(value: Any, name: str, shape: tuple[int, int]) -> Any:
    """Gives an array two axes, each of which has the size that `shape` gives it, or 1."""
    _require_floats(value, name)
    if not broadcasts_to(value.shape, shape):
        raise ValueError(f"{name} has shape {value.shape}, which does not broadcast to {shape}")
    if value.ndim == 2:
        return value
    if isinstance(value, jax.core.Tracer):
        return jax.device_put(value, jax.memory.Space.Device).reshape(1, -1)
    return np.asarray(value).reshape(1, -1)


def _factor(value: Any, neutral: int) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    return None if float(value) == neutral else np.float32(value)


def _dtype_for(out: Any, shape: tuple[int, int], out_dtype: Any) -> np.dtype:
    _require_floats(out, "out")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but a @ b has shape {shape}")
    if out_dtype is not None and out_dtype != device_dtype(out):
        raise ValueError(f"out_dtype is {out_dtype}, but out is {out.dtype}; leave out_dtype out")
    return device_dtype(out)
