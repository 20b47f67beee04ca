"""Running a product at a given tuning."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from viva_jax.formats.catalog import FORMATS
from viva_jax.formats.tokens import quantize_tokens
from viva_jax.kernels import token_kernel
from viva_jax.kernels.card import Card
from viva_jax.kernels.hopper_kernel import HopperKernel, HopperTuning
from viva_jax.kernels.product import Product
from viva_jax.kernels.ptx import launch
from viva_jax.kernels.warp_kernel import WarpKernel, WarpTuning
from viva_jax.weights.weight import CompressedWeight

Tuning = WarpTuning | HopperTuning
Weight = CompressedWeight | jax.Array

_LEAVES = ("codes", "metadata", "scales", "zeros", "channel_scales")


def tuning_from(fields: Mapping[str, int]) -> Tuning:
    """The inverse of `dataclasses.asdict`."""
    return HopperTuning(**fields) if "slabs" in fields else WarpTuning(**fields)


def kernel_for(product: Product, tuning: Tuning) -> WarpKernel | HopperKernel:
    if isinstance(tuning, WarpTuning):
        return WarpKernel(product, tuning)
    return HopperKernel(product, tuning)


def run_product(
    product: Product,
    tuning: Tuning,
    card: Card,
    x: jax.Array,
    weights: Sequence[Weight],
    bias: jax.Array | None = None,
    group_sizes: jax.Array | None = None,
) -> jax.Array:
    """Launches the kernel on operands that `product` describes."""
    kernel = kernel_for(product, tuning)
    assert kernel.is_valid and kernel.launch.shared_bytes <= card.shared_bytes, (product, tuning)
    arrays = {**_inputs(product, card, x), "bias": bias, "group_sizes": group_sizes}
    for i, weight in enumerate(weights):
        if isinstance(weight, CompressedWeight):
            arrays |= {f"{leaf}{i}": getattr(weight, f"_{leaf}") for leaf in _LEAVES}
        else:
            arrays[f"plain{i}"] = weight
    (y,) = launch.run(
        kernel,
        {name: array for name, array in arrays.items() if array is not None},
        {"y": jax.ShapeDtypeStruct((product.tokens, product.outputs), product.out_dtype)},
        kernel.launch,
        capability=card.capability,
        name="viva_jax_warp" if isinstance(kernel, WarpKernel) else "viva_jax_hopper",
    )
    return y


def _inputs(product: Product, card: Card, x: jax.Array) -> dict[str, jax.Array | None]:
    if product.x_width != product.inputs:
        x = jnp.pad(x, ((0, 0), (0, product.x_width - product.inputs)))
    if product.input_format is None:
        return {"x": x}
    if product.eight_bit and product.x_width <= token_kernel.WIDEST:
        codes, scales = token_kernel.quantize_on_device(x, product.input_format, card.capability)
        return {"x": codes, "token_scales": scales}
    codes, scales = quantize_tokens(x, product.input_format)
    if not product.eight_bit:  # every int8 and fp8 value is exact in 16 bits
        codes = FORMATS[product.input_format].element.decode(codes).astype(x.dtype)
    return {"x": codes, "token_scales": scales}
