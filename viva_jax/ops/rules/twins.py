"""Calling a kernel where a program can have one, and its twin in XLA everywhere else.

The choice waits until the program is lowered. One that is exported, or compiled for another kind
of device, thus holds no call that may be missing where it runs. Derivatives and `vmap` are the
twin's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from viva_jax.ops.operands import vary_like

# From operands and options to arrays.
Function = Callable[[Any, Any], Any]


class _Functions(NamedTuple):
    platform: str | None
    kernel: Function
    twin: Function
    transpose: Function | None = None


_twins_p = Primitive("kernel_or_twin")
_twins_p.multiple_results = True


def call(platform: str, kernel: Function, twin: Function, operands: Any, options: Any) -> Any:
    """`kernel(operands, options)` in a program for this `platform` here; otherwise `twin`'s."""
    return _bind(_Functions(platform, kernel, twin), operands, options)


def linear(function: Function, transpose: Function, fixed: Any, inputs: Any, options: Any) -> Any:
    """`function((fixed, inputs), options)`, one array that is linear in the inputs.

    A backward pass calls `transpose((fixed, cotangent), options)`, which may be a kernel's.
    """
    return _bind(_Functions(None, function, function, transpose), (fixed, inputs), options)


def _bind(functions: _Functions, operands: Any, options: Any) -> Any:
    leaves, tree = jax.tree.flatten(vary_like(operands, operands))
    kernel = functions.kernel
    shapes = jax.eval_shape(lambda *a: kernel(jax.tree.unflatten(tree, a), options), *leaves)
    results, result_tree = jax.tree.flatten(shapes)
    parameters = {"functions": functions, "tree": tree, "options": options}
    types = tuple((result.shape, result.dtype) for result in results)
    return jax.tree.unflatten(result_tree, _twins_p.bind(*leaves, **parameters, types=types))


def twin_of(parameters: dict[str, Any]) -> Callable[..., list[jax.Array]]:
    """The function of its leaves that an equation with these parameters stands for."""
    return functools.partial(_compute, None, **parameters)


def _compute(
    platform: str | None, *leaves: jax.Array, functions: Any, tree: Any, options: Any, types: Any
) -> list[jax.Array]:
    function = functions.kernel if platform == functions.platform else functions.twin
    return jax.tree.leaves(vary_like(function(tree.unflatten(leaves), options), leaves))


def _lower(platform: str | None, context: Any, *values: Any, **parameters: Any) -> Any:
    platform = None if context.module_context.lowering_parameters.for_export else platform
    return mlir.lower_fun(functools.partial(_compute, platform))(context, *values, **parameters)


def _types(first: Any, *_: Any, types: Any, **__: Any) -> list[Any]:
    anywhere = first.sharding.update(spec=jax.sharding.PartitionSpec())
    return [first.update(shape=s, dtype=d, weak_type=False, sharding=anywhere) for s, d in types]


def _jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    return jax.jvp(twin_of(parameters), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangents: Any, *leaves: Any, functions: Any, tree: Any, **others: Any) -> Any:
    given = tree.unflatten(leaves)[0], ad.instantiate_zeros(*cotangents)
    found = jax.tree.leaves(functions.transpose(given, others["options"]))
    pairs = zip(leaves, [None] * (len(leaves) - len(found)) + found, strict=True)
    return [own if ad.is_undefined_primal(leaf) else None for leaf, own in pairs]


def _batch(arguments: Any, axes: Any, **parameters: Any) -> tuple[Any, list[int]]:
    results = jax.vmap(twin_of(parameters), tuple(axes))(*arguments)
    return results, [0] * len(results)


@functools.partial(jax.jit, static_argnames=("functions", "tree", "options", "types"))
def _jitted(*leaves: jax.Array, **parameters: Any) -> Any:
    return _twins_p.bind(*leaves, **parameters)


def _eagerly(*leaves: jax.Array, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(*leaves, **parameters)


_twins_p.def_impl(_eagerly)
_twins_p.def_abstract_eval(_types)
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(_twins_p, functools.partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[_twins_p] = _jvp
ad.primitive_transposes[_twins_p] = _transpose
batching.primitive_batchers[_twins_p] = _batch
