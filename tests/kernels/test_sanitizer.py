"""NVIDIA's compute-sanitizer on each shape of kernel. Run as a module, this file is its subject."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from viva_jax.kernels.card import default_card
from viva_jax.kernels.ptx import launch, memory
from viva_jax.kernels.run import run_product
from viva_jax.kernels.variants import variants

MODULE = "tests.kernels.test_sanitizer"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def sanitized(tool, subject):
    options = f"--tool {tool} --kernel-name kns=viva_jax --report-api-errors no --error-exitcode 1"
    return subprocess.run(
        ["compute-sanitizer", *options.split(), sys.executable, "-m", MODULE, subject],
        # Within JAX's own pool of memory, an access past an array would go unseen.
        env=os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
        cwd=Path(__file__).parents[2],
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=300,
    )


@pytest.mark.parametrize("subject", ["bias and gelu", "experts", "halved"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool, subject):
    if not any(name.startswith(subject) for name, *_ in variants(default_card())):
        pytest.skip("needs a Hopper card")
    done = sanitized(tool, subject)
    assert done.returncode == 0 and f"ran {subject}" in done.stdout, done.stdout[:4000]


def test_the_sanitizer_would_find_a_read_past_an_array():
    done = sanitized("memcheck", "overrun")
    assert done.returncode and "Invalid __global__ read" in done.stdout, done.stdout[:4000]


def run_variants(card, prefix):
    operands = functools.cache(lambda trial: jax.jit(trial.operands)(jax.random.PRNGKey(0)))
    for name, trial, tuning in variants(card):
        if name.startswith(prefix):
            kernel = jax.jit(functools.partial(run_product, trial.product, tuning, card))
            kernel(*operands(trial)).block_until_ready()
            print("ran", name, flush=True)


def overrun(card):
    def body(args):
        memory.store(args.pointer("y"), memory.load(args.pointer("x") + 1024), 4)

    x, shape = jnp.zeros(256, jnp.uint32), launch.Launch(1, 1, shared_bytes=16)
    outputs = {"y": jax.ShapeDtypeStruct((1,), jnp.uint32)}
    y = launch.run(body, {"x": x}, outputs, shape, capability=card.capability, name="viva_jax_bad")
    jax.block_until_ready(y)


if __name__ == "__main__":
    if sys.argv[1] == "overrun":
        overrun(default_card())
    else:
        run_variants(default_card(), sys.argv[1])
