"""A warp's choice of one token's experts."""

import functools
import math

from viva_jax.kernels.ptx import numbers as f32
from viva_jax.kernels.ptx import threads
from viva_jax.kernels.ptx.program import Value, op, select, variable
from viva_jax.kernels.routing.problem import RoutingProblem

_SIGN = 0x80000000


def own_experts(p: RoutingProblem) -> list[Value]:
    """Those whose scores a lane holds. The last may not exist."""
    return [threads.lane_index() + first for first in range(0, p.experts, 32)]


def choose(p: RoutingProblem, scores: list[Value]) -> tuple[Value, Value]:
    """Lane `i` of the warp gets the `i`th best expert, and its weight. The earlier wins a tie."""
    lane, experts = threads.lane_index(), own_experts(p)
    real = [expert < p.experts for expert in experts]
    # Keys order as unsigned integers. 0 marks an expert that is absent, or taken.
    keys = [op("max.u32", score ^ select(score < 0, -1, _SIGN), 1) for score in scores]
    keys = [select(r, key, 0) for r, key in zip(real, keys, strict=True)]
    chosen, chosen_key = variable(0), variable(0)
    for turn in range(p.top_k):
        best = _largest(keys)
        pairs = list(zip(keys, experts, strict=True))
        first = p.experts - _largest([select(k.equals(best), p.experts - e, 0) for k, e in pairs])
        keys = [select(expert.equals(first), 0, key) for key, expert in pairs]
        chosen.set(first, where=lane.equals(turn))
        chosen_key.set(best, where=lane.equals(turn))
    score = chosen_key ^ select(chosen_key < 0, _SIGN, -1)
    top = threads.shuffle(score, 0)

    def growth(score: Value, counts: Value) -> Value:
        power = f32.multiply(f32.subtract(score, top), math.log2(math.e))
        return select(counts, f32.exp2(power), 0.0)

    own = growth(score, lane < p.top_k)
    terms = [own] if p.normalize else map(growth, scores, real)
    return chosen, f32.divide(own, threads.warp_sum(functools.reduce(f32.add, terms)))


def _largest(values: list[Value]) -> Value:
    """The unsigned maximum of all that the warp's lanes hold."""
    return threads.warp_maximum(functools.reduce(functools.partial(op, "max.u32"), values))
