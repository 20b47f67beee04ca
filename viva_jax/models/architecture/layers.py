"""The NNX modules that hold a block's weights, made around arrays that exist already."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from viva_jax.conversion import matmuls
from viva_jax.models.architecture.attention import causal_attention
from viva_jax.models.architecture.block import Gate, Weights, block, combine, unfused
from viva_jax.models.architecture.config import SINKS, Config
from viva_jax.models.architecture.families import ROUTER, STAGES
from viva_jax.nn.fusion import FusedLayers, as_deployed
from viva_jax.nn.layers import Embed, Linear
from viva_jax.nn.variables import Compressed
from viva_jax.ops.norm import rms_norm
from viva_jax.ops.routing import Routing
from viva_jax.streaming.weights import fetch, is_offloaded, on_chosen_experts, to_host
from viva_jax.weights.checks import is_compressed
from viva_jax.weights.leaves import evaluate, is_split
from viva_jax.weights.outputs import can_join, join_outputs, select_outputs
from viva_jax.weights.quantize import decompress
from viva_jax.weights.unread import is_unread, read_leaves
from viva_jax.weights.weight import CompressedWeight

QKV = ("q_proj", "k_proj", "v_proj")
_AFTER = "after"  # among a block's weights: for each stage, the kernels that it prefetches
_NO_RNGS: Any = SimpleNamespace(params=lambda: None)


class RMSNorm(nnx.Module):
    """Its gain is `offset + scale`."""

    offset = 0.0

    def __init__(self, config: Config, scale: jax.Array):
        self.scale = _variable(scale)
        self.epsilon, self.offset = config.rms_norm_eps, config.family.norm_offset

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.scale[...].astype(jnp.float32) + self.offset, self.epsilon)


class ScaledEmbed(Embed):
    """Multiplies the rows that it looks up, but not the table in its use as a head."""

    multiplier: float

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return super().__call__(inputs, out_sharding).astype(jnp.float32) * self.multiplier


class Attention(FusedLayers):
    """Holds `o_proj`, and either `qkv_proj` or `q_proj`, `k_proj` and `v_proj`.

    Some families add `q_norm` and `k_norm`, or `sinks`.
    """

    fused_layers = QKV
    qkv_proj: Linear
    sinks: nnx.Param

    def __init__(self, q_proj: Linear, k_proj: Linear, v_proj: Linear, o_proj: Linear):
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = q_proj, k_proj, v_proj, o_proj
        self.widths = q_proj.out_features, k_proj.out_features, v_proj.out_features
        self.join()

    @property
    def joined(self) -> bool:
        return hasattr(self, "qkv_proj")

    def projections(self) -> dict[str, Linear]:
        """q, k and v as layers of their own; copies, if they are joined."""
        if not self.joined:
            return {name: getattr(self, name) for name in QKV}
        joined, layers = self.qkv_proj, {}
        if not _is_plain(joined):
            raise ValueError("qkv_proj was changed while joined, and cannot be taken apart")
        edges = itertools.pairwise(itertools.accumulate(self.widths, initial=0))
        for name, (start, stop) in zip(QKV, edges, strict=True):
            cut = functools.partial(_outputs, start=start, stop=stop)
            layers[name] = linear_of(*evaluate(cut, _arrays(joined)), **_options(joined))
        return layers

    def separate(self) -> None:
        if self.joined:
            self._replace(["qkv_proj"], self.projections())

    def join(self) -> None:
        if self.joined:
            return
        layers = list(self.projections().values())
        options = _options(layers[0])
        if not all(_is_plain(layer) and _options(layer) == options for layer in layers):
            return
        kernels, biases = zip(*map(_arrays, layers), strict=True)
        if (
            is_unread(kernels)
            or not can_join(kernels)
            or len({bias is None for bias in biases}) > 1
        ):
            return
        if is_split(kernels):  # joining would mix the shards
            return
        kernel = evaluate(join_outputs, kernels)
        bias = None if biases[0] is None else evaluate(jnp.concatenate, biases)
        self._replace(QKV, {"qkv_proj": linear_of(kernel, bias, **options)})

    def _replace(self, old: Sequence[str], new: dict[str, Linear]) -> None:
        """Keeps `o_proj` last, so that summaries list the layers in the order in which they run."""
        if any(map(is_offloaded, jax.tree.leaves(self.o_proj))):
            for layer in new.values():
                offload(layer)
        new = new | {"o_proj": self.o_proj}
        for name in (*old, "o_proj"):
            delattr(self, name)
        for name, layer in new.items():
            setattr(self, name, layer)


class MLP(FusedLayers):
    """A dense MLP, or all the experts of a block."""

    fused_layers = ("gate_proj", "up_proj")

    def __init__(self, gate_proj: Any, up_proj: Any, down_proj: Any):
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj


class GroupedLinear(nnx.Module):
    """One linear layer of every expert: `kernel [experts, in, out]` and `bias [experts, out]`."""

    kernel_kinds: ClassVar = {"kernel": "experts"}

    def __init__(self, kernel: Any, bias: Any, *, dtype: Any, compute_dtype: Any):
        self.kernel = _variable(kernel)
        self.bias = nnx.data(None if bias is None else _variable(bias))
        self.dtype, self.compute_dtype, self.backend = dtype, compute_dtype, "auto"


class Router(nnx.Module):
    """Scores the experts, by `kernel [hidden, experts]`."""

    why_dense: ClassVar = "a router, whose rounding would change the choice of experts"

    def __init__(self, kernel: Any, bias: Any):
        # Some tools quantize it. It is small, and `route` reads it at every token.
        self.kernel = _variable(decompress(kernel) if is_compressed(kernel) else kernel)
        self.bias = nnx.data(None if bias is None else _variable(bias))


class Mixture(nnx.Module):
    def __init__(self, router: Router, experts: MLP):
        self.router, self.experts = router, experts


class Block(nnx.Module):
    """Holds the weights of `block`: those of `tensors` whose names start with `prefix`."""

    def __init__(self, config: Config, tensors: Mapping[str, Any], prefix: str, **options: Any):
        def pair(name: str) -> tuple[Any, Any]:
            return tensors[f"{prefix}{name}.weight"], tensors.get(f"{prefix}{name}.bias")

        def layers(make: Callable[..., Any], *stages: str) -> Iterator[Any]:
            return (make(*pair(n), **options) for stage in stages for n in config.stages[stage])

        self.config = config
        self.self_attn = Attention(*layers(linear_of, "qkv", "o"))
        self.mlp: Any = (
            Mixture(Router(*pair(ROUTER)), MLP(*layers(GroupedLinear, "gate_up", "down")))
            if config.num_experts
            else MLP(*layers(linear_of, "gate_up", "down"))
        )
        for name in config.block_shapes():
            if name.endswith("norm.weight"):
                *parents, own, _ = name.split(".")
                holder = functools.reduce(getattr, parents, self)
                setattr(holder, own, RMSNorm(config, tensors[prefix + name]))
        if config.family.sinks:
            self.self_attn.sinks = _variable(tensors[prefix + SINKS])

    def __call__(
        self, x: jax.Array, attention: Callable[..., jax.Array] | None = None, following: Any = ()
    ) -> jax.Array:
        """Each matmul prefetches the weights of the next, and the last those `following`."""
        weights = {name: variable[...] for name, variable in self.plain_variables().items()}
        weights |= {stage: self._layers(stage) for stage in self.config.stages}
        after = {stage: self.packed(then) for stage, then in itertools.pairwise(self.config.stages)}
        if self.config.num_experts:  # which ones is not known until the router has run
            del after["o"]
        weights[_AFTER] = after | {"down": following}
        attention = attention or functools.partial(causal_attention, self.config)
        return block(self.config, weights, x, _matmul, attention)

    def packed(self, stage: str) -> tuple[CompressedWeight, ...]:
        """The compressed kernels of a stage."""
        kernels = (getattr(layer, "kernel", None) for layer in self._layers(stage))
        return tuple(kernel.get_value() for kernel in kernels if type(kernel) is Compressed)

    def _layers(self, stage: str) -> list[Any]:
        if stage == "qkv" and self.self_attn.joined:
            return [self.self_attn.qkv_proj]
        return [attrgetter(name)(self) for name in self.config.stages[stage]]

    def read(self) -> "Block":
        """A copy that holds the weights which this one leaves in their files."""
        copy = read_leaves(self)
        copy.self_attn.join()
        return copy

    def plain_variables(self) -> dict[str, nnx.Variable]:
        """What holds the norms, the sinks and the router, by the names of their tensors."""
        names = (name for name in self.config.block_shapes() if "_proj." not in name)
        return {name: variable_at(self, name) for name in names}

    def linears(self) -> dict[str, Linear | GroupedLinear]:
        """Each linear layer by a name such as "mlp.up_proj", with q, k and v apart."""
        apart = dict(zip(STAGES["qkv"], self.self_attn.projections().values(), strict=True))
        return {n: apart.get(n) or attrgetter(n)(self) for n in self.config.block_linears()}


def offload(module: nnx.Module) -> None:
    """Moves a module's weights to the host, in place."""
    if not all(map(is_offloaded, jax.tree.leaves(module))):
        nnx.update(module, to_host(nnx.state(module)))


