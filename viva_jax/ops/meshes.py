"""Products on several devices. Each multiplies by the shard it holds, and no weight moves."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from viva_jax.ops import tiles
from viva_jax.ops.operands import Weight, matrix_shape
from viva_jax.ops.options import Options, finish
from viva_jax.weights.sharding import automatically, entries_of, leaf_specs, names_of, typed_spec
from viva_jax.weights.weight import CompressedWeight

Names = tuple[str, ...]
Product = Callable[..., jax.Array]


class Split(NamedTuple):
    """The mesh axes along which a weight's experts, inputs and outputs are split."""

    experts: Names
    ins: Names
    outs: Names

    @classmethod
    def of(cls, entries: tuple[Any, ...]) -> "Split":
        return cls(*map(names_of, (None, *entries)[-3:]))

    def token_entries(self, entries: tuple[Any, ...], grouped: bool) -> tuple[Any, ...]:
        """Tokens stay split along axes that the weight does not use, unless they are in groups."""
        taken = (*self.experts, *self.ins, *self.outs)
        free = (tuple(name for name in names_of(e) if name not in taken) for e in entries)
        return tuple(None if grouped else names or None for names in free)

    def specs(self, weights: tuple[Weight, ...], bias: Any, grouped: bool, mesh: Any) -> Any:
        """The specs of the weights, of any tree of biases, and of the group sizes."""
        *stack, ins, outs = (names or None for names in self[0 if grouped else 1 :])
        return (
            tuple(leaf_specs(w, (*stack, ins, outs), mesh) for w in weights),
            jax.tree.map(lambda _: PartitionSpec(*stack, outs), bias),
            PartitionSpec() if grouped else None,
        )


def on_explicit_mesh(
    product: Product,
    x: jax.Array,
    weights: tuple[Weight, ...],
    biases: tuple[jax.Array | None, ...],
    group_sizes: jax.Array | None,
    options: Options,
    mesh: Any,
) -> jax.Array:
    """Maps `ops.product.product` over the shards that the types show. `x` is `[..., in]`."""
    split, grouped = Split.of(typed_spec(weights[0])), group_sizes is not None
    tokens = split.token_entries(typed_spec(x)[:-1], grouped)
    wanted = split._replace(experts=(), ins=()).token_entries(typed_spec(x)[:-1], False)
    result = NamedSharding(mesh, PartitionSpec(*wanted, split.outs or None))
    if mesh.auto_axes or mesh.manual_axes:  # types show only part of the split
        whole_product = _with_leading_axes(lambda *arguments: product(*arguments, options))
        return automatically(whole_product, result.spec, x, weights, biases, group_sizes)
    # A permutation reaches across shards, so each device needs whole tokens to pick from.
    whole = [isinstance(w, CompressedWeight) and w._permutation is not None for w in weights]
    x_spec = PartitionSpec(*tokens, None if any(whole) else split.ins or None)

    def multiply(x: jax.Array, weights: Any, biases: Any, sizes: Any, options: Any) -> jax.Array:
        rows = matrix_shape(weights[0])[-2]
        if x.shape[1] != rows and getattr(weights[0], "_permutation", None) is None:
            x = lax.dynamic_slice_in_dim(x, lax.axis_index(split.ins) * rows, rows, axis=1)
        return product(x, weights, biases, sizes, options)

    specs = (x_spec, *split.specs(weights, biases, grouped, mesh))
    arguments = jax.tree.map(
        lambda a, spec: jax.sharding.reshard(a, NamedSharding(mesh, spec)),
        (x, weights, biases, group_sizes),
        specs,
    )
    y = jax.shard_map(
        _with_leading_axes(functools.partial(_on_shard, multiply, split, options)),
        mesh=mesh,
        in_specs=specs,
        out_specs=PartitionSpec(*tokens, split.outs or None),
    )(*arguments)
    return jax.sharding.reshard(y, result)


def may_be_partitioned() -> bool:
    """Whether XLA might split what is being traced. In a program for one device it never does."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return jax.device_count() > 1 and not manual and not jax.config.jax_disable_jit


def has_mesh(tree: Any) -> bool:
    """Whether the context, or the type of any leaf, has a mesh of several devices."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return any(mesh.size > 1 for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


