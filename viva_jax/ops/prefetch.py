"""The option `prefetch`: the weights that the next call will read."""

from typing import Any

import jax

from viva_jax.hardware.memory import in_host_memory
from viva_jax.ops.rules.sharding import is_on_one_device
from viva_jax.ops.trials import gpu_for_kernels
from viva_jax.weights.weight import CompressedWeight


def read_prefetch(value: Any) -> tuple[CompressedWeight, ...]:
    """Those of the weights that a kernel could fetch. Plain ones take too long to gain from it."""
    weights = value if isinstance(value, tuple | list) else () if value is None else (value,)
    if not all(hasattr(w, "shape") for w in weights):
        raise TypeError(f"prefetch must be a weight, or a tuple of weights, not {value!r}")
    weights = tuple(w for w in weights if isinstance(w, CompressedWeight))
    if not weights or (gpu := gpu_for_kernels()) is None or not gpu.hopper:
        return ()
    here = all(isinstance(a, jax.Array) and not in_host_memory(a) for a in jax.tree.leaves(weights))
    return weights if here and is_on_one_device(weights) else ()