def variable_at(module: nnx.Module, name: str) -> Any:
    """The variable of a tensor, such as "layers.0.input_layernorm.weight"."""
    *path, own = name.split(".")
    holder: Any = module
    for part in path:
        holder = holder[int(part)] if part.isdigit() else getattr(holder, part)
    if own == "weight":
        own = "scale" if isinstance(holder, RMSNorm) else "kernel"
    return getattr(holder, own)


def _matmul(
    weights: Weights,
    stage: str,
    x: jax.Array,
    gate: Gate = None,
    routing: Routing | None = None,
    **ends: Any,
) -> jax.Array:
    """Calls the stage's modules. A gated pair is one matmul, where the kernels can gate it."""
    layers, prefetch = as_deployed(weights[stage]), weights[_AFTER].get(stage)
    if routing is not None:
        return _grouped_matmul(layers, x, gate, routing, prefetch)
    if all(type(layer) is Linear for layer in layers):
        ends["prefetch"] = prefetch
    elif ends:  # a user's own module
        return unfused(_matmul)(weights, stage, x, gate, **ends)
    if not isinstance(gate, str) or any(layer.bias is not None for layer in layers):
        return combine([layer(x, **ends) for layer in layers], gate)
    options = ends | {"compute_dtype": layers[0].compute_dtype, "backend": layers[0].backend}
    return matmuls.gated_linear(x, *(a.kernel[...] for a in layers), activation=gate, **options)


