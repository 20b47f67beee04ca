"""Calibrating one decoder block: stage after stage, on the outputs of what is compressed so far.

A stage is the layers that share their inputs. "qep" and "best" also follow the original model, and
refit each layer so that the compressed model's inputs give the original's outputs.

The config is the block's own, and weights are named as in its `block_shapes`. The residual stream
is float32, and matmuls take bfloat16 operands.
"""

import functools
import itertools
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from viva_jax.calibration.methods import Outcome
from viva_jax.calibration.statistics import Drift, Statistics, gather, gather_drift
from viva_jax.models.architecture.attention import causal_attention
from viva_jax.models.architecture.block import Gate, Weights, block, normalize, unfused
from viva_jax.models.architecture.config import (
    FINAL_NORM,
    HEAD_WEIGHT,
    NORM,
    TABLE,
    Config,
    block_config,
    block_prefix,
)
from viva_jax.models.architecture.layers import head_from
from viva_jax.models.calibration.experts import calibrate_experts
from viva_jax.models.calibration.folding import fold, fold_block, is_scaled
from viva_jax.models.calibration.mesh import collect, over_windows
from viva_jax.models.calibration.stage import (
    Part,
    dequantized,
    reads_inputs,
    solve_stage,
    stage_matmul,
    stage_recipes,
)
from viva_jax.ops.routing import Routing
from viva_jax.weights.outputs import lookup_outputs
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.sharding import shard
from viva_jax.weights.unread import read_leaves
from viva_jax.weights.weight import CompressedWeight

# The stages whose outputs are added to the residual stream.
RESIDUAL_STAGES = ("o", "down")


class Streams(NamedTuple):
    """The float32 residual streams `[windows, length, hidden]`; only a refit needs the original."""

    compressed: jax.Array
    original: jax.Array | None


class Flow(NamedTuple):
    """The residual stream and the next stage's bfloat16 inputs, each `[windows, length, width]`."""

    residual: jax.Array
    inputs: jax.Array


def calibrate_block(
    config: Config, given: Weights, recipes: Mapping[str, Recipe], streams: Streams, prefix: str
) -> tuple[Part, Streams]:
    """Compresses the weights that have a recipe. Errors put `prefix` before their names."""
    weights, notes, outcomes = dict(given), dict[str, str](), dict[str, Outcome]()
    if any(map(is_scaled, recipes.values())):
        statistics = stage_statistics(config, dequantized(given), streams.compressed)
        weights, notes = fold_block(config, given, recipes, statistics)
        del statistics
    original = dequantized(weights)
    current = dict(original)
    flow = _enter(config, original, streams.compressed)
    exact = None if streams.original is None else _enter(config, original, streams.original)
    for stage in _steps(config):
        after = None if exact is None else _advance(config, stage, original, exact)
        if config.num_experts and stage == "gate_up":
            part = calibrate_experts(config, weights, recipes, collect(flow.inputs), prefix)
        else:
            adds = stage in RESIDUAL_STAGES and not any(config.family.output_norms)
            outputs = after.residual if after is not None and adds else None
            chosen = stage_recipes(config, stage, recipes)
            part = _calibrate_stage(config, weights, chosen, flow, exact, outputs, prefix)
        weights |= part.tensors
        current |= dequantized(part.tensors)
        for name, outcome in part.outcomes.items():
            outcomes[name] = outcome._replace(note=outcome.note or notes.get(name, ""))
        flow, exact = _advance(config, stage, current, flow), after
    changed = {name: w for name, w in weights.items() if w is not given[name]}
    return Part(changed, outcomes), Streams(
        flow.residual, None if exact is None else exact.residual
    )


def calibrate_head(config: Config, given: Weights, recipe: Recipe, streams: Streams) -> Part:
    """Compresses an untied head; `given` holds it and the final norm."""
    weights = dict(given)

    def enter(x: jax.Array) -> Flow:
        return Flow(x, normalize(config, x, weights[NORM]).astype(jnp.bfloat16))

    if is_scaled(recipe):
        statistics = gather(enter(streams.compressed).inputs)
        weights |= fold(config, weights, [HEAD_WEIGHT], FINAL_NORM, recipe, statistics)
    exact = None if streams.original is None else enter(streams.original)
    flow = enter(streams.compressed)
    part = _calibrate_stage(config, weights, {HEAD_WEIGHT: recipe}, flow, exact, None, "")
    return Part({NORM: weights[NORM], **part.tensors}, part.outcomes)


