"""Times the kernels and their peers in turns, and writes the docs' table and plot.

    python -m benchmarks.kernels

It needs a Hopper GPU, PyTorch and humming-kernels. Each result is checked before it is timed.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.5"

import jax
import jax.numpy as jnp
import torch

import viva_jax as vj
from benchmarks import peers, report
from viva_jax.kernels.checks.trial import Trial
from viva_jax.kernels.device import default_gpu
from viva_jax.kernels.gemm.launch import launch_gemm
from viva_jax.kernels.gemm.problem import GemmProblem, Operands
from viva_jax.kernels.quantize_tokens import quantize_x
from viva_jax.kernels.tuning import timing
from viva_jax.kernels.tuning.select import choose
from viva_jax.weights.leaves import tree_bytes

SHAPES = ((4096, 4096), (4096, 14336), (14336, 4096), (8192, 28672), (3584, 18944))
TOKENS = (1, 16, 64, 256, 1024, 4608)
FP8_INPUTS = vj.Recipe("fp8", input_format="fp8")


@dataclasses.dataclass(frozen=True)
class Case:
    """A function of `(x, bias)` and a tuple of weights, with its twin on the float32 sums."""

    recipe: vj.Recipe | str
    function: Callable = lambda given, w: vj.linear(given[0], *w)
    finish: Callable = lambda sums, bias: sums[0]
    weights: int = 1
    fewest_tokens: int = 1
    transposed: bool = False  # then the weight is stored `[out, in]`

    @property
    def storage(self):
        return self.recipe, self.transposed

    def pack(self, dense):
        return vj.compress(dense.T if self.transposed else dense, self.recipe)

    def unpack(self, weight):
        return vj.decompress(weight).T if self.transposed else vj.decompress(weight)


def on_mma_sync(given, weights):
    operands = Operands(given[0], weights)
    problem, gpu = GemmProblem.of(operands), default_gpu().portable()
    return launch_gemm(problem, choose(problem, gpu), gpu, operands)


def with_gelu(recipe, function, fewest_tokens):
    def finish(sums, bias):
        return torch.nn.functional.gelu(sums[0] + bias, approximate="tanh")

    return Case(recipe, function, finish, 1, fewest_tokens)


def gated(function):
    def finish(sums, bias):
        return torch.nn.functional.silu(sums[0]) * sums[1]

    return Case("bfloat16", function, finish, 2, 1024)


def fused_gelu(given, w):
    return vj.linear(given[0], *w, given[1], activation="gelu")


def backward(given, w):
    x = jax.ShapeDtypeStruct((len(given[0]), w[0].shape[0]), given[0].dtype)
    return jax.vjp(lambda x: vj.linear(x, *w), jnp.zeros(x.shape, x.dtype))[1](given[0])[0]


CASES = {
    **{name: Case(name) for name in ("int4", "int8", "mxfp4", "fp8", "nvfp4", "nf4")},
    **{name: Case(name) for name in ("int3", "int2")},
    **{name: Case(name) for name in ("int4+2:4", "2:4", "w8a8", "w8a8+2:4")},
    "fp8 by fp8": Case(FP8_INPUTS),
    "fp8 by fp8+2:4": Case(dataclasses.replace(FP8_INPUTS, sparsity="2:4")),
    "auto": Case(vj.Recipe("int4", 64, symmetric=False)),  # what it makes of large layers
    "int4 by fp8": Case(vj.Recipe("int4", input_format="fp8")),
    "int4 by int8": Case(vj.Recipe("int4", input_format="int8")),
    "mxfp4 by fp8": Case(vj.Recipe("mxfp4", input_format="fp8")),
    "int4+2:4 by int8": Case(vj.Recipe("int4", sparsity="2:4", input_format="int8")),
    "block fp8": Case(vj.Recipe("fp8", 128, input_format="fp8", input_group_size=128)),
    "dx through int4": Case("int4", backward, transposed=True),
    "dx through nf4": Case("nf4", backward, transposed=True),
    "XLA dx": Case("bfloat16", lambda given, w: given[0] @ w[0].T, transposed=True),
    "int4 on mma.sync": Case("int4", on_mma_sync, fewest_tokens=256),
    "int4, bias, gelu": with_gelu("int4", fused_gelu, 1),
    "bf16, bias, gelu": with_gelu("bfloat16", fused_gelu, 1024),
    "bf16 gated": gated(lambda given, w: vj.gated_linear(given[0], *w)),
    "XLA bf16": Case("bfloat16", lambda given, w: given[0] @ w[0]),
    "XLA bias, gelu": with_gelu("bfloat16", lambda g, w: jax.nn.gelu(g[0] @ w[0] + g[1]), 1024),
    "XLA gated": gated(lambda given, w: jax.nn.silu(given[0] @ w[0]) * (given[0] @ w[1])),
}


def turn_count(tokens: int, most: int = 9) -> int:
    """Large products run at the GPU's power limit, where single turns scatter."""
    return most if tokens >= 1000 else 3


def as_torch(array):
    return torch.from_dlpack(jax.block_until_ready(array)).float()


def rounded_inputs(x, input_format, group_size=None):
    if input_format is None:
        return x
    if group_size:
        return rounded_inputs(x.reshape(-1, group_size), input_format).view(x.shape)
    scale = x.abs().amax(1, keepdim=True) / (127 if input_format == "int8" else 448)
    codes = (x / scale).round() if input_format == "int8" else (x / scale).to(peers.FP8).float()
    return codes * scale


