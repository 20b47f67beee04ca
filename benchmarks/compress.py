"""Times `compress` over bfloat16 weights with the shapes of Llama 3 8B's layers.

    python benchmarks/compress.py            # a GPU with 4 GB free
    python benchmarks/compress.py --toy      # tiny shapes on any device; the figures mean nothing

Each figure is the median of five calls, after one that compiles. The exit status is 1 if int4
runs at less than 400 GB/s of the originals.
"""

import argparse
import statistics
import sys

import jax
import jax.numpy as jnp

import viva_jax as vj

TARGET = 400e9
LAYER = [(4096, 4096)] * 2 + [(4096, 1024)] * 2 + [(4096, 14336)] * 2 + [(14336, 4096)]


def rate(name, weights, recipe):
    reports = [vj.compress(weights, recipe, report=True)[1] for _ in range(6)][1:]
    median = statistics.median_low(report.seconds for report in reports)
    report = next(report for report in reports if report.seconds == median)
    print(f"{recipe}, {name}: {report}", flush=True)
    return report.bytes_per_second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny shapes")
    args = parser.parse_args()
    print(jax.devices()[0].device_kind, "JAX", jax.__version__)
    shrink = 32 if args.toy else 1
    weights = [
        jax.random.normal(jax.random.key(seed), (rows // shrink, columns // shrink), jnp.bfloat16)
        for seed, (rows, columns) in enumerate(LAYER * 6)
    ]
    reached = rate("six layers", weights, "int4")
    for shape in dict.fromkeys(w.shape for w in weights):
        rate(shape, [w for w in weights if w.shape == shape], "int4")
    rate("one tensor", weights[4], "int4")
    error = vj.decompress(vj.compress(weights[:1], "int4")[0], jnp.float32) - weights[0]
    assert jnp.std(error) < 0.13, "int4 should be within about a ninth of a normal weight"
    rate("one layer from the host", jax.device_get(weights[: len(LAYER)]), "int4")
    print(f"int4: {reached / 1e9:.0f} GB/s (target {TARGET / 1e9:.0f})")
    return reached < TARGET and not args.toy


if __name__ == "__main__":
    sys.exit(main())
