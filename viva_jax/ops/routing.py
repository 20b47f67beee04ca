"""Choosing each token's experts, and sorting copies of the tokens by them."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from viva_jax.kernels.api import Gpu, RoutingProblem, can_score, launch_routing, launch_scoring
from viva_jax.ops import trials
from viva_jax.ops.linear import linear
from viva_jax.ops.norm import rms_norm
from viva_jax.ops.operands import Weight
from viva_jax.ops.options import NORM_EPS
from viva_jax.ops.rules import twins
from viva_jax.ops.rules.sharding import is_on_one_device
from viva_jax.weights.sharding import automatically, typed_spec


class Routing(NamedTuple):
    """Where tokens go.

    Attributes:
        sizes: `[experts]`, the lengths of the runs of sorted rows.
        weights: float32 `[*tokens, top_k]`, what each of a token's rows counts for.
        positions: `[*tokens, top_k]`, which rows those are.
    """

    sizes: jax.Array
    weights: jax.Array
    positions: jax.Array


class Plan(NamedTuple):
    """All that is static in a launch of the GPU's kernel."""

    problem: RoutingProblem
    gpu: Gpu


class Scoring(NamedTuple):
    """What gives the scores: `rms_norm(x, norm) @ router + bias`."""

    x: jax.Array
    router: Weight
    bias: jax.Array | None = None
    norm: jax.Array | None = None

    def run(self, norm_eps: float) -> tuple[jax.Array, jax.Array]:
        """The normalized tokens, and their float32 scores."""
        x = self.x if self.norm is None else rms_norm(self.x, self.norm, norm_eps)
        return x, linear(x, self.router, self.bias, out_dtype=jnp.float32)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def route(
    given: Scoring, top_k: int, normalize: bool, norm_eps: float = NORM_EPS
) -> tuple[jax.Array, Routing]:
    """Returns `top_k` copies of each normalized token, sorted by expert, and their routing."""
    plan = _plan_for(given, top_k, normalize, norm_eps)
    if plan:
        operands = given if plan.problem.scoring else given.run(norm_eps)
        rows, *routing = twins.call("cuda", on_kernel, on_xla, operands, plan)
        return rows, Routing(*routing)
    x, scores = given.run(norm_eps)
    sort = functools.partial(_sort_by_expert, top_k=top_k, normalize=normalize)
    whole, slots = PartitionSpec(), PartitionSpec(*typed_spec(scores)[:-1])
    rows, *routing = automatically(sort, (whole, whole, slots, slots), x, scores)
    return rows, Routing(*routing)


def _sort_by_expert(
    x: jax.Array, scores: jax.Array, top_k: int, normalize: bool
) -> tuple[jax.Array, ...]:
    best, chosen = lax.top_k(scores, top_k)
    # With the maximum taken off first, since adding it to a logarithm could round that away.
    top = lax.stop_gradient(best[..., :1])
    total = jnp.exp((best if normalize else scores) - top).sum(-1, keepdims=True)
    weights = jnp.exp(best - top) / total
    slots = chosen.ravel()
    order = jnp.argsort(slots, stable=True).astype(jnp.int32)
    # Comparing is one fused pass, where counting by scatter would clear a buffer first.
    sizes = jnp.sum(slots[None] == jnp.arange(scores.shape[-1])[:, None], axis=1, dtype=jnp.int32)
    positions = jnp.argsort(order).astype(jnp.int32).reshape(chosen.shape)
    tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return jnp.take(tokens, order // top_k, axis=0, mode="clip"), sizes, weights, positions


def _plan_for(given: Scoring, top_k: int, normalize: bool, norm_eps: float) -> Plan | None:
    """The kernels take a few tokens, for which XLA's launches would outlast the experts."""
    if (gpu := trials.gpu_for_kernels()) is None or not is_on_one_device(given):
        return None
    x, router, bias, norm = given
    sizes = math.prod(x.shape[:-1]), x.shape[-1], x.dtype.name, router.shape[-1]
    problem = RoutingProblem(*sizes, top_k, normalize)
    if not problem.is_supported or router.shape[:-1] != x.shape[-1:]:
        return None
    bias_dtype, norm_dtype = (None if a is None else a.dtype.name for a in (bias, norm))
    whole = RoutingProblem(*problem[:6], True, bias_dtype, norm_dtype, norm_eps)
    plain = isinstance(router, jax.Array) and router.dtype == x.dtype
    plan = Plan(whole if plain and can_score(whole, gpu) else problem, gpu)
    return plan if trials.trusted("The routing kernel", failure, plan) else None


def on_kernel(given: Any, plan: Plan) -> tuple[jax.Array, ...]:
    """Takes a `Scoring` if the problem says so, and otherwise what that gives."""
    p, shape = plan.problem, (*given[0].shape[:-1], plan.problem.top_k)
    if p.scoring:
        inputs = {name: a for name, a in given._asdict().items() if a is not None}
        rows, sizes, weights, positions = launch_scoring(p, plan.gpu.capability, inputs)
    else:
        flat = (a.reshape(p.tokens, -1) for a in given)
        rows, sizes, weights, positions = launch_routing(p, plan.gpu.capability, *flat)
    return rows, sizes, weights.reshape(shape), positions.reshape(shape)


def on_xla(given: Any, plan: Plan) -> tuple[jax.Array, ...]:
    p = plan.problem
    x, scores = given.run(p.norm_eps) if p.scoring else given
    return _sort_by_expert(x, scores, p.top_k, p.normalize)


def trial_operands(p: RoutingProblem) -> Any:
    """Random operands, whose scores have ties and do not depend on the order of a sum."""
    random = np.random.default_rng(0)

    def steps(dtype: str | None, step: float, *shape: int) -> Any:
        return dtype and (random.integers(-16, 16, shape) * step).astype(jnp.dtype(dtype))

    x = steps(p.dtype, 1 / 4, p.tokens, p.width)
    if not p.scoring:
        return x, steps("float32", 1 / 4, p.tokens, p.experts)
    # A norm turns inputs of one large size into their signs.
    x = np.where(x < 0, -1024, 1024).astype(x.dtype) if p.norm_dtype else x
    router = steps(p.dtype, 2**-10, p.width, p.experts)
    router[:, 1::2] = router[:, ::2]
    bias, norm = steps(p.bias_dtype, 1 / 4, p.experts), steps(p.norm_dtype, 1 / 4, p.width)
    return Scoring(x, router, bias, norm)


def failure(plan: Plan) -> str | None:
    """Runs the kernel on `trial_operands`, and says how it differs from XLA, if it does."""
    ways: Any = jax.jit(lambda given: [way(given, plan) for way in (on_kernel, on_xla)])
    results = zip(("rows", *Routing._fields), *ways(trial_operands(plan.problem)), strict=True)
    return next(filter(None, (trials.mismatch(n, a, b, 1e-5) for n, a, b in results)), None)