@functools.cache
def partitioning_witness() -> Any:
    """A parameter for a primitive whose lowering calls `on_automatic_mesh`.

    That needs the program's devices, which JAX provides only if it finds a custom partitioning
    among the jaxprs beforehand. This jaxpr is there to be found, and never runs.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="i -> i")
    return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), jnp.float32))


def on_automatic_mesh(
    run: Product,
    x: jax.Array,
    weights: tuple[Weight, ...],
    bias: jax.Array | None,
    group_sizes: jax.Array | None,
    options: Options,
    transposed: bool = False,
) -> jax.Array:
    """Tells XLA's partitioner how to split `run`, once it knows where the weights lie.

    If `transposed`, `run` sums over the weight's outputs.
    """
    leaves, tree = jax.tree.flatten((x, weights, bias, group_sizes))
    grouped, rank = group_sizes is not None, len(matrix_shape(weights[0]))

    def partition(mesh: Any, shapes: Any, _: Any) -> tuple[Any, ...]:
        if mesh.empty:  # no argument of the program lies on a mesh, so every device does it all
            mesh = Mesh(sorted(shapes[0].sharding.device_set, key=lambda d: d.id), "devices")
        x_entries, entries = (
            entries_of(getattr(s.sharding, "spec", ()), s.ndim) for s in shapes[:2]
        )
        split = Split.of(entries[:rank])
        try:
            specs = split.specs(weights, bias, grouped, mesh)
        except ValueError:  # XLA split a weight of its own accord, where a block would be cut
            split = Split((), (), ())
            specs = split.specs(weights, bias, grouped, mesh)
        if transposed:
            split = split._replace(ins=split.outs, outs=split.ins)
        (tokens,) = split.token_entries(x_entries[:1], grouped)

        def multiply(x: jax.Array, weights: Any, biases: Any, *rest: Any) -> jax.Array:
            return run(x, weights, biases[0], *rest)

        def local(*leaves: jax.Array) -> jax.Array:
            x, weights, bias, sizes = jax.tree.unflatten(tree, leaves)
            # XLA calls this under the user's mesh, whose explicit axes must not reach the shard.
            context = jax.sharding.get_abstract_mesh()
            automatic = dict.fromkeys(context.axis_names, AxisType.Auto)
            with jax.sharding.use_abstract_mesh(context.update_axis_types(automatic)):
                return _on_shard(multiply, split, options, x, weights, (bias, None), sizes)

        specs = jax.tree.leaves((PartitionSpec(tokens, split.ins or None), *specs))
        result = NamedSharding(mesh, PartitionSpec(tokens, split.outs or None))
        return mesh, local, result, tuple(NamedSharding(mesh, spec) for spec in specs)

    function = custom_partitioning(
        jax.jit(lambda *leaves: run(*jax.tree.unflatten(tree, leaves), options))
    )
    function.def_partition(
        partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        **_sharding_rule(leaves, weights[0], transposed),
    )
    return function(*leaves)


def _with_leading_axes(product: Product) -> Product:
    def function(x: jax.Array, *others: Any) -> jax.Array:
        y = product(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), *others)
        return y.reshape(*x.shape[:-1], y.shape[-1])

    return function


def _sharding_rule(leaves: list[jax.Array], w: Weight, transposed: bool) -> dict[str, Any]:
    """The result is split as the tokens of the first leaf and the outputs of the second."""
    factors = [" ".join(f"a{i}x{j}" for j in range(a.ndim)) for i, a in enumerate(leaves)]
    shape = matrix_shape(w)
    axis = len(shape) - (2 if transposed else 1)
    outputs, sizes, count = f"a1x{axis}", {}, leaves[1].shape[axis]
    if isinstance(w, CompressedWeight):  # its codes count whole blocks and tiles
        if count > 1 and w._ragged[0 if transposed else 1] is None:
            outputs, sizes = f"({outputs} unit)", {"unit": shape[axis] // count}
        else:
            outputs = "outputs"
    return {"sharding_rule": f"{', '.join(factors)} -> a0x0 {outputs}", **sizes}


def _on_shard(
    multiply: Product,
    split: Split,
    options: Options,
    x: jax.Array,
    weights: tuple[Weight, ...],
    biases: tuple[jax.Array | None, ...],
    sizes: Any,
) -> jax.Array:
    """One device's part of a product, and the sums across devices that complete it."""
    if split.experts:
        count = matrix_shape(weights[0])[0]
        first = lax.axis_index(split.experts) * count
        starts, ends = (
            lax.dynamic_slice(a, [first], [count]) for a in tiles.Runs.of(sizes, len(x))
        )
        x, rest = jnp.roll(x, -starts[0], axis=0), split._replace(experts=())
        y = _on_shard(multiply, rest, options, x, weights, biases, ends - starts)
        return lax.psum(jnp.roll(y, starts[0], axis=0), split.experts)  # all but one term is zero
    if not split.ins:
        return multiply(x, weights, biases, sizes, options)
    partial = options.unfinished()._replace(split_axes=split.ins)
    sums = [lax.psum(multiply(x, (w,), (None,), sizes, partial), split.ins) for w in weights]
    for i, bias in enumerate(biases):
        if bias is not None:
            sums[i] += tiles.for_each_row(bias.astype(jnp.float32), sizes, len(x))
    return finish(sums, options.activation, options.out_dtype)
