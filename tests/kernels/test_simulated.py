"""The `sm80` GEMM in the simulator, and the faults that the simulator is there to find.

Variants that GPUs have run show that it reads the instructions as the hardware does. To run every
variant, in five minutes: `VIVA_JAX_SIMULATE_ALL=1 pytest tests/kernels/test_simulated.py`.
"""

import functools
import os

import jax
import jax.numpy as jnp
import pytest

from tests.kernels import simulator
from tests.kernels.offline import GPUS
from viva_jax.kernels.checks.trial import Trial, failure, reference, worst_error
from viva_jax.kernels.checks.variants import variants
from viva_jax.kernels.gemm.launch import launch_gemm
from viva_jax.kernels.gemm.sm80 import Sm80Config
from viva_jax.kernels.ptx import launch, memory, threads
from viva_jax.kernels.ptx.program import when

H100 = GPUS["H100"]
VARIANTS = {name: rest for name, *rest in variants(H100) if isinstance(rest[1], Sm80Config)}
USUAL = ("bias and gelu, cluster", "experts, sliced", "int3 experts, streaming", "int4 by int8,")
USUAL += ("norm, streaming", "norm and residual", "residual", "rounding x to int8", "prefetching e")
CHOSEN = [next(name for name in VARIANTS if name.startswith(start)) for start in USUAL]


@pytest.mark.parametrize("name", VARIANTS if os.environ.get("VIVA_JAX_SIMULATE_ALL") else CHOSEN)
def test_a_variant_matches_the_reference(monkeypatch, name):
    monkeypatch.setattr(launch, "run", simulator.run)
    trial, config = VARIANTS[name]
    assert failure(trial, functools.partial(launch_gemm, trial.problem, config, H100)) is None


@pytest.mark.parametrize(
    ("experts", "sizes"),
    [
        (128, dict.fromkeys([0, 5, 31, 32, 63, 64, 126, 127], 1)),
        (40, {3: 2, 4: -5, 35: 3}),  # three rows belong to none
        (32, {}),
        (5, {0: 3, 2: 2**31 - 1, 3: 2**31 - 1, 4: 1}),
        (2, {0: 1, 1: 1}),
    ],
)
def test_rows_that_fit_one_tile_find_their_experts(monkeypatch, experts, sizes):
    monkeypatch.setattr(launch, "run", simulator.run)
    trial = Trial("int4", 8, 256, 48, experts=experts, bias_dtype="float32")
    sizes = jnp.array([sizes.get(expert, 0) for expert in range(experts)], jnp.int32)
    operands = jax.jit(trial.operands)(jax.random.PRNGKey(0))._replace(group_sizes=sizes)
    config = Sm80Config(8, 16, 64, warps_n=1, warps_k=4, stages=2)
    y = launch_gemm(trial.problem, config, H100, operands)
    assert worst_error(y, *reference(trial, operands)) <= 1


def exchange(args, sync):
    memory.store(args.shared + threads.thread_index() * 4, [threads.cta_index()], 4)
    sync()
    memory.load(threads.in_cta(args.shared, 0))


def divided(_):
    with when(threads.lane_index() < 7):
        threads.shuffle(threads.lane_index(), 0)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (lambda args: memory.load(args.pointer("x") + 16), "out of bounds"),
        (lambda args: memory.load(args.pointer("x") + 4, 8), "misaligned"),
        (lambda args: memory.store(args.pointer("x"), [threads.cta_index()], 4), "an input"),
        (lambda args: exchange(args, threads.sync_cta), "races"),
        (divided, "divided"),
    ],
)
def test_a_faulty_kernel_is_refused(body, complaint):
    outputs, grid = {"y": jax.ShapeDtypeStruct((1,), jnp.int32)}, launch.Launch(2, 1, 512, 2)
    with pytest.raises(AssertionError, match=complaint):
        simulator.run(body, {"x": jnp.zeros(4)}, outputs, grid, capability=90, name="faulty")
