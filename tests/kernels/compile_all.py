"""Compiles every kernel variant for each card, without a GPU: python -m tests.kernels.compile_all"""

import concurrent.futures
import functools
import os
import subprocess
import sys

from tests.kernels.offline import CARDS, pretending
from viva_jax.kernels.run import run_product
from viva_jax.kernels.variants import variants


def compile_variants(card):
    count = 0
    with pretending(card) as compile_function:
        for name, trial, tuning in variants(card):
            print(f"{card.name}: {name}", flush=True)
            kernel = functools.partial(run_product, trial.product, tuning, card)
            assert "mosaic_gpu" in compile_function(kernel, *trial.shapes).as_text()
            count += 1
    print(f"{card.name}: {count} kernels compiled")


def check(name):
    """Compiles for one card in a process of its own, and reads what ptxas says."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    command = [sys.executable, "-m", "tests.kernels.compile_all", name]
    done = subprocess.run(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    lines, variant, complaints = done.stdout.splitlines(), "", []
    for line in lines:
        if line.startswith(name):
            variant = line
        elif "Performance Loss" in line or "setmaxnreg" in line:
            complaints.append(f"{variant}: {line}")
    print(*(lines[-40:] if done.returncode else [variant]), *complaints, sep="\n", flush=True)
    return done.returncode == 0 and not complaints


if __name__ == "__main__":
    if len(sys.argv) > 1:
        compile_variants(CARDS[sys.argv[1]])
    else:
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            sys.exit(not all(list(pool.map(check, reversed(CARDS)))))