def _grouped_matmul(
    layers: Sequence[GroupedLinear], rows: jax.Array, gate: Gate, routing: Routing, prefetch: Any
) -> jax.Array:
    matmul = matmuls.Matmul(None, layers[0].compute_dtype, layers[0].backend, prefetch=prefetch)
    kernels = [layer.kernel[...] for layer in layers]
    kernels = [
        w.routed(routing.positions) if isinstance(w, matmuls.Wrapped) else w for w in kernels
    ]
    biases = [None if layer.bias is None else layer.bias[...] for layer in layers]
    if not callable(gate):
        return _on_experts(matmul, rows, (kernels, biases), routing, gate)
    pairs = zip(kernels, biases, strict=True)
    return combine([_on_experts(matmul, rows, ([w], [b]), routing, None) for w, b in pairs], gate)


def _on_experts(
    matmul: matmuls.Matmul, rows: jax.Array, stacks: Any, routing: Routing, activation: str | None
) -> jax.Array:
    """`stacks` are the kernels and the biases. On the host, only the chosen experts are read."""
    wrapped = any(isinstance(w, matmuls.Wrapped) for w in stacks[0])
    if not wrapped and all(map(is_offloaded, jax.tree.leaves(stacks))):
        return _from_host(
            dataclasses.replace(matmul, prefetch=None), rows, stacks, routing, activation
        )
    matmul = dataclasses.replace(matmul, group_sizes=routing.sizes)
    kernels, biases = fetch(stacks)
    return matmul.fused(rows, kernels, biases, activation)