def stage_statistics(config: Config, weights: Weights, x: jax.Array) -> dict[str, Statistics]:
    """The statistics of each stage's inputs, in a block of dense weights."""
    (*stages, last), flow, statistics = _steps(config), _enter(config, weights, x), {}
    for stage in stages:
        statistics[stage], flow = _measure(1, flow), _advance(config, stage, weights, flow)
    return statistics | {last: _measure(1, flow)}


def _steps(config: Config) -> list[str]:
    """The stages that the flow stops at. It passes experts in one step, as it is routed once."""
    return [stage for stage in config.stages if not (config.num_experts and stage == "down")]


def _calibrate_stage(
    config: Config,
    weights: Weights,
    recipes: Mapping[str, Recipe],
    flow: Flow,
    exact: Flow | None,
    outputs: jax.Array | None,
    prefix: str,
) -> Part:
    """`outputs` is the original's residual stream after the stage, if the stage adds to it."""
    inputs = None
    if reads_inputs(recipes, prefix):
        refits = any(recipe.refits for recipe in recipes.values())
        followed = (exact, outputs) if refits else (None, None)
        inputs = _measure(config.residual_multiplier, flow, *followed)
    return solve_stage(weights, recipes, inputs, prefix)


@over_windows(static=1, sums=True)
def _measure(multiplier: float, flow: Flow, exact: Flow | None = None, outputs: Any = None) -> Any:
    """The `Statistics` of the flow's inputs, or their `Drift` from the `exact` ones."""

    def one(flow: Flow, exact: Flow | None, outputs: Any) -> Statistics | Drift:
        if exact is None:
            return gather(flow.inputs)
        # The next norm divides an error by the RMS of its token's residual. Counting it so keeps
        # the few tokens with huge activations from deciding everything.
        weight: Any = 1.0
        rows = [flow.inputs, exact.inputs.astype(jnp.float32) - flow.inputs]
        if outputs is not None:
            weight = jnp.minimum(inverse_rms(exact.residual), inverse_rms(outputs))
            rows.append((exact.residual - flow.residual) / multiplier)
        return gather_drift(*((a * weight).astype(jnp.bfloat16) for a in rows))

    # A few windows at a time: enough for fast matmuls, and few enough for small temporaries.
    size = next(n for n in (4, 2, 1) if len(flow.inputs) % n == 0)
    batches = jax.tree.map(
        lambda a: a.reshape(len(a) // size, size, *a.shape[1:]), (flow, exact, outputs)
    )
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, *jax.tree.map(lambda a: a[0], batches)))
    return lax.scan(lambda total, batch: (total + one(*batch), None), zero, batches)[0]


def inverse_rms(x: jax.Array, axis: int | tuple[int, ...] = -1) -> jax.Array:
    """One over the root mean square, or 0 where that is 0."""
    mean_square = jnp.mean(x * x, axis, keepdims=True)
    return jnp.where(mean_square > 0, lax.rsqrt(mean_square), 0)


@jax.jit
def distance(x: jax.Array, target: jax.Array) -> jax.Array:
    """The sum of squared errors in a residual stream `[windows, length, hidden]`.

    Each is scaled by its token's RMS and its channel's in the window, so that no few decide all.
    """
    target = target.astype(jnp.float32)
    by_token = inverse_rms(target)
    return jnp.sum(((x - target) * by_token) ** 2 * inverse_rms(target * by_token, 1))


