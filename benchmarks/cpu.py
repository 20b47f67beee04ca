"""Times compressed products against the dense one on the CPU, in turns in one process.

    python benchmarks/cpu.py                   # about four minutes on two cores
    python benchmarks/cpu.py --tokens 1 --shapes 576x1536 --recipes int4
    python benchmarks/cpu.py --cpu-time        # processor time, for a busy machine
    python benchmarks/cpu.py --toy             # tiny shapes; the times mean nothing

Each cell is the compressed time over that of a jitted `x @ w`, each the best of its rounds.
The exit status is 1 if, at 512 tokens or more, one is over 1.5.
"""

import argparse
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import viva_jax as vj

TARGET = 1.5
FORMATS = ["int8", "fp8", "int4", "nf4", "nvfp4", "mxfp4", "w8a8"]
RECIPES = [*FORMATS, "2:4", *(f"{name}+2:4" for name in FORMATS)]
dense_product = jax.jit(jnp.matmul)


def ratio(x, dense, recipe, rounds, clock):
    def seconds(function, *arguments):
        start = clock()
        function(*arguments).block_until_ready()
        return clock() - start

    w = vj.compress(dense, recipe)
    y, expected = (
        np.asarray(a, "f") for a in (vj.linear(x, w), dense_product(x, vj.decompress(w)))
    )
    if not np.abs(y - expected).max() <= 0.03 * np.abs(expected).max():
        sys.exit(f"{recipe} gave a wrong result")
    times = [(seconds(vj.linear, x, w), seconds(dense_product, x, dense)) for _ in range(rounds)]
    ours, theirs = np.min(times, axis=0)
    return ours / theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", default=["576x1536", "4096x4096"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=45)
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    if args.toy:
        args.shapes, args.recipes, args.tokens = ["64x32"], args.recipes[:2], 4
    jax.config.update("jax_platforms", "cpu")

    random, operands = np.random.default_rng(0), {}
    for shape in args.shapes:
        rows, columns = map(int, shape.split("x"))
        for dtype in args.dtypes:
            operands[f"{shape} {dtype}"] = [
                jnp.asarray(random.standard_normal(size, np.float32), dtype)
                for size in ((args.tokens, rows), (rows, columns))
            ]
    print(f"{args.tokens} tokens, JAX {jax.__version__}")
    print(f"{'':10}", *(f"{name:>19}" for name in operands))
    clock, worst = time.process_time if args.cpu_time else time.perf_counter, 0.0
    for recipe in args.recipes:
        ratios = [ratio(x, dense, recipe, args.rounds, clock) for x, dense in operands.values()]
        print(f"{recipe:10}", *(f"{value:19.2f}" for value in ratios), flush=True)
        worst = max(worst, *ratios)
    print(f"worst: {worst:.2f}")
    return int(args.tokens >= 512 and worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
