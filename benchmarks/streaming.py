"""Times `stream_gemm` against the link's limit and against a resident product.

    python benchmarks/streaming.py           # an NVIDIA GPU, PyTorch and 25 GB of host memory
    python benchmarks/streaming.py --toy     # tiny shapes on any device; the figures mean nothing

The link's limit is PyTorch's rate with pinned memory on three streams. Each figure is the median
of rounds in which it and its peer take turns. The exit status is 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import viva_jax as vj
from viva_jax.streaming import links

DEVICE = jax.devices()[0]
PINNED = jax.sharding.make_single_device_sharding(DEVICE, memory_kind="pinned_host")
missed = []


def check(name, figure, target):
    print(f"{name}: {figure:.2f} (target {target})", flush=True)
    if figure < target:
        missed.append(name)


def random_matrix(rows, columns):
    """Shifted copies of one random block, since drawing gigabytes takes longer than the test."""
    step = min(rows, 256)
    block = np.random.default_rng(rows).random((step, columns), np.float32) - 0.5
    matrix = np.empty((rows, columns), np.float32)

    def fill(row):
        np.add(block, np.float32(row / rows / 4), out=matrix[row : row + step])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(fill, range(0, rows, step)))
    return matrix


def in_turns(ways, rounds):
    """The median seconds of each function, after one call to warm it."""
    times = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def assert_product(y, a, b, tolerance):
    rows = np.linspace(0, len(a) - 1, 37).astype(int)
    columns = np.linspace(0, b.shape[1] - 1, 37).astype(int)
    expected = a[rows].astype(np.float64) @ np.asarray(b)[:, columns]
    error = np.abs(np.asarray(y)[rows][:, columns] - expected).max() / np.abs(expected).max()
    assert error < tolerance, f"the product is off by {error}"


def torch_link(shape):
    import torch

    x, y = (torch.zeros(32, shape[0] // 32, shape[1], pin_memory=True) for _ in range(2))
    w = torch.randn(shape[1], shape[1], device="cuda")
    torch.backends.cuda.matmul.allow_tf32 = True
    streams = [torch.cuda.Stream() for _ in range(3)]

    def run():
        for i in range(len(x)):
            with torch.cuda.stream(streams[i % 3]):
                y[i].copy_(x[i].cuda(non_blocking=True) @ w, non_blocking=True)
        torch.cuda.synchronize()

    return run


def memory(a, w, out):
    """Runs first, because the device's peak cannot be reset."""
    budget = a.nbytes // 10
    before = (DEVICE.memory_stats() or {}).get("bytes_in_use", 0)
    vj.stream_gemm(a, w, out=out, memory_budget=budget)
    assert_product(out, a, w, 5e-3)
    if stats := DEVICE.memory_stats():
        peak = stats["peak_bytes_in_use"] - before
        print(f"peak {peak / 2**20:.0f} MiB, budget {budget / 2**20:.0f} MiB")
        check("budget over peak device memory", budget / peak, 1)


def link(a, w, out, toy):
    w = jnp.asarray(w)
    host_a, host_out = jax.device_put((a, np.zeros_like(a)), PINNED)
    own_a, own_out = vj.pinned_empty(a.shape), vj.pinned_empty(a.shape)
    own_a[:] = a
    jitted = jax.jit(vj.stream_gemm)
    limit = (lambda: np.copyto(np.empty_like(a), a)) if toy else torch_link(a.shape)
    ways = {
        "NumPy in and out": (lambda **more: vj.stream_gemm(a, w, out=out, **more), 0.6),
        "pinned in and out": (lambda **more: vj.stream_gemm(host_a, w, out=host_out, **more), 0.9),
        "pinned_empty": (lambda **more: vj.stream_gemm(own_a, w, out=own_out, **more), 0.9),
        "pinned under jit": (lambda: jitted(host_a, w).block_until_ready(), 0.75),
    }

    def measure(name, way, target):
        out[:: len(out) // 36] = 0
        assert_product(way(), a, w, 5e-3)
        seconds = in_turns({"limit": limit, name: way}, rounds=5)
        print(", ".join(f"{key} {a.nbytes / s / 1e9:.1f} GB/s" for key, s in seconds.items()))
        check(f"{name}, share of the link", seconds["limit"] / seconds[name], target)
        if "jit" not in name:
            way(timeline=(timeline := vj.Timeline()))
            print(timeline)

    for name, (way, target) in ways.items():
        guarded(measure, name, way, target)


def host_copy(a, out):
    """NumPy in and out copies each byte twice on the host, so half of this rate bounds it."""
    parts = [slice(row, row + len(a) // 128) for row in range(0, len(a), len(a) // 128)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        way = {0: lambda: list(pool.map(lambda rows: np.copyto(out[rows], a[rows]), parts))}
        rate = a.nbytes / in_turns(way, rounds=3)[0] / 1e9
    print(f"a copy from NumPy to NumPy on {os.cpu_count()} threads: {rate:.1f} GB/s")


def both_streamed(size):
    """Float32 at full accuracy, which is slow enough for the arithmetic to dominate."""
    a, b, out = (random_matrix(size, size) for _ in range(3))
    on_device = jax.device_put((a[: size // 8], b))
    budget = a.nbytes  # half of what the operands take

    def resident():
        for _ in range(8):
            y = vj.gemm(*on_device)
        y.block_until_ready()

    def streamed():
        vj.stream_gemm(a, b, out=out, memory_budget=budget)

    seconds = in_turns({"resident": resident, "streamed": streamed}, rounds=1)
    assert_product(out, a, b, 1e-4)
    print(", ".join(f"{key} {2 * size**3 / s / 1e12:.1f} TFLOPS" for key, s in seconds.items()))
    check("both streamed, share of resident", seconds["resident"] / seconds["streamed"], 0.85)


def guarded(part, *arguments, **options):
    try:
        part(*arguments, **options)
    except Exception:
        traceback.print_exc(limit=-4, file=sys.stdout)
        missed.append(part.__name__)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny shapes, and no PyTorch")
    args = parser.parse_args()
    print(DEVICE.device_kind, "JAX", jax.__version__, type(links.link_to(DEVICE)).__name__)
    rows, width, size = (8192, 64, 512) if args.toy else (131072, 4096, 32768)
    a, w, out = random_matrix(rows, width), random_matrix(width, width), random_matrix(rows, width)
    with jax.default_matmul_precision("tensorfloat32"):
        guarded(memory, a, w, out)
        guarded(link, a, w, out, args.toy)
    guarded(host_copy, a, out)
    guarded(both_streamed, size)
    print("missed:", ", ".join(missed) or "nothing")
    return bool(missed) and not args.toy


if __name__ == "__main__":
    sys.exit(main())
