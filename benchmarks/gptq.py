"""Times "gptq" on one weight, once compiled, and checks its result.

python benchmarks/gptq.py                  # 4096 x 14336, which must take under 1 s on a GPU
python benchmarks/gptq.py --shape 256 128  # any device
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp

import viva_jax as vj

LIMIT = 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 14336), metavar=("IN", "OUT"))
    parser.add_argument("--recipe", default="int4", choices=("int4", "2:4"))
    parser.add_argument("--method", default="gptq", choices=("gptq", "sparsegpt", "best"))
    args = parser.parse_args()
    (rows, columns), keys = args.shape, jax.random.split(jax.random.key(0), 3)

    w = (0.02 * jax.random.normal(keys[0], (rows, columns))).astype(jnp.bfloat16)
    mixing = jax.random.normal(keys[1], (rows, rows)) * (1 + jnp.arange(rows)[:, None]) ** -0.5
    x = (jax.random.normal(keys[2], (8 * rows, rows)) @ mixing).astype(jnp.bfloat16)
    seen, unseen = vj.calibration.gather(x[rows:]), x[:rows].astype(jnp.float32)
    options = {"format": "int4"} if args.recipe == "int4" else {"sparsity": "2:4"}

    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        weight = vj.calibration.compress(w, vj.Recipe(**options, method=args.method), seen)
        jax.block_until_ready(weight)
        seconds.append(time.perf_counter() - start)

    def error(compressed: vj.CompressedWeight) -> float:
        change = vj.decompress(compressed, jnp.float32) - w
        return float(jnp.linalg.norm(unseen @ change) / jnp.linalg.norm(unseen @ w))

    ours, plain = error(weight), error(vj.compress(w, args.recipe))
    taken, device = statistics.median(seconds[1:]), jax.devices()[0]
    print(
        f"{args.method} {args.recipe}, {rows} x {columns}, on {device.device_kind}: {taken:.3f} s "
        f"({seconds[0]:.1f} s with compilation); error on unseen inputs {ours:.2%}, "
        f"plainly {plain:.2%}"
    )
    if not ours < plain:
        raise SystemExit("calibration did not beat plain rounding")
    if device.platform == "gpu" and args.method == "gptq" and taken >= LIMIT:
        raise SystemExit(f"slower than {LIMIT} s")


if __name__ == "__main__":
    main()