class Shape:
    """Everything that is timed at one size of weight, compiled in the pool."""

    def __init__(self, inputs, outputs, token_counts, cases, pool):
        self.size, self.cases = (inputs, outputs), cases
        self.humming = {
            format: pool.submit(peers.Humming, format, inputs, outputs, token_counts)
            for format in peers.HUMMING_CASES
            if format in cases
        }
        self.programs, self.packers, self.unpackers = {}, {}, {}
        for name, case in cases.items():
            if case.storage not in self.packers:
                dense = jax.ShapeDtypeStruct(self.size, jnp.bfloat16)
                pack = jax.jit(case.pack).lower(dense)
                unpack = jax.jit(case.unpack).lower(pack.out_info)
                self.packers[case.storage] = pool.submit(pack.compile), pack.out_info
                self.unpackers[case.storage] = pool.submit(unpack.compile)
            weights = (self.packers[case.storage][1],) * case.weights
            for tokens in (count for count in token_counts if count >= case.fewest_tokens):
                given = jax.eval_shape(functools.partial(self.given, tokens))
                count = timing.copy_count(tree_bytes(weights), tokens)
                lowered = timing.lower_over(case.function, given, weights, count)
                self.programs[name, tokens] = pool.submit(lowered.compile), count

    def given(self, tokens):
        x = jax.random.normal(jax.random.key(0), (tokens, self.size[0]), jnp.bfloat16)
        return x, jnp.linspace(-1, 1, self.size[1], dtype=jnp.bfloat16)

    @functools.cached_property
    def dense(self):
        values = [peers.normal(*self.size) / self.size[0] ** 0.5 for _ in range(2)]
        torch.cuda.synchronize()
        return [jnp.from_dlpack(value) for value in values]

    def our_timers(self, tokens, seconds):
        given, timers = self.given(tokens), {}
        x, bias = map(as_torch, given)
        for name, case in self.cases.items():
            if (name, tokens) not in self.programs:
                continue
            future, count = self.programs[name, tokens]
            weights = tuple(map(self.packers[case.storage][0].result(), self.dense[: case.weights]))
            rotation, program = timing.Rotation(given, weights, count), future.result()
            inputs = (
                getattr(weights[0], key, None) for key in ("input_format", "input_group_size")
            )
            rounded = rounded_inputs(x, *inputs)
            sums = [rounded @ as_torch(self.unpackers[case.storage].result()(w)) for w in weights]
            y = as_torch(rotation.run(program))
            peers.require_close(name, y, case.finish(sums, bias), 0.02)
            timers[name] = rotation.timer(program, seconds)
        return timers

    def quantizing_timer(self, tokens, seconds):
        """The pass over `x` that the 8-bit peers need too, and are charged with."""
        x = self.given(tokens)[0]
        count = 24 if tokens <= 256 else 4
        problem = Trial("w8a8", tokens, *self.size).problem
        lowered = timing.lower_over(lambda _, x: quantize_x(problem, 90, x), (), x, count)
        return timing.Rotation((), x, count).timer(lowered.compile(), seconds)

    def peer_timers(self, tokens, seconds):
        point = (tokens, *self.size, seconds)
        timers = {
            f"Humming {f}": h.result().timer(tokens, seconds) for f, h in self.humming.items()
        }
        timers["cuBLAS bf16"] = peers.cublas("bf16", *point)
        if "2:4" in self.cases:
            timers["cuSPARSELt bf16"] = peers.cusparselt("bf16", *point)
        if "block fp8" in self.cases and tokens >= 256:
            timers["cuBLAS block fp8"] = peers.cublas_block_fp8(*point)
        for kind in ("int8", "fp8") if tokens >= 64 else ():
            if "w8a8" in self.cases:
                timers[f"cuBLAS {kind}"] = peers.cublas(kind, *point)
            if "w8a8+2:4" in self.cases:
                timers[f"cuSPARSELt {kind}"] = peers.cusparselt(kind, *point)
        return timers | {"quantizing x": self.quantizing_timer(tokens, seconds)}

    def measure(self, tokens, turns):
        seconds = timing.turn_seconds(tokens, 0.01)
        timers = self.our_timers(tokens, seconds) | self.peer_timers(tokens, seconds)
        for name, microseconds in timing.in_turns(timers, turn_count(tokens, turns)).items():
            record = {"case": name, "inputs": self.size[0], "outputs": self.size[1]}
            if name in self.cases:
                record["bytes"] = tree_bytes(self.packers[self.cases[name].storage][1])
            yield record | {"tokens": tokens, "microseconds": round(microseconds, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=2, type=int, action="append", metavar=("IN", "OUT"))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, metavar="CASE")
    parser.add_argument("--turns", type=int, default=9, help="from 1000 tokens on")
    parser.add_argument("--out", type=Path, help="write the times here, and leave the docs alone")
    args = parser.parse_args()
    cases, start = {name: CASES[name] for name in args.cases}, time.time()
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        shapes = [Shape(*size, args.tokens, cases, pool) for size in args.shape or SHAPES]
    print(f"compiled in {time.time() - start:.0f} s", flush=True)
    versions = {"JAX": jax.__version__} | peers.versions()
    results = {"card": default_gpu().name, "versions": versions, "times": []}
    results["turns"] = args.turns
    while shapes:
        shape = shapes.pop(0)
        for tokens in args.tokens:
            records = list(shape.measure(tokens, args.turns))
            times = "; ".join(f"{r['case']} {r['microseconds']:.1f}" for r in records)
            print(f"{time.time() - start:.0f} s, {tokens} x {shape.size}: {times}", flush=True)
            results["times"] += records
            torch.cuda.empty_cache()
            (args.out or report.RESULTS).write_text(json.dumps(results))
    if args.out is None:
        report.main()


if __name__ == "__main__":
    main()