@functools.partial(jax.jit, static_argnums=(0, 4))
def _from_host(
    matmul: matmuls.Matmul, rows: jax.Array, stacks: Any, routing: Routing, activation: str | None
) -> jax.Array:
    def here(rows: jax.Array, stacks: Any, sizes: jax.Array) -> jax.Array:
        return _on_experts(matmul, rows, stacks, routing._replace(sizes=sizes), activation)

    return on_chosen_experts(here, rows, stacks, routing.sizes, routing.positions.shape[-1])


def linear_of(kernel: Any, bias: Any, **options: Any) -> Linear:
    """A layer around `kernel [in, out]`, which may be compressed or abstract."""
    layer = Linear(
        *kernel.shape,
        use_bias=bias is not None,
        kernel_init=_placeholder,
        bias_init=_placeholder,
        rngs=_NO_RNGS,
        **options,
    )
    layer.kernel = _variable(kernel)
    if bias is not None:
        layer.bias = _variable(bias)
    return layer


def embed_of(table: Any, multiplier: float, compute_dtype: Any) -> Embed:
    """A layer around `table [vocabulary, hidden]`; `compute_dtype` is for its use as a head."""
    # In any dtype but its own, Flax would cast the whole table for each lookup.
    dtype = jnp.float32 if isinstance(table, CompressedWeight) else table.dtype
    kind = Embed if multiplier == 1 else ScaledEmbed
    layer = kind(*table.shape, dtype=dtype, embedding_init=_placeholder, rngs=_NO_RNGS)
    if isinstance(layer, ScaledEmbed):
        layer.multiplier = multiplier
    layer.embedding, layer.compute_dtype = _variable(table), compute_dtype
    return layer


def head_from(table: Any) -> Any:
    """The `[hidden, vocabulary]` kernel that a tied embedding stands for."""
    return evaluate(lambda table: matmuls.as_matrices(table, matmuls.TABLE_AXES), table)


def _placeholder(*_: Any, **__: Any) -> Any:
    """Stands in for an initializer, since random weights would be thrown away at once."""
    return jnp.zeros(())


def _variable(weight: Any) -> Any:
    if isinstance(weight, np.ndarray):  # or every call would copy it to the device
        weight = jnp.asarray(weight)
    return Compressed(weight) if isinstance(weight, CompressedWeight) else nnx.Param(weight)


def _is_plain(layer: Any) -> bool:
    """False for a layer with an adapter or fake quantization, or one that a user put in."""
    return type(layer) is Linear and type(layer.kernel) in (nnx.Param, Compressed)


def _arrays(layer: Linear) -> tuple[Any, Any]:
    return fetch((layer.kernel.get_value(), None if layer.bias is None else layer.bias.get_value()))


def _options(layer: Linear) -> dict[str, Any]:
    return {name: getattr(layer, name, None) for name in ("dtype", "compute_dtype", "backend")}


def _outputs(arrays: tuple[Any, Any], start: int, stop: int) -> tuple[Any, ...]:
    return tuple(
        select_outputs(a, jnp.arange(start, stop))
        if isinstance(a, CompressedWeight)
        else (None if a is None else a[..., start:stop])
        for a in arrays
    )