def forward(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    """The block on float32 `x [batch, length, hidden]`, with dense weights; differentiable."""
    matmul, attention = (functools.partial(f, config) for f in (stage_matmul, causal_attention))
    return block(config, weights, x, unfused(matmul), attention)


@functools.partial(jax.jit, static_argnums=0)
def run_windows(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    """`forward`, one window at a time."""
    weights = _rounded(weights)
    return lax.map(lambda window: forward(config, weights, window), x[:, None])[:, 0]


def run_blocks(
    config: Config, tensors: Weights, windows: np.ndarray
) -> Generator[jax.Array, None, None]:
    """Yields a whole decoder's residual stream ahead of each block, and after the last."""
    yield (x := embed(config, tensors[TABLE], windows))
    for index in range(config.num_hidden_layers):
        weights = dequantized(on_device(of_block(tensors, index)))
        yield (x := run_windows(block_config(config, index), weights, x).block_until_ready())


def _enter(config: Config, weights: Weights, x: jax.Array) -> Flow:
    """The flow ahead of the first stage."""
    return _advance(config, None, weights, Flow(x, x))


@over_windows(static=2, whole=1)
def _advance(config: Config, stage: str | None, weights: Weights, flow: Flow) -> Flow:
    """Takes the flow through one of `_steps`, one window at a time.

    The whole block is traced, but every other stage gives zeros. So the residual stream passes
    them unchanged, and they are dead code, which is neither compiled nor run.
    """
    weights, attention = _rounded(weights), functools.partial(causal_attention, config)
    finished, following = stage, dict(itertools.pairwise([None, *_steps(config)])).get(stage)

    def one(window: Flow) -> Flow:
        inputs = window.residual[..., :0]  # if no stage follows

        def matmul(
            weights: Weights,
            stage: str,
            x: jax.Array,
            gate: Gate = None,
            routing: Routing | None = None,
        ) -> jax.Array:
            nonlocal inputs
            if routing is not None:
                y = stage_matmul(config, weights, stage, x, gate, routing)
                return y if finished == "gate_up" else jnp.zeros_like(y)
            if stage == finished:
                return stage_matmul(config, weights, stage, window.inputs[None], gate)
            if stage == following:
                inputs = x[0]
            return jnp.zeros_like(stage_matmul(config, weights, stage, x, gate))

        residual = block(config, weights, window.residual[None], unfused(matmul), attention)[0]
        if config.num_experts and following == "gate_up":  # as the router gets them, unsorted
            inputs = normalize(config, residual, weights[f"{config.family.norms[1]}.weight"])
        return Flow(residual, inputs.astype(jnp.bfloat16))

    return lax.map(one, flow)


def _rounded(weights: Weights) -> dict[str, jax.Array]:
    """Casts the linear layers once, ahead of a loop over windows."""
    return {
        name: w.astype(jnp.bfloat16) if name.endswith("_proj.weight") else w
        for name, w in weights.items()
    }


def of_block(named: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One block's entries, by their names within it."""
    prefix = block_prefix(index)
    return {n.removeprefix(prefix): named[n] for n in named if n.startswith(prefix)}


def embed(config: Config, table: Any, windows: np.ndarray) -> jax.Array:
    """The float32 inputs of the first block, looked up wherever the table is."""
    if isinstance(table, CompressedWeight):
        return on_device(lookup_outputs(table, windows, jnp.float32)) * config.embedding_scale
    if len(table.sharding.device_set) > 1:
        table = on_device(table)
    return on_device(table[windows].astype(jnp.float32)) * config.embedding_scale


def head_of(tensors: Weights) -> jax.Array:
    """The head as bfloat16 `[hidden, vocabulary]` on the device, tied or not."""
    head = tensors[HEAD_WEIGHT] if HEAD_WEIGHT in tensors else head_from(tensors[TABLE])
    return dequantized({"head": on_device(head)})["head"].astype(jnp.bfloat16)


def on_device(tree: Any) -> Any:
    """Brings arrays to the default device, where the work is done."""
    return collect(read_leaves(tree))


def placed_like(weight: Any, original: Any) -> Any:
    """Sends a result back to its original's device, or shards it as that was."""
    sharding = jax.tree.leaves(original)[0].sharding
    if len(sharding.device_set) == 1:
        return jax.device_put(weight, *sharding.device_set)
    if isinstance(original, CompressedWeight):
        return jax.tree.map(lambda new, old: jax.device_put(new, old.sharding), weight, original)
    return shard(weight, sharding)
