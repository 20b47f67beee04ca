"""Replacing the kernels that `find_layers` found, and watching their inputs."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from viva_jax.nn import hooks
from viva_jax.nn.finding import Layer, find_layers, require_module
from viva_jax.nn.products import Product, Wrapped
from viva_jax.nn.variables import WholeValue, holding
from viva_jax.weights.weight import CompressedWeight

Model = TypeVar("Model", bound=nnx.Module)
Observer = Callable[[str, jax.Array, jax.Array, jax.Array | None], None]


def copy_of(model: Model) -> Model:
    """New modules and variables around the same arrays, with whatever was shared still shared."""
    return nnx.clone(model, graph=True)


@contextlib.contextmanager
def editing(model: Model, inplace: bool) -> Iterator[Model]:
    """Gives the model or a copy, with any joined layers apart, so that rules can name them."""
    require_module(model)
    target: Any = model if inplace else copy_of(model)
    modules: list[Any] = [module for _, module in nnx.iter_modules(target, graph=True)]
    joining = [module for module in modules if hasattr(module, "separate_layers")]
    for module in joining:
        module.separate_layers()
    try:
        yield target
    finally:
        for module in joining:
            module.join_layers()


def variable_of(layer: Layer) -> Any:
    """What holds the layer's kernel now."""
    return getattr(*layer.holders[0])


def replace_variable(layer: Layer, variable: Any, **options: Any) -> None:
    """Gives `variable` to every module that shares the layer's kernel."""
    if layer.obstacle is not None:
        raise ValueError(f"the kernel of {layer.path} cannot be replaced: {layer.obstacle}")
    for module, name in layer.holders:
        setattr(module, name, variable)
        hooks.attach(module, **options)


def install(layer: Layer, weight: CompressedWeight | jax.Array, **options: Any) -> None:
    """Puts `weight` in place of the layer's kernel, in the model that the layer was found in.

    The options are `compute_dtype` and `backend`. Annotations are kept.
    """
    require_fit(layer, weight)
    replace_variable(layer, holding(weight, hooks.base_variable(variable_of(layer))), **options)


def require_fit(layer: Layer, weight: CompressedWeight | jax.Array) -> None:
    """Refuses a weight of another shape than the layer's, or compressed along other axes."""
    if weight.shape != layer.kernel.shape:
        raise ValueError(f"{layer.path} has shape {layer.kernel.shape}, not {weight.shape}")
    if isinstance(weight, CompressedWeight) and weight._axes != layer.axes:
        raise ValueError(
            f"{layer.path} needs a weight compressed with in_axis={layer.in_axis} and "
            f"out_axis={layer.out_axis}"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Observed(Wrapped):
    """Reports each input. `index` numbers the stack's matrices, and is sliced along with them."""

    index: jax.Array
    report: Callable[..., None] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, layer: Layer, kernel: Any, observer: Observer) -> "Observed":
        stack = layer.matrix_shape[:-2]
        index = jnp.arange(math.prod(stack)).reshape(stack)
        return cls(kernel, index, functools.partial(observer, layer.path))

    def multiply(self, x: jax.Array, product: Product) -> jax.Array:
        self.report(x.reshape(-1, x.shape[-1]), self.index, product.group_sizes)
        return product(x, self.base)


class _ObservedParam(WholeValue, nnx.Param):
    """A parameter still, so that a model which scans over `nnx.Param` alone slices it."""


def observe(model: Model, observer: Observer, paths: Collection[str] | None = None) -> Model:
    """Returns a copy that calls `observer(path, x [tokens, in], index, group_sizes)` per product.

    The call is made while tracing, so under `jit` or `scan` its arrays are tracers. `index` says
    which matrix of the flattened stack `x` meets. It is a scalar, except for experts: there it has
    one entry for each of the `group_sizes`, which are otherwise None.
    """
    model = copy_of(model)
    for layer in find_layers(model):
        if layer.obstacle is None and (paths is None or layer.path in paths):
            variable = variable_of(layer)
            observed = Observed.of(layer, variable[...], observer)
            metadata = hooks.base_variable(variable).get_metadata()
            replace_variable(layer, _ObservedParam.from_metadata(observed, metadata))
    return model
